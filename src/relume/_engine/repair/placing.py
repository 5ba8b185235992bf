"""Where a rebuild puts things: at the volume that has them, and what is gone at the slot with the least."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from relume._engine.catalog.catalog import Catalog, Damaged
from relume._engine.cluster.topology import Topology
from relume._engine.repair.encode import PlannedSet, lay_out
from relume._format import names
from relume._format.container import DataFile
from relume._format.record import Record
from relume._format.redundancy import RedundancySet, Scheme
from relume._redundancy.schemes import NONE
from relume._redundancy.stripes import holdings


class Placer:
    """Chooses the slots for the files and redundancy sets of one checkpoint. All ranks choose the same."""

    def __init__(self, topology: Topology, catalog: Catalog, record: Record) -> None:
        self._topology, self._catalog, self._checkpoint = topology, catalog, record.id
        self._load_bytes: Counter[int] = Counter()
        self._homes: dict[str, int] = {}
        for file in record.files:
            if volumes := catalog.volumes_with(file.name):
                self._homes[file.name] = self._choose(volumes, file.size_bytes)

    def plan(
        self, loose: list[DataFile], scheme: Scheme, damaged: Damaged, map_id: str
    ) -> tuple[list[tuple[int, DataFile]], list[PlannedSet]]:
        """The slot that is to have each of the `loose` files, and the sets that are to protect them."""
        files = {file.name: file for file in loose}
        homes, planned = [], []
        for each in self._catalog.sets(self._checkpoint):
            if each.scheme == scheme and all(name in files for name in each.file_names):
                slots = self._place_set(each)
                homes += [(slot, files.pop(file[0])) for slot, file in zip(slots, each.files, strict=True) if file]
                planned.append(PlannedSet(each, slots, self._intact(each, slots, damaged)))
        others = self._place_files(files.values())
        if scheme != NONE:
            planned += lay_out(self._topology, scheme, others, names.parity_prefix(self._checkpoint, map_id))
        return homes + [(slot, file) for slot, theirs in others.items() for file in theirs], planned

    def _intact(self, redundancy_set: RedundancySet, slots: list[int], damaged: Damaged) -> set[str]:
        """The files of a set that need not be written again, if it is to lie at those slots."""
        held = [(slot, *file[:2]) for at, slot in enumerate(slots) for file in holdings(redundancy_set, at)]
        lacking = {
            names.original(name)
            for slot, name, size_bytes in held
            if self._topology.slots[slot].volume not in self._catalog.volumes_with_sound(name, size_bytes, damaged)
        }
        # Where a stripe has several parity cells, they are computed together.
        if redundancy_set.scheme.parity > 1 and not lacking.issubset(redundancy_set.file_names):
            return set()
        return {names.original(name) for _, name, _ in held} - lacking

    def _choose(self, volumes: Iterable[int], size_bytes: int, taken: Collection[str] = ()) -> int:
        """A slot at one of `volumes`, or else any, that is on none of the nodes `taken`."""
        nodes = self._topology.nodes
        slots = [slot for volume in volumes for slot in self._topology.volumes[volume] if nodes[slot] not in taken]
        slots = slots or [slot for slot, node in enumerate(nodes) if node not in taken]
        self._load_bytes[slot := min(slots, key=self._load_bytes.__getitem__)] += size_bytes
        return slot

    def _place_files(self, files: Iterable[DataFile]) -> dict[int, list[DataFile]]:
        """The files for each slot."""
        homes = defaultdict(list)
        for file in sorted(files, key=lambda file: -file.size_bytes):
            slot = self._homes[file.name] if file.name in self._homes else self._choose((), file.size_bytes)
            homes[slot].append(file)
        return homes

    def _place_set(self, redundancy_set: RedundancySet) -> list[int]:
        """A slot for each position, all on different nodes. Those of which the most is left choose first."""
        positions = range(redundancy_set.scheme.width)
        held = [list(holdings(redundancy_set, at)) for at in positions]
        left = [Counter(volume for name, _, _ in each for volume in self._catalog.volumes_with(name)) for each in held]
        most = [max(each.values(), default=0) for each in left]
        slots: dict[int, int] = {}
        for at in sorted(positions, key=lambda at: -most[at]):
            volumes = [volume for volume, count in left[at].items() if count == most[at]]
            taken = {self._topology.nodes[slot] for slot in slots.values()}
            slots[at] = self._choose(volumes, sum(size_bytes for _, size_bytes, _ in held[at]), taken)
        return [slots[at] for at in positions]
