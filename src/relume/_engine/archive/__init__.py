"""Copying committed checkpoints to the archive.

After each commit the `Uploader` sets the backlog. The `UploadWorker` sends each rank's files, and then rank 0's
`ArchiveIndex` writes the record and rotates. Only a commit counts: the backlog follows from the catalog alone, so a
restart owes what a killed job did.
"""
