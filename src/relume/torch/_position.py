"""Offsets in an epoch's order: which are this rank's, how far the loader has come, and which the guard skips."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from relume._format.notes import Cursor
from relume.torch._order import EpochOrder, OrderFactory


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
    fills_steps: bool = False  # the epoch's first items fill its last step, so that all batches have one size

    def __len__(self) -> int:
        return self.steps_left(0)

    def steps_left(self, offset: int) -> int:
        """How many batches each rank gets from `offset` on."""
        return -(-self._left(offset) // (self.ranks * self.batch_size))

    def step_size(self, offset: int) -> int:
        """How many items all ranks together take at `offset`; 0 at the end of the epoch."""
        left, full = self._left(offset), self.ranks * self.batch_size
        if self.batch_size > 1 and not self.fills_steps and full < left < full + self.ranks:
            return left - self.ranks  # leave an item for each rank, so that none is repeated
        return min(left, full)

    def own_offsets(self, offset: int) -> Sequence[int]:
        """This rank's offsets in the order, for the step at `offset`."""
        if self.fills_steps and self.ranks > 1:
            return [(offset + self.rank * self.batch_size + at) % self.size for at in range(self.batch_size)]
        if self.deals_runs and self.step_size(offset) == self.ranks * self.batch_size:
            return range(offset + self.rank * self.batch_size, offset + (self.rank + 1) * self.batch_size)
        own = range(offset + self.rank, offset + self.step_size(offset), self.ranks)
        wrapped = (offset + self.rank) % self.size
        return own or range(wrapped, wrapped + 1)

    def _left(self, offset: int) -> int:
        left = max(self.size - offset, 0)
        return left - left % self.drop_multiple


@dataclass(frozen=True)
class Position:
    """A loader's position in its data; the same on all ranks."""

    epoch: int = 0
    offset: int = 0  # items of the epoch's order that all ranks together have been given
    batch_index: int = 0
    digest: str | None = None  # of that order
    size: int | None = None  # of that order; a state of format 1 has none
    is_spent: bool = False  # the epoch's last batch has been handed out
    known_length: int | None = None  # of the dataset that this position fits
    stream: Any = None  # the `Progress` in data that is only read in order, where `offset` counts batches

    @classmethod
    def saved_in(cls, state: Mapping[str, Any]) -> Position:
        """The position in a loader's state. One of format 1 lacks some of the fields."""
        saved = {field.name: state[field.name] for field in fields(cls) if field.name in state.keys() - {"stream"}}
        if saved.get("known_length") is None and state["offset"]:
            saved["known_length"] = state["dataset_length"]
        return cls(**saved)


def fit_to_length(
    position: Position, length: int | None, source: OrderFactory, seed: int, split: Callable[[int], EpochSplit]
) -> tuple[Position, str | None]:
    """Where to go on in a dataset of `length` samples, and what to tell the user about it."""
    before = position.known_length
    if not position.offset or before is None or length is None or length == before:
        return position, None
    order = source.order(seed, position.epoch, before if position.size is None else position.size)
    is_same_order = order.digest == position.digest
    is_spent = position.is_spent
    if position.size is None and (is_same_order or len(source) == length):
        # A sampler that lists the whole dataset now is taken to have done so then.
        is_spent = not split(order.size if is_same_order else before).step_size(position.offset)
    if is_spent:  # cut off at the offset, so that no layout finds a batch in it
        return replace(position, size=position.offset, is_spent=True, known_length=length), None
    change = f"The dataset had {before} samples in the middle of epoch {position.epoch}, and has {length} now."
    if length > before and is_same_order:
        outcome = "That epoch goes on with the samples that it had left, and the new ones come in from the next."
        return replace(position, size=order.size, known_length=length), f"{change} {outcome}"
    why = "Some that it had left may be gone" if length < before else "The sampler gives another order for it"
    return Position(position.epoch), f"{change} {why}, so that epoch starts over on the dataset as it is now."


@dataclass(frozen=True)
class Skips:
    """The stretches that the guard has a loader leave out. They are not in its state, so a rollback keeps them."""

    stretches: Sequence[tuple[Cursor, Cursor]] = ()
    substitutes: bool = False
    """Whether other samples stand in for them, so that the epoch keeps its number of batches."""

    def _cover(self, epoch: int, start: int, end: int) -> bool:
        return any((epoch, start) < last and (epoch, end) > first for first, last in self.stretches)

    def drop(self, epoch: int, start: int, end: int) -> bool:
        """Whether the batch between these offsets is to be left out."""
        return bool(self.stretches) and not self.substitutes and self._cover(epoch, start, end)

    def applied(self, order: EpochOrder, epoch: int) -> EpochOrder:
        """The order with its substitutes, which come from half an epoch away."""
        if not self.substitutes or not self._cover(epoch, 0, order.size):
            return order

        def substitute(at: int) -> int:
            others = ((at + order.size // 2 + turn) % order.size for turn in range(order.size))
            sound = (each for each in others if not self._cover(epoch, each, each + 1))
            return next(sound, at) if self._cover(epoch, at, at + 1) else at

        return replace(order, take=lambda offsets: order.take([*map(substitute, offsets)]))


def own_items(order: EpochOrder, split: EpochSplit, offset: int, end: int) -> Iterator[Any]:
    """This rank's indices into the dataset, between two offsets."""
    while offset < end and (size := split.step_size(offset)):
        for item in order.take([*split.own_offsets(offset)]):
            for index in item if isinstance(item, list) else [item]:
                yield int(index) if isinstance(index, numbers.Integral) else str(index)
        offset += size
