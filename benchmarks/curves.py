"""Whether the real curves of the examples set the guard off. It exits with 1 if one does.

python -m benchmarks.curves [STEPS]
"""

import logging
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import relume

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path += [str(EXAMPLES / "knowledge_graph"), str(EXAMPLES / "heat")]


def language_model(seed, batch_size, accumulate, steps):
    options = {"steps": steps, "seed": seed, "batch-size": batch_size, "accumulate": accumulate, "every": steps}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, EXAMPLES / "language_model/train.py", folder]
        command += [f"--{name}={value}" for name, value in options.items()]
        output = subprocess.check_output(
            command, stderr=subprocess.STDOUT, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
    return [float(each) for each in re.findall(r"^step .* loss (\S+)$", output, re.M)]


def knowledge_graph(seed, batch_size, steps):
    import torch
    import torch.distributed as dist
    from graph import generate_graph
    from model import INITIAL_SCALE, ComplEx
    from table import ShardedTable, SparseAdam
    from train import parse, train_step

    import relume.torch

    options = parse(["unused"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(seed)
    graph = generate_graph(options.entities)
    model = ComplEx(None, len(graph.relations), options.width)
    dense = torch.optim.Adam(model.parameters(), lr=options.rate)
    model.entities = ShardedTable(len(graph.entities), options.width, INITIAL_SCALE, torch.device("cpu"))
    sparse = SparseAdam(model.entities, options.rate)
    for batch in islice(relume.torch.DataLoader(graph.train, batch_size, shuffle=True, seed=seed).cycle(), steps):
        yield train_step(model, dense, sparse, graph.both_ways(batch), options.negatives).mean().item()
    dist.destroy_process_group()


def heat(size, steps):
    """The residual. On a small plate it falls to rounding errors, and then to zero."""
    from mpi4py import MPI
    from plate import Band

    band = Band(MPI.COMM_SELF, size)
    old, new = np.zeros(band.shape), np.zeros(band.shape)
    for _ in range(steps):
        band.advance(old, new)
        yield float(np.linalg.norm(new - old))
        old, new = new, old


def alarms(curve):
    """What the guard, which sees nothing of a job but these values, has to say of them."""
    events = []
    with (
        tempfile.TemporaryDirectory() as folder,
        relume.Checkpointer(folder, every=500, guard="loss", on_event=events.append) as ckpt,
    ):
        ckpt.track(state={})
        for step in ckpt.steps(len(curve)):
            ckpt.report(loss=curve[step - 1])
    return [event for event in events if event["event"] in ("rollback", "accept")]


def main(steps=3000):
    logging.getLogger("relume").setLevel("WARNING")
    # The smallest batches give the noisiest curves.
    runs = [partial(language_model, *each) for each in ((1, 4, 2), (2, 4, 1), (3, 1, 1), (4, 1, 1))]
    runs += [partial(knowledge_graph, *each) for each in ((1, 256), (2, 256), (3, 32), (4, 1))]
    runs += [partial(heat, size) for size in (16, 256)]
    total = 0
    for run in runs:
        curve = list(run(int(steps)))
        total += (count := len(alarms(curve)))
        print(f"{run.func.__name__}{run.args}: {len(curve)} steps, {curve[0]:.3g} to {curve[-1]:.3g}, {count} alarms")
    sys.exit(bool(total))


if __name__ == "__main__":
    main(*sys.argv[1:])
