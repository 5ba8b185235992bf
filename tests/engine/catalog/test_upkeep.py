"""Freeing space needs none, and a start costs no more than its checkpoints' number."""

import cProfile
import errno
import os
import pstats
import shutil
from pathlib import Path

import pytest

import relume
from relume._storage.system import System
from tests.support.command import relume_
from tests.support.counting import checked_steps, run_steps, start
from tests.support.faults import Faulty
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
LARGE = {"items": 50_000, "background": False}


@pytest.fixture
def fill_up(monkeypatch):
    """From the call on, the files in a folder can't take more bytes between them than they have."""

    def fill(folder):
        def used_bytes():
            files = (path for path in Path(folder).rglob("*") if path.is_file())
            # On a real disk, a few more lines of a log fit into its last block.
            return sum(4096 if path.suffix == ".jsonl" else path.stat().st_size for path in files)

        real, most_bytes = System.write, used_bytes()

        def write(self, descriptor, offset, data):
            if used_bytes() + max(0, offset + len(data) - os.fstat(descriptor).st_size) > most_bytes:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(self, descriptor, offset, data)

        monkeypatch.setattr(System, "write", write)
        monkeypatch.setenv("RELUME_DIRECT_IO", "0")

    return fill


def killed_at(tmp_path, call, part):
    """The folder of a job with keep=2, as a kill in its third save would leave it."""
    disk = Faulty()
    ckpt, state = start(disk.folder(tmp_path / "live"), items=LARGE["items"])
    for step in (1, 2):
        ckpt.save(state.at(step), wait=True)
    arrived, released = disk.hold(call, part)
    ckpt.save(state.at(3))
    assert arrived.wait(60)
    shutil.copytree(tmp_path / "live", tmp_path / "run")
    released.set()
    ckpt.close()
    return tmp_path / "run"


def test_a_start_on_a_full_disk_clears_leftovers_and_saves(tmp_path, fill_up):
    fill_up(run := killed_at(tmp_path, "create", "commits"))
    run_steps(run, [3, 4], **LARGE)
    assert checked_steps(run) == [3, 4]


def test_a_save_that_finds_no_room_makes_up_a_rotation_that_a_kill_has_cost(tmp_path, fill_up):
    fill_up(run := killed_at(tmp_path, "create", "notes"))
    with pytest.raises(relume.SaveError, match="No space"):
        run_steps(run, [4], **LARGE)
    assert run_steps(run, [4], **LARGE) == 3 and checked_steps(run) == [3, 4]


def test_prune_works_on_a_full_disk(tmp_path, fill_up):
    fill_up(run := killed_at(tmp_path, "create", "commits"))
    assert relume_("prune", run, "--json").json["size_bytes"] > 400_000
    fill_up(run)
    relume_("prune", run, "--keep", 1)
    assert checked_steps(run) == [2] and len(os.listdir(run / "data")) == 1
    relume_("verify", run)


@pytest.mark.slow
@pytest.mark.parametrize("is_node_lost", [False, True])
def test_a_start_grows_no_faster_than_the_number_of_checkpoints(tmp_path, is_node_lost):
    def calls(count):
        def job(group, steps):
            options = {"group": group, "node": f"n{group.rank}", "keep": None, "frozen_items": 530_000}
            run_steps(tmp_path / str(count) / "{node}", steps, archive=tmp_path / f"far{count}", **options)

        def profiled(group):
            if group.rank:
                return job(group, [])
            profile = cProfile.Profile()
            profile.runcall(job, group, [])
            return sum(row[0] for place, row in pstats.Stats(profile).stats.items() if "/relume/_" in place[0])

        run_ranks(2, lambda group: job(group, range(1, count + 1)))
        if is_node_lost:
            shutil.rmtree(tmp_path / str(count) / "n1")
        return run_ranks(2, profiled)[0]

    assert calls(80) < 4.4 * calls(20)


@pytest.mark.parametrize("setting, is_used", [("0", False), (" off", False), ("1", True), ("", True)])
def test_direct_io_and_preallocation_can_be_turned_off(tmp_path, monkeypatch, setting, is_used):
    flags, allocated, real = [], [], os.open
    monkeypatch.setenv("RELUME_DIRECT_IO", setting)
    monkeypatch.setattr("relume._storage.pages.is_in_ram", lambda file: False)
    monkeypatch.setattr(os, "open", lambda path, mode, *rest: (flags.append(mode), real(path, mode, *rest))[1])
    monkeypatch.setattr("relume._storage.system._fallocate", lambda: lambda *arguments: allocated.append(arguments))
    run_steps(tmp_path, [1], items=300_000)
    assert checked_steps(tmp_path) == [1]
    assert any(mode & os.O_DIRECT for mode in flags) == bool(allocated) == is_used


def test_a_wrong_setting_of_direct_io_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RELUME_DIRECT_IO", "maybe")
    with pytest.raises(relume.CheckpointError, match="RELUME_DIRECT_IO must be 0 or 1"):
        relume.Checkpointer(tmp_path)
