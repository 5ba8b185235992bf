"""What a module's and an optimizer's checkpoint holds, and what it loads into."""

import copy
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import relume
from relume._storage import Folder
from tests.support.alone import resume, save
from tests.support.training import WIDTH, Job, adamw, frozen, network
from tests.torch.test_exact import Drifting, Noisy, ZeroesFirst, tied


def trained(job, steps=2):
    for step in range(1, steps + 1):
        job.step(step)
    return job


def compiled(model):
    return torch.compile(model, backend="eager")


def each_block(wrap):
    return lambda model: nn.Sequential(*map(wrap, model))


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "compiled": compiled,
    "compiled blocks": each_block(compiled),
    "checkpointed blocks": each_block(checkpoint_wrapper),
    "all at once": lambda model: compiled(
        DistributedDataParallel(each_block(lambda block: compiled(checkpoint_wrapper(block)))(model))
    ),
}


@pytest.fixture
def lone_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("saved_as", WRAPPERS)
def test_wrappers_load_each_others_checkpoints(tmp_path, lone_group, saved_as):
    def make():
        return Job(lambda: nn.Sequential(network(nn.BatchNorm1d(WIDTH)), network(Noisy(), Drifting())))

    saved = trained(make())
    save(tmp_path, model=WRAPPERS[saved_as](saved.model), optimizer=saved.optimizer)
    assert list(relume.open(tmp_path)["model"]) == list(saved.model.state_dict())
    for name, wrap in WRAPPERS.items():
        fresh = make()
        resume(tmp_path, model=wrap(fresh.model), optimizer=fresh.optimizer)
        assert fresh.live() == saved.live(), name


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: network(nn.Linear(WIDTH, WIDTH)), "model/4.weight is not in the checkpoint"),
        (lambda: network()[:1], "model/3.weight is in the checkpoint, and not here"),
        (lambda: nn.Sequential(*network()[:3], nn.Linear(WIDTH, 3)), "model/3.weight"),
    ],
)
def test_a_real_mismatch_is_an_error_that_changes_nothing(tmp_path, other, message):
    save(tmp_path, model=network())
    model = other()
    before = frozen(model), frozen(torch.get_rng_state())
    with pytest.raises(relume.MismatchError, match=message):
        resume(tmp_path, model=compiled(model))
    assert (frozen(model), frozen(torch.get_rng_state())) == before


def test_an_overlapped_zero_is_refused_by_name(tmp_path, lone_group):
    model = network()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, overlap_with_ddp=True)
    with pytest.raises(relume.CheckpointError, match="overlap_with_ddp=True"):
        save(tmp_path, model=model, optimizer=optimizer)
    assert relume.checkpoints(tmp_path) == []


def test_ties_and_storage_survive(tmp_path):
    saved, fresh = trained(Job(tied)), Job(tied)
    save(tmp_path, **saved.objects)
    before = [(id(each), each.data_ptr()) for each in fresh.model.parameters()]
    resume(tmp_path, **fresh.objects)
    assert fresh.live() == saved.live()
    assert fresh.model[0].weight is fresh.model[-1].weight
    assert [(id(each), each.data_ptr()) for each in fresh.model.parameters()] == before


def test_untied_weights_do_not_load_into_tied_ones(tmp_path):
    save(tmp_path, model=network())
    with pytest.raises(relume.MismatchError, match="weight"):
        resume(tmp_path, model=tied())


def test_optimizer_state_follows_names_and_takes_no_step(tmp_path):
    saved = trained(Job())
    save(tmp_path, **saved.objects)
    fresh, steps = Job(optimizer=lambda parameters: adamw(list(parameters)[::-1])), []
    fresh.optimizer.register_step_pre_hook(lambda *arguments: steps.append(1))
    resume(tmp_path, **fresh.objects)
    for mine, theirs in zip(fresh.model.parameters(), saved.model.parameters(), strict=True):
        assert frozen(fresh.optimizer.state[mine]) == frozen(saved.optimizer.state[theirs])
    assert not steps


