"""Where a rebuild puts things: at the volume that has them, and what is gone at the slot with the least."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from relume._engine.catalog.catalog import Catalog
from relume._engine.cluster.topology import Topology
from relume._format.container import DataFile
from relume._format.record import Record
from relume._format.redundancy import RedundancySet
from relume._redundancy.stripes import holdings


class Placer:
    """Chooses the slots for the files and redundancy sets of one checkpoint. All ranks choose the same."""

    def __init__(self, topology: Topology, catalog: Catalog, record: Record) -> None:
        self.topology, self.catalog, self.record = topology, catalog, record
        self._load_bytes: Counter[int] = Counter()
        self._homes: dict[str, int] = {}
        for file in record.files:
            if volumes := self.catalog.volumes_with(file.name):
                self._homes[file.name] = self._choose(volumes, file.size_bytes)

    def _choose(self, volumes: Iterable[int], size_bytes: int, taken: Collection[str] = ()) -> int:
        """A slot at one of `volumes`, or else any, that is on none of the nodes `taken`."""
        nodes = self.topology.nodes
        slots = [slot for volume in volumes for slot in self.topology.volumes[volume] if nodes[slot] not in taken]
        slots = slots or [slot for slot, node in enumerate(nodes) if node not in taken]
        self._load_bytes[slot := min(slots, key=self._load_bytes.__getitem__)] += size_bytes
        return slot

    def place_files(self, files: Iterable[DataFile]) -> dict[int, list[DataFile]]:
        """The files for each slot."""
        homes = defaultdict(list)
        for file in sorted(files, key=lambda file: -file.size_bytes):
            homes[self._homes[file.name] if file.name in self._homes else self._choose((), file.size_bytes)].append(
                file
            )
        return homes

    def place_set(self, redundancy_set: RedundancySet) -> list[int]:
        """A slot for each position, all on different nodes. Those of which the most is left choose first."""
        positions = range(redundancy_set.scheme.width)
        held = [list(holdings(redundancy_set, at)) for at in positions]
        left = [Counter(volume for name, _, _ in each for volume in self.catalog.volumes_with(name)) for each in held]
        most = [max(each.values(), default=0) for each in left]
        slots: dict[int, int] = {}
        for at in sorted(positions, key=lambda at: -most[at]):
            volumes = [volume for volume, count in left[at].items() if count == most[at]]
            taken = {self.topology.nodes[slot] for slot in slots.values()}
            slots[at] = self._choose(volumes, sum(size_bytes for _, size_bytes, _ in held[at]), taken)
        return [slots[at] for at in positions]
