"""The epochs of a loader whose data can only be read in order: who reads what, and when all ranks have done."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch._utils import ExceptionWrapper

from relume._engine.events import say, warn
from relume._engine.runtime import Runtime
from relume._group import Group, Solo
from relume._text import count, some
from relume.errors import CheckpointError
from relume.torch._position import Position
from relume.torch._reader import Place, Progress, Reading
from relume.torch._seeding import derive_seed
from relume.torch._source import Source
from relume.torch._stream_fetch import Item

_WAY_OUT = "To drop the rest of that epoch, call loader.set_epoch(loader.epoch + 1) after the resume."
_TIMEOUT_S = 1800.0


class Stream:
    """A loader's source, and what it has found out about that."""

    def __init__(self, source: Source, batch_size: int, *, drop_last: bool, workers: int) -> None:
        self.source, self.batch_size, self.drop_last = source, batch_size, drop_last
        self.channel: Group | None = None
        self.read_s = 0.0
        """The time that its readers have taken in this epoch."""
        self.can_tell = True
        """Whether the source has a state, as far as is known."""
        self.deals_batches = False
        """Whether ranks that share it take whole batches in turn, and repeat one to fill the last step."""
        self.way_out = _WAY_OUT
        self._given_workers = self._workers = workers
        self.is_shared: bool | None = None
        self._number = source.epoch
        """The epoch that the source was last seen to have. If it has another now, the script sets it."""
        self._told: set[str] = set()

    def tell(self, kind: str, text: str, speak: Callable[[str], None] = say) -> None:
        """Once for each kind, and on the first rank."""
        if kind not in self._told and not (self.channel and self.channel.rank):
            self._told.add(kind)
            speak(text)

    def state(self, position: Position) -> dict[str, Any]:
        found: dict[str, Any] = {"workers": [self._given_workers, self._workers], "is_shared": self.is_shared}
        if position.stream is None:
            found |= {"changes": self.source.changes(), "carried": self.source.carried}
            return found | {"number": self.source.epoch, "seen": self._number}
        if not self.can_tell:
            each_s = self.read_s / len(position.stream.places) / position.offset
            self.tell(
                "cost",
                "the loader's data can't tell its position, so a resume reads the epoch again up to there. That takes "
                f"about {1000 * each_s:.2g} s for every 1,000 batches, which a state_dict would spare.",
            )
        return found | {"progress": position.stream.dump()}

    def restore(self, state: Mapping[str, Any], rank: int, ranks: int) -> Position:
        """The position to go on from."""
        saved, epoch, batches = state["stream"], state["epoch"], state["batch_index"]
        if state["ranks"] == ranks and saved["workers"][0] == self._given_workers:
            self._workers, self.is_shared = saved["workers"][1], saved["is_shared"]
        if "progress" not in saved:
            is_ours = state["ranks"] in (1, ranks) or saved["is_shared"]
            self._set(saved["changes"] if is_ours else {}, saved["number"])
            self.source.carried = saved["carried"] if is_ours else []
            self._number = saved["seen"]
            return Position(epoch)
        progress = Progress.of(saved["progress"])
        if progress.ranks != ranks and not (progress.is_shared or progress.ranks == 1):
            return self._start_over(epoch, batches, progress.ranks, ranks, rank)
        if saved["workers"][0] != self._given_workers and rank == 0:
            say(f"the loader keeps its {count(progress.workers, 'worker')} until the end of epoch {epoch}")
        self._set(progress.changes, progress.number)
        self.source.carried = list(progress.carried)
        return Position(epoch, batches, batches, stream=progress)

    def _set(self, changes: Mapping[str, Any], number: int | None) -> None:
        self.source.rewind(changes)
        if number is not None:
            self.source.set_epoch(number)
        self._number = self.source.epoch

    def _start_over(self, epoch: int, batches: int, before: int, ranks: int, rank: int) -> Position:
        if rank == 0:
            warn(
                f"The data gave each of {count(before, 'rank')} its own share, and what is left of those can't be "
                f"dealt to {ranks}. So epoch {epoch} starts over: {before * batches} of its batches come again, and "
                "none is left out."
            )
        self._set({}, None)
        return Position(epoch)

    def open(
        self, position: Position, seed: int, rank: int, ranks: int, fetch: Callable[[Reading, Progress], Iterator[Item]]
    ) -> StreamEpoch:
        """Collective."""
        channel, source, progress = self.channel or Solo(), self.source, position.stream
        key = derive_seed("stream", seed, position.epoch)

        def start(progress: Progress) -> Iterator[Item]:
            self._set(progress.changes, progress.number)
            stride = ranks if progress.is_shared else 1
            sizes = progress.chunk_size, self.batch_size, self.drop_last
            reading = Reading(
                key, position.epoch, *sizes, rank, stride, progress.changes, self.way_out, self.deals_batches
            )
            return fetch(reading, progress)

        def fresh(changes: Mapping[str, Any], number: int) -> Progress:
            chunk_size = self.batch_size * (ranks if self.is_shared else 1)
            places = (Place(),) * max(self._workers, 1)
            carried = source.carried if len(source.carried) == self._workers else []
            return Progress(ranks, bool(self.is_shared), chunk_size, self._workers, places, 0, changes, number, carried)

        if progress is None:
            own = source.epoch
            beginning = source.changes(), position.epoch if own is None or own == self._number else own
            self.read_s = 0.0
        else:
            beginning = progress.changes, progress.number
        items = None
        if self.is_shared is None and (progress is None or progress.ranks != ranks):
            items = self._find_out(start(fresh(*beginning)), channel)
        if progress is not None and progress.ranks != ranks and not (self.is_shared or ranks == 1):
            position = self._start_over(position.epoch, position.batch_index, progress.ranks, ranks, rank)
            return self.open(position, seed, rank, ranks, fetch)
        if progress is not None:
            items, progress = (
                None,
                replace(progress, ranks=ranks, is_shared=progress.is_shared or bool(self.is_shared)),
            )
        progress = progress or fresh(*beginning)
        return StreamEpoch(self, channel, position, progress, items or start(progress))

    def _find_out(self, items: Iterator[Item], channel: Group) -> Iterator[Item] | None:
        """Whether the source splits itself, by what it gives first. Returns the items, if they will do."""
        firsts = list(itertools.islice(items, max(self._workers, 1)))
        checksums = [each.place.first for each in firsts]
        is_copied = len(checksums) == self._workers > 1 and len(set(checksums)) == 1 and checksums[0] != 0
        everyone = channel.all_gather("first samples", [checksums[:1], is_copied])
        self.is_shared = channel.size > 1 and all(each[0] == checksums[:1] != [0] for each in everyone)
        if is_copied := all(each[1] for each in everyone):
            self._workers = 1
            self.tell("workers", "every worker of the loader gets the same samples from its dataset, so only one reads")
        if self.is_shared:
            self.tell("ranks", "every rank gets the same samples from the loader's data, so each keeps a share of them")
        return None if self.is_shared or is_copied else itertools.chain(firsts, items)

    def connect(self, make: Callable[[float], Group]) -> None:
        """Collective. Open a channel to the ranks that share the data, unless there is one."""
        if self.channel is None:
            self.channel = make(_TIMEOUT_S)
            weakref.finalize(self, self.channel.close)


