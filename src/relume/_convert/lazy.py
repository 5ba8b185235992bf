"""Tensors that stay in the source's files until the save streams them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from relume._plan.boxes import Box
from relume._storage import Bytes

Read: TypeAlias = Callable[[int, Bytes], None]
"""Fills a buffer from an offset into a block's bytes, in C order. Threads may call it at once."""


@dataclass(eq=False)
class LazyTensor:
    """A tensor's dtype and shape, and a way to read each of its blocks."""

    dtype: str
    item_bytes: int
    shape: Sequence[int]
    blocks: list[tuple[Box, Read]]

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.item_bytes
