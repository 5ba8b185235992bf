"""Sending rows to their homes. Each rank is the home of an equal range of ids, so none has to know them all."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relume._format.sizes import sizes
from relume._group import Group


def as_rows(data: np.ndarray, row_bytes: int) -> np.ndarray:
    """Bytes as one item for each row, which NumPy moves the quickest."""
    return data.view(f"u{row_bytes}" if row_bytes in (1, 2, 4, 8) else f"V{row_bytes}")


class Homes:
    """The ids up to `total`, cut into one equal range for each rank."""

    def __init__(self, group: Group, total: int) -> None:
        self._group = group
        self._width = max(-(-total // group.size), 1)
        self.first = min(group.rank * self._width, total)
        self.count = min(self._width, total - self.first)

    def trips(self, ids: np.ndarray, row_bytes: int) -> Iterator[Trip]:
        """Collective. Takes these ids to their homes, a bounded number at a time."""
        group = self._group
        # All ranks may send to one home at once.
        length = max(min(sizes.trip_bytes, 32 * sizes.trip_bytes // group.size) // (row_bytes + 8), 1)
        for start in range(0, max(group.all_gather("rows", len(ids))), length):
            part = ids[start : start + length]
            if group.size == 1:
                yield Trip(group, slice(start, start + len(part)), None, [len(part)], [len(part)], part)
                continue
            homes = (part // self._width).astype(np.min_scalar_type(group.size))
            order, counts = np.argsort(homes, kind="stable"), np.bincount(homes, minlength=group.size).tolist()
            arrived, arrived_counts = group.exchange("rows", part.take(order), counts)
            yield Trip(group, slice(start, start + len(part)), order, counts, arrived_counts, arrived - self.first)


class Trip(NamedTuple):
    """Some of a rank's ids on their way. Its methods are collective."""

    group: Group
    rows: slice
    """Which of them."""
    order: np.ndarray | None
    counts: list[int]
    arrived_counts: list[int]
    arrived: np.ndarray
    """The ids that have come to this rank, as indices into its range."""

    def there(self, values: np.ndarray) -> np.ndarray:
        """Give a value for each of `rows`, and get one for each of `arrived`."""
        if self.order is None:
            return values
        return self.group.exchange("rows", values.take(self.order), self.counts, self.arrived_counts)[0]

    def back(self, values: np.ndarray) -> np.ndarray:
        """The reverse of `there`."""
        if self.order is None:
            return values
        answers = self.group.exchange("rows", values, self.arrived_counts, self.counts)[0]
        in_order = np.empty_like(answers)
        in_order[self.order] = answers
        return in_order

    def senders(self) -> np.ndarray:
        """The rank of each of `arrived`."""
        return np.repeat(np.arange(self.group.size), self.arrived_counts)
