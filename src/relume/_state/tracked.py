"""The tracked objects, and what must be known of all of them before any one is walked."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from relume._format.manifest import MOST_DEPTH
from relume._state import generators, values
from relume._state.arrays import UnsupportedError, describe, is_tensor, is_torch
from relume._state.handlers import python as containers
from relume._state.shard import Shard
from relume.errors import _OptionError

_LEAVES = {type(None), bool, int, float, str, bytes, np.ndarray}


def is_module(value: Any) -> bool:
    return is_torch(value, "nn", "Module")


def is_optimizer(value: Any) -> bool:
    return is_torch(value, "optim", "Optimizer")


class Tracked:
    """Made anew for each save or restore, since containers may have changed."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects = dict(sorted(objects.items(), key=lambda item: (_turn(item[1]), item[0])))
        self.modules: dict[str, Any] = {}
        self.optimizers: list[Any] = []
        self.renormed: set[int] = set()
        """The `id`s of parameters that a forward pass writes to, in the modules walked so far."""
        self._names: dict[int, str] = {}
        self._views: dict[int, Any] = {}
        self._shards: dict[Hashable, Shard] = {}
        self._seen: set[int] = set()
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        for name, value in self.objects.items():
            self._find(value, name, 0)

    def _find(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, Shard):
            self.declare(value)
            self._names.setdefault(id(value.local), path)
        elif is_torch(value, "Tensor"):
            self._names.setdefault(id(value), path)
        elif id(value) in self._seen or depth > MOST_DEPTH:
            return
        elif is_module(value):
            self.modules[path] = value
        elif is_optimizer(value):
            self.optimizers.append(value)
        else:
            self._seen.add(id(value))
            tensor = self._tensor
            for key, item in containers.entries(value) or ():
                kind = type(item)
                if kind not in _LEAVES and (kind is not tensor or item.requires_grad):
                    self._find(item, containers.join(path, key), depth + 1)

    def view(self, module: Any) -> Any:
        """A module's state under names that no wrapper changes."""
        if id(module) not in self._views:
            from relume._state.handlers.torch.modules import ModuleView

            self._views[id(module)] = ModuleView(module, self)
        return self._views[id(module)]

    def parameter_names(self) -> dict[int, str]:
        """The path of each parameter, by `id`."""
        names: dict[int, str] = {}
        for path, module in sorted(self.modules.items()):
            for name, parameter in self.view(module).parameters.items():
                names.setdefault(id(parameter), f"{path}/{name}")
        return self._names | names

    def accelerator(self, kind: str) -> Any:
        """The device of that kind that the job's tensors are on, if any is."""
        tensors = chain(
            (each for module in self.modules.values() for each in chain(module.parameters(), module.buffers())),
            (each for optimizer in self.optimizers for group in optimizer.param_groups for each in group["params"]),
            filter(is_tensor, self.objects.values()),
        )
        return next((each.device for each in tensors if each.device.type == kind), None)

    def declare(self, shard: Shard) -> None:
        with suppress(UnsupportedError):  # reported, with its path, when the walk gets there
            if live := describe(shard.local):
                self._shards.setdefault(live.identity, shard)

    def shard_of(self, tensor: Any) -> Shard | None:
        """The tracked `Shard` whose local block is this very memory."""
        if self._shards:
            with suppress(UnsupportedError):
                if live := describe(tensor):
                    return self._shards.get(live.identity)
        return None


def _turn(value: Any) -> int:
    """Arrays own their memory before containers may, and Shards are known before they are needed."""
    if isinstance(value, (np.ndarray, Shard)) or is_torch(value, "Tensor"):
        return 0
    return 3 if is_optimizer(value) else 2 if is_module(value) else 1


def check_trackable(name: str, value: Any) -> None:
    """Refuse what could never be restored in place."""
    if name == generators.GLOBALS:
        raise _OptionError(f"the name {name!r} is reserved")
    if containers.is_stateful(value) or isinstance(value, (np.ndarray, Shard)):
        return
    if is_torch(value, "utils", "data", "DataLoader"):
        raise _OptionError(f"{name} {PLAIN_LOADER}")
    if isinstance(value, tuple) and value:
        for index, item in enumerate(value):
            check_trackable(containers.join(name, index), item)
    elif isinstance(value, (tuple, frozenset)) or _is_plain(value):
        raise _OptionError(
            f"{name} is a bare {type(value).__name__}, which can't be restored in place. Keep it in a dict "
            f"or a dataclass, and track that: stats = {{{name!r}: ...}}; ckpt.track(stats=stats)"
        )


def _is_plain(value: Any) -> bool:
    return isinstance(value, np.generic) or values.encode(value) is not values.ABSENT


PLAIN_LOADER = (
    "is a plain DataLoader, which has no position to save. Use relume.torch.DataLoader in its place, "
    "or torchdata's StatefulDataLoader for an iterable dataset"
)


def dropped(objects: dict[str, Any]) -> list[str]:
    """Names of directly tracked arrays that nothing but `objects` refers to any more."""
    probe = {"": np.empty(0)}

    def references(holder: Any, key: str) -> int:
        return sys.getrefcount(holder[key])

    def is_orphan(holder: dict[str, Any], key: str) -> bool:
        if references(holder, key) > references(probe, ""):
            return False
        value = holder[key]
        if isinstance(value, np.ndarray):
            return value.base is None
        if is_torch(value, "Tensor"):
            from relume._state.handlers.torch.tensors import owns_its_memory

            return owns_its_memory(value)
        if isinstance(value, Shard):
            return is_orphan(vars(value), "local")
        return False

    return [name for name in objects if is_orphan(objects, name)]
