"""Which checkpoints are kept, and that nothing else is deleted."""

import errno
import gc
import os
import shutil
import tempfile
import threading

import numpy as np
import psutil
import pytest

import relume
from tests.support.faults import Faulty, newest_files
from tests.support.ranks import run_ranks
from tests.support.runs import steps_in, train


def test_best_tags_and_milestones_are_kept(tmp_path):
    losses = [5, 4, float("nan"), 1, 2, 3, 1, 9, 8]
    train(tmp_path, 5, losses=losses, every=None, keep=1, best="min:loss", keep_every=3)
    train(tmp_path, 9, losses=losses, every=None, keep=1, best="min:loss", keep_every=3)
    assert steps_in(tmp_path) == [3, 4, 6, 9]
    assert relume.open(tmp_path, tag="best").metrics == {"loss": 1}
    assert np.isnan(relume.open(tmp_path, step=3).metrics["loss"])
    assert relume.open(tmp_path, tag="latest").step == 9


def test_a_tag_moves(tmp_path):
    with relume.Checkpointer(tmp_path, keep=1) as ckpt:
        for step, tag in enumerate(["a", "b", None, "a", None], 1):
            ckpt.save(step, tag=tag)
    assert [(each.step, each.tag) for each in relume.checkpoints(tmp_path)] == [(2, "b"), (4, "a"), (5, None)]
    with pytest.raises(relume.CheckpointError, match=r"tag=c.*Tags: 'a', 'b'"):
        relume.open(tmp_path, tag="c")


def test_a_failed_deletion_warns_and_is_made_up_later(tmp_path):
    disk = Faulty()
    disk.fail("unlink", "commits|safetensors", errno.EBUSY, times=2)
    with pytest.warns(relume.CheckpointWarning, match="could not be removed"):
        train(disk.folder(tmp_path), 2, keep=1)
    assert steps_in(tmp_path) == [2] and len(os.listdir(tmp_path / "data")) == 2
    train(tmp_path, 3, keep=1)
    assert len(os.listdir(tmp_path / "data")) == len(os.listdir(tmp_path / "commits")) == 1


def test_the_only_checkpoint_stays_until_the_next_is_committed(tmp_path):
    disk = Faulty()
    with relume.Checkpointer(disk.folder(tmp_path / "run"), keep=1) as ckpt:
        ckpt.save(20, wait=True)
        arrived, released = disk.hold("create", "commits")
        ckpt.save(30)
        assert arrived.wait(60)
        shutil.copytree(tmp_path / "run", tmp_path / "as-if-killed")
        released.set()
    assert relume.Checkpointer(tmp_path / "as-if-killed").resume() == 20
    assert len(os.listdir(tmp_path / "as-if-killed" / "data")) == 1


def test_only_our_own_files_are_deleted_and_none_is_written_elsewhere(tmp_path, monkeypatch):
    run, temporary = tmp_path / "run", tmp_path / "tmp"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    train(run, 1)
    foreign = [
        run / "data/train.txt",
        run / "notes/todo.json",
        run / "commits/a.tmp",
        newest_files(run)[0].parent / "x",
    ]
    for path in foreign:
        path.write_text("mine")
    train(run, 5)
    assert all(path.exists() for path in foreign) and not os.listdir(temporary)


def test_many_ranks_rotate_a_shared_folder(tmp_path):
    run_ranks(4, lambda group: train(tmp_path, 50, keep=1, group=group, node=str(group.rank)))
    assert steps_in(tmp_path) == [50] and len(os.listdir(tmp_path / "data")) == 1


def test_rank_zero_alone_decides_the_best(tmp_path):
    def body(group):
        losses = [[3, 1, 2, 4], None, [9, 8, 7, 6]][group.rank]
        return train(tmp_path, 4, losses=losses, every=None, keep=1, best="min:loss", group=group)

    run_ranks(3, body)
    assert steps_in(tmp_path) == [2, 4]


@pytest.mark.slow
def test_a_thousand_saves_hold_no_more_than_a_hundred(tmp_path, caplog):
    caplog.set_level("WARNING", "relume")  # pytest would keep a record of each save

    def usage():
        gc.collect()
        files = [path for path in tmp_path.rglob("*") if "events" not in path.name]
        return psutil.Process().num_fds(), threading.active_count(), len(files), len(gc.get_objects())

    state = {"x": np.zeros(1000)}
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(state=state)
        for step in range(1, 1001):
            ckpt.save(step)
            if step == 100:
                ckpt.wait()
                early = usage()
        ckpt.wait()
        late = usage()
    assert all(after <= before for before, after in zip(early[:3], late[:3], strict=True)) and late[3] < early[3] + 300
    assert sum(path.stat().st_size for path in tmp_path.glob("*events*")) < 600_000
