"""The step boundary: where the program's loop stands, and which saves are due. None of it is collective."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable
from typing import NamedTuple

from relume._engine.frames import WayOut
from relume._engine.job.pending import PendingSaves
from relume._engine.run.run import Run, SaveRequest
from relume._format.record import Metrics, Record
from relume._policy.deadline import Deadline
from relume._policy.schedule import Schedule

DUE, BEST, FAILED, FAULT, SIGNAL, DEADLINE, STOP_FILE, DIVERGED = (1 << bit for bit in range(8))
"""What a rank can see for itself at a boundary. The ranks' votes are joined by `|`."""
_REASONS = {STOP_FILE: "the stop file", SIGNAL: "a signal", DEADLINE: "the deadline"}
_MAX_STEPS_PUT_OFF = 64
HIDDEN = "DeepSpeed or FSDP holds unsynced gradients, which can't be saved"


class Decision(NamedTuple):
    """What a boundary calls for. It follows from the vote and the step alone, and so is the same on all ranks."""

    is_wanted: bool
    """Whether to save, whatever the metrics are."""
    is_kept: bool
    """Whether this save matters so much that an earlier one's failure must not keep it from being made."""
    must_wait: bool
    """For the commit."""
    may_put_off: bool
    """Until the optimizer has stepped."""


