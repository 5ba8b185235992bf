"""Errors reach every rank, name their cause, and lose nothing."""

import errno
import os

import pytest

import relume
from tests.support.faults import Faulty, newest_files
from tests.support.ranks import outcomes, run_ranks
from tests.support.runs import steps_in, train


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("layout", ["shared", "private"])
@pytest.mark.parametrize(
    "call, where, code",
    [("write", "safetensors", errno.ENOSPC), ("write", "commits", errno.EDQUOT), ("create", "data", errno.EACCES)],
)
def test_a_failed_save_raises_on_all_ranks_and_can_be_made_again(tmp_path, background, layout, call, where, code):
    culprit = 0 if (where, layout) == ("commits", "shared") else 1

    def body(group):
        disk, state = Faulty(), {"n": 1}
        folder = disk.folder(tmp_path / (str(group.rank) if layout == "private" else "all"))
        with relume.Checkpointer(folder, group=group, keep=1, background=background, node=str(group.rank)) as ckpt:
            ckpt.track(state=state)
            ckpt.save(1, wait=True)
            state["n"] = 2
            if group.rank == culprit:
                disk.fail(call, where, code)
            with pytest.raises(relume.SaveError, match=f"rank {culprit}: .*{os.strerror(code)}"):
                ckpt.save(2)
                ckpt.wait()
            disk.heal()
            assert len(os.listdir(f"{folder.location}/data")) == 1
            assert (ckpt.resume(), state["n"]) == (1, 1)
            ckpt.save(2)

    run_ranks(3, body)
    assert steps_in(tmp_path / "{node}") == [2]


def test_a_background_failure_surfaces_at_the_same_step_on_all_ranks(tmp_path):
    def body(group):
        disk = Faulty()
        with relume.Checkpointer(disk.folder(tmp_path), group=group) as ckpt:
            disk.fail("write", "rank00001")
            ckpt.save(0)
            with pytest.raises(relume.SaveError, match="No space"):
                for step in range(1, 10**7):
                    ckpt.step(step)
        return step

    assert len(set(run_ranks(2, body))) == 1


def test_a_path_that_is_a_file_names_the_cause(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(relume.SaveError, match="Not a directory"):
        relume.Checkpointer(tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("stale", [0, 2])
def test_one_rank_with_a_stale_view_changes_nothing(tmp_path, stale):
    run_ranks(3, lambda group: train(tmp_path, 3, group=group))
    newest = newest_files(tmp_path)[0].parent.name

    class Stale(Faulty):
        def scan(self, path):
            return {
                name: size for name, size in super().scan(path).items() if newest not in name and "probe" not in name
            }

    def body(group):
        disk = Stale() if group.rank == stale else Faulty()
        if group.rank == stale:
            disk.fail("open", f"{newest}|probe", errno.ENOENT)
        return train(disk.folder(tmp_path), 5, group=group)

    assert run_ranks(3, body) == [[4, 5]] * 3


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda ckpt, rank: ckpt.save(rank), "disagree on step"),
        (lambda ckpt, rank: ckpt.save(1, tag=f"t{rank}"), "disagree on tag"),
        (lambda ckpt, rank: ckpt.step(rank), "disagree on the step"),
        (lambda ckpt, rank: ckpt.save(1) if rank else ckpt.wait(), "different calls"),
        (lambda ckpt, rank: ckpt.resume(step=rank or None), "disagree on step"),
        (lambda ckpt, rank: ckpt.save(1, metrics={"loss": [1] if rank else 1}), "rank 1: metric"),
    ],
)
def test_ranks_that_disagree_all_raise(tmp_path, call, words):
    errors = outcomes(2, lambda group: call(relume.Checkpointer(tmp_path, group=group), group.rank))
    assert all(isinstance(error, relume.CheckpointError) and words in str(error) for error in errors), errors


def test_a_launcher_without_a_group_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(relume.CheckpointError, match="no group is initialised"):
        relume.Checkpointer(tmp_path)
    assert train(tmp_path, 1, group="self") == [1]


@pytest.mark.parametrize(
    "option",
    [
        {"every": 0}, {"every": "10"}, {"every": "5 parsecs"}, {"every": 1.5}, {"every": True},
        {"keep": 0}, {"keep": "2"},
        {"best": "loss"}, {"redundancy": "xor:2"}, {"redundancy": "raid5"}, {"redundancy": None}, {"timeout": "soon"},
        {"group": "world"}, {"node": "a/b"}, {"background": "no"}, {"archive_every": 5}, {"mtbf": -1},
        {"deadline": "noon"},
        {"overlap": True, "background": False}, {"on_event": 3}, {"keep_every": 0}, {"grace": 0},
        {"stop_file": 1},
    ],
    ids=str,
)  # fmt: skip
def test_a_wrong_option_is_named_before_anything_is_made(tmp_path, option):
    with pytest.raises(relume.CheckpointError, match=next(iter(option))) as error:
        relume.Checkpointer(tmp_path / "run", **option)
    assert isinstance(error.value, ValueError) and not os.listdir(tmp_path)


def test_a_stop_on_one_rank_is_an_error_on_all(tmp_path):
    ran = [[], []]

    def body(group):
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            for step in ckpt.steps(5):
                ran[group.rank].append(step)  # a real job would wait here for rank 0, in its own all-reduce
                if group.rank == 0:
                    ckpt.stop()

    assert all("Call stop() on every rank" in str(error) for error in outcomes(2, body))
    assert ran == [[1], [1]]
