"""What happens at a step boundary: whether to save, to put a save off, or to leave."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from relume._engine.catalog.history import check_tag
from relume._engine.hooks import Hooks
from relume._engine.runtime import without_collection
from relume._engine.session.guard import Guard
from relume._engine.session.pending import PendingSaves
from relume._engine.session.run import SaveRequest
from relume._engine.session.session import Session
from relume._format.record import Metrics, Record
from relume._policy import durations
from relume._policy.deadline import Deadline
from relume._policy.schedule import Schedule
from relume._state import registry
from relume._state.memory import finish_device_work
from relume._state.nodes import GUARD
from relume._state.snapshot import Snapshot
from relume._state.tracked import Tracked
from relume.errors import CheckpointError, Preempted, SaveError, _OptionError

_DUE, _BEST, _FAILED, _SIGNAL, _DEADLINE, _STOP_FILE, _FAULT = (1 << bit for bit in range(7))
_REASONS = {_STOP_FILE: "the stop file", _SIGNAL: "a signal", _DEADLINE: "the deadline"}
_LEAVE = sum(_REASONS)
_MAX_STEPS_PUT_OFF, _SAVES_WITHOUT_STEPS = 64, 3
_HIDDEN = "DeepSpeed or FSDP2 holds unsynced gradients, which can't be saved"


def kept_on_device(value: Any) -> Any:
    """A scalar that is on a device, in a form that can be read later. None for any other value."""
    if math.prod(getattr(value, "shape", (0,))) != 1:
        return None
    if hasattr(value, "block_until_ready"):  # JAX's, which never changes
        return value
    return None if getattr(value, "is_cpu", True) else value.detach().clone()


def plain_metrics(metrics: Mapping[str, Any] | None) -> Metrics:
    """The program's metrics as numbers and strings."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise _OptionError(f"metrics must be a dict of numbers, not {metrics!r}")
    plain: Metrics = {}
    for name, value in (metrics or {}).items():
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()
        if not isinstance(name, str) or not isinstance(value, (numbers.Real, str)):
            raise _OptionError(
                f"metric {name!r} must have a string for a name and one number for a value, not {value!r}"
            )
        plain[name] = value if isinstance(value, (int, str)) else float(value)
    return plain


