"""A protected save on MPI ranks of 128 MiB, against a raw synced write of the bytes that it stores."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI

import relume
from benchmarks.measure import MIB, Results, files_in, raw_write


def barrier() -> None:
    # MPI's own would spin, and take the cores from the ranks that are still working.
    request = MPI.COMM_WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.001)


def timed(action: Callable[[], object]) -> float:
    barrier()
    start = time.perf_counter()
    action()
    barrier()
    return time.perf_counter() - start


def main(folder: Path, rounds: int, *schemes: str) -> None:
    rank, results = MPI.COMM_WORLD.rank, Results()
    data = np.random.default_rng(rank).random(128 * MIB // 8)
    mine, raw = folder / str(rank), folder / f"raw{rank}"
    for scheme in schemes:
        name = f"{scheme} on {MPI.COMM_WORLD.size} ranks"
        with relume.Checkpointer(mine, node=str(rank), redundancy=scheme, background=False, keep=1) as ckpt:
            ckpt.track(data=data)
            for step in range(rounds + 2):
                data += 1
                took_s = timed(partial(ckpt.save, step))
                if step == 0:
                    write = partial(raw_write, raw, sum(each.stat().st_size for each in files_in(mine)))
                times = {"Relume": took_s, "raw write": timed(write), "raw, over an old file": timed(write)}
                raw.unlink()
                for contender, took_s in times.items() if step >= 2 else ():  # once checkpoints are being rotated
                    results.add(name, "protected save, s", contender, took_s)
        shutil.rmtree(mine)
    if rank == 0:
        results.emit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
