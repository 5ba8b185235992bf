"""diff and export, on NumPy state."""

import json
import math
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file

import relume
from relume._convert import leaves
from tests.support.command import COLUMNS, ROWS, contents, field, flip, make_run, relume_, reporting_run, save_alone
from tests.support.ranks import run_ranks


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(leaves, "WINDOW_BYTES", 1004)  # no multiple of a row


def per_rank_run(folder, size):
    def body(group):
        with relume.Checkpointer(folder, group=group) as ckpt:
            ckpt.track(own={"noise": np.full(3, group.rank), "shared": np.ones(2)})
            ckpt.save(1)

    run_ranks(size, body)
    return folder


def differences(*arguments):
    return {row.pop("path"): row for row in relume_("diff", *arguments, "--json", code=1).json["differences"]}


def test_diff_gives_the_step_at_which_each_metric_parts(tmp_path):
    first = reporting_run(tmp_path / "a", 9, lambda step: {"loss": 1, "time": 2, "norm": math.nan, "own": 1}, every=5)
    second = reporting_run(tmp_path / "b", 7, lambda step: {"loss": 1 + step // 4, "time": 3, "norm": math.nan})
    assert relume_("diff", first, second, "--json").json["history"] == {
        "compared_steps": 7,
        "first_step": 1,
        "differences": [{"metric": "time", "step": 1, "a": 2, "b": 3}, {"metric": "loss", "step": 4, "a": 1, "b": 2}],
    }
    text = " ".join(relume_("diff", first, second).out.split())
    assert "part at step 1, in time." in text and text.endswith("loss 4 1 2")
    assert "agree in the 3 steps" in relume_("diff", first, reporting_run(tmp_path / "c", 3, lambda _: {"loss": 1})).out
    silent, copy = reporting_run(tmp_path / "d", 3, lambda step: {}), shutil.copytree(first, tmp_path / "copy")
    for other in (["--step-a", 5], [silent], [copy]):
        assert "history" not in relume_("diff", first, *other, "--json").json


def test_diff_ignores_sharding(tmp_path, small_window):
    rows, columns = make_run(tmp_path / "a", 4), make_run(tmp_path / "b", 3, axis=1)
    assert "all 2 values are equal" in relume_("diff", rows, columns).out
    found = differences(rows, columns, "--step-a", 1)
    assert (found["field"]["differing"], found["field"]["largest_difference"]) == (ROWS * COLUMNS, 1.0)
    assert (found["stats/seen"]["a"], found["stats/seen"]["largest_difference"]) == ("10", 10)
    assert differences(rows, "--step-a", 1, "--skip", "field").keys() == {"stats/seen"}
    assert "give two runs" in relume_("diff", rows, code=2).err


def test_diff_goes_by_bits(tmp_path, small_window):
    def state(side):
        wide = np.zeros(3000, np.float32)
        wide[[5, 2999]] = side * 0.25
        return {
            "wide": wide,
            "zero": np.array([0.0, -0.0][side]),
            "nan": np.array([np.nan, 1.0]),
            "new nan": np.array([1.0, [2.0, np.nan][side]]),
            "large": np.array([2**62 + side, -(2**63) + side * 3]),
            "brain": np.array([1.0 + side], ml_dtypes.bfloat16),
            "complex": np.array([3j * side + 4 * side]),
            "text": np.array(["same", "ab"[side]]),
            "dtype": np.ones(4, [np.float32, np.float16][side]),
            "shape": np.ones(2 + side),
            "none": np.ones((0, 3)),
            "type": [1, 1.0][side],
            "ab"[side]: 0,
            **[{"x/y": 1, "x": {"y": 2}}, {"x/y": 3, "x": {"y": 2}}][side],
        }

    found = differences(*(save_alone(tmp_path / str(side), s=state(side)) for side in (0, 1)))
    assert {path[2:]: (row["differing"], row["largest_difference"]) for path, row in found.items()} == {
        "wide": (2, 0.25),
        "zero": (1, 0.0),
        "new nan": (1, "nan"),
        "large": (2, 3.0),
        "brain": (1, 1.0),
        "complex": (1, 5.0),
        "text": (1, None),
        "dtype": (0, 0.0),
        "shape": (None, None),
        "type": (None, 0.0),
        "a": (None, None),
        "b": (None, None),
        "x/y": (None, 2),
    }


def test_diff_of_per_rank_values_and_generators(tmp_path):
    two, again = per_rank_run(tmp_path / "two", 2), per_rank_run(tmp_path / "again", 2)
    relume_("diff", two, again, "--generators")
    np.random.random()
    three = per_rank_run(tmp_path / "three", 3)
    assert differences(two, three).keys() == {"own/noise (rank 2)"}
    assert "(generators)/numpy (rank 0)" in differences(two, three, "--generators")


def test_diff_names_the_damaged_side(tmp_path):
    first, second = (save_alone(tmp_path / name, weights=np.zeros(10 << 17)) for name in "ab")
    flip(max(first.rglob("*.safetensors"), key=lambda path: path.stat().st_size))
    assert "A is damaged" in relume_("diff", first, second, code=3).err
    assert "B is damaged" in relume_("diff", second, first, code=3).err
    relume_("export", first, "-o", tmp_path / "out" / "model.safetensors", code=3)
    assert not contents(tmp_path / "out")


@pytest.mark.parametrize("axis", [0, 1])
def test_export_joins_shards_even_from_parity(tmp_path, small_window, axis):
    run, out = make_run(tmp_path / "run", axis=axis), tmp_path / "out.safetensors"
    shutil.rmtree(tmp_path / "run/n2")
    assert relume_("export", run, "-o", out, "--json").json["left_out"] == ["stats/seen"]
    assert np.array_equal(load_file(out)["field"], field(2))
    assert "--force" in relume_("export", run, "-o", out, code=2).err
    relume_("export", run, "-o", out, "--force", "--step", 1)
    assert np.array_equal(load_file(out)["field"], field(1))


def test_export_keeps_odd_arrays_and_converts_only_floats(tmp_path, small_window):
    state = {
        "flag": np.array([True, False, True]),
        "scalar": np.array(0.1),
        "none": np.zeros((3, 0), np.float32),
        "layers": [np.arange(600, dtype=np.int64).reshape(20, 30).T],
        "swapped": np.arange(3, dtype=">i4"),
        "huge": np.array([1e30, np.inf], np.float32),
    }
    run = save_alone(tmp_path / "run", model=state)
    state["layers.0"] = state.pop("layers")[0]
    relume_("export", run, "--only", "model", "-o", tmp_path / "same.safetensors")
    same = load_file(tmp_path / "same.safetensors")
    assert same.keys() == state.keys()
    assert all(
        np.array_equal(same[name], each) and same[name].dtype.name == each.dtype.name for name, each in state.items()
    )
    answer = relume_("export", run, "--dtype", "float16", "-o", tmp_path / "half.safetensors")
    half = load_file(tmp_path / "half.safetensors")
    assert (half["model.scalar"], half["model.layers.0"].dtype) == (np.float16(0.1), np.int64)
    assert "became infinite in model.huge" in answer.err
    relume_("export", run, "--only", "model/scalar", "--dtype", "bfloat16", "-o", tmp_path / "brain.safetensors")
    [(_, brain)] = deserialize((tmp_path / "brain.safetensors").read_bytes())
    assert (brain["dtype"], bytes(brain["data"])) == ("BF16", b"\xcd\x3d")


def test_export_to_a_folder_replaces_an_earlier_layout(tmp_path):
    state = {name: np.full(100, at, np.float32) for at, name in enumerate("abcde")}
    run, out = save_alone(tmp_path / "run", model=state), tmp_path / "out"
    assert "config.json" in relume_("export", run, "--only", "model", "-o", out, "--shard-size", "800B").out
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert (index["metadata"]["total_size"], len(set(index["weight_map"].values()))) == (2000, 3)
    assert all(np.array_equal(load_file(out / file)[name], state[name]) for name, file in index["weight_map"].items())
    (out / "tokenizer.json").write_text("{}")
    (tmp_path / "config.json").write_text('{"dtype": "float32"}')
    relume_("export", run, "-o", out, "--force", "--config", tmp_path, "--dtype", "float16")
    assert sorted(contents(out)) == [
        "config.json",
        "model-00001-of-00001.safetensors",
        "model.safetensors.index.json",
        "tokenizer.json",
    ]
    assert json.loads((out / "config.json").read_text()) == {"dtype": "float16"}


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["--only", "model/*.bias"], ["h.0.bias", "h.1.bias"]),
        (["--only", "model/h.*", "--skip", "*.bias"], ["h.0.weight"]),
        (["--only", "*.0"], ["ema.h.0.bias", "model.h.0.bias", "model.h.0.weight", "model.rows.0"]),
        (["--only", "model/h.0"], ["bias", "weight"]),
        (["--only", "model/rows/0"], ["model.rows.0"]),
    ],
)
def test_patterns(tmp_path, arguments, names):
    model = {name: np.ones(1) for name in ("h.0.weight", "h.0.bias", "h.1.bias")} | {"rows": [np.ones(1)]}
    run = save_alone(tmp_path / "run", model=model, ema={"h.0.bias": np.ones(1)})
    relume_("export", run, "-o", tmp_path / "out.safetensors", *arguments)
    assert sorted(load_file(tmp_path / "out.safetensors")) == names
    assert relume_("diff", run, run, "--json", *arguments).json["compared"] == len(names)


