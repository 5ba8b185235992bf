"""What the MPI group must do."""

import errno
import os
import signal
import sys
import threading
import time

import numpy as np

import relume
from tests.launch.programs.rank import on_data_write, raises
from tests.launch.programs.state import State


def _open(world, folder, **options):
    ckpt = relume.Checkpointer(folder, node=world.node, **options)
    return ckpt, State(world.rank, world.size).tracked_by(ckpt)


def _assert_resumes(world, folder, step, **options):
    ckpt, state = _open(world, folder, **options)
    with ckpt:
        assert ckpt.resume() == step
        assert state.digest() == State(world.rank, world.size).at(step).digest()


def saves_in_the_background_without_torch(world, folder):
    with raises(ImportError):
        import torch  # noqa: F401
    ckpt, state = _open(world, folder / "{node}")
    has_returned = threading.Event()
    with on_data_write(has_returned.wait), ckpt:
        state.at(3)
        ckpt.save(3)
        state.at(5)
        has_returned.set()
    _assert_resumes(world, folder / "{node}", 3)


def leaves_the_jobs_own_messages_alone(world, folder):
    inbox = np.zeros(1)
    anything = world.comm.Irecv(inbox)
    ckpt, state = _open(world, folder / "{node}", every=1)
    with ckpt:
        for step in ckpt.steps(5):
            state.advance()
            assert world.comm.allreduce(step) == step * world.size
    assert not anything.Test()
    world.barrier()
    world.comm.Send(np.full(1, 7.0), world.rank)
    anything.Wait()
    assert inbox[0] == 7


def waiting_does_not_spin(world, folder):
    ckpt, _ = _open(world, folder)
    with ckpt:
        if world.rank == 0:
            time.sleep(1.5)
        start_s = time.process_time()
        ckpt.wait()
        # Spinning would take all the processor time that there is: a second or so for each rank.
        assert time.process_time() - start_s < 0.25


def one_ranks_bad_value_is_raised_on_all(world, folder):
    with relume.Checkpointer(folder) as ckpt:
        values = {"x": 0}
        ckpt.track(values=values)
        values["x"] = object() if world.rank == 2 else 0
        with raises(relume.SaveError, "rank 2", "values/x"):
            ckpt.save(1)


def one_ranks_background_failure_is_raised_on_all(world, folder):
    def fail():
        if world.rank == 1:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    ckpt, state = _open(world, folder / "{node}")
    with ckpt:
        state.advance()
        with on_data_write(fail), raises(relume.SaveError, "rank 1", os.strerror(errno.EDQUOT)):
            ckpt.save(1)
            ckpt.wait()
        ckpt.save(1)
    _assert_resumes(world, folder / "{node}", 1)


def ranks_that_disagree_raise(world, folder):
    ckpt, _ = _open(world, folder)
    with ckpt, raises(relume.CheckpointError, "disagree", "step"):
        ckpt.save(1 + (world.rank == 2))


def sub_communicators_are_separate_jobs(world, folder):
    half = world.rank % 2
    comm = world.comm.Split(half, -world.rank)
    for expected, total in ((0, 2 + half), (2 + half, 6)):
        with relume.Checkpointer(folder / f"half{half}", group=comm, every=1) as ckpt:
            state = State(comm.rank, comm.size, 1000 + half).tracked_by(ckpt)
            assert ckpt.resume() == expected
            for _ in ckpt.steps(total):
                state.advance()
    assert state.digest() == State(comm.rank, comm.size, 1000 + half).at(6).digest()
    comm.Free()


def the_archive_alone_is_enough(world, folder):
    ckpt, state = _open(world, folder / "lost" / "{node}", every=1, archive=folder / "archive")
    with ckpt:
        for _ in ckpt.steps(3):
            state.advance()
    _assert_resumes(world, folder / "spare" / "{node}", 3, archive=folder / "archive")


CHECKS = [
    saves_in_the_background_without_torch,
    leaves_the_jobs_own_messages_alone,
    waiting_does_not_spin,
    one_ranks_bad_value_is_raised_on_all,
    one_ranks_background_failure_is_raised_on_all,
    ranks_that_disagree_raise,
    sub_communicators_are_separate_jobs,
    the_archive_alone_is_enough,
]


def check_all(world, folder):
    world.check_all(CHECKS, folder)
    assert "torch" not in sys.modules


def save_without_threads(world, folder):
    threads = set()
    ckpt, state = _open(world, f"{folder}/local", archive=f"{folder}/archive")
    with ckpt:
        state.advance()
        ckpt.save(1)
        threads.update(each.name for each in threading.enumerate())
        world.say("saved", steps=[each.step for each in relume.checkpoints(f"{folder}/local")], threads=list(threads))


def end_in_flight(world, folder, ending):
    """The writer is held until the ending has begun."""
    from mpi4py import MPI

    ckpt, state = _open(world, f"{folder}/local/{{node}}", archive=f"{folder}/archive")
    world.ckpt, is_ending = ckpt, threading.Event()  # or else its end would come with this function's
    world.hook = on_data_write(is_ending.wait if ending == "finalize" else threading.main_thread().join)
    world.hook.__enter__()
    state.at(4)
    ckpt.save(4)
    if ending == "finalize":
        # Finalize deletes attributes newest first.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *arguments: is_ending.set()), True)
        MPI.Finalize()
        ckpt.close()


def lose_a_peer(world, folder, timeout_s):
    ckpt, state = _open(world, folder, timeout=timeout_s)
    state.advance()
    ckpt.save(1, wait=True)
    world.barrier()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        ckpt.save(2, wait=True)
    except relume.SaveError as error:
        world.say("raised", text=str(error))
        raise
