"""The script's source, and the places in it at which the program stands."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import re
import sys
import threading
import traceback
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from relume._format.document import digest
from relume._state import classes

LOOPS = (ast.For, ast.While)
MAX_FILES = 40
_OUR_CALLS = ("resume", "step", "steps", "save", "track_all")
_UPDATE = re.compile(r"((?:\b\w+|\))\.(\w+)) *(?:[-+*/%|&^@]+=|=(?!=)(?=.*(?<!\w)\1\b(?! or | is | if | else )))")
_parsing = threading.RLock()  # Python 3.11's parser fails if two threads meet in it


class Place(NamedTuple):
    """A line of the script."""

    path: str
    line: int


class _Running(Place):
    """One at which a frame has stood. Its instruction tells apart the statements that share the line."""

    code: CodeType
    offset: int


class File(NamedTuple):
    """A parsed file."""

    tree: ast.Module
    functions: dict[ast.FunctionDef, frozenset[str]]
    """Each with the variables, attributes and string keys that it may change."""
    methods: list[ast.FunctionDef]
    checksum: str


def script_frames() -> list[FrameType]:
    """The running frames that are the script's own, the innermost first."""
    found: list[FrameType] = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module, path = frame.f_globals.get("__name__"), frame.f_code.co_filename
        is_launcher = path == "<string>" and found and found[-1].f_back is not frame
        if not (is_launcher or classes.is_library(module) or (module not in sys.modules and "-packages/" in path)):
            found.append(frame)
    return found


def place_of(frame: FrameType) -> Place:
    place = _Running(frame.f_code.co_filename, frame.f_lineno)
    place.code, place.offset = frame.f_code, frame.f_lasti
    return place


