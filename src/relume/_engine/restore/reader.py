"""One checkpoint, as trees and as blocks of arrays. Every method is collective."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from relume._engine.pinning import pinned_blocks
from relume._engine.restore.fetch import BlockRead, Fetcher
from relume._engine.restore.rows import RowReader
from relume._format.document import FormatError, digest, dumps
from relume._format.manifest import Manifest, Piece, parse_manifest
from relume._format.record import Record
from relume._format.sizes import sizes
from relume._plan.boxes import Box, boxes_of_range, flat_range, intersect, slices, tiling_fault
from relume._plan.directory import Pieces, route
from relume._state.memory import Memory, as_words, devices_of, in_words, scatter, word_bytes
from relume._state.merging import Variant, merge
from relume._state.nodes import Node
from relume._state.reducers import Reducers
from relume._state.targets import ArrayRead
from relume._storage import Bytes


class Segment(NamedTuple):
    """Where some bytes start and end in a file, and the memory that they go to."""

    start: int
    stop: int
    memory: Memory
    boxes: tuple[Box, Box] | None = None
    """If only some of them do: the box of their piece, and the box of the memory."""


_segment = partial(tuple.__new__, Segment)  # half the cost of calling the class


class CheckpointReader:
    """One checkpoint's manifests, and the way from ranges of arrays to blocks of files."""

    def __init__(self, fetcher: Fetcher, record: Record, stored_bytes: int) -> None:
        """`stored_bytes` is all that the run's files hold. A record may claim more."""
        self.record = record
        self.fetcher = fetcher
        self._group = group = fetcher.topology.group
        self._size_bytes = min(record.size_bytes, stored_bytes)
        self._files = {file.name: file for file in record.files}
        # Each saved rank's manifest is read by one rank, however many there were.
        mine = range(group.rank, len(record.ranks), group.size)
        mains = [record.ranks[rank][0] for rank in mine]
        buffers = [np.empty(file.manifest_bytes, np.uint8) for file in mains]
        self._deliver(
            {
                file.name: [Segment(file.body_bytes - file.manifest_bytes, file.body_bytes, Memory.of(buffer))]
                for file, buffer in zip(mains, buffers, strict=True)
            }
        )
        self.manifests: dict[int, Manifest] = {
            rank: parse_manifest(buffer.tobytes(), record.ranks[rank])
            for rank, buffer in zip(mine, buffers, strict=True)
        }
        self._pieces = Pieces(piece for manifest in self.manifests.values() for piece in manifest.pieces)
        self._directory: Pieces | None = None
        self._rows: RowReader | None = None

    def check_size(self, node: Node) -> None:
        if prod(node["shape"]) * node["item_bytes"] > self._size_bytes:
            raise FormatError(f"{node['key']} is larger than the whole checkpoint, or its files are missing")

    def merged(
        self,
        leave_out: Collection[str],
        prefer: int | None,
        only: Collection[str] | None = None,
        rules: Reducers | None = None,
    ) -> dict[str, Any]:
        """Each name's trees as one."""
        variants = self.variants(leave_out, only)
        return {name: merge(each, prefer, name, rules or Reducers(None)) for name, each in variants.items()}

    def variants(self, leave_out: Collection[str], only: Collection[str] | None = None) -> dict[str, list[Variant]]:
        """Each name's different trees. Equal ones, which is most, travel once."""
        rows = [
            (rank, name, tree)
            for rank, manifest in self.manifests.items()
            for name, tree in manifest.trees.items()
            if name not in leave_out and (only is None or name in only)
        ]
        is_lone = len(self.record.ranks) == 1
        mine = {(name, "" if is_lone else digest(dumps(tree).encode()), rank): tree for rank, name, tree in rows}
        holders: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for name, content, rank in sorted(
            tuple(key) for theirs in self._group.all_gather("trees", list(mine)) for key in theirs
        ):
            holders[name, content].append(rank)
        offered = [
            (name, content, each) for (name, content, rank), each in mine.items() if holders[name, content][0] == rank
        ]
        variants: defaultdict[str, list[Variant]] = defaultdict(list)
        for theirs in self._group.all_gather("trees", offered):
            for name, content, tree in theirs:
                variants[name].append((holders[name, content], tree))
        return variants

    def fill(self, reads: Sequence[ArrayRead]) -> None:
        """Give each read's memory its values."""
        if self._rows is None:
            is_same_size = len(self.record.ranks) == self._group.size
            # A cycle would leave the manifests to the garbage collector, which is slow to free large ones.
            fill_boxes = partial(CheckpointReader._fill_boxes, weakref.proxy(self))
            self._rows = RowReader(self._group, self.manifests, is_same_size, fill_boxes)
        by_ids = [*filter(self._rows.concerns, reads)]
        for key in {read.key for read in by_ids} & self._rows.shapes.keys():
            self.check_size({"key": key, "shape": self._rows.shapes[key], "item_bytes": 1})
        self._fill_boxes([read for read in reads if not self._rows.concerns(read)] if by_ids else reads)
        self._rows.fill(by_ids)  # last, since the ids themselves may be among what is restored

    def _fill_boxes(self, reads: Sequence[ArrayRead]) -> None:
        """Read only the blocks that overlap `reads`, straight into their memory."""
        segments: defaultdict[str, list[Segment]] = defaultdict(list)
        others = []
        for read in reads:
            memory = read.memory
            piece = self._pieces.exactly(read.key, read.owner, read.offset, memory.shape)
            if piece is not None and piece.item_bytes == memory.item_bytes:  # nearly all, on the same layout
                segments[piece.file].append(
                    _segment((piece.position, piece.position + memory.size_bytes, memory, None))
                )
            else:
                others.append(read)
        for read, pieces in zip(others, self._locate(others), strict=True):
            memory = read.memory
            for _, _, offset, shape, item_bytes, file, position in pieces:
                if item_bytes != memory.item_bytes:
                    raise FormatError(f"the pieces of {read.key} have another item size than it has")
                if box := intersect((offset, shape), (read.offset, memory.shape)):
                    part = memory.part(([at - base for at, base in zip(box[0], read.offset, strict=True)], box[1]))
                    first, last = (position + at * item_bytes for at in flat_range(box, (offset, shape)))
                    if last - first == part.size_bytes:
                        segments[file].append(Segment(first, last, part))
                    else:
                        segments[file].append(Segment(position, last, part, ((offset, shape), box)))
        with pinned_blocks(self.fetcher.topology.runtime, devices_of(read.memory for read in reads)):
            self._deliver(segments)

    def _locate(self, reads: Sequence[ArrayRead]) -> list[list[Piece]]:
        """The pieces that make up each read. Only what this rank's own manifests lack is asked for."""
        group = self._group
        found = [self._pieces.overlapping(read.key, read.owner, read.offset, read.memory.shape) for read in reads]
        lacking = [number for number, read in enumerate(reads) if _gap(read, found[number])]
        if group.size > 1 and any(group.all_gather("locate", bool(lacking))):
            if self._directory is None:
                mine = (piece for manifest in self.manifests.values() for piece in manifest.pieces)
                mail = group.all_to_all("locate", route(mine, group.size))
                self._directory = Pieces(Piece(*piece) for theirs in mail.values() for piece in theirs)
            questions = ((*reads[number][:3], reads[number].memory.shape, number) for number in lacking)
            asked = group.all_to_all("locate", route(questions, group.size))
            for answers in group.all_to_all("locate", self._directory.answer(asked)).values():
                for number, pieces in answers:
                    found[number] = [Piece(*each) for each in pieces]
        for number in lacking:
            if gap := _gap(reads[number], found[number]):
                raise FormatError(f"{reads[number].key} is not whole: {gap}")
        return found

    def _deliver(self, segments: dict[str, list[Segment]]) -> None:
        reads, block_bytes = [], sizes.block_bytes
        for name, listed in segments.items():
            file = self._files[name]
            blocks: defaultdict[int, list[Segment]] = defaultdict(list)
            for segment in listed:
                first, last = segment.start // block_bytes, (segment.stop - 1) // block_bytes
                for block in (first,) if first == last else range(first, last + 1):
                    if segment.boxes is None or _overlaps(segment, block * block_bytes, (block + 1) * block_bytes):
                        blocks[block].append(segment)
            reads += [
                BlockRead(file, block, partial(_scatter, block * sizes.block_bytes, blocks[block]))
                for block in sorted(blocks)
            ]
        self.fetcher.fetch(reads)


