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

from relume._drill.trace import Variable
from relume._drill.variables import is_users, running_frames

CARRIED = "carried"
"""The loop acts on the value before it overwrites it."""
SET_LATE = "set late"
"""The same, but the script sets it between the restore and the loop."""
IDLE = "idle"
"""The loop overwrites the value first, or only counts with it and logs it."""

Lines = dict[CodeType, int]

_LOGGING = re.compile(r"(?:^|[._])(?:p?print|log|logger|logging|warn|write|writer|flush|report|p?bar|tqdm)(?:$|[._])")
PURE = re.compile(r"abs|float|format|int|item|len|max|mean|min|round|str|sum|time|monotonic|perf_counter")
_PART = re.compile(r"""\.(\w+)|\[['"](.*?)['"]\]""")


def running_lines() -> Lines:
    """Where each of the script's running functions is, innermost first."""
    lines: Lines = {}
    for frame in running_frames():
        if is_users(str(frame.f_globals.get("__name__"))):
            lines.setdefault(frame.f_code, frame.f_lineno)
    return lines


def _path_keys(path: str) -> list[str]:
    return [re.split(r"[.\[]", path)[0], *(f".{name or item}" for name, item in _PART.findall(path))]


def _key(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return f".{name}"
        case ast.Subscript(value=base):
            return _key(base)
    return None


class _Flow:
    """Runs through source code, and follows the first value of each name to whatever has an effect."""

    def __init__(self, functions: Iterable[ast.FunctionDef], variables: Iterable[Variable]) -> None:
        self.used: set[str] = set()
        self.written: set[str] = set()
        self.unread = list(functions)
        self.sources: dict[str, set[str]] = {}
        """The names whose first values each name holds by now, if that is not just its own."""
        self._locals: dict[str, set[str]] = {}
        self._items: defaultdict[str | None, set[str]] = defaultdict(set)
        self._functions: defaultdict[str, list[ast.FunctionDef]] = defaultdict(list)
        for function in self.unread:
            self._functions[function.name].append(function)
        plain: set[str] = set()
        others: set[str] = set()
        for variable in variables:
            keys = _path_keys(variable.name)
            (plain if variable.kind == "value" else others).add(keys[-1])
            if len(keys) > 1 and variable.name.endswith("]"):
                self._items[keys[-2]].add(keys[-1])
        self._untracked = plain - others

    def _held(self, key: str | None) -> set[str]:
        return set() if key is None else self._locals.get(key, self.sources.get(key, {key}))

    def read(self, node: ast.AST, deciders: set[str], *, is_logged: bool = False, is_whole: bool = True) -> set[str]:
        """The first values that an expression depends on. `deciders` has those that decide whether it runs."""
        key = _key(node)
        found = self._held(key).union(*map(self._held, self._items[key] if is_whole else ()))
        for child in ast.iter_child_nodes(node):
            is_base = key is not None and child is getattr(node, "value", None)
            if isinstance(node, ast.Call) and child is node.func and isinstance(child, ast.Attribute):
                child = child.value  # a method may read all of its object
            found |= self.read(child, deciders, is_logged=is_logged, is_whole=not is_base)
        if isinstance(node, ast.Call):
            name = (_key(node.func) or "").lstrip(".")
            if self._call(name, deciders, found) or not (is_logged or PURE.fullmatch(name)):
                self.used |= found | deciders
        return found

    def _call(self, name: str, deciders: set[str], given: set[str]) -> bool:
        """Runs the script's functions of that name. Returns whether it has any."""
        for function in self._functions[name]:
            self.enter(function, deciders, given)
        return bool(self._functions[name])

    def enter(self, function: ast.FunctionDef, deciders: set[str], given: set[str]) -> None:
        """Runs one of the script's functions on arguments that hold `given`, unless it has run before."""
        if function not in self.unread:
            return
        self.unread.remove(function)
        nodes = list(ast.walk(function))
        own = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        own |= {each.arg for each in nodes if isinstance(each, ast.arg)}
        shared = {name for each in nodes if isinstance(each, (ast.Global, ast.Nonlocal)) for name in each.names}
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

    def run(self, nodes: Iterable[ast.AST], deciders: set[str]) -> None:
        """Runs statements. Every loop among them runs once."""
        for node in nodes:
            match node:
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
                    self._call(
                        ast.unparse(name).rpartition(".")[2], deciders, given
                    )  # it may do more than its name says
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
                    self.used |= deciders | self.read(node, deciders)
                case ast.expr():
                    self.used |= self.read(node, deciders)
                case ast.FunctionDef() | ast.ClassDef() | ast.Assert():
                    pass
                case _:
                    self.run(ast.iter_child_nodes(node), deciders)


def script_files() -> list[str]:
    """The files of the script's own modules."""
    paths = (getattr(module, "__file__", None) for name, module in list(sys.modules.items()) if is_users(name))
    return [path for path in paths if isinstance(path, str)]


def parse_files(paths: Iterable[str]) -> dict[str, list[ast.AST]]:
    """The nodes of each file that can be read, outermost first."""
    nodes = {}
    for path in dict.fromkeys(paths):
        with suppress(OSError, SyntaxError, ValueError, TypeError):
            nodes[path] = list(ast.walk(ast.parse(Path(path).read_bytes())))
    return nodes


def _uses(variables: Mapping[str, Variable], resumed_at: Lines) -> dict[str, str]:
    lines = running_lines()
    files = parse_files([*(code.co_filename for code in lines), *script_files()])
    around: list[tuple[CodeType, ast.stmt]] = [
        (code, node)
        for code, line in lines.items()
        for node in reversed(files.get(code.co_filename, []))
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    loops = [(code, node) for code, node in around if isinstance(node, (ast.For, ast.While))]
    if not loops:  # the loop is a library's
        return {}
    # The set-up around the loop has run by now, and so have constructors.
    past = {node for _, node in around if isinstance(node, ast.FunctionDef) and loops[0][1] in ast.walk(node)}
    functions = [node for nodes in files.values() for node in nodes if isinstance(node, ast.FunctionDef)]
    flow = _Flow((each for each in functions if each not in past and each.name != "__init__"), variables.values())
    for at, (code, loop) in enumerate(loops):
        rest = [each for each in loop.body if at and each.lineno > lines[code]]
        flow.run([*rest, loop, loop], set())  # twice, for a value that takes a step to arrive
    while flow.unread:  # a library may call these at any time
        flow.sources = {}
        flow.enter(flow.unread[0], set(), set())
    late = {
        _key(node)
        for code, line in resumed_at.items()
        for node in files.get(code.co_filename, [])
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store)
        if line <= node.lineno < next((loop.lineno for own, loop in loops if own is code), lines.get(code, 0))
    }
    uses = {}
    for name, variable in variables.items():
        keys = _path_keys(variable.name)
        if not flow.written.intersection(keys) <= flow.used:
            uses[name] = IDLE
        elif flow.used.intersection(keys):
            uses[name] = SET_LATE if late.intersection(keys) else CARRIED
    return uses


def with_uses(variables: Mapping[str, Variable], resumed_at: Lines) -> dict[str, Variable]:
    """`variables` with their `use` filled in where the source tells it. Call it from inside the loop."""
    uses = {}
    with suppress(Exception):  # odd source costs a hint, and must not end the script
        uses = _uses(variables, resumed_at)
    return {name: variable._replace(use=uses.get(name, "")) for name, variable in variables.items()}
