"""The `reduce=` option: how to settle a value that differed between the saved ranks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from relume._state import registry
from relume._state.arrays import check_array
from relume._state.nodes import ArrayNode, EachNode, Node, UnsupportedError, type_of
from relume._state.paths import Patterns
from relume.errors import _OptionError

Reducer: TypeAlias = Callable[[list[Any]], Any]
Reduce: TypeAlias = Mapping[str, "str | Reducer"]


def first(values: list[Any]) -> Any:
    """The lowest rank's value."""
    return values[0]


def split(values: list[Any]) -> Any:
    """All ranks' rows, end to end. A job reads only its share of them, and does not come here."""
    if any(type(each).__name__ == "MaskedArray" for each in values):
        joined: Any = np.ma.concatenate(values)  # type: ignore[no-untyped-call]
        joined._fill_value, joined._hardmask = (
            getattr(values[0], "_fill_value", None),
            getattr(values[0], "hardmask", False),
        )
        return joined
    return (registry.handler_of(values[0]).arrays or registry.Arrays()).concatenate(values)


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
        self._rules: list[tuple[Patterns, Reducer]] = []
        self.has_split = False
        gathering = []
        if reduce is not None and not isinstance(reduce, Mapping):
            raise _OptionError(f'reduce must map paths to reducers, as in {{"stats/steps": max}}, not {reduce!r}')
        for pattern, rule in (reduce or {}).items():
            name = rule.__name__ if rule in (max, min, sum) else rule
            reducer = _NAMED.get(name) if isinstance(name, str) else name
            if not isinstance(pattern, str) or not callable(reducer):
                raise _OptionError(f"reduce[{pattern!r}] must be a function of a list, or one of {', '.join(_NAMED)}")
            self._rules.append(
                (Patterns(pattern), reducer if reducer in (first, split) else functools.partial(_apply, reducer))
            )
            self.has_split |= reducer is split
            if name not in ("first", "max", "min", "mean", "split"):
                gathering.append(pattern)
        self._rules.sort(key=lambda rule: -len(rule[0].texts[0]))
        self.gathering = Patterns(gathering)
        """The paths whose reducers may make something else even of equal values, as a sum does."""

    def find(self, path: str) -> Reducer | None:
        """The longest rule that covers `path`."""
        return next((reducer for pattern, reducer in self._rules if pattern.match(path)), None)


def is_splittable(node: Node) -> bool:
    """Whether it is an array of rows that is its rank's own."""
    rows = _as_rows(node)
    return rows is not None and bool(rows["shape"]) and "sharded" not in rows


def _as_rows(node: Node) -> Node:
    """An array's node. That of a masked array or an array of objects gets the fields that say what rows it has."""
    if type_of(node) != "parts":
        return node if type_of(node) == "array" else None
    fields = node["fields"]
    if node["kind"] == "numpy.masked" and type_of(fields["data"]) == "array":
        return fields["data"] | node
    if node["kind"] == "numpy.objects" and type_of(fields["shape"]) == "tuple":
        return node | {
            "key": "",
            "library": "numpy",
            "dtype": "object",
            "item_bytes": 0,
            "shape": fields["shape"]["items"],
        }
    return None


def _versions(node: EachNode) -> Iterator[tuple[int, Node]]:
    for ranks, value in zip(node["ranks"], node["values"], strict=True):
        yield from _versions(value) if type_of(value) == "each" else ((rank, value) for rank in ranks)


def parts_of(node: EachNode) -> tuple[ArrayNode, list[ArrayNode]]:
    """A node for all the rows, and the ranks' arrays that have any, in rank order."""
    versions = [each for _, each in sorted(_versions(node), key=lambda pair: pair[0]) if each not in (None, [])]
    if not versions or not all(is_splittable(each) and each.get("library") != "buffer" for each in versions):
        raise UnsupportedError(
            'differs between the saved ranks, and is no NumPy array or tensor of rows, so "split" does not apply. '
            "Give this path a reducer of its own, such as max or sum"
        )
    versions = [*map(_as_rows, versions)]
    parts = [each for each in versions if each["shape"][0]]
    first = (parts or versions)[0]
    for each in parts:
        check_array(each)
        if (each["dtype"], each["shape"][1:]) != (first["dtype"], first["shape"][1:]):
            raise UnsupportedError(
                f"is {first['dtype']}{first['shape']} on one saved rank and {each['dtype']}{each['shape']} on another. "
                '"split" needs arrays that differ only in their first axis'
            )
    whole: Any = {**first, "shape": [sum(each["shape"][0] for each in parts), *first["shape"][1:]]}
    return whole, parts


def share_of(parts: list[ArrayNode], rank: int, size: int) -> list[tuple[ArrayNode, int, int]]:
    """Which rows of which parts that rank gets, as the first and their number."""
    total = sum(each["shape"][0] for each in parts)
    low, high, shares = total * rank // size, total * (rank + 1) // size, []
    for each in parts:
        first, last = max(low, 0), min(high, each["shape"][0])
        shares += [(each, first, last - first)] if first < last else []
        low, high = low - each["shape"][0], high - each["shape"][0]
    return shares
