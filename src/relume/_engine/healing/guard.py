"""`guard=`: finding a NaN or a spike on any rank, and going back to before it."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from relume._engine.healing.readings import Fault, Readings, Spread, is_wild
from relume._engine.healing.watchdog import NoWatchdog
from relume._engine.run.run import Resumed
from relume._engine.run.saver import Saver
from relume._engine.run.tracking import Tracking
from relume._engine.runtime import without_collection
from relume._format.notes import ACCEPT, GLITCH, REPLAY, SKIP, STOP, WITHDRAW, Cursor, Strike
from relume._format.record import Metrics, Record
from relume._policy import healing
from relume._state import registry
from relume._state.scalars import gradient_scalers, kept_on_device, plain_metrics, steps_since_overflow
from relume._state.tracked import Tracked
from relume._text import some
from relume.errors import CheckpointError, MismatchError, UnrecoverableError, _OptionError

_MAX_CURSORS, _MAX_STEPS_UNDECIDED, _MAX_NAMED, _MAX_SAMPLES = 4096, 64, 16, 1024
_BEFORE_SHIFT = "before-shift"


class _Opinion(NamedTuple):
    """What one rank brings to a review."""

    sound_step: int | None
    """None if it has had no value."""
    limit: float | None
    fault: Fault | None
    is_shift: bool | None
    is_repeatable: bool


def _needs_restart(saver: Saver, tracking: Tracking) -> bool:
    """Collective. Whether some of the loop's state is out of a restore's reach."""
    with saver.calling(CheckpointError, "rolling back"):
        return any(saver.control.all_gather("rollback", tracking.gradient_state()[0] or tracking.shares_loop()))


def go_back(saver: Saver, tracking: Tracking, target: Record | None) -> Resumed | None:
    """Collective. Restore a checkpoint of this job's line. None if that can't be done without a restart."""
    if target is None or _needs_restart(saver, tracking):
        return None
    try:
        with saver.run.runtime.busy(), without_collection():
            return saver.run.return_to(target, tracking.request())
    except (MismatchError, UnrecoverableError) as error:
        saver.run.reporter.warn(f"the loop can't go back to step {target.step} while it runs: {error}")
        return None


class Guard:
    """The judge of one job's guarded metric. Only `review` and `conclude` are collective."""

    def __init__(self, saver: Saver, tracking: Tracking, watchdog: NoWatchdog) -> None:
        self.metric = saver.run.options.guard or ""
        self.is_in_loop = False
        """Whether a loop over `steps` is under way, and all that is tracked can be restored beneath it."""
        self.floor = ""
        """The newest checkpoint whose restore, inside the loop, would undo what the script has done outside it."""
        self.sound_step = 0
        self.limit: float | None = None
        """These two are for the next record, and the same on all ranks."""
        self._saver, self._run, self._control = saver, saver.run, saver.control
        self._tracking, self._watchdog = tracking, watchdog
        self._loop_start = ""
        """The checkpoint that the loop under way began with, unless that is its base."""
        self._scalers: list[Any] = []
        self._loaders: Mapping[str, Any] = {}
        self._has_started = self._has_warned = self._has_values = self._is_fed = self._is_reported = False
        self._step = self._start_step = self._first_step = self._non_finite = 0
        self._total = 0.0
        self._cursors: deque[tuple[int, dict[str, Cursor]]] = deque(maxlen=_MAX_CURSORS)
        self._limits: dict[int, float] = {}
        self._readings = Readings(0, Spread(), self._limits)
        self._earlier_values: dict[int, float] = {}
        self._strikes: list[Strike] = []
        self._review_step = math.inf
        self._can_rewind = self._is_concluded = True

    def restart(self, restored: Resumed | None, step: int = 0) -> None:
        """Go on from a restore, or with none from that step."""
        step, record, learned = (restored.step, restored.record, restored.learned) if restored else (step, None, None)
        self._step = self._start_step = step
        self._first_step, self._is_concluded = step + 1, True
        self._has_started, self._earlier_values = True, dict(self._readings.values)
        self.sound_step, self.limit = step, record.spike_limit if record else None
        if record and record.sound_step is not None:
            self.sound_step = record.sound_step
        numbers = learned[1:] if type(learned) is list and learned[:1] == [self.metric] else []
        is_usable = len(numbers) >= 2 and all(type(each) is float for each in numbers)
        spread = Spread(self.limit, numbers) if is_usable else Spread(self.limit)
        self._readings = Readings(self.sound_step, spread, self._limits)
        self._cursors.clear()
        self._take_strikes()
        found = Tracked(self._tracking.objects).found
        # A loop keeps arrays that it rebinds in variables of its own, which no restore reaches.
        self._can_rewind = all(each.handler.can_rewind and not each.handler.is_rebound for each in found)
        self._non_finite = self._count_non_finite()
        self._scalers = gradient_scalers(each.value for each in found)
        self._take_loaders({each.path: each.value for each in found if hasattr(each.value, "_relume_skip")})

    def learned(self) -> list[Any]:
        """What a checkpoint must hold for a resumed run to judge as this one would."""
        return [self.metric, *self._readings.spread.learned]

    def begin_loop(self, total: float, *, has_resumed: bool) -> bool:
        """Returns whether the loop needs a base. Unless it `has_resumed`, the script may have begun another phase."""
        self._first_step, self._total = self._step + 1, total
        self.is_in_loop = self._can_rewind and self._step < total
        if not self.is_in_loop:
            return False
        self._saver.wait()
        self._loop_start = max((each.id for each in self._run.line), default="")
        self.floor = "" if has_resumed else max(self.floor, self._loop_start)
        return not (has_resumed and self._loop_start)

    def end_loop(self) -> None:
        self.is_in_loop = False

    def take_framework(self, loaders: Mapping[str, Any], scaler: Any, *, is_fed: bool) -> None:
        """Take in what a framework holds. With `is_fed`, the values come through `observe` alone."""
        self._is_fed, self._scalers = is_fed, gradient_scalers([scaler])
        self._take_loaders(loaders, substitutes=True)

    def _take_loaders(self, loaders: Mapping[str, Any], *, substitutes: bool = False) -> None:
        """With `substitutes`, other samples stand in for a skipped batch, since a framework counts the batches."""
        self._loaders = loaders
        for path, loader in loaders.items():
            loader._relume_skip(healing.skipped(self._strikes, path), substitutes)
        self._note_cursors()

    def _take_strikes(self) -> None:
        self._strikes = self._run.strikes
        trials, rank = healing.on_trial(self._strikes), self._control.rank
        ours = (each for each in trials.values() if rank in each.ranks or not each.ranks)
        self._limits.clear()
        self._limits |= {each.step: each.limit for each in ours if each.limit is not None}
        self._limits |= {each.step: math.inf for each in self._strikes if each.kind in (ACCEPT, WITHDRAW)}
        self._note_trials()

    def _note_trials(self) -> None:
        trials = healing.on_trial(self._strikes)
        replays = (step for step, each in trials.items() if healing.is_glitch(self._strikes, each))
        self._review_step = min(replays, default=math.inf)

    def _note_cursors(self) -> None:
        if self._loaders:
            self._cursors.append((self._step, {path: each._relume_place() for path, each in self._loaders.items()}))

    def report(self, metrics: Metrics) -> None:
        if self.metric in metrics and not self._is_fed:
            self._is_reported = True
            self.observe(metrics[self.metric])

    def observe_saved(self, step: int, metrics: Metrics) -> None:
        """Beside reported values, or for a step that has been restored, a value given to `save` is an evaluation's."""
        if self.metric in metrics and not (self._is_fed or self._is_reported) and step > self._start_step:
            self.observe(metrics[self.metric])

    def observe(self, value: Any) -> None:
        """A value of the step under way."""
        if isinstance(value, str):
            raise _OptionError(f"the guarded metric {self.metric!r} must be a number, not {value!r}")
        kept, self._has_values = kept_on_device(value), True
        self._readings.observe(float(plain_metrics({self.metric: value})[self.metric]) if kept is None else kept)

    def end_step(self, step: int) -> None:
        if not self._has_started:  # a loop that has not called resume()
            readings = self._readings
            self.restart(None, max(step - 1, 0))
            self._readings = readings
        self._is_concluded &= step == self._step
        self._step = step
        self._note_cursors()
        self._readings.end_step(step, steps_since_overflow(self._scalers))

    @property
    def has_fault(self) -> bool:
        return self._readings.fault is not None

    @property
    def is_review_due(self) -> bool:
        """The same on all ranks."""
        return self._step >= self._review_step

    def conclude(self) -> None:
        """Review the steps that a loop has ended with, unless it has done so."""
        self.end_loop()
        if not self._is_concluded and self._tracking.refusal is None:
            self.review(may_wait=False, is_last=True)

    def review(self, *, may_wait: bool, may_act: bool = True, is_last: bool = False) -> Resumed | bool:
        """Whether the state may be saved already, or else the checkpoint that it has been rolled back to.

        `may_wait` allows a few more steps, to tell a spike from a shift. Without `may_act`, the next review acts.
        """
        self._is_concluded |= is_last
        while True:
            with self._control.collective(CheckpointError, f"checking {self.metric!r}", vote=False):
                with self._watchdog.counting():  # a device that is stuck in the step shows here
                    self._inspect_weights(is_last or self._step == self._review_step)
                    opinion = self._opinion(may_wait)
                self._saver.votes.settle()
                opinions = [_Opinion(*each) for each in self._control.all_gather("guard", opinion)]
            faults = {rank: Fault(*each.fault) for rank, each in enumerate(opinions) if each.fault}
            step = min((each.step for each in faults.values()), default=self._step + 1)
            sound_steps = [each.sound_step for each in opinions if each.sound_step is not None]
            self.sound_step = min(min(sound_steps, default=self.sound_step), step - 1)
            self.limit = max((each.limit for each in opinions if each.limit is not None), default=None)
            self._name_glitches(all(each.is_repeatable for each in opinions))
            if not faults:
                self._warn_if_unreported(bool(sound_steps))
                return True
            faults = {rank: each for rank, each in faults.items() if each.step == step}
            # DDP spreads a NaN to the weights of every rank.
            faults = {rank: each for rank, each in faults.items() if each.what is None} or faults
            shifts = [opinions[rank].is_shift for rank in faults]
            self._review_step = 0
            is_on_trial = self._run.options.skip_spikes and healing.tries(self._strikes, step)
            if not may_act or (None in shifts and (step == self._first_step or is_on_trial)):
                return False
            if restored := self._act(step, faults, all(shifts)):
                return restored

    def _count_non_finite(self) -> int:
        found = Tracked(self._tracking.objects).found
        return sum(library.count_non_finite(each.value) for library in registry.libraries() for each in found)

    def _inspect_weights(self, is_due: bool) -> None:
        """No later value shows the harm of the last step, nor that of a skipped one to a batch norm's statistics."""
        readings = self._readings
        readings.read()
        skipped_step, readings.first_overflow = readings.first_overflow, None
        if (is_due or skipped_step) and not self.has_fault and self._count_non_finite() > self._non_finite:
            readings.fault = Fault(skipped_step or self._step, math.nan, None, "a weight")

    def _opinion(self, may_wait: bool) -> _Opinion:
        readings = self._readings
        may_wait = may_wait and readings.fault is not None and self._step < readings.fault.step + _MAX_STEPS_UNDECIDED
        step, value = next(iter(readings.values), (0, 0.0))
        sound_step = readings.sound_step if self._has_values else None
        is_repeatable = self._earlier_values.get(step, value) == value
        return _Opinion(sound_step, readings.spread.limit(), readings.fault, readings.is_shift(may_wait), is_repeatable)

    def _warn_if_unreported(self, has_values: bool) -> None:
        if not has_values and not self._has_warned and self._step > self._start_step:
            self._has_warned = True
            self._run.reporter.warn(
                f'guard="{self.metric}" has had nothing to watch so far. Call ckpt.report({self.metric}=...) in '
                "every step."
            )

    def _where(self, strike: Strike) -> str:
        if not strike.ranks:
            return "on all ranks"
        return f"on rank {some([*map(str, strike.ranks)])} of node {some(strike.nodes)}"

    def _event(self, kind: str, text: str, strike: Strike, cause: str, **fields: Any) -> None:
        where = {"step": strike.step, "ranks": [*strike.ranks], "nodes": [*strike.nodes]}
        self._run.reporter.event(kind, f"guard: {text}", **where, cause=cause, **fields)

    def _write(self, strike: Strike, tags: Mapping[str, str] = {}, pardoned: Collection[str] = ()) -> None:
        self._saver.wait(is_lenient=True)
        self._run.strike(strike, tags, pardoned)
        self._take_strikes()

    def _name_glitches(self, is_repeatable: bool) -> None:
        for step, replay in healing.on_trial(self._strikes).items():
            if step > self.sound_step or not healing.is_glitch(self._strikes, replay):
                continue
            glitch = (
                Strike(GLITCH, step, replay.ranks, replay.nodes, steps=replay.steps)
                if is_repeatable
                else Strike(GLITCH, step)
            )
            before = {node for each in self._strikes if each.kind == GLITCH for node in each.nodes}
            self._write(glitch)
            if not is_repeatable:
                cause = "the replay was not exact"
                verdict = (
                    "but the steps before it gave other values too, so the machine may not be to blame. Some state or "
                    "data is not tracked, or the kernels are not deterministic; `relume drill` tells which"
                )
            else:
                cause, verdict = "the machine", f"so its fault was a glitch {self._where(glitch)}"
                verdict += "" if glitch.ranks else ". To have the rank named, report each rank's own value"
            self._event("glitch", f"step {step} is sound when it is run again, {verdict}", glitch, cause)
            for node in before.intersection(glitch.nodes):
                steps = [str(each.step) for each in self._strikes if each.kind == GLITCH and node in each.nodes]
                self._run.reporter.warn(
                    f"NODE {node} HAS FAILED AGAIN: it has had glitches in steps {some(steps)}. Its hardware is "
                    "probably faulty, and may also make errors that no guard can see. Take it out of the job."
                )

    def _assess(self, step: int, faults: dict[int, Fault]) -> tuple[Strike, Fault, str]:
        """The strike that would accept these faults, the worst of them, and that one in words."""
        limits = [each.limit for each in faults.values()]
        ranks = tuple(faults)[:_MAX_NAMED] if len(faults) < self._control.size or len(faults) == 1 else ()
        nodes = tuple(sorted({self._run.topology.nodes[rank] for rank in ranks}))
        limit = None if None in limits else min(each for each in limits if each is not None)
        worst = max(
            (each for each in faults.values() if (each.limit is None) == (limit is None)), key=lambda each: each.value
        )
        spike = "" if limit is None else f", a spike above {limit:.3g}"
        cause = f"{worst.what or self.metric} is {worst.value:.6g}{spike}"
        return Strike(ACCEPT, step, ranks, nodes, limit), worst, cause

    def _act(self, step: int, faults: dict[int, Fault], is_shift: bool) -> Resumed | None:
        """Accept the fault, or roll back, or raise."""
        accepted, worst, cause = self._assess(step, faults)
        limit = accepted.limit
        self._saver.wait(is_lenient=True)
        newest_first = self._run.newest_first()
        # A healthy run must keep its bits, and the steps before this loop may have been another script's.
        is_only_a_test = limit is not None and not self._run.options.skip_spikes
        loop_start = max(self._loop_start, self._run.base.id if self._run.base else "")
        vouched = max(self._run.vouched, loop_start if is_only_a_test else "")
        target = healing.target(newest_first, self.sound_step, step, vouched)
        suspect_after = self.sound_step + 1 - healing.tries(self._strikes, step)
        skipped = self._batches_since(suspect_after, step)
        if limit is None:
            kind, why = healing.decide(self._strikes, step, can_skip=bool(skipped))
        else:
            obstacle = self._obstacle(worst, limit, target, is_shift)
            skipping = {"may_skip": self._run.options.skip_spikes, "can_skip": bool(skipped)}
            kind, why = healing.decide_on_spike(self._strikes, step, obstacle=obstacle, is_shift=is_shift, **skipping)
        strike = dataclasses.replace(accepted, kind=kind, skipped=skipped if kind == SKIP else ())
        finding = f"in step {step} {self._where(strike)}, {cause}"
        if kind == ACCEPT:
            is_doubtful = is_wild(worst.value, limit or 0.0) or (is_shift and step == self._first_step)
            trusted = healing.target(newest_first, self.sound_step, step, self._run.vouched)
            self._accept(strike, f"{finding}, but {why}", cause, trusted if is_doubtful else None)
            return None
        lasting = [each for each in newest_first if not each.base]
        condemned = [each for each in lasting if target is None or each.id > target.id]
        is_restart_undone = any(each.step <= self._start_step for each in condemned)
        if kind == SKIP and self._start_step > suspect_after and is_restart_undone:
            # A restart has come between, so this job has not seen all the batches that are to be skipped.
            strike = dataclasses.replace(strike, kind=REPLAY, skipped=())
        strike = dataclasses.replace(
            strike,
            condemned=tuple(each.id for each in condemned),
            starts_over=condemned == lasting,
            steps=self._step - target.step if is_only_a_test and target else 0,
        )
        self._announce(strike, self._samples(strike, faults), finding, cause, why, target)
        if kind != STOP and self._is_in_reach(target) and (restored := go_back(self._saver, self._tracking, target)):
            return restored
        if is_only_a_test and self._tracking.refusal is None:
            self._accept(accepted, f"{finding}, but it can't be run again", cause, None, strike.condemned)
            return None
        raise self._give_up(kind, finding, why, target)

    def _is_in_reach(self, target: Record | None) -> bool:
        return bool(target and self.is_in_loop and target.id > self.floor)

    def _obstacle(self, spike: Fault, limit: float, target: Record | None, is_shift: bool) -> str:
        """Why a spike is not to be run again; empty if it is."""
        if is_shift and spike.step == self._first_step:
            return "it has been so from the first step of this loop, so the script has changed its level"
        if self._run.options.skip_spikes:
            return ""
        if target is None or not self._is_in_reach(target) or _needs_restart(self._saver, self._tracking):
            return "to run it again would take a restart"
        steps = 0 if is_wild(spike.value, limit) else self._step - target.step
        return (
            "" if healing.can_afford(self._strikes, steps, self._total) else "to run it again would cost too many steps"
        )

    def _announce(
        self, strike: Strike, samples: dict[str, list[Any]], finding: str, cause: str, why: str, target: Record | None
    ) -> None:
        """Write down a rollback, and tell of it."""
        self._write(strike)
        if strike.kind == SKIP:
            held = "; ".join(f"{some([*map(str, each)], 64)} of {path!r}" for path, each in samples.items())
            text = f"the fault in step {strike.step} has come back, so skipping the data that led to it"
            self._event("skip", f"{text}. Its samples are {held}", strike, "the data", samples=samples)
        elif strike.kind == WITHDRAW:
            self._event("accept", f"{finding}, but {why}. It stands, and its skips are withdrawn", strike, cause)
        doing = {
            REPLAY: "to run it again",
            SKIP: "to go on without them",
            STOP: "and stopping",
            WITHDRAW: "to train on those samples after all",
        }[strike.kind]
        to = f"step {target.step}" if target else "the start"
        more = {"to_step": target.step if target else 0, "gives_up": strike.kind == STOP}
        self._event("rollback", f"{finding}. Going back to {to} {doing}", strike, cause, **more)

    def _accept(
        self, strike: Strike, finding: str, cause: str, trusted: Record | None, pardoned: Collection[str] = ()
    ) -> None:
        """With no replay it may have been a glitch after all, so the way back to `trusted` is kept open."""
        is_replayed = bool(healing.tries(self._strikes, strike.step))
        tags = {_BEFORE_SHIFT: trusted.id} if trusted and not trusted.base and not is_replayed else {}
        if is_replayed or tags:
            self._write(strike, tags, pardoned)
        self._limits[strike.step] = math.inf
        way_back = f'. If it was a fault after all, go back with resume(tag="{_BEFORE_SHIFT}")' if tags else ""
        self._event("accept", f"{finding}. Going on with it{way_back}", strike, cause)
        if self._readings.fault and self._readings.fault.step == strike.step:
            self._readings.fault = None
            self._readings.read()
        self._note_trials()

    def _give_up(self, kind: str, finding: str, why: str, target: Record | None) -> CheckpointError:
        """Refuse all saves, and return the error that ends the job."""
        self._tracking.refusal = f"the state comes from after a faulty {self.metric!r}, and must not be saved."
        self._run.finish_archive(self._run.options.grace_s)  # a start on other nodes must know of the strike too
        to = f"step {target.step}" if target else "the start"
        if kind == STOP:
            return CheckpointError(
                f"the guard has given up: {finding}, and {why}. The run now ends at {to}, which is from before the "
                "fault. Mend the cause, such as the data, the learning rate or the time step, and start the job again. "
                "`relume ls` shows any later checkpoints, which are marked bad but not deleted."
            )
        return CheckpointError(
            f"{finding}. This loop can't be rolled back while it runs, so start the job again, as a launcher does by "
            f"itself: it will go on from {to}."
        )

    def _batches_since(self, after: int, step: int) -> tuple[tuple[str, Cursor, Cursor], ...]:
        """What the loaders have handed out after the one step, and up to the other."""
        known = [(at, cursors) for at, cursors in self._cursors if at <= step]
        if not known:
            return ()
        start, end = next((cursors for at, cursors in reversed(known) if at <= after), known[0][1]), known[-1][1]
        stretches = ((path, start.get(path, cursor), cursor) for path, cursor in end.items())
        # Where a step is a whole epoch, to skip it would be to skip all the data.
        return tuple((path, first, last) for path, first, last in stretches if first < last < (first[0] + 1, first[1]))

    def _samples(self, strike: Strike, faults: Mapping[int, Fault]) -> dict[str, list[Any]]:
        """The dataset's indices in what is to be skipped, as the faulty ranks had them."""
        control = self._control
        with control.collective(CheckpointError, "listing the skipped samples", vote=False):
            ours = strike.skipped if control.rank in faults else ()
            everyone = control.all_gather(
                "samples", {path: self._loaders[path]._relume_samples(start, end) for path, start, end in ours}
            )
        return {
            path: [each for theirs in everyone for each in theirs.get(path, ())][:_MAX_SAMPLES]
            for path, _, _ in strike.skipped
        }
