"""A duplicate of an MPI communicator. Every wait polls, since MPI's own would spin and never time out."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from mpi4py import MPI
from mpi4py.run import set_abort_status

from relume._group.base import Bytes, Group, Wait

_SLOW_BYTES_PER_S = 100e6

# MPI may still write to the buffers of a request that we gave up on.
_abandoned: list[object] = []

# Our threads still talk while MPI_Finalize runs our hook, and by then MPI need not be safe for threads.
_turn = threading.RLock()


def _alone(call: Callable[..., Any], *arguments: Any) -> Any:
    """Make an MPI call that does not block, while none of our other threads is in one."""
    with _turn:
        return call(*arguments)


@atexit.register
def _abort_after_an_error() -> None:
    """MPI_Finalize would wait for ever for peers that are waiting for this rank."""
    if getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1"):
        set_abort_status(1)


class MpiGroup(Group):
    """A channel over MPI."""

    def __init__(self, parent: MPI.Intracomm, timeout_s: float) -> None:
        self.rank, self.size, self.timeout_s = parent.Get_rank(), parent.Get_size(), timeout_s
        self.allows_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._open: dict[int, object] = {}
        self._hook: int | None = None
        self._action: Callable[[], None] | None = None
        self._comm, request = self._link(_alone, parent.Idup)
        self._link(self._waiter(request))
        self._comm.Set_errhandler(MPI.ERRORS_RETURN)

    def _waiter(self, request: MPI.Request, *buffers: Bytes, eager_s: float = 0.0) -> Wait:
        self._open[id(request)] = request, buffers

        def wait() -> None:
            start = time.monotonic()
            while not _alone(request.Test):
                waited_s = time.monotonic() - start
                if waited_s > self.timeout_s:
                    _abandoned.append((request, buffers))
                    # At exit, MPI_Finalize would wait for the silent peer for ever.
                    set_abort_status(1)
                    raise TimeoutError("MPI timed out")
                if waited_s < eager_s:
                    os.sched_yield()
                else:
                    time.sleep(min(waited_s / 8, 0.001))
            del self._open[id(request)]

        return wait

    def split(self) -> Group:
        return MpiGroup(self._comm, self.timeout_s)

    def before_shutdown(self, action: Callable[[], None]) -> None:
        # The standard has Finalize delete COMM_SELF's attributes first, while all of MPI still works.
        self._action = action
        self._hook = MPI.Comm.Create_keyval(delete_fn=self._on_finalize)
        MPI.COMM_SELF.Set_attr(self._hook, True)

    def _on_finalize(self, *arguments: object) -> None:
        self._hook = None
        action, self._action = self._action, None
        if action is not None:
            action()

    def close(self) -> None:
        is_sound = not self.broken and not self._open
        self.broken = self.broken or "this Checkpointer is closed"
        self._action = None
        _abandoned.extend(self._open.values())
        if MPI.Is_finalized():
            return
        if (hook := self._hook) is not None:
            _alone(MPI.COMM_SELF.Delete_attr, hook)
            MPI.Comm.Free_keyval(hook)
        if is_sound:
            _alone(self._comm.Free)

    def _gather(self, mine: Bytes, everyone: Bytes) -> Wait:
        return self._waiter(_alone(self._comm.Iallgather, mine, everyone), mine, everyone)

    def _all_to_all(self, sent: Bytes, sent_sizes: list[int], received: Bytes, sizes: list[int]) -> Wait:
        def layout(counts: list[int]) -> tuple[list[int], list[int]]:
            return counts, [0, *accumulate(counts[:-1])]

        request = _alone(
            self._comm.Ialltoallv, (sent, layout(sent_sizes), MPI.BYTE), (received, layout(sizes), MPI.BYTE)
        )
        # All ranks have just met, and through shared memory each test moves only some kilobytes.
        return self._waiter(request, sent, received, eager_s=(len(sent) + len(received)) / _SLOW_BYTES_PER_S)

    def _send(self, peer: int, data: Bytes) -> Wait:
        return self._waiter(_alone(self._comm.Isend, data, peer), data)

    def _receive(self, peer: int, out: Bytes) -> Wait:
        return self._waiter(_alone(self._comm.Irecv, out, peer), out)
