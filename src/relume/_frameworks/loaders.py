"""The program's own training loader, in a form that can go on from any batch."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils import data

from relume._frameworks.patches import Patches
from relume._state.handlers.torch.loaders import is_torchdata_loader
from relume.errors import MismatchError, _OptionError
from relume.torch import DataLoader
from relume.torch._fetch import OUT_OF_ORDER, WORKER_OPTIONS
from relume.torch._loader import START_OVER as PLAIN_START_OVER
from relume.torch._seeding import derive_seed, forked_generators

_CARRIED_OVER = (*WORKER_OPTIONS, "collate_fn", "worker_init_fn", "prefetch_factor", "persistent_workers", "in_order")
START_OVER = 'To start the epoch\'s data over, pass resume={"skip": ["data"]}.'


class ResumableLoader(ABC):
    """The loader that a framework iterates. It is no DataLoader, so that the framework leaves it as it is."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        # Programs look at `.dataset` and the like. A framework must not find state to restore by itself.
        if name.startswith("_") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abstractmethod
    def begin(self, epoch: int) -> None:
        """Make the next loop run all of `epoch`."""

    @abstractmethod
    def position(self) -> dict[str, Any]:
        """The state to save."""

    def position_after(self, batches: int) -> dict[str, Any]:
        """What `position` would give after that many batches of the epoch that has just begun."""
        return self.position()

    @abstractmethod
    def restore(self, position: Mapping[str, Any], epoch: int, batches: int) -> int:
        """Go on after `batches` batches of `epoch`. Returns how many batches that is on this layout."""


class MapStyleLoader(ResumableLoader):
    """A resumable loader of a map-style dataset, through Relume's own."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.passes = 1
        """How often it may run in an epoch: Lightning cycles the shorter of several loaders."""
        self.most_batches = math.inf
        """After how many batches the framework cuts an epoch short."""
        self.may_resize = False
        """Whether the framework's counters can follow a dataset that has another length than at the save."""
        self._epoch = 0

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader if self.loader.epoch < (self._epoch + 1) * self.passes else ())

    def begin(self, epoch: int) -> None:
        self._epoch = epoch
        if self.loader.batch_index:
            self.loader.set_epoch(epoch * self.passes + 1)  # it would go on with an epoch that is under way
        self.loader.set_epoch(epoch * self.passes)

    def set_epoch(self, epoch: int) -> None:
        """Transformers names the epoch that it takes up, which must not start again if it has run out."""
        if epoch != self._epoch:
            self.loader.set_epoch(epoch)

    def position(self) -> dict[str, Any]:
        return dict(self.loader.state_dict())

    def position_after(self, batches: int) -> dict[str, Any]:
        loader = self.loader
        order = loader._source.order(loader._seed(), loader.epoch)
        split = loader._split(order.size)
        offset = min(batches * split.ranks * split.batch_size, order.size)
        return self.position() | {"offset": offset, "batch_index": batches, "digest": order.digest, "size": order.size}

    def restore(self, position: Mapping[str, Any], epoch: int, batches: int) -> int:
        loader: DataLoader[Any] = self.loader
        if "offset" not in position:
            raise MismatchError(f"The training data was a stream, and is a map-style dataset now. {START_OVER}")
        before, length = position.get("dataset_length"), loader._length()
        if before != length and not self.may_resize:
            raise MismatchError(
                f"The training dataset had {before} samples and has {length} now, which the trainer's counters "
                f"can't follow from this checkpoint. {START_OVER}"
            )
        if not batches:  # the framework has ended the epoch, whatever the loader had left of it
            position = {**position, "offset": 0, "batch_index": 0, "size": None}
        try:
            loader.load_state_dict(position)
        except MismatchError as error:
            raise MismatchError(str(error).replace(PLAIN_START_OVER, START_OVER)) from None
        self._epoch = epoch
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


