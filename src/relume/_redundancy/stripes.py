"""Where the cells of a redundancy set lie, and how a stripe is sealed and mended.

Files are cut into cells. In each row, every member of a lane gives `data` cells and holds `parity`
cells, each in a different stripe. A parity cell ends with the checksums of its stripe's data cells
and its own, so a stripe tells by itself which of its cells are erased. XOR is by NumPy, Reed-Solomon by ISA-L.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import xxhash

from relume._format import names
from relume._format.container import CHECKSUM_BYTES, checksum
from relume._format.redundancy import RedundancySet, Scheme
from relume._format.sizes import sizes
from relume._storage import Bytes
from relume.errors import _missing_extra

_STRIPE_BYTES = 16 << 20
# pyeclib copies what it is given, and is several times faster while that stays in the cache.
_SEGMENT_BYTES = 64 << 10
_creating = threading.Lock()


def require_reed_solomon() -> Any:
    """pyeclib's driver class, or an error that names the extra to install."""
    try:
        from pyeclib.ec_iface import ECDriver
    except ImportError as error:
        raise _missing_extra("rs", "Reed-Solomon redundancy") from error
    return ECDriver


@lru_cache(maxsize=None)  # noqa: UP033 - a driver must not be destroyed while another thread uses one
def _driver(data: int, parity: int) -> Any:
    with _creating:
        # Unlike ISA-L's Vandermonde matrix, its Cauchy matrix decodes from any `data` survivors.
        return require_reed_solomon()(k=data, m=parity, ec_type="isa_l_rs_cauchy")


@lru_cache(maxsize=16)
def _fragment_heads(data: int, parity: int, size_bytes: int) -> list[bytes]:
    """pyeclib wants a head on each fragment. It depends on sizes alone, so we don't store it."""
    return [fragment[:-size_bytes] for fragment in _driver(data, parity).encode(bytes(data * size_bytes))]


def _xor(cells: Sequence[Bytes], out: Bytes) -> None:
    words = [cell.view(np.uint64) for cell in cells]
    total = out.view(np.uint64)
    np.bitwise_xor(words[0], words[1] if len(words) > 1 else np.uint64(0), out=total)
    for more in words[2:]:
        np.bitwise_xor(total, more, out=total)


def compute_parity(scheme: Scheme, cells: Sequence[Bytes], outs: Sequence[Bytes]) -> None:
    """Compute the parity cells of a stripe of equally long data cells."""
    if scheme.parity == 1:
        _xor(cells, outs[0])
        return
    driver = _driver(scheme.data, scheme.parity)
    sources, targets = [cell.data for cell in cells], [out.data for out in outs]
    for start in range(0, len(outs[0]), _SEGMENT_BYTES):
        end = min(start + _SEGMENT_BYTES, len(outs[0]))
        fragments = driver.encode(b"".join([source[start:end] for source in sources]))
        for target, fragment in zip(targets, fragments[scheme.data :], strict=True):
            target[start:end] = memoryview(fragment)[start - end :]


def _recover(scheme: Scheme, known: Mapping[int, Bytes], slot: int, out: Bytes) -> None:
    """Compute data cell `slot` from `scheme.data` other cells, by slot; parity slots follow data slots."""
    if scheme.parity == 1:
        _xor(list(known.values()), out)
        return
    driver = _driver(scheme.data, scheme.parity)
    for start in range(0, len(out), _SEGMENT_BYTES):
        part = out[start : start + _SEGMENT_BYTES]
        heads = _fragment_heads(scheme.data, scheme.parity, len(part))
        fragments = [heads[at] + cell[start : start + len(part)].tobytes() for at, cell in known.items()]
        part[:] = np.frombuffer(driver.decode(fragments), np.uint8, len(part), slot * len(part))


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


def parity_file(redundancy_set: RedundancySet, position: int) -> tuple[str, int] | None:
    """The name and size of the parity that a position computes."""
    scheme = redundancy_set.scheme
    largest = max(
        (file[1] for file in redundancy_set.files[position % scheme.copies :: scheme.copies] if file), default=0
    )
    rows = -(-largest // (scheme.data * redundancy_set.cell_bytes))
    size_bytes = rows * scheme.parity * parity_cell_bytes(redundancy_set)
    return (names.parity(redundancy_set.name, position), size_bytes) if size_bytes else None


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
                cells.append(Cell(position, names.parity(redundancy_set.name, position), offset, size_bytes))
        return cells

    def _padded(self, data: Bytes) -> Bytes:
        short = self._set.cell_bytes - len(data)
        return np.concatenate([data, np.zeros(short, np.uint8)]) if short else data

    def _own_checksum(self, number: int, cell: Bytes) -> bytes:
        # Seeded with its address, so that a swapped or misplaced cell does not pass.
        address = f"{self._set.name} {self._lane} {self._row} {self._number} {number}"
        return checksum(cell[:-CHECKSUM_BYTES].data, seed=xxhash.xxh3_64_intdigest(address.encode()))

    def seal(self, data: Sequence[Bytes], outs: Sequence[Bytes]) -> None:
        """Fill `outs` with the stripe's parity cells, checksums included."""
        size_bytes = self._set.cell_bytes
        compute_parity(self._set.scheme, [self._padded(cell) for cell in data], [out[:size_bytes] for out in outs])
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
        for at, wanted in enumerate(self.cells()[: scheme.data]):
            for cell in found.get(at, ()) if wanted.size_bytes else [np.empty(0, np.uint8)]:
                if checksum(cell.data) == checksums[at * CHECKSUM_BYTES : (at + 1) * CHECKSUM_BYTES]:
                    known[at] = self._padded(cell)
        if slot in known:
            return known[slot]
        if len(known) < scheme.data:
            return None
        out = np.empty(size_bytes, np.uint8)
        _recover(scheme, dict(sorted(known.items())[: scheme.data]), slot, out)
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
