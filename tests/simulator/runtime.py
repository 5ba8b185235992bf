"""One process's clock, threads and Ctrl-C."""

import numpy as np
from greenlet import getcurrent

from relume._engine.runtime import Runtime
from tests.simulator.plans import MOMENT_S
from tests.simulator.scheduler import Bell, Lock, Queue


class Signals:
    """A first Ctrl-C waits for the end of `uninterrupted`."""

    received = None

    def __init__(self):
        self.calls = 0  # that have begun; every rank makes the same ones
        self.is_in_call = False
        self.held_in = None  # the number of the call that gets a Ctrl-C

    def subscribe(self, owner, grace_s):
        pass

    def unsubscribe(self, owner):
        pass

    def answer(self):
        pass

    def uninterrupted(self, action):
        if self.is_in_call:
            return action()
        self.calls += 1
        self.is_in_call = True
        try:
            return action()
        finally:
            self.is_in_call = False
            if self.held_in == self.calls:
                raise KeyboardInterrupt


class SimulatedRuntime(Runtime):
    has_generators = False  # they are the whole interpreter's, and would dwarf the rest of the state
    flushes_journal = False  # a thread that only waits would thin out the schedules that matter

    cores = 2

    def __init__(self, job, rank):
        self._job, self._rank, self._process = job, rank, job.processes[rank]
        self._scheduler = job.scheduler
        self._epoch_s = job.random.uniform(1e9, 2e9)  # no two clocks agree, and they go back between jobs
        self.has_threads, self.pool_size = job.plan.has_threads, job.plan.pool_size
        self.signals = job.signals[rank]
        self.jobs = {}
        super().__init__()

    def token(self):
        token, wins = f"{self._job.random.getrandbits(64):016x}", self._job.plan.wins_ties
        return token if wins is None else ("f" if wins else "0") + token[1:]

    def monotonic(self):
        return self._scheduler.now_s

    def now(self):
        return self._epoch_s + self._scheduler.now_s

    def sleep(self, duration_s):
        self._wait()
        self._scheduler.sleep(duration_s)

    def lock(self):
        return Lock()

    def is_main_thread(self):
        return getcurrent() is self._process.threads[0]

    def bell(self):
        return Bell(self._scheduler, self._wait)

    def queue(self):
        return Queue(self._scheduler, self._wait)

    def start_thread(self, body, name, is_daemon):
        def late():
            self._scheduler.sleep(MOMENT_S)
            body()

        thread = self._process.start(late if self._job.plan.slow_rank == self._rank else body, name, is_daemon)
        self._wait()  # as the real one does, until the thread runs
        return thread

    def _wait(self):
        self._job.operation(self._rank, None, "wait", getcurrent().name)

    def free_memory_bytes(self):
        return 1 << 40

    def buffer(self, size_bytes):
        return np.empty(size_bytes, np.uint8)

    def kept_buffer(self, purpose, size_bytes):
        buffers = getcurrent().buffers
        if purpose not in buffers or len(buffers[purpose]) < size_bytes:
            buffers[purpose] = self.buffer(size_bytes)
        return buffers[purpose]
