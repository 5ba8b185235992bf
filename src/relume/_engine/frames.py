"""Where a thread of the program stands: in which loop, and on its way out of one by which door.

A generator hears of a `break` only once nothing refers to it any more, and can't tell that from an exception. The
bytecode of the frame that runs the loop shows both.
"""

from __future__ import annotations

import dis
import functools
import inspect
from bisect import bisect_right
from types import CodeType, FrameType
from typing import NamedTuple

Stack = list[tuple[CodeType, int]]
"""Each frame's code and offset, the innermost first."""


class Loop(NamedTuple):
    """A loop's stretch of bytecode."""

    code: CodeType
    offsets: range


def stack_of(frame: FrameType | None) -> Stack:
    """It holds no frame, and so none of the program's variables."""
    stack = []
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _instruction(code: CodeType, offset: int) -> dis.Instruction:
    listed = _instructions(code)
    return listed[bisect_right(listed, offset, key=lambda each: each.offset) - 1]


def _line(code: CodeType, offset: int) -> int:
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


def loops_around(stack: Stack) -> list[Loop]:
    """The `for` statement that is asking for its next item, or else every loop that the stack lies in."""
    loops = []
    for code, offset in stack:
        if code.co_flags & inspect.CO_GENERATOR:  # a wrapper's, such as a progress bar's
            continue
        if (here := _instruction(code, offset)).opname == "FOR_ITER":
            return [Loop(code, range(here.offset, here.argval))]
        jumps = (each for each in _instructions(code) if each.opcode in (*dis.hasjrel, *dis.hasjabs))
        backward = (range(each.argval, each.offset + 1) for each in jumps)
        loops += [Loop(code, offsets) for offsets in backward if offset in offsets]
    return loops


def _position(loops: list[Loop], stack: Stack) -> dis.Instruction | None:
    for loop in loops:
        for code, offset in stack:
            if code is loop.code and offset in loop.offsets and not _follows(loop, offset):
                return _instruction(code, offset)
    return None


def _follows(loop: Loop, offset: int) -> bool:
    """Since Python 3.12, a short end of a function is copied to where a `break` would have jumped from."""
    line, first = _line(loop.code, offset), _line(loop.code, loop.offsets.start)
    for each in _instructions(loop.code):
        if each.offset >= loop.offsets.stop:
            if (after := _line(loop.code, each.offset)) not in (0, first):
                return first < after <= line
            if each.opname.startswith("RETURN"):
                break
    return False


def is_inside(loops: list[Loop], stack: Stack) -> bool:
    return _position(loops, stack) is not None


def is_breaking(loops: list[Loop], stack: Stack) -> bool | None:
    """While a loop's iterator is dropped: True for a `break` or `return`, False for an exception, None if too late."""
    here = _position(loops, stack)
    return here and here.opname in ("POP_TOP", "POP_ITER")


def is_from_compiled_code(error: BaseException) -> bool:
    """Whether no `raise` statement has made it."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace is not None and _instruction(trace.tb_frame.f_code, trace.tb_lasti).opname != "RAISE_VARARGS"
