"""A saved value on its own, with its shards joined and no live object to go by."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from relume._format.document import FormatError
from relume._format.manifest import MAX_DEPTH
from relume._state import reducers, registry, values
from relume._state.arrays import check_array
from relume._state.nodes import ABSENT, ArrayNode, EachNode, Node, UnsupportedError, join
from relume._state.targets import Layout, Targets
from relume._state.tracked import Tracked
from relume._state.tree import arrays_in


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

    def __init__(self, ahead: ReadAhead, rules: reducers.Reducers, problems: list[Problem], *, is_strict: bool) -> None:
        """A reader need not have the program's classes. A restore `is_strict` about them."""
        self.is_strict = is_strict
        self._ahead, self._rules, self._problems = ahead, rules, problems
        self._classes: dict[tuple[Any, ...], type | None] = {}
        self._depth = 0

    def decode(self, node: Node, path: str) -> Any:
        """`ABSENT` until the node's arrays have been read."""
        for array in arrays_in(node, skip=("gradient", "buffers", "engine")):
            self._ahead.array(array, path)
        return ABSENT if self._ahead.targets.reads else self.value(node, path)

    def value(self, node: Node, path: str) -> Any:
        """For a node whose arrays have been read."""
        if type(node) not in (dict, list):
            return node
        node = {"type": "list", "items": node} if type(node) is list else node
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH + 8:
                raise FormatError("its values are nested too deeply")
            if node["type"] == "array":
                return self._ahead.array(node, path)
            if node["type"] in ("stateful", "graded"):
                return self.value(node["state" if node["type"] == "stateful" else "value"], path)
            return (
                self.settled(node, path)
                if node["type"] == "each"
                else registry.handler_for(node).decode(self, node, path)
            )
        except UnsupportedError as error:
            self._problems.append(Problem(path, str(error)))
            return ABSENT
        finally:
            self._depth -= 1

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
        key = (*node["class"], type(live), base)
        if key not in self._classes:  # a search visits every class of the program
            try:
                self._classes[key] = values.find_class(node, live, base, is_fit)
            except UnsupportedError:
                if self.is_strict:
                    raise
                self._classes[key] = None
        return self._classes[key]
