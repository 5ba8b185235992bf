"""The program's own training loader, in a form that can go on from any batch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

from relume._engine.events import warn
from relume._frameworks.patches import Patches
from relume._state.handlers.torch.loaders import is_torchdata_loader
from relume.errors import MismatchError, _OptionError
from relume.torch import DataLoader
from relume.torch._fetch import WORKER_OPTIONS, _unchanged
from relume.torch._loader import START_OVER as PLAIN_START_OVER
from relume.torch._loader import STREAM
from relume.torch._order import OrderFactory, UnlistedError
from relume.torch._position import Position

CARRIED_OVER = (*WORKER_OPTIONS, "collate_fn", "worker_init_fn", "prefetch_factor", "persistent_workers", "in_order")
START_OVER = 'To start the epoch\'s data over, pass resume={"skip": ["data"]}.'
OWN_TO_RANK = [f"data/{loaders}{name}" for loaders in ("", "loaders/*/") for name in ("stream", "first_batch")]
"""The paths in a position that differ between ranks. On another number of them, the first rank's will do."""


class ResumableLoader:
    """Relume's loader as a framework iterates it. It is no DataLoader, so that the framework leaves it as it is."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self.passes = 1
        """How often it may run in an epoch: Lightning cycles the shorter of several loaders."""
        self.most_batches = math.inf
        """After how many batches the framework cuts an epoch short."""
        self.may_resize = False
        """Whether the framework's counters can follow a dataset that has another length than at the save."""
        self._epoch = self._done = 0
        """The framework's count of epochs, and of batches, at which the next loop begins."""
        self._to_skip = 0
        self._previous: dict[int, Position | None] = {}
        """The position before the latest batch, under the framework's count there. Lightning may fetch one ahead."""
        self._has_own_share = False

    def __getattr__(self, name: str) -> Any:
        # Programs look at `.dataset` and the like. A framework must not find state to restore by itself.
        if name.startswith("_") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        dataset = self.loader.dataset
        return getattr(dataset.batches if isinstance(dataset, _Batches) else self.loader, name)

    def __len__(self) -> int:
        return data.DataLoader.__len__(self.loader) if self._has_own_share else len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if self.loader.epoch >= (self._epoch + 1) * self.passes:
            return
        position, to_skip, self._to_skip = None, self._to_skip, 0
        for count, batch in enumerate(itertools.islice(self.loader, to_skip, None), self._done):
            self._previous, position = {count: position}, self.loader._position
            yield batch

    @property
    def has_length(self) -> bool:
        with suppress(TypeError, NotImplementedError):
            return len(self) >= 0
        return False

    def measure(self) -> None:
        """Collective. To Lightning, the length of a dataset that splits itself is that of one rank's share."""
        loader, stream = self.loader, self.loader._stream
        if stream and loader._is_iterable and loader._rank_and_ranks()[1] > 1 and self.has_length:
            beginning = stream.source.changes(), stream.source.epoch
            loader._open()
            stream._set(*beginning)
            self._has_own_share = not stream.is_shared

    def begin(self, epoch: int) -> None:
        """Make the next loop run all of `epoch`."""
        self._epoch, self._done, self._to_skip, self._previous = epoch, 0, 0, {}
        self.loader._move(Position(epoch * self.passes))

    def set_epoch(self, epoch: int) -> None:
        """Transformers names the epoch that it takes up, which must not start again if it has run out."""
        if epoch != self._epoch:
            self.loader.set_epoch(epoch)

    def position(self, batches: int) -> dict[str, Any]:
        """The state to save once the framework has trained on that many batches. 0 stands for an epoch's end."""
        loader = self.loader
        if loader._stream is None:
            return dict(loader.state_dict())
        position = (self._previous.get(batches) or loader._position) if batches else Position(loader.epoch)
        return {"order": STREAM, "layout": self._layout(), "stream": loader._stream_state(loader._stream, position)}

    def _layout(self) -> list[int]:
        return [dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1, self.loader._batch_size]

    def position_after(self, batches: int) -> dict[str, Any]:
        """A state that stands for that many batches of the epoch that has just begun."""
        loader = self.loader
        if loader._stream is None:
            with suppress(UnlistedError):
                order = loader._source.order(loader._seed(), loader.epoch)
                split = loader._split(order.size)
                offset = min(batches * split.ranks * split.batch_size, order.size)
                place = {"offset": offset, "batch_index": batches, "digest": order.digest, "size": order.size}
                return self.position(batches) | place
        return {"order": STREAM, "epoch": loader.epoch, "batch_index": batches}

    def restore(self, position: Mapping[str, Any], epoch: int, batches: int) -> int:
        """Go on after `batches` batches of `epoch`. Returns how many batches that is on this layout."""
        self.begin(epoch)
        if "offset" in position:
            restore = self._restore_listed
        elif self.loader._readable is None:
            raise MismatchError(f"The training data was a stream, and is a map-style dataset now. {START_OVER}")
        else:
            restore = self._restore_stream if "stream" in position else self._restore_count
        try:
            self._done = restore(position, epoch, batches)
        except MismatchError as error:
            raise MismatchError(str(error).replace(PLAIN_START_OVER, START_OVER)) from None
        return self._done

    def _restore_count(self, position: Mapping[str, Any], epoch: int, batches: int) -> int:
        """For a stream of which only the number of batches is known: in an import, or from an earlier release."""
        self.loader.set_epoch(position.get("epoch", epoch))
        self._to_skip = position.get("batch_index", batches)
        if batches and "first_batch" in position:
            _warn_on_first_rank(
                f"An earlier release, which seeded and split streams in another way, saved after batch {batches} of "
                f"epoch {epoch}. The run goes on there, but that epoch may repeat some samples and miss others."
            )
        return batches

    def _restore_stream(self, position: Mapping[str, Any], epoch: int, batches: int) -> int:
        loader, state, layout = self.loader, position["stream"], self._layout()
        before, ranks = position["layout"][0], loader._rank_and_ranks()[1]
        is_apart = state["ranks"] == 1 < before or ranks == 1 < layout[0]  # the loader knows of no other rank
        if is_apart and before != layout[0]:
            if batches:
                _warn_on_first_rank(
                    f"Each rank read its own stream, and their number has changed, so epoch {epoch} starts over."
                )
            return 0
        loader.load_state_dict(state)
        stream = loader._read_in_order()
        stream.way_out = START_OVER
        if position["layout"] == layout or not state["batch_index"]:
            return batches
        opened: Any = loader._open()  # only its first samples show whether the epoch can go on
        loader._move(opened.start)
        if not loader.batch_index or not self.has_length:
            return batches if loader.batch_index else 0
        # The framework ends an epoch by its count, so that must leave room for all the samples that are left.
        sharers = ranks if stream.is_shared else 1
        return int(sum(place.given for place in loader._position.stream.places)) // (sharers * stream.batch_size)

    def _restore_listed(self, position: Mapping[str, Any], epoch: int, batches: int) -> int:
        loader = self.loader
        if loader._is_iterable:
            raise MismatchError(f"The training data was a map-style dataset, and is a stream now. {START_OVER}")
        before, length = position.get("dataset_length"), loader._length()
        if before != length and not self.may_resize:
            raise MismatchError(
                f"The training dataset had {before} samples and has {length} now, which the trainer's counters "
                f"can't follow from this checkpoint. {START_OVER}"
            )
        if not batches:  # the framework has ended the epoch, whatever the loader had left of it
            position = {**position, "offset": 0, "batch_index": 0, "size": None}
        loader.load_state_dict(position)
        if not batches:
            return 0
        if loader.epoch >= (epoch + 1) * self.passes:
            return len(loader)
        loader._fit_dataset()
        now = loader._position
        # A sampler may only estimate its length, and the framework counts by that estimate.
        size = None if loader._source.kind == "sampled" else now.size
        split = loader._split(size or len(loader._source))
        left = split.steps_left(now.offset)
        # The framework ends an epoch by its count, so that skips the batches that a grown dataset has added.
        return max(len(split), int(min(len(loader), self.most_batches))) - left


