"""A data file as it will lie on the disk, assembled on demand from the arrays' memory."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from relume._engine.runtime import Runtime
from relume._format import container
from relume._format.container import CHECKSUM_BYTES, INDEX, DataFile, checksum
from relume._format.sizes import sizes
from relume._state.memory import Memory
from relume._state.snapshot import Block
from relume._storage import Bytes, Writer


class FileBuilder:
    """One data file of a save, which hashes and writes its blocks."""

    def __init__(self, runtime: Runtime, name: str, pieces: Sequence[Block], manifest: bytes = b"") -> None:
        self._runtime = runtime
        tensors = []
        for array, offset, memory in pieces:
            node = array.nodes[0]
            is_whole = array.owner is None or list(memory.shape) == node["shape"]
            title = array.key if is_whole else f"{array.key}@{','.join(map(str, offset))}"
            tensors.append((title, node["dtype"], memory.shape, memory.item_bytes, memory.size_bytes))
        header = container.header(tensors, len(manifest))
        self._segments = [
            _memory_of(header),
            *_joined([memory for _, _, memory in pieces]),
            _memory_of(manifest),
        ]
        self._starts = [0]
        for segment in self._segments:
            self._starts.append(self._starts[-1] + segment.size_bytes)
        self.file = DataFile(name, len(header), self._starts[-1], len(manifest), "")
        """Its digest is empty until `finish`."""
        self._checksums = [b""] * self.file.blocks

    def view(self, offset: int, size_bytes: int) -> Bytes:
        """A range of the file, valid until this thread's next. The index is there once all blocks are hashed."""
        at = bisect_right(self._starts, offset) - 1
        end = offset + size_bytes
        if at < len(self._segments) and end <= self._starts[at + 1] and self._segments[at].origin is not None:
            return self._segments[at].view(offset - self._starts[at], size_bytes, self._runtime.scratch)
        out = self._runtime.scratch[:size_bytes]
        position = offset
        while position < end and at < len(self._segments):
            stop = min(end, self._starts[at + 1])
            self._segments[at].read(position - self._starts[at], out[position - offset : stop - offset])
            position = stop
            at += 1
        if position < end:
            out[position - offset :] = self._index()[position - self.file.body_bytes : end - self.file.body_bytes]
        return out

    def _index(self) -> Bytes:
        return np.frombuffer(b"".join(self._checksums), np.uint8)

    def write_block(self, writer: Writer, block: int) -> None:
        data = self.view(*self.file.span(block))
        self._checksums[block] = checksum(data.data)
        writer.write(block * sizes.block_bytes, data)

    def finish(self, writer: Writer) -> None:
        index = self._index()
        writer.write(self.file.body_bytes, index)
        writer.finish()
        self.file = self.file._replace(digest=checksum(index.data).hex())

    def adopt(self, earlier: DataFile, index: bytes) -> bool:
        """Become `earlier`, if the checksums in its `index` prove that nothing has changed."""
        if earlier[1:4] != self.file[1:4] or not earlier.is_sound(INDEX, index, b""):
            return False
        differs: list[int] = []

        def compare(block: int) -> None:
            if not differs and not earlier.is_sound(block, self.view(*earlier.span(block)), index):
                differs.append(block)

        self._runtime.map(compare, range(earlier.blocks))
        if not differs:
            self.file = earlier
            self._checksums = [index[at : at + CHECKSUM_BYTES] for at in range(0, len(index), CHECKSUM_BYTES)]
        return not differs


def _memory_of(data: bytes) -> Memory:
    return Memory((len(data),), 1, np.frombuffer(data, np.uint8))


def _joined(memories: list[Memory]) -> list[Memory]:
    """Neighbours in the staging buffer as one, so that blocks go from there to the disk uncopied."""
    runs: list[list[Memory]] = []
    end = -1
    for memory in memories:
        if memory.origin is None or memory.origin[1] != end:
            runs.append([])
        runs[-1].append(memory)
        end = -1 if memory.origin is None else memory.origin[1] + memory.size_bytes
    joined = []
    for run in runs:
        first, last = run[0], run[-1]
        if first.origin is not None and last.origin is not None and len(run) > 1:
            flat = first.origin[0][first.origin[1] : last.origin[1] + last.size_bytes]
            joined.append(Memory((len(flat),), 1, flat))
            joined[-1].origin = first.origin
        else:
            joined.append(first)
    return joined
