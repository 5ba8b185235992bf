"""`relume stats`, for jobs on a clock that the test moves."""

import json
import math
import shutil

import pytest

import relume
from relume._engine import events
from relume._engine.runtime import Runtime
from relume._storage.system import System
from tests.support.command import relume_, reporting_run
from tests.support.ranks import outcomes


@pytest.fixture
def clock(monkeypatch):
    now = [1e9]
    monkeypatch.setattr(Runtime, "now", lambda self: now[0])
    monkeypatch.setattr(System, "heartbeat", lambda self, path: int(now[1] * 1e9) if now[1:] else None)
    return now


def job(folder, clock, total, dies_in=None, harms=None, ranks=1, **options):
    """Each step takes a minute, and each start ten seconds."""

    def body(group):
        with relume.Checkpointer(
            folder, every=10, background=False, group=group, node=f"n{group.rank}", **options
        ) as ckpt:
            ckpt.track(state={})
            clock[0] += 10 * (group.rank == 0)
            for step in ckpt.steps(total):
                group.all_gather("step")
                clock[0] += 60 * (group.rank == 0)
                group.all_gather("step")
                ckpt.report(loss=(harms or {}).pop(step, 1.0))
                if step == dies_in:
                    clock[1:] = clock[:1]
                    ckpt._job.run.reporter.close_log()  # as a kill leaves it
                    raise SystemExit(1)

    return outcomes(ranks, body)


def minutes(folder):
    answer = relume_("stats", folder, "--json").json
    assert answer["wall_s"] == pytest.approx(sum(answer["seconds"].values()))
    return answer, {kind: round(each / 60) for kind, each in answer["seconds"].items() if round(each / 60)}


def test_each_minute_is_accounted_for(tmp_path, clock):
    job(tmp_path, clock, 50, dies_in=27, guard="loss")
    clock[0] += 280
    job(tmp_path, clock, 50, harms={38: math.nan}, guard="loss")
    clock[0] += 6000
    job(tmp_path, clock, 60, guard="loss")
    answer, spent = minutes(tmp_path)
    assert spent == {"useful": 60, "restarts": 5, "repeated": 7, "rollbacks": 8, "stopped": 100}
    assert [(each["kind"], each["cause"]) for each in answer["incidents"]] == [
        ("failure", "killed"),
        ("rollback", "loss is nan"),
        ("glitch", "the machine"),
    ]
    assert (answer["jobs"], answer["failures"], answer["missing"]) == (3, 1, [])
    assert answer["useful_share"] == pytest.approx(0.75, abs=0.01) and answer["mtbf_s"] == pytest.approx(75 * 60)
    text = relume_("stats", tmp_path).out
    assert "=xx" in text and "<<=" in text and 'calls for every="' in text


def test_totals_outlive_rotation_and_the_loss_of_each_disk_in_turn(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(events, "_LOG_LIMIT_BYTES", 3000)
    for node, dies_in in enumerate((155, 305, 455)):
        job(tmp_path / "{node}", clock, 600, dies_in, ranks=3)
        shutil.rmtree(tmp_path / f"n{node}")
    job(tmp_path / "{node}", clock, 600, ranks=3)
    answer, spent = minutes(tmp_path / "{node}")
    assert (spent["useful"], spent["repeated"], answer["saves"], answer["missing"]) == (600, 15, 60, [])
    assert [each["nodes"] for each in answer["incidents"]] == [["n0"], ["n1"], ["n2"]]


def test_an_error_is_named_with_its_node(tmp_path):
    with pytest.raises(MemoryError), relume.Checkpointer(tmp_path, node="gpu7") as ckpt:
        ckpt.track(state={})
        for _ in ckpt.steps(5):
            raise MemoryError("out of memory")
    (incident,) = minutes(tmp_path)[0]["incidents"]
    assert (incident["cause"], incident["nodes"], incident["step"]) == ("MemoryError: out of memory", ["gpu7"], 1)


def test_it_says_what_is_missing(tmp_path, clock):
    job(tmp_path / "a", clock, 20, archive=tmp_path / "far")
    job(tmp_path / "b", clock, 40, dies_in=35, archive=tmp_path / "far")
    missing = minutes(tmp_path / "b")[0]["missing"]
    assert "but to step 20" in missing[0] and "still running or was killed" in missing[1]
    far = relume_("stats", tmp_path / "far", "--json").json
    assert "no event log" in far["missing"][0] and far["curves"]["loss"]["points"][19] == [20, 1.0]
    shutil.rmtree(tmp_path / "far/journal")
    assert "has no event log" in relume_("stats", tmp_path / "far", code=2).err
    assert "does not exist" in relume_("stats", tmp_path / "nowhere", code=2).err


def test_a_first_release_log_with_broken_lines(tmp_path, clock):
    job(tmp_path, clock, 30)
    (tmp_path / "relume-ledger.jsonl").unlink()
    with open(tmp_path / "relume-events.jsonl", "ab") as log:
        log.write(
            b'\0\0\n[1]\n{"event": "totals", "totals": 3}\n' + json.dumps({"event": "save"}).encode() + b'\n{"ev\n'
        )
    job(tmp_path, clock, 40)
    answer, spent = minutes(tmp_path)
    assert (spent["useful"], answer["saves"]) == (30, 4) and "but to step 10" in answer["missing"][0]


def test_curves_are_drawn_for_a_few_metrics(tmp_path):
    def metrics(step):
        sparse = {"val_loss": step / 100} if step % 320 == 0 else {}
        return {"rate": 0.1, "phase": "warm", "void": math.nan, "loss": math.inf if step <= 10 else -step} | sparse

    run = reporting_run(tmp_path, 640, metrics)
    answer = relume_("stats", run, "--json").json
    assert (list(answer["curves"]), answer["other_metrics"]) == (["loss", "val_loss", "rate"], ["void"])
    assert answer["curves"]["loss"]["points"] == [[10, None], *([at, 4.5 - at] for at in range(20, 641, 10))]
    lines = relume_("stats", run).out.splitlines()
    assert lines[0] == "loss, steps 1 to 640: ends at -640; 10 values not finite"
    assert lines[1].startswith("!█▇▇") and lines[1].endswith("  -15.5") and lines[4].endswith("▂▁▁ -635.5")
    assert (lines[10], lines[13]) == ("▁" * 32 + "█" * 32 + " 3.2", "▁" * 64 + " 0.1")
    assert relume_("stats", run, "--metric", "void").out.startswith("void, steps 1 to 640: ends at nan; 640 values")
    assert "It has rate, void, loss, val_loss." in relume_("stats", run, "--metric", "phase", code=2).err
