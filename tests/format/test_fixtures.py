"""Checkpoints of every released format open, whole."""

import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import relume
from relume._format.document import VERSION
from relume._redundancy.schemes import parse_scheme
from tests.format import reader, states
from tests.state.test_values import bits
from tests.support.alone import heard, resume, run
from tests.support.ranks import run_ranks

VERSIONS = sorted(Path(__file__).parent.glob("version-*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def unpack(request, tmp_path):
    def unpack(name):
        with tarfile.open(request.param / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return tmp_path

    return unpack


since_format_2 = pytest.mark.parametrize("unpack", VERSIONS[1:], indirect=True, ids=lambda path: path.name)


def test_each_format_has_its_fixtures():
    assert [each.name for each in VERSIONS] == [f"version-{number}" for number in range(1, VERSION + 1)]


def test_a_single_process(unpack):
    folder, state, streams = unpack("single"), {}, []
    assert [(each.step, each.tag) for each in relume.checkpoints(folder)] == [
        (1, "early"),
        (3, None),
        (5, None),
        (6, None),
    ]
    assert relume.open(folder, tag="best").step == 3
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(state=state, streams=streams)
        assert ckpt.resume() == 5
        assert bits(state) == bits(states.values(5))
        ckpt.save(7)
    fresh = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
    assert [each.random() for each in streams] == [each.random() for each in fresh]
    assert relume.open(folder).step == 7


def test_training_state(unpack):
    objects = states.training()
    with relume.Checkpointer(unpack("torch")) as ckpt:
        ckpt.track(**objects)
        assert ckpt.resume() == 1
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(5))
    assert objects["optimizer"].param_groups[0]["lr"] == 0.25 and objects["scheduler"].last_epoch == 1
    for number, parameter in enumerate(objects["model"].parameters()):
        moment = objects["optimizer"].state[parameter]["exp_avg"]
        assert (parameter == number).all() and (parameter.grad == 10 + number).all()
        assert moment.dtype == torch.bfloat16 and (moment == -number).all()


@since_format_2
def test_the_kinds_that_format_2_has_added(unpack, tmp_path):
    unpack("kinds")
    objects = states.newer_kinds(0.0)
    (warning,) = run(tmp_path, objects, 1)
    assert "lr stays 7.0, not 0.0" in warning and objects["model"].bias.requires_grad and not objects["model"].training
    solver, stop, pair, (items, matrix, seeds) = objects["state"].values()
    assert (solver.field.filled().tolist(), stop, pair.b.tolist()) == ([7, -7, 7], slice(7), [-7, -7])
    assert (items.tolist(), matrix.tolist(), seeds.entropy) == ([7, None], [[7]], 7)


@since_format_2
def test_rows_by_id_and_particles(unpack, tmp_path):
    unpack("rows")
    checkpoint = relume.open(tmp_path, reduce={"particles": "split"})
    assert np.array_equal(checkpoint["cells"], states.table(1)[:5])
    assert checkpoint["particles"]["mass"].tolist() == [4, 0, 2, 1, 1, 3]


@since_format_2
def test_a_skip_that_was_stored_still_holds(unpack, tmp_path):
    unpack("strikes")
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.mark_bad(step=8)
    assert states.guarded(tmp_path, 10) == ([0, 1, 2, 3, 4, 5, 7, 8, 9, 10], [])


@pytest.mark.parametrize("settings", ["saved", "new"])
def test_a_run_of_format_1_goes_on_in_its_folder_and_archive_with_no_false_claim(tmp_path, settings):
    for place in ("run", "archive"):
        shutil.unpack_archive(Path(__file__).with_name("version-1") / "torch.tar.xz", tmp_path / place, filter="data")
    for step in (1, 2):
        objects = states.training()
        with heard() as texts, relume.Checkpointer(tmp_path / "run", archive=tmp_path / "archive") as ckpt:
            ckpt.track(**objects)
            assert ckpt.resume(settings=settings) == step
            ckpt.save(step + 1)
        assert not texts and objects["optimizer"].param_groups[0]["lr"] == 0.25
    assert [each.step for each in relume.checkpoints(tmp_path / "archive")] == [2, 3]


def test_new_settings_have_nothing_to_go_by_in_format_1(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version-1") / "torch.tar.xz", tmp_path, filter="data")
    objects = states.training()
    objects["scheduler"].gamma = 0.9
    (warning,) = run(tmp_path, objects, 1, settings="new")
    assert "no record" in warning and "scheduler/gamma 0.5" in warning


def test_ties_and_views(unpack):
    resume(unpack("ties"), state=(state := states.ties(0.0)))
    history, grid, stream = state["first"]
    assert (history, grid.tolist(), stream.random()) == ([7.0], [[7.0] * 4] * 4, np.random.default_rng(7).random())
    assert all(one is other for one, other in zip(state["first"], state["again"], strict=True))
    assert state["inner"].base is grid


def test_damage(unpack):
    state = {}
    with relume.Checkpointer(unpack("damaged")) as ckpt, pytest.warns(relume.CheckpointWarning, match="fell back"):
        ckpt.track(state=state)
        assert ckpt.resume() == state["step"] == 1


@pytest.mark.parametrize("name", states.SCHEMES)
def test_each_scheme_after_the_losses_that_it_survives(unpack, name):
    folder, (scheme, size) = unpack(name), states.SCHEMES[name]
    for node in range(parse_scheme(scheme).survives):
        shutil.rmtree(folder / f"n{node}")
    assert np.array_equal(relume.open(folder / "{node}")["state"]["table"], states.table(2))

    def body(group):
        state, own = {}, {}
        with relume.Checkpointer(folder / "{node}", group=group, node=f"n{group.rank}", redundancy=scheme) as ckpt:
            ckpt.track(state=state, own=own)
            assert ckpt.resume() == 2 and own["rank"] == group.rank and state["same"][499] == 499
        return state["table"].local

    assert np.array_equal(np.concatenate(run_ranks(size, body)), states.table(2))


@pytest.mark.parametrize("name", states.SCHEMES)
def test_the_format_page_is_enough_to_read_what_is_written_today(tmp_path, name):
    states.write_ranks(tmp_path, *states.SCHEMES[name])
    run = reader.Run(list(tmp_path.iterdir()))
    skeleton = run.manifest(1)["skeletons"]["state"]
    nodes = dict(zip(skeleton["keys"], skeleton["values"], strict=True))
    assert np.array_equal(run.array(nodes["table"], 1), states.table(2))
    assert np.array_equal(run.array(nodes["same"], 1), np.arange(500.0))
    assert dict(run.parity()) == {name: path.read_bytes() for name, path in run.files.items() if name.endswith(".bin")}
