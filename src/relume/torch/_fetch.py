"""Loads batches through a stock torch loader, each under a seed of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch.utils import data

from relume._state.handlers.torch.workers import shield_loader
from relume.torch._order import EpochOrder
from relume.torch._position import EpochSplit
from relume.torch._seeding import derive_seed, forked_generators, seed_generators

WORKER_OPTIONS = ("num_workers", "pin_memory", "pin_memory_device", "timeout", "multiprocessing_context")
OUT_OF_ORDER = "in_order=False makes the order depend on timing, so it can't be resumed. Leave it at True."

_LOOKUP_ITEMS = 16384  # how many offsets of the order are looked up at once

Task = tuple[int, list[Any]]  # a batch's seed and its items


def list_tasks(order: EpochOrder, split: EpochSplit, offset: int, key: int) -> Iterator[Task]:
    """This rank's batches from `offset` to the end of the epoch."""
    while split.step_size(offset):
        steps = []
        for _ in range(_LOOKUP_ITEMS // split.batch_size + 1):
            if not (size := split.step_size(offset)):
                break
            steps.append((offset, split.own_offsets(offset)))
            offset += size
        items = iter(order.take([at for _, own in steps for at in own]))
        for start, own in steps:
            yield derive_seed(key, start), list(itertools.islice(items, len(own)))


def stock_loader(loader: data.DataLoader[Any], batches: data.Dataset[Any], workers: int, **more: Any) -> Any:
    """torch's loader over a dataset of whole batches, with the options of `loader`."""
    options: Any = {name: getattr(loader, name) for name in WORKER_OPTIONS} | {"num_workers": workers} | more
    options |= {} if workers else {"multiprocessing_context": None}
    stock = data.DataLoader(
        batches,
        batch_size=None,
        collate_fn=_unchanged,
        worker_init_fn=partial(_init_worker, loader.worker_init_fn),
        generator=torch.Generator(),  # or torch would seed the workers from the global one
        prefetch_factor=loader.prefetch_factor if workers else None,
        **options,
    )
    shield_loader(stock)
    return stock


class BatchFetcher:
    """A stock loader that turns tasks into batches, with the options of `loader`. It owns any persistent workers."""

    def __init__(self, loader: data.DataLoader[Any], whole_batches: bool) -> None:
        self._tasks = _Tasks()
        batches = _Batches(loader.dataset, loader.collate_fn, loader.batch_sampler is not None, whole_batches)
        is_persistent = loader.persistent_workers and loader.num_workers > 0
        self._loader = stock_loader(
            loader, batches, loader.num_workers, sampler=self._tasks, persistent_workers=is_persistent
        )

    def start(self, tasks: Iterator[Task], key: int) -> Iterator[Any]:
        """The batches of `tasks`, from workers that are seeded by `key`."""
        self._tasks.current = tasks
        self._loader.generator.manual_seed(key >> 65)
        return cast(Iterator[Any], iter(self._loader))


class _Tasks:
    """A sampler whose content can change, which a torch loader's `sampler` attribute can't."""

    current: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.current


@dataclass
class _Batches(data.Dataset[Any]):
    """A dataset whose items are whole batches, each loaded under its task's seed."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    whole_batches: bool
    in_worker: bool = False

    def __getitem__(self, task: Task) -> Any:
        seed, items = task
        if self.in_worker:  # nobody else draws there
            seed_generators(seed)
            return self._load(items)
        with forked_generators(seed):
            return self._load(items)

    def _load(self, items: list[Any]) -> Any:
        if not self.batched:
            return self.collate(self.dataset[items[0]])
        indices = items[0] if self.whole_batches else items
        if getattr(self.dataset, "__getitems__", None):
            return self.collate(self.dataset.__getitems__(indices))
        return self.collate([self.dataset[index] for index in indices])


def _init_worker(wrapped: Callable[[int], None] | None, worker_id: int) -> None:
    info: Any = data.get_worker_info()
    info.dataset.in_worker = True
    # Programs reach their worker's copy of the dataset through this read-only record.
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if wrapped is not None:
        wrapped(worker_id)


def _unchanged(batch: Any) -> Any:
    return batch
