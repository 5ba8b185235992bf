"""Where the cells of a redundancy set lie, and how a stripe is sealed and mended.

Files are cut into cells. In each row, every member of a lane gives `data` cells and holds `parity`
cells, each in a different stripe. A parity cell ends with the checksums of its stripe's data cells
and its own, so a stripe tells by itself which of its cells are erased.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from relume._format import names
from relume._format.container import CHECKSUM_BYTES, checksum
from relume._format.redundancy import RedundancySet, Scheme
from relume._format.sizes import sizes
from relume._redundancy import codes
from relume._storage import Bytes

_STRIPE_BYTES = 16 << 20


class Cell(NamedTuple):
    """A range of a data or parity file, and the position that holds it."""

    position: int
    name: str
    offset: int
    size_bytes: int
    """Less than a cell at the end of a file, where the rest counts as zeros."""


def cell_bytes_for(scheme: Scheme, largest_bytes: int) -> int:
    """Cells that cut the largest file evenly, and of which a whole stripe fits in memory."""
    most_bytes = min(sizes.max_cell_bytes, _STRIPE_BYTES // scheme.width) // 64 * 64
    rows = max(1, -(-largest_bytes // (scheme.data * most_bytes)))
    return max(64, -(-largest_bytes // (scheme.data * rows * 64)) * 64)


def parity_cell_bytes(redundancy_set: RedundancySet) -> int:
    """The size of a parity cell with its checksums."""
    return redundancy_set.cell_bytes + (redundancy_set.scheme.data + 1) * CHECKSUM_BYTES


def _parity_name(redundancy_set: RedundancySet, position: int) -> str:
    return f"{redundancy_set.name}-{position}.bin"


def parity_file(redundancy_set: RedundancySet, position: int) -> tuple[str, int] | None:
    """The name and size of the parity that a position computes."""
    scheme = redundancy_set.scheme
    largest = max(
        (file[1] for file in redundancy_set.files[position % scheme.copies :: scheme.copies] if file), default=0
    )
    rows = -(-largest // (scheme.data * redundancy_set.cell_bytes))
    size_bytes = rows * scheme.parity * parity_cell_bytes(redundancy_set)
    return (_parity_name(redundancy_set, position), size_bytes) if size_bytes else None


def holdings(redundancy_set: RedundancySet, position: int) -> Iterator[tuple[str, int, int]]:
    """What a position stores: each file's stored name, its size, and the position that it stems from."""
    copies = redundancy_set.scheme.copies
    first = position - position % copies
    for source in range(first, first + copies):
        for file in (redundancy_set.files[source], parity_file(redundancy_set, source)):
            if file:
                yield names.copy(file[0], (position - source) % copies), file[1], source


