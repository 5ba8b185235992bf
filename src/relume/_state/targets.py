"""Where each saved array goes: into live memory if that is safe, else into a new array."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from relume._format.document import FormatError
from relume._plan.boxes import intersect
from relume._state import registry
from relume._state.arrays import ArrayInfo, Ids, check_array
from relume._state.memory import Memory
from relume._state.nodes import ArrayNode, LargerError, UnsupportedError
from relume._state.shard import Shard
from relume._state.tracked import Tracked

_MOVED = "is a view of something else"
_Source = tuple[str, int]
"""A saved array's key and owner."""


class WantedRows(NamedTuple):
    """Rows by their global numbers."""

    ids: Ids
    total: int
    """How many the live array has."""
    shape: list[int]
    """Of the saved array."""
    may_move: bool
    source: Hashable
    """The identity of the array that holds the ids."""

    def numbers(self) -> np.ndarray:
        return self.ids.numbers(self.total)


class ArrayRead(NamedTuple):
    """A block of a saved array, or some of its rows, and the memory to fill with it."""

    key: str
    owner: int
    offset: list[int]
    memory: Memory
    rows: WantedRows | None = None


class Filled(NamedTuple):
    """A live array that is to be filled in place."""

    device: str
    low: int
    high: int
    """The addresses that it lies between."""
    first_read: int
    end_read: int
    is_broadcast: bool
    identity: Hashable
    source: _Source
    path: str
    is_strict: bool


_make: Any = tuple.__new__  # half the cost of calling a named tuple's class


@dataclass
class Layout:
    """How this job relates to the one that saved."""

    rank: int
    size: int
    saved_size: int
    held: dict[str, Any] = field(default_factory=dict)
    """The blocks that the saved rank of this number held, if the job's size is the same."""
    may_reshard: bool = True
    check_size: Callable[[ArrayNode], None] = lambda node: None
    """Refuses an array that is larger than the checkpoint, before memory is taken for it."""


