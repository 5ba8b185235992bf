"""The flags behind which the script seeds only once. If the loop sets one, a restart seeds over a restored generator.

Such a flag changes in the first step and never again, so only its value from before that step gives it away.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from relume._script.flow import keys_of, name_of
from relume._script.habits import variables_of
from relume._script.scan import Leaf, Scanner
from relume._script.source import MAX_FILES, Source, blocks, helper_modules, place_of, script_frames
from relume._state import registry

SEEDING = re.compile(r"\w*seed\w*")


def _key(part: ast.AST) -> str | None:
    match part:
        case ast.Name(id=name):
            return name
        case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return None


def _calls(parts: Iterable[ast.AST]) -> frozenset[str]:
    """The names of what is called for its effect alone."""
    statements = (each for part in parts for each in ast.walk(part) if isinstance(each, ast.Expr))
    return frozenset(name_of(each.value) for each in statements if isinstance(each.value, ast.Call))


def _branches(tree: ast.Module) -> Iterator[tuple[ast.expr, list[ast.stmt]]]:
    """Each test, with each stretch of code that it decides on."""
    for block in (block for part in ast.walk(tree) if not isinstance(part, ast.expr) for block in blocks(part)):
        for at, part in enumerate(block):
            if isinstance(part, ast.If):
                yield part.test, part.body
                yield part.test, block[at + 1 :] if isinstance(part.body[-1], ast.Return) else part.orelse


@functools.lru_cache(maxsize=256)
def _calls_in(tree: ast.Module) -> tuple[list[tuple[str, frozenset[str]]], list[tuple[str, frozenset[str]]]]:
    """The calls in each function, and those behind each flag which is set along with them."""
    functions = [(each.name, _calls(each.body)) for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)]
    flags = list[tuple[str, frozenset[str]]]()
    for test, stretch in _branches(tree):
        parts = (each for part in stretch for each in ast.walk(part))
        stored = {_key(each) for each in parts if type(getattr(each, "ctx", None)) is ast.Store}
        flags += [(key, _calls(stretch)) for key in stored.intersection(map(_key, ast.walk(test))) if key]
    return functions, flags


def _flags(source: Source) -> set[str]:
    found = [_calls_in(each.tree) for each in source.files]
    functions, flags = ([each for pair in found for each in pair[at]] for at in (0, 1))
    seeding = {name for _, calls in functions + flags for name in calls if SEEDING.fullmatch(name)}
    while more := {name for name, calls in functions if calls & seeding} - seeding:
        seeding |= more
    return {name for name, calls in flags if calls & seeding}


def _flag_of(leaf: Leaf) -> str:
    return keys_of(leaf.name)[-1].removeprefix(".")


class SeedFlags:
    """Make it before the first step."""

    def __init__(self) -> None:
        frames = script_frames()
        variables = variables_of(frames, islice(helper_modules(variables_of(frames).values()), MAX_FILES))
        self.names = _flags(Source(list(map(place_of, frames)), variables.values()))
        scanner = Scanner(lambda value: bool(registry.handler_of(value).arrays))
        leaves = scanner.run(variables if self.names else {}).values()
        self._before = {each.name: each for each in leaves if _flag_of(each) in self.names}

    def has_flipped(self, leaf: Leaf) -> bool:
        if _flag_of(leaf) not in self.names or leaf.owner.kind != "value":
            return False
        if leaf.name in self._before:
            return self._before[leaf.name].text != leaf.text
        # It is new, or the loop has another way to it.
        namesakes = {each.text for each in self._before.values() if _flag_of(each) == _flag_of(leaf)}
        return leaf.text in ("True", "False") and namesakes != {leaf.text}
