"""Loaders through a real Checkpointer."""

import warnings
from functools import partial

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import relume
import relume.torch
from tests.support.processes import torch_ranks
from tests.support.training import rank, seed_all

EPOCHS = 4


class Augmented(data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(20))


LOADERS = {
    "relume": partial(relume.torch.DataLoader, Augmented(), batch_size=4, shuffle=True),
    "torchdata shuffled": partial(StatefulDataLoader, range(20), batch_size=4, shuffle=True),
    "torchdata iterable": partial(StatefulDataLoader, Counting(), batch_size=4),
}
"""Five batches an epoch, on each of two ranks."""

ACTIONS = 6 * EPOCHS
# Mid-epoch; in an epoch's last batch; after an epoch's end; mid-epoch again, at batch 3 of the third; the end.
STOPS = [2, 5, 6, 15, ACTIONS]


def actions(loader, progress):
    for epoch in range(getattr(loader, "epoch", progress["epoch"]), EPOCHS):
        for batch in loader:
            yield "batch", epoch, batch.tolist(), torch.rand(()).item()
        progress["epoch"] += 1
        yield "end", epoch, torch.rand(()).item()


def attempt(folder, until, seed):
    """Saves only where it stops. The step counts batches and ends of epochs."""
    results = {}
    for name, make in LOADERS.items():
        seed_all(10 * seed + rank())
        loader, progress, done = make(), {"epoch": 0}, []
        with relume.Checkpointer(folder / name) as ckpt:
            ckpt.track(data=loader, progress=progress)
            for step, action in enumerate(actions(loader, progress), ckpt.resume() + 1):
                done.append((step, *action))
                if step == until:
                    ckpt.save(step)
                    break
        results[name] = done
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("epochs")
    attempts = [torch_ranks(2, attempt, folder / "restarted", until, seed) for seed, until in enumerate(STOPS)]
    return torch_ranks(2, attempt, folder / "whole", None, 0), attempts


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADERS)
def test_every_batch_and_end_of_epoch_runs_once(runs, name):
    whole, attempts = runs
    for each in range(2):
        expected = whole[each][name]
        assert [action[1] for action in expected] == (["batch"] * 5 + ["end"]) * EPOCHS
        for start, stop, results in zip([0, *STOPS], STOPS, attempts, strict=False):
            assert results[each][name] == expected[start:stop]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 2, "snapshot_every_n_steps": 2}])
@pytest.mark.parametrize("dataset", [Counting(), range(20)], ids=["iterable", "map"])
def test_torchdata_with_workers_resumes_twice_in_one_epoch(tmp_path, dataset, options):
    seen = []
    for until in (3, 5, 7):
        loader = StatefulDataLoader(dataset, batch_size=2, **options)
        with relume.Checkpointer(tmp_path) as ckpt:
            ckpt.track(data=loader)
            ckpt.resume()
            batches = iter(loader)
            seen += [next(batches).tolist() for _ in ckpt.steps(until)]
    assert seen == [batch.tolist() for batch in StatefulDataLoader(dataset, batch_size=2, **options)][:7]


class Rotating(Counting):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([(at + self.epoch) % 8 for at in range(8)])


def by_sampler():
    sampler = data.DistributedSampler(range(8), 1, 0)
    return StatefulDataLoader(range(8), 2, sampler=sampler), sampler


def by_dataset(**options):
    loader = StatefulDataLoader(Rotating(), 2, **options)
    return loader, loader.dataset


@pytest.mark.parametrize("make", [by_sampler, by_dataset, partial(by_dataset, num_workers=1, persistent_workers=True)])
def test_torchdata_comes_back_in_its_epoch(tmp_path, make):
    def run(folder, until):
        loader, source = make()

        def batches():
            while True:
                yield from loader
                source.set_epoch(source.epoch + 1)

        with relume.Checkpointer(tmp_path / folder) as ckpt:
            ckpt.track(data=loader)
            endless = batches()
            return [next(endless).tolist() for _ in ckpt.steps(until)], source.epoch

    parts = [run("cut", until) for until in (6, 8, 14)]
    assert ([batch for part, _ in parts for batch in part], parts[-1][1]) == run("whole", 14)


class Forgetful(Counting):
    def set_epoch(self, epoch):
        self.seed = 7 + epoch


@pytest.mark.parametrize(
    ("dataset", "workers", "lost"),
    [(Augmented(), 1, ["augmentation"]), (Augmented(), 0, []), (Counting(), 1, []), (Forgetful(), 0, ["set_epoch"])],
)
def test_the_first_save_says_what_torchdata_loses(tmp_path, dataset, workers, lost):
    with warnings.catch_warnings(record=True) as caught, relume.Checkpointer(tmp_path) as ckpt:
        warnings.simplefilter("always")
        ckpt.track(data=StatefulDataLoader(dataset, num_workers=workers))
        ckpt.save(1)
        ckpt.save(2)
    said = [str(each.message) for each in caught if each.category is relume.CheckpointWarning]
    for words, text in zip(lost, said, strict=True):
        assert words in text and "relume.torch.DataLoader" in text


def test_a_plain_loader_is_refused(tmp_path):
    loader, ways_out = data.DataLoader(range(4)), r"no position to save\. Use relume\.torch\.DataLoader"
    with relume.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(relume.CheckpointError, match=ways_out):
            ckpt.track(data=loader)
        ckpt.track(data={"train": loader})
        with pytest.raises(relume.SaveError, match=f"data/train.*{ways_out}"):
            ckpt.save(1)
