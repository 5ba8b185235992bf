"""The batches that the guard has a loader leave out."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from relume._format.strikes import Place
from relume.torch._order import EpochOrder
from relume.torch._split import EpochSplit


@dataclass(frozen=True)
class Skips:
    """Stretches of the epochs' orders. They are no part of the loader's state, so a rollback keeps them."""

    stretches: Sequence[tuple[Place, Place]] = ()
    substitutes: bool = False
    """Whether other samples take their place, so that the epoch keeps its number of batches."""

    def _cover(self, epoch: int, start: int, end: int) -> bool:
        return any((epoch, start) < last and (epoch, end) > first for first, last in self.stretches)

    def drop(self, epoch: int, start: int, end: int) -> bool:
        """Whether the batch between these offsets is to be left out."""
        return bool(self.stretches) and not self.substitutes and self._cover(epoch, start, end)

    def applied(self, order: EpochOrder, epoch: int) -> EpochOrder:
        """The order with its substitutes, which come from half an epoch away."""
        if not self.substitutes or not self._cover(epoch, 0, order.size):
            return order

        def substitute(place: int) -> int:
            others = ((place + order.size // 2 + turn) % order.size for turn in range(order.size))
            sound = (each for each in others if not self._cover(epoch, each, each + 1))
            return next(sound, place) if self._cover(epoch, place, place + 1) else place

        return replace(order, take=lambda places: order.take([*map(substitute, places)]))


def own_items(order: EpochOrder, split: EpochSplit, offset: int, end: int) -> Iterator[Any]:
    """This rank's indices into the dataset, between two offsets."""
    while offset < end and (size := split.step_size(offset)):
        for item in order.take([*split.places(offset)]):
            for index in item if isinstance(item, list) else [item]:
                yield int(index) if isinstance(index, numbers.Integral) else str(index)
        offset += size
