"""Lists, tuples, sets, dicts, dataclasses and namespaces."""

from __future__ import annotations

import argparse
import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

from relume._format.document import FormatError, dumps
from relume._state import registry, values
from relume._state.capture import Capture
from relume._state.nodes import ABSENT, DictNode, FieldsNode, Node, SequenceNode, UnsupportedError, join, type_of
from relume._state.restore_plan import CONTAINER, DIRECT, STATE, RestorePlan

_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (int, float, list, dict, set, str, deque, Counter)}
_NAMESPACES = (SimpleNamespace, argparse.Namespace)


def _capture_items(capture: Capture, items: Iterable[Any], path: str) -> list[Node]:
    return [
        values.encode(item) if type(item) in values.JSON_TYPES else capture.encode(item, join(path, index))
        for index, item in enumerate(items)
    ]


def _capture_key(capture: Capture, key: Any, path: str) -> Node:
    if type(key) in values.JSON_TYPES or type(key) is bytes:
        return values.encode(key)
    count = len(capture.snapshot.arrays)
    node = capture.untied(capture.encode, key, f"a key in {path}")
    if len(capture.snapshot.arrays) != count or type_of(node) in ("array", "graded", "stateful", "module", "optimizer"):
        raise UnsupportedError(f"has a {type(key).__name__} as a key; use a name or a number")
    return node


def _plan_items(plan: RestorePlan, nodes: list[Node], live: Any, path: str, place: int) -> list[Any]:
    present = list(live) if isinstance(live, (list, tuple, deque)) else []
    present += [ABSENT] * (len(nodes) - len(present))
    for index in range(len(nodes), len(present)):
        plan.check_droppable(present[index], join(path, index))
    return [
        plan.bind(node, item, join(path, index), place) if type(node) in (dict, list) else node
        for index, (node, item) in enumerate(zip(nodes, present, strict=False))
    ]


class _Refillable(registry.TypeHandler):
    """A container that a restore empties and fills again."""

    def assign(self, plan: RestorePlan, value: Any, live: Any) -> Any:
        return self._refill(plan, live, value) if type(live) is type(value) else value

    def _refill(self, plan: RestorePlan, live: Any, items: Any) -> Any:
        plan.actions += live.clear, partial(getattr(live, "extend", None) or live.update, items)
        return live


