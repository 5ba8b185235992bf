"""Rare combinations of faults, which a quick random share would seldom meet.

Each names the call that its fault strikes, and `World.run` raises if that call never comes, or if a job breaks a rule.
A seed here only gives a job tokens of its own: every test must hold, and fail without its fix, under any other.
"""

from itertools import count
from random import Random

import pytest

from tests.simulator import faults, plans
from tests.simulator.disk import Disk, File
from tests.simulator.plans import GRANTING_LOCKS, IO_ERROR, KILL, PRUNE, SECOND_JOB, STALL, Call, Plan, Setup
from tests.simulator.theory import kind_of, parsed
from tests.simulator.world import World

CLAIMING = Call("rename", r"/job/attempts/\d")
COMMITTING = Call("rename", "/job/commits/")
NAMING_DATA = Call("rename", "/job/data/.*-main")
LISTING_DATA = Call("scan", "/job/data$")


def _saved(setup, saves=1):
    world = World(setup)
    world.run(Plan(saves, seed=1))
    return world


def _names(disk, *kinds):
    return sorted(name for name in disk.files() if kind_of(name) in kinds)


def _newest(disk, kind):
    return _names(disk, kind)[-1]


def _recorded_steps(disk):
    return [parsed(disk.files()[name].data)["step"] for name in _names(disk, "record")]


def _damage(world, disk, names, how):
    assert names
    for name in names:
        faults.damage(world, Random(1), disk, name, how)


def _cut_power(world, spared=None):
    """All that was not synced is lost, but for the changes to the folders whose paths start with `spared`."""
    for disk in world.disks_in_use():
        for folder in disk.folders:
            if spared and folder.startswith(spared):
                disk.sync(folder)
        disk.cut_power(Random(1), 0)


def _resumed(job):
    assert job.returns[0], job.errors
    return dict(job.returns[0])["resume"]


def _restart(world, **fields):
    return world.run(Plan(seed=1_000 + world.jobs, **fields))


def _reading(world, step):
    return Call("read", f"/job/data/{world.checkpoints[step]}/")


def _has_warned(job, *parts):
    return any(all(part in text for part in parts) for text in job.warnings)


def _has_made(job, kind, path):
    return any(Call(kind, path).fits(None, [call]) for call in job.calls)


def _refusing_withdrawal(rank):
    """On that rank's disk a record lands, and can then be neither synced nor removed."""
    return Call("sync folder|unlink", "/job/commits", rank, after=COMMITTING)


# Kills and power cuts


def test_a_record_that_a_kill_left_unsynced_is_made_durable_by_the_resume_that_counts_on_it():
    world = World(Setup())
    world.run(Plan(1, KILL, Call("sync folder", "/job/commits", after=COMMITTING)))
    assert _resumed(_restart(world)) == 1
    _cut_power(world)
    assert _resumed(_restart(world)) == 1


@pytest.mark.parametrize("folder", ["/vault/data/", "/vault/commits"])
def test_what_a_kill_left_unsynced_in_the_archive_is_made_durable_before_it_is_built_on(folder):
    world = World(Setup(has_archive=True))
    world.run(Plan(1, KILL, Call("sync folder", folder, after=Call("rename", folder))))
    next_copy = Call("create", "/vault/data/", after=COMMITTING)
    world.run(Plan(1, plans.POWER_CUT, next_copy, seed=2), survival=0)
    faults.replace_node(world, "node0")
    assert _resumed(_restart(world)) == 1


def test_an_archived_record_that_a_kill_left_unsynced_lasts_once_a_later_job_has_closed():
    world = World(Setup(has_archive=True))
    world.run(Plan(1, KILL, Call("sync folder", "/vault/commits", after=Call("rename", "/vault/commits"))))
    _restart(world)
    _cut_power(world)
    faults.replace_node(world, "node0")
    assert _resumed(_restart(world)) == 1


def test_a_job_killed_at_the_same_point_again_and_again_leaves_no_more_behind():
    world, counts = _saved(Setup(keep=1)), []
    for _ in range(5):
        _restart(world, saves=1, fault=KILL, at=NAMING_DATA)
        counts.append(sum(name.startswith("data/") for name in world.disks["node0"].files()))
    assert max(counts) == counts[0]


