"""What state each checkpoint is in. Collective; it reads, and changes nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from relume._engine.catalog import keeper
from relume._engine.catalog.catalog import Catalog, StoredFile
from relume._engine.catalog.scan import list_volume, scan
from relume._engine.cluster.topology import Topology
from relume._engine.events import Watch
from relume._engine.repair.rebuild import intact_sets
from relume._engine.repair.scrub import Problems, plan_checks, run_checks
from relume._engine.restore.fetch import BlockRead
from relume._engine.restore.run_reader import RunReader
from relume._format import names
from relume._format.container import DataFile
from relume._format.notes import DAMAGED
from relume._format.record import Record
from relume._format.redundancy import RedundancySet, Scheme
from relume._redundancy import schemes
from relume._redundancy.stripes import Stripe, holdings
from relume.errors import CheckpointError, _DamageError

SOUND, REPAIRABLE, LOST = "sound", "repairable", "lost"


class Fault(NamedTuple):
    """What is wrong with a file."""

    volume: int | None
    """None where nobody knows where the file should be."""
    name: str
    problem: str


@dataclass
class Verdict:
    """The state of one checkpoint."""

    record: Record
    scheme: Scheme
    """The redundancy that it was last given."""
    faults: list[Fault] = field(default_factory=list)
    loss: str | None = None
    """Why it can't be made whole."""
    spare_nodes: int = 0
    """How many more nodes may be lost, whichever they are, without help from the archive."""

    @property
    def state(self) -> str:
        return LOST if self.loss else REPAIRABLE if self.faults else SOUND


def leftovers(topology: Topology, catalog: Catalog) -> list[StoredFile]:
    """The files that we wrote and that nothing needs."""
    mine: list[StoredFile] = []
    for volume, storage in topology.managed.items():
        listing = list_volume(storage)
        found = keeper.leftovers(catalog, listing)
        mine += [StoredFile(volume, name, listing[name]) for name in found if name[-1] != "/"]
    return [StoredFile(*each) for theirs in topology.group.all_gather("leftovers", mine) for each in theirs]


def fitted(topology: Topology, scheme: Scheme) -> Scheme:
    """The strongest scheme up to `scheme` that the nodes allow."""
    return schemes.strongest_within(scheme, len(set(topology.nodes)))


