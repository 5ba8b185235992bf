"""The numbers that a program reports, which may be any library's, and may still be on a device."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from relume._format.record import Metrics
from relume.errors import _OptionError


def kept_on_device(value: Any) -> Any:
    """A scalar that is on a device, in a form that can be read later. None for any other value."""
    if math.prod(getattr(value, "shape", (0,))) != 1:
        return None
    if hasattr(value, "block_until_ready"):  # JAX's, which never changes
        return value
    return None if getattr(value, "is_cpu", True) else value.detach().clone()


def is_on_device(metric: Any) -> bool:
    """For a value that `reported` has given."""
    return not isinstance(metric, (float, int, str))


def reported(metrics: Mapping[str, Any]) -> Metrics:
    """Every step reports, so values stay on their device until they are needed."""
    later = {name: kept for name, each in metrics.items() if (kept := kept_on_device(each)) is not None}
    return plain_metrics({name: each for name, each in metrics.items() if name not in later}) | later


def plain_metrics(metrics: Mapping[str, Any] | None) -> Metrics:
    """The program's metrics as numbers and strings."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise _OptionError(f"metrics must be a dict of numbers, not {metrics!r}")
    plain: Metrics = {}
    for name, value in (metrics or {}).items():
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()
        if not isinstance(name, str) or not isinstance(value, (numbers.Real, str)):
            raise _OptionError(
                f"metric {name!r} must have a string for a name and one number for a value, not {value!r}"
            )
        plain[name] = value if isinstance(value, (int, str)) else float(value)
    return plain


def gradient_scalers(objects: Iterable[Any]) -> list[Any]:
    return [each for each in objects if hasattr(each, "_growth_tracker")]


def steps_since_overflow(scalers: Iterable[Any]) -> list[Any]:
    """For each scaler that is in use, a scalar on its device. It is 0 after a step that the scaler has skipped."""
    return [each._growth_tracker.clone() for each in scalers if each._growth_tracker is not None]
