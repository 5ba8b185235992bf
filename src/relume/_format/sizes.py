"""The sizes that files are cut and moved by."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class Sizes:
    """The sizes that files are cut by. They hold for the whole process, since a block's belongs to the format."""

    block_bytes: int = 4 << 20
    page_bytes: int = 4096
    max_cell_bytes: int = 1 << 20
    trip_bytes: int = 4 << 20
    """The rows by id that a rank sends at once."""
    shareable_from_bytes: int = 4 << 20
    """A file this large is worth sharing between checkpoints."""
    split_from_bytes: int = 1 << 20
    """A replicated array this large is split between the ranks that hold it."""
    recycled_from_bytes: int = 8 << 20
    """In a RAM folder, a file this large is worth writing over once its checkpoint has been rotated out."""
    round_requests: int = 256
    recheck_every: int = 16
    """Files that checkpoints share are read back, with their redundancy, at least once in this many saves."""
    recheck_bytes: int = 256 << 20
    """So much of them a rank reads back in every save."""
    recheck_chain_bytes: int = 32 << 20
    """So much of a file in the archive is read back, at the least, before its delta counts."""
    max_deltas: int = 24
    """So many deltas may follow one whole file in the archive."""


sizes = Sizes()