def test_a_first_note_that_was_never_synced_is_not_relied_on():
    world = World(Setup())
    world.run(Plan(0, KILL, Call("sync folder", "/job/notes", after=Call("rename", "/job/notes/"))))
    world.run(Plan(1, plans.POWER_CUT, COMMITTING, seed=2), survival=0)
    assert _names(world.disks["node0"], "data")
    assert _resumed(_restart(world)) == 0


def test_a_power_cut_brings_back_no_note_from_before_a_mark():
    world = _saved(Setup(), 2)
    assert world.run(Plan(seed=2), command=plans.MARK).target == world.checkpoints[2]
    disk = world.disks["node0"]
    _damage(world, disk, _names(disk, "note"), "missing file")
    _cut_power(world)
    assert _has_warned(_restart(world), "may have been forgotten")


# Full and failing disks


def test_a_checkpoint_deleted_with_no_room_for_a_note_stays_deleted():
    world = _saved(Setup(keep=1))
    job = world.run(Plan(1, plans.FULL_DISK, Call("create", "/job/notes/", after=COMMITTING)))
    assert _has_warned(job, "no room for a note")
    _cut_power(world, spared="/job/data")
    assert _recorded_steps(world.disks["node0"]) == [2]
    assert _restart(world).warnings == []


def test_a_job_knows_its_own_lock_though_a_full_disk_left_no_name_in_it():
    world = _saved(Setup(2, is_shared=True))
    _damage(world, world.disks["shared"], ["relume.lock"], "missing file")
    job = _restart(world, fault=plans.NO_ROOM, lagging_rank=1)  # so that the ranks take their folder for two
    assert job.struck[1:3] == ("write", "/job/relume.lock")
    assert _resumed(job) == 1


def test_a_failed_read_during_a_rebuild_never_becomes_a_copy():
    world = _saved(Setup())
    world.placement.append("node1")  # which is to get a copy
    for skipped in count():  # each read of the file fails in turn, up to one that was for the copy
        twin = world.copy()
        job = _restart(twin, fault=IO_ERROR, at=Call("read", "/job/data/.*-main", 0, CLAIMING, skipped))
        disk = twin.disks["node1"]
        for name in _names(disk, "partner copy"):
            assert disk.files()[name].data == world.contents[name.partition(".copy")[0]]
        if _has_made(job, "unlink", r"\.copy.*\.tmp"):
            break


def test_a_save_that_could_not_be_taken_back_does_not_count_as_committed():
    world = _saved(Setup(2, has_archive=True))
    job = _restart(world, saves=2, fault=IO_ERROR, at=_refusing_withdrawal(1), burst=2)
    assert [call for call, _ in job.returns[0]] == ["resume", "failed save", "save", "close"]
    assert [*map(_recorded_steps, world.disks_in_use())] == [[1, 3]] * 3


def test_a_record_that_could_not_be_taken_back_keeps_its_files_until_a_note_says_so():
    world = _saved(Setup(2))
    # With no lock to prove that this job has ended, the next one sweeps as soon as its first save has failed.
    _restart(world, saves=1, fault=KILL, at=Call("make folder", "/job/data/"), locks=GRANTING_LOCKS)
    _restart(world, saves=1, fault=IO_ERROR, at=_refusing_withdrawal(1), burst=100, locks=GRANTING_LOCKS)
    assert _recorded_steps(world.disks["node1"]) == [1, 3]
    assert not _has_warned(_restart(world), "damaged")


def test_a_note_that_could_not_be_read_once_still_tells_of_its_deletion():
    world = _saved(Setup(keep=1))
    _restart(world, saves=1, fault=KILL, at=Call("remove folder", f"/job/data/{world.checkpoints[1]}"))
    _cut_power(world, spared="/job/data")
    disk = world.disks["node0"]
    assert _recorded_steps(disk) == [1, 2]
    job = _restart(world, fault=IO_ERROR, at=Call("open", _newest(disk, "note")))
    assert _has_warned(job, "step 1 is damaged")  # so no other note tells of it
    _restart(world)
    assert _recorded_steps(disk) == [2]


def test_a_mark_holds_though_one_rank_could_not_read_it():
    world = _saved(Setup(2, is_shared=True), 2)
    _restart(world, marks="last")
    notes = _names(world.disks["shared"], "note")
    job = _restart(world, fault=IO_ERROR, at=Call("open", "/job/notes/", rank=1), burst=len(notes))
    assert sorted(name for _, name in job.unreadable) == notes
    assert _resumed(job) == 1


