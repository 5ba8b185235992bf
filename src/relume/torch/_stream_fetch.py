"""Turning a reader's samples into batches, in the rank's own process or in workers."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils import data

from relume.torch._fetch import BatchFetcher, Task, stock_loader
from relume.torch._reader import Place, Progress, Reader, Reading
from relume.torch._seeding import derive_seed
from relume.torch._source import Source


@dataclass
class Item:
    """A batch, and where its reader stood after it."""

    worker: int
    place: Place
    batch: Any
    can_tell: bool
    """Whether the source has a state."""
    error: Any = None
    """What has kept it from being made."""
    took_s: float = 0.0
    has_same_mark: bool = False
    """Whether `place` has left out its mark, which is that of the item before."""

    def pin_memory(self) -> Item:
        self.batch = data._utils.pin_memory.pin_memory(self.batch)
        return self


@dataclass
class _End:
    """What a worker has changed in its copy of the source."""

    worker: int
    changes: dict[str, Any]


@dataclass
class _Items(data.IterableDataset[Any]):
    """A dataset of whole batches. After a resume, the workers that have had their turn let one go by."""

    source: Source
    reading: Reading
    progress: Progress
    collate: Callable[[Any], Any]
    is_batched: bool
    is_persistent: bool
    in_worker: bool = False

    @property
    def dataset(self) -> Any:
        return self.source.iterable

    def __iter__(self) -> Iterator[Item | _End | None]:
        info = data.get_worker_info() if self.in_worker else None
        worker = info.id if info else 0
        reading = self.reading
        if carried := self.progress.carried:
            reading = replace(reading, changes={**reading.changes, **carried[worker]})
            self.source.rewind(reading.changes)
            self.source.set_epoch(self.progress.number)
        reader = Reader(self.source, reading, self.progress.places[worker], worker if info else None)
        yield from [None] * (worker < self.progress.turn)
        mark, start_s = None, time.monotonic()
        for place, samples in reader:
            item = Item(worker, place, None, self.source.can_tell, took_s=time.monotonic() - start_s)
            if mark is not None and place.mark is mark:
                item.place, item.has_same_mark = place._replace(mark=None), True
            try:
                with reader.seeded("collate", place.given, self.reading.rank):
                    item.batch = self.collate(samples if self.is_batched else samples[0])
            except Exception:
                item.error = ExceptionWrapper(where="in the loader's collate_fn")
            yield item
            mark, start_s = place.mark, time.monotonic()
        if self.is_persistent:
            yield _End(worker, self.source.changes())


def of_dataset(loader: data.DataLoader[Any], source: Source, reading: Reading, progress: Progress) -> Iterator[Item]:
    """Each epoch has workers of its own. What persistent ones would have kept is handed on through `source`."""
    is_batched, is_persistent = loader.batch_sampler is not None, loader.persistent_workers and progress.workers > 0
    items = _Items(source, reading, progress, loader.collate_fn, is_batched, is_persistent)
    is_timed = progress.workers and not any(each.read for each in progress.places)  # reading again takes long
    stock = stock_loader(loader, items, progress.workers, timeout=loader.timeout if is_timed else 0)
    stock.generator.manual_seed(reading.key >> 65)
    ends = {}
    for each in filter(None, stock):
        if isinstance(each, _End):
            ends[each.worker] = each.changes
        else:
            yield each
    if ends:
        source.carried = [ends[worker] for worker in range(progress.workers)]


def of_sampler(fetcher: BatchFetcher, source: Source, reading: Reading, progress: Progress) -> Iterator[Item]:
    """The sampler is read here, some batches ahead of the workers."""
    ahead: deque[Item] = deque()
    failures: list[Exception] = []

    def tasks() -> Iterator[Task]:
        start_s = time.monotonic()
        try:
            for after, indices in Reader(source, reading, progress.places[0], None):
                ahead.append(Item(0, after, None, source.can_tell, took_s=time.monotonic() - start_s))
                yield derive_seed(reading.key, reading.rank, after.given), indices
                start_s = time.monotonic()
        except Exception as error:  # which is for after the batches before it
            failures.append(error)

    batches = fetcher.start(tasks(), derive_seed(reading.key, reading.rank))
    while True:
        try:
            batch, error = next(batches), None
        except StopIteration:
            break
        except Exception as failure:
            batch, error = None, failure
        item = ahead.popleft()
        item.batch, item.error = batch, error
        yield item
    if failures:
        raise failures[0]
