"""What a resumed job says of the steps that it runs again."""

import shutil

import numpy as np
import pytest

import relume
from tests.support.alone import heard
from tests.support.ranks import run_ranks
from tests.support.scripts import launch

JOB = """
loader = relume.torch.DataLoader(torch.arange(64.0), 2, True)
u, config, batches = np.ones(1000), {{"rate": rate}}, loader.cycle()
ckpt.track(u=u, config=config, data=loader)
is_resumed = ckpt.resume(**arguments) > 0
{before}
for step in ckpt.steps(total):
    check(step)
    {inside}
    u += config["rate"] * np.random.rand(1000) * next(batches).sum().item()
    ckpt.report(total=u.sum(), pid=os.getpid(), took=time.perf_counter())
"""


def restart(folder, before="", inside="pass", second=(), **options):
    script, first = (
        JOB.format(before=before, inside=inside),
        {"rate": 0.1, "total": 14, "arguments": {}, "options": options},
    )
    launch(folder, script, kill_at=12, **first)
    return launch(folder, script, **first | dict(second))


def test_agreement_is_one_line_and_an_event_whatever_the_job_measures(tmp_path):
    resumed = restart(tmp_path)
    (line,) = (each for each in resumed.lines if "verified" in each)
    assert "steps 9 to 11" in line and "'pid', 'took'" in line
    assert (resumed.warnings, len(resumed.named("verified"))) == ([], 1)


@pytest.mark.parametrize(
    ("before", "inside", "step", "words"),
    [
        ("is_resumed and next(batches)", "pass", 9, "another batch"),
        ("np.random.seed(1)", "pass", 9, "global generator of numpy"),
        ("", "is_resumed and step == 10 and np.random.rand()", 10, "other random numbers"),
        ("", "u += is_resumed and step == 11", 11, "the metric 'total' is"),
    ],
)
def test_a_difference_is_told_for_what_it_is(tmp_path, before, inside, step, words):
    resumed = restart(tmp_path, before, inside)
    (warning,), (event,) = resumed.warnings, resumed.named("diverged")
    assert event["step"] == step and words in warning and f"step {step}" in warning
    assert not resumed.named("verified")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"inside": "u *= 1 + 1e-15 * is_resumed"}, "only in the last bits"),
        ({"inside": "u += np.random.default_rng().random()"}, "does not repeat itself"),
        ({"second": {"rate": 0.2, "arguments": {"settings": "new"}}}, "has asked for a change"),
        ({"second": {"arguments": {"skip": ["u"]}}}, "has asked for a change"),
        ({"inside": "u += step / total", "second": {"total": 20}}, "the number of steps has changed"),
        ({"before": "config['rate'] = rate * (1 + is_resumed)"}, "sets config/rate after resume()"),
        ({"inside": "u += options['info']['b']", "info": {"b": 1}, "second": {"options": {"info": {"b": 2}}}}, "asked"),
    ],
)
def test_what_is_no_fault_of_the_resume_is_a_line_and_no_warning(tmp_path, changes, words):
    resumed = restart(tmp_path, **changes)
    assert any("step 9" in each and words in each for each in resumed.lines)
    assert resumed.warnings + resumed.named("diverged") + resumed.named("verified") == []


def test_a_draw_from_a_generator_that_the_loop_does_not_use_is_no_difference(tmp_path):
    assert restart(tmp_path, "is_resumed and random.random()").named("verified")


def test_a_torn_record_is_passed_over(tmp_path):
    script, given = JOB.format(before="", inside="pass"), {"rate": 0.1, "total": 14, "arguments": {}}
    launch(tmp_path, script, kill_at=12, **given)
    for path in (tmp_path / "run" / "journal").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert [each["step"] for each in launch(tmp_path, script, **given).named("verified")] == [10]
    assert [row["step"] for row in relume.history(tmp_path / "run")] == list(range(1, 15))


def job(root, ranks, until, odd_rank=None):
    """It fails after step `until`. Returns its events."""
    events = []

    def body(group):
        u, options = np.zeros(8), {"every": 4, "background": False, "on_event": events.append}
        ckpt = relume.Checkpointer(root / "{node}", group=group, node=f"n{group.rank}", **options)
        with pytest.raises(OverflowError), ckpt:
            ckpt.track(u=u)
            for step in ckpt.steps(20):
                if step > until:
                    ckpt.wait()
                    raise OverflowError
                u += step + (group.rank == odd_rank and step == 10)

    with heard():
        run_ranks(ranks, body)
    return [each for each in events if each["event"] in ("verified", "diverged")]


@pytest.mark.parametrize("lost", [None, "n0", "n2"])
def test_the_ranks_that_have_their_journal_judge(tmp_path, lost):
    job(tmp_path, 3, 11)
    if lost:
        shutil.rmtree(tmp_path / lost)
    assert [(each["event"], each["step"], each["rank"]) for each in job(tmp_path, 3, 11, 1)] == [("diverged", 10, 1)]


def test_another_number_of_ranks_is_not_compared(tmp_path):
    job(tmp_path, 3, 11)
    assert job(tmp_path, 4, 11, 1) == []


def test_a_numpy_scalar_that_differs_is_no_verified_resume(tmp_path):
    script = """
    ckpt.track(state=(state := {"u": np.float64(0)}))
    for step in ckpt.steps(14):
        check(step)
        state["u"] += step * pace
    """
    launch(tmp_path, script, kill_at=11, pace=1)
    assert [each["step"] for each in launch(tmp_path, script, pace=2).named("diverged")] == [9]
