"""What a run holds, who may write to it, and what may be deleted."""
