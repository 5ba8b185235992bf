"""The test of an `if` in the script: what it reads, and at which step it will next come out the other way.

Only arithmetic on values that were seen is evaluated here, and none of the script's own code.
"""

from __future__ import annotations

import argparse
import ast
import inspect
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from relume._drill.variables import is_users

LOCAL, GLOBAL, OPTION, ATTRIBUTE, OTHER = "local", "global", "option", "attribute", "other"
"""Where a value is kept: in a variable, among parsed arguments, in an object of the script's, or elsewhere."""
MOST_READINGS = 32
_HORIZON = 1_000_000
_PLAIN = (type(None), bool, int, float, str)
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Tuple, ast.List, ast.Set)

Reading = dict[str, tuple[Any, str]]
"""The plain values that a test read at one time, and where each is kept, by its source text."""


def operands(test: ast.AST) -> Iterator[ast.AST]:
    """The parts of a test that are more than arithmetic and constants."""
    match test:
        case ast.BinOp(op=ast.Pow() | ast.LShift(), right=right) if not isinstance(right, ast.Constant):
            yield test  # it could grow too large to work out
            return
    if isinstance(test, _ARITHMETIC):
        for child in ast.iter_child_nodes(test):
            yield from operands(child)
    elif isinstance(test, ast.expr) and not isinstance(test, ast.Constant):
        yield test


def _look_up(node: ast.AST, frame: FrameType) -> tuple[Any, str]:
    match node:
        case ast.Name(id=name):
            is_local = frame.f_locals is not frame.f_globals and name in frame.f_locals
            return (frame.f_locals[name], LOCAL) if is_local else (frame.f_globals[name], GLOBAL)
        case ast.Attribute(value=base, attr=name):
            owner, place = _look_up(base, frame)
            value, kind = inspect.getattr_static(owner, name), type(owner)
            if kind is argparse.Namespace:
                return value, OPTION
            is_own = kind is SimpleNamespace or is_users(owner.__name__ if kind is ModuleType else kind.__module__)
            return value, ATTRIBUTE if is_own and place != OTHER else OTHER
        case ast.Subscript(value=base, slice=ast.Constant(value=key)):
            if type(table := _look_up(base, frame)[0]) is dict:
                return table[key], OTHER
    raise LookupError


def read(parts: Mapping[str, ast.AST], frame: FrameType) -> Reading:
    """The values of those `operands` that can be had without running anything."""
    reading = {}
    for text, node in parts.items():
        with suppress(LookupError, AttributeError):
            value, place = _look_up(node, frame)
            if type(value) in _PLAIN:
                reading[text] = value, place
            elif place == OPTION and type(value) in (list, tuple) and all(type(each) in _PLAIN for each in value):
                reading[text] = [*value], OTHER
    return reading


def _source(node: ast.expr, known: Mapping[str, str], wanted: bool) -> str:
    """`node` with `known` operands put in. A clause that has any other is taken to come out as `wanted`."""
    match node:
        case ast.BoolOp(op=op, values=values):
            return f" {type(op).__name__.lower()} ".join(f"({_source(each, known, wanted)})" for each in values)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return f"not ({_source(operand, known, not wanted)})"
    if not all(ast.unparse(each) in known for each in operands(node)):
        return repr(wanted)

    class Filler(ast.NodeTransformer):
        """Replaces each operand."""

        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, ast.expr) and (text := ast.unparse(node)) in known:
                return ast.Name(f"({known[text]})")
            return self.generic_visit(node)

    return ast.unparse(Filler().visit(ast.parse(ast.unparse(node), mode="eval")))


class Outlook(NamedTuple):
    """Whether a branch may yet be taken, and after which step if that can be told."""

    is_possible: bool = True
    step: int | None = None


class Condition:
    """One way for a test to come out, and the readings of it by the step that had last ended."""

    def __init__(self, test: ast.expr, wanted: bool, readings: Mapping[int, Sequence[Reading]]) -> None:
        self._test, self._wanted, self._readings = test, wanted, dict(sorted(readings.items()))
        self._all = [reading for some in readings.values() for reading in some]

    def _function(self, known: Mapping[str, str]) -> Callable[[int], bool]:
        source = f"lambda step: (not ({_source(self._test, known, self._wanted)})) != {self._wanted}"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)  # about `5 is None`
            function: Callable[[int], bool] = eval(source, {"__builtins__": {}, "inf": math.inf, "nan": math.nan})
        return function

    def has_surely_failed(self) -> bool:
        """Whether the readings show that it never came out that way."""
        if not self._all or any(len(some) >= MOST_READINGS for some in self._readings.values()):
            return False
        with suppress(ArithmeticError, TypeError, ValueError):
            return not any(self._function({text: repr(each[text][0]) for text in each})(0) for each in self._all)
        return False

    def _trends(self) -> tuple[dict[str, str], dict[str, str]]:
        """The operands that stood still, and those that count the steps, as expressions in `step`."""
        steady, counters = {}, {}
        for text in self._all[0] if self._all else ():
            if not all(text in each for each in self._all):
                continue
            rows = [(step, {repr(each[text][0]) for each in some}) for step, some in self._readings.items()]
            points = [(step, some[0][text][0]) for step, some in self._readings.items()]
            if len(set().union(*(values for _, values in rows))) == 1:
                steady[text] = repr(points[0][1])
            elif all(len(values) == 1 for _, values in rows) and all(type(value) is int for _, value in points):
                slopes = {divmod(b - a, second - first) for (first, a), (second, b) in pairwise(points)}
                (slope, rest), (step, value) = slopes.pop(), points[0]
                if not slopes and not rest:
                    counters[text] = f"{slope} * step + {value - slope * step}"
        return steady, counters

    def outlook(self, is_fixed: Callable[[str, str], bool], steps: Sequence[int], total: int | None) -> Outlook:
        """`steps` are all that the drill ran, of `total`. `is_fixed` says whether an operand can never change."""
        steady, counters = self._trends()
        fixed = {text: value for text, value in steady.items() if is_fixed(text, self._all[0][text][1])}
        coming = range(steps[-1], min(total or steps[-1] + _HORIZON, steps[-1] + _HORIZON))
        with suppress(ArithmeticError, TypeError, ValueError):
            if not self._function(fixed)(0):
                return Outlook(is_possible=False)
            if not counters or not _covers(self._readings, steps):
                return Outlook()
            sure, likely = self._function(fixed | counters), self._function(steady | counters)
            if not any(map(sure, coming)):
                was_met = any(map(sure, range(steps[0] - 1, steps[-1])))  # before the first restart
                return Outlook(is_possible=not (coming.stop == total or was_met))
            if not any(map(likely, self._readings)):  # else what can't be foreseen has held it back
                return Outlook(step=next(filter(likely, coming), None))
        return Outlook()


def _covers(readings: Collection[int], steps: Sequence[int]) -> bool:
    """Whether a test was made in every step since it was first seen."""
    return all(step in readings for step in steps[:-1] if step >= min(readings))
