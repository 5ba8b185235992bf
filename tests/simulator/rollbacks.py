"""A guarded job that is killed at any one operation of its rollbacks, and then started until it has finished.

python -m tests.simulator.rollbacks runs every case.
"""

import math
from dataclasses import replace
from random import Random

import numpy as np

from relume._group import Solo
from tests.simulator import plans
from tests.simulator.job import Job
from tests.simulator.miniature import miniature
from tests.simulator.network import SimulatedGroup
from tests.simulator.plans import TIMEOUT_S, Plan, Setup
from tests.simulator.program import _Checkpointer
from tests.simulator.runtime import SimulatedRuntime
from tests.simulator.world import World

STEPS, POISONED = 10, 6
SETUPS = {
    "alone": Setup(keep=1),
    "parity": Setup(3, redundancy="xor:3", keep=1),
    "archive": Setup(2, is_shared=True, has_archive=True),
}
FAULTS = (plans.KILL, plans.POWER_CUT, plans.RANK_DEATH)
MOMENTS = ("create", "rename", "unlink", "sync folder")
STORIES = {"glitch": [*range(1, 11)], "data": [1, 2, 3, 4, 5, 9, 10, 11, 12, 13]}
"""The batches that a run must end up with. Batch 6 shows only in the next step, so two skips take three batches."""


class Batches:
    """The numbers from 1, with as much of a loader as the guard needs."""

    def __init__(self):
        self.offset, self._skipped = 0, ()

    def take(self):
        self.offset += 1
        return self.take() if any(a < self.offset <= b for (_, a), (_, b) in self._skipped) else self.offset

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]

    def _relume_place(self):
        return 0, self.offset

    def _relume_skip(self, stretches, substitutes):
        self._skipped = stretches

    def _relume_samples(self, start, end):
        return [*range(start[1] + 1, end[1] + 1)]


class GuardedJob(Job):
    """Batch 6 poisons the last rank's state after a finite loss, so the checkpoint of step 6 is poisoned too."""

    def __init__(self, world, plan, story, glitches):
        super().__init__(world, plan)
        self.story, self.glitches = story, glitches
        self.resumed, self.results, self.first_hit = [], {}, None

    def _main(self, rank):
        try:
            self._train(rank)
        except Exception as error:
            self.errors[rank] = error
        self.processes[rank].exit()

    def _train(self, rank):
        taken, batches = np.zeros(STEPS), Batches()
        with _Checkpointer(
            SimulatedRuntime(self, rank),
            self.folder(rank, self.disks[rank]),
            every=2,
            guard="loss",
            keep=self.setup.keep,
            redundancy=self.setup.redundancy,
            archive=self.archive and self.folder(rank, self.archive),
            group=SimulatedGroup(self.network, rank) if len(self.nodes) > 1 else Solo(),
            timeout=TIMEOUT_S,
            node=self.nodes[rank],
            on_event=self.on_event,
        ) as ckpt:
            ckpt.track(taken=taken, data=batches)
            ckpt.resume()
            self.resumed.append(taken.sum())
            for step in ckpt.steps(STEPS):
                ckpt.report(loss=1 + 0 * taken.sum())
                taken[step - 1] = batches.take()
                is_hit = taken[step - 1] == POISONED and rank == len(self.nodes) - 1
                if is_hit and (self.story == "data" or (self.glitches and self.glitches.pop())):
                    taken[step - 1], self.first_hit = math.nan, self.first_hit or len(self.calls)
        self.results[rank] = taken.tolist()


def first_job(setup, story, plan):
    world, glitches = World(SETUPS[setup]), [True]
    return world, glitches, GuardedJob(world, plan, story, glitches).run()


def cases():
    for setup in SETUPS:
        for story in STORIES:
            for has_threads in (False, True):
                plan = Plan(seed=1, has_threads=has_threads)
                job = first_job(setup, story, plan)[2]
                # Between two changes of the disks, every moment is the same to a restart.
                moments = [at for at, (call, _) in enumerate(job.calls) if call in MOMENTS and at >= job.first_hit]
                for fault in FAULTS[: 2 + (len(job.nodes) > 1)]:
                    yield from ((setup, story, replace(plan, fault=fault, at=at)) for at in moments)


def check(setup, story, plan):
    world, glitches, killed = first_job(setup, story, plan)
    if plan.fault == plans.POWER_CUT:
        for disk in world.disks_in_use():
            disk.cut_power(Random(plan.at), 0.5)
    rollbacks = [each for each in killed.events if each["event"] == "rollback"]
    if setup == "parity" and plan.fault == plans.KILL and rollbacks:
        del world.disks[f"node{plan.at % 3}"]
    events, resumed = [*killed.events], []
    for seed in (2, 3):  # a rollback to before the job's own resume takes one more restart
        world.jobs += 1
        job = GuardedJob(world, Plan(seed=seed, has_threads=plan.has_threads), story, glitches).run()
        events, resumed = events + job.events, resumed + job.resumed
        if not all("start the job again" in str(error) for error in job.errors):
            break
    assert job.errors == [None] * len(job.nodes), job.errors
    assert job.results == dict.fromkeys(range(len(job.nodes)), STORIES[story]), job.results
    # A restart repeats no skip, and needs at most one more replay, to see the batches that it has to skip.
    kinds = [each["event"] for each in events]
    assert kinds.count("skip") <= 2 and kinds.count("rollback") <= (4 if story == "data" else 1), kinds
    if len(rollbacks) == (3 if story == "data" else 1):  # what a rollback has condemned is never resumed
        assert all(map(math.isfinite, resumed))
    # What is left of a rotation that was cut short goes with the next save.
    most = 4 if any(each["event"] == "save" for each in job.events) else 5
    for disk in world.disks_in_use():
        assert sum(name.startswith("commits/") for name in disk.files()) <= most


if __name__ == "__main__":
    with miniature():
        all_cases, failures = list(cases()), 0
        for case in all_cases:
            try:
                check(*case)
            except AssertionError as error:
                failures += 1
                print("violation:", case, error, flush=True)
    print(f"{len(all_cases)} cases, {failures} violations")
    raise SystemExit(bool(failures))
