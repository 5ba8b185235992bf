"""Lists, tuples, sets and dicts.

A container is made empty, or chosen among the live ones, before its items are, so that those may refer back to it.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from relume._format.document import digest, dumps
from relume._state import classes, origins, registry, tree, values
from relume._state.capture import Capture, Refusal
from relume._state.decode import Decoder
from relume._state.fingerprints import is_same
from relume._state.nodes import ABSENT, CONTAINER, DIRECT, DictNode, Node, SequenceNode, UnsupportedError, join, type_of
from relume._state.registry import Reach
from relume._state.restore_plan import RestorePlan, resolved, resolved_items
from relume._state.walk import Member

_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (int, float, list, dict, set, str, deque, Counter)}
TORCHS_OWN = "_metadata"
"""The attribute of a `state_dict()` in which torch's modules look for their versions. The live one's stays."""


def _capture_items(capture: Capture, items: Iterable[Any], path: str) -> list[Node]:
    plain = values.JSON_TYPES
    return [
        values.encode(item) if type(item) in plain else capture.encode(item, f"{path}/[{index}]")
        for index, item in enumerate(items)
    ]


def _is_name(key: Any) -> bool:
    """Whether a key is a plain value, which can stand in a path."""
    if type(key) in (tuple, frozenset):
        return all(map(_is_name, key))
    return origins.is_plain(key)


def _capture_name(key: Any) -> Node:
    if type(key) in (tuple, frozenset):
        items = [*map(_capture_name, key)]
        return {"type": type(key).__name__, "items": items if type(key) is tuple else sorted(items, key=dumps)}
    node = values.encode(key)
    return Capture({}, 0, {}).encode(key, "") if node is ABSENT else node


def _capture_key(capture: Capture, key: Any, path: str) -> Node:
    """For a key that is an object."""
    kind: Any = type(key)
    node = capture.encode(key, path)
    is_new = type_of(node) not in ("ref", "code") and not node.get("same") and not registry.handler_of(key).is_given
    if capture.is_in_state_dict and is_new and kind.__hash__ is object.__hash__:
        raise UnsupportedError(f"has a {type(key).__name__} as a key, whose copy would be another key; use a name")
    return node


def _plan_items(plan: RestorePlan, nodes: list[Node], live: Any, path: str, place: int) -> list[Any]:
    present = list(live) if isinstance(live, (list, tuple, deque)) else []
    present += [ABSENT] * (len(nodes) - len(present))
    kept, is_plain = [], plan.takes_plain_values(path)
    for index in range(len(nodes), len(present)):
        if plan.leaves(join(path, index), present[index], is_saved=False):
            kept.append(present[index])
        elif type(live) is list and plan.is_added(present[index], join(path, index)):
            kept.append(present[index])
            plan.keep_added(join(path, index))
        elif type(present[index]) not in values.JSON_TYPES:
            plan.check_droppable(present[index], join(path, index))
    items = [
        node if is_plain and type(node) not in (dict, list) else plan.bind(node, item, f"{path}/[{index}]", place)
        for index, (node, item) in enumerate(zip(nodes, present, strict=False))
    ]
    return [each for each in items + kept if each is not ABSENT] if plan.surgery or kept else items


class ListHandler(registry.TypeHandler):
    """Lists and deques."""

    types = (list, deque)
    names = ("list", "deque")

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        return enumerate(value)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        items = _capture_items(capture, value, path)
        return items if type(value) is list else {"type": "deque", "items": items, "maxlen": value.maxlen}

    def decode(self, decoder: Decoder, node: SequenceNode, path: str) -> Any:
        empty: Any = [] if node["type"] == "list" else deque(maxlen=node["maxlen"])
        return decoder.filled(node, empty, lambda made: made.extend(decoder.items(node["items"], path)))

    def plan_restore(self, plan: RestorePlan, node: SequenceNode, live: Any, path: str, place: int) -> Any:
        new: Any = [] if node["type"] == "list" else deque(maxlen=node["maxlen"])
        is_alike = getattr(live, "maxlen", None) == getattr(new, "maxlen", None)
        is_kept = (is_alike or place == DIRECT) and plan.refills(live, type(new), place)
        if is_kept and not is_alike:
            raise UnsupportedError(f"has maxlen {live.maxlen} here, and {node['maxlen']} in the checkpoint")
        plan.claim(node, live if is_kept else new)
        items = _plan_items(plan, node["items"], live, path, place or CONTAINER)
        return plan.refill(live, items) if is_kept else plan.fill(new, items)


def _in_order(members: Iterable[Any]) -> list[tuple[str, Any]]:
    """Objects, each with a checksum of its plain attributes, by which another process would sort them alike."""

    def text(value: Any, depth: int) -> Any:
        if _is_name(value):
            return _capture_name(value)
        inner = registry.handler_of(value).children(value, Reach.CONTAINERS) if depth else None
        return [type(value).__name__, *(text(each, depth - 1) for _, each in inner or ())]

    return sorted(
        ((digest(dumps(text(each, 1 + isinstance(each, tuple))).encode())[:12], each) for each in members),
        key=lambda each: each[0],
    )


class SetHandler(registry.TypeHandler):
    """Sets, frozen or not."""

    def __init__(self, kind: type) -> None:
        self._kind, self.types, self.names, self.is_immutable = kind, (kind,), (kind.__name__,), kind is frozenset

    def children(self, value: Any, reach: Reach) -> Iterator[tuple[Any, Any]]:
        counts: Counter[str] = Counter()
        objects = (
            () if values.JSON_TYPES.issuperset(map(type, value)) else (each for each in value if not _is_name(each))
        )
        for text, each in _in_order(objects):
            counts[text] += 1
            yield Member(f"(member {text} {counts[text]})"), each

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        # In one order, so that equal sets are equal on every rank.
        names, objects = list[Any](), list[Any]()
        for each in value:
            (names if _is_name(each) else objects).append(each)
        items = [_capture_key(capture, each, join(path, at)) for at, (_, each) in enumerate(_in_order(objects))]
        return {"type": self._kind.__name__, "items": items + sorted(map(_capture_name, names), key=dumps)}

    def decode(self, decoder: Decoder, node: SequenceNode, path: str) -> Any:
        if self.is_immutable:
            return frozenset(decoder.items(node["items"], path))

        def fill(made: set[Any]) -> None:
            decoder.again_at_end(partial(_refill_set, made, decoder.items(node["items"], path)))

        return decoder.filled(node, set(), fill)

    def plan_restore(self, plan: RestorePlan, node: SequenceNode, live: Any, path: str, place: int) -> Any:
        is_kept = not self.is_immutable and plan.refills(live, set, place)
        made, live = (live, live) if is_kept else (set(), ABSENT if plan.is_barred(live) else live)
        plan.claim({} if self.is_immutable else node, made)
        items = [
            plan.decoder.value(each, path)
            if tree.is_plain(each)
            else plan.bind(each, ABSENT, join(path, at), place or CONTAINER)
            for at, each in enumerate(node["items"])
        ]
        if all(map(tree.is_plain, node["items"])):
            return frozenset(items) if self.is_immutable else (plan.refill if is_kept else plan.fill)(made, items)
        items = [each for each in items if each is not ABSENT]
        if self.is_immutable:
            return plan.later(lambda: _same_or_new(live, frozenset(resolved_items(items))))
        plan.fill_hashed(partial(_refill_set, made, items))
        return made


def _refill_set(made: set[Any], items: list[Any]) -> None:
    made.clear()
    made.update(map(resolved, items))


def _same_or_new(live: Any, new: frozenset[Any]) -> Any:
    return live if type(live) is frozenset and {*map(id, live)} == {*map(id, new)} else new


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
        return _is_namedtuple(type(value)) and not getattr(value, "__dict__", None)

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        return enumerate(value)

    def capture(self, capture: Capture, value: Any, path: str) -> SequenceNode:
        node: SequenceNode = {"type": "tuple", "items": _capture_items(capture, value, path)}
        return node if type(value) is tuple else node | {"class": values.class_name(type(value))}

    def decode(self, decoder: Decoder, node: SequenceNode, path: str) -> Any:
        kind = ("class" in node and decoder.find_class(node, tuple, _is_namedtuple)) or tuple
        return _maker(kind, len(node["items"]))(decoder.items(node["items"], path))

    def plan_restore(self, plan: RestorePlan, node: SequenceNode, live: Any, path: str, place: int) -> Any:
        may_stay = not plan.is_barred(live)
        items = _plan_items(plan, node["items"], live, path, place)
        kind: Any = ("class" in node and plan.decoder.find_class(node, tuple, _is_namedtuple, live)) or tuple
        make = _maker(kind, len(items))
        if may_stay and type(live) is kind and len(live) == len(items):
            return plan.build(items, lambda found: live if all(map(is_same, live, found)) else make(found))
        return plan.build(items, make)


def _entries(table: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for at, (key, each) in enumerate(table.items()):
        yield from [(key, each)] if _is_name(key) else [(f"(key {at})", key), (f"(entry {at})", each)]


def _refill_table(table: dict[Any, Any], keys: list[Any], items: list[Any]) -> None:
    table.clear()
    for key, item in zip(keys, items, strict=True):
        if key is not ABSENT and item is not ABSENT:
            table[resolved(key)] = resolved(item)


class DictHandler(registry.TypeHandler):
    """Dicts, and the standard library's kinds of them."""

    types = tuple(_MAPPINGS.values())
    names = ("dict",)

    def children(self, value: dict[Any, Any], reach: Reach) -> Iterable[tuple[Any, Any]]:
        entries = value.items() if values.JSON_TYPES.issuperset(map(type, value)) else _entries(value)
        factory = getattr(value, "default_factory", None)
        return entries if factory is None or isinstance(factory, type) else [*entries, ("(factory)", factory)]

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        if type(value) is not dict and getattr(value, "__dict__", {}).keys() - {TORCHS_OWN}:
            return registry.named("subclass dict").capture(capture, value, path)
        keys, items = [], []
        for at, (key, item) in enumerate(value.items()):
            is_name = type(key) is str or _is_name(key)
            if type(key) is str and key.isascii():
                keys.append(key)
            else:
                keys.append(_capture_name(key) if is_name else _capture_key(capture, key, f"{path}/(key {at})"))
            if type(item) in values.JSON_TYPES:
                items.append(values.encode(item))
            else:
                items.append(capture.encode(item, join(path, key) if is_name else f"{path}/(entry {at})"))
        node: Node = {"type": "dict", "kind": type(value).__name__, "keys": keys, "values": items}
        if isinstance(value, defaultdict):
            known = [name for name, kind in _FACTORIES.items() if kind is value.default_factory]
            node["factory"] = known[0] if known else "other" if value.default_factory else None
            with suppress(Refusal), capture.all_or_nothing():  # the live one's may do
                node |= (
                    {"function": capture.encode(value.default_factory, f"{path}/(factory)")}
                    if node["factory"] == "other"
                    else {}
                )
        return node

    def decode(self, decoder: Decoder, node: DictNode, path: str) -> Any:
        def fill(made: dict[Any, Any]) -> None:
            keys = [decoder.value(each, f"a key in {path}") for each in node["keys"]]
            names = (
                key if tree.is_plain(saved) else f"(entry {at})"
                for at, (key, saved) in enumerate(zip(keys, node["keys"], strict=True))
            )
            items = [decoder.value(each, join(path, name)) for name, each in zip(names, node["values"], strict=True)]
            refill = partial(_refill_table, made, keys, items)
            refill() if all(map(tree.is_plain, node["keys"])) else decoder.again_at_end(refill)

        kind = _MAPPINGS[node["kind"]]
        return decoder.filled(
            node, defaultdict(_FACTORIES.get(node["factory"] or "")) if kind is defaultdict else kind(), fill
        )

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        kind = type(live) if place == DIRECT and type(live) in self.types else _MAPPINGS[node["kind"]]
        is_kept = plan.refills(live, kind, place)
        made = plan.claim(node, live if is_kept else kind())
        present, inner = live if isinstance(live, dict) else {}, place or CONTAINER
        if kind is defaultdict and not is_kept:
            _plan_factory(plan, node, made, live, path, inner)
        elif is_kept and getattr(live, "__dict__", None):  # the saved one had no attributes
            plan.actions.append(partial(classes.set_attributes, live, {}, vars(live).keys() - {TORCHS_OWN}))
        elif type(live) is kind and hasattr(live, TORCHS_OWN):
            setattr(made, TORCHS_OWN, getattr(live, TORCHS_OWN))
        if not all(type(key) is str or tree.is_plain(key) for key in node["keys"]):
            plan.fill_hashed(partial(_refill_table, made, *_plan_pairs(plan, node, present, path, inner)))
            return made
        items = plan.bind_entries(_saved_entries(plan, node, present, path), present, path, inner)
        for key in [key for key in present if key not in items and _is_name(key)]:
            if is_kept and plan.is_added(present[key], join(path, key)):
                items[key] = present[key]
                plan.keep_added(join(path, key))
            else:
                plan.check_droppable(present[key], join(path, key))
        return plan.refill(live, items) if is_kept else plan.fill(made, items)


