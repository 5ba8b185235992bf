"""Threads as coroutines that take turns in a seeded order. Time passes only when none of them can move."""

from collections import deque
from contextlib import suppress
from queue import Empty

from greenlet import getcurrent, greenlet

_LONGEST_S = 600  # far more than any job here needs, so that endless polling counts as a hang
_MOST_TURNS = 200_000


class Killed(BaseException):
    """Unwinds a thread of a dead process, none of whose calls has any effect from then on."""


class Process:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.threads = []  # the main one first
        self.descriptors = 0
        self.warnings = []
        self.is_dead = False

    @property
    def is_gone(self):
        """Its descriptors, and so its locks, last as long as a call of its is in the kernel."""
        return self.is_dead and not any(thread.is_stalled for thread in self.threads)

    def start(self, body, name, is_daemon=False):
        thread = Thread(self, body, name, is_daemon)
        self.threads.append(thread)
        self.scheduler.ready.append(thread)
        return thread

    def kill(self):
        self.is_dead = True
        for thread in self.threads:
            if not thread.is_stalled:
                self.scheduler.wake(thread)

    def exit(self):
        """As the interpreter does. Returns the names of the daemons that were still at work."""
        for thread in self.threads[1:]:
            if not thread.is_daemon:
                thread.join()
        if any(thread.is_alive() for thread in self.threads[1:]):
            self.scheduler.sleep(0.001)  # for those that have nothing left to wait for
        left = [thread.name for thread in self.threads[1:] if thread.is_alive()]
        self.kill()
        return left


class Thread(greenlet):
    def __init__(self, process, body, name, is_daemon):
        super().__init__(parent=process.scheduler.hub)
        self.process, self.name, self.is_daemon = process, name, is_daemon
        self.buffers = {}
        self.calls = []  # the kind and path of each, under a plan that names a call
        self.pending = None  # an exception for its next wait or system call
        self.is_stalled = False
        self._body, self._joiners = body, []

    def run(self):
        try:
            self._body()
        except Killed:
            pass
        finally:
            self._body = None
            self.process.scheduler.wake_all(self._joiners)

    def is_alive(self):
        return self._body is not None

    def join(self):
        while self.is_alive():
            self.process.scheduler.wait(self._joiners)

    def interrupt(self, error):
        self.pending = error
        self.process.scheduler.wake(self)

    def check(self):
        if self.process.is_dead:
            raise Killed
        if self.pending is not None:
            error, self.pending = self.pending, None
            raise error


class Scheduler:
    def __init__(self, random):
        self.hub = getcurrent()
        self.now_s = 0.0
        self.ready = []
        self.hang = None
        self.restlessness = 0  # how often a thread that could go on gives way
        self._random = random.random
        self._processes = []
        self._waiting = {}  # each blocked thread's deadline
        self._turns = 0

    def process(self):
        self._processes.append(Process(self))
        return self._processes[-1]

    def run(self):
        ready, waiting = self.ready, self._waiting
        while ready or waiting:
            if ready:
                ready.pop(int(self._random() * len(ready))).switch()
            elif (next_s := min(waiting.values())) > _LONGEST_S:
                self.give_up(f"these threads never end: {[thread.name for thread in waiting]}")
            else:
                self.now_s = next_s
                for thread in [thread for thread, end_s in waiting.items() if end_s == next_s]:
                    self.wake(thread)

    def give_up(self, why):
        self.hang = self.hang or why
        for process in self._processes:
            process.kill()
        self.wake_all(list(self._waiting))

    def wake(self, thread):
        if self._waiting.pop(thread, None) is not None:
            self.ready.append(thread)

    def wake_all(self, threads):
        for thread in threads:
            self.wake(thread)

    def turn(self):
        """A point at which another thread may get ahead."""
        self._turns += 1
        if self._turns > _MOST_TURNS:
            self.give_up("the job loops")
        if self.ready and self._random() < self.restlessness:
            self.ready.append(getcurrent())
            self.hub.switch()

    def block(self, end_s):
        self._waiting[getcurrent()] = end_s
        self.hub.switch()

    def wait(self, waiters, end_s=float("inf")):
        """Until someone wakes `waiters`, or that time. The caller looks again at what it waits for."""
        thread = getcurrent()
        thread.check()
        waiters.append(thread)
        self.block(end_s)
        waiters.remove(thread)
        thread.check()

    def sleep(self, duration_s):
        self.wait([], self.now_s + duration_s)

    def stall(self, duration_s):
        """As in the kernel: neither a signal nor the end of the process takes the call back."""
        thread, end_s = getcurrent(), self.now_s + duration_s
        thread.is_stalled = True
        while self.now_s < end_s and not self.hang:
            self.block(end_s)
        thread.is_stalled = False


class Queue:
    def __init__(self, scheduler, on_wait):
        self._scheduler, self._on_wait = scheduler, on_wait
        self._items, self._waiters = deque(), []

    def put(self, item):
        self._items.append(item)
        self._scheduler.wake_all(self._waiters)

    def get(self, timeout=None):
        scheduler = self._scheduler
        self._on_wait()
        end_s = float("inf") if timeout is None else scheduler.now_s + timeout
        while not self._items:
            if scheduler.now_s >= end_s:
                raise Empty
            scheduler.wait(self._waiters, end_s)
        return self._items.popleft()


class Bell(Queue):
    def ring(self):
        self._items.clear()
        self.put(True)

    def wait(self, timeout_s):
        with suppress(Empty):
            return self.get(timeout_s)
        return False


class Lock:
    def __init__(self):
        self._is_held, self._waiters = False, []

    def __enter__(self):
        while self._is_held:
            getcurrent().process.scheduler.wait(self._waiters)
        self._is_held = True

    def __exit__(self, *error):
        self._is_held = False
        getcurrent().process.scheduler.wake_all(self._waiters)
