"""Objects that are nothing but their attributes: dataclasses, namespaces and plain classes.

What a class's `__getstate__` leaves out is not written. Its `__setstate__` runs only if the class is trusted.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from relume._format.document import FormatError
from relume._state import classes, fingerprints, origins, registry, trust, values
from relume._state.capture import Capture, Refusal
from relume._state.classes import attributes, set_attributes
from relume._state.decode import Decoder
from relume._state.given import Given
from relume._state.nodes import ABSENT, CONTAINER, Node, UnknownTypeError, UnsupportedError, join
from relume._state.registry import Reach
from relume._state.restore_plan import RestorePlan, resolved_items

_WHOLE = "(state)"
"""The one field of an object whose `__getstate__` gives no table."""


def has_fields(kind: type) -> bool:
    """Whether it is a dataclass or a namespace."""
    return kind in classes.NAMESPACES or dataclasses.is_dataclass(kind)


def _is_fit(kind: type) -> bool:
    """Formats 1 and 2 have any dataclass as its fields, whatever its base."""
    return classes.layout(kind).is_plain or has_fields(kind)


def state_of(value: Any) -> dict[str, Any]:
    """Its attributes, or what its class gives in their place."""
    layout = classes.layout(type(value))
    if layout.getstate is None:
        return dict(value.__dict__) if layout.is_simple and not layout.declared else attributes(value)
    try:
        state = layout.getstate(value)
    except Exception:  # it forbids pickling, which says nothing of what its state is
        return attributes(value)
    if type(state) is tuple and len(state) == 2 and layout.setstate is None:  # its `__dict__` and its slots
        state = {**(state[0] or {}), **(state[1] or {})}
    if isinstance(state, dict) and {str}.issuperset(map(type, state)):
        return dict(state)
    return {_WHOLE: state} if layout.setstate else {} if state is None else attributes(value)


def _is_faithful(value: Any, state: dict[str, Any]) -> bool:
    return all(state.get(name, ABSENT) is each for name, each in attributes(value).items())


def _stale(capture: Capture, value: Any, state: dict[str, Any]) -> list[str]:
    """The attributes that its class blanks, and that no longer have the script's values. They are caches."""
    entry, now = capture.origins and capture.origins.of(value), attributes(value)
    hidden = getattr(entry and entry.first, "hidden", None) or {}
    blanked = (name for name in hidden if state.get(name, ABSENT) is None)
    return [name for name in blanked if not fingerprints.is_same(hidden[name], now.get(name))]


def capture_fields(capture: Capture, value: Any, path: str) -> Node:
    """The node of an object's attributes."""
    kind: type = type(value)
    layout, node = classes.layout(kind), {"type": "fields", "class": [kind.__module__, kind.__qualname__]}
    state = value.__dict__ if layout.is_simple and not layout.declared else state_of(value)
    if layout.setstate or layout.has_finalizer:
        is_trusted = trust.is_trusted(kind, capture.tracked.classes)
        if not is_trusted and (layout.has_finalizer or not _is_faithful(value, state)):
            method = "__del__" if layout.has_finalizer else "__setstate__"
            raise UnknownTypeError(kind, f"has its own {method}, while the script tracks no such object from its start")
        if is_trusted and layout.setstate and (layout.getstate or not layout.slots):
            node["setstate"] = True  # type: ignore[assignment]
        elif layout.setstate:
            state = attributes(value)
    if layout.getstate and (stale := _stale(capture, value, state)):
        node["reset"] = stale
    plain, encode, cached = values.JSON_TYPES, values.encode, _cached_properties(kind)
    fields = node["fields"] = {  # type: ignore[assignment]
        name: encode(item) if type(item) in plain else capture.encode(item, join(path, name))
        for name, item in list(state.items())
        if name not in cached
    }
    for name in cached and filter(state.__contains__, cached):
        with suppress(Refusal):  # its next use makes it again
            with capture.all_or_nothing():
                found = capture.encode(state[name], join(path, name))
            fields[name] = found
    return node


