"""The tracked objects, and what must be known of all of them before any one is walked."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from relume._state import registry, values
from relume._state.memory import Device, devices_of
from relume._state.nodes import RESERVED, SHALLOW, join
from relume._state.origins import Origins
from relume._state.shard import Shard
from relume._state.walk import Visit, walk
from relume.errors import _OptionError

_T = TypeVar("_T")
_LEAVES = {*values.JSON_TYPES, bytes, np.ndarray}


class Tracked:
    """The tracked objects at one moment. It is made anew for each save or restore, since containers may change."""

    def __init__(
        self, objects: Mapping[str, Any], origins: Origins | None = None, *, finds_arrays: bool = True
    ) -> None:
        self._leaves = _LEAVES if finds_arrays else _LEAVES | registry.array_types()
        self.objects = dict(sorted(objects.items(), key=lambda item: (registry.handler_of(item[1]).turn, item[0])))
        self._origins = origins
        self._indexes: dict[Any, Any] = {}
        self._shards: dict[Hashable, Shard] = {}
        self._containers: dict[int, type] = {}

    @cached_property
    def found(self) -> list[Visit]:
        """Whatever is no container and no plain value."""
        found = []
        for visit in walk(self.objects, passes_over=self._leaves):
            if visit.is_container:
                self._containers[id(visit.value)] = type(visit.value)
                continue
            found.append(visit)
            if issubclass(type(visit.value), Shard):
                self.declare(visit.value)
        return found

    def start_paths(self, visit: Visit) -> list[str]:
        """Where a fresh start of the script has that object."""
        entry = self._origins and self._origins.of(visit.value)
        return [entry.label, *(entry.other_paths or ())] if entry and entry.label[0] != "(" else [visit.path]

    @cached_property
    def classes(self) -> set[type]:
        """Those of which the script itself has tracked an object."""
        if self._origins is not None:
            return self._origins.classes
        return {*(type(each.value) for each in self.found), *self._containers.values()}

    def index(self, make: Callable[[Tracked], _T]) -> _T:
        """What a library's handlers need to know of all the objects, worked out once."""
        if make not in self._indexes:
            self._indexes[make] = make(self)
        index: _T = self._indexes[make]
        return index

    def holds(self, value: Any) -> bool:
        """Whether this very object is tracked: by name, in a container, or as an attribute of a tracked object."""
        found = [each.value for each in self.found]
        inner = [item for each in found for item in getattr(each, "__dict__", {}).values()]
        return id(value) in self._containers or any(each is value for each in (*found, *inner))

    def declare(self, shard: Shard) -> None:
        if live := registry.try_describe(shard.local):
            self._shards.setdefault(live.identity, shard)

    def shard_of(self, array: Any) -> Shard | None:
        """The tracked `Shard` whose local block is this very memory."""
        _ = self.found  # which declares those that lie in containers
        return self._shards.get(live.identity) if self._shards and (live := registry.try_describe(array)) else None


def check_trackable(name: str, value: Any) -> None:
    """Refuse what could never be restored in place."""
    handler = registry.handler_of(value)
    if name in RESERVED:
        raise _OptionError(f"the name {name!r} is reserved for Relume's own state. Track the object under another.")
    if handler.refusal:
        raise _OptionError(f"{name} {handler.refusal}")
    if handler.is_immutable and isinstance(value, tuple) and value:
        for index, item in enumerate(value):
            check_trackable(join(name, index), item)
    elif handler.is_immutable:
        raise _OptionError(
            f"{name} is a bare {type(value).__name__}, which can't be restored in place. Keep it in a dict "
            f"or a dataclass, and track that: stats = {{{name!r}: ...}}; ckpt.track(stats=stats)"
        )


def dropped(objects: dict[str, Any], origins: Origins) -> list[str]:
    """Names of the tracked arrays, and containers of arrays that can't change, that only `objects` refers to."""
    probe = {"": np.empty(0)}

    def ours(value: Any) -> bool:
        return (entry := origins.of(value)) is not None and entry.is_held

    def references(holder: Any, key: str) -> int:
        return sys.getrefcount(holder[key]) - ours(holder[key])

    def is_orphan(holder: dict[str, Any], key: str) -> bool:
        if references(holder, key) > references(probe, ""):
            return False
        if isinstance(value := holder[key], Shard):
            return is_orphan(vars(value), "local")
        if arrays := registry.handler_of(value).arrays:
            return arrays.is_sole_owner(value)
        return any(each.is_rebound for each in registry.handlers()) and holds_rebound(value, 0)

    def holds_rebound(container: Any, depth: int) -> bool:
        """Whether it has such a value of its own, and not only in containers that the program has too."""
        # Not through `walk`, whose own references would be counted.
        entries = list(registry.handler_of(container).children(container, registry.Reach.CONTAINERS) or ())
        for _, item in entries if depth < SHALLOW else ():
            if registry.handler_of(item).is_rebound:
                return True
            # The container, the list's pair, the variable and the call each refer to it.
            if sys.getrefcount(item) - ours(item) <= 4 and holds_rebound(item, depth + 1):
                return True
        return False

    return [name for name in objects if is_orphan(objects, name)]


def live_paths(objects: Mapping[str, Any]) -> set[str]:
    """The paths that a save would have, but for the numbers in a list."""
    return {
        each.path
        for each in walk(objects, registry.Reach.PATHS, passes_over=())
        if type(each.value) not in (int, float)
        or type(each.key) is not int
        or isinstance(each.parent and each.parent.value, dict)
    }


def estimate(objects: Mapping[str, Any]) -> tuple[int, list[Device]]:
    """A guess at the bytes that this rank will copy in a save, and their devices, the fullest first."""
    sizes: dict[Hashable, int] = {}
    devices: Counter[Device] = Counter()
    replicas: dict[int, int] = {}
    for visit in walk(objects, registry.Reach.ARRAYS):
        for library in registry.libraries() if visit.is_container else ():
            replicas |= library.replicas(visit.value)
        if (live := registry.try_describe(visit.value)) and live.identity not in sizes:
            memories = [memory for _, memory in live.blocks]
            sharers = len(live.mesh[1]) if live.mesh else replicas.get(id(visit.value), 1)
            sizes[live.identity] = sum(each.size_bytes for each in memories) // sharers
            devices.update(dict.fromkeys(devices_of(memories), sizes[live.identity]))
    return sum(sizes.values()), [each for each, _ in devices.most_common()]
