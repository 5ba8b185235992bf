"""The script's own variables, in the frames that have called Relume.

A loop such as `u = state["u"] = advance(u)` holds its state in a variable as much as in the tracked dict. A resume is
right only if that variable refers to the same part of the state again.
"""

from __future__ import annotations

import ctypes
import inspect
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any

from relume._state import classes


def _scopes() -> Iterator[tuple[str, Any, FrameType | None]]:
    """The name and the table of each scope, the innermost first. A function's comes with its frame."""
    names: set[str] = set()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if classes.is_library(module):
            continue
        if code.co_flags & inspect.CO_OPTIMIZED and (name := f"{module}.{code.co_name}") not in names:
            names.add(name)
            table = frame.f_locals
            yield name, table, frame
            # Before Python 3.13 that is a copy, which would keep these values alive. Besides the frame, this
            # function and its caller, the script may hold it too, as `locals()`.
            if type(table) is dict and sys.getrefcount(table) <= 4:
                table.clear()
        if (name := str(module)) not in names:
            names.add(name)
            yield name, frame.f_globals, None


def read() -> dict[str, Any]:
    """Each variable's value, under a name such as "__main__.train:u"."""
    found = {}
    for scope, table, _ in _scopes():
        for name, value in list(table.items()):
            if type(name) is str and name.isidentifier() and name.strip("_") and not name.endswith("__"):
                found[f"{scope}:{name}"] = value
    return found


def scope_of(frame: FrameType, *, is_local: bool) -> str:
    return f"{frame.f_globals.get('__name__')}{f'.{frame.f_code.co_name}' if is_local else ''}"


def pick(names: Mapping[str, Collection[str]]) -> dict[str, Any]:
    """Only those variables of those scopes, by their bare names."""
    return {name: table[name] for scope, table, _ in _scopes() for name in names.get(scope, ()) if name in table}


def write(values: Mapping[str, Any]) -> None:
    """Rebind some of those."""
    for scope, table, frame in _scopes() if values else ():
        ours = {key[len(scope) + 1 :]: value for key, value in values.items() if key.startswith(f"{scope}:")}
        ours = {name: value for name, value in ours.items() if name not in table or table[name] is not value}
        for name, value in ours.items():
            table[name] = value
        if ours and frame is not None and type(table) is dict:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
