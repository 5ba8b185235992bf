"""The walk from a tree to live objects.

A plan changes nothing. It lists the memory to fill, the changes to make once that is done, and the
ways in which the objects do not fit.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from relume._format.document import FormatError
from relume._format.manifest import MAX_DEPTH
from relume._state import reducers, registry, values
from relume._state.arrays import check_array
from relume._state.memory import finish_device_work
from relume._state.nodes import ABSENT, ArrayNode, EachNode, Node, UnsupportedError, join
from relume._state.shard import Shard
from relume._state.targets import Layout, Targets
from relume._state.tracked import Tracked
from relume._state.tree import arrays_in

DIRECT, CONTAINER, STATE = range(3)
"""Where a value lies: tracked by name, in a container, or in what a `state_dict()` returned."""


@dataclass
class Memo:
    """What one round of binding learns for the next."""

    reserved: dict[Hashable, Hashable] = field(default_factory=dict)
    fetched: dict[tuple[str, int, bool], Any] = field(default_factory=dict)
    """The arrays that have been read ahead, by key, owner and whether they are detached."""
    finished: dict[int, Any] = field(default_factory=dict)


class RestorePlan:
    """One round of the walk. It is made again until it needs no array's values that have not been read ahead."""

    def __init__(
        self, tracked: Tracked, layout: Layout, rules: reducers.Reducers, memo: Memo, *, is_training: bool
    ) -> None:
        self.tracked = tracked
        self.layout = layout
        self.is_training = is_training
        """Whether gradients and DDP's buckets are restored too."""
        self.targets = Targets(layout, memo.reserved, tracked)
        self.early = Targets(dataclasses.replace(layout, may_reshard=True), {}, tracked)
        """Arrays to read first, since binding needs their values."""
        self.actions: list[Callable[[], object]] = []
        self.joint_actions: list[Callable[[], object]] = []
        """Changes that use the job's own group, so that every rank must be known to get there."""
        self.problems: list[str] = []
        self.unclaimed: list[str] = []
        """Saved paths with no live object on this rank. Another rank may have it."""
        self.warnings: list[str] = []
        self.new_array: Callable[[ArrayNode], Any] | None = None
        """Set by a handler that knows better how the new arrays under it are to be laid out."""
        self.torch_ranks: frozenset[int] = frozenset()
        self.is_detached = False
        """Whether values are being made on their own, with no live objects."""
        self._rules = rules
        self._memo = memo
        self._taken: set[int] = set()
        self._named = set(map(id, tracked.objects.values()))
        self._values: dict[str, Any] = dict(tracked.objects)
        """What each path outside a `state_dict` is to have."""
        self._classes: dict[tuple[Any, ...], type | None] = {}
        self._depth = 0

    def bind(self, node: Any, live: Any, path: str, place: int) -> Any:
        """The value that `path` is to have: `live` itself, wherever it can be restored in place."""
        kind = type(node)
        if kind is not dict and kind is not list:
            return node
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH + 8:
                raise FormatError("its values are nested too deeply")
            if kind is list:
                node = {"type": "list", "items": node}
            tied = self._values.get(node.get("tie"), ABSENT)
            if tied is not ABSENT and (place == CONTAINER or tied is live):
                return tied
            if (name := node["type"]) == "array":
                value = self._array(node, live, path, place)
            elif name == "each":
                value = self._each(node, live, path, place)
            else:
                name = f"generator {node['kind'].partition(':')[0]}" if name == "generator" else name
                value = registry.named(name).plan_restore(self, node, live, path, place)
            if place != STATE:
                self._values.setdefault(node.get("tie", path), value)
            return value
        except UnsupportedError as error:
            self.problems.append(f"{path} {error}")
            return live
        finally:
            self._depth -= 1

    def bind_tracked(self, name: str, node: Any) -> None:
        live = self.tracked.objects[name]
        count = len(self.problems)
        if self.bind(node, live, name, DIRECT) is not live and len(self.problems) == count and not self.early.reads:
            self.problems.append(f"{name} is a {type(live).__name__} here, and {_kind(node)} in the checkpoint")
        self.actions.append(finish_device_work)  # the job's other streams know nothing of what its actions queue

    def detach(self, node: Any, path: str) -> Any:
        """A node's value on its own, with shards joined. `ABSENT` until its arrays have been read."""
        for array in arrays_in(node, skip=("gradient", "buffers")):
            self._read_ahead(array, ABSENT, path, is_detached=True)
        if self.early.reads:
            return ABSENT
        was_detached, self.is_detached = self.is_detached, True
        try:
            return self.bind(node, ABSENT, path, STATE)
        finally:
            self.is_detached = was_detached

    def _read_ahead(self, node: ArrayNode, live: Any, path: str, *, is_detached: bool) -> Any:
        """A new array with its values in it; `ABSENT` until they have been read."""
        memo, source = self._memo, (node["key"], node.get("domain", self.layout.rank), is_detached)
        handler = registry.array_handler(node)
        if source not in memo.fetched:
            check_array(node)
            self.layout.check_size(node)
            new = handler.allocate(node, node["shape"]) if is_detached else self.targets.allocate(node, live)
            memo.fetched[source] = new
            self.early.read(node, new, path)
        if self.early.reads:
            return ABSENT
        if id(filled := memo.fetched[source]) not in memo.finished:
            memo.finished[id(filled)] = handler.finish(filled, live)
        return memo.finished[id(filled)]

    def _array(self, node: ArrayNode, live: Any, path: str, place: int) -> Any:
        if self.is_detached:
            return self._read_ahead(node, live, path, is_detached=True)

        def new() -> Any:
            if registry.array_handler(node).is_immutable:  # so it must be whole before its container is built
                return self._read_ahead(node, live, path, is_detached=False)
            value = self.new_array(node) if self.new_array else None
            value = self.targets.allocate(node, live) if value is None else value
            self.targets.read(node, value, path)
            return value

        value = self.targets.bind(node, live, path, place == DIRECT, new)
        if isinstance(value, Shard):
            self.tracked.declare(value)
        elif self.is_training and getattr(value, "requires_grad", False) and value.is_leaf:
            self.actions.append(partial(setattr, value, "grad", None))
        return value

    def refills(self, live: Any, kind: type, place: int) -> bool:
        """Whether a live container is refilled. One that two names share is, for the first alone."""
        return type(live) is kind and place != STATE and self.may_keep(live, place)

    def may_keep(self, live: Any, place: int) -> bool:
        """Claim a live object that can change, unless it belongs to another path."""
        if place == STATE:
            return True
        if id(live) in self._taken or (place == CONTAINER and id(live) in self._named):
            return False
        self._taken.add(id(live))
        return True

    def check_droppable(self, live: Any, path: str, depth: int = 0) -> None:
        """Note a problem if `live`, which the checkpoint lacks, is or holds something essential."""
        handler = registry.handler_of(live)
        if handler.is_essential(live):
            self.problems.append(f"{path} is not in the checkpoint")
        elif depth < MAX_DEPTH:
            for key, item in handler.entries(live) or ():
                self.check_droppable(item, join(path, key), depth + 1)

    def find_class(self, node: Node, live: Any, base: type, is_fit: Callable[[type], bool]) -> type | None:
        """A saved value's class. None for a reader, which need not have the program's classes."""
        key = (*node["class"], type(live), base, self.is_detached)
        if key not in self._classes:  # a search visits every class of the program
            try:
                self._classes[key] = values.find_class(node, live, base, is_fit)
            except UnsupportedError:
                if not self.is_detached:
                    raise
                self._classes[key] = None
        return self._classes[key]

    def _each(self, node: EachNode, live: Any, path: str, place: int) -> Any:
        by_rank = sorted((rank, at) for at, ranks in enumerate(node["ranks"]) for rank in ranks)
        variants = node["values"]
        rule = self._rules.find(path)
        if rule is None and not self.is_detached and all(_kind(each) == "a generator" for each in variants):
            mine = dict(by_rank).get(self.layout.rank, by_rank[0][1])
            return self.bind(variants[mine] | {"own": True}, live, path, place)
        if rule is reducers.first:
            return self.bind(variants[by_rank[0][1]], live, path, place)
        if rule is None:
            ranks = " and ".join(str(ranks[0]) for ranks in node["ranks"][:2])
            raise UnsupportedError(
                f"differs between the saved ranks ({ranks}), so there is no one value for another layout. Settle it "
                f'with reduce={{"{path}": max}} (or min, sum, "mean", "first", or a function of the list of all '
                "ranks' values), wrap it in relume.Shard if it is a part of one array, or leave it out with skip="
            )
        found = [self.detach(each, path) for each in variants]
        if self.early.reads:
            return live
        if live is ABSENT and self.new_array and not self.is_detached and _kind(variants[0]) == "an array":
            made = self.new_array(variants[0])  # fresh optimizer state is split as its parameter is
            live = ABSENT if made is None else made
        return self.assign(rule([found[at] for _, at in by_rank]), live)

    def assign(self, value: Any, live: Any) -> Any:
        """Put a value that is already in memory in the place of `live`. Returns whichever is to be used."""
        return value if self.is_detached else registry.handler_of(live).assign(self, value, live)


def misfit(live: Any, saved: str) -> UnsupportedError:
    """The error for a live object of another kind than was saved."""
    here = "missing" if live is ABSENT else f"a {type(live).__name__}"
    return UnsupportedError(f"is {here} here, and {saved} in the checkpoint")


def _kind(node: Any) -> str:
    name = node["type"] if type(node) is dict else type(node).__name__
    return f"a {node['class'][1]}" if name == "fields" else f"an {name}" if name[0] in "aeiou" else f"a {name}"
