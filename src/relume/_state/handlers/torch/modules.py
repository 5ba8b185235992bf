"""Modules, under names that DDP, `torch.compile` and activation checkpointing do not change."""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DataParallel, DistributedDataParallel

from relume._state.capture import Capture
from relume._state.handlers.torch import ddp as buckets
from relume._state.handlers.torch.devices import available
from relume._state.handlers.torch.gradients import capture_tensor
from relume._state.handlers.torch.steps import Stepped, parameters_of
from relume._state.handlers.torch.tensors import allocate, local_of
from relume._state.nodes import ABSENT, ArrayNode, ModuleNode, Node, UnsupportedError, join, type_of
from relume._state.restore_plan import CONTAINER, DIRECT, STATE, RestorePlan
from relume._state.shard import Shard
from relume._state.tracked import Tracked
from relume._state.tree import arrays_in

_CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"
_FSDP2 = "torch.distributed.fsdp"


class TorchIndex:
    """The modules, optimizers and named tensors among the tracked objects."""

    def __init__(self, tracked: Tracked) -> None:
        self.modules: dict[str, Any] = {}
        self.optimizers: list[Any] = []
        self.renormed: set[int] = set()
        """The `id`s of parameters that a forward pass writes to, in the modules walked so far."""
        self._tracked = weakref.proxy(tracked)  # a cycle would keep the job's tensors until a collection
        self._names: dict[int, str] = {}
        self._views: dict[int, ModuleView] = {}
        self._accelerators: dict[str, Any] = {}
        for parent, key, value in tracked.found:
            if type(value) is torch.Tensor and parent is not None and not value.requires_grad:
                continue
            path = key if parent is None else join(parent, key)
            if isinstance(value, (Shard, torch.Tensor)):
                self._names.setdefault(id(value.local if isinstance(value, Shard) else value), path)
            elif isinstance(value, Module):
                self.modules[path] = value
            elif isinstance(value, torch.optim.Optimizer):
                self.optimizers.append(value)

    def view(self, module: Any) -> ModuleView:
        if id(module) not in self._views:
            self._views[id(module)] = ModuleView(module, self._tracked)
        return self._views[id(module)]

    def parameter_names(self) -> dict[int, str]:
        """The path of each parameter, by `id`."""
        names: dict[int, str] = {}
        for path, module in sorted(self.modules.items()):
            for name, parameter in self.view(module).parameters.items():
                names.setdefault(id(parameter), f"{path}/{name}")
        return self._names | names

    def device_for(self, node: ArrayNode, like: Any) -> Any:
        """Where a new tensor goes: on the accelerator of the one it replaces, else on the job's of the saved kind."""
        if isinstance(like, torch.Tensor) and not like.is_cpu:
            return like.device
        if (kind := node.get("device", "cpu")) != "cpu" and kind not in self._accelerators:
            tensors = chain(
                (each for module in self.modules.values() for each in chain(module.parameters(), module.buffers())),
                (each for optimizer in self.optimizers for each in parameters_of(optimizer)),
                (each for each in self._tracked.objects.values() if isinstance(each, torch.Tensor)),
            )
            found = next((each.device for each in tensors if each.device.type == kind), None)
            self._accelerators[kind] = found or available(kind)
        return self._accelerators.get(kind, "cpu")


