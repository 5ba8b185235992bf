"""What each rank spends as the job grows, with states so small that only the bookkeeping counts.

python -m benchmarks.scale 64
python -m benchmarks.scale 4096 --real 32
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.mirror import BLOCK, RANKS_PER_NODE, MirroredGroup
from relume import Checkpointer, Shard
from relume._group import Group

_ARRAYS, _ROWS = 10, 96
_FIGURES = "cpu_s", "memory_mb", "collectives", "received_mb"


class Meter:
    """What each phase has added to this rank's totals."""

    def __init__(self, kind: type[Group]) -> None:
        """Partners and parity move between a few ranks, whatever their number, so only collectives count."""
        self.phases: dict[str, dict[str, float]] = {}
        self._traffic: Counter[str] = Counter()
        for name, place in {"_gather": 1, "_all_to_all": 2}.items():
            setattr(kind, name, self._counting(getattr(kind, name), place))

    def _counting(self, method: Callable[..., Any], place: int) -> Callable[..., Any]:
        def counted(group: Group, *arguments: Any) -> Any:
            self._traffic.update(collectives=1, received_bytes=len(arguments[place]))
            return method(group, *arguments)

        return counted

    def _totals(self) -> tuple[float, ...]:
        memory, traffic = psutil.Process().memory_info(), self._traffic
        cpu_s = time.process_time() - MirroredGroup.own_s
        return cpu_s, (memory.rss - memory.shared) / 1e6, traffic["collectives"], traffic["received_bytes"] / 1e6

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        before = self._totals()
        yield
        self.phases[name] = dict(zip(_FIGURES, np.subtract(self._totals(), before).tolist(), strict=True))


def _on_rank(root: str, size: int, first_size: int, is_mirrored: bool, names: list[str]) -> None:
    """One job: a start, a resume, and then saves if there are names left for them."""
    from mpi4py import MPI

    from relume._group.mpi import MpiGroup

    rank, total = MPI.COMM_WORLD.rank, first_size * _ROWS
    meter = Meter(MirroredGroup if is_mirrored else MpiGroup)
    group = MirroredGroup(MpiGroup(MPI.COMM_WORLD, 600.0), size) if is_mirrored else MPI.COMM_WORLD
    rows = np.arange(total * rank // size, total * (rank + 1) // size)
    arrays = [np.zeros(len(rows)) for _ in range(_ARRAYS)]
    node = f"node{rank * (first_size // RANKS_PER_NODE) // size}"  # every job has the same nodes
    with meter.phase(names[0]):
        ckpt = Checkpointer(f"{root}/{node}", redundancy="xor:4", node=node, background=False, group=group)
        # A simulated rank can't answer questions about a shared array.
        ckpt.track(fields=arrays if is_mirrored else [Shard(each, offset=rows[:1], shape=[total]) for each in arrays])
        done = ckpt.resume()
        ckpt.wait()  # for the renewal of redundancy
    if done and not all((each == rows + done).all() for each in arrays):
        raise SystemExit("a wrong restore")
    for step, name in enumerate(names[1:], 1):
        for each in arrays:
            each[:] = rows + step
        with meter.phase(name):
            ckpt.save(step)
    ckpt.close()
    os.write(1, json.dumps(meter.phases).encode() + b"\n")


def _measure(size: int, real: int | None) -> dict[str, list[dict[str, float]]]:
    """Each phase's figures on each rank. A save rotates from the third on."""
    jobs = [(size, ["start", "first save", "save", "save"]), (size, ["resume"]), (size, ["resume, one disk lost"])]
    jobs += [] if real else [(size * 3 // 4, ["resume on 3/4 of the ranks"])]
    phases = defaultdict(list)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        for ranks, names in jobs:
            if "lost" in names[0]:
                shutil.rmtree(Path(root, "node1"))
            mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", str(real or ranks)]
            job = "--job", json.dumps([root, ranks, size, bool(real), names])
            output = subprocess.check_output([*mpiexec, sys.executable, "-m", "benchmarks.scale", str(size), *job])
            for line in output.splitlines():
                for name, figures in json.loads(line).items():
                    phases[name].append(figures)
    return phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ranks", type=int, help=f"a multiple of {BLOCK}")
    parser.add_argument("--real", type=int, help=f"simulate all but so many, which must be {2 * BLOCK} at least")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        _on_rank(*options.job)
        return
    phases = _measure(options.ranks, options.real)
    print(f"{options.ranks} ranks, of which {options.real or 'all'} are real. The worst rank's figures:")
    for name, ranks in phases.items():
        print(f"  {name:27}", *(f"{key} {max(each[key] for each in ranks):<8.4g}" for key in _FIGURES))


if __name__ == "__main__":
    main()
