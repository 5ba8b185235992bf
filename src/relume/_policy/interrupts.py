"""Holding back a first Ctrl-C until a call has ended, so that the ranks stay in step and can still save."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")


def _is_in_call(frame: FrameType | None) -> bool:
    # The stack tells, where a flag could be left set by the very exception that we are guarding against.
    return frame is not None and any(each.f_code is uninterrupted.__code__ for each, _ in traceback.walk_stack(frame))


class _Handler:
    """Stands in for the program's handler of SIGINT."""

    def __init__(self, previous: Callable[[int, FrameType | None], object]) -> None:
        self.previous = previous
        self.is_holding = False
        self._process = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_holding or os.getpid() != self._process or not _is_in_call(frame):
            self.is_holding = True
            self.withdraw()
            return
        self.is_holding = True
        with suppress(OSError):
            os.write(2, b"relume: finishing the call under way; press Ctrl-C again to break it off\n")

    def withdraw(self) -> None:
        """Put the program's handler back, and give it the signal that it has missed."""
        current: object = signal.getsignal(signal.SIGINT)
        if current is self:
            signal.signal(signal.SIGINT, self.previous)
        if self.is_holding:
            self.is_holding = False
            self.previous(signal.SIGINT, sys._getframe())


def uninterrupted(action: Callable[[], _T]) -> _T:
    """Run `action`. A first Ctrl-C takes effect when it has ended, and a second at once."""
    previous: Any = signal.getsignal(signal.SIGINT)
    if isinstance(previous, _Handler):
        if _is_in_call(sys._getframe(1)):
            return action()
        previous = previous.previous
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        return action()
    handler = _Handler(previous)
    try:
        signal.signal(signal.SIGINT, handler)
        return action()
    finally:
        handler.withdraw()
