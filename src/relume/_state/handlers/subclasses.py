"""Objects of a subclass of a type that Relume knows: the base's value, and the attributes that they have besides."""

from __future__ import annotations

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from relume._state import classes, registry, values
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.fingerprints import is_same
from relume._state.handlers import objects
from relume._state.nodes import ABSENT, CONTAINER, DIRECT, Node, join
from relume._state.registry import Reach
from relume._state.restore_plan import RestorePlan, misfit, resolved

ATTRIBUTES = "(attributes)"


class Base(NamedTuple):
    """How to get at the base's part of an object, past all that its class overrides."""

    kind: type
    copy: Callable[[Any], Any]
    """Gives it as an object of the base itself."""
    put: Callable[[Any, Any], object] | None = None
    """Gives an object the contents of such a copy. None if it takes them only as it is made."""
    make: Callable[[type, Any], Any] | None = None


def _put_items(kind: Any) -> Callable[[Any, Any], None]:
    def put(value: Any, items: Any) -> None:
        kind.clear(value)
        if kind is deque:
            deque.__init__(value, items, items.maxlen)
        elif kind in (list, set):
            (list.extend if kind is list else set.update)(value, items)
        else:
            for key, each in items.items():
                kind.__setitem__(value, key, each)
        if kind is defaultdict:
            defaultdict.default_factory.__set__(value, items.default_factory)  # type: ignore[union-attr,misc]

    return put


def _random(value: Any) -> random.Random:
    made = random.Random(0)
    made.setstate(random.Random.getstate(value))
    return made


def _immutable(kind: Any, copy: Callable[[Any], Any]) -> Base:
    return Base(kind, copy, None, kind.__new__)


PYTHONS = (
    Base(OrderedDict, lambda value: OrderedDict(OrderedDict.items(value)), _put_items(OrderedDict)),
    Base(defaultdict, lambda value: defaultdict(value.default_factory, dict.items(value)), _put_items(defaultdict)),
    Base(dict, lambda value: dict(dict.items(value)), _put_items(dict)),
    Base(list, list.copy, _put_items(list)),
    Base(set, lambda value: set(set.__iter__(value)), _put_items(set)),
    Base(deque, lambda value: deque(deque.__iter__(value), value.maxlen), _put_items(deque)),
    Base(random.Random, _random, lambda value, base: random.Random.setstate(value, base.getstate())),
    _immutable(tuple, lambda value: tuple(tuple.__iter__(value))),
    _immutable(frozenset, lambda value: frozenset(frozenset.__iter__(value))),
    _immutable(int, int.__int__),
    _immutable(float, float.__float__),
    _immutable(complex, lambda value: complex(value.real, value.imag)),
    _immutable(str, str.__str__),
    _immutable(bytes, lambda value: bytes(memoryview(value))),
)


class SubclassHandler(registry.TypeHandler):
    """The subclasses of one library's types."""

    def __init__(self, bases: Sequence[Base], *, exact: Iterable[type] = ()) -> None:
        """`exact` are subclasses that have handlers of their own."""
        self._bases, self._exact = bases, {*exact, *(each.kind for each in bases)}
        self.names = [f"subclass {self._name(each)}" for each in bases]

    @staticmethod
    def _name(base: Base) -> str:
        return "numpy.ndarray" if base.kind.__name__ == "ndarray" else base.kind.__name__

    def _base(self, kind: type) -> Base:
        return next(each for each in self._bases if issubclass(kind, each.kind))

    def matches(self, value: Any) -> bool:
        kind: type = type(value)
        is_subclass = kind not in self._exact and any(issubclass(kind, each.kind) for each in self._bases)
        return is_subclass and classes.is_python(kind) and not isinstance(value, random.SystemRandom)

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        base = self._base(type(value)).copy(value)
        inner = registry.handler_of(base).children(base, reach) or ()
        return [*inner, (ATTRIBUTES, objects.state_of(value))]

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        base = self._base(type(value))
        copy = base.copy(value)
        inner = registry.handler_of(copy).capture(capture, copy, path)
        node = {"type": "subclass", "kind": self._name(base), "class": values.class_name(type(value)), "value": inner}
        if getattr(value, "__dict__", None) is value:  # its entries are its attributes
            return node | {"own_dict": True}
        return node | {"attributes": objects.capture_fields(capture, value, join(path, ATTRIBUTES))}

    def _class(self, decoder: Decoder, node: Node, live: Any = ABSENT) -> tuple[Any, Base]:
        base = next(each for each in self._bases if self._name(each) == node["kind"])
        return decoder.find_class(node, base.kind, callable, live), base

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        kind, base = self._class(decoder, node)
        if kind is None or "setstate" in node.get("attributes", ()) or classes.layout(kind).has_finalizer:
            return decoder.value(node["value"], path)

        def fill(made: Any) -> None:
            if base.put:
                base.put(made, decoder.value(node["value"], path))
            if "attributes" in node:
                classes.set_attributes(made, decoder.table(node["attributes"]["fields"], join(path, ATTRIBUTES)))

        made = base.make(kind, decoder.value(node["value"], path)) if base.make else _empty(kind, base, node)
        return decoder.filled(node, made, fill)

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        kind, base = self._class(plan.decoder, node, live)
        may_stay = plan.refills(live, kind, place)
        if place == DIRECT and not may_stay:
            raise misfit(live, f"a {node['class'][1]}")
        present = base.copy(live) if isinstance(live, base.kind) and (may_stay or base.put) else ABSENT
        if base.put:
            made = plan.claim(node, live if may_stay else _empty(kind, base, node))
            inner = plan.bind_inside(node["value"], present, path, place or CONTAINER)
            plan.actions.append(lambda: base.put and base.put(made, resolved(inner)))
        else:
            inner = plan.bind_inside(node["value"], present, path, place)
            stays = may_stay and (inner is present or is_same(inner, present))
            made = plan.claim(
                node, live if stays else plan.later(lambda: base.make and base.make(kind, resolved(inner)))
            )
        if "attributes" in node:
            template = live if type(live) is kind else ABSENT
            objects.plan_fields(plan, node["attributes"], made, template, join(path, ATTRIBUTES), place, kind)
        return made


def _empty(kind: type, base: Base, node: Node) -> Any:
    maker: Any = base.kind.__new__
    made = maker(kind)
    if node.get("own_dict"):
        object.__setattr__(made, "__dict__", made)
    return made
