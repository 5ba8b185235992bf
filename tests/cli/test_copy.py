"""`relume copy`."""

import shutil

import numpy as np
import pytest

import relume
from relume._engine.repair import copying
from tests.support.command import field, flip, make_run, newest, relume_, resumed_step, save_alone
from tests.support.faults import contents
from tests.support.runs import steps_in, train
from tests.support.tables import archive_table, table_at


@pytest.mark.parametrize(
    ("choice", "steps"), [([], [3]), (["--step", 2], [2]), (["--tag", "good"], [1]), (["--all"], [1, 2, 3])]
)
def test_the_copy_stands_by_itself(tmp_path, choice, steps):
    source = make_run(tmp_path / "run", nodes=3, steps=(1, 2, 3))
    relume_("tag", source, "good", "--step", 1)
    before = contents(tmp_path / "run")
    answer = relume_("copy", source, tmp_path / "copy", *choice, "--json").json
    assert [each["step"] for each in answer["checkpoints"]] == steps == steps_in(tmp_path / "copy")
    assert contents(tmp_path / "run") == before
    shutil.rmtree(tmp_path / "run")
    relume_("verify", tmp_path / "copy")
    assert [each.tag for each in relume.checkpoints(tmp_path / "copy")] == ["good" if at == 1 else None for at in steps]
    assert resumed_step(str(tmp_path / "copy"), [0, 1]) == steps[-1]


def test_a_copy_over_nodes_survives_the_loss_of_one(tmp_path):
    source = make_run(tmp_path / "run", nodes=3)
    shutil.rmtree(tmp_path / "run/n1")
    relume_("copy", source, tmp_path / "copy/{node}")
    shutil.rmtree(tmp_path / "copy/n0")
    assert resumed_step(str(tmp_path / "copy/{node}"), [0, 2]) == 2


@pytest.mark.slow
def test_deltas_in_a_bucket_are_copied_whole_to_another_and_back(tmp_path, s3):
    archive_table(tmp_path / "run", s3.url + "/first", range(1, 5))
    relume_("copy", s3.url + "/first", s3.url + "/second", "--all")
    relume_("copy", s3.url + "/second", tmp_path / "copy", "--all")
    assert not list((tmp_path / "copy").rglob("*delta*")) and steps_in(tmp_path / "copy") == [3, 4]
    assert np.array_equal(relume.open(tmp_path / "copy")["table"], table_at(4))


def test_it_goes_on_after_an_interruption_and_mends_what_it_finds(tmp_path, monkeypatch):
    source, write = make_run(tmp_path / "run"), copying._write

    def interrupted(fetcher, target, orders, advance):
        write(fetcher, target, orders[:3], advance)
        raise KeyboardInterrupt

    whole_bytes = relume_("copy", source, tmp_path / "whole", "--json").json["size_bytes"]
    with monkeypatch.context() as patch:
        patch.setattr(copying, "_write", interrupted)
        assert relume_("copy", source, tmp_path / "copy", code=None).code
    assert steps_in(tmp_path / "copy") == []
    flip(newest(tmp_path / "copy", "*.safetensors"))
    assert 0.4 < relume_("copy", source, tmp_path / "copy", "--json").json["size_bytes"] / whole_bytes < 0.7
    assert relume_("copy", source, tmp_path / "copy", "--json").json["size_bytes"] == 0
    assert np.array_equal(relume.open(tmp_path / "copy")["field"], field(2))


def test_it_follows_one_run_and_never_mixes_two(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    for total in (2, 7):
        train(run, total)
        relume_("copy", run, copy)
    assert steps_in(copy) == [2, 7]
    assert train(copy, 9) == [8, 9] and train(run, 8) == [8]
    before = contents(copy)
    assert "gone on separately" in relume_("copy", run, copy, code=2).err
    assert "another run" in relume_("copy", save_alone(tmp_path / "other"), copy, code=2).err
    assert "part of the source" in relume_("copy", copy, copy, code=2).err
    assert contents(copy) == before


def test_a_later_copy_leaves_the_tag_of_an_earlier_one(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    train(run, 2)
    relume_("tag", run, "release")
    relume_("copy", run, copy)
    train(run, 5)
    relume_("tag", run, "release", "--step", 4)
    relume_("copy", run, copy)
    assert [(each.step, each.tag) for each in relume.checkpoints(copy)] == [(2, "release"), (5, None)]


def test_a_lost_checkpoint_is_named_and_the_others_are_copied(tmp_path):
    train(tmp_path / "run", 3, keep=None)
    flip(newest(tmp_path / "run", "*-main.safetensors"))
    assert "Left behind: step 3" in relume_("copy", tmp_path / "run", tmp_path / "copy", "--all", code=3).out
    assert steps_in(tmp_path / "copy") == [1, 2]
    relume_("verify", tmp_path / "copy")
