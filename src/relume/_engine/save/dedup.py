"""Settling between the ranks what is one array and who writes it."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from relume._engine.cluster.topology import Topology
from relume._engine.save.copies import batched
from relume._format.container import checksum
from relume._format.document import digest, dumps
from relume._format.manifest import ALL_RANKS, IDS
from relume._format.sizes import sizes
from relume._plan.directory import layout_faults, route
from relume._state.memory import Memory
from relume._state.snapshot import Array, Snapshot, take_shares
from relume.errors import SaveError

_WORTH_SHARING_BYTES = 1024


class LayoutCheck:
    """Fails a save whose blocks do not cover each shared array exactly once."""

    def __init__(self) -> None:
        self._passed: list[Any] = []

    def run(self, topology: Topology, snapshot: Snapshot) -> None:
        claims = [
            (array.key, array.owner, array.nodes[0]["dtype"], array.nodes[0]["shape"], _boxes(array))
            for array in snapshot.arrays
            if array.owner is not None
        ]
        if not any(topology.group.all_gather("layout", claims != self._passed)):
            return
        if faults := layout_faults(topology.group.all_to_all("layout", route(claims, topology.group.size))):
            more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
            raise SaveError(
                f"cannot save {'; '.join(faults[:5])}{more}. If it is a Shard, correct its offset or shape."
            )
        topology.group.all_gather("layout")
        self._passed = claims


class CopyCheck:
    """Gives a checksum to each array that several parts of the job hold under one key.

    FSDP2 under tensor parallelism shards the layers that are not split once for each tensor-parallel rank.
    Only a checksum tells such copies from pipeline stages that use the same names.
    """

    def __init__(self) -> None:
        self._asked: list[Any] = []
        self._doubled: set[str] = set()

    def run(self, topology: Topology, snapshot: Snapshot) -> None:
        group = topology.group
        arrays = {array.key: array for array in snapshot.arrays if array.owner not in (None, ALL_RANKS)}
        asked = [(key, array.owner) for key, array in arrays.items()]
        is_apart, is_new = zip(
            *group.all_gather("copies", [any(at for _, at in asked), asked != self._asked]), strict=True
        )
        if not any(is_apart):
            return
        if any(is_new):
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
            for node in arrays[key].nodes:
                node["digest"] = content


def _boxes(array: Array) -> list[Any]:
    return [(offset, memory.shape) for offset, memory in array.blocks if memory.size_bytes]


def share_equal_arrays(topology: Topology, snapshot: Snapshot) -> None:
    """Checksum each rank's own arrays, and write those that prove equal once, each holder taking a share."""
    if topology.group.size == 1:
        return
    own = [array for array in snapshot.arrays if array.owner is None and not array.ids and array.name != IDS]
    bundles: defaultdict[str, list[tuple[str, str, Array]]] = defaultdict(list)
    for array, content in zip(own, digests(topology, own), strict=True):
        first = array.nodes[0]
        for node in array.nodes:
            if not node.get("lead"):
                node["digest"] = content
        if sum(memory.size_bytes for _, memory in array.blocks) >= _WORTH_SHARING_BYTES:
            # Compared in bundles, so that a rank tells the others a few checksums and not one an array.
            bundle = dumps([array.name, array.is_frozen, "lead" in first])
            bundles[bundle].append((array.key, f"{first['dtype']}{first['shape']}{content}", array))
    mine = {name: digest(dumps(sorted(row[:2] for row in rows)).encode()) for name, rows in bundles.items()}
    everyone = topology.group.all_gather("equal", mine)
    for name, rows in bundles.items():
        holders = [rank for rank, theirs in enumerate(everyone) if theirs.get(name) == mine[name]]
        if len(holders) > 1:
            turn = holders.index(topology.group.rank), len(holders), holders[0]
            for _, _, array in rows:
                array.owner, array.turn = holders[0], turn
                for node in array.nodes:
                    node["domain"] = holders[0]
            take_shares(array for _, _, array in rows)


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