def _warn_on_first_rank(text: str) -> None:
    if not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
        warn(text)


@dataclass(eq=False)
class _Batches(data.IterableDataset[Any]):
    """A dataset of the batches of any object that can be iterated again and again."""

    batches: Any

    def __iter__(self) -> Iterator[Any]:
        yield from self.batches

    def __len__(self) -> int:
        return len(self.batches)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batches, "set_epoch"):
            self.batches.set_epoch(epoch)


def is_map_style(loader: Any) -> bool:
    """Whether it is a DataLoader over a dataset that is read by index."""
    return isinstance(loader, data.DataLoader) and not isinstance(loader.dataset, data.IterableDataset)


def has_distributed_sampler(loader: data.DataLoader[Any]) -> bool:
    """Whether its own sampler splits the data over the ranks."""
    return isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), data.DistributedSampler)


def has_sampler_with_rank(loader: data.DataLoader[Any]) -> bool:
    """Whether it has another kind of sampler that knows its rank."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return not has_distributed_sampler(loader) and OrderFactory(sampler).splits_itself


def make_resumable(loader: Any, seed: int, group: Any, sampler: Any = None) -> ResumableLoader:
    """Relume's loader with the options of `loader`, or else around its batches. A `sampler` replaces its own."""
    if isinstance(loader, Iterator):
        raise _OptionError(
            f"The training data is a {type(loader).__name__}, which can be read only once, so it can't be "
            "resumed. Yield its samples from the __iter__ of an IterableDataset."
        )
    known = data.DataLoader.__iter__, DataLoader.__iter__
    if getattr(type(loader), "__iter__", None) not in known and not is_torchdata_loader(loader):
        if not is_map_style(loader):
            return ResumableLoader(DataLoader(_Batches(loader), None, collate_fn=_unchanged, seed=seed, group=group))
        raise _OptionError(
            f"The training loader {type(loader).__name__} has an __iter__ of its own, which can't be resumed. "
            "Use a plain DataLoader, and move that work to the dataset or to collate_fn."
        )
    order: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_size is None and loader.batch_sampler is not None:
        order = {"batch_sampler": loader.batch_sampler}
    elif is_map_style(loader):
        order["sampler"] = loader.sampler if sampler is None else sampler
    options = {name: getattr(loader, name) for name in CARRIED_OVER}
    if has_distributed_sampler(loader):  # which has an order and a rank of its own, so `seed` is for augmentation
        generator = torch.Generator().manual_seed(seed)
        return ResumableLoader(DataLoader(loader.dataset, **order, **options, generator=generator))
    return ResumableLoader(DataLoader(loader.dataset, **order, **options, seed=seed, group=group))


def isolate_generator(loader: Any, patches: Patches) -> None:
    """For an evaluation loader. Persistent workers draw their seed once, and a resumed run would again."""
    base = getattr(loader, "base_dataloader", loader)
    if isinstance(base, data.DataLoader) and base.persistent_workers and base.generator is None:
        patches.set(base, "generator", torch.Generator().manual_seed(0))
