"""torchao's quantized weights and low-bit optimizer state, alone and inside DTensors."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import relume
from tests.support.processes import torch_ranks
from tests.support.sharded import mesh
from tests.support.training import frozen

pytestmark = pytest.mark.slow
KINDS = ("AdamW8bit", "AdamW4bit", "AdamWFp8")


def build(kind, seed):
    import torchao.optim
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # its optimizers compile their step
    torch.manual_seed(seed)
    model, base = nn.Linear(128, 128), nn.Sequential(nn.Linear(128, 128, bias=False))
    quantize_(base, Int8WeightOnlyConfig())
    if dist.is_initialized():
        fully_shard(model, mesh=mesh(dp=dist.get_world_size()))
    return {"model": model, "base": base, "optimizer": getattr(torchao.optim, kind)(model.parameters())}


def moments(job):
    """Dequantized, and gathered from all ranks."""
    moment = job["optimizer"].state[job["model"].weight]["exp_avg"]
    parts = [getattr(moment, "_local_tensor", moment).dequantize()]
    if dist.is_initialized():
        dist.all_gather_object(gathered := [None] * dist.get_world_size(), parts[0])
        parts = gathered
    return torch.cat(parts)


def train(folder, total, seed):
    results = {}
    for kind in KINDS:
        job = build(kind, seed)
        with relume.Checkpointer(os.path.join(folder, kind)) as ckpt:
            ckpt.track(**job)
            for _ in ckpt.steps(total):
                job["model"](job["base"](torch.randn(4, 128))).square().mean().backward()
                job["optimizer"].step()
                job["optimizer"].zero_grad()
        weight = job["model"].weight
        results[kind] = frozen(
            [moments(job), weight.full_tensor() if dist.is_initialized() else weight, job["base"](torch.ones(128))]
        )
    return results


@pytest.mark.parametrize("ranks, others", [(0, [2]), (2, [4, 0])])
def test_they_resume_exactly_and_on_other_layouts(tmp_path, ranks, others):
    expected = torch_ranks(ranks, train, tmp_path / "whole", 4, 0)[0]
    torch_ranks(ranks, train, tmp_path / "cut", 2, 0)
    for size in (ranks, *others):
        found = torch_ranks(size, train, tmp_path / "cut", 4, 1)[0]
        assert [kind for kind in KINDS if found[kind] != expected[kind]] == [], size


def _quantized_shards(folder, seed):
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 8, bias=False))
    quantize_(model, int8_weight_only_quantized_training())
    if dist.is_initialized():
        fully_shard(model, mesh=mesh(dp=dist.get_world_size()))
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(model=model)
        ckpt.save(ckpt.resume() + 1)
    return getattr(model[0].weight, "_local_tensor", model[0].weight).dequantize().tolist()


def test_quantized_weights_reshard(tmp_path):
    first, *later = (
        [row for part in torch_ranks(size, _quantized_shards, tmp_path, size) for row in part] for size in (2, 4, 0)
    )
    assert later == [first, first]
