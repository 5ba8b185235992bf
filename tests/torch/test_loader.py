import copy
import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import relume
from relume.errors import CheckpointError, CheckpointWarning, MismatchError
from relume.torch._loader import DataLoader

pytestmark = pytest.mark.filterwarnings("error::relume.errors.CheckpointWarning", "ignore:This DataLoader will")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Noisy(data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, random.gauss(0, 1), np.random.randn(), torch.randn(()).item()


def noisy_collate(samples):
    return samples, torch.rand(()).item()


def noisy(**options):
    return DataLoader(Noisy(), batch_size=3, shuffle=True, collate_fn=noisy_collate, **options)


def plain(size=10, batch_size=2, **options):
    return DataLoader(range(size), batch_size, collate_fn=list, **{"shuffle": True, **options})


def job(ranks, make=plain, state=None, **options):
    """With no default group a loader does not communicate, so a group with no back end can stand for each rank."""
    loaders = [make(group=dist.ProcessGroup(rank, ranks), **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def common_state(loaders):
    states = [loader.state_dict() for loader in loaders]
    assert all(state == states[0] for state in states)
    return json.loads(json.dumps(states[0]))


def take(batches, count):
    return list(itertools.islice(batches, count))


def flat(batches):
    return [sample for batch in batches for sample in batch]


def train(loader, limit=None):
    """The events of three epochs, each with the state that a save right after it would hold."""
    events = []
    for epoch in range(loader.epoch, 3):
        for batch in loader:
            if limit is not None and loader.batch_index > limit:
                break
            events.append(((epoch, loader.batch_index, batch), loader.state_dict()))
        if limit is not None:
            loader.set_epoch(epoch + 1)
        events.append(((epoch, "end"), loader.state_dict()))
    return events


@pytest.mark.parametrize("limit", [None, 1, 2])
@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (0, 2), (1, 2)])
def test_every_batch_and_end_of_epoch_runs_once_from_any_save(rank, ranks, limit):
    events = train(job(ranks, noisy)[rank], limit)
    assert len(events) == 3 * ((limit or 8 // ranks) + 1)
    for done, (_, state) in enumerate(events, start=1):
        assert train(job(ranks, noisy, state)[rank], limit) == events[done:]


def test_two_ranks_stopped_in_the_third_epoch_keep_its_order():
    expected = [take(loader.cycle(), 40) for loader in job(2, size=40)]
    loaders = job(2, size=40)
    for loader in loaders:
        take(loader.cycle(), 23)
    resumed = job(2, state=common_state(loaders), size=40)
    assert [(loader.epoch, loader.batch_index) for loader in resumed] == [(2, 3)] * 2
    assert [list(loader) + list(loader) for loader in resumed] == [batches[23:] for batches in expected]
    assert expected[0][:10] != expected[0][20:30]


def test_resume_loads_no_sample_twice():
    loaded = []
    loader, first = DataLoader(range(10), 2, collate_fn=loaded.extend), plain(shuffle=False)
    take(first, 3)
    loader.load_state_dict(first.state_dict())
    list(loader)
    assert loaded == [6, 7, 8, 9]


@pytest.mark.parametrize("done", [0, 3, 5, 6])
def test_iterators_follow_a_load_whenever_they_were_made(done):
    expected = take(plain().cycle(), 20)
    first = plain()
    take(first.cycle(), done)
    for used in (0, 1, 7):
        loader = plain(seed=99)
        batches = loader.cycle()
        take(batches, used)
        loader.load_state_dict(first.state_dict())
        assert take(batches, 20 - done) == expected[done:]
    loader = plain()
    batches = iter(loader)
    take(batches, 2)
    loader.load_state_dict(first.state_dict())
    assert list(batches) == expected[done : 5 if done <= 5 else 10]
    assert list(batches) == []


def test_a_save_after_a_break_keeps_the_rest_of_the_epoch():
    expected = take(plain().cycle(), 10)
    loader, resumed = plain(), plain()
    take(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert list(resumed) == expected[2:5]
    with pytest.warns(CheckpointWarning, match="set_epoch") as caught:
        assert list(loader) == expected[5:]
    assert caught[0].filename == __file__


def test_set_epoch_keeps_the_next_loop_in_that_epoch():
    loader = plain()
    start = take(loader, 2)
    loader.set_epoch(0)
    assert start + list(loader) == list(plain())


def test_a_look_at_the_first_batch_costs_nothing():
    loader = plain()
    next(iter(loader))
    assert train(loader) == train(plain())
    loader = plain()
    next(iter(loader))
    assert take(loader.cycle(), 7) == take(plain().cycle(), 7)


def test_a_look_after_a_resume_loses_no_batch():
    events, loader = train(plain()), plain()
    loader.load_state_dict(events[1][1])
    next(iter(loader))
    with pytest.warns(CheckpointWarning, match="repeated"):
        assert train(loader) == events[2:]


def test_interleaved_loops_are_refused():
    loader = plain()
    outer = loader.cycle()
    next(outer)
    list(loader)
    with pytest.raises(CheckpointError, match="second loader"):
        next(outer)


def test_a_failed_batch_is_kept_by_a_save_and_skipped_by_going_on():
    loader = DataLoader([1, 0, 2], collate_fn=lambda batch: 2 // batch[0])
    batches = iter(loader)
    assert next(batches) == 2
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert loader.state_dict()["offset"] == 1
    assert list(batches) == [1]


@pytest.mark.parametrize(
    ("size", "batch_size", "drop_last", "expected"),
    [
        (10, 2, False, [[[0, 3], [6, 9]], [[1, 4], [7]], [[2, 5], [8]]]),
        (7, 2, False, [[[0, 3], [4]], [[1], [5]], [[2], [6]]]),
        (4, 1, False, [[[0], [3]], [[1], [0]], [[2], [1]]]),
        (1, 2, False, [[[0]], [[0]], [[0]]]),
        (11, 2, True, [[[0, 3]], [[1, 4]], [[2, 5]]]),
        (0, 2, False, [[], [], []]),
    ],
)
def test_remainder_rule(size, batch_size, drop_last, expected):
    loaders = job(3, size=size, batch_size=batch_size, drop_last=drop_last, shuffle=False)
    assert [list(loader) for loader in loaders] == expected
    assert [len(loader) for loader in loaders] == [len(expected[0])] * 3


def test_repeated_reshards_see_each_sample_once():
    generator = random.Random(0)
    for _ in range(150):
        size, drop_last = generator.randrange(1, 90), generator.random() < 0.3
        state, seen = None, []
        while state is None or state["epoch"] == 0:
            ranks, batch_size, steps = (generator.randrange(1, 6) for _ in range(3))
            loaders = job(ranks, state=state, size=size, batch_size=batch_size, drop_last=drop_last)
            batches = [take(loader, steps) for loader in loaders]
            assert len({len(own) for own in batches}) == 1
            assert all(1 <= len(batch) <= batch_size for batch in flat(batches))
            left, new = size - len(set(seen)), flat(flat(batches))
            repeats = len(new) - len(set(new) - set(seen))
            assert repeats == 0 or (not drop_last and repeats < ranks and (batch_size == 1 or left < ranks))
            seen += new
            state = common_state(loaders)
        assert size - len(set(seen)) < (ranks * batch_size if drop_last else 1)


def test_the_default_group_is_looked_up_when_needed():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    shared, own = plain(8, shuffle=False), plain(8, shuffle=False, group="self")
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        assert (flat(shared), flat(own)) == ([1, 3, 5, 7], list(range(8)))
    finally:
        dist.destroy_process_group()


def test_shuffles_are_fair_and_large_ones_need_no_table():
    orders = Counter(map(tuple, take(plain(3, 3).cycle(), 600)))
    assert len(orders) == 6 and min(orders.values()) > 70
    order = flat(plain(70_001, 10_000))
    assert sorted(order) == list(range(70_001))
    assert abs(np.corrcoef(order, range(70_001))[0, 1]) < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    assert max(next(iter(plain(10**12, 64)))) > 10**11


def test_saved_positions_keep_their_meaning():
    # A change to the shuffle would repeat and lose samples in checkpoints that exist.
    assert next(iter(plain(10, 4, seed=0))) == [3, 6, 7, 9]
    assert next(iter(plain(10**6, 4, seed=0))) == [799767, 560233, 18575, 875860]


def test_augmentation_differs_by_batch_epoch_rank_and_seed():
    loaders = [*job(2, noisy), noisy(seed=1)]
    draws = [x for loader in loaders for samples, _ in take(loader.cycle(), 8) for s in samples for x in s[1:]]
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_global_generators_are_left_alone(workers):
    def draws(between):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        Noisy()[0]  # leaves a cached normal in each generator
        between()
        return Noisy()[0]

    sampler = data.WeightedRandomSampler([1.0] * 22, 5)
    assert draws(lambda: list(DataLoader(Noisy(), sampler=sampler, num_workers=workers))) == draws(lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 3, "persistent_workers": True, "prefetch_factor": 1},
        pytest.param({"num_workers": 1, "pin_memory": True}, marks=pytest.mark.filterwarnings("ignore:'pin_memory")),
    ],
)
def test_batches_are_the_same_at_any_number_of_workers(options):
    expected = take(noisy().cycle(), 20)
    loader, resumed = noisy(**options), noisy()
    batches = loader.cycle()
    assert take(batches, 5) == expected[:5]
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed.cycle(), 2) == expected[5:7]
    loader.load_state_dict(resumed.state_dict())  # while the workers hold batches from before
    assert take(batches, 13) == expected[7:]


@pytest.mark.slow
def test_spawned_workers():
    def make(**options):  # a spawned worker can't import this module's classes
        return DataLoader(range(3, 9), None, shuffle=True, collate_fn=torch.randperm, **options)

    spawned = make(num_workers=1, multiprocessing_context="spawn")
    assert [batch.tolist() for batch in spawned] == [batch.tolist() for batch in make()]


@pytest.mark.slow
def test_worker_init_fn_sees_the_programs_dataset():
    def prepare(worker_id):
        data.get_worker_info().dataset[0] = "prepared"

    loader = DataLoader(["raw"], None, num_workers=1, worker_init_fn=prepare, multiprocessing_context="fork")
    assert list(loader) == ["prepared"]


class Buckets:
    """Batches of uneven size, shuffled by a global generator."""

    def __len__(self):
        return 6

    def __iter__(self):
        batches = [[0], [1, 2], [3, 4, 5], [6], [7, 8], [9, 10, 11]]
        random.shuffle(batches)
        return iter(batches)


class Rotation:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(np.roll(np.arange(12), self.epoch))


SAMPLERS = {
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(12), 12), "batch_size": 2},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(2, 10), torch.Generator()), "batch_size": 2},
    "replacement": lambda: {"sampler": data.RandomSampler(range(12), True, 8)},
    "set_epoch": lambda: {"sampler": Rotation(), "batch_size": 2},
    "buckets": lambda: {"batch_sampler": Buckets()},
    "batch_sampler": lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(range(12)), 2, True)},
    "unbatched": lambda: {
        "sampler": data.BatchSampler(data.RandomSampler(range(12), generator=torch.Generator()), 2, True),
        "batch_size": None,
    },
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_resume_and_reshard(name):
    def make(**options):
        return DataLoader(np.arange(12), collate_fn=list, seed=3, **SAMPLERS[name](), **options)

    events = train(make())
    for done, (_, state) in enumerate(events, start=1):
        assert train(job(1, make, state)[0]) == events[done:]
    whole = make()
    epoch = list(whole)
    assert epoch != list(whole)
    rest = flat(flat(job(2, make, events[1][1])))
    assert sorted(rest) == sorted(flat(epoch[2:]))


