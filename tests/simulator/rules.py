"""What every job must satisfy. Like `theory`, it shares no code with the engine.

1. Whole. All ranks return the same step, and hold exactly the bytes that were saved at it. Every committed
   checkpoint has its own step's arrays, metrics and tag, under valid checksums.
2. Newest. The restored checkpoint is no older than the newest that the sound files can yield. It is neither marked
   bad nor left by a rollback. A resume by step or tag gets what it asked for.
3. Durable. A save that has returned is restored for as long as no more disks are hurt than its redundancy allows,
   and a resume renews that allowance. An archived checkpoint outlives all local disks.
4. Never silently fresh. A job starts from step 0 only where no disk shows a commit, a logged save, or data with no
   note. It raises only where nothing usable is left, two runs are mixed, listings are outdated, or another writer is at
   work.
5. Kept. While no file is damaged, no record lacks its files, and no fault costs a mark, or a tagged, best or
   milestone checkpoint. Once `close()` has returned, the archive has all of that, and the newest checkpoint.
6. Interruptible. After a first Ctrl-C, or any interrupt of a lone process, the program can save and close, and the
   save under way commits. Other interrupts may end a larger job with errors.
7. One outcome. Unless a rank has died, stalled or been broken off, all ranks return or raise alike, and none waits
   out the timeout. Only `CheckpointError` or the interrupt is raised, and no descriptor or thread is left.
8. Tidy. A job that has saved with no fault leaves no needless file. No file is ever replaced by other bytes, and
   none of the user's is deleted.
"""

import copy
from collections import Counter
from functools import cached_property

from relume import CheckpointError, UnrecoverableError
from tests.simulator import plans, theory, values
from tests.simulator.commands import OUTSIDE_TAG
from tests.simulator.theory import Place, Run, covers, files_of, kind_of

_NOT_ARCHIVED = "did not reach the archive"
_KEPT_OUT = ("another live job", "a later start", "pruned meanwhile")


class Violation(Exception):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Trial:
    """A job that has ended, with the disks before and after it. The world's debts are still those of before."""

    def __init__(self, world, job, listings):
        self.world, self.job, self.plan, self.setup = world, job, job.plan, world.setup
        self.jobs = [job, job.intruder] if job.intruder else [job]
        self.returns = max(job.returns, key=len)
        self.resumed = _resumed(job)
        self.before = self._run(listings, job.unreadable)
        self.before_if_read = self._run(listings) if job.unreadable else self.before
        self.sees_all = job.plan.lagging_rank is None and not job.plan.hides_record and not job.plan.is_stale
        steps = [step for each in self.jobs for step in each.steps]
        self.commits = [world.checkpoints[step] for step in steps if step in world.checkpoints]
        self.saved = {world.checkpoints.get(step, "") for each in self.jobs for step in _saved_steps(each)}

    def _run(self, listings, unreadable=()):
        archive = self.world.archive
        local = {disk: files for disk, files in listings.items() if disk is not archive}
        return Run(Place(local, unreadable), archive and Place({archive: listings[archive]}, unreadable))

    @cached_property
    def listings(self):
        return self.world.listings()

    @cached_property
    def after(self):
        return self._run(self.listings)

    @cached_property
    def newly_bad(self):
        marks = self.after.marks if self.world.has_marks else {}
        return {at for at, mark in marks.items() if mark == "bad" and self.before.marks.get(at) != "bad"}

    def steps(self, *calls):
        return [result for call, result in self.returns if call in calls]


def _resumed(job):
    return next((returns[0][1] for returns in job.returns if returns and returns[0][0] == "resume"), None)


def _saved_steps(job):
    """Those that the program was told are committed: by a save that waited, an event, or a close with no failure."""
    returns = max(job.returns, key=len)
    is_clean = ("close", None) in returns and not any(call == "failed save" for call, _ in returns)
    is_clean &= not (job.struck and job.plan.fault in plans.INTERRUPTS)  # which may take the place of a failure
    steps = {step for call, step in returns if call == "save" or (call == "started" and is_clean)}
    return steps | {event["step"] for event in job.events if event["event"] == "save"}


