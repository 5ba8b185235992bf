"""A run that was imported from a `checkpoint-N` folder goes on with the old job's random numbers and order."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from relume._frameworks import loaders


def restore_generators(saved: Any, args: Any) -> bool:
    """From the folder's rng_state files. Returns whether there is one for each rank, and no more."""
    everyone = [saved] if isinstance(saved, Mapping) else saved or []  # earlier releases took only the first
    if len(everyone) != args.world_size:
        return False
    own = everyone[args.process_index]
    version, words, spare = own["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(tuple(own["numpy"]))
    torch.set_rng_state(own["cpu"])
    if args.device.type == "cuda" and (cuda := own.get("cuda")) is not None:
        by_index = [cuda] if isinstance(cuda, torch.Tensor) else cuda
        torch.cuda.set_rng_state(by_index[(args.device.index or 0) % len(by_index)], args.device)
    return True


def keep_order(trainer: Any, loader: loaders.ResumableLoader) -> bool:
    """Have it give each rank the batches that Accelerate would. Returns whether that is possible."""
    ours, args, accelerator = loader.loader, trainer.args, trainer.accelerator
    is_shuffled = ours._source.kind == "shuffled" and accelerator.use_seedable_sampler
    if ours._stream or ours._whole_batches or ours.group or not (is_shuffled or ours._source.kind == "sequential"):
        return False
    if is_shuffled:  # Accelerate's sampler and this one both permute with the seed plus the epoch
        sampler: Any = data.DistributedSampler(ours.dataset, args.world_size, args.process_index)
        ours = loader.loader = loaders.make_resumable(ours, ours._seed(), None, sampler).loader
    ours._deals_runs, ours._fills_steps = True, accelerator.even_batches
    return True


def draw_like_torch(loader: loaders.ResumableLoader, epoch: int) -> None:
    """torch's loader takes its workers' seed from the global generator, which dropout on a CPU uses too."""
    if not (epoch and loader.persistent_workers):
        torch.empty((), dtype=torch.int64).random_()
