"""Which values differ between two checkpoints, and by how much, whatever their sharding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from relume._convert.leaves import Leaf, read_arrays
from relume._engine.events import Watch
from relume._engine.restore.reader import CheckpointReader
from relume._format.document import dumps
from relume._state.arrays import numpy_dtype
from relume._state.memory import as_words
from relume._state.nodes import Node, UnsupportedError, bare, type_of
from relume._storage import Bytes
from relume.errors import UnrecoverableError, _DamageError

_ELEMENTS_AT_ONCE = 1 << 18

Pair = tuple[str, Leaf | None, Leaf | None]


def pair_up(ours: Sequence[Leaf], theirs: Sequence[Leaf]) -> list[Pair]:
    """Match by path. A value that differed between the ranks is matched rank by rank."""
    paths: dict[str, tuple[dict[int | None, Leaf], dict[int | None, Leaf]]] = {}
    for side, leaves in enumerate((ours, theirs)):
        for leaf in leaves:
            # Keys that hold a slash could otherwise hide one value behind another.
            versions = paths.setdefault(repr(leaf.keys), ({}, {}))[side]
            versions.update(dict.fromkeys(leaf.ranks or (None,), leaf))
    pairs: list[Pair] = []
    for first, second in paths.values():
        path = next(iter((first or second).values())).path
        ranks = sorted(rank for rank in {*first, *second} if rank is not None)
        if not ranks:
            pairs.append((path, first.get(None), second.get(None)))
        for rank in ranks:
            a, b = (versions.get(rank, versions.get(None)) for versions in (first, second))
            pairs.append((f"{path} (rank {rank})", a, b))
    return pairs


@dataclass
class _ArrayDiff:
    """The difference between two arrays of one shape, in the parts seen so far."""

    a: Node
    b: Node
    differing: int = 0
    largest: float | None = None
    """NaN where one side is NaN and the other is not; None for what is not a number."""

    def add(self, ours: Bytes, theirs: Bytes) -> None:
        """Take in the same elements of both."""
        is_alike, item_bytes = self.a["dtype"] == self.b["dtype"], self.a["item_bytes"]
        rows = [part.reshape(len(ours) // item_bytes, -1) for part in (ours, theirs)]
        for start in range(0, len(rows[0]), _ELEMENTS_AT_ONCE):
            first, second = (each[start : start + _ELEMENTS_AT_ONCE] for each in rows)
            if is_alike:
                words = (as_words(each.reshape(-1), item_bytes, (len(each), -1)) for each in (first, second))
                unequal = np.not_equal(*words).any(axis=1)
                if not unequal.any():
                    continue
                first, second = first[unequal], second[unequal]
            gaps = _gaps(_numbers(first, self.a), _numbers(second, self.b))
            self.differing += len(first) if is_alike or gaps is None else int(np.count_nonzero(gaps))
            if gaps is not None:
                self.largest = float(np.max(gaps, initial=self.largest or 0.0))


def _numbers(rows: Bytes, node: Node) -> np.ndarray | None:
    with suppress(UnsupportedError):
        dtype = numpy_dtype(node["dtype"])
        if dtype.kind in "biufc" or dtype.type.__module__.startswith("ml_dtypes"):
            return rows.reshape(-1).view(dtype)
    return None


def _gaps(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None:
        return None
    if first.dtype == second.dtype and first.dtype.kind in "iu":  # a float would round large neighbours together
        gaps = np.maximum(first, second).astype(np.uint64) - np.minimum(first, second).astype(np.uint64)
        return np.asarray(gaps, np.float64)
    wide = np.complex128 if "c" in (first.dtype.kind, second.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        first, second = first.astype(wide), second.astype(wide)
        gaps = np.abs(first - second)
    return np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0.0, gaps)


def compare(
    first: CheckpointReader, second: CheckpointReader, pairs: Sequence[Pair], watch: Watch
) -> list[dict[str, Any]]:
    """A row for each pair that differs."""
    by_pair = {
        at: _ArrayDiff(a.node, b.node)
        for at, (_, a, b) in enumerate(pairs)
        if a and b and a.is_array and b.is_array and a.node["shape"] == b.node["shape"]
    }
    arrays = list(by_pair.values())
    sizes = [(each.a["item_bytes"], each.b["item_bytes"]) for each in arrays]
    widest = [max(both) if all(both) else 0 for both in sizes]
    ours = _read("A", first, [each.a for each in arrays], widest)
    theirs = _read("B", second, [each.b for each in arrays], widest)
    with watch("comparing", sum(prod(each.a["shape"]) * each.a["item_bytes"] for each in arrays)) as advance:
        for (number, a), (_, b) in zip(ours, theirs, strict=True):
            arrays[number].add(a, b)
            advance(len(a))
    return [row for at, pair in enumerate(pairs) if (row := _difference(*pair, by_pair.get(at)))]


def _read(side: str, reader: CheckpointReader, nodes: list[Node], item_sizes: list[int]) -> Iterator[tuple[int, Bytes]]:
    try:
        yield from read_arrays(reader, nodes, item_sizes)
    except _DamageError as error:
        raise UnrecoverableError(f"{side} is damaged: {error}. `relume verify` shows which steps are sound.") from error


def _content(leaf: Leaf) -> str:
    """As JSON, which tells 1 from 1.0 and from True. An empty module or optimizer has only bookkeeping."""
    return "{}" if type_of(leaf.node) in ("module", "optimizer", "dict") else dumps(bare(leaf.node))


def _difference(path: str, a: Leaf | None, b: Leaf | None, array: _ArrayDiff | None) -> dict[str, Any] | None:
    row: dict[str, Any] = {"path": path, "a": a and a.text, "b": b and b.text}
    row |= dict.fromkeys(("elements", "differing", "largest_difference"))
    if a is None or b is None:
        return row
    if array is not None:
        row |= {"elements": prod(a.node["shape"]), "differing": array.differing, "largest_difference": array.largest}
        return row if array.differing or a.node["dtype"] != b.node["dtype"] else None
    if type(a.node) in (int, float) and type(b.node) in (int, float):
        row["largest_difference"] = abs(a.node - b.node)
    return None if _content(a) == _content(b) else row


def compare_histories(first: Sequence[dict[str, Any]], second: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The first step at which each metric differs, the earliest first. What only one run has is no difference."""
    theirs, steps = {row["step"]: row for row in second}, set()
    found: dict[str, dict[str, Any]] = {}
    for row in first:
        step, other = row["step"], theirs.get(row["step"], {})
        for name in (each for each in row if each != "step" and each in other):
            a, b = row[name], other[name]
            steps.add(step)
            if a != b and (a == a or b == b):  # a NaN equals a NaN
                found.setdefault(name, {"metric": name, "step": step, "a": a, "b": b})
    first_step = min((each["step"] for each in found.values()), default=None)
    return {"compared_steps": len(steps), "first_step": first_step, "differences": list(found.values())}
