import argparse
import threading

import numpy as np
import pytest
import torch

import relume
from tests.support.alone import heard
from tests.support.scripts import launch

SIMULATION = """
def main():
    dt, t, grid = 0.1, 0.0, np.linspace(0, 1, 100_000)
    u, spare, particles = np.sin(grid[:50]), np.zeros(50), np.zeros((1, 2))
    config, words = {"speed": speed}, [str(each) for each in range(50_000)]
    ckpt.track_all()
    for step in ckpt.steps(14):
        check(step)
        spare[:] = u + dt * config["speed"] * np.roll(u, 1) * np.cos(t) * grid[step] * len(words[step])
        u, spare = spare, u
        particles = np.vstack([particles, np.random.rand(1, 2)])
        t += dt
    return u.tolist(), particles.tolist(), t
result = main()
"""


def test_variables_that_a_function_rebinds_come_back(tmp_path):
    whole = launch(tmp_path / "whole", SIMULATION, speed=2)
    launch(tmp_path, SIMULATION, kill_at=11, speed=2)
    resumed = launch(tmp_path, SIMULATION, speed=2)
    assert (resumed.result, resumed.warnings + whole.warnings) == (whole.result, [])
    assert relume.open(tmp_path / "run")["locals"]["t"] == pytest.approx(1.4)
    assert "tracking grid, t, u, spare, particles" in whole.lines or "tracking grid, t, u, particles" in whole.lines


def test_constants_are_written_once_at_most(tmp_path):
    script = SIMULATION.replace(
        "    ckpt.track_all()", "    tables = [np.full(100_000, at) for at in range(12)]\n    ckpt.track_all()"
    )
    first, *later = (each["bytes"] for each in launch(tmp_path, script, speed=2).named("save"))
    assert first > 10_000_000 and max(later) < 50_000


def test_what_cannot_be_saved_is_named_and_the_rest_is_taken(tmp_path, capsys):
    class Trainer:
        def __init__(self):
            self.model, self.lock, self.steps = torch.nn.Linear(2, 2), threading.Lock(), 0
            self.samples = torch.utils.data.TensorDataset(torch.zeros(1000, 1000))
            self.held_out = torch.utils.data.DataLoader(self.samples)

    def job(total):
        trainer, lines = Trainer(), (each for each in "abc")
        head, samples = trainer.model, trainer.samples
        with relume.Checkpointer(tmp_path) as ckpt:
            ckpt.track_all()
            for _ in ckpt.steps(total):
                trainer.steps += 1
        return trainer.steps, next(lines), head is trainer.model, samples is trainer.samples

    with heard() as warnings:
        assert [job(2), job(5)] == [(2, "a", True, True), (5, "a", True, True)]
    assert warnings == []
    assert "can't save trainer/samples, trainer/held_out, lines (a generator)" in capsys.readouterr().err
    assert sum(each.stat().st_size for each in tmp_path.rglob("*.safetensors")) < 100_000


@pytest.mark.parametrize("was_saved", [False, True])
def test_an_ignored_name_or_path_starts_afresh(tmp_path, was_saved):
    def job(total, ignored):
        stats, cache = {"steps": 0, "seconds": 0, "window": []}, np.zeros(3)
        with relume.Checkpointer(tmp_path) as ckpt:
            ckpt.track(stats=stats, cache=cache)
            ckpt.ignore(*ignored)
            for _ in ckpt.steps(total):
                cache += 1
                stats["window"].append(0)
                stats["steps"] += 1
                stats["seconds"] += 1
        return stats, cache[0]

    ignored = ("cache", "stats/seconds", "stats.window")
    with heard() as warnings:
        job(3, () if was_saved else ignored)
        assert job(5, ignored) == ({"steps": 5, "seconds": 2, "window": [0, 0]}, 2)
    assert warnings == []
    assert list(relume.open(tmp_path)) == ["stats"]
    assert relume.open(tmp_path)["stats"]["window"] is None


def test_a_variable_that_only_the_loop_makes_comes_back(tmp_path):
    script = """
    u = np.ones(3)
    ckpt.track_all()
    for step in ckpt.steps(14):
        check(step)
        if step % 7 == 1:
            order = np.random.permutation(7)
        u *= order[step % 7] + 1
    result = u.tolist()
    """
    launches = [launch(tmp_path / "whole", script), launch(tmp_path, script, kill_at=11), launch(tmp_path, script)]
    assert (launches[2].result, [each.warnings for each in launches]) == (launches[0].result, [[], [], []])


def test_what_it_cannot_reach_is_warned_of(tmp_path):
    script = """
    class Endless:
        batches = None
    def train(u):
        for step in ckpt.steps(4):
            u = u * 0.5 + next(data.batches)
        return u
    u, data = np.ones(3), Endless()
    data.batches, data.rng = (each for each in range(9)), random.Random(0)
    ckpt.track_all()
    u = train(u)
    """
    iterator, variable = launch(tmp_path, script).warnings
    assert "the iterator data/batches" in iterator and "in `u` (ndarray)" in variable


def test_the_arguments_of_the_next_job_count(tmp_path):
    def job(args):
        u = np.zeros(1)
        with relume.Checkpointer(tmp_path) as ckpt:
            ckpt.track_all()
            for _ in ckpt.steps(args.total):
                u += float(args.rate.strip())
        return u[0]

    assert [job(argparse.Namespace(total=total, rate=rate)) for total, rate in ((2, "1"), (3, "5"))] == [2, 7]
