"""What one rank has to save: trees, and the arrays that they refer to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from relume._format.manifest import RowsById
from relume._plan.boxes import my_rows
from relume._state.memory import Memory
from relume._state.nodes import ArrayNode, Node
from relume._state.steady import Steady


class Array:
    """One array of a snapshot, however many names it has."""

    __slots__ = ("blocks", "held", "holders", "ids", "is_frozen", "key", "name", "nodes", "owner", "steady", "turn")

    def __init__(self, key: str, name: str, blocks: list[tuple[list[int], Memory]], node: ArrayNode) -> None:
        self.key = key
        self.name = name
        self.blocks = blocks
        """What this rank is to write: at first all that it holds, in live memory."""
        self.held: list[Any] | None = None
        """If it is sharded: the offset and shape of each block that this rank holds."""
        self.ids: Array | None = None
        """If it is rows by their global numbers: those."""
        self.nodes = [node]
        self.owner: int | None = None
        """Which of the job's arrays of this key it is; None while it counts as this rank's own."""
        self.holders: Sequence[int] = ()
        """The ranks that have the same bits by contract."""
        self.turn: tuple[int, int, Hashable] | None = None
        """If replicated: this rank's place among the holders, their number, and which arrays it is dealt with."""
        self.is_frozen = False
        self.steady: Steady | None = None


Block = tuple[Array, list[int], Memory]
"""A box of an array that this rank writes: its offset, and its memory."""


class Snapshot:
    """A tree for each tracked name, and the arrays in them."""

    def __init__(self) -> None:
        self.trees: dict[str, Node] = {}
        self.arrays: list[Array] = []
        self.spread: list[str] = []

    def held(self) -> dict[str, Any]:
        return {array.key: array.held for array in self.arrays if array.held is not None}

    def by_ids(self) -> dict[str, RowsById]:
        found = ((array, array.ids) for array in self.arrays if array.ids is not None)
        return {
            array.key: RowsById(ids.key, ids.nodes[0]["dtype"], ids.nodes[0]["shape"][0], array.nodes[0]["shape"])
            for array, ids in found
        }

    def pieces(self) -> list[Block]:
        """All that this rank is to write."""
        return [
            (array, offset, memory) for array in self.arrays for offset, memory in array.blocks if memory.size_bytes
        ]


def take_shares(arrays: Iterable[Array]) -> None:
    """Cut replicated arrays down to the share that this rank writes."""
    sets: defaultdict[Any, list[Array]] = defaultdict(list)
    for array in arrays:
        if array.turn is not None and array.turn[1] > 1:
            # By mesh too, so that copies on a smaller mesh are cut alike, whatever else their ranks hold.
            sets[array.turn, array.name, len(array.nodes[0].get("axes", ()))].append(array)
    for ((turn, holders, _), *_), members in sets.items():
        members.sort(key=lambda array: array.key)
        blocks = [(array, offset, memory) for array in members for offset, memory in array.blocks]
        sizes = [(memory.shape[0] if memory.shape else 1, memory.size_bytes) for _, _, memory in blocks]
        for array in members:
            array.blocks = []
        for (array, offset, memory), (first, last) in zip(blocks, my_rows(sizes, turn, holders), strict=True):
            if first < last and not memory.shape:
                array.blocks.append((offset, memory))
            elif first < last:
                rest = memory.shape[1:]
                part = memory.part(([first, *[0] * len(rest)], [last - first, *rest]))
                array.blocks.append(([offset[0] + first, *offset[1:]], part))
