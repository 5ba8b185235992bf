"""The time from a resume to the first batch of a stream, early and late in its epoch."""

from __future__ import annotations

import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import relume.torch
from benchmarks.measure import Results, seconds

_BATCHES = (1_000, 100_000)
_BATCH_SIZE, _SHARD_SIZE = 8, 1000


class Counting(torch.utils.data.IterableDataset[int]):
    """A source with a state of its own."""

    def __init__(self) -> None:
        self.done = 0

    def __iter__(self) -> Iterator[int]:
        while True:
            self.done += 1
            yield self.done

    def state_dict(self) -> dict[str, int]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]


def _rows(shards: list[int]) -> Iterator[dict[str, int]]:
    return ({"n": shard * _SHARD_SIZE + at} for shard in shards for at in range(_SHARD_SIZE))


def _shuffled() -> Any:
    import datasets

    shards = {"shards": list(range(1000))}
    return datasets.IterableDataset.from_generator(_rows, gen_kwargs=shards).shuffle(seed=0, buffer_size=1000)


def _go_on(folder: Path, make: Callable[[], Any], batches: int, save_as: int | None = None) -> None:
    loader = relume.torch.DataLoader(make(), _BATCH_SIZE, seed=0)
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(data=loader)
        ckpt.resume()
        for _ in itertools.islice(loader, batches):
            pass
        if save_as:
            ckpt.save(save_as)


def main(folder: Path, rounds: int) -> None:
    results, sources = Results(), dict[str, Callable[[], Any]]({"with a state_dict": Counting})
    if importlib.util.find_spec("datasets"):
        sources["Hugging Face, shuffled"] = _shuffled
    for name, make in sources.items():
        for batches in _BATCHES:
            _go_on(folder / f"{name} {batches}", make, batches, batches)
        for batches in _BATCHES * rounds:
            took_s = seconds(lambda: _go_on(folder / f"{name} {batches}", make, 1))  # noqa: B023
            results.add("resume a stream", "s", f"{name}, at batch {batches:,}", took_s)
    results.emit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
