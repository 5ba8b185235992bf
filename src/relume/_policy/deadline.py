"""When a job must have left: ahead of the `deadline` option, and of the end of its Slurm allocation."""

from __future__ import annotations

import math
import os
import subprocess
from collections.abc import Callable
from datetime import datetime

from relume._policy import amounts

_SLURM_PATIENCE_S = 10


def _ask_slurm(job: str) -> float | None:
    """The end of the allocation in seconds since the epoch, or None if Slurm does not say."""
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%A %e"]
    # The user's SQUEUE_ settings may be filters that hide this job.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        output = subprocess.check_output(
            command,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=_SLURM_PATIENCE_S,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    # The number of an array's last task also lists all of its other tasks.
    end = dict(line.strip().partition(" ")[::2] for line in output.splitlines()).get(job)
    return None if end is None else int(end) if end.isdecimal() else math.inf


class Deadline:
    """The time by which the job must have left, on the monotonic clock."""

    def __init__(self, option: object, grace_s: float, now: Callable[[], float], monotonic: Callable[[], float]):
        self._grace_s, self._now, self._monotonic = grace_s, now, monotonic
        self._start_s = self._last_s = monotonic()
        self._own_s = self._slurm_s = math.inf
        self._step_s = 0.0
        self._job: str | None = None
        """Slurm's job, for as long as its limit may yet be extended."""
        if isinstance(option, datetime):
            self._own_s = self._start_s + option.timestamp() - now()
        elif option is not None:
            self._own_s = self._start_s + amounts.seconds(option, "deadline")

    @property
    def at_s(self) -> float:
        return min(self._own_s, self._slurm_s)

    def follow_slurm(self) -> str | None:
        """Take in the allocation's end, on one rank of the job. Returns what to say if that is unknown."""
        self._job, stated = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_END_TIME", "")
        # A time in the past is that of an allocation that has since been extended.
        if stated.isdecimal() and int(stated) > self._now():
            self._end_at(int(stated))
        elif self._job and not self._end_at(_ask_slurm(self._job)) and self._own_s == math.inf:
            return (
                f"there is no deadline, since neither $SLURM_JOB_END_TIME nor squeue tells when job {self._job} ends. "
                "To save ahead of the time limit, give deadline=, or have sbatch send --signal=USR1@300."
            )
        return None

    def _end_at(self, end: float | None) -> bool:
        if end is not None:
            self._slurm_s = self._monotonic() + end - self._now()
        return end is not None

    def restart(self) -> None:
        """The time since the last boundary was no step."""
        self._last_s = self._monotonic()

    def is_near(self, now_s: float, commit_s: float) -> bool:
        """At a step boundary: the next chance is one step away, and then the save takes its time."""
        if self.at_s == math.inf:
            return False
        self._step_s, self._last_s = max(now_s - self._last_s, self._step_s / 2), now_s

        def is_within_reach(end_s: float) -> bool:
            margin_s = min(self._grace_s, max(end_s - self._start_s, 0) / 10)
            return now_s + 2 * self._step_s + max(margin_s, 2 * commit_s) >= end_s

        if self._job and is_within_reach(self._slurm_s):
            self._end_at(_ask_slurm(self._job))
            self._job = None if is_within_reach(self._slurm_s) else self._job
        return is_within_reach(self.at_s)
