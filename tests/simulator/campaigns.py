"""The schedules. A schedule is one or more faults, and then a restart that is judged.

A case is a few of them in one world, and is made again from its name alone.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from random import Random

from tests.simulator import faults, plans
from tests.simulator.plans import CHANGES, NEEDS_SPACE, Plan, Setup
from tests.simulator.random_plans import LOCK_FAULTS, REACTIONS, random_plan, random_setup
from tests.simulator.rules import Violation
from tests.simulator.theory import kind_of, shape_of
from tests.simulator.world import World


@dataclass(frozen=True)
class Scenario:
    setup: Setup
    earlier_saves: int = 2
    saves: int = 1
    lost: tuple = ()
    style: Plan = field(default_factory=Plan)

    @property
    def plan(self):
        return replace(self.style, saves=self.saves)


_THREADS = Plan(has_threads=True, calls=("save",))
_DELTAS = Setup(keep=1, has_archive=True, has_deltas=True)
SCENARIOS = {
    "first": Scenario(Setup(keep=1), earlier_saves=0, saves=2),
    "prune": Scenario(Setup(keep=1, has_frozen=True), saves=2),
    "tag": Scenario(Setup(keep=1, has_tag=True), earlier_saves=3, saves=2),
    "archive": Scenario(Setup(keep=1, has_archive=True, has_frozen=True)),
    "from-archive": Scenario(Setup(has_archive=True), lost=("node0",)),
    "shared": Scenario(Setup(2, keep=1, is_shared=True, has_replica=True)),
    "first-partner": Scenario(Setup(2, redundancy="partner:2", keep=1, has_archive=True), earlier_saves=0),
    "partner": Scenario(Setup(2, redundancy="partner:2", keep=1, has_frozen=True), lost=("node0",)),
    "xor": Scenario(Setup(3, redundancy="xor:3", keep=1), lost=("node1",)),
    "rs": Scenario(Setup(4, redundancy="rs:2+2", keep=1), saves=0, lost=("node0", "node2")),
    "background": Scenario(Setup(keep=1, has_frozen=True), saves=2, style=replace(_THREADS, pool_size=2)),
    "first-threads": Scenario(Setup(keep=1), earlier_saves=0, saves=2, style=_THREADS),
    "uploads": Scenario(Setup(keep=1, has_archive=True, has_tag=True), saves=2, style=_THREADS),
    "deltas": Scenario(replace(_DELTAS, has_frozen=True), saves=5),
    "deltas-threads": Scenario(replace(_DELTAS, has_tag=True), saves=3, style=replace(_THREADS, step_s=0.3)),
    "deltas-partner": Scenario(replace(_DELTAS, nodes=2), earlier_saves=0, saves=2),
    "from-deltas": Scenario(replace(_DELTAS, keep=2), earlier_saves=4, lost=("node0",)),
    "best": Scenario(Setup(keep=1, has_best=True, keep_every=5), 4, 2, style=replace(_THREADS, calls=("step",))),
    "rollback": Scenario(Setup(has_tag=True), 4, style=replace(_THREADS, rollback=("step", 3), marks="last")),
    "two-ranks": Scenario(Setup(2, keep=1), style=replace(_THREADS, pool_size=1)),
    "ram": Scenario(Setup(keep=1, has_frozen=True, is_in_ram=True), 0, 4, style=replace(_THREADS, pool_size=2)),
    "ram-partner": Scenario(Setup(2, keep=1, is_in_ram=True), earlier_saves=0, saves=3, style=_THREADS),
    "staging": Scenario(Setup(keep=1, has_frozen=True, has_replica=True, staging=900), saves=2, style=_THREADS),
    "staging-partner": Scenario(Setup(2, keep=1, has_replica=True, staging=700), style=_THREADS),
}
TWO_KEPT = (
    Setup(),
    Setup(has_archive=True),
    Setup(2, is_shared=True),
    Setup(2, redundancy="none"),
    Setup(2, redundancy="partner:2"),
    Setup(3, redundancy="xor:3"),
)
_REDUNDANT = (
    Setup(2, 2, "partner:2", keep=1),
    Setup(3, 1, "partner:3", keep=1),
    Setup(3, 1, "xor:3", keep=1, has_frozen=True),
    Setup(4, 1, "xor:3", keep=1, has_replica=True),
    Setup(4, 1, "rs:2+2", keep=1),
    Setup(6, 1, "partner:2+xor:3", keep=1),
)
_FILLED = (Setup(), Setup(has_frozen=True), Setup(2, is_shared=True), Setup(2, redundancy="partner:2"))
_FLIPPED = (*TWO_KEPT, Setup(keep=1, has_frozen=True), Setup(4, redundancy="rs:2+2", keep=1, has_frozen=True))


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)  # of (case, kind, text)

    def add(self, other):
        self.counts.update(other.counts)
        self.violations += other.violations

    def judged(self, campaign, kinds, job):
        """Count a schedule of `kinds` of fault, whose restart was `job`."""
        returns = max(job.returns, key=len)
        outcome = "refused" if not returns else "resumed" if returns[0][1] else "started afresh"
        self.counts.update([("schedules", campaign), ("outcomes", outcome), *(("faults", kind) for kind in kinds)])


class Case:
    def __init__(self, name, tally):
        self.name, self.tally = name, tally
        self.random = Random(name)
        self.world = None

    def run(self):
        campaign, *arguments = self.name.split(":")
        try:
            getattr(self, campaign)(*arguments)
        except Violation as violation:
            self.tally.violations.append((self.name, violation.kind, str(violation)))
        return self

    def _plan(self, **fields):
        return Plan(seed=self.random.getrandbits(32), **fields)

    def every(self, scenario, way, at):
        """One fault at one operation, then a restart; and now and then a power cut, and another."""
        fields, survival = _STRIKES[way]
        world = self.world = _prepared(scenario).copy()
        plan = replace(SCENARIOS[scenario].plan, at=int(at), **fields)
        if plan.fault in plans.INTERRUPTS:
            plan = replace(plan, reaction=self.random.choice(REACTIONS), is_late=self.random.random() < 0.5)
        if plan.intruder:
            plan = replace(plan, locks=self.random.choice(LOCK_FAULTS), intruder_saves=self.random.randrange(3))
        job = world.run(plan, survival=survival)
        if not job.struck:
            raise Violation("not replayable", "the operation that was to fail never came")
        self.tally.counts["operations struck", job.struck[3]] += 1
        # What a kill leaves unsynced is still there for the restart to see, and to count on.
        choice = 1 if way == "kill" and job.struck[1] == "sync folder" else self.random.random()
        self.tally.judged("every operation", _faults_of(job), world.run(self._plan(saves=int(choice < 0.25))))
        if choice > 0.75:
            for disk in world.disks_in_use():
                disk.cut_power(self.random, 0)
            world.tell("power cut")
            kinds = ["power cut between jobs"]
            if len(world.disks_in_use()) > 1:
                faults.lose_node(world, self.random)
                kinds.append("lost node")
            self.tally.judged("every operation", kinds, world.run(self._plan()))

    def flip(self, seed):
        setup, disk, name = self.random.choice(self.random.choice(_files_by_kind()))
        self.world = _saved(setup, 3).copy()
        self._one_file(self.world.disks_in_use()[disk], name, "bit rot")
        self.tally.counts["bit flips", kind_of(name)] += 1

    def single(self, number, disk, file, how):
        world = self.world = _saved(TWO_KEPT[int(number)], 3).copy()
        disk = world.disks_in_use()[int(disk)]
        name = sorted(disk.files())[int(file)]
        self._one_file(disk, name, faults.DAMAGES[int(how)])
        self.tally.counts["single files", kind_of(name)] += 1

    def _one_file(self, disk, name, how):
        faults.damage(self.world, self.random, disk, name, how)
        job = self.world.run(self._plan())
        if self.world.setup in TWO_KEPT and job.returns[0][:1] not in ([("resume", 2)], [("resume", 3)]):
            raise Violation("one file stops a resume", f"{how} of {name}: {job.errors[0]}")

    def losses(self, seed):
        """As many nodes as the redundancy allows are lost, again and again, with no save in between."""
        setup = self.random.choice(_REDUNDANT)
        world = self.world = _saved(setup, 2).copy()
        world.add_foreign_files()
        for _ in range(3):
            for node in self.random.sample(sorted(set(world.placement)), shape_of(setup.redundancy)[1]):
                faults.replace_node(world, node)
            kinds = ["lost node"] + ["shuffled job"] * faults.shuffle(world, self.random)
            self.tally.judged("repeated losses", kinds, world.run(self._plan()))

    def memory(self, seed):
        """A history in a RAM folder, or with too little room to stage, or both. Its jobs live to recycle files."""
        is_in_ram = self.random.random() < 0.7
        staging = self.random.choice((None,) * 8 * is_in_ram + (0, 100, 700, 2500))
        self.history(seed, more_saves=3 * is_in_ram, is_in_ram=is_in_ram, staging=staging)

    def deltas(self, seed):
        """A history whose archive has deltas. A job's first copy is whole, so its jobs save more."""
        self.history(seed, more_saves=1, has_archive=True, has_deltas=True)

    def history(self, seed, more_saves=0, **changes):
        """A run's life: job after job, each the judge of the faults since the last."""
        random = self.random
        setup = replace(random_setup(random), **changes)
        world = self.world = World(setup) if random.random() < 0.25 else _saved(setup, 2).copy()
        if world.jobs and random.random() < 0.1:
            world.add_foreign_files()
        pending, refusals = set(), 0
        is_gentle = random.random() < 0.5  # the rules on what is kept can be strict only while no file is damaged
        for _ in range(10):
            for _ in range(random.choice((0, 1, 1, 1, 2, 2, 3)) if world.jobs and not is_gentle else 0):
                kind = random.choice(list(faults.BETWEEN_JOBS))
                is_lone = len(world.placement) == 1 and not world.archive
                if is_lone and kind in ("lost node", "resized job") and random.random() < 0.8:
                    continue
                if faults.BETWEEN_JOBS[kind](world, random):
                    pending.add(kind)
            plan = random_plan(
                random, world, is_disturbed=bool(pending & faults.BETWEEN_JOBS.keys()), more_saves=more_saves
            )
            job = world.run(plan, survival=random.choice((0, 0.5, 0.5, 0.9)))
            pending.update(["lagging listing"] * (plan.hides_record or plan.lagging_rank is not None))
            pending.update(["stale listing"] * plan.is_stale)
            pending.update(["short reads and writes"] * plan.is_short)
            if pending and (any(job.returns) or not job.struck):
                self.tally.judged("random", pending, job)
                pending = set()
            pending.update(_faults_of(job))
            self.tally.counts.update(("jobs with", kind) for kind in _features_of(job))
            refusals += not (job.struck or job.intruder or plan.rollback or plan.is_stale or any(job.returns))
            if refusals == 2:
                return
        if pending:
            self.tally.judged("random", pending, world.run(self._plan()))

    def folders(self, seed):
        """The folders of records or notes are lost, perhaps with a mark in them."""
        world = self.world = _saved(self.random.choice(TWO_KEPT), 2).copy()
        if self.random.random() < 0.5:
            world.run(self._plan(marks="last"))
        faults.lose_folders(world, self.random)
        self.tally.judged("lost folders", ["lost record folders"], world.run(self._plan(saves=1)))

    def loop(self, seed):
        """Many steps, ended in every way, with best=, milestones and one failed call."""
        random = self.random
        world = self.world = _saved(Setup(keep=1, has_best=True, keep_every=4), 2).copy()
        calls = tuple(random.choices(("wait", "save", "step", "step", "steps"), k=6))
        plan = self._plan(saves=6, fault=plans.IO_ERROR, at=random.randrange(80, 300), has_threads=True, calls=calls)
        job = world.run(plan)
        self.tally.judged("long loops", _faults_of(job), world.run(self._plan(rollback=("tag", "best"))))

    def full(self, seed):
        """A kill leaves files behind, and then the disk has no room at all. A start or a prune must make some."""
        random = self.random
        world = self.world = _saved(random.choice(_FILLED), 2).copy()
        calls = world.copy().run(Plan(1)).calls
        points = [at for at, (call, path) in enumerate(calls) if call in ("sync", "rename") and "-main." in path]
        world.run(Plan(1, plans.KILL, random.choice(points)))
        disk, *others = world.disks_in_use()
        command = None if others else random.choice((None, plans.PRUNE))  # it can't vouch for another node's lock
        job = world.run(self._plan(fault=plans.NO_ROOM), command=command)
        kept = [world.checkpoints[step] for step in ((2,) if command else (1, 2))]
        left = [name for name in disk.files() if "-main." in name and name.split("/")[1] not in kept]
        if left or job.errors[0]:
            raise Violation("no room made", f"{left} is left: {job.errors[0]}")
        self.tally.judged("full disks", [plans.KILL, plans.NO_ROOM], world.run(self._plan(saves=1)))