def _gap(read: ArrayRead, pieces: list[Piece]) -> str | None:
    shape = read.memory.shape
    boxes = filter(None, (intersect((piece.offset, piece.shape), (read.offset, shape)) for piece in pieces))
    return tiling_fault(
        shape, [([at - base for at, base in zip(box[0], read.offset, strict=True)], box[1]) for box in boxes]
    )


def _overlaps(segment: Segment, start: int, stop: int) -> list[tuple[int, Box, Box]]:
    """Of a piece's bytes from `start` to `stop`: each run's position, its box, and the wanted part of it."""
    position, end, memory, boxes = segment
    if boxes is None:
        return []
    word = word_bytes(memory.item_bytes)
    (origin, shape), wanted = (in_words(box, memory.item_bytes) for box in boxes)
    at = max(start, position)
    runs: list[tuple[int, Box, Box]] = []
    for offset, lengths in boxes_of_range(shape, (at - position) // word, (min(stop, end) - position) // word):
        box = [each + base for each, base in zip(offset, origin, strict=True)], lengths
        if common := intersect(box, wanted):
            runs.append((at, box, common))
        at += prod(lengths) * word
    return runs


def _scatter(start: int, segments: list[Segment], data: Bytes) -> None:
    stop = start + len(data)
    memories, starts = [], []
    for segment in segments:
        first, last, memory, boxes = segment
        if start <= first and last <= stop and boxes is None:
            memories.append(memory)
            starts.append(first - start)
            continue
        if boxes is None:
            low = first if first > start else start
            memory.write(low - first, data[low - start : (last if last < stop else stop) - start])
            continue
        origin = in_words(boxes[1], memory.item_bytes)[0]
        for at, box, common in _overlaps(segment, start, stop):
            run = data[at - start : at - start + prod(box[1]) * word_bytes(memory.item_bytes)]
            memory.put(slices(common, origin), as_words(run, memory.item_bytes, box[1])[slices(common, box[0])])
    scatter(memories, starts, data)
