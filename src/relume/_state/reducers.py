"""The `reduce=` option: how to settle a value that differed between the saved ranks."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np

from relume._state.nodes import UnsupportedError
from relume._state.paths import dotted
from relume.errors import _OptionError

Reducer: TypeAlias = Callable[[list[Any]], Any]
Reduce: TypeAlias = Mapping[str, "str | Reducer"]


def first(values: list[Any]) -> Any:
    """The lowest rank's value."""
    return values[0]


def split(values: list[Any]) -> Any:
    """All ranks' rows, end to end. A job reads only its share of them, and does not come here."""
    if hasattr(values[0], "__array_namespace__") or isinstance(values[0], np.ndarray):
        return getattr(values[0], "__array_namespace__", lambda: np)().concatenate(values)
    return sys.modules["torch"].cat(values)


def _extreme(name: str, plain: Any, values: list[Any]) -> Any:
    if hasattr(values[0], name):  # a tensor
        return functools.reduce(lambda one, other: getattr(one, name)(other), values)
    return functools.reduce(getattr(np, name), values) if isinstance(values[0], np.ndarray) else plain(values)


_NAMED: dict[str, Reducer] = {
    "first": first,
    "split": split,
    "max": functools.partial(_extreme, "maximum", max),
    "min": functools.partial(_extreme, "minimum", min),
    "sum": lambda values: functools.reduce(operator.add, values),
    "mean": lambda values: functools.reduce(operator.add, values) / len(values),
}


def _apply(reducer: Reducer, values: list[Any]) -> Any:
    try:
        return reducer(values)
    except Exception as error:
        raise UnsupportedError(
            f'can\'t be settled by its reducer, which raised {error!r}. Give this path another, such as "first"'
        ) from error


class Reducers:
    """The rules of one `reduce=`, by path."""

    def __init__(self, reduce: Reduce | None) -> None:
        self._rules: list[tuple[str, Reducer]] = []
        self.has_split = False
        self.gathering: list[str] = []
        """The paths whose reducers may make something else even of equal values, as a sum does."""
        if reduce is not None and not isinstance(reduce, Mapping):
            raise _OptionError(f'reduce must map paths to reducers, as in {{"stats/steps": max}}, not {reduce!r}')
        for pattern, rule in (reduce or {}).items():
            name = rule.__name__ if rule in (max, min, sum) else rule
            reducer = _NAMED.get(name) if isinstance(name, str) else name
            if not isinstance(pattern, str) or not callable(reducer):
                raise _OptionError(f"reduce[{pattern!r}] must be a function of a list, or one of {', '.join(_NAMED)}")
            self._rules.append(
                (_glob(pattern), reducer if reducer in (first, split) else functools.partial(_apply, reducer))
            )
            self.has_split |= reducer is split
            if name not in ("first", "max", "min", "mean", "split"):
                self.gathering.append(_glob(pattern))
        self._rules.sort(key=lambda rule: -len(rule[0]))

    def gathers(self, path: str) -> bool:
        return any(fnmatchcase(dotted(path), pattern) for pattern in self.gathering)

    def find(self, path: str) -> Reducer | None:
        """The longest rule that names `path` or something that holds it. `*` stands for anything."""
        path = dotted(path)
        for pattern, reducer in self._rules:
            if fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*"):
                return reducer
        return None


def _glob(pattern: str) -> str:
    return dotted(pattern).replace("[", "[[]")
