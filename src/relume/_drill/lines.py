"""The script's own lines that never ran after a restart: `LineWatch` sees what runs, and `Coverage` finds the rest."""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from types import FrameType
from typing import Any

from relume._drill.trace import StepLines
from relume._drill.variables import own_modules
from relume._script.flow import PURE
from relume._script.habits import running_places
from relume._script.source import LOOPS, Place, Position, Source, lines_of, place_of, read, script_frames
from relume._state.classes import is_library

_REWRITTEN = ("__compiled_fn", "__resume_at")
"""Names in the code that torch.compile runs for a function, whose lines say nothing of what it computes."""
_PRINTING = "p?print|log|log_dict|debug|info|warn|warning|error|flush|add_scalars?|set_description|set_postfix"
_HARMLESS = re.compile(rf"(?!choice|sample|get)(?:{_PRINTING}|{PURE.pattern})")  # those three may draw or take
_STEPPING = ("steps", "step", "save")
_SET_UP = ("is_available", "is_initialized", "get_rank", "get_world_size", "Get_rank", "Get_size")
_MAX_LETTERS = 60
_is_library = functools.cache(is_library)  # every call in a traced step asks


class LineWatch:
    """A tracer for the thread that makes it. It gives up on a step that it has slowed for `patience_s`."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s, self.resumed_at = patience_s, running_places()
        self._is_on = sys.gettrace() is None  # a debugger's or a coverage tool's stays
        if self._is_on:
            os.register_at_fork(after_in_child=lambda: sys.settrace(None))
            self.go_on()

    def go_on(self) -> None:
        """Watch the next step."""
        if not self._is_on:
            return
        self._ran: dict[Place, None] = {}
        self._compiled: set[Place] = set()
        self._deadline_s = time.monotonic() + self._patience_s
        for frame in script_frames():
            frame.f_trace = self._on_call(frame, "call", None)
        sys.settrace(self._on_call)

    def end_step(self) -> StepLines | None:
        """Pause, and give what has run since `go_on`; None if some of it was missed."""
        self._is_on = self._is_on and sys.gettrace() == self._on_call
        if not self._is_on:
            return None
        sys.settrace(None)
        return StepLines([*self._ran], [*self._compiled], self.resumed_at, running_places(), [*own_modules()])

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if time.monotonic() > self._deadline_s:
            sys.settrace(None)
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if type(module) is not str or _is_library(module):
            return None
        if any(name.startswith(_REWRITTEN) for name in code.co_names) or "dynamo_resume" in code.co_name:
            self._compiled.add(Place(code.co_filename, code.co_firstlineno))
            return None
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._ran[place_of(frame)] = None
            if time.monotonic() > self._deadline_s:
                sys.settrace(None)
        return self._on_line


def _called(part: ast.Call) -> str:
    return ast.unparse(part.func).rpartition(".")[2]


def _where(path: str, suite: Sequence[ast.stmt]) -> str:
    first, last = suite[0].lineno, suite[-1].end_lineno
    return f"{os.path.basename(path)}:{first}" + ("" if first == last else f"-{last}")


def _header(part: ast.stmt) -> str:
    text = ast.unparse(part).partition("\n")[0].removesuffix(":")
    return f"`{text}`" if len(text) <= _MAX_LETTERS else f"`{text[: _MAX_LETTERS - 1]}…`"


def _asks_about_launch(test: ast.AST) -> bool:
    """Whether it reads only how the job was launched, which no later step changes."""
    if isinstance(test, ast.Call):
        return _called(test) in _SET_UP
    return not isinstance(test, ast.Name) and all(map(_asks_about_launch, ast.iter_child_nodes(test)))


class Coverage:
    """The script's lines that ran in all restarts. Each of `launches` has one rank's steps, in order."""

    def __init__(self, launches: Sequence[Sequence[StepLines]]) -> None:
        everything = [each for launch in launches for each in launch]
        self._paths = dict.fromkeys(path for each in everything for path in (*dict(each.stack[::-1]), *each.files))
        self._functions = Source([Place(path, 0) for path in self._paths], ()).functions
        self._ran = {at for each in everything for at in each.ran}
        self._compiled = {at for each in everything for at in each.compiled}
        self._repeated = {at for launch in launches for each in launch[1:] for at in each.ran}
        """What ran after a launch's first step, and so is no set-up."""
        positions = {(*each.resumed_at, None, *each.stack): each for each in everything}.values()
        self._nests = {(*self._nest(each),) for each in positions} - {()}
        self._outermost = {nest[-1] for nest in self._nests}
        set_up = [at for each in positions for at in each.resumed_at]
        set_up += [Place(path, loop.lineno) for path, loop in self._outermost]
        self._outside = {Position.of(each).function for each in set_up}
        bodies = {(path, line) for path, loop in self._outermost for line in lines_of(loop)[1:]}
        self._in_loop = set(self._repeated)
        for each in everything:
            self._in_loop.update(dropwhile(lambda at: at not in bodies, each.ran))

    def _nest(self, lines: StepLines) -> list[tuple[str, ast.For | ast.While]]:
        """The loops around a step's end, innermost first. One around the resume too is a sweep, and is left out."""
        entered = {part for each in lines.resumed_at for part in Position.of(each).statements}
        around = ((each.path, part) for each in lines.stack for part in Position.of(each).statements)
        return [(path, part) for path, part in around if isinstance(part, LOOPS) and entered.isdisjoint(part.body)]

    def _has_run(self, path: str, part: ast.stmt) -> bool:
        return any((path, line) in self._ran for line in lines_of(part))

    def _is_idle(self, part: ast.AST, depth: int = 0) -> bool:
        """Whether it only prints, checks or fails, and so leaves nothing that a restart could lose."""
        match part:
            case ast.Raise() | ast.Assert() | ast.FunctionDef() | ast.ClassDef() | ast.AnnAssign(value=None):
                return True
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() | ast.Delete() | ast.Yield():
                return False
            case ast.Return() | ast.Break() | ast.Continue() if not depth:
                return False
            case ast.Call() if own := self._functions.get(_called(part)):
                if depth > 2 or not all(self._is_idle(each, depth + 1) for function in own for each in function.body):
                    return False
            case ast.Call() if not _HARMLESS.fullmatch(_called(part)):
                return False
        return all(self._is_idle(each, depth) for each in ast.iter_child_nodes(part))

    def _missed(self, path: str, suite: Sequence[ast.stmt], owner: ast.stmt | None, is_taken: bool) -> Iterator[str]:
        """`suite` never ran. It lies in `owner`'s body if `is_taken`, and else in its `else` or after it."""
        if all(map(self._is_idle, suite)) or (isinstance(owner, ast.If) and _asks_about_launch(owner.test)):
            return
        yield _where(path, suite) + (f", {'under' if is_taken else 'past'} {_header(owner)}" if owner else "")

    def _walk(self, path: str, suite: Sequence[ast.stmt], owner: ast.stmt, is_body: bool = True) -> Iterator[str]:
        ran = [at for at, part in enumerate(suite) if self._has_run(path, part)]
        if not ran:
            yield from self._missed(path, suite, owner, is_body)
            return
        yield from self._missed(path, suite[: ran[0]], None, False)  # in a generator that was under way
        for part in (suite[at] for at in ran):
            if isinstance(part, (ast.If, ast.For, ast.While, ast.With, ast.Try)):
                yield from self._walk(path, part.body, part)
                yield from self._walk(path, getattr(part, "orelse", []), part, is_body=False)
            for case in getattr(part, "cases", ()):
                yield from self._walk(path, case.body, part)
        last = suite[ran[-1]]
        is_early_exit = isinstance(last, ast.If) and isinstance(last.body[-1], (ast.Return, ast.Continue))
        yield from self._missed(path, suite[ran[-1] + 1 :], last if is_early_exit else None, False)

    def _later_loops(self, path: str, loop: ast.stmt) -> Iterator[str]:
        """Those after `loop` in its function that seem to end steps too, as a second phase of training does."""
        waiting = list(ast.iter_child_nodes(Position.of(Place(path, loop.lineno)).function or read(path).tree))
        for part in waiting:
            if isinstance(part, LOOPS):
                steps = (each for each in ast.walk(part) if isinstance(each, ast.Call) and _called(each) in _STEPPING)
                if part.lineno >= lines_of(loop).stop and not self._has_run(path, part) and any(steps):
                    yield f"{_where(path, [part])}, the later loop {_header(part)}"
            elif not isinstance(part, (ast.FunctionDef, ast.ClassDef)):
                waiting += ast.iter_child_nodes(part)

    def branches(self, hooks: Iterable[tuple[str, int, str]]) -> list[str]:
        """All that never ran in the loop, in the functions that it called, and of a trainer's `hooks`."""
        found: list[str] = []
        for nest in sorted(self._nests, key=lambda nest: (nest[-1][0], nest[-1][1].lineno)):
            path, loop = nest[-1]
            found += [*self._walk(path, loop.body, loop), *self._later_loops(path, loop)]
            for path, loop in nest[:0:-1]:
                if not any((path, line) in self._repeated for line in range(loop.lineno, loop.body[0].lineno)):
                    found.append(f"{os.path.basename(path)}:{loop.lineno}, the next round of {_header(loop)}")
        names = {(path, line): name for path, line, name in hooks}
        for path, part in ((own, each) for own in self._paths for each in read(own).functions):
            if part in self._outside or any(own == path and line in lines_of(part) for own, line in self._compiled):
                continue
            name = names.get((path, lines_of(part).start))
            own = [each for each in part.body if not isinstance(each, (ast.FunctionDef, ast.ClassDef))]
            lines = {(path, line) for each in own for line in lines_of(each)}
            if lines & (self._ran if name else self._in_loop):
                found += self._walk(path, part.body, part)
            elif name and not all(self._is_idle(each, 1) for each in part.body):
                found.append(f"{_where(path, [part])}, {name}()")
        return list(dict.fromkeys(found))
