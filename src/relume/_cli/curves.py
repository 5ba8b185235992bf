"""The curves of a run's metrics, for `relume stats`."""

from __future__ import annotations

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from relume._cli.places import RunLocation
from relume._engine.journal import pages
from relume._format import names
from relume._text import count, some
from relume.errors import _OptionError

WIDTH, _HEIGHT = 64, 4
_MAX_CURVES, _MAX_NAMES = 3, 100
_BARS = " ▁▂▃▄▅▆▇█"


def read_curves(place: RunLocation, wanted: Sequence[str]) -> dict[str, Any]:
    """Collective. The curves of the `wanted` metrics, or else of the first few, and the names of the others."""
    newest = ("", 0)
    for storage in place.storages:
        with suppress(OSError):
            listed = storage.list(names.JOURNAL).items()
            newest = max([newest, *(each for each in listed if names.PAGE.fullmatch(each[0]))])
    everyone = place.group.all_gather("newest page", newest)
    reader = everyone.index(max(everyone))  # the other nodes get the history only at a save
    mine = _curves(pages.history(place.storages), wanted) if place.group.rank == reader else None
    found: dict[str, Any] = place.group.all_gather("curves", mine)[reader]
    if absent := [name for name in wanted if name not in found["curves"]]:
        place.look()
        known = some([*found["curves"], *found["other_metrics"]], 20) or "none"
        raise _OptionError(f"the history has no numbers for {some(list(map(repr, absent)))}. It has {known}.")
    return found


def _curves(rows: Sequence[dict[str, Any]], wanted: Sequence[str]) -> dict[str, Any]:
    series = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if name != "step" and isinstance(value, (int, float)):
                series[name].append((row["step"], value))
    chosen = wanted or sorted(series, key=lambda name: (name != "loss", "loss" not in name))[:_MAX_CURVES]
    return {
        "curves": {name: _curve(series[name]) for name in chosen if name in series},
        "other_metrics": [name for name in series if name not in chosen][:_MAX_NAMES],
    }


def _curve(series: Sequence[tuple[int, float]]) -> dict[str, Any]:
    """Each point is the last step of a stretch, and the mean of its finite values."""
    points, not_finite, columns = [], 0, min(len(series), WIDTH)
    for at in range(columns):
        part = series[at * len(series) // columns : (at + 1) * len(series) // columns]
        finite = [value for _, value in part if abs(value) <= sys.float_info.max]
        points.append([part[-1][0], float(statistics.mean(finite)) if finite else None])
        not_finite += len(part) - len(finite)
    return {"first_step": series[0][0], "last": series[-1][1], "not_finite": not_finite, "points": points}


def draw(name: str, curve: dict[str, Any]) -> Iterator[str]:
    """As lines of bars, with a "!" where no value is finite."""
    points, last = curve["points"], curve["last"]
    faults = f"; {count(curve['not_finite'], 'value')} not finite" if curve["not_finite"] else ""
    shown = f"{last:.6g}" if isinstance(last, float) else last
    yield f"{name}, steps {curve['first_step']} to {points[-1][0]}: ends at {shown}{faults}"
    means = [points[at * len(points) // WIDTH][1] for at in range(WIDTH)]
    if not (finite := [each for each in means if each is not None]):
        return
    low, high = min(finite), max(finite)
    span = high / 2 - low / 2  # halves can't overflow
    eighths = [
        None if each is None else 1 + round((each / 2 - low / 2) / (span or 1) * (8 * _HEIGHT - 1)) for each in means
    ]
    for row in reversed(range(_HEIGHT if span else 1)):
        bars = "".join("!" if each is None else _BARS[min(max(each - 8 * row, 0), 8)] for each in eighths)
        yield (bars + {0: f" {low:.4g}", _HEIGHT - 1: f" {high:.4g}"}.get(row, "")).rstrip()