class Targets:
    """The reads that fill a restore's arrays, and who has claimed which memory."""

    def __init__(self, layout: Layout, reserved: dict[Hashable, Any], tracked: Tracked) -> None:
        self.reads: list[ArrayRead] = []
        self.filled: list[Filled] = []
        self.must_redo = False
        self.warnings: list[str] = []
        self._layout = layout
        self._reserved = reserved
        self._tracked = tracked
        self._claims: dict[Hashable, Filled] = {}
        self._bound: dict[_Source, Any] = {}
        self._copies: dict[_Source, Any] = {}
        self._strict: set[_Source] = set()
        self._tied: set[_Source] = set()
        """The arrays that were made for a later place of theirs, before their first was reached."""

    def bind(self, node: ArrayNode, live: Any, path: str, is_strict: bool, new: Callable[[], Any]) -> Any:
        """The array that will hold `node`: `live`, or else what `new` gives."""
        source = self._source(node)
        is_strict = is_strict or registry.is_essential(live)
        if (node.get("same") or (source in self._tied and "alias" not in node)) and source in self._bound:
            if not is_strict:
                return self._bound[source]
            if self._bound[source] is not live and source not in self._reserved and source not in self._strict:
                self._reserved[source], self.must_redo = live, True  # its first place is to have this very array
        elif not is_strict and source in self._reserved:
            live, is_strict = self._reserved[source], True
        self._strict.update([source] * is_strict)
        target = self.describe(live, is_strict)
        fault = _misfit(node, target, live, is_strict)
        if target is not None and fault is None:
            if self._claim(target, node, source, path, is_strict):
                self._bound.setdefault(source, live)
                return live
        elif is_strict:
            raise (LargerError if grown(node, target) else UnsupportedError)(fault)
        elif fault == _MOVED and "part" in node and "view" not in node:
            self.warnings.append(
                f"{path} was a view of another part of an array than it is here, so it comes back as a copy. "
                "If the program writes through it, track its position instead."
            )
        return self._new(self._bound, node, new)

    def take_plain(self, node: ArrayNode, live: Any, path: str, is_strict: bool) -> bool:
        """A short way through `bind`, for a plain array that is saved as one of its form, and has no other claim."""
        handler = registry.handler_of(live)
        if not (handler.arrays and (plain := handler.arrays.plain(live)) and self._layout.may_reshard):
            return False
        form, address, memory = plain
        like, identity = form.node, (address, form.name)
        key, owner = source = node["key"], node.get("domain", self._layout.rank)
        if (
            node["shape"] != like["shape"]
            or node["dtype"] != like["dtype"]
            or node["item_bytes"] != like["item_bytes"]
            or node["library"] != like["library"]
            or "same" in node
            or "within" in node
            or identity in self._claims
            or (self._reserved and (identity in self._reserved or source in self._reserved))
            or (self._tied and source in self._tied)
        ):
            return False
        if is_strict := is_strict or handler.is_essential(live):
            self._strict.add(source)
        count, high = len(self.reads), address + form.size_bytes
        filled = self._claims[identity] = _make(
            Filled, (form.device, address, high, count, count + 1, False, identity, source, path, is_strict)
        )
        self.filled.append(filled)
        self._bound.setdefault(source, live)
        self.reads.append(_make(ArrayRead, (key, owner, form.origin, memory, None)))
        return True

    def copy(self, node: ArrayNode, new: Callable[[], Any], *, is_private: bool = False) -> Any:
        """An array for `node` that shares no memory with any live one, and if `is_private`, with no other at all."""
        return self._new({} if is_private else self._copies, node, new)

    def anew(self, node: ArrayNode, new: Callable[[], Any]) -> Any:
        """As `bind`, where the live array must be left alone."""
        if (live := self._reserved.get(self._source(node))) is not None:
            return self.bind(node, live, node["key"], True, new)
        return self._new(self._bound, node, new)

    def adopt(self, node: ArrayNode, view: Any, path: str) -> Any:
        """Fill a new view of memory that other arrays may share."""
        self.read(node, view, path)
        self._bound.setdefault(self._source(node), view)
        return view

    def is_bound(self, node: ArrayNode) -> bool:
        return self._source(node) in self._bound or self._source(node) in self._reserved

    def fits(self, node: ArrayNode, live: Any, is_strict: bool) -> bool:
        return _misfit(node, self.describe(live, False), live, is_strict) is None

    def _new(self, made: dict[_Source, Any], node: ArrayNode, new: Callable[[], Any]) -> Any:
        if (source := self._source(node)) not in made:
            check_array(node)
            self._layout.check_size({**node, "shape": node.get("within", node["shape"])})
            made[source] = new()
            self._tied.update([source] * ("same" in node and made is self._bound))
        return made[source]

    def _source(self, node: ArrayNode) -> _Source:
        return node["key"], node.get("domain", self._layout.rank)

    def describe(self, live: Any, is_strict: bool) -> ArrayInfo | None:
        try:
            return registry.describe(live)
        except UnsupportedError:
            if is_strict or getattr(live, "is_meta", False):
                raise
            return None

    def _claim(self, target: ArrayInfo, node: ArrayNode, source: _Source, path: str, is_strict: bool) -> bool:
        """Take live memory for one saved value. Two names for it may have held different values."""
        claim = self._claims.get(target.identity)
        if claim is not None:
            if claim.source == source:
                return True
            if is_strict and claim.is_strict:
                raise UnsupportedError(f"shares its memory with {claim.path} here, but did not in the checkpoint")
            if is_strict:
                self._reserved[target.identity] = source
                self.must_redo = True
            return is_strict
        if not is_strict and self._reserved.get(target.identity, source) != source:
            return False
        start, span, is_broadcast = len(self.reads), target.span or ("", 0, 0), "broadcast" in target.facts
        filled = Filled(*span, start, start, is_broadcast, target.identity, source, path, is_strict)
        self._claims[target.identity] = filled
        self._add_reads(target, node, source)
        self.filled.append(filled._replace(end_read=len(self.reads)))
        return True

    def claimant(self, live: Any) -> str | None:
        """The path under which a live array is being filled, if it is."""
        target = registry.try_describe(live)
        return self._claims[target.identity].path if target and target.identity in self._claims else None

    def read(self, node: ArrayNode, value: Any, path: str) -> None:
        """Fill a new array."""
        target = registry.describe(value)
        if target is None or (target.shape, target.item_bytes) != (node["shape"], node["item_bytes"]):
            raise FormatError(f"{path} has a dtype and an item size that do not match")
        for _, memory in target.blocks if "within" in node else ():
            memory.write(0, np.zeros(memory.size_bytes, np.uint8))
        self._add_reads(target, node, self._source(node))

    def _add_reads(self, target: ArrayInfo, node: ArrayNode, source: _Source) -> None:
        within = node.get("within")
        if target.ids is not None:
            ids, (offset, memory) = Ids(target.ids.blocks[0][1], target.ids.dtype), target.blocks[0]
            may_move = self._layout.may_reshard or bool(within)
            rows = WantedRows(ids, target.shape[0], within or target.shape, may_move, target.ids.identity)
            if len(rows.numbers()) and prod(rows.shape) * target.item_bytes:  # which checks them
                part = memory.part((offset, [memory.shape[0], *rows.shape[1:]]))
                self.reads.append(ArrayRead(*source, offset, part, rows))
            return
        if not self._layout.may_reshard and within is None:
            blocks = [[offset, list(memory.shape)] for offset, memory in target.blocks]
            before = self._layout.held.get(source[0], [[[0] * len(target.shape), target.shape]])
            if blocks != before:
                raise UnsupportedError(
                    f"is split differently: this rank held {before} (offset, shape) and now holds {blocks}. "
                    "reshard=False forbids that"
                )
        for offset, memory in target.blocks:
            if within is not None:
                if not (box := intersect((offset, memory.shape), ([0] * len(within), within))):
                    continue
                memory = memory.part(([0] * len(within), box[1]))
            if memory.size_bytes:
                self.reads.append(ArrayRead(source[0], source[1], offset, memory))

    def allocate(self, node: ArrayNode, live: Any) -> Any:
        """An unfilled array to take the place of `live`, split as that is, or as this rank's was."""
        layout, target, arrays = self._layout, self.describe(live, False), registry.arrays_for(node)
        if target is not None and target.mesh and target.shape == node["shape"]:
            return registry.arrays_for({"library": target.library}).allocate_like(live, node)
        sharded = node.get("sharded")
        if sharded == "shard" and len(layout.held.get(node["key"], ())) == 1:
            offset, shape = layout.held[node["key"]][0]
            layout.check_size({**node, "shape": shape})
            return Shard(arrays.allocate(node, shape, live, self._tracked), offset=offset, shape=node["shape"])
        if sharded and layout.size > 1:
            raise UnsupportedError(
                f"is sharded in the checkpoint ({_text(node)}), and there is no shard of that shape "
                "to fill here. Allocate this rank's part before resume()"
            )
        value = arrays.allocate(node, node["shape"], live, self._tracked)
        return Shard(value, offset=[0] * len(node["shape"]), shape=node["shape"]) if sharded == "shard" else value

    def overlapping(self) -> list[tuple[str, ArrayRead]]:
        """Reads whose live memory may overlap: filling one could overwrite another."""
        spans = [each[:3] for each in self.filled]
        suspects = {at for at, each in enumerate(self.filled) if each.is_broadcast}
        place, reach, farthest = "", 0, 0
        for at in sorted(range(len(spans)), key=spans.__getitem__):
            device, low, high = spans[at]
            if device == place and low < reach and low < high:
                suspects |= {at, farthest}
            if device != place or high > reach:
                place, reach, farthest = device, high, at
        return [(self.filled[at].path, read) for at in sorted(suspects) for read in self.reads_of(self.filled[at])]

    def reads_of(self, filled: Filled) -> list[ArrayRead]:
        return self.reads[filled.first_read : filled.end_read]


