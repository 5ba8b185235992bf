"""The clock, randomness, threads and signals that the engine runs on. A simulator brings its own."""

from __future__ import annotations

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from queue import SimpleQueue
from typing import Any, TypeVar

from relume._engine.tasks import Batch, Task, Threads
from relume._format.sizes import sizes
from relume._policy import signals
from relume._storage import Bytes, aligned_buffer, free_memory_bytes

_T = TypeVar("_T")


class Runtime(Threads):
    """The real machine's clock, memory and threads, with a pool for I/O."""

    has_threads = True
    pool_size = 8  # they mostly wait for the disk, so even two cores need this many
    signals = signals.watch
    has_generators = True
    """Whether the process's global generators are the job's, and so are saved."""
    flushes_journal = True
    """Whether a thread writes the journal between the saves too."""
    jobs: dict[Any, Any] = {}  # noqa: RUF012
    """The process's open jobs, by folder and rank."""
    threads_in_calls: set[int] = set()  # noqa: RUF012
    """Those that are inside a call of any job."""

    def __init__(self) -> None:
        self._local = threading.local()
        self._inbox: SimpleQueue[Batch | None] = self.queue()
        self._workers: list[Task] = []
        self._batches: set[Batch] = set()
        """Those whose workers may still be busy."""
        self._turn = threading.RLock()
        self.on_scratch: Callable[[Bytes], None] | None = None
        """Sees each thread's `scratch` before that is used."""
        self.may_pin = True
        self.busy: Callable[[], AbstractContextManager[None]] = nullcontext
        """Goes around work of Relume's that may hold the GIL for long, which a watchdog must not take for a hang."""
        self.neighbours = 1
        """How many of the job's ranks share this machine."""

    @contextmanager
    def in_call(self) -> Iterator[None]:
        entering = {threading.get_ident()} - self.threads_in_calls
        try:
            self.threads_in_calls.update(entering)
            yield
        finally:
            self.threads_in_calls.difference_update(entering)

    def now(self) -> float:
        return time.time()

    def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)

    def token(self) -> str:
        return os.urandom(8).hex()

    def lock(self) -> AbstractContextManager[Any]:
        return threading.Lock()

    def is_main_thread(self) -> bool:
        return threading.current_thread() is threading.main_thread()

    def free_memory_bytes(self) -> int:
        """This rank's share of the memory that is left."""
        return free_memory_bytes() // self.neighbours

    @property
    def cores(self) -> int:
        """This rank's share of the processors. More threads than that only slow down work that never waits."""
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else self.pool_size
        return max(1, min(allowed, (os.cpu_count() or 1) // self.neighbours))

    def buffer(self, size_bytes: int) -> Bytes:
        return aligned_buffer(size_bytes)

    def kept_buffer(self, purpose: str, size_bytes: int) -> Bytes:
        """The calling thread's buffer for `purpose`. Fresh pages cost more than a copy into warm ones."""
        buffer: Bytes | None = getattr(self._local, purpose, None)
        if buffer is None or len(buffer) < size_bytes:
            buffer = self.buffer(size_bytes)
            setattr(self._local, purpose, buffer)
        return buffer

    @property
    def scratch(self) -> Bytes:
        """The calling thread's buffer of one block."""
        block = self.kept_buffer("scratch", sizes.block_bytes + 8192)  # room to round a direct read out at both ends
        if (on_scratch := self.on_scratch) is not None:
            on_scratch(block)
        return block

    def start(self) -> None:
        """Start the pool. Until this and after `close`, all work is done by the thread that asks for it."""
        # Not on demand, and not by concurrent.futures: neither works once the interpreter is ending.
        for _ in range(self.pool_size if self.has_threads else 0):
            self._start_worker(self._inbox)

    def _start_worker(self, inbox: SimpleQueue[Batch | None]) -> None:
        def work() -> None:
            while batch := inbox.get():
                batch.work(worker)

        worker = Task(self, work)
        self._workers.append(worker)
        worker.start("relume-io")

    @contextmanager
    def running(
        self, function: Callable[[_T], object], items: Sequence[_T], threads: int | None = None
    ) -> Iterator[Callable[[], None]]:
        """Apply `function` to `items` in the background. The body gets a way to wait, and ends with it.

        `threads` limits how many take part, counting the caller's, which joins in when it waits.
        """
        batch = Batch(self, function, items)
        self._batches.add(batch)
        try:
            for _ in range(min(len(self._workers), min(len(items), threads or len(items)) - 1)):
                self._inbox.put(batch)
            yield batch.finish
            batch.finish()
        finally:
            batch.abandon()
            self._batches.discard(batch)

    def map(self, function: Callable[[_T], object], items: Sequence[_T], threads: int | None = None) -> None:
        with self.running(function, items, threads):
            pass

    def settle(self) -> None:
        """Wait for the workers that an interrupt has left behind."""
        for batch in tuple(self._batches):
            batch.abandon()
            self._batches.discard(batch)

    def close(self) -> None:
        self.settle()
        for _ in self._workers:
            self._inbox.put(None)
        for worker in self._workers:
            worker.wait()
        self._inbox, self._workers, self._local = self.queue(), [], threading.local()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Have the pool for a while. Threads take turns, and one that has its turn may ask again."""
        with self._turn:
            is_outermost = not self._workers
            try:
                if is_outermost:
                    self.start()
                yield
            finally:
                if is_outermost:
                    self.close()


@contextmanager
def without_collection() -> Iterator[None]:
    """Making objects for every tensor would set off full collections, which walk the job's whole heap."""
    if not gc.isenabled():  # another thread may be about to turn it on again
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
