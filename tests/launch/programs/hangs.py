"""Jobs under a watchdog."""

import ctypes
import os
import signal
import threading
import time

import relume
from tests.launch.programs.rank import on_data_write
from tests.launch.programs.state import State

LIMIT_S = 2


def stuck_in_python():
    threading.Event().wait()


def stuck_with_the_gil():
    mutex, libc = ctypes.create_string_buffer(128), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def frozen():
    os.kill(os.getpid(), signal.SIGSTOP)


def _meet(world):
    world.comm.Barrier() if world.comm else world.barrier()


def hang(world, folder, how, culprit, meets=True):
    """The save of step 5 is slow, and so is still in flight."""
    options = {
        "every": 5,
        "watchdog": LIMIT_S,
        "node": world.node,
        "on_event": lambda event: world.say("event", **event),
    }
    writing = threading.Event()

    def write_slowly():
        writing.set()
        time.sleep(2 * LIMIT_S)

    with relume.Checkpointer(folder, **options) as ckpt, on_data_write(write_slowly):
        state = State(world.rank, world.size).tracked_by(ckpt)
        for step in ckpt.steps(10**6):
            state.advance()
            if step == 7 and culprit in (world.rank, "all"):
                writing.wait()  # while a save is being planned, a rank may be silent for up to the timeout
                globals()[how]()
            if meets:
                _meet(world)


class StuckDevice:
    """A loss whose kernel never ends, so that the first to read it hangs."""

    shape, is_cpu = (), False
    item = staticmethod(stuck_in_python)

    def detach(self):
        return self

    clone = detach


def hang_on_a_device(world, folder):
    with relume.Checkpointer(folder, every=5, watchdog=LIMIT_S, guard="loss", node=world.node) as ckpt:
        for step in ckpt.steps(100):
            ckpt.report(loss=StuckDevice() if (step, world.rank) == (10, 1) else 1.0)


def innocent(world, folder):
    """Everything here takes longer than a step may."""
    long_s = 1.5 * LIMIT_S
    with relume.Checkpointer(folder, every=6, watchdog=LIMIT_S, background=False) as ckpt:
        State(world.rank, world.size).tracked_by(ckpt)
        with on_data_write(lambda: time.sleep(long_s * world.rank)):
            for step in ckpt.steps(8):
                if step == 2 and world.rank == 1:
                    ctypes.PyDLL(None).usleep(int(long_s * 1e6))  # compiling, with the GIL held
                if step == 4 and world.rank == 1:
                    with ckpt.unwatched():
                        ctypes.PyDLL(None).usleep(int(long_s * 1e6))
                if step == 5:
                    world.say("running")
                    while not os.path.exists(f"{folder}/woken"):
                        time.sleep(0.01)
                world.barrier()
        time.sleep(long_s)
