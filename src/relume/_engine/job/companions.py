"""Several Checkpointers in one loop. They share the process's exit, and its global generators."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence

from relume._engine.job.loop import Loop
from relume._format.record import Record

_clock = itertools.count(1)


class Companion:
    """What the other jobs of its thread need to know of one."""

    def __init__(self, ranks: int, loop: Loop, monotonic: Callable[[], float]) -> None:
        self.ranks, self.loop, self._monotonic = ranks, loop, monotonic
        self.thread = 0
        self.restored: Record | None = None
        """The checkpoint that it has resumed from."""
        self.is_unstarted = False
        """Whether no step has followed that yet."""
        self.has_generators = False
        """Whether the global generators are those of that checkpoint. At most one job of a thread has them."""
        self._is_ready_to_leave = False
        """Whether it has saved its last step in order to leave."""
        self._moved = self._last_boundary = self._boundary_before = self._loop_start = 0
        self._moved_s, self._period_s = monotonic(), 0.0

    def resumed(self) -> None:
        self.thread, self._moved, self._moved_s = threading.get_ident(), next(_clock), self._monotonic()

    def begin_loop(self) -> None:
        self._loop_start = next(_clock)

    def ended_step(self) -> None:
        self._period_s = self._monotonic() - self._moved_s
        self.resumed()
        self._loop_start = self._loop_start or self._moved
        self._boundary_before, self._last_boundary = self._last_boundary, self._moved
        self._is_ready_to_leave = self.is_unstarted = False

    def is_joined_by(self, other: Companion) -> bool:
        """Whether that has ended a step since this one's loop began."""
        return other._last_boundary > self._loop_start

    def expects(self, other: Companion, within_s: float) -> bool:
        """Whether that takes turns with this one, or steps more rarely and is due again so soon."""
        due_in_s = other._moved_s + other._period_s - self._monotonic()
        is_due = self.is_joined_by(other) and -other._period_s - 1 < due_in_s < within_s
        return other._moved > self._boundary_before or is_due

    def must_wait(self, others: Sequence[Companion]) -> bool:
        """After a save to leave: have the others save too, and say whether one has yet to save this round."""
        self._is_ready_to_leave = True
        for each in others:
            if each.ranks > self.ranks:
                each.loop.asked_to_leave = self.loop.leaving
            else:
                each.loop.leaving = each.loop.leaving or self.loop.leaving
        is_behind = (each.ranks == self.ranks and (each.loop.ended or 0) < (self.loop.ended or 0) for each in others)
        return any(is_behind) or any(each.ranks > self.ranks or not each._is_ready_to_leave for each in others)

    def take_generators(self, restored: Record, holder: Companion | None, *, insists: bool) -> bool:
        """After a resume: whether its global generators count. They never go back behind the `holder`'s."""
        self.restored, self.is_unstarted = restored, True
        self.has_generators = insists or not (holder and holder.restored) or holder.restored.created <= restored.created
        if holder and self.has_generators:
            holder.has_generators = False
        return self.has_generators

    def doubt(self, step: int, holder: Companion | None) -> str | None:
        """A first step shows which checkpoint the loop has followed. A warning, if the generators are another's."""
        if not (holder and holder.is_unstarted) or not self.loop.ended == step - 1 != holder.loop.ended:
            return None
        return (
            f"the loop goes on from step {step - 1}, but the global generators are those of step {holder.loop.ended} "
            "of another Checkpointer, so random numbers differ from here on. Have both save the same steps, or resume "
            "the other one first and then loop over this one's steps()."
        )


def holder_of_generators(others: Iterable[Companion]) -> Companion | None:
    return next((each for each in others if each.has_generators), None)
