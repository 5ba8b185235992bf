"""Loops that end by a break or an interrupt, and Checkpointers that are never closed."""

import gc
import io
import itertools
import math
import sys
import threading
import weakref
from contextlib import suppress

import numpy as np
import pytest
from tqdm import tqdm

import relume
from tests.support import processes
from tests.support.command import relume_
from tests.support.ranks import run_ranks
from tests.support.runs import steps_in

pytestmark = pytest.mark.filterwarnings("ignore:the loop was left")
WRAPPERS = {"bare": lambda steps: steps, "bar": lambda steps: tqdm(steps, file=io.StringIO())}


def stop_early(folder, at, group=None, resume=None, wrap=iter, value=1, **options):
    """Returns the steps that ran. Each has two halves, and the loop is left between those of step `at`."""
    halves, ran = np.zeros(2), []
    with relume.Checkpointer(folder, group=group, **{"every": 10} | options) as ckpt:
        ckpt.track(halves=halves)
        ckpt.resume(**resume or {})
        steps = wrap(ckpt.steps(100))
        for step in steps:
            assert halves.tolist() == [step - 1] * 2
            ran.append(step)
            halves[0] += value if step == at else 1
            if step == at:
                break
            halves[1] += 1
    return ran


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_readers_get_the_state_at_a_break_and_a_resume_the_last_whole_step(tmp_path, size, wrap):
    run, far = tmp_path / "run", tmp_path / "far"
    run_ranks(size, lambda group: stop_early(run, 25, group, wrap=wrap, keep=1, archive=far))
    for place in (run, far):
        assert steps_in(place) == [20, 25] and relume.open(place)["halves"].tolist() == [25, 24]
    assert "(partial)" in relume_("ls", run).out
    relume_("export", run, "-o", tmp_path / "out.npz")
    assert [each.tolist() for each in np.load(tmp_path / "out.npz").values()] == [[25, 24]]
    assert run_ranks(size, lambda group: stop_early(run, 33, group, keep=1, archive=far)[0]) == [21] * size
    assert steps_in(run) == steps_in(far) == [30, 33]


def test_a_break_before_the_first_save(tmp_path):
    for _ in range(2):
        assert stop_early(tmp_path / "run", 5) == [1, 2, 3, 4, 5]
    assert steps_in(tmp_path / "run") == [5]
    with pytest.raises(relume.UnrecoverableError, match="required=True"):
        stop_early(tmp_path / "run", 5, resume={"required": True})
    with relume.Checkpointer(tmp_path / "next") as ckpt:
        ckpt.track(halves=(halves := np.zeros(2)))
        ckpt.resume(init_from=tmp_path / "run", init_only=["halves"])
    assert halves.tolist() == [5, 4]


def test_a_break_after_a_rollback_or_on_a_nan_hides_no_checkpoint(tmp_path):
    stop_early(tmp_path, 31, value=math.nan, keep=3)
    with pytest.warns(relume.CheckpointWarning, match="left with NaN in halves"):
        assert relume.open(tmp_path).step == 30
    stop_early(tmp_path, 12, resume={"step": 10}, keep=1)
    assert steps_in(tmp_path) == [10, 20, 30, 12] and relume.open(tmp_path).step == 30


def test_the_end_of_a_loop_of_ones_own_is_saved_too(tmp_path):
    for first in (1, 11):
        with relume.Checkpointer(tmp_path, every=10) as ckpt:
            ckpt.track(state=(state := {"steps": 0}))
            assert ckpt.resume() + 1 == first
            for state["steps"] in range(first, 16):
                ckpt.step(state["steps"])
        assert relume.open(tmp_path)["state"] == {"steps": 15}


def test_an_error_saves_no_half_step(tmp_path):
    with pytest.raises(TypeError):
        stop_early(tmp_path, 15, value=None)
    assert steps_in(tmp_path) == [10]


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_cell_that_is_run_again_after_an_interrupt_applies_each_step_once(tmp_path, wrap, is_held):
    halves, held = np.zeros(2), []

    def cell(interrupted_in, total):
        for step in (held.append(wrap(ckpt.steps(total))) or held[-1]) if is_held else wrap(ckpt.steps(total)):
            halves[0] += 1
            if step == interrupted_in:
                raise KeyboardInterrupt
            halves[1] += 1

    with relume.Checkpointer(tmp_path, every=10) as ckpt:
        ckpt.track(halves=halves)
        with suppress(KeyboardInterrupt):
            cell(15, 40)
        with pytest.warns(relume.CheckpointWarning, match="back at step 10"):
            cell(None, 30)
    assert halves.tolist() == [30, 30]


def test_with_no_checkpoint_to_go_back_to_the_script_decides(tmp_path):
    with relume.Checkpointer(tmp_path) as ckpt:
        with suppress(KeyboardInterrupt):
            for _ in ckpt.steps(3):
                raise KeyboardInterrupt
        with pytest.raises(relume.CheckpointError, match=r"ckpt.step\(1\)"):
            ckpt.steps(9)
        ckpt.step(1)
        assert list(ckpt.steps(3)) == [2, 3]


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_second_phase_goes_on_after_the_step_of_a_break(tmp_path, wrap):
    ran = []
    with relume.Checkpointer(tmp_path, every=2) as ckpt:
        ckpt.track(ran=ran)
        held = wrap(ckpt.steps(6))
        for step in held:
            ran.append(step)
            if step == 3:
                break
        ran += wrap(ckpt.steps(6))
    assert ran == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("has_archive", [False, True])
