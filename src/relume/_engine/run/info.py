"""What a job is, as far as that can change its bits. Its command line and environment stay out: they hold secrets."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Mapping
from typing import Any

from relume._state import registry

_MAX_LETTERS = 40


def _threads() -> int:
    """How many NumPy's linear algebra takes."""
    asked = (os.environ.get(f"{each}_NUM_THREADS", "") for each in ("OPENBLAS", "MKL", "OMP"))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return next((int(each) for each in asked if each.isdecimal()), allowed)


def of_job(ranks: int, scripts: Mapping[str, Any]) -> dict[str, Any]:
    """With the script's own entries, which win."""
    found = {"python": platform.python_version(), "machine": platform.machine(), "ranks": ranks, "threads": _threads()}
    for library in registry.libraries():
        found |= library.info()
    return found | dict(scripts)


def changes(then: Mapping[str, Any], now: Mapping[str, Any], path: str = "") -> list[str]:
    """In words. What only one of the two knows is no change."""
    found = []
    for name in filter(now.__contains__, then):
        old, new = then[name], now[name]
        if type(old) is type(new) is dict:
            found += changes(old, new, f"{path}{name}/")
        elif old != new:
            texts = [json.dumps(each) for each in (old, new)]
            is_short = max(map(len, texts)) <= _MAX_LETTERS
            found.append(f"{path}{name} was {texts[0]} and is {texts[1]}" if is_short else f"{path}{name} differs")
    return found
