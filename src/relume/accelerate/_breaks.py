"""The `break` that follows a step in the script's loop.

A resume enters the loop at its top, and so would train on one more batch before it came to that `break`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from relume._script.source import LOOPS, Position, place_of, script_frames
from relume._state import variables

_PLACES = (ast.Name, ast.Attribute, ast.Subscript)
# No `%`: a script that leaves at each multiple of a step means to go on in its next job.
_PLAIN = (*_PLACES, ast.Constant, ast.Load, ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop)
_ARITHMETIC = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv)


def _stores(part: ast.AST) -> dict[str, int]:
    """What it assigns to, each with the last line that does."""
    found = [each for each in ast.walk(part) if isinstance(each, _PLACES) and isinstance(each.ctx, ast.Store)]
    return {ast.unparse(each): each.lineno for each in sorted(found, key=lambda each: each.lineno)}


def _conditions(block: list[ast.stmt], counters: set[str]) -> Iterator[ast.expr]:
    """Each of these leaves the loop, at the end of a step that has gone through that block."""
    for each in block:
        if isinstance(each, ast.If) and isinstance(each.body[-1], (ast.Break, ast.Return)):
            is_any = isinstance(each.test, ast.BoolOp) and isinstance(each.test.op, ast.Or)
            yield from each.test.values if is_any else [each.test]  # type: ignore[attr-defined]
        elif isinstance(each, (ast.With, ast.Try)) or (isinstance(each, ast.If) and counters & _stores(each).keys()):
            yield from _conditions(each.body, counters)


def _value(part: ast.expr, names: dict[str, Any]) -> Any:
    """None if it calls anything but `len`, or can't be worked out."""
    parts = [each for each in ast.walk(part) if not (isinstance(each, ast.Call) and ast.unparse(each.func) == "len")]
    if all(isinstance(each, _PLAIN + _ARITHMETIC) for each in parts):
        with suppress(Exception):
            return eval(ast.unparse(part), dict(names))
    return None


def break_after(step: int, index: int | None = None, *, is_inside: bool) -> str | None:
    """The condition on which the script would have left its loop after that step, going by its present limits.

    If the step `is_inside` the loop that now asks for a batch, that loop is meant, and `index` is its `enumerate`'s.
    Otherwise it is the loop around that. Of the loop's variables, only the step's counter and the index are known.
    """
    frame = script_frames()[0]
    loops = [each for each in Position.of(place_of(frame)).statements if isinstance(each, LOOPS)]
    if not step or len(loops) < 2 - is_inside:
        return None
    loop = loops[0 if is_inside else 1]
    used, stores = {each.id for each in ast.walk(loop) if isinstance(each, ast.Name)}, _stores(loop)
    own = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    names = variables.pick({variables.scope_of(frame, is_local=False): used - own})
    names |= variables.pick({variables.scope_of(frame, is_local=True): used & own})
    values = {each: _value(ast.parse(each, mode="eval").body, names) for each in stores}
    counted = {ast.unparse(each.target) for each in ast.walk(loop) if isinstance(each, ast.AugAssign)}
    counters = {each for each in counted if type(values[each]) is int and values[each] == step}
    known, target = set(counters), getattr(loop, "target", None)
    if index is not None and isinstance(target, ast.Tuple) and isinstance(first := target.elts[0], ast.Name):
        names[first.id] = index
        known |= {first.id} if stores[first.id] == first.lineno else set()
    for condition in _conditions(loop.body, counters):
        changed = {ast.unparse(each) for each in ast.walk(condition) if isinstance(each, _PLACES)} & stores.keys()
        is_known = changed and changed <= known and all(stores[each] < condition.lineno for each in changed)
        if is_known and _value(condition, names) is True:
            return ast.unparse(condition)
    return None
