"""`guard=` on a small solver, with ranks as threads."""

import math
import re

import numpy as np
import pytest

import relume
from relume._policy import healing
from tests.support.command import relume_
from tests.support.ranks import outcomes, run_ranks
from tests.support.runs import steps_in


class Solver:
    """`harm(step, visit, rank)` gives a value to put into the field; None leaves it alone."""

    def __init__(self, folder, harm=lambda *_: None, total=40, **options):
        self.folder, self.harm, self.total, self.options = folder, harm, total, {"every": 10} | options
        self.events, self.visits = [], {}

    def residual(self, field, step):
        return float(np.abs(field).mean())

    def run(self, group=None):
        rank = group.rank if group else 0
        field, noise = np.ones(4), np.random.default_rng(rank)
        options = {"guard": "residual", "on_event": self.events.append, "node": f"n{rank}"} | self.options
        with relume.Checkpointer(self.folder, group=group, **options) as ckpt:
            ckpt.track(field=field, noise=noise)
            for step in ckpt.steps(self.total):
                visit = self.visits[rank, step] = self.visits.get((rank, step), 0) + 1
                field += 0.01 * noise.standard_normal(4)
                ckpt.report(residual=self.residual(field, step))
                if (value := self.harm(step + 1, visit, rank)) is not None:  # so that the next step shows it
                    field[0] = value
        return field.tobytes()

    def told(self, *kinds):
        kinds = kinds or ("rollback", "glitch", "skip", "accept")
        return [(each["event"], each["step"]) for each in self.events if each["event"] in kinds]


def once(at, value=math.nan, on_rank=0):
    return lambda step, visit, rank: value if (step, visit, rank) == (at, 1, on_rank) else None


@pytest.fixture
def clean(tmp_path):
    return Solver(tmp_path / "clean", guard=None).run()


def test_a_healthy_run_is_left_alone(tmp_path, clean):
    solver = Solver(tmp_path / "run", watchdog="1min")
    assert solver.run() == clean and solver.told() == []


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e4])
@pytest.mark.parametrize("at", [20, 21, 23, 24, 40])
@pytest.mark.parametrize("options", [{}, {"every": 1, "keep": 1}, {"every": None}], ids=str)
def test_a_glitch_is_replayed(tmp_path, clean, at, value, options):
    solver = Solver(tmp_path / "run", once(at, value), **options)
    assert solver.run() == clean
    assert solver.told() == [("rollback", at), ("glitch", at)]
    assert not [each for each in relume_("ls", solver.folder, "--json").json["checkpoints"] if each["bad"]]
    assert len(steps_in(solver.folder)) <= 4


def test_a_fault_in_the_first_steps_goes_back_to_the_start(tmp_path, clean):
    solver = Solver(tmp_path / "run", once(2), every=1)
    assert solver.run() == clean
    assert [each["to_step"] for each in solver.events if each["event"] == "rollback"] == [0]


def test_the_rank_and_node_are_named_and_more_loudly_the_second_time(tmp_path, capsys):
    clean = run_ranks(3, Solver(tmp_path / "clean" / "{node}", total=300, every=50, guard=None).run)
    solver = Solver(
        tmp_path / "{node}", lambda *now: once(77, on_rank=2)(*now) or once(200, 1e9, 2)(*now), 300, every=50
    )
    with pytest.warns(relume.CheckpointWarning, match="NODE n2 HAS FAILED AGAIN.*77, 200"):
        assert run_ranks(3, solver.run) == clean
    assert [(each["ranks"], each["nodes"]) for each in solver.events if each["event"] == "glitch"] == [
        ([2], ["n2"])
    ] * 2
    assert "glitch on rank 2 of node n2" in capsys.readouterr().err


@pytest.mark.parametrize("size", [1, 3])
def test_a_fault_that_comes_back_stops_the_job_at_a_good_checkpoint(tmp_path, size):
    solver = Solver(
        tmp_path / "run", lambda step, *_: math.nan if step == 21 else None, archive=tmp_path / "far", every=1
    )
    for _ in range(2):  # a restart stops at once, too
        for error in outcomes(size, solver.run):
            assert re.match("the guard has given up: in step 21 .*residual is nan.*no batch", str(error))
    assert solver.visits[0, 21] == 3
    solver.harm = lambda *_: None
    resumed = len(solver.events)
    assert run_ranks(size, solver.run) == run_ranks(size, Solver(tmp_path / "clean", guard=None).run)
    assert solver.events[resumed]["step"] <= 17


