"""The ways out of the script's loop, for a job that follows one which has ended by taking one.

That job may have finished the run, or only its own share of it. Both look the same, so the conditions must tell.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple, TypeGuard

from relume._script.source import LOOPS, Position, place_of, script_frames
from relume._state import variables

_PLACES = (ast.Name, ast.Attribute, ast.Subscript)
_PLAIN = (*_PLACES, ast.Constant, ast.Load, ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop)
_ARITHMETIC = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod)
_PURE = ("len", "min", "max", "int", "abs")


class Exit(NamedTuple):
    """A `break` or a `return`."""

    condition: str = ""
    is_taken: bool | None = None
    """None if that can't be told."""
    is_plain: bool = False
    """Whether a loop that runs out does the same, once the variables are `assigned`."""
    assigned: Mapping[str, Any] = {}
    """The flags that it sets, as in `done = True`."""


def _stores(part: ast.AST) -> dict[str, int]:
    """What it assigns to, each with the last line that does."""
    found = [each for each in ast.walk(part) if isinstance(each, _PLACES) and isinstance(each.ctx, ast.Store)]
    return {ast.unparse(each): each.lineno for each in sorted(found, key=lambda each: each.lineno)}


def _jumps(part: ast.AST, kinds: tuple[type, ...] = (ast.Break, ast.Return)) -> Iterator[ast.AST]:
    """Those in a statement that leave the loop around it."""
    yield from [part] if isinstance(part, kinds) else ()
    for each in () if isinstance(part, ast.FunctionDef) else ast.iter_child_nodes(part):
        yield from _jumps(each, (ast.Return,) if isinstance(part, LOOPS) else kinds)


def _branches(block: list[ast.stmt], counters: set[str]) -> Iterator[ast.If]:
    """Each of these leaves the loop if its test holds, at the end of a step that has gone through that block."""
    for each in block:
        if isinstance(each, ast.If) and isinstance(each.body[-1], (ast.Break, ast.Return)):
            yield each
        elif isinstance(each, (ast.With, ast.Try)) or (isinstance(each, ast.If) and counters & _stores(each).keys()):
            yield from _branches(each.body, counters)


def _value(part: ast.expr, names: dict[str, Any]) -> Any:
    """None if it calls anything that may have an effect, or can't be worked out."""
    parts = [each for each in ast.walk(part) if not (isinstance(each, ast.Call) and ast.unparse(each.func) in _PURE)]
    if all(isinstance(each, _PLAIN + _ARITHMETIC) for each in parts):
        with suppress(Exception):
            return eval(ast.unparse(part), dict(names))
    return None


def _is_flag(statement: ast.stmt) -> TypeGuard[ast.Assign]:
    is_constant = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
    return is_constant and all(isinstance(each, ast.Name) for each in getattr(statement, "targets", ()))


def _loops(frame: FrameType) -> list[Any]:
    """Those around the place at which it stands, the innermost first."""
    return [each for each in Position.of(place_of(frame)).statements if isinstance(each, LOOPS)]


def has_sequel() -> bool:
    """Whether the loop around the script's present one goes on after that, with more than its own `break`."""
    inner, *outer = _loops(script_frames()[0]) or [None]
    later = [each for each in outer[0].body if each.lineno > inner.end_lineno] if outer else []
    return any(
        not (isinstance(each, ast.If) and [*map(type, each.body + each.orelse)] == [ast.Break]) for each in later
    )


def exits_after(step: int, index: int | None, restored: Callable[[str, Any], bool], *, is_inside: bool) -> list[Exit]:
    """Those of the script's loop, and whether it takes them after that step, going by its present limits.

    If the step `is_inside` the loop at which the script stands, that loop is meant, and `index` is its `enumerate`'s.
    Otherwise it is the loop around that. Of the loop's variables, only the step's counter, the index and those that are
    `restored` are known.
    """
    frame = script_frames()[0]
    loops = _loops(frame)
    if not step or len(loops) < 2 - is_inside:
        return [Exit()]
    loop = loops[0 if is_inside else 1]
    used, stores = {each.id for each in ast.walk(loop) if isinstance(each, ast.Name)}, _stores(loop)
    own = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    names = variables.pick({variables.scope_of(frame, is_local=False): used - own})
    names |= variables.pick({variables.scope_of(frame, is_local=True): used & own})
    values = {each: _value(ast.parse(each, mode="eval").body, names) for each in stores}
    counted = {ast.unparse(each.target) for each in ast.walk(loop) if isinstance(each, ast.AugAssign)}
    counters = {each for each in counted if type(values[each]) is int and values[each] == step}
    tracked = {name for name, each in names.items() if restored(name, each)}
    known = counters | tracked | {each for each in stores if each.replace("[", ".").partition(".")[0] in tracked}
    target = getattr(loop, "target", None)
    if index is not None and isinstance(target, ast.Tuple) and isinstance(first := target.elts[0], ast.Name):
        names[first.id] = index
        known |= {first.id} if stores[first.id] == first.lineno else set()
    found, jumps = [], {jump for each in loop.body for jump in _jumps(each)}
    for branch in _branches(loop.body, counters):
        jumps.discard(branch.body[-1])
        flags = [each for each in branch.body if _is_flag(each)]
        assigned = {
            f"{variables.scope_of(frame, is_local=name in own)}:{name}": _value(each.value, {})
            for each in flags
            for name in _stores(each)
        }
        others = (each for each in branch.body if each not in flags)
        is_plain = isinstance(branch.body[-1], ast.Break) and not any(map(_stores, others))
        test = branch.test
        for condition in test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or) else [test]:
            read = {ast.unparse(each) for each in ast.walk(condition) if isinstance(each, _PLACES)}
            is_known = read & known and all(
                each in known and stores[each] < condition.lineno for each in read & stores.keys()
            )
            value = _value(condition, names) if is_known else None
            # A script that leaves at each multiple of a step may mean to go on in its next job.
            if value is True and any(isinstance(each, ast.Mod) for each in ast.walk(condition)):
                value = None
            found.append(Exit(ast.unparse(condition), value if type(value) is bool else None, is_plain, assigned))
    return found + [Exit()] * len(jumps)
