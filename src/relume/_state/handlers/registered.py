"""Types that a program has taught Relume to save."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from relume._state import classes, registry, values
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.given import Given
from relume._state.handlers.objects import note_attributes
from relume._state.handlers.stateful import children_of_state, present_state
from relume._state.nodes import ABSENT, COPY, DIRECT, Node, UnsupportedError
from relume._state.registry import Reach
from relume._state.restore_plan import RestorePlan, misfit, resolved
from relume.errors import MismatchError, _OptionError

_T = TypeVar("_T")


class _Registration(NamedTuple):
    """One call of `register`."""

    kind: type
    name: str
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any, Any], Any]


_by_kind: dict[type, _Registration] = {}
_by_name: dict[str, _Registration] = {}


def register(
    kind: type[_T],
    *,
    to_state: Callable[[_T], Any],
    from_state: Callable[[Any, _T | None], _T],
    name: str | None = None,
) -> None:
    """Say how to save objects of exactly this type, wherever in the tracked state they lie.

        relume.register(
            uuid.UUID,
            to_state=lambda value: value.bytes,
            from_state=lambda state, current: uuid.UUID(bytes=state),
        )

    Call it before `resume`, in every program that saves or loads such objects.

    Args:
        kind: The class. Each subclass needs a call of its own.
        to_state: Gives anything that can be tracked, or a plain value.
        from_state: Gives the object for a saved state, whose arrays are its own to keep. `current` is the live
            object in that place, or None. One that is tracked by name must be changed in place, and returned.
        name: What checkpoints call the type; by default its `__qualname__`. Two types can't share one.
    """
    if not isinstance(kind, type) or not callable(to_state) or not callable(from_state):
        raise _OptionError(f"register takes a class and two functions, not {kind!r}, {to_state!r} and {from_state!r}")
    if kind in (*values.JSON_TYPES, dict, list, tuple):
        raise _OptionError(f"{kind.__name__} can't be registered, since states are made of it. Register a subclass.")
    name = kind.__qualname__ if name is None else name
    if not isinstance(name, str) or not name or not name.isprintable():
        raise _OptionError(f"register's name must be a printable string, not {name!r}")
    other = _by_name[name].kind if name in _by_name else kind
    # A notebook's cell that is run again defines its class anew.
    is_redefined = values.class_name(other) == values.class_name(kind) and (
        getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    )
    if other is not kind and not is_redefined:
        raise _OptionError(
            f"the name {name!r} is taken by {other.__module__}.{other.__qualname__}. Give this type another with name=."
        )
    _by_kind[kind] = _by_name[name] = _Registration(kind, name, to_state, from_state)
    registry.register_type(kind, HANDLER)


class RegisteredHandler(registry.TypeHandler):
    """All registered types."""

    names = ("registered",)

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]] | None:
        return children_of_state(present_state(value, _by_kind[type(value)].to_state)) if reach == Reach.PATHS else None

    def note_start(self, given: Given, value: Any, path: str) -> None:
        note_attributes(given, value, path, classes.names_in(_by_kind[type(value)].to_state))

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        found = _by_kind[type(value)]
        try:
            state = found.to_state(value)
        except Exception as error:
            raise UnsupportedError(
                f"is a {found.name}, whose to_state raised {error!r}; mend that function in relume.register()"
            ) from error
        return {"type": "registered", "name": found.name, "state": capture.apart(capture.encode, state, path)}

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        state = decoder.value(node["state"], path)
        is_known = node["name"] in _by_name or decoder.is_strict
        return _made(_registration(node), state, None, path, is_direct=False) if is_known else state

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        found = _registration(node)
        current = live if type(live) is found.kind and plan.may_keep(live, place) else None
        if place == DIRECT and current is None:
            raise misfit(live, f"a {found.name}")
        if plan.is_rehearsal:
            return live
        state = plan.bind(
            node["state"], ABSENT if current is None else present_state(current, found.to_state), path, COPY
        )
        value = plan.later(lambda: _made(found, resolved(state), current, path, is_direct=place == DIRECT))
        return live if place == DIRECT else value


def _registration(node: Node) -> _Registration:
    if node["name"] not in _by_name:
        raise UnsupportedError(
            f"was saved as the registered type {node['name']!r}. Make that call of relume.register() first"
        )
    return _by_name[node["name"]]


def _made(found: _Registration, state: Any, current: Any, path: str, *, is_direct: bool) -> Any:
    made = found.from_state(state, current)
    if made is None or (is_direct and made is not current):
        raise MismatchError(
            f"{path}: from_state of {found.name} gave {'None' if made is None else 'a new object'}. It must "
            "return the object, and one that is tracked by name must be `current`, changed in place. To "
            "replace it instead, keep it in a dict and track that."
        )
    return made


HANDLER = RegisteredHandler()
