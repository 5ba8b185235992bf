"""The walk from a tree to live objects.

Binding changes nothing. It lists the memory to fill, the changes to make once that is done, and the
ways in which the objects do not fit.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from relume._format.document import FormatError
from relume._format.manifest import MOST_DEPTH
from relume._state import generators, reducers, values
from relume._state.arrays import Node, UnsupportedError, allocate, check_array, is_torch
from relume._state.handlers import python as containers
from relume._state.handlers import stateful
from relume._state.handlers.python import join
from relume._state.memory import finish_device_work
from relume._state.shard import Shard
from relume._state.targets import Layout, Targets
from relume._state.tracked import Tracked, is_module, is_optimizer
from relume._state.tree import arrays_in
from relume._state.values import ABSENT

DIRECT, CONTAINER, STATE = range(3)
"""Where a value lies: tracked by name, in a container, or in what a `state_dict()` returned."""


@dataclass
class Memo:
    """What one round of binding learns for the next."""

    reserved: dict[Hashable, Hashable] = field(default_factory=dict)
    fetched: dict[tuple[str, int], Any] = field(default_factory=dict)


class RestorePlan:
    def __init__(
        self, tracked: Tracked, layout: Layout, rules: reducers.Reducers, memo: Memo, *, is_training: bool
    ) -> None:
        self.tracked = tracked
        self.layout = layout
        self.is_training = is_training
        """Whether gradients and DDP's buckets are restored too."""
        self.targets = Targets(layout, memo.reserved, tracked.accelerator)
        self.early = Targets(dataclasses.replace(layout, may_reshard=True), {}, tracked.accelerator)
        """Arrays to read first, since binding needs their values."""
        self.actions: list[Callable[[], object]] = []
        self.joint_actions: list[Callable[[], object]] = []
        """Changes that use the job's own group, so that every rank must be known to get there."""
        self.problems: list[str] = []
        self.unclaimed: list[str] = []
        """Saved paths with no live object on this rank. Another rank may have it."""
        self.warnings: list[str] = []
        self.new_array: Callable[[Node], Any] | None = None
        self.torch_ranks: frozenset[int] = frozenset()
        self._rules = rules
        self._memo = memo
        self._taken: set[int] = set()
        self._named = set(map(id, tracked.objects.values()))
        self._values: dict[str, Any] = dict(tracked.objects)
        """What each path outside a `state_dict` is to have."""
        self._classes: dict[tuple[Any, ...], type | None] = {}
        self._is_detached = False
        self._depth = 0

    def bind(self, node: Any, live: Any, path: str, place: int) -> Any:
        """The value that `path` is to have: `live` itself, wherever it can be restored in place."""
        kind = type(node)
        if kind is not dict and kind is not list:
            return node
        self._depth += 1
        try:
            if self._depth > MOST_DEPTH + 8:
                raise FormatError("its values are nested too deeply")
            if kind is list:
                node = {"type": "list", "items": node}
            tied = self._values.get(node.get("tie"), ABSENT)
            if tied is not ABSENT and (place == CONTAINER or tied is live):
                return tied
            method = _METHODS.get(node["type"])
            value = values.decode(node, live) if method is None else method(self, node, live, path, place)
            if place != STATE:
                self._values.setdefault(node.get("tie", path), value)
            return value
        except UnsupportedError as error:
            self.problems.append(f"{path} {error}")
            return live
        finally:
            self._depth -= 1

    def bind_tracked(self, name: str, node: Any) -> None:
        live = self.tracked.objects[name]
        count = len(self.problems)
        if self.bind(node, live, name, DIRECT) is not live and len(self.problems) == count and not self.early.reads:
            self.problems.append(f"{name} is a {type(live).__name__} here, and {_kind(node)} in the checkpoint")
        self.actions.append(finish_device_work)  # the job's other streams know nothing of what its actions queue

    def detach(self, node: Any, path: str) -> Any:
        """A node's value on its own, with shards joined. `ABSENT` until its arrays have been read."""
        for array in arrays_in(node, skip=("gradient", "buffers")):
            source = array["key"], array.get("domain", self.layout.rank)
            if source not in self._memo.fetched:
                check_array(array)
                self.layout.check_size(array)
                self._memo.fetched[source] = allocate(array, array["shape"], "cpu")
                self.early.read(array, self._memo.fetched[source], path)
        if self.early.reads:
            return ABSENT
        was_detached, self._is_detached = self._is_detached, True
        try:
            return self.bind(node, ABSENT, path, STATE)
        finally:
            self._is_detached = was_detached

    def _array(self, node: Node, live: Any, path: str, place: int) -> Any:
        if self._is_detached:
            return self._memo.fetched[node["key"], node.get("domain", self.layout.rank)]
        value = self.targets.bind(node, live, path, place == DIRECT, self.new_array)
        if isinstance(value, Shard):
            self.tracked.declare(value)
        elif self.is_training and getattr(value, "requires_grad", False) and value.is_leaf:
            self.actions.append(partial(setattr, value, "grad", None))
        return value

    def _reuse(self, live: Any, kind: type, place: int) -> bool:
        """Whether a live container is refilled. One that two names share is, for the first alone."""
        if type(live) is not kind or place == STATE or id(live) in self._taken:
            return False
        if place == CONTAINER and id(live) in self._named:
            return False
        self._taken.add(id(live))
        return True

    def _items(self, nodes: list[Any], live: Any, path: str, place: int) -> list[Any]:
        present = list(live) if isinstance(live, (list, tuple, deque)) else []
        present += [ABSENT] * (len(nodes) - len(present))
        for index in range(len(nodes), len(present)):
            self._check_droppable(present[index], join(path, index))
        return [
            self.bind(node, item, join(path, index), place) if type(node) in (dict, list) else node
            for index, (node, item) in enumerate(zip(nodes, present, strict=False))
        ]

    def _check_droppable(self, live: Any, path: str, depth: int = 0) -> None:
        if isinstance(live, Shard) or is_module(live) or is_optimizer(live) or is_torch(live, "nn", "Parameter"):
            self.problems.append(f"{path} is not in the checkpoint")
        elif depth < MOST_DEPTH:
            for key, item in containers.entries(live) or ():
                self._check_droppable(item, join(path, key), depth + 1)

    def _list(self, node: Node, live: Any, path: str, place: int) -> Any:
        items = self._items(node["items"], live, path, place or CONTAINER)
        if not self._reuse(live, list, place):
            return items
        self.actions.append(partial(live.__setitem__, slice(None), items))
        return live

    def _tuple(self, node: Node, live: Any, path: str, place: int) -> Any:
        items = self._items(node["items"], live, path, place)
        if "class" not in node:
            kind: Any = tuple
        else:
            kind = self._class(node, live, tuple, containers.is_namedtuple) or tuple
        if type(live) is kind and len(live) == len(items) and all(a is b for a, b in zip(live, items, strict=True)):
            return live
        if kind is not tuple and len(items) != len(kind._fields):
            raise UnsupportedError(f"had {len(items)} fields in the checkpoint, and has {len(kind._fields)} here")
        return tuple.__new__(kind, items)

    def _collection(self, node: Node, live: Any, path: str, place: int) -> Any:
        kind = containers.SEQUENCES[node["type"]]
        items = self._items(node["items"], live, path, place or CONTAINER)
        if kind is deque and place != DIRECT and getattr(live, "maxlen", ABSENT) != node["maxlen"]:
            live = ABSENT
        if kind is frozenset or not self._reuse(live, kind, place):
            return deque(items, node["maxlen"]) if kind is deque else kind(items)
        if kind is deque and live.maxlen != node["maxlen"]:
            raise UnsupportedError(f"has maxlen {live.maxlen} here, and {node['maxlen']} in the checkpoint")
        self.actions += live.clear, partial(live.extend if kind is deque else live.update, items)
        return live

    def _dict(self, node: Node, live: Any, path: str, place: int) -> Any:
        present = live if isinstance(live, dict) else {}
        inner = place or CONTAINER
        optional = set(node.get("partial", ()))
        items = {}
        for index, (key, child) in enumerate(zip(node["keys"], node["values"], strict=True)):
            if type(key) is not str:
                key = self.bind(key, ABSENT, path, STATE)
            if optional and index in optional and key not in present and not self._is_detached:
                self.unclaimed.append(join(path, key))
            else:
                items[key] = self.bind(child, present.get(key, ABSENT), join(path, key), inner)
        for key in present.keys() - items.keys():
            self._check_droppable(present[key], join(path, key))
        kind = containers.MAPPINGS[node["kind"]]
        if place == DIRECT and type(live) in containers.MAPPINGS.values():
            kind = type(live)
        if self._reuse(live, kind, place):
            self.actions += live.clear, partial(live.update, items)
            return live
        if kind is defaultdict:
            factory = getattr(live, "default_factory", None) or containers.FACTORIES.get(node["factory"])
            if factory is None and node["factory"] and not self._is_detached:
                raise UnsupportedError("was a defaultdict with a factory of its own; create it before resume()")
            return defaultdict(factory, items)
        made = kind(items)
        if hasattr(live, "_metadata") and type(live) is kind:  # torch's modules look for their versions there
            vars(made).update(vars(live))
        return made

    def _class(self, node: Node, live: Any, base: type, is_fit: Callable[[type], bool]) -> type | None:
        key = (*node["class"], type(live), base, self._is_detached)
        if key not in self._classes:  # a search visits every class of the program
            try:
                self._classes[key] = values.find_class(node, live, base, is_fit)
            except UnsupportedError:
                if not self._is_detached:  # a reader need not have the program's classes
                    raise
                self._classes[key] = None
        return self._classes[key]

    def _fields(self, node: Node, live: Any, path: str, place: int) -> Any:
        kind = self._class(node, live, object, containers.has_fields)
        present = containers.fields(live) if type(live) is kind else {}
        items = {
            name: self.bind(child, present.get(name, ABSENT), join(path, name), place or CONTAINER)
            for name, child in node["fields"].items()
        }
        if kind is None:
            return items
        declared = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        if lacking := [name for name in declared if name in present and name not in items]:
            raise UnsupportedError(f"has fields that the checkpoint lacks: {', '.join(lacking)}")
        if any(name.startswith("__") and name.endswith("__") for name in items):
            raise FormatError("an object has a field with a reserved name")

        def fill(target: Any) -> Any:
            for name in present.keys() - items.keys() if target is live else ():
                object.__delattr__(target, name)
            for name, item in items.items():
                object.__setattr__(target, name, item)
            return target

        if not self._reuse(live, kind, place):
            return fill(kind() if kind in containers.NAMESPACES else object.__new__(kind))
        self.actions.append(partial(fill, live))
        return live

    def _generator(self, node: Node, live: Any, path: str, place: int) -> Any:
        kind = node["kind"]
        if generators.kind_of(live) != kind or (place != STATE and not self._reuse(live, type(live), place)):
            live = generators.create(kind)
        if self._is_detached:
            generators.restore(live, node)
        elif self.layout.rank >= self.layout.saved_size and (self.layout.saved_size == 1 or "own" in node):
            self.actions.append(partial(generators.reseed, live, kind, node["state"], self.layout.rank))
        else:
            self.actions.append(partial(generators.restore, live, node))
        return live

    def _each(self, node: Node, live: Any, path: str, place: int) -> Any:
        by_rank = sorted((rank, at) for at, ranks in enumerate(node["ranks"]) for rank in ranks)
        variants = node["values"]
        rule = self._rules.find(path)
        if rule is None and not self._is_detached and all(_kind(each) == "a generator" for each in variants):
            mine = dict(by_rank).get(self.layout.rank, by_rank[0][1])
            return self.bind(variants[mine] | {"own": True}, live, path, place)
        if rule is reducers.first:
            return self.bind(variants[by_rank[0][1]], live, path, place)
        if rule is None:
            ranks = " and ".join(str(ranks[0]) for ranks in node["ranks"][:2])
            raise UnsupportedError(
                f"differs between the saved ranks ({ranks}), so there is no one value for another layout. Settle it "
                f'with reduce={{"{path}": max}} (or min, sum, "mean", "first", or a function of the list of all '
                "ranks' values), wrap it in relume.Shard if it is a part of one array, or leave it out with skip="
            )
        found = [self.detach(each, path) for each in variants]
        if self.early.reads:
            return live
        if live is ABSENT and self.new_array and not self._is_detached and _kind(variants[0]) == "an array":
            made = self.new_array(variants[0])  # fresh optimizer state is split as its parameter is
            live = ABSENT if made is None else made
        value = rule([found[at] for _, at in by_rank])
        if isinstance(live, Shard):
            self.assign(reducers.local_part(value, live), live.local, path)
            return live
        return self.assign(reducers.local_part(value, live), live, path)

    def assign(self, value: Any, live: Any, path: str) -> Any:
        """Put a value that is already in memory in the place of `live`."""
        if self._is_detached or live is ABSENT:
            return value
        return stateful.assign(self, value, live, path)

    def _long_bytes(self, node: Node, live: Any, path: str, place: int) -> Any:
        found = self.detach(node["array"], path)
        return b"" if found is ABSENT else found.tobytes()

    def _object(self, node: Node, live: Any, path: str, place: int) -> Any:
        if node["type"] == "stateful":
            if self._is_detached:
                return self.bind(node["state"], ABSENT, path, STATE)
            return stateful.bind_stateful(self, node, live, path)
        from relume._state.handlers.torch import gradients, modules, optimizers

        if node["type"] == "sparse":
            return gradients.bind_sparse(self, node, live, path, self._is_detached)
        if node["type"] == "graded":
            if self._is_detached or not self.is_training:
                return self.bind(node["value"], live, path, place)
            return gradients.bind_graded(self, node, live, path, place)
        if self._is_detached:
            return (modules.detach_module if node["type"] == "module" else optimizers.detach_optimizer)(
                self, node, path
            )
        if node["type"] == "module" and is_module(live):
            return self.tracked.view(live).bind(self, node, path)
        if node["type"] == "optimizer" and is_optimizer(live):
            return optimizers.bind_optimizer(self, node, live, path)
        here = "missing" if live is ABSENT else f"a {type(live).__name__}"
        raise UnsupportedError(f"is {here} here, and {_kind(node)} in the checkpoint")


_METHODS: dict[str, Callable[[RestorePlan, Node, Any, str, int], Any]] = {
    "array": RestorePlan._array,
    "list": RestorePlan._list,
    "tuple": RestorePlan._tuple,
    "dict": RestorePlan._dict,
    "fields": RestorePlan._fields,
    "generator": RestorePlan._generator,
    "each": RestorePlan._each,
    "long bytes": RestorePlan._long_bytes,
    **dict.fromkeys(("set", "frozenset", "deque"), RestorePlan._collection),
    **dict.fromkeys(("stateful", "module", "optimizer", "graded", "sparse"), RestorePlan._object),
}


def _kind(node: Any) -> str:
    name = node["type"] if type(node) is dict else type(node).__name__
    return f"a {node['class'][1]}" if name == "fields" else f"an {name}" if name[0] in "aeiou" else f"a {name}"
