"""When to save, and when to leave, by this rank's clock. The ranks' votes make one decision of these."""

from __future__ import annotations

import math
import os
from datetime import datetime

from relume._policy import durations


def daly_interval_s(cost_s: float, mtbf_s: float) -> float:
    """The time between saves that loses least to saves and failures together (Daly, 2006)."""
    if cost_s >= 2 * mtbf_s:
        return mtbf_s
    ratio = cost_s / (2 * mtbf_s)
    return math.sqrt(2 * cost_s * mtbf_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost_s


class Schedule:
    """The interval that `every=` asks for, and whether it has passed."""

    def __init__(self, every: object, mtbf: object, now_s: float) -> None:
        self.is_auto = isinstance(every, str) and every.strip().lower() == "auto"
        self.every_steps, every_s = (None, 0.0) if self.is_auto else durations.cadence(every, "every")
        self.interval_s = math.inf if every_s is None else every_s
        """For "auto" it is 0 until a first save has been measured."""
        self.mtbf_s = durations.seconds(mtbf, "mtbf")
        self.commit_s = 0.0
        self._cost_s: float | None = None
        self._told_s = 0.0
        self._last_s = now_s

    def restart(self, now_s: float) -> None:
        self._last_s = now_s

    def saved(self, now_s: float) -> None:
        self._last_s = now_s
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
        cost_s = self._cost_s = stall_s if self._cost_s is None else (self._cost_s + stall_s) / 2
        # A save that starts before the last has committed would stall for the rest of it.
        interval_s = self.interval_s = max(daly_interval_s(cost_s, self.mtbf_s), commit_s)
        if self._told_s / 1.5 <= interval_s <= self._told_s * 1.5:
            return None
        self._told_s = interval_s
        overhead = cost_s / interval_s + (interval_s / 2 + commit_s) / self.mtbf_s
        return (
            f'every="auto" chose {interval_s:.3g} s between saves, for a stall of {cost_s:.2g} s and a failure '
            f"every {self.mtbf_s:g} s; expect {overhead:.2%} of the time to go to saves and lost work"
        )


def deadline_in_s(deadline: object, now: float) -> float:
    """Seconds until the option's deadline or Slurm's, whichever is first."""
    left_s = math.inf
    if isinstance(deadline, datetime):
        left_s = deadline.timestamp() - now
    elif deadline is not None:
        left_s = durations.seconds(deadline, "deadline")
    slurm = os.environ.get("SLURM_JOB_END_TIME", "")
    # A time in the past is that of an allocation that has since been extended.
    return min(left_s, int(slurm) - now) if slurm.isdecimal() and int(slurm) > now else left_s
