"""`relume.follow`, beside a trainer that rotates its checkpoints away."""

import os
import shutil
import threading

import numpy as np
import pytest

import relume
from relume._engine.restore import follower, holding
from relume._storage import Folder
from tests.support.command import contents, field, make_run, relume_, save_alone
from tests.support.faults import flip, newest_files
from tests.support.sizes import scaled
from tests.support.tables import TABLE_BYTES, archive_table, table_at


def test_it_waits_for_a_run_and_writes_nothing(tmp_path, archive):
    assert list(relume.follow(archive, timeout=0.05)) == [] and not list(tmp_path.iterdir())
    trainer = threading.Thread(target=archive_table, args=(tmp_path / "run", archive, [1]))
    trainer.start()
    assert np.array_equal(next(relume.follow(archive))["table"], table_at(1))
    trainer.join()
    before = contents(tmp_path)
    assert [each.step for each in relume.follow(archive, timeout=0)] == [1]
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_local", [True, False], ids=["local disk", "network"])
def test_what_it_has_given_outlasts_rotation_and_a_slow_reader_skips_ahead(tmp_path, monkeypatch, is_local):
    monkeypatch.setattr(holding, "is_local", lambda folder: is_local)
    values, following = np.zeros(100_000), relume.follow(tmp_path, timeout=0)
    with scaled(recycled_from_bytes=0), relume.Checkpointer(tmp_path, keep=1) as ckpt:
        ckpt.track(values=values)
        for step in range(1, 14):
            values[:] = step
            ckpt.save(step, wait=True)
            if step % 4 == 1:
                assert (checkpoint := next(following)).step == step
            elif step % 4 == 0:
                assert (checkpoint["values"] == step - 3).all()
    shutil.rmtree(tmp_path)
    assert (checkpoint["values"] == 13).all() and list(following) == []


def test_a_reader_that_is_slower_than_rotation_is_told_and_catches_up(tmp_path, monkeypatch):
    steps, hold = iter(range(2, 6)), follower.hold
    with relume.Checkpointer(tmp_path, keep=1) as ckpt:

        def overtaken(*arguments):
            if step := next(steps, None):
                ckpt.save(step, wait=True)
            return hold(*arguments)

        ckpt.save(1, wait=True)
        monkeypatch.setattr(follower, "hold", overtaken)
        with pytest.warns(relume.CheckpointWarning, match="step 3 was rotated out while"):
            assert [each.step for each in relume.follow(tmp_path, timeout=0)] == [5]


def test_on_deltas_it_fetches_only_the_differences(tmp_path, monkeypatch):
    monkeypatch.setattr(holding, "is_local", lambda folder: False)
    archive, fetched, read = tmp_path / "archive", [], Folder.read
    following = relume.follow(archive, timeout=0)

    def counted(folder, *arguments):
        fetched[-1] += len(data := read(folder, *arguments))
        return data

    def evaluate(event):
        if event["step"] % 2:
            fetched.append(0)
            with monkeypatch.context() as patch:
                patch.setattr(Folder, "read", counted)
                assert np.array_equal(next(following)["table"], table_at(event["step"]))

    archive_table(tmp_path / "run", archive, range(1, 8), evaluate)
    assert len(fetched) == 4 and 0 < min(fetched[1:]) <= max(fetched[1:]) < TABLE_BYTES / 10


def test_bad_damaged_and_abandoned_checkpoints_are_passed_over(tmp_path):
    with relume.Checkpointer(tmp_path, keep=None) as ckpt:
        ckpt.track(values=np.zeros(1000))
        for step in range(1, 5):
            ckpt.save(step, wait=True)
    flip(newest_files(tmp_path)[0])
    relume_("mark-bad", tmp_path, "--step", 3)
    with pytest.warns(relume.CheckpointWarning, match="passing over step 4"):
        assert [each.step for each in relume.follow(tmp_path, timeout=0)] == [2]

    following = relume.follow(tmp_path, timeout=0)
    with relume.Checkpointer(tmp_path, keep=None) as ckpt:
        ckpt.track(values=np.zeros(1000))
        ckpt.resume(step=1)
        ckpt.save(2, metrics={"again": 1}, wait=True)
    assert [(each.step, each.metrics) for each in following] == [(2, {"again": 1})]


def test_it_follows_the_folders_of_all_nodes_and_a_run_that_starts_over(tmp_path, monkeypatch):
    following = relume.follow(make_run(tmp_path / "nodes", nodes=2), timeout=0)
    assert np.array_equal(next(following)["field"], field(2))

    monkeypatch.chdir(tmp_path)
    following = relume.follow(save_alone("run", 9, values=np.zeros(2)), timeout=0)
    os.chdir("/")
    assert next(following).step == 9
    shutil.rmtree(tmp_path / "run")
    save_alone(tmp_path / "run", 1, values=np.ones(2))
    assert [each.step for each in following] == [1]


def test_a_wrong_timeout_is_refused_at_the_call(tmp_path):
    with pytest.raises(ValueError, match="timeout"):
        relume.follow(tmp_path, timeout="soon")
