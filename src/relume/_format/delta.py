"""A delta: a data file, stored as its differences from an earlier one.

frames | the file's index | where each frame ends | the size of the file's body | checksum of these three

Each block has a frame. An empty one means no change, one as long as the block is the block itself, and any other is a
patch. A patch lists the words that differ, so applying it costs in proportion to the change and not to the block.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from relume._format.container import CHECKSUM_BYTES, block_count, checksum
from relume._format.document import FormatError
from relume._format.sizes import sizes
from relume._storage import Bytes

_END = struct.Struct(f"<Q{CHECKSUM_BYTES}s")
_GAP_BYTES = 4
_WORTHWHILE = 0.75
"""A block is stored as it is if more of it has changed, or if its patch is larger."""


def tail_bytes(body_bytes: int) -> int:
    """The size of all that follows the frames."""
    return block_count(body_bytes) * (CHECKSUM_BYTES + 8) + _END.size


def fitted(data: Bytes, size_bytes: int) -> Bytes:
    """A copy that is cut off or filled with zeros to that size, and then filled to whole words."""
    words = np.empty(size_bytes + -size_bytes % 8, np.uint8)
    kept_bytes = min(len(data), size_bytes)
    words[:kept_bytes], words[kept_bytes:] = data[:kept_bytes], 0
    return words


def frame(new: Bytes, old: Bytes) -> Bytes:
    """What a delta stores for the block `new`, where its base has `old`."""
    import zstandard

    difference = fitted(old, len(new))
    difference[: len(new)] ^= new
    short, long = (np.count_nonzero(difference.view(f"<u{width}")) for width in (2, 8))
    if not short:
        return new[:0]
    if 2 * short > _WORTHWHILE * len(new):
        return new
    width = 8 if short > 2 * long else 2  # whole rows have changed, or single numbers
    words = difference.view(f"<u{width}")
    places = np.flatnonzero(words != 0)
    gaps = np.diff(places, prepend=0).astype(f"<u{_GAP_BYTES}")
    planes = b"".join(each.view(np.uint8).reshape(len(each), -1).T.tobytes() for each in (gaps, words[places]))
    patch = bytes([width]) + zstandard.compress(planes, 1)
    return np.frombuffer(patch, np.uint8) if len(patch) < _WORTHWHILE * len(new) else new


def apply(patch: Bytes, block: Bytes) -> None:
    """Change a `fitted` block in place."""
    import zstandard

    width, packed = int(patch[0]), patch[1:].data
    try:
        if width not in (2, 8) or not 0 < zstandard.frame_content_size(packed) <= 3 * len(block):
            raise ValueError("its size is wrong")
        planes = np.frombuffer(zstandard.decompress(packed), np.uint8).reshape(_GAP_BYTES + width, -1)
        places = np.cumsum(_words(planes[:_GAP_BYTES]), dtype=np.intp)
        block.view(f"<u{width}")[places] ^= _words(planes[_GAP_BYTES:])
    except (zstandard.ZstdError, ValueError, IndexError) as error:
        raise FormatError(f"a patch is malformed: {error}") from None


def _words(planes: Any) -> Any:
    words = np.empty(planes.shape[::-1], np.uint8)
    for at, plane in enumerate(planes):  # several times as fast as copying the transpose
        words[:, at] = plane
    return words.view(f"<u{len(planes)}")[:, 0]


def chunks(body_bytes: int, new: Iterator[Bytes], old: Iterable[Bytes]) -> Iterator[Bytes]:
    """A delta, from a file's blocks and then its index, and from the blocks of its base."""
    ends, old = [0], iter(old)
    for _ in range(block_count(body_bytes)):
        block = next(new)
        ends.append(ends[-1] + len(stored := frame(block, next(old, block[:0]))))
        if len(stored):
            yield stored
    tail = next(new).tobytes() + struct.pack(f"<{len(ends)}Q", *ends[1:], body_bytes)
    yield np.frombuffer(tail + checksum(tail), np.uint8)


class Table(NamedTuple):
    """What a delta's tail says."""

    body_bytes: int
    checksums: Bytes
    """The file's index."""
    ends: Any

    @classmethod
    def read(cls, read: Callable[[int, int], Bytes], size_bytes: int) -> Table:
        """From a delta of that size, whose ranges `read` gives by offset and size."""
        end = read(max(size_bytes - _END.size, 0), _END.size)
        body_bytes, expected = _END.unpack(end.data) if len(end) == _END.size else (size_bytes << 32, b"")
        if (start := size_bytes - tail_bytes(body_bytes)) < 0:
            raise FormatError("its end is damaged")
        tail, blocks = read(start, size_bytes - start - CHECKSUM_BYTES).copy(), block_count(body_bytes)
        if checksum(tail.data) != expected:
            raise FormatError("its table fails its checksum")
        return cls(body_bytes, tail[: blocks * CHECKSUM_BYTES], tail[blocks * CHECKSUM_BYTES : -8].view("<u8"))

    def block_bytes(self, block: int) -> int:
        return min(max(self.body_bytes - block * sizes.block_bytes, 0), sizes.block_bytes)

    def span(self, block: int) -> tuple[int, int]:
        """A frame's offset and size. A block beyond the body has none."""
        if block >= len(self.ends):
            return 0, 0
        start = int(self.ends[block - 1]) if block else 0
        if not 0 <= (size_bytes := int(self.ends[block]) - start) <= self.block_bytes(block):
            raise FormatError("a frame is larger than its block")
        return start, size_bytes
