"""The archive's own bookkeeping, which rank 0 does alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from relume._engine.catalog import keeper
from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.chains import Chains
from relume._engine.catalog.scan import scan
from relume._engine.cluster.topology import local_topology
from relume._engine.events import warn
from relume._engine.journal import pages
from relume._engine.options import Options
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

    def __init__(self, storage: Storage, runtime: Runtime, options: Options, run: str, claim: str) -> None:
        self.may_delete = True
        self._storage, self._options, self._run, self._claim = storage, options, run, claim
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
            if self._options.archive_deltas and not catalog.chains:  # a listing may have missed the only one
                catalog.chains[0] = Chains(
                    {copy.name: copy.size_bytes for each in catalog.inventory.values() for copy in each}
                )
            keeper.make_durable(self._storage, ())
            if self.may_delete:
                pages.sweep(self._storage)
            if catalog.lost_notes:
                warn(f"in {self._storage.location}, {catalog.lost_notes}. Rotation now leaves what is there alone.")
        if not catalog.note_names:
            keeper.write_notes(self._topology, catalog, self._token)
        return catalog

    def check(self) -> tuple[list[str], list[str]]:
        """`find_gaps`, as of now."""
        return find_gaps(scan(self._topology))

    def prepare(self, record: Record, base: str) -> tuple[dict[str, int], bool] | None:
        """The objects that make up the files of `record` that are there already, and whether `base` is there.

        None if `record` was rotated out, and so can't come back.
        """
        catalog = self._catalog = self._look()
        if record.id in catalog.notes.deleted:
            return None
        chains = catalog.chains.get(0) or Chains({})
        links = {file: chains.links(file.name) for file in record.files}
        checkpoints = {names.checkpoint_of(name) or record.id for each in links.values() for name in each}
        if self._uncollected is not None:
            self._uncollected |= checkpoints
        listings = (self._storage.list(names.folder(checkpoint)) for checkpoint in sorted(checkpoints))
        listed = {name: size_bytes for each in listings for name, size_bytes in each.items()}
        # Only another record keeps a chain in place. One that an earlier try has left may be losing its base.
        others = [each for each in catalog.records.values() if each.id != record.id and chains.deltas]
        shared = {file for each in others for file in each.files}
        present: dict[str, int] = {}
        for file, its in links.items():
            if file.name in listed:
                present |= {file.name: file.size_bytes} if listed[file.name] == file.size_bytes else {}
            elif (
                len(its) > 1 and file in shared and all(listed.get(name, -1) == chains.sizes.get(name) for name in its)
            ):
                present |= {name: listed[name] for name in its}
        if present:
            keeper.make_durable(self._storage, [record])
            chains.add(present)
        return present, base in catalog.records

    def _check_base(self, catalog: Catalog, base: str) -> None:
        if base not in catalog.records:
            raise SaveError(f"the checkpoint that its deltas build on was pruned from {self._storage.location}")

    def commit(
        self, record: Record | None, notes: Notes, owed: Collection[str], stored: Mapping[str, int] = {}, base: str = ""
    ) -> bool:
        """Write the notes, and the record, whose files are all there; then rotate. Returns whether it is new.

        `stored` has the objects that were sent for it. Any deltas among them build on the checkpoint `base`.
        """
        catalog, topology = self._look(), self._topology
        keeper.absorb_notes(topology, catalog)
        for chains in catalog.chains.values():
            chains.add(stored)
        if has_deltas := any(map(names.DELTA.fullmatch, stored)):
            self._check_base(catalog, base)
        is_new = record is not None and record.id not in catalog.records
        if record is not None and is_new:
            self._storage.put(names.record(record.id), record.dump())
            catalog.add(record)
        if has_deltas:  # a prune notes its deletions before it looks for new records, so one of us sees the other
            keeper.absorb_notes(topology, catalog)
            self._check_base(catalog, base)
        before, catalog.notes = catalog.notes, catalog.notes | catalog.applicable(notes)
        keep, best = self._options.archive_keep, self._options.best
        expired = retention.expired(catalog.records.values(), catalog.notes, keep, best) if is_new else []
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
