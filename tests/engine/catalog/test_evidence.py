"""Whatever casts doubt on a run blocks fresh starts and deletions, and is told to whoever picks a checkpoint."""

import errno
import os
import shutil

import pytest

import relume
from tests.support.command import relume_
from tests.support.counting import checked_steps, run_steps, start
from tests.support.faults import Faulty, contents, flip, newest_files
from tests.support.runs import train

pytestmark = pytest.mark.filterwarnings("error::relume.CheckpointWarning")


def remove(folder, *parts):
    for path in (path for part in parts for path in folder.glob(part)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("steps", [[1], [1, 2, 3]])
@pytest.mark.parametrize(
    "gone",
    [["commits", "notes"], ["commits", "notes", "attempts", "relume*"], ["commits", "notes", "data"], ["*/*.json"]],
    ids=" ".join,
)
@pytest.mark.slow
def test_a_partial_copy_is_no_first_run(tmp_path, steps, gone):
    run_steps(tmp_path, steps)
    remove(tmp_path, *gone)
    before = contents(tmp_path)
    with pytest.raises(relume.UnrecoverableError, match="Nothing was deleted"):
        run_steps(tmp_path, [9])
    relume_("prune", tmp_path, code=None)
    assert contents(tmp_path) == before


def test_data_with_no_record_is_kept_when_the_archive_has_only_an_older_step(tmp_path):
    run_steps(tmp_path / "run", [1], archive=tmp_path / "far")
    run_steps(tmp_path / "run", [2])
    newest = newest_files(tmp_path / "run")
    remove(tmp_path / "run", "commits", "notes")
    with pytest.warns(relume.CheckpointWarning, match="fell back to step 1"):
        assert run_steps(tmp_path / "run", [3, 4, 5], archive=tmp_path / "far", background=False, archive_every=9) == 1
    assert run_steps(tmp_path / "run", [6]) == 5 and all(path.exists() for path in newest)


@pytest.mark.parametrize("call, part", [("write", "safetensors"), ("create", "commits"), ("write", "commits")])
def test_a_job_that_was_killed_before_its_first_commit_starts_afresh(tmp_path, call, part):
    disk = Faulty()
    arrived, released = disk.hold(call, part)
    ckpt, state = start(disk.folder(tmp_path / "run"))
    ckpt.save(state.at(1))
    assert arrived.wait(60)
    shutil.copytree(tmp_path / "run", tmp_path / "killed")
    released.set()
    assert run_steps(tmp_path / "killed", []) == 0 and not os.listdir(tmp_path / "killed/data")


class Cached(Faulty):
    """Lists what was there when it was made, as a client of a network file system may."""

    def __init__(self, root):
        super().__init__()
        self._listings = {folder: Faulty.scan(self, folder) for folder, _, _ in os.walk(root)}

    def scan(self, path):
        return self._listings.get(path, {})


@pytest.mark.parametrize("keep", [1, 2, None])
@pytest.mark.parametrize("seen, later", [([], [1]), ([1], [2]), ([1, 2], [3, 4, 5])])
@pytest.mark.parametrize("has_log", [True, False])
def test_a_stale_listing_stops_a_start_and_warns_a_reader(tmp_path, keep, seen, later, has_log):
    run_steps(tmp_path, seen, keep=keep)
    stale = Cached(tmp_path)
    run_steps(tmp_path, later, keep=keep)
    if not has_log and seen:
        remove(tmp_path, "relume-events*")
    before = contents(tmp_path)
    with pytest.raises(relume.CheckpointError, match="out of date"):
        run_steps(stale.folder(tmp_path), [9])
    with pytest.warns(relume.CheckpointWarning) as caught:
        relume.checkpoints(stale.folder(tmp_path))
    assert "out of date" in str(caught[0].message) and contents(tmp_path) == before


@pytest.mark.parametrize("harm", [flip, os.remove])
def test_lost_notes_are_reported_and_what_they_may_have_tagged_stays(tmp_path, harm):
    run_steps(tmp_path, [1, 2])
    relume_("tag", tmp_path, "release", "--step", 1)
    relume_("mark-bad", tmp_path)
    for path in (tmp_path / "notes").iterdir():
        harm(path)
    for pick in (relume.open, relume.checkpoints, lambda folder: relume.open(folder, step=1)):
        with pytest.warns(relume.CheckpointWarning, match="may have been forgotten"):
            pick(tmp_path)
    assert (
        "forgotten" in relume_("ls", tmp_path).err
        and "forgotten" in relume_("prune", tmp_path, "--keep", 1, code=2).err
    )
    relume_("verify", tmp_path, code=1)
    with pytest.warns(relume.CheckpointWarning, match="may have been forgotten"):
        run_steps(tmp_path, [3])
    run_steps(tmp_path, [4, 5, 6])
    assert checked_steps(tmp_path) == [1, 2, 5, 6]
    relume_("prune", tmp_path, "--keep", 2)
    assert checked_steps(tmp_path) == [5, 6]


def test_one_damaged_note_loses_nothing_and_says_nothing(tmp_path):
    run_steps(tmp_path, [1, 2])
    relume_("mark-bad", tmp_path)
    flip(max((tmp_path / "notes").iterdir()))
    assert run_steps(tmp_path, []) == 1


@pytest.mark.parametrize("choice", [{"step": 1}, {"tag": "warm"}, {"tag": "best"}])
def test_every_way_of_picking_tells_of_a_lost_record(tmp_path, choice):
    ckpt, state = start(tmp_path, best="min:loss")
    with ckpt:
        ckpt.save(state.at(1), tag="warm", metrics={"loss": 2})
        ckpt.save(state.at(2), metrics={"loss": 1})
    max((tmp_path / "commits").iterdir()).write_bytes(b"")
    with pytest.warns(relume.CheckpointWarning, match="is lost"):
        assert relume.open(tmp_path, **choice).step == 1
    assert "is lost" in relume_("show", tmp_path, *(f"--{key}={value}" for key, value in choice.items())).err
    with pytest.warns(relume.CheckpointWarning, match="is lost"):
        assert run_steps(tmp_path, [], choice) == 1


def test_a_damaged_best_is_not_passed_over_in_silence(tmp_path):
    ckpt, state = start(tmp_path, best="min:loss")
    with ckpt:
        for step in (1, 2):
            ckpt.save(state.at(step), metrics={"loss": -step})
    flip(newest_files(tmp_path)[0])
    with pytest.warns(relume.CheckpointWarning, match="fell back"):
        run_steps(tmp_path, [])
    with pytest.warns(relume.CheckpointWarning, match="step 2 is damaged"):
        assert relume.open(tmp_path, tag="best").step == 1


@pytest.mark.parametrize(
    "harm, words",
    [
        (lambda folder: run_steps(folder, [2], keep=1), "rotated out"),
        (lambda folder: newest_files(folder)[0].unlink(), "is missing"),
        (lambda folder: flip(newest_files(folder)[0]), "fails its checksum"),
    ],
)
def test_rotated_missing_and_damaged_are_told_apart(tmp_path, harm, words):
    run_steps(tmp_path, [1])
    reader = relume.open(tmp_path)
    harm(tmp_path)
    with pytest.raises(relume.UnrecoverableError) as error:
        reader["arrays"]
    assert [each for each in ("rotated out", "is missing", "fails its checksum") if each in str(error.value)] == [words]


def test_an_empty_listing_beside_a_log_that_cannot_be_read_is_no_first_run(tmp_path):
    train(tmp_path, 2)
    system = Faulty()
    system.scan = lambda path: {}
    system.fail("read", "relume-events", errno.EIO)
    with pytest.raises(relume.CheckpointError, match="the log that could tell"):
        train(system.folder(tmp_path), 3)
    assert train(tmp_path, 3) == [3]