def judge(trial):
    for job in trial.jobs:
        _agreement(trial, job)
    _commits(trial)
    if not trial.job.command:
        _resume(trial)
        _order(trial)
        _failures(trial)
        _interrupts(trial)
    if trial.job.intruder:
        _intruder(trial, trial.job.intruder)
    if trial.world.is_unharmed and not trial.job.unreadable:
        _earlier_notes(trial)
        _whole_or_absent(trial)
        _kept(trial)
        if trial.sees_all and not trial.job.intruder and not trial.job.command:
            _rollback(trial)
            _best_and_milestones(trial)
            _archived(trial)
    _tidy(trial)


def _agreement(trial, job):
    if job.scheduler.hang or (job.network.has_timed_out and not job.may_break):
        raise Violation("hang", job.scheduler.hang or "ranks wait out the timeout, and no fault excuses that")
    if job.wrong:
        raise Violation("wrong restore", f"ranks {job.wrong} do not hold what was saved")
    if trial.world.changed:
        raise Violation("changed file", f"{trial.world.changed} was replaced by other bytes")
    is_interrupted = job.struck and job.plan.fault in plans.INTERRUPTS
    expected = (CheckpointError, KeyboardInterrupt, SystemExit) if is_interrupted else CheckpointError
    if strange := [error for error in job.errors if error and not isinstance(error, expected)]:
        raise Violation("foreign error", repr(strange[0])) from strange[0]
    if len({returns[0] for returns in job.returns if returns and returns[0][0] == "resume"}) > 1:
        raise Violation("wrong restore", f"the ranks resumed different steps: {job.returns}")
    if job.repeated:
        raise Violation("repeated step", f"steps() gave {job.repeated[0]}, which had ended")
    if not job.may_break:
        outcomes = {(tuple(each), type(error)) for each, error in zip(job.returns, job.errors, strict=True)}
        if len(outcomes) > 1:
            raise Violation("split outcome", f"{job.returns} {job.errors}")
    # A stalled call keeps its thread, and an interrupt of the clean-up itself leaves the rest to the process's end.
    is_excused = job.struck and job.plan.fault in (plans.STALL, plans.SECOND_CTRL_C)
    is_cut_short = any(job.errors) or is_interrupted  # and then an upload is abandoned, not waited for
    abandoned = Counter(["relume-upload", "a descriptor"] * job.leaks.count("relume-upload") if is_cut_short else [])
    leaks = list(Counter(job.leaks) - abandoned)  # each may have one file open
    if leaks and not job.has_deaths and not is_excused:
        raise Violation("leak", f"{leaks} outlived the Checkpointer")


def _commits(trial):
    if "" in trial.saved:
        raise Violation("lost save", "a save has no record, and nobody was told that it failed")
    for record in map(trial.world.records.get, trial.commits):
        step = record["step"]
        if flaw := values.flaw(trial.setup, record, trial.world.contents):
            raise Violation("wrong checkpoint", f"step {step}: {flaw}")
        if (record["metrics"], record["tag"]) != (trial.setup.metrics_of(step), trial.setup.tag_of(step)):
            raise Violation("wrong label", f"step {step} has {record['metrics']} and the tag {record['tag']}")


def _owed(trial, run, *debts):
    """A mark or a rollback calls off the debt of that checkpoint, and of those that it has taken the place of."""
    passed_over = max([*filter(run.is_passed_over, trial.world.records), *trial.newly_bad], default="")
    return max((debt for debt in debts if debt > passed_over), default="")


