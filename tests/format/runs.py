"""The programs behind the fixtures of what format 3 has added. They may not change once that format is released.

Each works in the current folder, and its sums are exact on any CPU.
"""

import array
import copy
import datetime
import functools
import operator
import shutil
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import relume.torch
from relume._state.appended import _File
from tests.support.faults import flip


class Cell:
    born = 0

    def __init__(self, mother=None):
        self.mother, self.age = mother, 0
        Cell.born += 1


class Shelf(list):
    pass


class Vault:
    def __init__(self):
        self.coins, self.key = 0, "the script's"

    def __getstate__(self):
        return (self.coins,)

    def __setstate__(self, state):
        (self.coins,) = state


class Cooling(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.temperature, self.is_fresh, self.visits = 64.0, True, []


def colony(total):
    """Each step adds 20 generations, so the chain is deeper than a tree may be."""
    Cell.born = 0
    grid, first, model = np.zeros(8), Cell(), Cooling()
    state = {"grid": grid, "cells": [first], "youngest": first, "vault": Vault(), "rule": operator.add}
    state |= {"rules": [operator.add, operator.sub], "lock": threading.Lock(), "name": "colony"}
    with relume.Checkpointer("run", keep=1) as ckpt:
        ckpt.track(state=state, model=model)
        for step in ckpt.steps(total):
            for _ in range(20):
                state["youngest"] = Cell(state["youngest"])
            state["cells"].insert(0, state["youngest"])
            first.age, first.heir = first.age + 1, state["youngest"]
            state["window"] = grid[step : step + 2]
            state["window"] += step
            state["vault"].coins += step
            state["rule"] = state["rules"][step % 2]
            state["shelf"] = Shelf([step, first])
            state["shelf"].owner = state["shelf"]
            state["scale"] = functools.partial(state["rule"], step)
            state["zone"] = datetime.timezone(datetime.timedelta(hours=step), "zone")
            state["packed"] = array.array("h", [step])
            model.temperature /= 2
            model.visits.append(step)
            vars(model).pop("is_fresh", None)
            model.weight.data.fill_(step)
            state["best"] = copy.deepcopy(model)
    return SimpleNamespace(grid=grid, first=first, model=model, state=state)


def walk(total, during=lambda ckpt, step: None, **resume):
    """Its history has a row for each step, and so has its output file."""
    u, t = np.zeros(2), 0.0
    info = {"config": {"dt": 0.5, "layers": [1, 2]}, "api_key": "not to be stored"}
    with open("rows.csv", "a") as rows, relume.Checkpointer("run", every=4, keep=None, info=info) as ckpt:
        ckpt.track_all()
        ckpt.resume(**resume)
        for step in ckpt.steps(total):
            during(ckpt, step)
            u += step
            t += 0.5
            print(step, t, sep=",", file=rows, flush=True)
            if step not in (2, 3):
                ckpt.report(t=t, total=u[0])
    return u.tolist(), t


def write_walk():
    """A job of 6 steps, and one that goes back to step 4. The files are as a kill in its step 11 leaves them."""

    def during(ckpt, step):
        if step == 11:
            ckpt.wait()
            ckpt._job.run.journal.flush()
            shutil.copytree(".", killed, dirs_exist_ok=True)

    def as_if_in_job(file, *arguments, make=_File.__init__):
        make(file, *arguments)
        file.name = "/job/rows.csv"  # or the checkpoint would have the path at which it was made

    with tempfile.TemporaryDirectory() as killed, mock.patch.object(_File, "__init__", as_if_in_job):
        walk(6)
        walk(11, during, step=4)
        shutil.rmtree("run")
        shutil.copytree(killed, ".", dirs_exist_ok=True)


def write_damaged_walk():
    """The journal's line for step 1, and the newest checkpoint."""
    write_walk()
    page = min(Path("run/journal").glob("0*.log"))
    flip(page, page.read_bytes().index(b"0.5") + 2)
    flip(max(Path("run/data").rglob("*.safetensors")))


def embedding(total):
    """A table of two blocks, of which each step changes one row in each."""
    state = {"table": np.ones((1100, 1024), "f4"), "rounds": 0}
    with relume.Checkpointer("run", keep_every=1, archive="archive", archive_deltas=True) as ckpt:
        ckpt.track(state=state)
        for step in ckpt.steps(total):
            state["table"][[step, -step]] = step + 1
            state["rounds"] += 1
            ckpt.report(rows=2 * step)
    return state


def write_deltas():
    embedding(4)
    shutil.rmtree("run")


def write_damaged_deltas():
    """The link of step 3, on which step 4 builds."""
    write_deltas()
    flip(sorted(Path("archive/data").rglob("*large0*.delta-*"))[-2], 8)


def endings(total, leave_at=None):
    """It stops at step 2 unless it has a total. Its array is NaN from step 4."""
    state, steps = {"u": np.zeros(2)}, []
    with relume.Checkpointer("run", every=1, keep=1) as ckpt:
        ckpt.track(state=state)
        ckpt.ignore("steps")
        for step in ckpt.steps(total):
            steps.append(step)
            state["u"] += 1 if step < 4 else np.nan
            if step == leave_at:
                break
            if total is None and step == 2:
                ckpt.stop()
    return steps


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


def stream(total):
    loader, seen = relume.torch.DataLoader(Numbers(), batch_size=2, seed=1), []
    batches = loader.cycle()
    with relume.Checkpointer("run") as ckpt:
        ckpt.track(data=loader, seen=seen)
        for _ in ckpt.steps(total):
            seen += next(batches).tolist()
    return seen


WRITERS = {
    "graph": lambda: colony(3),
    "journal": write_walk,
    "journal-damaged": write_damaged_walk,
    "deltas": write_deltas,
    "deltas-damaged": write_damaged_deltas,
    "stopped": lambda: endings(None),
    "left": lambda: endings(9, leave_at=6),
    "stream": lambda: stream(3),
}
