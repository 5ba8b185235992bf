"""Variables that speak of this process and not of the run, so that it would be wrong to restore them."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import re
import signal
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from relume._script import kinds
from relume._script.flow import PURE, name_of
from relume._script.seeding import SEEDING
from relume._script.source import blocks, read
from relume._state import classes
from relume._state.fingerprints import members
from relume._state.origins import is_plain

_WRITING = re.compile(r"write\w*|print|open|flush|to_csv|savetxt")
_OUTSIDE = re.compile("debug|info|warn|warning|log|mkdir|makedirs")
_CONNECTION = re.compile("Connection|Client|Session")


class _Guarded(NamedTuple):
    """The variables that a stretch assigns, which runs only until it has set the one that it asks about."""

    names: set[str]
    is_event: bool
    """Whether it notes or does something that happens once in a run, and not once in each process."""
    is_both: bool
    """Whether it seeds and also sets up the process, so that a restart may neither repeat nor skip it."""


def _asked(test: ast.expr, is_set: bool) -> str | None:
    """The variable in a test of whether that `is_set`, or else of whether it is not."""
    match test:
        case ast.Name(id=name):
            return name if is_set else None
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return _asked(inner, not is_set)
        case ast.Compare(left=inner, ops=[op], comparators=[ast.Constant(value=None | False | True as value)]):
            return _asked(inner, is_set == (bool(value) == isinstance(op, (ast.Is, ast.Eq))))
    return None


def _names(parts: Sequence[ast.AST], context: type = ast.Store) -> list[str]:
    names = (each for part in parts for each in ast.walk(part) if isinstance(each, ast.Name))
    return [each.id for each in names if type(each.ctx) is context]


def _stretches(function: ast.FunctionDef) -> Iterator[list[ast.stmt]]:
    for block in (block for part in ast.walk(function) for block in blocks(part)):
        for at, part in enumerate(block):
            match part:
                case ast.If(test=test, body=[ast.Return()]):
                    stretch, asked = block[at + 1 :], _asked(test, is_set=True)
                case ast.If(test=test, body=stretch):
                    asked = _asked(test, is_set=False)
                case ast.Assign(value=ast.BoolOp(op=ast.Or(), values=[test, *_])):
                    stretch, asked = [part], _asked(test, is_set=True)
                case _:
                    continue
            yield from [stretch] if asked in _names(stretch) else ()


def _is_update(part: ast.AST, shared: set[str]) -> bool:
    match part:
        case ast.AugAssign(target=ast.Name(id=name)):
            return name in shared
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp() as value):
            return name in shared and name in _names([value], ast.Load)
    return False


def _is_threshold(part: ast.stmt) -> bool:
    match part:
        case ast.If(test=ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), *_]), orelse=[]):
            return True
    return False


def _is_event(stretch: list[ast.stmt], shared: set[str]) -> bool:
    """Whether it updates a variable, waits for a threshold, seeds, or does nothing but write a file's header."""
    parts = [each for part in stretch for each in ast.walk(part)]
    if any(_is_update(each, shared) for each in parts):
        return True
    if shared.isdisjoint(_names([each for each in stretch if not _is_threshold(each)])):
        return True
    calls = [name for each in parts if isinstance(each, ast.Call) and not PURE.fullmatch(name := name_of(each))]
    assignments = (each for each in parts if isinstance(each, ast.Assign))
    is_flag = all(type(each.targets[0]) is ast.Name and type(each.value) is ast.Constant for each in assignments)
    return any(map(SEEDING.fullmatch, calls)) or (is_flag and bool(calls) and all(map(_WRITING.fullmatch, calls)))


def _seeds_and_sets_up(stretch: list[ast.stmt]) -> bool:
    parts = [each for part in stretch for each in ast.walk(part)]
    calls = [name_of(each.value) for each in parts if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call)]
    stores = (
        each for each in parts if isinstance(each, (ast.Attribute, ast.Subscript)) and type(each.ctx) is ast.Store
    )
    options = [each for each in stores if "seed" not in ast.unparse(each).lower()]
    others = [each for each in calls if not any(kind.fullmatch(each) for kind in (SEEDING, _WRITING, _OUTSIDE))]
    return any(map(SEEDING.fullmatch, calls)) and bool(options or others)


