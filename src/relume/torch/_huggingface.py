"""Hugging Face's streaming datasets, whose own state drops what is in a shuffle buffer.

The buffer is filled, shuffled and half emptied in rounds, so a sample stays for about as many rounds as the buffer's
size has bits. Going back to the round in which its oldest sample came, with any filler for the rest, gives it again.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow
from datasets import iterable_dataset
from torch.utils.data import get_worker_info

_Shuffle: Any = iterable_dataset.BufferShuffledExamplesIterable
_Chunk = tuple[Any, Any]
"""A key and some rows: a list or a table."""


def _keeping_class(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        made = getattr(_Shuffle, name)(self, *arguments, **named)
        made.__class__ = _ExactShuffle
        return made

    return method


class _ExactShuffle(_Shuffle):  # type: ignore[misc]
    """The same order as its base, with a state from which that order goes on."""

    shift_rngs, shard_data_sources = _keeping_class("shift_rngs"), _keeping_class("shard_data_sources")
    shuffle_data_sources = _keeping_class("shuffle_data_sources")
    load_state_dict = iterable_dataset._BaseExamplesIterable.load_state_dict

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict: dict[str, Any] = {"start": None, "round": 0, "given": 0}
        return self._state_dict

    def _rounds(
        self, chunks: Callable[[], Iterable[_Chunk]], take: Callable[[list[Any], np.ndarray], Any]
    ) -> Iterator[_Chunk]:
        """What each round gives out, from the one in the state on. `take` picks rows from some chunks."""
        state = self._state_dict or self._init_state_dict()
        rng, keep, number = copy.deepcopy(self.generator), self.buffer_size // 2, 0
        if state["start"] is not None:
            number, rng.bit_generator.state = state["start"]["round"], state["start"]["rng"]
            self.ex_iterable.load_state_dict(state["start"]["source"])
        source, held, key = iter(chunks()), list[Any](), None
        arrivals = np.full(keep if number else 0, number)
        starts: dict[int, Any] = {0: None}
        while True:
            if number:
                starts[number] = {
                    "round": number,
                    "rng": rng.bit_generator.state,
                    "source": self.ex_iterable.state_dict(),
                }
            length = len(arrivals)
            for key, rows in source:  # noqa: B007
                held.append(rows)
                if (length := length + len(rows)) >= self.buffer_size:
                    break
            if not length:
                return
            if filler := length - sum(map(len, held)):
                held.insert(0, take(held, np.zeros(filler, int)))
            arrivals = np.concatenate([arrivals, np.full(length - len(arrivals), number)])
            order, is_last = rng.permutation(length), length < self.buffer_size
            out, kept = np.split(order, [length if is_last else length - keep])
            if number > state["round"]:
                oldest = int(arrivals.min())
                starts = {at: each for at, each in starts.items() if at >= oldest}
                state.update(start=starts[oldest], round=number, given=0)
            if number == state["round"] and state["given"] < len(out):
                yield key, take(held, out[state["given"] :])
            if is_last:
                return
            held, arrivals, number = [take(held, kept)], arrivals[kept], number + 1

    def __iter__(self) -> Iterator[Any]:
        def take(lists: list[Any], indices: np.ndarray) -> list[Any]:
            joined = [each for rows in lists for each in rows]
            return [joined[at] for at in indices.tolist()]

        for _, rows in self._rounds(lambda: ((None, [each]) for each in self.ex_iterable), take):
            for each in rows:
                self._state_dict["given"] += 1
                yield each

    def _iter_arrow(self) -> Iterator[_Chunk]:
        for key, table in self._rounds(
            self.ex_iterable.iter_arrow, lambda all, at: pyarrow.concat_tables(all).take(at)
        ):
            self._state_dict["given"] += len(table)
            yield key, table


@functools.cache
def _is_known() -> bool:
    """Whether this release of the library shuffles as `_ExactShuffle` does."""
    try:
        source = iterable_dataset.ExamplesIterable(lambda: ((at, {"at": at}) for at in range(50)), {})
        theirs, ours = (kind(source, 7, np.random.default_rng(0)) for kind in (_Shuffle, _ExactShuffle))
        return list(theirs) == list(ours)
    except (AttributeError, TypeError):
        return False


def _copied(stage: Any) -> Any:
    stage = copy.copy(stage)
    if type(stage) is _Shuffle and _is_known():
        stage.__class__, stage._state_dict = _ExactShuffle, None
    if hasattr(stage, "ex_iterable"):
        stage.ex_iterable = _copied(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        stage.ex_iterables = list(map(_copied, stage.ex_iterables))
    return stage


def with_exact_state(dataset: Any) -> Any:
    """A copy with the same samples. Where its state is not exact after all, the reader finds that out."""
    copied, stateless = object.__new__(type(dataset)), object.__new__(type(dataset))
    for each in (copied, stateless):
        vars(each).update(vars(dataset), _ex_iterable=_copied(dataset._ex_iterable), _starting_state_dict=None)
    if get_worker_info() is not None:  # it would first load a worker's state into the stages of all shards
        copied._prepare_ex_iterable_for_iteration = stateless._prepare_ex_iterable_for_iteration
    return copied