class SaveTrigger:
    """Owns the loop's state: the last step that has ended, its metrics, and the saves that are due."""

    def __init__(self, session: Session, schedule: Schedule, deadline: Deadline, hooks: Hooks) -> None:
        self.ended: int | None = None
        """The last step restored or ended; None before either."""
        self.begun = 0
        """The last step that `steps` has handed out."""
        self.was_broken_off: bool | None = None
        """Whether a `break` has left that step, and not an exception; None if there is no telling."""
        self.metrics: Metrics = {}
        """Reported since the last `step` or `save`."""
        self._saved_metrics: tuple[int, Metrics] = (-1, {})
        """Those that a `save` has taken, for when the same step is saved again or ended."""
        self._session = session
        self._options = session.options
        self._schedule, self._hooks = schedule, hooks
        self._monotonic = session.runtime.monotonic
        self._deadline = deadline
        self._next_look_s = 0.0
        self._signals = session.runtime.signals
        self._pending = PendingSaves(session.run)
        self._owed: SaveRequest | None = None
        """A save that was put off."""
        self._steps_put_off = 0
        self._companion = session.companion
        self._companion.leave = self._close_to_leave
        self._leaving_s = math.inf
        self._prefers_whole_steps = session.control.size > 1
        self._is_listening = self._is_reported = self._has_unsaved_steps = False
        self.total = math.inf
        self._steps_seen = self._saves_seen = 0
        self.guard = Guard(session, session.options.guard) if session.options.guard else None
        session.on_commit, session.on_end = self._measured, self._report
        session.before_unclosed_end = self._conclude_unclosed

    @property
    def _leaving(self) -> int:
        return self._companion.leaving

    @property
    def open_step(self) -> int | None:
        """The step in which a loop over `steps` stands, or was left."""
        return self.begun if self.begun > (self.ended or 0) else None

    def _measured(self, stall_s: float, commit_s: float) -> None:
        if choice := self._schedule.measured(stall_s, commit_s):
            self._session.run.reporter.say(choice)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Under a guard every step reports, so values stay on their device until they are needed."""
        if (guard := self.guard) is None:
            self.metrics.update(plain_metrics(metrics))
            return
        later = {name: kept for name, each in metrics.items() if (kept := kept_on_device(each)) is not None}
        given = plain_metrics({name: each for name, each in metrics.items() if name not in later}) | later
        self.metrics.update(given)
        if guard.metric in given and not guard.is_fed:
            self._is_reported = True
            self.observe(given[guard.metric])

    def observe(self, value: Any) -> None:
        """Give the guard a value of the step under way."""
        if self.guard is None:
            return
        if isinstance(value, str):
            raise _OptionError(f"the guarded metric {self.guard.metric!r} must be a number, not {value!r}")
        kept = kept_on_device(value)
        self.guard.observe(
            float(plain_metrics({self.guard.metric: value})[self.guard.metric]) if kept is None else kept
        )

    def restart(self, step: int, record: Record | None = None, learned: Any = None) -> None:
        """Go on from a resume."""
        if self.guard is not None:
            self.guard.restart(step, record, learned)
        self.begun, self._has_unsaved_steps = 0, False
        self._companion.resumed(step)
        self.ended, self.metrics, self._saved_metrics, self._owed = step, {}, (-1, {}), None
        self._deadline.restart()
        self._schedule.restart(self._monotonic())
        self._pending.forget()
        self._pending.report()

    def _end_step(self, step: int, *, is_final: bool) -> Metrics:
        """Every `step` and `save` passes through here. Returns the metrics that were reported for `step`."""
        metrics, (saved_step, saved) = self.metrics, self._saved_metrics
        if saved_step == step:
            metrics = saved | metrics
        self.metrics, self._saved_metrics = {}, (-1 if is_final else step, metrics)
        if is_final or self.ended is not None:  # after a save alone, steps() still resumes
            self.ended, self.begun = step, 0
        if self.guard is not None:
            self.guard.end_step(step)
        best = (self._options.best or "").partition(":")[2]
        return plain_metrics(metrics) if self.guard is not None and best in metrics else metrics

    def save_base(self, step: int) -> None:
        """Before a guarded loop: a checkpoint to go back to. Without one, a rollback takes a restart."""
        session = self._session

        def save() -> None:
            request = dataclasses.replace(self._request(step, {}), milestone=False, base=True)
            # Lazy modules, for one, can't be saved yet. A real fault meets the next save.
            with suppress(SaveError), without_collection():
                with session.calling(SaveError, "saving the start of the loop"):
                    snapshot = None if self.has_hidden_gradients else self._capture()
                    is_whole = all(session.control.all_gather("base", snapshot is not None))
                if snapshot is not None and is_whole:
                    session.save(snapshot, request, self._monotonic(), wait=True)
            session.is_rehearsed = False

        session.call(save)

    def _capture(self, *, is_ending: bool = False) -> Snapshot:
        with self._session.runtime.busy():
            snapshot = self._session.capture(is_ending=is_ending)
        if self.guard is not None:
            snapshot.trees[GUARD] = self.guard.learned()
        return snapshot

    def end_loop(self) -> None:
        self.listen(False)
        self._companion.has_generators = False
        if self._session.watchdog is not None and not self._session.is_closed:
            self._session.watchdog.end_loop()
        if self.guard is not None:
            self.guard.rewinder = None

    @property
    def has_hidden_gradients(self) -> bool:
        """Whether a library holds gradients that neither a save nor a restore can reach."""
        return self._gradient_state(may_wait=False)[0]

    def conclude(self) -> None:
        """Collective. No step follows, and a loop over `step()` could not say which was its last."""
        session = self._session
        if self.guard is not None and not session.is_closed and not session.control.broken:
            self.guard.rewinder = None
            session.call(self.guard.conclude, waits=False)

    @property
    def was_left_on_purpose(self) -> bool:
        return self.open_step is not None and self.was_broken_off is not False

    def _conclude_unclosed(self) -> None:
        """A rank that waits for its peers at its exit must have reason to think that they are leaving too."""
        if self.was_left_on_purpose or (self._session.control.size == 1 and self.open_step is None):
            self.save_left_state()

    def save_left_state(self) -> None:
        """Collective. Save the steps since the last checkpoint for readers, though a further one may be half done."""
        session = self._session
        is_automatic = self._schedule.every_steps or self._schedule.interval_s < math.inf
        step = self.open_step or (self.ended if self._has_unsaved_steps and is_automatic else None)

        def save() -> None:
            with session.calling(SaveError, "closing"):
                steps = set(session.control.all_gather("close", None if session.refusal else step))
            self.begun, self._has_unsaved_steps = 0, False
            if step is None or len(steps) > 1 or None in steps:
                return
            try:
                with without_collection():
                    with session.telling_failure(step), session.calling(SaveError, f"saving step {step}"):
                        request = self._request(step, plain_metrics(self.metrics))
                        snapshot = self._capture(is_ending=True)
                        session.control.all_gather("left")
                    request = dataclasses.replace(request, milestone=False, partial=True, is_final=True)
                    session.save(snapshot, request, self._monotonic(), wait=True)
            except CheckpointError as error:  # nobody has asked for this save, so it must not fail the job
                if session.control.broken:
                    raise
                session.run.reporter.warn(f"the steps since the last checkpoint are not saved: {error}")

        if not session.is_closed and not session.control.broken:
            session.call(save)

    def begin_loop(self, total: int) -> None:
        """A loop over `steps(total)` begins."""
        self._hooks.on_loop(total)
        self.total = total
        self.listen()
        if self.guard is not None:
            self.guard.begin_loop(total)

    def listen(self, is_on: bool = True) -> None:
        """Only a program that reaches step boundaries can answer a signal."""
        self._is_listening = is_on
        if is_on:
            self._signals.subscribe(self._session, self._options.grace_s)
        else:
            self._signals.unsubscribe(self._session)

    def _flags(self, metrics: Metrics) -> int:
        now_s = self._monotonic()
        flags = self._companion.asked_to_leave | (_DUE if self._schedule.is_due(now_s) else 0)
        if metrics and self._options.best and self._pending.is_best(metrics):
            flags |= _BEST
        if self._session.failure is not None:
            flags |= _FAILED
        if self.guard is not None and self.guard.has_fault:
            flags |= _FAULT
        if self._signals.received is not None:
            flags |= _SIGNAL
        if self._deadline.is_near(now_s, self._schedule.commit_s):
            flags |= _DEADLINE
        if self._options.stop_file is not None and now_s >= self._next_look_s:
            flags |= _STOP_FILE if os.access(self._options.stop_file, os.F_OK) else 0
            took_s = self._monotonic() - now_s
            self._next_look_s = now_s + min(100 * took_s, 1.0) if took_s > 20e-6 else 0.0
        return flags

    def _will_save_in_background(self, step: int) -> bool:
        """Whether the options call for a save before the last step's, which waits."""
        cadences = filter(None, (self._schedule.every_steps, self._options.keep_every))
        is_timed = self._schedule.interval_s < math.inf or self._options.best is not None
        return step < self.total and (is_timed or any(step - step % each + each < self.total for each in cadences))

    def step(self, step: int, *, is_last: bool = False) -> bool:
        session, options = self._session, self._options
        self._hooks.on_step(step, is_last)
        if session.is_closed or (session.failure is not None and session.run.group.broken):
            with session.calling(SaveError, "saving"):
                pass
        if not self._is_listening:
            self.listen()
        if type(step) is not int or step < 0:
            step = durations.count(step, "step", 0)
        if session.watchdog is not None:
            session.watchdog.end_step(step)
        if self._companion.is_unstarted:
            self._check_generators(step)
        self._companion.ended(step)
        metrics, self._has_unsaved_steps = self._end_step(step, is_final=True), True
        if options.best:
            self._pending.observe(metrics)
        if self._schedule.is_auto and (choice := self._schedule.stepped(self._monotonic())):
            session.run.reporter.say(choice)
        self._steps_seen += 1
        session.on_step()
        # Ever more rarely, since an optimizer makes its state at its first step, which may be many of these away.
        if self._steps_seen.bit_count() == 1 and self._will_save_in_background(step):
            session.prepare()
        if session.control.size == 1:
            flags = self._flags(metrics)
        else:
            # Only rank 0 knows of a new best, and it is gone by the next step.
            at_once = is_last or options.best is not None
            poll = partial(session.votes.poll, step, partial(self._flags, metrics), is_last=is_last, at_once=at_once)
            flags = session.call(poll) if at_once or session.votes.is_due else poll()
        if is_last:
            flags &= ~(_DEADLINE | _STOP_FILE)
        if flags & _LEAVE or self._leaving:
            self._companion.leaving = self._leaving or flags & _LEAVE
            self._leaving_s = min(self._leaving_s, self._monotonic())
        every = self._schedule.every_steps
        is_milestone = options.keep_every is not None and step > 0 and step % options.keep_every == 0
        is_fixed = is_last or is_milestone or (every is not None and step % every == 0) or self._hooks.should_save(step)
        is_wanted = bool(flags & _DUE or is_fixed or self._owed or self._leaving)
        guard, urgency = self.guard, {"may_wait": not (is_last or self._leaving), "is_last": is_last}
        needs_review = guard and (is_wanted or flags & (_BEST | _FAULT) or guard.is_review_due)
        if guard and needs_review and not session.call(partial(guard.review, **urgency), waits=False):
            if is_wanted and guard.is_review_due:  # not rolled back, but put off until the verdict
                self._owed = self._owed or self._request(step, metrics)
                self._pending.make(self._request(step, metrics))
            return False
        if not is_wanted and not flags & (_BEST | _FAILED):
            return False
        start_s, request = self._monotonic(), dataclasses.replace(self._request(step, metrics), is_final=is_last)

        def save() -> bool:
            # An earlier failure must not cost the job a checkpoint that it would keep, or its last chance to save.
            failure = self._wait_for_save(bool(is_last or is_milestone or flags & _BEST or self._leaving))
            if is_last or self._leaving:
                session.run.base = None
            # The save that was in flight may have been a better one.
            is_saved = is_wanted or session.control.all_gather("best", self._pending.is_best(metrics))[0]
            wait, may_wait = is_last or bool(self._leaving), not is_fixed and not flags & _BEST
            is_saved = is_saved and self._save(request, start_s, wait=wait, is_last=is_last, may_wait=may_wait)
            if is_saved and self._leaving:
                self._leave(step)
            if failure and not self._leaving:
                raise failure
            return is_saved

        return session.call(save)

    def _check_generators(self, step: int) -> None:
        """The first step shows which of several Checkpointers the loop has followed."""
        own, holder = self._companion, self._companion.holder_of_generators()
        if holder and own.step == step - 1 and holder.is_unstarted and holder.step != own.step:
            self._session.run.reporter.warn(
                f"the loop goes on from step {own.step}, but the global generators are those of step {holder.step} in "
                f"{holder.location}, so random numbers differ from here on. Have both Checkpointers save the same "
                "steps, or resume the other one first and then loop over this one's steps()."
            )
        own.is_unstarted = False

    def save(self, step: Any, metrics: Mapping[str, Any] | None, tag: str | None, wait: bool) -> None:
        self._hooks.on_step(step)
        session, start_s = self._session, self._monotonic()
        self._saves_seen += 1
        if self._saves_seen == _SAVES_WITHOUT_STEPS and session.watchdog is not None and not self._steps_seen:
            session.run.reporter.warn("watchdog= has had no step to watch so far. Call ckpt.step() after every step.")

        def save() -> None:
            with session.calling(SaveError, "saving"):
                check_tag(tag)
                if tag == "best" and self._options.best:
                    raise _OptionError('with best=, the tag "best" follows that metric; choose another tag')
                with session.watched():  # reading a metric waits for its device
                    number, given = durations.count(step, "step", 0), plain_metrics(metrics)
                name = None if tag == "latest" else tag
                session.control.require_equal("save", {"step": number, "tag": name, "wait": bool(wait)})
            # Beside reported values, or for a step that has been restored, it is likely an evaluation's.
            guard = self.guard
            if (
                guard
                and guard.metric in given
                and not (guard.is_fed or self._is_reported)
                and number > guard.start_step
            ):
                self.observe(given[guard.metric])
            reported = self._end_step(number, is_final=False)
            if guard and not guard.review(may_wait=False, may_act=guard.rewinder is None):
                session.run.reporter.say(f"the save of step {number} is put off, as {guard.metric!r} is in doubt")
                self._owed = self._request(number, reported | given, name)
                return
            request = self._request(number, reported | given, name)
            self._pending.observe(request.metrics)
            self._save(request, start_s, wait=bool(wait), is_explicit=True)

        session.call(save)

    def _request(self, step: int, metrics: Metrics, tag: str | None = None) -> SaveRequest:
        every = self._options.keep_every
        request = SaveRequest(step, metrics, tag, milestone=bool(every and step and step % every == 0))
        if (guard := self.guard) is None:
            return request
        return dataclasses.replace(
            request, metrics=plain_metrics(metrics), sound_step=guard.sound_step, spike_limit=guard.limit
        )

    def _wait_for_save(self, is_kept: bool) -> SaveError | None:
        """Wait for the save in flight. Its failure is raised, or with `is_kept` returned."""
        try:
            self._session.wait_for_save()
        except SaveError as error:
            if not is_kept or self._session.control.broken:
                raise
            self._session.run.reporter.warn(str(error))
            return error
        return None

    @without_collection()
    def _save(
        self,
        request: SaveRequest,
        start_s: float,
        *,
        wait: bool,
        is_last: bool = False,
        is_explicit: bool = False,
        may_wait: bool = False,
    ) -> bool:
        session, owed, pending = self._session, self._owed, self._pending
        pending.settle()
        request = dataclasses.replace(
            request,
            tag=request.tag or (owed.tag if owed else None),
            milestone=request.milestone or pending.owes_milestone,
        )
        pending.make(request)
        with session.telling_failure(request.step), session.calling(SaveError, f"saving step {request.step}"):
            if session.watchdog is not None:
                with session.watched():
                    finish_device_work()
            with session.watched(after_s=self._options.timeout_s):  # a state_dict() may be slow, or may hang
                is_hidden, is_mid_step = self._gradient_state(may_wait)
                snapshot = None if (is_hidden and not is_last) else self._capture()
            is_patient = not self._leaving or start_s - self._leaving_s < self._options.grace_s / 8
            votes = session.control.all_gather("capture", [request.step, is_hidden, is_mid_step, is_patient])
            steps, hidden, mid_step, patient = zip(*votes, strict=True)
            if len(set(steps)) > 1:
                raise SaveError(f"the ranks disagree on the step: they are saving steps {sorted(set(steps))[:8]}")
            if any(hidden) and is_explicit and wait:
                raise SaveError(f"cannot save step {request.step}: {_HIDDEN}. Save after the optimizer's step.")
        if snapshot is None or (any(hidden) and not is_last) or (any(mid_step) and all(patient)):
            self._put_off(request, is_hidden=any(hidden), is_explicit=is_explicit)
            return False
        if any(hidden):
            session.run.reporter.warn(f"the last step is saved without its gradients, as {_HIDDEN}")
        self._owed, self._steps_put_off = None, 0
        if self._leaving:
            self._signals.answer()
        session.votes.forget(_DUE)
        self._schedule.saved(start_s)
        session.save(snapshot, request, start_s, wait=wait)
        self._has_unsaved_steps = False
        self._hooks.on_save(request.step)
        self._schedule.restart(self._monotonic())
        return True

    def _gradient_state(self, may_wait: bool) -> tuple[bool, bool]:
        """Whether gradients are out of reach, and whether waiting would give a checkpoint that can be resharded."""
        tracked, may_wait = cache(partial(Tracked, self._session.objects)), may_wait and self._prefers_whole_steps
        is_hidden, is_mid_step = zip(*(each.readiness(tracked, may_wait) for each in registry.handlers()), strict=True)
        return any(is_hidden), any(is_mid_step)

    def _put_off(self, request: SaveRequest, *, is_hidden: bool, is_explicit: bool) -> None:
        reporter = self._session.run.reporter
        if is_hidden and is_explicit:
            reporter.warn(f"the save of step {request.step} is put off to a later step() or save(), as {_HIDDEN}")
        elif self._owed is None:
            reporter.say(f"the save of step {request.step} is put off until the optimizer has stepped")
        self._owed = request
        self._steps_put_off += 1
        if self._steps_put_off >= _MAX_STEPS_PUT_OFF:  # this loop may never be between two optimizer steps
            self._prefers_whole_steps = False

    def _leave(self, step: int) -> None:
        """Unless another Checkpointer of this loop has yet to save, which then leaves for both."""
        session = self._session
        with session.calling(SaveError, "leaving"):
            if any(session.control.all_gather("leaving", self._companion.must_wait())):
                return
        for each in self._companion.in_same_loop():
            each.leave()
        raise Preempted(step, self._close_to_leave())

    def _close_to_leave(self) -> str:
        session, step = self._session, self._companion.step
        reason = session.ending = next(text for flag, text in _REASONS.items() if self._leaving & flag)
        left_s = min(self._leaving_s + self._options.grace_s, self._deadline.at_s) - self._monotonic()
        text = f"step {step} is saved; leaving because of {reason}"
        session.run.reporter.event("preempted", text, step=step, cause=reason)
        try:
            session.close(archive_patience_s=max(left_s, 0.0))
        except SaveError as error:
            session.run.reporter.warn(str(error))
        return reason

    def _report(self) -> None:
        if self._owed is not None:
            self._session.run.reporter.warn(f"the save of step {self._owed.step} was put off, and was never made")
            self._pending.forget()
        self._pending.report()