def _resume(trial):
    world, job, plan, run = trial.world, trial.job, trial.plan, trial.before
    local, archive, error = run.local, run.archive, job.errors[0]
    is_excused = job.struck and (plan.fault != plans.NO_ROOM or plan.marks == "first")  # a resume needs no room
    if trial.resumed is None and (is_excused or job.intruder):
        return
    # The claim that a stale listing had hidden looks like one that has just been made.
    if trial.resumed is None and plan.is_stale and any(each in str(error) for each in ("out of date", *_KEPT_OUT)):
        return
    is_mixed = len(local.runs | archive.runs) > 1
    run = Run(local) if any(disk is world.archive for disk, _ in job.unreadable) else copy.copy(run)
    is_marked_first = plan.marks == "first" or plan.intruder == plans.MARK
    run.marks = trial.before.marks | dict.fromkeys(trial.newly_bad if is_marked_first else (), "bad")
    run.abandoned = trial.before.abandoned
    if plan.intruder == plans.PRUNE and plan.marks == "first" and job.intruder and not job.had_marked_at_intrusion:
        # It could not know that the one checkpoint that it kept was about to be marked bad.
        run.records = {at: each for at, each in run.records.items() if at not in job.intruder.pruned}
    if plan.rollback:
        if not is_mixed and not job.unreadable and not job.intruder and trial.sees_all:
            _chosen(trial, run)
        return
    owed = "" if job.unreadable else _owed(trial, run, world.debt.owed, world.archive_debt.owed)
    floor = max(owed, run.newest_recoverable())
    if job.unreadable:  # one rank may have read the note that another could not
        informed = copy.copy(run)
        informed.marks, informed.abandoned = run.marks | trial.before_if_read.marks, trial.before_if_read.abandoned
        floor = min(floor, informed.newest_recoverable())
    if trial.resumed is None:
        is_too_small = theory.shape_of(trial.setup.redundancy)[0] > len(set(job.nodes)) and "needs" in str(error)
        if (is_mixed and not world.is_unharmed) or (is_too_small and not floor):
            return
        is_spent = not world.is_unharmed or (run.records and all(map(run.is_passed_over, run.records)))
        if floor or not is_spent or not isinstance(error, UnrecoverableError):
            raise Violation("needless refusal", f"{floor or 'a fresh start'} was due: {error}")
    elif not trial.resumed:
        if floor or local.has_trace or archive.has_trace:
            raise Violation("silent fresh start", f"there are traces of a commit; {floor or 'an error'} was due")
    elif (restored := world.checkpoints.get(trial.resumed, "")) < floor or not restored:
        raise Violation("too old", f"resumed {restored or 'an uncommitted step'}, and {floor} was due")
    elif trial.before.is_passed_over(restored) and plan.lagging_rank is None and not job.unreadable:
        raise Violation("wrong branch", f"resumed {restored}, which is marked bad or was left by a rollback")
    elif restored in world.bad and len(world.disks) == 1 and not world.archive and not job.warnings:
        raise Violation("mark lost", f"resumed {restored}, which was marked bad, with no warning")


def _since_rollback(trial, run):
    """A requeued script that asks for the same rollback goes on from its own saves."""
    since = []
    for checkpoint in (at for at in reversed(run.records) if not run.is_passed_over(at)):
        if run.records[checkpoint]["rollback"] != "{}={}".format(*trial.plan.rollback):
            break
        since.append(checkpoint)
    return since


def _chosen(trial, run):
    by, name = trial.plan.rollback
    target = trial.world.checkpoints.get(name) if by == "step" else run.best() if name == "best" else run.tags.get(name)
    meant = _since_rollback(trial, run) or [target]
    due = next((at for at in meant if at in run.records and run.marks.get(at) != "bad" and run.is_whole(at)), None)
    if trial.resumed is None:
        if due:
            raise Violation("needless refusal", f"{due} was due: {trial.job.errors[0]}")
    elif (restored := trial.world.checkpoints.get(trial.resumed)) not in meant or restored < (due or ""):
        raise Violation("wrong branch", f"resumed {restored}, and {due} was asked for")


