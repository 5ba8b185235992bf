"""100,000 small objects, beside pickle."""

from __future__ import annotations

import pickle
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import relume
from benchmarks.measure import Results, seconds, sync

_COUNT = 100_000


class Particle:
    def __init__(self, number: int) -> None:
        self.number, self.x, self.v, self.name = number, number / 7, -1.5, f"p{number}"


def _dump(path: Path, state: Any) -> None:
    path.write_bytes(pickle.dumps(state))
    sync(path)


def _round(results: Results, folder: Path, *, is_built_first: bool) -> None:
    """The script builds the objects before its run begins, or else the run makes them."""
    title = f"objects that the {'script' if is_built_first else 'run'} made"
    state = [Particle(number) for number in range(_COUNT * is_built_first)]
    with relume.Checkpointer(folder / "run", background=False) as ckpt:
        ckpt.track(state=state)
        ckpt.resume()
        state += map(Particle, range(len(state), _COUNT))
        for each in state:
            each.x += each.v
        ckpt.save(1)
        results.add(title, "save, s", "Relume", seconds(partial(ckpt.save, 2)))
    results.add(title, "save, s", "pickle", seconds(partial(_dump, folder / "pickle", state)))
    fresh = [Particle(number) for number in range(_COUNT * is_built_first)]

    def resume(ckpt: relume.Checkpointer) -> None:
        ckpt.track(state=fresh)
        ckpt.resume()

    with relume.Checkpointer(folder / "run") as ckpt:
        results.add(title, "restore, s", "Relume", seconds(partial(resume, ckpt)))
    results.add(title, "restore, s", "pickle", seconds(lambda: pickle.loads((folder / "pickle").read_bytes())))
    if [*map(vars, fresh)] != [*map(vars, state)]:
        raise RuntimeError("the objects did not come back")
    shutil.rmtree(folder / "run")


def main() -> None:
    results = Results()
    for _ in range(int(sys.argv[2])):
        for is_built_first in (True, False):
            _round(results, Path(sys.argv[1]), is_built_first=is_built_first)
    results.emit()


if __name__ == "__main__":
    main()
