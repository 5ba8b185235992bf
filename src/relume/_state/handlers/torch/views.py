"""A module's parts, under names that no wrapper changes, be it DDP, FSDP1, `torch.compile`, Fabric or DeepSpeed."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DataParallel, DistributedDataParallel

from relume._state.handlers.torch import fsdp1
from relume._state.handlers.torch.devices import available
from relume._state.handlers.torch.partitions import is_partitioned, partition_of
from relume._state.handlers.torch.steps import parameters_of
from relume._state.handlers.torch.tensors import is_wrapper, local_of
from relume._state.handlers.torch.wrappers import is_engine, is_fabric_module, unwrapped
from relume._state.nodes import ArrayNode, UnsupportedError
from relume._state.shard import Shard
from relume._state.tracked import Tracked

_CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"
_HARMLESS = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.",
    "torch._dynamo.",
    "bitsandbytes.nn.",
)
"""Where the loading code lies that changes nothing of a state in the present form."""


class ModuleTree:
    """A module's submodules and parameters. Making one runs none of the module's code."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.owners: dict[str, Any] = {}
        """Each submodule, by the prefix of its entries."""
        self.wrappers: dict[str, Any] = {}
        self.all: list[tuple[str, Any]] = []
        """The same, with the wrappers too."""
        self.engine: Any = None
        """DeepSpeed's, if that is among the wrappers."""
        self.may_be_partitioned = "deepspeed" in sys.modules
        self._prefixes: dict[str, str] = {}
        """From a prefix as `state_dict` spells it to ours."""
        self._former: dict[str, str] = {}
        """The same from format 1's, which knew neither Fabric nor DeepSpeed."""
        self.flat_wrappers: list[tuple[str, Any]] = []
        """FSDP1's. Whatever is attached to one after wrapping lies beside the entries of the module inside."""
        self._walk(module, "", "", "")

    @cached_property
    def units(self) -> list[fsdp1.Unit]:
        """FSDP1's flat parameters."""
        return fsdp1.units_of(each for _, each in self.all)

    @cached_property
    def parts(self) -> dict[str, fsdp1.Part]:
        """The parameters that lie in those."""
        by_owner: dict[int, dict[str, fsdp1.Part]] = {}
        for (owner, name), part in (each for unit in self.units for each in unit.places.items()):
            by_owner.setdefault(id(owner), {})[name] = part
        owners = self.all if by_owner else ()
        return {prefix + name: part for prefix, each in owners for name, part in by_owner.get(id(each), {}).items()}

    @property
    def holders(self) -> list[tuple[str, Any]]:
        """The modules that may have parameters and buffers, with their prefixes."""
        return [*self.owners.items(), *self.flat_wrappers]

    def unflattened(self) -> AbstractContextManager[None]:
        """What `state_dict` and `load_state_dict` are to be called in."""
        is_flat = self.flat_wrappers or self.units
        return fsdp1.unflattened((each for _, each in self.flat_wrappers), self.units) if is_flat else nullcontext()

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """Under FSDP1, several names may lead to one flat parameter."""
        return {
            prefix + name: each
            for prefix, owner in self.holders
            for name, each in owner._parameters.items()
            if each is not None and name != fsdp1.FLAT
        } | {name: part.parameter for name, part in self.parts.items()}

    def names_by_id(self) -> dict[int, str]:
        """The name of each parameter. A tied one goes by its first."""
        return {id(each): name for name, each in reversed(self.parameters.items())}

    def _walk(self, module: Any, raw: str, ours: str, former: str, is_hidden: bool = False) -> None:
        """`is_hidden` says that wrappers add nothing to the names in `state_dict`."""
        self.all.append((ours, module))
        self._prefixes[raw] = ours
        self.owners[ours] = module
        if former != ours:
            self._former[former] = ours
        if DistributedDataParallel in type(module).__mro__:  # isinstance is slow for an abstract class
            self.wrappers[ours] = module
        if "_forward_module" in module._modules and is_fabric_module(module):
            self._walk(module._forward_module, raw, ours, f"{former}_forward_module.", is_hidden=True)
            return
        for name, child in module._modules.items():
            if child is None:
                continue
            inner = raw if is_hidden else f"{raw}{name}."
            if name == _CHECKPOINT_WRAPPED:  # its wrapper already leaves this out of state_dict
                self._walk(child, raw, ours, former)
            elif name == fsdp1.WRAPPED:
                self.flat_wrappers.append((ours, module))
                self._walk(child, inner, ours, former, is_hidden)
            elif name == "_orig_mod" or (
                name == "module" and isinstance(module, (DistributedDataParallel, DataParallel))
            ):
                self._walk(child, inner, ours, former, is_hidden)
            elif name == "module" and is_engine(module):
                if self.engine not in (None, module):
                    raise UnsupportedError("holds several DeepSpeed engines; track each by itself")
                self.engine = module
                self._walk(child, inner, ours, f"{former}{name}.", is_hidden)
            else:
                self._walk(child, f"{raw}{name}.", f"{ours}{name}.", f"{former}{name}.")

    def former_names(self) -> dict[str, str]:
        """From format 1's names of prefixes, parameters and buffers to ours, where the two differ."""
        found = dict(self._former)
        for former, ours in self._former.items():
            owner = self.owners[ours]
            found |= {former + name: ours + name for name in (*owner._parameters.keys(), *owner._buffers.keys())}
        return {former: ours for former, ours in found.items() if former not in self.parameters}

    def our_name(self, raw: str) -> str:
        prefix = _longest_prefix(raw, self._prefixes)
        return self._prefixes[prefix] + raw[len(prefix) :]

    def prefix_of(self, name: str) -> str:
        """The prefix of the submodule that an entry belongs to."""
        return _longest_prefix(name, self.owners)

    def raw_name(self, name: str) -> str:
        prefix = self.prefix_of(name)
        return next(raw for raw, ours in reversed(self._prefixes.items()) if ours == prefix) + name[len(prefix) :]

    @cached_property
    def self_loading(self) -> tuple[str, ...]:
        """The prefixes of the entries that pass through loading code of the module's own."""
        root = self.module._original_module if is_fabric_module(self.module) else self.module
        if not _is_harmless(root.load_state_dict):  # torch calls no submodule's
            return ("",)
        return tuple(prefix for prefix, each in self.all if not all(map(_is_harmless, _loading_code(each))))


