"""Telling a spike from the noise of a metric for which lower is better."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

_WINDOW, _WARM_UP = 100, 10
FOLLOWERS = 4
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


def is_shift(spike: float, limit: float, followers: Sequence[float]) -> bool:
    """Whether the values after a spike have stayed near it, at a level that training can have."""
    if not followers or not all(map(math.isfinite, followers)) or is_wild(spike, limit):
        return False
    return median(followers) > max(spike - abs(spike) * 0.75, limit - abs(limit) / 4)
