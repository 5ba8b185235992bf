"""Rare combinations of faults, which a quick random share would seldom meet."""

from dataclasses import replace
from random import Random

import pytest

from tests.simulator import faults, plans
from tests.simulator.campaigns import every_operation, run_cases
from tests.simulator.disk import Disk
from tests.simulator.plans import GRANTING_LOCKS, KILL, PRUNE, STALL, Plan, Setup
from tests.simulator.theory import kind_of
from tests.simulator.world import World


def _last(world, plan, call, part):
    """The number of the last such call that `plan` makes on a path with `part` in it."""
    calls = world.copy().run(plan).calls
    return max(at for at, (each, path) in enumerate(calls) if each == call and part in path)


def _saved(setup, saves=1):
    world = World(setup)
    world.run(Plan(saves, seed=1))
    return world


def _newest(disk, kind):
    return max(name for name in disk.files() if kind_of(name) == kind)


@pytest.mark.parametrize("scenario", ["first", "archive"])
def test_what_a_kill_left_unsynced_is_made_durable_before_it_is_counted_on(scenario):
    names = list(every_operation(scenario, ["kill"], lambda call, path: call == "sync folder"))
    assert names and run_cases(names).violations == []


def test_a_failed_read_during_a_rebuild_never_becomes_a_copy():
    names = list(every_operation("partner", ["error"], lambda call, path: call == "read" and "large" in path))
    assert names and run_cases(names[-12:]).violations == []


def test_a_save_that_could_not_be_taken_back_does_not_count_as_committed():
    names = list(every_operation("first-partner", ["burst"], lambda call, path: path.startswith("/job/commits/")))
    assert names and run_cases(names).violations == []


def test_a_node_that_saw_only_a_start_with_no_commit_may_return():
    world = World(Setup(has_archive=True))
    world.run(Plan(seed=1))
    faults.replace_node(world, "node0")
    world.run(Plan(saves=1, seed=2))
    world.placement = ["node0"]
    assert world.run(Plan(seed=3)).returns[0][0] == ("resume", 1)


def test_a_checkpoint_whose_record_only_the_archive_has_is_protected_again():
    world = World(Setup(has_archive=True))
    world.run(Plan(saves=2, seed=1))
    for disk, kind in ((world.disks["node0"], "record"), (world.archive, "data")):
        faults.damage(world, Random(1), disk, _newest(disk, kind), "bit rot")
    world.placement = ["node0", "node1"]
    world.run(Plan(seed=2))
    faults.replace_node(world, "node0")
    assert world.run(Plan(seed=3)).returns[0][0] == ("resume", 2)


@pytest.mark.parametrize("lagging_rank", range(3))
def test_a_rank_with_a_stale_view_gets_parity_through_another(lagging_rank):
    world = World(Setup(nodes=3, redundancy="xor:3", is_shared=True, has_replica=True))
    world.run(Plan(saves=2, seed=1))
    disk = world.disks["shared"]
    faults.damage(world, Random(1), disk, _newest(disk, "data"), "missing file")
    assert world.run(Plan(seed=2, lagging_rank=lagging_rank)).returns[0][0] == ("resume", 2)


@pytest.mark.parametrize("node", ["node0", "node1"])
def test_ranks_agree_where_one_holds_an_outdated_guard_under_the_new_name(node):
    world = World(Setup(nodes=3, keep=1))
    world.run(Plan(saves=1, seed=1))
    disk = world.disks[node]
    outdated = disk.files()[_newest(disk, "guard")].data
    faults.replace_node(world, "node2")
    world.run(Plan(seed=2))
    disk.files()[_newest(disk, "guard")].damage(outdated)
    faults.replace_node(world, "spare0")
    assert world.run(Plan(seed=3)).returns[0][0] == ("resume", 1)


