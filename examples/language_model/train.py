"""Trains a small language model on Python's own documentation. Kill it, and run it again.

python examples/language_model/train.py runs/lm
torchrun --standalone --nproc-per-node=3 examples/language_model/train.py runs/lm
"""

from __future__ import annotations

import argparse
import hashlib
import logging
import math
import os
from contextlib import nullcontext
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from model import LanguageModel
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import relume
import relume.torch

CONTEXT = 64
WARM_UP_STEPS = 10

log = logging.getLogger("train")


class Passages(torch.utils.data.Dataset[Tensor]):
    """Windows of the text, each shifted at random."""

    def __init__(self) -> None:
        text = "\n".join(topics[name] for name in sorted(topics))
        self.tokens = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def __len__(self) -> int:
        return len(self.tokens) // CONTEXT - 1

    def __getitem__(self, index: int) -> Tensor:
        start = index * CONTEXT + int(torch.randint(CONTEXT, ()))
        return self.tokens[start : start + CONTEXT + 1].long()


def warm_up_then_cosine(total: int, step: int) -> float:
    if step < WARM_UP_STEPS:
        return (step + 1) / WARM_UP_STEPS
    return 0.55 + 0.45 * math.cos(math.pi * (step - WARM_UP_STEPS) / max(total - WARM_UP_STEPS, 1))


def fingerprint(model: nn.Module, optimizer: torch.optim.Optimizer) -> str:
    """A hash of the live weights, buffers, moments and learning rate, for comparing runs."""
    digest = hashlib.sha256(repr(optimizer.param_groups[0]["lr"]).encode())
    moments = [value for each in model.parameters() for _, value in sorted(optimizer.state.get(each, {}).items())]
    for tensor in (*model.parameters(), *model.buffers(), *moments):
        digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def choose_device() -> tuple[torch.device, str]:
    """This rank's device, and the backend that joins it to the others."""
    if not torch.cuda.is_available():
        return torch.device("cpu"), "gloo"
    # A resumed run can equal an uninterrupted one only if the kernels are repeatable.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    torch.cuda.set_device(device)
    return device, "nccl" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus else "gloo"  # NCCL shares no GPU


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    log.info("rank %d of %d is process %d", rank, ranks, os.getpid())
    log.info("rank %d runs on %s", rank, device)
    torch.manual_seed(options.seed + rank)  # each rank's own dropout; DDP copies rank 0's weights
    network = LanguageModel(CONTEXT).to(device)
    model = DistributedDataParallel(network) if ranks > 1 else network
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(warm_up_then_cosine, options.steps))
    loader = relume.torch.DataLoader(Passages(), options.batch_size, shuffle=True, drop_last=True, seed=options.seed)
    batches = loader.cycle()
    stats = {"tokens": 0}
    healing = {"watchdog": options.watchdog, "guard": options.guard}

    with relume.Checkpointer(options.directory, every=options.every, **healing) as ckpt:
        ckpt.track(model=model, optimizer=optimizer, scheduler=scheduler, data=loader, stats=stats)
        step = ckpt.resume()
        log.info("rank %d starts after step %d with state %s", rank, step, fingerprint(model, optimizer))

        for step in ckpt.steps(options.steps):
            loss = torch.zeros((), device=device)
            for left in reversed(range(options.accumulate)):
                tokens = next(batches).to(device)
                with model.no_sync() if ranks > 1 and left else nullcontext():
                    logits = model(tokens[:, :-1])
                    part = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) / options.accumulate
                    part.backward()
                loss += part.detach() / ranks
                stats["tokens"] += len(tokens) * CONTEXT * ranks
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            network.balance()

            ckpt.report(own_loss=loss * ranks)  # before the mean over ranks, so that the guard can name one
            if ranks > 1:
                dist.all_reduce(loss)
            ckpt.report(loss=loss)
            if rank == 0:
                position = f"epoch {loader.epoch} batch {loader.batch_index}/{len(loader)}"
                log.info("step %d %s tokens %d loss %.9g", step, position, stats["tokens"], loss.item())

    log.info("rank %d ends after step %d with state %s", rank, step, fingerprint(model, optimizer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", help='where checkpoints go; "{node}" in it stands for the name of each node')
    parser.add_argument("--steps", type=int, default=300, help="optimizer steps in all")
    parser.add_argument(
        "--every",
        type=lambda text: int(text) if text.isdecimal() else text,
        default=20,
        help='steps between saves, or a duration such as "30s"',
    )
    parser.add_argument("--batch-size", type=int, default=4, help="passages in each rank's batch")
    parser.add_argument("--accumulate", type=int, default=2, help="batches in a step")
    parser.add_argument("--watchdog", help='the longest that a step may take, such as "30s" or "auto"')
    parser.add_argument("--guard", action="store_const", const="own_loss", help="roll back a NaN or a spike")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)

    device, backend = choose_device()
    if "RANK" in os.environ:  # set by torchrun
        dist.init_process_group(backend)
    train(options, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