class IterableLoader(ResumableLoader):
    """A resumable loader of any other iterable. Epochs are made repeatable, and a resume reads up to its batch."""

    def __init__(self, loader: Any, seed: int, rank: int, ranks: int) -> None:
        super().__init__(loader)
        if isinstance(loader, Iterator):
            raise _OptionError(
                f"The training data is a {type(loader).__name__}, which can be read only once, so it can't be "
                "resumed. Yield its samples from the __iter__ of an IterableDataset."
            )
        self._base = getattr(loader, "base_dataloader", loader)  # inside Accelerate's wrapper
        if isinstance(self._base, data.DataLoader):
            if self._base.num_workers and self._base.persistent_workers:
                raise _OptionError(
                    "Persistent workers of an iterable dataset carry state from epoch to epoch that can't be saved. "
                    "Turn persistent_workers off."
                )
            if not self._base.in_order:
                raise _OptionError(OUT_OF_ORDER)
        self._seed, self._rank, self._ranks = seed, rank, ranks
        self._epoch = self._skipped = 0
        self._first: str | None = None
        """A digest of the epoch's first batch, by which to tell a stream that does not repeat."""

    def begin(self, epoch: int) -> None:
        self._epoch, self._skipped, self._first = epoch, 0, None

    def __iter__(self) -> Iterator[Any]:
        key = derive_seed("stream", self._seed, self._epoch, self._rank)
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(self._epoch)
        with Patches() as starting, forked_generators(key):
            if isinstance(self._base, data.DataLoader):  # it seeds its workers from this
                starting.set(self._base, "generator", torch.Generator().manual_seed(key >> 65))
            batches = iter(self.loader)
            seeded = starting.pop_all()  # Accelerate starts the loader only for the first batch
        for index in itertools.count():
            try:
                with seeded, forked_generators(derive_seed(key, index)):
                    batch = next(batches)
            except StopIteration:
                if index < self._skipped:
                    raise self._differs(f"ends after {index} of the {self._skipped} batches that it gave") from None
                return
            if index == 0:
                saved, self._first = self._first, xxhash.xxh3_64_hexdigest(b"".join(_bytes_in(batch)))
                if self._skipped and saved not in (None, self._first):
                    raise self._differs("starts with another batch than it did")
            if index >= self._skipped:
                yield batch

    def _differs(self, how: str) -> MismatchError:
        return MismatchError(
            f"Epoch {self._epoch} of the training stream {how} before the save. Make each epoch repeatable: "
            f"draw from the global generators, or from fixed seeds. {START_OVER}"
        )

    def position(self) -> dict[str, Any]:
        return {"seed": self._seed, "ranks": self._ranks, "first_batch": self._first}

    def restore(self, position: Mapping[str, Any], epoch: int, batches: int) -> int:
        if "first_batch" not in position:
            raise MismatchError(f"The training data was a map-style dataset, and is a stream now. {START_OVER}")
        if batches and position["ranks"] != self._ranks:
            raise MismatchError(
                f"The training stream was read by {position['ranks']} rank(s), and the rest of its epoch can't be "
                f"dealt to {self._ranks}. {START_OVER}"
            )
        self._seed, self._first = position["seed"], position["first_batch"]
        self._epoch, self._skipped = epoch, batches
        return batches


def _bytes_in(batch: Any) -> Iterator[bytes]:
    if isinstance(batch, torch.Tensor) and batch.layout is torch.strided and not batch.is_nested:
        yield batch.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(batch, np.ndarray) and not batch.dtype.hasobject:
        yield batch.tobytes()
    elif isinstance(batch, (int, float, str, bytes)):
        yield repr(batch).encode()
    elif isinstance(batch, Mapping):
        yield from _bytes_in([batch[name] for name in sorted(batch, key=repr)])
    elif isinstance(batch, (list, tuple)):
        for item in batch:
            yield from _bytes_in(item)


def is_map_style(loader: Any) -> bool:
    """Whether it is a DataLoader over a dataset that is read by index."""
    return isinstance(loader, data.DataLoader) and not isinstance(loader.dataset, data.IterableDataset)


def has_distributed_sampler(loader: data.DataLoader[Any]) -> bool:
    """Whether its own sampler splits the data over the ranks."""
    return isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), data.DistributedSampler)


def make_resumable(loader: data.DataLoader[Any], seed: int, group: Any, sampler: Any = None) -> MapStyleLoader:
    """Relume's loader with the options of `loader`. A `sampler` replaces its own."""
    if type(loader).__iter__ not in (data.DataLoader.__iter__, DataLoader.__iter__) and not is_torchdata_loader(loader):
        raise _OptionError(
            f"The training loader {type(loader).__name__} has an __iter__ of its own, which can't be resumed. "
            "Use a plain DataLoader, and move that work to the dataset or to collate_fn."
        )
    order: dict[str, Any]
    if loader.batch_size is None and loader.batch_sampler is not None:
        order = {"batch_sampler": loader.batch_sampler}
    else:
        sampler = loader.sampler if sampler is None else sampler
        order = {"sampler": sampler, "batch_size": loader.batch_size, "drop_last": loader.drop_last}
    options = {name: getattr(loader, name) for name in _CARRIED_OVER}
    if has_distributed_sampler(loader):  # which has an order and a rank of its own, so `seed` is for augmentation
        generator = torch.Generator().manual_seed(seed)
        return MapStyleLoader(DataLoader(loader.dataset, **order, **options, generator=generator))
    return MapStyleLoader(DataLoader(loader.dataset, **order, **options, seed=seed, group=group))


def isolate_generator(loader: Any, patches: Patches) -> None:
    """For an evaluation loader. Persistent workers draw their seed once, and a resumed run would again."""
    base = getattr(loader, "base_dataloader", loader)
    if isinstance(base, data.DataLoader) and base.persistent_workers and base.generator is None:
        patches.set(base, "generator", torch.Generator().manual_seed(0))
