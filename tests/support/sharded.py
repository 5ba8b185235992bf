"""One small network under every kind of parallelism, and its state as whole tensors."""

import logging
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import relume

_meshes = {}


class Net(nn.Module):
    """`head` has fewer rows than there are ranks, so some shards of it are empty."""

    def __init__(self, hidden=8):
        super().__init__()
        self.up = nn.Linear(5, hidden)
        self.down = nn.Linear(hidden, 6)
        self.head = nn.Linear(6, 2)

    def forward(self, inputs):
        return self.head(self.down(self.up(inputs).tanh()).tanh())


def mesh(**sizes):
    key = tuple(sizes.items())
    if key not in _meshes:
        _meshes[key] = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _meshes[key]


def spread(model, layout):
    if layout == "plain":
        return model
    if layout in ("ddp", "zero"):
        return DistributedDataParallel(model)
    size = dist.get_world_size()
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    if layout == "tp":
        return parallelize_module(model, mesh(tp=size), plan)
    if layout.endswith("+tp"):  # which leaves `head` to FSDP2 alone: one copy of it for each rank of "tp"
        whole = mesh(dp=size // 2, tp=2) if layout == "fsdp+tp" else mesh(copies=2, dp=size // 4, tp=2)
        parallelize_module(model, whole["tp"], plan)
        data = whole[whole.mesh_dim_names[:-1]]
    else:
        data = {"fsdp": lambda: mesh(dp=size), "hsdp": lambda: mesh(copies=2, dp=size // 2)}[layout]()
    fully_shard(model.up, mesh=data)
    return fully_shard(model, mesh=data)


def put_fsdp1_on_cpus():
    """For the rest of this process. The frameworks give it no device, or a numbered one, which torch refuses."""
    init = FullyShardedDataParallel.__init__

    def on_cpu(wrapper, *others, **named):
        init(wrapper, *others, **named | {"device_id": torch.device("cpu")})

    FullyShardedDataParallel.__init__ = on_cpu


def zero(*arguments, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import, and most ranks never need it

    return ZeroRedundancyOptimizer(*arguments, **options)


def build(layout, seed=0, kind=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = spread(Net(), layout)
    if layout == "zero":
        return {"model": model, "optimizer": zero(model.parameters(), kind, lr=0.01 + seed)}
    return {"model": model, "optimizer": kind(model.parameters(), lr=0.01 + seed, foreach=False)}


def loss_of(model, step, layout="fsdp"):
    share = 0 if "tp" in layout or layout == "plain" else dist.get_rank()
    inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(100 * step + share))
    return (model(inputs) - inputs[:, :2]).square().mean()


def train(job, steps, layout="fsdp"):
    for step in steps:
        loss_of(job["model"], step, layout).backward()
        job["optimizer"].step()
        job["optimizer"].zero_grad()


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def whole_state(job):
    """Weights, optimizer state and rate, gathered by torch alone."""
    model, optimizer = getattr(job["model"], "module", job["model"]), job["optimizer"]
    state = {name: full(value) for name, value in model.state_dict().items()}
    inner = getattr(optimizer, "optim", optimizer)
    for name, parameter in model.named_parameters():
        state |= {f"{name}:{key}": full(value) for key, value in sorted(inner.state.get(parameter, {}).items())}
    if inner is not optimizer:
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, state)
        state = {name: value for part in parts for name, value in part.items()}
    state["rate"] = torch.tensor([each.param_groups[0]["lr"] for each in (optimizer, inner)])
    return {name: value.numpy() for name, value in state.items()}  # a tensor takes a descriptor to reach a process


def assert_same(found, expected, what=""):
    found, expected = (tree_map_only(np.ndarray, torch.from_numpy, each) for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text: f"{what}: {text}")


def save(folder, objects, step=1, **options):
    with relume.Checkpointer(folder, **options) as ckpt:
        ckpt.track(**objects)
        ckpt.save(step, wait=True)


def resume(folder, objects, node=None, **options):
    with relume.Checkpointer(folder, node=node) as ckpt:
        ckpt.track(**objects)
        return ckpt.resume(required=True, **options)


@contextmanager
def said():
    """The lines that Relume prints meanwhile."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("relume").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("relume").removeHandler(handler)
