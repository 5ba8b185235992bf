"""Replicas that drift apart are named, and are not stitched together."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

import relume
from relume._engine.save import replicas
from relume._state.memory import Memory
from tests.support.alone import heard
from tests.support.processes import torch_ranks


def _train(folder, total):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in "abc")))
    with heard() as warnings, relume.Checkpointer(folder, every=1) as ckpt:
        ckpt.track(model=model)
        for step in ckpt.steps(total):
            if (step, dist.get_rank()) == (2, 1):
                model.module[1].weight.data[7, 7] = 5
    return warnings, model.module[1].weight[7, 7].item() == 5


def _train_thrice(folder):
    return [_train(folder, total) for total in (3, 4, 5)]


@pytest.mark.slow
def test_the_tensor_and_the_odd_rank_are_named_and_each_rank_gets_its_own_back(tmp_path):
    everyone = torch_ranks(3, _train_thrice, tmp_path)
    (warning,) = (text for warnings, _ in everyone[0] for text in warnings)
    assert "rank 1 has other values in model/1.weight than rank 0, 2" in warning
    assert [[is_odd for _, is_odd in jobs] for jobs in everyone] == [[False] * 3, [True] * 3, [False] * 3]


def _save_distributed(folder):
    table = distribute_tensor(torch.zeros(8), init_device_mesh("cpu", (2,)), [Replicate()])
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(table=table)
        ckpt.save(1)
        table.to_local()[0] = dist.get_rank()
        with pytest.raises(relume.SaveError, match="has other values in table"):
            ckpt.save(2)
    return relume.open(folder).step


@pytest.mark.slow
def test_a_distributed_array_that_has_drifted_fails_the_save(tmp_path):
    assert torch_ranks(2, _save_distributed, tmp_path) == [1, 1]


@pytest.mark.parametrize("sizes", [[5], [3 << 20, 7, 0, 70 << 20], [(1 << 20) + 1] * 300, [1 << 34]])
def test_any_32_saves_in_a_row_cover_every_byte_and_each_takes_a_small_part(sizes):
    blocks = [(str(at), Memory((size,), 1, None)) for at, size in enumerate(sizes)]
    turns = [[(key, start, size) for key, _, start, size in replicas._due(blocks, turn)] for turn in range(5, 37)]
    assert sum(size for *_, size in {each for turn in turns for each in turn}) == sum(sizes)
    assert max(sum(size for *_, size in turn) for turn in turns) <= sum(sizes) / 32 + (5 << 20)
