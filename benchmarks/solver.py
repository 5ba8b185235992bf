"""Time lost by an MPI solver, whose halo exchanges make every rank wait for the slowest: 128 MiB a rank."""

from __future__ import annotations

import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import relume
from benchmarks.measure import Results

_ROWS, _COLUMNS, _BAND = 4096, 4096, 16
_STEPS = 12


def relax(grid: np.ndarray) -> None:
    """One sweep of the heat equation, a band of rows at a time."""
    world = MPI.COMM_WORLD
    above, below = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    world.Sendrecv(grid[1], above, recvbuf=grid[-1], source=below)
    world.Sendrecv(grid[-2], below, recvbuf=grid[0], source=above)
    for row in range(0, _ROWS, _BAND):
        band = grid[row : row + _BAND + 2]
        band[1:-1, 1:-1] = 0.25 * (band[:-2, 1:-1] + band[2:, 1:-1] + band[1:-1, :-2] + band[1:-1, 2:])


def main(folder: Path, rounds: int) -> None:
    world, results = MPI.COMM_WORLD, Results()
    grid = np.random.default_rng(world.rank).random((_ROWS + 2, _COLUMNS))
    shard = relume.Shard(grid[1:-1], offset=(world.rank * _ROWS, 0), shape=(world.size * _ROWS, _COLUMNS))

    def stretch(ckpt: relume.Checkpointer, *, saves: bool) -> tuple[float, float]:
        world.Barrier()
        start = time.perf_counter()
        if saves:
            ckpt.save(1)
        stall_s = time.perf_counter() - start
        for _ in range(_STEPS):
            relax(grid)
        ckpt.wait()
        world.Barrier()
        return time.perf_counter() - start, world.allreduce(stall_s, MPI.MAX)

    for name, background in (("background", True), ("blocking", False)):
        with relume.Checkpointer(folder / name, background=background, keep=1) as ckpt:
            ckpt.track(grid=shard)
            for number in range(2 * rounds + 2):
                (alone_s, _), (whole_s, stall_s) = stretch(ckpt, saves=False), stretch(ckpt, saves=True)
                if number >= 2:  # once checkpoints are being rotated
                    results.add("solver", "time lost, s", name, whole_s - alone_s)
                    results.add("solver", "stall, s", name, stall_s)
    if world.rank == 0:
        results.emit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