def _column(place: Place) -> int | None:
    if sys.version_info < (3, 11) or not isinstance(place, _Running) or place.offset < 0:
        return None
    return next(itertools.islice(place.code.co_positions(), place.offset // 2, None))[2]


def _changed_by(function: ast.FunctionDef) -> Iterator[str]:
    for part in ast.walk(function):
        is_store = isinstance(getattr(part, "ctx", None), ast.Store) and not isinstance(part, ast.Name)
        target = getattr(part.func, "value", None) if isinstance(part, ast.Call) else part if is_store else None
        yield from part.names if isinstance(part, (ast.Global, ast.Nonlocal)) else ()
        while isinstance(target, (ast.Attribute, ast.Subscript)):
            name = target.attr if isinstance(target, ast.Attribute) else getattr(target.slice, "value", None)
            yield from [f".{name}"] if isinstance(name, str) else ()
            target = target.value
        yield from [target.id] if isinstance(target, ast.Name) else ()


def definitions(part: ast.AST, running: Collection[ast.AST | None]) -> Iterator[ast.AST]:
    """The outermost functions and lambdas, but that those which are `running` are looked into."""
    for each in ast.iter_child_nodes(part):
        is_whole = isinstance(each, (ast.FunctionDef, ast.Lambda)) and not any(
            map(running.__contains__, ast.walk(each))
        )
        yield from [each] if is_whole else definitions(each, running)


def own_names(part: ast.AST) -> set[str]:
    """The variables that belong to a function, a lambda or a comprehension."""
    parts = list(ast.walk(part))
    own = {each.id for each in parts if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}
    own |= {each.arg for each in parts if isinstance(each, ast.arg)}
    return own - {name for each in parts if isinstance(each, (ast.Global, ast.Nonlocal)) for name in each.names}


@functools.lru_cache(maxsize=1024)
def outer_names(function: ast.AST) -> frozenset[str]:
    """The variables that a function or a lambda takes from around it."""
    loaded = {each.id for each in ast.walk(function) if isinstance(each, ast.Name) and type(each.ctx) is ast.Load}
    return frozenset(loaded - own_names(function))


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> File:
    tree = ast.parse(text)
    parts = list(ast.walk(tree))
    functions = {each: frozenset(_changed_by(each)) for each in parts if isinstance(each, ast.FunctionDef)}
    members = {each for part in parts if isinstance(part, ast.ClassDef) for each in part.body}
    methods = [
        each for each in functions if each in members and "staticmethod" not in map(ast.unparse, each.decorator_list)
    ]
    return File(tree, functions, methods, digest(text.encode(errors="replace")))


def read(path: str) -> File:
    """A file that can't be read or parsed is an empty one."""
    linecache.checkcache(path)
    text = "".join(linecache.getlines(path))
    if path == "<string>" and "-c" in sys.orig_argv[:-1]:
        text = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    try:
        with _parsing:
            return _parse(text)
    except (SyntaxError, ValueError):
        return _parse("")


def lines_of(part: ast.stmt) -> range:
    """The numbers of a statement's lines, with its decorators'."""
    first = min(each.lineno for each in (part, *getattr(part, "decorator_list", ())))
    return range(first, (part.end_lineno or first) + 1)


def blocks(part: ast.AST) -> Iterator[list[ast.stmt]]:
    """The lists of statements that lie directly in it."""
    for holder in (part, *getattr(part, "handlers", ()), *getattr(part, "cases", ())):
        fields = (getattr(holder, name, None) for name in ("body", "orelse", "finalbody"))
        yield from (each for each in fields if isinstance(each, list))


def _is_at(part: ast.stmt, line: int, column: int | None) -> bool:
    if column is None or line < part.lineno:
        return line in lines_of(part)
    return (part.lineno, part.col_offset) <= (line, column) < (part.end_lineno or 0, part.end_col_offset or 0)


def _calls_us(part: ast.stmt) -> bool:
    return any(isinstance(each, ast.Attribute) and each.attr in _OUR_CALLS for each in ast.walk(part))


class Position(NamedTuple):
    """Where one frame stands in its function."""

    function: ast.FunctionDef | None
    statements: list[ast.stmt]
    """Those that the line lies in, the innermost first."""
    rests: list[list[ast.stmt]]
    """For each of them: what follows it in its block."""

    @classmethod
    def of(cls, place: Place) -> Position:
        found, part, column = cls(None, [], []), read(place.path).tree, _column(place)
        while inner := [
            (each, block[at + 1 :])
            for block in blocks(part)
            for at, each in enumerate(block)
            if _is_at(each, place.line, column)
        ]:
            if len(inner) > 1:  # with no column, the last that looks like a call of ours is the best guess
                inner = [each for each in reversed(inner) if _calls_us(each[0])] or inner
            part, rest = inner[0]  # type: ignore[assignment]
            if isinstance(part, ast.FunctionDef):
                found = cls(part, [], [])
            else:
                found = cls(found.function, [inner[0][0], *found.statements], [rest, *found.rests])
        return found


def _home(value: Any) -> ModuleType | None:
    """The script's own module that a value is, or that has its class or function."""
    if callable(value) and type(value) is not FunctionType:  # a cached or a compiled function
        value = inspect.getattr_static(value, "__wrapped__", value)
    if isinstance(value, ModuleType):
        name = vars(value).get("__name__")
    else:
        name = (value if type(value) is FunctionType or isinstance(value, type) else type(value)).__module__
    return None if classes.is_library(name) or type(found := sys.modules.get(str(name))) is not ModuleType else found


def _text_of(scope: Mapping[str, Any]) -> str:
    """The source of the module that has those variables. Parsing all of a large package would take seconds."""
    return "".join(linecache.getlines(str(scope.get("__file__"))))


def _words(scope: Mapping[str, Any]) -> set[str]:
    return set(re.findall(r"\w+", _text_of(scope)))


def updated_attributes(scopes: Iterable[Mapping[str, Any]]) -> frozenset[str]:
    """Those to which some modules give a new value from the old one, as `a.n += 1` and `a.u = f(a.u)` do."""
    return frozenset(name for scope in scopes for _, name in _UPDATE.findall(_text_of(scope)))


def helper_modules(values: Iterable[Any]) -> Iterator[ModuleType]:
    """The script's own imported modules, the nearest first, but for those that are running.

    A module counts if one of some `values` leads to it, or if the source of one that counts has its name. So a
    debugger's modules do not.
    """
    running = {id(each.f_globals): each.f_globals for each in script_frames()}
    own = {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType and _home(each)}
    seen, waiting, words = set(running), deque(values), set[str]().union(*map(_words, running.values()))
    while True:
        is_reached = bool(waiting)
        if is_reached:
            module = _home(waiting.popleft())
        elif named := [name for name in own if name.rpartition(".")[2] in words]:
            module = own.pop(min(named))
        else:
            return
        if module and id(vars(module)) not in seen and module.__name__ != "__main__":
            seen.add(id(vars(module)))
            # A package holds each of its modules that anything has imported.
            is_whole = is_reached or "__path__" not in vars(module)
            waiting += (each for each in list(vars(module).values()) if is_whole or type(each) is not ModuleType)
            words |= _words(vars(module))
            yield module


class Source:
    """The files of the running frames, and those of the script's own that their variables lead to."""

    def __init__(self, places: Sequence[Place], values: Iterable[Any]) -> None:
        homes = {vars(each).get("__file__") for each in map(_home, values) if each}
        paths = [*(each.path for each in places), *sorted(filter(None, homes))]
        self.files = [read(path) for path in list(dict.fromkeys(paths))[:MAX_FILES]]
        self.functions: dict[str, list[ast.FunctionDef]] = {}
        for function in (each for file in self.files for each in file.functions):
            self.functions.setdefault(function.name, []).append(function)

    @functools.cached_property
    def methods(self) -> set[ast.AST]:
        return {each for file in self.files for each in file.methods}

    def changing(self, keys: set[str]) -> list[ast.FunctionDef]:
        """The functions that may change any of those."""
        return [each for file in self.files for each, changed in file.functions.items() if keys & changed]

    @functools.cached_property
    def changeable(self) -> set[str]:
        """All that any function may change."""
        return set[str]().union(*(each for file in self.files for each in file.functions.values()))