@classes.by_class
def _cached_properties(kind: type) -> tuple[str, ...]:
    """Those that a library has given the class, such as the views of a graph."""
    tables = (vars(each) for each in kind.__mro__ if classes.is_library(each.__module__))
    return tuple({name: None for table in tables for name, each in table.items() if type(each) is cached_property})


def note_attributes(given: Given, value: Any, path: str, names: Collection[str]) -> None:
    """Take those attributes as settings, since an object's state mostly has them under the same names.

    Asking for its state might change the run: some objects step an optimizer or start a loader to give one.
    """
    for name, each in getattr(value, "__dict__", {}).items():
        is_list = type(each) is list and len(each) < 9 and all(map(origins.is_plain, each))
        if (name in names or "__dict__" in names or "vars" in names) and (is_list or origins.is_plain(each)):
            for key in {name, name.lstrip("_")}:
                given.note(each, join(path, key))


def new_object(kind: type) -> Any:
    """An empty one, with none of its class's code run."""
    base: Any = next(each for each in kind.__mro__ if type(vars(each).get("__new__")) is type(object.__new__))
    return base.__new__(kind)


class FieldsHandler(registry.TypeHandler):
    """Objects of plain classes, with the attributes that were set outside any declared fields too."""

    names = ("fields",)
    goes_by_type = True

    def matches(self, value: Any) -> bool:
        return classes.layout(type(value)).is_plain

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        return state_of(value).items()

    capture = staticmethod(capture_fields)

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        trust.import_if_known(node["class"][0])
        kind = decoder.find_class(node, object, _is_fit)
        if kind is not None and _needs_trust(node, kind) and not trust.is_trusted(kind, decoder.classes()):
            if decoder.is_strict:
                raise UnsupportedError(trust.refusal(classes.full_name(kind)))
            kind = None
        if kind is None:
            return decoder.filled(node, {}, lambda made: made.update(decoder.table(node["fields"], path)))
        _check(kind, node, node["fields"])
        return decoder.filled(
            node, new_object(kind), lambda made: _put(made, node, (), decoder.table(node["fields"], path))
        )

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        trust.import_if_known(node["class"][0])
        kind = plan.decoder.find_class(node, object, _is_fit, live) or object
        if plan.refills(live, kind, place):
            plan_fields(plan, node, plan.claim(node, live), live, path, place)
            return live
        if classes.layout(kind).has_finalizer:  # which must not run for a plan that is dropped
            made = plan.claim(node, plan.later(partial(new_object, kind)))
        else:
            made = plan.claim(node, new_object(kind))
        plan_fields(plan, node, made, live if type(live) is kind else ABSENT, path, place, kind)
        return made


def _needs_trust(node: Node, kind: type) -> bool:
    return "setstate" in node or classes.layout(kind).has_finalizer


def plan_fields(plan: RestorePlan, node: Node, made: Any, live: Any, path: str, place: int, kind: Any = None) -> None:
    """Plan to give `made` the saved attributes. It is `live`, or else a new object of that `kind`."""
    kind, saved = kind or type(made), node["fields"]
    if made is not live and _needs_trust(node, kind) and not trust.is_trusted(kind, plan.tracked.classes):
        raise UnsupportedError(trust.refusal(classes.full_name(kind)))
    if made is live and _only_updates(plan, node, live, path):
        plan.actions.append(partial(live.__dict__.update, saved))
        return
    present = {} if live is ABSENT else state_of(live)
    items = plan.bind_entries(saved.items(), present, path, place or CONTAINER)
    _check(kind, node, items)
    if made is not live:
        if "setstate" in node or plan.must_wait([made, *items.values()]) or plan.must_wait(items):
            plan.then([made], lambda found: _put(found[0], node, (), resolved_items(items)))
        if "setstate" not in node and type(made) is kind:  # so that it has its hash
            set_attributes(made, items)
        return
    if present.keys() == items.keys():
        plan.then(items, partial(_put, live, node, ()))
        return
    lacking = [name for name in present if name not in saved and name not in items]
    unexplained = [name for name in lacking if name not in node.get("deleted", ())]
    items |= {name: present[name] for name in _added(plan, kind, unexplained, present, path)}
    plan.then(items, partial(_put, live, node, [name for name in lacking if name not in items]))


