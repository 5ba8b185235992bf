"""The order of an epoch: the same on every rank, and a function of the seed and the epoch alone."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.utils import data

from relume._state import classes
from relume.errors import _OptionError
from relume.torch._fingerprint import fingerprint
from relume.torch._seeding import derive_seed, forked_generators

_SORTED_SHUFFLE_LIMIT = 1 << 16
_FEISTEL_ROUNDS = 6
_REPEATABLE = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_WHOLE = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler)
_NOT_ITS_OWN = ("generator", "epoch", "sampler")
_RANK_COUNT_NAMES = ("num_replicas", "world_size", "num_processes")


class UnlistedError(_OptionError):
    """The error of a sampler that can't list an epoch at will."""


@dataclass(frozen=True)
class EpochOrder:
    """The items of one epoch, in order, for look-up by offset."""

    size: int
    take: Callable[[list[int]], list[Any]]  # from offsets in the order to what is there
    digest: str  # tells it from another order with the same kind, seed and epoch
    items: Any = None  # all of them, if a sampler has drawn them
    drawn_from: int | None = None  # the fingerprint of that sampler then

    @classmethod
    def of(cls, items: Any, drawn_from: int | None = None) -> EpochOrder:
        """The order that lists these items."""
        items = items.tolist() if isinstance(items, np.ndarray) else items
        return cls(len(items), partial(_pick, items), _digest(items), items, drawn_from)


class OrderFactory:
    """The maker of each epoch's order, from a sampler or from a batch sampler's whole batches."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.distributed = type(sampler).__iter__ is data.DistributedSampler.__iter__
        self._proved = type(sampler) in _REPEATABLE
        self.is_stock = self.distributed or type(sampler) in _WHOLE
        """Whether it is known to go over the whole dataset."""
        self.is_per_rank = False
        """Whether the ranks have been found to have different ones."""
        self.note_start()

    @property
    def splits_itself(self) -> bool:
        """Whether it may give each rank a share of its own. What it gives will show."""
        return self.is_per_rank or (not self.distributed and any(map(_knows_ranks, _layers(self.sampler))))

    @property
    def kind(self) -> str:
        sampler = self.sampler
        if self.distributed:
            return "shuffled by a DistributedSampler" if sampler.shuffle else "sequential"
        if type(sampler) is data.SequentialSampler:
            return "sequential"
        if type(sampler) is data.RandomSampler and not sampler.replacement:
            return "shuffled" if len(sampler) == len(sampler.data_source) else "sampled"
        return "sampled"

    @property
    def kind_follows_length(self) -> bool:
        """Whether it is "shuffled" or "sampled" by how its `num_samples` compares with the dataset's length."""
        return type(self.sampler) is data.RandomSampler and not self.sampler.replacement

    @property
    def generator(self) -> torch.Generator | None:
        found = (getattr(layer, "generator", None) for layer in _layers(self.sampler))
        return next((generator for generator in found if isinstance(generator, torch.Generator)), None)

    def __len__(self) -> int:
        return len(self.sampler.dataset if self.distributed else self.sampler)

    def order(self, seed: int, epoch: int, size: int | None = None) -> EpochOrder:
        """The order of `epoch`. Raises if the sampler does not repeat it.

        With `size`, an order that needs no sampler is made as it was when there were only that many samples.
        """
        size, key = len(self) if size is None else min(size, len(self)), derive_seed("order", seed, epoch)
        if self.kind == "sequential":
            return EpochOrder(size, list, f"{size} samples")
        if self.kind == "shuffled":
            return EpochOrder(size, partial(_shuffle, size, key), f"{size} samples")
        if self.distributed:
            generator = torch.Generator().manual_seed(seed + epoch)  # as that sampler does
            indices = torch.randperm(size, generator=generator, device="cpu").numpy()
            return EpochOrder(size, partial(_pick, indices), xxhash.xxh3_64_hexdigest(indices.data))
        order = EpochOrder.of(self._draw(key, epoch), self._fingerprint())
        if not self._proved and _digest(self._draw(key, epoch)) != order.digest:
            raise UnlistedError(
                f"The sampler {type(self.sampler).__name__} gave two different orders for one epoch, so it "
                "can't be resumed. Have it draw from the global generators, which the loader seeds, or "
                "from the number passed to its set_epoch(epoch)."
            )
        self._proved = True
        return order

    def note_start(self) -> None:
        """Take the sampler as it is now for the script's. Later changes are the run's."""
        self._first_weights = copy.deepcopy(getattr(self._weighted(), "weights", None))
        self._first = self._fingerprint()

    def _fingerprint(self) -> int:
        tables = (getattr(each, "__dict__", {}) for each in _layers(self.sampler))
        return fingerprint([[each for name, each in table.items() if name not in _NOT_ITS_OWN] for table in tables])

    @property
    def checksum(self) -> int:
        """Of what it was made from."""
        return fingerprint([self._first, None if getattr(self.sampler, "__dict__", None) else self.sampler])

    def _weighted(self) -> Any:
        return next((each for each in _layers(self.sampler) if isinstance(each, data.WeightedRandomSampler)), None)

    def changes(self, order: EpochOrder | None) -> dict[str, Any]:
        """What a restart could not work out again, as the program has changed the sampler.

        That is its weights, and the `order` of the epoch under way.
        """
        found = {}
        weighted = self._weighted()
        if weighted is not None and fingerprint(weighted.weights) != fingerprint(self._first_weights):
            found["weights"] = weighted.weights
        if order is not None and order.items is not None and {order.drawn_from, self._fingerprint()} != {self._first}:
            is_flat = all(isinstance(each, (int, np.integer)) for each in order.items)
            found["drawn"] = np.array(order.items, np.int64) if is_flat else order.items
        return found

    def take_weights(self, weights: Any) -> None:
        """Put back the weights that `changes` gave, or with None the script's, unless their length has changed."""
        weighted = self._weighted()
        weights = copy.deepcopy(self._first_weights) if weights is None else weights
        if weighted is not None and len(weights) == len(weighted.weights):
            is_alike = isinstance(weights, torch.Tensor) and getattr(weighted.weights, "dtype", None) == weights.dtype
            weighted.weights = weighted.weights.copy_(weights) if is_alike else weights

    def _draw(self, key: int, epoch: int) -> list[Any]:
        with forked_generators(key):
            sampler = _with_own_generators(self.sampler, key)
            for layer in _layers(sampler):
                if hasattr(layer, "set_epoch"):
                    layer.set_epoch(epoch)
            limit = 2 * len(sampler) + 1024  # samplers that fill buckets only estimate their length
            items = list(itertools.islice(sampler, limit))
        if len(items) == limit:
            raise UnlistedError(f"The sampler {type(sampler).__name__} has no end, and does not repeat its order.")
        return items


