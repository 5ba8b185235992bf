"""Which global elements a DTensor's local tensor holds."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, empty
from torch.utils.weak import WeakIdKeyDictionary

from relume._state.arrays import ArrayInfo
from relume._state.nodes import ArrayNode, UnsupportedError

Runs = list[tuple[int, int]]
"""Global indices along one axis, in local order, as (start, length)."""


def describe_dtensor(tensor: Any, live: ArrayInfo) -> ArrayInfo:
    """Turn `live`, which describes the local tensor, into a description of the whole."""
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise UnsupportedError("is a DTensor on a mesh that this rank is not part of; track it only on its own ranks")
    placements = tuple(_placement(each, len(shape)) for each in tensor.placements)
    axes = _runs(shape, placements, tuple(mesh.shape), tuple(coordinate))
    memory = live.blocks[0][1]
    expected = [sum(length for _, length in runs) for runs in axes]
    if expected != live.shape and (memory.size_bytes or 0 not in expected):
        raise UnsupportedError(
            f"is a DTensor whose local shape {live.shape} is not the {expected} that its placements "
            f"{tensor.placements} imply. Wrap its local tensor in relume.Shard instead"
        )
    live.blocks = []
    for parts in product(*map(_with_local_starts, axes)):
        offset, local, lengths = ([part[at] for part in parts] for at in range(3))
        live.blocks.append((offset, memory.part((local, lengths))))
    live.shape = list(shape)
    live.identity = live.identity, shape, placements
    live.mesh = _mesh_ranks(mesh, tuple(each is None for each in placements), tuple(coordinate))
    device = live.facts.get("device", "cpu")
    live.facts = {"sharded": "dtensor", "device": device, "axes": [each[0] if each else None for each in placements]}
    return live


def _placement(placement: Any, axes: int) -> tuple[int, int] | None:
    """The axis that is split and the split factor; None for a replica."""
    name = type(placement).__name__
    if name not in ("Replicate", "Shard", "_StridedShard"):
        raise UnsupportedError(
            f"is a DTensor with placement {placement!r}, which is not a block of one array. "
            "Redistribute it to Shard or Replicate first"
        )
    return None if name == "Replicate" else (placement.dim % axes, int(getattr(placement, "split_factor", 1)))


def _chunk(runs: Runs, parts: int, number: int) -> Runs:
    """Part `number` of `torch.chunk`, which leaves the last parts short or empty."""
    size = -(-sum(length for _, length in runs) // parts)
    taken, position = [], 0
    for start, length in runs:
        low, high = max(size * number - position, 0), min(size * (number + 1) - position, length)
        if low < high:
            taken.append((start + low, high - low))
        position += length
    return taken


@lru_cache(maxsize=4096)
def _runs(
    shape: tuple[int, ...],
    placements: tuple[tuple[int, int] | None, ...],
    sizes: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> list[Runs]:
    axes: list[Runs] = [[(0, length)] if length else [] for length in shape]
    order = list(range(len(placements)))
    factors = [each[1] if each else 1 for each in placements]
    for at, placement in reversed(list(enumerate(placements))):
        if placement is None or factors[at] == 1:
            continue
        later = [other for other in order if other > at and (placements[other] or (None,))[0] == placement[0]]
        if prod(sizes[other] for other in later) == factors[at] and all(factors[other] == 1 for other in later):
            # FSDP2 over tensor parallelism: the later splits were made first. Unlike the general rule
            # below, that also holds where the sizes do not divide.
            order.remove(at)
            order.append(at)
            factors[at] = 1
    for at in order:
        if placement := placements[at]:
            axis, factor = placement[0], factors[at]
            splits = (_chunk(axes[axis], factor, split) for split in range(factor))
            axes[axis] = [run for split in splits for run in _chunk(split, sizes[at], coordinate[at])]
    return axes


def _with_local_starts(runs: Runs) -> list[tuple[int, int, int]]:
    positions = accumulate((length for _, length in runs), initial=0)
    return [(start, position, length) for (start, length), position in zip(runs, positions, strict=False)]


_known_ranks: Any = WeakIdKeyDictionary()
"""By mesh, whose ranks are too many to list again for every tensor."""


def _mesh_ranks(mesh: Any, is_replica: tuple[bool, ...], coordinate: tuple[int, ...]) -> tuple[list[int], list[int]]:
    known = _known_ranks.setdefault(mesh, {})
    if is_replica not in known:
        index = tuple(slice(None) if whole else at for whole, at in zip(is_replica, coordinate, strict=True))
        known[is_replica] = mesh.mesh.flatten().tolist(), mesh.mesh[index].flatten().tolist()
    ranks: tuple[list[int], list[int]] = known[is_replica]
    return ranks


def allocate_beside(parameter: Any, node: ArrayNode, dtype: torch.dtype) -> Any:
    """An unfilled DTensor on a parameter's mesh, for optimizer state of another shape than its."""
    mesh = parameter.device_mesh
    axes = node.get("axes", ())
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    if len(axes) != mesh.ndim:
        placements = [Replicate()] * mesh.ndim
    for at, (placement, its) in enumerate(zip(placements, parameter.placements, strict=True)):
        axis = getattr(placement, "dim", None)
        if axis is not None and axis == getattr(its, "dim", None) and node["shape"][axis] == parameter.shape[axis]:
            placements[at] = its  # which may be strided
    return empty(node["shape"], dtype=dtype, device_mesh=mesh, placements=placements)


def allocate_split(tensor: Any, shape: list[int], dtype: torch.dtype) -> Any:
    """An unfilled DTensor, cut into blocks of one size as `tensor` is."""
    made = empty(shape, dtype=dtype, device_mesh=tensor.device_mesh, placements=tensor.placements)
    if made.numel() * tensor.to_local().numel() != made.to_local().numel() * tensor.numel():
        raise UnsupportedError("does not divide evenly among these ranks. Resume on the layout that saved it")
    return made


def split_like(tensor: Any, whole: Any) -> Any:
    """A DTensor laid out like `tensor`, from a value that every rank has."""
    mesh, local = tensor.device_mesh, torch.as_tensor(whole)
    placements = tuple(_placement(each, tensor.ndim) for each in tensor.placements)
    for axis, runs in enumerate(
        _runs(tuple(tensor.shape), placements, tuple(mesh.shape), tuple(mesh.get_coordinate()))
    ):
        local = torch.cat([local.narrow(axis, *run) for run in runs or [(0, 0)]], axis)
    local = local.reshape(tensor.to_local().shape)
    return DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
