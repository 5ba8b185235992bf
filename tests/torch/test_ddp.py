"""DDP on three ranks, where the order of summation shows."""

import warnings
from collections import ChainMap
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import relume
from tests.support.processes import torch_ranks
from tests.support.training import WIDTH, Job, Restarts, adamw, differences, frozen, network, rank, seed_all
from tests.torch.test_exact import Drifting, Noisy, Sometimes, ZeroesFirst, tied

pytestmark = pytest.mark.slow

RANKS = 3
SAVING = ["plain", "bucket views zeroed in place", "unused parameters mid no_sync", "static graph"]
WARNINGS = {"static graph": "static_graph=True", "hook with state": "hook whose state", "unknown torch": "and torch 2"}


class Crossed(nn.Module):
    """Uses its layers in another order than it declares them, so DDP's first guess is wrong."""

    def __init__(self, *middle):
        super().__init__()
        self.layers = nn.ModuleList(network(*middle) if index == 1 else network() for index in range(3))

    def forward(self, inputs):
        return self.layers[1](self.layers[0](self.layers[2](inputs)))


def ddp(*middle, hook=None, state=None, **options):
    def make():
        wrapped = DistributedDataParallel(Crossed(*(each() for each in middle)), **options)
        if hook:
            wrapped.register_comm_hook(state, hook)
        return wrapped

    return make


class Unreplayed(Job):
    """Tracks the module inside DDP, which hides DDP's buckets from Relume."""

    def __init__(self):
        super().__init__(ddp())
        self.objects["model"] = self.model.module


def hook_with_state(state, bucket):
    return fp16_compress_hook(None, bucket)


class UnknownTorch(Job):
    def __init__(self):
        super().__init__(ddp())
        self.model._build_params_for_reducer = None


class OwnMoments(Job):
    def step(self, step):
        super().step(step)
        for state in self.optimizer.state.values():
            state["own"] = state.get("own", 0) + torch.randn(300)


class OwnLayers(Job):
    """As in distributed Muon: each rank steps some of the parameters, and sends them round."""

    def __init__(self):
        ranks = torch.distributed.get_world_size()
        super().__init__(ddp(), lambda parameters: adamw(list(parameters)[rank() :: ranks]))

    def step(self, step):
        super().step(step)
        self.model.zero_grad()
        for at, each in enumerate(self.model.parameters()):
            torch.distributed.broadcast(each.data, at % torch.distributed.get_world_size())


def jobs():
    views = ddp(gradient_as_bucket_view=True)
    unused_views = ddp(Sometimes, gradient_as_bucket_view=True, find_unused_parameters=True)
    return {
        "plain": partial(Job, ddp()),
        "small buckets, tied weights": partial(Job, ddp(tied, bucket_cap_mb=0.0005)),
        "bucket views mid no_sync": partial(Job, views, accumulate=3),
        "bucket views zeroed in place": partial(Job, views, accumulate=3, set_to_none=False),
        "bucket views zeroed first": partial(ZeroesFirst, views, set_to_none=False),
        "bucket views of unused parameters": partial(Job, unused_views, accumulate=3, set_to_none=False),
        "batch norm": partial(Job, ddp(partial(nn.BatchNorm1d, WIDTH))),
        "batch norm mid no_sync": partial(Job, ddp(partial(nn.BatchNorm1d, WIDTH)), accumulate=3),
        "own buffers and extra state": partial(Job, ddp(Drifting, Noisy, broadcast_buffers=False)),
        "own layers": OwnLayers,
        "own moments": partial(OwnMoments, ddp()),
        "unused parameters": partial(Job, ddp(Sometimes, find_unused_parameters=True)),
        "unused parameters mid no_sync": partial(Job, ddp(Sometimes, find_unused_parameters=True), accumulate=3),
        "compression hook": partial(Job, ddp(hook=fp16_compress_hook)),
        "static graph": partial(Job, ddp(static_graph=True)),
        "hook with state": partial(Job, ddp(hook=hook_with_state, state={})),
        "unknown torch": UnknownTorch,
        "unreplayed": Unreplayed,
    }


