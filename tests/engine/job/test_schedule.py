"""When saves happen, on a clock that the test moves."""

import math
from datetime import datetime

import pytest

import relume
from relume._engine.runtime import Runtime
from relume._group import Group
from relume._policy.schedule import Schedule, daly_interval_s
from tests.support.faults import Faulty
from tests.support.ranks import outcomes, run_ranks

EPOCH = 1_800_000_000.0


def clocked(folder, **options):
    """A Checkpointer, and the one-element list that is its clock."""
    clock = [0.0]

    class Clocked(Runtime):
        monotonic = staticmethod(lambda: clock[0])
        now = staticmethod(lambda: EPOCH + clock[0])

    class Checkpointer(relume.Checkpointer):
        _new_runtime = Clocked

    return Checkpointer(folder, **{"keep": None} | options), clock


def loop(ckpt, clock, total, step_s):
    with ckpt:
        for _ in ckpt.steps(total):
            clock[0] += step_s


def steps_in(folder):
    return [each.step for each in relume.checkpoints(folder)]


def test_every_in_time(tmp_path):
    loop(*clocked(tmp_path, every="10min"), 13, 150)
    assert steps_in(tmp_path) == [4, 8, 12, 13]


@pytest.mark.parametrize("step_s", [1e-4, 0.01, 1])
def test_ranks_with_different_clocks_save_the_same_steps(tmp_path, step_s):
    def body(group):
        ckpt, clock = clocked(tmp_path, every=f"{300 * step_s}s", group=group)
        with ckpt:
            saved = []
            for step in range(1, 1001):
                clock[0] += step_s * (1 - group.rank / 3)
                saved += [step] * ckpt.step(step)
        return saved

    results = run_ranks(3, body)
    assert results[0] == results[1] == results[2] == steps_in(tmp_path)[:-1]
    assert 300 <= results[0][0] <= (301 if step_s == 1 else 430)


def test_short_steps_seldom_vote(tmp_path, monkeypatch):
    votes, real = [], Group.start_all_gather
    monkeypatch.setattr(
        Group, "start_all_gather", lambda self, purpose, value: votes.append(purpose) or real(self, purpose, value)
    )
    run_ranks(2, lambda group: loop(*clocked(tmp_path, every="1h", group=group), 6400, 1e-5))
    assert 100 <= votes.count("step") / 2 < 115


def test_dalys_interval_is_the_optimum_of_his_model():
    def wall_time(interval_s, cost_s, mtbf_s):
        return math.expm1((interval_s + cost_s) / mtbf_s) / interval_s

    for cost_s, mtbf_s in ((1, 86400), (300, 3600), (30, 600)):
        best_s = daly_interval_s(cost_s, mtbf_s)
        assert all(wall_time(best_s, cost_s, mtbf_s) < wall_time(best_s * off, cost_s, mtbf_s) for off in (0.98, 1.02))


def test_auto_measures_a_save_and_says_what_it_chose(tmp_path, capsys):
    disk = Faulty()
    (tmp_path / "commits").mkdir()
    ckpt, clock = clocked(disk.folder(tmp_path), every="auto", mtbf="1h", background=False)
    disk.before = lambda call, path: clock.__setitem__(0, clock[0] + 2 * (call == "create" and "commits" in path))
    loop(ckpt, clock, 30, 10)
    assert steps_in(tmp_path) == [1, 13, 25, 30]
    assert capsys.readouterr().err.count("chose 119 s between saves, for a stall of 2 s") == 1


@pytest.mark.parametrize("source", ["duration", "datetime", "slurm"])
def test_the_job_leaves_ahead_of_its_deadline(tmp_path, monkeypatch, source):
    if source == "slurm":
        monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(EPOCH + 3600)))
    deadline = {"duration": "1h", "datetime": datetime.fromtimestamp(EPOCH + 3600), "slurm": None}[source]
    ckpt, clock = clocked(tmp_path, deadline=deadline)
    with pytest.raises(relume.Preempted) as leaving:
        loop(ckpt, clock, 1000, 60)
    assert (leaving.value.code, leaving.value.step, steps_in(tmp_path)) == (75, 56, [56])


def test_a_slurm_job_whose_end_is_unknown_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("PATH", str(tmp_path))
    relume.Checkpointer(tmp_path, deadline="1h").close()
    assert "no deadline" not in capsys.readouterr().err
    relume.Checkpointer(tmp_path).close()
    assert "there is no deadline" in capsys.readouterr().err


def test_a_stop_file_that_one_rank_sees_stops_all_at_one_step(tmp_path):
    def body(group):
        stop = tmp_path / f"stop{group.rank}"
        state = {"step": 0}
        with relume.Checkpointer(tmp_path / "run", group=group, stop_file=stop, archive=tmp_path / "far") as ckpt:
            ckpt.track(state=state)
            for state["step"] in ckpt.steps(10**7):
                if (group.rank, state["step"]) == (2, 50):
                    stop.touch()

    results = outcomes(3, body)
    assert all(isinstance(each, relume.Preempted) for each in results), results
    assert {each.step for each in results} == {relume.open(tmp_path / "far")["state"]["step"]}


def test_a_vote_that_another_call_had_to_count_is_not_lost(tmp_path):
    def body(group):
        ckpt, clock = clocked(tmp_path, every="1s", group=group)
        with ckpt:
            for step in range(1, 151):
                clock[0] += 0.01
                ckpt.step(step)
                ckpt.wait()

    run_ranks(2, body)
    assert [100 <= step <= 112 for step in steps_in(tmp_path)[:-1]] == [True]


@pytest.mark.parametrize(("slowed_s", "lost_s"), [(0.0, 0.5), (0.25, 1.5), (100.0, 4.0)])
def test_auto_counts_what_a_save_takes_from_the_steps_beside_it(slowed_s, lost_s):
    schedule = Schedule("auto", "24h", 0.0)
    schedule.saved(0.0)
    now_s = 0.5
    for step in range(20):
        now_s += 1.0 + slowed_s * (step < 4)
        if step == 3:
            schedule.measured(0.5, 4.0)
        schedule.stepped(now_s)
    assert schedule.interval_s == pytest.approx(daly_interval_s(lost_s, 24 * 3600))
