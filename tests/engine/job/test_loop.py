"""`step`, `save` and `steps` agree on which step has ended, and on whose metrics are whose."""

import inspect

import pytest

import relume
from relume._engine.options import DEFAULTS


def test_metrics_belong_to_one_step(tmp_path):
    with relume.Checkpointer(tmp_path, keep=None, every=2) as ckpt:
        ckpt.report(loss=0.1)
        ckpt.save(1)
        ckpt.report(rate=2)
        ckpt.save(2)
        ckpt.report(loss=0.2)
        ckpt.step(2)
        ckpt.report(loss=0.3)
        ckpt.save(3, metrics={"given": 1})
        ckpt.step(4)
    expected = [{"loss": 0.1}, {"rate": 2}, {"rate": 2, "loss": 0.2}, {"loss": 0.3, "given": 1}, {}]
    assert [each.metrics for each in relume.checkpoints(tmp_path)] == expected


@pytest.mark.parametrize("has_resumed, end", [(True, "step"), (False, "step"), (True, "save"), (False, "save")])
def test_steps_goes_on_from_the_last_step_that_has_ended(tmp_path, has_resumed, end):
    with relume.Checkpointer(tmp_path, every=2) as ckpt:
        if has_resumed:
            ckpt.resume()
        for step in (1, 2, 3):
            getattr(ckpt, end)(step)
        assert list(ckpt.steps(5)) == [4, 5]


def test_a_reader_can_be_used_inside_its_own_load(tmp_path):
    class Curious:
        def state_dict(self):
            return {"a": 1}

        def load_state_dict(self, state):
            self.seen = state, checkpoint["other"]

    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(curious=Curious(), other={"b": 2})
        ckpt.save(1)
    checkpoint = relume.open(tmp_path)
    checkpoint.load_into(curious=(curious := Curious()))
    assert curious.seen == ({"a": 1}, {"b": 2})


def test_the_engine_has_the_checkpointers_defaults():
    parameters = inspect.signature(relume.Checkpointer).parameters
    assert {name: each.default for name, each in parameters.items() if name != "directory"} == DEFAULTS


def test_a_finished_run_says_that_nothing_is_left(tmp_path, caplog):
    for total, is_finished in ((2, False), (2, True), (3, False)):
        caplog.clear()
        with relume.Checkpointer(tmp_path) as ckpt:
            assert bool(list(ckpt.steps(total))) != is_finished
        assert ("nothing is left to train" in caplog.text) == is_finished
