"""The seed of a loader that was given none."""

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from relume._frameworks.loaders import make_resumable
from relume.torch import DataLoader, _script_seed
from tests.support.alone import heard, run
from tests.support.processes import torch_ranks


class Noisy(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, torch.rand(()).item()


def shuffled(**options):
    return DataLoader(Noisy(), None, shuffle=True, collate_fn=tuple, **options)


def sampled(**options):
    return DataLoader(Noisy(), None, sampler=data.DistributedSampler(Noisy(), 1, 0), collate_fn=tuple, **options)


def epoch(make, seed):
    """The order and the noise. As with torch's loader, the script may seed after it has made the loader."""
    loader = make()
    before = torch.manual_seed(seed).get_state()
    samples = list(loader)
    assert torch.equal(torch.get_rng_state(), before)
    return list(zip(*samples, strict=True))


def test_order_and_augmentation_follow_manual_seed():
    first, again, other = (epoch(shuffled, seed) for seed in (1, 1, 2))
    assert first == again == epoch(lambda: shuffled(seed=1), 2)
    assert first[0] != other[0] and not set(first[1]) & set(other[1])


@pytest.mark.parametrize("is_a_frameworks", [False, True])
def test_under_a_distributed_sampler_only_the_augmentation_does(is_a_frameworks):
    def make(seed):
        return make_resumable(sampled(), seed, None) if is_a_frameworks else sampled()

    first, again, other = (epoch(lambda seed=seed: make(seed), seed) for seed in (1, 1, 2))
    assert first == again and first[0] == other[0] and not set(first[1]) & set(other[1])


@pytest.mark.parametrize("make", [shuffled, sampled])
@pytest.mark.parametrize("given", [{}, {"seed": 0}], ids=["followed", "as earlier releases had it"])
def test_a_run_under_way_keeps_its_seed_without_a_word(tmp_path, make, given):
    def job(folder, base, total, **options):
        torch.manual_seed(base)
        loader, seen = make(**options), []
        batches = loader.cycle()
        assert not run(tmp_path / folder, {"data": loader}, total, lambda step: seen.append(next(batches)))
        return seen

    assert job("run", 1, 5, **given) + job("run", 2, 9) + job("run", 3, 15) == job("whole", 1, 15, **given)


def on_ranks(folder):
    rank, seeds = dist.get_rank(), {}

    def note(name, loader):
        seeds[name] = loader.state_dict()["seed"], [index for index, _ in loader]

    torch.seed()
    note("unseeded", shuffled())
    for base in (10, 20):
        torch.manual_seed(base + rank)
        if rank == 0:
            list(shuffled())  # an evaluation that the others know nothing of
        note(base, shuffled())
    for base in (30, 40):
        if rank == 0:
            torch.manual_seed(base)
        note(base, shuffled())
    note("generator", shuffled(generator=torch.Generator().manual_seed(50 + rank)))
    torch.manual_seed(60 + rank)
    note("self", shuffled(group="self"))

    _script_seed._PATIENCE_S = 0
    torch.manual_seed(70 + rank)
    tracked, untracked = shuffled(), DataLoader(Noisy(), None)
    run(folder, {"data": tracked}, 0)
    with heard() as warnings:
        for turn in (1, 0):  # rank 1 is done with them before rank 0 starts
            if rank == turn:
                note("tracked", tracked)
                note("late", untracked)
            dist.barrier()
    if rank == 0:
        note("made apart", DataLoader(Noisy(), None))
    dist.barrier()
    if rank == 1:
        note("made apart", DataLoader(Noisy(), None))
        assert len(list(shuffled())) == 6
    return seeds, warnings


@pytest.mark.slow
def test_all_ranks_follow_one_seed(tmp_path):
    (first, warnings), (second, none) = torch_ranks(2, on_ranks, tmp_path)
    assert (first.pop("self")[0], second.pop("self")[0]) == (60, 61)
    for name, (seed, indices) in first.items():
        assert seed == second[name][0] and sorted(indices + second[name][1]) == list(range(12)), name
    assert [seed for seed, _ in first.values()][1:] == [10, 20, 30, 40, 50, 70, 71, 70]
    assert len(warnings) == 1 and "Rank 1 needed the loader" in warnings[0] and not none


def looks_before_joining(folder):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    torch.manual_seed(5 + rank)
    loader = shuffled()
    next(iter(loader))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    return loader.state_dict()["seed"]


@pytest.mark.slow
def test_a_look_at_the_data_before_the_group_exists_settles_nothing(tmp_path):
    assert torch_ranks(2, looks_before_joining, tmp_path) == [5, 5]
