"""A checkpoint as a flat list of values, and its arrays through a small window. It needs no torch."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from relume._engine.restore.reader import CheckpointReader
from relume._format.document import FormatError
from relume._format.manifest import MAX_DEPTH
from relume._plan.boxes import boxes_of_range
from relume._state.arrays import check_array
from relume._state.memory import Memory
from relume._state.nodes import ABSENT, CHANGED, GLOBALS, RESERVED, Node, join, type_of
from relume._state.paths import Patterns, nearest, prefixes
from relume._state.targets import ArrayRead
from relume._state.tree import children, describe, unfolded
from relume._storage import Bytes
from relume._text import some
from relume.errors import _OptionError

WINDOW_BYTES = 32 << 20

Paths = Sequence[str] | None

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


class Leaf(NamedTuple):
    """A saved value and its path."""

    keys: tuple[Any, ...]
    path: str
    node: Any
    ranks: tuple[int, ...] = ()
    """The ranks that had this value, where others had another."""
    is_transient: bool = False
    """A gradient, or anything else that a `state_dict()` leaves out."""
    is_in_optimizer: bool = False
    is_in_sparse: bool = False

    @property
    def is_array(self) -> bool:
        return type_of(self.node) == "array"

    @property
    def size_bytes(self) -> int:
        return int(prod(self.node["shape"]) * self.node["item_bytes"]) if self.is_array else 0

    @property
    def text(self) -> str:
        return f"{self.node['dtype']}{self.node['shape']}" if self.is_array else _BRIEF.repr(describe(self.node))

    def child(self, key: Any, node: Any, *, is_transient: bool = False) -> Leaf:
        """The value that this one holds under `key`."""
        # Optimizer state goes by its parameter's path, slash included.
        path = f"{self.path}/{key}" if type(key) is str and key and key[0] != "[" else join(self.path, key)
        is_in_optimizer = self.is_in_optimizer or type_of(self.node) == "optimizer"
        kinds = self.is_transient or is_transient, is_in_optimizer, type_of(self.node) == "sparse"
        return Leaf((*self.keys, key), path, node, self.ranks, *kinds)


def _children(leaf: Leaf) -> list[Leaf]:
    node, kind = leaf.node, type_of(leaf.node)
    if kind == "each":
        pairs = zip(node["ranks"], node["values"], strict=True)
        return [leaf._replace(node=each, ranks=tuple(ranks)) for ranks, each in pairs]
    inside = children(node)
    if kind in ("list", "tuple", "deque") and not any(type_of(each.node) for each in inside):
        return []
    found = [leaf.child("(shape)", node["shape"])] if kind == "sparse" else []
    for part, key, each in inside:
        if key is ABSENT:
            found += _children(leaf._replace(node=each)) if part == "extra" else [leaf._replace(node=each)]
        else:
            key = "(gradient)" if part == "gradient" else f"({describe(key)!r})" if type_of(key) else key
            found.append(leaf.child(key, each, is_transient=part in ("buffers", "gradient", "engine")))
    return found


def _flatten(leaf: Leaf, depth: int) -> Iterator[Leaf]:
    if depth > 2 * MAX_DEPTH:
        raise FormatError("its values are nested too deeply")
    inside = _children(leaf)
    if not inside:
        if leaf.is_array:
            check_array(leaf.node)
        yield leaf
    for child in inside:
        yield from _flatten(child, depth + 1)


def leaves_of(reader: CheckpointReader, *, rank: int | None = None, with_generators: bool = False) -> list[Leaf]:
    """Every value, whatever the sharding. Where the ranks differ, all versions, or that of `rank`."""
    trees = unfolded(reader.merged(set(RESERVED) - {CHANGED}, rank))
    roots = [Leaf((name,), name, trees[name], is_transient=name == CHANGED) for name in sorted(trees)]
    for at, manifest in sorted(reader.manifests.items()) if with_generators else ():
        generators = manifest.trees.get(GLOBALS, {})
        roots += [Leaf((GLOBALS, name), f"{GLOBALS}/{name}", node, (at,)) for name, node in generators.items()]
    leaves = [leaf for root in roots for leaf in _flatten(root, 0)]
    for leaf in leaves:
        if leaf.is_array:
            reader.check_size(leaf.node)
    return leaves


def modules_of(reader: CheckpointReader, rank: int | None = None) -> list[Leaf]:
    """The torch modules, each as one value. Call it after `leaves_of`, which checks the trees."""
    found = [Leaf((name,), name, tree) for name, tree in sorted(unfolded(reader.merged(RESERVED, rank)).items())]
    for leaf in found:
        found += _children(leaf) if type_of(leaf.node) not in ("module", "optimizer") else ()
    return [leaf for leaf in found if type_of(leaf.node) == "module"]


def select(leaves: Sequence[Leaf], only: Paths, skip: Paths = None, others: Sequence[Leaf] = ()) -> list[Leaf]:
    """Apply --only and --skip. A path that matches none of `leaves` and `others` is an error."""
    known, wanted, unwanted = [leaf.path for leaf in (*leaves, *others)], Patterns(only), Patterns(skip)
    for text in (*wanted.texts, *unwanted.texts):
        if not any(map(Patterns(text).match, known)):
            names, hint = some(sorted({leaf.keys[0] for leaf in (*leaves, *others)}), 20), nearest(text, known)
            hint = f". {hint}" if hint.endswith("?") else ""  # with nothing near, it only lists the names again
            raise _OptionError(f"there is no {text!r} in the checkpoint, which has {names or 'nothing'}{hint}")
    return [leaf for leaf in leaves if (not wanted or wanted.match(leaf.path)) and not unwanted.match(leaf.path)]


def path_within(path: str, only: str) -> str:
    """`path` from the object that `only` names. For a pattern, that is what comes before the slash before its `*`."""
    root = (only.partition("*")[0].rpartition("/")[0] if "*" in only else only).strip("/")
    depth = len([*prefixes(root)]) if root else 0
    return path[len([*prefixes(path)][depth - 1]) + 1 :] or path if depth else path


def _batches(nodes: Sequence[Node], item_sizes: Sequence[int]) -> Iterator[list[tuple[int, int, int]]]:
    """What fits the window at once, as an array's number and a range of its elements in C order."""
    batch: list[tuple[int, int, int]] = []
    room_bytes = WINDOW_BYTES
    for number, (node, item_bytes) in enumerate(zip(nodes, item_sizes, strict=True)):
        start, total = 0, prod(node["shape"]) if item_bytes else 0
        while start < total:
            if batch and room_bytes < item_bytes:
                yield batch
                batch, room_bytes = [], WINDOW_BYTES
            stop = min(total, start + max(1, room_bytes // item_bytes))
            batch.append((number, start, stop))
            room_bytes -= (stop - start) * item_bytes
            start = stop
    if batch:
        yield batch


def read_arrays(
    reader: CheckpointReader, nodes: Sequence[Node], item_sizes: Sequence[int]
) -> Iterator[tuple[int, Bytes]]:
    """The arrays' bytes in parts, each with its array's number. A part is valid until the next.

    `item_sizes` is the room that each array's elements count for. Equal ones cut two checkpoints alike.
    """
    buffer: Bytes = np.empty(0, np.uint8)
    for batch in _batches(nodes, item_sizes):
        needed_bytes = sum((stop - start) * nodes[number]["item_bytes"] + 16 for number, start, stop in batch)
        if needed_bytes > len(buffer):
            buffer = np.empty(max(needed_bytes, WINDOW_BYTES + (1 << 20)), np.uint8)
        parts, reads, end = [], [], 0
        for number, start, stop in batch:
            node = nodes[number]
            first = end = end + -end % 16
            for offset, shape in boxes_of_range(node["shape"], start, stop):
                at, end = end, end + prod(shape) * node["item_bytes"]
                memory = Memory(tuple(shape), node["item_bytes"], buffer[at:end])
                reads.append(ArrayRead(node["key"], node["domain"], list(offset), memory))
            parts.append((number, buffer[first:end]))
        reader.fill(reads)
        yield from parts
