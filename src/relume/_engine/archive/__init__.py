"""Copying committed checkpoints to the archive.

After each commit the `Uploader` sets the backlog. On the `UploadWorker`'s thread, each rank's `Sender` sends its
files, whole or as deltas, and then rank 0's `ArchiveIndex` writes the record and rotates. Only a commit counts: the
backlog follows from the catalog alone, so a restart owes what a killed job did.
"""
