"""The archive's own bookkeeping, which rank 0 does alone."""

from __future__ import annotations

from collections.abc import Collection

from relume._engine.catalog import keeper
from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.scan import scan
from relume._engine.cluster.topology import local_topology
from relume._engine.events import warn
from relume._engine.runtime import Runtime
from relume._format import names
from relume._format.notes import Notes
from relume._format.record import Record
from relume._policy import retention
from relume._storage import Storage
from relume.errors import SaveError, _FencedError


def find_gaps(archived: Catalog) -> tuple[list[str], list[str]]:
    """The checkpoints that an archive holds whole, and those that it should hold and does not."""

    def is_whole(record: Record) -> bool:
        copies = ((file, archived.copies(file.name)) for file in record.files)
        return all(any(copy.size_bytes == file.size_bytes for copy in each) for file, each in copies)

    whole = {checkpoint for checkpoint, record in archived.records.items() if is_whole(record)}
    return sorted(whole), sorted({*archived.records, *archived.unreadable} - whole)


class ArchiveIndex:
    """The writer of the archive's claim, records and notes. It is replaced after a call of its has stalled."""

    def __init__(
        self, storage: Storage, runtime: Runtime, keep: int | None, best: str | None, run: str, claim: str
    ) -> None:
        self.may_delete = True
        self._storage, self._keep, self._best, self._run, self._claim = storage, keep, best, run, claim
        self._topology = local_topology(runtime, [storage])
        self._token = runtime.token()  # so that a note which lands late replaces none of a later worker's
        self._catalog: Catalog | None = None
        self._uncollected: set[str] | None = None
        """Where leftovers may be; None for anywhere."""

    def _look(self) -> Catalog:
        """The catalog, with the claim checked. It is kept again only once the caller's work has succeeded."""
        catalog, self._catalog = self._catalog, None
        is_new = catalog is None
        catalog = catalog or scan(self._topology)
        if catalog.run not in (None, self._run):
            raise _FencedError(f"{self._storage.location} holds another run; give each run an archive of its own")
        if catalog.stale:
            raise SaveError(catalog.stale)
        catalog.run = self._run
        keeper.take_over(self._topology, catalog, self._claim)
        if is_new:
            self._uncollected = None
            keeper.make_durable(self._storage, ())
            if catalog.lost_notes:
                warn(f"in {self._storage.location}, {catalog.lost_notes}. Rotation now leaves what is there alone.")
        if not catalog.note_names:
            keeper.write_notes(self._topology, catalog, self._token)
        return catalog

    def check(self) -> tuple[list[str], list[str]]:
        """`find_gaps`, as of now."""
        return find_gaps(scan(self._topology))

    def prepare(self, record: Record) -> list[str] | None:
        """The files of `record` that are there already; None if it was rotated out, and so can't come back."""
        catalog = self._catalog = self._look()
        if record.id in catalog.notes.deleted:
            return None
        sizes = {file.name: file.size_bytes for file in record.files}
        checkpoints = set(filter(None, map(names.checkpoint_of, sizes)))
        if self._uncollected is not None:
            self._uncollected |= checkpoints
        listings = (self._storage.list(names.folder(checkpoint)) for checkpoint in sorted(checkpoints))
        present = [name for each in listings for name, size_bytes in each.items() if sizes.get(name) == size_bytes]
        if present:
            keeper.make_durable(self._storage, [record])
        return present

    def commit(self, record: Record | None, notes: Notes, owed: Collection[str]) -> bool:
        """Write the notes, and the record, whose files are all there; then rotate. Returns whether it is new."""
        catalog, topology = self._look(), self._topology
        keeper.absorb_notes(topology, catalog)
        is_new = record is not None and record.id not in catalog.records
        if record is not None and is_new:
            self._storage.put(names.record(record.id), record.dump())
            catalog.add(record)
        before, catalog.notes = catalog.notes, catalog.notes | catalog.applicable(notes)
        expired = retention.expired(catalog.records.values(), catalog.notes, self._keep, self._best) if is_new else []
        copies = 1 if before == catalog.notes else 2
        if not self.may_delete:
            keeper.write_notes(topology, catalog, self._token, copies=copies)
            return is_new
        ours = (self._claim[-16:], *owed)
        try:
            failure = keeper.remove(
                topology, catalog, self._token, expired, self._uncollected, copies=copies, ours=ours
            )
        except _FencedError:  # a write that had seemed to fail has landed, or there is a later claim
            keeper.check_claim(self._storage, self._claim)
            return is_new
        if failure:
            warn(f"old files could not be removed from the archive, and will be tried again: {failure}")
        self._catalog, self._uncollected = catalog, None if failure else set()
        return is_new
