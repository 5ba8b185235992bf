"""A DataLoader that resumes mid-epoch, on any number of ranks."""

from __future__ import annotations

import math
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from types import FrameType
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch.utils import data

from relume._format.notes import Cursor
from relume._group.gloo import GlooGroup
from relume.errors import CheckpointWarning, MismatchError, _OptionError
from relume.torch import _schedule
from relume.torch._fetch import OUT_OF_ORDER, BatchFetcher, list_tasks
from relume.torch._iterator import BatchIterator, EpochBatches, Loop
from relume.torch._likeness import Likeness
from relume.torch._order import EpochOrder, OrderFactory, UnlistedError
from relume.torch._position import EpochSplit, Position, Skips, fit_to_length, own_items
from relume.torch._prepared import Prepared
from relume.torch._script_seed import ScriptSeed, has_peers
from relume.torch._seeding import derive_seed
from relume.torch._source import Source
from relume.torch._stream import Stream, StreamEpoch
from relume.torch._stream_fetch import of_dataset, of_sampler

_Sample = TypeVar("_Sample", covariant=True)

_STATE_VERSION = 1
STREAM = "stream"
_OWN_ARGUMENTS = ("self", "__class__", "seed", "group")
START_OVER = "To start the data over, leave the loader out with resume(skip=[its name])."


