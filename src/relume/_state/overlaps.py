"""Arrays that share memory, such as a grid and a window on it.

Each is stored with its own bytes, so a reader needs to know nothing of this. Its node also says where it lay in the
memory that they shared, and a restore lays them out alike.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from relume._format.document import FormatError
from relume._state import registry
from relume._state.nodes import ArrayNode
from relume._state.snapshot import Array

MAX_SPREAD = 64
"""How many times its own bytes a group may span. A few columns of a large table don't bring that table's size along."""
Span = tuple[int, int, Array, Any]
"""The addresses between which an array of a snapshot lies, that array, and its live value."""


def _position_of(value: Any) -> tuple[str, int, list[int]] | None:
    """Its device, the address of its first element, and its strides in bytes."""
    info = registry.try_describe(value)
    if not info or not info.span or info.mesh or "sharded" in info.facts or info.library not in ("numpy", "torch"):
        return None
    strides = list(value.strides) if info.library == "numpy" else [each * info.item_bytes for each in value.stride()]
    before = sum(min((length - 1) * stride, 0) for length, stride in zip(info.shape, strides, strict=True))
    return info.span[0], info.span[1] - before, strides


def note_views(spans: list[Span], outer: Container[int]) -> None:
    """Give a "view" to the nodes of each group that overlaps, if the `id` of one of its arrays is in `outer`."""
    lows, highs = (np.array([each[at] for each in spans], np.uint64) for at in (0, 1))
    order = np.argsort(lows, kind="stable")
    starts = np.flatnonzero(np.r_[True, lows[order][1:] >= np.maximum.accumulate(highs[order])[:-1]])
    ends = np.r_[starts[1:], len(order)]
    groups = [sorted(order[start:end].tolist()) for start, end in np.c_[starts, ends][ends - starts > 1]]
    grouped = {at for group in groups for at in group}
    for at, (_, _, array, _) in enumerate(spans):  # two arrays over the very same memory
        if len(array.nodes) > 1 and at not in grouped and not all("same" in each for each in array.nodes[1:]):
            groups.append([at])
    for group in groups:
        if any(id(spans[at][3]) in outer for at in group):
            _note([spans[at] for at in group])


def _note(group: list[Span]) -> None:
    lows, highs, arrays, values = zip(*group, strict=True)
    low, high, found = min(lows), max(highs), [*filter(None, map(_position_of, values))]
    stored_bytes = sum(memory.size_bytes for each in arrays for _, memory in each.blocks)
    if len(found) == len(group) and len({each[0] for each in found}) == 1 and high - low <= MAX_SPREAD * stored_bytes:
        for array, (_, address, strides) in zip(arrays, found, strict=True):
            for node in array.nodes:
                node["view"] = [arrays[0].key, high - low, address - low, strides]


class Region(NamedTuple):
    """Memory that is to hold one group: an array of bytes, where in it the group starts, and the address of that."""

    allocation: Any
    start: int
    address: int

    @classmethod
    def around(cls, live: Any, node: ArrayNode) -> Region | None:
        """The region in which `live` would be that node, if its memory reaches so far."""
        _, size_bytes, offset, strides = node["view"]
        arrays, position = registry.handler_of(live).arrays, _position_of(live)
        if not arrays or not position or list(live.shape) != node["shape"] or not (found := arrays.allocation(live)):
            return None
        steps = zip(node["shape"], position[2], strides, strict=False)
        start = position[1] - offset - found[1]
        fits = all(length == 1 or here == there for length, here, there in steps)
        return cls(found[0], start, found[1] + start) if fits and 0 <= start <= len(found[0]) - size_bytes else None

    def view(self, node: ArrayNode) -> Any:
        """A new array for that node, or None if its library can't reach this memory."""
        _, _, offset, strides = node["view"]
        try:
            return registry.arrays_for(node).view(self.allocation, self.start + offset, node, strides)
        except (ValueError, TypeError, RuntimeError) as error:
            raise FormatError(f"{node['key']} does not lie inside the memory that it is a view of") from error
