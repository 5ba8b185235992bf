"""FullyShardedDataParallel. What a state is as a whole, torch's own gathering says."""

import os
import signal
import warnings
import weakref
from contextlib import nullcontext
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp._common_utils import clean_tensor_name
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import relume
from tests.support.processes import torch_ranks
from tests.support.sharded import assert_same, full, mesh, resume, save

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 7), nn.Linear(7, 6)
        self.register_buffer("seen", torch.rand(6))

    def forward(self, inputs):
        return inputs + self.down(self.up(inputs).tanh()) * self.seen


class Net(nn.Module):
    """With a tied weight, a frozen layer, one that is left unwrapped, and a kernel that is not in C order."""

    def __init__(self, words=11):
        super().__init__()
        self.embed = nn.Embedding(words, 6)
        self.blocks = nn.Sequential(Block(), Block(), Block().requires_grad_(False))
        self.mix = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)
        self.apart = nn.Linear(6, 6).requires_grad_(False)
        self.head = nn.Linear(6, words, bias=False)
        self.head.weight = self.embed.weight
        self.passes = 0

    def forward(self, words):
        if self.training:
            self.passes += 1
            self.blocks[0].seen.mul_(0.9)
        hidden = self.mix(self.blocks(self.embed(words)).view(-1, 3, 2, 1)).reshape(-1, 6)
        return self.head(nn.functional.dropout(self.apart(hidden.float()).to(hidden), 0.1, self.training))

    def get_extra_state(self):
        return self.passes

    def set_extra_state(self, passes):
        self.passes = passes


@dataclass(frozen=True)
class Layout:
    strategy: str = "FULL_SHARD"
    orig: bool = False
    is_mixed: bool = False
    is_nested: bool = True
    recomputes: bool = False

    def __str__(self):
        return "-".join(map(str, vars(self).values()))

    def wrap(self, net):
        if self.strategy == "plain":
            return net
        if self.strategy == "FSDP2" or (self.strategy, self.orig) == ("NO_SHARD", True):  # which need C order
            net.mix.to(memory_format=torch.contiguous_format)
        if self.strategy == "FSDP2":
            return fully_shard(net, mesh=mesh(dp=dist.get_world_size()))
        groups = None
        if "HYBRID" in self.strategy:
            groups = tuple(mesh(copies=2, dp=2).get_group(name) for name in ("dp", "copies"))
        model = FullyShardedDataParallel(
            net,
            groups,
            ShardingStrategy[self.strategy],
            auto_wrap_policy=ModuleWrapPolicy([Block]) if self.is_nested else None,
            mixed_precision=MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16) if self.is_mixed else None,
            ignored_states=[net.apart],
            use_orig_params=self.orig,
            device_id=CPU,
        )
        if self.recomputes:
            apply_activation_checkpointing(model, check_fn=lambda each: isinstance(each, Block))
        return model


FLAT, ORIG, PLAIN, FSDP2 = Layout(), Layout(orig=True), Layout("plain"), Layout("FSDP2")
UNNESTED, UNSHARDED = Layout("SHARD_GRAD_OP", orig=True, is_nested=False), Layout("NO_SHARD", is_mixed=True)
MIXED = [Layout("SHARD_GRAD_OP", is_mixed=True, recomputes=True), Layout(orig=True, is_mixed=True, recomputes=True)]
ON_TWO = [
    FLAT,
    ORIG,
    *MIXED,
    UNNESTED,
    UNSHARDED,
    Layout("NO_SHARD", orig=True),
]
HYBRID = [Layout("HYBRID_SHARD"), Layout("_HYBRID_SHARD_ZERO2", orig=True, is_mixed=True)]


def build(layout, seed=0, kind=torch.optim.AdamW, **options):
    """The blocks have a group of their own in the optimizer."""
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", relume.CheckpointWarning)
    torch.manual_seed(seed)
    model = layout.wrap(Net(**options))
    named = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    groups = [[each for name, each in named if ("blocks" in name) == is_block] for is_block in (False, True)]
    return {"model": model, "optimizer": kind([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], lr=0.01)}


