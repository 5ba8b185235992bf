"""When a job must have left."""

from __future__ import annotations

import math
import os
from datetime import datetime

from relume._policy import durations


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
