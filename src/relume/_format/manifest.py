"""A rank's manifest: the tree of its objects, and where its pieces of their arrays lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from relume._format import names
from relume._format.container import DataFile
from relume._format.document import FormatError, dumps, parse, row, typed

MAX_AXES = 32
MAX_DEPTH = 100
MAX_ARRAY_BYTES = 1 << 56
ALL_RANKS = -1
"""The owner of a `Shard`. Any other array's owner is the lowest of the ranks that jointly hold it."""


class Piece(NamedTuple):
    """A box of an array, and where it lies, in C order."""

    key: str
    owner: int
    offset: list[int]
    shape: list[int]
    item_bytes: int
    file: str
    position: int


@dataclass(frozen=True)
class Manifest:
    """What one rank has saved."""

    trees: dict[str, Any]
    """One tree a tracked name. Its arrays are referred to by key."""
    pieces: list[Piece]
    held: dict[str, list[list[list[int]]]]
    """The blocks, as [offset, shape], that this rank held of each array that it did not hold whole."""
    spread: list[str]
    """Names whose state is complete only with that of the other ranks."""


def dump_manifest(
    trees: dict[str, Any], pieces: dict[str, list[Any]], held: dict[str, Any], spread: list[str]
) -> bytes:
    """`pieces` lists, for each file label, (key, owner, offset, shape, item size) in the file's order."""
    return dumps({"skeletons": trees, "pieces": pieces, "held": held, "spread": spread}).encode()


def check_extent(value: Any) -> None:
    """Refuse a shape or offset that is out of range."""
    if type(value) is not list or len(value) > MAX_AXES:
        raise FormatError(f"a shape or offset is not a list of at most {MAX_AXES} numbers")
    for length in value:
        if type(length) is not int or not 0 <= length <= MAX_ARRAY_BYTES:
            raise FormatError("a shape or offset is out of range")


def parse_manifest(data: bytes, files: Sequence[DataFile]) -> Manifest:
    """A rank's manifest, checked against its files."""
    fields = parse(data)
    by_label = {names.label(file.name): file for file in files}
    pieces = []
    for label, listed in typed(fields.get("pieces"), dict, "pieces").items():
        file = by_label.get(label)
        if file is None:
            raise FormatError("it has pieces in a file that the record does not name")
        position = file.header_bytes
        for piece in typed(listed, list, "pieces"):
            key, owner, offset, shape, item_bytes = row(piece, "a piece", 5)
            check_extent(offset)
            check_extent(shape)
            if type(key) is not str or type(owner) is not int or len(offset) != len(shape):
                raise FormatError("a piece is malformed")
            if type(item_bytes) is not int or item_bytes < 1 or position % min(item_bytes & -item_bytes, 8):
                raise FormatError("a piece is misaligned")
            pieces.append(Piece(key, owner, offset, shape, item_bytes, file.name, position))
            position += prod(shape) * item_bytes
        if position != file.body_bytes - file.manifest_bytes:
            raise FormatError(f"its pieces do not fill {file.name}")
    held = typed(fields.get("held"), dict, "held")
    for blocks in held.values():
        for block in typed(blocks, list, "held"):
            for extent in row(block, "a block", 2):
                check_extent(extent)
    spread = [typed(name, str, "a name") for name in typed(fields.get("spread"), list, "spread")]
    return Manifest(typed(fields.get("skeletons"), dict, "skeletons"), pieces, held, spread)
