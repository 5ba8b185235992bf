"""Sources that can only be read in order, and ways to interrupt a loader over one."""

import copy
import itertools
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

import relume.torch


class Numbers(data.IterableDataset):
    """A plain generator, which draws from all three global generators. It takes its worker's share."""

    def __init__(self, size=60, splits_ranks=False):
        self.size, self.splits_ranks = size, splits_ranks

    def numbers(self):
        numbers, info = range(self.size), data.get_worker_info()
        numbers = numbers[dist.get_rank() :: dist.get_world_size()] if self.splits_ranks else numbers
        return numbers[info.id :: info.num_workers] if info else numbers

    def __iter__(self):
        numbers = list(self.numbers())
        random.shuffle(numbers)
        for each in numbers:
            yield torch.tensor([each, np.random.rand() + torch.rand(()).item()])


class Telling(Numbers):
    """It has a state. With `lag`, that is one sample behind, as a hasty `__iter__` leaves it."""

    reads = 0

    def __init__(self, size=60, lag=0):
        super().__init__(size)
        self.lag, self.start, self.done = lag, 0, 0

    def __iter__(self):
        start, self.start = self.start, 0
        for at, each in enumerate(self.numbers()[start:], start + 1):
            self.done, Telling.reads = at - self.lag, Telling.reads + 1
            yield torch.tensor([each, random.random()])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


def plain(batch):
    if isinstance(batch, dict):
        return {name: plain(each) for name, each in batch.items()}
    return batch.tolist() if hasattr(batch, "tolist") else batch


def taken(batches, count):
    return [plain(each) for each in itertools.islice(batches, count)]


def assert_resumes(make, total, cuts, **options):
    """Interrupt `cycle()` at each of the cuts in turn, each time with a new source. Returns the batches."""

    def loader():
        torch.manual_seed(next(seeds))
        return relume.torch.DataLoader(make(), **{"batch_size": 4, "seed": 1} | options)

    seeds = itertools.count()
    whole, found, state = taken(loader().cycle(), total), [], None
    for end in (*cuts, total):
        resumed = loader()
        if state is not None:
            resumed.load_state_dict(copy.deepcopy(state))
        found += taken(resumed.cycle(), end - len(found))
        state = resumed.state_dict()
    assert found == whole
    return whole
