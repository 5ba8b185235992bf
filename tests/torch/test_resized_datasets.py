"""A loader that resumes on a dataset of another length."""

import itertools
import json

import pytest
import torch.distributed as dist
from torch.utils import data

import relume
from relume.errors import CheckpointWarning
from relume.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("error::relume.errors.CheckpointWarning")

RELEASED = ("version", "dataset_length", "order", "seed", "epoch", "offset", "batch_index", "digest")


class Triples:
    def __init__(self, size):
        self.batches = [list(range(size))[start : start + 3] for start in range(0, size, 3)][::-1]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


REPEATED = {
    "sequential": lambda size: {},
    "shuffled": lambda size: {"shuffle": True},
    "distributed": lambda size: {"sampler": data.DistributedSampler(range(size), 1, 0)},
    "fixed subset": lambda size: {"sampler": data.SubsetRandomSampler(range(8))},
    "dropping": lambda size: {"shuffle": True, "drop_last": True},
}
CHANGED = {
    "weighted": lambda size: {"sampler": data.WeightedRandomSampler([1.0] * size, size)},
    "fixed count": lambda size: {"sampler": data.RandomSampler(range(size), num_samples=13)},
    "whole batches": lambda size: {"batch_sampler": Triples(size), "batch_size": 1},
}
ORDERS = REPEATED | CHANGED


def make(order, size, state=None, **options):
    loader = DataLoader(range(size), collate_fn=list, **{"batch_size": 2} | ORDERS[order](size) | options)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def take(batches, count):
    return list(itertools.islice(batches, count))


def epoch(order, size, number):
    loader = make(order, size)
    loader.set_epoch(number)
    return list(loader)


def saved_after(order, size, batches):
    loader = make(order, size)
    take(loader, batches)
    return loader.state_dict()


@pytest.mark.parametrize("size", [9, 20])
@pytest.mark.parametrize("order", ORDERS)
def test_between_epochs_the_dataset_is_taken_as_it_is(order, size):
    loader = make(order, size, saved_after(order, 13, None))
    assert (loader.epoch, list(loader)) == (1, epoch(order, size, 1))


@pytest.mark.parametrize("size", [9, 20])
@pytest.mark.parametrize("order", ORDERS)
def test_an_epoch_whose_last_batch_was_given_is_over(order, size):
    state, expected = saved_after(order, 13, len(make(order, 13))), epoch(order, size, 1)
    for saved in (state, make(order, size, state).state_dict(), make(order, 15, state).state_dict()):
        loader = make(order, size, saved)
        assert (loader.epoch, list(loader), list(loader)) == (0, [], expected)
        assert take(make(order, size, saved).cycle(), len(expected)) == expected


@pytest.mark.parametrize("order", REPEATED)
def test_a_grown_dataset_finishes_the_epoch_with_what_it_had_left(order):
    expected = epoch(order, 13, 0)[1:] + epoch(order, 20, 1)
    with pytest.warns(CheckpointWarning, match="had 13 samples.*has 20 now.*goes on") as caught:
        loader = make(order, 20, saved_after(order, 13, 1))
    assert (len(caught), loader.batch_index) == (1, 1)
    for batch in expected:
        loader = make(order, 20, loader.state_dict())
        assert next(loader.cycle()) == batch


@pytest.mark.parametrize("order", ["sequential", "shuffled", "distributed"])
def test_a_dataset_that_grows_twice_in_an_epoch_on_changing_ranks(order):
    state, seen = None, []
    for size, ranks, steps in [(24, 2, 1), (30, 3, 1), (41, 1, None)]:
        loaders = []
        for rank in range(ranks):
            place = {"group": dist.ProcessGroup(rank, ranks)}
            if order == "distributed":
                place = {"sampler": data.DistributedSampler(range(size), ranks, rank)}
            loaders.append(make(order, size, **place))
            if state:
                with pytest.warns(CheckpointWarning, match="goes on"):
                    loaders[-1].load_state_dict(state)
            seen += itertools.chain(*take(loaders[-1], steps))
        state = loaders[0].state_dict()
        assert all(each.state_dict() == state for each in loaders)
    assert sorted(seen) == list(range(24))
    assert sorted(itertools.chain(*loaders[0])) == list(range(41))


@pytest.mark.parametrize(("order", "size"), [*((order, 9) for order in ORDERS), *((order, 20) for order in CHANGED)])
def test_any_other_epoch_starts_over(order, size):
    with pytest.warns(CheckpointWarning, match=f"had 13 samples.*has {size} now.*starts over") as caught:
        loader = make(order, size, saved_after(order, 13, 2))
    assert (len(caught), loader.epoch, loader.batch_index) == (1, 0, 0)
    assert list(make(order, size, loader.state_dict())) == list(loader) == epoch(order, size, 0)


@pytest.mark.parametrize("order", ORDERS)
def test_states_of_the_first_release(order):
    def released(batches):
        return {name: saved_after(order, 13, batches)[name] for name in RELEASED}

    whole = epoch(order, 13, 0)
    for batches in range(len(whole) + 1):
        assert list(make(order, 13, released(batches))) == whole[batches:]
    with pytest.warns(CheckpointWarning):
        assert list(make(order, 20, released(2))) == (whole[2:] if order in REPEATED else epoch(order, 20, 0))
    if order in (*REPEATED, "weighted"):
        assert list(make(order, 9, released(len(whole)))) == list(make(order, 20, released(len(whole)))) == []


def test_a_check_changes_nothing_and_says_nothing():
    loader = make("shuffled", 20, seed=5)
    batches = iter(loader)
    first, state = next(batches), loader.state_dict()
    loader._relume_check(saved_after("shuffled", 13, 2))
    assert (loader.state_dict(), loader._relume_settings()) == (state, {})
    assert [first, *batches] == list(make("shuffled", 20, seed=5))


def test_a_dataset_that_shrinks_after_the_load_is_not_read_past_its_end():
    samples = list(range(13))
    loader = DataLoader(samples, 2, collate_fn=list)
    loader.load_state_dict(saved_after("sequential", 13, 2))
    del samples[6:]
    with pytest.warns(CheckpointWarning, match="starts over"):
        assert list(loader) == [[0, 1], [2, 3], [4, 5]]


class Samples(list):
    def state_dict(self):
        return {"samples": list(self)}

    def load_state_dict(self, state):
        self[:] = state["samples"]


def test_a_tracked_dataset_that_grew_before_the_save(tmp_path):
    def open_run(size):
        samples, ckpt = Samples(range(size)), relume.Checkpointer(tmp_path)
        loader = DataLoader(samples, 2, collate_fn=list)
        ckpt.track(samples=samples, data=loader)
        return samples, loader, ckpt

    samples, loader, ckpt = open_run(6)
    with ckpt:
        take(loader, 2)
        samples += [6, 7]
        ckpt.save(2)
    _, loader, ckpt = open_run(1)
    with ckpt:
        ckpt.resume()
    with pytest.warns(CheckpointWarning, match="had 6 samples.*has 8 now"):
        assert take(loader.cycle(), 5) == [[4, 5], [0, 1], [2, 3], [4, 5], [6, 7]]
