"""A run's first save says what would not come back."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import relume
import relume.torch
from tests.support.alone import heard, run


class Average:
    def state_dict(self):
        return {"total": 1}

    def load_state_dict(self, state):
        pass


class Forgetful(nn.Linear):
    def state_dict(self, *arguments, **named):
        return {"weight": self.weight}


class OneWay(nn.Linear):
    def get_extra_state(self):
        return 1


def made_late(value):
    state = {"late": None}
    return {"state": state}, lambda step: state.update(late=value)


def trained(model, change=lambda model, optimizer: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return {"model": model, "optimizer": optimizer}, lambda step: step == 1 and change(model, optimizer)


def widen(model, optimizer):
    model.bias.data = torch.zeros(5)


@pytest.mark.parametrize(
    "job, words",
    [
        (lambda: made_late(relume.torch.DataLoader(range(3))), "state/late is missing here"),
        (lambda: made_late(nn.DataParallel(nn.Linear(1, 1))), "state/late is missing here"),
        (lambda: made_late(defaultdict(eval("lambda: 1"))), "factory of its own"),
        (lambda: ({"grid": np.broadcast_to(1.0, 3)}, lambda step: None), "grid is read-only"),
        (lambda: trained(Forgetful(2, 2)), "out of its state_dict(): bias"),
        (lambda: trained(OneWay(2, 2)), "model/_extra_state is in the module's state_dict()"),
        (lambda: trained(nn.Linear(2, 2), widen), "model/bias is torch.float32[2] at the start"),
        (
            lambda: trained(nn.Linear(2, 2), lambda model, optimizer: optimizer.state[model.bias].update(a=Average())),
            "optimizer/model/bias/a",
        ),
        (
            lambda: trained(
                nn.Linear(2, 2), lambda _, optimizer: optimizer.add_param_group({"params": torch.zeros(1)})
            ),
            "group 1",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_warns_once(tmp_path, job, words):
    objects, step = job()
    with heard() as texts, relume.Checkpointer(tmp_path, every=1) as ckpt:
        ckpt.track(**objects)
        for number in ckpt.steps(3):
            step(number)
    assert len(texts) == 1 and words in texts[0] and "restarted job" in texts[0]


def test_it_is_quiet_about_what_a_restore_can_make(tmp_path):
    objects, step = made_late({"arrays": [np.zeros(2), torch.zeros(2)], "counts": defaultdict(int)})
    assert not run(tmp_path, objects | {"average": Average(), **trained(nn.Linear(2, 2))[0]}, 1, step)


class Engine(nn.Module):
    """Like a training library's, it steps copies of the weights."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)
        self.masters = [each.detach().double() for each in self.inner.parameters()]
        self.optimizer = torch.optim.Adam(self.masters)

    def step(self, step):
        for each in self.masters:
            each.grad = torch.ones_like(each)
        self.optimizer.step()


def test_an_engine_that_relume_does_not_know_is_named(tmp_path):
    engine = Engine()
    [warning] = run(tmp_path / "engine", {"model": engine}, 2, engine.step)
    assert "Engine, which Relume does not know" in warning and "Adam 'optimizer'" in warning
    objects = {"model": engine, "optimizer": engine.optimizer}
    [warning] = run(tmp_path / "optimizer", objects, 2, engine.step)
    assert "master weights" in warning
    assert run(tmp_path / "all", objects | {"masters": engine.masters}, 2, engine.step) == []