def test_a_checkpoint_that_proves_sound_again_counts_as_the_best():
    world = _saved(Setup(has_best=True), 5)  # step 5 is the best, and step 6 beats all but that
    assert _resumed(_restart(world, fault=IO_ERROR, at=_reading(world, 5))) == 4
    assert _restart(world, saves=1, calls=("step",)).returns[0][:2] == [("resume", 5), ("passed", 6)]
    assert _resumed(_restart(world, rollback=("tag", "best"))) == 5


# Lost and mixed-up files


@pytest.mark.parametrize("has_swept", [False, True])
def test_a_node_that_saw_only_a_start_with_no_commit_may_return(has_swept):
    world = World(Setup(has_archive=True))
    if has_swept:
        world.run(Plan(1, KILL, NAMING_DATA))
    _restart(world)
    faults.replace_node(world, "node0")
    _restart(world, saves=1)
    world.placement = ["node0"]
    assert _resumed(_restart(world)) == world.last_step


@pytest.mark.parametrize("node", ["node0", "node1"])
def test_ranks_agree_where_one_holds_an_outdated_guard_under_the_new_name(node):
    world = _saved(Setup(nodes=3, keep=1))
    disk = world.disks[node]
    outdated = disk.files()[_newest(disk, "guard")].data
    faults.replace_node(world, "node2")
    _restart(world)
    disk.files()[_newest(disk, "guard")].damage(outdated)
    faults.replace_node(world, "spare0")
    assert _resumed(_restart(world)) == 1


def test_an_old_note_in_the_place_of_a_new_one_does_not_hide_that_a_mark_was_lost():
    world = _saved(Setup(), 2)
    disk = world.disks["node0"]
    outdated = disk.files()[_newest(disk, "note")].data
    _restart(world, marks="last")
    replaced, *others = _names(disk, "note")
    disk.files()[replaced].damage(outdated)
    _damage(world, disk, others, "bit rot")
    assert _has_warned(_restart(world), "may have been forgotten")


# The archive


def test_a_checkpoint_whose_record_only_the_archive_has_is_protected_again():
    world = _saved(Setup(has_archive=True), 2)
    for disk, kind in ((world.disks["node0"], "record"), (world.archive, "data")):
        _damage(world, disk, [_newest(disk, kind)], "bit rot")
    world.placement = ["node0", "node1"]
    _restart(world)
    faults.replace_node(world, "node0")
    assert _resumed(_restart(world)) == 2


def test_files_whose_only_record_is_in_the_archive_are_not_swept():
    world = _saved(Setup(has_archive=True), 0)
    disk = world.disks["node0"]
    first_notes = {name: disk.files()[name].data for name in _names(disk, "note")}
    _restart(world, saves=1)
    _damage(world, disk, _names(disk, "record", "note", "log", "ledger"), "missing file")
    for name, data in first_notes.items():
        disk.set(name, File(data))
    files = _names(disk, "data")
    assert _resumed(_restart(world)) == 1
    assert files and _names(disk, "data") == files


def test_an_archive_whose_notes_could_not_be_read_says_that_it_keeps_more():
    world = _saved(Setup(keep=1, has_archive=True))
    at = Call("open", "/vault/notes/", after=COMMITTING)
    job = _restart(world, saves=1, fault=IO_ERROR, at=at, burst=len(_names(world.archive, "note")))
    assert _recorded_steps(world.archive) == [1, 2]
    assert _has_warned(job, "/vault", "may have been forgotten")


@pytest.mark.parametrize("has_threads", [False, True])
def test_ranks_stay_in_step_when_one_cannot_read_what_it_is_to_archive(has_threads):
    world = _saved(Setup(2, has_archive=True))
    at = Call("read", "/job/data/", rank=1, after=Call("create", "/vault/data/"))
    job = _restart(world, saves=1, fault=IO_ERROR, at=at, has_threads=has_threads)
    assert _has_warned(job, "the local copy is damaged")
    assert job.errors == [None, None]
    assert _recorded_steps(world.archive) == [1, 2]  # it is read again, and sent


def test_after_a_ctrl_c_no_archive_thread_waits_for_one_that_has_left():
    world = _saved(Setup(2, has_archive=True))
    world.archive = Disk("archive", "/vault")  # so that the start owes it a copy
    # The ranks close when rank 0's thread has begun to copy, and rank 1's has not.
    timing = {"has_threads": True, "slow_rank": 1, "reaction_s": plans.MOMENT_S / 2}
    job = _restart(world, fault=plans.CTRL_C, at=CLAIMING, reaction="raise", **timing)
    assert job.interrupted == {0, 1}
    assert not job.network.has_timed_out


