"""One rank's values of the guarded metric, and the first of them that is faulty."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from relume._policy import spikes
from relume._policy.retention import TRUST_STEPS

_STEPS_PER_READ = 16  # reading a value on a device waits for that device
_MAX_REMEMBERED = 4096


class Fault(NamedTuple):
    """A NaN, an infinity or a spike."""

    step: int
    value: float
    limit: float | None
    """None unless it is a spike."""
    what: str | None = None
    """None for the metric itself."""


class _Reading(NamedTuple):
    step: int
    parts: list[Any]
    growth_trackers: Sequence[Any]
    """Of the gradient scalers. One is 0 after a step that its scaler has skipped."""

    @property
    def value(self) -> float:
        return sum(float(each if isinstance(each, float) else each.item()) for each in self.parts) / len(self.parts)


class Readings:
    """The values that one rank has reported since the last resume."""

    def __init__(self, step: int, spread: spikes.Spread, known_limit: Callable[[int], float | None]) -> None:
        """`known_limit` gives the limit that an earlier decision has set for a step."""
        self.spread = spread
        self.sound_step = step
        """The last step whose value was sound."""
        self.fault: Fault | None = None
        self.values: deque[tuple[int, float]] = deque(maxlen=_MAX_REMEMBERED)
        """The latest sound ones with their steps, to compare a replay with."""
        self.first_overflow: int | None = None
        """The first step that a gradient scaler has skipped since this was last cleared."""
        self._known_limit = known_limit
        self._parts: list[Any] = []
        self._unread: deque[_Reading] = deque()
        self._overflows: list[int] = []
        """The latest steps in a row that a gradient scaler has skipped for a value that was not finite."""

    def observe(self, value: Any) -> None:
        """A float, or a scalar on a device, of the step under way."""
        self._parts.append(value)

    def end_step(self, step: int, growth_trackers: Sequence[Any]) -> None:
        parts, self._parts = self._parts, []
        if parts:
            self._unread.append(_Reading(step, parts, growth_trackers))
            if len(self._unread) >= _STEPS_PER_READ or all(isinstance(each, float) for each in self._unread[0].parts):
                self.read()

    def read(self) -> None:
        """Judge all values so far, up to the first fault."""
        while self._unread and self.fault is None:
            step, value = self._unread[0].step, self._unread[0].value
            if not math.isfinite(value):
                is_skipped = any(int(each) == 0 for each in self._unread[0].growth_trackers)
                self._overflows.append(step)
                self.first_overflow = self.first_overflow or step
                if not is_skipped or len(self._overflows) > TRUST_STEPS:
                    self.fault = Fault(self._overflows[0], value, None)
                    return
            elif (limit := self._passed_limit(step, value)) is not None:
                self.fault = Fault(step, value, limit)
                return
            else:
                if self._known_limit(step) == math.inf and self.spread.passed_limit(value) is not None:
                    self.spread.tolerate(value)
                self.spread.add(value)
                self.sound_step, self._overflows = step, []
                self.values.append((step, value))
            self._unread.popleft()

    def _passed_limit(self, step: int, value: float) -> float | None:
        if (limit := self._known_limit(step)) is None:
            return self.spread.passed_limit(value)
        return limit if value > limit else None

    def is_shift(self, may_wait: bool) -> bool | None:
        """Whether the fault is a spike that has lasted; None if that takes more steps to tell."""
        if self.fault is None or self.fault.limit is None:
            return False
        followers = [each.value for each in islice(self._unread, 1, 1 + spikes.FOLLOWERS)]
        if may_wait and len(followers) < spikes.FOLLOWERS:
            return None
        return spikes.is_shift(self.fault.value, self.fault.limit, followers)
