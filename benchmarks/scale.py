"""What each rank spends as the job grows, with states so small that only the bookkeeping counts.

python -m benchmarks.scale mpi 16 64
python -m benchmarks.scale simulated 64 256 1024
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import wraps
from pathlib import Path

import numpy as np
import psutil

import relume

RANKS_PER_NODE, ARRAYS, ROWS = 4, 10, 96
REDUNDANCY = "xor:4"


class Meter:
    """Each rank's running totals, and how much each phase has added to them."""

    def __init__(self, levels):
        self.totals = defaultdict(Counter)
        self.phases = defaultdict(dict)
        self._levels = levels

    def count_collectives(self, kind):
        """Partners and parity move between a few ranks, whatever their number, so only collectives count."""
        for name, place in {"_gather": 1, "_all_to_all": 2}.items():
            setattr(kind, name, self._counting(getattr(kind, name), place))

    def _counting(self, method, place):
        @wraps(method)
        def counted(group, *arguments):
            self.totals[group.rank].update(collectives=1, received_kb=len(arguments[place]) / 1e3)
            return method(group, *arguments)

        return counted

    @contextmanager
    def phase(self, name, rank):
        before = self._levels(rank) | self.totals[rank]
        yield
        after = self._levels(rank) | self.totals[rank]
        self.phases[name][rank] = {key: value - before.get(key, 0) for key, value in after.items()}


def node_of(rank, size, first_size):
    """Every job has the same nodes."""
    return f"node{rank * (first_size // RANKS_PER_NODE) // size}"


def life(meter, checkpointer, rank, size, total_rows, names):
    """One job: a start, a resume, and then saves if there are names left for them."""
    first, last = total_rows * rank // size, total_rows * (rank + 1) // size
    arrays = [np.zeros(last - first) for _ in range(ARRAYS)]
    shards = [relume.Shard(each, offset=(first,), shape=(total_rows,)) for each in arrays]
    with meter.phase(names[0], rank):
        ckpt = checkpointer(redundancy=REDUNDANCY, node=node_of(rank, size, total_rows // ROWS), background=False)
        ckpt.track(fields=shards)
        done = ckpt.resume()
        ckpt.wait()  # for the renewal of redundancy
    if done and not all((each == np.arange(first, last) + done).all() for each in arrays):
        raise SystemExit("a wrong restore")
    for step, name in enumerate(names[1:], 1):
        for each in arrays:
            each[:] = np.arange(first, last) + step
        with meter.phase(name, rank):
            ckpt.save(step)
    ckpt.close()


def lives(size):
    """The ranks, the node that was lost before, and the phases of each job. A save rotates from the third on."""
    yield size, None, ["start", "first save", "save", "save"]
    yield size, None, ["resume"]
    yield size, "node1", ["resume, one disk lost"]
    yield size * 3 // 4, None, ["resume on 3/4 of the ranks"]


def on_mpi_rank(folder, total_rows, names):
    from mpi4py import MPI

    from relume._group.mpi import MpiGroup

    process, world = psutil.Process(), MPI.COMM_WORLD
    _ = relume.Checkpointer  # its import is no part of a start

    def levels(rank):
        memory = process.memory_info()
        own_mb = (memory.rss - memory.shared) / 1e6
        return {"cpu_s": time.process_time(), "memory_mb": own_mb, "descriptors": process.num_fds()}

    meter = Meter(levels)
    meter.count_collectives(MpiGroup)
    life(meter, lambda **options: relume.Checkpointer(folder, **options), world.rank, world.size, total_rows, names)
    os.write(1, json.dumps({name: each[world.rank] for name, each in meter.phases.items()}).encode() + b"\n")


def on_mpi(size):
    phases = defaultdict(dict)
    with tempfile.TemporaryDirectory() as root:
        for ranks, lost, names in lives(size):
            if lost:
                shutil.rmtree(Path(root, lost))
            arguments = json.dumps([f"{root}/{{node}}", size * ROWS, names])
            mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)]
            output = subprocess.check_output([*mpiexec, sys.executable, "-m", "benchmarks.scale", "rank", arguments])
            for rank, line in enumerate(output.splitlines()):
                for name, figures in json.loads(line).items():
                    phases[name][rank] = figures
            if len(names) > 1:
                newest = max(path.name for path in Path(root).glob("*/data/*"))
                files = len([*Path(root).glob(f"*/data/{newest}/*"), *Path(root).glob(f"*/commits/{newest}*")])
    return phases, files


def simulated(size):
    import greenlet

    from relume._state import variables
    from tests.simulator import scheduler
    from tests.simulator.job import Job
    from tests.simulator.network import SimulatedGroup
    from tests.simulator.plans import Plan, Setup
    from tests.simulator.program import _Checkpointer
    from tests.simulator.runtime import SimulatedRuntime
    from tests.simulator.world import World

    class ScaleJob(Job):
        def _main(self, rank):
            def checkpointer(**options):
                folder, group = self.folder(rank, self.disks[rank]), SimulatedGroup(self.network, rank)
                return _Checkpointer(SimulatedRuntime(self, rank), folder, group=group, **options)

            greenlet.getcurrent().rank = rank
            life(meter, checkpointer, rank, len(self.nodes), size * ROWS, names)

    def charge(event, greenlets):
        nonlocal switched_s
        now_s = time.thread_time()
        meter.totals[getattr(greenlets[0], "rank", None)].update(cpu_s=now_s - switched_s)
        switched_s = now_s

    def levels(rank):
        charge("", [greenlet.getcurrent()])
        return {"memory_mb": process.memory_info().rss / 1e6 / ranks, "descriptors": job.processes[rank].descriptors}

    process, meter, world = psutil.Process(), Meter(levels), World(Setup(size // RANKS_PER_NODE))
    meter.count_collectives(SimulatedGroup)
    scheduler._MOST_TURNS *= size
    variables.read = dict  # the script's variables would lead every rank through the whole simulated world
    switched_s = time.thread_time()
    greenlet.settrace(charge)
    for ranks, lost, names in lives(size):
        world.disks.pop(lost, None)
        world.placement = [node_of(rank, ranks, size) for rank in range(ranks)]
        job = ScaleJob(world, Plan(seed=len(meter.phases)))
        job.network.is_framed = True
        if job.run().scheduler.hang:
            raise SystemExit(job.scheduler.hang)
        if len(names) > 1:
            newest = max(world.records)
            files = sum(newest in name for disk in world.disks.values() for name in disk.files())
    return meter.phases, files


def main(kind, *sizes):
    if kind == "rank":
        on_mpi_rank(*json.loads(sizes[0]))
    elif len(sizes) > 1:  # memory that one size has freed would hide what the next takes
        for size in sizes:
            subprocess.run([sys.executable, "-m", "benchmarks.scale", kind, size], check=True)
    else:
        phases, files = {"mpi": on_mpi, "simulated": simulated}[kind](int(sizes[0]))
        print(f"{sizes[0]} ranks, {kind}: {files} files in a checkpoint. The worst rank's figures:")
        for name, ranks in phases.items():
            keys = "cpu_s", "memory_mb", "descriptors", "collectives", "received_kb"
            print(f"  {name:27}", *(f"{key} {max(each.get(key, 0) for each in ranks.values()):<8.4g}" for key in keys))


if __name__ == "__main__":
    main(*sys.argv[1:])