class ModuleView:
    """A module's state under names that no wrapper changes."""

    def __init__(self, module: Any, tracked: Tracked) -> None:
        self.parameters: dict[str, Any] = {}
        self._module = module
        self._tracked = tracked
        self._owners: dict[str, Any] = {}
        """Each submodule, by the prefix of its entries."""
        self._prefixes: dict[str, str] = {}
        """From a prefix as `state_dict` spells it to ours."""
        self._wrappers: dict[str, Any] = {}
        self._all: list[Any] = []
        self._walk(module, "", "")
        is_stock = all(type(each).state_dict is Module.state_dict for each in self._all)
        # First, since it is what makes FSDP2 put its sharded parameters back.
        self._raw = module.state_dict(keep_vars=True) if is_stock else module.state_dict()
        is_wrapped = any(raw != ours for raw, ours in self._prefixes.items())
        self._raw_names = {self._rename(raw) if is_wrapped else raw: raw for raw in self._raw}
        self._buffers: dict[str, tuple[Any, str]] = {}
        self._shards: dict[str, Shard] = {}
        for prefix, owner in self._owners.items():
            self.parameters.update(
                {prefix + name: each for name, each in owner._parameters.items() if each is not None}
            )
            buffer_names = owner._buffers.keys()  # a scripted module's table can't be iterated
            self._buffers.update({prefix + name: (owner, name) for name in buffer_names})
            self._shards.update({prefix + name: each for name, each in vars(owner).items() if type(each) is Shard})
        for value in (*self._shards.values(), *self._raw.values()):
            if type(value) is Shard:
                tracked.declare(value)

    def _walk(self, module: Any, raw: str, ours: str) -> None:
        if type(module).__name__ == "FullyShardedDataParallel":
            raise UnsupportedError("uses FSDP1, whose flat parameters have no layout to save; use fully_shard")
        self._all.append(module)
        self._prefixes[raw] = ours
        self._owners[ours] = module
        if isinstance(module, DistributedDataParallel):
            self._wrappers[ours] = module
        for name, child in module._modules.items():
            if child is None:
                continue
            if name == _CHECKPOINT_WRAPPED:  # its wrapper already leaves this out of state_dict
                self._walk(child, raw, ours)
            elif name == "_orig_mod" or (
                name == "module" and isinstance(module, (DistributedDataParallel, DataParallel))
            ):
                self._walk(child, f"{raw}{name}.", ours)
            else:
                self._walk(child, f"{raw}{name}.", f"{ours}{name}.")

    def _rename(self, raw: str) -> str:
        cut = raw.rfind(".") + 1
        while raw[:cut] not in self._prefixes:
            cut = raw.rfind(".", 0, cut - 1) + 1
        return self._prefixes[raw[:cut]] + raw[cut:]

    def _entry(self, name: str) -> tuple[Any, Any]:
        """What to save or fill for a name, and the parameter or buffer that it is, if any."""
        own = self.parameters.get(name)
        if own is None and name in self._buffers:
            owner, attribute = self._buffers[name]
            own = owner._buffers[attribute]
        value = self._raw[self._raw_names[name]] if name in self._raw_names else own
        if value is not own:
            if not _is_same_memory(value.local if type(value) is Shard else value, own):
                return value, None
            if type(value) is Shard:
                return value, own
        return self._tracked.shard_of(own) or own, own

    def capture(self, capture: Capture, path: str) -> ModuleNode:
        replicas: dict[int, list[int] | None] = {}
        followers: set[int] = set()
        for wrapper in self._wrappers.values():
            replicas |= dict.fromkeys(buckets.syncs(wrapper), capture.group_ranks(buckets.ranks_of(wrapper)))
            if wrapper.broadcast_buffers:
                named = wrapper.module.named_buffers()
                followers |= {id(each) for name, each in named if name not in wrapper.parameters_to_ignore}
        index = capture.tracked.index(TorchIndex)
        optimizers = index.optimizers
        trained = {id(each): optimizer for optimizer in optimizers for each in parameters_of(optimizer)}
        renormed = {
            id(each.weight) for each in self._all if getattr(each, "max_norm", None) and hasattr(each, "weight")
        }
        index.renormed |= renormed

        def encode(name: str) -> Any:
            value, own = self._entry(name)
            where = f"{path}/{name}"
            if own is None or own.is_sparse:
                return capture.encode(value, where)
            node, array = capture.array(value, where, replicas.get(id(own)))
            if name in self.parameters:
                array.is_frozen = not own.requires_grad or bool(optimizers and id(own) not in trained)
                array.steady = Stepped(own, trained.get(id(own)), own) if id(own) not in renormed else None
            elif id(own) in followers:
                node["lead"] = True
            return capture_tensor(capture, own, where, node)

        names = {id(each): name for name, each in reversed(self.parameters.items())}
        return {
            "type": "module",
            "state": {name: encode(name) for name in self._raw_names},
            "buffers": {name: encode(name) for name in self._buffers if name not in self._raw_names},
            "shards": {name: capture.encode(each, f"{path}/{name}") for name, each in self._loose_shards().items()},
            "ddp": {prefix: buckets.capture_ddp(each, names) for prefix, each in self._wrappers.items()},
        }

    def _loose_shards(self) -> dict[str, Shard]:
        """`Shard` attributes that do more than declare the layout of a parameter or buffer."""
        if not self._shards:
            return {}
        covered = {id(self._entry(name)[0]) for name in (*self._raw_names, *self._buffers)}
        return {name: shard for name, shard in self._shards.items() if id(shard) not in covered}

    def bind(self, plan: RestorePlan, node: ModuleNode, path: str) -> Any:
        saved, loose = {**node["buffers"], **node["shards"], **node["state"]}, self._loose_shards()
        plan.problems += [
            f"{path}/{name} is not in the checkpoint" for name in (*self._raw_names, *loose) if name not in saved
        ]
        state: Any = OrderedDict()
        needs_loading = not all(map(_loads_plainly, self._all))
        outer = plan.new_array
        for name, child in saved.items():
            where = f"{path}/{name}"
            prefix, _, attribute = name.rpartition(".")
            owner = self._owners.get(f"{prefix}." if prefix else "")
            is_new = (name in self._buffers or name in node["buffers"]) and getattr(owner, attribute, None) is None
            plan.new_array = partial(self._new_buffer, saved, prefix) if is_new else outer
            if name in loose:
                plan.bind(child, loose[name], where, DIRECT)
            elif name in self._raw_names or name in self._buffers:
                live, own = self._entry(name)
                is_buffer = name in self._buffers and (own is not None or live is None)
                if is_buffer and name in node["buffers"] and not plan.is_training and type_of(child) == "each":
                    continue
                is_strict = name in self.parameters or (name in node["state"] and not plan.is_training)
                value = plan.bind(
                    child,
                    live,
                    where,
                    DIRECT if is_strict and own is not None else CONTAINER if is_buffer else STATE,
                )
                if value is not live and name in self.parameters:
                    _check_shape(plan, value, live, where)
                if is_buffer and value is not live:
                    plan.actions.append(partial(_replace_buffer, self._buffers[name], value))
                needs_loading |= own is None and not is_buffer
                if name in self._raw_names:
                    raw = self._raw[self._raw_names[name]]
                    state[self._raw_names[name]] = raw if value is live else value
                elif (
                    is_buffer
                    and value is not None
                    and attribute not in self._buffers[name][0]._non_persistent_buffers_set
                ):
                    state[self._raw_name(name)] = value
            elif name not in node["buffers"]:
                plan.unclaimed.append(where)
            elif owner is not None and plan.is_training and not hasattr(owner, attribute):
                value = plan.bind(child, ABSENT, where, CONTAINER)  # one that forward() registers
                plan.actions.append(partial(owner.register_buffer, attribute, value, persistent=False))
        plan.new_array = outer
        if needs_loading:
            state._metadata = getattr(self._raw, "_metadata", None)
            plan.actions.append(partial(self._load, state))
        if plan.is_training and plan.layout.size == plan.layout.saved_size:
            for prefix, wrapper in self._wrappers.items():
                if node["ddp"].get(prefix, {}).get("ranks") == wrapper.process_group.size():
                    plan.joint_actions.append(partial(self._restore_ddp, plan, wrapper, node["ddp"][prefix]))
        return self._module

    def _new_buffer(self, saved: dict[str, Any], prefix: str, node: ArrayNode) -> Any:
        """A buffer that was on the device of its module's parameters goes where they are now."""
        names = [name for name in self.parameters if name in saved]
        if not names or node["library"] != "torch" or node.get("sharded"):
            return None
        nearest = next((name for name in names if name.startswith(f"{prefix}.")), names[0])
        if any(each.get("device", "cpu") == node.get("device", "cpu") for each in arrays_in(saved[nearest])):
            return allocate(node, node["shape"], self.parameters[nearest].device)
        return None

    def _raw_name(self, name: str) -> str:
        prefix = name[: name.rfind(".") + 1]
        return next(raw for raw, ours in reversed(self._prefixes.items()) if ours == prefix) + name[len(prefix) :]

    def _load(self, state: Any) -> None:
        if type(self._module).load_state_dict is Module.load_state_dict:
            # A module that only hands out Shards has had them filled, and torch would not take them.
            for name, value in state.items():
                if type(value) is Shard and self._entry(self._rename(name))[1] is not None:
                    state[name] = value.local
        self._module.load_state_dict(state)

    def _restore_ddp(self, plan: RestorePlan, wrapper: Any, node: Node) -> None:
        is_collective = plan.torch_ranks.issuperset(buckets.ranks_of(wrapper))
        if warning := buckets.restore_ddp(wrapper, node, self.parameters, is_collective):
            plan.warnings.append(warning)