def _faults_of(job):
    plan = job.plan
    return [plan.fault] * bool(job.struck) + [each for each in (plan.intruder, plan.locks) if each and job.intruder]


def _features_of(job):
    plan, setup = job.plan, job.setup
    features = {
        "threads": plan.has_threads,
        "a pool": plan.has_threads and plan.pool_size,
        "best=": setup.has_best,
        "milestones": setup.keep_every,
        "a mark": job.has_marked,
        "a delta sent": any(call == "rename" and ".delta-" in path for call, path in job.calls),
        "a delta restored": any(".delta-" in path for _, path in job.calls)
        and any(event["event"] == "restore" and "archive" in event["source"] for event in job.events),
        "a rollback": plan.rollback and job.newest_saved(),
    }
    return [name for name, is_used in features.items() if is_used]


_STRIKES = {
    "kill": ({"fault": plans.KILL}, 1),
    "cut": ({"fault": plans.POWER_CUT}, 0),
    "tear": ({"fault": plans.POWER_CUT}, 0.5),
    "full": ({"fault": plans.FULL_DISK}, 1),
    "error": ({"fault": plans.IO_ERROR}, 1),
    "burst": ({"fault": plans.IO_ERROR, "burst": 4}, 1),
    "death": ({"fault": plans.RANK_DEATH}, 1),
    "exchange": ({"fault": plans.EXCHANGE_DEATH}, 1),
    "ctrl-c": ({"fault": plans.CTRL_C}, 1),
    "second": ({"fault": plans.SECOND_CTRL_C}, 1),
    "third": ({"fault": plans.SECOND_CTRL_C, "burst": 2}, 1),
    "thread": ({"fault": plans.THREAD_EXIT}, 1),
    "callback": ({"fault": plans.CALLBACK_EXIT}, 1),
    "stall": ({"fault": plans.STALL}, 1),
    "rival": ({"fault": plans.STALL, "intruder": plans.SECOND_JOB}, 1),
    "prune": ({"fault": plans.STALL, "intruder": plans.PRUNE}, 1),
}


