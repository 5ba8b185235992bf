"""Objects whose state lies in compiled code, as what their `__reduce__` gives: a maker, its arguments and a state.

Only trusted makers are called. Whatever else comes here can't be saved.
"""

from __future__ import annotations

import copyreg
import logging
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from relume._format.document import FormatError
from relume._state import classes, registry, trust, values
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.fingerprints import is_same
from relume._state.handlers import closures
from relume._state.nodes import ABSENT, CONTAINER, DIRECT, PRIVATE, Node, UnknownTypeError, UnsupportedError, join
from relume._state.origins import Origins
from relume._state.restore_plan import RestorePlan, resolved
from relume.errors import MismatchError


def _method(owner: Any, name: str) -> Any:
    if not callable(getattr(owner if isinstance(owner, type) else type(owner), name, None)):
        raise FormatError("a method is none of its object's")
    return getattr(owner, name)


_OURS: dict[type, tuple[str, Callable[..., Any], Callable[[Any], Any]]] = {
    types.MethodType: ("method", _method, lambda value: (value.__self__, value.__name__)),
    types.BuiltinMethodType: ("method", _method, lambda value: (value.__self__, value.__name__)),
    types.FunctionType: ("closure", closures.make, lambda value: ()),
    weakref.ref: ("weak reference", weakref.ref, lambda value: (value(),)),
    logging.Logger: ("logger", logging.getLogger, lambda value: (value.name,)),
    type(threading.Lock()): ("lock", threading.Lock, lambda value: ()),
    type(threading.RLock()): ("reentrant lock", threading.RLock, lambda value: ()),
}
"""Handles that the run may make: each with its name in a file, its maker, and the arguments for that."""
_BY_NAME = {name: make for name, make, _ in _OURS.values()}
_COPYING = ("pandas", "pyarrow")
"""These count who shares an array, so they must be handed arrays that nothing does."""


def can_make(value: Any, origins: Origins) -> bool:
    """For code or a handle: whether a restore can make its like."""
    if type(value) in (types.MethodType, types.BuiltinMethodType):
        with suppress(AttributeError, FormatError):
            return bool(_method(value.__self__, value.__name__) == value)
        return False
    if type(value) is types.FunctionType:
        return closures.parts(value, origins) is not None
    return (type(value) in _OURS and (type(value) is not weakref.ref or value() is not None)) or type(value) is partial


def _reduce(value: Any) -> Any:
    own = getattr(copyreg, "dispatch_table", {}).get(type(value))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return own(value) if own else value.__reduce_ex__(4)


def is_singleton(value: Any) -> bool:
    """Whether its class says that it goes by a name, as `pandas.NA` does."""
    with suppress(Exception):
        return type(_reduce(value)) is str
    return False


def _name_of(maker: Any) -> list[str]:
    owner = getattr(maker, "__self__", None)
    if isinstance(owner, type):
        return [owner.__module__, f"{owner.__qualname__}.{maker.__name__}"]
    return [str(getattr(maker, "__module__", None)), str(getattr(maker, "__qualname__", ""))]


def _is_copying(module: str) -> bool:
    return module.partition(".")[0] in _COPYING


