"""However a loop clears its gradients, a resume or a rollback at any step is exact, and keeps the live ones."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn

import relume
import relume.torch
from tests.support.alone import run
from tests.support.processes import torch_ranks

LAST = 6


class Net(nn.Module):
    """Its second layer has a gradient only in some steps."""

    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, step):
        hidden = self.always(torch.full([4], step / 10))
        return (self.sometimes(hidden) if step in (1, 4, 6) else hidden).square().sum()


class Synced(Net):
    def forward(self, step):
        return self.sometimes(self.always(torch.full([4], step / 7 + torch.distributed.get_rank()))).square().sum()


class LoadsItself(Net):
    def load_state_dict(self, state):
        return super().load_state_dict(state)


class Loop:
    def __init__(self, clear, when, window=1, kind=Net):
        torch.manual_seed(0)
        self.model = kind()
        self.parameters = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=0.1)
        self.objects = {"model": self.model, "optimizer": self.optimizer}
        self.clear, self.when, self.window = getattr(self, clear), when, window
        self.held = None
        if clear in ("flat", "graph"):
            self.hold()

    def hold(self):
        self.buffer = torch.zeros(40)
        for each, part in zip(self.parameters, self.buffer.split([16, 4, 16, 4]), strict=True):
            each.grad = part.view_as(each).data if type(self) is Replayed else part.view_as(each)
        self.held = [each.grad for each in self.parameters]

    def to_none(self, step):
        self.optimizer.zero_grad()

    def in_place(self, step):
        self.model.zero_grad(set_to_none=False)

    def through_data(self, step):
        for each in self.parameters:
            if each.grad is not None:
                each.grad.data.zero_()

    def flat(self, step):
        self.buffer.zero_()

    graph = through_data

    def now_and_then(self, step):
        if step % 2 == 0:
            for each in self.parameters:
                each.grad = None

    def never(self, step):
        pass

    def backward(self, step):
        self.model(step).backward()

    def step(self, step):
        if self.when == "before" and (step - 1) % self.window == 0:
            self.clear(step)
        self.backward(step)
        if step % self.window == 0:
            self.optimizer.step()
            if self.when == "after":
                self.clear(step)

    def end(self):
        assert self.held is None or all(
            each.grad is held for each, held in zip(self.parameters, self.held, strict=True)
        )
        return [each.tolist() for each in self.parameters]


class Replayed(Loop):
    """As a CUDA graph, it adds to the gradients' memory and moves no version."""

    def backward(self, step):
        found = torch.autograd.grad(self.model(step), self.parameters, materialize_grads=True)
        for held, gradient in zip(self.held, found, strict=True):
            held.data.add_(gradient)


def check(folder, make, steps):
    whole, saving = make(), make()
    for step in range(1, LAST + 1):
        whole.step(step)
    with relume.Checkpointer(folder, keep=None, background=False) as ckpt:
        ckpt.track(**saving.objects)
        ckpt.save(0)
        for step in range(1, LAST + 1):
            saving.step(step)
            if step in steps:
                ckpt.save(step)
    assert saving.end() == whole.end()
    for first in sorted(steps, reverse=True):
        for job in (make(), saving):  # a restart, and a rollback
            with relume.Checkpointer(folder, keep=None) as ckpt:
                ckpt.track(**job.objects)
                assert ckpt.resume(step=first) == first
                for step in range(first + 1, LAST + 1):
                    job.step(step)
            assert job.end() == whole.end(), (first, job is saving)


CLEARS = ["to_none", "in_place", "through_data", "flat", "now_and_then"]


@pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(
    ("clear", "when"),
    [("never", "after"), *((each, when) for each in [*CLEARS, "graph"] for when in ("before", "after"))],
)
def test_every_way_of_clearing_is_exact_from_the_first_step(tmp_path, clear, when, window):
    check(tmp_path, lambda: (Replayed if clear == "graph" else Loop)(clear, when, window), {0, 1, 2, 3, 4})


@pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
@pytest.mark.parametrize("clear", ["to_none", "flat", "never"])
def test_so_it_is_for_a_module_that_loads_itself(tmp_path, clear):
    check(tmp_path, lambda: Loop(clear, "before", kind=LoadsItself), {1, 3})


@pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
@pytest.mark.parametrize(
    "make", [lambda: Loop("flat", "before"), lambda: Replayed("graph", "before")], ids=["flat", "graph"]
)
def test_a_rollback_keeps_gradients_that_the_loop_has_taken_hold_of_since(tmp_path, make):
    job, whole = make(), make()
    job.optimizer.zero_grad()
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(**job.objects)
        ckpt.save(0)
        job.hold()
        job.step(1), job.step(2)
        ckpt.resume(step=0)
        job.step(1), whole.step(1)
    assert job.end() == whole.end()


def test_a_script_that_has_taken_to_a_flat_buffer_keeps_it(tmp_path):
    first, second = Loop("to_none", "before"), Loop("flat", "before")
    run(tmp_path, first.objects, 4, first.step)
    run(tmp_path, second.objects, 5, second.step)
    assert second.end() != first.end()


def test_a_step_that_calls_its_bases_does_not_make_gradients_look_kept(tmp_path):
    class Derived(torch.optim.AdamW):
        def step(self):
            super().step()

    job = Loop("to_none", "before")
    job.objects["optimizer"] = job.optimizer = Derived(job.parameters)
    run(tmp_path, job.objects, 6, job.step)
    run(tmp_path, (fresh := Loop("to_none", "before")).objects, 6)
    assert [each.grad for each in fresh.parameters] == [None] * 4


def test_nothing_is_put_on_a_gradient(tmp_path):
    job = Loop("in_place", "before")
    run(tmp_path, job.objects, 2, job.step)
    run(tmp_path, job.objects, 3, job.step)
    for each in job.parameters:
        assert not vars(each.grad) and b"relume" not in pickle.dumps(copy.deepcopy(each.grad))


def with_bucket_views(root):
    def wrapped():
        return nn.parallel.DistributedDataParallel(Synced(), gradient_as_bucket_view=True)

    for clear, when in [("never", "after"), ("to_none", "before"), ("in_place", "before"), ("in_place", "after")]:
        check(root / f"{clear} {when}", partial(Loop, clear, when, kind=wrapped), {0, 1, 2, 4})


@pytest.mark.slow
def test_so_it_is_for_views_of_ddps_buckets(tmp_path):
    torch_ranks(3, with_bucket_views, tmp_path)


def unsynced(folder, total):
    """The ranks' used gradients differ, and only one has any for the second layer."""
    job, rank = Loop("in_place", "before"), torch.distributed.get_rank()
    job.objects["optimizer"] = job.optimizer = torch.optim.SGD(job.parameters, lr=0)
    torch.set_default_device("meta")  # as "cuda" would, it shows any message that is not made on the host

    def step(number):
        with torch.device("cpu"):
            job.step(number + rank)

    rows = torch.zeros(6 // torch.distributed.get_world_size(), 4, device="cpu")
    shard = relume.Shard(rows, offset=[rank * len(rows), 0], shape=[6, 4])
    run(folder, job.objects | {"rows": shard, "same": torch.zeros(1 << 16, device="cpu")}, total, step)
    return job.end()


@pytest.mark.slow
def test_neither_used_gradients_nor_a_default_device_stand_in_the_way_of_other_ranks(tmp_path):
    assert torch_ranks(2, unsynced, tmp_path, 1)[:1] * 3 == torch_ranks(3, unsynced, tmp_path, 2)


@pytest.mark.parametrize("clear", ["to_none", "in_place", "flat"])
@pytest.mark.parametrize("has_checkpointer", [True, False])
@pytest.mark.parametrize("cut", [2, 3, 4])
def test_a_loop_may_clear_them_after_its_save(tmp_path, clear, has_checkpointer, cut):
    def train(folder, last):
        loop, path = Loop(clear, "never"), folder / "checkpoint_latest.pt"
        with relume.Checkpointer(folder / "run", every=1) as ckpt:
            ckpt.track(**loop.objects if has_checkpointer else {})
            done = ckpt.resume()
            if path.exists():
                relume.torch.load_checkpoint(path, loop.model, loop.optimizer)
            for step in range(done + 1, last + 1):
                loop.model(step).backward()
                loop.optimizer.step()
                ckpt.step(step)
                if not has_checkpointer:
                    relume.torch.save_checkpoint(folder, loop.model, loop.optimizer, None, step, 0, 0.0)
                loop.clear(step)
        return loop.end()

    train(tmp_path / "cut", cut)
    assert train(tmp_path / "cut", LAST) == train(tmp_path / "whole", LAST)
