"""The archive, as a shared folder and as a real S3 server."""

import errno
import os
import queue
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import relume
from relume._engine.archive import sender
from relume._storage import open_storage
from tests.support.faults import Faulty, contents, flip, newest_files
from tests.support.ranks import outcomes, run_ranks


def steps_in(location):
    return [each.step for each in relume.checkpoints(location)]


class Events:
    def __init__(self):
        self._events = queue.SimpleQueue()
        self.put = self._events.put

    def wait_for(self, kind, step):
        while (event := self._events.get(timeout=120))["event"] != kind or event["step"] != step:
            pass
        return event


def rows(group, folder, archive, saves=(), total=3_000_000, **options):
    low, high = (total * rank // group.size for rank in (group.rank, group.rank + 1))
    local = np.zeros(high - low)
    with relume.Checkpointer(folder / "{node}", group=group, node=f"n{group.rank}", archive=archive, **options) as ckpt:
        ckpt.track(table=relume.Shard(local, offset=[low], shape=[total]))
        resumed = ckpt.resume()
        assert not resumed or np.array_equal(local, np.arange(low, high) + resumed)
        for step in saves:
            local[:] = np.arange(low, high) + step
            ckpt.save(step)
    return resumed


def test_three_ranks_lose_every_disk_and_resume_on_two(tmp_path, archive):
    run_ranks(3, lambda group: rows(group, tmp_path / "run", archive, [1, 2, 3]))
    assert steps_in(archive)[-1] == 3 and steps_in(tmp_path / "run/{node}") == [2, 3]
    assert not [name for name in open_storage(archive).list("data", bool) if "parity" in name or "copy" in name]
    shutil.rmtree(tmp_path / "run")
    assert run_ranks(2, lambda group: rows(group, tmp_path / "run", archive, [4])) == [3, 3]
    assert steps_in(archive) == [3, 4]
    table = np.zeros(3_000_000)
    with relume.Checkpointer(tmp_path / "other") as ckpt:
        ckpt.track(table=table)
        assert ckpt.resume(init_from=archive) == 4
    assert np.array_equal(table, relume.open(archive)["table"]) and table[5] == 9


def test_a_finished_copy_is_valid_with_no_further_call(tmp_path, archive):
    events = Events()
    ckpt = relume.Checkpointer(tmp_path / "run", archive=archive, on_event=events.put)
    ckpt.save(7)
    events.wait_for("archive", 7)
    assert relume.open(archive).step == 7


@pytest.mark.slow
def test_a_run_copied_by_hand_to_a_bucket_opens_and_is_left_alone(tmp_path, s3):
    run_ranks(1, lambda group: rows(group, tmp_path, None, [1, 2], total=10))
    bucket = open_storage(s3.url)
    for path in filter(Path.is_file, (tmp_path / "n0").rglob("*")):
        bucket.put(str(path.relative_to(tmp_path / "n0")), path.read_bytes())
    before = bucket.list("data", bool)
    assert relume.open(s3.url)["table"][0] == 2 and bucket.list("data", bool) == before


@pytest.mark.slow
def test_the_server_stops_and_restarts_in_the_middle_of_a_copy(tmp_path, s3, monkeypatch):
    events, failed, real = Events(), threading.Event(), sender.verified_chunks

    def stopping(*arguments):
        for number, chunk in enumerate(real(*arguments)):
            if number == 5 and not failed.is_set():
                s3.stop()
            yield chunk

    monkeypatch.setattr(sender, "verified_chunks", stopping)
    monkeypatch.setattr("relume._engine.events.warn", lambda text: "not in the archive" in text and failed.set())
    state = {"x": np.arange(5_000_000.0)}
    with relume.Checkpointer(tmp_path, archive=s3.url, on_event=events.put, timeout="20s") as ckpt:
        ckpt.track(state=state)
        ckpt.save(1)
        assert failed.wait(120)
        state["x"] += 1
        ckpt.save(2, wait=True)
        s3.start()
        events.wait_for("archive", 2)
    assert np.array_equal(relume.open(s3.url)["state"]["x"], state["x"])


@pytest.mark.parametrize("size", [1, 3])
def test_a_slow_archive_skips_ahead_but_not_past_what_matters(tmp_path, size):
    disk = Faulty()
    arrived, released = disk.hold("create", f"rank0000{size - 1}")

    def body(group):
        options = {"keep": 1, "archive_keep": None, "best": "min:loss", "keep_every": 6}
        with relume.Checkpointer(
            tmp_path / "run", group=group, archive=disk.folder(tmp_path / "far"), **options
        ) as ckpt:
            for step, loss in enumerate([9, 8, 1, 7, 7, 7, 7, 7], 1):
                ckpt.save(step, metrics={"loss": loss}, tag="mine" if step == 5 else None, wait=True)
                assert arrived.wait(60)
            assert steps_in(tmp_path / "run") == [1, 3, 5, 6, 8]
            ckpt.wait()
            released.set()

    with pytest.warns(relume.CheckpointWarning, match="skips ahead"):
        run_ranks(size, body)
    assert steps_in(tmp_path / "far") == [1, 3, 5, 6, 8] and steps_in(tmp_path / "run") == [3, 5, 6, 8]


def test_the_archive_has_its_own_cadence_and_retention(tmp_path):
    events = Events()
    options = {"archive": tmp_path / "far", "archive_every": 3, "archive_keep": 3, "on_event": events.put}
    with relume.Checkpointer(tmp_path / "run", keep=1, **options) as ckpt:
        for step in range(1, 11):
            ckpt.save(step)
            if step % 3 == 0:
                events.wait_for("archive", step)
    assert steps_in(tmp_path / "far") == [6, 9, 10] and len(os.listdir(tmp_path / "far/data")) == 3
    assert steps_in(tmp_path / "run") == [10]


def test_close_raises_on_all_ranks_and_the_next_start_catches_up(tmp_path):
    disk = Faulty()
    disk.fail("write", "rank00001")
    with pytest.warns(relume.CheckpointWarning, match="the job goes on"):
        errors = outcomes(2, lambda group: rows(group, tmp_path, disk.folder(tmp_path / "far"), [1, 2], total=10))
    assert all(isinstance(error, relume.SaveError) and "rank 1: " in str(error) for error in errors), errors
    assert steps_in(tmp_path / "far") == []
    assert run_ranks(2, lambda group: rows(group, tmp_path, tmp_path / "far", total=10)) == [2, 2]
    assert steps_in(tmp_path / "far") == [2] and len(os.listdir(tmp_path / "far/data")) == 1


def test_an_archive_that_hangs_fails_close_within_the_timeout(tmp_path):
    disk = Faulty()
    _, released = disk.hold("create", "safetensors")
    ckpt = relume.Checkpointer(tmp_path / "run", archive=disk.folder(tmp_path / "far"), timeout="300ms")
    ckpt.save(1)
    with pytest.warns(relume.CheckpointWarning), pytest.raises(relume.SaveError, match="no progress"):
        ckpt.close()
    released.set()


def test_an_unreachable_archive_is_not_an_empty_one(tmp_path):
    disk = Faulty()
    far = disk.folder(tmp_path / "far")
    run_ranks(2, lambda group: rows(group, tmp_path / "run", far, [1], total=10))
    disk.fail("scan", "", errno.EHOSTDOWN)
    for error in outcomes(2, lambda group: rows(group, tmp_path / "empty", far, total=10)):
        assert isinstance(error, relume.CheckpointError) and "does not start afresh" in str(error)
    with pytest.warns(relume.CheckpointWarning, match="without the archive|not in the archive") as caught:
        ckpt = relume.Checkpointer(tmp_path / "run/n0", archive=far)
        assert ckpt.resume(skip=["table"]) == 1
    assert "without the archive" in str(caught[0].message)


def test_local_bytes_come_first_and_the_archive_fills_the_gap(tmp_path):
    disk, events = Faulty(), Events()
    far = disk.folder(tmp_path / "far")
    run_ranks(1, lambda group: rows(group, tmp_path, far, [1]))
    damaged = newest_files(tmp_path / "n0", "*large*")[0]
    sound = damaged.read_bytes()
    flip(damaged)
    assert run_ranks(1, lambda group: rows(group, tmp_path, far, on_event=events.put)) == [1]
    assert events.wait_for("restore", 1)["source"] == "archive+local"
    assert disk.read_bytes < 9 << 20 and damaged.read_bytes() == sound


def test_damage_is_not_copied(tmp_path):
    disk = Faulty()
    arrived, released = disk.hold("create", "safetensors")
    ckpt = relume.Checkpointer(tmp_path / "run", archive=disk.folder(tmp_path / "far"))
    ckpt.save(1)
    assert arrived.wait(60)
    flip(newest_files(tmp_path / "run")[0])
    with pytest.warns(relume.CheckpointWarning), pytest.raises(relume.SaveError, match="damaged"):
        released.set()
        ckpt.close()
    assert steps_in(tmp_path / "far") == []


def test_a_job_that_sees_a_later_attempt_leaves_the_archive_alone(tmp_path):
    events = Events()
    old = relume.Checkpointer(tmp_path / "old", archive=tmp_path / "far", on_event=events.put, keep=1)
    old.save(1)
    events.wait_for("archive", 1)
    with relume.Checkpointer(tmp_path / "new", archive=tmp_path / "far") as new:
        assert new.resume() == 1
        new.save(2)
    before = contents(tmp_path / "far")
    with pytest.warns(relume.CheckpointWarning), pytest.raises(relume.SaveError, match="a later start"):
        old.save(9)
        old.close()
    assert contents(tmp_path / "far") == before


def test_a_bad_mark_reaches_the_archive(tmp_path):
    events = Events()
    with relume.Checkpointer(tmp_path / "run", archive=tmp_path / "far", on_event=events.put) as ckpt:
        for step in (1, 2):
            ckpt.save(step)
            events.wait_for("archive", step)
        ckpt.mark_bad(step=2)
    with relume.Checkpointer(tmp_path / "elsewhere", archive=tmp_path / "far") as ckpt:
        assert ckpt.resume() == 1


@pytest.mark.parametrize("redundancy", ["partner:2", "xor:4"])
def test_a_rotted_file_is_mended_and_then_sent(tmp_path, redundancy):
    def rot(event):
        if event["event"] == "save":
            (file,) = (tmp_path / "n0" / "data").glob("*/rank00000*.safetensors")
            flip(file, file.stat().st_size // 2)

    def body(group):
        options = {"redundancy": redundancy, "node": f"n{group.rank}", "archive": tmp_path / "far", "on_event": rot}
        with relume.Checkpointer(tmp_path / "{node}", group=group, **options) as ckpt:
            mine = np.full(9000, group.rank)
            ckpt.track(rows=relume.Shard(mine, offset=(9000 * group.rank,), shape=(36_000,)))
            ckpt.save(1)

    with pytest.warns(relume.CheckpointWarning, match="the local copy is damaged"):
        run_ranks(4, body)
    assert np.array_equal(relume.open(tmp_path / "far")["rows"], np.repeat(range(4), 9000))
