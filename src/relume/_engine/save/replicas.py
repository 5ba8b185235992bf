"""Checking that replicas are what their contract says, since each rank writes only a share of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from relume._engine.runtime import Runtime
from relume._format.document import digest, dumps
from relume._format.sizes import sizes
from relume._group import Group
from relume._state.memory import Memory
from relume._state.snapshot import Array, Snapshot, take_shares
from relume._text import some
from relume.errors import SaveError

_SAVES_FOR_ALL = 32
_LEAST_BYTES, _PART_BYTES = 2 << 20, 1 << 20


def _due(blocks: Sequence[tuple[str, Memory]], turn: int) -> Iterator[tuple[str, Memory, int, int]]:
    """Of all those bytes in a row, one stretch, as ranges of the blocks."""
    total = sum(memory.size_bytes for _, memory in blocks)
    count = min(max(total // _LEAST_BYTES, 1), _SAVES_FOR_ALL)
    first, last = (total * (turn % count + at) // count for at in (0, 1))
    for key, memory in blocks:
        part_bytes = min(_PART_BYTES, sizes.block_bytes)
        # A part is due with the stretch in which it starts.
        for start in range(max(-(-first // part_bytes) * part_bytes, 0), min(last, memory.size_bytes), part_bytes):
            yield key, memory, start, min(part_bytes, memory.size_bytes - start)
        first, last = first - memory.size_bytes, last - memory.size_bytes


def _replicated(snapshot: Snapshot) -> list[Array]:
    return [each for each in snapshot.arrays if len(each.holders) > 1 and each.turn]


def _is_separable(array: Array) -> bool:
    """False for a distributed array, which has no meaning but as one whole."""
    return array.held is None and "axes" not in array.nodes[0]


class Replicas:
    """Compares a part of them in each save. Once they have differed, each rank saves its own."""

    def __init__(self, group: Group, runtime: Runtime, warn: Callable[[str], None]) -> None:
        self.have_drifted = False
        self._group, self._runtime, self._warn = group, runtime, warn
        self._checksums: dict[str, dict[str, str]] = {}
        """For each set of holders, by key: the checksum of the bytes whose turn it is."""
        self._turn = 0

    def look(self, snapshot: Snapshot) -> dict[str, str]:
        """Not collective. Returns what this rank has to tell the others."""
        sets: defaultdict[str, list[tuple[str, Memory]]] = defaultdict(list)
        for array in sorted(_replicated(snapshot), key=lambda each: each.key):
            if not (self.have_drifted and _is_separable(array)):
                name = f"{array.name} {array.holders[0]} {array.holders[-1]} {len(array.holders)}"
                sets[name] += [(array.key, memory) for _, memory in array.blocks]
        self._checksums = {}
        for name, blocks in sets.items():
            sums: defaultdict[str, Any] = defaultdict(xxhash.xxh3_128)
            for key, memory, start, size_bytes in _due(blocks, self._turn):
                sums[key].update(memory.view(start, size_bytes, self._runtime.scratch).data)
            self._checksums[name] = {key: each.hexdigest() for key, each in sums.items()}
        return {name: digest(dumps(each).encode()) for name, each in self._checksums.items()}

    def share(self, snapshot: Snapshot, told: Sequence[dict[str, str]]) -> None:
        """Collective, given what every rank's `look` has returned. Cut the snapshot down to this rank's share."""
        self._turn += 1
        pairs = {pair for each in told for pair in each.items()}
        if len(pairs) > len(dict(pairs)):
            with self._group.collective(SaveError, "comparing the replicas"):
                self._name_drift(snapshot, told)
        for array in filter(_is_separable, _replicated(snapshot) if self.have_drifted else ()):
            array.owner = array.turn = None
            for node in array.nodes:
                node.pop("domain", None)
        take_shares(snapshot.arrays)

    def _name_drift(self, snapshot: Snapshot, told: Sequence[dict[str, str]]) -> None:
        firsts: dict[str, int] = {}
        speakers = [firsts.setdefault(dumps(each), rank) for rank, each in enumerate(told)]
        is_speaker = speakers[self._group.rank] == self._group.rank
        details = self._group.all_gather("replicas", self._checksums if is_speaker else None)
        ranks: defaultdict[tuple[str, str], defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for rank, speaker in enumerate(speakers):
            for name, sums in details[speaker].items():
                for key, checksum in sums.items():
                    ranks[name, key][checksum].append(str(rank))
        parted = {key: list(each.values()) for (_, key), each in ranks.items() if len(each) > 1}
        if not parted:  # they hold different arrays, which the check of the layout sees to
            return
        usual, *others = sorted(next(iter(parted.values())), key=len, reverse=True)
        text = (
            f"the replicas have drifted apart: rank {some([rank for each in others for rank in each])} has other "
            f"values in {some(list(parted), 4)} than rank {some(usual, 3)}. Look for a change that only some ranks "
            "make, or for a faulty device."
        )
        if not all(_is_separable(each) for each in _replicated(snapshot) if each.key in parted):
            raise SaveError(f"{text} A checkpoint can hold only one value of a distributed array.")
        self.have_drifted = True
        self._warn(
            f"{text} From now on each rank saves its own, and a reader or another number of ranks needs reduce=. "
            f"Up to {_SAVES_FOR_ALL - 1} earlier checkpoints may hold a mix."
        )
