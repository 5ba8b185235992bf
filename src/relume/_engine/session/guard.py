"""`guard=`: finding a NaN or a spike on any rank, and going back to before it.

The ranks review their readings together before every save, so no checkpoint is made after a fault.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from relume._engine.session.readings import Fault, Readings
from relume._engine.session.session import Session
from relume._format.record import Record
from relume._format.strikes import ACCEPT, GLITCH, REPLAY, SKIP, STOP, WITHDRAW, Place, Strike
from relume._policy import healing, spikes
from relume._state import registry
from relume._state.nodes import join
from relume._state.tracked import Tracked
from relume._text import some
from relume.errors import CheckpointError, SaveError

_MAX_PLACES, _MAX_STEPS_UNDECIDED, _MAX_NAMED, _MAX_SAMPLES = 4096, 64, 16, 1024
_BEFORE_SHIFT = "before-shift"


class _Opinion(NamedTuple):
    """What one rank brings to a review."""

    sound_step: int | None
    """None if it has had no value."""
    limit: float | None
    fault: Fault | None
    is_shift: bool | None
    is_repeatable: bool


class Rewinder(Protocol):
    """The way back, inside a running loop. Both methods are collective."""

    def can_return_to(self, target: Record) -> bool: ...

    def return_to(self, target: Record) -> bool:
        """False if the checkpoint turns out not to fit."""


class Guard:
    """Only `review` and `conclude` are collective."""

    def __init__(self, session: Session, metric: str) -> None:
        self.metric = metric
        self.rewinder: Rewinder | None = None
        self.loop_start = ""
        """The checkpoint that the loop under way began with."""
        self.is_fed = False
        """Whether a framework gives it the values, in place of `report`."""
        self.can_rewind = True
        """Whether all that is tracked can be restored under a running loop."""
        self.scalers: list[Any] = []
        self.sound_step = 0
        self.limit: float | None = None
        """These two are for the next record, and the same on all ranks."""
        self._session = session
        self._loaders: Mapping[str, Any] = {}
        self._has_started = self._has_warned = self._has_values = False
        self._step = self.start_step = 0
        self._places: deque[tuple[int, dict[str, Place]]] = deque(maxlen=_MAX_PLACES)
        self._readings = Readings(0, spikes.Spread(), self._known_limit)
        self._earlier_values: dict[int, float] = {}
        self._strikes: list[Strike] = []
        self._limits: dict[int, float] = {}
        self._review_step = math.inf
        self._first_step = self._total = 0
        self._non_finite = 0
        self._is_concluded = True

    def restart(self, step: int, record: Record | None, learned: Any = None) -> None:
        """Go on from a resume, with what `learned` gave at that save."""
        self._step = self.start_step = step
        self._first_step, self._is_concluded = step + 1, True
        self._has_started, self._earlier_values = True, dict(self._readings.values)
        self.sound_step, self.limit = step, record.spike_limit if record else None
        if record and record.sound_step is not None:
            self.sound_step = record.sound_step
        is_usable = type(learned) is list and len(learned) > 2 and learned[0] == self.metric
        is_usable = is_usable and all(type(each) is float for each in learned[1:])
        spread = spikes.Spread(self.limit, learned[1:]) if is_usable else spikes.Spread(self.limit)
        self._readings = Readings(self.sound_step, spread, self._known_limit)
        self._places.clear()
        self._take_strikes()
        found = Tracked(self._session.objects).found
        # A loop keeps arrays that it rebinds in variables of its own, which no restore reaches.
        handlers = (registry.handler_of(each) for _, _, each in found)
        self.can_rewind = all(each.can_rewind and not each.is_rebound for each in handlers)
        self._non_finite = self._count_non_finite()
        self.scalers = [each for _, _, each in found if hasattr(each, "_growth_tracker")]
        loaders = ((path, key, each) for path, key, each in found if hasattr(each, "_relume_skip"))
        self.take_loaders({key if path is None else join(path, key): each for path, key, each in loaders})

    def learned(self) -> list[Any]:
        """What a checkpoint must hold for a resumed run to judge as this one would."""
        return [self.metric, *self._readings.spread.learned]

    def begin_loop(self, total: int) -> None:
        """The script may have begun another phase."""
        self._first_step, self._total = self._step + 1, total

    def take_loaders(self, loaders: Mapping[str, Any], *, substitutes: bool = False) -> None:
        """With `substitutes`, other samples take a skipped batch's place, since a framework counts the batches."""
        self._loaders = loaders
        for path, loader in loaders.items():
            loader._relume_skip(healing.skipped(self._strikes, path), substitutes)
        self._note_places()

    def _take_strikes(self) -> None:
        self._strikes = self._session.run.strikes
        trials, rank = healing.on_trial(self._strikes), self._session.control.rank
        ours = (each for each in trials.values() if rank in each.ranks or not each.ranks)
        self._limits = {each.step: each.limit for each in ours if each.limit is not None}
        self._limits |= {each.step: math.inf for each in self._strikes if each.kind in (ACCEPT, WITHDRAW)}
        self._note_trials()

    def _note_trials(self) -> None:
        trials = healing.on_trial(self._strikes)
        replays = (step for step, each in trials.items() if healing.is_glitch(self._strikes, each))
        self._review_step = min(replays, default=math.inf)

    def _known_limit(self, step: int) -> float | None:
        return self._limits.get(step)

    def _note_places(self) -> None:
        if self._loaders:
            self._places.append((self._step, {path: each._relume_place() for path, each in self._loaders.items()}))

    def observe(self, value: Any) -> None:
        """A value of the metric, which stays on its device."""
        self._has_values = True
        self._readings.observe(value)

    def end_step(self, step: int) -> None:
        if not self._has_started:  # a loop that has not called resume()
            readings = self._readings
            self.restart(max(step - 1, 0), None)
            self._readings = readings
        self._is_concluded &= step == self._step
        self._step = step
        self._note_places()
        trackers = (each._growth_tracker for each in self.scalers)
        self._readings.end_step(step, [each.clone() for each in trackers if each is not None])

    @property
    def has_fault(self) -> bool:
        return self._readings.fault is not None

    @property
    def is_review_due(self) -> bool:
        """The same on all ranks."""
        return self._step >= self._review_step

    def conclude(self) -> None:
        """Review the steps that a loop has ended with, unless it has done so."""
        if not self._is_concluded and self._session.refusal is None:
            self.review(may_wait=False, is_last=True)

    def review(self, *, may_wait: bool, may_act: bool = True, is_last: bool = False) -> bool:
        """Whether the state may be saved. If not, it has been rolled back, or the verdict has to wait.

        `may_wait` allows a few more steps, to tell a spike from a shift. Without `may_act`, the next review acts.
        """
        session = self._session
        self._is_concluded |= is_last
        while True:
            with session.control.collective(CheckpointError, f"checking {self.metric!r}", vote=False):
                with session.watched():  # a device that is stuck in the step shows here
                    self._inspect_weights(is_last or self._step == self._review_step)
                    opinion = self._opinion(may_wait)
                session.votes.settle()
                opinions = [_Opinion(*each) for each in session.control.all_gather("guard", opinion)]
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
            is_on_trial = session.options.skip_spikes and healing.tries(self._strikes, step)
            if not may_act or (None in shifts and (step == self._first_step or is_on_trial)):
                return False
            if not self._act(step, faults, all(shifts)):
                return False

    def _count_non_finite(self) -> int:
        found = Tracked(self._session.objects).found
        return sum(registry.handler_of(each).count_non_finite(each) for _, _, each in found)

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
        if not has_values and not self._has_warned and self._step > self.start_step:
            self._has_warned = True
            self._session.run.reporter.warn(
                f'guard="{self.metric}" has had nothing to watch so far. Call ckpt.report({self.metric}=...) in '
                "every step."
            )

    def _where(self, strike: Strike) -> str:
        if not strike.ranks:
            return "on all ranks"
        return f"on rank {some([*map(str, strike.ranks)])} of node {some(strike.nodes)}"

    def _event(self, kind: str, text: str, strike: Strike, cause: str, **fields: Any) -> None:
        where = {"step": strike.step, "ranks": [*strike.ranks], "nodes": [*strike.nodes]}
        self._session.run.reporter.event(kind, f"guard: {text}", **where, cause=cause, **fields)

    def _write(self, strike: Strike, tags: Mapping[str, str] = {}, pardoned: Collection[str] = ()) -> None:
        self._wait_for_save()
        self._session.run.strike(strike, tags, pardoned)
        self._take_strikes()

    def _wait_for_save(self) -> None:
        try:
            self._session.wait_for_save()
        except SaveError as error:  # it must not keep the fault from being seen to
            if self._session.control.broken:
                raise
            self._session.run.reporter.warn(str(error))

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
                self._session.run.reporter.warn(
                    f"NODE {node} HAS FAILED AGAIN: it has had glitches in steps {some(steps)}. Its hardware is "
                    "probably faulty, and may also make errors that no guard can see. Take it out of the job."
                )

    def _act(self, step: int, faults: dict[int, Fault], is_shift: bool) -> bool:
        """True if the fault is accepted. Otherwise it rolls back, or raises."""
        session, limits = self._session, [each.limit for each in faults.values()]
        ranks = tuple(faults)[:_MAX_NAMED] if len(faults) < session.control.size or len(faults) == 1 else ()
        nodes = tuple(sorted({session.run.topology.nodes[rank] for rank in ranks}))
        limit = None if None in limits else min(each for each in limits if each is not None)
        worst = max(
            (each for each in faults.values() if (each.limit is None) == (limit is None)), key=lambda each: each.value
        )
        cause = f"{worst.what or self.metric} is {worst.value:.6g}" + (
            "" if limit is None else f", a spike above {limit:.3g}"
        )
        self._wait_for_save()
        newest_first = session.run.newest_first()
        # A healthy run must keep its bits, and the steps before this loop may have been another script's.
        is_only_a_test = limit is not None and not session.options.skip_spikes
        vouched = max(session.run.vouched, self.loop_start if is_only_a_test else "")
        target = healing.target(newest_first, self.sound_step, step, vouched)
        suspect_after = self.sound_step + 1 - healing.tries(self._strikes, step)
        skipped = self._batches_since(suspect_after, step)
        if limit is None:
            kind, why = healing.decide(self._strikes, step, can_skip=bool(skipped))
        else:
            obstacle = self._obstacle(worst, limit, target, is_shift)
            skipping = {"may_skip": session.options.skip_spikes, "can_skip": bool(skipped)}
            kind, why = healing.decide_on_spike(self._strikes, step, obstacle=obstacle, is_shift=is_shift, **skipping)
        strike = Strike(kind, step, ranks, nodes, limit, skipped=skipped if kind == SKIP else ())
        finding = f"in step {step} {self._where(strike)}, {cause}"
        if kind == ACCEPT:
            is_doubtful = spikes.is_wild(worst.value, limit or 0.0) or (is_shift and step == self._first_step)
            trusted = healing.target(newest_first, self.sound_step, step, session.run.vouched)
            self._accept(strike, f"{finding}, but {why}", cause, trusted if is_doubtful else None)
            return True
        lasting = [each for each in newest_first if not each.base]
        condemned = [each for each in lasting if target is None or each.id > target.id]
        if kind == SKIP and self.start_step > suspect_after and any(each.step <= self.start_step for each in condemned):
            # A restart has come between, so this job has not seen all the batches that are to be skipped.
            strike = dataclasses.replace(strike, kind=REPLAY, skipped=())
        strike = dataclasses.replace(
            strike,
            condemned=tuple(each.id for each in condemned),
            starts_over=condemned == lasting,
            steps=self._step - target.step if is_only_a_test and target else 0,
        )
        self._announce(strike, self._samples(strike, faults), finding, cause, why, target)
        if (
            kind != STOP
            and target
            and self.rewinder
            and self._can_return_to(target)
            and self.rewinder.return_to(target)
        ):
            return False
        if is_only_a_test and session.refusal is None:
            accepted = Strike(ACCEPT, step, ranks, nodes, limit)
            self._accept(accepted, f"{finding}, but it can't be run again", cause, None, strike.condemned)
            return True
        self._leave()
        to = f"step {target.step}" if target else "the start"
        if kind == STOP:
            raise CheckpointError(
                f"the guard has given up: {finding}, and {why}. The run now ends at {to}, which is from before the "
                "fault. Mend the cause, such as the data, the learning rate or the time step, and start the job again. "
                "`relume ls` shows any later checkpoints, which are marked bad but not deleted."
            )
        raise CheckpointError(
            f"{finding}. This loop can't be rolled back while it runs, so start the job again, as a launcher does by "
            f"itself: it will go on from {to}."
        )

    def _can_return_to(self, target: Record | None) -> bool:
        return bool(target and self.rewinder and self.can_rewind and self.rewinder.can_return_to(target))

    def _obstacle(self, spike: Fault, limit: float, target: Record | None, is_shift: bool) -> str:
        """Why a spike is not to be run again; empty if it is."""
        if is_shift and spike.step == self._first_step:
            return "it has been so from the first step of this loop, so the script has changed its level"
        if self._session.options.skip_spikes:
            return ""
        if target is None or not self._can_return_to(target):
            return "to run it again would take a restart"
        steps = 0 if spikes.is_wild(spike.value, limit) else self._step - target.step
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

    def _leave(self) -> None:
        """The next start may be on other nodes, and must know of the strike there too."""
        session, run = self._session, self._session.run
        session.refusal = f"the state comes from after a faulty {self.metric!r}, and must not be saved."
        if run.uploader is not None:
            run.uploader.finish(run.housekeeper.catalog, session.options.grace_s)

    def _batches_since(self, after: int, step: int) -> tuple[tuple[str, Place, Place], ...]:
        """What the loaders have handed out after the one step, and up to the other."""
        known = [(at, places) for at, places in self._places if at <= step]
        if not known:
            return ()
        start, end = next((places for at, places in reversed(known) if at <= after), known[0][1]), known[-1][1]
        stretches = ((path, start.get(path, place), place) for path, place in end.items())
        # Where a step is a whole epoch, to skip it would be to skip all the data.
        return tuple((path, first, last) for path, first, last in stretches if first < last < (first[0] + 1, first[1]))

    def _samples(self, strike: Strike, faults: Mapping[int, Fault]) -> dict[str, list[Any]]:
        """The dataset's indices in what is to be skipped, as the faulty ranks had them."""
        control = self._session.control
        with control.collective(CheckpointError, "listing the skipped samples", vote=False):
            ours = strike.skipped if control.rank in faults else ()
            everyone = control.all_gather(
                "samples", {path: self._loaders[path]._relume_samples(start, end) for path, start, end in ours}
            )
        return {
            path: [each for theirs in everyone for each in theirs.get(path, ())][:_MAX_SAMPLES]
            for path, _, _ in strike.skipped
        }