def _order(trial):
    run, is_read = trial.before, not any(disk is trial.world.archive for disk, _ in trial.job.unreadable)
    newest = max([*run.local.records, *(run.archive.records if is_read else ())], default="")
    if early := [each for each in trial.saved if each <= newest]:
        raise Violation("wrong order", f"{early[0]} does not sort after {newest}")
    if (in_time_order := [each for each in trial.world.records if each in trial.saved]) != sorted(in_time_order):
        raise Violation("wrong order", f"a later save counts as older: {in_time_order}")


def _failures(trial):
    job, plan = trial.job, trial.plan
    if job.struck or trial.resumed is None:
        return
    failures = trial.steps("failed save")
    if job.errors[0] and (trial.world.is_unharmed or _NOT_ARCHIVED not in str(job.errors[0])):
        failures.append(str(job.errors[0]))
    if job.intruder and plan.intruder in (plans.SECOND_JOB, plans.PRUNE):
        # The other may have deleted a checkpoint that was on its way to the archive.
        reasons = (*_KEPT_OUT, _NOT_ARCHIVED) if plan.locks else _KEPT_OUT
        failures = [text for text in failures if not any(reason in text for reason in reasons)]
    if failures:
        raise Violation("needless failure", failures[0])


def _interrupts(trial):
    job, plan = trial.job, trial.plan
    if not job.struck or plan.fault not in plans.INTERRUPTS or job.may_break:
        return
    is_on_main = plan.fault in (plans.CTRL_C, plans.SECOND_CTRL_C)
    if is_on_main and (lost := [step for step in trial.steps("started") if step not in trial.world.checkpoints]):
        raise Violation("lost save", f"step {lost[0]} was in flight at the interrupt, and was not committed")
    error = job.errors[0]
    if not job.interrupted or (trial.resumed is None and isinstance(error, CheckpointError)):
        return  # the rule on resumes says whether that one had to work
    if isinstance(error, CheckpointError) and (trial.world.is_unharmed or _NOT_ARCHIVED not in str(error)):
        raise Violation("stuck after an interrupt", f"it could not close: {error}")
    has_tried = plan.reaction == "save" and trial.resumed is not None and ("close", None) in trial.returns
    if has_tried and not {*job.steps[-2:]} & {*trial.steps("save")}:
        raise Violation("stuck after an interrupt", f"it could not save: {trial.returns}")


def _intruder(trial, intruder):
    resumed = _resumed(intruder)
    if intruder.command or resumed is None:
        return
    restored = trial.world.checkpoints.get(resumed, "")
    if restored < (owed := _owed(trial, trial.after, intruder.owed_at_start)):
        raise Violation("too old" if resumed else "silent fresh start", f"the second job got {resumed}, not {owed}")
    if not trial.job.struck and not trial.plan.locks:
        failures = [text for call, text in trial.returns + intruder.returns[0] if call == "failed save"]
        if failures:
            raise Violation("needless failure", f"under a lock that works: {failures[0]}")


def _earlier_notes(trial):
    world, run = trial.world, trial.before
    local = Run(run.local)
    tagged = [record for at, record in local.records.items() if record["tag"] and at >= world.tagged]
    if world.tagged and not any(map(run.local.is_whole, tagged)):
        raise Violation("tag lost", f"{world.tagged} is gone, and no later checkpoint has its tag")
    if world.tagged_outside and local.tags.get(OUTSIDE_TAG) not in local.records:
        raise Violation("tag lost", f"{world.tagged_outside} was tagged beside a live job, and is gone")
    if lost := [at for at in world.bad & local.records.keys() if local.marks.get(at) != "bad"]:
        raise Violation("mark lost", f"{lost[0]} was marked bad")
    if trial.job.has_marked and not trial.newly_bad and not trial.job.intruder:
        raise Violation("mark lost", "mark_bad() returned, and no note says so")


