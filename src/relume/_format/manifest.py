"""A rank's manifest: the tree of its objects, and where its pieces of their arrays lie."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, repeat
from math import prod
from operator import mod, mul
from typing import Any, NamedTuple

from relume._format import names
from relume._format.container import DataFile
from relume._format.document import FormatError, dumps, integer, parse, row, text, typed

_ID_DTYPE = re.compile("u?int(8|16|32|64)|>[iu][248]")
MAX_AXES = 32
MAX_DEPTH = 100
MAX_ARRAY_BYTES = 1 << 56
ALL_RANKS = -1
"""The owner of a `Shard`. Any other array's owner is the lowest of the ranks that jointly hold it."""
IDS = "(ids)/"
"""What the key of an array of ids starts with."""


class RowsById(NamedTuple):
    """A rank's part of an array that is split by ids. Both are pieces with that rank as their owner."""

    ids_key: str
    dtype: str
    """Of the ids."""
    length: int
    shape: list[int]
    """Of the whole array."""


class Piece(NamedTuple):
    """A box of an array, and where it lies, in C order."""

    key: str
    owner: int
    offset: list[int]
    shape: list[int]
    item_bytes: int
    file: str
    position: int


_as_piece = partial(tuple.__new__, Piece)  # `Piece._make`, with no call into Python


@dataclass(frozen=True)
class Manifest:
    """What one rank has saved."""

    trees: dict[str, Any]
    """One tree a tracked name. Its arrays are referred to by key."""
    pieces: list[Piece]
    held: dict[str, list[list[list[int]]]]
    """The boxes, as [offset, shape], that this rank held of each array that it did not hold whole."""
    spread: list[str]
    """Names whose state is complete only with that of the other ranks."""
    by_ids: dict[str, RowsById]


def dump_manifest(
    trees: dict[str, Any], pieces: str, held: dict[str, Any], spread: list[str], by_ids: dict[str, RowsById]
) -> bytes:
    """`pieces` is JSON already: for each file label, (key, owner, offset, shape, item size) in the file's order."""
    layout = f'"held":{dumps(held)},"spread":{dumps(spread)}' + (f',"by_ids":{dumps(by_ids)}' if by_ids else "")
    return f'{{"skeletons":{dumps(trees)},"pieces":{pieces},{layout}}}'.encode()


def check_extent(*extents: Any) -> None:
    """Refuse shapes or offsets that are out of range."""
    if {*map(type, extents)} - {list} or max(map(len, extents), default=0) > MAX_AXES:
        raise FormatError(f"a shape or offset is not a list of at most {MAX_AXES} numbers")
    if (lengths := [*chain.from_iterable(extents)]) and (
        {*map(type, lengths)} != {int} or min(lengths) < 0 or max(lengths) > MAX_ARRAY_BYTES
    ):
        raise FormatError("a shape or offset is out of range")


def parse_manifest(data: bytes, files: Sequence[DataFile]) -> Manifest:
    """A rank's manifest, checked against its files."""
    fields = parse(data)
    by_label = {names.label(file.name): file for file in files}
    pieces: list[Piece] = []
    for label, listed in typed(fields.get("pieces"), dict, "pieces").items():
        file = by_label.get(label)
        if file is None:
            raise FormatError("it has pieces in a file that the record does not name")
        # All at once, which takes a third of the time for many small pieces.
        if {*map(type, typed(listed, list, "pieces"))} - {list} or {*map(len, listed)} - {5}:
            raise FormatError("a piece is not a list of 5")
        keys, owners, offsets, shapes, widths = zip(*listed, strict=True) if listed else [()] * 5
        check_extent(*offsets, *shapes)
        if {*map(type, keys)} - {str} or {*map(type, owners)} - {int} or [*map(len, offsets)] != [*map(len, shapes)]:
            raise FormatError("a piece is malformed")
        if {*map(type, widths)} - {int} or min(widths, default=1) < 1:
            raise FormatError("a piece is misaligned")
        *positions, position = accumulate(map(mul, map(prod, shapes), widths), initial=file.header_bytes)
        words = {width: min(width & -width, 8) for width in set(widths)}
        if any(map(mod, positions, map(words.__getitem__, widths))):
            raise FormatError("a piece is misaligned")
        pieces += map(_as_piece, zip(keys, owners, offsets, shapes, widths, repeat(file.name), positions))
        if position != file.body_bytes - file.manifest_bytes:
            raise FormatError(f"its pieces do not fill {file.name}")
    held = typed(fields.get("held"), dict, "held")
    boxes = (box for each in held.values() for box in typed(each, list, "held"))
    check_extent(*(extent for box in boxes for extent in row(box, "a block", 2)))
    spread = [typed(name, str, "a name") for name in typed(fields.get("spread"), list, "spread")]
    listed, stored_bytes = typed(fields.get("by_ids", {}), dict, "by_ids"), sum(file.size_bytes for file in files)
    by_ids = {key: _parse_rows(each, stored_bytes) for key, each in listed.items()}
    return Manifest(typed(fields.get("skeletons"), dict, "skeletons"), pieces, held, spread, by_ids)


def _parse_rows(value: Any, stored_bytes: int) -> RowsById:
    key, dtype, length, shape = row(value, "rows by id", 4)
    check_extent(shape)
    if not shape:
        raise FormatError("an array with ids has no rows")
    length = integer(length, "the number of ids", 0, stored_bytes)
    return RowsById(
        typed(key, str, "a key"), text(dtype, "the ids' dtype", _ID_DTYPE) if length else "int64", length, shape
    )
