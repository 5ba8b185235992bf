"""What `ulimit -v` and `ulimit -d` leave to this process."""

from __future__ import annotations

import re
import resource
import sys
from contextlib import suppress
from pathlib import Path


def spare_address_bytes(held_bytes: int) -> int:
    """How much it could map beyond the most that it has had, not counting `held_bytes`; huge if there is no limit."""
    found = [sys.maxsize]
    for kind, label in ((resource.RLIMIT_AS, "VmPeak"), (resource.RLIMIT_DATA, "VmData")):
        if (limit_bytes := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with suppress(OSError):
                used = re.findall(rf"{label}:\s+([0-9]+)", Path("/proc/self/status").read_text())
                found += [max(limit_bytes - (int(kib) << 10) + held_bytes, 0) for kib in used]
    return min(found)
