"""A rollback takes effect at the first commit after it. Choosing and keeping then follow the live line."""

import pytest

import relume
from tests.support.command import relume_
from tests.support.counting import checked_steps, run_steps, start

pytestmark = pytest.mark.filterwarnings("ignore:.*skips ahead")


def test_looking_back_changes_nothing(tmp_path):
    options = {"archive": tmp_path / "far", "keep": None}
    run_steps(tmp_path / "run", [1, 2, 3], **options)
    assert run_steps(tmp_path / "run", [], {"step": 1}, **options | {"keep": 1}) == 1
    assert run_steps(tmp_path / "run", [], **options) == 3 and checked_steps(tmp_path / "run") == [1, 2, 3]


@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_resume_never_jumps_to_the_abandoned_line(tmp_path, is_pruned):
    run_steps(tmp_path, [1, 2, 3], keep=None)
    run_steps(tmp_path, [12], {"step": 1}, keep=None)
    relume_("mark-bad", tmp_path)
    if is_pruned:
        relume_("prune", tmp_path, "--bad")
    assert relume.open(tmp_path).step == relume_("ls", tmp_path, "--json").json["resume"]["step"] == 1
    assert run_steps(tmp_path, [22], keep=None) == 1
    for _ in range(2):
        relume_("mark-bad", tmp_path)
    with pytest.raises(relume.UnrecoverableError, match="left by a rollback"):
        run_steps(tmp_path, [])
    assert run_steps(tmp_path, [], {"step": 3}) == 3


def test_the_abandoned_line_keeps_only_its_tags_and_milestones_here_and_in_the_archive(tmp_path):
    options = {"keep": 3, "keep_every": 4, "best": "min:loss", "archive": tmp_path / "far"}
    ckpt, state = start(tmp_path / "run", **options)
    with ckpt:
        for step, loss in enumerate([5, 4, 3, 3, 1, 3], 1):
            ckpt.save(state.at(step), metrics={"loss": loss}, tag={1: "warm", 3: "seen"}.get(step))
    ckpt, state = start(tmp_path / "run", {"tag": "warm"}, **options)
    with ckpt:
        ckpt.report(loss=4.5)
        assert ckpt.step(state.at(2))  # a best of the line that it is on
    for place in ("run", "far"):
        assert checked_steps(tmp_path / place) == [1, 3, 4, 2]
        assert relume.open(tmp_path / place, tag="best").metrics == {"loss": 4.5}


def test_a_rollback_onto_the_abandoned_line_revives_it(tmp_path):
    run_steps(tmp_path, [1, 2, 3], keep=None)
    run_steps(tmp_path, [12, 13], {"step": 1}, keep=None)
    run_steps(tmp_path, [4], {"step": 3}, keep=4)
    assert checked_steps(tmp_path) == [1, 2, 3, 4]


def test_a_step_that_both_lines_have_means_the_live_one(tmp_path):
    ckpt, state = start(tmp_path, keep=None)
    with ckpt:
        ckpt.save(state.at(1))
        ckpt.save(state.at(2), metrics={"line": "first"}, tag="first")
        ckpt.resume(step=1)
        ckpt.save(state.at(2), metrics={"line": "second"})
        ckpt.resume(tag="first")
        ckpt.save(state.at(3))
    assert relume.open(tmp_path, step=2).metrics == {"line": "first"}
