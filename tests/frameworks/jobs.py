"""What the training jobs of both frameworks share. They run in forked ranks."""

import os
import random
import re
import signal
import threading
from pathlib import Path

import numpy as np
import torch
import xxhash

import relume
from relume._engine.runtime import Runtime

DOCS = Path(__file__).parents[2] / "docs" / "frameworks.md"


def rank():
    return int(os.environ.get("RANK", 0))


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def noise():
    """A draw from each global generator."""
    return random.random() + np.random.rand() + torch.rand(()).item()


def digest(*states):
    def parts(value):
        if isinstance(value, torch.Tensor):
            value = value.full_tensor() if hasattr(value, "full_tensor") else value
            yield value.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        elif isinstance(value, dict):
            for key in sorted(value, key=str):
                yield from parts(value[key])
        elif isinstance(value, (list, tuple)):
            for item in value:
                yield from parts(item)
        else:
            yield repr(value).encode()

    hasher = xxhash.xxh3_128()
    for part in parts(states):
        hasher.update(part)
    return hasher.hexdigest()


class Fate:
    """Notes each step in the file "steps", and brings about the end that a test has ordered."""

    def __init__(self, kill=None, preempt=None):
        self._kill, self._preempt = kill, preempt
        self._committed = threading.Event()
        if rank() == 0:
            Path("steps").write_text("")

    def on_event(self, event):
        if self._kill and event["event"] == "save" and event["step"] == self._kill[1]:
            self._committed.set()

    def during(self, step):
        if rank() == ranks() - 1 and step == self._preempt:
            os.kill(os.getpid(), signal.SIGTERM)
        if rank() == 0:
            with open("steps", "a") as steps:
                print(step, file=steps)
            if self._kill and step == self._kill[0]:
                assert self._committed.wait(200)
                # Steps that end just as a commit does would reach the journal only at its next timed flush.
                for job in Runtime.jobs.values():
                    job.run.journal.flush()
                os.kill(os.getpid(), signal.SIGKILL)


class Stream(torch.utils.data.IterableDataset):
    """The samples of `dataset` in a random order, dealt to the workers. It has no length."""

    def __init__(self, dataset, seed=None):
        self.dataset, self.seed = dataset, seed

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        indices = list(range(len(self.dataset)))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]
        (random if self.seed is None else random.Random(self.seed)).shuffle(indices)
        return (self.dataset[index] for index in indices)


class SizedStream(Stream):
    def __len__(self):
        return len(self.dataset)


def on_own_node():
    """Options for a folder of its own on each rank, as on local disks."""
    return {"directory": "disks/{node}", "node": f"node{rank()}", "redundancy": "partner:2"}


def error_of(attempt):
    try:
        attempt()
    except relume.CheckpointError as error:
        return str(error)
    return "no error"


def run_docs(heading, names):
    """Run the first code block under a heading of the manual."""
    block = re.search(rf"^## {heading}\n.*?```python\n(.*?)```", DOCS.read_text(), re.DOTALL | re.MULTILINE)
    exec(block[1], names)
    return names