def test_a_fresh_optimizer_stays_fresh_and_a_used_one_becomes_so(tmp_path):
    saved, used = Job(), trained(Job())
    save(tmp_path, **saved.objects)
    assert not saved.optimizer.state
    resume(tmp_path, **used.objects)
    assert not used.optimizer.state
    assert used.live() == saved.live()


def test_a_used_scaler_takes_the_saved_scale(tmp_path):
    def scaler_after(steps, scale):
        job, scaler = Job(), torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=4)
        for _ in range(steps):
            scaler.scale(job.loss()).backward()
            scaler.step(job.optimizer)
            scaler.update()
        return scaler

    save(tmp_path, scaler=scaler_after(7, 1234.0))
    for scaler in (scaler_after(0, 2.0), scaler_after(1, 2.0)):
        resume(tmp_path, scaler=scaler)
        assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (2468.0, 3)


def test_gradients_that_the_loop_drops_are_not_stored(tmp_path):
    def large():
        return network(nn.Linear(WIDTH, 30_000), nn.Linear(30_000, WIDTH))

    jobs = {
        "none": Job(large),
        "zeroed": Job(large, set_to_none=False),
        "spent": ZeroesFirst(large),
        "pending": Job(large, accumulate=2),
    }
    copies = {}
    for name, job in jobs.items():
        with relume.Checkpointer(tmp_path / name) as ckpt:
            ckpt.track(**job.objects)
            trained(job, 3)
            ckpt.save(1)
        size_bytes = sum(each.stat().st_size for each in (tmp_path / name).rglob("*.safetensors"))
        copies[name] = round(size_bytes / sum(each.nbytes for each in job.model.parameters()))
    assert copies == {"none": 3, "zeroed": 3, "spent": 3, "pending": 4}

    # Nor does a gradient from before the resume live on.
    resume(tmp_path / "spent", **jobs["pending"].objects)
    assert not any(each.grad.any() for each in jobs["pending"].model.parameters())
    resume(tmp_path / "none", **jobs["pending"].objects)
    assert all(each.grad is None for each in jobs["pending"].model.parameters())


def test_a_background_save_holds_the_values_of_the_call(tmp_path, monkeypatch):
    def make():
        job = Job(
            lambda: network(Noisy(), Drifting(), nn.BatchNorm1d(WIDTH)),
            scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
            accumulate=2,
        )
        job.objects["stats"] = {"losses": [1.0], "counts": np.zeros(3), "seen": torch.tensor(0)}
        return job

    job, is_held, may_write = trained(make(), 3), threading.Event(), threading.Event()
    create = Folder.create

    def held(folder, name, *rest):
        if name.endswith(".safetensors"):
            is_held.set()
            assert may_write.wait(60)
        return create(folder, name, *rest)

    def everything(job):
        return job.live() | {
            "gradients": frozen([each.grad for each in job.model.parameters()]),
            "generator": frozen(torch.get_rng_state()),
        }

    monkeypatch.setattr(Folder, "create", held)
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(**job.objects)
        expected = copy.deepcopy(everything(job))
        ckpt.save(1)
        assert is_held.wait(60)
        stats = trained(job, 3).objects["stats"]
        stats["losses"].append(2.0)
        stats["counts"] += 1
        stats["seen"] += 1
        changed = everything(job)
        may_write.set()
    assert all(changed[name] != expected[name] for name in expected)
    fresh = make()
    resume(tmp_path, **fresh.objects)
    assert everything(fresh) == expected


def test_a_tracked_module_can_still_have_its_tensors_swapped(tmp_path):
    layer = nn.Linear(2, 2)
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(model=layer, again={"bias": layer.bias})
        ckpt.save(ckpt.resume() + 1, wait=True)
        for each in layer.parameters():  # as `to` does for DTensors
            torch.utils.swap_tensors(each, nn.Parameter(each.detach().double()))
    assert layer.weight.dtype == torch.float64