class Loop:
    """The state of a job's loop: the last step that has ended, its metrics, and the saves that are owed."""

    def __init__(self, run: Run, schedule: Schedule, deadline: Deadline, asks: Callable[[int], bool]) -> None:
        """`asks` says whether someone outside the program wants a step saved."""
        self.ended: int | None = None
        """The last step restored or ended; None before either."""
        self.begun = 0
        """The last step that `steps` has handed out, until that ends."""
        self.way_out = WayOut.UNKNOWN
        """How the loop has left that step."""
        self.total = math.inf
        self.stops = self.stops_passed = 0
        """How many loops with no total have stopped in the run, and how many of those this job has got past."""
        self.is_stopping = self.is_endless = self.has_unsaved_steps = False
        self.stopped_at: int | None = None
        """The restored step, if `stop` was called in it."""
        self.metrics: Metrics = {}
        """Reported since the last `step` or `save`."""
        self.owed: SaveRequest | None = None
        """A save that was put off."""
        self.pending = PendingSaves(run)
        self.leaving = 0
        """The reasons to leave that all ranks have agreed on. Once there is one, every boundary saves."""
        self.asked_to_leave = 0
        """The reasons of a Checkpointer of fewer ranks, which must go through a vote."""
        self.prefers_whole_steps = run.group.size > 1
        self.steps_seen = 0
        self._options, self._reporter, self._runtime = run.options, run.reporter, run.runtime
        self._schedule, self._deadline, self._asks = schedule, deadline, asks
        self._saved_metrics: tuple[int, Metrics] = (-1, {})
        """Those that a `save` has taken, for when the same step is saved again or ended."""
        self._steps_put_off = 0
        self._leaving_s, self._next_look_s = math.inf, 0.0

    @property
    def open_step(self) -> int | None:
        """The step in which a loop over `steps` stands, or was left."""
        return self.begun if self.begun > (self.ended or 0) else None

    @property
    def stops_by_now(self) -> int:
        """With the loop that `stop` is ending in this step."""
        return self.stops + (self.is_stopping and self.is_endless)

    @property
    def was_left_on_purpose(self) -> bool:
        return self.open_step is not None and self.way_out != WayOut.ERROR

    @property
    def unsaved_step(self) -> int | None:
        """The step of the present state, if the options call for saves and no checkpoint has that state."""
        is_automatic = self._schedule.every_steps or self._schedule.interval_s < math.inf
        return self.open_step or (self.ended if self.has_unsaved_steps and is_automatic else None)

    def restart(self, restored: Record | None) -> None:
        """Go on from a restore, or from the start."""
        self.ended, self.begun, self.has_unsaved_steps = restored.step if restored else 0, 0, False
        self.stops = (restored and restored.stops) or 0
        self.stopped_at = restored.step if restored and restored.stopped else None
        self.stops_passed = min(self.stops_passed, self.stops)
        self.metrics, self._saved_metrics, self.owed = {}, (-1, {}), None
        self._deadline.restart()
        self._schedule.restart(self._runtime.monotonic())
        self.pending.forget()
        self.pending.report()

    def end_step(self, step: int, *, is_final: bool) -> Metrics:
        """Every `step` and `save` passes through here. Returns the metrics that were reported for `step`."""
        metrics, (saved_step, saved) = self.metrics, self._saved_metrics
        if saved_step == step:
            metrics = saved | metrics
        self.metrics, self._saved_metrics = {}, (-1 if is_final else step, metrics)
        if is_final or self.ended is not None:  # after a save alone, steps() still resumes
            self.ended, self.begun = step, 0
        if is_final:
            self.steps_seen, self.has_unsaved_steps = self.steps_seen + 1, True
            if self._schedule.is_auto and (choice := self._schedule.stepped(self._runtime.monotonic())):
                self._reporter.say(choice)
        return metrics

    def should_prepare(self, step: int) -> bool:
        """Whether to get ready for a background save: ever more rarely, since an optimizer's state may come late."""
        if self.steps_seen.bit_count() != 1 or step >= self.total:
            return False
        cadences = filter(None, (self._schedule.every_steps, self._options.keep_every))
        is_timed = self._schedule.interval_s < math.inf or self._options.best is not None
        return is_timed or any(step - step % each + each < self.total for each in cadences)

    def flags(self, metrics: Metrics) -> int:
        """This rank's vote, as far as the clock, the metrics and the outside world go."""
        monotonic = self._runtime.monotonic
        now_s = monotonic()
        flags = self.asked_to_leave | (DUE if self._schedule.is_due(now_s) else 0)
        if metrics and self._options.best and self.pending.is_best(metrics):
            flags |= BEST
        if self._runtime.signals.received is not None:
            flags |= SIGNAL
        if self._deadline.is_near(now_s, self._schedule.commit_s):
            flags |= DEADLINE
        if self._options.stop_file is not None and now_s >= self._next_look_s:
            flags |= STOP_FILE if os.access(self._options.stop_file, os.F_OK) else 0
            took_s = monotonic() - now_s
            self._next_look_s = now_s + min(100 * took_s, 1.0) if took_s > 20e-6 else 0.0
        return flags

    def note_reasons(self, flags: int, is_last: bool) -> None:
        """Take in the vote's reasons to leave. After the last step, only a signal is one."""
        if leaving := self.leaving or flags & (SIGNAL if is_last else SIGNAL | DEADLINE | STOP_FILE):
            self.leaving, self._leaving_s = leaving, min(self._leaving_s, self._runtime.monotonic())

    def is_milestone(self, step: int) -> bool:
        return bool(self._options.keep_every and step and step % self._options.keep_every == 0)

    def decide(self, step: int, flags: int, is_last: bool) -> Decision:
        every, is_milestone = self._schedule.every_steps, self.is_milestone(step)
        is_fixed = is_last or is_milestone or (every is not None and step % every == 0) or self._asks(step)
        must_wait = is_last or bool(self.leaving)
        is_wanted = bool(flags & DUE or is_fixed or self.owed or self.leaving)
        is_best = bool(flags & BEST)
        return Decision(is_wanted, must_wait or is_milestone or is_best, must_wait, not is_fixed and not is_best)

    def is_patient(self, now_s: float) -> bool:
        """Whether a save may still wait for the optimizer's step."""
        return now_s - self._leaving_s < self._options.grace_s / 8

    @property
    def reason(self) -> str | None:
        """Why the job leaves before its work is done."""
        return next((text for flag, text in _REASONS.items() if self.leaving & flag), None)

    @property
    def time_left_s(self) -> float:
        """For a job that is leaving."""
        return max(min(self._leaving_s + self._options.grace_s, self._deadline.at_s) - self._runtime.monotonic(), 0.0)

    @property
    def has_time_for_two_saves(self) -> bool:
        """With as much again to spare."""
        return 4 * self._schedule.commit_s < self.time_left_s

    def with_debts(self, request: SaveRequest) -> SaveRequest:
        """The save to make now, which also stands for those that were put off or have failed."""
        self.pending.settle()
        tag = request.tag or (self.owed.tag if self.owed else None)
        request = dataclasses.replace(request, tag=tag, milestone=request.milestone or self.pending.owes_milestone)
        self.pending.make(request)
        return request

    def put_off(self, request: SaveRequest, *, is_hidden: bool, is_explicit: bool) -> None:
        if is_hidden and is_explicit:
            self._reporter.warn(f"the save of step {request.step} is put off to a later step() or save(), as {HIDDEN}")
        elif self.owed is None:
            self._reporter.say(f"the save of step {request.step} is put off until the optimizer has stepped")
        self.owed = request
        self._steps_put_off += 1
        if self._steps_put_off >= _MAX_STEPS_PUT_OFF:  # this loop may never be between two optimizer steps
            self.prefers_whole_steps = False

    def begin_save(self, start_s: float) -> None:
        self.owed, self._steps_put_off = None, 0
        self._schedule.saved(start_s)

    def end_save(self) -> None:
        self.has_unsaved_steps = False
        self._schedule.restart(self._runtime.monotonic())

    def report(self) -> None:
        """At the job's end: warn of what was asked for and never came about."""
        if self.owed is not None:
            self._reporter.warn(f"the save of step {self.owed.step} was put off, and was never made")
            self.pending.forget()
        self.pending.report()
