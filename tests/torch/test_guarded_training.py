"""`guard=` with torch: loaders, DDP, gradient scalers and values that stay on their device."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn

import relume
from relume.torch import DataLoader
from tests.support.processes import torch_ranks

POISONED = 17


class Samples(torch.utils.data.Dataset):
    def __init__(self, poison=None, poisoned=(POISONED,)):
        self.poison, self.poisoned = poison, poisoned

    def __len__(self):
        return 96

    def __getitem__(self, index):
        features = torch.arange(4.0).mul(index).sin() + torch.rand(4) / 10
        return features * (self.poison if self.poison and index in self.poisoned else 1), index


def train(folder, data=None, glitch=None, bad_gradient=False, total=60, stop_at=None, scaler=None, **options):
    """Returns the weights, the samples that led to them, and the guard's events."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 1))
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(data or Samples(), 4, shuffle=True, seed=3)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    batches, seen, events = loader.cycle(), [], []
    with relume.Checkpointer(folder, **{"every": 10, "guard": "loss"} | options, on_event=events.append) as ckpt:
        ckpt.track(model=model, optimizer=optimizer, data=loader, seen=seen, scaler=scaler)
        for step in ckpt.steps(total):
            features, indices = next(batches)
            seen += indices.tolist()
            optimizer.zero_grad()
            loss = (model(features) - indices.cos()[:, None]).square().mean() + features.square().mean()
            if glitch == (step, rank):
                glitch, loss = None, loss * math.nan
            scaler.scale(loss).backward()
            if bad_gradient and POISONED in indices:
                network[0].weight.grad[0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            ckpt.report(loss=loss)
            if stop_at and any(each["event"] == stop_at for each in events):
                raise TimeoutError
    weights = nn.utils.parameters_to_vector(network.parameters()).tolist()
    return weights, seen, [each for each in events if "cause" in each]


def kinds(events):
    return [each["event"] for each in events]


def glitches(folder):
    warnings.filterwarnings("error", ".*DDP's")
    clean = train(folder / "clean", guard=None)
    return [clean, *(train(folder / str(step), glitch=(step, 1)) for step in (2, 33))]


@pytest.mark.slow
def test_a_glitch_under_ddp_leaves_no_trace(tmp_path):
    ranks = torch_ranks(3, glitches, tmp_path)
    for clean, early, late in ranks:
        assert clean[:2] == early[:2] == late[:2]
    assert [(each["event"], each["ranks"]) for each in ranks[0][2][2]] == [("rollback", [1]), ("glitch", [1])]


@pytest.mark.parametrize("poison", [math.nan, 1e4])
def test_a_poisoned_sample_is_skipped_and_named_in_each_epoch(tmp_path, poison):
    _, all_samples, _ = train(tmp_path / "clean", total=63, guard=None)
    assert all_samples.index(POISONED) >= 40  # after the spread is known
    weights, seen, events = train(tmp_path / "run", Samples(poison), skip_spikes=not math.isnan(poison))
    batches = [all_samples[at : at + 4] for at in range(0, len(all_samples), 4)]
    assert all(map(math.isfinite, weights))
    assert seen == [each for batch in batches if POISONED not in batch for each in batch][: len(seen)]
    named = [each["samples"]["data"] for each in events if each["event"] == "skip"]
    assert named == [batch for batch in batches if POISONED in batch][: len(named)] and len(named) >= 2


def poisoned_on_ranks(folder):
    return train(folder, Samples(math.nan), total=20)


@pytest.mark.slow
def test_only_the_faulty_ranks_samples_are_named(tmp_path):
    (weights, seen, events), (_, others, _) = torch_ranks(2, poisoned_on_ranks, tmp_path)
    assert all(map(math.isfinite, weights)) and POISONED not in seen + others
    named = [each["samples"]["data"] for each in events if each["event"] == "skip"]
    assert named and all(len(each) == 4 and POISONED in each for each in named)


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("total", [30, 35], ids=["in the last step too", "earlier"])
def test_a_finite_loss_before_poisoned_weights(tmp_path, every, total):
    weights, seen, events = train(tmp_path, bad_gradient=True, total=total, every=every, keep=1)
    assert all(map(math.isfinite, weights)) and POISONED not in seen
    assert POISONED in [each for each in events if each["event"] == "skip"][-1]["samples"]["data"]


@pytest.mark.parametrize("stop_at", ["rollback", "skip"])
def test_a_restart_takes_the_same_path(tmp_path, stop_at):
    whole = train(tmp_path / "whole", Samples(1e4), skip_spikes=True)
    with pytest.raises(TimeoutError):
        train(tmp_path / "cut", Samples(1e4), stop_at=stop_at, skip_spikes=True)
    weights, seen, events = train(tmp_path / "cut", Samples(1e4), skip_spikes=True)
    assert (weights, seen) == whole[:2] and len(events) < len(whole[2])


def test_data_that_is_all_poisoned_stops_the_job_and_no_skip_stays(tmp_path):
    train(tmp_path / "run", total=20)
    with pytest.raises(relume.CheckpointError, match=r"given up.*skipping batches does not help"):
        train(tmp_path / "run", Samples(math.nan, range(96)))
    assert train(tmp_path / "run")[:2] == train(tmp_path / "clean", guard=None)[:2]


@pytest.mark.parametrize("bad", [range(25, 40), range(25, 99)])
def test_after_a_stop_all_useless_skips_are_withdrawn_and_new_ones_are_made(tmp_path, bad):
    def run(bad):
        loader, seen = DataLoader(range(200), 1), []
        batches = loader.cycle()
        with relume.Checkpointer(tmp_path, every=10, guard="loss") as ckpt:
            ckpt.track(data=loader, seen=seen)
            for _ in ckpt.steps(40):
                seen.append(int(next(batches)))
                ckpt.report(loss=math.nan if seen[-1] in bad else 1.0)
        return seen

    with pytest.raises(relume.CheckpointError, match="given up"):
        run(bad)
    assert run([20, 25]) == [each for each in range(42) if each not in (20, 25)]


def accumulating(folder):
    def run(folder, glitches):
        torch.manual_seed(0)
        model = torch.distributed.fsdp.fully_shard(nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        options = {"guard": "loss", "skip_spikes": True, "best": "min:loss"}  # which votes in every step
        with relume.Checkpointer(folder, every=4, **options) as ckpt:
            ckpt.track(model=model, optimizer=optimizer)
            for step in ckpt.steps(20):
                model.set_requires_gradient_sync(step % 4 == 0)
                loss = model(torch.ones(4)).square().mean() * glitches.pop(step, 1)
                loss.backward()
                if step % 4 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                ckpt.report(loss=loss if step % 4 == 0 else loss + 0.1)
        return model.weight.full_tensor().tolist()

    glitches = {14: 100}
    with pytest.raises(relume.CheckpointError, match="start the job again"):
        run(folder / "run", glitches)
    return run(folder / "run", glitches) == run(folder / "clean", {})


@pytest.mark.slow
def test_gradients_that_fsdp2_hides_make_a_rollback_take_a_restart(tmp_path):
    assert all(torch_ranks(2, accumulating, tmp_path))


def test_a_step_that_the_scaler_skips_is_no_fault(tmp_path):
    assert train(tmp_path, glitch=(25, 0), scaler=torch.amp.GradScaler("cpu", init_scale=2.0**127))[2] == []


def test_a_step_that_the_scaler_skips_is_a_fault_if_it_has_poisoned_a_batch_norm(tmp_path):
    _, seen, _ = train(tmp_path, Samples(math.nan), scaler=torch.amp.GradScaler("cpu"))
    assert POISONED not in seen and relume.open(tmp_path)["model"]["1.running_mean"].isfinite().all()


def test_where_a_step_is_an_epoch_no_data_is_skipped(tmp_path):
    loader = DataLoader(Samples(math.nan), 4)
    with pytest.raises(relume.CheckpointError, match="less than an epoch"):  # noqa: SIM117
        with relume.Checkpointer(tmp_path, every=1, guard="loss") as ckpt:
            ckpt.track(data=loader)
            for _ in ckpt.steps(5):
                ckpt.report(loss=sum(features.sum() for features, _ in loader))


def test_a_loop_of_ones_own_skips_a_batch_of_the_first_step_after_init_from(tmp_path):
    with relume.Checkpointer(tmp_path / "origin") as ckpt:
        ckpt.track(data=DataLoader(Samples(), 4))
        ckpt.save(100)

    def run():
        loader = DataLoader(Samples(math.nan, [0]), 4)
        with relume.Checkpointer(tmp_path / "run", every=5, guard="loss") as ckpt:
            ckpt.track(data=loader)
            done = ckpt.resume(init_from=tmp_path / "origin")
            for step, (features, _) in zip(range(done + 1, 111), loader, strict=False):
                ckpt.report(loss=features.square().mean())
                ckpt.step(step)

    for _ in range(2):
        with pytest.raises(relume.CheckpointError, match="start the job again"):
            run()
    run()
    assert relume.open(tmp_path / "run").step == 110


class OnDevice:
    """Stands for a scalar on a GPU, where each read is a wait."""

    shape, is_cpu = (), False

    def __init__(self, value, reads):
        self.item = lambda: reads() or value
        self.detach = self.clone = lambda: self


def test_a_device_is_not_waited_for_in_each_step(tmp_path, monkeypatch):
    monkeypatch.setattr("relume._engine.job.recorder._BETWEEN_READS_S", math.inf)  # the clock has no part in it
    read_in, harms, events = set(), {70: math.nan}, []
    with relume.Checkpointer(tmp_path, every=50, guard="loss", on_event=events.append) as ckpt:
        ckpt.track(state={})
        for step in ckpt.steps(100):
            ckpt.report(loss=OnDevice(harms.pop(step, 1.0), lambda: read_in.add(step)))  # noqa: B023
    assert len(read_in) <= 10 and relume.open(tmp_path).metrics == {"loss": 1.0}
    assert [(each["event"], each["step"]) for each in events if "cause" in each] == [("rollback", 70), ("glitch", 70)]
