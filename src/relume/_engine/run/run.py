"""One attempt at a run: its start, its saves and what follows each. Every method is collective."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from relume._engine import hooks
from relume._engine.archive.uploader import Uploader
from relume._engine.catalog.history import Choice
from relume._engine.cluster.topology import lock, reading_topology, writing_topology
from relume._engine.events import Reporter, logger, size_text
from relume._engine.journal import pages
from relume._engine.journal.writer import JournalWriter
from relume._engine.options import Options
from relume._engine.restore.loader import restore
from relume._engine.restore.matching import RestoreRequest
from relume._engine.restore.run_reader import Found, RunReader
from relume._engine.run import resuming
from relume._engine.run.housekeeping import Housekeeper
from relume._engine.run.outputs import Outputs
from relume._engine.runtime import Runtime
from relume._engine.save.staged import Handover
from relume._engine.save.writer import CheckpointWriter
from relume._format import names
from relume._format.notes import BAD, ROLLBACKS, SOUND, Notes, Strike
from relume._format.record import Metrics, Ranges, Record
from relume._format.redundancy import Scheme
from relume._format.sizes import sizes
from relume._group import Group
from relume._policy import retention
from relume._redundancy import schemes
from relume._state.nodes import GUARD
from relume._state.snapshot import Snapshot
from relume._storage import Folder
from relume._text import some
from relume.errors import CheckpointError, SaveError, UnrecoverableError, _FullError, _OptionError


@dataclasses.dataclass(frozen=True)
class SaveRequest:
    """What the program says about a save. All fields but the last go into its record."""

    step: int
    metrics: Metrics
    tag: str | None = None
    milestone: bool = False
    sound_step: int | None = None
    spike_limit: float | None = None
    base: bool = False
    partial: bool = False
    info: dict[str, Any] = dataclasses.field(default_factory=dict)
    drifted: bool = False
    stops: int | None = None
    stopped: bool = False
    is_final: bool = False
    """Whether the job has done its work, so that no later save will come upon rot that this one builds on."""


class Resumed(NamedTuple):
    """The checkpoint that a resume has loaded."""

    source: RunReader
    record: Record
    is_continued: bool
    """False if it only gave a new run its first values."""
    learned: Any = None
    """What this rank's guard knew."""

    @property
    def step(self) -> int:
        return self.record.step if self.is_continued else 0


