"""The script's own loops around a loader. A resume begins them anew, and must find its way back into them."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Collection
from types import CodeType, FrameType
from typing import NamedTuple

from relume._engine import frames
from relume._script.source import script_frames
from relume._state import variables

Statement = tuple[CodeType, int]
"""A `for` statement: its function's code, and the offset at which it asks for an item."""


class _For(NamedTuple):
    """A `for` statement's stretch of bytecode, and the variable in which it may count epochs."""

    offsets: range
    variable: str | None
    is_local: bool


@functools.lru_cache(maxsize=64)
def _statements(code: CodeType) -> list[_For]:
    listed, found = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"], []
    lines = [0, *(start for start, _ in dis.findlinestarts(code))]
    for at, each in enumerate(listed):
        if each.opname == "FOR_ITER":
            store = next((part for part in listed[at:] if part.opname.startswith("STORE_")), each)
            name = store.argval[0] if isinstance(store.argval, tuple) else store.argval
            line = max(start for start in lines if start < each.offset)
            # `range(epochs - done)` counts what is left, and so begins at 0 with good reason.
            is_relative = any(
                (part.opname == "BINARY_SUBTRACT" or part.argrepr == "-") and type(before.argval) is not int
                for before, part in itertools.pairwise(part for part in listed[:at] if part.offset >= line)
            )
            is_local = bool(code.co_flags & inspect.CO_OPTIMIZED) and store.opname != "STORE_GLOBAL"
            found.append(_For(range(each.offset, each.argval), None if is_relative else name, is_local))
    return found


def _offset(frame: FrameType) -> int:
    code, offset = frame.f_code.co_code, frame.f_lasti
    while code[offset] == dis.EXTENDED_ARG:
        offset += 2
    return offset


def _around() -> list[tuple[FrameType, _For]]:
    """The innermost first. A generator is not inside the loops of its caller, who may leave them between two items."""
    found = []
    for frame in script_frames():
        found += [(frame, each) for each in reversed(_statements(frame.f_code)) if _offset(frame) in each.offsets[1:]]
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
    return found


def running_loops() -> list[Statement]:
    """The `for` statements whose bodies the script is in."""
    return [(frame.f_code, each.offsets.start) for frame, each in _around()]


def all_loops() -> list[frames.Loop]:
    """With the `while` statements."""
    return frames.loops_around([(each.f_code, each.f_lasti) for each in script_frames()])


def asking_statement() -> Statement | None:
    return next(((each.f_code, _offset(each)) for each in script_frames()), None)


@functools.lru_cache(maxsize=64)
def _way_on(code: CodeType, offset: int) -> int | None:
    """Where the code jumps back to after the call at that offset, or -1 if it returns. None if it does more."""
    listed = {each.offset: each for each in dis.get_instructions(code)}
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    ahead, has_result = offset + 2, True
    for each in listed.values():
        if each.offset < ahead:
            continue
        if "JUMP" in each.opname and each.argval <= each.offset:
            return int(each.argval)
        if each.opname.startswith("RETURN"):
            return -1
        is_header = not has_result and (lines[each.offset] or 0) < (lines[offset] or 0)  # of a `with` or a `while`
        if each.opname in ("JUMP_FORWARD", "JUMP_ABSOLUTE"):
            ahead = each.argval
        elif each.opname == "POP_TOP" and has_result:
            has_result = False
        elif not is_header and each.opname not in ("NOP", "POP_BLOCK", "LOAD_CONST", "EXTENDED_ARG"):
            return None
    return None


def is_round_over(statement: Statement | None) -> bool:
    """Whether the script's present call is the last thing in the body of that statement, or else of any loop."""
    for frame in script_frames():
        if (target := _way_on(frame.f_code, frame.f_lasti)) != -1:
            return target is not None and (not statement or (frame.f_code is statement[0] and target <= statement[1]))
    return True


class Site(NamedTuple):
    """Where the script asks a loader for a first batch."""

    statement: Statement | None
    """What goes through all the batches, unless the script takes them one by one."""
    is_generator: bool
    """Whether that hands them on, perhaps in the middle of a step."""
    counters: list[int]
    """The numbers at which the loops around it stand, the outermost first."""

    @classmethod
    def here(cls, made_in: list[Statement], outer: Collection[Statement]) -> Site:
        """`made_in` are the loops that ran when the iterator was made. Those in `outer` count no epochs."""
        if not (statement := asking_statement()) or running_loops() != made_in:
            return cls(None, False, [])
        code, offset = statement
        if dis.opname[code.co_code[offset]] not in ("FOR_ITER", "SEND", "YIELD_FROM"):
            return cls(None, False, [])
        counters = []
        for frame, each in reversed(_around()):
            if each.variable and (frame.f_code, each.offsets.start) not in outer:
                found = variables.pick({variables.scope_of(frame, is_local=each.is_local): [each.variable]})
                counters += [value for value in found.values() if type(value) is int]
        return cls((code, offset), bool(code.co_flags & inspect.CO_GENERATOR), counters)

    @property
    def form(self) -> list[int]:
        """What tells the training loop from a look at the data, also once the script has been edited."""
        return [int(self.statement is not None), len(self.counters)]


def is_first_item_unused() -> bool:
    """Whether the `for` statement that now asks for an item calls the first part of it `_`."""
    frame = script_frames()[0]
    return any(each.offsets.start == _offset(frame) and each.variable == "_" for each in _statements(frame.f_code))
