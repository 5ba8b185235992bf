"""Arrays that hold a Shard's ids and are restored apart from it, which would leave its rows under other numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from relume._state import registry
from relume._state.arrays import Ids
from relume._state.nodes import UnsupportedError
from relume._state.restore_plan import resolved
from relume._state.targets import ArrayRead, WantedRows
from relume.errors import MismatchError


class IdCopy(NamedTuple):
    """An array whose live value is the ids of some rows."""

    path: str
    value: Any
    """What it is restored to."""
    shard_path: str
    rows: WantedRows
    is_same_memory: bool


def _numbers(array: Any, rows: WantedRows) -> np.ndarray | None:
    with suppress(UnsupportedError):
        if (info := registry.describe(array)) and len(info.shape) == len(info.blocks) == 1 and "int" in info.dtype:
            return Ids(info.blocks[0][1], info.dtype).numbers(rows.total)
    return None


def _holds(array: Any, rows: WantedRows) -> bool:
    return (numbers := _numbers(array, rows)) is not None and np.array_equal(numbers, rows.numbers())


def find(vectors: Sequence[tuple[str, Any, Any]], reads: Iterable[ArrayRead]) -> list[IdCopy]:
    """Before a restore. `vectors` has the path, the live value and the next value of each array of whole numbers."""
    return [
        IdCopy(
            path, value, read.key, rows, (info := registry.describe(live)) is not None and info.identity == rows.source
        )
        for read in reads
        if (rows := read.rows)
        for path, live, value in vectors
        if _holds(live, rows)
    ]


def check(copies: Iterable[IdCopy]) -> list[str]:
    """After the restore. Returns warnings, for copies that may have been equal by chance."""
    warnings = []
    for each in copies:
        if _holds(resolved(each.value), each.rows):
            continue
        text = (
            f"{each.path} held the ids of the Shard {each.shard_path}, and is restored to other numbers, while the "
            "Shard's rows follow the ids that it was given. Give the Shard its ids before resume(), and leave "
            f"{each.path} out of the state, or pass skip=[{each.path!r}]."
        )
        if each.is_same_memory:
            raise MismatchError(text)
        warnings.append(text)
    return warnings
