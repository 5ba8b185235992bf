"""Settling between the ranks what is one array, whether it is whole, and who writes it.

Each step has a short `question`, and all of those travel in one collective. `settle` gets every rank's, and talks
further only if they show that there is something to do.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from relume._engine.cluster.rows import Homes, as_rows
from relume._engine.cluster.topology import Topology
from relume._engine.save.copies import batched
from relume._format.container import checksum
from relume._format.document import digest, dumps
from relume._format.manifest import ALL_RANKS, IDS
from relume._format.sizes import sizes
from relume._group import Group
from relume._plan.directory import layout_faults, route
from relume._state.arrays import Ids
from relume._state.memory import Memory
from relume._state.nodes import UnsupportedError
from relume._state.snapshot import Array, Snapshot, take_shares
from relume.errors import SaveError

_WORTH_SHARING_BYTES = 1024


class Step(Protocol):
    """One thing that the ranks settle before a save."""

    def question(self, topology: Topology, snapshot: Snapshot, /) -> Any: ...

    def settle(self, topology: Topology, snapshot: Snapshot, everyone: Sequence[Any], /) -> None: ...


class LayoutCheck:
    """Fails a save whose pieces do not cover each shared array exactly once."""

    def __init__(self) -> None:
        self._passed: list[Any] = []
        self._claims: list[Any] = []

    def question(self, topology: Topology, snapshot: Snapshot) -> int:
        self._claims = [
            (array.key, array.owner, array.nodes[0]["dtype"], array.nodes[0]["shape"], _boxes(array))
            for array in snapshot.arrays
            if array.owner is not None
        ]
        return int(self._claims != self._passed)

    def settle(self, topology: Topology, snapshot: Snapshot, have_changed: Sequence[int]) -> None:
        claims, self._claims = self._claims, []
        if not any(have_changed):
            return
        if faults := layout_faults(topology.group.all_to_all("layout", route(claims, topology.group.size))):
            more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
            raise SaveError(
                f"cannot save {'; '.join(faults[:5])}{more}. If it is a Shard, correct its offset or shape."
            )
        topology.group.all_gather("layout")
        self._passed = claims


class TwinCheck:
    """Gives a checksum to each array that several parts of the job hold under one key.

    FSDP2 under tensor parallelism shards the layers that are not split once for each tensor-parallel rank.
    Only a checksum tells such twins from pipeline stages that use the same names.
    """

    def __init__(self) -> None:
        self._asked: list[Any] = []
        self._doubled: set[str] = set()

    def question(self, topology: Topology, snapshot: Snapshot) -> tuple[int, int]:
        asked = [(key, array.owner) for key, array in _held_by_some(snapshot).items()]
        return int(any(owner for _, owner in asked)), int(asked != self._asked)

    def settle(self, topology: Topology, snapshot: Snapshot, everyone: Sequence[tuple[int, int]]) -> None:
        group, (is_apart, is_new) = topology.group, zip(*everyone, strict=True)
        if not any(is_apart):
            return
        arrays = _held_by_some(snapshot)
        if any(is_new):
            asked = [(key, array.owner) for key, array in arrays.items()]
            mail = group.all_to_all("copies", route(asked, group.size))
            counts = Counter(key for key, _ in {tuple(row) for rows in mail.values() for row in rows})
            answers = {rank: [key for key, _ in rows if counts[key] > 1] for rank, rows in mail.items()}
            self._asked, self._doubled = (
                asked,
                {key for keys in group.all_to_all("copies", answers).values() for key in keys},
            )
        doubled = [arrays[key] for key in sorted(self._doubled)]
        parts = (
            (array.key, array.owner, dumps([_boxes(array), content]) if _boxes(array) else "")
            for array, content in zip(doubled, digests(topology, doubled), strict=True)
        )
        mail = group.all_to_all("copies", route(parts, group.size))
        wholes: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
        for key, owner, part in (row for rows in mail.values() for row in rows):
            wholes[key, owner].append(part)
        sums = {whole: digest("".join(sorted(each)).encode()) for whole, each in wholes.items()}
        replies = {rank: [(key, sums[key, owner]) for key, owner, _ in rows] for rank, rows in mail.items()}
        for key, content in (row for rows in group.all_to_all("copies", replies).values() for row in rows):
            for leaf in arrays[key].nodes:
                leaf["digest"] = content


def _held_by_some(snapshot: Snapshot) -> dict[str, Array]:
    return {array.key: array for array in snapshot.arrays if array.owner not in (None, ALL_RANKS)}


def _boxes(array: Array) -> list[Any]:
    return [(offset, memory.shape) for offset, memory in array.blocks if memory.size_bytes]


class EqualArrays:
    """Checksums each rank's own arrays. Those that prove equal are written once, each holder taking a share."""

    def __init__(self) -> None:
        self._bundles: dict[str, list[Array]] = {}

    def question(self, topology: Topology, snapshot: Snapshot) -> list[str]:
        """Arrays are compared in bundles, so that a rank tells the others a few checksums and not one an array."""
        if topology.group.size == 1:
            return []
        own = [array for array in snapshot.arrays if array.owner is None and not array.ids and array.name != IDS]
        bundles: defaultdict[tuple[str, bool, bool], list[tuple[str, str, Array]]] = defaultdict(list)
        for array, content in zip(own, digests(topology, own), strict=True):
            first = array.nodes[0]
            for leaf in array.nodes:
                if not leaf.get("lead"):
                    leaf["digest"] = content
            if sum(memory.size_bytes for _, memory in array.blocks) >= _WORTH_SHARING_BYTES:
                row = array.key, f"{first['dtype']}{first['shape']}{content}", array
                bundles[array.name, array.is_frozen, "lead" in first].append(row)
        self._bundles = {
            digest(dumps([name, sorted(row[:2] for row in rows)]).encode()): [array for _, _, array in rows]
            for name, rows in bundles.items()
        }
        return list(self._bundles)

    def settle(self, topology: Topology, snapshot: Snapshot, everyone: Sequence[list[str]]) -> None:
        for content, arrays in self._bundles.items():
            holders = [rank for rank, theirs in enumerate(everyone) if content in theirs]
            if len(holders) > 1:
                turn = holders.index(topology.group.rank), len(holders), holders[0]
                for array in arrays:
                    array.owner, array.turn = holders[0], turn
                    for leaf in array.nodes:
                        leaf["domain"] = holders[0]
                take_shares(arrays)