def _layers(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _knows_ranks(sampler: Any) -> bool:
    if counts := [each for name in _RANK_COUNT_NAMES if isinstance(each := getattr(sampler, name, None), int)]:
        return max(counts) > 1
    return hasattr(sampler, "rank") or "get_rank" in classes.mentioned_by_program(type(sampler))


def _with_own_generators(sampler: Any, key: int) -> Any:
    """Swaps torch generators for seeded ones, in copies: the program may draw from its own elsewhere."""
    changes = {}
    if isinstance(getattr(sampler, "generator", None), torch.Generator):
        changes["generator"] = torch.Generator(sampler.generator.device).manual_seed(key >> 65)
    inner = getattr(sampler, "sampler", None)
    if inner is not None and (changed := _with_own_generators(inner, derive_seed(key))) is not inner:
        changes["sampler"] = changed
    if changes:
        sampler = copy.copy(sampler)
        vars(sampler).update(changes)
    return sampler


def _digest(items: list[Any]) -> str:
    digest = xxhash.xxh3_64()
    for start in range(0, len(items), 4096):
        digest.update(repr(_plain(items[start : start + 4096])).encode())
    return digest.hexdigest()


def _plain(item: Any) -> object:
    """What can be compared of an index between processes."""
    if isinstance(item, (list, tuple, range)):
        return [part if type(part) is int else _plain(part) for part in item]
    if hasattr(item, "tolist"):
        return item.tolist()
    return item if isinstance(item, (int, float, str, bytes, slice)) else None


def _pick(items: list[Any] | NDArray[np.int64], offsets: list[int]) -> list[Any]:
    return items[offsets].tolist() if isinstance(items, np.ndarray) else [items[offset] for offset in offsets]


def _shuffle(size: int, key: int, offsets: list[int]) -> list[int]:
    """Part of a permutation of `size`, without the memory for all of it, the same in every version."""
    keys = [np.uint64(derive_seed(key, number) >> 64) for number in range(_FEISTEL_ROUNDS)]
    if size <= _SORTED_SHUFFLE_LIMIT:  # a Feistel network mixes few bits poorly
        return _pick(np.argsort(_mix(np.arange(size, dtype=np.uint64) + keys[0])), offsets)
    half_bits = ((size - 1).bit_length() + 1) // 2
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    values = np.array(offsets, dtype=np.uint64)
    pending = np.arange(len(values))
    while len(pending):  # the network permutes a power of four: walk on until back inside `size`
        left, right = values[pending] >> shift, values[pending] & mask
        for round_key in keys:
            left, right = right, left ^ (_mix(right + round_key) & mask)
        values[pending] = left << shift | right
        pending = pending[values[pending] >= np.uint64(size)]
    shuffled: list[int] = values.tolist()
    return shuffled


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function. It is one-to-one, so a sort by it has no ties."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
