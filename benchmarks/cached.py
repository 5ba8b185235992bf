"""Restores from the page cache. Each contender writes only once, so it is gentle enough for any disk."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

import relume
from benchmarks.contenders import Relume, Safetensors, State
from benchmarks.measure import Results, read_through, seconds
from benchmarks.single import GPT2, SIZES, change, remove


class Reader(Relume):
    """Only the values, as safetensors loads them, and none of what a resume does besides."""

    def load(self, state: State, path: Path) -> None:
        relume.open(path).load_into(state=state)


def _measure(results: Results, name: str, sizes: list[int], folder: Path, rounds: int) -> None:
    state = {f"tensor{number}": torch.rand(size) for number, size in enumerate(sizes)}
    expected = {key: value.clone() for key, value in state.items()}
    ours, theirs = folder / "run", folder / "file"
    Relume().save(state, ours)
    Safetensors().save(state, theirs)
    contenders: list[tuple[Any, Path]] = [(Relume(), ours), (Reader("load_into"), ours), (Safetensors(), theirs)]
    for contender, path in contenders * rounds:
        change(state)
        read_through(path)
        results.add(name, "restore, s", contender.name, seconds(partial(contender.load, state, path)))
        if not all(map(torch.equal, state.values(), expected.values())):
            raise RuntimeError(f"{contender.name} restored wrong values")
    remove(ours)
    remove(theirs)


def main(folder: Path, rounds: int) -> None:
    results = Results()
    for name, sizes in {"cached weights": GPT2, "cached 5,000 small": SIZES["5,000 small"]}.items():
        _measure(results, name, sizes, folder, rounds)
    results.emit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
