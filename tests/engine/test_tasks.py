import signal
import threading
import time
from contextlib import contextmanager

import pytest

from relume._bell import Bell
from relume._engine.tasks import Task, Threads


@contextmanager
def busy_task():
    may_end = threading.Event()
    task = Task(Threads(), lambda: may_end.wait(20))  # a wait that outlasts its limit then sees it done
    task.start("busy")
    yield task
    may_end.set()
    assert task.wait()


@pytest.mark.parametrize("timeout_s", [0, 1e-7, 1e-6])
def test_a_short_wait_ends(timeout_s):
    for _ in range(200):
        with busy_task() as task:
            assert not task.wait(timeout_s)


def test_a_wait_ends_though_its_time_runs_out_in_a_signal_handler():
    before = signal.signal(signal.SIGUSR2, lambda *_: time.sleep(0.3))
    sender = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR2])
    try:
        with busy_task() as task:
            sender.start()
            assert not task.wait(0.2)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR2, before)


def test_early_rings_are_heard_once():
    bell = Bell()
    bell.ring()
    bell.ring()
    assert [bell.wait(0), bell.wait(0)] == [True, False]