def test_the_archive_keeps_a_trusted_checkpoint_and_hears_of_the_condemned(tmp_path, clean):
    options = {"archive": tmp_path / "far", "archive_keep": 1, "every": 1}
    with pytest.raises(relume.CheckpointError, match="given up"):
        Solver(tmp_path / "first", lambda step, *_: math.nan if step == 21 else None, **options).run()
    assert relume.open(tmp_path / "far").step <= 17
    assert Solver(tmp_path / "second", **options).run() == clean


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("at", [27, 30, 39])
def test_a_level_that_has_shifted_is_accepted(tmp_path, at, size):
    shift = lambda step, *_: 50.0 if step == at else None  # noqa: E731
    solver = Solver(tmp_path / "run", shift, 400, keep_every=30)
    assert run_ranks(size, solver.run) == run_ranks(size, Solver(tmp_path / "clean", shift, 400, guard=None).run)
    assert solver.told() == [("rollback", at), ("accept", at)]
    assert any(each["milestone"] for each in relume_("ls", solver.folder, "--json").json["checkpoints"])


def test_a_spike_stands_if_its_checkpoint_no_longer_fits(tmp_path):
    state = {"u": relume.Shard(np.zeros(4), offset=[0], shape=[4])}
    with relume.Checkpointer(tmp_path, keep_every=10, guard="loss") as ckpt:
        ckpt.track(state=state)
        with pytest.warns(relume.CheckpointWarning, match="can't go back"):
            for step in ckpt.steps(30):
                if step == 15:
                    state["u"] = relume.Shard(np.zeros(6), offset=[0], shape=[6])
                ckpt.report(loss=1e6 if step == 21 else 1.0)
    listed = relume_("ls", tmp_path, "--json").json["checkpoints"]
    assert [(each["step"], each["bad"]) for each in listed] == [(10, False), (20, False), (30, False)]


def test_too_many_faults_stop_the_job(tmp_path):
    solver = Solver(tmp_path, lambda step, visit, _: math.nan if step % 6 == 0 and visit == 1 else None, 500, every=1)
    with pytest.warns(relume.CheckpointWarning), pytest.raises(relume.CheckpointError, match="20 other steps"):
        solver.run()
    assert len(solver.told("glitch")) == healing.MAX_FAULTS


@pytest.mark.parametrize("at", [1, 3, 25])
def test_a_loop_of_ones_own_rolls_back_by_a_restart(tmp_path, at):
    events, harms = [], {at: math.nan}

    def run():
        field = np.zeros(1)
        with relume.Checkpointer(tmp_path, every=1, guard="loss", on_event=events.append) as ckpt:
            ckpt.track(field=field)
            for step in range(ckpt.resume() + 1, 31):
                field += harms.pop(step, step)
                ckpt.report(loss=1 + 0 * field[0])
                ckpt.step(step)
        return field[0]

    with pytest.raises(relume.CheckpointError, match="start the job again"):
        run()
    assert run() == sum(range(31))
    assert [each["step"] for each in events if each["event"] == "glitch"] == [at]


def test_a_save_in_a_faulty_step_is_not_made(tmp_path):
    field, harms = np.zeros(1), {8: math.nan}
    with relume.Checkpointer(tmp_path, guard="loss", keep=None) as ckpt:
        ckpt.track(field=field)
        for step in ckpt.steps(9):
            field += harms.pop(step, 1)
            ckpt.save(step, metrics={"loss": 0 * field[0]}, tag=f"at{step}", wait=True)
    assert [relume.open(tmp_path, tag=f"at{step}")["field"][0] for step in range(1, 10)] == [*range(1, 10)]


def test_a_rollback_keeps_what_the_resume_has_changed(tmp_path):
    def run(total, harms, **resume):
        state = {"count": np.zeros(1), "rate": np.full(1, total)}
        with relume.Checkpointer(tmp_path, every=10, guard="loss") as ckpt:
            ckpt.track(**state)
            ckpt.resume(**resume)
            for step in ckpt.steps(total):
                state["count"] += harms.pop(step, 1)
                ckpt.report(loss=0 * state["count"][0])
        return state["count"][0], state["rate"][0]

    run(20, {})
    assert run(30, {27: math.nan}, skip=["rate"]) == (30, 30)