def test_a_job_killed_at_the_same_point_again_and_again_leaves_no_more_behind():
    world = World(Setup(keep=1))
    world.run(Plan(saves=1, seed=1))
    world.run(Plan(seed=2))
    calls = world.copy().run(Plan(saves=1)).calls
    at = max(at for at, (call, path) in enumerate(calls) if call == "rename" and "/data/" in path)
    counts = []
    for seed in range(3, 15):
        assert world.run(Plan(1, KILL, at, seed)).struck
        counts.append(len(world.disks["node0"].files()))
    assert max(counts) <= counts[0] + 2


def test_a_prune_does_not_count_on_a_record_that_a_live_job_may_take_back():
    world = _saved(Setup(keep=1, has_frozen=True))
    at = _last(world, Plan(1), "sync folder", "/commits")
    job = world.run(Plan(1, STALL, at, intruder=PRUNE, locks=GRANTING_LOCKS))
    assert job.intruder.returns == [[(PRUNE, None)]]
    assert world.run(Plan(seed=2)).returns[0][0] == ("resume", 2)


def test_after_a_ctrl_c_no_archive_thread_waits_for_one_that_has_left():
    world = _saved(Setup(2, has_archive=True))
    world.archive = Disk("archive", "/vault")  # so that the start owes it a copy
    for seed in range(2, 12):
        assert world.copy().run(Plan(0, plans.CTRL_C, 100, seed, has_threads=True, reaction="raise")).interrupted


@pytest.mark.parametrize("has_threads", [False, True])
def test_ranks_stay_in_step_when_one_cannot_read_what_it_is_to_archive(has_threads):
    world, plan = _saved(Setup(2, has_archive=True)), Plan(1, has_threads=has_threads)
    job = world.run(replace(plan, fault=plans.IO_ERROR, at=_last(world, plan, "read", "/job/data/000002")))
    assert any("the local copy is damaged" in each for each in job.warnings)
    assert job.errors == [None, None] and job.events[-1]["event"] == "archive"  # it is read again, and sent


def test_a_job_whose_files_a_later_start_has_swept_says_so():
    world = _saved(Setup())
    at = _last(world, Plan(1), "rename", "/data/")
    job = world.run(Plan(1, STALL, at, intruder=plans.SECOND_JOB, locks=GRANTING_LOCKS))
    assert "a later start" in dict(job.returns[0])["failed save"]


def test_a_tag_from_outside_outlives_the_sweep_of_a_job_that_is_starting():
    world = _saved(Setup())
    for seed in range(2, 60):
        job = world.copy().run(Plan(seed=seed, at=20, has_threads=True, intruder=plans.TAG))
        assert job.intruder.returns[0]


def test_a_checkpoint_deleted_with_no_room_for_a_note_stays_deleted():
    world = _saved(Setup(keep=1))
    world.run(Plan(1, plans.FULL_DISK, _last(world, Plan(1), "create", "/notes/")))
    for seed in range(8):
        twin = world.copy()
        twin.disks["node0"].cut_power(Random(seed), 0.5)
        assert twin.run(Plan(seed=2)).warnings == []


@pytest.mark.parametrize("saves", [0, 1])
def test_a_start_that_stalls_in_its_claim_does_not_go_on_past_the_saves_of_another(saves):
    world = _saved(Setup(), saves) if saves else World(Setup())
    at = _last(world, Plan(), "rename", "/attempts/")
    for seed in range(2, 8):
        plan = Plan(1, STALL, at, seed, intruder=plans.SECOND_JOB, intruder_saves=2, locks=GRANTING_LOCKS)
        job = (twin := world.copy()).run(plan)
        assert job.errors[0] and twin.run(Plan(seed=1_000)).returns[0][0] == ("resume", job.intruder.steps[-1])


@pytest.mark.parametrize("locks", [GRANTING_LOCKS, plans.LOCAL_LOCKS])
@pytest.mark.parametrize("saves", [0, 1])
@pytest.mark.parametrize("call", ["create", "rename"])
def test_a_first_record_that_lands_after_another_start_leaves_a_run_that_goes_on(locks, saves, call):
    world = World(Setup())
    at = _last(world, Plan(1), call, "/commits/")
    assert world.run(Plan(1, STALL, at, intruder=plans.SECOND_JOB, intruder_saves=saves, locks=locks)).intruder
    assert world.run(Plan(1, seed=2)).errors == [None]


