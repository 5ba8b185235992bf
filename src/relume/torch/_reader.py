"""Reading a source so that it can be read again from any batch, and proving that it has been.

A source is read in chunks, each under seeds of its own, and a running checksum covers what it has given. Every few
chunks it is asked for its state. A resume goes back to a state that is a little older than its position, and reads on.
If the checksum comes out the same, it stands where it did. If not, that state was not exact, and it reads it all again.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from relume._engine.events import say
from relume.errors import MismatchError
from relume.torch._seeding import derive_seed, forked_generators, seed_generators
from relume.torch._source import Source

_CHUNKS_BETWEEN_STATES, _CHUNKS_TO_PROVE = 4, 2
_MAX_DEPTH, _MAX_ITEMS, _MAX_BYTES = 4, 32, 1024
_PROGRESS_S = 10.0


class Mark(NamedTuple):
    """A state of the source, and how far it had been read then."""

    read: int
    checksum: int
    state: Any


class Place(NamedTuple):
    """How far one reader has come. It counts the source's samples, those that go to other ranks included."""

    given: int = 0
    read: int = 0
    checksum: int = 0
    first: int = 0
    """The checksum after the first chunk."""
    mark: Mark | None = None


@dataclass(frozen=True)
class Progress:
    """How far one rank has come in an epoch."""

    ranks: int
    is_shared: bool
    """Whether every rank reads the same samples, and keeps its share. Otherwise the source gives each its own."""
    chunk_size: int
    workers: int
    places: tuple[Place, ...]
    """One for each worker, or for the rank's own process."""
    turn: int
    """The worker whose batch is next."""
    changes: Mapping[str, Any]
    """The source's, at the start of the epoch."""
    number: int
    """What its `set_epoch` was given."""
    carried: Sequence[Mapping[str, Any]] = ()
    """What each persistent worker has changed in its copy in earlier epochs."""

    def dump(self) -> dict[str, Any]:
        return vars(self) | {"places": [[*each[:4], each.mark and list(each.mark)] for each in self.places]}

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Progress:
        places = (Place._make([*each[:4], each[4] and Mark(*each[4])]) for each in saved["places"])
        return cls(**{**saved, "places": tuple(places)})


