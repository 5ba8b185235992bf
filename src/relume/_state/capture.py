"""The walk from live objects to trees and a list of arrays. It copies no array.

An object is written where the walk first meets it. If it is met again, that node gets a label, and the other places
refer to that. What lies too deep is put aside and written after the rest, so that no chain exhausts the stack.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from relume._format.manifest import ALL_RANKS, IDS
from relume._state import classes, overlaps, registry, values
from relume._state.arrays import ArrayInfo, Plain, array_node
from relume._state.fingerprints import OfAttributes
from relume._state.memory import finish_device_work
from relume._state.nodes import ABSENT, SHALLOW, ArrayNode, Node, UnknownTypeError, UnsupportedError, marked, type_of
from relume._state.origins import VARIABLES, Origins
from relume._state.paths import Patterns
from relume._state.registry import TypeHandler
from relume._state.shard import Shard
from relume._state.snapshot import Array, Snapshot
from relume._state.tracked import Tracked
from relume.errors import SaveError

IGNORED = {"type": "code", "text": "a value that was ignored", "own": True}


class Refusal(Exception):
    """A value that can't be saved, and its path. It becomes a `SaveError` once the walk has unwound."""

    def __init__(self, path: str, error: UnsupportedError, *, is_code: bool = False) -> None:
        super().__init__(f"cannot save {path}: it {error}")
        self.path, self.error, self.is_code = path, error, is_code


class Met:
    """An object that the walk has met."""

    __slots__ = ("label", "node", "path", "value")

    def __init__(self, value: Any, path: str) -> None:
        self.value, self.path = value, path
        self.node: Node = ABSENT
        self.label: str | None = None
        """Only once something else refers to it."""