class DataLoader(data.DataLoader[_Sample]):
    """torch's `DataLoader`, split over ranks and resumable at any batch.

        loader = relume.torch.DataLoader(dataset, batch_size=32, shuffle=True, num_workers=4)
        ckpt.track(model=model, data=loader)
        step = ckpt.resume()
        for epoch in range(loader.epoch, 10):
            for batch in loader:
                train(batch)
                step += 1
                ckpt.step(step)

    `seed` decides the order and the random augmentation, and must be the same on all ranks. By default
    it is what rank 0 gave to `generator` or to `torch.manual_seed`. `group` holds the ranks that share
    the data: a `ProcessGroup`, `"self"` for no split, or `None` for the default group if there is one.
    The other arguments are torch's.
    """

    def __init__(
        self,
        dataset: data.Dataset[_Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        group: dist.ProcessGroup | Literal["self"] | None = None,
    ) -> None:
        if not in_order:
            raise _OptionError(OUT_OF_ORDER)
        if not (group is None or group == "self" or isinstance(group, dist.ProcessGroup)):
            raise _OptionError(f'group must be a ProcessGroup that this rank is in, "self" or None, not {group!r}.')
        super().__init__(**{name: value for name, value in dict(locals()).items() if name not in _OWN_ARGUMENTS})
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        self.seed = None if seed is None else _whole_number("seed", seed)
        self.group = group

        batches: Any = self.batch_sampler
        self._whole_batches = batches is not None and type(batches) is not data.BatchSampler
        if batches is None or self._whole_batches:
            self._source = OrderFactory(self.sampler if batches is None else batches)
            self._batch_size, self._drop_last = 1, getattr(batches, "drop_last", False) is True
        else:
            self._source = OrderFactory(batches.sampler)
            self._batch_size, self._drop_last = batches.batch_size, batches.drop_last
        self._is_iterable = isinstance(dataset, data.IterableDataset)
        is_stock = self._source.is_stock and not self._is_iterable
        self._readable = None if is_stock else Source(dataset if self._is_iterable else self._source.sampler)
        self._stream: Stream | None = None  # if the data can only be read in order
        if self._is_iterable or not isinstance(self._source.sampler, Sized) or self._source.splits_itself:
            self._read_in_order()
        self._script_seed = ScriptSeed()
        self._likeness: Likeness | None = None
        self._is_compared = is_stock or self._stream is not None
        self._compare_samplers(may_wait=False)
        self._has_batch_seed = self._source.distributed and self.seed is None
        if self._has_batch_seed:  # as in torch, that sampler's seed decides the order alone
            self.seed = self._source.sampler.seed

        self._position = Position()
        self._loop: Loop | None = None
        self._moves = 0  # how often the position was set from outside
        self._order: tuple[int, EpochOrder] | None = None  # with its epoch
        self._fetcher: BatchFetcher | None = None  # kept only for its persistent workers
        self._skips = Skips()
        self._warned = False
        self._deals_runs = self._fills_steps = self._has_drawn = False
        self._prepared: Prepared | None = None
        self._askers: list[tuple[FrameType, int]] | None = []  # for its length, until it is prepared or read

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare_data_loader` asks this first, and that is the only sign that it has been called."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "prepare_data_loader" and self._prepared is None:
            accelerator = caller.f_locals["self"]
            self._prepared = Prepared(accelerator, caller.f_locals.get("device_placement"))
            self._fills_steps = accelerator.even_batches
            if accelerator.split_batches:
                self._split_batches(accelerator.num_processes)
        return self._prepared is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    def _split_batches(self, ranks: int) -> None:
        if self._batch_size % ranks:
            raise _OptionError(f"With split_batches=True, the loader's batch_size must be a multiple of {ranks}.")
        self._batch_size //= ranks
        if self._stream is not None:
            self._stream.batch_size = self._batch_size

    def _compare_samplers(self, *, may_wait: bool = True) -> None:
        """One that the script has given each rank its own indices must not be dealt out again."""
        if self._is_compared or self.group == "self" or not has_peers():
            return
        ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        self._likeness = self._likeness or Likeness(self._script_seed.site, ranks, self._source.checksum)
        if may_wait:
            self._source.is_per_rank, self._is_compared = not self._likeness.is_alike(), True
            if self._source.is_per_rank and not self._position.offset:
                self._read_in_order()

    def _read_in_order(self) -> Stream:
        if self._stream is None and self._readable is not None:
            workers, drop_last = self.num_workers * self._is_iterable, self._drop_last and not self._whole_batches
            self._stream = Stream(self._readable, self._batch_size, drop_last=drop_last, workers=workers)
        if self._stream is None:
            raise MismatchError(f"The loader's data was a stream, and is read by index now. {START_OVER}")
        return self._stream

    @property
    def epoch(self) -> int:
        """The epoch under way, from 0.

            for epoch in range(loader.epoch, 10):  # after a resume, only those that are left
                for batch in loader:
                    train(batch)

        It goes up when a loop over the loader runs out.
        """
        return self._position.epoch

    @property
    def batch_index(self) -> int:
        """How many batches of this epoch have been handed out: the index of the next one.

            for index, batch in enumerate(loader, loader.batch_index):
                print(f"batch {index} of {len(loader)}")

        A resume restores it, so such a count goes on where it was.
        """
        return self._position.batch_index

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop run `epoch`: the rest of it if it is under way, or else all of it.

            loader.set_epoch(loader.epoch + 1)  # after a `break`, to drop the rest of this epoch

        A loop that runs out needs no such call, since the loader counts its epochs by itself.
        """
        epoch = _whole_number("epoch", epoch)
        if epoch < 0:
            raise _OptionError(f"epoch must be 0 or more, not {epoch}.")
        if epoch != self.epoch:
            self._move(Position(epoch))
        elif self._loop is not None:
            self._loop.stay = True

    def cycle(self) -> Iterator[Any]:
        """Batches without end, epoch after epoch.

            batches = loader.cycle()
            for step in ckpt.steps(100_000):
                train(next(batches))

        It may be made before or after a resume.
        """
        return self._iterate(endless=True)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """The batches that are left of the epoch under way."""
        return self._iterate(endless=False)

    def _iterate(self, *, endless: bool) -> Iterator[Any]:
        batches = BatchIterator(self, endless)
        if self._prepared is None:
            return batches
        is_filled = self._fills_steps and self._stream is None and not (self._drop_last or self._whole_batches)
        remainder = len(self._source) % (self._batch_size * self._rank_and_ranks()[1]) if is_filled else -1
        return self._prepared.batches(batches, batches.is_spent, remainder)

    def __len__(self) -> int:
        """The number of batches that each rank gets in a whole epoch."""
        if self._askers is not None and self._prepared is None and (asker := _schedule.asker()):
            self._askers += [asker] * (asker not in self._askers)
        self._compare_samplers()
        if self._stream is None:
            return len(self._split(len(self._source)))
        ranks = 1 if self._source.splits_itself else self._rank_and_ranks()[1]
        batches = len(self._stream.source.iterable) // ranks / self._batch_size
        return math.floor(batches) if self._stream.drop_last else math.ceil(batches)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out; in a stream, each rank has its own.

            state = loader.state_dict()

        A `Checkpointer` that tracks the loader calls this and `load_state_dict` by itself.
        """
        position, (epoch, order) = self._position, self._order or (None, None)
        if self._stream is not None:
            return self._stream_state(self._stream, position)
        is_under_way = epoch == position.epoch and position.offset and not position.is_spent
        changes = self._source.changes(order if is_under_way else None)
        seeds = {"seed": self._seed()} | ({"batch_seed": self._default_seed()} if self._has_batch_seed else {})
        place = {name: each for name, each in vars(position).items() if name != "stream"}
        return {"version": _STATE_VERSION, **self._identity(), **seeds, **place, **changes}

    def _stream_state(self, stream: Stream, position: Position) -> dict[str, Any]:
        state = {"version": _STATE_VERSION, "order": STREAM, "seed": self._seed(), "ranks": self._rank_and_ranks()[1]}
        return state | {"epoch": position.epoch, "batch_index": position.batch_index, "stream": stream.state(position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave, with its seed, on any number of ranks and samples.

            loader.load_state_dict(state)
            batch = next(loader.cycle())  # the one after the last that was handed out

        Live iterators follow. A state with another kind of order raises `MismatchError`.
        """
        self._relume_check(state)
        self.seed, self._has_batch_seed = state["seed"], "batch_seed" in state
        self._script_seed.keep(state.get("batch_seed", self.seed))
        if state["order"] == STREAM:
            self._move(self._read_in_order().restore(state, *self._rank_and_ranks()))
            return
        self._stream = None  # the run has listed this sampler so far
        self._move(Position.saved_in(state))
        if "weights" in state or self._has_drawn:  # a rollback undoes what the run has done to them
            self._source.take_weights(state.get("weights"))
        if "drawn" in state and state["dataset_length"] == self._length():
            self._order = self.epoch, EpochOrder.of(state["drawn"])
        if not hasattr(self.dataset, "load_state_dict"):  # else its own restore may be yet to come
            self._fit_dataset()

    def _relume_settings(self) -> dict[str, Any]:
        """Asked at a first resume, when the script has set everything up. Nothing in its state is a setting."""
        self._compare_samplers(may_wait=False)
        if not self._has_drawn:
            self._source.note_start()
        if self.seed is None or self._has_batch_seed:
            self._default_seed(may_wait=False)  # the ranks meet after this, so none will have to wait for rank 0
        return {}

    def _relume_check(self, state: Mapping[str, Any]) -> None:
        """Raises what `load_state_dict` would, and changes nothing."""
        if isinstance(state, Mapping) and state.get("order") == STREAM and self._readable is not None:
            return
        if (
            self._is_iterable
            or not isinstance(self._source.sampler, Sized)
            or (isinstance(state, Mapping) and "stream" in state)
        ):
            raise MismatchError(
                f"The loader's data was a stream and is read by index now, or the reverse. {START_OVER}"
            )
        identity = self._identity()
        counts, sizes = ("epoch", "offset", "batch_index"), ("dataset_length", "size", "known_length")
        if not (
            isinstance(state, Mapping)
            and state.get("version") == _STATE_VERSION
            and all(name in state for name in (*identity, "digest"))
            and type(state.get("seed")) is type(state.get("batch_seed", 0)) is int
            and all(type(state.get(name)) is int and state[name] >= 0 for name in counts)
            and all(state.get(name) is None or (type(state[name]) is int and state[name] >= 0) for name in sizes)
        ):
            raise MismatchError(f"The saved state is not from this version of relume.torch.DataLoader. {START_OVER}")
        lengths = {state["dataset_length"], identity["dataset_length"]}
        if len(lengths) > 1 and None not in lengths:
            del identity["dataset_length"]
            if self._source.kind_follows_length and state["order"] in ("shuffled", "sampled"):
                del identity["order"]
        differences = [
            f"{name} was {state[name]!r} and is {value!r}" for name, value in identity.items() if state[name] != value
        ]
        if differences:
            raise MismatchError(f"The loader can't go on from its saved state: {'; '.join(differences)}. {START_OVER}")

    def _relume_place(self) -> Cursor:
        return self._position.epoch, self._position.offset

    def _relume_skip(self, stretches: Sequence[tuple[Cursor, Cursor]], substitutes: bool) -> None:
        self._skips = Skips(stretches, substitutes)

    def _relume_samples(self, start: Cursor, end: Cursor) -> list[Any]:
        """This rank's samples between two positions."""
        samples: list[Any] = []
        for epoch in () if self._stream else range(start[0], end[0] + 1):
            is_kept = self._order is not None and self._order[0] == epoch
            order = self._order[1] if self._order and is_kept else self._source.order(self._seed(), epoch)
            first, last = start[1] if epoch == start[0] else 0, end[1] if epoch == end[0] else order.size
            samples += own_items(order, self._split(order.size), first, last)
        return samples

    def _identity(self) -> dict[str, Any]:
        return {
            "dataset_length": self._length(),
            "order": "by batch sampler" if self._whole_batches else self._source.kind,
        }

    def _length(self) -> int | None:
        return len(self.dataset) if isinstance(self.dataset, Sized) else None

    def _fit_dataset(self) -> None:
        """Settles an epoch that is under way in a dataset that has grown or shrunk."""
        if self._stream is not None:
            return
        self._position, news = fit_to_length(self._position, self._length(), self._source, self._seed(), self._split)
        if news:
            warnings.warn(news, CheckpointWarning, stacklevel=3)

    def _seed(self) -> int:
        return self._default_seed() if self.seed is None else self.seed

    def _default_seed(self, *, may_wait: bool = True) -> int:
        generator = self.generator or self._source.generator
        own = int((generator or torch.default_generator).initial_seed())
        if has_peers() and self.group != "self":
            description = f"{self._identity()} {self._batch_size}"
            return self._script_seed.agreed(own, description, may_wait=may_wait)
        if self._rank_and_ranks()[1] == 1:
            return self._script_seed.alone(own)
        if generator is not None and self.seed is None:
            raise _OptionError(
                "All ranks must shuffle alike, and with no default process group they can't compare their "
                "generators. Pass seed= to the loader, the same on all ranks."
            )
        return self._script_seed.alone(self.seed or 0)  # the ranks' own may differ, and they have no way to agree

    def _rank_and_ranks(self) -> tuple[int, int]:
        """This rank and the number of ranks. Asked late: a loader is often made before the group."""
        split = 0, 1
        if self.group is None and dist.is_available() and dist.is_initialized():
            split = dist.get_rank(), dist.get_world_size()
        elif self.group is not None and not isinstance(self.group, str):
            split = self.group.rank(), self.group.size()
        if not self._source.distributed:
            return split
        own = self._source.sampler.rank, self._source.sampler.num_replicas
        if self.group is not None and own != split:
            raise _OptionError(
                f"The DistributedSampler is rank {own[0]} of {own[1]}, but group= is rank {split[0]} of "
                f"{split[1]}. Pass only one of them."
            )
        return own

    def _split(self, size: int) -> EpochSplit:
        rank, ranks = self._rank_and_ranks()
        drop_multiple = 1
        if self._drop_last:
            drop_multiple = ranks * self._batch_size
        elif self._source.distributed and self._source.sampler.drop_last:
            drop_multiple = ranks
        return EpochSplit(size, rank, ranks, self._batch_size, drop_multiple, self._deals_runs, self._fills_steps)

    def _move(self, position: Position) -> None:
        self._position, self._loop, self._order = position, None, None
        self._moves += 1

    def _start_loop(self, endless: bool) -> Loop:
        """Settles what the iterator before this one left unfinished."""
        last = self._loop
        if last is None:  # the program may have changed the dataset since the load
            self._fit_dataset()
        position = self._position
        if last is not None and not last.endless and last.batches and last.start.epoch == position.epoch:
            if last.first and last.batches == 1:  # next(iter(loader)), to look at the data
                self._position = last.start
                if last.start.offset:
                    self._warn(f"A loop took one batch of the resumed epoch {position.epoch}; it is repeated.")
            elif not endless and not last.stay:
                self._position = Position(position.epoch + 1)
                self._warn(
                    f"The loop over epoch {position.epoch} was left after batch {position.batch_index}, so "
                    "this one starts the next epoch; a checkpoint saved in between would go back into it."
                )
        self._loop = Loop(self._position, endless, first=last is None)
        return self._loop

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            advice = "To end an epoch early, call loader.set_epoch(loader.epoch + 1) right after the loop."
            warnings.warn(f"{what} {advice}", CheckpointWarning, stacklevel=5)

    def _open(self) -> EpochBatches | StreamEpoch:
        """Starts loading at the position."""
        askers, self._askers = self._askers, None
        for frame, line in askers if askers and self._rank_and_ranks()[1] > 1 else ():
            _schedule.keep_pace(frame, line, is_prepared=self._prepared is not None)
        self._compare_samplers()
        if self._stream is None:
            source = None if self._has_drawn else self._readable
            changes = source.changes() if source else {}
            try:
                return self._open_listed()
            except UnlistedError:
                if source is None or self._position.offset or not source.repeats(changes, self.epoch):
                    raise
        stream, (rank, ranks) = self._read_in_order(), self._rank_and_ranks()
        if ranks > 1:
            group: Any = self.group or dist.group.WORLD
            stream.connect(partial(GlooGroup.beside, group, purpose="DataLoader"))
        if self._is_iterable:
            fetch = partial(of_dataset, self, stream.source)
        else:
            fetch = partial(of_sampler, self._new_fetcher(), stream.source)
        return stream.open(self._position, self._seed(), rank, ranks, fetch)

    def _new_fetcher(self) -> BatchFetcher:
        fetcher = self._fetcher or BatchFetcher(self, self._whole_batches)
        self._fetcher = fetcher if self.persistent_workers else None
        return fetcher

    def _open_listed(self) -> EpochBatches:
        position, seed = self._position, self._seed()
        length = position.known_length if position.offset else self._length()
        if position.offset and position.size is not None and position.offset >= position.size:
            return EpochBatches(iter(()), self._split(position.size), position.digest, length)
        if self._order is None or self._order[0] != position.epoch or not position.offset:
            self._order = position.epoch, self._source.order(seed, position.epoch, position.size)
        order, self._has_drawn = self._order[1], True
        if position.offset and order.digest != position.digest:
            raise MismatchError(
                f"The sampler gives another order for epoch {position.epoch} than it did before the save. "
                "Build it the same way in every job, or drop the rest of that epoch with "
                "loader.set_epoch(loader.epoch + 1)."
            )
        split = self._split(order.size)
        if not split.step_size(position.offset):
            return EpochBatches(iter(()), split, order.digest, length)
        key = derive_seed("batches", self._default_seed() if self._has_batch_seed else seed, position.epoch, split.rank)
        batches = self._new_fetcher().start(
            list_tasks(self._skips.applied(order, position.epoch), split, position.offset, key), key
        )
        return EpochBatches(batches, split, order.digest, length)


def _whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise _OptionError(f"{name} must be an integer, not {value!r}.") from None
