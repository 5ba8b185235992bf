"""A data file as it will lie on the disk, assembled on demand from the arrays' memory."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from relume._engine.runtime import Runtime
from relume._engine.save import non_finite
from relume._engine.save.plan import FilePlan
from relume._engine.save.staged import Staged
from relume._format import names
from relume._format.container import CHECKSUM_BYTES, INDEX, DataFile, checksum
from relume._format.sizes import sizes
from relume._state.memory import Memory, gather
from relume._storage import Bytes, Writer
from relume.errors import SaveError


class FileBuilder:
    """One data file of a save, which hashes and writes its blocks."""

    def __init__(
        self, runtime: Runtime, name: str, plan: FilePlan, memories: Sequence[Memory], manifest: bytes
    ) -> None:
        """`memories` are those of all the save's pieces. Only the main file takes the `manifest`."""
        self._runtime, self._plan = runtime, plan
        manifest = manifest if names.label(name) == names.MAIN else b""
        header = plan.header.dump(len(manifest))
        self._segments = [
            _memory_of(header),
            *_joined([memories[number] for number in plan.numbers]),
            _memory_of(manifest),
        ]
        self._starts = list(accumulate((segment.size_bytes for segment in self._segments), initial=0))
        self.file = DataFile(name, len(header), self._starts[-1], len(manifest), "")
        """Its digest is empty until `finish`."""
        self._checksums = [b""] * self.file.blocks
        self.findings = {INDEX: non_finite.in_manifest(manifest)}
        """The values that are not finite, for each block that has been hashed."""

    def view(self, offset: int, size_bytes: int) -> Bytes:
        """A range of the file, valid until this thread's next. The index is there once all blocks are hashed."""
        at = bisect_right(self._starts, offset) - 1
        end = offset + size_bytes
        if at < len(self._segments) and end <= self._starts[at + 1] and type(self._segments[at]) is Staged:
            return self._segments[at].view(offset - self._starts[at], size_bytes, self._runtime.scratch)
        out = self._runtime.scratch[:size_bytes]
        position = offset
        while position < end and at < len(self._segments):
            if position == self._starts[at] and (last := bisect_right(self._starts, end) - 1) > at:
                gather(self._segments[at:last], [start - offset for start in self._starts[at:last]], out)
                position, at = self._starts[last], last
                continue
            stop = min(end, self._starts[at + 1])
            self._segments[at].read(position - self._starts[at], out[position - offset : stop - offset])
            position = stop
            at += 1
        if position < end:
            out[position - offset :] = self._index()[position - self.file.body_bytes : end - self.file.body_bytes]
        return out

    def lend(self, offset: int, size_bytes: int) -> Bytes:
        """As `view`, but perhaps the job's own memory, which is not aligned for the disk. It is for sending."""
        at = bisect_right(self._starts, offset) - 1
        if at < len(self._segments) and offset + size_bytes <= self._starts[at + 1]:
            flat = self._segments[at].flat
            if flat is not None and flat.flags.writeable:  # torch wraps no other
                return flat[offset - self._starts[at] :][:size_bytes]
        return self.view(offset, size_bytes)

    def live_blocks(self) -> set[int]:
        """The blocks that are read, in part or whole, from the job's own memory."""
        return {
            block
            for start, segment in zip(self._starts[1:], self._segments[1:-1], strict=False)
            if segment.live_bytes
            for block in range(start // sizes.block_bytes, (start + segment.live_bytes - 1) // sizes.block_bytes + 1)
        }

    def _index(self) -> Bytes:
        return np.frombuffer(b"".join(self._checksums), np.uint8)

    def _hash(self, block: int) -> Bytes:
        offset, size_bytes = self.file.span(block)
        data = self.view(offset, size_bytes)
        self._checksums[block] = checksum(data.data)
        self.findings[block] = non_finite.in_file(self._plan, offset - self.file.header_bytes, data)
        return data

    def write_block(self, writer: Writer, block: int) -> None:
        writer.write(block * sizes.block_bytes, self._hash(block))

    def finish(self, writer: Writer) -> None:
        index = self._index()
        if self.file.digest not in ("", digest := checksum(index.data).hex()):  # a committed file must not change
            raise SaveError(f"an array changed while {self.file.name} was being written again. Save again.")
        writer.write(self.file.body_bytes, index)
        writer.finish()
        self.file = self.file._replace(digest=digest)

    def adopt(self, earlier: DataFile, index: bytes) -> bool:
        """Become `earlier`, if nothing has changed. Its stored `index`, where that is sound, shows a change early."""
        if earlier[1:4] != self.file[1:4]:
            return False
        has_index = earlier.is_sound(INDEX, index, b"")
        differs: list[int] = []

        def compare(block: int) -> None:
            if not differs:
                self._hash(block)
                if has_index and not index.startswith(self._checksums[block], block * CHECKSUM_BYTES):
                    differs.append(block)

        self._runtime.map(compare, range(earlier.blocks))
        if is_same := not differs and earlier.is_sound(INDEX, self._index().data, b""):
            self.file = earlier
        return is_same


def _memory_of(data: bytes) -> Memory:
    return Memory((len(data),), 1, np.frombuffer(data, np.uint8))


def _joined(memories: list[Memory]) -> list[Memory]:
    """Neighbours in the staging buffer as one, so that blocks go from there to the disk uncopied."""
    joined: list[Memory] = []
    run: Staged | None = None
    for memory in memories:
        if type(memory) is not Staged:
            joined.append(memory)
            run = None
        elif run is not None and memory.region is run.region and memory.position == run.position + run.size_bytes:
            run.size_bytes += memory.size_bytes
        else:
            joined.append(run := Staged((), 1, memory.size_bytes, memory.region, memory.position))
    return joined
