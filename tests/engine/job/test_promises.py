"""Only a commit settles a best, a tag, a milestone or a copy."""

import errno
import os
import threading
from contextlib import suppress

import pytest

import relume
from tests.support.command import relume_
from tests.support.counting import checked_steps, run_steps, start
from tests.support.faults import Faulty
from tests.support.ranks import outcomes, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")


def failing(folder, number):
    """The folder, where the data of one save can't be written."""
    disk = Faulty()
    disk.fail("write", f"-{number:010}-.*safetensors")
    return disk.folder(folder)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("background", [True, False])
def test_a_best_that_failed_does_not_hide_the_next(tmp_path, size, background):
    def body(group):
        ckpt, state = start(failing(tmp_path, 2), best="min:loss", background=background, group=group, keep=None)
        failures = 0
        with ckpt:
            for step, loss in enumerate([5, 1, 1.5, 2], 1):
                ckpt.report(loss=loss)
                try:
                    ckpt.step(state.at(step))
                except relume.SaveError:
                    failures += 1
        return failures

    assert run_ranks(size, body) == [1] * size
    assert checked_steps(tmp_path) == [1, 3]


def test_a_step_that_beats_only_the_committed_best_waits_for_the_one_in_flight(tmp_path):
    disk = Faulty()
    arrived, released = disk.hold("create", "safetensors")
    ckpt, state = start(disk.folder(tmp_path), best="min:loss")
    with ckpt:
        ckpt.report(loss=1)
        assert ckpt.step(state.at(1)) and arrived.wait(60)
        threading.Timer(0.05, released.set).start()
        ckpt.report(loss=2)
        assert not ckpt.step(state.at(2))


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("number, kept", [(1, [2, 4, 7]), (2, [3, 4, 7])])
def test_a_milestone_outlives_its_own_failure_and_an_earlier_one(tmp_path, background, number, kept):
    ckpt, state = start(failing(tmp_path, number), every=1, keep=1, keep_every=2, background=background)
    with ckpt:
        for step in (1, 2, 3, 3, 4, 7):  # in the background, the first call for step 3 raises the failure
            with suppress(relume.SaveError):
                ckpt.step(state.at(step))
    assert checked_steps(tmp_path) == kept


def test_close_tells_of_a_milestone_and_a_tag_that_were_never_committed(tmp_path):
    ckpt, state = start(failing(tmp_path, 1), keep_every=2, background=False)
    with pytest.raises(relume.SaveError):
        ckpt.save(state.at(2), tag="release")
    with pytest.warns(relume.CheckpointWarning, match="of step 2 was never committed") as caught:
        ckpt.close()
    assert [str(each.message).split(" of ")[0] for each in caught] == ["the tag 'release'", "the milestone"]


def test_a_misspelt_metric_is_named_at_the_end_and_at_the_next_start(tmp_path):
    ckpt, state = start(tmp_path, best="min:val_los", every=1)
    for _ in ckpt.steps(2):
        ckpt.report(val_loss=1.0)
        state.at(state.plain["step"] + 1)
    with pytest.warns(relume.CheckpointWarning, match="Did you mean 'val_loss'"):
        ckpt.close()
    with pytest.warns(relume.CheckpointWarning, match="has kept nothing"):
        start(tmp_path, best="min:val_los")


@pytest.mark.parametrize("size", [1, 2])
def test_a_tag_that_can_not_be_archived_holds_nothing_up_and_fails_close(tmp_path, size):
    def body(group):
        run_steps(tmp_path / "run", [1, 2], tags={1: "release"}, archive=failing(tmp_path / "far", 1), group=group)

    for error in outcomes(size, body):
        assert isinstance(error, relume.SaveError) and str(error).startswith("step 1: committed locally"), error
    assert checked_steps(tmp_path / "far") == [2]
    run_steps(tmp_path / "run", [], archive=tmp_path / "far")
    assert relume.open(tmp_path / "far", tag="release").step == 1


@pytest.mark.parametrize("is_live", [False, True], ids=["between jobs", "under a job"])
@pytest.mark.parametrize("part", ["data/*/*", "commits/*"])
@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 10)], ids=["removed", "cut"])
def test_a_gap_in_the_archive_is_refilled(tmp_path, is_live, part, harm):
    options = {"archive": tmp_path / "far", "keep": None}
    for step in (1, 2):
        run_steps(tmp_path / "run", [step], **options)
    ckpt = start(tmp_path / "run", **options)[0] if is_live else None
    harm(min((tmp_path / "far").glob(part)))
    (ckpt or start(tmp_path / "run", **options)[0]).close()
    assert checked_steps(tmp_path / "far") == [1, 2]


def test_a_gap_that_can_not_be_refilled_is_reported(tmp_path):
    options = {"archive": tmp_path / "far", "keep": 1, "archive_keep": None}
    for step in (1, 2):
        run_steps(tmp_path / "run", [step], **options)
    min((tmp_path / "far").glob("data/*/*")).unlink()
    with pytest.warns(relume.CheckpointWarning, match="lacks files of"):
        start(tmp_path / "run", **options)


@pytest.mark.parametrize("is_live", [False, True], ids=["between jobs", "under a job"])
def test_what_the_command_tags_and_marks_reaches_the_archive(tmp_path, is_live):
    options = {"archive": tmp_path / "far", "keep": None, "archive_every": 100}
    run_steps(tmp_path / "run", [1, 2, 3], **options)
    ckpt = start(tmp_path / "run", **options)[0] if is_live else None
    relume_("tag", tmp_path / "run", "release", "--step", 1)
    relume_("mark-bad", tmp_path / "run", "--step", 3)
    (ckpt or start(tmp_path / "run", **options)[0]).close()
    assert relume.open(tmp_path / "far", tag="release").step == 1 and relume.open(tmp_path / "far").step == 2


def test_a_tag_on_a_step_that_the_archive_has_rotated_out_is_reported(tmp_path):
    options = {"archive": tmp_path / "far", "keep": None, "archive_keep": 1}
    for step in (1, 2):
        run_steps(tmp_path / "run", [step], **options)
    relume_("tag", tmp_path / "run", "release", "--step", 1)
    with pytest.warns(relume.CheckpointWarning, match="can't take it again"):
        run_steps(tmp_path / "run", [], **options)


def test_a_mark_that_can_not_be_archived_fails_close(tmp_path):
    disk = Faulty()
    run_steps(tmp_path / "run", [1], archive=tmp_path / "far")
    ckpt, _ = start(tmp_path / "run", archive=disk.folder(tmp_path / "far"))
    disk.fail("create", "notes", errno.EIO)
    ckpt.mark_bad()
    with pytest.raises(relume.SaveError, match="tag or mark"):
        ckpt.close()
