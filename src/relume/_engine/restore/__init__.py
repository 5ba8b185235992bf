"""One restore: choosing a checkpoint, and reading verified blocks into live objects."""