class Verifier:
    """Judges checkpoints as it is made. With `is_deep` it reads every block; without, the right size passes."""

    def __init__(
        self, run_reader: RunReader, records: Sequence[Record], *, is_deep: bool, watch: Watch | None = None
    ) -> None:
        self._run_reader = run_reader
        self._topology, self._catalog = topology, catalog = run_reader.topology, run_reader.catalog
        self._is_deep = is_deep
        self._watch: Watch = watch or (lambda task, size_bytes: nullcontext(int))
        with topology.group.collective(CheckpointError, f"checking {topology.location}"):
            self.damaged = self._inspect(records)
            """What is wrong with each damaged copy, by volume and name."""
            self.verdicts = [self._judge(record) for record in records]
            self.unreadable = run_reader.history.unreadable
            """The checkpoints whose records are lost, with the reason."""
            notes = {key: why for key, why in catalog.damaged_documents.items() if names.NOTE.fullmatch(key[1])}
            lost_notes = catalog.lost_notes
            if notes or lost_notes or self.unreadable or any(verdict.state != SOUND for verdict in self.verdicts):
                later = scan(topology)  # a live job may have deleted them meanwhile
                deleted = later.notes.deleted
                notes = {key: why for key, why in notes.items() if key[1] in later.note_names}
                self.unreadable = {each: why for each, why in self.unreadable.items() if each not in deleted}
                # Its notes may be unread, but a record goes before its files.
                gone = {each for each in catalog.records if each in deleted or not later.knows(each)}
                self.verdicts = [each for each in self.verdicts if each.record.id not in gone]
                lost_notes = lost_notes and later.lost_notes
        self.faults = [Fault(volume, name, problem) for (volume, name), problem in sorted(notes.items())]
        """Damage that belongs to no one checkpoint."""
        if lost_notes and not self.faults:
            self.faults.append(Fault(None, f"{names.NOTES}/", "it is missing"))

    def _intact(self, name: str) -> list[StoredFile]:
        return [copy for copy in self._catalog.copies(name) if copy[:2] not in self.damaged]

    def _inspect(self, records: Sequence[Record]) -> Problems:
        checks, problems = plan_checks(self._topology, self._catalog, (file for each in records for file in each.files))
        checks = checks if self._is_deep else []
        with self._watch("reading", sum(each.size_bytes for each in checks)) as advance:
            return problems | run_checks(self._topology, checks, advance)

    def _judge(self, record: Record) -> Verdict:
        catalog = self._catalog
        map_name, sets = max(catalog.maps.get(record.id, {}).items(), default=(None, []))
        verdict = Verdict(record, sets[0].scheme if sets else schemes.NONE, loss=self._loss(record))
        if record.id not in catalog.records:
            # Older ones are in the archive alone because they were rotated out here.
            if self._run_reader.history.newest_first()[:1] == [record]:
                verdict.faults.append(Fault(None, names.record(record.id), "it is only in the archive"))
            return verdict
        for file in record.files:
            if not catalog.volumes_with(file.name):
                last = next((each.links(file.name)[-1] for each in catalog.chains.values()), file.name)
                problem = "it is missing" if last == file.name else f"its delta builds on {last}, which is missing"
                verdict.faults.append(Fault(None, file.name, problem))
            verdict.faults += self._damage_of(file.name)
        if map_name is None and self._had_map(record):
            verdict.scheme = schemes.cheapest(len(set(self._topology.nodes)))
        self._check_redundancy(verdict, sets)
        for volume, present in catalog.sound_documents.items():
            verdict.faults += [
                Fault(volume, name, catalog.damaged_documents.get((volume, name), "it is missing"))
                for name in (names.record(record.id), map_name)
                if name and name not in present
            ]
        if self._is_deep and verdict.state == SOUND and catalog.notes.mark(record.id) == DAMAGED:
            verdict.faults.append(Fault(None, names.record(record.id), "it is marked damaged, and no longer is"))
        if not verdict.loss:
            verdict.spare_nodes = max(0, min(map(self._nodes_to_lose, record.files)) - 1)
        return verdict

    def _had_map(self, record: Record) -> bool:
        """Whether anything is left of a map that can't be read."""
        catalog = self._catalog
        signs = [name for _, name in catalog.damaged_documents]
        signs += [name for name in catalog.inventory if name.endswith(".bin")]
        is_copied = any(copy.name != file.name for file in record.files for copy in self._catalog.copies(file.name))
        return is_copied or record.id in map(names.checkpoint_of, signs)

    def _damage_of(self, name: str) -> list[Fault]:
        return [Fault(*copy[:2], why) for copy in self._catalog.copies(name) if (why := self.damaged.get(copy[:2]))]

    def _check_redundancy(self, verdict: Verdict, sets: list[RedundancySet]) -> None:
        record, scheme = verdict.record, fitted(self._topology, verdict.scheme)
        if scheme == schemes.NONE:
            return
        files = {file.name for file in record.files}
        held = {name for each in sets for at in range(each.scheme.width) for name, _, _ in holdings(each, at)}
        for name in sorted({*map(names.original, held)} - files):
            verdict.faults += self._damage_of(name)
        _, unprotected = intact_sets(self._topology, self._catalog, record, scheme, self.damaged)
        if unprotected:
            missing = [name for name in sorted(held - files) if not self._catalog.volumes_with(name)]
            verdict.faults += [Fault(None, name, "it is missing") for name in missing]
            if not verdict.faults:
                verdict.faults.append(Fault(None, names.folder(record.id), f"it is not protected by {scheme} here"))

    def _loss(self, record: Record) -> str | None:
        """Try what a restore would, on the files that have no intact copy."""
        run_reader, group = self._run_reader, self._topology.group
        try:
            with group.collective(CheckpointError, f"checking step {record.step}"):
                run_reader.check_present(record)
                broken = [file for file in record.files if not self._intact(file.name)]
                if self._is_deep:
                    mine = broken[group.rank :: group.size]
                    with self._watch(f"trying step {record.step}", sum(file.body_bytes for file in mine)) as advance:
                        blocks = ((file, block) for file in mine for block in range(file.blocks))
                        reads = [BlockRead(*each, lambda data: advance(len(data))) for each in blocks]
                        run_reader.fetcher(record).fetch(reads)
                    run_reader.read(record)
                elif run_reader.archive_with(record) is None:
                    for file in broken:
                        if not any(self._catalog.sets_with(file.name)):
                            raise _DamageError(f"{file.name} has the wrong size, and there is no other copy")
        except _DamageError as error:
            if group.broken:
                raise
            return str(error)
        return None

    def _nodes_with(self, name: str) -> set[str]:
        return {self._topology.nodes[self._topology.volumes[copy.volume][0]] for copy in self._intact(name)}

    def _nodes_to_lose(self, file: DataFile) -> int:
        """The fewest nodes whose loss would be the end of a file."""
        own = self._nodes_with(file.name)
        counts = [len(own)]
        for redundancy_set in self._catalog.sets_with(file.name):
            cells = range(min(redundancy_set.scheme.data, -(-file.size_bytes // redundancy_set.cell_bytes)))
            stripes = (Stripe.of_data(redundancy_set, redundancy_set.position_of(file.name), cell)[0] for cell in cells)
            counts.append(min(self._nodes_to_break(stripe, file, own, redundancy_set.scheme) for stripe in stripes))
        return max(counts)

    def _nodes_to_break(self, stripe: Stripe, file: DataFile, own: Collection[str], scheme: Scheme) -> int:
        others = [self._nodes_with(cell.name) for cell in stripe.cells() if cell.size_bytes and cell.name != file.name]
        gone = set(own)
        for _ in range(min(scheme.parity, len(others))):
            others.sort(key=lambda nodes: len(nodes - gone), reverse=True)
            gone |= others.pop()
        return len(gone)