def _is_reset(part: ast.AST) -> bool:
    return isinstance(part, ast.Assign) and isinstance(part.value, ast.Constant) and not part.value.value


@functools.lru_cache(maxsize=256)
def _set_together(path: str) -> list[_Guarded]:
    """The module's variables that are assigned only in such a stretch, though another function may reset them."""
    groups, elsewhere = list[_Guarded](), set[str]()
    is_worth_parsing = any(line.lstrip().startswith("global ") for line in linecache.getlines(path))
    for function in read(path).functions if is_worth_parsing else ():
        parts = list(ast.walk(function))
        shared = {name for each in parts if isinstance(each, ast.Global) for name in each.names}
        stretches = list(_stretches(function)) if shared else []
        resets = [] if stretches else list(filter(_is_reset, parts))
        rest = Counter(_names([function])) - Counter(_names(resets))
        for stretch in stretches:
            rest -= Counter(assigned := _names(stretch))
            names = shared.intersection(assigned)
            groups.append(_Guarded(names, _is_event(stretch, shared), _seeds_and_sets_up(stretch)))
        elsewhere |= shared.intersection(rest)
    return [each for each in groups if each.names.isdisjoint(elsewhere)]


def _is_set_up(group: _Guarded, table: Mapping[str, Any]) -> bool:
    """A flag goes with all that it guards, and so none of them counts if one is an object that may change later."""
    found = [each for each in map(table.get, group.names) if each is not None]
    if all(isinstance(each, (Real, np.bool_)) for each in found):
        return not group.is_event
    return all(
        is_plain(each)
        or (not kinds.is_own(each) and (kinds.is_output(each) or _CONNECTION.search(type(each).__name__)))
        for each in found
    )


def lazy_set_up(module: ModuleType) -> set[str]:
    """What a first call sets for good, as `if size is None: size = ...` does, so that a restart sets it again."""
    table = vars(module)
    groups = _set_together(table.get("__file__") or "")
    return {name for group in groups if _is_set_up(group, table) for name in group.names}


def unset_mixed_flags(module: ModuleType) -> set[str]:
    """The variables that guard code which has yet to run, and which both seeds and sets up the process."""
    table = vars(module)
    names = (name for group in _set_together(table.get("__file__") or "") if group.is_both for name in group.names)
    return {name for name in names if any(table.get(name) is each for each in (None, False))}


def signal_flags(variables: Mapping[str, Any], script: str) -> Iterator[str]:
    """The paths of the flags that the program's signal handlers set. Those of the `script` module have no prefix."""
    for handler in map(signal.getsignal, signal.valid_signals()):
        function = getattr(handler, "__func__", handler)
        if type(function) is not FunctionType or classes.is_library(function.__module__):
            continue
        code, prefix = function.__code__, "" if function.__module__ == script else f"{function.__module__}."
        assigned = (
            each.argval for each in dis.get_instructions(code) if each.opname in ("STORE_GLOBAL", "STORE_DEREF")
        )
        found = {prefix + name: variables.get(prefix + name, ()) for name in assigned}
        owners = {*map(id, kinds.bound_to(handler)), *(id(function.__globals__.get(each)) for each in code.co_names)}
        stored = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
        for name, owner in variables.items():
            if id(owner) in owners and not is_plain(owner):
                if type(owner) is dict:
                    parts, keys = owner, set(code.co_consts)
                else:  # its class may hold the flag until that is set
                    parts, keys = members(type(owner)) | members(owner), stored
                found |= {f"{name}/{key}": parts[key] for key in keys if type(key) is str and key in parts}
        yield from (
            path
            for path, each in found.items()
            if each is None or type(each) is bool or (type(each) is int and not each)
        )
