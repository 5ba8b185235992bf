"""A schedule that a script under Accelerate has sized by the length of Relume's loader.

A torch loader's length counts all ranks' batches until it is prepared, and so a prepared scheduler steps once for each
rank. Relume's counts one rank's from the start. Only the script's source shows whether a schedule was sized by that.
"""

from __future__ import annotations

import ast
import numbers
import re
import sys
from types import FrameType
from typing import Any

from relume._engine.events import say, warn
from relume._script import source

_RANKS = re.compile(r"num_processes|world_size")


def asker() -> tuple[FrameType, int] | None:
    """The script's line that asks for the length, if Accelerate runs it on several ranks."""
    state = getattr(sys.modules.get("accelerate"), "PartialState", None)
    if state is None or state._shared_state.get("num_processes", 1) == 1:
        return None
    return next(((frame, frame.f_lineno) for frame in source.script_frames()), None)


def _names(part: ast.AST, context: type) -> set[str]:
    named = (each for each in ast.walk(part) if isinstance(each, (ast.Name, ast.Attribute)))
    return {ast.unparse(each) for each in named if isinstance(each.ctx, context)}


def _given(part: ast.stmt) -> set[str]:
    return {part.name} if isinstance(part, ast.FunctionDef) else _names(part, ast.Store)


def _value(frame: FrameType, name: str) -> Any:
    first, *rest = name.split(".")
    value = frame.f_locals.get(first, frame.f_globals.get(first))
    for each in rest:
        value = getattr(value, "__dict__", {}).get(each)
    return value


def _own_statements(part: ast.AST) -> list[ast.stmt]:
    """Those of one scope that give a name a value, in their order."""
    if isinstance(part, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.FunctionDef)):
        return [part]
    return [each for child in ast.iter_child_nodes(part) for each in _own_statements(child)]


def _counts_ranks(part: ast.AST, aliases: set[str]) -> bool:
    return bool(_RANKS.search(ast.unparse(part)) or aliases & _names(part, ast.Load))


def _aliases(frame: FrameType, statements: list[ast.stmt]) -> set[str]:
    """The numbers that the script has worked out from the number of ranks."""
    found: set[str] = set()
    for part in statements:
        if _counts_ranks(part, found):
            found |= {name for name in _names(part, ast.Store) if isinstance(_value(frame, name), numbers.Real)}
    return found


def _sized(frame: FrameType, line: int, statements: list[ast.stmt]) -> tuple[list[Any], list[ast.stmt]]:
    """The prepared schedulers that follow from that line, and the statements through which they do."""
    carriers: set[str] = set()
    way, names, schedulers = [], [], {}
    for part in statements:
        if line in source.lines_of(part) or carriers & _names(part, ast.Load):
            way.append(part)
            for name in _given(part):
                value = _value(frame, name)
                if type(value).__name__ == "AcceleratedScheduler":
                    schedulers[id(value)] = value
                    names.append(name)
                elif hasattr(value, "get_last_lr") or isinstance(value, numbers.Real) or hasattr(value, "__code__"):
                    carriers.add(name)
    needed, leading = set(names), []
    for part in reversed(way):
        if needed & _given(part):
            leading.append(part)
            needed |= _names(part, ast.Load) & carriers
    return list(schedulers.values()), leading


def keep_pace(frame: FrameType, line: int, *, is_prepared: bool) -> None:
    """Have each scheduler that was sized by the length asked for at that line step once for each step."""
    path = frame.f_code.co_filename
    scope = source.Position.of(source.Place(path, line)).function or source.read(path).tree
    statements = [each for child in scope.body for each in _own_statements(child)]
    schedulers, way = _sized(frame, line, statements)
    schedulers = [each for each in schedulers if each.step_with_optimizer and not each.split_batches]
    if not schedulers:
        return
    is_first = sys.modules["accelerate"].PartialState().is_main_process
    parts = [each for part in way for each in ast.walk(part) if isinstance(each, ast.BinOp)]
    aliases = _aliases(frame, statements)
    divides = any(isinstance(each.op, (ast.Div, ast.FloorDiv)) and _counts_ranks(each.right, aliases) for each in parts)
    if not any(_counts_ranks(each, aliases) for each in way):
        for each in schedulers:
            each.split_batches = True  # which is all that this flag does to a scheduler
        if is_first:
            say(f"the schedule is sized by len(loader) in line {line}, so it steps once a step, and not once a rank")
    elif is_first and (is_prepared or divides):
        warn(
            f"len(loader) in line {line} counts one rank's batches, also before prepare(). If the schedule takes it "
            "for all ranks', it ends early. Keep torch's loader, and use relume.accelerate.attach."
        )
