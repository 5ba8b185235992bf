"""Objects of an installed library, and what the script has said of its variables."""

from pathlib import Path

import pytest

from tests.drill.drilling import assert_exact, drill, named, script

pytestmark = pytest.mark.slow

LIBRARY = """
import random

class Pendulum:
    def __init__(self):
        self._angle, self._rng = 1.0, random.Random(0)
    def reset(self):
        self._angle = self._rng.random()
    def step(self):
        self._angle *= 0.9
        return self._angle

class Tracker:
    rows = 0
    def log(self, value):
        self.rows += 1

class Engine:
    def __init__(self):
        self.timer = Tracker()
    def state_dict(self):
        return {"timer": None}
    def load_state_dict(self, state):
        self.timer = Tracker()

class Result:
    def __init__(self, slope):
        self.value = slope(0)
"""

LOOP = """
sys.path.append("site-packages")
import physics
x, model, tracker = np.ones(3), physics.Pendulum(), physics.Tracker()
ckpt = relume.Checkpointer("."{})
{}
for step in ckpt.steps(100):
    tracker.log(step)
    {}
"""


def drilled(setup, body, options=""):
    Path("site-packages").mkdir()
    Path("site-packages/physics.py").write_text(LIBRARY)
    return drill(script(LOOP.format(options, setup, body)), "--steps", 3)


def test_a_model_that_starts_over_unseen_is_not_exact():
    report = drilled("ckpt.track(x=x)", "x += 1; model.step()", ", on_event=lambda event: model")
    assert (report["verdict"], named(report)) == ("diverged", [("object", "model")])
    assert [each["path"] for each in report["differences"]] == ["model._angle"]


def test_a_model_that_is_reset_in_each_step_still_has_its_generator():
    assert named(drilled("ckpt.track(x=x)", "model.reset(); x += model.step()")) == [("object", "model")]


def test_what_a_library_reads_through_a_callback_is_the_cause_and_its_result_is_not():
    setup = "ckpt.track(x=x); t = 0.0\ndef slope(y): return t + y"
    assert named(drilled(setup, "result = physics.Result(slope); x += result.value; t += 1")) == [("value", "t")]


def test_what_the_script_ignores_or_has_track_all_take_is_not_named():
    setup = """
import types
rate, u, seen, engine = 1.0, np.ones(3), 0, physics.Engine()
second_name, noise = None, np.random.default_rng(0)
stats = types.SimpleNamespace(total=0.0, calls=[0])
ckpt.ignore("noise", "seen", "stats/calls", "tracker")
ckpt.track_all()
second_name = noise
"""
    body = "rate *= 0.9; u, x = x + rate * model.step(), u; noise.normal(); seen += 1; stats.calls[0] += 1"
    report = drilled(setup, f"{body}; engine.timer.rows += 1")
    assert_exact(report)
    assert report["notes"] == []