def test_export_says_what_to_do_about_an_adapter_with_no_config(tmp_path):
    run = save_alone(tmp_path / "run", model={"base_model.model.q.lora_A.default.weight": np.ones(2)})
    answer = relume_("export", run, "--only", "model", "-o", tmp_path / "out")
    assert "no adapter config" in answer.err and "save_pretrained" in answer.err and "config.json" not in answer.out
    assert "model-00001-of-00001.safetensors" in contents(tmp_path / "out")


def test_export_does_not_choose_between_ranks(tmp_path):
    run, out = per_rank_run(tmp_path / "run", 2), tmp_path / "out.safetensors"
    assert "different values of own/noise" in relume_("export", run, "-o", out, code=2).err
    relume_("export", run, "-o", out, "--rank", 1)
    assert load_file(out)["own.noise"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--only", "text"], "safetensors lacks"),
        (["--only", "stats"], "no array"),
        (["--skip", "typo"], "there is no 'typo'"),
        (["--only", "stats/*seem"], "Did you mean 'stats/seen'?"),
        (["--dtype", "int8"], "--dtype must be"),
        (["--shard-size", "large"], "--shard-size must be"),
        (["--rank", 1], "saved by 1 rank"),
        (["--config", "absent.json"], "can't be read"),
        (["-o", "model.pt"], "must be a .safetensors file"),
    ],
)
def test_export_refuses(tmp_path, arguments, cause):
    run = save_alone(tmp_path / "run", text={"words": np.array(["a"])}, stats={"seen": 1})
    assert cause in relume_("export", run, "-o", tmp_path / "out", *arguments, code=2).err
    assert not (tmp_path / "out").exists()


