"""When to save, by this rank's clock. The ranks' votes make one decision of these."""

from __future__ import annotations

import math
from itertools import pairwise
from statistics import median

from relume._policy import amounts

_QUIET_STEPS = 9


def daly_interval_s(cost_s: float, mtbf_s: float) -> float:
    """The time between saves that loses least to saves and failures together (Daly, 2006)."""
    if cost_s >= 2 * mtbf_s:
        return mtbf_s
    ratio = cost_s / (2 * mtbf_s)
    return math.sqrt(2 * cost_s * mtbf_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost_s


class _Stretch:
    """The steps that one save runs beside, and a few after them, which show what a step takes by itself."""

    def __init__(self, start_s: float) -> None:
        self.times: tuple[float, float] | None = None
        """The save's stall and its time to commit, once it has committed."""
        self._start_s = start_s
        self._steps = 0
        self._quiet_ends_s: list[float] = []

    def step(self, now_s: float) -> float | None:
        """The time that the save has cost, once that is known."""
        self._steps += not self._quiet_ends_s
        if self.times is not None:
            self._quiet_ends_s.append(now_s)
        if self.times is None or len(self._quiet_ends_s) <= _QUIET_STEPS:
            return None
        step_s = median(end_s - start_s for start_s, end_s in pairwise(self._quiet_ends_s))
        # Beyond the save's own length, it was an evaluation or the like that took the time.
        return min(max(self._quiet_ends_s[0] - self._start_s - self._steps * step_s, self.times[0]), self.times[1])


class Schedule:
    """The interval that `every=` asks for, and whether it has passed."""

    def __init__(self, every: object, mtbf: object, now_s: float) -> None:
        self.is_auto = amounts.is_auto(every)
        self.every_steps, every_s = (None, 0.0) if self.is_auto else amounts.cadence(every, "every")
        self.interval_s = math.inf if every_s is None else every_s
        """For "auto" it is 0 until a first save has been measured."""
        self.mtbf_s = amounts.seconds(mtbf, "mtbf")
        self.commit_s = 0.0
        self._stall_s: float | None = None
        self._drag_s = 0.0
        """What the last save whose stretch was seen cost beyond its stall, by slowing the steps beside it."""
        self._stretch: _Stretch | None = None
        self._told_s = 0.0
        self._last_s = now_s

    def restart(self, now_s: float) -> None:
        self._last_s = now_s

    def saved(self, now_s: float) -> None:
        self._last_s, self._stretch = now_s, _Stretch(now_s)
        if self.is_auto and not self.interval_s:
            # A guess for now: a save that waits or fails is never measured.
            self.interval_s = daly_interval_s(1.0, self.mtbf_s)

    def is_due(self, now_s: float) -> bool:
        return now_s - self._last_s >= self.interval_s

    def measured(self, stall_s: float, commit_s: float) -> str | None:
        """Learn from a save. Returns what "auto" has chosen, if that is news."""
        self.commit_s = commit_s
        if not self.is_auto:
            return None
        self._stall_s = stall_s if self._stall_s is None else (self._stall_s + stall_s) / 2
        if stretch := self._stretch:
            stretch.times = stall_s, commit_s
        return self._choose()

    def stepped(self, now_s: float) -> str | None:
        """Learn from the end of a step. Returns as `measured` does."""
        if (stretch := self._stretch) is None or (lost_s := stretch.step(now_s)) is None or stretch.times is None:
            return None
        self._drag_s, self._stretch = lost_s - stretch.times[0], None
        return self._choose()

    def _choose(self) -> str | None:
        cost_s, commit_s = (self._stall_s or 0.0) + self._drag_s, self.commit_s
        # A save that starts before the last has committed would stall for the rest of it.
        interval_s = self.interval_s = max(daly_interval_s(cost_s, self.mtbf_s), commit_s)
        if self._told_s / 1.5 <= interval_s <= self._told_s * 1.5:
            return None
        self._told_s = interval_s
        overhead = cost_s / interval_s + (interval_s / 2 + commit_s) / self.mtbf_s
        drag = f", {self._drag_s:.2g} s more lost in the steps beside it" if self._drag_s > cost_s / 20 else ""
        return (
            f'every="auto" chose {interval_s:.3g} s between saves, for a stall of {self._stall_s:.2g} s{drag} and a '
            f"failure every {self.mtbf_s:g} s; expect {overhead:.2%} of the time to go to saves and lost work"
        )
