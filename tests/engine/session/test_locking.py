"""One writer to a folder, and one run in it."""

import shutil
import sys

import psutil
import pytest

import relume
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
