"""Keeps loader workers alive through a preemption signal, and no longer than their rank.

Launchers signal a rank's process group and Slurm signals every process, but the rank needs its workers to reach the
step that it saves. A worker catches the signals and does nothing: were they blocked or ignored, the programs that it
starts would inherit that. So its rank can't stop it with SIGTERM, and does so through a pipe.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from multiprocessing import connection, popen_fork, popen_forkserver, popen_spawn_posix, resource_tracker
from multiprocessing.context import (
    ForkContext,
    ForkProcess,
    ForkServerContext,
    ForkServerProcess,
    SpawnContext,
    SpawnProcess,
)
from multiprocessing.process import BaseProcess
from typing import Any

from relume._state.shared import SharedChange

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
_POLL_S = 0.25
_PATIENCE_S = 3.0
_PR_SET_PDEATHSIG = 1
_ITERATORS = {
    "torch.utils.data.dataloader": "_MultiProcessingDataLoaderIter",
    "torchdata.stateful_dataloader.stateful_dataloader": "_StatefulMultiProcessingDataLoaderIter",
}


def shield_loader(loader: Any) -> None:
    """Shields the workers that a torch-style loader starts from now on. It must be Relume's own, or a copy."""
    if loader.num_workers == 0:
        return
    if (context := loader.multiprocessing_context) is None:
        method = multiprocessing.get_start_method(allow_none=True)
        # A fork server dies of the signal and its workers follow. Whatever it can start, spawn can.
        forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
        context = ForkContext() if forks else SpawnContext()
    if shielded := _CONTEXTS.get(type(context)):
        loader.multiprocessing_context = shielded()
        loader.worker_init_fn = _ShieldedInit(loader.worker_init_fn)


def shield_all_loaders(end: contextlib.ExitStack) -> None:
    """Until `end`, shields the workers of every loader, and leaves the loaders as they are.

    That includes untracked ones: torch raises in the rank as soon as any worker dies, which would cost the save.
    """
    for module, change in _changes.items():
        if hasattr(sys.modules.get(module), _ITERATORS[module]):
            change.keep_until(end)


def _shield_iterators(module: str, undo: contextlib.ExitStack) -> None:
    kind = getattr(sys.modules[module], _ITERATORS[module])
    start = kind.__init__

    @wraps(start)
    def start_shielded(iterator: Any, loader: Any, *others: Any, **named: Any) -> None:
        if _changes[module].users:
            shield_loader(loader := copy.copy(loader))
        start(iterator, loader, *others, **named)

    def withdraw() -> None:
        if kind.__init__ is start_shielded:  # or another library has wrapped it since, and would lose its wrapper
            kind.__init__ = start

    undo.callback(withdraw)
    kind.__init__ = start_shielded


_changes = {module: SharedChange(partial(_shield_iterators, module)) for module in _ITERATORS}


@dataclass(frozen=True)
class _ShieldedInit:
    """A `worker_init_fn` that shields the worker first. Any earlier, torch would replace the handler."""

    wrapped: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        if isinstance(multiprocessing.current_process(), _Worker):
            _catch_signals()
        if self.wrapped is not None:
            self.wrapped(worker_id)


def _do_nothing(number: int, frame: object) -> None:
    pass


def _catch_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    forking = threading.local()

    def before_fork() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def after_fork(*, is_child: bool = False) -> None:
        for number in _SIGNALS:
            if is_child and signal.getsignal(number) is _do_nothing:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    # Only an exec drops handlers by itself.
    os.register_at_fork(
        before=before_fork, after_in_parent=after_fork, after_in_child=partial(after_fork, is_child=True)
    )


class _Worker(BaseProcess):
    """A process that ends when its rank does, or writes to its pipe."""

    _popen: Any
    is_child_of_rank = True

    def start(self) -> None:
        self._from_main_thread = threading.current_thread() is threading.main_thread()
        self._stop, stopper = multiprocessing.Pipe(duplex=False)
        # It inherits the blocked signals, which covers its start-up.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS if self.is_child_of_rank else ())
        try:
            super().start()
            self._popen.stopper = stopper
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    def run(self) -> None:
        with contextlib.suppress(OSError):
            os.setpgid(0, 0)  # which also keeps a signal to the rank's group from the programs that it starts
        # The kernel also ends a worker that is stuck holding the GIL, but does so as soon as the
        # *thread* that started it ends.
        if sys.platform == "linux" and self.is_child_of_rank and self._from_main_thread:
            with contextlib.suppress(OSError, AttributeError):
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        threading.Thread(target=self._watch, args=(os.getppid(),), name="relume-worker-shield", daemon=True).start()
        super().run()

    def _watch(self, parent_pid: int) -> None:
        rank: Any = multiprocessing.parent_process()
        while os.getppid() == parent_pid and not connection.wait([self._stop, rank.sentinel], _POLL_S):
            pass
        os._exit(0)  # torch reports any other status as a crash


class _ForkHandle(popen_fork.Popen):
    """What the rank has of a forked worker. At its exit, `multiprocessing` calls this and not the process."""

    stopper: Any

    def terminate(self) -> None:
        if self.poll() is None:
            self.stopper.send_bytes(b"")
            if self.wait(_PATIENCE_S) is None:  # it is stuck holding the GIL
                self.kill()


class _SpawnHandle(_ForkHandle, popen_spawn_posix.Popen):
    """The same, for a spawned worker."""


class _ForkServerHandle(_ForkHandle, popen_forkserver.Popen):
    """The same, for a fork server's."""


class _ForkProcess(_Worker, ForkProcess):
    """A forked worker."""

    _Popen = _ForkHandle


class _SpawnProcess(_Worker, SpawnProcess):
    """A spawned worker."""

    _Popen = _SpawnHandle

    def start(self) -> None:
        resource_tracker.ensure_running()  # starting it unblocks SIGTERM, so get that over with
        super().start()


class _ForkServerProcess(_Worker, ForkServerProcess):
    """A worker from the fork server, which is the program's and must not inherit anything."""

    _Popen = _ForkServerHandle
    is_child_of_rank = False


class _ForkContext(ForkContext):
    """A context that forks shielded workers."""

    Process = _ForkProcess


class _SpawnContext(SpawnContext):
    """A context that spawns shielded workers."""

    Process = _SpawnProcess


class _ForkServerContext(ForkServerContext):
    """A context that has the fork server start shielded workers."""

    Process = _ForkServerProcess


_CONTEXTS: dict[type, type] = {
    ForkContext: _ForkContext,
    SpawnContext: _SpawnContext,
    ForkServerContext: _ForkServerContext,
}
