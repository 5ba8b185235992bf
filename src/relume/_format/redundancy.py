"""The redundancy map: how one checkpoint's files are protected. It can be replaced without touching them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from relume._format import names
from relume._format.document import MAX_FILE_BYTES, FormatError, integer, row, seal, text, typed, unseal
from relume._format.sizes import sizes

MAX_COPIES = 16
MAX_MEMBERS = 32


class Scheme(NamedTuple):
    """A kind of redundancy: stripes of `data` cells get `parity` cells, and all is held `copies` times."""

    copies: int = 1
    data: int = 1
    parity: int = 0

    @property
    def members(self) -> int:
        return self.data + self.parity

    @property
    def width(self) -> int:
        """The nodes that it takes."""
        return self.copies * self.members

    @property
    def survives(self) -> int:
        """The nodes that may be lost, whichever they are."""
        return self.copies * (self.parity + 1) - 1

    def __str__(self) -> str:
        parts = [f"partner:{self.copies}"] if self.copies > 1 else []
        if self.parity:
            parts.append(f"xor:{self.members}" if self.parity == 1 else f"rs:{self.data}+{self.parity}")
        return "+".join(parts) or "none"


@dataclass(frozen=True)
class RedundancySet:
    """Files on `scheme.width` nodes that protect one another.

    Position `member * copies + lane`: the positions of a member are partners, and those of a lane
    share parity. A position may have no file of its own and still hold redundancy.
    """

    name: str
    scheme: Scheme
    cell_bytes: int
    files: tuple[tuple[str, int] | None, ...]
    """Each position's file and its size."""

    @property
    def file_names(self) -> list[str]:
        return [file[0] for file in self.files if file]

    def position_of(self, name: str) -> int:
        return next(position for position, file in enumerate(self.files) if file and file[0] == name)

    def dump(self) -> list[Any]:
        return [self.name, self.scheme, self.cell_bytes, self.files]

    @classmethod
    def parse(cls, value: Any) -> RedundancySet:
        name, numbers, cell_bytes, files = row(value, "a redundancy set", 4)
        copies, data, parity = row(numbers, "a scheme", 3)
        scheme = Scheme(
            integer(copies, "copies", 1, MAX_COPIES),
            integer(data, "data members", 1, MAX_MEMBERS),
            integer(parity, "parity members", 0, MAX_MEMBERS - data),
        )
        cell_bytes = integer(cell_bytes, "a cell's size", 64, sizes.max_cell_bytes)

        def member(file: Any) -> tuple[str, int] | None:
            if file is None:
                return None
            file_name, size_bytes = row(file, "a member", 2)
            most_bytes = min(2 * MAX_FILE_BYTES, cell_bytes << 26)
            return text(file_name, "a file name", names.DATA_FILE), integer(size_bytes, "a size", 0, most_bytes)

        members = tuple(map(member, row(files, "a redundancy set's files", scheme.width)))
        if cell_bytes % 64 or not any(members):
            raise FormatError("a redundancy set is malformed")
        return cls(text(name, "a redundancy set's name", names.PARITY_SET), scheme, cell_bytes, members)


def dump_map(checkpoint: str, sets: list[RedundancySet]) -> bytes:
    """A checkpoint's redundancy map as bytes. The format calls a map "guard", and its sets "communities"."""
    return seal("guard", {"checkpoint": checkpoint, "communities": [each.dump() for each in sets]})


def parse_map(data: bytes, name: str) -> list[RedundancySet]:
    """The reverse of `dump_map`."""
    fields = unseal("guard", data, name)
    if fields.get("checkpoint") != names.checkpoint_of(name):
        raise FormatError("it is the redundancy map of another checkpoint")
    return [RedundancySet.parse(each) for each in typed(fields.get("communities"), list, "its list of redundancy sets")]
