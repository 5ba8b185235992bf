import math
import shutil
import time

import pytest

import relume
from relume._engine.journal import writer
from tests.support.alone import heard
from tests.support.ranks import run_ranks
from tests.support.scripts import launch

JOB = """
u = np.zeros(3)
ckpt.track(u=u)
for step in ckpt.steps(30):
    check(step)
    u += np.random.rand(3)
    if step % 3:
        ckpt.report(loss=u.sum(), name=str(step))
"""


def test_a_run_that_was_killed_has_the_rows_of_one_that_was_not(tmp_path):
    launch(tmp_path / "whole", JOB)
    for kill_at in (3, 11, 10, 25, None):
        launch(tmp_path, JOB, kill_at)
    rows = relume.history(tmp_path / "run")
    assert rows == relume.history(tmp_path / "whole" / "run")
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert (rows[2], rows[3]["name"]) == ({"step": 3}, "4")


def train(folder, total, tag, resume=(), **options):
    with heard(), relume.Checkpointer(folder, every=5, **options) as ckpt:
        ckpt.track(state={})
        ckpt.resume(**dict(resume))
        for _ in ckpt.steps(total):
            ckpt.report(job=tag)


def jobs_in(location):
    return "".join(row["job"] for row in relume.history(location))


def test_the_history_follows_rollbacks_there_and_back(tmp_path):
    train(tmp_path, 15, "a", keep=None)
    train(tmp_path, 8, "b", {"step": 5}, keep=None)
    assert jobs_in(tmp_path) == "aaaaabbb"
    train(tmp_path, 12, "c", {"step": 10}, keep=None)
    assert jobs_in(tmp_path) == "aaaaaaaaaacc"


def test_the_history_outlives_every_node_that_it_began_on(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_PAGE_BYTES", 100)
    for number, tag in enumerate("abcd"):

        def body(group, total=10 * (number + 1), tag=tag):
            train(tmp_path / "{node}", total, tag, group=group, node=f"n{group.rank}")

        run_ranks(3, body)
        shutil.rmtree(tmp_path / f"n{number % 3}")
    assert jobs_in(tmp_path / "{node}") == jobs_in(tmp_path / "n1") == "".join(10 * each for each in "abcd")


@pytest.mark.slow
def test_the_history_goes_through_a_bucket(tmp_path, s3):
    train(tmp_path / "first", 10, "a", archive=s3.url)
    train(tmp_path / "second", 15, "b", archive=s3.url)
    assert jobs_in(s3.url) == jobs_in(tmp_path / "second") == "a" * 10 + "b" * 5


def test_steps_reach_the_file_while_the_job_does_something_else(tmp_path):
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.resume()
        ckpt.report(loss=math.nan)
        ckpt.step(1)
        while not (rows := relume.history(tmp_path)):
            time.sleep(0.05)
        assert math.isnan(rows[0]["loss"])


def test_the_metrics_of_a_save_join_those_of_their_step(tmp_path):
    with relume.Checkpointer(tmp_path) as ckpt:
        for step in (10, 20):
            ckpt.report(loss=1 / step)
            ckpt.step(step)
        ckpt.save(20, metrics={"score": 3})
    assert relume.history(tmp_path) == [{"step": 10, "loss": 0.1}, {"step": 20, "loss": 0.05, "score": 3}]
    assert relume.history(tmp_path / "elsewhere") == []
