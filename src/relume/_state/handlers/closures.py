"""A function that the run has made inside one of the script's: which one it is, and the values that it closed over.

The code is always the present program's. Nothing is called.
"""

from __future__ import annotations

import inspect
import sys
from types import CellType, CodeType, FunctionType
from typing import Any

from relume._state import classes
from relume._state.origins import Origins
from relume.errors import MismatchError


def _function(named: Any) -> Any:
    found = inspect.unwrap(getattr(named, "__func__", named))
    return found if type(found) is FunctionType else None


def _alike(outer: FunctionType, name: str, variables: Any) -> list[CodeType]:
    return [
        each
        for each in classes.inner_code(outer.__code__)
        if (each.co_name, each.co_freevars) == (name, tuple(variables))
    ]


def parts(value: FunctionType, origins: Origins | None) -> tuple[Any, ...] | None:
    """The arguments for `make`. None if it shares a variable with other code, or its maker is unknown."""
    code, cells = value.__code__, value.__closure__ or ()
    named = classes.by_name(value.__module__, value.__qualname__.partition(".<locals>")[0])
    named = named or (origins and origins.makers.get(code))
    # Each cell has the references of the closure and of the call.
    is_shared = any(sys.getrefcount(cells[at]) > 2 for at in range(len(cells)))
    if is_shared or vars(value) or not (outer := _function(named)):
        return None
    alike = _alike(outer, code.co_name, code.co_freevars)
    try:
        closed = {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells, strict=True)}
        number = [*map(id, alike)].index(id(code))
    except ValueError:  # a variable is unbound, or the name stands for another function by now
        return None
    if any(each is value for each in closed.values()):
        return None
    return named, code.co_name, number, len(alike), closed, value.__defaults__, value.__kwdefaults__


def make(named: Any, name: str, number: int, count: int, closed: dict[str, Any], *defaults: Any) -> FunctionType:
    """The function of those `parts`."""
    outer = _function(named)
    if len(alike := _alike(outer, name, closed) if outer else []) != count:
        raise MismatchError(
            f"the run had made a function {name} inside {classes.full_name(named)}, whose code has changed so that it "
            "can't be told which that was. Put that code back, or skip the value."
        )
    made = FunctionType(alike[number], outer.__globals__, name, defaults[0], tuple(map(CellType, closed.values())))
    made.__kwdefaults__ = defaults[1]
    return made
