"""Fails a save whose rows by id leave one out, or whose copies of one row differ."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from relume._engine.cluster.rows import Homes, as_rows
from relume._format.manifest import ALL_RANKS
from relume._format.sizes import sizes
from relume._group import Group
from relume._state.arrays import Ids
from relume._state.nodes import UnsupportedError
from relume._state.snapshot import Array, Snapshot
from relume.errors import SaveError


class _Ghosts(NamedTuple):
    """The rows that occur more than once."""

    rows: np.ndarray
    """Where they are among this rank's own."""
    ids: np.ndarray
    at_home: np.ndarray
    """The places of those in this rank's range, in order."""


class RowCheck:
    """While the ids stay the same, only the ghosts' values travel."""

    def __init__(self) -> None:
        self._known: dict[Any, _Ghosts | None] = {}

    def run(self, group: Group, snapshot: Snapshot, digests: Callable[[list[Array]], list[str]]) -> None:
        """Collective."""
        ids = {array.key: array.ids for array in snapshot.arrays if array.ids is not None}
        distinct = list({id(each): each for each in ids.values()}.values())
        contents = dict(zip(map(id, distinct), digests(distinct), strict=True))
        arrays = {array.key: array for array in snapshot.arrays}
        forms = {
            key: [*_form(arrays[key]), f"{each.nodes[0]['dtype']} {contents[id(each)]}"] for key, each in ids.items()
        }
        everyone, known = group.all_gather("ids", forms), {}
        for key in sorted({key for theirs in everyone for key in theirs}):
            holder, (dtype, shape, item_bytes, _) = next(
                (at, each[key]) for at, each in enumerate(everyone) if key in each
            )
            array = arrays.get(key)
            if array is not None and array.owner == ALL_RANKS:
                raise SaveError(f"cannot save {key}: rank {holder} gives ids=, and rank {group.rank} gives offset=")
            array = array if key in ids else None
            if array is not None and _form(array)[:2] != (dtype, shape):
                raise SaveError(
                    f"cannot save {key}: the ranks disagree on its global shape or dtype: rank {holder} has "
                    f"{dtype}{shape}, rank {group.rank} has {_form(array)[0]}{_form(array)[1]}"
                )
            layout = shape[0], *(theirs.get(key, [None])[-1] for theirs in everyone)
            try:
                if layout not in known:
                    is_old = layout in self._known
                    known[layout] = self._known[layout] if is_old else _find_ghosts(group, ids.get(key), shape[0])
                if (ghosts := known[layout]) is not None and (row_bytes := prod(shape[1:]) * item_bytes):
                    _compare(Homes(group, shape[0]), ghosts, _take(array, ghosts.rows, row_bytes))
            except UnsupportedError as error:
                raise SaveError(f"cannot save {key}: it {error}") from None
        if any(everyone):
            group.all_gather("ids")
        self._known = known


def _form(array: Array) -> tuple[str, list[int], int]:
    return array.nodes[0]["dtype"], array.nodes[0]["shape"], array.nodes[0]["item_bytes"]


def _find_ghosts(group: Group, array: Array | None, total: int) -> _Ghosts | None:
    """None if no rank has any."""
    ids = np.empty(0, np.int64)
    if array is not None and array.blocks:
        ids = Ids(array.blocks[0][1], array.nodes[0]["dtype"]).numbers(total)
    # Before memory is taken for a range that the ids could never fill.
    if (given := sum(group.all_gather("ids", len(ids)))) < total // 2:
        raise UnsupportedError(
            f"has {total} rows by its shape, and the ranks have only {given}. The ids must cover 0 to {total - 1}"
        )
    homes = Homes(group, total)
    counts = np.zeros(homes.count, np.int32)
    for trip in homes.trips(ids, 0):
        np.add.at(counts, trip.arrived, np.int32(1))
    if not counts.all():
        raise UnsupportedError(
            f"lacks the row with id {homes.first + int(counts.argmin())} on every rank. "
            f"The ids must cover 0 to {total - 1}"
        )
    if given == total:
        return None
    is_ghost = np.zeros(len(ids), bool)
    for trip in homes.trips(ids, 0):
        is_ghost[trip.rows] = trip.back(counts[trip.arrived] > 1)
    return _Ghosts(np.flatnonzero(is_ghost), ids[is_ghost], np.flatnonzero(counts > 1))


def _take(array: Array | None, rows: np.ndarray, row_bytes: int) -> np.ndarray:
    """These rows, which are in order."""
    taken = as_rows(np.empty(len(rows) * row_bytes, np.uint8), row_bytes)
    if array is None or not len(rows):
        return taken
    memory, length = array.blocks[0][1], max(sizes.trip_bytes // row_bytes, 1)
    scratch = np.empty(length * row_bytes, np.uint8)
    for start in range(int(rows[0]), int(rows[-1]) + 1, length):
        first, last = np.searchsorted(rows, (start, start + length))
        if first < last:
            data = memory.view(start * row_bytes, (int(rows[last - 1]) + 1 - start) * row_bytes, scratch)
            taken[first:last] = as_rows(data, row_bytes).take(rows[first:last] - start)
    return taken


def _compare(homes: Homes, ghosts: _Ghosts, values: np.ndarray) -> None:
    firsts, holders = np.empty(len(ghosts.at_home), values.dtype), np.full(len(ghosts.at_home), -1)
    for trip in homes.trips(ghosts.ids, values.itemsize):
        arrived, senders = trip.there(values[trip.rows]), trip.senders()
        places = np.searchsorted(ghosts.at_home, trip.arrived)
        is_new = holders[places] < 0
        firsts[places[is_new]], holders[places[is_new]] = arrived[is_new], senders[is_new]
        if len(differing := np.flatnonzero(firsts.take(places) != arrived)):
            at = differing[0]
            ranks = sorted({int(holders[places[at]]), int(senders[at])})
            raise UnsupportedError(
                f"has copies of the row with id {homes.first + int(trip.arrived[at])} that differ, on rank "
                f"{' and rank '.join(map(str, ranks))}. Exchange the ghost rows before the save, or give the Shard "
                "only the rows that this rank owns"
            )
