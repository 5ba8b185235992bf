"""A plan that is kept from save to save gives the files that a new one would."""

import random

import numpy as np
import pytest
import torch
from safetensors import safe_open

import relume
from relume._engine.save.plan import SavePlan
from tests.support.sizes import scaled

DTYPES = [torch.float32, torch.int32, torch.bfloat16, torch.uint8, torch.float64]
SHAPES = [(), (0,), (6,), (2, 3), (3, 2), (4, 4), (70, 70), (4900,)]


class Job:
    """A table and a module, and the things that programs do to them between saves."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        torch.manual_seed(seed)
        self.table = {f"t{number}": self.tensor() for number in range(6)}
        self.model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))

    def tensor(self, shape=None, dtype=None):
        shape = self.chance.choice(SHAPES) if shape is None else shape
        return (torch.rand(shape) * 100).to(dtype or self.chance.choice(DTYPES))

    def change(self):
        table, chance = self.table, self.chance
        key, other = chance.choice(list(table)), chance.choice(list(table))
        old, layer = torch.as_tensor(table[key]), chance.choice(self.model)
        match chance.randrange(16):
            case 0:
                table[key] = self.tensor(old.shape, old.dtype)
            case 1:
                old.data = self.tensor(old.shape, old.dtype)
            case 2:
                old.data = self.tensor()
            case 3:
                table[key] = table[other]
            case 4:
                table[key], table[other] = table[other], table[key]
            case 5:
                table[key] = table.pop(key)
            case 6:
                table[f"new{chance.random()}"] = self.tensor()
            case 7 if len(table) > 2:
                del table[key]
            case 8:
                old.t_()
            case 9:
                table[key] = torch.as_tensor(table[other]).view(torch.as_tensor(table[other]).shape)
            case 10:
                table[key] = old.float().numpy()
            case 11:
                layer.weight = chance.choice(self.model).weight
            case 12:
                layer.weight = torch.nn.Parameter(torch.rand(4, 4))
            case 13:
                layer.bias.requires_grad_(not layer.bias.requires_grad)
            case 14:
                layer.weight.grad = None if layer.weight.grad is not None else torch.rand(4, 4)
        for each in (*table.values(), *self.model.state_dict().values()):
            each += 1

    def tracked_by(self, ckpt):
        ckpt.track(table=self.table, model=self.model)
        return ckpt


def contents(folder):
    saved = relume.open(folder)
    values = {**saved["table"], **saved["model"]}
    return [(key, type(value), value.dtype, tuple(value.shape), value.tolist()) for key, value in values.items()]


def pieces(folder):
    """The pieces in the data files, by name, as another program reads them."""
    found = {}
    for path in (folder / "data").rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {key: file.get_tensor(key) for key in file.keys() if key.startswith(("table", "model"))}  # noqa: SIM118
    return found


@pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
@pytest.mark.parametrize("options", [{}, {"background": False}, {"staging": 20_000}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_a_kept_plan_saves_what_a_new_one_does(tmp_path, seed, options):
    job = Job(seed)
    with scaled(recycled_from_bytes=4096), relume.Checkpointer(tmp_path / "kept", keep=1, **options) as kept:
        job.tracked_by(kept)
        for step in range(25):
            job.change()
            with relume.Checkpointer(tmp_path / str(step), background=False) as new:
                job.tracked_by(new).save(step)
            live = {**job.table, **job.model.state_dict()}
            expected = [(key, type(each), each.dtype, tuple(each.shape), each.tolist()) for key, each in live.items()]
            kept.save(step)
            for each in live.values():
                each += 1
            kept.wait()
            assert contents(tmp_path / "kept") == expected
            torch.testing.assert_close(pieces(tmp_path / "kept"), pieces(tmp_path / str(step)), rtol=0, atol=0)


def test_saves_of_one_layout_plan_once(tmp_path, monkeypatch):
    plans, real = [], SavePlan.__init__
    monkeypatch.setattr(SavePlan, "__init__", lambda self, *arguments: plans.append(self) or real(self, *arguments))
    state = {"a": np.zeros(10), "b": torch.zeros(10)}
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(state=state)
        for step in range(4):
            state["b"] = state["b"] + 1
            ckpt.save(step)
        ckpt.wait()
        assert len(plans) == 1
        state["b"] = torch.zeros(11)
        ckpt.save(4)
    assert len(plans) == 2
