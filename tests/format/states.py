"""The states in the fixtures, and how they were written. Neither may change once a format is released.

`python -m tests.format.states` writes those fixtures of the current format that do not exist yet.
"""

import os
import random
import tarfile
import tempfile
from collections import Counter, OrderedDict, deque
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torch.testing._internal.two_tensor import TwoTensor

import relume.torch
from relume._format.document import VERSION
from tests.format import runs
from tests.support.alone import save
from tests.support.faults import flip, newest_files
from tests.support.ranks import run_ranks

SCHEMES = {"sharded": ("none", 3), "partner": ("partner:2", 2), "xor": ("xor:3", 3)}
SCHEMES |= {"partner-xor": ("partner:2+xor:3", 6), "rs": ("rs:3+2", 5)}


def values(step):
    return {
        "step": step,
        "keys": {1: "int", "1": "str", (1, "a"): None, "a/b": b"\x00\xff"},
        "numbers": [float("inf"), -0.0, 0.1, 2**100, 1 + 2j, np.float32(0.1), True],
        "containers": [(1,), {2}, deque([3], maxlen=4), Counter(a=5), OrderedDict(b=6), bytearray(b"7")],
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.arange(3).astype(ml_dtypes.bfloat16),
            np.array(["ab"]),
            np.ones((0, 2)),
        ],
        "frozen": np.arange(5 << 20).astype("u1"),
    }


def ties(value):
    """A list, an array and a generator that each lie in two places, and a view."""
    history, grid, stream = [value], np.full((4, 4), value), np.random.default_rng(int(value))
    return {"first": [history, grid, stream], "again": [history, grid, stream], "inner": grid[1:3, 1:3]}


def table(step):
    return np.arange(77.0).reshape(11, 7) * step


def training():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.5),
    }


class Ocean:
    def __init__(self, value):
        self.field = np.ma.array(np.full(3, value), mask=[0, value, 0], fill_value=-value)


def newer_kinds(value):
    """What format 2 has added."""
    relume.register(slice, to_state=lambda each: each.stop, from_state=lambda stop, _: slice(stop))
    model = torch.nn.Linear(2, 2).requires_grad_(False)
    pair = TwoTensor(torch.full([2], value), torch.full([2], -value))
    rare = [np.array([value, None]), np.full((1, 1), value).view(np.matrix), np.random.SeedSequence(int(value))]
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), value),
        "state": {"solver": Ocean(value), "slice": slice(value), "pair": pair, "rare": rare},
    }


def write_newer_kinds(folder):
    objects = newer_kinds(7.0)
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(**objects)
        ckpt.resume()
        objects["model"].requires_grad_(True).eval()
        ckpt.save(1)


def write_rows(folder):
    """Rows by id with a ghost, and particles."""

    def body(group):
        ids = np.array([[4, 0, 2, 1], [1, 3]][group.rank])
        cells = relume.Shard(table(1)[ids], ids=ids, shape=(5, 7))
        with relume.Checkpointer(folder, group=group) as ckpt:
            ckpt.track(cells=cells, particles={"mass": ids * 1.0})
            ckpt.save(1)

    run_ranks(2, body)


def guarded(folder, last_step):
    """Sample 6 is poisoned. Returns the samples that were used, and the guard's events."""
    loader, seen, events = relume.torch.DataLoader(range(20), 1), [], []
    batches = loader.cycle()
    with relume.Checkpointer(folder, every=2, keep=None, guard="loss", on_event=events.append) as ckpt:
        ckpt.track(data=loader, seen=seen)
        for _ in ckpt.steps(last_step):
            seen.append(int(next(batches)))
            ckpt.report(loss=float("nan") if seen[-1] == 6 else 1.0)
    return seen, [each["event"] for each in events if "cause" in each]


def write_single(folder):
    state = {}
    with relume.Checkpointer(folder, keep=2, best="min:loss") as ckpt:
        ckpt.track(state=state, streams=[random.Random(1), np.random.default_rng(1), np.random.RandomState(1)])
        for step in range(1, 7):
            state.update(values(step))
            ckpt.save(step, metrics={"loss": abs(step - 3.0)}, tag="early" if step == 1 else None)
        ckpt.mark_bad(step=6)


def write_ties(folder):
    save(folder, state=ties(7.0))


def write_damaged(folder):
    state = {}
    with relume.Checkpointer(folder, keep=None) as ckpt:
        ckpt.track(state=state)
        for state["step"] in (1, 2, 3):
            ckpt.save(state["step"], wait=True)
            if state["step"] == 2:
                flip(newest_files(folder)[0])
    flip(max((folder / "commits").iterdir()))


def write_torch(folder):
    objects = training()
    model, optimizer = objects["model"], objects["optimizer"]
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(**objects)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        objects["scheduler"].step()
        for number, parameter in enumerate(model.parameters()):
            parameter.data.fill_(number)
            optimizer.state[parameter]["exp_avg"] = torch.full_like(parameter, -number, dtype=torch.bfloat16)
            parameter.grad = torch.full_like(parameter, 10 + number)
        torch.manual_seed(5)
        ckpt.save(1)


def write_ranks(folder, scheme, size):
    def body(group):
        low, high = (11 * rank // size for rank in (group.rank, group.rank + 1))
        state = {"same": np.arange(500.0)}
        with relume.Checkpointer(folder / "{node}", group=group, node=f"n{group.rank}", redundancy=scheme) as ckpt:
            ckpt.track(state=state, own={"rank": np.array(group.rank)})
            state["table"] = relume.Shard(table(2)[low:high], offset=(low, 0), shape=(11, 7))
            ckpt.save(2)

    run_ranks(size, body)


def pack(folder, target):
    """Only the files' names and contents go in, and not their owner."""
    with tarfile.open(target, "w:xz") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(entry, file)


def main():
    target = Path(__file__).resolve().with_name(f"version-{VERSION}")
    target.mkdir(exist_ok=True)
    os.environ["RELUME_NODE"] = "node"  # or the ledger would have the host's name
    writers = {"single": write_single, "ties": write_ties, "damaged": write_damaged, "torch": write_torch}
    writers |= {"kinds": write_newer_kinds, "rows": write_rows, "strikes": lambda folder: guarded(folder, 8)}
    writers |= {name: lambda folder, how=how: write_ranks(folder, *how) for name, how in SCHEMES.items()}
    writers |= {name: lambda _, write=write: write() for name, write in runs.WRITERS.items()}
    for name, write in writers.items():
        if (target / f"{name}.tar.xz").exists():
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            write(Path(folder))
            pack(Path(folder), target / f"{name}.tar.xz")
            os.chdir(target)


if __name__ == "__main__":
    main()
