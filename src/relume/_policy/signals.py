"""SIGTERM and SIGUSR1 as a request to save and leave, and a first Ctrl-C held back until a call has ended.

The handlers only take note, so that the ranks stay in step and can still save.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, TypeVar

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_T = TypeVar("_T")


def _is_in_call(frame: FrameType | None) -> bool:
    # The stack tells, where a flag could be left set by the very exception that we are guarding against.
    return frame is not None and any(each.f_code is uninterrupted.__code__ for each, _ in traceback.walk_stack(frame))


class _Handler:
    """A handler of SIGINT that holds the first back, and then passes it to the program's."""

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


@contextmanager
def termination_put_off() -> Iterator[None]:
    """A SIGTERM that would end the process meanwhile does so afterwards."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


class _Watch:
    """The handler of SIGTERM and SIGUSR1. Signals belong to the process, so all Checkpointers share one."""

    uninterrupted = staticmethod(uninterrupted)

    def __init__(self) -> None:
        self.received: tuple[int, float] | None = None
        """The signal that no step boundary has answered yet, and when it came."""
        self._graces: dict[object, float] = {}
        self._grace_s = 0.0
        self._previous: dict[int, Any] = {}
        self._pipe: tuple[int, int] | None = None
        self._owns_wakeup = False
        self._is_answering = False
        self._forking = threading.local()

    def subscribe(self, owner: object, grace_s: float) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self._graces[owner] = grace_s
        self._grace_s = max(self._graces.values())
        if self._pipe is None:
            self._pipe = os.pipe()
            os.set_blocking(self._pipe[1], False)
            threading.Thread(target=self._guard, args=(self._pipe[0],), name="relume-signals", daemon=True).start()
        if self._previous:
            return
        self._is_answering = False
        for number in _SIGNALS:
            self._previous[number] = signal.signal(number, self._handle)
        # Python runs handlers only between bytecodes. This pipe hears even while a C call is stuck.
        other = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
        self._owns_wakeup = other == -1
        if not self._owns_wakeup:
            signal.set_wakeup_fd(other)

    def unsubscribe(self, owner: object) -> None:
        self._graces.pop(owner, None)
        if not self._graces and threading.current_thread() is threading.main_thread():
            self._restore()

    def _restore(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)
        if self._previous and self._owns_wakeup and self._pipe:
            other = signal.set_wakeup_fd(-1)
            if other != self._pipe[1]:
                signal.set_wakeup_fd(other)
        self._previous = {}

    def answer(self) -> None:
        """A boundary is saving: the process is not to be ended under it, by this signal or another."""
        self._is_answering = True
        self.received = None

    def _note(self, number: int) -> None:
        if self.received is None and not self._is_answering:
            self.received = number, time.monotonic()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._note(number)
        if self._pipe is not None:
            with suppress(OSError):
                os.write(self._pipe[1], b"\0")
        if callable(previous := self._previous.get(number)):
            previous(number, frame)
        elif not self._graces:  # left installed by a Checkpointer that another thread closed
            self._restore()
            signal.raise_signal(number)

    def _guard(self, pipe: int) -> None:
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        while True:
            received = self.received
            left_s = received[1] + self._grace_s - time.monotonic() if received else None
            if received and left_s is not None and left_s <= 0:
                name = signal.Signals(received[0]).name
                os.write(2, f"relume: no step ended within {self._grace_s:g} s of {name}; exiting\n".encode())
                os._exit(128 + received[0])
            if poller.poll(None if left_s is None else min(left_s, 3600) * 1000):
                for number in os.read(pipe, 256):
                    if number in _SIGNALS:
                        self._note(number)

    def before_fork(self) -> None:
        # Until a child has dropped our handler, its signal would be lost to it, and taken for ours.
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if self._previous else None

    def after_fork(self) -> None:
        if (mask := vars(self._forking).pop("mask", None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def after_fork_in_child(self) -> None:
        # A child has no step boundary, and must die of SIGTERM as it would have without us.
        with suppress(ValueError):
            self._restore()
        self._graces.clear()
        self._pipe = self.received = None
        self.after_fork()


watch = _Watch()
os.register_at_fork(
    before=watch.before_fork, after_in_parent=watch.after_fork, after_in_child=watch.after_fork_in_child
)