@dataclass(frozen=True)
class Reading:
    """How one epoch is read on one rank."""

    key: int
    epoch: int
    chunk_size: int
    batch_size: int
    drop_last: bool
    rank: int
    stride: int
    """The number of ranks if each has the whole source and keeps its share, and else 1."""
    changes: Mapping[str, Any]
    """The source's at the start of the epoch."""
    way_out: str
    """What to do if the source does not repeat itself."""
    deals_batches: bool
    """Whether the share is taken later, from whole batches."""


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """Some bytes that tell a sample from another."""
    if isinstance(value, (int, float, str, np.generic)):
        yield repr(value)[:_MAX_BYTES].encode(errors="replace")
    elif isinstance(value, (bytes, bytearray)):
        yield value[:_MAX_BYTES] + value[-_MAX_BYTES:]
    elif isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not value.is_nested:
            flat = value.detach().reshape(-1)
            yield repr(flat[:: len(flat) // _MAX_ITEMS + 1].tolist()).encode()
    elif isinstance(value, np.ndarray):
        yield repr(value.flat[:: value.size // _MAX_ITEMS + 1].tolist()).encode() * (not value.dtype.hasobject)
    elif depth >= _MAX_DEPTH or value is None:
        return
    elif isinstance(value, (list, tuple, range)):
        for each in value[:: len(value) // _MAX_ITEMS + 1]:
            yield from _parts(each, depth + 1)
    elif isinstance(value, Mapping):
        yield from _parts([value[name] for name in sorted(itertools.islice(value, 1024), key=repr)], depth)
    elif hasattr(value, "__array_interface__"):  # an image
        yield from _parts(np.asarray(value), depth)
    else:
        yield from _parts(
            {name: each for name, each in getattr(value, "__dict__", {}).items() if name[0] != "_"}, depth
        )


class Reader:
    """One worker's pass over a source, from a place on."""

    def __init__(self, source: Source, reading: Reading, place: Place, worker: int | None) -> None:
        """`worker` is None in the rank's own process."""
        self._source, self._reading, self._place, self._worker = source, reading, place, worker
        self._samples: Iterator[Any] = iter(())
        self._buffer: list[Any] = []
        self._marks: deque[Mark] = deque()
        self._read = self._checksum = self._first = 0
        self._is_over = False

    def seeded(self, *parts: int | str) -> AbstractContextManager[None]:
        seed = derive_seed(self._reading.key, self._worker or 0, *parts)
        if self._worker is None:
            return forked_generators(seed)
        seed_generators(seed)  # nobody else draws there
        return nullcontext()

    def _open(self, mark: Mark | None) -> None:
        self._read, self._checksum = mark[:2] if mark else (0, 0)
        self._buffer, self._marks, self._is_over = [], deque(filter(None, [mark])), False
        with self.seeded("open"):
            self._samples = self._source.open(self._reading.key, mark and mark.state)

    def _read_chunk(self) -> None:
        reading = self._reading
        number = self._read // reading.chunk_size
        is_due = number % _CHUNKS_BETWEEN_STATES == 0 and self._read > (self._marks[-1].read if self._marks else 0)
        if is_due and (state := self._source.state()) is not None:
            self._marks.append(Mark(self._read, self._checksum, state))
        # All ranks start alike, since a source may shuffle before it takes its rank's share.
        with self.seeded(number, reading.rank if number and reading.stride == 1 else 0):
            chunk = list(itertools.islice(self._samples, reading.chunk_size))
        if data := b"".join(part for sample in chunk for part in _parts(sample, 0)):
            self._checksum = xxhash.xxh3_64_intdigest(data, self._checksum) >> 1
        self._first = self._first if number else self._checksum
        self._read, self._is_over = self._read + len(chunk), len(chunk) < reading.chunk_size
        self._buffer += chunk

    def _catch_up(self, mark: Mark | None) -> str | None:
        """Read up to the place. Returns how the source differs from what it was, if it does."""
        place, tell_s = self._place, 0.0
        is_speaker = not (mark or self._worker or self._reading.rank)
        self._open(mark)
        self._first = place.first
        while self._read < place.read and not self._is_over:
            if is_speaker and time.monotonic() > tell_s:
                say(f"reading epoch {self._reading.epoch} again: at sample {self._read} of {place.read}")
                tell_s = time.monotonic() + _PROGRESS_S
            self._read_chunk()
            del self._buffer[: max(len(self._buffer) - max(self._read - place.given, 0), 0)]
            self._latest_mark(min(self._read, place.given))
            if self._first != place.first:
                return "starts with other samples than it did"
        if self._read < place.read:
            return f"ends after {self._read} of the {place.read} samples that it gave"
        return None if self._checksum == place.checksum else "gives other samples than it did"

    def _resume(self) -> None:
        if self._place.mark is not None:
            try:
                if self._catch_up(self._place.mark) is None:
                    return
            except Exception as error:  # if the source itself is at fault, that will come again
                say(f"the data can't go on from its own state: {error!r}")
            self._source.rewind(self._reading.changes)
        if how := self._catch_up(None):
            raise MismatchError(
                f"Epoch {self._reading.epoch} of the data {how} before the save. Make each epoch repeatable: draw from "
                f"the global generators, which the loader seeds, or from fixed seeds. {self._reading.way_out}"
            )

    def _latest_mark(self, given: int) -> Mark | None:
        last = given - _CHUNKS_TO_PROVE * self._reading.chunk_size
        while len(self._marks) > 1 and self._marks[1].read <= last:
            self._marks.popleft()
        return self._marks[0] if self._marks and self._marks[0].read <= last else None

    def __iter__(self) -> Iterator[tuple[Place, list[Any]]]:
        """This rank's samples for each batch, with the place after it."""
        reading, given = self._reading, self._place.given
        self._resume()
        stride = 1 if reading.deals_batches else reading.stride
        size = reading.batch_size * stride
        while True:
            while len(self._buffer) < size and not self._is_over:
                self._read_chunk()
            samples, self._buffer = self._buffer[:size], self._buffer[size:]
            if len(samples) < (size if reading.drop_last else stride):
                return
            given += len(samples)
            place = Place(given, self._read, self._checksum, self._first, self._latest_mark(given))
            yield place, samples[reading.rank % stride :: stride]
