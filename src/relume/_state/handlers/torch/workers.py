"""Keeps loader workers alive through a preemption signal, and no longer than their rank.

Launchers signal a rank's process group and Slurm signals every process, but the rank needs its
workers to reach the step that it saves. Ignoring SIGTERM won't do: that is also how the rank stops
its workers, and it waits for them at exit. So a worker blocks the signal and looks at who sent it.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import popen_fork, popen_spawn_posix, resource_tracker
from multiprocessing.context import ForkContext, ForkProcess, SpawnContext, SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
_POLL_S = 0.25
_TERMINATE_ATTEMPTS = 12
_PR_SET_PDEATHSIG = 1
_WATCHER_NAME = "relume-worker-shield"


def shield_worker() -> None:
    """Makes this worker deaf to SIGTERM and SIGUSR1 from anyone but its rank, and ends it with its rank.

    Without `sigtimedwait` (macOS), SIGTERM is kept off only when it is sent to the process group.
    """
    rank = multiprocessing.parent_process()
    if rank is None or any(thread.name == _WATCHER_NAME for thread in threading.enumerate()):
        return
    if _can_tell_sender():
        # SIGTERM keeps torch's handler, so that a thread which does not block it can't swallow the rank's.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    signal.signal(signal.SIGUSR1, lambda number, frame: None)
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)
    # The kernel also ends a worker that is stuck holding the GIL, but does so as soon as the
    # *thread* that started it ends.
    if sys.platform == "linux" and getattr(multiprocessing.current_process(), "from_main_thread", False):
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    threading.Thread(target=_watch, args=(rank, os.getppid()), name=_WATCHER_NAME, daemon=True).start()


def shield_loader(loader: Any) -> None:
    """Shields the workers that a torch-style loader starts from now on. A second call changes nothing."""
    if not isinstance(loader.worker_init_fn, _ShieldedInit):
        loader.worker_init_fn = _ShieldedInit(loader.worker_init_fn)
    if getattr(loader, "num_workers", 0) == 0 or not _can_tell_sender():
        return
    context = getattr(loader, "multiprocessing_context", None)
    if context is None:
        method = multiprocessing.get_start_method(allow_none=True)
        # A fork server dies of the signal and its workers follow. Whatever it can start, spawn can.
        forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
        context = ForkContext() if forks else SpawnContext()
    if type(context) is ForkContext:
        loader.multiprocessing_context = _ForkContext()
    elif type(context) is SpawnContext:
        loader.multiprocessing_context = _SpawnContext()


@functools.cache
def shield_all_loaders() -> None:
    """From now on, shields the workers of every torch DataLoader, tracked or not, and leaves the loader as it is."""
    from torch.utils.data import DataLoader

    start = DataLoader._get_iterator

    def start_shielded(loader: Any) -> Any:
        if loader.num_workers:
            shield_loader(loader := copy.copy(loader))
        return start(loader)

    DataLoader._get_iterator = start_shielded  # type: ignore[method-assign, assignment]


def _can_tell_sender() -> bool:
    return hasattr(signal, "sigtimedwait")


def _watch(rank: BaseProcess, parent_pid: int) -> None:
    while os.getppid() == parent_pid and rank.is_alive():
        if not _can_tell_sender():
            rank.join(_POLL_S)
            continue
        received = signal.sigtimedwait(_SIGNALS, _POLL_S)
        if received is not None and (received.si_signo, received.si_pid) == (signal.SIGTERM, rank.pid):
            break
    os._exit(0)  # torch reports any other status as a crash


@dataclass(frozen=True)
class _ShieldedInit:
    """A `worker_init_fn` that shields the worker first."""

    wrapped: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        shield_worker()
        if self.wrapped is not None:
            self.wrapped(worker_id)


class _ForkHandle(popen_fork.Popen):
    """A forked worker that can be ended though it blocks SIGTERM."""

    def terminate(self) -> None:
        # A SIGTERM is lost if a launcher's is still pending, and unread while the worker holds the GIL.
        for _ in range(_TERMINATE_ATTEMPTS):
            super().terminate()
            if self.wait(_POLL_S) is not None:
                return
        self.kill()


class _SpawnHandle(_ForkHandle, popen_spawn_posix.Popen):
    """The same, for a spawned worker."""


class _BornBlocked(BaseProcess):
    """Inherits blocked signals: that covers its start-up, and the threads that its imports start."""

    def start(self) -> None:
        self.from_main_thread = threading.current_thread() is threading.main_thread()
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class _ForkProcess(_BornBlocked, ForkProcess):
    """A forked worker."""

    _Popen = _ForkHandle


class _SpawnProcess(_BornBlocked, SpawnProcess):
    """A spawned worker."""

    _Popen = _SpawnHandle

    def start(self) -> None:
        resource_tracker.ensure_running()  # starting it unblocks SIGTERM, so get that over with
        super().start()


class _ForkContext(ForkContext):
    """Forks shielded workers."""

    Process = _ForkProcess


class _SpawnContext(SpawnContext):
    """Spawns shielded workers."""

    Process = _SpawnProcess