def loss_of(model, step):
    words = torch.randint(11, (5,), generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
    return nn.functional.cross_entropy(model(words).float(), words.roll(1))


def train(job, steps, window=1, syncs=True, set_to_none=True):
    for step in steps:
        with nullcontext() if syncs or step % window == 0 else job["model"].no_sync():
            loss_of(job["model"], step).backward()
        if step % window == 0:
            job["optimizer"].step()
            job["optimizer"].zero_grad(set_to_none)


def evaluate(job):
    """Which leaves the root's parameters gathered."""
    with torch.no_grad():
        loss = loss_of(job["model"].eval(), 0)
    job["model"].train()
    return loss


def weights(model):
    is_flat = isinstance(model, FullyShardedDataParallel)
    with model.summon_full_params(model, writeback=False) if is_flat else nullcontext():
        return {clean_tensor_name(name): full(each) for name, each in model.named_parameters()}


def whole(job):
    """Each moment is gathered in the place of the weights."""
    model, optimizer = job["model"], job["optimizer"]
    state, trained = weights(model), [each for each in model.parameters() if each.requires_grad]
    kept = [each.detach().clone() for each in trained]
    for key in ("exp_avg", "exp_avg_sq", "step"):
        with torch.no_grad():
            for each in filter(torch.numel, trained):
                value = optimizer.state[each][key]
                each.fill_(value.item()) if key == "step" else each.copy_(value)
        found = weights(model).items()
        state |= {f"{name}:{key}": each for name, each in found if not name.startswith(("blocks.2", "apart"))}
    with torch.no_grad():
        for each, old in zip(trained, kept, strict=True):
            each.copy_(old)
    state |= {"passes": torch.tensor(model.passes), "seen": full(model.blocks[0].seen).float()}
    return {name: each.numpy() for name, each in state.items()}


def local(job):
    """All that this rank holds, with no collective."""
    state = [*job["model"].parameters(), *job["model"].buffers()]
    for group in job["optimizer"].param_groups:
        for each in group["params"]:
            state += [value for _, value in sorted(job["optimizer"].state.get(each, {}).items())]
    return [each.detach().float().numpy().copy() for each in state]


def without_gathering():
    return mock.patch.object(FlatParamHandle, "unshard", side_effect=AssertionError("a flat parameter was gathered"))


def run_until_killed(root):
    for layout in (each for each in ON_TWO if each != ORIG):
        job = build(layout)
        with relume.Checkpointer(root / str(layout), every=2, background=False) as ckpt:
            ckpt.track(**job)
            for step in ckpt.steps(2):
                train(job, [step])
    job = build(ORIG)
    with relume.Checkpointer(root / str(ORIG), every=2, background=False) as ckpt:
        ckpt.track(**job)
        for step in ckpt.steps(5):
            train(job, [step])
            if step == 3:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)


def finish_on_two(root):
    saved = {}
    for name, layout in ((str(each), each) for each in ON_TWO):
        job = build(layout)
        train(job, [1, 2])
        saved[layout] = whole(job)
        train(job, [3, 4])
        again = build(layout, seed=1)
        with without_gathering():
            assert resume(root / name, again) == 2
        train(again, [3, 4])
        assert_same(local(again), local(job), name)
        evaluate(again)
        resume(root / name, again)  # as a rollback does
        train(again, [3])
        evaluate(again)
        with without_gathering():
            save(root / f"again-{name}", again)
        train(again, [4])
        assert_same(local(again), local(job), f"{name} in place")
    check_other_layouts(root, saved, [(FLAT, ORIG), (UNNESTED, FLAT), (ORIG, FSDP2), (ORIG, PLAIN)])
    check_growth(root)
    check_refusals(root)
    for layout in (PLAIN, FSDP2):
        job = build(layout)
        if layout == PLAIN:
            job["model"] = nn.parallel.DistributedDataParallel(job["model"])
        train(job, [1, 2])
        save(root / str(layout), job, 2)
        saved[layout] = whole(job | {"model": getattr(job["model"], "module", job["model"])})
    return saved


def check_other_layouts(root, saved, pairs):
    for before, now in pairs:
        job = build(replace(now, is_mixed=False), seed=1)
        resume(root / str(before), job)
        assert_same(whole(job), saved[before], f"{before} to {now}")
        train(job, [3])
        assert all((each == 3).all() for name, each in whole(job).items() if name.endswith(":step"))
    save(root / f"{before} to {now} on {dist.get_world_size()}", job, 3)


def check_growth(root):
    job = build(FLAT, seed=1, words=14)
    first = weights(job["model"])["embed.weight"]
    warnings.simplefilter("ignore")
    resume(root / str(ORIG), job, grow=["model/embed.weight"])
    found, saved = whole(job), relume.open(root / str(ORIG))["model"]["embed.weight"]
    assert_same(found["embed.weight"], torch.cat([saved, first[11:]]))
    assert found["embed.weight:exp_avg"][:11].all() and not found["embed.weight:exp_avg"][11:].any()


def check_refusals(root):
    job, grid = build(FLAT), mesh(dp=1, tp=2)
    split = parallelize_module(Block(), grid["tp"], {"up": ColwiseParallel()})
    split = FullyShardedDataParallel(split, device_mesh=grid["dp"], device_id=CPU, use_orig_params=True)
    cases = {"over tensor parallelism": {"model": split}, "track the whole wrapper": job | {"model": job["model"].mix}}
    for text, objects in cases.items():
        with pytest.raises(relume.SaveError, match=text), relume.Checkpointer(root / text) as ckpt:
            ckpt.track(**objects)
            next(ckpt.steps(1))


