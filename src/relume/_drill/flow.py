"""What the script's loop does with the value that each variable has when it starts, as told by the source.

Variables go by their names alone: `batch` for a plain one, `.batch` for any attribute or dict item of that name.
"""

from __future__ import annotations

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType

from relume._drill.trace import Line, Variable
from relume._drill.variables import is_users, running_frames

CARRIED = "carried"
"""The loop acts on the value before it overwrites it."""
SET_LATE = "set late"
"""The same, but the script sets it between the restore and the loop."""
IDLE = "idle"
"""The loop overwrites the value first, or only counts with it and logs it."""

Running = dict[CodeType, int]
LOOPS = (ast.For, ast.While)

_LOGGING = re.compile(r"(?:^|[._])(?:p?print|log|logger|logging|warn|write|writer|flush|report|p?bar|tqdm)(?:$|[._])")
PURE = re.compile(r"abs|float|format|int|item|len|max|mean|min|round|str|sum|time|monotonic|perf_counter")
_PART = re.compile(r"""\.(\w+)|\[['"](.*?)['"]\]""")


def running_lines() -> Running:
    """Where each of the script's running functions is, innermost first."""
    lines: Running = {}
    for frame in running_frames():
        if is_users(str(frame.f_globals.get("__name__"))):
            lines.setdefault(frame.f_code, frame.f_lineno)
    return lines


def script_files() -> list[str]:
    """The files of the script's own modules."""
    paths = (getattr(module, "__file__", None) for name, module in list(sys.modules.items()) if is_users(name))
    return [path for path in paths if isinstance(path, str)]


def lines_of(part: ast.stmt) -> range:
    """The numbers of a statement's lines, with its decorators'."""
    first = min(each.lineno for each in (part, *getattr(part, "decorator_list", ())))
    return range(first, (part.end_lineno or first) + 1)


