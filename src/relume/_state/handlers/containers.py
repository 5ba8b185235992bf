"""Lists, tuples, sets and dicts."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from functools import partial
from typing import Any

from relume._format.document import dumps
from relume._state import registry, values
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.handlers.objects import has_fields
from relume._state.nodes import ABSENT, DictNode, Node, SequenceNode, UnsupportedError, join, type_of
from relume._state.registry import Reach
from relume._state.restore_plan import CONTAINER, DIRECT, RestorePlan

_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (int, float, list, dict, set, str, deque, Counter)}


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
    is_live = type_of(node) in ("array", "graded", "stateful", "module", "optimizer") or _goes_by_identity(key)
    if len(capture.snapshot.arrays) != count or is_live:
        raise UnsupportedError(f"has a {type(key).__name__} as a key; use a name or a number")
    return node


def _goes_by_identity(key: Any) -> bool:
    """Whether it is a plain object, so that its restored copy would be another key."""
    if isinstance(key, (tuple, frozenset)):
        return any(map(_goes_by_identity, key))
    kind: Any = type(key)
    return kind.__hash__ is object.__hash__ and "fields" in registry.handler_of(key).names and not has_fields(kind)


def _plan_items(plan: RestorePlan, nodes: list[Node], live: Any, path: str, place: int) -> list[Any]:
    present = list(live) if isinstance(live, (list, tuple, deque)) else []
    present += [ABSENT] * (len(nodes) - len(present))
    kept = []
    for index in range(len(nodes), len(present)):
        if plan.leaves(join(path, index), present[index], is_saved=False):
            kept.append(present[index])
        else:
            plan.check_droppable(present[index], join(path, index))
    items = [
        plan.bind(node, item, join(path, index), place) if type(node) in (dict, list) or plan.surgery else node
        for index, (node, item) in enumerate(zip(nodes, present, strict=False))
    ]
    return [each for each in items + kept if each is not ABSENT] if plan.surgery else items


class ListHandler(registry.TypeHandler):
    """Lists and deques."""

    types = (list, deque)
    names = ("list", "deque")

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        return enumerate(value)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        items = _capture_items(capture, value, path)
        node = items if type(value) is list else {"type": "deque", "items": items, "maxlen": value.maxlen}
        return capture.tied(node, value, path)

    def decode(self, decoder: Decoder, node: SequenceNode, path: str) -> Any:
        items = decoder.items(node["items"], path)
        return items if node["type"] == "list" else deque(items, node["maxlen"])

    def plan_restore(self, plan: RestorePlan, node: SequenceNode, live: Any, path: str, place: int) -> Any:
        items = _plan_items(plan, node["items"], live, path, place or CONTAINER)
        if node["type"] == "list":
            return plan.refill(live, items) if plan.refills(live, list, place) else plan.build(items, list)
        is_alike = getattr(live, "maxlen", ABSENT) == node["maxlen"]
        if not ((is_alike or place == DIRECT) and plan.refills(live, deque, place)):
            return plan.build(items, partial(deque, maxlen=node["maxlen"]))
        if not is_alike:
            raise UnsupportedError(f"has maxlen {live.maxlen} here, and {node['maxlen']} in the checkpoint")
        return plan.refill(live, items)


class SetHandler(registry.TypeHandler):
    """Sets, frozen or not."""

    def __init__(self, kind: type) -> None:
        self._kind, self.types, self.names, self.is_immutable = kind, (kind,), (kind.__name__,), kind is frozenset

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        # In one order, so that equal sets are equal on every rank.
        items = sorted((_capture_key(capture, item, path) for item in value), key=dumps)
        node = {"type": self._kind.__name__, "items": items}
        return node if self.is_immutable else capture.tied(node, value, path)

    def decode(self, decoder: Decoder, node: SequenceNode, path: str) -> Any:
        return self._kind(decoder.value(each, f"a key in {path}") for each in node["items"])

    def plan_restore(self, plan: RestorePlan, node: SequenceNode, live: Any, path: str, place: int) -> Any:
        items = self.decode(plan.decoder, node, path)
        return plan.refill(live, items) if not self.is_immutable and plan.refills(live, set, place) else items


def _is_namedtuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _maker(kind: Any, length: int) -> Any:
    if kind is not tuple and length != len(kind._fields):
        raise UnsupportedError(f"had {length} fields in the checkpoint, and has {len(kind._fields)} here")
    return partial(tuple.__new__, kind)


class TupleHandler(registry.TypeHandler):
    """Tuples, named or not."""

    types = (tuple,)
    names = ("tuple",)
    is_immutable = True

    def matches(self, value: Any) -> bool:
        return _is_namedtuple(type(value))

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        return enumerate(value)

    def capture(self, capture: Capture, value: Any, path: str) -> SequenceNode:
        node: SequenceNode = {"type": "tuple", "items": _capture_items(capture, value, path)}
        return node if type(value) is tuple else node | {"class": values.class_name(type(value))}

    def decode(self, decoder: Decoder, node: SequenceNode, path: str) -> Any:
        kind = ("class" in node and decoder.find_class(node, tuple, _is_namedtuple)) or tuple
        return _maker(kind, len(node["items"]))(decoder.items(node["items"], path))

    def plan_restore(self, plan: RestorePlan, node: SequenceNode, live: Any, path: str, place: int) -> Any:
        items = _plan_items(plan, node["items"], live, path, place)
        kind: Any = ("class" in node and plan.decoder.find_class(node, tuple, _is_namedtuple, live)) or tuple
        if type(live) is kind and len(live) == len(items) and all(a is b for a, b in zip(live, items, strict=True)):
            return live
        return plan.build(items, _maker(kind, len(items)))


class DictHandler(registry.TypeHandler):
    """Dicts, and the standard library's kinds of them."""

    types = tuple(_MAPPINGS.values())
    names = ("dict",)

    def children(self, value: dict[Any, Any], reach: Reach) -> Iterable[tuple[Any, Any]]:
        return value.items()

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        node: DictNode = {
            "type": "dict",
            "kind": type(value).__name__,
            "keys": [key if type(key) is str and key.isascii() else _capture_key(capture, key, path) for key in value],
            "values": [capture.encode(item, join(path, key)) for key, item in value.items()],
        }
        if isinstance(value, defaultdict):
            known = [name for name, kind in _FACTORIES.items() if kind is value.default_factory]
            node["factory"] = known[0] if known else "other" if value.default_factory else None
        return capture.tied(node, value, path)

    def decode(self, decoder: Decoder, node: DictNode, path: str) -> Any:
        keys = (decoder.value(each, f"a key in {path}") for each in node["keys"])
        items, kind = decoder.table(dict(zip(keys, node["values"], strict=True)), path), _MAPPINGS[node["kind"]]
        return defaultdict(_FACTORIES.get(node["factory"] or ""), items) if kind is defaultdict else kind(items)

    def plan_restore(self, plan: RestorePlan, node: DictNode, live: Any, path: str, place: int) -> Any:
        present = live if isinstance(live, dict) else {}
        optional = set(node.get("partial", ()))
        saved = []
        for index, (key, child) in enumerate(zip(node["keys"], node["values"], strict=True)):
            key = key if type(key) is str else plan.decoder.value(key, f"a key in {path}")
            if not optional or index not in optional or key in present:
                saved.append((key, child))
            elif not plan.leaves(join(path, key), ABSENT, is_saved=True):
                plan.unclaimed.append(join(path, key))
        items = plan.bind_entries(saved, present, path, place or CONTAINER)
        for key in present.keys() - items.keys():
            plan.check_droppable(present[key], join(path, key))
        kind = type(live) if place == DIRECT and type(live) in self.types else _MAPPINGS[node["kind"]]
        if plan.refills(live, kind, place):
            return plan.refill(live, items)
        if kind is defaultdict:
            factory = getattr(live, "default_factory", None) or _FACTORIES.get(node["factory"] or "")
            if factory is None and node["factory"]:
                raise UnsupportedError("was a defaultdict with a factory of its own; create it before resume()")
            return plan.build(items, partial(defaultdict, factory))

        def make(items: Any) -> Any:
            made = kind(items)
            if hasattr(live, "_metadata") and type(live) is kind:  # torch's modules look for their versions there
                vars(made).update(vars(live))
            return made

        return plan.build(items, make)
