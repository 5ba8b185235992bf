"""Reading durations, counts, cadences and sizes as people write them."""

from __future__ import annotations

import math
import numbers
import re
from datetime import timedelta

from relume.errors import _OptionError

_AMOUNT = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:([kmgt])(i?))?(b?)\s*", re.I)
_UNITS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_PART = r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]+)\s*"


def seconds(value: object, option: str) -> float:
    """From "90s", "1h30min", a timedelta, or a number of seconds."""
    total = math.nan
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        total = float(value)
    elif isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", value.lower()):
        total = sum(float(count) * _UNITS.get(unit, math.nan) for count, unit in re.findall(_PART, value.lower()))
    if not 0 < total < 1e9:
        raise _OptionError(f'{option} must be a positive duration such as "30s", "10min" or "1h30min", not {value!r}')
    return total


def is_auto(value: object) -> bool:
    """Whether an option leaves the choice to Relume."""
    return isinstance(value, str) and value.strip().lower() == "auto"


def count(value: object, option: str, least: int = 1) -> int:
    """An option that must be a whole number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 1 << 63:
        raise _OptionError(f"{option} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def cadence(value: object, option: str) -> tuple[int | None, float | None]:
    """A number of steps, or a number of seconds, or neither for None."""
    if value is None:
        return None, None
    try:
        return (None, seconds(value, option)) if isinstance(value, (str, timedelta)) else (count(value, option), None)
    except _OptionError:
        raise _OptionError(
            f'{option} must be a positive whole number of steps, or a duration such as "10min", not {value!r}'
        ) from None


def size_bytes(value: object, option: str) -> int:
    """From "4GiB", "500 MB" or a number of bytes. "4G" and "4Gi" are 4GiB, as for Slurm's --mem."""
    amount = -1.0
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
    elif isinstance(value, str) and (match := _AMOUNT.fullmatch(value)):
        number, prefix, binary, letter = match.groups()
        amount = float(number) * (1000 if letter and not binary else 1024) ** " kmgt".index((prefix or " ").lower())
    if not 0 <= amount < 1 << 62 or 0 < amount < 1:
        raise _OptionError(f'{option} must be a number of bytes or a size such as "4GiB" or "500MB", not {value!r}')
    return int(amount)