def _whole_or_absent(trial):
    run = trial.after
    for place in (run.local, run.archive):
        for checkpoint, record in place.kept().items():
            if not place.is_whole(record) and not run.is_whole(checkpoint):
                raise Violation("broken checkpoint", f"{checkpoint} has a record, and lacks files")
    for checkpoint, record in run.archive.kept().items():
        if not run.archive.is_whole(record):
            raise Violation("broken checkpoint", f"{checkpoint} has a record in the archive, and lacks files there")


def _kept(trial):
    """Of the checkpoints that have gone, none was the best, a milestone, or among the newest."""
    records, run = trial.world.records, Run(trial.after.local)
    stayed = [at for at in run.records if not covers(run.abandoned, at)]
    keep = 1 if plans.PRUNE in (trial.job.command, trial.plan.intruder) else trial.setup.keep
    for checkpoint in sorted({*trial.before.local.kept(), *trial.saved} - run.records.keys()):
        record = records[checkpoint]
        if record["milestone"]:
            raise Violation("milestone lost", f"{checkpoint} is gone")
        if covers(run.abandoned, checkpoint) or covers(trial.before.abandoned, checkpoint):
            continue
        if sum(at > checkpoint for at in stayed) < keep and not trial.job.intruder:
            raise Violation("rotated too soon", f"{checkpoint} is gone, with {stayed} left")
        loss = record["metrics"].get("loss")
        if loss is not None and not any(records[at]["metrics"].get("loss", loss) < loss for at in stayed):
            raise Violation("best lost", f"{checkpoint} is gone, and none that is left is better")


def _rollback(trial):
    """The ranges that `theory` goes by are those that the program's requests call for."""
    run, records = trial.before, trial.world.records
    restored = trial.world.checkpoints.get(trial.resumed)
    is_rollback = trial.plan.rollback and restored and not _since_rollback(trial, run) and trial.plan.marks != "first"
    if not trial.commits and trial.after.abandoned != run.abandoned and not run.archive.records:
        raise Violation("wrong branch", "a job that saved nothing has changed which checkpoints count")
    if not trial.commits or (trial.plan.rollback and not is_rollback):
        return
    ranges = [*records[restored].get("abandoned", ()), (restored, "~")] if is_rollback else run.abandoned
    for checkpoint in run.records:
        if covers(run.abandoned, checkpoint) and checkpoint not in trial.after.records:
            continue  # a job that has deleted it everywhere, and then resumes again, need not remember it
        if covers(ranges, checkpoint) != covers(records[trial.commits[0]].get("abandoned", ()), checkpoint):
            raise Violation("wrong branch", f"{trial.commits[0]} is wrong about whether it follows {checkpoint}")


def _best_and_milestones(trial):
    world, setup, run = trial.world, trial.setup, trial.before
    restored = world.checkpoints.get(trial.resumed, "")
    is_rollback = trial.plan.rollback and trial.plan.marks != "first" and not _since_rollback(trial, run)
    rivals = [at for at in run.records if at <= restored] if is_rollback else list(run.records)
    rivals = rivals if trial.plan.rollback else [*run.line(), *filter(None, [restored])]  # which has proved sound
    for step in trial.steps("passed"):
        earlier = [world.records[at] for at in (*rivals, *trial.commits) if world.records[at]["step"] < step]
        loss = setup.metrics_of(step).get("loss")
        if loss is not None and all(loss < each["metrics"].get("loss", loss + 1) for each in earlier):
            raise Violation("best lost", f"step {step} beat every committed checkpoint, and was not saved")
    failed = [text for text in trial.steps("failed save") if f"saving step {text.partition(':')[0]} " in text]
    tried = [*trial.steps("save", "started", "passed"), *(int(text.partition(":")[0]) for text in failed)]
    for step in filter(setup.is_milestone, tried):
        since = [world.records[at] for at in trial.commits if world.records[at]["step"] >= step]
        if any(each["id"] in trial.saved for each in since) and not any(each["milestone"] for each in since):
            raise Violation("milestone lost", f"no save took the place of step {step}")


