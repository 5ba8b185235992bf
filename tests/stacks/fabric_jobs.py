"""Loops under Lightning Fabric."""

import lightning
import torch
from torch import nn

import relume
from tests.frameworks.jobs import Fate, digest, ranks
from tests.support.alone import heard


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1))


def train(kill=None, options=None, is_nested=False):
    fabric = lightning.Fabric(accelerator="cpu", devices=ranks(), strategy="ddp" if ranks() > 1 else "auto")
    fabric.launch()
    torch.manual_seed(0)
    inner, fate = network(), Fate(kill)
    model, optimizer = fabric.setup(inner, torch.optim.AdamW(inner.parameters(), 0.05))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    torch.manual_seed(fabric.global_rank)
    with heard() as texts, relume.Checkpointer("run", **{"every": 2} | (options or {}), on_event=fate.on_event) as ckpt:
        ckpt.track(model=nn.ModuleDict({"part": model}) if is_nested else model, optimizer=optimizer, rate=scheduler)
        for step in ckpt.steps(6):
            fate.during(step)
            fabric.backward(model(torch.randn(5, 4)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return {"weights": digest(inner.state_dict()), "optimizer": digest(optimizer.state_dict()), "warnings": texts}


def without_fabric():
    model = network()
    relume.open("run", step=6).load_into(model=model)
    return digest(model.state_dict())