class StreamEpoch:
    """The batches that are left of one epoch. It ends on all ranks as soon as one has none."""

    def __init__(
        self, stream: Stream, channel: Group, start: Position, progress: Progress, items: Iterator[Item]
    ) -> None:
        self._stream, self._channel, self.start, self._progress, self._items = stream, channel, start, progress, items
        self._next: list[Item] = []
        """The items of the next step: one, or one for each rank where whole batches are dealt."""
        self._batches, self._is_catching_up = start.offset, bool(start.offset)

    def has_next(self, position: Position) -> bool:
        """Collective."""
        if not self._next:
            wanted = self._channel.size if self._stream.deals_batches and self._progress.is_shared else 1
            with ExitStack() as stack:
                for job in list(Runtime.jobs.values()) if self._is_catching_up else ():
                    stack.enter_context(job.watchdog.paused())
                items, self._is_catching_up = list(itertools.islice(self._items, wanted)), False
                self._next = [] if self._stream.drop_last and len(items) < wanted else items
                self._agree(self._batches + 1)
        return bool(self._next)

    def _agree(self, number: int) -> None:
        channel = self._channel
        if channel.size == 1 or (self._progress.is_shared and number.bit_count() > 1):
            return
        everyone = channel.all_gather("batch", self._next[-1].place.checksum if self._next else None)
        if self._progress.is_shared and len(set(everyone)) > 1:
            raise CheckpointError(
                "The loader's data began alike on all ranks, and has come to differ, so it can't be shared out. If "
                'each rank has its own, pass group="self".'
            )
        if None in everyone and len(set(everyone)) > 1:
            short = [str(rank) for rank, each in enumerate(everyone) if each is None]
            self._next = []
            self._stream.tell(
                "uneven",
                f"The data of rank {some(short)} has run out after {number - 1} batches, so epoch {self.start.epoch} "
                "ends there on all ranks, and what the others had left is left out. Give each rank as many samples.",
                warn,
            )

    def take(self) -> Any:
        items, self._next, self._batches = self._next, [], self._batches + 1
        if not items:
            raise StopIteration
        places = list(self._progress.places)
        for each in items:
            mark = places[each.worker].mark if each.has_same_mark else each.place.mark
            places[each.worker] = each.place._replace(mark=mark)
            self._stream.read_s += each.took_s
        self._progress = replace(self._progress, places=tuple(places), turn=(items[-1].worker + 1) % len(places))
        item = items[self._channel.rank % len(items)]
        self._stream.can_tell = item.can_tell
        if isinstance(item.error, ExceptionWrapper):
            item.error.reraise()
        if item.error is not None:
            raise item.error
        return item.batch

    def after(self, position: Position) -> Position:
        return Position(position.epoch, self._batches, self._batches, stream=self._progress)

    def finish(self) -> None:
        self._items = iter(())

    why_empty = "the data of at least one rank has none."
