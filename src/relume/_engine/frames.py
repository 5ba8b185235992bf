"""Where a thread of the program stands: in which loop, and on its way out of one by which door.

A generator hears of a `break` only once nothing refers to it any more, and can't tell that from an exception. The
bytecode of the frame that runs the loop shows both.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import inspect
import os
import sys
from bisect import bisect_right
from types import CodeType, FrameType
from typing import NamedTuple

Stack = list[tuple[CodeType, int]]
"""Each frame's code and offset, the innermost first."""


_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__


class WayOut(enum.IntEnum):
    """How a loop was left inside a step. Where ranks differ, the highest counts."""

    UNKNOWN = 0
    RAN_OUT = 1
    """Something around the steps, such as `zip` or `islice`, has ended."""
    BREAK = 2
    ERROR = 3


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
    at = bisect_right(listed, offset, key=lambda each: each.offset) - 1
    return next(each for each in listed[at:] if each.opname != "EXTENDED_ARG")


@functools.lru_cache(maxsize=64)
def _backward_jumps(code: CodeType) -> list[range]:
    jumps = []
    for each in _instructions(code):
        if each.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # handlers lie at the end, and jump back without being loops
        if each.opcode in (*dis.hasjrel, *dis.hasjabs) and each.argval <= each.offset:
            jumps.append(range(each.argval, each.offset + 1))
    return jumps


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
        loops += [Loop(code, offsets) for offsets in _backward_jumps(code) if offset in offsets]
    return loops


def is_last_in_loop() -> bool:
    """Whether the program's loop does nothing more in this round, once its present call of Relume returns."""
    for code, offset in stack_of(sys._getframe()):
        if code.co_flags & inspect.CO_GENERATOR or code.co_filename.startswith(_OURS):
            continue
        if _instruction(code, offset).opname == "FOR_ITER":
            return True
        end = min((each.stop for each in _backward_jumps(code) if offset in each), default=sys.maxsize)
        here = _instruction(code, offset).offset
        rest = (each.opname for each in _instructions(code) if here < each.offset < end)
        if any(name.startswith(("CALL", "STORE_ATTR")) for name in rest):
            return False
        if end < sys.maxsize:
            return True
    return False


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
    return any(
        code is loop.code and offset in loop.offsets and not _follows(loop, offset)
        for loop in loops
        for code, offset in stack
    )


def way_out(loops: list[Loop], stack: Stack) -> WayOut:
    """While a loop's iterator is being dropped. If something has held on to that, it is too late to tell."""
    for code, offset in stack:
        if ours := [loop for loop in loops if loop.code is code]:
            here = _instruction(code, offset)
            if here.opname in ("FOR_ITER", "END_FOR") or (here.opname, offset) == (
                "POP_ITER",
                ours[0].offsets.stop + 2,
            ):
                return WayOut.RAN_OUT
            if here.opname in ("POP_TOP", "POP_ITER"):
                return WayOut.BREAK
            if here.opname == "RERAISE" or is_inside(ours, stack):
                return WayOut.ERROR
    return WayOut.UNKNOWN


def is_from_compiled_code(error: BaseException) -> bool:
    """Whether no `raise` statement has made it."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace is not None and _instruction(trace.tb_frame.f_code, trace.tb_lasti).opname != "RAISE_VARARGS"
