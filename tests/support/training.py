"""Tiny training jobs, and a way to run each of them through several restarts in fresh processes."""

import random
import traceback
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import relume
from tests.support.processes import torch_ranks

WIDTH = 8


def frozen(value):
    """A copy that is equal to another only if types, dtypes, shapes and bits are."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().contiguous().clone()  # numpy() would forbid resizing the live one
        return str(value.dtype), tuple(value.shape), dense.reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, nn.Module):
        extra = [each.get_extra_state() for each in value.modules() if "get_extra_state" in vars(type(each))]
        return frozen([list(value.parameters()), list(value.buffers()), extra])
    if isinstance(value, torch.optim.Optimizer):
        groups = value.param_groups
        settings = [{key: item for key, item in group.items() if key != "params"} for group in groups]
        return frozen([settings, [dict(value.state.get(each, {})) for group in groups for each in group["params"]]])
    if isinstance(value, torch.Generator):
        return frozen(value.get_state())
    if hasattr(value, "state_dict"):
        return frozen(value.state_dict())
    if isinstance(value, dict):
        return type(value).__name__, {key: frozen(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [frozen(item) for item in value]
    return repr(value)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    return frozen([[random.random() for _ in range(100)], np.random.randn(100), torch.randn(100)])


def network(*middle):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), *middle, nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH))


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


class Job:
    """One step is one batch. Each batch draws on all three global generators."""

    def __init__(self, model=network, optimizer=adamw, scheduler=None, accumulate=1, set_to_none=True):
        self.model = model()
        self.optimizer = optimizer(self.model.parameters())
        self.objects = {"model": self.model, "optimizer": self.optimizer}
        if scheduler:
            self.objects["scheduler"] = scheduler(self.optimizer)
        self.accumulate, self.set_to_none = accumulate, set_to_none

    def loss(self):
        inputs = torch.randn(6, WIDTH) + random.gauss(0, 1) + float(np.random.randn())
        inputs = inputs.to(next(self.model.parameters()).dtype)
        return (self.model(inputs) - inputs).square().mean()

    def step(self, step):
        is_whole = step % self.accumulate == 0
        with nullcontext() if is_whole or not hasattr(self.model, "no_sync") else self.model.no_sync():
            self.loss().backward()
        if is_whole:
            self.optimizer.step()
            self.optimizer.zero_grad(self.set_to_none)
            if "scheduler" in self.objects:
                self.objects["scheduler"].step()

    def live(self):
        return {name: frozen(value) for name, value in self.objects.items()}


@dataclass
class Attempt:
    steps: list = field(default_factory=list)
    start: dict | None = None
    end: dict | None = None
    warnings: list = field(default_factory=list)
    error: str | None = None


def attempt(make, folder, until, seed, every=None):
    """Run a job up to step `until`; with no folder, without Relume."""
    seed_all(100 * seed + rank())
    job, result = make(), Attempt()
    with (
        warnings.catch_warnings(record=True) as caught,
        relume.Checkpointer(folder, every=every, timeout=60) if folder else nullcontext() as ckpt,
    ):
        warnings.simplefilter("always")
        if ckpt:
            ckpt.track(**job.objects)
            ckpt.ignore("result")
            if not ckpt.resume() and every:
                ckpt.save(0)
        result.start = job.live()
        for step in ckpt.steps(until) if ckpt else range(1, until + 1):
            job.step(step)
            result.steps.append(step)
    result.end = job.live() | {"draws": draws()}
    result.warnings = [str(each.message) for each in caught if each.category is relume.CheckpointWarning]
    return result


def _attempt_each(jobs, folder, until, seed, every=None):
    results = {}
    for name, make in jobs().items():
        try:
            results[name] = attempt(make, folder and Path(folder, name), until, seed, every)
        except Exception:  # it is for that job's own test to fail
            results[name] = Attempt(error=traceback.format_exc())
    return results


def _uninterrupted(jobs, folder, until, saving):
    chosen = {name: make for name, make in jobs().items() if saving is None or name in saving}
    return _attempt_each(jobs, None, until, 0), _attempt_each(lambda: chosen, folder, until, 0, every=1)


class Restarts:
    """Runs each of `jobs()`: without Relume, saving at every step (or those in `saving`), and restarted at `stops`.

    Each restart is in fresh processes and has another seed, so that only a restore gives the same numbers.
    """

    def __init__(self, jobs, folder, stops, ranks=0, saving=None):
        self.stops = stops
        self.plain, self.saving = zip(
            *torch_ranks(ranks, _uninterrupted, jobs, folder / "saving", stops[-1], saving), strict=True
        )
        self.attempts = [
            torch_ranks(ranks, _attempt_each, jobs, folder / "restarted", until, seed)
            for seed, until in enumerate(stops)
        ]

    def restarted(self, name, rank=0):
        """That job's attempts, once it is checked that they ran every step once."""
        attempts = [each[rank][name] for each in self.attempts]
        for each in (self.plain[rank][name], *attempts):
            assert each.error is None, each.error
        starts = [0, *self.stops[:-1]]
        expected = [list(range(start + 1, stop + 1)) for start, stop in zip(starts, self.stops, strict=True)]
        assert [each.steps for each in attempts] == expected, [each.steps for each in attempts]
        return attempts

    def check_exact(self, name):
        for rank, plain in enumerate(self.plain):
            attempts = self.restarted(name, rank)
            for before, after in pairwise(attempts):
                assert not (changed := differences(after.start, before.end)), f"{changed} after step {before.steps[-1]}"
            assert not (changed := differences(attempts[-1].end, plain[name].end)), f"{changed} at the end"
            assert not (warned := [text for each in attempts for text in each.warnings]), warned

    def check_saving_changes_nothing(self, name):
        for plain, saving in zip(self.plain, self.saving, strict=True):
            assert saving[name].error is None, saving[name].error
            assert saving[name].steps == plain[name].steps
            assert saving[name].start == plain[name].start, "the save at step 0 changed the state"
            assert not (changed := differences(saving[name].end, plain[name].end)), changed


def differences(first, second):
    return [name for name in first if first[name] != second[name]]
