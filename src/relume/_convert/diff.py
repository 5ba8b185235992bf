"""`relume diff`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any

import numpy as np
import typer

from relume._cli import launch, places
from relume._cli.arguments import Json, Only, Skip
from relume._cli.output import NEEDS_ATTENTION, Output, answering
from relume._convert.leaves import Leaf, Span, Window, check_paths, leaves_of, select, windows
from relume._engine.history import Choice
from relume._engine.reading import Reading
from relume._format.document import dumps
from relume._state.arrays import Node, UnsupportedError, numpy_dtype
from relume._state.memory import as_words
from relume._storage import Bytes
from relume._text import count
from relume.errors import UnrecoverableError, _DamageError, _OptionError

_SEPARATOR = "vs"
_MOST_ROWS = 50
_ELEMENTS_AT_ONCE = 1 << 18


def diff(
    locations: Annotated[
        list[str],
        typer.Argument(
            metavar="A [B]", help="Two runs, or one to compare two of its steps. For several folders: A... vs B..."
        ),
    ],
    step_a: Annotated[int | None, typer.Option("--step-a", min=0, metavar="N", help="A's step.")] = None,
    step_b: Annotated[int | None, typer.Option("--step-b", min=0, metavar="N", help="B's step.")] = None,
    tag_a: Annotated[str | None, typer.Option("--tag-a", metavar="NAME", help="A's tag.")] = None,
    tag_b: Annotated[str | None, typer.Option("--tag-b", metavar="NAME", help="B's tag.")] = None,
    only: Only = None,
    skip: Skip = None,
    generators: Annotated[bool, typer.Option("--generators", help="Compare the global generators too.")] = False,
    is_json: Json = False,
) -> None:
    """Say which values differ between two checkpoints, and by how much, whatever their sharding.

    Exits 0 if all are bit-identical, and 1 if any differs.
    """
    with answering(is_json) as output:
        launch.insist_on_one_process("diff")
        choices = Choice.of(step_a, tag_a), Choice.of(step_b, tag_b)
        sides = _sides(locations, choices[0] != choices[1])
        with places.reading(output, sides[0], None, choices[0]) as first:
            ours = leaves_of(first, with_generators=generators)
            with places.reading(output, sides[1], None, choices[1]) as second:
                theirs = leaves_of(second, with_generators=generators)
                check_paths([*ours, *theirs], [*(only or ()), *(skip or ())])
                pairs = _pair(select(ours, only, skip), select(theirs, only, skip))
                rows = _compare(output, first, second, pairs)
        steps = first.record.step, second.record.step
        output.exit_code = NEEDS_ATTENTION if rows else 0
        output.document({"steps": steps, "compared": len(pairs), "differences": rows})
        output.table(["path", "A", "B", "elements that differ", "largest difference"], map(_cells, rows[:_MOST_ROWS]))
        if len(rows) > _MOST_ROWS:
            output.line(f"and {len(rows) - _MOST_ROWS} more; --json lists them all")
        verdict = (
            f"{len(rows)} of {count(len(pairs), 'value')} differ" if rows else f"all {len(pairs)} values are equal"
        )
        output.line(f"Step {steps[0]} of A and step {steps[1]} of B: {verdict}.")


def _sides(locations: list[str], are_two_steps: bool) -> tuple[list[str], list[str]]:
    if _SEPARATOR in locations[1:-1]:
        cut = locations.index(_SEPARATOR, 1)
        return locations[:cut], locations[cut + 1 :]
    if len(locations) == 2 or (len(locations) == 1 and are_two_steps):
        return locations[:1], locations[-1:]
    raise _OptionError(
        f"give two runs, as in `diff A B` or `diff A1 A2 {_SEPARATOR} B1 B2`, or one run with --step-a or --step-b"
    )


def _pair(ours: Sequence[Leaf], theirs: Sequence[Leaf]) -> list[tuple[str, Leaf | None, Leaf | None]]:
    """Match by path. A value that differed between the ranks is matched rank by rank."""
    paths: dict[str, tuple[dict[int | None, Leaf], dict[int | None, Leaf]]] = {}
    for side, leaves in enumerate((ours, theirs)):
        for leaf in leaves:
            # Keys that hold a slash could otherwise hide one value behind another.
            versions = paths.setdefault(repr(leaf.keys), ({}, {}))[side]
            versions.update(dict.fromkeys(leaf.ranks or (None,), leaf))
    pairs: list[tuple[str, Leaf | None, Leaf | None]] = []
    for first, second in paths.values():
        path = next(iter((first or second).values())).path
        ranks = sorted(rank for rank in {*first, *second} if rank is not None)
        if not ranks:
            pairs.append((path, first.get(None), second.get(None)))
        for rank in ranks:
            pairs.append(
                (f"{path} (rank {rank})", first.get(rank, first.get(None)), second.get(rank, second.get(None)))
            )
    return pairs


@dataclass
class _ArrayDiff:
    differing: int = 0
    largest: float | None = None
    """NaN where one side is NaN and the other is not; None for what is not a number."""

    def add(self, nodes: tuple[Node, Node], parts: tuple[Bytes, Bytes], elements: int) -> None:
        is_alike = nodes[0]["dtype"] == nodes[1]["dtype"]
        rows = [part.reshape(elements, -1) for part in parts]
        for start in range(0, elements, _ELEMENTS_AT_ONCE):
            first, second = (each[start : start + _ELEMENTS_AT_ONCE] for each in rows)
            if is_alike:
                words = (
                    as_words(each.reshape(-1), nodes[0]["item_bytes"], (len(each), -1)) for each in (first, second)
                )
                unequal = np.not_equal(*words).any(axis=1)
                if not unequal.any():
                    continue
                first, second = first[unequal], second[unequal]
            gaps = _gaps(_numbers(first, nodes[0]), _numbers(second, nodes[1]))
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


def _compare(
    output: Output, first: Reading, second: Reading, pairs: Sequence[tuple[str, Leaf | None, Leaf | None]]
) -> list[dict[str, Any]]:
    arrays = {
        at: (a.node, b.node)
        for at, (_, a, b) in enumerate(pairs)
        if a and b and a.is_array and b.is_array and a.node["shape"] == b.node["shape"]
    }
    nodes = list(arrays.values())
    tallies = [_ArrayDiff() for _ in nodes]
    ours, theirs = Window(first, [a for a, _ in nodes]), Window(second, [b for _, b in nodes])
    sizes = [(a, a["item_bytes"] and b["item_bytes"] and max(a["item_bytes"], b["item_bytes"])) for a, b in nodes]
    with output.watch("comparing", sum(prod(a["shape"]) * a["item_bytes"] for a, _ in nodes)) as advance:
        for batch in windows(sizes):
            for span, a, b in zip(batch, _read("A", ours, batch), _read("B", theirs, batch), strict=True):
                tallies[span.number].add(nodes[span.number], (a, b), span.stop - span.start)
                advance(len(a))
    by_pair = dict(zip(arrays, tallies, strict=True))
    rows = (_difference(*pair, by_pair.get(at)) for at, pair in enumerate(pairs))
    return [row for row in rows if row]


def _read(side: str, window: Window, batch: Sequence[Span]) -> list[Bytes]:
    try:
        return window.read(batch)
    except _DamageError as error:
        raise UnrecoverableError(f"{side} is damaged: {error}. `relume verify` shows which steps are sound.") from error


def _content(leaf: Leaf) -> str:
    """As JSON, which tells 1 from 1.0 and from True. An empty module or optimizer has only bookkeeping."""
    node = leaf.node
    if type(node) is dict and node.get("type") in ("module", "optimizer", "dict"):
        return "{}"
    return dumps(node)


def _difference(path: str, a: Leaf | None, b: Leaf | None, tally: _ArrayDiff | None) -> dict[str, Any] | None:
    row: dict[str, Any] = {"path": path, "a": a and a.text, "b": b and b.text}
    row |= dict.fromkeys(("elements", "differing", "largest_difference"))
    if a is None or b is None:
        return row
    if tally is not None:
        row |= {"elements": prod(a.node["shape"]), "differing": tally.differing, "largest_difference": tally.largest}
        return row if tally.differing or a.node["dtype"] != b.node["dtype"] else None
    if type(a.node) in (int, float) and type(b.node) in (int, float):
        row["largest_difference"] = abs(a.node - b.node)
    return None if _content(a) == _content(b) else row


def _cells(row: dict[str, Any]) -> list[object]:
    gap = row["largest_difference"]
    elements = None if row["elements"] is None else f"{row['differing']} of {row['elements']}"
    return [
        row["path"],
        row["a"] or "(absent)",
        row["b"] or "(absent)",
        elements,
        None if gap is None else f"{gap:.3g}",
    ]
