"""Questions about a whole array, answered by the rank that its key hashes to.

No rank ever sees the whole job's layout: each sends out what it knows of its own arrays, and gets
about as much back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from zlib import crc32

from relume._format.manifest import Piece
from relume._plan.boxes import BoxIndex, intersect, tiling_fault

Entry = Sequence[Any]
"""A row that starts with an array's key and owner."""


def route(entries: Iterable[Entry], ranks: int) -> dict[int, list[Entry]]:
    """The entries for each rank, by the hash of their keys."""
    messages: defaultdict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        messages[crc32(entry[0].encode()) % ranks].append(entry)
    return messages


def layout_faults(messages: Mapping[int, Sequence[Entry]]) -> list[str]:
    """Check claims of (key, owner, dtype, shape, boxes to be written), by sender."""
    arrays: dict[tuple[str, int], tuple[int, str, Any, list[Any]]] = {}
    faults: dict[str, str] = {}
    for rank, claims in messages.items():
        for key, owner, dtype, shape, boxes in claims:
            first = arrays.get((key, owner))
            if first is None:
                arrays[key, owner] = rank, dtype, shape, list(boxes)
            elif first[1] == dtype and first[2] == shape:
                first[3].extend(boxes)
            elif key not in faults:
                faults[key] = (
                    f"the ranks disagree on its global shape or dtype: rank {first[0]} has "
                    f"{first[1]}{list(first[2])}, rank {rank} has {dtype}{list(shape)}"
                )
    for (key, _), (_, _, shape, boxes) in arrays.items():
        if key not in faults and (fault := tiling_fault(shape, boxes)):
            faults[key] = fault
    return [f"{key}: {fault}" for key, fault in faults.items()]


class Pieces:
    """Saved pieces, for look-up by box."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._arrays: defaultdict[tuple[str, int], list[Piece]] = defaultdict(list)
        self._indexes: dict[tuple[str, int], BoxIndex] = {}
        for piece in pieces:
            self._arrays[piece.key, piece.owner].append(piece)

    def exactly(self, key: str, owner: int, offset: list[int], shape: Sequence[int]) -> Piece | None:
        """The array's only piece here, if it is that very box."""
        pieces = self._arrays.get((key, owner), ())
        return pieces[0] if len(pieces) == 1 and pieces[0].offset == offset and pieces[0].shape == [*shape] else None

    def overlapping(self, key: str, owner: int, offset: Sequence[int], shape: Sequence[int]) -> list[Piece]:
        """The array's pieces here that overlap that box."""
        pieces = self._arrays.get((key, owner), [])
        if len(pieces) > 8 and shape:
            if (key, owner) not in self._indexes:
                self._indexes[key, owner] = BoxIndex([(piece.offset, piece.shape) for piece in pieces])
            pieces = [pieces[number] for number in self._indexes[key, owner].near((offset, shape))]
        return [piece for piece in pieces if intersect((piece.offset, piece.shape), (offset, shape))]

    def answer(self, messages: Mapping[int, Sequence[Entry]]) -> dict[int, list[Any]]:
        """For questions of (key, owner, offset, shape, number), by sender: (number, pieces)."""
        return {
            rank: [(number, self.overlapping(key, owner, at, shape)) for key, owner, at, shape, number in asked]
            for rank, asked in messages.items()
        }
