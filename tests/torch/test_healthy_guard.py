"""A healthy run has the same bits under the guard, whatever its curve."""

import random

import pytest
import torch

import relume
from relume.torch import DataLoader
from tests.support.alone import heard

TOTAL = 600
CURVES = {
    "a short last batch": lambda step, rows, noise: 1.0,
    "rare hard batches": lambda step, rows, noise: 40.0 if int(rows[0]) % 97 == 0 else 1.0,
    "a periodic extra term": lambda step, rows, noise: 1 + 99 * (step % 128 == 0),
    "ever higher spikes": lambda step, rows, noise: 10 * 3.0 ** (step // 45) if step % 45 == 0 else 1.0,
    "a heavy tail": lambda step, rows, noise: noise.paretovariate(0.7) if noise.random() < 0.02 else 1.0,
}


def train(folder, curve, seed, loop="steps", last=TOTAL, **options):
    """Returns the weights, how many steps it ran, and the guard's events."""
    torch.manual_seed(seed)
    labels = torch.randint(4, (50 * 32 + 1,))
    points = 2.5 * torch.eye(4)[labels] + torch.randn(len(labels), 4)
    model, noise = torch.nn.Sequential(torch.nn.Dropout(0.01), torch.nn.Linear(4, 4)), random.Random(seed)
    optimizer, loader = (
        torch.optim.SGD(model.parameters(), 0.1),
        DataLoader(range(len(labels)), 32, shuffle=True, seed=seed),
    )
    batches, events, ran = loader.cycle(), [], 0
    with relume.Checkpointer(folder, every=10 + 15 * seed, on_event=events.append, **options) as ckpt:
        ckpt.track(model=model, optimizer=optimizer, data=loader, noise=noise)
        ckpt.ignore("ran")
        for step in ckpt.steps(last) if loop == "steps" else range(ckpt.resume() + 1, last + 1):
            rows, ran = next(batches), ran + 1
            loss = torch.nn.functional.cross_entropy(model(points[rows]), labels[rows])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ckpt.report(loss=loss * curve(step, rows, noise))
            if loop != "steps":
                ckpt.step(step)
    return model[1].weight.tolist(), ran, [(each["event"], each["step"]) for each in events if "cause" in each]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_awkward_curves_cost_few_steps_and_no_bit(tmp_path, curve, seed):
    with heard() as texts:
        weights, ran, events = train(tmp_path / "guarded", curve, seed, ("steps", "own")[seed == 3], guard="loss")
    assert weights == train(tmp_path / "plain", curve, seed)[0]
    assert ran <= 1.05 * TOTAL and {kind for kind, _ in events} <= {"rollback", "accept"} and not texts
    assert events or curve is CURVES["a short last batch"]


@pytest.mark.parametrize("cut", [100, 250])
@pytest.mark.parametrize("curve", [CURVES["a periodic extra term"], lambda step, *_: 1 + 9 * (step % 16 == 1)])
def test_a_resumed_run_judges_as_the_uninterrupted_one(tmp_path, curve, cut):
    whole = train(tmp_path / "whole", curve, 0, guard="loss")
    first, second = (train(tmp_path / "cut", curve, 0, last=last, guard="loss") for last in (cut, TOTAL))
    accepted = [[step for kind, step in each if kind == "accept"] for each in (whole[2], first[2] + second[2])]
    assert second[0] == whole[0] and accepted[0] == accepted[1] and len(accepted[0]) <= 2


@pytest.mark.parametrize("loop", ["steps", "own"])
def test_skips_that_do_not_help_are_withdrawn(tmp_path, loop):
    def curve(step, *_):
        return 1 + 99 * (step == 128)

    for _ in range(7):
        try:
            weights, _, events = train(tmp_path / "run", curve, 0, loop, 200, guard="loss", skip_spikes=True)
            break
        except relume.CheckpointError as error:
            assert loop == "own" and "start the job again" in str(error)
    assert weights == train(tmp_path / "plain", curve, 0, last=200)[0]
    assert loop == "own" or [kind for kind, _ in events].count("skip") == 3
