"""How the rest of an epoch is dealt to the ranks."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class EpochSplit:
    """One rank's part in an epoch of `size` items.

    Every step takes the next items of the epoch's order, so a single offset says what all ranks
    have seen, however many ranks there were.
    """

    size: int
    rank: int
    ranks: int
    batch_size: int
    drop_multiple: int  # the end of the epoch is cut so that what is left is a multiple of this
    deals_runs: bool = False  # each rank gets neighbouring items, so that the gathered batches are in order

    def __len__(self) -> int:
        return self.steps_left(0)

    def steps_left(self, offset: int) -> int:
        """How many batches each rank gets from `offset` on."""
        return -(-self._left(offset) // (self.ranks * self.batch_size))

    def step_size(self, offset: int) -> int:
        """How many items all ranks together take at `offset`; 0 at the end of the epoch."""
        left, full = self._left(offset), self.ranks * self.batch_size
        if self.batch_size > 1 and full < left < full + self.ranks:
            return left - self.ranks  # leave an item for each rank, so that none is repeated
        return min(left, full)

    def places(self, offset: int) -> range:
        """This rank's places in the order, for the step at `offset`."""
        if self.deals_runs and self.step_size(offset) == self.ranks * self.batch_size:
            return range(offset + self.rank * self.batch_size, offset + (self.rank + 1) * self.batch_size)
        own = range(offset + self.rank, offset + self.step_size(offset), self.ranks)
        wrapped = (offset + self.rank) % self.size
        return own or range(wrapped, wrapped + 1)

    def _left(self, offset: int) -> int:
        left = max(self.size - offset, 0)
        return left - left % self.drop_multiple
