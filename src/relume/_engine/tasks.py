"""Work on other threads, in a form that its owner can be interrupted at any line and ask again.

Neither `Thread.join` nor `Event.wait` allows that: the first can report a running thread as finished,
and the second can leave its lock held. So these use only flags and a `Bell`, whose operations are atomic.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from relume._bell import Bell
from relume._storage import CancelToken
from relume.errors import CheckpointError

POLL_S = 1.0  # for a thread that has died without a word
_current: ContextVar[Task | None] = ContextVar("task", default=None)


class _Thread(threading.Thread):
    """A thread whose `is_alive` stays true to the facts after an interrupted wait."""

    def is_alive(self) -> bool:
        return self in threading.enumerate()

    def join(self, timeout: float | None = POLL_S) -> None:
        """For one whose work is done. A Ctrl-C in Python's own wait at exit can leave its lock held for good."""
        super().join(timeout)


class Threads:
    """The source of the threads, bells, queues and time that tasks use."""

    def monotonic(self) -> float:
        return time.monotonic()

    def bell(self) -> Bell:
        return Bell()

    def queue(self) -> queue.SimpleQueue[Any]:
        """For waits with no timeout."""
        return queue.SimpleQueue()

    def start_thread(self, body: Callable[[], None], name: str, is_daemon: bool) -> threading.Thread:
        thread = _Thread(target=body, name=name, daemon=is_daemon)
        thread.start()
        return thread


class Task:
    """One function on a thread of its own. Whatever it raises is kept in `error`."""

    def __init__(self, threads: Threads, function: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_done = False
        self._threads = threads
        self._function = function
        self._thread: threading.Thread | None = None
        self._bell = threads.bell()
        self._fate: dict[str, bool] = {}
        """Whether it runs: `run` and `cancel` race to say so."""

    def start(self, name: str, *, is_daemon: bool = True) -> bool:
        """False if there are no threads to be had, as in some Pythons once the script has ended."""
        with suppress(RuntimeError):
            self._thread = self._threads.start_thread(self.run, name, is_daemon)
        return self._thread is not None

    def run(self) -> None:
        if self._fate.setdefault("runs", True):
            token = _current.set(self)
            try:
                self.result = self._function()
            except BaseException as error:
                self.error = error
            finally:
                self.is_done = True
                del self._function  # it may hold the job's arrays
                self._bell.ring()
                _current.reset(token)

    def cancel(self) -> bool:
        """Keep it from running. False if it has begun."""
        if is_cancelled := not self._fate.setdefault("runs", False):
            self.is_done = True
        return is_cancelled

    def wait(self, timeout_s: float = math.inf) -> bool:
        """Whether it has ended within that time."""
        if _current.get() is self and not self.is_done:
            raise CheckpointError("on_event runs inside a save or a copy, so it can't make a call that waits for one")
        if self._thread is None:  # its start was cut short
            self.cancel()
        end_s = self._threads.monotonic() + timeout_s
        while not self.is_done:
            left_s = max(end_s - self._threads.monotonic(), 0.0)
            if self._bell.wait(min(left_s, POLL_S)):
                continue
            if self._thread and not self._thread.is_alive() and not self.is_done:
                self.error, self.is_done = self.error or SystemExit("its thread was ended"), True
            if left_s <= POLL_S and not self.is_done:
                return False
        if self._thread is not None:
            self._thread.join()
        return True


class Batch:
    """A function applied to many items, by whichever threads join in. The first error ends it."""

    def __init__(self, threads: Threads, function: Callable[[Any], object], items: Sequence[Any]) -> None:
        self._work = [(function, iter(items))]
        self._errors: list[BaseException] = []
        self._workers: set[Task] = set()
        self._cancel = CancelToken()
        self._bell = threads.bell()

    def work(self, worker: Task) -> None:
        """Take items on a thread of the pool."""
        self._workers.add(worker)
        try:
            with self._cancel.held():
                self._take_items()
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._workers.discard(worker)
            self._bell.ring()

    def _take_items(self) -> None:
        for function, items in self._work:
            for item in items:
                if self._errors or self._cancel.is_cancelled:
                    return
                function(item)

    def finish(self) -> None:
        """Take items until all are done, and raise the first error."""
        self._take_items()
        self._wait()
        if self._errors:
            raise self._errors[0]

    def abandon(self) -> None:
        """Let no further item start or write, and wait for those under way."""
        self._cancel.is_cancelled = True
        self._wait()
        self._work, self._errors = [], []  # both may hold the job's arrays

    def _wait(self) -> None:
        while self._workers:
            if not self._bell.wait(POLL_S):
                for worker in [each for each in tuple(self._workers) if each.wait(0)]:
                    self._errors.append(worker.error or SystemExit())
                    self._workers.discard(worker)
