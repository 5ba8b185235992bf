"""A job's care of its folder: the claim, the marks, protection of what is kept, and deletion of what is not."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from relume._engine.catalog import claims
from relume._engine.catalog import gc as sweeping
from relume._engine.catalog import notes as upkeep
from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.scan import survey
from relume._engine.cluster.topology import Job
from relume._engine.events import Reporter, size_text
from relume._engine.repair.rebuild import Damaged, mend
from relume._engine.restore.run_reader import Found, Library
from relume._format import names
from relume._format.notes import DAMAGED, SOUND, IdSet, Notes
from relume._format.redundancy import Scheme
from relume._policy import retention
from relume.errors import CheckpointError, SaveError, _DamageError, _FencedError, _FullError


class Custody:
    """Owns the catalog of the folder that a job writes to. Every method is collective."""

    def __init__(self, job: Job, token: str, reporter: Reporter) -> None:
        self.catalog = Catalog()
        self._job, self._token, self._reporter = job, token, reporter
        self._attempt = self._sequence = 0
        self._horizon: str | None = None
        """Set for as long as an earlier start may still be writing."""
        self._unswept: set[str] | None = None
        """The checkpoints in whose folders there may be leftovers; None for anywhere."""
        self._is_sure = True
        """False while the outcome of a write is unknown. Nothing is deleted until the folder has been read again."""
        self._is_noted = False
        self.is_protected = False
        """Whether the start has seen to the redundancy of all that is kept."""

    @property
    def claim(self) -> str:
        return names.claim(self._attempt, self._token)

    def next_id(self) -> str:
        self._sequence += 1
        return names.checkpoint_id(self._attempt, self._sequence, self._token)

    @contextmanager
    def _tolerating(self, doing: str) -> Iterator[None]:
        """For work without which every checkpoint is still safe."""
        try:
            with self._job.group.together(SaveError, doing):
                yield
        except CheckpointError as error:
            if self._job.group.broken:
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
        unswept, self._unswept = self._unswept, None
        try:
            with self._changing():
                yield
        except CheckpointError as error:
            if self._horizon and not self._job.group.broken and not isinstance(error, _FencedError):
                self._horizon = None  # the earlier start has been told by now, and its files may be what fills the disk
                self._sweep()
            raise
        self._unswept, self._horizon = None if self._horizon else unswept, None

    def adopt(self, library: Library) -> None:
        """Go by what `library` has found."""
        catalog, history = library.catalog, library.history
        self._is_noted = bool(catalog.note_names)
        catalog.run, catalog.notes = history.run or self._token, history.notes
        catalog.add(*(history.records[each] for each in catalog.unreadable.keys() & history.records.keys()))
        self.catalog, self._unswept, self._is_sure = catalog, None, True

    def take(self, library: Library, scheme: Scheme, found: Found | None, damaged: Damaged) -> None:
        """At a start: claim the folder, protect what is kept, and clear leftovers."""
        job = self._job
        self.adopt(library)
        self.is_protected = False
        catalog = self.catalog
        if is_first := not self._attempt:
            # A job that is saving there now keeps the folder, as it would under a lock that worked.
            for storage in job.led.values():
                claims.check_unchanged(storage, catalog)
            self._horizon = claims.horizon(job, catalog, trusts_other_hosts=True)
            if self._horizon and not library.history.run:  # its first record may yet land beside ours
                catalog.run = catalog.noted_run or catalog.run
            self._attempt = max(catalog.attempt, library.archived.attempt if library.archived else 0) + 1
        for is_retry in (False, True):
            try:
                with job.group.together(SaveError, "tidying up after the start"):
                    self.renew_claim()
                    if is_first:  # a claim can take so long that another job has started and saved meanwhile
                        for storage in job.led.values():
                            claims.check_unchanged(storage, catalog)
                    upkeep.spread(job, catalog)
                    if library.history.has_trace:
                        self._mend_all(library, scheme, found, damaged)
                self.is_protected = True
                break
            except CheckpointError as error:
                if job.group.broken or (is_first and isinstance(error, _FencedError)):
                    raise
                if is_retry or isinstance(error, _FencedError):
                    self._reporter.warn(f"the job goes on, but {error}")
                    return
                self._sweep()  # leftovers may be what fills the disk
        self._sweep()

    def renew_claim(self) -> None:
        """Raise if a later start has taken over, and else see that the claim and a first note are there."""
        claims.take_over(self._job, self.catalog, self.claim)
        if not self._is_noted:  # it tells a run that was killed before its first commit from one that has lost it
            upkeep.note(self._job, self.catalog, self._token)
            self._is_noted = True

    def _mend_all(self, library: Library, scheme: Scheme, found: Found | None, damaged: Damaged) -> None:
        job, catalog = self._job, self.catalog
        marks = dict.fromkeys(found.passed_over if found else (), DAMAGED)
        if found and catalog.notes.mark(found.reading.record.id) == DAMAGED:
            # Under one stamp SOUND wins over DAMAGED. A new stamp would also undo a BAD that was given meanwhile.
            stamp, _ = catalog.notes.marks[found.reading.record.id]
            catalog.notes |= Notes(marks={found.reading.record.id: (stamp, SOUND)})
        with suppress(_FullError):  # the next note will have them
            self.mark({each: mark for each, mark in marks.items() if each in catalog.records})
        lost: dict[str, str] = {}
        try:
            for record in reversed(retention.usable(catalog.records.values(), catalog.notes)):
                archive = library.archive_with(record)
                if archive is not None and catalog.missing(record):
                    continue  # the archive is its protection now
                start_s = job.machine.monotonic()
                try:
                    with job.group.together(SaveError, f"protecting step {record.step} again"):
                        library.check_present(record)
                        rebuilt_bytes = mend(job, catalog, record, scheme, damaged, archive, self.next_id())
                except _DamageError as error:
                    self._reporter.warn(f"step {record.step} is damaged, and is left in place: {error}")
                    lost[record.id] = DAMAGED
                    continue
                if rebuilt_bytes is not None:
                    took_s = job.machine.monotonic() - start_s
                    self._reporter.event(
                        "repair",
                        f"rebuilt {size_text(rebuilt_bytes)} of step {record.step}; "
                        f"its redundancy is {scheme} ({took_s:.2f} s)",
                        step=record.step,
                        checkpoint=record.id,
                        bytes=rebuilt_bytes,
                        stall_s=took_s,
                        source="redundancy" if archive is None else "redundancy+archive",
                    )
        finally:
            catalog.notes |= self._marks(lost)
        if lost:
            upkeep.note(job, catalog, self._token, copies=2)

    def _marks(self, marks: dict[str, str]) -> Notes:
        stamp = self.catalog.notes.next_stamp(names.checkpoint_id(self._attempt, self._sequence, self._token))
        return Notes(marks={checkpoint: (stamp, mark) for checkpoint, mark in marks.items()})

    def mark(self, marks: dict[str, str]) -> None:
        """Give checkpoints these marks, and write the notes."""
        self.catalog.notes |= self._marks(marks)
        upkeep.note(self._job, self.catalog, self._token, copies=2 if marks else 1)

    def refresh(self) -> None:
        """Take in the command's notes, and after an unknown outcome all that the folder holds."""
        job, catalog = self._job, self.catalog
        with self._tolerating("reading the run's notes"):
            if not self._is_sure:
                catalog.merge(fresh := survey(job))
                upkeep.spread(job, catalog)
                self._unswept, self._is_sure = None, not fresh.stale
            before = catalog.notes.tags
            with self._changing():
                emptied = upkeep.absorb_notes(job, catalog)
            if self._unswept is not None:
                self._unswept |= emptied
            for tag, said in catalog.notes.tags.items():
                if said != before.get(tag) and said[1] and said[1] in catalog.notes.deleted:
                    self._reporter.warn(
                        f"the tag {tag!r} came too late for this folder, which had rotated its step out"
                    )

    def rotate(self, keep: int | None, best: str | None, pinned: Collection[str]) -> None:
        """Delete the checkpoints that are not kept and not `pinned`, and any leftovers."""
        job, catalog = self._job, self.catalog
        with self._tolerating("removing old checkpoints"):
            expired = retention.expired(catalog.records.values(), catalog.notes, keep, best) if self._is_sure else ()
            unswept, self._unswept = self._unswept if self._is_sure else (), None
            claims.take_over(job, catalog, self.claim)
            with self._changing():
                doomed = [each for each in expired if each not in pinned]
                self._conclude(sweeping.remove(job, catalog, self._token, doomed, unswept, self._horizon))

    def erase(self) -> None:
        if self._attempt:
            claims.take_over(self._job, self.catalog, self.claim)
        sweeping.erase(self._job, self._token)

    def _sweep(self) -> None:
        job, catalog, horizon = self._job, self.catalog, self._horizon
        with self._tolerating("removing leftovers"), self._changing():
            if catalog.claim != self.claim:  # there was no room for it, so nobody has been told to stop
                horizon = claims.horizon(job, catalog)
            self._conclude(sweeping.sweep(job, catalog, None, horizon))

    def _conclude(self, swept: sweeping.Swept) -> None:
        self._unswept = None if swept.failure else set()
        if swept.failure:
            self._reporter.warn(f"old files could not be removed, and will be tried again: {swept.failure}")
        # Should the record of a stalled job still land, it must not count without its files.
        others = [each for each in swept.unfinished if self._token not in each]
        if others:
            upkeep.note(self._job, self.catalog, self._token, Notes(deleted=IdSet.of(others)))
