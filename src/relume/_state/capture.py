"""The walk from live objects to trees and a list of arrays. It copies no array."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from relume._format.document import dumps
from relume._format.manifest import ALL_RANKS, MOST_DEPTH
from relume._state import generators, values
from relume._state.arrays import ArrayInfo, Node, UnsupportedError, describe, is_tensor, is_torch
from relume._state.handlers import python as containers
from relume._state.handlers.python import join
from relume._state.memory import finish_device_work
from relume._state.shard import Shard
from relume._state.snapshot import Array, Snapshot
from relume._state.tracked import PLAIN_LOADER, Tracked, is_module, is_optimizer
from relume.errors import SaveError

_INLINE_BYTES = 64 << 10
_MUTABLE = {"list", "dict", "set", "deque", "fields", "generator"}
_PLAIN = {type(None), bool, int, float, str}


class Capture:
    def __init__(self, objects: Mapping[str, Any], rank: int, ranks_by_torch_rank: Mapping[int, int]) -> None:
        self.tracked = Tracked(objects)
        self.snapshot = Snapshot()
        self.name = ""
        """The tracked name under way."""
        self._rank = rank
        self._ranks = ranks_by_torch_rank
        self._arrays: dict[Hashable, tuple[Array, Any]] = {}
        self._keys: set[str] = set()
        self._groups: dict[tuple[int, ...], list[int] | None] = {}
        self._depth = 0
        self._firsts: dict[int, tuple[str, Any]] | None = {
            id(value): (name, value) for name, value in reversed(self.tracked.objects.items())
        }
        """Where each container and generator was first met. None inside a `state_dict`."""

    def run(self) -> Snapshot:
        finish_device_work()  # the walk reads gradients, and a state_dict() may read anything
        for name, value in self.tracked.objects.items():
            self.name = name
            self.snapshot.trees[name] = self.encode(value, name)
        self.snapshot.trees[generators.GLOBALS] = generators.encode_globals()
        return self.snapshot

    def encode(self, value: Any, path: str) -> Any:
        if type(value) in _PLAIN:
            return values.encode(value)
        self._depth += 1
        try:
            if self._depth > MOST_DEPTH:
                path = path[:200]
                raise UnsupportedError(f"… is nested more than {MOST_DEPTH} deep, or contains itself")
            return self._tied(self._encode(value, path), value, path)
        except UnsupportedError as error:
            raise SaveError(f"cannot save {path}: it {error}") from None
        finally:
            self._depth -= 1

    def _tied(self, node: Any, value: Any, path: str) -> Any:
        """Note in `node` if a value that can change lies elsewhere too."""
        kind = "list" if type(node) is list else node["type"] if type(node) is dict else None
        if self._firsts is None or kind not in _MUTABLE:
            return node
        first, _ = self._firsts.setdefault(id(value), (path, value))
        if first == path:
            return node
        return ({"type": "list", "items": node} if kind == "list" else node) | {"tie": first}

    def _untied(self, encode: Callable[..., Any], *arguments: Any) -> Any:
        firsts, self._firsts = self._firsts, None
        try:
            return encode(*arguments)
        finally:
            self._firsts = firsts

    def _encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if is_tensor(value):
            if value.is_sparse or value.requires_grad:
                from relume._state.handlers.torch.gradients import capture_tensor

                return capture_tensor(self, value, path)
            return self.array(value, path)[0]
        if isinstance(value, (np.ndarray, Shard)):
            return self.array(value, path)[0]
        if kind is list:
            return [
                values.encode(item) if type(item) in _PLAIN else self.encode(item, join(path, index))
                for index, item in enumerate(value)
            ]
        if containers.MAPPINGS.get(kind.__name__) is kind:
            return self._mapping(value, path)
        if containers.SEQUENCES.get(kind.__name__) is kind or containers.is_namedtuple(kind):
            return self._sequence(value, path)
        if kind is bytes and len(value) > _INLINE_BYTES:
            return {"type": "long bytes", "array": self.array(np.frombuffer(value, np.uint8), path)[0]}
        if (node := values.encode(value)) is not values.ABSENT:
            return node
        return self._object(value, path)

    def _mapping(self, value: Any, path: str) -> Node:
        node: Node = {
            "type": "dict",
            "kind": type(value).__name__,
            "keys": [self._key(key, path) for key in value],
            "values": [self.encode(item, join(path, key)) for key, item in value.items()],
        }
        if isinstance(value, defaultdict):
            known = [name for name, kind in containers.FACTORIES.items() if kind is value.default_factory]
            node["factory"] = known[0] if known else "other" if value.default_factory else None
        return node

    def _key(self, key: Any, path: str) -> Any:
        if type(key) in _PLAIN or type(key) is bytes:
            return values.encode(key)
        count = len(self.snapshot.arrays)
        node = self._untied(self.encode, key, f"a key in {path}")
        if len(self.snapshot.arrays) != count or is_torch(key, "Tensor") or containers.is_stateful(key):
            raise UnsupportedError(f"has a {type(key).__name__} as a key; use a name or a number")
        return node

    def _sequence(self, value: Any, path: str) -> Node:
        kind = type(value)
        if kind in (set, frozenset):
            # In one order, so that equal sets are equal on every rank.
            return {
                "type": kind.__name__,
                "items": sorted((self._key(item, path) for item in value), key=dumps),
            }
        node: Node = {"type": "deque" if kind is deque else "tuple", "items": self._encode(list(value), path)}
        if kind is deque:
            node["maxlen"] = value.maxlen
        elif kind is not tuple:
            node["class"] = values.class_name(kind)
        return node

    def _object(self, value: Any, path: str) -> Any:
        kind = type(value)
        if is_module(value):
            return self._untied(self.tracked.view(value).capture, self, path)
        if is_optimizer(value):
            from relume._state.handlers.torch.optimizers import capture_optimizer

            return self._untied(capture_optimizer, self, value, path)
        if containers.is_stateful(value):
            return self._untied(self.stateful, value, path)
        if generator := generators.kind_of(value):
            return generators.encode(value, generator)
        if containers.has_fields(kind):
            found = {name: self.encode(item, join(path, name)) for name, item in containers.fields(value).items()}
            return {"type": "fields", "class": values.class_name(kind), "fields": found}
        if is_torch(value, "utils", "data", "DataLoader"):
            raise UnsupportedError(PLAIN_LOADER)
        return self.array(value, path)[0]

    def stateful(self, value: Any, path: str) -> Node:
        return {"type": "stateful", "state": self.encode(value.state_dict(), path)}

    def group_ranks(self, torch_ranks: Sequence[int]) -> list[int] | None:
        """Those ranks in the Checkpointer's group, in order; None if any of them is outside it."""
        key = tuple(torch_ranks)
        if key not in self._groups:
            inside = all(rank in self._ranks for rank in key)
            self._groups[key] = sorted(self._ranks[rank] for rank in key) if inside else None
        return self._groups[key]

    def array(self, value: Any, path: str, replicas: list[int] | None = None) -> tuple[Node, Array]:
        """Add an array. `replicas` are the ranks that hold the same bits by contract."""
        try:
            live = describe(value)
            if live is None:
                raise UnsupportedError(
                    f"is a {type(value).__module__}.{type(value).__qualname__}, which is not data. Give it "
                    "state_dict() and load_state_dict(), make it a dataclass, or store its contents as plain values"
                )
            known = self._arrays.get(live.identity)
            array = known[0] if known else self._new_array(live, value, path, replicas)
        except UnsupportedError as error:
            raise SaveError(f"cannot save {path}: it {error}") from None
        node = {
            "type": "array",
            "key": array.key,
            "library": live.library,
            "dtype": live.dtype,
            "item_bytes": live.item_bytes,
            "shape": live.shape,
        }
        if live.facts:
            node.update(live.facts)
        if array.owner is not None:
            node["domain"] = array.owner
        if known and known[1] is value:
            node["same"] = True
        array.nodes.append(node)
        return node, array

    def _new_array(self, live: ArrayInfo, value: Any, path: str, replicas: list[int] | None) -> Array:
        while path in self._keys:
            path += "'"
        self._keys.add(path)
        array = Array(path, self.name, live)
        if isinstance(value, Shard):
            self.tracked.declare(value)
            array.owner = ALL_RANKS
        elif live.mesh:
            holders, replicas = map(self.group_ranks, live.mesh)
            if holders is not None:
                array.owner = holders[0]
            elif len(live.mesh[1]) < len(live.mesh[0]):
                raise UnsupportedError(
                    "is sharded over ranks outside this Checkpointer's group; pass a group= that holds them all"
                )
        elif replicas:
            array.owner = replicas[0]
        if array.owner is not None and replicas:
            array.turn = replicas.index(self._rank), len(replicas), id(replicas)  # one list a group
        self._arrays[live.identity] = array, value
        self.snapshot.arrays.append(array)
        return array
