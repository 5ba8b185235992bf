"""Which part of a replicated value a rank writes, and into which of its files."""

from __future__ import annotations

from collections.abc import Sequence

from relume._format.names import MAIN
from relume._format.sizes import sizes


def my_rows(blocks: Sequence[tuple[int, int]], turn: int, holders: int) -> list[tuple[int, int]]:
    """One holder's range of rows in each of `blocks` (rows, size in bytes), which all holders have.

    The blocks are laid end to end and cut into equal shares, so no holder needs to ask another.
    """
    total = sum(size_bytes for _, size_bytes in blocks)
    low, high = total * turn // holders, total * (turn + 1) // holders
    ranges = []
    position = 0
    for rows, size_bytes in blocks:
        if size_bytes < sizes.split_from_bytes:
            ranges.append((0, rows if low <= position < high else 0))
        else:
            first, last = (min(max(cut - position, 0), size_bytes) * rows // size_bytes for cut in (low, high))
            ranges.append((first, last))
        position += size_bytes
    return ranges


def file_labels(pieces: Sequence[tuple[int, bool]], has_ids: bool = False) -> list[str]:
    """The file for each piece (size in bytes, whether it is frozen).

    Only whole files are shared between checkpoints, so what is likely to stay the same is kept apart:
    frozen parameters and ids, and any piece that is a large part of the whole.
    """
    large_bytes = max(sizes.shareable_from_bytes, sum(size_bytes for size_bytes, _ in pieces) // 8 + 1)
    least_bytes = sizes.shareable_from_bytes // (256 if has_ids else 1)
    has_frozen = sum(size_bytes for size_bytes, frozen in pieces if frozen) >= least_bytes
    labels = []
    large = 0
    for size_bytes, frozen in pieces:
        if frozen and has_frozen:
            labels.append("frozen")
        elif size_bytes >= large_bytes:
            labels.append(f"large{large}")
            large += 1
        else:
            labels.append(MAIN)
    return labels