class Capture:
    """One walk over the tracked objects. Each value goes to its handler, which comes back for what lies inside."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        rank: int,
        ranks_by_torch_rank: Mapping[int, int],
        is_last_in_loop: Callable[[], bool] = bool,
        origins: Origins | None = None,
    ) -> None:
        self.is_last_in_loop = is_last_in_loop
        """Whether the loop's body ends with this save. A resume skips whatever follows it."""
        self.origins = origins
        self.tracked = Tracked(objects, origins)
        self.snapshot = Snapshot()
        self.ignored: Patterns | None = None
        """The paths that are to start afresh, if there are any."""
        self.refusal: Refusal | None = None
        """What has failed it, if anything has."""
        self.name = ""
        """The tracked name under way."""
        self._rank = rank
        self._ranks = ranks_by_torch_rank
        self.arrays: dict[Hashable, tuple[Array, Any]] = {}
        """Each distinct array and its live value, by its memory."""
        self.met: dict[int, Met] = {}
        """By `id`, the objects outside any `state_dict`."""
        self.outer: dict[int, tuple[str, Any]] = {}
        """The same for arrays and code, each with its first path."""
        self.is_beside_state = False
        """Whether the script's own objects are only named. What the run has changed in them is written apart."""
        self.made: list[Met] = []
        """The objects with a `state_dict` that the run has made, and whose attributes are to be written too."""
        self.is_in_made = False
        self._scope = self.met
        self._ids: dict[Hashable, Array] = {}
        self._keys: set[str] = set()
        self._spans: list[overlaps.Span] = []
        self._groups: dict[tuple[int, ...], list[int] | None] = {}
        self._depth = 0
        self._deep: list[tuple[Met, TypeHandler, dict[int, Met]]] = []
        self._shared: dict[str, Met] = {}

    def run(self, beside: Callable[[Capture], object] = id) -> Snapshot:
        """`beside` adds what lies beside the tracked objects."""
        finish_device_work()  # the walk reads gradients, and a state_dict() may read anything
        for name, value in reversed(self.tracked.objects.items()):  # each is written under its own name
            if registry.handler_of(value).has_identity and not self.is_ignored(name):
                self.met[id(value)] = Met(value, name)
        for name, value in self.tracked.objects.items():
            met = self.met.get(id(value))
            if met is not None and met.path == name:
                self.add_tree(name, partial(self._define, met, registry.handler_of(value)))
            else:
                self.add_tree(name, partial(self.encode, value, name))
        beside(self)
        return self.finish()

    def is_ignored(self, path: str) -> bool:
        return bool(self.ignored and self.ignored.match(path))

    def add_tree(self, name: str, make: Callable[[], Node]) -> None:
        self.name, self._deep = name, []
        try:
            node = make()
            self._take_up()
        except Refusal as refusal:
            self.refusal = refusal
            raise SaveError(str(refusal)) from refusal.error.__cause__
        deep = [each.node for each, _, _ in self._deep]
        self.snapshot.trees[name] = {"type": "graph", "value": node, "deep": deep} if deep else node

    def _take_up(self) -> None:
        """Write what has been put aside."""
        for met, handler, scope in self._deep:
            if met.node is ABSENT:
                self._scope = scope
                self._define(met, handler)
        self._scope = self.met

    def finish(self) -> Snapshot:
        """Label the nodes that others refer to, and note which arrays share memory."""
        lists = {}
        for label, met in self._shared.items():
            if type(met.node) is list:
                lists[id(met.node)] = label
            elif type(met.node) is dict:
                met.node["label"] = label
        waiting: list[Any] = [self.snapshot.trees] if lists else []
        while waiting:  # a bare list has no room for a label
            holder = waiting.pop()
            for key, each in holder.items() if type(holder) is dict else enumerate(holder):
                if type(each) is list and id(each) in lists:
                    holder[key] = marked(each, {"label": lists[id(each)]})
                waiting += (each,) if type(each) in (dict, list) else ()
        if self.outer and self._spans:
            overlaps.note_views(self._spans, self.outer)
        return self.snapshot

    def encode(self, value: Any, path: str) -> Node:
        """The node of any value."""
        if self.ignored and self.ignored.match(path):
            return dict(IGNORED)
        if type(value) in values.JSON_TYPES:
            return values.encode(value)
        handler = registry.handler_of(value)
        if self.is_beside_state and (own := self._own(value, handler)):
            return own
        if handler.has_identity and not (type(value) is tuple and values.JSON_TYPES.issuperset(map(type, value))):
            return self.once(handler, value, path)
        return self.plainly(handler, value, path)

    def once(self, handler: TypeHandler, value: Any, path: str) -> Node:
        """The object's node if it is new to the walk, and else a reference to that."""
        scope = self.met if handler.is_given else self._scope
        if (met := scope.get(id(value))) is None:
            met = scope[id(value)] = Met(value, path)
            if handler.is_given and self.origins and not self.origins.of(value):
                handler = self._handler_of_made(handler, met)
            if self._depth < SHALLOW:
                met.node = self.plainly(handler, value, path)
                return met.node
            met.path = f"{self.name}/(deep {len(self._deep)})"
            self._deep.append((met, handler, self._scope))
        if met.label is None:
            met.label = met.path
            while self._shared.setdefault(met.label, met) is not met:  # an object's state has that object's path
                met.label += "'"
        return {"type": "ref", "to": met.label}

    def _handler_of_made(self, handler: TypeHandler, met: Met) -> TypeHandler:
        value, origins = met.value, self.origins
        if self.is_beside_state:
            if registry.can_remake(value):
                return registry.named("made")
            raise Refusal(met.path, UnsupportedError(f"is a {type(value).__name__}, which only the script can make"))
        # What wraps one of the script's modules is likely to be wrapped again at each start.
        if origins and not self.is_in_state_dict and registry.can_remake(value):
            self.made += [met] * (not any(map(origins.of, classes.submodules(value))))
        return handler

    def _define(self, met: Met, handler: TypeHandler) -> Node:
        met.node = self.plainly(handler, met.value, met.path)
        return met.node

    def plainly(self, handler: TypeHandler, value: Any, path: str) -> Node:
        """Its handler's node, with its origin wherever that is not its path."""
        self._depth += 1
        try:
            node = handler.capture(self, value, path)
        except UnsupportedError as error:
            raise Refusal(path, error, is_code=handler.is_code) from None
        except Refusal as refusal:
            raise _blamed(refusal, value, handler, path) from None
        finally:
            self._depth -= 1
        if self._scope is not self.met:
            return node
        if handler.arrays or handler.is_code:
            self.outer.setdefault(id(value), (path, value))
        if (origins := self.origins) is None:
            return node
        if (entry := origins.by_id.get(id(value))) is not None and entry.get() is not value:
            entry = None
        elif entry is not None and entry.first is None and entry.label == path:  # as most of a large state are
            return node
        there = entry if entry is not None and entry.label == path else origins.by_path.get(path)
        if entry is None and (there is None or there.is_gone or type(node) not in (dict, list)):
            return node
        if entry is not None and entry.first is not None and not (handler.is_immutable or handler.is_given):
            entry.is_watched = True
            if type(first := entry.first) is OfAttributes and type_of(node) == "fields":
                node.update({"deleted": sorted(names)} if (names := first.names - node["fields"].keys()) else {})
        if entry is there or (type(node) is dict and ("origin" in node or node["type"] == "ref")):
            return node
        if type(node) is list:
            return marked(node, {"origin": entry and entry.label})
        node["origin"] = entry and entry.label  # an array's node is still to be filled in, so it must stay itself
        return node

    def _own(self, value: Any, handler: TypeHandler) -> Node:
        entry = self.origins and self.origins.of(value)
        if not entry or self.has_met(value) or (self.is_in_made and handler.is_given):
            return None
        if not (entry.is_beside or entry.label.startswith(VARIABLES) or handler.is_given or handler.is_code):
            return None  # it was state once, and a later job may have let go of it before it rolls back to this
        entry.is_watched |= entry.first is not None and not (handler.is_immutable or handler.is_given)
        entry.keep()
        return {"type": "code", "text": f"the script's own {type(value).__name__}", "origin": entry.label}

    def has_met(self, value: Any) -> bool:
        if id(value) in self.met or id(value) in self.outer:
            return True
        info = registry.try_describe(value)
        return info is not None and info.identity in self.arrays and self.arrays[info.identity][1] is value

    @property
    def is_in_state_dict(self) -> bool:
        return self._scope is not self.met

    def apart(self, encode: Callable[..., Node], *arguments: Any) -> Node:
        """Encode what an object gives of itself. It gets new containers back, so those are tied only to each other."""
        outer, self._scope, self.is_beside_state = (self._scope, self.is_beside_state), {}, False
        try:
            return encode(*arguments)
        finally:
            self._scope, self.is_beside_state = outer

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block raises a `Refusal`, the snapshot is as it was before."""
        parts: list[Any] = [self.met, self.arrays, self.outer, self._ids, self.snapshot.arrays, self._deep, self.made]
        parts.append(self._spans)
        lengths, scope = [*map(len, parts)], self._scope
        try:
            yield
            if not self._depth:
                self._take_up()
        except Refusal:
            self._scope = scope
            for each, length in zip(parts, lengths, strict=True):
                while len(each) > length:
                    each.popitem() if type(each) is dict else each.pop()
            raise

    def group_ranks(self, torch_ranks: Sequence[int]) -> list[int] | None:
        """Those ranks in the Checkpointer's group, in order; None if any of them is outside it."""
        key = tuple(torch_ranks)
        if key not in self._groups:
            inside = all(rank in self._ranks for rank in key)
            self._groups[key] = sorted(self._ranks[rank] for rank in key) if inside else None
        return self._groups[key]

    def array(
        self, value: Any, path: str, replicas: list[int] | None = None, plain: Plain | None = None
    ) -> tuple[ArrayNode, Array]:
        """Add an array. `replicas` are the ranks that hold the same bits by contract; `plain` saves asking again."""
        if plain := plain or registry.plain(value):
            form, address, memory = plain
            if (identity := (address, form.name)) not in self.arrays and path not in self._keys:
                node = form.node.copy()
                node["key"] = path
                array = Array(path, self.name, [(form.origin, memory)], node)
                self._spans.append((address, address + form.size_bytes, array, value))
                return node, self._add(array, identity, value, replicas)
        try:
            live = registry.describe(value)
            if live is None:
                raise UnsupportedError("is not an array")
            node = array_node("", live.library, live.dtype, live.item_bytes, live.shape) | live.facts
            if (known := self.arrays.get(live.identity)) is None:
                return node, self._new_array(live, node, value, path, replicas)
        except UnsupportedError as error:
            raise Refusal(path, error) from None
        array, first = known
        node["key"] = array.key
        if array.owner is not None:
            node["domain"] = array.owner
        if first is value:
            node["same"] = True
        elif self._scope is self.met:
            node["alias"] = self.outer.get(id(value), (path,))[0]
        array.nodes.append(node)
        return node, array

    def _new_array(self, live: ArrayInfo, node: ArrayNode, value: Any, path: str, replicas: list[int] | None) -> Array:
        while path in self._keys:
            path += "'"
        node["key"] = path
        array = Array(path, self.name, live.blocks, node)
        if live.ids is not None:
            array.ids = self._ids_of(live.ids, path)
        elif "sharded" in live.facts:
            array.held = [(offset, memory.shape) for offset, memory in live.blocks]
        if isinstance(value, Shard):
            self.tracked.declare(value)
        elif live.span and not live.mesh and live.span[1] < live.span[2]:
            self._spans.append((live.span[1], live.span[2], array, value))
        if live.is_job_wide:
            array.owner = node["domain"] = ALL_RANKS
        elif live.mesh:
            holders, replicas = map(self.group_ranks, live.mesh)
            if holders is not None:
                array.owner = node["domain"] = holders[0]
            elif len(live.mesh[1]) < len(live.mesh[0]):
                raise UnsupportedError(
                    "is sharded over ranks outside this Checkpointer's group; pass a group= that holds them all"
                )
            else:
                replicas = None
        return self._add(array, live.identity, value, replicas)

    def _ids_of(self, ids: ArrayInfo, path: str) -> Array:
        """An array that no tree refers to. It counts as frozen, so checkpoints share it while it is unchanged."""
        if ids.identity not in self._ids:
            node = array_node(f"{IDS}{path}", "numpy", ids.dtype, ids.item_bytes, ids.shape)
            array = self._ids[ids.identity] = Array(node["key"], IDS, ids.blocks, node)
            array.is_frozen = True
            self.snapshot.arrays.append(array)
        return self._ids[ids.identity]

    def _add(self, array: Array, identity: Hashable, value: Any, replicas: list[int] | None) -> Array:
        if replicas:
            if array.owner is None:
                array.owner = array.nodes[0]["domain"] = replicas[0]
            # A group has one list. `is_frozen` would not do here: the ranks' optimizers may step different layers.
            kind = id(replicas), getattr(value, "requires_grad", False)
            array.holders, array.turn = replicas, (replicas.index(self._rank), len(replicas), kind)
        self._keys.add(array.key)
        self.arrays[identity] = array, value
        self.snapshot.arrays.append(array)
        return array


def _blamed(refusal: Refusal, value: Any, handler: TypeHandler, path: str) -> Refusal:
    """A user knows a library's object, and not the pointer inside it."""
    error, kind = refusal.error, type(value)
    is_object = not handler.types and not handler.is_given and kind not in classes.NAMESPACES
    is_object &= refusal.path != path
    if not isinstance(error, UnknownTypeError) or not is_object or not classes.is_library(kind.__module__):
        return refusal
    why = error.why if error.why.startswith("holds a ") else f"holds a {error.kind.__name__} that can't be saved"
    return Refusal(path, UnknownTypeError(kind, why))
