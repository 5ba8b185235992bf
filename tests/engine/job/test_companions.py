"""Two Checkpointers in one loop."""

import random
import signal

import pytest

import relume
from tests.support.alone import heard
from tests.support.ranks import outcomes
from tests.support.runs import steps_in


@pytest.mark.parametrize(("moment", "step"), [((1, 0), 1), ((7, 0), 7), ((7, 1), 8)])
def test_on_a_signal_both_save_the_same_step(tmp_path, moment, step):
    events = []
    pair = [
        relume.Checkpointer(tmp_path / name, archive=tmp_path / f"{name}-far", on_event=events.append) for name in "ab"
    ]
    for each in pair:
        each.resume()
    pair[0]._job._listen()
    with pytest.raises(relume.Preempted):
        for now in ((step, at) for step in range(1, 50) for at in (0, 1)):
            if now == moment:
                signal.raise_signal(signal.SIGTERM)
            pair[now[1]].step(now[0])
    assert [relume.open(tmp_path / name).step for name in ("a", "b", "a-far", "b-far")] == [step] * 4
    assert [(each["step"], each["cause"]) for each in events if each["event"] == "preempted"] == [
        (step, "a signal")
    ] * 2


def test_one_that_has_no_turn_holds_nobody_up(tmp_path):
    with relume.Checkpointer(tmp_path / "idle") as idle, relume.Checkpointer(tmp_path / "run") as ckpt:
        idle.step(idle.resume() + 1)
        with pytest.raises(relume.Preempted):
            for step in ckpt.steps(50):
                if step == 7:
                    signal.raise_signal(signal.SIGTERM)
    assert steps_in(tmp_path / "run") == [7]


@pytest.mark.parametrize("asked", ["all", "own"])
def test_one_that_only_a_single_rank_has_saves_too_and_the_ranks_leave_together(tmp_path, asked):
    def body(group):
        stop = {asked: tmp_path / "stop"}
        loop = [relume.Checkpointer(tmp_path / "all", group=group, stop_file=stop.get("all"))]
        loop += [] if group.rank else [relume.Checkpointer(tmp_path / "own", group="self", stop_file=stop.get("own"))]
        for step in range(1, 10**6):
            if step == 7:
                stop[asked].touch()
            for each in loop:
                each.step(step)

    assert [type(each) for each in outcomes(2, body)] == [relume.Preempted] * 2
    assert min(relume.open(tmp_path / name).step for name in ("all", "own")) >= 7


def draw(folder, order, last, leads=False):
    """Its main Checkpointer saves every 10 steps and the other every 25. It dies after step `last`."""
    random.seed(0)
    drawn = []
    pair = {
        "main": relume.Checkpointer(folder / "main", every=10),
        "side": relume.Checkpointer(folder / "side", every=25),
    }
    pair["main"].track(drawn=drawn)
    done = {name: pair[name].resume() for name in order}
    for step in pair["main"].steps(last) if leads else range(done["main"] + 1, last + 1):
        drawn.append(random.random())
        for name in ("side",) if leads else pair:
            pair[name].step(step)
            pair[name].wait()
    for each in pair.values():
        each.__exit__(OSError, OSError(), None)
    return drawn


@pytest.mark.parametrize("order", [["main", "side"], ["side", "main"]])
def test_the_generators_are_not_wound_back(tmp_path, order):
    draw(tmp_path / "cut", order, 43)
    with heard() as texts:
        assert draw(tmp_path / "cut", order, 60) == draw(tmp_path / "whole", order, 60)
    assert not texts


def test_where_the_other_is_ahead_steps_takes_the_generators_and_a_loop_of_ones_own_is_warned(tmp_path):
    for name in ("led", "own"):
        draw(tmp_path / name, ["main", "side"], 27)
    assert draw(tmp_path / "led", ["side"], 60, leads=True) == draw(tmp_path / "whole", ["main"], 60)
    with pytest.warns(relume.CheckpointWarning, match="generators are those of step 25"):
        draw(tmp_path / "own", ["main", "side"], 60)


def test_a_signal_waits_for_one_that_steps_more_rarely(tmp_path):
    with relume.Checkpointer(tmp_path / "often") as often, relume.Checkpointer(tmp_path / "rarely") as rarely:
        rarely.resume()
        with pytest.raises(relume.Preempted):
            for step in often.steps(50):
                if step == 13:
                    signal.raise_signal(signal.SIGTERM)
                if step % 5 == 0:
                    rarely.step(step)
    assert [relume.open(tmp_path / name).step for name in ("often", "rarely")] == [15, 15]


def test_a_spike_is_not_run_again_beneath_the_other(tmp_path):
    ran = []
    with relume.Checkpointer(tmp_path / "a", every=10, guard="loss") as guarded:
        with relume.Checkpointer(tmp_path / "b") as other:
            other.track(ran=ran)
            for step in guarded.steps(400):
                ran.append(step)
                guarded.report(loss=50.0 if step == 205 else 1 + step % 7 / 100)
                other.step(step)
        assert ran == list(range(1, 401))


def test_a_sweeps_earlier_trial_does_not_keep_the_generators(tmp_path):
    kept = []

    def trial(seed, last):
        random.seed(seed)
        kept.append(ckpt := relume.Checkpointer(tmp_path / str(seed), every=5))
        ckpt.track(drawn=(drawn := []))
        for step in range(ckpt.resume() + 1, last + 1):
            drawn.append(random.random())
            ckpt.step(step)
        return drawn

    for seed, last in [(0, 5), (1, 5), (1, 10)]:
        trial(seed, last)
    expected = random.Random(0)
    assert trial(0, 10) == [expected.random() for _ in range(10)]
    for each in kept:
        each.close()
