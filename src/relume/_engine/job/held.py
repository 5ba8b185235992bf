"""A save that waits for the program to reach a better place for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from relume._engine.job.loop import BEST, FAILED, Decision, Loop
from relume._engine.job.saving import Saving
from relume._engine.run.run import SaveRequest


class Held(NamedTuple):
    """What its step had decided."""

    request: SaveRequest
    decision: Decision
    is_best: bool = False
    has_failed: bool = False
    """Whether the save before it has."""
    is_urgent: bool = True
    """False for one that is merely due."""


class HeldSave:
    """A job holds one at most. The loop owes it until it is made."""

    def __init__(self, loop: Loop, saving: Saving, carry_out: Callable[[Decision, SaveRequest, bool], bool]) -> None:
        """`carry_out` makes a save, and is told whether the job may then leave."""
        self.finish: Callable[[bool], object] = bool
        """Set by whoever holds saves. It is called as the job ends, with whether that is in a collective call."""
        self._loop, self._saving, self._carry_out = loop, saving, carry_out
        self._held: Held | None = None

    @property
    def waiting(self) -> Held | None:
        """None once another save has taken its place."""
        return self._held if self._held and self._held.request is self._loop.owed else None

    def hold(self, request: SaveRequest, decision: Decision, flags: int) -> None:
        self._loop.owed = owed = self._loop.with_debts(request)
        is_best, has_failed = bool(flags & BEST), bool(flags & FAILED)
        self._held = Held(owed, decision, is_best, has_failed, decision.must_wait or is_best or has_failed)

    def hold_again(self) -> None:
        """The step that has just been saved is to be saved once more."""
        if last := self._saving.last:
            self._loop.owed = owed = dataclasses.replace(last, tag=None, milestone=False)
            is_leaving = bool(self._loop.leaving)
            self._held = Held(owed, Decision(True, is_leaving, is_leaving, may_put_off=False))

    def forget(self) -> None:
        self._held = None

    def make(self, *, goes_on: bool = False) -> bool:
        """Only where the loop `goes_on` may the save be put off, or the job leave."""
        held, self._held = self.waiting, None
        if held is None:
            return False
        decision = held.decision._replace(may_put_off=held.decision.may_put_off and goes_on)
        self._loop.owed = held.request if decision.is_wanted else None
        return self._carry_out(decision, held.request, goes_on)
