"""State that changes its form as a job runs, and libraries' own kinds of it, resumed in fresh processes."""

import uuid
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import relume
from tests.support.processes import torch_ranks
from tests.support.training import WIDTH, Job, Restarts, frozen, network, rank

pytestmark = pytest.mark.slow


class Unfreezing(Job):
    def __init__(self):
        super().__init__()
        self.model[0].requires_grad_(False)

    def step(self, step):
        if step == 2:
            self.model[0].requires_grad_(True)
            self.model[-1].requires_grad_(False)
        if step in (3, 5):
            self.model.train(step == 5)
        super().step(step)


class AddingAGroup(Job):
    def __init__(self, is_named=False):
        super().__init__()
        self.parameters = nn.Module.named_parameters if is_named else nn.Module.parameters
        self.optimizer = self.objects["optimizer"] = torch.optim.Adam(self.parameters(self.model[-1]), 0.01)

    def step(self, step):
        if step == 2:
            self.optimizer.add_param_group({"params": self.parameters(self.model[0]), "lr": 0.001})
        super().step(step)
        self.model.zero_grad()

    def live(self):
        for group in self.optimizer.param_groups:
            assert len(group.get("param_names", group["params"])) == len(group["params"])
        return super().live()


class Points(nn.Module):
    """It gains a point now and then, and makes room for the saved ones in one of three ways."""

    def __init__(self, way):
        super().__init__()
        self.points, self.way = nn.Parameter(torch.randn(2, WIDTH)), way
        if way == "hook":
            self.register_load_state_dict_pre_hook(lambda module, state, prefix, *_: module.make_room(state, prefix))

    def make_room(self, state, prefix=""):
        self.points.data.zero_()
        if self.way == "data":
            self.points.data = torch.zeros_like(state[f"{prefix}points"])
        else:
            self.points = nn.Parameter(torch.zeros_like(state[f"{prefix}points"]))

    def load_state_dict(self, state, **options):
        self.make_room(state)
        return super().load_state_dict(state, **options)

    def forward(self, inputs):
        return inputs @ self.points.T @ self.points


class Growing(Job):
    def __init__(self, way, **options):
        super().__init__(lambda: nn.Sequential(Points(way)) if way == "hook" else Points(way), **options)

    def step(self, step):
        super().step(step)
        if step == 2:
            (points,) = self.model.parameters()
            points.data = torch.cat([points.data, torch.randn(1, WIDTH)])
            self.optimizer.state.clear()


