"""For a loader that Accelerate has prepared: Relume's loader with the same batches in another order."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, SeedableRandomSampler
from torch.utils import data

from relume._frameworks import loaders
from relume.torch import DataLoader


class Source(NamedTuple):
    """What fetches a prepared loader's batches."""

    loader: DataLoader[Any]
    is_own_share: bool
    """Whether its position counts one rank's batches, and so means nothing on another number of ranks."""


class _Share:
    """A rank's share of a batch sampler's batches, as Accelerate deals them. It shows no rank, so all draw alike."""

    def __init__(self, shard: Any, sampler: Any) -> None:
        self._shard, self.sampler = copy.copy(shard), sampler
        self._shard.batch_sampler = None

    def _dealing(self) -> Any:
        shard = copy.copy(self._shard)
        shard.batch_sampler = self.sampler
        return shard

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self._dealing())
        return batches

    def __len__(self) -> int:
        return len(self._dealing())


def seed_of(prepared: Any) -> int:
    """The seed that the script has given to its shuffle, or else to torch."""
    base = prepared.base_dataloader
    batches = base.sampler if isinstance(base.sampler, data.BatchSampler) else base.batch_sampler
    sampler = getattr(getattr(batches, "batch_sampler", batches), "sampler", None)
    if isinstance(sampler, SeedableRandomSampler):
        return int(sampler.initial_seed) % (1 << 62)
    generators = getattr(sampler, "generator", None), base.generator, torch.default_generator
    return next(each.initial_seed() for each in generators if isinstance(each, torch.Generator)) % (1 << 62)


def _unseeded(batches: Any) -> Any:
    """With torch's sampler in place of Accelerate's, whose seed would be in no checkpoint."""
    if isinstance(sampler := getattr(batches, "sampler", None), SeedableRandomSampler):
        batches = copy.copy(batches)
        batches.sampler = data.RandomSampler(sampler.data_source, sampler.replacement, sampler._num_samples)
    return batches


def _make(base: Any, seed: int, group: Any, **order: Any) -> DataLoader[Any]:
    options = {name: getattr(base, name) for name in loaders.CARRIED_OVER if name != "in_order"}
    return loaders.make_resumable(data.DataLoader(base.dataset, **order, **options), seed, group).loader


def _dealt(base: Any, shard: Any, seed: int) -> DataLoader[Any] | None:
    """A loader that deals the samples out by itself, where that gives each rank the batches that it had."""
    batches = _unseeded(shard.batch_sampler)
    if type(batches) is data.BatchSampler:
        size = batches.batch_size // (shard.num_processes if shard.split_batches else 1)
        batches = data.BatchSampler(batches.sampler, size, batches.drop_last)
    elif shard.split_batches or not (shard.batch_size is None or shard.drop_last):
        return None
    is_split = isinstance(getattr(batches, "sampler", None), data.DistributedSampler)
    if is_split or not (shard.even_batches or shard.drop_last):
        return None
    loader = _make(base, seed, None, batch_sampler=batches)
    loader._deals_runs = loader._fills_steps = True
    loader._compare_samplers()
    return loader if loader._stream is None else None


def source_of(prepared: Any, seed: int, ranks: int) -> Source:
    """Collective. `seed` must be the same on all ranks."""
    base = prepared.base_dataloader
    if not loaders.is_map_style(base):
        loader = _make(base, seed, "self", batch_size=base.batch_size, drop_last=base.drop_last)
        return Source(loader, ranks > 1 and not issubclass(type(prepared), DataLoaderDispatcher))
    # Accelerate also deals out the lists of a batch sampler that was given as the sampler.
    name = "sampler" if base.batch_sampler is None or isinstance(base.sampler, data.BatchSampler) else "batch_sampler"
    batches, more = getattr(base, name), {"batch_size": base.batch_size} if name == "sampler" else {}
    if not isinstance(batches, BatchSamplerShard):
        return Source(_make(base, seed, "self", **{name: _unseeded(batches)}, **more), False)
    if name == "batch_sampler" and (dealt := _dealt(base, batches, seed)) is not None:
        return Source(dealt, False)
    share = _Share(batches, _unseeded(batches.batch_sampler))
    return Source(_make(base, seed, "self", **{name: share}, **more), True)