class ReducedHandler(registry.TypeHandler):
    """Whatever no other handler takes."""

    names = ("reduced",)
    types, bases = (type(ABSENT),), (object,)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        kind: type = type(value)
        if kind in _OURS:
            arguments = closures.parts(value, capture.origins) if kind is types.FunctionType else _OURS[kind][2](value)
            maker, parts = _OURS[kind][0], {"arguments": arguments}
        elif type(found := self._reduced(value, capture.tracked)) is str:
            return {"type": "code", "text": found, "name": [kind.__module__, found]}
        else:
            maker, parts = found

        def encode() -> dict[str, Node]:
            return {name: capture.encode(each, join(path, name)) for name, each in parts.items()}

        fields = capture.apart(encode) if _is_copying(kind.__module__) and not capture.is_in_state_dict else encode()
        return {"type": "reduced", "class": values.class_name(kind), "maker": maker, "fields": fields}

    def _reduced(self, value: Any, tracked: Any) -> Any:
        kind: type = type(value)
        refusal = UnknownTypeError(kind, "holds more than its attributes")
        try:
            found = _reduce(value)
        except Exception:
            raise refusal from None
        if type(found) is str and classes.by_name(kind.__module__, found) is value:
            return found
        if type(found) is not tuple or any(each is not None for each in found[3:]):
            raise refusal
        name, known = _name_of(found[0]), () if trust.holds_only_values(kind) else tracked.classes
        trust.import_if_known(name[0])
        if classes.by_name(*name) != found[0] or not trust.may_make(name[0], name[1], found[0], kind, known):
            raise refusal
        if not trust.is_trusted(kind, known):
            raise refusal
        return name, {"arguments": list(found[1])} | (
            {"state": found[2]} if len(found) > 2 and found[2] is not None else {}
        )

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        parts = decoder.table(node["fields"], path)
        try:
            made = _maker(node, decoder, decoder.classes)(parts["arguments"])
        except (UnsupportedError, MismatchError):
            if decoder.is_strict:
                raise
            return parts
        if "state" in parts:
            _set_state(made, parts["state"])
        return made

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        make, fields = _maker(node, plan.decoder, plan.decoder.classes), node["fields"]
        inner = PRIVATE if _is_copying(node["class"][0]) else place or CONTAINER
        may_stay = values.class_name(type(live)) == node["class"] and plan.may_keep(live, place)
        arguments = plan.bind(fields["arguments"], ABSENT, join(path, "arguments"), inner)
        if may_stay and type(live) not in _OURS and _is_made_alike(live, arguments, "state" in fields):
            made = live
        elif place == DIRECT:
            raise UnsupportedError("can't be restored in place. Keep it in a dict, and track that")
        else:
            made = plan.later(lambda: make(resolved(arguments)))
        plan.claim(node, made)
        if "state" in fields:
            plan.then(
                [made, plan.bind(fields["state"], ABSENT, join(path, "state"), inner)], lambda both: _set_state(*both)
            )
        return made


def _is_made_alike(live: Any, arguments: Any, has_state: bool) -> bool:
    """Whether the saved object differs from the live one in its state alone."""
    with suppress(Exception):
        found = _reduce(live)
        is_alike = type(arguments) is list and is_same(tuple(arguments), tuple(found[1]))
        return is_alike and (has_state or len(found) < 3 or found[2] is None)
    return False


def _maker(node: Node, decoder: Decoder, tracked: Callable[[], Collection[type]]) -> Callable[[Any], Any]:
    """A function of the list of arguments."""
    if type(node["maker"]) is str:
        return lambda arguments: _BY_NAME[node["maker"]](*arguments)
    module, name = node["maker"]
    for each in (module, node["class"][0]):
        trust.import_if_known(each)
    kind, maker = decoder.find_class(node, object, callable), classes.by_name(module, name)
    known = () if kind and trust.holds_only_values(kind) else tracked()
    if not (kind and trust.is_trusted(kind, known) and trust.may_make(module, name, maker, kind, known)):
        raise UnsupportedError(trust.refusal(".".join(node["class"])))

    def make(arguments: Any) -> Any:
        for each in () if kind is partial else arguments:  # a maker may call these
            is_inert = isinstance(each, type) and (each is object or trust.is_trusted(each, known))
            if not is_inert and (isinstance(each, type) or registry.handler_of(each).is_code):
                raise FormatError("an object is made from code that it has no use for")
        return maker(*arguments)

    return make


def _set_state(value: Any, state: Any) -> None:
    if setstate := getattr(type(value), "__setstate__", None):
        setstate(value, state)
    else:
        for table in state if type(state) is tuple else [state]:
            classes.set_attributes(value, table or {})


class OwnReduceHandler(ReducedHandler):
    """The classes of values that are written in Python, and that say themselves how they are made."""

    types = ()  # type: ignore[assignment]

    def matches(self, value: Any) -> bool:
        kind: Any = type(value)
        has_own = kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
        return has_own and trust.holds_only_values(kind)


HANDLER = ReducedHandler()