def grown(node: ArrayNode, target: ArrayInfo | None) -> ArrayNode | None:
    """`node` with the shape of `target`, if that is larger and otherwise alike."""
    shape = node["shape"]
    if target is None or target.shape == shape or (len(target.shape), target.dtype) != (len(shape), node["dtype"]):
        return None
    is_larger = all(here >= there for here, there in zip(target.shape, shape, strict=True))
    return {**node, "shape": target.shape, "within": shape} if is_larger else None


def _text(node: ArrayNode) -> str:
    return f"{node['dtype']}{node['shape']}"


def _misfit(node: ArrayNode, target: ArrayInfo | None, live: Any, is_strict: bool) -> str | None:
    if target is None:
        return f"is a {type(live).__name__} here, and an array of {_text(node)} in the checkpoint"
    if target.shape != node["shape"] or target.dtype != node["dtype"] or target.item_bytes != node["item_bytes"]:
        return f"is {target.dtype}{target.shape} here, and {_text(node)} in the checkpoint"
    if not target.is_fillable:
        return "is read-only, and can't be filled"
    if is_strict:
        return None
    if target.library != node["library"] or ("broadcast" in target.facts and "broadcast" not in node):
        return "is of another kind"
    # A view that lay elsewhere when saved is a first value, which the loop rebinds. What it shows must stay.
    return _MOVED if target.facts.get("part", node.get("part")) != node.get("part") else None