def test_two_first_starts_never_leave_two_runs():
    at = _last(World(Setup()), Plan(1), "create", "/commits/")
    for seed in range(30):
        world = World(Setup())
        world.run(Plan(1, None, at - seed, seed, has_threads=True, intruder=plans.SECOND_JOB, locks=GRANTING_LOCKS))
        assert world.run(Plan(seed=100)).errors == [None]


def test_a_start_that_finds_a_checkpoint_sound_again_does_not_undo_a_mark_given_meanwhile():
    world = _saved(Setup(), 2)
    assert world.run(Plan(0, plans.IO_ERROR, _last(world, Plan(), "read", "/data/"))).returns[0][0] == ("resume", 1)
    world.run(Plan(0, STALL, _last(world, Plan(seed=2), "read", "/data/"), seed=2, intruder=plans.MARK))
    assert world.run(Plan(seed=3)).returns[0][0] == ("resume", 1)


def test_a_listing_that_lacks_only_a_checkpoints_files_does_not_condemn_it():
    world = World(Setup())
    world.run(Plan(1, at=_last(world, Plan(1), "rename", "/data/")))
    job = world.run(Plan(is_stale=True, seed=2))
    assert "out of date" in str(job.errors[0])


def test_a_committing_rank_with_a_lagging_view_still_saves():
    world = _saved(Setup(2, is_shared=True, has_frozen=True))
    world.placement = ["node1", "node0"]
    assert world.run(Plan(saves=2, seed=2, lagging_rank=0)).returns[0][-2][0] == "save"


def test_an_archive_record_that_lands_after_another_start_has_swept_its_files_does_not_count():
    assert run_cases(["history:7301-1514"]).violations == []


def test_a_job_knows_its_own_lock_though_a_full_disk_left_no_name_in_it():
    assert run_cases(["history:quick-78"]).violations == []


def test_an_old_note_in_the_place_of_a_new_one_does_not_hide_that_a_mark_was_lost():
    assert run_cases(["history:9172-213"]).violations == []


def test_a_first_note_that_was_never_synced_is_not_relied_on():
    assert run_cases(["history:9172-9694"]).violations == []


def test_a_short_write_does_not_cost_the_log_the_save_that_a_stale_listing_hides():
    assert run_cases(["history:9172-11606"]).violations == []


def test_a_power_cut_brings_back_no_note_from_before_a_mark():
    assert run_cases(["history:4410-3987"]).violations == []


def test_notes_that_a_command_replaces_between_two_ranks_listings_are_not_called_damaged():
    assert run_cases(["history:7731-245"]).violations == []


def test_a_note_that_could_not_be_read_once_still_tells_of_its_deletion():
    assert run_cases(["history:2648-5338"]).violations == []


def test_an_archive_whose_notes_could_not_be_read_says_that_it_keeps_more():
    assert run_cases(["history:9194-6741"]).violations == []


def test_a_prune_just_before_the_newest_is_marked_bad_leaves_an_older_one_to_resume():
    assert run_cases(["history:5821-4212", "history:5821-7077"]).violations == []


def test_a_resume_that_met_a_hidden_claim_can_be_tried_again():
    assert run_cases(["history:6307-10330"]).violations == []


def test_a_checkpoint_that_proves_sound_again_counts_as_the_best():
    assert run_cases(["history:6307-12244", "history:6307-12350"]).violations == []


def test_a_mark_holds_though_one_rank_could_not_read_it():
    assert run_cases(["memory:8846-781"]).violations == []


def test_a_record_that_could_not_be_taken_back_keeps_its_files_until_a_note_says_so():
    assert run_cases(["history:3519-1489"]).violations == []


def test_files_whose_only_record_is_in_the_archive_are_not_swept():
    assert run_cases(["history:3519-8183"]).violations == []
