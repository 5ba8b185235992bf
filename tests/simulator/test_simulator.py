"""A quick seeded share of the simulator, and the tests of the simulator itself."""

from random import Random

import pytest

from tests.simulator import faults, plans, theory
from tests.simulator.__main__ import main
from tests.simulator.bugs import BUGS
from tests.simulator.campaigns import SCENARIOS, Case, Tally, every_file, every_operation, run_cases
from tests.simulator.disk import FOLDER, Disk, File
from tests.simulator.plans import EXCHANGE_DEATH, FULL_DISK, IO_ERROR, KILL, POWER_CUT, RANK_DEATH, Call, Plan, Setup
from tests.simulator.random_plans import LOCK_FAULTS
from tests.simulator.rules import Violation
from tests.simulator.world import World


def _counted(tally, heading):
    return {kind for each, kind in tally.counts if each == heading}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_a_fault_at_any_operation_leaves_a_whole_checkpoint(scenario):
    names = list(every_operation(scenario))
    tally = run_cases(Random(1).sample(names, 60 // SCENARIOS[scenario].setup.ranks ** 2 + 12))
    assert tally.violations == []
    assert len(_counted(tally, "operations struck")) > 2


@pytest.mark.slow
def test_random_faults_of_every_kind():
    tally = run_cases(f"history:quick-{number}" for number in range(100))
    assert tally.violations == []
    during = {KILL, POWER_CUT, FULL_DISK, IO_ERROR, RANK_DEATH, EXCHANGE_DEATH, "lagging listing"}
    during |= {*plans.INTERRUPTS, plans.STALL, plans.NO_ROOM, "stale listing", *LOCK_FAULTS}
    during |= {plans.SECOND_JOB, plans.PRUNE, plans.TAG, plans.MARK}
    assert _counted(tally, "jobs with") == {"threads", "a pool", "best=", "milestones", "a mark", "a rollback"}
    assert _counted(tally, "faults") >= during | faults.BETWEEN_JOBS.keys()
    assert _counted(tally, "outcomes") == {"resumed", "refused", "started afresh"}


def test_redundancy_is_made_anew_after_each_loss():
    tally = run_cases(f"losses:quick-{number}" for number in range(8))
    assert tally.violations == []
    assert _counted(tally, "outcomes") == {"resumed"}


@pytest.mark.parametrize("campaign", ["full", "folders", "loop", "memory", "deltas"])
@pytest.mark.slow
def test_full_disks_lost_folders_long_loops_scarce_memory_and_deltas(campaign):
    tally = run_cases(f"{campaign}:quick-{number}" for number in range(20))
    assert tally.violations == []
    assert "resumed" in _counted(tally, "outcomes")


@pytest.mark.slow
def test_no_flipped_bit_is_restored():
    tally = run_cases(f"flip:quick-{number}" for number in range(120))
    assert tally.violations == []
    assert _counted(tally, "bit flips") >= {"data", "shared data", "parity", "partner copy", "record", "note", "guard"}


@pytest.mark.slow
def test_with_two_kept_no_single_file_stops_a_resume():
    tally = run_cases(every_file())
    assert tally.violations == []
    assert _counted(tally, "single files") >= {"data", "parity", "record", "note", "guard", "claim", "lock", "log"}


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.slow
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]
    cases = bug.cases()
    with bug.planted():
        found = (each for case in cases for each in run_cases([case]).violations)
        caught = next((case for case, verdict, _ in found if verdict in bug.verdicts), None)
    assert caught is not None
    assert run_cases([caught]).violations == [], "the bug is not what made that case fail"


def test_a_case_replays_to_the_same_bytes():
    for name in (f"history:replay-{number}" for number in range(5)):
        first, second = (Case(name, Tally()).run().world for _ in range(2))
        assert repr(first.story) == repr(second.story)
        assert [*map(theory.listing, first.disks.values())] == [*map(theory.listing, second.disks.values())]


@pytest.mark.parametrize(
    ("plan", "struck"),
    [
        (Plan(2, KILL, Call("rename", "/commits/", rank=1)), 1),
        (Plan(2, KILL, Call("rename", "/commits/", skipped=1)), 2),
        (Plan(2, KILL, Call("rename", "-main", after=Call("rename", "/commits/"))), 2),
        (Plan(2, KILL, Call("rename", "/commits/", rank=2)), None),
        (Plan(2, KILL, Call("rename", "/commits/", after=Call("rename", "/vault/"))), None),
        (Plan(2, at=Call("rename", "/vault/")), None),
        (Plan(at=Call("scan", "/data"), intruder=plans.TAG, intruder_stalls_at=Call("rename", "/vault/")), None),
    ],
)
def test_a_plan_strikes_the_call_that_it_names_and_fails_if_that_never_comes(plan, struck):
    world = World(Setup(2))
    if struck is None:
        with pytest.raises(Violation, match="never reached"):
            world.run(plan)
    else:
        assert f"/000001-{struck:010}-" in world.run(plan).struck[2]


def test_a_power_cut_drops_tears_and_reorders_only_what_is_unsynced():
    disk = Disk("node", "/job")
    disk.change("/", {"job": FOLDER})
    disk.folders["/job"] = {}
    disk.sync("/")
    disk.change("/job", {"safe": File(b"safe")})
    disk.sync("/job")
    for name in ("first", "second"):
        file = File()
        file.write(0, b"12345678")
        disk.change("/job", {name: file})
    seen = []
    for seed in range(100):
        twin = disk.copy()
        twin.cut_power(Random(seed), 0.5)
        seen.append({name: file.data for name, file in twin.files().items()})
    assert all(files["safe"] == b"safe" for files in seen)
    assert any("second" in files and "first" not in files for files in seen)
    contents = {files.get("first") for files in seen}
    assert contents > {None, b"", bytes(8), b"12345678"}


@pytest.mark.slow
def test_the_command_counts_by_kind_and_fails_on_a_violation(capsys):
    arguments = ["--random-only", "--schedules", "20", "--flips", "5"]
    assert main(arguments) == 0
    assert "bit flips: 5\n" in capsys.readouterr().out
    with BUGS["leftovers never removed"].planted():
        assert main(arguments) == 1
        replay = capsys.readouterr().out.splitlines()[0].split()
        assert main(replay) == 1
    assert "unbounded disk" in capsys.readouterr().out
