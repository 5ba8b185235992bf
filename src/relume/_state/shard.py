"""The one way to say that an array is part of a larger one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from relume.errors import _OptionError


class Shard:
    """This rank's part of a global array or tensor: a block at an `offset`, or the rows with these `ids`.

        slab = Shard(local, offset=(first_row, 0), shape=(total_rows, width))
        cells = Shard(values, ids=global_numbers, shape=(total_cells, 3))
        ckpt.track(slab=slab, cells=cells)

    Blocks must cover `shape` exactly once. Rows may come in any order, and must cover it at least once; a row that
    several ranks hold, such as a ghost, must be equal on all of them. A part may be empty.

    On resume, each rank's `local` is filled with the part that it names then, on any number of ranks.
    `local` and `ids` may be changed or rebound: they are read anew at each save.
    """

    __module__ = "relume"
    ids: Any = None

    def __init__(
        self, local: Any, *, offset: Sequence[int] | None = None, ids: Any = None, shape: Sequence[int]
    ) -> None:
        if (offset is None) == (ids is None):
            raise _OptionError("Shard: give either offset= for a block, or ids= for rows by their global numbers")
        self.local = local
        self.shape = _extent(shape, "shape")
        self.offset: Any = None if offset is None else _extent(offset, "offset")
        self.ids = _id_array(ids)
        if local is not None and (fault := _misfit(self)):
            raise _OptionError(f"Shard: {fault}")

    def _like(self, local: Any, shape: Sequence[int] | None = None) -> Shard:
        """Another array that is split in the same way. With a `shape`, it has only the rows in common."""
        offset = self.offset if shape is None or self.offset is None else (self.offset[0], 0)[: len(shape)]
        return Shard(local, offset=offset, ids=self.ids, shape=self.shape if shape is None else shape)

    def __repr__(self) -> str:
        place = f"offset={self.offset}" if self.ids is None else f"ids=<{len(self.ids)}>"
        return f"Shard(<{list(getattr(self.local, 'shape', ()))}>, {place}, shape={self.shape})"


def _extent(value: Any, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, value if hasattr(value, "__len__") else (value,)))
    except TypeError:
        raise _OptionError(f"Shard: {name} must be whole numbers, one for each axis, not {value!r}") from None


def _id_array(ids: Any) -> Any:
    """An array or a tensor stays the program's own, so that a change of it is seen."""
    if ids is None or hasattr(ids, "is_cpu"):
        return ids
    array = np.asarray(ids)
    return array if array.size else array.astype(np.int64)


def _misfit(shard: Shard) -> str | None:
    block = getattr(shard.local, "shape", None)
    if block is None:
        return f"its local block must be a NumPy array or a tensor, not {type(shard.local).__name__}"
    if shard.ids is not None:
        return _misfit_of_rows(tuple(block), _id_array(shard.ids), shard.shape)
    if not len(block) == len(shard.offset) == len(shard.shape):
        return f"block {tuple(block)}, offset {shard.offset} and shape {shard.shape} differ in their number of axes"
    for length, start, full in zip(block, shard.offset, shard.shape, strict=True):
        # Splits by ceiling division put the last, empty blocks past the end.
        if start < 0 or full < 0 or (start + length > full and 0 not in block):
            return f"block {tuple(block)} at offset {shard.offset} does not lie inside shape {shard.shape}"
    return None


def _misfit_of_rows(block: tuple[int, ...], ids: Any, shape: Sequence[int]) -> str | None:
    is_whole = ids.dtype.kind in "iu" if isinstance(ids, np.ndarray) else "int" in str(ids.dtype)
    if len(ids.shape) != 1 or not (is_whole or not len(ids)):
        return f"ids must be whole numbers, one for each row, not {ids.dtype}{list(ids.shape)}"
    if not shape or min(shape) < 0 or block[:1] != (len(ids),) or (len(ids) and block[1:] != tuple(shape[1:])):
        return f"with {len(ids)} ids and shape {shape}, its rows must have shape {(len(ids), *shape[1:])}, not {block}"
    return None
