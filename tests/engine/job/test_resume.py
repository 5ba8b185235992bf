"""Starting, stopping and going on from the right checkpoint."""

import errno
import json
import os
import shutil
import sys

import numpy as np
import pytest

import relume
from tests.support import processes
from tests.support.faults import Faulty, contents, flip, newest_files
from tests.support.runs import steps_in, train


def test_steps_go_on_and_each_start_says_what_it_did(tmp_path, capsys):
    assert train(tmp_path, 5, every=2) == [1, 2, 3, 4, 5]
    assert "starting from step 0" in capsys.readouterr().err
    assert steps_in(tmp_path) == [4, 5]
    assert train(tmp_path, 7, every=None) == [6, 7]
    assert "resumed step 5" in capsys.readouterr().err
    assert train(tmp_path, 7) == []
    assert steps_in(tmp_path) == [5, 7]


def test_an_adaptive_integrator_goes_on_exactly(tmp_path):
    def integrate(folder, total):
        state = {"u": np.linspace(0, 1, 50), "slope": np.zeros(50), "t": 0.0, "dt": 1e-3, "history": []}
        with relume.Checkpointer(folder) as ckpt:
            ckpt.track(state=state)
            ran = 0
            for _ in ckpt.steps(total):
                slope = np.sin(3 * state["u"] + state["t"])
                state["u"] = state["u"] + state["dt"] * (1.5 * slope - 0.5 * state["slope"])
                state["t"] += state["dt"]
                state["dt"] *= 1.05 if np.abs(slope - state["slope"]).max() < 0.02 else 0.7
                state["slope"] = slope
                state["history"].append(state["dt"])
                ran += 1
        return ran, state["u"].tobytes(), state["t"], state["history"]

    integrate(tmp_path / "b", 100)
    assert integrate(tmp_path / "b", 200) == (100, *integrate(tmp_path / "a", 200)[1:])


def test_stop_saves_and_break_warns(tmp_path):
    with relume.Checkpointer(tmp_path) as ckpt:
        for step in ckpt.steps(9):
            if step == 3:
                ckpt.stop()
        with pytest.warns(relume.CheckpointWarning, match="stop"):
            for step in ckpt.steps(9):
                if step == 5:
                    break
    assert steps_in(tmp_path) == [3, 5] and relume.Checkpointer(tmp_path).resume() == 3


def test_a_rollback_left_in_a_script_goes_on_from_its_own_saves(tmp_path, capsys):
    train(tmp_path, 7, keep=None)
    assert train(tmp_path, 3, {"step": 1}, keep=2) == [2, 3]
    assert relume.open(tmp_path).step == 3
    assert train(tmp_path, 5, {"step": 1}) == [4, 5]
    assert "since the rollback to step=1" in capsys.readouterr().err
    assert train(tmp_path, 6) == [6]
    assert train(tmp_path, 6, {"step": 5}) == [6]


def test_a_bad_checkpoint_is_passed_over_and_the_loop_follows(tmp_path):
    state, ran = {"step": 0}, []
    with relume.Checkpointer(tmp_path, every=2) as ckpt:
        ckpt.track(state=state)
        for step in ckpt.steps(6):
            ran.append(step)
            state["step"] = step
            if ran == [1, 2, 3, 4, 5]:
                ckpt.mark_bad()
                assert ckpt.resume() == state["step"] == 2
    assert ran == [1, 2, 3, 4, 5, 3, 4, 5, 6]
    assert steps_in(tmp_path) == [4, 4, 6]


def test_init_from_is_only_read_and_only_at_first(tmp_path):
    train(tmp_path / "old", 3)
    before = contents(tmp_path / "old")
    assert train(tmp_path / "new", 4, {"init_from": tmp_path / "old", "step": 2}) == [3, 4]
    assert contents(tmp_path / "old") == before
    shutil.rmtree(tmp_path / "old")
    assert train(tmp_path / "new", 5, {"init_from": tmp_path / "old", "step": 2}) == [5]
    with pytest.raises(relume.CheckpointError, match="holds no checkpoint"):
        train(tmp_path / "third", 5, {"init_from": tmp_path / "old"})
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize("resume", [{"required": True}, {"step": 3}, {"tag": "best"}])
def test_asking_for_a_checkpoint_never_starts_afresh(tmp_path, resume):
    with pytest.raises(relume.UnrecoverableError, match="has no checkpoint"):
        train(tmp_path, 1, resume)