def counting(folder, total, loss=lambda step: 1.0, resume=None, **options):
    """Counts its steps. Returns the count, and what the guard has done."""
    count, events = np.zeros(1), []
    options = {"every": 10, "guard": "loss", "on_event": events.append} | options
    with relume.Checkpointer(folder, **options) as ckpt:
        ckpt.track(count=count)
        if resume is not None:
            ckpt.resume(**resume)
        for step in ckpt.steps(total):
            count += 1
            ckpt.report(loss=loss(step))
    return count[0], [(each["event"], each["step"]) for each in events if "cause" in each]


def nan_once(at):
    left = [at]
    return lambda step: math.nan if left == [step] and left.pop() else 1.0


@pytest.mark.parametrize("resume", [None, {}])
def test_a_restart_with_another_level_of_loss_goes_on_from_where_it_was(tmp_path, resume):
    counting(tmp_path, 40, keep_every=10)
    assert counting(tmp_path, 60, lambda _: 2.0, resume, keep_every=10) == (60, [("accept", 41)])
    assert {10, 20, 30, 40} <= set(steps_in(tmp_path)) and relume.open(tmp_path, tag="before-shift").step == 30


@pytest.mark.parametrize("resume", [None, {}])
def test_a_script_that_is_faulty_in_every_step_costs_no_checkpoint(tmp_path, resume):
    counting(tmp_path, 40, keep_every=10)
    for _ in range(4):
        with pytest.raises(relume.CheckpointError):
            counting(tmp_path, 60, lambda _: math.nan, resume, keep_every=10)
    assert relume.open(tmp_path).step == 30
    assert [relume.open(tmp_path, step=step)["count"][0] for step in (10, 20, 30, 40)] == [10, 20, 30, 40]
    assert counting(tmp_path, 60, resume=resume, keep_every=10) == (60, [])


@pytest.mark.parametrize("at", [21, 27])
def test_a_rollback_never_undoes_what_the_script_did_between_two_loops(tmp_path, at):
    loss = nan_once(at)

    def run():
        state = {"sum": 0, "rate": 1}
        with relume.Checkpointer(tmp_path, every=10, guard="loss") as ckpt:
            ckpt.track(state=state)
            for total, rate, level in ((20, 1, 1), (40, 100, 5)):
                state["rate"] = rate
                for step in ckpt.steps(total):
                    state["sum"] += state["rate"]
                    ckpt.report(loss=level * loss(step))
        return state["sum"]

    if at == 21:  # the first phase's last steps may be to blame
        with pytest.raises(relume.CheckpointError, match="start the job again"):
            run()
    assert run() == 2020


def test_a_rollback_keeps_what_the_script_did_after_its_resume(tmp_path):
    counting(tmp_path, 20)
    count, loss = np.zeros(1), nan_once(26)
    with relume.Checkpointer(tmp_path, every=10, guard="loss") as ckpt:
        ckpt.track(count=count)
        ckpt.resume()
        count += 1000
        for step in ckpt.steps(30):
            count += 1
            ckpt.report(loss=loss(step))
    assert count[0] == 1030


@pytest.mark.parametrize("killed_in", [4, 24])
def test_a_restart_does_not_repeat_what_the_script_did_before_a_loop(tmp_path, killed_in):
    def run(killed_in=None):
        state = {"sum": 0, "rate": 1}
        with relume.Checkpointer(tmp_path, every=10, keep=1, guard="loss") as ckpt:
            ckpt.track(state=state)
            done = ckpt.resume()
            for start in (0, 20):
                state["rate"] *= 2 if done <= start else 1
                for step in ckpt.steps(start + 20):
                    state["sum"] += state["rate"] // (step != killed_in)
                    ckpt.report(loss=1.0)
        return state["sum"]

    for _ in range(3):
        with pytest.raises(ZeroDivisionError), pytest.warns(relume.CheckpointWarning, match="was left"):
            run(killed_in)
    listed = relume_("ls", tmp_path)
    assert listed.out.count("(base)") == 1 and ("afresh" if killed_in == 4 else "take step 20") in listed.out
    assert run() == 20 * 2 + 20 * 4
    assert "(base)" not in relume_("ls", tmp_path).out


