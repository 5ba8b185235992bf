"""Rows with shuffled ids against the same bytes as boxes: saved on 4 MPI ranks, and restored on 3.

python -m benchmarks.rows [ROWS]
"""

import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

import numpy as np

import relume

REPEATS = 5


def on_rank(folder, rows, width, kind, call):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    first, last = rows * world.rank // world.size, rows * (world.rank + 1) // world.size
    ids = np.arange(first, last)
    if kind == "ids":
        ids = np.random.default_rng(world.size).permutation(rows)[first:last].copy()
    local, times = np.ones((len(ids), width)), []
    shard = relume.Shard(local, **{"ids": ids} if kind == "ids" else {"offset": (first, 0)}, shape=(rows, width))

    def meet():
        request = world.Ibarrier()
        while not request.Test():  # MPI's own wait would spin, on fewer cores than ranks
            time.sleep(0.001)

    with relume.Checkpointer(folder, background=False) as ckpt:
        ckpt.track(cells=shard)
        for step in range(REPEATS + 2):
            local[:, 0] = ids + step if call == "save" else 0
            if step == REPEATS + 1:
                tracemalloc.start()
            meet()
            start_s = time.perf_counter()
            done = ckpt.save(step) if call == "save" else ckpt.resume()
            meet()
            times.append(time.perf_counter() - start_s)
            if call == "resume" and not np.array_equal(local[:, 0], ids + done):
                raise SystemExit("a wrong restore")
    extra = world.reduce(tracemalloc.get_traced_memory()[1] / local.nbytes, MPI.MAX)
    if world.rank == 0:
        print(json.dumps([times[0], median(times[1:-1]), extra]))


def measure(rows, width, kind):
    with tempfile.TemporaryDirectory() as folder:
        for ranks, call in ((4, "save"), (3, "resume")):
            launch = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable, "-m", __spec__.name]
            arguments = json.dumps([folder, rows, width, kind, call])
            yield json.loads(subprocess.check_output([*launch, "rank", arguments], stderr=subprocess.DEVNULL))


def main(rows=10_000_000):
    for width in (1, 8):
        (box_save, box_restore), (save, restore) = (measure(int(rows), width, kind) for kind in ("boxes", "ids"))
        print(f"{rows} rows of {8 * width} bytes, by ids and as boxes:")
        for name, ours, boxes in (("first save", save[0], box_save[0]), ("later save", save[1], box_save[1])):
            print(f"  {name}: {ours:.3f} s and {boxes:.3f} s, {ours / boxes:.2f} times")
        print(f"  restore: {restore[1]:.3f} s and {box_restore[1]:.3f} s, {restore[1] / box_restore[1]:.2f} times")
        print(f"  most extra memory, over a rank's own rows: {save[2]:.2f} to save, {restore[2]:.2f} to restore")


if __name__ == "__main__":
    on_rank(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["rank"] else main(*sys.argv[1:])
