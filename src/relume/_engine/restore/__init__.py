"""One restore: choosing a checkpoint, and reading verified blocks into live objects.

`RunReader` tries checkpoints from the newest. For each, `loader` has `matching` plan the restore, and `reader` turn the
plan's arrays into blocks, which the `Fetcher` gets from this disk, a peer, parity or the archive.

Nothing changes until all ranks agree that their plans fit. No byte reaches live memory before its block's checksum has
passed: the record vouches for each file's index, and the index for each block.
"""
