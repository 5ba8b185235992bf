"""What a run holds, who may write to it, and what may be deleted. A place is the run's folder, or its archive.

`scan` builds the `Catalog` of a place, `History` picks a checkpoint from both places, and `keeper` changes a place.

All ranks hold the same catalog. It is the union of what they see, so no one node's view decides what is newest or a
leftover. Any doubt about it (`unreadable`, `stale`, `lost_notes`) blocks fresh starts and deletions. A start writes a
note before any data, so data with neither a note nor a record is such a doubt.
"""