@pytest.mark.parametrize(("size", "drop_last"), [(24, False), (26, True)])
def test_a_distributed_sampler_keeps_its_batches(size, drop_last):
    for rank in range(3):
        sampler = data.DistributedSampler(range(size), 3, rank, seed=5, drop_last=drop_last)
        loader = plain(size, 3, shuffle=False, sampler=sampler)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert list(loader) == list(data.DataLoader(range(size), 3, sampler=sampler, collate_fn=list))


def test_a_distributed_sampler_reshards():
    def make(ranks):
        samplers = [data.DistributedSampler(range(30), ranks, rank) for rank in range(ranks)]
        return [plain(30, shuffle=False, sampler=sampler) for sampler in samplers]

    before, after = make(4), make(2)
    seen = flat(flat(take(loader, 2) for loader in before))
    for loader in after:
        loader.load_state_dict(common_state(before))
    assert sorted(seen + flat(flat(after))) == list(range(30))


def test_a_generator_gives_the_seed_and_is_not_drawn_from():
    generator = torch.Generator().manual_seed(7)
    before = generator.get_state()
    assert list(plain(generator=generator)) == list(plain(seed=7)) != list(plain())
    assert torch.equal(generator.get_state(), before)


def test_getitems_default_collation_and_copies():
    class Bulk(list):
        def __getitems__(self, indices):
            return [-index for index in indices]

    loader = DataLoader(Bulk(range(3)), 2)
    assert isinstance(loader, data.DataLoader)
    assert [batch.tolist() for batch in loader] == [[0, -1], [-2]]
    assert copy.deepcopy(loader).state_dict() == loader.state_dict()