def digests(topology: Topology, arrays: list[Array]) -> list[str]:
    """A checksum of what this rank is to write of each."""
    parts = [
        [(memory, start) for _, memory in array.blocks for start in range(0, memory.size_bytes, sizes.block_bytes)]
        for array in arrays
    ]
    sums: dict[tuple[Memory, int], bytes] = {}

    def size_bytes(part: tuple[Memory, int]) -> int:
        return min(sizes.block_bytes, part[0].size_bytes - part[1])

    def hash_all(batch: list[tuple[Memory, int]]) -> None:
        for part in batch:
            sums[part] = checksum(part[0].view(part[1], size_bytes(part), topology.runtime.scratch).data)

    topology.runtime.map(
        hash_all,
        batched(((size_bytes(part), part) for each in parts for part in each), sizes.block_bytes),
        topology.runtime.cores,
    )
    return [digest(b"".join(sums[part] for part in each)) for each in parts]


class _Ghosts(NamedTuple):
    """The rows that occur more than once."""

    rows: np.ndarray
    """Where they are among this rank's own."""
    ids: np.ndarray
    at_home: np.ndarray
    """The indices of those in this rank's range, in order."""


class RowCheck:
    """Fails a save whose rows by id leave one out, or differ. While the ids stay the same, only ghosts travel."""

    def __init__(self) -> None:
        self._known: dict[Any, _Ghosts | None] = {}

    def question(self, topology: Topology, snapshot: Snapshot) -> int:
        return int(any(array.ids is not None for array in snapshot.arrays))

    def settle(self, topology: Topology, snapshot: Snapshot, have_ids: Sequence[int]) -> None:
        if not any(have_ids):
            self._known = {}
            return
        group = topology.group
        ids = {array.key: array.ids for array in snapshot.arrays if array.ids is not None}
        distinct = list({id(each): each for each in ids.values()}.values())
        contents = dict(zip(map(id, distinct), digests(topology, distinct), strict=True))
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
        indices = np.searchsorted(ghosts.at_home, trip.arrived)
        is_new = holders[indices] < 0
        firsts[indices[is_new]], holders[indices[is_new]] = arrived[is_new], senders[is_new]
        if len(differing := np.flatnonzero(firsts.take(indices) != arrived)):
            at = differing[0]
            ranks = sorted({int(holders[indices[at]]), int(senders[at])})
            raise UnsupportedError(
                f"has copies of the row with id {homes.first + int(trip.arrived[at])} that differ, on rank "
                f"{' and rank '.join(map(str, ranks))}. Exchange the ghost rows before the save, or give the Shard "
                "only the rows that this rank owns"
            )