class Stripe:
    """Data cells on different nodes, and the parity cells that cover them."""

    def __init__(self, redundancy_set: RedundancySet, lane: int, row: int, number: int) -> None:
        self._set = redundancy_set
        self._lane, self._row, self._number = lane, row, number

    @classmethod
    def of_data(cls, redundancy_set: RedundancySet, position: int, cell: int) -> tuple[Stripe, int]:
        """The stripe that holds a cell of a position's file, and the cell's slot in it."""
        scheme = redundancy_set.scheme
        member, lane = divmod(position, scheme.copies)
        row, slot = divmod(cell, scheme.data)
        return cls(redundancy_set, lane, row, (member - scheme.parity - slot) % scheme.members), slot

    @classmethod
    def of_parity(cls, redundancy_set: RedundancySet, position: int, cell: int) -> tuple[Stripe, int]:
        """The stripe that a cell of a position's parity covers, and which of its parity cells that is."""
        scheme = redundancy_set.scheme
        member, lane = divmod(position, scheme.copies)
        row, number = divmod(cell, scheme.parity)
        return cls(redundancy_set, lane, row, (member - number) % scheme.members), number

    def cells(self) -> list[Cell]:
        """The data cells, then the parity cells."""
        redundancy_set, scheme = self._set, self._set.scheme
        cells = []
        for slot in range(scheme.members):
            position = (self._number + scheme.parity + slot) % scheme.members * scheme.copies + self._lane
            if slot < scheme.data:
                name, size_bytes = redundancy_set.files[position] or ("", 0)
                offset = (self._row * scheme.data + slot) * redundancy_set.cell_bytes
                cells.append(Cell(position, name, offset, min(max(size_bytes - offset, 0), redundancy_set.cell_bytes)))
            else:
                size_bytes = parity_cell_bytes(redundancy_set)
                offset = (self._row * scheme.parity + slot - scheme.data) * size_bytes
                cells.append(Cell(position, _parity_name(redundancy_set, position), offset, size_bytes))
        return cells

    def _padded(self, data: Bytes) -> Bytes:
        short = self._set.cell_bytes - len(data)
        return np.concatenate([data, np.zeros(short, np.uint8)]) if short else data

    def _own_checksum(self, number: int, cell: Bytes) -> bytes:
        # Seeded with its place, so that a swapped or misplaced cell does not pass.
        place = f"{self._set.name} {self._lane} {self._row} {self._number} {number}"
        return checksum(cell[:-CHECKSUM_BYTES].data, seed=xxhash.xxh3_64_intdigest(place.encode()))

    def seal(self, data: Sequence[Bytes], outs: Sequence[Bytes]) -> None:
        """Fill `outs` with the stripe's parity cells, checksums included."""
        size_bytes = self._set.cell_bytes
        codes.encode(self._set.scheme, [self._padded(cell) for cell in data], [out[:size_bytes] for out in outs])
        checksums = np.frombuffer(b"".join(checksum(cell.data) for cell in data), np.uint8)
        for number, out in enumerate(outs):
            out[size_bytes:-CHECKSUM_BYTES] = checksums
            out[-CHECKSUM_BYTES:] = np.frombuffer(self._own_checksum(number, out), np.uint8)

    def is_sealed(self, number: int, cell: Bytes) -> bool:
        """Whether parity cell `number` passes its own checksum."""
        return self._own_checksum(number, cell) == cell[-CHECKSUM_BYTES:].tobytes()

    def rebuild(self, found: Mapping[int, Iterable[Bytes]], slot: int) -> Bytes | None:
        """A data cell, from whatever copies of the stripe's cells were `found`, sound or not."""
        scheme, size_bytes = self._set.scheme, self._set.cell_bytes
        known: dict[int, Bytes] = {}
        checksums = b""
        for number in range(scheme.parity):
            for cell in found.get(scheme.data + number, ()):
                if self.is_sealed(number, cell):
                    known[scheme.data + number] = cell[:size_bytes]
                    checksums = cell[size_bytes:].tobytes()
        if not known:  # The cell itself may be sound, and the caller's checksum will tell.
            return next(iter(found.get(slot, ())), None)
        for at, place in enumerate(self.cells()[: scheme.data]):
            for cell in found.get(at, ()) if place.size_bytes else [np.empty(0, np.uint8)]:
                if checksum(cell.data) == checksums[at * CHECKSUM_BYTES : (at + 1) * CHECKSUM_BYTES]:
                    known[at] = self._padded(cell)
        if slot in known:
            return known[slot]
        if len(known) < scheme.data:
            return None
        out = np.empty(size_bytes, np.uint8)
        codes.decode(scheme, dict(sorted(known.items())[: scheme.data]), slot, out)
        return out


def can_rebuild(redundancy_set: RedundancySet, position: int, exists: Callable[[str], bool]) -> bool:
    """Whether a position's file could be rebuilt if the files that exist are sound."""
    scheme = redundancy_set.scheme
    size_bytes = (redundancy_set.files[position] or ("", 0))[1]
    for cell in range(min(scheme.data, -(-size_bytes // redundancy_set.cell_bytes))):
        stripe, _ = Stripe.of_data(redundancy_set, position, cell)
        if sum(not each.size_bytes or exists(each.name) for each in stripe.cells()) < scheme.data:
            return False
    return scheme.parity > 0
