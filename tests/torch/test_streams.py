"""Relume's loader over iterable datasets, and over samplers that can't list an epoch."""

import itertools
import random
import time
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import relume.torch
from tests.support.alone import heard
from tests.support.processes import torch_ranks
from tests.torch.streams import Numbers, Telling, assert_resumes, taken


def numbers_in(batches):
    return [int(row[0]) for batch in batches for row in batch]


class Restless(data.IterableDataset):
    """Each pass changes it."""

    def __init__(self):
        self.passes, self.rng, self.files = 0, np.random.default_rng(0), list(range(60))

    def __iter__(self):
        self.passes += 1
        self.rng.shuffle(self.files)
        return (torch.tensor([each, self.passes + self.rng.random()]) for each in self.files)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Numbers, Telling, lambda: Telling(lag=1), Restless])
def test_a_resume_has_the_very_batches_and_an_epoch_has_each_sample_once(make, workers):
    per_epoch = 15 if make is Restless or not workers else 16
    batches = assert_resumes(make, 36, [1, 14, per_epoch, per_epoch + 13], num_workers=workers)
    assert sorted(numbers_in(batches[:per_epoch])) == list(range(60))


class Untidy(data.IterableDataset):
    """It shuffles its arrays and lists in place, and leaves samples over for the next pass."""

    def __init__(self):
        self.order, self.files, self.left = np.arange(5), [Path(str(at)) for at in range(5)], deque()

    def __iter__(self):
        np.random.shuffle(self.order), random.shuffle(self.files)
        for at, file in zip(self.order.tolist(), self.files, strict=True):
            self.left.append((at, int(file.name)))
            if len(self.left) == 3:
                yield torch.tensor([self.left.popleft(), self.left.popleft()])


class Sticky(Telling):
    """It keeps the state that it was given."""

    def __iter__(self):
        for self.done in range(self.start + 1, self.size + 1):  # noqa: B020
            yield self.done


@pytest.mark.parametrize("make", [Untidy, Sticky])
def test_what_a_source_carries_into_the_next_epoch_comes_back(tmp_path, make):
    def epochs(folder, until):
        loader, seen = relume.torch.DataLoader(make(), 2, seed=1), []
        with relume.Checkpointer(folder) as ckpt:
            ckpt.track(data=loader, seen=seen)
            ckpt.resume()
            while len(seen) < until:
                seen += taken(loader, until - len(seen))
            ckpt.save(until)
        return seen

    assert [epochs(tmp_path / "cut", until) for until in (1, 3, 4, 20, 70)][-1] == epochs(tmp_path / "whole", 70)


def test_persistent_workers_carry_what_they_do_under_torch():
    batches = assert_resumes(Restless, 40, [7, 15, 22], num_workers=1, persistent_workers=True)
    theirs = data.DataLoader(Restless(), 4, num_workers=1, persistent_workers=True)
    assert batches[:30] == taken(theirs, 15) + taken(theirs, 15)


def loader_after(dataset, batches, **options):
    loader = relume.torch.DataLoader(dataset, 4, seed=1, **options)
    taken(loader.cycle(), batches)
    return loader


def test_a_source_with_a_state_is_not_read_again(capsys):
    state, resumed = loader_after(Telling(4000), 900).state_dict(), loader_after(Telling(4000), 0)
    resumed.load_state_dict(state)
    Telling.reads = 0
    assert numbers_in(taken(resumed, 1)) == [3600, 3601, 3602, 3603]
    assert Telling.reads < 32 and capsys.readouterr().err == ""


def test_the_cost_of_reading_again_is_told_at_the_first_save_and_at_the_resume(capsys):
    loader = loader_after(Numbers(), 5)
    state, _ = loader.state_dict(), loader.state_dict()
    assert capsys.readouterr().err.count("for every 1,000 batches") == 1
    loader.load_state_dict(state)
    taken(loader, 1)
    assert "reading epoch 0 again" in capsys.readouterr().err


@pytest.mark.parametrize(("start", "words"), [(0, "starts with other"), (10, "gives other samples")])
def test_a_source_that_does_not_repeat_itself_is_found_out(start, words):
    class Live(data.IterableDataset):
        def __iter__(self):
            return itertools.chain(range(start), iter(time.monotonic_ns, 0))

    loader = loader_after(Live(), 5)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(relume.MismatchError, match=words):
        taken(loader, 1)
    loader.set_epoch(loader.epoch + 1)
    assert len(taken(loader, 3)) == 3


def test_other_workers_and_another_batch_size_take_up_what_is_left():
    first = relume.torch.DataLoader(Numbers(), 4, num_workers=2, seed=1)
    seen, second = numbers_in(taken(first, 5)), relume.torch.DataLoader(Numbers(), 7, seed=1)
    second.load_state_dict(first.state_dict())
    assert sorted(seen + numbers_in(second)) == sorted(numbers_in(second)) == list(range(60))


