"""export, of keys that a format can't spell, and of the mean of several checkpoints."""

import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch
from torch import nn

import relume
from relume._convert import average, leaves
from tests.support.command import field, flip, make_run, relume_, save_alone


def load(path):
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".npz":
        with np.load(path) as file:
            return dict(file)
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][...] for name in names if isinstance(file[name], h5py.Dataset)}


@pytest.mark.parametrize("suffix", ["h5", "npz", "safetensors"])
def test_every_key_gets_a_name_of_its_own(tmp_path, suffix):
    keys = ["plain", "x", "x/y", "x.y", "x~2", "x.y~2", "/tmp//a/", ".", "..", "", "a\0b", "a%00b", "\n", "\udc80"]
    keys += ["速度", "__metadata__", "long" * 20_000, "long" * 20_001, 1, "1", None, (1, 2)]
    run = save_alone(tmp_path / "run", s={key: np.full(1, at) for at, key in enumerate(keys)})
    answer = relume_("export", run, "--only", "s", "-o", tmp_path / f"out.{suffix}")
    found = {name: each.item() for name, each in load(tmp_path / f"out.{suffix}").items()}
    assert sorted(found.values()) == [*range(len(keys))]
    assert [found[name] for name in ("plain", "x~2", "x.y~2", "速度")] == [0, 4, 5, 14]
    assert "'1' is '1~2'" in answer.err and "plain" not in answer.err


def save_steps(folder, states):
    state = {}
    with relume.Checkpointer(folder, keep=None) as ckpt:
        ckpt.track(state=state)
        for step, each in enumerate(states, 1):
            state.clear()
            state.update(each)
            ckpt.save(step, wait=True)
    return folder


def test_weights_are_averaged_and_the_rest_is_the_newest(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).bfloat16()
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.1), []
    with relume.Checkpointer(tmp_path / "run", keep=None) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        for step in range(1, 6):
            model(torch.randn(8, 3).bfloat16()).sin().sum().backward()
            optimizer.step()
            ckpt.save(step, wait=True)
            seen.append({name: each.double() for name, each in model.state_dict().items()})
    out = tmp_path / "out.safetensors"
    for options, steps, dtype in [([], [3, 4, 5], "bfloat16"), (["--step", 4], [2, 3, 4], "float32")]:
        answer = relume_(
            "export", tmp_path / "run", "-o", out, "--average", 3, "--dtype", dtype, "--force", "--json", *options
        )
        found = load_torch(out)
        assert answer.json["averaged_steps"] == steps
        for name in ("0.weight", "1.bias", "1.running_var"):
            mean = sum(seen[step - 1][name] for step in steps) / 3
            assert torch.equal(found[f"model.{name}"], mean.to(getattr(torch, dtype)))
        assert found["model.1.num_batches_tracked"] == found["optimizer.model.0.weight.step"] == steps[-1]


def test_the_sum_neither_overflows_nor_rounds(tmp_path):
    states = [{"half": np.float16([60_000]), "single": np.float32([each, -np.inf])} for each in (1e8, 3, -1e8)]
    relume_("export", save_steps(tmp_path / "run", states), "-o", tmp_path / "out.npz", "--average", 3)
    found = load(tmp_path / "out.npz")
    assert found["state.half"].tolist() == [60_000] and found["state.half"].dtype == np.float16
    assert found["state.single"].tolist() == [1, -np.inf]


def test_every_kind_of_float_is_averaged_and_a_sparse_tensor_only_if_its_entries_stay(tmp_path):
    def state(value):
        return {
            "big": np.array([value], ">f4"),
            "eight": torch.tensor([value]).to(torch.float8_e4m3fn),
            "fixed": torch.sparse_coo_tensor([[1]], [value], (9,), check_invariants=True),
            "moving": torch.sparse_coo_tensor([[int(value)]], [value], (9,), check_invariants=True),
        }

    export = "export", save_steps(tmp_path / "run", map(state, (1.0, 2.0, 6.0))), "-o", tmp_path / "out.npz"
    assert "state/moving" in relume_(*export, "--average", 3, code=2).err
    relume_(*export, "--average", 3, "--skip", "state/moving")
    found = load(tmp_path / "out.npz")
    assert [found[f"state.{name}"].item() for name in ("big", "eight", "fixed.(values)", "fixed.(indices)")] == [
        3,
        3,
        3,
        1,
    ]


def test_an_average_keeps_to_its_own_side_of_a_rollback(tmp_path):
    weights = np.zeros(1)
    for choice, steps, gain in [({}, range(1, 7), 1), ({"step": 2}, range(3, 6), 100)]:
        with relume.Checkpointer(tmp_path / "run", keep=None) as ckpt:
            ckpt.track(weights=weights)
            ckpt.resume(**choice)
            for step in steps:
                weights += gain
                ckpt.save(step, tag="old" if step == 6 else None, wait=True)
    for options, mean in [(["--tag", "old"], 4.5), ([], 152)]:
        relume_("export", tmp_path / "run", "-o", tmp_path / "out.npz", "--average", 4, "--force", *options)
        assert load(tmp_path / "out.npz")["weights"] == mean


def test_shards_are_averaged_and_a_bad_checkpoint_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(leaves, "WINDOW_BYTES", 10_004)
    run = make_run(tmp_path / "run", nodes=2, steps=(1, 2, 7, 8), axis=1)
    relume_("mark-bad", run, "--step", 7)
    assert "mean of steps 2" in relume_("export", run, "-o", tmp_path / "out.h5", "--average", 2).out
    found = load(tmp_path / "out.h5")
    assert np.array_equal(found["field"], field(5)) and found["stats/seen"] == 80


def test_an_average_takes_less_memory_than_one_array(tmp_path, monkeypatch):
    monkeypatch.setattr(leaves, "WINDOW_BYTES", 4 << 20)
    monkeypatch.setattr(average, "_ELEMENTS_AT_ONCE", 1 << 16)
    run = save_steps(tmp_path / "run", ({"u": np.full(16 << 20, each, np.float32)} for each in (1, 2)))
    tracemalloc.start()
    try:
        relume_("export", run, "-o", tmp_path / "out.npz", "--average", 2)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert (load(tmp_path / "out.npz")["state.u"] == 1.5).all()


@pytest.mark.parametrize(
    ("first", "count", "cause"),
    [
        ({"u": np.ones(2)}, 3, "has only 2 checkpoints"),
        ({"u": np.ones(3)}, 2, "float64[2] in the newest checkpoint, and float64[3] at step 1"),
        ({"u": np.ones(2, int)}, 2, "int64[2] at step 1"),
        ({}, 2, "absent at step 1"),
    ],
)
def test_what_cannot_be_averaged_is_refused(tmp_path, first, count, cause):
    run = save_steps(tmp_path / "run", [first, {"u": np.ones(2)}])
    assert cause in relume_("export", run, "-o", tmp_path / "out.npz", "--average", count, code=2).err
    assert not (tmp_path / "out.npz").exists()


def test_damage_is_laid_to_the_right_step(tmp_path):
    run = save_steps(tmp_path / "run", [{"u": np.full(2 << 20, each, float)} for each in (1, 2)])
    flip(min(each for each in (run / "data").rglob("*") if each.is_file() and each.stat().st_size > 1 << 20))
    assert "step 1 is damaged" in relume_("export", run, "-o", tmp_path / "out.npz", "--average", 2, code=3).err