def test_a_checkpointer_that_is_dropped_frees_its_arrays_and_threads(tmp_path, size, has_archive):
    def trial(group):
        weights = np.ones(100)
        ckpt = relume.Checkpointer(
            tmp_path / "run", every=1, group=group, archive=(has_archive and tmp_path / "far") or None
        )
        ckpt.track(weights=weights)
        for _ in ckpt.steps(2):
            weights += 1
        return weakref.ref(weights)

    before = set(threading.enumerate())
    arrays = run_ranks(size, trial)
    gc.collect()
    assert [each() is None for each in arrays] == [True] * size
    assert "relume-io" not in {each.name for each in set(threading.enumerate()) - before}


UNCLOSED = """
import sys, relume
from mpi4py import MPI

def main():
    global ckpt
    ckpt, state = relume.Checkpointer(sys.argv[1], every=10), {"steps": 0}
    ckpt.track(state=state)
    for state["steps"] in ckpt.steps(100):
        if state["steps"] == 15:
            %s
main()
%s
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "way_out", "then", "step"),
    [
        (1, "break", "", 15),
        (1, "break", "del ckpt", 15),
        (2, "return", "del ckpt", 15),
        (1, "sys.exit()", "", 15),
        (1, "1 / 0", "", 10),
    ],
)
def test_a_script_with_no_close(tmp_path, size, way_out, then, step):
    command = [processes.BIN / "mpiexec", "-n", str(size), sys.executable, "-c", UNCLOSED % (way_out, then), tmp_path]
    code, output = processes.run(command, check=False)
    assert bool(code) == (step == 10) and relume.open(tmp_path)["state"] == {"steps": step}, output


@pytest.mark.parametrize("archive", [None, "/far"])
@pytest.mark.parametrize("is_in_ram", [False, True])
def test_a_run_whose_only_copy_is_in_ram_is_told_so(tmp_path, monkeypatch, caplog, is_in_ram, archive):
    monkeypatch.setattr("relume._storage.pages.is_in_ram", lambda path: is_in_ram and not path.endswith("/far"))
    with relume.Checkpointer(tmp_path / "run", archive=archive and f"{tmp_path}{archive}") as ckpt:
        ckpt.resume()
    assert caplog.text.count("only in RAM") == (is_in_ram and not archive)


def test_required_does_not_take_a_guards_base_for_a_run(tmp_path):
    for expected, is_required in ((ZeroDivisionError, False), (relume.UnrecoverableError, True)):
        with pytest.raises(expected), relume.Checkpointer(tmp_path, guard="loss") as ckpt:
            ckpt.resume(required=is_required)
            for _ in ckpt.steps(5):
                ckpt.report(loss=1 / 0)


@pytest.mark.filterwarnings("error::relume.CheckpointWarning")
@pytest.mark.parametrize(
    "epoch",
    [lambda steps: zip(steps, range(15), strict=False), lambda steps: itertools.islice(steps, 15)],
    ids=["zip", "islice"],
)
def test_a_wrapper_that_runs_out_is_no_interrupt(tmp_path, epoch):
    with relume.Checkpointer(tmp_path, every=10) as ckpt:
        ckpt.track(count=(count := np.zeros(1)))
        for _ in range(3):
            for _ in epoch(ckpt.steps(100)):
                count += 1
    assert count == relume.open(tmp_path)["count"] == 45


@pytest.mark.parametrize(("error", "first"), [(None, 16), (KeyboardInterrupt(), 11)])
def test_a_notebooks_last_error_tells_how_a_held_iterator_was_left(tmp_path, monkeypatch, error, first):
    with relume.Checkpointer(tmp_path, every=10) as ckpt:
        held = enumerate(ckpt.steps(30))
        assert any(step == 15 for _, step in held)
        if error:
            monkeypatch.setattr(sys, "last_value", error, raising=False)
        with pytest.warns(relume.CheckpointWarning, match="step 15"):
            assert next(ckpt.steps(30)) == first


def test_resume_does_not_call_steps_that_have_run_a_fresh_start(tmp_path):
    with relume.Checkpointer(tmp_path, every=10) as ckpt:
        ckpt.step(ckpt.resume() + 1)
        with pytest.raises(relume.CheckpointError, match="steps have run"):
            ckpt.resume()


def test_the_step_of_a_break_is_kept_by_a_takeover_and_may_be_the_best(tmp_path):
    ckpt = relume.Checkpointer(tmp_path, best="max:score")
    for step in ckpt.steps(100):
        ckpt.report(score=step, unmeasured=math.nan if step == 5 else 0.0)
        if step == 5:
            break
    relume.Checkpointer(tmp_path).close()
    assert relume.open(tmp_path).step == relume.open(tmp_path, tag="best").step == 5


def test_a_trainer_that_tracks_itself_is_freed_and_hears_of_its_last_save(tmp_path):
    class Trainer:
        def __init__(self):
            self.weights, self.ckpt = np.ones(3), relume.Checkpointer(tmp_path, every=2, on_event=self.log)
            self.ckpt.track(trainer=self)

        def log(self, event):
            saved.append(event["step"])

        def state_dict(self):
            return {"weights": self.weights}

        def load_state_dict(self, state):
            self.weights[:] = state["weights"]

    saved, trainer = [], Trainer()
    for step in (1, 2, 3):
        trainer.ckpt.step(step)
    trainer.ckpt.wait()
    weights = weakref.ref(trainer.weights)
    del trainer
    gc.collect(), gc.collect()
    assert weights() is None and saved == [2, 3] and relume.open(tmp_path)["trainer"]["weights"].tolist() == [1] * 3
