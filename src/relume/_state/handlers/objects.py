"""Objects that are nothing but their attributes: dataclasses, namespaces and plain classes."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import struct
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from relume._format.document import FormatError
from relume._state import registry, values
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.given import Given, Trust
from relume._state.nodes import FieldsNode, Node, UnsupportedError, join
from relume._state.registry import Reach
from relume._state.restore_plan import CONTAINER, RestorePlan

_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_OWN_CODE = ("__del__", "__new__", "__setstate__", "__reduce__", "__reduce_ex__")
_HEAP_TYPE = 1 << 9

OPAQUE = "holds more than its attributes"

vouched: set[str] = set()
"""Libraries' classes that are known to be plain, though they have code for pickling."""


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, Any]:
    tables = (vars(each) for each in reversed(kind.__mro__) if "__slots__" in vars(each))
    return {name: slot for table in tables for name, slot in table.items() if type(slot) is MemberDescriptorType}


@functools.lru_cache(maxsize=1024)
def obstacle(kind: type) -> str | None:
    """Why an object of this class can't be made from its attributes alone, with none of its code run."""
    words = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    if not kind.__flags__ & _HEAP_TYPE or kind.__basicsize__ > object.__basicsize__ + words * struct.calcsize("P"):
        return OPAQUE
    if ".".join(values.class_name(kind)) in vouched:
        return None
    own = (name for name in _OWN_CODE if any(name in vars(each) for each in kind.__mro__[:-1]))
    return next((f"has its own {name}" for name in own), None)


def has_fields(kind: type) -> bool:
    """Whether it is a dataclass or a namespace."""
    return kind in _NAMESPACES or dataclasses.is_dataclass(kind)


def is_plain(kind: type) -> bool:
    """Whether its objects can be saved as their attributes."""
    return has_fields(kind) or obstacle(kind) is None


def _declared(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds, in declared fields, slots and its `__dict__`."""
    kind: type = type(value)
    found = {name: getattr(value, name) for name in _declared(kind) if hasattr(value, name)}
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    found.update(vars(value) if kind.__dictoffset__ else {})
    found.pop("__orig_class__", None)
    return found


def set_attributes(value: Any, items: Mapping[str, Any]) -> Any:
    """Make `items` all of an object's attributes. No property of a plain class is run."""
    kind: type = type(value)
    slots = _slots(kind)
    for name in attributes(value).keys() - items.keys():
        with suppress(AttributeError):  # a declared field may be the class's own
            slots[name].__delete__(value) if name in slots else vars(value).pop(name, None)
    for name, item in items.items():
        if name in slots or name in _declared(kind):
            object.__setattr__(value, name, item)
        else:
            vars(value)[name] = item
    return value


def note_attributes(given: Given, value: Any, path: str) -> None:
    """Look for settings among an object's attributes, which its state mostly has under the same names.

    Asking for its state might change the run: some objects step an optimizer or start a loader to give one.
    """
    given.raise_trust(Trust.OBJECT)
    for name, each in getattr(value, "__dict__", {}).items():
        if isinstance(each, (int, float, np.number)) or (
            type(each) in (list, tuple) and len(each) < 9 and all(type(item) in (int, float) for item in each)
        ):
            for key in {name, name.lstrip("_")}:
                given.note(each, join(path, key))


class FieldsHandler(registry.TypeHandler):
    """Such an object, with the attributes that were set outside any declared fields too."""

    names = ("fields",)

    def matches(self, value: Any) -> bool:
        return is_plain(type(value))

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        return attributes(value).items()

    def note_start(self, given: Given, value: Any, path: str) -> None:
        given.raise_trust(Trust.DATA if has_fields(type(value)) else Trust.OBJECT)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        found = {name: capture.encode(item, join(path, name)) for name, item in self.children(value, Reach.CONTAINERS)}
        return capture.tied({"type": "fields", "class": values.class_name(type(value)), "fields": found}, value, path)

    def decode(self, decoder: Decoder, node: FieldsNode, path: str) -> Any:
        kind, items = decoder.find_class(node, object, is_plain), decoder.table(node["fields"], path)
        return items if kind is None else _new(_checked(kind, items), items)

    def plan_restore(self, plan: RestorePlan, node: FieldsNode, live: Any, path: str, place: int) -> Any:
        kind, saved = plan.decoder.find_class(node, object, is_plain, live) or object, node["fields"]
        present = attributes(live) if type(live) is kind else {}
        items = plan.bind_entries(saved.items(), present, path, place or CONTAINER)
        _checked(kind, saved.keys() & items.keys())
        new = [name for name in present if name not in items and name not in saved]
        if lacking := [name for name in new if name in _declared(kind)]:
            raise UnsupportedError(f"has fields that the checkpoint lacks: {', '.join(lacking)}")
        # After a first restore they are the run's own, and a rollback takes them away.
        if new and not has_fields(kind) and (plan.changes is None or plan.changes.given.is_first_restore):
            items |= {name: present[name] for name in new}
            plan.warnings.append(
                f"{path} keeps the attributes that the checkpoint lacks: {', '.join(new)}. "
                "They have the values that the script gave, so check that those suit this step."
            )
        if not plan.refills(live, kind, place):
            return plan.build(items, functools.partial(_new, kind))
        plan.then(items, functools.partial(set_attributes, live))
        return live


def _checked(kind: type, names: Collection[str]) -> type:
    """The class, if its objects can take saved fields of those names."""
    if any(name.startswith("__") and name.endswith("__") for name in names):
        raise FormatError("an object has a field with a reserved name")
    if not kind.__dictoffset__ and (gone := set(names) - _slots(kind).keys()):
        raise UnsupportedError(f"had fields that it no longer has: {', '.join(sorted(gone))}")
    return kind


def _new(kind: type, items: Mapping[str, Any]) -> Any:
    return set_attributes(kind() if kind in _NAMESPACES else object.__new__(kind), items)