@lru_cache(maxsize=512)
def _saved(setup, saves):
    world = World(setup)
    if saves:
        world.run(Plan(saves, seed=1))
    return world


@lru_cache(maxsize=32)
def _prepared(name):
    scenario = SCENARIOS[name]
    world = _saved(scenario.setup, scenario.earlier_saves).copy()
    for node in scenario.lost:
        faults.replace_node(world, node)
    return world


@lru_cache(maxsize=1)
def _files_by_kind():
    """Every kind of file that has bits. Data is listed thrice, since a wrong restore would come from there."""
    kinds = {}
    for setup in _FLIPPED:
        for place, disk in enumerate(_saved(setup, 3).disks_in_use()):
            for name, file in sorted(disk.files().items()):
                if file.data:
                    kinds.setdefault(kind_of(name), []).append((setup, place, name))
    return [*kinds.values(), kinds["data"], kinds["data"]]


def forget_worlds():
    """The worlds that cases start from were made by the engine as it was then."""
    _saved.cache_clear()
    _prepared.cache_clear()
    _files_by_kind.cache_clear()


def every_operation(scenario, ways=tuple(_STRIKES), is_wanted=lambda call, path: True):
    """The names of the cases that strike each system call, wait, exchange and event of a scenario, in each way."""
    job = _prepared(scenario).copy().run(SCENARIOS[scenario].plan)
    for at, (call, path) in enumerate(job.calls):
        possible = [] if call == "wait" else ["kill", "cut", "tear", "error"] + ["death"] * (len(job.nodes) > 1)
        possible += ["full", "burst"] * (call in NEEDS_SPACE)
        if job.plan.has_threads:
            possible += ["ctrl-c", "second", "third"] + ["thread"] * (at in job.background_calls)
            possible += ["stall", "rival", "prune"] * (call in CHANGES)
        yield from (f"every:{scenario}:{way}:{at}" for way in possible if way in ways and is_wanted(call, path))
    for way, count in (("exchange", job.exchanges), ("callback", len(job.events))):
        yield from (f"every:{scenario}:{way}:{at}" for at in range(count) if way in ways)


def every_file():
    for number, setup in enumerate(TWO_KEPT):
        for place, disk in enumerate(_saved(setup, 3).disks_in_use()):
            for file in range(len(disk.files())):
                yield from (f"single:{number}:{place}:{file}:{how}" for how in range(len(faults.DAMAGES)))


def run_cases(names):
    tally = Tally()
    for name in names:
        Case(name, tally).run()
    return tally
