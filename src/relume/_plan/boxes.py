"""Boxes, which are rectangular parts of N-dimensional arrays."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from math import prod
from typing import TypeAlias

from relume._format.sizes import sizes

Extent: TypeAlias = Sequence[int]
Box: TypeAlias = tuple[Extent, Extent]
"""An offset and a shape."""

_MAX_CUT_AXES = 8  # each one doubles the cost of checking a tiling


def intersect(first: Box, second: Box) -> Box | None:
    """The box that lies in both, or None if they do not overlap."""
    offset, shape = [], []
    for start, length, other_start, other_length in zip(*first, *second, strict=True):
        low = start if start > other_start else other_start
        high = min(start + length, other_start + other_length)
        if high <= low:
            return None
        offset.append(low)
        shape.append(high - low)
    return offset, shape


def slices(box: Box, origin: Extent) -> tuple[slice, ...]:
    """`box` as an index into an array that starts at `origin`."""
    return tuple(slice(at - base, at - base + length) for at, length, base in zip(*box, origin, strict=True))


def flat_range(box: Box, within: Box) -> tuple[int, int]:
    """From the first element of `box` to past its last, counted in the C order of `within`."""
    first = last = 0
    for start, length, base, full in zip(*box, *within, strict=True):
        first = first * full + start - base
        last = last * full + start - base + length - 1
    return first, last + 1


def boxes_of_range(shape: Extent, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up elements `start` to `stop` of `shape`, in C order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    rest = shape[1:]
    size = prod(rest)
    while start < stop:
        index, inside = divmod(start, size)
        if inside == 0 and stop - start >= size:
            count = (stop - start) // size
            yield (index, *[0] * len(rest)), (count, *rest)
            start += count * size
        else:
            end = min(size, inside + stop - start)
            for offset, part in boxes_of_range(rest, inside, end):
                yield (index, *offset), (1, *part)
            start += end - inside


def tiling_fault(shape: Extent, boxes: Sequence[Box]) -> str | None:
    """What is wrong if `boxes`, which lie inside `shape`, do not cover each element exactly once."""
    boxes = [box for box in boxes if 0 not in box[1]]
    covered, total = sum(prod(box[1]) for box in boxes), prod(shape)
    if covered != total:
        fault = "overlap" if covered > total else "leave elements missing"
        return f"its blocks {fault}: they hold {covered} elements of {total}"
    if len(boxes) <= 1:
        return None
    # A sum of boxes is known by its signed corners. In a tiling, all but the outer ones cancel.
    axes = [axis for axis, full in enumerate(shape) if any(box[1][axis] != full for box in boxes)]
    if len(axes) > _MAX_CUT_AXES:
        return f"it is cut along more than {_MAX_CUT_AXES} axes"
    signs = [prod(each) for each in product((1, -1), repeat=len(axes))]
    corners: defaultdict[tuple[int, ...], int] = defaultdict(int)
    for corner, sign in zip(product(*[(0, shape[axis]) for axis in axes]), signs, strict=True):
        corners[corner] -= sign
    for offset, part in boxes:
        edges = [(offset[axis], offset[axis] + part[axis]) for axis in axes]
        for corner, sign in zip(product(*edges), signs, strict=True):
            corners[corner] += sign
    return "its blocks overlap, and leave other elements missing" if any(corners.values()) else None


class BoxIndex:
    """Finds the boxes that may overlap another without looking at them all."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._axis = max(range(len(boxes[0][0])), key=lambda axis: len({box[0][axis] for box in boxes}))
        axis = self._axis
        self._order = sorted(range(len(boxes)), key=lambda number: boxes[number][0][axis])
        self._starts = [boxes[number][0][axis] for number in self._order]
        self._reach = list(accumulate((boxes[n][0][axis] + boxes[n][1][axis] for n in self._order), max))

    def near(self, box: Box) -> list[int]:
        """The numbers of all boxes that overlap `box`, and perhaps of some that do not."""
        start = box[0][self._axis]
        stop = start + box[1][self._axis]
        return self._order[bisect_right(self._reach, start) : bisect_left(self._starts, stop)]


def my_rows(pieces: Sequence[tuple[int, int]], turn: int, holders: int) -> list[tuple[int, int]]:
    """One holder's range of rows in each of `pieces` (rows, size in bytes), which all holders have.

    The pieces are laid end to end and cut into equal shares, so no holder needs to ask another.
    """
    total = sum(size_bytes for _, size_bytes in pieces)
    low, high = total * turn // holders, total * (turn + 1) // holders
    ranges = []
    position = 0
    for rows, size_bytes in pieces:
        if size_bytes < sizes.split_from_bytes:
            ranges.append((0, rows if low <= position < high else 0))
        else:
            first, last = (min(max(cut - position, 0), size_bytes) * rows // size_bytes for cut in (low, high))
            ranges.append((first, last))
        position += size_bytes
    return ranges
