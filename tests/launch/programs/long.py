"""Jobs that dawdle until a file named `hurry` appears, so that a test can do things to them on the way."""

import hashlib
import os
import time

import relume
from tests.launch.programs.state import State

STEPS = 1500


def _steps(world, ckpt):
    first = ckpt.resume()
    for step in ckpt.steps(STEPS):
        yield step
        if step == first + 41:
            world.say("running", resumed=first, pid=os.getpid(), node=os.environ.get("SLURMD_NODENAME"))
        if world.rank == 1 and os.path.exists("raise"):
            os.remove("raise")
            raise ZeroDivisionError("a bug on one rank")
        if world.rank == 0 and os.path.exists("stall"):
            os.remove("stall")
            world.say("stalling")
            time.sleep(5)
        if not os.path.exists("hurry"):
            time.sleep(0.02 if step < first + 41 else 0.3)


def _checkpointer(world, options):
    return relume.Checkpointer("disks/{node}", every=20, node=os.environ.get("SLURMD_NODENAME", world.node), **options)


def simulate(world, options=None):
    with _checkpointer(world, options or {}) as ckpt:
        state = State(world.rank, world.size).tracked_by(ckpt)
        for _ in _steps(world, ckpt):
            state.advance()
            world.barrier()
    world.say("done", digest=state.digest())


def train(world, options=None):
    import torch

    from relume.torch import DataLoader

    torch.manual_seed(world.rank)
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(torch.linspace(-1, 1, 400).view(100, 4), 2, shuffle=True, drop_last=True, seed=1)
    batches = loader.cycle()
    with _checkpointer(world, options or {}) as ckpt:
        ckpt.track(model=model, optimizer=optimizer, data=loader)
        for _ in _steps(world, ckpt):
            (model(next(batches)) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    world.say("done", digest=hashlib.sha256(weights.numpy().tobytes()).hexdigest())
