"""Two jobs, or a job and `prune`, in one folder whose lock does not keep them apart."""

import os
import shutil

import pytest

import relume
from relume._storage.system import System
from tests.support.command import relume_
from tests.support.counting import checked_steps, run_steps, start
from tests.support.faults import Faulty, contents

pytestmark = pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
FROZEN = {"frozen_items": 600_000}


@pytest.fixture(params=["purged", "granted to all", "unsupported", "local to a host"])
def rival(request, tmp_path, monkeypatch):
    """Breaks the lock of `tmp_path / "run"`. Returns another path to it, which does not end the first job."""

    def break_lock():
        if request.param == "purged":
            (tmp_path / "run/relume.lock").unlink(missing_ok=True)
        elif request.param == "local to a host":
            lock = tmp_path / "run/relume.lock"
            shutil.copy(lock, tmp_path / "twin")
            os.rename(tmp_path / "twin", lock)
            monkeypatch.setattr(System, "lock_scope", lambda self, descriptor: "another host")
        else:
            monkeypatch.setattr(System, "lock", lambda self, descriptor: request.param == "granted to all" or None)
        monkeypatch.setattr("relume._engine.runtime.Runtime.jobs", {})
        return tmp_path / "run"

    return break_lock


def test_the_earlier_job_hears_of_a_later_one_and_changes_nothing(tmp_path, rival):
    first, state = start(tmp_path / "run", background=False)
    first.save(state.at(1))
    run_steps(rival(), [2])
    before = contents(tmp_path / "run")
    with pytest.raises(relume.SaveError, match="a later start"):
        first.save(state.at(30))
    first.close()
    assert contents(tmp_path / "run") == before and checked_steps(tmp_path / "run") == [1, 2]


@pytest.mark.parametrize("saves", [[], [5, 6]])
@pytest.mark.parametrize(
    "call, part", [("write", "safetensors"), ("create", "commits"), ("write", "commits"), ("create", "notes")]
)
@pytest.mark.slow
def test_a_job_that_stalls_in_a_save_harms_none_of_its_successor(tmp_path, rival, call, part, saves):
    disk = Faulty()
    first, state = start(disk.folder(tmp_path / "run"), keep=1, **FROZEN)
    first.save(state.at(1), wait=True)
    arrived, released = disk.hold(call, part)
    first.save(state.at(2))
    assert arrived.wait(60)
    resumed = run_steps(rival(), saves, **FROZEN)
    released.set()
    if resumed == 1:
        with pytest.raises(relume.SaveError):
            first.close()
    first.close()
    steps = checked_steps(tmp_path / "run")
    assert steps[-2:] == saves or (not saves and steps[-1] >= resumed)


def test_a_start_gives_way_to_a_job_that_saves_while_it_restores(tmp_path, rival):
    first, state = start(tmp_path / "run", keep=None, background=False)
    first.save(state.at(1))
    with pytest.raises(relume.CheckpointError, match="another live job"):
        start(rival(), on_event=lambda event: first.save(state.at(2)))
    first.save(state.at(3))
    first.close()
    assert checked_steps(tmp_path / "run") == [1, 2, 3]


@pytest.mark.parametrize("options, kept", [([], [1, 2, 3]), (["--keep", 1], [2, 3])])
@pytest.mark.parametrize("call, part", [("write", "safetensors"), ("create", "commits"), ("write", "commits")])
@pytest.mark.slow
def test_prune_leaves_what_a_live_job_is_writing(tmp_path, rival, call, part, options, kept):
    disk = Faulty()
    ckpt, state = start(disk.folder(tmp_path / "run"), keep=None, **FROZEN)
    for step in (1, 2):
        ckpt.save(state.at(step), wait=True)
    arrived, released = disk.hold(call, part)
    ckpt.save(state.at(3))
    assert arrived.wait(60)
    assert "may still be writing" in relume_("prune", rival(), *options).out
    released.set()
    ckpt.close()
    assert checked_steps(tmp_path / "run") == kept


def test_a_save_whose_shared_files_are_pruned_under_it_fails_and_can_be_made_again(tmp_path, rival):
    disk = Faulty()
    run_steps(tmp_path / "run", [1], **FROZEN)
    ckpt, state = start(disk.folder(tmp_path / "run"), keep=None, **FROZEN)
    state.frozen[0] = 1
    ckpt.save(state.at(2), wait=True)
    ckpt.resume(step=1)
    arrived, released = disk.hold("create", "commits")
    ckpt.save(state.at(3))
    assert arrived.wait(60)
    relume_("prune", rival(), "--step", 1)
    released.set()
    with pytest.raises(relume.SaveError, match="pruned meanwhile"):
        ckpt.wait()
    ckpt.save(state.at(3))
    ckpt.close()
    assert relume.open(tmp_path / "run")["frozen"][0] == 0


def test_two_resumes_after_an_unfinished_first_start_leave_one_run_in_the_archive(tmp_path, rival):
    start(tmp_path / "run")
    with relume.Checkpointer(rival(), archive=tmp_path / "archive") as ckpt:
        ckpt.resume()
        ckpt.save(ckpt.resume() + 1)
    assert relume.open(tmp_path / "archive").step == 1
