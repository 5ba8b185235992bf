"""`relume show`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Annotated, Any

from typer import Option

from relume._cli import launch, places
from relume._cli.arguments import Archive, Json, Locations, Only, Step, Tag
from relume._cli.output import answering
from relume._convert.leaves import Leaf, leaves_of, select
from relume._engine.catalog.history import Choice
from relume._engine.events import size_text
from relume._engine.restore.reader import CheckpointReader
from relume._format.manifest import ALL_RANKS
from relume._text import count, some


def show(
    locations: Locations,
    step: Step = None,
    tag: Tag = None,
    only: Only = None,
    depth: Annotated[
        int | None, Option(min=1, metavar="N", help="Show N levels of the tree, and fold what lies deeper.")
    ] = None,
    archive: Archive = None,
    is_json: Json = False,
) -> None:
    """Show one checkpoint, by default the newest, as a tree with shapes, dtypes, sharding and sizes."""
    with answering(is_json) as output:
        launch.insist_on_one_process("show")
        with places.reader(output, locations, archive, Choice.of(step, tag)) as reader:
            record, leaves = reader.record, select(leaves_of(reader), only)
            rows = _describe(reader, leaves)
        facts = {"id": record.id, "step": record.step, "created": record.created, "ranks": len(record.ranks)}
        facts |= {"size_bytes": record.size_bytes, "metrics": record.metrics, "info": record.info}
        output.document(facts | {"values": rows})
        when = datetime.fromtimestamp(record.created, timezone.utc)
        output.line(
            f"Step {record.step}: {size_text(record.size_bytes)}, saved by {count(len(record.ranks), 'rank')} "
            f"on {when:%Y-%m-%d at %H:%M:%S} UTC"
        )
        if record.metrics:
            output.line(" ".join(f"{name}={value}" for name, value in record.metrics.items()))
        if record.info:
            said = (f"{name}={json.dumps(each, ensure_ascii=False)}" for name, each in record.info.items())
            output.line(f"Made with {' '.join(said)}")
        if not is_json:
            entries = [(_labels(leaf), leaf.text, row) for leaf, row in zip(leaves, rows, strict=True)]
            output.table(["name", "value", "size", "sharding"], _tree(entries, 0, depth, ""))


def _describe(reader: CheckpointReader, leaves: Sequence[Leaf]) -> list[dict[str, Any]]:
    pieces: defaultdict[tuple[str, int], list[dict[str, Any]]] = defaultdict(list)
    for rank, manifest in sorted(reader.manifests.items()):
        for key, owner, offset, shape, *_ in manifest.pieces:
            is_by_ids = key in manifest.by_ids
            piece = {"rank": rank, "offset": None if is_by_ids else offset, "shape": shape}
            pieces[key, ALL_RANKS if is_by_ids else owner].append(piece)
    rows, first_paths = [], dict[tuple[str, int], str]()
    for leaf in leaves:
        row: dict[str, Any] = {"path": leaf.path, "ranks": list(leaf.ranks) or None}
        if leaf.is_array:
            node, source = leaf.node, (leaf.node["key"], leaf.node["domain"])
            row |= {"dtype": node["dtype"], "shape": node["shape"], "size_bytes": leaf.size_bytes}
            row |= {"sharded": "sharded" in node, "pieces": pieces[source], "same_as": first_paths.get(source)}
            first_paths.setdefault(source, leaf.path)
        else:
            row["value"] = leaf.text if type(leaf.node) in (dict, list) else leaf.node
        rows.append(row)
    return rows


def _labels(leaf: Leaf) -> list[str]:
    ranks = [f"(rank {some([*map(str, leaf.ranks)], 4)})"] if leaf.ranks else []
    return [*map(str, leaf.keys), *ranks]


def _sharding(row: dict[str, Any]) -> str:
    if row.get("same_as"):
        return f"same as {row['same_as']}"
    if not row.get("sharded"):
        return ""
    pieces, shape = row["pieces"], row["shape"]
    if any(each["offset"] is None for each in pieces):
        return f"{count(len(pieces), 'piece')} by id"
    axes = [str(axis) for axis, length in enumerate(shape) if any(each["shape"][axis] != length for each in pieces)]
    return count(len(pieces), "piece") + (f" along axis {', '.join(axes)}" if axes else "")


def _tree(
    entries: Sequence[tuple[list[str], str, dict[str, Any]]], level: int, depth: int | None, indent: str
) -> Iterator[list[str]]:
    branches = defaultdict(list)
    for entry in entries:
        branches[entry[0][level]].append(entry)
    for number, (label, members) in enumerate(branches.items(), 1):
        is_last = number == len(branches)
        name = indent + ("" if not level else "└─ " if is_last else "├─ ") + label
        inner = [entry for entry in members if len(entry[0]) > level + 1]
        for labels, text, row in members:
            if len(labels) == level + 1:
                yield [name, text, size_text(row["size_bytes"]) if "size_bytes" in row else "", _sharding(row)]
        if inner:
            size_bytes = sum(row.get("size_bytes", 0) for _, _, row in inner if not row.get("same_as"))
            is_folded = depth is not None and level + 1 >= depth
            size = size_text(size_bytes) if size_bytes else ""
            yield [name, count(len(inner), "value") if is_folded else "", size, ""]
            if not is_folded:
                yield from _tree(inner, level + 1, depth, indent + ("" if not level else "   " if is_last else "│  "))