@pytest.mark.parametrize(("calls", "expected"), [(False, [0, 1, 2]), (True, [10, 11, 12])])
def test_the_source_hears_of_each_epoch_unless_the_script_tells_it(calls, expected):
    class Epochs(data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    loader, seen = relume.torch.DataLoader(Epochs(), None), []
    for epoch in range(3):
        if calls:
            loader.dataset.set_epoch(epoch + 10)
        seen += loader
    assert (seen, loader.epoch) == (expected, 3)


def test_a_batch_that_fails_is_skipped_as_in_torch():
    batches = iter(relume.torch.DataLoader(Telling(), 4, collate_fn=lambda rows: 8 // (int(rows[0][0]) - 4)))
    assert next(batches) == -2
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(batches) == 2


class Buckets:
    """Batches of any size, with no length, and with a generator that goes on from epoch to epoch."""

    def __init__(self):
        self.rng = random.Random(3)

    def __iter__(self):
        order = self.rng.sample(range(60), 60)
        while order:
            yield [order.pop() for _ in range(min(self.rng.randint(1, 9), len(order)))]


class Counted(Buckets):
    def __len__(self):
        return 12


class InTurns:
    """It shares its generator with its parts."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(5)
        halves = (data.SubsetRandomSampler(range(at, 60, 2), self.generator) for at in (0, 1))
        self.parts = [data.BatchSampler(each, 5, False) for each in halves]

    def __len__(self):
        return 12

    def __iter__(self):
        return itertools.chain.from_iterable(zip(*self.parts, strict=True))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", [Buckets, Counted, InTurns])
def test_a_sampler_keeps_the_order_that_the_script_had(sampler, workers):
    def loader():
        return relume.torch.DataLoader(range(60), batch_sampler=sampler(), num_workers=workers)

    own, found, state = sampler(), [], loader().state_dict()
    for count in (5, 9, 14):
        (resumed := loader()).load_state_dict(state)
        found += taken(resumed.cycle(), count)
        state = resumed.state_dict()
    assert found == [*own, *own, *own][:28]


class OwnShare:
    def __len__(self):
        return 60 // dist.get_world_size()

    def __iter__(self):
        return iter(range(dist.get_rank(), 60, dist.get_world_size()))


_SOURCES = {
    "whole": lambda: {"dataset": Numbers(), "num_workers": 2, "multiprocessing_context": "fork"},
    "telling": lambda: {"dataset": Telling()},
    "split": lambda: {"dataset": Numbers(splits_ranks=True), "num_workers": 2, "multiprocessing_context": "fork"},
    "sampler": lambda: {"dataset": torch.arange(60)[:, None], "sampler": OwnShare()},
    "indices": lambda: {"dataset": torch.arange(60)[:, None], "sampler": data.SubsetRandomSampler([*OwnShare()])},
}


def _read(folder, until):
    found = {}
    for name, make in _SOURCES.items():
        loader = relume.torch.DataLoader(**make(), batch_size=3, seed=1)
        with heard() as warnings, relume.Checkpointer(folder / name) as ckpt:
            ckpt.track(data=loader)
            step = ckpt.resume()
            seen = numbers_in(itertools.islice(loader, until))
            ckpt.save(step + 1)
        found[name] = seen, warnings
    return found


@pytest.mark.slow
def test_ranks_get_disjoint_samples_and_another_number_of_them_goes_on(tmp_path):
    first, second = torch_ranks(2, _read, tmp_path, 4), torch_ranks(3, _read, tmp_path, None)
    for name in _SOURCES:
        before, after = ([at for each in ranks for at in each[name][0]] for ranks in (first, second))
        assert len(set(before)) == len(before) == 24
        if name in ("whole", "telling"):
            assert (sorted(before + after), second[0][name][1]) == (list(range(60)), [])
        else:
            assert sorted(after) == list(range(60))
            assert "8 of its batches come again" in second[0][name][1][0]


def _read_unevenly():
    loader, counts = relume.torch.DataLoader(Numbers(20 + 10 * dist.get_rank()), 4, seed=1), []
    with heard() as warnings:
        for _ in range(2):
            counts.append(len([dist.barrier() for _ in loader]))
    return counts, warnings


@pytest.mark.slow
def test_no_rank_hangs_when_a_share_ends_early():
    (counts, (warning,)), other = torch_ranks(2, _read_unevenly)
    assert (counts, other) == ([5, 5], ([5, 5], []))
    assert "rank 0 has run out after 5 batches" in warning
