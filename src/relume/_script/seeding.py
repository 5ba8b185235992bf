"""The flags behind which the script seeds only once. If the loop sets one, a restart seeds over a restored generator.

Such a flag changes in the first step and never again, so only its value from before that step gives it away.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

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


def _seeds(part: ast.AST) -> bool:
    match part:
        case ast.Expr(value=ast.Call() as call):  # a call whose value is kept may only read a seed
            return bool(SEEDING.fullmatch(name_of(call)))
        case ast.Call(keywords=keywords):  # as a Gymnasium environment is seeded
            return name_of(part) == "reset" and any(each.arg == "seed" for each in keywords)
    return False


class _Effects(NamedTuple):
    """What some statements do themselves."""

    seeds: bool
    calls: set[str]
    stores: set[str | None]

    @classmethod
    def of(cls, statements: Iterable[ast.stmt]) -> _Effects:
        parts = [each for part in statements for each in ast.walk(part)]
        calls = {name_of(each) for each in parts if isinstance(each, ast.Call)}
        stores = {_key(each) for each in parts if type(getattr(each, "ctx", None)) is ast.Store}
        return cls(any(map(_seeds, parts)), calls, stores)


def _branches(tree: ast.Module) -> Iterator[tuple[ast.expr, list[ast.stmt]]]:
    """Each test, with each stretch of code that it decides on."""
    for block in (block for part in ast.walk(tree) if not isinstance(part, ast.expr) for block in blocks(part)):
        for at, part in enumerate(block):
            if isinstance(part, ast.If):
                yield part.test, part.body
                yield part.test, block[at + 1 :] if isinstance(part.body[-1], ast.Return) else part.orelse


@functools.lru_cache(maxsize=256)
def _outline(tree: ast.Module) -> tuple[list[tuple[str, _Effects]], list[tuple[set[str | None], _Effects]]]:
    """A file's functions by their names, and its branches by what their tests ask about."""
    functions = [(each.name, _Effects.of(each.body)) for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)]
    return functions, [({*map(_key, ast.walk(test))}, _Effects.of(stretch)) for test, stretch in _branches(tree)]


def _flags(source: Source) -> set[str]:
    """What is asked about before code that seeds, and is set by that code."""
    outlines = [_outline(each.tree) for each in source.files]
    functions = [each for found, _ in outlines for each in found]
    seeding, flags = set[str](), set[str]()
    while more := {name for name, does in functions if does.seeds or does.calls & seeding} - seeding:
        seeding |= more
    for asked, does in (each for _, branches in outlines for each in branches):
        if does.seeds or (does.calls & seeding):
            inner = (each.stores for name, each in functions if name in does.calls & seeding)
            flags.update(filter(None, asked & does.stores.union(*inner)))
    return flags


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
        if _flag_of(leaf) not in self.names:
            return False
        if leaf.name in self._before:
            return self._before[leaf.name].text != leaf.text
        # It is new, or the loop has another way to it.
        namesakes = {each.text for each in self._before.values() if _flag_of(each) == _flag_of(leaf)}
        return leaf.text in ("True", "False") and namesakes != {leaf.text}