def _longest_prefix(name: str, known: Container[str]) -> str:
    """Each of `known` ends in a dot, but for the empty one, which must be among them."""
    cut = name.rfind(".") + 1
    while name[:cut] not in known:
        cut = name.rfind(".", 0, cut - 1) + 1
    return name[:cut]


def _loading_code(module: Any) -> list[Any]:
    hooks = (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values())
    return [module._load_from_state_dict, *(getattr(each, "hook", each) for each in hooks)]


def _is_harmless(function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith(_HARMLESS)


class ModuleView(ModuleTree):
    """The same with its `state_dict`, its buffers and its `Shard`s."""

    def __init__(self, module: Any, tracked: Tracked) -> None:
        super().__init__(module)
        is_stock = all(type(each).state_dict is Module.state_dict for _, each in self.all)
        # Before the parameters are looked at, since it is what makes FSDP2 put its sharded ones back.
        with self.unflattened():
            self.raw = module.state_dict(keep_vars=True) if is_stock else module.state_dict()
        self.cast_buffers = fsdp1.widened_buffers(each for _, each in self.flat_wrappers)
        self._tracked = tracked
        is_wrapped = any(raw != ours for raw, ours in self._prefixes.items())
        self.raw_names = {self.our_name(raw) if is_wrapped else raw: raw for raw in self.raw}
        self.buffers: dict[str, tuple[Any, str]] = {}
        self._shards: dict[str, Shard] = {}
        for prefix, owner in self.holders:
            for name in owner._buffers.keys():  # noqa: SIM118 - a scripted module's table can't be iterated
                self.buffers[prefix + name] = owner, name
            if Shard in map(type, vars(owner).values()):
                self._shards |= {prefix + name: each for name, each in vars(owner).items() if type(each) is Shard}
        for value in (*self._shards.values(), *self.raw.values()):
            if type(value) is Shard:
                tracked.declare(value)

    def entry(self, name: str) -> tuple[Any, Any]:
        """What to save or fill for a name, and the parameter or buffer that it is, if any."""
        own = self.parameters.get(name)
        if own is None and name in self.buffers:
            owner, attribute = self.buffers[name]
            own = owner._buffers[attribute]
        if self.may_be_partitioned and is_partitioned(own):
            return partition_of(own), own
        if name in self.parts:
            return self.parts[name].weights, own
        value = self.raw[self.raw_names[name]] if name in self.raw_names else own
        if value is not own:
            if not _is_same_memory(value.local if type(value) is Shard else value, own):
                return value, None
            if type(value) is Shard:
                return value, own
        return self._tracked.shard_of(own) or self.cast_buffers.get(id(own), own), own

    def loose_shards(self) -> dict[str, Shard]:
        """`Shard` attributes that do more than declare the layout of a parameter or buffer."""
        if not self._shards:
            return {}
        covered = {id(self.entry(name)[0]) for name in (*self.raw_names, *self.buffers)}
        return {name: shard for name, shard in self._shards.items() if id(shard) not in covered}


def _is_same_memory(first: Any, second: Any) -> bool:
    if not isinstance(first, torch.Tensor) or second is None or first.is_sparse or second.is_sparse:
        return False
    first, second = local_of(first), local_of(second)
    if is_wrapper(first) or is_wrapper(second):
        return type(first) is type(second) and all(
            _is_same_memory(getattr(first, name), getattr(second, name)) for name in first.__tensor_flatten__()[0]
        )
    return bool(first.data_ptr() == second.data_ptr() and first.shape == second.shape and first.dtype == second.dtype)


class TorchIndex:
    """The modules, optimizers and named tensors among the tracked objects."""

    def __init__(self, tracked: Tracked) -> None:
        self.modules: dict[str, Any] = {}
        self.optimizers: list[Any] = []
        self.renormed: set[int] = set()
        """The `id`s of parameters that a forward pass writes to, in the modules walked so far."""
        self._tracked = weakref.proxy(tracked)  # a cycle would keep the job's tensors until a collection
        self._named: list[tuple[Any, str]] = []
        self.views: dict[int, ModuleView] = {}
        self._accelerators: dict[str, Any] = {}
        for visit in tracked.found:
            if type(value := visit.value) is torch.Tensor and visit.parent is not None and not value.requires_grad:
                continue
            paths = tracked.start_paths(visit)
            if isinstance(value, (Shard, torch.Tensor)):
                self._named += ((value.local if isinstance(value, Shard) else value, path) for path in paths)
            elif isinstance(value, Module):
                self.modules |= dict.fromkeys(paths, value)
            elif isinstance(value, torch.optim.Optimizer):
                self.optimizers.append(unwrapped(value))
        roots = self.modules.values() if "deepspeed" in sys.modules else ()
        self.engines = [each for root in roots for each in root.modules() if is_engine(each)]
        self.optimizers = [each for each in self.optimizers if not self.is_in_engine(each)]

    def is_in_engine(self, optimizer: Any) -> bool:
        """Whether it steps the flat partitions of a tracked DeepSpeed engine, which saves its state."""
        parts = (each for each in self.engines if each.optimizer is not each.basic_optimizer)
        return any(unwrapped(optimizer) in (each.optimizer, each.basic_optimizer) for each in parts)

    def view(self, module: Any) -> ModuleView:
        if id(module) not in self.views:
            self.views[id(module)] = ModuleView(module, self._tracked)
        return self.views[id(module)]

    def named_parameters(self) -> Iterator[tuple[Any, str]]:
        """Each parameter under each of its paths, the one that it goes by first."""
        for path, module in sorted(self.modules.items()):
            yield from ((each, f"{path}/{name}") for name, each in self.view(module).parameters.items())
        yield from self._named

    def paths_of(self, parameter: Any) -> list[str]:
        """All those of a parameter, or of a part of FSDP1's."""
        if type(parameter) is not fsdp1.Part:
            return [path for each, path in self.named_parameters() if each is parameter]
        named = (
            (f"{path}/{name}", part)
            for path, each in self.modules.items()
            for name, part in self.view(each).parts.items()
        )
        return [path for path, part in named if part.weights.identity == parameter.weights.identity]

    def parameter_names(self) -> dict[int, str]:
        """The path of each parameter, by `id`."""
        return {id(each): path for each, path in reversed(list(self.named_parameters()))}

    @cached_property
    def _parts(self) -> dict[int, dict[int, tuple[str, fsdp1.Part]]]:
        found: dict[int, dict[int, tuple[str, fsdp1.Part]]] = {}
        for path, module in sorted(self.modules.items()):
            for name, part in self.view(module).parts.items():
                found.setdefault(id(part.parameter), {}).setdefault(part.at, (f"{path}/{name}", part))
        return found

    def parts_of(self, parameter: Any) -> dict[str, fsdp1.Part]:
        """By their paths, the parameters that one of FSDP1's stands for. Any other has none."""
        if id(parameter) not in self._parts:
            return {}
        parts = dict(self._parts[id(parameter)].values())
        if not (first := next(iter(parts.values()))).is_apart and len(parts) < len(first.unit.parts):
            raise UnsupportedError(
                f"steps a flat parameter of FSDP1 that holds more than {', '.join(parts)}; track the whole wrapper"
            )
        return parts

    def former_paths(self) -> dict[str, str]:
        """From the paths that format 1 gave parameters to ours, where the two differ."""
        names = ((path, self.view(module).former_names()) for path, module in self.modules.items())
        return {f"{path}/{former}": f"{path}/{ours}" for path, each in names for former, ours in each.items()}

    def self_loading(self) -> tuple[str, ...]:
        """The starts of the paths of the parameters that a module's own code may resize, replace or create."""
        return tuple(
            f"{path}/{each}" for path, module in self.modules.items() for each in self.view(module).self_loading
        )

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
