"""The integrations roll back by a restart."""

import re

import pytest

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("job", ["healing_jobs.fit", "healing_jobs.train"])
GUARD = {"guard": "loss"}


def restarted(launch, job, folder, ranks=1, **arguments):
    """As under a launcher. Returns the results, the number of restarts, and all the output."""
    output = ""
    for restarts in range(6):
        outcome = launch(job, folder, ranks, **arguments)
        output += outcome.output
        if not any(outcome.codes):
            return outcome.finished, restarts, output
    raise AssertionError(output)


@BOTH
def test_glitches_leave_no_trace(launch, tmp_path, job):
    clean = launch(job, tmp_path / "clean").finished
    for fault in ("nan 2", "nan 6", "spike 20", "nan 40"):
        options = GUARD | {"skip_spikes": fault.startswith("spike")}
        results, restarts, output = restarted(launch, job, tmp_path / fault, fault=fault, options=options)
        assert (results, restarts) == (clean, 1), output
        assert f"step {fault.split()[1]} is sound when it is run again" in output


@BOTH
def test_a_spike_ends_no_job(launch, tmp_path, job):
    results, restarts, output = restarted(launch, job, tmp_path, fault="spike 20", options=GUARD)
    assert (results[0][1], restarts) == (40, 0) and 'resume(tag="before-shift")' in output


@BOTH
def test_a_poisoned_sample_is_named_and_left_out(launch, tmp_path, job):
    options = {"guard": "train_loss"} if job.endswith("fit") else GUARD
    results, restarts, output = restarted(launch, job, tmp_path / "run", 2, fault="poison", options=options)
    assert results[0] == results[1] and results[0][0] != "not finite" and results[0][1] == 40
    named = re.findall(r"Its samples are (\d+), (\d+) of 'data/0'\n", output)
    assert restarts == 4 and len(named) == 2 and all("5" in each for each in named), output


@BOTH
def test_a_hang_is_ended_and_an_evaluation_is_not(launch, tmp_path, job):
    arguments = {"fault": "hang 15", "options": {"watchdog": 2}, "evaluation_s": 3}
    results, restarts, output = restarted(launch, job, tmp_path / "run", **arguments)
    assert (results, restarts) == (launch(job, tmp_path / "clean").finished, 1), output
    assert "watchdog: step 15 has taken over 2 s" in output


def test_a_short_step_at_the_end_of_an_epoch_is_no_spike(launch, tmp_path):
    outcome = launch("healing_jobs.train", tmp_path, accumulation=3, options=GUARD)
    assert outcome.finished[0][1] == 42 and "guard:" not in outcome.output