def test_an_archive_record_that_lands_after_another_start_has_swept_its_files_does_not_count():
    world = World(Setup(has_archive=True))
    # The copy of step 1 is so slow that step 2 is saved meanwhile. The second job then owes the archive only that.
    slow = {"has_threads": True, "step_s": 0.001, "archive_call_s": 0.05}
    world.run(Plan(2, at=Call("create", "/vault/commits/"), intruder=SECOND_JOB, locks=GRANTING_LOCKS, **slow))
    assert 1 in _recorded_steps(world.archive)
    assert not any(world.checkpoints[1] in name for name in _names(world.archive, "data"))
    assert _restart(world).warnings == []


def test_a_delta_goes_once_its_whole_file_is_there_though_the_rest_of_that_copy_has_failed():
    world = _saved(Setup(2, redundancy="none", keep=3, has_archive=True, has_deltas=True), 2)
    _restart(world, saves=1, fault=KILL, at=Call("create", "/vault/data/"))
    first, second = (f"data/{world.checkpoints[step]}" for step in (1, 2))
    main, large = "rank00000-main.safetensors", "rank00001-large0.safetensors"
    assert any(name.startswith(f"{second}/{large}.delta-") for name in world.archive.files())
    _damage(world, world.archive, [f"{first}/{main}", f"{first}/{large}"], "missing file")
    _damage(world, world.disks["node0"], [f"{first}/{main}", f"{second}/{main}"], "missing file")
    _damage(world, world.disks["node1"], [f"{first}/{large}"], "missing file")
    assert _has_warned(_restart(world, saves=1), "step 2 is not in the archive")
    assert [name for name in world.archive.files() if name.startswith(f"{second}/{large}")] == [f"{second}/{large}"]


# Other writers


def test_a_prune_does_not_count_on_a_record_that_a_live_job_may_take_back():
    world = _saved(Setup(keep=1, has_frozen=True))
    at = Call("sync folder", "/job/commits", after=COMMITTING)
    job = _restart(world, saves=1, fault=STALL, at=at, intruder=PRUNE, locks=GRANTING_LOCKS)
    assert job.intruder.returns == [[(PRUNE, None)]]
    assert job.intruder.pruned == set()
    assert _resumed(_restart(world)) == 2


def test_a_prune_just_before_the_newest_is_marked_bad_leaves_an_older_one_to_resume():
    world = _saved(Setup(has_tag=True), 3)  # step 1 has the tag
    job = _restart(world, marks="first", at=LISTING_DATA, intruder=PRUNE, locks=plans.LOCAL_LOCKS)
    assert job.intruder.pruned == {world.checkpoints[2]}
    assert _resumed(job) == 1


def test_a_job_whose_files_a_later_start_has_swept_says_so():
    world = _saved(Setup())
    job = _restart(world, saves=1, fault=STALL, at=NAMING_DATA, intruder=SECOND_JOB, locks=GRANTING_LOCKS)
    assert "a later start" in dict(job.returns[0])["failed save"]


def test_a_tag_from_outside_outlives_the_sweep_of_a_job_that_is_starting():
    job = _restart(_saved(Setup()), at=CLAIMING, intruder=plans.TAG, intruder_stalls_at=Call("rename", "/job/notes/"))
    assert _has_made(job, "unlink", r"/job/notes/.*\.tmp")
    assert job.intruder.errors == [None]


def test_notes_that_a_command_replaces_between_two_ranks_listings_are_not_called_damaged():
    job = _restart(_saved(Setup(1, 2)), at=Call("scan", "/job/notes", rank=1), intruder=plans.TAG)
    assert job.intruder.returns[0]
    assert job.warnings == []


def test_a_start_that_finds_a_checkpoint_sound_again_does_not_undo_a_mark_given_meanwhile():
    world = _saved(Setup(), 2)
    assert _resumed(_restart(world, fault=IO_ERROR, at=_reading(world, 2))) == 1
    job = _restart(world, at=_reading(world, 2), intruder=plans.MARK, wins_ties=True)
    assert (_resumed(job), job.intruder.target) == (2, world.checkpoints[2])
    assert _resumed(_restart(world)) == 1