def _check_shape(plan: RestorePlan, value: Any, live: Any, path: str) -> None:
    if getattr(value, "shape", None) != getattr(live, "shape", None):
        plan.problems.append(f"{path} has another shape or type here than in the checkpoint")


def _is_same_memory(first: Any, second: Any) -> bool:
    if not isinstance(first, torch.Tensor) or second is None or first.is_sparse or second.is_sparse:
        return False
    first, second = local_of(first), local_of(second)
    return bool(first.data_ptr() == second.data_ptr() and first.shape == second.shape and first.dtype == second.dtype)


def _replace_buffer(place: tuple[Any, str], value: Any) -> None:
    owner, attribute = place
    present = owner._buffers[attribute]
    owner._buffers[attribute] = value if present is None or value is None else value.to(present.device)


def _loads_plainly(module: Any) -> bool:
    """Whether `load_state_dict` would do nothing but copy tensors that are already in place."""
    kind = type(module)
    fsdp = getattr(sys.modules.get(_FSDP2), "FSDPModule", None)
    if fsdp is not None and isinstance(module, fsdp):  # whose own two hooks only look after swapped tensors
        hooks = len(module._load_state_dict_pre_hooks) <= 1 and len(module._load_state_dict_post_hooks) <= 1
    else:
        hooks = not module._load_state_dict_pre_hooks and not module._load_state_dict_post_hooks
    return (
        hooks
        and kind._load_from_state_dict is Module._load_from_state_dict
        and kind.load_state_dict is Module.load_state_dict
    )


def detach_module(plan: RestorePlan, node: ModuleNode, path: str) -> dict[str, Any]:
    """As torch's `state_dict`."""
    saved = {**node["state"], **node["shards"]}
    return OrderedDict((name, plan.detach(child, f"{path}/{name}")) for name, child in saved.items())