def test_export_and_diff_hold_a_window_and_not_the_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(leaves, "WINDOW_BYTES", 2 << 20)
    run = save_alone(tmp_path / "run", state={"table": np.ones((2, 6 << 20), np.float32)})
    for arguments in (["export", run, "--dtype", "float16", "-o", tmp_path / "out"], ["diff", run, run]):
        tracemalloc.start()
        try:
            relume_(*arguments)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak_bytes < 16 << 20  # a row is 24 MiB


class Annealed:
    def __init__(self):
        self.heat, self.steps = 1.0, 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_the_commands_understand_ties_cycles_and_what_the_run_has_changed(tmp_path):
    fields, schedule = {"u": np.arange(3.0)}, Annealed()
    state = {"now": fields, "best": fields, "spare": [1, 2]}
    state["itself"] = state
    with relume.Checkpointer(run := tmp_path / "run", every=1) as ckpt:
        ckpt.track(state=state, schedule=schedule)
        for _ in ckpt.steps(2):
            schedule.heat /= 2
            state["spare"] = [1, 2] if schedule.heat < 0.5 else state["spare"]  # another object, and an equal one
    shown = relume_("show", run, "--json").out
    assert all(each in shown for each in ("state/best/u", "same as", "(changed)/schedule/heat"))
    assert list(differences(run, "--step-a", 1)) == ["(changed)/schedule/heat"]
    relume_("export", run, "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as exported:
        assert exported["state.best.u"].tolist() == exported["state.now.u"].tolist() == [0, 1, 2]
    found = relume.open(run)["state"]
    assert found["itself"] is found and found["best"] is found["now"]