@pytest.mark.slow
def test_a_script_that_just_ends_commits_and_archives_without_torch_or_mpi(tmp_path):
    script = (
        "import sys, numpy, relume; state = {'x': numpy.ones(10**7)}\n"
        "ckpt = relume.Checkpointer('run', archive='archive'); ckpt.track(state=state); ckpt.save(1)\n"
        "assert not {'torch', 'mpi4py', 'obstore', 'typer'} & set(sys.modules)"
    )
    processes.run([sys.executable, "-c", script], cwd=tmp_path)
    assert steps_in(tmp_path / "run") == steps_in(tmp_path / "archive") == [1]


@pytest.mark.parametrize(
    "damage", [flip, os.remove, lambda path: os.truncate(path, 100)], ids=["flipped", "removed", "cut"]
)
@pytest.mark.parametrize("part", ["data", "record"])
def test_a_damaged_checkpoint_is_passed_over_left_and_not_counted(tmp_path, part, damage):
    train(tmp_path, 3)
    data = newest_files(tmp_path)[0]
    damage(data if part == "data" else max((tmp_path / "commits").iterdir()))
    left = {name: content for name, content in contents(tmp_path).items() if data.parent.name in name}
    with pytest.warns(relume.CheckpointWarning, match="fell back to step 2"):
        assert train(tmp_path, 3) == [3]
    assert relume.open(tmp_path, step=2)["state"]["steps"] == [1, 2]
    assert train(tmp_path, 6) == [4, 5, 6]
    assert left.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("gone", [["data"], ["commits"], ["commits", "data"]])
def test_any_trace_of_a_commit_forbids_a_fresh_start(tmp_path, gone):
    train(tmp_path, 3)
    for name in gone:
        shutil.rmtree(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(relume.UnrecoverableError, match="Nothing was deleted"):
        train(tmp_path, 4)
    assert contents(tmp_path) == before


def test_a_read_error_that_is_not_damage_does_not_roll_back(tmp_path):
    train(tmp_path, 3)
    disk = Faulty()
    disk.fail("open", newest_files(tmp_path)[0].parent.name + "/", errno.EMFILE)
    with pytest.raises(relume.CheckpointError, match="Too many open files"):
        train(disk.folder(tmp_path), 4)


def test_events_reach_the_callback_and_the_log(tmp_path):
    events = []
    train(tmp_path / "run", 1, on_event=events.append, archive=tmp_path / "archive")
    train(tmp_path / "run", 1, on_event=events.append)
    assert [(each["event"], each["step"]) for each in events] == [("save", 1), ("archive", 1), ("restore", 1)]
    assert events[0]["bytes"] == events[2]["bytes"] > 0 and 0 < events[0]["stall_s"] <= events[0]["commit_s"]
    assert [*map(json.loads, (tmp_path / "run/relume-events.jsonl").read_text().splitlines())] == events
    with pytest.warns(relume.CheckpointWarning, match="on_event raised"):
        assert train(tmp_path / "run", 2, on_event=lambda event: 1 / 0) == [2]


def test_a_second_rollback_in_one_process_rolls_back(tmp_path):
    state = {"at": 1}
    with relume.Checkpointer(tmp_path, best="min:loss") as ckpt:
        ckpt.track(state=state)
        ckpt.save(1, metrics={"loss": 0.1})
        for _ in range(2):
            assert (ckpt.resume(tag="best"), state["at"]) == (1, 1)
            state["at"] = 2
            ckpt.save(2, metrics={"loss": 9.0})


def test_a_requeued_rollback_keeps_its_progress_after_a_plain_resume_in_the_loop(tmp_path):
    with relume.Checkpointer(tmp_path, keep=None) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
    with relume.Checkpointer(tmp_path, keep=None) as ckpt:
        ckpt.resume(step=1)
        ckpt.save(10)
        ckpt.resume()  # after a NaN
        ckpt.save(20)
    with relume.Checkpointer(tmp_path, keep=None) as ckpt:
        assert ckpt.resume(step=1) == 20


def test_auto_still_saves_after_a_first_save_that_waited(tmp_path):
    with relume.Checkpointer(tmp_path, every="auto", mtbf=1e-9) as ckpt:
        ckpt.track(state={"at": 0})
        ckpt.save(0, wait=True)
        assert ckpt.step(1)


def test_metrics_of_a_step_that_was_rolled_back_are_forgotten(tmp_path):
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1)
        ckpt.report(loss=0.0)
        ckpt.resume()
        ckpt.save(2)
    assert relume.open(tmp_path).metrics == {}
