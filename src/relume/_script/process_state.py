"""Variables that speak of this process and not of the run, so that it would be wrong to restore them."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import signal
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from relume._script import kinds
from relume._script.source import blocks, read
from relume._state import classes
from relume._state.origins import is_plain


def _asked(test: ast.expr) -> str | None:
    """The variable in a test of whether that has been set."""
    match test:
        case ast.Name(id=name):
            return name
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return _asked(inner)
        case ast.Compare(left=inner, comparators=[ast.Constant(value=None | False | True)]):
            return _asked(inner)
    return None


def _stores(parts: Sequence[ast.AST]) -> list[str]:
    names = (each for part in parts for each in ast.walk(part) if isinstance(each, ast.Name))
    return [each.id for each in names if type(each.ctx) is ast.Store]


def _guarded(function: ast.FunctionDef) -> Iterator[list[str]]:
    """What each stretch assigns that runs only until it has set the variable which it asks about."""
    for block in (block for part in ast.walk(function) for block in blocks(part)):
        for at, part in enumerate(block):
            match part:
                case ast.If(test=test, body=[ast.Return()]):
                    stretch = block[at + 1 :]
                case ast.If(test=test, body=stretch):
                    pass
                case ast.Assign(value=ast.BoolOp(op=ast.Or(), values=[test, *_])):
                    stretch = [part]
                case _:
                    continue
            yield from [names] if _asked(test) in (names := _stores(stretch)) else ()


def _is_reset(part: ast.AST) -> bool:
    return isinstance(part, ast.Assign) and isinstance(part.value, ast.Constant) and not part.value.value


@functools.lru_cache(maxsize=256)
def _set_together(path: str) -> list[set[str]]:
    """The module's variables that are assigned only in such a stretch, though another function may reset them."""
    groups, elsewhere = list[set[str]](), set[str]()
    is_worth_parsing = any(line.lstrip().startswith("global ") for line in linecache.getlines(path))
    for function in read(path).functions if is_worth_parsing else ():
        parts = list(ast.walk(function))
        shared = {name for each in parts if isinstance(each, ast.Global) for name in each.names}
        stretches = list(_guarded(function)) if shared else []
        resets = [] if stretches else list(filter(_is_reset, parts))
        rest = Counter(_stores([function])) - Counter(_stores(resets)) - sum(map(Counter, stretches), Counter[str]())
        groups += (shared.intersection(each) for each in stretches)
        elsewhere |= shared.intersection(rest)
    return [each for each in groups if each.isdisjoint(elsewhere)]


def lazy_set_up(module: ModuleType) -> set[str]:
    """What a first call sets for good, as `if size is None: size = ...` does, so that a restart sets it again.

    A flag goes with all that it guards, and so none of them counts if one is an object that may change later.
    """
    table = vars(module)
    return {
        name
        for group in _set_together(table.get("__file__") or "")
        if all(is_plain(each) or (kinds.is_output(each) and not kinds.is_own(each)) for each in map(table.get, group))
        for name in group
    }


def signal_flags(variables: Mapping[str, Any], script: str) -> Iterator[str]:
    """The paths of the flags that the program's signal handlers raise. Those of the `script` module have no prefix."""
    for handler in map(signal.getsignal, signal.valid_signals()):
        function = getattr(handler, "__func__", handler)
        if type(function) is not FunctionType or classes.is_library(function.__module__):
            continue
        code, prefix = function.__code__, "" if function.__module__ == script else f"{function.__module__}."
        assigned = (
            each.argval for each in dis.get_instructions(code) if each.opname in ("STORE_GLOBAL", "STORE_DEREF")
        )
        found = {prefix + name: variables.get(prefix + name, True) for name in assigned}
        owners = {*map(id, kinds.bound_to(handler)), *(id(function.__globals__.get(each)) for each in code.co_names)}
        stored = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
        for name, owner in variables.items():
            if id(owner) in owners and not is_plain(owner):
                parts, keys = (owner, code.co_consts) if type(owner) is dict else (classes.attributes(owner), stored)
                found |= {f"{name}/{key}": parts[key] for key in keys if type(key) is str and key in parts}
        yield from (path for path, each in found.items() if each is False or each is None)
