"""FSDP1's flat parameters, as parts of the parameters that they were made of.

This file has every use of FSDP1's private names. It starts no collective, and gathers nothing.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from relume._state import registry
from relume._state.arrays import ArrayInfo
from relume._state.handlers.torch.partitions import FlatShard, FlatShardHandler
from relume._state.nodes import UnsupportedError

WRAPPED = "_fsdp_wrapped_module"
FLAT = "_flat_param"
_PACKAGE = "torch.distributed.fsdp"
_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")

_seen: weakref.WeakSet[Any] = weakref.WeakSet()
"""The wrappers that a search of the whole process has found."""


class Part:
    """One of the model's parameters in a flat one, and the run of its elements that this rank holds."""

    def __init__(self, unit: Unit, at: int) -> None:
        flat = unit.flat
        place, strides = flat._shard_param_infos[at], flat._strides[at]
        self.unit, self.at, self.shape = unit, at, tuple(flat._shapes[at])
        self.position, self.start = place.offset_in_shard or 0, place.intra_param_start_idx or 0
        self.count: int = place.numel_in_shard or 0
        self.order = None if flat._contiguities[at] else sorted(range(len(strides)), key=lambda axis: -strides[axis])
        self.parameter = flat if flat._params is None else flat._params[at]
        """What an optimizer steps, and what has the gradient."""

    @property
    def is_apart(self) -> bool:
        """Whether it has a parameter to itself, as with `use_orig_params`."""
        return self.parameter is not self.unit.flat

    @property
    def stepped_shape(self) -> tuple[int, ...]:
        return (self.count,) if self.is_apart else tuple(self.unit.local.shape)

    def of(self, tensor: torch.Tensor, role: Hashable) -> PartShard:
        """Its share of a tensor that is laid out like `parameter`, such as a moment."""
        return PartShard(self, tensor, 0 if self.is_apart else self.position, role)

    @cached_property
    def weights(self) -> PartShard:
        """A parameter of its own may have been given new memory, which FSDP takes over only at the next pass."""
        if self.is_apart and (self.parameter.shape, self.parameter.dtype) == ((self.count,), self.unit.local.dtype):
            return self.of(self.parameter, None)
        return PartShard(self, self.unit.local, self.position, None)


class PartShard(FlatShard):
    """A part's weights, gradient or moment. `role` tells those apart, also on a rank that holds none of them."""

    def __init__(self, part: Part, flat: torch.Tensor, position: int, role: Hashable) -> None:
        super().__init__(flat, position, part.start, part.count, part.shape)
        self.order, self.mesh, self.identity = part.order, part.unit.mesh, (id(part.unit.flat), part.at, role)


class _PartShards(registry.Arrays):
    """Parts are spread over a group's ranks as DTensors are. Under NO_SHARD each is its rank's own array."""

    def describe(self, value: Any) -> ArrayInfo:
        info = FlatShardHandler.arrays.describe(value)
        info.is_job_wide, info.mesh = False, value.mesh
        info.facts = {"device": info.facts["device"]}
        if value.mesh:
            info.facts["sharded"] = "dtensor"
        return info

    def assign(self, plan: Any, value: Any, live: Any) -> Any:
        if tuple(getattr(value, "shape", ())) != live.shape:
            raise UnsupportedError(f"is sharded here, so its reducer must give an array of shape {list(live.shape)}")
        whole = torch.as_tensor(value).permute(live.order or tuple(range(len(live.shape)))).reshape(-1)
        plan.assign(whole[live.start : live.start + len(live.local)], live.local)
        return live


class PartShardHandler(FlatShardHandler):
    """A `PartShard`."""

    types, arrays = (PartShard,), _PartShards()  # type: ignore[assignment]


class Unit:
    """One wrapper's flat parameter."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._handle = wrapper, wrapper._handle
        self.flat = flat = self._handle.flat_param
        self.local: torch.Tensor = getattr(flat, "_local_shard", flat).detach()
        self.is_sharded: bool = self._handle.uses_sharded_strategy
        if any(each is not None for each in flat._param_extensions):
            raise UnsupportedError("uses FSDP1 over tensor parallelism, which is not supported; use fully_shard")
        # Under NO_SHARD, `use_orig_params` leaves ordinary parameters.
        is_flat = self.is_sharded or flat._params is None
        self.parts = [Part(self, at) for at in range(flat._num_params * is_flat)]
        self.places = {
            (info.module, info.param_name): part for info, part in zip(flat._param_infos, self.parts, strict=False)
        }
        """By a module and its attribute. A tied parameter has several."""
        for info in flat._shared_param_infos if is_flat else ():
            self.places[info.module, info.param_name] = self.places[info.prim_module, info.prim_param_name]

    @cached_property
    def mesh(self) -> tuple[list[int], list[int]] | None:
        """The ranks that hold it, and those that hold the same part as this one."""
        if not self.is_sharded:
            return None
        rank, sharers = dist.get_rank(), dist.get_process_group_ranks(self._handle.process_group)
        if "HYBRID" not in self._wrapper.sharding_strategy.name:
            return sharers, [rank]
        copies = dist.get_process_group_ranks(self._wrapper._inter_node_pg)
        if len(sharers) * len(copies) == dist.get_world_size():
            return list(range(dist.get_world_size())), copies
        return [sharer + copy - rank for copy in copies for sharer in sharers], copies

    @property
    def stepped(self) -> list[Any]:
        return [self.flat] if self.flat._params is None else self.flat._params

    def has_unsynced_gradients(self) -> bool:
        """Whether `no_sync()` has left this rank a whole gradient of its own, where the others expect a part."""
        gradient = self.flat.grad
        is_whole = gradient is not None and gradient.shape != self.local.shape
        return is_whole and any(each.grad is not None for each in self.stepped)

    def settle(self) -> None:
        """After a restore: drop what FSDP has gathered or kept of the old values."""
        flat = self.flat
        for part in self.parts:
            if (new := part.weights.local).data_ptr() != (old := self.local[part.position :]).data_ptr():
                old[: part.count].copy_(new)
        if hasattr(flat, "_local_shard") and self.parts:
            self._handle._use_sharded_flat_param()
        for name in ("_full_param_padded", "_full_prec_full_param_padded"):
            if (whole := getattr(flat, name, None)) is not None:
                whole.untyped_storage().resize_(0)
        self._handle._prefetched = False

    def drop_gradients(self) -> None:
        """Before a restore sets the parameters' gradients. FSDP takes them over at its next pass."""
        flat = self.flat
        vars(flat).pop("_saved_grad_shard", None)
        if flat._params is not None:
            flat.grad, flat._is_grad_none_mask = None, [False] * flat._num_params


