import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys

import pytest
from torch.utils import data

from relume._state.handlers.torch.workers import shield_loader

# A rank without torch starts in milliseconds. Like torch, it stops daemon workers with terminate().
BARE_RANK = """
import ctypes, multiprocessing, os, signal, subprocess, sys, threading, types
from relume._state.handlers.torch.workers import shield_loader

if __name__ == "__mp_main__":  # as NumPy does on import
    threading.Thread(target=threading.Event().wait, daemon=True).start()

def end_children(number):
    program = subprocess.Popen(["sleep", "20"])
    if not (forked := os.fork()):
        threading.Event().wait(20)
        os._exit(0)
    os.kill(program.pid, number)
    os.kill(forked, number)
    return f"{program.wait()} {os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1])}"

def work(pipe, init):
    if "early" in sys.argv:
        pipe.send(os.getpid())
        pipe.recv()
    init(0)
    pipe.send(os.getpid())
    while (word := pipe.recv()) != "hang":
        pipe.send(end_children(signal.Signals[word]) if word.startswith("SIG") else os.getpid())
    if "thread" not in sys.argv:
        library = ctypes.PyDLL(None)  # keeps the GIL
        library.write(1, b"0\\n", 2)
        library.pause()
    print(0, flush=True)
    threading.Event().wait()

if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    context = multiprocessing.get_context(sys.argv[1])
    loader = types.SimpleNamespace(worker_init_fn=None, num_workers=1, multiprocessing_context=context)
    shield_loader(loader)
    near, far = context.Pipe()
    context = loader.multiprocessing_context
    worker = context.Process(target=work, args=(far, loader.worker_init_fn), daemon=True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a forked worker must not inherit a handler
    if "thread" in sys.argv:
        starter = threading.Thread(target=worker.start)
        starter.start()
        starter.join()
    else:
        worker.start()
    signal.signal(signal.SIGTERM, lambda *_: None)
    far.close()
    print(near.recv(), flush=True)
    for line in sys.stdin:
        near.send(line.strip())
        if line.strip() != "hang":
            print(near.recv(), flush=True)
"""

TORCH_RANK = """
import contextlib, multiprocessing, os, signal, sys
from torchdata.stateful_dataloader import StatefulDataLoader
from relume._state.handlers.torch.workers import shield_all_loaders
from relume.torch._loader import DataLoader

for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
multiprocessing.set_start_method("fork")
options = dict(dataset=range(1000), num_workers=1, collate_fn=lambda batch: os.getpid())
with contextlib.ExitStack() as end:
    shield_all_loaders(end)
    stateful = iter(StatefulDataLoader(**options))
streams = DataLoader(**options).cycle(), stateful
while True:
    print(*{next(stream) for stream in streams for _ in range(5)}, flush=True)
    if not sys.stdin.readline():
        break
"""

needs_pidfd = pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="this Python has no pidfd_open")


class Rank:
    def __init__(self, process):
        self.process = process
        self.workers = self.read()
        self.handles = [os.pidfd_open(pid) for pid in self.workers]

    def read(self):
        return {int(word) for word in self.process.stdout.readline().split()}

    def ask(self, word="next"):
        print(word, file=self.process.stdin, flush=True)
        return self.read()

    def preempt(self):
        for number in (signal.SIGTERM, signal.SIGUSR1):
            os.killpg(self.process.pid, number)
            for handle in self.handles:
                signal.pidfd_send_signal(handle, number)

    def leave(self):
        self.process.stdin.close()
        return self.process.wait(60)

    def workers_end(self):
        return all(select.select([handle], [], [], 60)[0] for handle in self.handles)


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as stack:

        def end(handle):
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
            os.close(handle)

        def start(script, *arguments):
            (tmp_path / "rank.py").write_text(script)
            command = [sys.executable, tmp_path / "rank.py", *arguments]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
            stack.callback(process.kill)
            rank = Rank(process)
            for handle in rank.handles:
                stack.callback(end, handle)
            assert rank.workers
            return rank

        yield start


@pytest.mark.slow
@needs_pidfd
@pytest.mark.parametrize("arguments", ["fork", "spawn", "fork early", "spawn early", "fork thread"])
def test_a_worker_outlives_preemption_and_its_rank_can_still_stop_it(launch, arguments):
    rank = launch(BARE_RANK, *arguments.split())
    for _ in range(3):
        rank.preempt()
        assert rank.ask() == rank.workers
    assert rank.leave() == 0
    assert rank.workers_end()


@pytest.mark.slow
@needs_pidfd
@pytest.mark.parametrize("arguments", ["fork", "spawn", "fork thread", "forkserver thread"])
def test_a_stuck_worker_dies_with_its_killed_rank(launch, arguments):
    rank = launch(BARE_RANK, *arguments.split())
    assert rank.ask("hang") == {0}
    rank.process.kill()
    assert rank.workers_end()


@pytest.mark.slow
@needs_pidfd
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_what_a_worker_starts_dies_of_signals_as_usual(launch, method):
    rank = launch(BARE_RANK, method)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        assert rank.ask(number.name) == {-number}
    assert rank.leave() == 0
    assert rank.workers_end()


@pytest.mark.slow
@needs_pidfd
def test_a_rank_exits_though_its_worker_is_stuck_with_the_gil(launch):
    rank = launch(BARE_RANK, "fork")
    assert rank.ask("hang") == {0}
    rank.preempt()
    rank.preempt()
    assert rank.leave() == 0
    assert rank.workers_end()


@pytest.mark.slow
@needs_pidfd
def test_real_loaders_go_on_after_preemption_and_exit_with_live_iterators(launch):
    rank = launch(TORCH_RANK)
    assert len(rank.workers) == 2
    rank.preempt()
    assert rank.ask() == rank.workers
    assert rank.leave() == 0
    assert rank.workers_end()


def test_shield_loader_is_idempotent_and_picklable(capsys):
    loader = data.DataLoader(range(3), num_workers=1, worker_init_fn=print)
    shield_loader(loader)
    first = loader.worker_init_fn, loader.multiprocessing_context
    shield_loader(loader)
    assert loader.worker_init_fn is first[0] and loader.multiprocessing_context is first[1]
    handler = signal.getsignal(signal.SIGUSR1)
    pickle.loads(pickle.dumps(loader)).worker_init_fn(7)
    assert capsys.readouterr().out == "7\n"
    assert signal.getsignal(signal.SIGUSR1) is handler
