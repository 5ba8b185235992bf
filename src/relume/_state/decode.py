"""A saved value on its own, with its shards joined and no live object to go by."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from relume._format.document import FormatError
from relume._format.manifest import MAX_DEPTH
from relume._state import reducers, registry, values
from relume._state.arrays import check_array
from relume._state.nodes import ABSENT, DEEP, SHALLOW, ArrayNode, EachNode, Node, UnsupportedError, join
from relume._state.targets import Layout, Targets
from relume._state.tracked import Tracked
from relume._state.tree import WRAPPED, Labels, nodes_in

_T = TypeVar("_T")


class Problem(NamedTuple):
    """One way in which a checkpoint does not fit."""

    path: str
    text: str
    may_grow: bool = False
    parameter: str | None = None
    """For an optimizer's problem: the parameter that it is about."""

    def __str__(self) -> str:
        return f"{self.path}{'' if self.text[0] == ':' else ' '}{self.text}"


class ReadAhead:
    """New arrays whose values are needed before anything else can be decided. The caller fills `targets.reads`."""

    def __init__(self, layout: Layout, tracked: Tracked) -> None:
        self._layout, self._tracked = dataclasses.replace(layout, may_reshard=True), tracked
        self._made: dict[tuple[str, int, bool], Any] = {}
        self._finished: dict[int, Any] = {}
        self.note_filled()

    def note_filled(self) -> None:
        self.targets = Targets(self._layout, {}, self._tracked)

    def array(self, node: ArrayNode, path: str, live: Any = ABSENT, placing: Targets | None = None) -> Any:
        """`ABSENT` while any reads are outstanding. With `placing`, it is laid out for the place of `live`."""
        arrays, source = registry.arrays_for(node), (node["key"], node.get("domain", self._layout.rank), not placing)
        if source not in self._made:
            check_array(node)
            self._layout.check_size(node)
            self._made[source] = placing.allocate(node, live) if placing else arrays.allocate(node, node["shape"])
            self.targets.read(node, self._made[source], path)
        if self.targets.reads:
            return ABSENT
        if id(filled := self._made[source]) not in self._finished:
            self._finished[id(filled)] = arrays.finish(filled, live)
        return self._finished[id(filled)]


def versions(node: EachNode) -> list[tuple[int, int]]:
    """Each saved rank in order, with the number of its version."""
    return sorted((rank, at) for at, ranks in enumerate(node["ranks"]) for rank in ranks)


