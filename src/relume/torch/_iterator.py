"""One loop over a loader: it hands out the batches, and moves the loader's position past each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

from relume.errors import CheckpointError, _OptionError
from relume.torch._fetch import BatchFetcher
from relume.torch._position import EpochSplit, Position, Skips
from relume.torch._stream import StreamEpoch


@dataclass
class Loop:
    """One loop over the loader. Only the latest may move its position."""

    start: Position
    endless: bool
    first: bool  # no other iterator has run since the position was set
    batches: int = 0
    stay: bool = False  # set_epoch has asked for this epoch since


@dataclass(frozen=True)
class EpochBatches:
    """The batches that are left of one epoch."""

    batches: Iterator[Any]
    split: EpochSplit
    digest: str | None
    dataset_length: int | None

    def has_next(self, position: Position) -> bool:
        return bool(self.split.step_size(position.offset))

    def take(self) -> Any:
        return next(self.batches)

    def finish(self) -> None:
        next(self.batches, None)  # lets torch stop its workers

    @property
    def why_empty(self) -> str:
        return (
            f"an epoch of {self.split.size} samples fills no batch of {self.split.batch_size} on {self.split.ranks} "
            "rank(s). Lower batch_size or set drop_last=False."
        )

    def after(self, position: Position) -> Position:
        offset = position.offset + self.split.step_size(position.offset)
        return replace(
            position,
            offset=offset,
            batch_index=position.batch_index + 1,
            digest=self.digest,
            size=self.split.size,
            is_spent=not self.split.step_size(offset),
            known_length=self.dataset_length,
        )


class Loader(Protocol):
    """What an iterator needs of its `DataLoader`."""

    _position: Position
    _loop: Loop | None
    _moves: int
    _fetcher: BatchFetcher | None
    _skips: Skips

    @property
    def epoch(self) -> int: ...
    def __len__(self) -> int: ...
    def _start_loop(self, endless: bool) -> Loop: ...
    def _open(self) -> EpochBatches | StreamEpoch: ...


class BatchIterator:
    """An iterator over the batches at the loader's position. Nothing happens before the first `next`."""

    def __init__(self, loader: Loader, endless: bool) -> None:
        self._loader = loader
        self._endless = endless
        self._loop: Loop | None = None
        self._moves = -1
        self._batches: EpochBatches | StreamEpoch | None = None
        self._past_failure: Position | None = None
        self._finished = False

    def __iter__(self) -> BatchIterator:
        return self

    def __len__(self) -> int:
        if self._endless:
            raise TypeError("cycle() has no length, since it never ends. For an epoch's, use len(loader).")
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        while True:
            offset, batch = self._next()
            if not self._loader._skips.drop(self._loader.epoch, offset, self._loader._position.offset):
                return batch

    def is_spent(self) -> bool:
        """Whether the batch that it has just given is its epoch's last. In a stream that is collective."""
        return self._batches is not None and not self._batches.has_next(self._loader._position)

    def _next(self) -> tuple[int, Any]:
        """A batch, with the offset at which it starts."""
        if self._finished:
            raise StopIteration
        loader = self._loader
        if self._loop is None or self._moves != loader._moves:
            self._batches = self._past_failure = None
            self._loop, self._moves = loader._start_loop(self._endless), loader._moves
        elif self._loop is not loader._loop:
            self._batches = None
            raise CheckpointError(
                "Another loop has used this loader since this one's last batch, and a loader has a single "
                "position. Make a second loader for the other loop."
            )
        if self._past_failure is not None:  # the program caught the error: skip that batch, as torch does
            loader._position, self._past_failure = self._past_failure, None
        rest = self._find_batch()
        try:
            batch = rest.take()
        except BaseException as error:
            # The position stays, so a save on the way out loses no batch. The workers may be dead.
            self._batches = loader._fetcher = None
            if isinstance(error, Exception):
                self._past_failure = rest.after(loader._position)
            if isinstance(error, StopIteration):
                raise RuntimeError(
                    "The dataset or collate_fn raised StopIteration, which would pass for the end of the epoch. "
                    "Have it raise another error."
                ) from error
            raise
        offset, loader._position = loader._position.offset, rest.after(loader._position)
        self._loop.batches += 1
        self._loop.stay = False
        return offset, batch

    def _find_batch(self) -> EpochBatches | StreamEpoch:
        """An epoch's rest that has a batch left. Ends the epoch if there is none."""
        loader = self._loader
        while True:
            rest, self._batches = self._batches or loader._open(), None
            if rest.has_next(loader._position):
                self._batches = rest
                return rest
            rest.finish()
            if self._endless and not loader._position.offset:
                raise _OptionError(f"cycle() has no batch to give: {rest.why_empty}")
            loader._position = Position(loader.epoch + 1)
            if not self._endless:
                self._finished = True
                raise StopIteration