def is_flattened(parameter: Any) -> bool:
    """Whether it is a flat parameter, or lies in one."""
    return "_fsdp_flattened" in parameter.__dict__


def _shows_flattening(module: Any) -> bool:
    if any(each is not None and is_flattened(each) for each in module._parameters.values()):
        return True
    attributes = vars(module).values()
    return torch.Tensor in map(type, attributes) and any(
        type(each) is torch.Tensor and each._base is not None and is_flattened(each._base) for each in attributes
    )


def _key(module: Any) -> int:
    """The same for a module and a weak proxy of it, which has no hash."""
    return id(vars(module))


def _held_by(wrapper: Any) -> set[int]:
    return {*map(_key, (wrapper.module, *wrapper._handle.flat_param._modules))}


def _around(strays: set[int]) -> list[Any]:
    """The wrappers that have flattened these modules' parameters from above. No module leads to its parent."""
    kind = sys.modules[_PACKAGE].FullyShardedDataParallel
    for may_search in (True, False):
        held = {each: _held_by(each) for each in _seen if each._handle}
        found = [each for each, modules in held.items() if not strays.isdisjoint(modules)]
        if not strays.difference(*map(held.__getitem__, found)):
            return found
        if may_search:
            _seen.update(each for each in gc.get_objects() if issubclass(type(each), kind) and "_handle" in vars(each))
    raise UnsupportedError("has parameters that FSDP1 has flattened, and their wrapper is gone; track the wrapper")


def units_of(modules: Iterable[Any]) -> list[Unit]:
    """The flat parameters that have something of these modules."""
    if _PACKAGE not in sys.modules:
        return []
    by_key = {_key(each): each for each in modules}
    try:
        wrappers = [each for each in by_key.values() if WRAPPED in each._modules and each._handle]
        inside = {key for each in wrappers for key in _held_by(each)}
        if strays := {key for key, each in by_key.items() if key not in inside and _shows_flattening(each)}:
            wrappers += _around(strays)
        return [*map(Unit, wrappers)]
    except AttributeError as error:
        raise UnsupportedError(
            f"uses FSDP1 of torch {torch.__version__}, which differs from what Relume relies on ({error}). Use "
            "fully_shard, or torch 2.13"
        ) from None


def widened_buffers(wrappers: Iterable[Any]) -> dict[int, torch.Tensor]:
    """By `id`, the buffers that mixed precision has cast, each as a copy in the dtype that the model gave it."""
    found = {}
    for wrapper in wrappers:
        if (narrow := wrapper.mixed_precision.buffer_dtype) is not None:
            clean = sys.modules[f"{_PACKAGE}._common_utils"].clean_tensor_name
            for name, buffer in wrapper.named_buffers():
                first = wrapper._buffer_name_to_orig_dtype.get(clean(name), narrow)
                if buffer.dtype == narrow != first and torch.promote_types(narrow, first) == first:
                    found[id(buffer)] = buffer.to(first)
    return found


def _swap(undo: ExitStack, table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    undo.callback(table.update, dict(table))
    undo.callback(table.clear)
    table.clear()
    table.update(entries)


@contextmanager
def unflattened(wrappers: Iterable[Any], units: Iterable[Unit]) -> Iterator[None]:
    """Meanwhile each module has this rank's parts as its parameters, and FSDP's hooks, which would gather, are off."""
    with ExitStack() as undo:
        for wrapper in wrappers:
            for hooks in (getattr(wrapper, name) for name in _HOOKS):
                homes = {key: str(getattr(each, "hook", each).__module__) for key, each in hooks.items()}
                _swap(undo, hooks, {key: each for key, each in hooks.items() if not homes[key].startswith(_PACKAGE)})
        for unit in units:
            if unit._wrapper.training_state.name == "SUMMON_FULL_PARAMS":
                raise UnsupportedError("is inside summon_full_params(); save and restore outside of that")
            table = unit._wrapper.module._parameters
            _swap(undo, table, {name: each for name, each in table.items() if name != FLAT})
            for (module, name), part in unit.places.items():
                local = torch.nn.Parameter(part.weights.local, part.parameter.requires_grad)
                _swap(undo, module._parameters, module._parameters | {name: local})
                if name in vars(module):  # a view of the gathered whole, whose memory may be gone
                    undo.callback(vars(module).__setitem__, name, vars(module).pop(name))
        yield
