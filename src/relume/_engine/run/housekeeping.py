"""A job's care of its folder: the claim, the marks, protection of what is kept, and deletion of what is not."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from relume._engine.catalog import keeper
from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.scan import scan
from relume._engine.cluster.topology import Topology
from relume._engine.events import Reporter, size_text
from relume._engine.repair.rebuild import rebuild
from relume._engine.repair.scrub import Problems, first_checks, plan_checks, run_checks
from relume._engine.restore.run_reader import Found, RunReader
from relume._format import names
from relume._format.notes import DAMAGED, SOUND, Notes, Strike
from relume._format.record import Record
from relume._format.redundancy import Scheme
from relume._format.sizes import sizes
from relume._policy import retention
from relume._redundancy import schemes
from relume.errors import CheckpointError, SaveError, _DamageError, _FencedError, _FullError


class Housekeeper:
    """Owns the catalog of the folder that a job writes to. Every method is collective."""

    def __init__(self, topology: Topology, token: str, reporter: Reporter) -> None:
        self.catalog = Catalog()
        self._topology, self._token, self._reporter = topology, token, reporter
        self._attempt = self._sequence = 0
        self._horizon: str | None = None
        """Set for as long as an earlier start may still be writing."""
        self._uncollected: set[str] | None = None
        """The checkpoints in whose folders there may be leftovers; None for anywhere."""
        self._is_sure = True
        """False while the outcome of a write is unknown. Nothing is deleted until the folder has been read again."""
        self._is_noted = self._is_scrubbed = False
        self._was_refused = False
        """Whether the first start met a later claim. Another try is then a first start again."""
        self.is_protected = False
        """Whether the start has seen to the redundancy of all that is kept."""

    @property
    def claim(self) -> str:
        return names.claim(self._attempt, self._token)

    @property
    def has_claimed(self) -> bool:
        """Whether all volumes have had this job's claim and a first note."""
        return self.catalog.claim == self.claim and self._is_noted

    def next_id(self) -> str:
        self._sequence += 1
        return names.checkpoint_id(self._attempt, self._sequence, self._token)

    @contextmanager
    def tolerating(self, doing: str, *, vote: bool = True) -> Iterator[None]:
        """For work without which every checkpoint is still safe."""
        try:
            with self._topology.group.collective(SaveError, doing, vote=vote):
                yield
        except CheckpointError as error:
            if self._topology.group.broken:
                raise
            self._is_sure &= not isinstance(error, _FencedError)
            self._reporter.warn(f"the job goes on, but {error}")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """For work that an interrupt could leave with the catalog and the folder at odds."""
        was_sure, self._is_sure = self._is_sure, False
        try:
            yield
        except Exception:  # all ranks hear of it, and each step leaves the catalog right when it fails
            self._is_sure = was_sure
            raise
        self._is_sure = was_sure

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around a save."""
        uncollected, self._uncollected = self._uncollected, None
        deleted = self.catalog.notes.deleted
        try:
            with self._changing():
                yield
        except CheckpointError as error:
            if self._horizon and not self._topology.group.broken and not isinstance(error, _FencedError):
                self._horizon = None  # the earlier start has been told by now, and its files may be what fills the disk
                self._collect_garbage(has_news=self.catalog.notes.deleted != deleted)
            raise
        self._uncollected, self._horizon = None if self._horizon else uncollected, None

    def adopt(self, run_reader: RunReader) -> None:
        """Go by what `run_reader` has found."""
        catalog, history = run_reader.catalog, run_reader.history
        # Before a first commit, the note that is there may never have been synced.
        self._is_noted = bool(catalog.note_names and catalog.records)
        # A second resume keeps the run that the first has settled on, since the archive has been told of it.
        catalog.run, catalog.notes = history.run or self.catalog.run or self._token, history.notes
        # The archive's record stands in for a lost one, even where only the files are left to tell of that loss.
        lost = [
            each
            for each in history.records.values()
            if each.id in catalog.unreadable or (not catalog.knows(each.id) and not catalog.missing(each))
        ]
        catalog.add(*lost)
        self.catalog, self._uncollected, self._is_sure = catalog, None, True

    def take(self, run_reader: RunReader, found: Found | None) -> bool:
        """At a start: claim the folder, and note what the restore has found. False if that could not be done."""
        topology = self._topology
        self.adopt(run_reader)
        self.is_protected = False
        catalog = self.catalog
        if is_first := not self._attempt or self._was_refused:
            # A job that is saving there now keeps the folder, as it would under a lock that worked.
            keeper.check_unchanged(topology.managed.values(), catalog)
            self._horizon = keeper.find_horizon(topology, catalog, trusts_other_hosts=True)
            # Whatever the lock says, an earlier start's first record may yet land beside ours.
            if catalog.claim and not run_reader.history.run:
                catalog.run = catalog.noted_run or catalog.claim.rpartition("-")[2]
            self._attempt = run_reader.next_attempt
            self._was_refused = False

        def claim() -> None:
            self.renew_claim()
            # A claim can take so long that another job has started and saved meanwhile. An earlier start's
            # save is no reason to give up: the claim has ended that job, and ours count as newer.
            if is_first:
                keeper.check_unchanged(topology.managed.values(), catalog, self._attempt)
            keeper.replicate(topology, catalog)
            if run_reader.history.has_trace:
                self._note_damage(found)

        return self._tidy(claim, is_first=is_first)

    def protect(self, run_reader: RunReader, scheme: Scheme, found: Found | None, *, stalls: bool) -> None:
        """After `take`: renew the redundancy of what is kept, and only then clear leftovers."""
        rebuild_all = partial(self._rebuild_all, run_reader, scheme, found, stalls)
        if not run_reader.history.has_trace or self._tidy(rebuild_all):
            self.is_protected = True
            self._collect_garbage()

    def _tidy(self, action: Callable[[], None], *, is_first: bool = False) -> bool:
        """Whether it has worked by the second try. The job goes on either way, unless it was refused the folder."""
        for is_retry in (False, True):
            try:
                with self._topology.group.collective(SaveError, "tidying up after the start"):
                    action()
                return True
            except CheckpointError as error:
                self._was_refused = is_first and isinstance(error, _FencedError)
                if self._topology.group.broken or self._was_refused:
                    raise
                if is_retry or isinstance(error, _FencedError):
                    self._reporter.warn(f"the job goes on, but {error}")
                    break
                self._collect_garbage()  # leftovers may be what fills the disk
        return False

    def renew_claim(self) -> None:
        """Raise if a later start has taken over, and else see that the claim and a first note are there."""
        keeper.take_over(self._topology, self.catalog, self.claim)
        if not self._is_noted:  # it tells a run that was killed before its first commit from one that has lost it
            keeper.write_notes(self._topology, self.catalog, self._token)
            self._is_noted = True

    def _note_damage(self, found: Found | None) -> None:
        catalog = self.catalog
        marks = dict.fromkeys(found.passed_over if found else (), DAMAGED)
        if found and catalog.notes.mark(found.reader.record.id) == DAMAGED:
            # Under one stamp SOUND wins over DAMAGED. A new stamp would also undo a BAD that was given meanwhile.
            stamp, _ = catalog.notes.marks[found.reader.record.id]
            catalog.notes |= Notes(marks={found.reader.record.id: (stamp, SOUND)})
        with suppress(_FullError):  # the next note will have them
            self.mark({each: mark for each, mark in marks.items() if each in catalog.records})

    def _rebuild_all(self, run_reader: RunReader, scheme: Scheme, found: Found | None, stalls: bool) -> None:
        topology, catalog = self._topology, self.catalog
        lost: dict[str, str] = {}
        damaged = set(found.damaged if found else ())
        newest_first = retention.usable(catalog.records.values(), catalog.notes)[::-1]
        if found and scheme != schemes.NONE and not self._is_scrubbed:
            damaged.update(self._scrub(found.reader.record, newest_first))
            self._is_scrubbed = True
        try:
            for record in newest_first:
                archive = run_reader.archive_with(record)
                if archive is not None and catalog.missing(record):
                    continue  # the archive is its protection now
                start_s = topology.runtime.monotonic()
                try:
                    with topology.group.collective(SaveError, f"protecting step {record.step} again"):
                        run_reader.check_present(record)
                        rebuilt_bytes = rebuild(run_reader, record, scheme, damaged, self.next_id())
                except _DamageError as error:
                    self._reporter.warn(f"step {record.step} is damaged, and is left in place: {error}")
                    lost[record.id] = DAMAGED
                    continue
                if rebuilt_bytes is not None:
                    took_s = topology.runtime.monotonic() - start_s
                    what = size_text(rebuilt_bytes) if rebuilt_bytes else "the copies or parity"
                    text = f"rebuilt {what} of step {record.step}; its redundancy is {scheme}"
                    source = "redundancy" if archive is None else "redundancy+archive"
                    self._reporter.moved(
                        "repair",
                        f"{text} ({took_s:.2f} s)",
                        record,
                        rebuilt_bytes,
                        stall_s=took_s * stalls,
                        source=source,
                    )
        finally:
            catalog.notes |= self._marks(lost)
        if lost:
            keeper.write_notes(topology, catalog, self._token, copies=2)

    def _scrub(self, restored: Record, newest_first: list[Record]) -> Problems:
        """Read the copies and parity of the checkpoint that has been restored, and a bounded amount of all else."""
        topology, catalog = self._topology, self.catalog
        were_read = {file.name for file in restored.files}
        first = [each for each in plan_checks(topology, catalog, restored.files)[0] if each.copy.name not in were_read]
        checks, problems = plan_checks(topology, catalog, (file for each in newest_first for file in each.files))
        covered = {names.original(each.copy.name) for each in first}
        others = [each for each in checks if names.original(each.copy.name) not in covered]
        return problems | run_checks(topology, first + first_checks(others, sizes.recheck_bytes))

    def _marks(self, marks: dict[str, str], tags: Mapping[str, str] = {}) -> Notes:
        return self.catalog.notes.stamped(names.checkpoint_id(self._attempt, self._sequence, self._token), tags, marks)

    def mark(self, marks: dict[str, str], strike: Strike | None = None, tags: Mapping[str, str] = {}) -> None:
        """Give checkpoints these marks and tags, and write the notes. A `strike` goes into the same note."""
        self.catalog.notes |= self._marks(marks, tags) | Notes(strikes={self.next_id(): strike} if strike else {})
        keeper.write_notes(self._topology, self.catalog, self._token, copies=2 if marks or strike else 1)

    def refresh(self, *, renews_claim: bool = False) -> bool:
        """Take in the command's notes, and after an unknown outcome all that the folder holds. False if that fails."""
        topology, catalog = self._topology, self.catalog
        with self.tolerating("reading the run's notes", vote=False):
            if not self._is_sure:
                catalog.merge(fresh := scan(topology))
                keeper.replicate(topology, catalog)
                self._uncollected, self._is_sure = None, not fresh.stale
            for storage in topology.managed.values() if renews_claim else ():
                keeper.claim(storage, self.claim)
            before = catalog.notes.tags
            with self._changing():
                emptied = keeper.absorb_notes(topology, catalog)
            if self._uncollected is not None:
                self._uncollected |= emptied
            for tag, said in catalog.notes.tags.items():
                if said != before.get(tag) and said[1] and said[1] in catalog.notes.deleted:
                    self._reporter.warn(
                        f"the tag {tag!r} came too late for this folder, which had rotated its step out"
                    )
            return True
        return False

    def rotate(self, keep: int | None, best: str | None, pinned: Collection[str], *, is_claimed: bool) -> None:
        """Delete the checkpoints that are not kept and not `pinned`, and any leftovers.

        `is_claimed` says that all volumes have just been seen to have our claim.
        """
        topology, catalog = self._topology, self.catalog
        with self.tolerating("removing old checkpoints", vote=False):
            expired = retention.expired(catalog.records.values(), catalog.notes, keep, best) if self._is_sure else ()
            uncollected, self._uncollected = self._uncollected if self._is_sure else (), None
            if not is_claimed:
                keeper.take_over(topology, catalog, self.claim)
            with self._changing():
                doomed = [each for each in expired if each not in pinned]
                self._keep_spares(doomed)
                self._remove(doomed, uncollected, self._horizon)

    def _keep_spares(self, doomed: Collection[str]) -> None:
        """In a RAM folder, keep this rank's files of the newest of them for the next save, unless memory is short."""
        topology, records = self._topology, self.catalog.records
        if not doomed or (spares := topology.folder(topology.group.rank).spares) is None or not spares.written:
            return
        shared = {file.name for each in records.keys() - set(doomed) for file in records[each].files}
        going = {
            name: size_bytes
            for name, size_bytes in spares.written.items()
            if names.checkpoint_of(name) == max(doomed) and names.original(name) not in shared
        }
        spares.keep(going if sum(going.values()) < topology.runtime.free_memory_bytes() else ())
        spares.written = {name: each for name, each in spares.written.items() if names.checkpoint_of(name) in records}

    def erase(self) -> None:
        if self._attempt:
            keeper.take_over(self._topology, self.catalog, self.claim)
        keeper.erase(self._topology, self._token)

    def _collect_garbage(self, *, has_news: bool = False) -> None:
        """With `has_news`, a record that could not be taken back must be noted as deleted before its files go."""
        topology, catalog, horizon = self._topology, self.catalog, self._horizon
        with self.tolerating("removing leftovers"), self._changing():
            if catalog.claim != self.claim:  # there was no room for it, so nobody has been told to stop
                horizon = keeper.find_horizon(topology, catalog)
            self._remove(() if has_news else None, None, horizon)

    def _remove(self, doomed: Collection[str] | None, also: Collection[str] | None, horizon: str | None) -> None:
        failure = keeper.remove(self._topology, self.catalog, self._token, doomed, also, horizon, ours=[self._token])
        self._uncollected = None if failure else set()
        if failure:
            self._reporter.warn(f"old files could not be removed, and will be tried again: {failure}")