class OwnGenerator(Buckets):
    generator = random.Random(0)

    def __iter__(self):
        return iter(self.generator.sample(range(10), 6))


class Endless(Buckets):
    def __iter__(self):
        return itertools.repeat(0)


class Split(Buckets):
    num_replicas = 2

    def __iter__(self):
        return iter([[0], [2, 4], [6]])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: {"sampler": iter(range(3))}, [[0], [1], [2]]),
        (lambda: {"sampler": Endless()}, [[0]] * 9),
        (lambda: {"batch_sampler": Split()}, [[0], [2, 4], [6]]),
    ],
    ids=["no length", "no end", "own share"],
)
def test_a_sampler_that_cannot_list_the_epoch_keeps_its_order_and_resumes(make, expected):
    first, second = (DataLoader(range(10), collate_fn=list, **make()) for _ in range(2))
    batches = take(first, 2)
    second.load_state_dict(first.state_dict())
    assert batches + take(second, 7) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(data.ChainDataset([])), "no batch to give"),
        (lambda: plain(in_order=False), "timing"),
        (lambda: plain(group="all"), "ProcessGroup"),
        (lambda: plain(seed=1.5), "integer"),
        (lambda: plain(3, 4, drop_last=True), "drop_last=False"),
        (lambda: job(2, generator=torch.Generator())[0], "seed="),
        (lambda: DataLoader(range(10), sampler=OwnGenerator()), "two different orders"),
        (lambda: DataLoader([0, 1], sampler=data.DistributedSampler([0, 1], 2, 0), group="self"), "only one"),
    ],
)
def test_what_cannot_be_exact_is_refused(make, message):
    with pytest.raises(CheckpointError, match=message):
        next(make().cycle())


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({**plain().state_dict(), "dataset_length": None}, "dataset_length was None and is 10"),
        (plain(11, shuffle=False).state_dict(), "order was 'sequential' and is 'shuffled'"),
        ({**plain().state_dict(), "size": "10"}, "this version"),
        (plain(shuffle=False).state_dict(), "order was 'sequential' and is 'shuffled'"),
        ({**plain().state_dict(), "version": 2}, "this version"),
        ({**plain().state_dict(), "offset": -1}, "this version"),
        ({"_num_yielded": 3}, "this version"),
        (None, "this version"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    loader = plain()
    batches = iter(loader)
    first = next(batches)
    loader._relume_check(plain(seed=1).state_dict())
    for method in (loader._relume_check, loader.load_state_dict):
        with pytest.raises(MismatchError, match=message):
            method(state)
    assert [first, *batches] == list(plain())


def test_a_sampler_that_changed_is_caught():
    loader, changed = (DataLoader(range(4), sampler=order) for order in ([0, 1, 2, 3], [3, 2, 1, 0]))
    take(loader, 2)
    changed.load_state_dict(loader.state_dict())
    with pytest.raises(MismatchError, match="another order"):
        list(changed)
    changed.set_epoch(1)
    assert len(list(changed)) == 4


@pytest.mark.parametrize("stop", [2, 5, 7])
@pytest.mark.parametrize("batching", [{"batch_size": 2}, {}], ids=["samples", "whole batches"])
def test_a_sampler_that_the_run_moves_goes_on_as_it_would_have(tmp_path, stop, batching):
    class Pairs(data.BatchSampler):
        pass

    def run(folder, total):
        sampler, seen = data.WeightedRandomSampler(torch.ones(10), 10), []
        order = {"sampler": sampler} if batching else {"batch_sampler": Pairs(sampler, 2, False)}
        loader = DataLoader(range(10), **order, **batching)
        batches = loader.cycle()
        with relume.Checkpointer(tmp_path / folder) as ckpt:
            ckpt.track(data=loader, seen=seen)
            for _ in ckpt.steps(total):
                seen.append(next(batches).tolist())
                sampler.weights[seen[-1]] *= 3
        return seen

    run("cut", stop)
    run("cut", stop + 1)
    assert run("cut", 12) == run("whole", 12)


def test_an_unmoved_sampler_adds_nothing_to_the_state():
    loader = DataLoader(range(10), sampler=data.WeightedRandomSampler(torch.ones(10), 10))
    take(loader, 2)
    assert loader.state_dict().keys() == plain().state_dict().keys()


def test_a_rollback_undoes_moved_weights_and_a_script_keeps_its_own(tmp_path):
    def start(first):
        loader = DataLoader(range(10), 5, sampler=data.WeightedRandomSampler(torch.ones(10), 10))
        loader.sampler.weights[0] = first
        ckpt = relume.Checkpointer(tmp_path)
        ckpt.track(data=loader)
        ckpt.resume()
        return loader, ckpt

    loader, ckpt = start(2)
    list(loader)
    ckpt.save(1)
    loader.sampler.weights[1] = 9
    ckpt.resume()
    assert loader.sampler.weights[:2].tolist() == [2, 1]
    assert start(3)[0].sampler.weights[0] == 3


def test_an_epoch_goes_on_in_the_order_that_a_changed_sampler_gave():
    class Easiest(data.Sampler):
        first = 0

        def __len__(self):
            return 4

        def __iter__(self):
            return iter(np.arange(4) + self.first)

    loader, again = (DataLoader(range(9), sampler=Easiest()) for _ in range(2))
    loader.sampler.first = 3
    take(loader, 2)
    again.load_state_dict(state := loader.state_dict())
    assert [int(each) for each in again] == [5, 6] and state["drawn"].nbytes == 32
