"""With no guard, rotation spares the newest checkpoint from before a NaN."""

import math

import ml_dtypes
import numpy as np
import pytest

import relume
from tests.support.alone import heard
from tests.support.ranks import run_ranks
from tests.support.runs import steps_in
from tests.support.sizes import scaled


def job(folder, total, harm=lambda state, step: None, group=None, **options):
    """From the start it has a mask, a best so far, land in its field and a history that it has yet to fill."""
    state = {"mask": np.full(9, -np.inf), "best": math.inf, "history": np.full(101, np.nan), "loss": 1.0}
    state |= {"field": np.array([1, 2, np.nan]), "weights": np.ones(4, "f4"), "number": 1.0}
    with relume.Checkpointer(folder, every=10, group=group, **options) as ckpt:
        ckpt.track(state=state)
        for step in ckpt.steps(total):
            state["history"][step], state["mask"] = step, np.full(9 + step, -np.inf)
            state["best"] = 1.0 if step > 30 else math.inf
            reported = harm(state, step)
            ckpt.report(loss=1.0 if reported is None else reported, best=state["best"])


def from_75(name, value):
    def harm(state, step):
        if step >= 75 and name == "metric":
            return value
        if step == 75:
            state[name] = state[name] * value

    return harm


def test_what_is_not_finite_from_the_start_spares_nothing(tmp_path):
    with heard() as texts:
        job(tmp_path, 100)
    assert steps_in(tmp_path) == [90, 100] and not texts


@pytest.mark.parametrize(
    ("name", "value"),
    [("weights", math.nan), ("weights", -math.inf), ("field", math.nan), ("metric", math.inf), ("number", math.nan)],
)
def test_the_last_finite_checkpoint_stays_in_both_places_and_over_a_restart(tmp_path, name, value):
    options = {"harm": from_75(name, value), "archive": tmp_path / "far"}
    with heard() as texts:
        job(tmp_path / "run", 90, **options)
    assert sum("spares step 70" in each for each in texts) == 1
    job(tmp_path / "run", 100, **options)
    assert steps_in(tmp_path / "run") == [70, 90, 100] and steps_in(tmp_path / "far")[0] == 70


def test_one_ranks_nan_counts(tmp_path):
    harms = [lambda *_: None, from_75("weights", math.nan)]
    run_ranks(2, lambda group: job(tmp_path, 100, harms[group.rank], group))
    assert steps_in(tmp_path) == [70, 90, 100]


def test_a_mask_that_appears_later_does_not_use_up_the_protection(tmp_path):
    def harm(state, step):
        if step == 25:
            state["late"] = np.full(3, -np.inf)
        from_75("weights", math.nan)(state, step)

    job(tmp_path, 100, harm)
    assert steps_in(tmp_path) == [20, 70, 90, 100]


@pytest.mark.parametrize("seed", range(5))
def test_every_value_is_counted_wherever_it_lies(tmp_path, seed):
    random, state, expected = np.random.default_rng(seed), {}, {}
    for number in range(30):
        kind = random.choice(
            [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64, np.int32, np.longdouble]
        )
        array = state[f"a{number}"] = np.full(random.integers(1, 700), -1, kind)
        if kind is not np.int32 and (value := random.choice([0, np.nan, -np.nan, np.inf, -np.inf])):
            array[places := np.unique(random.integers(len(array), size=3))] = value
            is_nan = math.isnan(value)
            expected[f"{'NaN' if is_nan else 'infinity'} in state/a{number}"] = len(places) if is_nan else 1
    with scaled(block_bytes=1024), relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(state=state)
        ckpt.save(1, wait=True)
        found = relume.open(tmp_path)._record.non_finite
        assert {name: count for name, count in found.items() if not name.startswith("mostly")} == expected


@pytest.mark.parametrize(
    ("sound", "harmed"),
    [
        (1.0, math.inf),
        (1j, complex("nan")),
        (np.ones(3, ">f8"), np.full(3, np.nan, ">f8")),
        (np.ones(3, "i1,f4"), np.array([(1, np.nan)] * 3, "i1,f4")),
        (np.array([np.inf, 1, 1, 1]), np.full(4, np.inf)),
    ],
    ids=["beside a best so far", "complex", "swapped", "record", "beside a boundary"],
)
def test_rarer_kinds(tmp_path, sound, harmed):
    job(tmp_path, 100, lambda state, step: state.update(rare=sound if step < 25 else harmed))
    assert steps_in(tmp_path) == [20, 90, 100]


def test_an_infinity_that_turns_nan_is_one_fault(tmp_path):
    def harm(state, step):
        state["late"] = math.nan if step > 15 else 0.0
        state["weights"][:] = 1 if step < 55 else math.inf if step < 75 else math.nan

    job(tmp_path, 100, harm)
    assert steps_in(tmp_path) == [10, 50, 90, 100]
