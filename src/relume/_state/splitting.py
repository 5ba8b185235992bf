"""`reduce={path: "split"}`: all saved ranks' rows, end to end, and cut into equal parts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from relume._state.arrays import check_array
from relume._state.nodes import ArrayNode, EachNode, Node, UnsupportedError, type_of


def is_splittable(node: Node) -> bool:
    """Whether it is an array of rows that is its rank's own."""
    return type_of(node) == "array" and bool(node["shape"]) and "sharded" not in node


def _versions(node: EachNode) -> Iterator[tuple[int, Node]]:
    for ranks, value in zip(node["ranks"], node["values"], strict=True):
        yield from _versions(value) if type_of(value) == "each" else ((rank, value) for rank in ranks)


def parts_of(node: EachNode) -> tuple[ArrayNode, list[ArrayNode]]:
    """A node for all the rows, and the ranks' arrays that have any, in rank order."""
    versions = [each for _, each in sorted(_versions(node), key=lambda pair: pair[0]) if each not in (None, [])]
    if not versions or not all(is_splittable(each) and each["library"] != "buffer" for each in versions):
        raise UnsupportedError(
            'differs between the saved ranks, and is no NumPy array or tensor of rows, so "split" does not apply. '
            "Give this path a reducer of its own, such as max or sum"
        )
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
