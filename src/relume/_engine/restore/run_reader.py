"""A run opened for reading, and the search for the newest checkpoint that can be made whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.history import Choice, History
from relume._engine.catalog.scan import scan
from relume._engine.cluster.topology import Slot, Topology
from relume._engine.restore.deltas import ChainReader
from relume._engine.restore.fetch import Fetcher
from relume._engine.restore.loader import malformed_as_damage
from relume._engine.restore.reader import CheckpointReader
from relume._format.record import Record
from relume._storage import Source, Storage
from relume._storage.held import HeldFiles
from relume._text import some
from relume.errors import CheckpointError, UnrecoverableError, _DamageError, _UnreachableError


class Found(NamedTuple):
    """The checkpoint that could be used."""

    reader: CheckpointReader
    passed_over: dict[str, str]
    """Newer checkpoints that could not be used, with the reason."""
    damaged: Collection[tuple[int, str]] = ()
    """The volume and name of each copy that failed any rank, once the ranks have told one another."""


class RunReader:
    """A run's folder and archive, scanned and open for reading. Making it is collective, like its methods."""

    def __init__(self, topology: Topology, archive: Storage | None = None) -> None:
        self.topology = topology
        self.archive = archive
        self.archived: Catalog | None = None
        self.archive_failure: str | None = None
        self.held: HeldFiles | None = None
        """Files that a reader has at hand, and that are tried first."""
        with topology.group.collective(CheckpointError, f"reading {topology.location}"):
            self.catalog = scan(topology)
        if archive is not None:
            try:
                with topology.group.collective(_UnreachableError, f"reading the archive {archive.location}"):
                    storages = {0: archive} if topology.group.rank == 0 else {}
                    self.archived = scan(Topology(topology.group, topology.runtime, [Slot(0, 0, "")], storages))
            except _UnreachableError as error:
                if topology.group.broken:
                    raise
                self.archive_failure = str(error)
        self.history = History(self.catalog, self.archived)
        if self.archived is not None:  # a copy that was cut short has left files there, and no record
            self.archived.add_chained(self.catalog.records.values())

    @property
    def next_attempt(self) -> int:
        """The number for a claim that is later than all in the folder and the archive."""
        return max(self.catalog.attempt, self.archived.attempt if self.archived else 0) + 1

    def archive_with(self, record: Record) -> Storage | None:
        """The archive, if it has any file of `record`."""
        inventory = self.archived.inventory if self.archived and not self.archive_failure else {}
        return self.archive if any(file.name in inventory for file in record.files) else None

    @cached_property
    def _stored_bytes(self) -> int:
        inventories = (catalog.inventory for catalog in (self.catalog, self.archived) if catalog)
        return sum(copy.size_bytes for each in inventories for copies in each.values() for copy in copies)

    def fetcher(self, record: Record) -> Fetcher:
        archive: Source | None = self.archive_with(record)
        if archive is not None and self.archived is not None and self.archived.chains:
            archive = ChainReader(archive, self.archived.chains[0], self.topology.runtime)
        return Fetcher(self.topology, self.catalog, archive, self.held)

    def read(self, record: Record) -> CheckpointReader:
        with malformed_as_damage():
            return CheckpointReader(self.fetcher(record), record, self._stored_bytes)

    def check_fresh(self) -> None:
        """Raise if the listings are out of date. Whoever is to write must not go by them."""
        if stale := self.catalog.stale or (self.archived and self.archived.stale):
            raise CheckpointError(f"nothing was changed in {self.topology.location}, since {stale}.")

    def check_kept(self, record: Record) -> None:
        """For a checkpoint that could not be read: raise if that is because it has been deleted meanwhile."""
        is_deleted = False
        with suppress(OSError, CheckpointError):
            is_deleted = record.id in scan(self.topology).notes.deleted
        if is_deleted:
            raise UnrecoverableError(
                f"step {record.step} in {self.topology.location} was rotated out or pruned after it was opened. Open "
                "the run again; to keep a checkpoint of a live job, tag it."
            ) from None

    def check_present(self, record: Record) -> None:
        archived = self.archived.inventory if self.archived and not self.archive_failure else {}
        if missing := [file.name for file in self.catalog.missing(record) if file.name not in archived]:
            raise _DamageError(f"missing beyond what redundancy can rebuild: {some(missing, 4)}")

    def candidates(self, choice: Choice, best: str | None = None) -> list[Record]:
        """What to try for `choice`, in order."""
        history = self.history
        if choice.text is None:
            return history.newest_first()
        record = history.find(choice, best)
        if history.is_bad(record.id):
            raise UnrecoverableError(f"the checkpoint with {choice.text} is marked bad. {history.summary()}")
        return [record]

    def first_whole(
        self, candidates: Sequence[Record], use: Callable[[CheckpointReader], object], *, is_newest: bool
    ) -> Found:
        """Apply `use` to each in turn, until one turns out not to be damaged."""
        failures: dict[str, str] = {}
        for record in candidates:
            try:
                with self.topology.group.collective(CheckpointError, f"restoring step {record.step}"):
                    self.check_present(record)
                    reader = self.read(record)
                    with malformed_as_damage():
                        use(reader)
            except (_DamageError, _UnreachableError) as error:
                if self.topology.group.broken:
                    raise
                if isinstance(error, _UnreachableError):
                    self.archive_failure = str(error)
                failures[record.id] = f"step {record.step}: {error}"
                continue
            return Found(reader, failures | (self.history.lost_after(record) if is_newest else {}))
        reasons = "".join(f"\n  - {reason}" for reason in list(failures.values())[:10])
        if self.archive_failure:
            reasons += f"\n  - {self.archive_failure}"
        raise UnrecoverableError(
            f"{self.topology.location} has had checkpoints, but none that may be used is whole. "
            f"{self.history.summary()}{reasons}\nNothing was deleted. Bring back the missing nodes or the archive; "
            "`relume verify` shows what is there. To start afresh, use another folder."
        )
