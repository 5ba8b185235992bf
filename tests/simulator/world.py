"""A cluster's disks from job to job, and what is owed to the user, which `rules` judges each job by.

Two things set the oldest checkpoint that a resume may return. One is what `theory` can recover from
the files. The other needs no files: a save that returned is owed for as long as no more disks have
been hurt than its redundancy allows. That one notices what the engine failed to write, or deleted.
"""

import copy
from dataclasses import dataclass
from random import Random

from tests.simulator import plans, theory
from tests.simulator.disk import Disk, File
from tests.simulator.job import Job
from tests.simulator.rules import Trial, Violation, judge
from tests.simulator.theory import kind_of

_GUARDED = ("record", "guard", "partner copy", "parity", "data", "shared data")


@dataclass(frozen=True)
class Debt:
    """A checkpoint that is owed until more than `allowance` of `disks` are hurt."""

    checkpoint: str = ""
    allowance: int = 0
    disks: frozenset = frozenset()
    hurt: frozenset = frozenset()

    def after(self, *, joined=frozenset(), hurt=frozenset()):
        return Debt(self.checkpoint, self.allowance, self.disks | joined, self.hurt | (self.disks & hurt))

    @property
    def owed(self):
        return self.checkpoint if len(self.hurt) <= self.allowance else ""


def _has_lost_notes(job):
    return any("may have been forgotten" in text for text in job.warnings)


