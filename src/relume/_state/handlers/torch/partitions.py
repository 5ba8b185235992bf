"""DeepSpeed's flat partitions, as parts of the parameters that they were cut from.

This file and `deepspeed.py` have every use of DeepSpeed's private names.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import torch

from relume._plan.boxes import boxes_of_range
from relume._state import registry
from relume._state.arrays import ArrayInfo
from relume._state.handlers.torch import tensors
from relume._state.nodes import UnsupportedError
from relume._state.shard import Shard


class FlatShard(Shard):
    """A run of an array's elements in C order, from `start` on, which `flat` holds from `position` on."""

    order: Sequence[int] | None = None
    """The axes from the slowest to the fastest, where the array lies otherwise than in C order."""

    def __init__(self, flat: torch.Tensor, position: int, start: int, count: int, shape: Sequence[int]) -> None:
        self.local = flat.detach()[position : position + count]
        self.start, self.shape, self.dtype = start, tuple(shape), flat.dtype
        self.identity: Any = object()
        """The same for every name of one array, also on a rank that holds none of it."""


class _FlatShards(registry.Arrays):
    """Flat shards, as parts of the job's arrays. Each is a few boxes, so it reshards as any other block does."""

    def describe(self, value: Any) -> ArrayInfo:
        info, done = tensors.describe(value.local), 0
        info.shape, info.identity, info.blocks = list(value.shape), value.identity, []
        order = value.order or range(len(value.shape))
        back, stop = [*map(order.index, range(len(order)))], value.start + len(value.local)
        for offset, shape in boxes_of_range([value.shape[axis] for axis in order], value.start, stop):
            box = value.local[done : done + prod(shape)].view(tuple(shape)).permute(back)
            info.blocks.append(([offset[at] for at in back], tensors.describe(box).blocks[0][1]))
            done += box.numel()
        info.facts = {"sharded": "shard", "device": info.facts.get("device", "cpu")}
        info.is_job_wide = True
        return info


class FlatShardHandler(registry.TypeHandler):
    """A `FlatShard`."""

    types, arrays, turn = (FlatShard,), _FlatShards(), 0
    has_identity, is_always_essential = False, True


def is_partitioned(parameter: Any) -> bool:
    """Whether ZeRO 3 has left only a part of it on this rank."""
    return "ds_tensor" in getattr(parameter, "__dict__", ())


def partition_of(parameter: Any, flat: Any = None, position: int = 0) -> FlatShard:
    """This rank's part of a partitioned parameter, or of what lies like it at `position` in `flat`."""
    own, group = parameter.ds_tensor, parameter.ds_process_group
    if own.numel() != own.ds_numel or hasattr(own, "ds_quant_scale"):
        raise UnsupportedError(
            "has parameters that DeepSpeed has quantized or moved to NVMe, which is not supported; use ZeRO 3 "
            "without that"
        )
    if torch.distributed.get_world_size(group) != torch.distributed.get_world_size():
        raise UnsupportedError(
            "has parameters that DeepSpeed has split over only some ranks, which is not supported; split them over all"
        )
    start = min(torch.distributed.get_rank(group) * own.numel(), parameter.ds_numel)
    count = min(own.numel(), parameter.ds_numel - start)
    shard = FlatShard(own if flat is None else flat, position, start, count, parameter.ds_shape)
    shard.identity = id(parameter), id(flat)
    return shard


def release_gathered(parameters: Iterable[Any]) -> None:
    """Drop the whole copies that ZeRO 3 keeps of small parameters, so that it gathers the restored parts."""
    for each in filter(is_partitioned, parameters):
        each.partition()
