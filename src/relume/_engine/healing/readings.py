"""One rank's values of the guarded metric, for which lower is better, and the first that is a NaN or a spike."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from statistics import median
from typing import Any, NamedTuple

from relume._policy.retention import TRUST_STEPS

_STEPS_PER_READ = 16  # reading a value on a device waits for that device
_MAX_REMEMBERED = 4096
_WINDOW, _WARM_UP = 100, 10
_FOLLOWERS = 4
"""How many values after a spike show whether the level has shifted."""
_LARGEST_SHIFT = 1000


class Spread:
    """The recent values of one rank, and how high the spikes were that have stood."""

    def __init__(self, inherited_limit: float | None = None, learned: Sequence[float] = (0.0, 0.0)) -> None:
        """The `inherited_limit` holds until there are enough values. `learned` is from another one."""
        self._height, self._ratio = learned[:2]
        self._values: deque[float] = deque(learned[2:], maxlen=_WINDOW)
        self._inherited_limit = inherited_limit

    @property
    def learned(self) -> list[float]:
        return [self._height, self._ratio, *self._values]

    def add(self, value: float) -> None:
        self._values.append(value)
        if self._inherited_limit is not None and value > self._inherited_limit:  # it has been accepted
            self._inherited_limit = None

    def tolerate(self, spike: float) -> None:
        """One like it is no spike from now on, however rare. As the metric falls, so does that allowance."""
        if self._values:
            middle = median(self._values)
            self._height = max(self._height, spike)
            self._ratio = min(max(self._ratio, spike / middle if middle > 0 else math.inf), sys.float_info.max)

    def passed_limit(self, value: float) -> float | None:
        """The limit, if `value` lies above it."""
        if self._values and value <= max(self._values):  # nearly always, and much quicker
            return None
        return limit if (limit := self.limit()) is not None and value > limit else None

    def limit(self) -> float | None:
        """The value above which the next one is a spike; None if there is no telling."""
        values = self._values
        if len(values) < _WARM_UP or not any(values):
            return self._inherited_limit
        top, middle = max(values), median(values)
        room = max(1.0, math.sqrt(_WINDOW / len(values)) / 1.5)  # few values show little of the spread
        limit = max(top + 5 * room * (top - middle), middle + abs(middle) / 2)
        # Many losses scatter by factors. Ratios of neighbours show that scatter, and not the trend.
        ratios = sorted(abs(math.log(a) - math.log(b)) for a, b in pairwise(values) if a > 0 and b > 0)
        if ratios:
            limit = max(limit, middle * math.exp(min(2 * room * ratios[len(ratios) * 19 // 20], 100)))
        if self._height:
            limit = max(limit, 2 * (min(self._height, self._ratio * middle) if middle > 0 else self._height))
        return min(limit, sys.float_info.max)


def is_wild(spike: float, limit: float) -> bool:
    """Whether it lies above any level that training can have."""
    return spike > _LARGEST_SHIFT * abs(limit)


def _has_shifted(spike: float, limit: float, followers: Sequence[float]) -> bool:
    """Whether the values after a spike have stayed near it, at a level that training can have."""
    if not followers or not all(map(math.isfinite, followers)) or is_wild(spike, limit):
        return False
    return median(followers) > max(spike - abs(spike) * 0.75, limit - abs(limit) / 4)


class Fault(NamedTuple):
    """A NaN, an infinity or a spike."""

    step: int
    value: float
    limit: float | None
    """None unless it is a spike."""
    what: str | None = None
    """None for the metric itself."""


class _Reading(NamedTuple):
    """The values that one step has reported."""

    step: int
    parts: list[Any]
    growth_trackers: Sequence[Any]
    """Of the gradient scalers. One is 0 after a step that its scaler has skipped."""

    @property
    def value(self) -> float:
        return sum(float(each if isinstance(each, float) else each.item()) for each in self.parts) / len(self.parts)


class Readings:
    """The values that one rank has reported since the last resume."""

    def __init__(self, step: int, spread: Spread, known_limits: Mapping[int, float]) -> None:
        """`known_limits` are those that earlier decisions have set, by step."""
        self.spread = spread
        self.sound_step = step
        """The last step whose value was sound."""
        self.fault: Fault | None = None
        self.values: deque[tuple[int, float]] = deque(maxlen=_MAX_REMEMBERED)
        """The latest sound ones with their steps, to compare a replay with."""
        self.first_overflow: int | None = None
        """The first step that a gradient scaler has skipped since this was last cleared."""
        self._known_limits = known_limits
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
                if self._known_limits.get(step) == math.inf and self.spread.passed_limit(value) is not None:
                    self.spread.tolerate(value)
                self.spread.add(value)
                self.sound_step, self._overflows = step, []
                self.values.append((step, value))
            self._unread.popleft()

    def _passed_limit(self, step: int, value: float) -> float | None:
        if (limit := self._known_limits.get(step)) is None:
            return self.spread.passed_limit(value)
        return limit if value > limit else None

    def is_shift(self, may_wait: bool) -> bool | None:
        """Whether the fault is a spike that has lasted; None if that takes more steps to tell."""
        if self.fault is None or self.fault.limit is None:
            return False
        followers = [each.value for each in islice(self._unread, 1, 1 + _FOLLOWERS)]
        if may_wait and len(followers) < _FOLLOWERS:
            return None
        return _has_shifted(self.fault.value, self.fault.limit, followers)