class World:
    def __init__(self, setup):
        self.setup = setup
        self.placement = [f"node{number // setup.ranks_per_node}" for number in range(setup.ranks)]
        self.disks = {}
        self.archive = Disk("archive", "/vault") if setup.has_archive else None
        self.jobs = self.last_step = 0
        self.checkpoints = {}  # by step, every one whose record ever appeared
        self.records = {}  # the same, by id
        self.contents = {}  # what was first written under each data file's name
        self.debt = self.archive_debt = Debt()
        self.is_unharmed = True  # nothing has happened but crashes, failed calls, interrupts and intruders
        self.tagged = ""  # the last tagged save that returned
        self.tagged_outside = ""
        self.bad = frozenset()  # the checkpoints whose marking returned
        self.unnoted = frozenset()  # those that were deleted on a disk with no room to note that
        self.has_marks = False  # whether anyone has tried to mark one
        self.earlier = {}  # each disk's listings at some moment of the last job, if that met no fault
        self.foreign = ()
        self.story = ()
        self.changed = None

    def copy(self):
        twin = copy.copy(self)
        twin.disks = {name: disk.copy() for name, disk in self.disks.items()}
        twin.archive = self.archive and self.archive.copy()
        twin.checkpoints, twin.placement = dict(self.checkpoints), list(self.placement)
        twin.records, twin.contents = dict(self.records), dict(self.contents)
        return twin

    def tell(self, text):
        self.story += (text,)

    def disk_of(self, node):
        name = "shared" if self.setup.is_shared else node
        if name not in self.disks:
            self.disks[name] = Disk(name, "/job", self.setup.is_in_ram)
        return self.disks[name]

    def disks_in_use(self, *, with_archive=True):
        local = list(dict.fromkeys(map(self.disk_of, self.placement)))
        return [*local, self.archive] if self.archive and with_archive else local

    def hurt(self, disk):
        self.is_unharmed = False
        self.debt = self.debt.after(hurt={disk.name})
        self.archive_debt = self.archive_debt.after(hurt={disk.name})

    def add_foreign_files(self):
        for disk in self.disks_in_use():
            for folder in sorted(disk.folders)[1:]:
                name = f"{folder}/mine.tmp.txt"[len(disk.root) + 1 :]
                disk.set(name, File(b"the user's"))
                self.foreign += ((disk.name, name),)

    def take_steps(self, count):
        self.last_step += count
        return range(self.last_step - count + 1, self.last_step + 1)

    def remember_listings(self):
        self.earlier = {name: disk.sizes() for name, disk in self.disks.items()}

    def published(self, name, file, replaced):
        kind = kind_of(name)
        if kind == "record":
            record = theory.parsed(file.data)
            self.checkpoints[record["step"]], self.records[record["id"]] = record["id"], record
        elif kind in ("data", "shared data"):
            self.contents.setdefault(name, file.data)
        if (
            replaced
            and kind not in ("log", "ledger")
            and not name.startswith("journal/")
            and replaced.intended != file.data
        ):
            self.changed = name

    def listings(self):
        return {disk: theory.listing(disk) for disk in self.disks_in_use()}

    def run(self, plan, *, survival=0.5, command=None):
        """Launch a job, and judge it. A power cut spares a share `survival` of what was not synced."""
        self.jobs += 1
        disks = self.disks_in_use(with_archive=False)
        names = frozenset(disk.name for disk in disks)
        for name in self.disks.keys() - names:
            self.hurt(self.disks[name])
        self.debt = self.debt.after(joined=names)
        self.has_marks |= bool(plan.marks) or plan.intruder == plans.MARK
        before, job = self.listings(), Job(self, plan, command=command)
        self.earlier = {}
        job.run()
        jobs = [job, job.intruder] if job.intruder else [job]
        for each in jobs:
            if isinstance(each.plan.at, plans.Call) and not (each.struck or each.has_met):
                raise Violation("never reached", f"{each.plan.at} did not come; the job ended with {each.errors}")
            self.tell((each.command or each.nodes, each.plan, each.struck and each.struck[1:]))
            self.tell(("   ", max(each.returns, key=len), each.errors, *each.warnings))
        if any(kind_of(name) == "note" or name == "notes" for _, name in job.unreadable) and _has_lost_notes(job):
            self.is_unharmed = False  # nobody can tell a failed read from a damaged file
        trial = Trial(self, job, before)
        judge(trial)
        self._incur(trial, disks)
        if job.intruder or plan.is_stale:
            self.earlier = {}
        if plan.fault == plans.POWER_CUT:
            for disk in self.disks_in_use():
                disk.cut_power(Random(f"{plan.seed} {plan.at} {disk.name}"), survival)
        return job

    def _incur(self, trial, disks):
        job, plan = trial.job, trial.plan
        events = [event for each in trial.jobs for event in each.events]
        archived = [event["checkpoint"] for event in events if event["event"] == "archive"]
        if archived and not plan.hides_record:
            is_rotten = not all(file.is_intact for file in self.archive.files().values())
            hurt = frozenset(["archive"] if is_rotten else [])
            self.archive_debt = Debt(max(archived), 0, frozenset(["archive"]), hurt)
        self.tagged = max([self.tagged, *(each for each in trial.saved if self.records[each]["tag"])])
        self._incur_notes(trial)
        if any("no room for a note" in str(each) for each in (*job.warnings, *job.errors)):
            self.unnoted |= {*trial.before.records, *trial.saved} - trial.after.local.records.keys()
        newest = max(trial.saved, default="")
        if not newest and trial.resumed and not plan.rollback and not job.intruder:
            # A resume protects its checkpoint anew, unless a call failed or it leans on the archive.
            has_failed = job.struck and plan.fault in (plans.FULL_DISK, plans.NO_ROOM, plans.IO_ERROR)
            # With threads, it does so in the background, and only a save is sure to have waited for that.
            has_waited = any(each[0] in ("save", "started") for returns in job.returns for each in returns)
            has_failed = has_failed or (job.struck and plan.has_threads and not has_waited)
            sources = [event["source"] for event in events if event["event"] == "restore"]
            if not has_failed and plan.lagging_rank is None and not any("archive" in each for each in sources):
                newest = self.checkpoints[trial.resumed]
        if newest:
            allowance = min(theory.shape_of(self.setup.redundancy)[1], len(disks) - 1)
            rotten = frozenset(
                disk.name
                for disk in disks
                if any(not file.is_intact and kind_of(name) in _GUARDED for name, file in disk.files().items())
            )
            self.debt = Debt(newest, allowance, frozenset(disk.name for disk in disks), rotten)

    def _incur_notes(self, trial):
        job, intruder = trial.job, trial.job.intruder
        if _has_lost_notes(job):
            self.bad = frozenset()  # the user has been told
        if job.has_marked:
            self.bad |= trial.newly_bad
        if intruder and intruder.command == plans.TAG and intruder.target:
            self.tagged_outside = intruder.target if intruder.was_in_time and not trial.plan.rollback else ""
        if intruder and intruder.command == plans.MARK and intruder.returns[0]:
            self.bad |= {intruder.target}