def go_on_with_three(root, saved):
    pairs = [(FLAT, FSDP2), (UNSHARDED, ORIG), (PLAIN, FLAT), (FSDP2, ORIG), *((each, each) for each in MIXED)]
    check_other_layouts(root, saved, [*pairs, (FLAT, FLAT), (ORIG, ORIG)])


def test_a_killed_job_is_exact_on_two_ranks_and_goes_on_with_three_or_another_wrapper(tmp_path):
    with pytest.raises(AssertionError) as death:
        torch_ranks(2, run_until_killed, tmp_path)
    if "exit codes [-9, -9]" not in str(death.value):
        raise death.value
    saved = torch_ranks(2, finish_on_two, tmp_path)[0]
    torch_ranks(3, go_on_with_three, tmp_path, saved)
    for layout in ON_TWO:
        checkpoint, net = relume.open(tmp_path / str(layout)), Net()
        assert checkpoint.describe()["model"].keys() == net.state_dict().keys()
        checkpoint.load_into(model=net)
        found = {name: each.detach().numpy() for name, each in net.named_parameters()}
        assert_same(found, {name: saved[layout][name] for name in found}, str(layout))


def on_four(root):
    saved = {}
    for layout in HYBRID:
        job, again = build(layout), build(layout, seed=1)
        train(job, [1, 2])
        save(root / str(layout), job, 2)
        saved[layout] = whole(job)
        train(job, [3, 4])
        resume(root / str(layout), again)
        train(again, [3, 4])
        assert_same(local(again), local(job), str(layout))
    check_other_layouts(root, saved, [(HYBRID[0], ORIG), (HYBRID[1], HYBRID[0])])
    check_synced_gradients(root, HYBRID[1])
    return saved


def test_hybrid_sharding_is_exact_and_goes_on_with_fewer_ranks(tmp_path):
    saved = torch_ranks(4, on_four, tmp_path)[0]
    torch_ranks(2, check_other_layouts, tmp_path, saved, [(each, FLAT) for each in HYBRID])


def gradients(model):
    is_flat = isinstance(model, FullyShardedDataParallel)
    if is_flat:
        evaluate({"model": model})  # FSDP takes restored gradients over at its next pass
    with model.summon_full_params(model, writeback=False, with_grads=True) if is_flat else nullcontext():
        found = model.named_parameters()
        return {clean_tensor_name(name): full(each.grad).numpy() for name, each in found if each.requires_grad}


def check_synced_gradients(root, layout, set_to_none=True):
    """The save comes with the first batch of a window, and the loop's body goes on after it."""
    folder, job = root / f"synced-{layout}-{set_to_none}", build(layout)
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(**job)
        train(job, range(1, 6), 2, set_to_none=set_to_none)
        ckpt.save(5, wait=True)
        train(job, range(6, 9), 2, set_to_none=set_to_none)
    again = build(layout, seed=1)
    for what in ("fresh", "in place"):
        resume(folder, again)
        train(again, range(6, 9), 2, set_to_none=set_to_none)
        assert_same(local(again), local(job), f"{layout} {set_to_none} {what}")
        train(again, [9], 2, syncs=False)
    return folder


def check_unsynced_gradients(root, layout):
    folder, job = root / f"unsynced-{layout}", build(layout)
    with relume.Checkpointer(folder, every=3, keep=None) as ckpt:
        ckpt.track(**job)
        for step in ckpt.steps(6):
            train(job, [step], 2, syncs=False)
    dist.barrier()
    first = relume.checkpoints(folder)[0].step
    # Unsharded, each rank's own gradients can be saved.
    assert first == (3 if layout.strategy == "NO_SHARD" and not layout.is_mixed else 4)
    again = build(layout, seed=1)
    resume(folder, again, step=first)
    train(again, range(first + 1, 7), 2, syncs=False)
    assert_same(local(again), local(job), str(layout))


def accumulate_on_two(root):
    for layout, set_to_none in ((FLAT, True), (ORIG, True), (MIXED[0], False), (MIXED[1], False), (UNSHARDED, True)):
        check_synced_gradients(root, layout, set_to_none)
    for layout in (FLAT, MIXED[1], UNSHARDED, Layout("NO_SHARD")):
        check_unsynced_gradients(root, layout)
    job = build(ORIG)
    train(job, range(1, 6), 2)
    return gradients(job["model"])


def check_gradients_elsewhere(root, expected):
    for before, now in ((ORIG, FSDP2), (FLAT, ORIG)):
        job = build(now, seed=1)
        resume(root / f"synced-{before}-True", job)
        assert_same(gradients(job["model"]), expected, f"{before} to {now}")


