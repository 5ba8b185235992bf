"""import, from each format into a job that trains on."""

import json
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import relume
from tests.support.command import relume_

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Net(nn.Module):
    """Tied, frozen and unused parameters, buffers, and layers of one shape: all that makes names hard to infer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.frozen, self.first, self.second, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.norm(self.second(self.first(self.frozen(self.embed(tokens))).tanh())))


def build(seed, has_unused=True):
    torch.manual_seed(seed)
    model = Net()
    model.unused.requires_grad_(has_unused)
    trained = [each for each in model.parameters() if has_unused or each.requires_grad][::-1]
    groups = [{"params": [each for each in trained if each.ndim == axes], "weight_decay": axes / 10} for axes in (2, 1)]
    optimizer = torch.optim.AdamW(groups, lr=0.01 * (seed + 1))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(job, steps):
    for step in steps:
        tokens = (torch.arange(6) * step) % 7
        nn.functional.cross_entropy(job["model"](tokens), tokens.roll(1)).backward()
        job["optimizer"].step()
        job["optimizer"].zero_grad()
        job["scheduler"].step()
    return job


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def assert_trains_on(tmp_path, original, fresh):
    with relume.Checkpointer(tmp_path / "next") as ckpt:
        ckpt.track(**fresh)
        assert ckpt.resume(init_from=tmp_path / "run") == 3
        train(fresh, range(4, 8))
        ckpt.save(7)
    assert_same(fresh["model"], train(original, range(4, 8))["model"])
    assert fresh["model"].head.weight is fresh["model"].embed.weight
    assert "model/first.weight" in relume.open(tmp_path / "next")["optimizer"]["state"]


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_torch_save_run_goes_on_exactly(tmp_path, is_zip):
    job = train(build(0), range(1, 4))
    saved = {f"{name}_state_dict": each.state_dict() for name, each in job.items()}
    saved["model_state_dict"] = {f"module._orig_mod.{key}": each for key, each in saved["model_state_dict"].items()}
    saved |= {"step": 3, "loss": torch.tensor(0.5), "note": None}
    torch.save(saved, tmp_path / "last.pt", _use_new_zipfile_serialization=is_zip)
    out = relume_("import", tmp_path / "last.pt", tmp_path / "run").out
    assert all(each in out for each in ("is now embed.weight", "goes by position", "in place: note"))
    assert "ckpt.track(model=..., optimizer=..., scheduler=...)" in out
    assert relume.open(tmp_path / "run").metrics == {"step": 3, "loss": 0.5}
    assert_trains_on(tmp_path, job, build(1))


@pytest.mark.parametrize("is_named", [True, False])
def test_a_dcp_run_goes_on_exactly(tmp_path, is_named):
    job = train(build(0, has_unused=False), range(1, 4))
    state = {name: each.state_dict() for name, each in job.items()} | {"global_step": 3}
    if is_named:
        state["model"], state["optimizer"] = get_state_dict(job["model"], job["optimizer"])
    dcp.save({"app": state}, checkpoint_id=tmp_path / "dcp")
    assert ("goes by position" in relume_("import", tmp_path / "dcp", tmp_path / "run").out) != is_named
    assert_trains_on(tmp_path, job, build(1, has_unused=False))


def test_an_optimizer_in_another_order_is_a_mismatch(tmp_path):
    torch.save({name: each.state_dict() for name, each in train(build(0), [1]).items()}, tmp_path / "last.pt")
    assert "so this is step 0" in relume_("import", tmp_path / "last.pt", tmp_path / "run").out
    job = build(1)
    job["optimizer"].param_groups[0]["params"].reverse()
    with relume.Checkpointer(tmp_path / "next") as ckpt, pytest.raises(relume.MismatchError, match=r"\[7, 4\]"):
        ckpt.track(**job)
        ckpt.resume(init_from=tmp_path / "run")


def test_parts_are_taken_by_path_and_given_a_kind(tmp_path):
    job = train(build(0), range(1, 4))
    saved = {
        "state_dict": job["model"].state_dict(),
        "optimizer_states": [job["optimizer"].state_dict()],
        "lr_schedulers": [job["scheduler"].state_dict()],
        "sums": {"loss": torch.ones(2)},
        "step": 1,
        "global_step": 2,
    }
    torch.save(saved, source := tmp_path / "last.ckpt")
    assert "in several ways" in relume_("import", source, tmp_path / "run", code=2).err
    for arguments, cause in (
        (["--take", "model"], "expected --take NAME=PATH"),
        (["--take", "model=weights"], "it has state_dict, optimizer_states"),
        (["--take", "count=step"], "can't be tracked"),
        (["--kind", "sums=optimizer"], "not the state_dict of"),
        (["--kind", "other=plain"], "the names are"),
        (["--tie", "a=b"], "no module has b"),
    ):
        assert cause in relume_("import", source, tmp_path / "run", "--step", 3, *arguments, code=2).err
    takes = ["model=state_dict", "optimizer=optimizer_states/0", "scheduler=lr_schedulers/0", "sums=sums"]
    arguments = [*(f"--take={each}" for each in takes), "--kind", "sums=plain", "--step", 3]
    relume_("import", source, tmp_path / "run", *arguments)
    assert "holds checkpoints already" in relume_("import", source, tmp_path / "run", *arguments, code=2).err
    assert relume.open(tmp_path / "run").step == 3
    assert_trains_on(tmp_path, job, build(1) | {"sums": (sums := {})})
    assert torch.equal(sums["loss"], torch.ones(2))


def test_tied_weights_that_safetensors_dropped(tmp_path):
    model = build(0)["model"]
    save_model(model, tmp_path / "noted.safetensors")
    save_file({key: each for key, each in model.state_dict().items() if key != "head.weight"}, tmp_path / "bare")
    for name, arguments in (("noted.safetensors", []), ("bare", ["--tie", "head.weight=embed.weight"])):
        relume_("import", tmp_path / name, tmp_path / f"{name}-run", *arguments)
        relume.open(tmp_path / f"{name}-run").load_into(model=(fresh := build(1)["model"]))
        assert_same(fresh, model)


def test_equal_weights_that_are_not_tied_stay_apart(tmp_path):
    model = nn.Sequential(nn.LayerNorm(3), nn.LayerNorm(3))
    torch.save(model.state_dict(), tmp_path / "model.pt")
    relume_("import", tmp_path / "model.pt", tmp_path / "run")
    for each in model.parameters():
        nn.init.constant_(each, 7)
    relume.open(tmp_path / "run").load_into(model=model)
    assert [each.tolist() for each in model.parameters()] == [[1] * 3, [0] * 3] * 2
    assert model[0].weight.data_ptr() != model[1].weight.data_ptr()


def test_export_and_import_round_trip_through_a_sharded_folder(tmp_path):
    model = train(build(0), [1])["model"].bfloat16()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    with relume.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.track(model=model)
        ckpt.save(1)
    relume_("export", tmp_path / "run", "--only", "model", "-o", tmp_path / "out", "--shard-size", "100B")
    relume_("import", tmp_path / "out", tmp_path / "again")
    relume_("diff", tmp_path / "run", tmp_path / "again", "--skip", "model/cache")
    assert relume.open(tmp_path / "again")["model"].keys() == model.state_dict().keys()
    next((tmp_path / "out").glob("model-00002-*")).unlink()
    assert "model-00002" in relume_("import", tmp_path / "out", tmp_path / "third", code=2).err


def test_odd_tensors_keep_their_bits(tmp_path):
    base = torch.arange(24.0).reshape(4, 6)
    state = {"turned": base.T, "slice": base[1:, ::2], "none": torch.ones(3, 0), "scalar": torch.tensor(True)}
    state |= {"fp8": base.to(torch.float8_e4m3fn), "learned": nn.Parameter(base + 1)}
    torch.save(state, tmp_path / "odd.pt")
    relume_("import", tmp_path / "odd.pt", tmp_path / "run")
    found = relume.open(tmp_path / "run")["model"]
    assert all(found[key].dtype == each.dtype and found[key].tolist() == each.tolist() for key, each in state.items())
    [file] = (tmp_path / "run").rglob("*.safetensors")
    with safe_open(file, "pt") as stock:
        assert torch.equal(stock.get_tensor("model/turned"), base.T)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_source_is_run(tmp_path):
    trap = MakesAFolder(tmp_path / "made")
    torch.save({"model": {"weight": torch.ones(1)}, "trap": trap}, tmp_path / "trap.pt")
    np.savez(tmp_path / "trap.npz", weight=np.ones(1), trap=np.array(trap))
    dcp.save({"weight": torch.ones(1), "trap": trap}, checkpoint_id=tmp_path / "value")
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/.metadata").write_bytes(pickle.dumps(trap))
    for source in ("trap.pt", "trap.npz", "value"):
        assert (
            "could run code: trap (posix.mkdir)" in relume_("import", tmp_path / source, tmp_path / f"{source}-run").out
        )
    [line] = relume_("import", tmp_path / "metadata", tmp_path / "run", code=2).err.splitlines()
    assert "mkdir" in line
    assert "could run code" in line
    assert not (tmp_path / "made").exists()
    assert not (tmp_path / "run").exists()


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def lead_outside(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = f"../dcp/{place.relative_path}"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("source", "harm", "cause"),
    [
        ("model.pt", cut, "is damaged"),
        ("model.safetensors", cut, "cut short"),
        ("model.safetensors", zero, "header's size"),
        ("dcp", lambda folder: cut(folder / ".metadata"), "is not DCP's metadata"),
        ("dcp", lambda folder: (folder / ".metadata").unlink(), "did not finish"),
        ("dcp", lambda folder: cut(folder / "__0_0.distcp"), "cut short"),
        ("dcp", lambda folder: zero(folder / "__0_0.distcp"), "is damaged"),
        ("dcp", lambda folder: (folder / "__0_0.distcp").unlink(), "does not hold"),
        ("dcp", lambda folder: (folder / ".metadata").rename(folder / "__0.metadata"), "use_collectives"),
        ("dcp", lead_outside, "does not hold"),
    ],
)
@pytest.mark.parametrize("names", ["a", "ab"])  # two of one shape are read before the save, to look for ties
def test_a_damaged_source_gets_one_line_and_leaves_no_checkpoint(tmp_path, source, harm, cause, names):
    state = {name: torch.rand(500) for name in names}
    torch.save(state, tmp_path / "model.pt")
    save_file(state, tmp_path / "model.safetensors")
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    harm(tmp_path / source)
    answer = relume_("import", tmp_path / source, tmp_path / "run", "--json", code=2)
    assert cause in json.loads(answer.out)["error"]
    assert len(answer.err.splitlines()) == 1
    assert relume.checkpoints(tmp_path / "run") == []
    save_file(state, tmp_path / "sound.safetensors")
    relume_("import", tmp_path / "sound.safetensors", tmp_path / "run")


def test_the_guide_to_migrating(tmp_path, monkeypatch):
    """Its blocks for torch.save, in order."""
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    section = page.partition("## From torch.save")[2].partition("\n## ")[0]
    before, command, after = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:3]
    original, fresh = train(build(0), range(1, 4)), build(1)
    exec(before, {"torch": torch, "step": 3, **original})
    relume_(*command.split()[1:])
    exec(after, {"relume": relume, "total_steps": 7, "train_step": lambda step: train(fresh, [step]), **fresh})
    assert_same(fresh["model"], train(original, range(4, 8))["model"])
