"""A transformer under FSDP2 with AdamW: on 2 ranks save and restore, then on 3 restore what they left."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import relume
from benchmarks.contenders import Dcp
from benchmarks.measure import Results, evict, seconds


def main(folder: Path, rounds: int) -> None:
    dist.init_process_group("gloo")
    results, is_first, size = Results(), dist.get_rank() == 0, dist.get_world_size()
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(8)))
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 1, 768)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()

    def with_dcp(path: Path, is_saving: bool, dcp: Dcp) -> None:
        weights, moments = get_state_dict(model, optimizer)
        (dcp.save if is_saving else dcp.load)({"model": weights, "optimizer": moments}, path)
        if not is_saving:
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    def with_relume(path: Path, is_saving: bool, _: None) -> None:
        with relume.Checkpointer(path, background=False) as ckpt:
            ckpt.track(model=model, optimizer=optimizer)
            ckpt.save(1) if is_saving else ckpt.resume(required=True)

    def timed(action: Callable[..., None], *arguments: object) -> float:
        dist.barrier()
        return seconds(lambda: (action(*arguments), dist.barrier()))

    contenders = {
        "Relume": (with_relume, None),
        "DCP": (with_dcp, Dcp(is_tuned=False)),
        "DCP, tuned": (with_dcp, Dcp(is_tuned=True)),
    }
    for _ in range(rounds):
        for name, (action, tool) in contenders.items():
            path = folder / name
            if size == 2:
                if is_first:
                    shutil.rmtree(path, ignore_errors=True)
                results.add("FSDP2", "blocking save, s", name, timed(action, path, True, tool))
            if name != "DCP, tuned":
                if is_first:
                    evict(path)
                results.add("FSDP2", f"restore on {size}, s", name, timed(action, path, False, tool))
    if is_first:
        results.emit()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