@pytest.fixture(scope="module")
def restarts(tmp_path_factory):
    return Restarts(jobs, tmp_path_factory.mktemp("ddp"), stops=[1, 3, 5, 7], ranks=RANKS, saving=SAVING)


@pytest.mark.parametrize("name", [name for name in jobs() if name not in (*WARNINGS, "unreplayed")])
def test_a_restarted_run_equals_an_uninterrupted_one(restarts, name):
    restarts.check_exact(name)


def test_saving_at_every_step_from_0_changes_nothing(restarts):
    for name in SAVING:
        restarts.check_saving_changes_nothing(name)


def test_without_the_bucket_order_a_perfect_restore_diverges(restarts):
    *_, before, last = restarts.restarted("unreplayed")
    assert differences(last.start, before.end) == []
    assert differences(last.end, restarts.plain[0]["unreplayed"].end) == ["model", "optimizer"]


@pytest.mark.parametrize("name", WARNINGS)
def test_what_cannot_be_exact_is_restored_with_a_warning(restarts, name):
    *_, before, last = restarts.restarted(name)
    assert differences(last.start, before.end) == []
    assert any(WARNINGS[name] in text for text in last.warnings)


@pytest.mark.parametrize(
    ("name", "part"),
    [("plain", "draws"), ("own moments", "optimizer"), ("own buffers and extra state", "model")],
)
def test_what_came_back_to_each_rank_was_its_own(restarts, name, part):
    first, second, third = (restarts.restarted(name, each)[-1].end[part] for each in range(RANKS))
    assert first != second != third != first


def with_builtin_hook():
    job = Job(ddp())
    job.model._register_builtin_comm_hook(torch.distributed.BuiltinCommHookType.FP16_COMPRESS)
    return job


def rewound(make, folder, back_from, to):
    """The state after six steps, with one rollback of the live objects on the way, and the warnings."""
    seed_all(rank())
    job = make()
    with warnings.catch_warnings(record=True) as caught, relume.Checkpointer(folder) as ckpt:
        warnings.simplefilter("always", relume.CheckpointWarning)
        ckpt.track(**job.objects)
        for step in range(back_from + 1):
            if step:
                job.step(step)
            if step == to:
                ckpt.save(step)
        ckpt.resume(step=to)
        for step in range(to + 1, 7):
            job.step(step)
    return job.live(), [str(each.message) for each in caught if each.category is relume.CheckpointWarning]


def rewinds(root):
    makers = {name: make for name, make in jobs().items() if name not in (*WARNINGS, "unreplayed")}
    inexact = []
    for name, make in makers.items():
        straight, *others = (rewound(make, root / f"{name} {way}", *way) for way in ((0, 0), (1, 0), (4, 0), (4, 1)))
        inexact += [name for each in others if each != straight]
    return inexact, rewound(with_builtin_hook, root / "builtin", 4, 0)[1]


def test_a_live_job_goes_back_to_before_its_buckets_were_regrouped(tmp_path):
    for inexact, [warning] in torch_ranks(RANKS, rewinds, tmp_path):
        assert inexact == []
        assert "may differ" in warning


def moments_of_own_layers(folder):
    job = OwnLayers()
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(**job.objects)
        for step in ckpt.steps(2):
            job.step(step)
    named = job.model.named_parameters()
    return {name: frozen([each, job.optimizer.state[each]]) for name, each in named if each in job.optimizer.state}


def test_state_follows_its_parameter_to_whichever_rank_steps_it(tmp_path):
    saved, *resumed = (dict(ChainMap(*torch_ranks(ranks, moments_of_own_layers, tmp_path))) for ranks in (RANKS, 2, 1))
    assert len(saved) == 12 and resumed == [saved] * 2


class Graph:
    """Stands for `torch.cuda.CUDAGraph`."""