def _archived(trial):
    if not trial.world.archive or ("close", None) not in trial.returns or trial.resumed is None:
        return
    local, archive = Run(trial.after.local), Run(trial.after.archive)
    for checkpoint in sorted(local.special() | {*local.line()[-1:]}):
        if checkpoint not in archive.records and not archive.local.is_deleted(checkpoint):
            raise Violation("not archived", f"close() returned, and the archive lacks {checkpoint}")
    marks = {at for at, mark in local.marks.items() if mark == "bad" and at in archive.records} - archive.marks.keys()
    tags = {tag for tag, at in local.tags.items() if at in archive.records and archive.tags.get(tag) != at}
    if marks or tags:
        raise Violation("not archived", f"close() returned, and the archive lacks the mark or tag {marks | tags}")


def _tidy(trial):
    world, job = trial.world, trial.job
    for disk, name in world.foreign:
        if name not in (world.archive if disk == "archive" else world.disks[disk]).files():
            raise Violation("foreign file deleted", name)
    if job.struck or job.intruder or job.errors[0] or not trial.saved or not trial.sees_all:
        return
    for disk, files in trial.listings.items():
        is_archive = disk is world.archive
        if not is_archive or trial.saved & trial.after.archive.records.keys():
            _space(trial, disk, files, trial.after.archive if is_archive else trial.after.local)


def _space(trial, disk, files, place):
    world, run = trial.world, Run(place)
    kinds = [*map(kind_of, files)]
    needed = {link for record in place.records.values() for name in files_of(record) for link in place.chain(name)}
    titles = tuple(f"{community[0]}-" for community in place.communities)
    # With the notes lost, data that has no record counts as committed, and the new notes say so.
    noted = {name.split("/")[1] for name in files if name.startswith("data/0") and not world.is_unharmed}
    committed = {*world.records, *(each for each in noted if place.is_noted("committed", each))}
    lost = [each for each in committed - place.records.keys() if not place.is_deleted(each)]
    # A lost record may have named any older delta, and a lost link may have needed any.
    if not world.is_unharmed or any(each in world.unnoted for each in lost):
        doubted = [name for name in place.deltas if name.split("/")[1] <= max(lost, default="")]
        needed |= {link for name in doubted for link in (*place.chain(name), *place.chain(name, is_delta=True))}
        for gap in needed - place.present if trial.setup.has_deltas and disk is world.archive else ():
            needed |= {name for name in files if name < gap and gap.rpartition("/")[2] in name}
    for name, kind in zip(files, kinds, strict=True):
        if name.startswith("data/") and kind != "foreign":
            checkpoint = name.split("/")[1]
            is_needed = name.partition(".copy")[0] in needed or name.startswith(titles)
            is_needed |= kind == "guard" and checkpoint in place.records
            # What a checkpoint with no readable record may need is left for a person to look at.
            is_doubtful = not world.is_unharmed or checkpoint in world.unnoted
            is_evidence = is_doubtful and checkpoint in committed and checkpoint not in place.records
            # A lost record may have named any older file that can be shared.
            is_needed |= not world.is_unharmed and kind == "shared data" and checkpoint < max(lost, default="")
            if not is_needed and not (is_evidence and ("-main." not in name or not place.is_deleted(checkpoint))):
                raise Violation("unbounded disk", f"{name} is left on {disk.name}")
    held = [at for at in place.records if not world.is_unharmed and place.is_noted("held", at)]
    extra = place.records.keys() - {*run.marks, *run.special(), *run.line()[-trial.setup.keep :], *held}
    if extra or kinds.count("note") > 3 or "temporary" in kinds:
        counts = kinds.count("note"), kinds.count("temporary")
        raise Violation("unbounded disk", f"{disk.name} has {counts} notes and temporary files, and still {extra}")
