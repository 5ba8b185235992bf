"""How far a loader has come, and what becomes of that when its dataset has another length."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from relume.torch._order import OrderFactory
from relume.torch._split import EpochSplit


@dataclass(frozen=True)
class Position:
    """How far the loader has come; the same on all ranks."""

    epoch: int = 0
    offset: int = 0  # items of the epoch's order that all ranks together have been given
    batch_index: int = 0
    digest: str | None = None  # of that order
    size: int | None = None  # of that order; a state of format 1 has none
    is_spent: bool = False  # the epoch's last batch has been handed out
    known_length: int | None = None  # of the dataset that this position fits

    @classmethod
    def saved_in(cls, state: Mapping[str, Any]) -> Position:
        """The position in a loader's state. One of format 1 lacks some of the fields."""
        saved = {field.name: state[field.name] for field in fields(cls) if field.name in state}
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