class ListHandler(_Refillable):
    """Lists and deques."""

    types = (list, deque)
    names = ("list", "deque")

    def entries(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return enumerate(value)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        items = _capture_items(capture, value, path)
        node = items if type(value) is list else {"type": "deque", "items": items, "maxlen": value.maxlen}
        return capture.tied(node, value, path)

    def plan_restore(self, plan: RestorePlan, node: SequenceNode, live: Any, path: str, place: int) -> Any:
        items = _plan_items(plan, node["items"], live, path, place or CONTAINER)
        if node["type"] == "list":
            return self._refill(plan, live, items) if plan.refills(live, list, place) else items
        is_alike = getattr(live, "maxlen", ABSENT) == node["maxlen"]
        if not ((is_alike or place == DIRECT) and plan.refills(live, deque, place)):
            return deque(items, node["maxlen"])
        if not is_alike:
            raise UnsupportedError(f"has maxlen {live.maxlen} here, and {node['maxlen']} in the checkpoint")
        return self._refill(plan, live, items)


class SetHandler(_Refillable):
    """Sets, frozen or not."""

    def __init__(self, kind: type) -> None:
        self._kind, self.types, self.names, self.is_immutable = kind, (kind,), (kind.__name__,), kind is frozenset

    def assign(self, plan: RestorePlan, value: Any, live: Any) -> Any:
        return value if self.is_immutable else super().assign(plan, value, live)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        # In one order, so that equal sets are equal on every rank.
        items = sorted((_capture_key(capture, item, path) for item in value), key=dumps)
        node = {"type": self._kind.__name__, "items": items}
        return node if self.is_immutable else capture.tied(node, value, path)

    def plan_restore(self, plan: RestorePlan, node: SequenceNode, live: Any, path: str, place: int) -> Any:
        items = _plan_items(plan, node["items"], live, path, place or CONTAINER)
        is_refilled = not self.is_immutable and plan.refills(live, set, place)
        return self._refill(plan, live, items) if is_refilled else self._kind(items)


def _is_namedtuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


class TupleHandler(registry.TypeHandler):
    """Tuples, named or not."""

    types = (tuple,)
    names = ("tuple",)
    is_immutable = True

    def matches(self, value: Any) -> bool:
        return _is_namedtuple(type(value))

    def entries(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return enumerate(value)

    def capture(self, capture: Capture, value: Any, path: str) -> SequenceNode:
        node: SequenceNode = {"type": "tuple", "items": _capture_items(capture, value, path)}
        return node if type(value) is tuple else node | {"class": values.class_name(type(value))}

    def plan_restore(self, plan: RestorePlan, node: SequenceNode, live: Any, path: str, place: int) -> Any:
        items = _plan_items(plan, node["items"], live, path, place)
        kind: Any = ("class" in node and plan.find_class(node, live, tuple, _is_namedtuple)) or tuple
        if type(live) is kind and len(live) == len(items) and all(a is b for a, b in zip(live, items, strict=True)):
            return live
        if kind is not tuple and len(items) != len(kind._fields):
            raise UnsupportedError(f"had {len(items)} fields in the checkpoint, and has {len(kind._fields)} here")
        return tuple.__new__(kind, items)


class DictHandler(_Refillable):
    """Dicts, and the standard library's kinds of them."""

    types = tuple(_MAPPINGS.values())
    names = ("dict",)

    def entries(self, value: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
        return value.items()

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        node: DictNode = {
            "type": "dict",
            "kind": type(value).__name__,
            "keys": [_capture_key(capture, key, path) for key in value],
            "values": [capture.encode(item, join(path, key)) for key, item in value.items()],
        }
        if isinstance(value, defaultdict):
            known = [name for name, kind in _FACTORIES.items() if kind is value.default_factory]
            node["factory"] = known[0] if known else "other" if value.default_factory else None
        return capture.tied(node, value, path)

    def plan_restore(self, plan: RestorePlan, node: DictNode, live: Any, path: str, place: int) -> Any:
        present = live if isinstance(live, dict) else {}
        inner = place or CONTAINER
        optional = set(node.get("partial", ()))
        items = {}
        for index, (key, child) in enumerate(zip(node["keys"], node["values"], strict=True)):
            if type(key) is not str:
                key = plan.bind(key, ABSENT, path, STATE)
            if optional and index in optional and key not in present and not plan.is_detached:
                plan.unclaimed.append(join(path, key))
            else:
                items[key] = plan.bind(child, present.get(key, ABSENT), join(path, key), inner)
        for key in present.keys() - items.keys():
            plan.check_droppable(present[key], join(path, key))
        kind = type(live) if place == DIRECT and type(live) in self.types else _MAPPINGS[node["kind"]]
        if plan.refills(live, kind, place):
            return self._refill(plan, live, items)
        if kind is defaultdict:
            factory = getattr(live, "default_factory", None) or _FACTORIES.get(node["factory"] or "")
            if factory is None and node["factory"] and not plan.is_detached:
                raise UnsupportedError("was a defaultdict with a factory of its own; create it before resume()")
            return defaultdict(factory, items)
        made = kind(items)
        if hasattr(live, "_metadata") and type(live) is kind:  # torch's modules look for their versions there
            vars(made).update(vars(live))
        return made


def has_fields(kind: type) -> bool:
    """Whether it is a dataclass or a namespace."""
    return kind in _NAMESPACES or dataclasses.is_dataclass(kind)


def _declared(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


class FieldsHandler(registry.TypeHandler):
    """Dataclasses and namespaces, with the attributes that were set outside the declared fields too."""

    names = ("fields",)

    def matches(self, value: Any) -> bool:
        return has_fields(type(value))

    def entries(self, value: Any) -> Iterable[tuple[Any, Any]]:
        found = {name: getattr(value, name) for name in _declared(type(value)) if hasattr(value, name)}
        found.update(getattr(value, "__dict__", {}))
        found.pop("__orig_class__", None)
        return found.items()

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        found = {name: capture.encode(item, join(path, name)) for name, item in self.entries(value)}
        return capture.tied({"type": "fields", "class": values.class_name(type(value)), "fields": found}, value, path)

    def plan_restore(self, plan: RestorePlan, node: FieldsNode, live: Any, path: str, place: int) -> Any:
        kind = plan.find_class(node, live, object, has_fields)
        present = dict(self.entries(live)) if type(live) is kind else {}
        items = {
            name: plan.bind(child, present.get(name, ABSENT), join(path, name), place or CONTAINER)
            for name, child in node["fields"].items()
        }
        if kind is None:
            return items
        if lacking := [name for name in _declared(kind) if name in present and name not in items]:
            raise UnsupportedError(f"has fields that the checkpoint lacks: {', '.join(lacking)}")
        if any(name.startswith("__") and name.endswith("__") for name in items):
            raise FormatError("an object has a field with a reserved name")

        def fill(target: Any) -> Any:
            for name in present.keys() - items.keys() if target is live else ():
                object.__delattr__(target, name)
            for name, item in items.items():
                object.__setattr__(target, name, item)
            return target

        if not plan.refills(live, kind, place):
            return fill(kind() if kind in _NAMESPACES else object.__new__(kind))
        plan.actions.append(partial(fill, live))
        return live
