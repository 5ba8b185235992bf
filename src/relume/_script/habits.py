"""What the loop in which the script stands does with its variables, from one step to the next."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

from relume._format.document import digest
from relume._script.flow import CHANCE, RESTORED, Arrival, Flow
from relume._script.source import LOOPS, MAX_FILES, Place, Position, Source, helper_modules, place_of, script_frames

_MAX_KEPT = 16
_latest: dict[tuple[Any, ...], tuple[Flow, Flow]] = {}


def running_places() -> list[Place]:
    """Where each of the script's running functions stands, the innermost first."""
    return list(map(place_of, script_frames()))


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's variables. For a module's frame, none."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    found = dict(table := frame.f_locals)
    if type(table) is dict and sys.getrefcount(table) <= 3:
        table.clear()  # before Python 3.13 it is a copy itself, which would keep the values alive
    return found


def visible(scope: dict[str, Any]) -> dict[str, Any]:
    """The variables of a scope, without Python's own and a notebook's."""
    hidden = scope["get_ipython"]().user_ns_hidden if "get_ipython" in scope else ()
    names = (name for name in list(scope) if type(name) is str and name.isidentifier() and name not in hidden)
    return {name: scope[name] for name in names if name.strip("_") and not name.startswith("__")}


def variables_of(frames: Sequence[FrameType], helpers: Iterable[ModuleType] = ()) -> dict[str, Any]:
    """Those of the frames and their modules, the outermost first, and then those of the helper modules.

    An inner one hides an outer one of its name.
    """
    found: dict[str, Any] = {}
    for frame in reversed(frames):
        found |= visible(frame.f_globals)
    for frame in reversed(frames):
        found |= visible(locals_of(frame))
    names = {id(each): name for name, each in found.items()}
    for module in helpers:
        name = names.get(id(module)) or (f"{module.__name__}.py" if module.__name__ in found else module.__name__)
        found |= {name: module} | {f"{name}.{inner}": value for inner, value in visible(vars(module)).items()}
    return found


def _is_in(loop: ast.For | ast.While, places: Iterable[Place], path: str) -> bool:
    return any(each.path == path and loop.body[0].lineno <= each.line <= (loop.end_lineno or 0) for each in places)


class Habits:
    """Make it at a step's boundary. It holds none of the script's values."""

    def __init__(self, resumed_at: Sequence[Place]) -> None:
        """`resumed_at` is where the script stood when it resumed. A loop around that is no part of this job."""
        frames = script_frames()
        places = list(map(place_of, frames))
        positions = list(map(Position.of, places))
        loops = [
            each
            for place, position in zip(places, positions, strict=True)
            for each in position.statements
            if isinstance(each, LOOPS) and not _is_in(each, resumed_at, place.path)
        ]
        self.has_loop = bool(loops)
        """False if the loop is a library's, or the source is not to be had."""
        inside = (at for at, position in enumerate(positions) if loops and loops[0] in position.statements)
        self._frames_in_step = next(inside, 0)
        values = variables_of(frames[self._frames_in_step :]).values()
        self._helpers = list(islice(helper_modules(values), MAX_FILES))
        self.source = source = Source([*places, *resumed_at], self.variables().values())
        self.checksum = digest("".join(each.checksum for each in source.files).encode())[:16]
        """Of the source."""
        self.loop = Flow(source, {each.function for each in positions[self._frames_in_step :]})
        """The code that runs from here until it is here again."""
        self.start = Flow(source, {each.function for each in positions}, next(iter(loops), None))
        """The code between the resume and the innermost loop."""
        if (key := (*places, None, *resumed_at, self.checksum)) in _latest:  # a sweep starts many jobs in one place
            self.loop, self.start = _latest[key]
            return
        self._go_round(positions, loops)
        with suppress(Arrival):
            for position in map(Position.of, resumed_at if loops else ()):
                self._start_from(position, loops[0])
        if len(_latest) == _MAX_KEPT:
            _latest.clear()
        _latest[key] = self.loop, self.start

    def _go_round(self, positions: list[Position], loops: Sequence[ast.stmt]) -> None:
        left = list(loops)
        for position in positions[self._frames_in_step :]:
            for statement, rest in zip(position.statements, position.rests, strict=True):
                if isinstance(statement, LOOPS) and statement in left:
                    self.loop.run_loop(statement, set(), is_outer=True)
                    left.remove(statement)
                self.loop.run(rest if left else (), set())

    def _start_from(self, position: Position, loop: ast.stmt) -> None:
        if position.statements[:1] == [loop]:
            raise Arrival
        for statement in position.statements[:1]:
            if isinstance(statement, (ast.For, ast.While)):
                self.start.run(statement.body, set())
            else:
                self.start.run([statement], {RESTORED})
        for rest in position.rests:
            self.start.run(rest, set())

    def variables(self) -> dict[str, Any]:
        """Those that outlive a step. Call it at a boundary."""
        return variables_of(script_frames()[self._frames_in_step :], self._helpers)

    def is_restored(self, keys: Iterable[str], tracked: Iterable[str] = ()) -> bool:
        """Whether the script makes it anew from what `resume()` has given, or from the `tracked` variables."""
        made = self.start.behind(self.start.written.intersection(keys))
        return RESTORED in made or not made.isdisjoint(tracked)

    @property
    def draws_entropy(self) -> bool:
        return CHANCE in self.loop.effects
