"""The loader that a framework iterates, without a framework."""

import itertools
import random

import pytest
import torch
from torch.utils import data

from relume._frameworks.loaders import ResumableLoader, make_resumable
from relume.errors import CheckpointWarning, MismatchError
from relume.torch import DataLoader
from tests.frameworks.jobs import Stream


def make(size):
    return ResumableLoader(DataLoader(range(size), 2, collate_fn=list))


def test_another_length_is_refused_unless_the_counters_can_follow():
    with pytest.raises(MismatchError, match="had 8 samples and has 12 now"):
        make(12).restore(make(8).position(0), 0, 0)


def test_an_epoch_that_ran_out_before_the_framework_ended_it_is_not_repeated():
    first, resumed = make(8), make(8)
    list(first)
    assert resumed.restore(first.position(4), 0, 4) == 4
    resumed.set_epoch(0)
    assert list(resumed) == []
    resumed.begin(1)
    assert len(list(resumed)) == 4


class Wandering:
    """A sampler with a length, whose generator goes on from epoch to epoch."""

    def __init__(self):
        self.generator = random.Random(0)

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(self.generator.sample(range(8), 8))


class Batches:
    def __iter__(self):
        return ((at, torch.rand(()).item()) for at in range(4))


STREAMS = {
    "dataset": lambda: data.DataLoader(Stream(range(8)), 2, collate_fn=list),
    "sampler": lambda: data.DataLoader(range(8), 2, sampler=Wandering(), collate_fn=list),
    "other object": Batches,
}


def stream(name="dataset"):
    return make_resumable(STREAMS[name](), 1, None)


def run_epoch(loader, epoch, batches=4):
    """As a framework does, which stops by its own count."""
    loader.begin(epoch)
    return list(itertools.islice(loader, batches))


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_goes_on_after_the_batch_that_was_trained_on_and_not_the_one_fetched_ahead(name):
    whole, first, resumed = stream(name), stream(name), stream(name)
    expected = [run_epoch(whole, epoch) for epoch in range(3)]
    run_epoch(first, 0)
    run_epoch(first, 1, 3)
    assert resumed.restore(first.position(2), 1, 2) == 2
    assert list(resumed) == expected[1][2:]
    assert run_epoch(resumed, 2) == expected[2] != expected[1]


def test_a_sampler_keeps_its_generator_over_a_save_between_epochs():
    first, resumed = stream("sampler"), stream("sampler")
    run_epoch(first, 0)
    resumed.restore(first.position(0), 1, 0)
    assert run_epoch(resumed, 1) == run_epoch(first, 1)


def test_a_stream_of_an_earlier_release_goes_on_after_as_many_batches():
    resumed = stream()
    with pytest.warns(CheckpointWarning, match="earlier release") as caught:
        assert resumed.restore({"seed": 5, "ranks": 1, "first_batch": "8c1f"}, 2, 3) == 3
        assert list(resumed) == run_epoch(stream(), 2)[3:]
    assert len(caught) == 1
