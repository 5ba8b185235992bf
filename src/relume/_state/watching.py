"""Which of the objects beside the tracked state are worth watching for changes, and how far into them to look."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from relume._state import classes, fingerprints, registry
from relume._state.fingerprints import is_generator
from relume._state.registry import TypeHandler
from relume._state.walk import Visit, walk

CLASSES = "(classes)"
"""What the path of a class starts with."""
FEW, MANY, MAX_ARRAYS = 64, 4096, 256


class Namespaces(NamedTuple):
    """The modules and classes that `track_all` watches."""

    modules: Sequence[ModuleType] = ()
    classes: Sequence[type] = ()
    updated: frozenset[str] = frozenset()
    """The attributes that the source gives new values from their old ones. Others may be a class's lazy set-up."""


def own_classes(found: Iterable[Any]) -> dict[str, type]:
    """By their paths: those of the program's among some values and their bases."""
    kinds = {base for each in found if issubclass(type(each), type) for base in each.__mro__}
    own = (each for each in kinds if not (classes.is_library(each.__module__) or issubclass(each, Enum)))
    return {f"{CLASSES}/{classes.full_name(each)}": each for each in sorted(own, key=classes.full_name)}


def has_many_arrays(container: Any) -> bool:
    """The fingerprints of small ones would be copies of them all."""
    items = dict.values(container) if isinstance(container, dict) else container
    return len(container) > MAX_ARRAYS and any(registry.handler_of(each).arrays for each in islice(items, 1))


def _is_machinery(visit: Visit) -> bool:
    return visit.handler.is_given or (visit.handler.is_code and not isinstance(visit.value, (type, FunctionType)))


def is_data(value: Any) -> bool:
    """Whether a library's object is a small heap of values, with no handle and no way to anything larger."""
    visits = enumerate(walk({"": value}))
    return not any(count > MANY or _is_machinery(each) or "reduced" in each.handler.names for count, each in visits)


def is_table(value: Any, handler: TypeHandler) -> bool:
    """Whether it is a library's data that is no small heap, such as a data frame or a large graph."""
    if handler.is_code or handler.is_immutable or handler.changes_unseen or is_generator(handler):
        return False
    if not classes.is_library(type(value).__module__) or ("fields" in handler.names and is_data(value)):
        return False
    return not any(
        _is_machinery(each) or ("reduced" in each.handler.names and not fingerprints.reduced_state(each.value))
        for each in islice(walk({"": value}), MANY)
    )


def bound(code: Any) -> Iterator[tuple[str, Any]]:
    """The state that a method, a closure or a partial of the program's carries with it."""
    if type(code) is MethodType and not classes.is_library(type(code.__self__).__module__):
        yield "(self)", code.__self__
    elif type(code) is partial:
        yield from ((f"(argument {key})", each) for key, each in (*enumerate(code.args), *code.keywords.items()))
    elif type(code) is FunctionType and not classes.is_library(code.__module__):
        yield from ((f"(default {at})", each) for at, each in enumerate(code.__defaults__ or ()))
        if {type(each) for name, each in vars(code).items() if name[:2] != "__"} in ({int}, {float}, {int, float}):
            yield "(attributes)", vars(code)  # counters, and no flag of some set-up
        assigned = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                yield f"({name})", cell if name in assigned else cell.cell_contents


def is_worth_entering(container: Any) -> bool:
    """A long one holds samples, unless its items are generators or the program's own objects."""
    if not FEW < len(container) <= MANY:
        return len(container) <= FEW
    first = next(iter(dict.values(container) if isinstance(container, dict) else container), None)  # it may be lazy
    return is_generator(registry.handler_of(first)) or not classes.is_library(type(first).__module__)
