"""Which ranks see which files, and moving bytes between them."""