def _only_updates(plan: RestorePlan, node: Node, live: Any, path: str) -> bool:
    """Whether the node has just a number or a string for each entry of the object's `__dict__`, as most have."""
    layout, saved = classes.layout(type(live)), node["fields"]
    if not layout.is_simple or layout.declared or "setstate" in node or type(own := live.__dict__) is not dict:
        return False
    is_plain = own.keys() == saved.keys() and values.JSON_TYPES.issuperset(map(type, saved.values()))
    return is_plain and plan.takes_plain_values(path)


def _added(plan: RestorePlan, kind: type, names: list[str], present: dict[str, Any], path: str) -> list[str]:
    """Of the attributes that the checkpoint lacks: those that stay as the script has given them."""
    added, unknown = list[str](), list[str]()
    for name in names:
        is_added = False if classes.is_cache(kind, name) else plan.is_added(present[name], join(path, name))
        if is_added:
            plan.keep_added(join(path, name))
        (added if is_added else unknown if is_added is None else []).append(name)
    if lacking := [name for name in unknown if name in classes.layout(kind).declared]:
        raise UnsupportedError(f"has fields that the checkpoint lacks: {', '.join(lacking)}")
    # After a first restore they are the run's own, and a rollback takes them away.
    if not unknown or has_fields(kind) or (plan.changes and not plan.changes.given.is_first_restore):
        return added
    if not plan.is_rehearsal:
        plan.warnings.append(
            f"{path} keeps the attributes that the checkpoint lacks: {', '.join(unknown)}. "
            "They have the values that the script gave, so check that those suit this step."
        )
    return added + unknown


def _put(value: Any, node: Node, drop: Collection[str], items: dict[str, Any]) -> None:
    """Give an object its state. The script's code and secrets, which its class hides, stay."""
    kind: type = type(value)
    layout = classes.layout(kind)
    if layout.getstate is None and "setstate" not in node:
        set_attributes(value, items, drop)
        return
    before = attributes(value)
    shown = state_of(value) if before else {}
    hidden = {name: each for name, each in before.items() if not fingerprints.is_same(shown.get(name, ABSENT), each)}
    code = {name for name, each in hidden.items() if registry.handler_of(each).is_code}
    hidden = {name: each for name, each in hidden.items() if name not in node.get("reset", ()) or name in code}
    caches = [name for name in hidden if name not in items and classes.is_cache(kind, name) and name[0] != "_"]
    if "setstate" not in node or not layout.setstate:
        set_attributes(
            value,
            {name: each for name, each in items.items() if each is not None or name not in hidden},
            [*drop, *caches],
        )
        return
    set_attributes(value, {}, [*drop, *caches])
    layout.setstate(value, items.get(_WHOLE, items))
    after = attributes(value)
    set_attributes(
        value,
        {
            name: each
            for name, each in hidden.items()
            if name in code or (type(each) in (str, bytes) and after.get(name) is None)
            if name not in items or items[name] is None
        },
    )


def _check(kind: type, node: Node, names: Collection[str]) -> None:
    """Raise unless the class's objects can take saved fields of those names."""
    if "setstate" in node:
        return
    slots = classes.layout(kind).slots
    for name in names:
        if "__" in name and name[-2:] == "__" == name[:2] and name not in slots and hasattr(kind, name):
            raise FormatError("an object has a field with a reserved name")
    if not kind.__dictoffset__ and (gone := set(names) - slots.keys()):
        raise UnsupportedError(f"had fields that it no longer has: {', '.join(sorted(gone))}")
