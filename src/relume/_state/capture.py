"""The walk from live objects to trees and a list of arrays. It copies no array."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from relume._format.manifest import ALL_RANKS, IDS, MAX_DEPTH
from relume._state import registry, values
from relume._state.arrays import ArrayInfo, Plain, array_node
from relume._state.memory import finish_device_work
from relume._state.nodes import ArrayNode, Node, UnsupportedError
from relume._state.shard import Shard
from relume._state.snapshot import Array, Snapshot
from relume._state.tracked import Tracked
from relume.errors import SaveError


class Capture:
    """One walk over the tracked objects. Each value goes to its handler, which comes back for what lies inside."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        rank: int,
        ranks_by_torch_rank: Mapping[int, int],
        is_last_in_loop: Callable[[], bool] = bool,
    ) -> None:
        self.is_last_in_loop = is_last_in_loop
        """Whether the loop's body ends with this save. A resume skips whatever follows it."""
        self.tracked = Tracked(objects)
        self.snapshot = Snapshot()
        self.name = ""
        """The tracked name under way."""
        self._rank = rank
        self._ranks = ranks_by_torch_rank
        self.arrays: dict[Hashable, tuple[Array, Any]] = {}
        """Each distinct array and its live value, by its memory."""
        self._ids: dict[Hashable, Array] = {}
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
        return self.snapshot

    def encode(self, value: Any, path: str) -> Node:
        """The node of any value."""
        if type(value) in values.JSON_TYPES:
            return values.encode(value)
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                path = path[:200]
                raise UnsupportedError(f"… is nested more than {MAX_DEPTH} deep, or contains itself")
            return registry.handler_of(value).capture(self, value, path)
        except UnsupportedError as error:
            raise SaveError(f"cannot save {path}: it {error}") from None
        finally:
            self._depth -= 1

    def tied(self, node: Node, value: Any, path: str) -> Node:
        """The node of a value that can change, with a note if that lies elsewhere too."""
        first = path if self._firsts is None else self._firsts.setdefault(id(value), (path, value))[0]
        if first == path:
            return node
        return ({"type": "list", "items": node} if type(node) is list else node) | {"tie": first}

    def containers(self) -> Iterable[tuple[str, Any]]:
        """Those that the walk has met outside any `state_dict`, each with its first path."""
        return (self._firsts or {}).values()

    def untied(self, encode: Callable[..., Node], *arguments: Any) -> Node:
        """Encode what an object gives of itself, where sharing a container means nothing."""
        firsts, self._firsts = self._firsts, None
        try:
            return encode(*arguments)
        finally:
            self._firsts = firsts

    def group_ranks(self, torch_ranks: Sequence[int]) -> list[int] | None:
        """Those ranks in the Checkpointer's group, in order; None if any of them is outside it."""
        key = tuple(torch_ranks)
        if key not in self._groups:
            inside = all(rank in self._ranks for rank in key)
            self._groups[key] = sorted(self._ranks[rank] for rank in key) if inside else None
        return self._groups[key]

    def array(
        self, value: Any, path: str, replicas: list[int] | None = None, plain: Plain | None = None
    ) -> tuple[ArrayNode, Array]:
        """Add an array. `replicas` are the ranks that hold the same bits by contract; `plain` saves asking again."""
        if plain := plain or registry.plain(value):
            form, address, memory = plain
            if (identity := (address, form.name)) not in self.arrays and path not in self._keys:
                node = form.node.copy()
                node["key"] = path
                return node, self._add(Array(path, self.name, [(form.origin, memory)], node), identity, value, replicas)
        try:
            live = registry.describe(value)
            if live is None:
                raise UnsupportedError("is not an array")
            node = array_node("", live.library, live.dtype, live.item_bytes, live.shape) | live.facts
            if (known := self.arrays.get(live.identity)) is None:
                return node, self._new_array(live, node, value, path, replicas)
        except UnsupportedError as error:
            raise SaveError(f"cannot save {path}: it {error}") from None
        array, first = known
        node["key"] = array.key
        if array.owner is not None:
            node["domain"] = array.owner
        if first is value:
            node["same"] = True
        array.nodes.append(node)
        return node, array

    def _new_array(self, live: ArrayInfo, node: ArrayNode, value: Any, path: str, replicas: list[int] | None) -> Array:
        while path in self._keys:
            path += "'"
        node["key"] = path
        array = Array(path, self.name, live.blocks, node)
        if live.ids is not None:
            array.ids = self._ids_of(live.ids, path)
        elif "sharded" in live.facts:
            array.held = [(offset, memory.shape) for offset, memory in live.blocks]
        if isinstance(value, Shard):
            self.tracked.declare(value)
        if live.is_job_wide:
            array.owner = node["domain"] = ALL_RANKS
        elif live.mesh:
            holders, replicas = map(self.group_ranks, live.mesh)
            if holders is not None:
                array.owner = node["domain"] = holders[0]
            elif len(live.mesh[1]) < len(live.mesh[0]):
                raise UnsupportedError(
                    "is sharded over ranks outside this Checkpointer's group; pass a group= that holds them all"
                )
            else:
                replicas = None
        return self._add(array, live.identity, value, replicas)

    def _ids_of(self, ids: ArrayInfo, path: str) -> Array:
        """An array that no tree refers to. It counts as frozen, so checkpoints share it while it is unchanged."""
        if ids.identity not in self._ids:
            node = array_node(f"{IDS}{path}", "numpy", ids.dtype, ids.item_bytes, ids.shape)
            array = self._ids[ids.identity] = Array(node["key"], IDS, ids.blocks, node)
            array.is_frozen = True
            self.snapshot.arrays.append(array)
        return self._ids[ids.identity]

    def _add(self, array: Array, identity: Hashable, value: Any, replicas: list[int] | None) -> Array:
        if replicas:
            if array.owner is None:
                array.owner = array.nodes[0]["domain"] = replicas[0]
            # A group has one list. `is_frozen` would not do here: the ranks' optimizers may step different layers.
            kind = id(replicas), getattr(value, "requires_grad", False)
            array.turn = replicas.index(self._rank), len(replicas), kind
        self._keys.add(array.key)
        self.arrays[identity] = array, value
        self.snapshot.arrays.append(array)
        return array