def test_a_run_that_has_lost_all_but_a_base_does_not_start_afresh(tmp_path):
    counting(tmp_path, 10)
    with pytest.raises(ZeroDivisionError), pytest.warns(relume.CheckpointWarning, match="was left"):
        counting(tmp_path, 20, lambda step: 1 / 0, {})
    min((tmp_path / "commits").iterdir()).unlink()
    with pytest.raises(relume.UnrecoverableError):
        counting(tmp_path, 20)


def test_a_base_that_cannot_be_saved_stops_no_job(tmp_path):
    values = np.arange(3.0)
    with relume.Checkpointer(tmp_path, every=2, guard="loss") as ckpt:
        ckpt.track(u=relume.Shard(values, ids=[0, 1, 1], shape=2))
        for _ in ckpt.steps(4):
            values[2] = values[1]  # the ghost is stale only before the first step
            ckpt.report(loss=1.0)
    assert relume.open(tmp_path).step == 4


def test_a_new_best_does_not_push_out_the_trusted_one(tmp_path):
    with pytest.raises(relume.CheckpointError, match="given up"):  # noqa: SIM117
        with relume.Checkpointer(tmp_path, every=10, guard="loss", best="min:val") as ckpt:
            for step in ckpt.steps(70):
                ckpt.report(loss=math.nan if step == 62 else 1.0, val={15: 0.2, 60: 0.1}.get(step, 0.5))
    assert relume.open(tmp_path, tag="best").step == 15


@pytest.mark.parametrize("at", [21, 26])
def test_a_rollback_stays_on_the_line_that_the_script_has_chosen(tmp_path, at):
    counting(tmp_path, 50, keep=None)
    told = [("rollback", at), ("glitch", at)]
    assert counting(tmp_path, 30, nan_once(at), {"step": 20}, keep=None) == (30, told)
    assert not [each for each in relume_("ls", tmp_path, "--json").json["checkpoints"] if each["bad"]]


@pytest.mark.parametrize("size", [1, 2])
def test_a_fault_after_the_last_save_of_ones_own_loop_is_raised_at_the_end(tmp_path, size):
    def body(group):
        with relume.Checkpointer(tmp_path, every=10, guard="loss", group=group) as ckpt:
            ckpt.track(state={})
            for step in range(ckpt.resume() + 1, 20):
                ckpt.report(loss=math.nan if step == 19 else 1.0)
                ckpt.step(step)

    assert all("in step 19" in str(error) for error in outcomes(size, body))


def test_an_evaluations_loss_given_to_save_is_no_spike(tmp_path):
    for _ in range(2):  # the second job finds the run finished
        with relume.Checkpointer(tmp_path, guard="loss") as ckpt:
            for _ in ckpt.steps(20):
                ckpt.report(loss=1.0)
            ckpt.save(20, metrics={"loss": 9.0}, tag="final")
    assert relume.open(tmp_path, tag="final").metrics == {"loss": 9.0}


def test_a_watchdog_that_sees_no_step_is_a_warning(tmp_path):
    with (
        relume.Checkpointer(tmp_path, watchdog="1min") as ckpt,
        pytest.warns(relume.CheckpointWarning, match="no step"),
    ):
        for step in range(3):
            ckpt.save(step)


def test_a_replay_that_differs_blames_no_node(tmp_path):
    class Untracked(Solver):
        def residual(self, field, step):
            return super().residual(field, step) + self.visits[0, step] / 100

    solver = Untracked(tmp_path, once(25))
    solver.run()
    assert [(each["cause"], each["nodes"]) for each in solver.events if each["event"] == "glitch"] == [
        ("the replay was not exact", [])
    ]


def test_a_metric_that_is_never_reported_is_a_warning(tmp_path):
    with pytest.warns(relume.CheckpointWarning, match=r"nothing to watch.*report\(los="):
        Solver(tmp_path, guard="los").run()


@pytest.mark.parametrize(
    "options", [{"guard": True}, {"guard": "min:loss"}, {"watchdog": "soon"}, {"watchdog": True}, {"skip_spikes": True}]
)
def test_wrong_options(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        relume.Checkpointer(tmp_path, **options)
