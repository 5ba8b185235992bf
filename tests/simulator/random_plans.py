"""The worlds and jobs that random histories are made of."""

from dataclasses import replace

from tests.simulator import plans
from tests.simulator.commands import OUTSIDE_TAG
from tests.simulator.plans import Plan, Setup

REACTIONS = ("save", "save", "close", "raise")
LOCK_FAULTS = (plans.REMOVED_LOCK, plans.GRANTING_LOCKS, plans.LOCAL_LOCKS)
# Nodes, ranks on each, redundancy, and how often. Small worlds are cheap, and have most of the protocol.
_LAYOUTS = {
    (1, 1, "auto"): 130,
    (1, 2, "auto"): 4,
    (2, 1, "none"): 3,
    (2, 1, "auto"): 16,
    (3, 1, "auto"): 4,
    (3, 1, "partner:2"): 1,
    (3, 1, "partner:3"): 0.5,
    (2, 2, "partner:2"): 1,
    (4, 1, "xor:3"): 0.5,
    (4, 1, "rs:2+2"): 0.7,
    (5, 1, "rs:3+2"): 0.15,
    (3, 2, "xor:3"): 0.15,
    (6, 1, "partner:2+xor:3"): 0.15,
}
_FAULTS = {
    None: 6,
    plans.KILL: 2,
    plans.POWER_CUT: 2,
    plans.FULL_DISK: 1,
    plans.NO_ROOM: 1,
    plans.IO_ERROR: 2,
    plans.RANK_DEATH: 1.5,
    plans.EXCHANGE_DEATH: 1.5,
    plans.STALL: 2,
    plans.CTRL_C: 1.5,
    plans.SECOND_CTRL_C: 2,
    plans.THREAD_EXIT: 1,
    plans.CALLBACK_EXIT: 0.5,
}
_INTRUDERS = (plans.SECOND_JOB, plans.SECOND_JOB, plans.SECOND_JOB, plans.PRUNE, plans.PRUNE, plans.TAG, plans.MARK)


def _pick(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


def random_setup(random):
    nodes, ranks_per_node, redundancy = _pick(random, _LAYOUTS)
    return Setup(
        nodes,
        ranks_per_node,
        redundancy,
        keep=random.choice((1, 2, 2)),
        is_shared=nodes > 1 and random.random() < 0.2,
        has_archive=random.random() < 0.25,
        has_frozen=random.random() < 0.25,
        has_replica=random.random() < 0.2,
        has_tag=random.random() < 0.2,
        has_best=random.random() < 0.3,
        keep_every=7 if random.random() < 0.15 else None,
    )


def random_plan(random, world, *, is_disturbed, more_saves=0):
    """`is_disturbed`: something has happened to the disks or the nodes since the last job."""
    plan = _program(random, world)
    plan = replace(plan, saves=plan.saves + more_saves)
    size, fault = len(world.placement), _pick(random, _FAULTS)
    if size == 1 and fault in (plans.RANK_DEATH, plans.EXCHANGE_DEATH):
        fault = random.choice((plans.KILL, plans.POWER_CUT))
    can_lag = world.setup.is_shared and len(set(world.placement)) > 1
    lagging_rank = random.randrange(size) if can_lag and random.random() < 0.4 else None
    if lagging_rank is not None and fault == plans.IO_ERROR:
        fault = None
    calls = size * (65 + 50 * plan.saves) * (2 if world.archive else 1) * (1.4 if size > 1 else 1)
    counts = {plans.EXCHANGE_DEATH: size * (35 + 15 * plan.saves), plans.CALLBACK_EXIT: 1 + plan.saves}
    plan = replace(
        plan,
        fault=fault,
        at=int(random.random() * counts.get(fault, calls)),
        burst=random.choice((1, 1, 3, 6)),
        is_short=random.random() < 0.03,
        is_late=random.random() < 0.5,
        room_bytes=random.choice((0, 0, 300, 1500)),
        lagging_rank=lagging_rank,
    )
    if lagging_rank is not None or not world.is_unharmed:
        return plan
    if fault in (None, plans.STALL) and random.random() < 0.55:
        locks = random.choice((None, *LOCK_FAULTS))
        return replace(plan, intruder=random.choice(_INTRUDERS), intruder_saves=random.randrange(3), locks=locks)
    # Only the event log can give some stale listings away, so it must be readable.
    if world.earlier and not is_disturbed and fault != plans.IO_ERROR and random.random() < 0.5:
        return replace(plan, is_stale=True)
    return replace(plan, hides_record=random.random() < 0.1)


def _program(random, world):
    setup, steps = world.setup, sorted(world.checkpoints)
    tags = ["kept"] * setup.has_tag + ["best"] * setup.has_best + [OUTSIDE_TAG] * bool(world.tagged_outside)
    targets = [("step", step) for step in steps[-3:]] + [("tag", tag) for tag in tags]
    calls = ("wait", "save", "save", "steps") + ("step",) * 3 * bool(setup.has_best or setup.keep_every)
    return Plan(
        saves=random.choice((0, 0, 1, 1, 1, 2, 2, 3)),
        seed=random.getrandbits(32),
        has_threads=random.random() < 0.75,
        pool_size=random.choice((0, 0, 2)),
        step_s=random.choice((0, 0, 0.02, 0.3)),
        archive_call_s=random.choice((0, 0, 0.01)) if world.archive else 0,
        calls=tuple(random.choices(calls, k=3)),
        rollback=random.choice(targets) if steps and random.random() < 0.12 else (),
        marks=random.choice(("first", "last")) if len(steps) > 1 and random.random() < 0.06 else None,
        reaction=random.choice(REACTIONS),
    )