def _saved_entries(plan: RestorePlan, node: DictNode, present: dict[Any, Any], path: str) -> list[tuple[Any, Node]]:
    optional, saved = set(node.get("partial", ())), []
    for index, (key, child) in enumerate(zip(node["keys"], node["values"], strict=True)):
        key = key if type(key) is str else plan.decoder.value(key, f"a key in {path}")
        if not optional or index not in optional or key in present:
            saved.append((key, child))
        elif not plan.leaves(join(path, key), ABSENT, is_saved=True):
            plan.unclaimed.append(join(path, key))
    return saved


def _plan_pairs(
    plan: RestorePlan, node: DictNode, present: dict[Any, Any], path: str, place: int
) -> tuple[list[Any], list[Any]]:
    """The keys and values of a table in which some keys are objects."""
    by_id, keys, items = {id(key): each for key, each in present.items()}, [], []
    for at, (saved, child) in enumerate(zip(node["keys"], node["values"], strict=True)):
        if tree.is_plain(saved):
            keys.append(key := plan.decoder.value(saved, f"a key in {path}"))
            items.append(plan.bind(child, present.get(key, ABSENT), join(path, key), place))
        else:
            keys.append(key := plan.bind(saved, ABSENT, f"{path}/(key {at})", place))
            items.append(plan.bind(child, by_id.get(id(key), ABSENT), f"{path}/(entry {at})", place))
    return keys, items


def _plan_factory(plan: RestorePlan, node: Node, made: Any, live: Any, path: str, place: int) -> None:
    present = getattr(live, "default_factory", None)
    if "function" in node:
        factory = plan.bind(node["function"], present or ABSENT, f"{path}/(factory)", place)
        plan.actions.append(lambda: setattr(made, "default_factory", resolved(factory)))
        return
    made.default_factory = present if node["factory"] == "other" else _FACTORIES.get(node["factory"] or "")
    if made.default_factory is None and node["factory"]:
        raise UnsupportedError("was a defaultdict with a factory of its own; create it before resume()")
