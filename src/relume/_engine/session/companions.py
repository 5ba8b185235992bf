"""Several Checkpointers in one loop. They share the process's exit, and its global generators."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable

from relume._format.record import Record

_clock = itertools.count(1)


class Companion:
    """What the other Checkpointers of its thread need to know of one."""

    def __init__(self, ranks: int, location: str, everyone: Callable[[], Iterable[Companion]]) -> None:
        self.ranks, self.location = ranks, location
        self.step = 0
        self.leaving = 0
        """The reasons to leave that all its ranks have agreed on, as flags."""
        self.asked_to_leave = 0
        """The same, from a Checkpointer of fewer ranks, which must go through a vote."""
        self.is_ready_to_leave = False
        """Whether it has saved its last step in order to leave."""
        self.leave: Callable[[], object] = lambda: None
        self.restored: Record | None = None
        """The checkpoint that it has resumed from."""
        self.is_unstarted = False
        """Whether no step has followed that yet."""
        self.has_generators = False
        """Whether the global generators are those of that checkpoint."""
        self._everyone = everyone
        self._thread = self._moved = self._last_boundary = self._boundary_before = 0

    def _others(self) -> list[Companion]:
        return [each for each in self._everyone() if each is not self and each._thread == threading.get_ident()]

    def resumed(self, step: int) -> None:
        self.step, self._thread, self._moved = step, threading.get_ident(), next(_clock)

    def ended(self, step: int) -> None:
        self.resumed(step)
        self._boundary_before, self._last_boundary, self.is_ready_to_leave = self._last_boundary, self._moved, False

    def in_same_loop(self) -> list[Companion]:
        """Those that have had a turn since the boundary before this one."""
        return [each for each in self._others() if each._moved > self._boundary_before]

    def must_wait(self) -> bool:
        """After a save to leave: have the others save too, and say whether one has yet to save this round."""
        self.is_ready_to_leave, others = True, self.in_same_loop()
        for each in others:
            if each.ranks > self.ranks:
                each.asked_to_leave = self.leaving
            else:
                each.leaving = each.leaving or self.leaving
        return any(
            each.ranks > self.ranks
            or not each.is_ready_to_leave
            or (each.ranks == self.ranks and each.step < self.step)
            for each in others
        )

    def holder_of_generators(self) -> Companion | None:
        """Another one whose resume has set the global generators."""
        return next((each for each in self._others() if each.has_generators), None)

    def take_generators(self, restored: Record, holder: Companion | None, *, insists: bool) -> bool:
        """After a resume: whether its global generators count. They never go back behind the `holder`'s."""
        self.restored, self.is_unstarted = restored, True
        self.has_generators = insists or not (holder and holder.restored) or holder.restored.created <= restored.created
        if holder and self.has_generators:
            holder.has_generators = False
        return self.has_generators
