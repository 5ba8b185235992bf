"""Loops with no total."""

import contextlib

import pytest

import relume
from tests.support.alone import heard


def test_a_save_after_the_stop_in_its_step_has_it(tmp_path):
    with contextlib.suppress(OverflowError), heard(), relume.Checkpointer(tmp_path) as ckpt:
        for step in ckpt.steps(None):
            ckpt.stop()
            ckpt.save(step, wait=True)
            raise OverflowError
    with relume.Checkpointer(tmp_path) as ckpt:
        assert next(ckpt.steps(None), "stopped") == "stopped"


def solve(folder, fails_at=None, total=None):
    """Two loops, which stop at steps 6 and 13. Returns the steps that each has run."""
    ran = [], []
    with contextlib.suppress(OverflowError), relume.Checkpointer(folder, every=4) as ckpt:
        ckpt.track(state={})
        ckpt.ignore("ran", "steps")
        for steps, last in zip(ran, (6, 13), strict=True):
            for step in ckpt.steps(total):
                if step == fails_at:
                    raise OverflowError
                steps.append(step)
                if step == last:
                    ckpt.stop()
    return ran


@pytest.mark.filterwarnings("ignore:the loop was left")
def test_each_loop_runs_until_it_stops_and_stays_stopped(tmp_path):
    assert solve(tmp_path, 6) == ([1, 2, 3, 4, 5], [])
    assert solve(tmp_path, 10) == ([5, 6], [7, 8, 9])
    assert solve(tmp_path) == ([], [9, 10, 11, 12, 13])
    assert solve(tmp_path) == ([], [])
    assert solve(tmp_path, total=15) == ([14, 15], [])


def test_a_loop_with_a_total_goes_on_after_a_stop_and_says_so(tmp_path, capsys):
    def job():
        with relume.Checkpointer(tmp_path) as ckpt:
            for step in ckpt.steps(4):
                if step == 2:
                    ckpt.stop()
        return step, "had called stop() in step 2" in capsys.readouterr().err

    assert [job(), job()] == [(2, False), (4, True)]