class Run:
    """A run as one job extends it: the checkpoint that it goes on from, and the line of saves that follows."""

    is_for_a_job = True
    """False for an import, which can be made again."""

    def __init__(self, group: Group, runtime: Runtime, options: Options) -> None:
        self.group = group
        self.runtime = runtime
        self.options = options
        self.reporter = Reporter(group.rank == 0, runtime, options.on_event)
        self.uploader: Uploader | None = None
        self.line: list[Record] = []
        """The usable checkpoints that the next one will follow on from. Any thread may read it."""
        self.base: Record | None = None
        """The start of the guarded loop under way, for as long as a rollback may need it."""
        self.journal = JournalWriter(runtime, options.folder, group.rank)
        self._writer: CheckpointWriter | None = None
        self._unprotected: tuple[RunReader, Scheme, Found | None] | None = None
        self._legs = 0
        self._rollback: str | None = None
        self._chosen = ""
        """The checkpoint that the script has rolled back to."""
        self._abandoned: Ranges = ()
        self._has_saved = self._has_told_of_nan = False
        with group.collective(SaveError, f"opening {options.folder.location} for writing"):
            token: str = group.all_gather("token", runtime.token())[0]
            self.topology = writing_topology(group, runtime, options.folder, options.node, token)
            last_alive = options.folder.heartbeat(names.LOCK) if self.topology.managed else None
            lock(self.topology, token)
            self.reporter.open_log(group, options.folder, bool(self.topology.managed), options.node, last_alive)
            options.folder.keep_spares(lambda: names.spare(runtime.token()), sizes.recycled_from_bytes)
        self.outputs = Outputs(self.topology)
        self.housekeeper = Housekeeper(self.topology, token, self.reporter)

    @property
    def has_begun(self) -> bool:
        return self._writer is not None

    def _look(self) -> RunReader:
        run_reader = RunReader(self.topology, self.options.archive)
        run_reader.check_fresh()
        if run_reader.archive_failure and not run_reader.catalog.has_trace:
            raise CheckpointError(
                f"{self.topology.location} has no checkpoint, and the archive may have one but can't be reached, so "
                "this job does not start afresh. Try again, or check the URL and credentials. "
                f"{run_reader.archive_failure}"
            )
        return run_reader

    def check_fit(self) -> None:
        """Raise now what the first resume or save would: that a first run has too few nodes."""
        with self.group.collective(CheckpointError, f"opening {self.topology.location}"):
            self._scheme(self._look())

    def begin(self, *, may_adopt: bool = False) -> None:
        """Get ready to save with no resume. With `may_adopt`, what the folder holds may be rotated away."""
        with self.group.collective(SaveError, f"opening {self.topology.location}"):
            run_reader = self._look()
            if run_reader.history.has_trace and not may_adopt:
                raise SaveError(
                    f"{self.topology.location} or its archive holds checkpoints, and saving would rotate them away. "
                    f"Call resume() first, or use a new folder. {run_reader.history.summary()}"
                )
            self._start(run_reader, next(iter(run_reader.history.newest_first()), None))

    def resume(
        self, request: RestoreRequest, choice: Choice, init_from: str | os.PathLike[str] | None, is_required: bool
    ) -> Resumed | None:
        with self.group.collective(CheckpointError, f"resuming in {self.topology.location}"):
            start_s = self.runtime.monotonic()
            own = source = self._look()
            self._scheme(own)  # too few nodes are refused before anything is restored
            starts_over = own.history.starts_over and not own.archive_failure and not choice.text
            self.base = None
            if (starts_over or not own.history.has_trace) and init_from is not None:
                source = self._open_other(init_from)
            elif starts_over or not own.history.has_trace:
                self._start_afresh(own, choice.text or ("required=True" if is_required else None))
                return None
            request = resuming.narrowed(request, is_own=source is own, has_origin=init_from is not None)
            found, since = self._restore(source, request, choice, start_s)
            record, is_rollback = found.reader.record, bool(choice.text and not since)
            if not self.has_begun:  # a requeued script repeats only its first call
                self._rollback = choice.text
            if source is own:
                self._chosen = record.id if is_rollback else (since and since[-1].parent) or self._chosen
                self._start(own, record, found, is_rollback=is_rollback, may_put_off=True)
                self.outputs.cut(request.outputs)
            else:
                self._start(own, record if request.is_training else None)
            return Resumed(source, record, request.is_training, self._learned(found))

    def _restore(
        self, source: RunReader, request: RestoreRequest, choice: Choice, start_s: float
    ) -> tuple[Found, list[Record]]:
        """Returns what it has restored, and the saves since a rollback that is asked for again."""
        reporter, history, best = self.reporter, source.history, self.options.best
        is_first = not self.has_begun
        since = resuming.since_rollback(history, choice) if is_first and request.is_own else []
        found = source.first_whole(
            since or resuming.candidates(source, request, choice, best, reporter),
            lambda reader: restore(reader, request),
            is_newest=bool(since) or not choice.text,
        )
        record = found.reader.record
        for doubt in history.warnings(choice, record, best) if choice.text and not since else history.doubts:
            reporter.warn(doubt)
        if not request.is_own:
            reporter.log("afresh", step=record.step, checkpoint=record.id)
        repeated = choice.text if is_first and record.rollback == choice.text else None
        return resuming.announce(found, source, reporter, start_s, request.is_training, repeated), since

    def _start_afresh(self, run_reader: RunReader, demand: str | None) -> None:
        history, location = run_reader.history, self.topology.location
        lack = "no checkpoint" + (" to go on from" if history.has_trace else "")
        if demand:
            raise UnrecoverableError(
                f"{location} has {lack}, and resume({demand}) needs one. Check the path and that the disks are "
                f"mounted; for a first run, leave that out.{f' {history.summary()}' if history.has_trace else ''}"
            )
        self.reporter.say(f"{lack} in {location}: starting from step 0")
        self._start(run_reader, None)

    def _learned(self, found: Found) -> Any:
        is_same_size = len(found.reader.record.ranks) == self.group.size
        return found.reader.manifests[self.group.rank].trees.get(GUARD) if is_same_size else None

    def return_to(self, target: Record, request: RestoreRequest) -> Resumed:
        """Restore a checkpoint of this job's line."""
        with self.group.collective(CheckpointError, f"going back to step {target.step}"):
            start_s, own = self.runtime.monotonic(), self._look()
            request = dataclasses.replace(request, is_own=True)
            found = own.first_whole([target], lambda reader: restore(reader, request), is_newest=False)
            found = resuming.announce(found, own, self.reporter, start_s)
            abandoned = self._abandoned
            self._start(own, target, found)
            self.outputs.cut(request.outputs)
            self._abandoned = abandoned  # a rollback that the script has chosen may not be final yet
            self._update()
            return Resumed(own, target, True, self._learned(found))

    def _open_other(self, location: str | os.PathLike[str]) -> RunReader:
        storages = hooks.installed.open_storages(location, self.group.timeout_s)
        run_reader = RunReader(reading_topology(self.group, self.runtime, storages, self.options.node))
        if not run_reader.history.has_trace:
            raise UnrecoverableError(f"init_from={os.fspath(location)!r} holds no checkpoint. Check the path.")
        run_reader.check_fresh()
        return run_reader

    def _scheme(self, run_reader: RunReader) -> Scheme:
        asked, nodes = self.options.scheme, len(set(self.topology.nodes))
        if asked is None:
            return schemes.cheapest(nodes) if len(self.topology.volumes) > 1 else schemes.NONE
        fitted = schemes.strongest_within(asked, nodes)
        if fitted != asked and not run_reader.history.has_trace:
            raise _OptionError(
                f'redundancy="{asked}" needs {asked.width} nodes, and this job has {nodes}. Use "{fitted}" or '
                '"auto", or name the nodes with node= or RELUME_NODE.'
            )
        return fitted

    def _start(
        self,
        run_reader: RunReader,
        previous: Record | None,
        found: Found | None = None,
        *,
        is_rollback: bool = False,
        may_put_off: bool = False,
    ) -> None:
        """Get ready to save the checkpoints that follow `previous`."""
        asked, scheme = self.options.scheme, self._scheme(run_reader)
        if asked not in (None, scheme):
            self.reporter.warn(
                f"{asked} does not fit on {len(set(self.topology.nodes))} nodes; using {schemes.describe(scheme)}"
            )
        elif self._writer is None and (scheme != schemes.NONE or len(self.topology.volumes) > 1):
            self.reporter.say(f"redundancy: {schemes.describe(scheme)}")
        elif self._writer is None and asked is None and self.group.size > 1:
            self.reporter.say("redundancy: none, as all ranks share the folder; it survives what that storage does")
        if self._writer is None and self.is_for_a_job:
            self._warn_if_only_in_ram()
        if self._writer is None and previous is None:
            self.reporter.log("afresh", step=0)
        housekeeper = self.housekeeper
        self._abandoned = resuming.abandoned(run_reader, previous if is_rollback else None)
        self._unprotected = (run_reader, scheme, found) if housekeeper.take(run_reader, found) else None
        if self._writer is None and previous is not None and previous.leg:
            is_fetcher = self.group.rank == 0 and not run_reader.archive_failure
            pages.catch_up(self.topology, [self.options.archive] * is_fetcher)
        if self.options.archive is not None and self.uploader is None:
            self.uploader = Uploader(run_reader, self.options.archive, self.options, self.reporter, housekeeper.claim)
            self.uploader.start()
        self._has_saved = False
        self._legs += 1
        self.journal.begin(names.join_id(housekeeper.claim.partition("/")[2], self._legs), previous)
        if may_put_off and scheme != schemes.NONE and self._unprotected:
            self._update_line()
        else:
            self.protect(stalls=True)
        self._writer = CheckpointWriter(self.topology, housekeeper.catalog, scheme, previous, housekeeper.claim)

    @property
    def owes_protection(self) -> bool:
        """Whether a resume has left `protect` to its caller. Not collective."""
        return self._unprotected is not None

    def protect(self, *, stalls: bool) -> None:
        """Renew the redundancy that was lost, and then see to leftovers and the archive. `stalls` is for the events."""
        start, self._unprotected = self._unprotected, None
        if start is not None:
            self.housekeeper.protect(*start, stalls=stalls)
        self._update(is_due=True)

    def _warn_if_only_in_ram(self) -> None:
        places = (self.options.folder, self.options.archive)
        is_lasting = any(each and not (isinstance(each, Folder) and each.is_in_ram) for each in places)
        if not any(self.group.all_gather("lasting", is_lasting)) and self.group.rank == 0:
            logger.warning(
                "this run's checkpoints lie only in RAM, where a reboot or the end of an allocation erases them. "
                "For a copy that lasts, give archive= a folder on a disk, or a bucket."
            )

    @property
    def _pending(self) -> Notes:
        """A rollback that no commit has made final yet. It counts for this job, and nowhere else."""
        return Notes() if self._has_saved else Notes(abandoned=("~", self._abandoned))

    def _update(self, *, is_due: bool = False) -> None:
        """Work out from the catalog what follows from it."""
        self._update_line()
        if self.uploader is not None:
            self.uploader.update(self.housekeeper.catalog, is_due=is_due)

    def _update_line(self) -> None:
        catalog = self.housekeeper.catalog
        self.line = retention.live(catalog.records.values(), catalog.notes | self._pending)

    def mark_bad(self, choice: Choice) -> None:
        with self.group.collective(CheckpointError, "marking a checkpoint bad"):
            run_reader = self._look()
            record = run_reader.history.find(choice, self.options.best)
            for doubt in run_reader.history.warnings(choice, record, self.options.best):
                self.reporter.warn(doubt)
            if self._writer is None:
                self.housekeeper.adopt(run_reader)
            else:
                self.housekeeper.refresh()
            self.housekeeper.mark({record.id: BAD})
            self.reporter.say(f"marked step {record.step} bad")
            self._update()

    @property
    def strikes(self) -> list[Strike]:
        """The guard's decisions so far, in order. Not collective."""
        return [strike for _, strike in sorted(self.housekeeper.catalog.notes.strikes.items())]

    @property
    def vouched(self) -> str:
        """The id up to which checkpoints are trusted, as the script or the guard has gone back to one. Not collective.

        Without it, a fault in the replay would drive the run further and further back.
        """
        strikes = self.housekeeper.catalog.notes.strikes
        return max([self._chosen, *(key for key, each in strikes.items() if each.kind in ROLLBACKS)])

    def newest_first(self) -> list[Record]:
        """The checkpoints that this job has followed on from, in the folder or the archive, with its base."""
        with self.group.collective(CheckpointError, f"reading {self.topology.location}"):
            line = [each for each in self._look().history.newest_first() if not self._pending.is_abandoned(each.id)]
        return sorted([*line, *filter(None, [self.base])], key=lambda each: each.id, reverse=True)

    def strike(self, strike: Strike, tags: Mapping[str, str], pardoned: Collection[str]) -> None:
        """Write down a decision of the guard, with these tags. It marks bad what it condemns, not the `pardoned`."""
        if not self.has_begun:
            self.begin()
        with self.group.collective(CheckpointError, f"noting the fault in step {strike.step}"):
            self.housekeeper.renew_claim()
            self.housekeeper.refresh()
            self.housekeeper.mark(dict.fromkeys(strike.condemned, BAD) | dict.fromkeys(pardoned, SOUND), strike, tags)
            self._update()

    def save(
        self, snapshot: Snapshot, request: SaveRequest, handover: Handover, timing: Callable[[], dict[str, Any]]
    ) -> Record:
        """Commit, then report with the figures that `timing` gives at that moment, then rotate."""
        writer, housekeeper = self._writer, self.housekeeper
        if writer is None or housekeeper.catalog.run is None:
            raise SaveError("the run has not begun")
        if self.owes_protection:  # the resume has failed after its restore
            self.protect(stalls=True)
        if not housekeeper.has_claimed:
            with self.group.collective(SaveError, f"saving step {request.step} in {self.topology.location}"):
                housekeeper.renew_claim()
        said = {name: each for name, each in vars(request).items() if name != "is_final"}
        previous = writer.previous
        draft = Record(
            id=housekeeper.next_id(),
            run=housekeeper.catalog.run,
            created=self.runtime.now(),
            leg=self.journal.leg,
            ranks=[],
            parent=(previous.parent if previous.is_aside else previous.id) if previous else None,
            best=self.options.best,
            rollback=self._rollback,
            abandoned=() if request.base or request.partial else self._abandoned,
            **said,
        )
        try:
            with housekeeper.writing():
                record = writer.save(snapshot, draft, handover, self.journal.settle, is_final=request.is_final)
        except _FullError:
            if self.uploader is not None:
                self.uploader.release_base()
            # A job that was killed between a commit and its rotation has left one checkpoint too many.
            kept = retention.live(housekeeper.catalog.records.values(), housekeeper.catalog.notes)
            if housekeeper.is_protected and kept[-1:] == [writer.previous] and not self.group.broken:
                self._rotate()
            raise
        self.journal.flush()
        self._has_saved |= not record.is_aside
        self.base = record if record.base else self.base
        times = timing()
        what = f"{'what the loop had left of ' if record.partial else ''}step {record.step}"
        cost = f"stall {times['stall_s']:.3f} s, committed after {times['commit_s']:.2f} s"
        text = f"saved {what} ({size_text(writer.written_bytes)}, {cost})"
        self.reporter.moved("save", text, record, writer.written_bytes, source="memory", **times)
        is_claimed = housekeeper.refresh(renews_claim=True)
        self._update()
        if (base := self.base) and any(each.id > base.id for each in retention.trusted(self.line)):
            self.base = None
        self._rotate(is_claimed=is_claimed)
        self._tell_of_nan()
        return record

    def _tell_of_nan(self) -> None:
        spared, keep = retention.last_finite(self.line), self.options.keep
        if spared and keep and not self._has_told_of_nan and spared[0] not in self.line[-keep:]:
            self._has_told_of_nan = True
            self.reporter.warn(
                f"step {self.line[-1].step} has {some(retention.worsened(spared[0], self.line[-1]), 3)}. Rotation "
                f"spares step {spared[0].step}, the newest from before that; resume(step={spared[0].step}) goes back."
            )

    def refresh(self) -> None:
        """Take in what has happened in the folder that this job does not know of."""
        if self.has_begun:
            self.housekeeper.refresh()
            self._update()

    def rotate(self) -> None:
        """Remove the checkpoints that are no longer kept. A job that has only looked removes none."""
        if self._has_saved:
            self._rotate()

    def _rotate(self, *, is_claimed: bool = False) -> None:
        pinned = {self.base.id} if self.base else set()
        if uploader := self.uploader:
            everyone = self.group.all_gather("pinned", [uploader.pinned(), uploader.rotted()])
            pinned.update(*(theirs for theirs, _ in everyone))
            for checkpoint in sorted({each for _, rotted in everyone for each in rotted}):
                with self.housekeeper.tolerating("mending a damaged file for the archive"):
                    uploader.mend(self.housekeeper.catalog, checkpoint)
                    pinned.add(checkpoint)
                is_claimed = False  # that has taken time
        is_aside = self._writer is not None and self._writer.previous is not None and self._writer.previous.is_aside
        keep = None if is_aside and not self._has_saved else self.options.keep  # such a save makes nothing else go
        self.housekeeper.rotate(keep, self.options.best, pinned, is_claimed=is_claimed)

    def finish_archive(self, patience_s: float = math.inf) -> None:
        """Send the newest checkpoint, and wait for all that the archive is owed. Not collective."""
        if self.uploader is not None:
            self.uploader.finish(self.housekeeper.catalog, patience_s)

    def erase(self, *, keeps_any: bool) -> None:
        """Clear the folder, once the archive has its copy. With `keeps_any`, raise instead if there is a checkpoint."""
        with self.group.collective(CheckpointError, "cleaning up"):
            if keeps_any and self._look().history.has_trace:
                raise CheckpointError(
                    f"nothing was removed from {self.topology.location}, since this job did not load the checkpoints "
                    "there. If they are not needed, delete them by hand."
                )
            if self.uploader is not None:
                self.uploader.finish(self.housekeeper.catalog, checks=True)
                self.uploader.check()
                self.group.all_gather("archived")
                self.uploader.close()
                self.uploader = None
            self.reporter.close_log()
            self.journal.close()
            self.housekeeper.erase()
            self._writer = None

    def close(self) -> None:
        """Let go of everything. Not collective."""
        self.journal.close()
        if self.uploader is not None:
            self.uploader.close()