@pytest.mark.parametrize("wins_ties", [False, True])
@pytest.mark.parametrize("saves", [0, 1])
def test_a_start_that_stalls_in_its_claim_does_not_go_on_past_the_saves_of_another(saves, wins_ties):
    world = _saved(Setup(), saves) if saves else World(Setup())
    rival = {"intruder": SECOND_JOB, "intruder_saves": 2, "locks": GRANTING_LOCKS, "wins_ties": wins_ties}
    job = _restart(world, saves=1, fault=STALL, at=Call("create", CLAIMING.path), **rival)
    assert job.errors[0]
    assert _resumed(_restart(world)) == job.intruder.steps[-1]


@pytest.mark.parametrize("locks", [GRANTING_LOCKS, plans.LOCAL_LOCKS])
@pytest.mark.parametrize("saves", [0, 1])
@pytest.mark.parametrize("kind", ["create", "rename"])
def test_a_first_record_that_lands_after_another_start_leaves_a_run_that_goes_on(locks, saves, kind):
    world = World(Setup())
    job = world.run(Plan(1, STALL, Call(kind, "/job/commits/"), intruder=SECOND_JOB, intruder_saves=saves, locks=locks))
    assert job.intruder.errors == [None]
    assert _restart(world, saves=1).errors == [None]


def test_two_first_starts_never_leave_two_runs():
    world = World(Setup())
    world.run(Plan(1, at=COMMITTING, intruder=SECOND_JOB, intruder_stalls_at=COMMITTING, locks=GRANTING_LOCKS))
    assert _recorded_steps(world.disks["node0"]) == [1, 2]
    assert _resumed(_restart(world)) == 2


@pytest.mark.parametrize("locks", [GRANTING_LOCKS, plans.LOCAL_LOCKS])
@pytest.mark.parametrize("folder", ["/job/notes/", "/job/data/"])
def test_a_first_commit_between_another_start_s_look_and_its_claim_leaves_one_run(locks, folder):
    world = World(Setup())
    rival = {"intruder": SECOND_JOB, "intruder_saves": 1, "intruder_stalls_at": Call("create", CLAIMING.path)}
    world.run(Plan(1, at=Call("create", folder), locks=locks, **rival))
    assert _recorded_steps(world.disks["node0"]) == [1, 2]
    assert _resumed(_restart(world)) == 2


# Outdated listings. Under `is_stale`, a job gets those of the moment of the call that the job before has named.


@pytest.mark.parametrize("lagging_rank", range(3))
def test_a_rank_with_a_stale_view_gets_parity_through_another(lagging_rank):
    world = _saved(Setup(nodes=3, redundancy="xor:3", is_shared=True, has_replica=True), 2)
    disk = world.disks["shared"]
    _damage(world, disk, [_newest(disk, "data")], "missing file")
    assert _resumed(_restart(world, lagging_rank=lagging_rank)) == 2


def test_a_committing_rank_with_a_lagging_view_still_saves():
    world = _saved(Setup(2, is_shared=True, has_frozen=True))
    world.placement = ["node1", "node0"]
    assert _restart(world, saves=2, lagging_rank=0).returns[0][1:3] == [("save", 2), ("save", 3)]


def test_a_listing_that_lacks_only_a_checkpoints_files_does_not_condemn_it():
    world = World(Setup())
    world.run(Plan(1, at=NAMING_DATA))
    assert "out of date" in str(_restart(world, is_stale=True).errors[0])


def test_a_short_write_does_not_cost_the_log_the_save_that_a_stale_listing_hides():
    world = World(Setup())
    world.run(Plan(1, at=CLAIMING, is_short=True))
    assert world.disks["node0"].files()["relume-events.jsonl"].data.endswith(b"\n")
    assert "out of date" in str(_restart(world, is_stale=True).errors[0])


def test_a_resume_that_met_a_hidden_claim_can_be_tried_again():
    world = _saved(Setup())
    listings = {"node0": world.disks["node0"].sizes()}
    _restart(world, fault=KILL, at=Call("sync folder", "/job/attempts", after=CLAIMING), wins_ties=True)
    world.earlier = listings
    # The resume is refused, the Ctrl-C takes the place of that error, and the program resumes again and saves.
    job = _restart(world, fault=plans.CTRL_C, at=CLAIMING, is_stale=True, wins_ties=False)
    assert job.returns[0][:2] == [("resume", 1), ("save", 2)]