def test_a_save_during_accumulation_has_the_gradients_or_is_put_off(tmp_path):
    torch_ranks(3, check_gradients_elsewhere, tmp_path, torch_ranks(2, accumulate_on_two, tmp_path)[0])


ROWS = 11


def with_table(layout, holder, seed=0):
    """Each rank has a block of the table's rows, which FSDP knows nothing of."""
    job, rank, size = build(layout, seed), dist.get_rank(), dist.get_world_size()
    low, high = ROWS * rank // size, ROWS * (rank + 1) // size
    table = nn.Embedding.from_pretrained(torch.randn(ROWS, 11)[low:high].clone(), freeze=False, sparse=True)
    table.layout = relume.Shard(table.weight, offset=(low, 0), shape=(ROWS, 11))
    job["model"].get_submodule(holder).table = table
    return job | {"rows": torch.optim.SparseAdam(table.parameters())}


def train_with_table(job, steps):
    for step in steps:
        job["model"].table(torch.tensor([0, step % 3])).square().sum().backward()
        train(job, [step])
        job["rows"].step()
        job["rows"].zero_grad()


def whole_table(job):
    weight, parts = job["model"].table.weight, [None] * dist.get_world_size()
    state = job["rows"].state[weight]
    dist.all_gather_object(parts, torch.stack([weight.detach(), state["exp_avg"], state["exp_avg_sq"]]))
    return torch.cat(parts, 1).numpy(), state["step"]


TABLES = [(FLAT, ""), (ORIG, "_fsdp_wrapped_module")]  # on the wrapper, and on the module inside


def check_tables_on_two(root):
    for at, (layout, holder) in enumerate(TABLES):
        job, again = with_table(layout, holder), with_table(layout, holder, seed=1)
        train_with_table(job, [1, 2])
        with without_gathering():
            save(root / f"table-{at}", job, 2)
        saved = whole_table(job)
        train_with_table(job, [3, 4])
        resume(root / f"table-{at}", again)
        train_with_table(again, [3, 4])
        assert_same([local(again), whole_table(again)], [local(job), whole_table(job)], f"{layout} {holder}")
    check_optimizers_on_two(root)
    return saved


def check_tables_on_three(root, saved):
    for at, (layout, holder) in ((0, TABLES[1]), (1, TABLES[0]), (0, (FSDP2, ""))):
        job = with_table(layout, holder, seed=1)
        resume(root / f"table-{at}", job)
        assert_same(whole_table(job), saved, f"{layout} {holder}")
        train_with_table(job, [3])
    check_optimizers_on_three(root)


class Factored(torch.optim.SGD):
    """Its state is not by element, as that of an 8-bit optimizer is not."""

    @torch.no_grad()
    def step(self):
        for each in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            state = self.state[each]
            state["scales"] = state.get("scales", torch.ones(257)) + each.grad.square().sum()
            each.sub_(each.grad / state["scales"].mean())


OPTIMIZERS = [(FLAT, torch.optim.NAdam), (ORIG, torch.optim.Adagrad), (FLAT, Factored), (ORIG, Factored)]


def check_optimizers_on_two(root):
    for layout, kind in OPTIMIZERS:
        job, again = build(layout, kind=kind), build(layout, 1, kind)
        train(job, [1, 2])
        save(root / f"{layout}-{kind.__name__}", job, 2)
        train(job, [3, 4])
        resume(root / f"{layout}-{kind.__name__}", again)
        train(again, [3, 4])
        assert_same(local(again), local(job), f"{layout} {kind}")


def check_optimizers_on_three(root):
    for layout, kind in OPTIMIZERS:
        job, folder = build(layout, 1, kind), root / f"{layout}-{kind.__name__}"
        if kind is Factored:
            with pytest.raises(relume.MismatchError, match="not by element"):
                resume(folder, job)
        else:
            resume(folder, job)
            train(job, [3])


def test_a_table_that_is_attached_after_wrapping_and_other_optimizers(tmp_path):
    saved = torch_ranks(2, check_tables_on_two, tmp_path)[0]
    torch_ranks(3, check_tables_on_three, tmp_path, saved)
    net = Net()
    net.table = nn.Embedding(ROWS, 11)
    relume.open(tmp_path / "table-0").load_into(model=net)
    assert_same(net.table.weight.detach(), saved[0][0])


def test_a_weak_proxy_of_a_module_is_no_obstacle(tmp_path):
    net, other = Block(), Block()
    net.notes = {"parent": weakref.proxy(net)}
    save(tmp_path, {"model": net})
    relume.open(tmp_path).load_into(model=other)
    assert_same(other.state_dict(), net.state_dict())
