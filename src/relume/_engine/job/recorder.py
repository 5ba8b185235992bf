"""What a job notes at each step's boundary, and what it makes of the steps that it runs a second time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from relume._engine import events
from relume._engine.job.finder import Finder
from relume._engine.journal.fingerprint import DEVICES, HOST, POSITIONS, Fingerprinter
from relume._engine.journal.replay import DRIFT, KINDS, LOST, MAX_FINGERPRINTS, VALUE, Difference, Replay, likely_cause
from relume._engine.run import info as job_info
from relume._engine.run.saver import Saver
from relume._engine.run.tracking import Tracking
from relume._format.record import Metrics, Record
from relume._script.coverage import Coverage
from relume._script.flow import key_of
from relume._state.scalars import is_on_device, plain_metrics
from relume._text import some
from relume.errors import CheckpointError

_CLOSE_STEPS = 32
"""So many steps after a save all get a fingerprint. Later ones get one if they are not too quick for that."""
_AT_ONCE_STEPS = 4
_BETWEEN_FINGERPRINTS_S, _BETWEEN_READS_S = 0.005, 0.3


@contextmanager
def _advising() -> Iterator[None]:
    """Around what only advises, and so must not end the job."""
    try:
        yield
    except Exception:
        events.logger.debug("a look at the job has failed", exc_info=True)


class Recorder:
    """All of it runs on the job's thread."""

    def __init__(self, saver: Saver, tracking: Tracking, coverage: Callable[[], Coverage]) -> None:
        self._saver, self._run, self._tracking = saver, saver.run, tracking
        self._journal, self._monotonic = saver.run.journal, saver.run.runtime.monotonic
        self.finder, self.fingerprinter = Finder(coverage, saver.run.reporter.warn), Fingerprinter()
        self.last_repeated: int | None = None
        """While steps are being compared: the last that any rank has in its journal."""
        self.row: Metrics | None = None
        """If set, it stands for a step's metrics. A framework's own include times, and values of earlier steps."""
        self.total: float | None = None
        """The number of steps that the script means to run, on which a schedule may depend."""
        self._step: int | None = None
        self._replay: Replay | None = None
        self._excuse: str | None = None
        self._changes: Sequence[str] = ()
        self._first_repeated = 0
        self._count = MAX_FINGERPRINTS
        """Of the fingerprints since the last save."""
        self._unread: list[tuple[int, Metrics]] = []
        """Steps whose metrics are still on a device, and any after them."""
        self._read_s = self._taken_s = 0.0
        self._is_off = not saver.run.runtime.has_generators  # then the process is not the job's to look at

    @property
    def has_difference(self) -> bool:
        return self._replay is not None and self._replay.difference is not None

    def restart(self, restored: Record | None) -> None:
        """After any restore. The steps before it are over with, and so is their comparison."""
        self._unread, self._replay, self.last_repeated, self._step = [], None, None, None
        self._journal.restart(restored.step if restored else 0)
        self.fingerprinter.forget()
        self._count = 0 if restored else MAX_FINGERPRINTS

    @contextmanager
    def keeping_comparison(self) -> Iterator[None]:
        """Around a second restore of the same checkpoint, with no step in between."""
        kept = self._replay, self.last_repeated
        yield
        self._replay, self.last_repeated = kept

    def resumed(self, *, by_script: bool, is_fresh: bool) -> None:
        with _advising(), self._run.runtime.busy():
            self.finder.resumed(by_script=by_script, is_fresh=is_fresh and not self._is_off)

    def compare_with(self, restored: Record, info: Mapping[str, Any], *, is_altered: bool) -> None:
        """Collective. Name what has changed since that checkpoint, and compare the steps that the journal has after it.

        With `is_altered`, the script has asked for other state than was saved.
        """
        control, own = self._saver.control, self._run.options.info
        self._changes = job_info.changes(restored.info, info)
        if self._changes:
            self._run.reporter.say(f"this job is not like the one that saved: {some(self._changes)}")
        excuse = None
        if is_altered or job_info.changes(restored.info, own):
            excuse = "the script has asked for a change"
        elif any(each.step > restored.step for each in self._run.strikes):
            excuse = "the guard had found a fault in the steps that follow the checkpoint"
        if restored.leg is None or len(restored.ranks) != control.size or self._is_off:
            return
        with control.collective(CheckpointError, "reading the journal", vote=False):
            replay = Replay(self._run.options.folder, control.rank, restored)
            last, excuses = zip(*control.all_gather("journal", [max(replay.before, default=0), excuse]), strict=True)
        if max(last):
            self._replay, self.last_repeated, self._first_repeated = replay, max(last), restored.step + 1
            self._excuse = next(filter(None, excuses), None)

    def before_save(self) -> None:
        self.read_devices()
        self.fingerprinter.forget()
        self._count = 0

    def note(self, step: int, metrics: Metrics) -> None:
        """A row of the history."""
        metrics = metrics if self.row is None else self.row
        if self._unread or (metrics and any(map(is_on_device, metrics.values()))):
            self._unread.append((step, metrics))
            if self._monotonic() - self._read_s > _BETWEEN_READS_S:
                self.read_devices()
        else:
            self._journal.add(step, metrics)

    def read_devices(self) -> None:
        """It waits for them, so it is done only a few times a second."""
        unread, self._unread, self._read_s = self._unread, [], self._monotonic()
        for step, metrics in unread:
            self._journal.add(step, plain_metrics(metrics))

    def end_step(self, step: int, metrics: Metrics, *, is_last: bool) -> None:
        if self._saver.control.rank == 0:
            self.note(step, metrics)
        if self._is_off or step == self._step:  # of a step that ends twice, only the first end comes again
            return
        self._step, metrics = step, metrics if self.row is None else self.row
        if not self.finder.is_done:
            with _advising(), self._run.runtime.busy():
                self.finder.end_step(step, lambda: self._tracking.accounted_for, is_last=is_last)
        replay = self._replay
        then = replay.before.get(step) if replay and not replay.difference else None
        if depth := max(self._depth(), then["depth"] if then else 0):
            with _advising():
                self._fingerprint(step, metrics, depth, then)

    def _depth(self) -> int:
        count = self._count + 1
        if count > _CLOSE_STEPS and (count > MAX_FINGERPRINTS or self._monotonic() < self._taken_s):
            return 0
        return DEVICES if count in (1, 4, 16, 256) else HOST if count <= 4 or count % 64 == 0 else POSITIONS

    def _fingerprint(self, step: int, metrics: Metrics, depth: int, then: dict[str, Any] | None) -> None:
        """`then` is the journal's of that step, if it is being run again."""
        replay, tracking = self._replay, self._tracking
        self._count, self._taken_s = self._count + 1, self._monotonic() + _BETWEEN_FINGERPRINTS_S
        entry = {"step": step} | self.fingerprinter.take(tracking.objects, tracking.ignored, depth)
        if self.fingerprinter.has_waited:
            metrics = plain_metrics(metrics)
        entry["metrics"] = {name: each for name, each in metrics.items() if not is_on_device(each)}
        if depth > POSITIONS:
            entry |= self.finder.fingerprint(then.get("untracked", ()) if then else ())
        if self._count == 1:
            entry["setup"] = self._setup()
        self._journal.add_fingerprint(entry)
        if self._count <= _AT_ONCE_STEPS and self._saver.has_committed(0):  # a kill may come before the next flush
            self._journal.flush()
        if replay and then:
            replay.compare(entry, self._is_timer)

    def _setup(self) -> dict[str, Any]:
        """What the script may have been changed in since the last job."""
        source = self.finder.habits.checksum if self.finder.habits else None
        return {"the script": source, "the number of steps": self.total, **self.fingerprinter.lengths}

    def _is_timer(self, keys: Sequence[str]) -> bool:
        return self.finder.habits is not None and self.finder.habits.loop.is_timer(keys)

    def _own_excuse(self, replay: Replay, difference: Difference) -> str | None:
        """Why this rank's difference is no fault of the resume."""
        habits, setup = self.finder.habits, self._setup()
        if difference.kind == LOST:
            return None
        if habits and habits.draws_entropy:
            return "the loop takes random numbers from the system, so the job does not repeat itself"
        if habits and difference.kind == VALUE and key_of(difference.path) in habits.start.written:
            return f"the script sets {difference.path} after resume()"
        then = next(iter(replay.before.values())).get("setup", {})
        changed = [name for name, each in then.items() if setup.get(name, each) != each]
        # An edit may be anywhere in the source, so it excuses only what has no other cause.
        if changed == ["the script"] and (difference.kind != VALUE or replay.forgotten):
            return None
        return f"{changed[-1]} has changed" if changed else None

    def conclude(self) -> None:
        """Collective. Say what the comparison has shown, and end it."""
        replay, self._replay, self.last_repeated = self._replay, None, None
        if replay is None:
            return
        difference = replay.verdict()
        lost = replay.forgotten or self.finder.suspects
        mine = [
            replay.agreed,
            sorted(replay.measurements),
            difference,
            lost,
            difference and self._own_excuse(replay, difference),
        ]
        with self._saver.control.collective(CheckpointError, "comparing with the journal", vote=False):
            self._saver.votes.settle()
            everyone = self._saver.control.all_gather("replay", mine)
        found = [(each[2][0], KINDS.index(each[2][1]), rank) for rank, each in enumerate(everyone) if each[2]]
        if found:
            *_, told, lost, excuse = everyone[rank := min(found)[2]]
            self._tell(Difference(*told), rank, lost, self._excuse or excuse)
        elif last := min((each[0] for each in everyone if each[0]), default=0):
            self._confirm(last, sorted({name for each in everyone for name in each[1]}))

    def _confirm(self, last: int, measurements: list[str]) -> None:
        first = self._first_repeated
        steps = f"steps {first} to {last} have" if last > first else f"step {last} has"
        apart = f", apart from the measured {some(list(map(repr, measurements)))}" if measurements else ""
        text = f"verified the resume: {steps} come out as before the restart{apart}"
        self._run.reporter.event("verified", text, step=last, first_step=first)

    def _tell(self, difference: Difference, rank: int, lost: Sequence[str], excuse: str | None) -> None:
        reporter, changes = self._run.reporter, self._changes
        where = f"step {difference.step}" + (f" on rank {rank}" if self._saver.control.size > 1 else "")
        if excuse:
            reporter.say(f"{where} is not as it was before the restart, since {excuse}")
        elif difference.kind == DRIFT:
            why = f"this job is not like the last: {some(changes)}" if changes else "its sums do not repeat exactly"
            reporter.say(f"{where} differs from before the restart only in the last bits ({difference.text}), as {why}")
        else:
            cause = likely_cause(difference, lost, changes)
            reporter.warn(f"the resumed run has diverged in {where}: {difference.text}. {cause}")
            fields: dict[str, Any] = {"step": difference.step, "rank": rank, "what": difference.text, "cause": cause}
            reporter.event("diverged", None, **fields)
