"""One writer to a folder, and one run in it."""

import errno
import fcntl
import os
import shutil
import sys
import threading
from contextlib import nullcontext

import psutil
import pytest

import relume
from relume._engine.catalog import keeper
from relume._engine.runtime import Runtime
from tests.support import processes
from tests.support.faults import contents
from tests.support.runs import train


def test_saving_over_a_run_without_resume_is_refused(tmp_path):
    train(tmp_path, 2)
    before = contents(tmp_path)
    with pytest.raises(relume.SaveError, match=r"resume\(\) first"), relume.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1)
    assert contents(tmp_path) == before


def test_a_new_checkpointer_closes_the_old_one(tmp_path):
    old = relume.Checkpointer(tmp_path)
    old.save(1)
    assert relume.Checkpointer(tmp_path).resume() == 1
    with pytest.raises(relume.CheckpointError, match="closed"):
        old.save(2)


HOLDER = """
import os, sys, time, relume
ckpt = relume.Checkpointer(sys.argv[1])
ckpt.save(1, wait=True)
if os.fork() == 0:
    print("child", os.getpid(), flush=True)
time.sleep(300)
"""


@pytest.mark.slow
def test_the_lock_refuses_a_second_job_and_dies_with_its_process(tmp_path):
    holder = processes.start([sys.executable, "-c", HOLDER, tmp_path])
    child = psutil.Process(int(next(line for line in holder.stdout if line.startswith("child")).split()[1]))
    try:
        with pytest.raises(relume.CheckpointError, match="another live job"):
            relume.Checkpointer(tmp_path, timeout="1s")
        holder.kill()
        holder.wait()
        assert relume.Checkpointer(tmp_path).resume() == 1
    finally:
        child.kill()
        processes.kill_tree(holder)


def test_two_runs_in_one_place_are_an_error(tmp_path):
    train(tmp_path / "a", 1)
    train(tmp_path / "b", 1)
    with pytest.raises(relume.CheckpointError, match="another run"):
        train(tmp_path / "a", 2, archive=tmp_path / "b")
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    with pytest.raises(relume.CheckpointError, match="two different runs"):
        train(tmp_path / "a", 2)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EPERM, 524])
def test_a_file_system_that_refuses_locks_gets_a_warning(tmp_path, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, "refused")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(relume.CheckpointWarning, match="has no file locks"):
        assert train(tmp_path, 2) == [1, 2]


@pytest.mark.parametrize(
    ("lapses_s", "is_alive", "ends_s"), [(90, False, 90), (1000, False, 100), (1000, True, 3)], ids=str
)
def test_the_lock_of_a_dead_node_is_waited_out_and_that_of_a_live_job_is_not(
    tmp_path, monkeypatch, lapses_s, is_alive, ends_s
):
    train(tmp_path, 1)
    clock = [0.0]

    def sleep(self, duration_s):
        clock[0] += duration_s
        if is_alive:
            os.utime(tmp_path / "relume.lock", (clock[0], clock[0]))
        if clock[0] >= lapses_s:
            held.close()

    monkeypatch.setattr(Runtime, "sleep", sleep)
    monkeypatch.setattr(Runtime, "monotonic", lambda self: clock[0])
    with (tmp_path / "relume.lock").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(relume.CheckpointError, match="another live") if lapses_s > 100 else nullcontext():
            assert train(tmp_path, 2) == [2]
    assert ends_s <= clock[0] <= ends_s + 1


def test_a_job_shows_signs_of_life_on_its_lock(tmp_path, monkeypatch):
    touched, lock = threading.Event(), str(tmp_path / "relume.lock")  # other tests' jobs may still touch theirs
    monkeypatch.setattr(os, "utime", lambda path, **options: path == lock and touched.set())
    with relume.Checkpointer(tmp_path):
        assert touched.wait(60)


def test_a_start_that_has_ended_an_earlier_job_is_not_refused_for_its_last_commit(tmp_path, monkeypatch):
    def let_it_land(*arguments):
        monkeypatch.undo()
        for part in ("data", "commits"):
            shutil.copytree(earlier / part, folder / part, dirs_exist_ok=True)
        keeper.take_over(*arguments)

    earlier, folder = tmp_path / "earlier", tmp_path / "run"
    with relume.Checkpointer(earlier, background=False) as ckpt:
        ckpt.track(stats={"job": 1})
        ckpt.save(1)
        shutil.copytree(earlier, folder)
        ckpt.save(2)
    with relume.Checkpointer(folder, background=False) as ckpt:
        ckpt.track(stats=(stats := {}))
        monkeypatch.setattr(keeper, "take_over", let_it_land)
        assert ckpt.resume() == 1
        stats["job"] = 2
        ckpt.save(2)
    assert relume.open(folder)["stats"] == {"job": 2}
