"""Decisions at a step boundary that are the same on every rank, at almost no cost to short steps."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from relume._group import Group
from relume.errors import CheckpointError

_LONG_STEP_S = 0.25
_BETWEEN_VOTES_S = 0.05
_MAX_STEPS_BETWEEN_VOTES = 64


class Votes:
    """The ranks' votes at step boundaries. All vote at the same steps, as the last vote says how many to skip.

    Where steps are short, a vote is counted only when the next is due, and by then it has long arrived.
    """

    def __init__(self, group: Group, monotonic: Callable[[], float]) -> None:
        self._group = group
        self._monotonic = monotonic
        self._pending: Callable[[], list[Any]] | None = None
        self._stride = self._countdown = 1
        self._steps = self._raised = 0
        self._is_long = True
        self._last_s = monotonic()

    @property
    def is_due(self) -> bool:
        """Whether the next `poll` talks to the other ranks."""
        return self._countdown == 1

    def poll(self, step: int, flags: Callable[[], int], *, is_last: bool = False, at_once: bool = False) -> int:
        """The flags that any rank has raised. With `at_once`, those of this very step."""
        self._countdown -= 1
        self._steps += 1
        if not self._countdown or at_once:
            self.settle()
            if not self._raised or at_once:
                now_s = self._monotonic()
                step_s, self._last_s, self._steps = (now_s - self._last_s) / self._steps, now_s, 0
                self._pending = self._group.start_all_gather("step", [step, flags(), step_s, is_last])
                if self._is_long or at_once:
                    self.settle()
            self._countdown = self._stride
        raised, self._raised = self._raised, 0
        return raised

    def forget(self, flags: int) -> None:
        """Drop flags that have been seen to since they were raised."""
        self._raised &= ~flags

    def settle(self) -> None:
        """Count the vote under way, for the next `poll` to return. The channel is free afterwards."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        steps, flags, times_s, last = zip(*pending(), strict=True)
        for rank, step in enumerate(steps):
            if step != steps[0]:
                self._group.broken = (
                    f"the ranks disagree on the step: rank 0 ended {steps[0]}, rank {rank} ended {step}"
                )
                raise CheckpointError(self._group.broken)
        if len(set(last)) > 1:
            self._group.broken = (
                f"step {steps[0]} is the last on rank {last.index(True)}, and not on rank {last.index(False)}. "
                "Call stop() on every rank in the same step, and give steps() the same total."
            )
            raise CheckpointError(self._group.broken)
        step_s = max(*times_s, 1e-9)
        self._is_long = step_s >= _LONG_STEP_S
        self._stride = min(math.ceil(_BETWEEN_VOTES_S / step_s), 2 * self._stride, _MAX_STEPS_BETWEEN_VOTES)
        self._raised = functools.reduce(operator.or_, flags, self._raised)
