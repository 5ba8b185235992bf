"""What a drill that passes says that it has not met."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

import relume.torch
from relume._drill.landmarks import find_landmarks
from relume._drill.lines import LineWatch
from relume._drill.trace import RankTrace, StepState
from relume._drill.unreached import find_unreached
from tests.drill.drilling import assert_exact, drill, invoke, script, unreached
from tests.support.processes import ROOT

BRANCHES = """
    import argparse
    options = argparse.Namespace(every=50, is_noisy=False)
    state = {"x": np.zeros(3), "best": 0}

    def rate(step):
        if step < 20:
            return step / 20
        return 1.0

    def evaluate():
        state["best"] += 1

    class Mixer:
        def is_available(self):
            return True
        def mix(self, epoch):
            if epoch > 3:
                state["x"] *= 0.5

    def main():
        mixer = Mixer()
        step = ckpt.resume()
        for epoch in range(step // 100, 10):
            for _ in range(step % 100, 100):
                step += 1
                state["x"] += rate(step)
                mixer.mix(epoch)
                if options.is_noisy and state["x"].any():
                    continue
                if step % 30 == 0:
                    print(step, state["x"].mean())
                if not np.isfinite(state["x"]).all():
                    raise ValueError(step)
                if step % options.every == 0:
                    evaluate()
                if not mixer.is_available():
                    evaluate()
                ckpt.step(step)
                if step % 8 == 0:
                    evaluate()
            evaluate()
        while step < 2000:
            ckpt.step(step := step + 1)

    ckpt = relume.Checkpointer("run")
    ckpt.track(state=state)
    main()
"""


@pytest.mark.slow
def test_lines_that_could_matter_are_listed_and_no_others():
    report = drill(script(BRANCHES))
    assert_exact(report)
    assert unreached(report) == [
        ("any step after 8", None),
        ("train.py:33, under `if options.is_noisy and state['x'].any()`", None),
        ("train.py:39, under `if step % options.every == 0`", None),
        ("train.py:44, under `if step % 8 == 0`", None),  # it comes after the last step's end
        ("train.py:45", None),
        ("train.py:46-47, the later loop `while step < 2000`", None),
        ("train.py:27, the next round of `for epoch in range(step // 100, 10)`", None),
        ("train.py:12, past `if step < 20`", None),
        ("train.py:22, under `if epoch > 3`", None),
    ]


@pytest.mark.slow
def test_the_manual_and_the_flag_that_it_advises():
    page = (ROOT / "docs/drill.md").read_text().partition("## What it did not reach")[2]
    Path("train.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    shown = re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
    assert invoke([sys.executable, "train.py"]).stdout == shown
    report = drill([sys.executable, "train.py"], "--steps", re.search(r"with `--steps (\d+)`", page)[1])
    assert report["verdict"] == "diverged"


def test_an_epochs_end_and_lines_that_could_not_be_watched():
    loader = relume.torch.DataLoader(torch.arange(100), 4)
    rank, batches = RankTrace(is_halted=True, total=1000), loader.cycle()
    for step in range(1, 9):
        next(batches)
        rank.steps.append(StepState(step, {}, {}))
        rank.landmarks.append(find_landmarks({"data": loader}))
    tracer = sys.gettrace()
    sys.settrace(other := lambda *event: None)
    try:
        rank.lines.append(LineWatch(60).end_step())
        assert sys.gettrace() is other
    finally:
        sys.settrace(tracer)
    _, epoch, lines = find_unreached({0: rank}, [rank], 3, 8)
    assert (epoch.text, epoch.steps, lines.kind) == ("the end of an epoch of `data`", 27, "unwatched")


@pytest.mark.parametrize(
    ("make", "what", "left"),
    [
        (lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 30, 80]), "the milestone at 30", 27),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 10), "a decay", 7),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, total_steps=100), "the milestone at 29", 26),
        (lambda optimizer: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(optimizer)]), "the milestone at 5", 2),
    ],
)
def test_a_schedules_next_turn(make, what, left):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    scheduler = make(optimizer)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert find_landmarks({"rate": scheduler}) == [
        ("a step of the schedule `rate`", 3, None),
        (f"{what} of the schedule `rate`", 0, left),
    ]