class Making(nn.Module):
    """Its second layer is made at step 2, or by its loading code."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH))

    def load_state_dict(self, state, **options):
        if "layers.1.bias" in state:
            self.layers.append(nn.Linear(WIDTH, WIDTH))
        return super().load_state_dict(state, **options)

    def forward(self, inputs):
        return self.layers(inputs)


class Deepening(Job):
    def step(self, step):
        if step == 2:
            self.model.layers.append(nn.Linear(WIDTH, WIDTH))
            self.optimizer.add_param_group({"params": self.model.layers[1].parameters()})
            self.model.layers[1].bias.requires_grad_(False)
        super().step(step)


def observed():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(WIDTH, WIDTH))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


class Projector:
    def __init__(self, gradient):
        self.signs, self.token = gradient.sign(), uuid.UUID(int=int(np.random.randint(1 << 30)))


class Projecting(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            projector = self.state[each].get("projector") or self.state[each].setdefault(
                "projector", Projector(each.grad)
            )
            each -= 0.01 * projector.signs * each.grad * (projector.token.int % 7)


class WithObjects(Job):
    def __init__(self):
        relume.register(uuid.UUID, to_state=lambda each: each.int, from_state=lambda state, _: uuid.UUID(int=state))
        super().__init__(optimizer=Projecting)
        self.objects["sea"] = {"field": np.ma.zeros(4)}

    def step(self, step):
        super().step(step)
        self.objects["sea"]["field"] += np.ma.masked_greater(np.random.randn(4), 1.5)

    def live(self):
        field = self.objects["sea"]["field"]
        return {"model": frozen(self.model), "sea": frozen([field.data, np.ma.getmaskarray(field)])}


class Measuring(Job):
    def __init__(self):
        super().__init__()
        scores = [torchmetrics.Precision("binary"), torchmetrics.Recall("binary")]
        self.metrics = [torchmetrics.MeanMetric(), torchmetrics.CatMetric(), torchmetrics.MetricCollection(scores)]
        self.objects |= dict(zip(("mean", "all"), self.metrics, strict=False))
        self.wrapped = self.objects["running"] = torchmetrics.wrappers.Running(torchmetrics.SumMetric(), 3)
        self.model[1].scores = self.metrics[2]

    def step(self, step):
        super().step(step)
        for each in (*self.metrics[:2], self.wrapped):
            each.update(torch.randn(2))
        self.metrics[2].update(torch.rand(8), torch.randint(2, (8,)))

    def live(self):
        members = [self.wrapped, *self.metrics[:2], *self.metrics[2].values()]
        return super().live() | {"metrics": frozen([each.metric_state for each in members])}


def alone():
    return {
        "unfrozen": Unfreezing,
        "added group": AddingAGroup,
        "added named group": partial(AddingAGroup, True),
        **{f"grown by {way}": partial(Growing, way) for way in ("data", "parameter", "hook")},
        "grown while accumulating": partial(Growing, "parameter", accumulate=2),
        "deepened": partial(Deepening, Making),
        "observers": partial(Job, observed),
        "objects": WithObjects,
        "metrics": Measuring,
    }


@pytest.fixture(scope="module")
def restarts(tmp_path_factory):
    return Restarts(alone, tmp_path_factory.mktemp("alone"), (1, 3, 4, 6))


@pytest.mark.parametrize("name", alone())
def test_it_resumes_exactly_and_with_no_warning(restarts, name):
    restarts.check_exact(name)
    restarts.check_saving_changes_nothing(name)


class Hooked(Job):
    def __init__(self, kind, is_tracked=True):
        cap_mb = 25 if kind == "power" else 1e-4  # on gloo, torch's PowerSGD hangs with several buckets
        super().__init__(lambda: DistributedDataParallel(network(nn.Linear(WIDTH, WIDTH)), bucket_cap_mb=cap_mb))
        if kind == "power":
            self.hook = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
            self.model.register_comm_hook(self.hook, powerSGD_hook.powerSGD_hook)
        else:
            world = torch.distributed.group.WORLD
            self.hook = post_localSGD_hook.PostLocalSGDState(world, world, 4, post_local_gradient_allreduce=False)
            self.model.register_comm_hook(self.hook, post_localSGD_hook.post_localSGD_hook)
        self.objects |= {"hook": self.hook} if is_tracked else {}

    def live(self):
        return {"model": frozen(self.model), "optimizer": frozen(self.optimizer), "count": self.hook.iter}


def together():
    return {
        "power": partial(Hooked, "power"),
        "local": partial(Hooked, "local"),
        "untracked": partial(Hooked, "local", False),
    }


def test_hooks_with_state(tmp_path):
    restarts = Restarts(together, tmp_path, (1, 3, 6), 2, saving=())
    restarts.check_exact("power")
    restarts.check_exact("local")
    (warning,) = restarts.attempts[0][0]["untracked"].warnings
    assert "PostLocalSGDState, is not tracked" in warning


def _measure(folder, values):
    metrics = {"total": torchmetrics.SumMetric(), "peak": torchmetrics.MaxMetric(), "all": torchmetrics.CatMetric()}
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(**metrics)
        step = ckpt.resume()
        for each in metrics.values() if values else ():
            each.update(torch.tensor([values[rank()]]))
        ckpt.save(step + 1)
    return (
        metrics["total"].compute().item(),
        metrics["peak"].compute().item(),
        sorted(metrics["all"].compute().tolist()),
    )


def test_metrics_keep_their_totals_on_other_numbers_of_ranks(tmp_path):
    assert torch_ranks(2, _measure, tmp_path, [2.0, 2.0])[0] == (4, 2, [2, 2])
    assert torch_ranks(3, _measure, tmp_path, [1.0, 5.0, 3.0])[0] == (13, 5, [1, 2, 2, 3, 5])
    assert torch_ranks(0, _measure, tmp_path, [0.0])[0] == (13, 5, [0, 1, 2, 2, 3, 5])