def resume_after_a_warm_up(folder, step, is_other_order, is_captured):
    """Whether DDP goes on with the same buckets, and whether Relume has said that they are the wrong ones."""
    job = Job(ddp(gradient_as_bucket_view=True), set_to_none=False)
    if is_other_order:
        inner = job.model.module
        inner.forward = lambda inputs: nn.Sequential(*inner.layers)(inputs)
    for each in range(1, 4):
        job.step(each)
    held = [each.grad for each in job.model.parameters()]  # so that new memory can't get the same addresses
    job.graphs = [Graph()] * is_captured
    with (
        mock.patch.object(torch.cuda, "CUDAGraph", Graph),
        mock.patch("relume._state.handlers.torch.ddp.devices", is_awake=lambda kind: True),
        warnings.catch_warnings(record=True) as caught,
        relume.Checkpointer(folder, keep=None) as ckpt,
    ):
        warnings.simplefilter("always", relume.CheckpointWarning)
        ckpt.track(**job.objects)
        ckpt.resume(step=step)
    job.graphs = []
    job.step(step + 1)
    is_kept = [each.data_ptr() for each in held] == [each.grad.data_ptr() for each in job.model.parameters()]
    return is_kept, any("a CUDA graph may be writing" in str(each.message) for each in caught)


def resumes_after_warm_ups(folder):
    ways = [(3, False, False), (3, False, True), (3, True, False), (3, True, True), (0, False, False), (0, False, True)]
    for at in range(len(ways)):
        job = Job(ddp(gradient_as_bucket_view=True), set_to_none=False)
        with relume.Checkpointer(folder / str(at)) as ckpt:
            ckpt.track(**job.objects)
            for step in range(ways[at][0]):
                job.step(step + 1)
            ckpt.save(ways[at][0])
    return [resume_after_a_warm_up(folder / str(at), *way) for at, way in enumerate(ways)]


def test_buckets_that_a_graph_may_hold_stay_where_they_are(tmp_path):
    kept, replaced, kept_with_a_warning = (True, False), (False, False), (True, True)
    expected = [kept, kept, *[replaced, kept_with_a_warning] * 2]
    assert torch_ranks(RANKS, resumes_after_warm_ups, tmp_path) == [expected] * RANKS


def streams():
    return {"streams": partial(Job, ddp(Noisy))}


def test_four_ranks_go_on_with_their_own_streams(tmp_path):
    restarts = Restarts(streams, tmp_path, stops=[2, 4], ranks=4, saving=[])
    restarts.check_exact("streams")
    ends = [restarts.restarted("streams", each)[-1].end for each in range(4)]
    assert len({str(end["draws"]) for end in ends}) == len({str(end["model"]) for end in ends}) == 4


def wide():
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(2)), nn.BatchNorm1d(512))


def save_wide(folder):
    seed_all(rank())
    model = DistributedDataParallel(wide())
    optimizer = adamw(model.parameters())
    with relume.Checkpointer(folder / "{node}", node=f"node{rank()}", redundancy="none") as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        model(torch.randn(4, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ckpt.save(1)
    return frozen(model), frozen(optimizer)


def load_wide(folder):
    model = DistributedDataParallel(wide())
    optimizer = adamw(model.parameters())
    with relume.Checkpointer(folder / "continued") as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        assert ckpt.resume(init_from=folder / "saved" / "{node}") == 1
    return frozen(model), frozen(optimizer)


def test_replicas_are_written_once_in_shares_and_load_on_any_layout(tmp_path):
    saved = torch_ranks(RANKS, save_wide, tmp_path / "saved")
    model = wide()
    one_copy_bytes = 3 * sum(each.nbytes for each in model.parameters())
    shares = [sum(each.stat().st_size for each in node.rglob("*.safetensors")) for node in tmp_path.glob("saved/*")]
    assert one_copy_bytes < sum(shares) < 1.1 * one_copy_bytes
    assert len(shares) == RANKS and max(shares) < 1.2 * min(shares)

    # Rank 0's running statistics are the ones that DDP would have sent round.
    assert saved[0][0] != saved[1][0]
    optimizer = adamw(model.parameters())
    relume.open(tmp_path / "saved" / "{node}").load_into(model=model, optimizer=optimizer)
    assert (frozen(model), frozen(optimizer)) == saved[0]
    assert torch_ranks(2, load_wide, tmp_path) == [saved[0]] * 2
