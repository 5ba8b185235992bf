"""The tracked objects, and what must be known of all of them before any one is walked."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from relume._format.manifest import MAX_DEPTH
from relume._state import registry, values
from relume._state.nodes import RESERVED, UnsupportedError, join
from relume._state.shard import Shard
from relume.errors import _OptionError

_T = TypeVar("_T")
_LEAVES = {*values.JSON_TYPES, bytes, np.ndarray}


class Tracked:
    """The tracked objects at one moment. It is made anew for each save or restore, since containers may change."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects = dict(sorted(objects.items(), key=lambda item: (registry.handler_of(item[1]).turn, item[0])))
        self.found: list[tuple[str | None, Any, Any]] = []
        """Whatever is no container, with the path of the container that it lies in, and its key there."""
        self._indexes: dict[Any, Any] = {}
        self._shards: dict[Hashable, Shard] = {}
        self._seen: set[int] = set()
        self._find(self.objects.items(), None, 0)

    def _find(self, entries: Any, path: str | None, depth: int) -> None:
        for key, value in entries:
            if type(value) in _LEAVES:
                continue
            if (inner := registry.handler_of(value).entries(value)) is None:
                self.found.append((path, key, value))
                if issubclass(type(value), Shard):
                    self.declare(value)
            elif id(value) not in self._seen and depth <= MAX_DEPTH:
                self._seen.add(id(value))
                self._find(inner, key if path is None else join(path, key), depth + 1)

    def index(self, make: Callable[[Tracked], _T]) -> _T:
        """What a library's handlers need to know of all the objects, worked out once."""
        if make not in self._indexes:
            self._indexes[make] = make(self)
        index: _T = self._indexes[make]
        return index

    def holds(self, value: Any) -> bool:
        """Whether this very object is tracked: by name, in a container, or as an attribute of a tracked object."""
        found = [each for _, _, each in self.found]
        inner = [item for each in found for item in getattr(each, "__dict__", {}).values()]
        return id(value) in self._seen or any(each is value for each in (*found, *inner))

    def declare(self, shard: Shard) -> None:
        with suppress(UnsupportedError):  # reported, with its path, when the walk gets there
            if live := registry.describe(shard.local):
                self._shards.setdefault(live.identity, shard)

    def shard_of(self, array: Any) -> Shard | None:
        """The tracked `Shard` whose local block is this very memory."""
        if self._shards:
            with suppress(UnsupportedError):
                if live := registry.describe(array):
                    return self._shards.get(live.identity)
        return None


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


def dropped(objects: dict[str, Any]) -> list[str]:
    """Names of the tracked arrays, and containers of arrays that can't change, that only `objects` refers to."""
    probe = {"": np.empty(0)}

    def references(holder: Any, key: str) -> int:
        return sys.getrefcount(holder[key])

    def is_orphan(holder: dict[str, Any], key: str) -> bool:
        if references(holder, key) > references(probe, ""):
            return False
        if isinstance(value := holder[key], Shard):
            return is_orphan(vars(value), "local")
        handler = registry.handler_of(value)
        if isinstance(handler, registry.ArrayHandler):
            return handler.is_sole_owner(value)
        return any(each.is_rebound for each in registry.handlers()) and holds_rebound(value, 0)

    def holds_rebound(container: Any, depth: int) -> bool:
        """Whether it has such a value of its own, and not only in containers that the program has too."""
        for _, item in list(registry.handler_of(container).entries(container) or ()) if depth < MAX_DEPTH else ():
            if registry.handler_of(item).is_rebound:
                return True
            # The container, the list's pair, the variable and the call each refer to it.
            if sys.getrefcount(item) <= 4 and holds_rebound(item, depth + 1):
                return True
        return False

    return [name for name in objects if is_orphan(objects, name)]
