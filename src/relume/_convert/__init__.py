"""Between checkpoints and other formats: import, export and diff."""
