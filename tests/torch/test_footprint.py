"""Relume changes only what it was given, leaves nothing in copies, and undoes it all at the end."""

import copy
import gc
import importlib
import weakref
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import relume
from relume._state.handlers.torch import steps
from tests.support import footprint
from tests.support.processes import torch_ranks
from tests.support.training import Job, frozen, network


def _train(job):
    job.optimizer.zero_grad(set_to_none=False)
    job.loss().backward()
    job.optimizer.step()


def _visit(folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    job, bystander = Job(lambda: DistributedDataParallel(network())), Job()
    loaders = StatefulDataLoader(range(9), num_workers=1), torch.utils.data.DataLoader(range(2), num_workers=1)
    table = distribute_tensor(torch.ones(6), init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])
    tracked = job.objects | {"data": loaders[0], "table": table}

    def work():
        for each in (job, bystander):
            _train(each)
        list(loaders[1])

    def things():
        parameters = [*job.model.parameters(), *bystander.model.parameters()]
        owners = [*job.model.modules(), job.optimizer, bystander.optimizer, *loaders, table, table.device_mesh]
        return [*owners, *parameters, *(each.grad for each in parameters)]

    for _ in range(2):  # torch makes some attributes at first use
        work()
    process, objects = footprint.of_process(), footprint.of_objects(things())
    importlib.import_module("relume.torch")
    assert not (changed := footprint.changes(process, footprint.of_process())), changed
    with relume.Checkpointer(folder, every=1) as ckpt:
        ckpt.track(**tracked)
        for _ in ckpt.steps(2):
            work()
        ckpt.resume(step=1)
        work()
        ckpt.save(2)
        assert footprint.of_process()["patches"] and footprint.of_process()["hooks"] != process["hooks"]
        assert not (changed := footprint.changes(objects, footprint.of_objects(things()))), changed
        assert steps.is_watched(job.optimizer) and not steps.is_watched(bystander.optimizer)
        gradients = [each.grad for each in job.model.parameters()]
        for each in (job.model, job.optimizer, gradients, loaders[1], loaders[0].worker_init_fn, table):
            assert not footprint.is_in_pickle(each) and not footprint.is_in_pickle(copy.deepcopy(each)), each
    assert not (changed := footprint.changes(process, footprint.of_process())), changed
    assert not (changed := footprint.changes(objects, footprint.of_objects(things()))), changed


@pytest.mark.slow
def test_a_checkpointer_leaves_nothing_behind(tmp_path):
    torch_ranks(3, _visit, tmp_path)


def _overlap(folder):
    before, jobs = footprint.of_process(), [Job(), Job()]
    ends = [ExitStack(), ExitStack()]
    for at, (end, job) in enumerate(zip(ends, jobs, strict=True)):
        end.enter_context(relume.Checkpointer(folder / str(at))).track(**job.objects)
    during = footprint.of_process()
    ends[0].close()
    assert footprint.of_process() == during != before
    assert [steps.is_watched(job.optimizer) for job in jobs] == [False, True]
    ends[1].close()
    assert footprint.of_process() == before


@pytest.mark.slow
def test_what_checkpointers_share_stays_until_the_last_closes(tmp_path):
    torch_ranks(0, _overlap, tmp_path)


def test_an_open_checkpointer_keeps_nothing_alive_that_has_left_its_container(tmp_path):
    state = {"job": Job().objects}
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(state=state)
        state["job"]["optimizer"].step()
        gone = [weakref.ref(each) for each in state.pop("job").values()]
        ckpt.step(1)
        gc.collect()
        assert [each() for each in gone] == [None, None]


def test_an_optimizer_that_joins_a_tracked_container_is_watched_from_its_first_save(tmp_path):
    state, job = {}, Job()
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(state=state)
        state.update(job.objects)
        assert not steps.is_watched(job.optimizer)
        ckpt.save(1)
        assert steps.is_watched(job.optimizer)


def _with_inference_table():
    with torch.inference_mode():
        table = nn.Embedding.from_pretrained(torch.randn(5, 8))
    model = nn.Sequential(table, nn.LayerNorm(8, elementwise_affine=False), nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_tracked_optimizer_may_list_a_tensor_made_in_inference_mode(tmp_path, overlap):
    ends = []
    for _ in range(2):
        model, optimizer = _with_inference_table()
        with relume.Checkpointer(tmp_path, every=1, overlap=overlap) as ckpt:
            ckpt.track(model=model, optimizer=optimizer)
            for _ in ckpt.steps(3):
                model(torch.tensor([1, 2])).sum().backward()
                optimizer.step()
        ends.append(frozen([model, optimizer]))
    assert ends[0] == ends[1]
