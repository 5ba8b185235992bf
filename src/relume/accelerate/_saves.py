"""When a save is made. A resume enters the script's loop at its top, so a save waits until the loop is there again.

One that can't wait is made twice. Each checkpoint notes the `Point` at which it was made, for a resume to act on.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from relume._engine.frames import Loop, WayOut
from relume._engine.job.job import Job
from relume._script.selection import LOCALS
from relume._state import generators
from relume.accelerate._breaks import exits_after, has_sequel
from relume.accelerate._holders import is_kept
from relume.accelerate._loader import Pass, Point, PreparedLoader
from relume.accelerate._script_loops import Site, Statement, all_loops, asking_statement, is_round_over, running_loops


class Saves:
    """It hears of the loops over prepared loaders, and makes the job's held save where a resume can go on."""

    def __init__(self, job: Job, loaders: Collection[PreparedLoader]) -> None:
        self._job, self._loaders = job, loaders
        self.outer_loops: Collection[Loop] = all_loops()
        """Those that lie around the whole run."""
        self._passes: list[Pass] = []
        """Those of the `for` statement that the held save waits for. A `zip` has several."""
        self._is_second = False
        """Whether the held save stands in for one that was made too early."""
        self._is_heard = True
        """Whether all ranks will hear of it at the same point if the script leaves that statement early."""
        self._kept: dict[Statement | None, bool] = {}
        """For each statement, whether this rank's script holds on to its iterator."""
        self._way_out: WayOut | None = None
        self._left: tuple[dict[PreparedLoader, Any], Any] | None = None
        """The loaders and the global generators as they were when the script left that statement early."""
        job.held.finish = self.finish

    def is_tracked(self, name: str, value: Any) -> bool:
        """Whether a variable of the script's is in the checkpoints."""
        objects = self._job.tracking.objects
        return name in objects.get(LOCALS, ()) or any(value is each for each in objects.values())

    def _find_loop(self) -> None:
        passes = [each for loader in self._loaders for each in loader.passes if not each.site.is_generator]
        found = ([each for each in passes if each.site.statement == statement] for statement in running_loops())
        self._passes, self._way_out, self._left, self._is_second = next(filter(None, found), []), None, None, False

    @property
    def _statement(self) -> Any:
        return self._passes[0].site.statement if self._passes else None

    @property
    def _is_spent(self) -> bool:
        return any(each.is_spent for each in self._passes)

    def _is_in_loop(self) -> bool:
        return not set(all_loops()) <= set(self.outer_loops)

    def _has_rest(self) -> bool:
        """Whether the loop has more to do in this round, once its call of Relume returns."""
        return not is_round_over(self._statement) and self._is_in_loop()

    def _is_kept(self) -> bool:
        if self._job.control.size > 1 and self._statement not in self._kept:
            self._kept[self._statement] = any(is_kept(each.iterator) for each in self._passes)
        return self._kept.get(self._statement, False)

    def _on_any_rank(self, *facts: bool) -> list[bool]:
        """Collective, for a save that may be held. The first answer is whether the loop's round has a rest."""
        is_unheard, *answers = self._job.on_any_rank(self._is_kept(), self._has_rest(), *facts)
        self._is_heard = not is_unheard
        return answers

    @contextmanager
    def _at(self, point: Point, states: dict[PreparedLoader, Any] | None = None) -> Iterator[None]:
        for each in self._loaders:
            each.override = (states or {}).get(each, {}) | {"point": point.value}
        try:
            yield
        finally:
            for each in self._loaders:
                each.override = {}

    def _make(self, point: Point, *, goes_on: bool) -> bool:
        with self._at(point):
            return self._job.held.make(goes_on=goes_on)

    def _hold_second(self) -> None:
        self._job.held.hold_again()
        self._is_second = True

    def step(self, step: int) -> bool:
        """Returns whether the step is saved, or is about to be."""
        job, loop, was_held = self._job, self._job.loop, self._job.held.waiting is not None
        if not job.step(step, holds_save=True) or (held := job.held.waiting) is None:
            return False
        self._find_loop()
        # A body may have any number of steps, and a job that is leaving can't wait for them all.
        is_late = was_held and not loop.is_patient(job.runtime.monotonic())
        has_rest, is_late, is_short = self._on_any_rank(is_late, not loop.has_time_for_two_saves)
        # A script that works its first epoch out from the step would leave out all that follows the epoch's last batch.
        if not self._passes or is_late or not (has_rest or (self._is_spent and not held.is_urgent)):
            return self._make(Point.INSIDE if has_rest else Point.END, goes_on=True)
        # A metric is of the weights as they are now, and the rest of the body may outlast the job.
        if held.is_best or held.has_failed or (loop.leaving and not (was_held or is_short)):
            if not self._make(Point.INSIDE, goes_on=False):
                return False
            self._hold_second()
        return True

    def save(self, save: Callable[[], object]) -> None:
        """For a save that the script asks for now."""
        self._find_loop()
        [has_rest] = self._on_any_rank()
        with self._at(Point.INSIDE if has_rest else Point.END):
            save()
        if has_rest and self._passes and self._job.loop.owed is None:
            self._hold_second()

    def hurry(self) -> None:
        """The script is about to wait for its step's checkpoint."""
        if self._job.held.waiting is None or self._is_second:
            return
        if self._statement in running_loops():
            self.save(self._job.held.make)
        elif not self._is_in_loop():
            self.finish()

    def begin(self, site: Site) -> None:
        """A pass over a loader begins."""
        if self._job.held.waiting and site.statement == self._statement:
            self._make(Point.END, goes_on=True)

    def go_on(self, current: Pass) -> None:
        """That pass is asked for its next batch."""
        held = self._job.held.waiting
        is_asked = held and current in self._passes and asking_statement() == self._statement
        if held and is_asked and (held.is_urgent or not self._is_spent):
            self._make(Point.REQUEST, goes_on=True)

    def leave(self, current: Pass, way_out: Callable[[], WayOut]) -> None:
        """That pass is being dropped before its end. Nothing may be raised from here."""
        job = self._job
        if (held := job.held.waiting) is None or current not in self._passes or self._way_out is not None:
            return
        self._way_out = way = way_out()
        job.tracking.read_variables()
        if way != WayOut.RAN_OUT and not self._is_spent:
            self._left = {each: each.state_dict() for each in self._loaders}, generators.encode_globals()
        if not self._is_heard:  # a rank that has not heard would not join the save
            return
        with job.raising_later():
            if way == WayOut.RAN_OUT and held.is_urgent:
                self._make(Point.REQUEST, goes_on=False)
            elif way == WayOut.BREAK and (held.is_urgent or not self._is_spent):
                # Unless a resume can tell that the loop is over, only the script's next move shows what it has meant.
                exits = exits_after(held.request.step, None, self.is_tracked, is_inside=True)
                if job.on_any_rank(not any(each.is_taken and each.is_plain for each in exits)) == [False]:
                    self._make(Point.BREAK_BEFORE_MORE if has_sequel() else Point.BREAK, goes_on=False)

    def finish(self, is_asked: bool = True) -> None:
        """The job ends. Unless it `is_asked` to by a call, the program is exiting."""
        if self._job.held.waiting is None:
            return
        has_raised = self._way_out == WayOut.ERROR and is_asked and not isinstance(sys.exc_info()[1], SystemExit)
        if self._job.on_any_rank(has_raised) == [True]:
            self._job.held.forget()  # the state may have half of the body
            return
        now = generators.encode_globals()
        states, then = self._left or ({}, now)
        generators.restore_globals(then)
        try:
            with self._at(Point.CLOSE, states):
                self._job.held.make()
        finally:
            generators.restore_globals(now)
