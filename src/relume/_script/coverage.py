"""Which live objects a checkpoint has."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import filterfalse, islice
from types import FunctionType
from typing import Any

from relume._script import kinds
from relume._state import classes, registry
from relume._state.generators import global_generators
from relume._state.origins import VARIABLES, Origins, is_plain
from relume._state.registry import Reach
from relume._state.walk import walk

_MAX_ITEMS = 64


def _identity(value: Any) -> Any:
    """The object itself, or for an array the owner of its memory."""
    return value if (anchor := registry.anchor(value)) is None else anchor


def _inside(holder: Any, depth: int) -> Iterator[Any]:
    """What an object with a `state_dict` is taken to answer for. A scheduler does not save its optimizer."""
    holds_optimizer = kinds.kind_of(holder) == "optimizer"
    for part in classes.attributes(holder).values():
        items = part.values() if isinstance(part, dict) else part if isinstance(part, kinds.CONTAINERS) else ()
        for each in (part, *islice(items, _MAX_ITEMS)):
            if is_plain(each) or (kind := kinds.kind_of(each)) == "module" or getattr(each, "requires_grad", 0) is True:
                continue
            if kind != "optimizer" or holds_optimizer or kinds.kind_of(holder) == "module":
                yield each
                yield from _inside(each, depth - 1) if depth and kind else ()


class Coverage:
    """Some tracked objects at one moment, with all that lies in or beside them. It keeps those alive."""

    def __init__(self, tracked: Iterable[Mapping[str, Any]], origins: Iterable[Origins] = ()) -> None:
        self._tracked, self._origins = list(tracked), list(origins)

    @cached_property
    def _found(self) -> dict[int, Any]:
        entries = (each for origins in self._origins for each in list(origins.owners.values()))
        owners = [each.get() for each in entries if getattr(each.first, "only", None) is None]
        found = [random.getstate.__self__, *(each for _, _, each in global_generators())]  # type: ignore[attr-defined]
        for visit in (each for objects in self._tracked for each in walk(objects, Reach.ARRAYS)):
            found.append(value := visit.value)
            if visit.handler.arrays:
                found += (getattr(value, "local", None), getattr(value, "is_leaf", False) and value.grad)
            elif visit.handler.is_given:
                found += classes.submodules(value) + list(_inside(value, 1))
        return {id(each): each for each in (*owners, *filterfalse(is_plain, map(_identity, found)))}

    def has(self, value: Any) -> bool:
        kind = classes.full_name(type(value))
        if kind == "accelerate.accelerator.Accelerator":  # its count goes with its optimizers
            return any(map(self.has, (*getattr(value, "_optimizers", ()), *getattr(value, "_models", ()))))
        if kind == "accelerate.utils.deepspeed.DeepSpeedOptimizerWrapper" and self.has(value.optimizer):
            return True
        if type(value) is FunctionType and vars(value) and self.has(vars(value)):
            return True
        for entry in filter(None, (each.of(value) for each in self._origins)):
            if entry.is_watched or not (entry.is_beside or entry.label.startswith(VARIABLES)):
                return True
        return id(_identity(value)) in self._found