class Decoder:
    """The walk from a tree to new values. Each node goes to its handler, which comes back for what lies inside."""

    def __init__(
        self, ahead: ReadAhead, rules: reducers.Reducers, problems: list[Problem], labels: Labels, *, is_strict: bool
    ) -> None:
        """A reader need not have the program's classes. A restore `is_strict` about them."""
        self.is_strict = is_strict
        self.classes: Callable[[], Collection[type]] = tuple
        """Those of which the script has tracked an object."""
        self._ahead, self._rules, self._problems, self._labels = ahead, rules, problems, labels
        self._classes: dict[tuple[Any, ...], type | None] = {}
        self._made: dict[int, tuple[Node, Any]] = {}
        """The value of each node with a label, by the node's `id`."""
        self._fills: deque[Callable[[], object]] = deque()
        self._last_fills: list[Callable[[], object]] = []
        self._depth = 0

    def decode(self, node: Node, path: str) -> Any:
        """`ABSENT` until the node's arrays have been read."""
        reached, seen = [node], set[str]()
        for each in chain.from_iterable(nodes_in(top, ("gradient", "buffers", "engine")) for top in reached):
            if "label" in each:
                seen.add(each["label"])
                self._labels.note(each)
            if each["type"] == "array":
                self._ahead.array(each, path)
            elif each["type"] == "ref" and each["to"] not in seen:
                seen.add(each["to"])
                reached.append(self._labels[each["to"]])
        if self._ahead.targets.reads:
            return ABSENT
        deep = [(int(found[1]), each) for each in seen if (found := DEEP.search(each))]
        for _, label in sorted(deep, reverse=True):  # from the far end, as a tuple is made after what it holds
            if self._labels[label]["type"] in ("tuple", "frozenset"):
                self.value(self._labels[label], label)
        value = self.value(node, path)
        while self._fills or self._last_fills:
            (self._fills.popleft() if self._fills else self._last_fills.pop())()
        return value

    def value(self, node: Node, path: str) -> Any:
        """For a node whose arrays have been read."""
        if type(node) not in (dict, list):
            return node
        node = {"type": "list", "items": node} if type(node) is list else node
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH + 8:
                raise FormatError("its values are nested too deeply")
            node = self._labels[node["to"]] if node["type"] == "ref" else node
            if id(node) in self._made:
                return self._made[id(node)][1]
            value = self._new_value(node, path)
            return self._made.setdefault(id(node), (node, value))[1] if "label" in node else value
        except UnsupportedError as error:
            self._problems.append(Problem(path, str(error)))
            return ABSENT
        finally:
            self._depth -= 1

    def _new_value(self, node: Node, path: str) -> Any:
        kind = node["type"]
        if kind == "array":
            return self._ahead.array(node, path)
        if kind in ("stateful", "graded", "graph"):
            return self.value(node[WRAPPED[kind]], path)
        return self.settled(node, path) if kind == "each" else registry.handler_for(node).decode(self, node, path)

    def filled(self, node: Node, empty: _T, fill: Callable[[_T], object]) -> _T:
        """An object that what it holds may refer back to. Deep down, it is filled once the stack has unwound."""
        if "label" in node:
            self._made[id(node)] = node, empty
        if self._depth <= SHALLOW + 8 or "label" not in node:
            fill(empty)
        else:
            self._fills.append(partial(fill, empty))
        return empty

    def again_at_end(self, fill: Callable[[], object]) -> None:
        """For a table whose keys may not have their attributes yet, and so not their hashes."""
        with suppress(Exception):
            fill()
        self._last_fills.append(fill)

    def items(self, nodes: Iterable[Node], path: str) -> list[Any]:
        return [
            self.value(each, join(path, at)) if type(each) in (dict, list) else each for at, each in enumerate(nodes)
        ]

    def table(self, nodes: Mapping[Any, Node], path: str) -> dict[Any, Any]:
        return {key: self.value(each, join(path, key)) for key, each in nodes.items()}

    def settled(self, node: EachNode, path: str) -> Any:
        """A value that differed between the saved ranks, by its reducer."""
        if (rule := self._rules.find(path)) is None:
            ranks = " and ".join(str(ranks[0]) for ranks in node["ranks"][:2])
            raise UnsupportedError(
                f"differs between the saved ranks ({ranks}), so there is no one value for another layout. Settle it "
                f'with reduce={{"{path}": max}} (or min, sum, "mean", "first", or a function of the list of all '
                'ranks\' values), or with "split" if its rows are to be dealt out. Or wrap it in relume.Shard if it '
                "is a part of one array, or leave it out with skip="
            )
        if rule is reducers.first:
            return self.decode(node["values"][versions(node)[0][1]], path)
        if rule is reducers.split:
            return self.share(node, path, 0, 1)
        found = [self.decode(each, path) for each in node["values"]]
        return ABSENT if self._ahead.targets.reads else rule([found[at] for _, at in versions(node)])

    def share(self, node: EachNode, path: str, rank: int, size: int) -> Any:
        """That rank's part of all the saved ranks' rows."""
        shares = reducers.share_of(reducers.parts_of(node)[1], rank, size) or [(node["values"][0], 0, 0)]
        found = [(self.decode(part, path), first, count) for part, first, count in shares]
        return ABSENT if self._ahead.targets.reads else reducers.split([each[at : at + n] for each, at, n in found])

    def find_class(self, node: Node, base: type, is_fit: Callable[[type], bool], live: Any = ABSENT) -> type | None:
        """A saved value's class. None if the program lacks it, unless that is an error."""
        key = (*node["class"], type(live), base, is_fit)
        if key not in self._classes:  # a search visits every class of the program
            try:
                self._classes[key] = values.find_class(node, live, base, is_fit)
            except UnsupportedError:
                if self.is_strict:
                    raise
                self._classes[key] = None
        return self._classes[key]
