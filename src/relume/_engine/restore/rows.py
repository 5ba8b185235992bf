"""Filling an array that was saved by ids, or is wanted by ids. Rows go to their homes, and are asked for there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from math import prod
from typing import NamedTuple

import numpy as np

from relume._engine.cluster.rows import Homes, as_rows
from relume._format.document import FormatError
from relume._format.manifest import Manifest
from relume._format.sizes import sizes
from relume._group import Group
from relume._state.arrays import Ids
from relume._state.memory import Memory
from relume._state.nodes import UnsupportedError
from relume._state.targets import ArrayRead
from relume.errors import MismatchError

_TRIPS_PER_READ = 4


class _Saved(NamedTuple):
    """A saved array, as all ranks know it."""

    key: str
    owner: int
    shape: list[int]
    item_bytes: int

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.item_bytes


class RowReader:
    """Reads the arrays of one checkpoint that go by ids. Every method but `concerns` is collective."""

    def __init__(
        self,
        group: Group,
        manifests: Mapping[int, Manifest],
        is_same_size: bool,
        fill_boxes: Callable[[Sequence[ArrayRead]], None],
    ) -> None:
        self._group, self._manifests, self._fill_boxes = group, manifests, fill_boxes
        self._own = manifests[group.rank] if is_same_size else None
        mine = {key: each.shape for manifest in manifests.values() for key, each in manifest.by_ids.items()}
        self.shapes: dict[str, list[int]] = {k: v for each in group.all_gather("ids", mine) for k, v in each.items()}
        """Of the arrays that were saved by ids."""
        self._kept: tuple[_Saved, np.ndarray] | None = None
        """For a lone reader that goes through an array part by part."""

    def concerns(self, read: ArrayRead) -> bool:
        return read.rows is not None or (read.owner < 0 and read.key in self.shapes)

    def fill(self, reads: Sequence[ArrayRead]) -> None:
        wanted = [
            (read.key, read.owner, read.rows.shape if read.rows else self.shapes[read.key], read.memory.item_bytes)
            for read in reads
        ]
        arrays = {
            (key, owner): rest for theirs in self._group.all_gather("ids", wanted) for key, owner, *rest in theirs
        }
        for (key, owner), (shape, item_bytes) in sorted(arrays.items()):
            try:
                self._fill(_Saved(key, owner, shape, item_bytes), [each for each in reads if each[:2] == (key, owner)])
            except UnsupportedError as error:
                raise MismatchError(f"{key} {error}") from None

    def _fill(self, saved: _Saved, reads: list[ArrayRead]) -> None:
        if (is_by_ids := saved.owner < 0 and saved.key in self.shapes) and self.shapes[saved.key] != saved.shape:
            raise FormatError(f"the rows of {saved.key} are of another shape than it has")
        if is_by_ids and self._own is not None and any(self._group.all_gather("ids", any(each.rows for each in reads))):
            reads = self._fill_unmoved(saved, reads)
        if any(each.rows and not each.rows.may_move for each in reads):
            raise UnsupportedError("has other ids on this rank than it had, which reshard=False forbids")
        if not (most := max(self._group.all_gather("ids", len(reads)))):
            return
        homes = Homes(self._group, saved.shape[0])
        if self._kept is not None and self._kept[0] == saved:
            home = self._kept[1]
        else:
            self._kept = None
            box = saved.owner, homes.first, homes.count
            home = self._gather_by_ids(saved, homes) if is_by_ids else self._read_rows(saved, *box)
        is_partial = any(each.rows is None and list(each.memory.shape) != saved.shape for each in reads)
        self._kept = (saved, home) if self._group.size == 1 and is_partial else None
        for read, _ in zip_longest(reads, range(most)):
            _hand_out(saved, homes, home, read)

    def _saved_ids(self, saved: _Saved, rank: int | None) -> np.ndarray:
        rows = None if rank is None else self._manifests[rank].by_ids.get(saved.key)
        if rank is None or rows is None or not rows.length:
            self._fill_boxes([])
            return np.empty(0, np.int64)
        memory = Memory.of(np.empty(rows.length, rows.dtype))
        self._fill_boxes([ArrayRead(rows.ids_key, rank, [0], memory)])
        try:
            return Ids(memory, rows.dtype).numbers(saved.shape[0])
        except UnsupportedError as error:
            raise FormatError(f"{saved.key} {error}") from None

    def _fill_unmoved(self, saved: _Saved, reads: list[ArrayRead]) -> list[ArrayRead]:
        """Fill those that name the very rows that this rank saved. Returns the others."""
        ids, rank = self._saved_ids(saved, self._group.rank), self._group.rank
        is_same = [each.rows is not None and np.array_equal(each.rows.numbers(), ids) for each in reads]
        pairs = list(zip(reads, is_same, strict=True))
        self._fill_boxes([ArrayRead(saved.key, rank, each.offset, each.memory) for each, is_so in pairs if is_so])
        return [each for each, is_so in pairs if not is_so]

    def _read_rows(
        self, saved: _Saved, owner: int, first: int, count: int, buffer: np.ndarray | None = None
    ) -> np.ndarray:
        data = np.empty(count * saved.row_bytes, np.uint8) if buffer is None else buffer[: count * saved.row_bytes]
        memory = Memory((count, *saved.shape[1:]), saved.item_bytes, data)
        self._fill_boxes([ArrayRead(saved.key, owner, [first, *[0] * len(saved.shape[1:])], memory)] if count else [])
        return as_rows(data, saved.row_bytes)

    def _gather_by_ids(self, saved: _Saved, homes: Homes) -> np.ndarray:
        """This rank's range of rows. Each saved rank's part is read by the rank that has its manifest."""
        home = as_rows(np.empty(homes.count * saved.row_bytes, np.uint8), saved.row_bytes)
        has_come = np.zeros(homes.count, bool)
        length = max(_TRIPS_PER_READ * sizes.trip_bytes // saved.row_bytes, 1)
        buffer = np.empty(length * saved.row_bytes, np.uint8)  # fresh pages cost more than all the rest
        for rank, _ in zip_longest(self._manifests, range(max(self._group.all_gather("ids", len(self._manifests))))):
            all_ids = self._saved_ids(saved, rank)
            for first in range(0, max(self._group.all_gather("ids", len(all_ids))), length):
                ids = all_ids[first : first + length]
                values = self._read_rows(saved, rank, first, len(ids), buffer)
                for trip in homes.trips(ids, saved.row_bytes):
                    home[trip.arrived], has_come[trip.arrived] = trip.there(values[trip.rows]), True
        if not has_come.all():
            raise FormatError(f"{saved.key} is not whole: it lacks row {homes.first + int(has_come.argmin())}")
        return home


def _hand_out(saved: _Saved, homes: Homes, home: np.ndarray, read: ArrayRead | None) -> None:
    """Collective. Fill one read, if this rank has any left, from the homes."""
    if read is None:
        for trip in homes.trips(np.empty(0, np.int64), saved.row_bytes):
            trip.back(home.take(trip.arrived))
        return
    memory, total = read.memory, saved.shape[0]
    ids = read.rows.numbers() if read.rows else np.arange(read.offset[0], read.offset[0] + memory.shape[0])
    is_new = ids >= total if len(ids) and ids.max() >= total else None  # the array has grown
    columns = [slice(at, at + length) for at, length in zip(read.offset[1:], memory.shape[1:], strict=True)]
    width_bytes = memory.size_bytes // len(ids)
    for trip in homes.trips(ids if is_new is None else np.where(is_new, 0, ids), saved.row_bytes):
        data = trip.back(home.take(trip.arrived)).view(np.uint8)
        if not len(data):
            continue
        data = np.ascontiguousarray(data.reshape(-1, *saved.shape[1:], saved.item_bytes)[(slice(None), *columns)])
        start = trip.rows.start * width_bytes
        if is_new is not None:
            present = memory.view(start, data.size, np.empty(data.size, np.uint8)).reshape(data.shape)
            data[is_new[trip.rows]] = present[is_new[trip.rows]]
        memory.write(start, data.reshape(-1))