class Source:
    """The script's code, parsed: each readable file's syntax, outermost first, and its functions by name."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.files: dict[str, list[ast.AST]] = {}
        self.functions: dict[str, list[ast.FunctionDef]] = {}
        for path in dict.fromkeys(paths):
            with suppress(OSError, SyntaxError, ValueError, TypeError):
                self.files[path] = list(ast.walk(ast.parse(Path(path).read_bytes())))
            for part in self.files.get(path, ()):
                if isinstance(part, ast.FunctionDef):
                    self.functions.setdefault(part.name, []).append(part)

    def around(self, lines: Iterable[Line]) -> list[tuple[str, ast.stmt]]:
        """The statements that each line lies in, outermost first."""
        parts = ((path, line, part) for path, line in lines for part in self.files.get(path, []))
        return [(path, part) for path, line, part in parts if isinstance(part, ast.stmt) and line in lines_of(part)]


def _path_keys(path: str) -> list[str]:
    return [re.split(r"[.\[]", path)[0], *(f".{name or item}" for name, item in _PART.findall(path))]


def _key(part: ast.AST) -> str | None:
    match part:
        case ast.Name(id=name):
            return name
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return f".{name}"
        case ast.Subscript(value=base):
            return _key(base)
    return None


class _Flow:
    """A pass through the script's code that follows the first value of each name to whatever has an effect."""

    def __init__(self, source: Source, past: set[ast.FunctionDef], variables: Iterable[Variable]) -> None:
        """The functions in `past` have run by now, and so have constructors."""
        self.used: set[str] = set()
        self.written: set[str] = set()
        self._functions = {name: [each for each in some if each not in past] for name, some in source.functions.items()}
        self._functions.pop("__init__", None)
        self.unread = [each for some in self._functions.values() for each in some]
        self.sources: dict[str, set[str]] = {}
        """The names whose first values each name holds by now, if that is not just its own."""
        self._locals: dict[str, set[str]] = {}
        self._items: defaultdict[str | None, set[str]] = defaultdict(set)
        plain: set[str] = set()
        others: set[str] = set()
        for variable in variables:
            keys = _path_keys(variable.name)
            (plain if variable.kind == "value" else others).add(keys[-1])
            if len(keys) > 1 and variable.name.endswith("]"):
                self._items[keys[-2]].add(keys[-1])
        self._untracked = plain - others

    def use_of(self, variable: Variable, late: set[str | None]) -> str:
        """What the code has done with its first value. `late` has the names that are set after the restore."""
        keys = _path_keys(variable.name)
        if not self.written.intersection(keys) <= self.used:
            return IDLE
        if not self.used.intersection(keys):
            return ""
        return SET_LATE if late.intersection(keys) else CARRIED

    def _held(self, key: str | None) -> set[str]:
        return set() if key is None else self._locals.get(key, self.sources.get(key, {key}))

    def read(self, part: ast.AST, deciders: set[str], *, is_logged: bool = False, is_whole: bool = True) -> set[str]:
        """The first values that an expression depends on. `deciders` has those that decide whether it runs."""
        key = _key(part)
        found = self._held(key).union(*map(self._held, self._items[key] if is_whole else ()))
        for child in ast.iter_child_nodes(part):
            is_base = key is not None and child is getattr(part, "value", None)
            if isinstance(part, ast.Call) and child is part.func and isinstance(child, ast.Attribute):
                child = child.value  # a method may read all of its object
            found |= self.read(child, deciders, is_logged=is_logged, is_whole=not is_base)
        if isinstance(part, ast.Call):
            name = (_key(part.func) or "").lstrip(".")
            if self._call(name, deciders, found) or not (is_logged or PURE.fullmatch(name)):
                self.used |= found | deciders
        return found

    def _call(self, name: str, deciders: set[str], given: set[str]) -> bool:
        """Runs the script's functions of that name. Returns whether it has any."""
        for function in self._functions.get(name, ()):
            self.enter(function, deciders, given)
        return bool(self._functions.get(name))

    def enter(self, function: ast.FunctionDef, deciders: set[str], given: set[str]) -> None:
        """Runs one of the script's functions on arguments that hold `given`, unless it has run before."""
        if function not in self.unread:
            return
        self.unread.remove(function)
        parts = list(ast.walk(function))
        own = {each.id for each in parts if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        own |= {each.arg for each in parts if isinstance(each, ast.arg)}
        shared = {name for each in parts if isinstance(each, (ast.Global, ast.Nonlocal)) for name in each.names}
        outer, self._locals = self._locals, dict.fromkeys(own - shared, given)
        self.run(function.body, deciders)
        self._locals = outer

    def _write(self, target: ast.AST, values: set[str], *, is_update: bool = False) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            for each in target.elts:
                self._write(each, values)
            return
        key = _key(target)
        if isinstance(target, ast.Subscript) and key == _key(target.value):
            values = values | self.read(target.slice, set())
            is_update |= ast.unparse(target.slice) not in (":", "...")
        if key is None or key in self._locals:
            self.used |= values
            return
        if (is_update or not isinstance(target, ast.Name)) and key not in self._untracked:
            self.used |= values  # it may change what is tracked
        self.written.add(key)
        self.sources[key] = values | self._held(key) if is_update else values

    def run(self, parts: Iterable[ast.AST], deciders: set[str]) -> None:
        """Runs statements. Every loop among them runs once."""
        for part in parts:
            match part:
                case ast.Assign(targets=targets, value=value):
                    values = self.read(value, deciders) | deciders
                    for target in targets:
                        self._write(target, values)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._write(target, self.read(value, deciders) | deciders)
                case ast.AugAssign(target=target, value=value) | ast.Expr(
                    ast.Call(func=ast.Attribute(value=target, attr="append"), args=[value])
                ):
                    self._write(target, self.read(value, deciders) | deciders, is_update=True)
                case ast.Expr(ast.Call(func=name, args=args, keywords=named)) if _LOGGING.search(ast.unparse(name)):
                    given = set[str]().union(*(self.read(each, deciders, is_logged=True) for each in (*args, *named)))
                    # It may do more than its name says.
                    self._call(ast.unparse(name).rpartition(".")[2], deciders, given)
                case ast.If(test=test, body=body, orelse=orelse):
                    inner, before = deciders | self.read(test, deciders), dict(self.sources)
                    self.run(body, inner)
                    taken, self.sources = self.sources, before
                    self.run(orelse, inner)
                    self.sources = {key: taken.get(key, {key}) | self._held(key) for key in taken | self.sources}
                case ast.For(target=target, iter=items, body=body):
                    self.used |= self.read(items, deciders)
                    self._write(target, set(deciders))
                    self.run(body, deciders)
                case ast.Break() | ast.Continue() | ast.Return():
                    self.used |= deciders | self.read(part, deciders)
                case ast.expr():
                    self.used |= self.read(part, deciders)
                case ast.FunctionDef() | ast.ClassDef() | ast.Assert():
                    pass
                case _:
                    self.run(ast.iter_child_nodes(part), deciders)


def _uses(variables: Mapping[str, Variable], resumed_at: Running) -> dict[str, str]:
    lines = running_lines()
    source = Source([*(code.co_filename for code in lines), *script_files()])
    around = [(code, part) for code in lines for _, part in reversed(source.around([(code.co_filename, lines[code])]))]
    loops = [(code, part) for code, part in around if isinstance(part, LOOPS)]
    if not loops:  # the loop is a library's
        return {}
    set_up = {part for _, part in around if isinstance(part, ast.FunctionDef) and loops[0][1] in ast.walk(part)}
    flow = _Flow(source, set_up, variables.values())
    for at, (code, loop) in enumerate(loops):
        rest = [each for each in loop.body if at and each.lineno > lines[code]]
        flow.run([*rest, loop, loop], set())  # twice, for a value that takes a step to arrive
    while flow.unread:  # a library may call these at any time
        flow.sources = {}
        flow.enter(flow.unread[0], set(), set())
    late = {
        _key(part)
        for code, line in resumed_at.items()
        for part in source.files.get(code.co_filename, [])
        if isinstance(part, (ast.Name, ast.Attribute, ast.Subscript)) and isinstance(part.ctx, ast.Store)
        if line <= part.lineno < next((loop.lineno for own, loop in loops if own is code), lines.get(code, 0))
    }
    return {name: flow.use_of(variable, late) for name, variable in variables.items()}


def with_uses(variables: Mapping[str, Variable], resumed_at: Running) -> dict[str, Variable]:
    """`variables` with their `use` filled in where the source tells it. Call it from inside the loop."""
    uses = {}
    with suppress(Exception):  # odd source costs a hint, and must not end the script
        uses = _uses(variables, resumed_at)
    return {name: variable._replace(use=uses.get(name, "")) for name, variable in variables.items()}
