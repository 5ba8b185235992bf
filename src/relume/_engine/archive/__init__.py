"""Copying committed checkpoints to the archive."""
