"""One checkpoint into live objects: match, fill, and only then change anything else."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from relume._engine.events import warn
from relume._engine.restore.reader import CheckpointReader
from relume._format.document import FormatError, digest, dumps
from relume._state import generators
from relume._state.memory import Comparison, finish_device_work
from relume._state.nodes import ABSENT, UnsupportedError
from relume._state.reducers import Reducers
from relume._state.restore_plan import Memo, RestorePlan
from relume._state.targets import Layout
from relume._state.tracked import Tracked
from relume.errors import MismatchError, _DamageError

_MAX_PROBLEMS = 20


@dataclass
class RestoreRequest:
    """What to restore, and how."""

    objects: Mapping[str, Any]
    rules: Reducers = field(default_factory=lambda: Reducers(None))
    skip: Collection[str] = ()
    may_reshard: bool = True
    is_training: bool = True
    """False loads just these objects' values: no generators, no gradients, and no other name is missed."""
    ignores_others: bool = False
    torch_ranks: frozenset[int] = frozenset()
    on_touch: Callable[[], object] = lambda: None
    """Called before any live object changes."""


@contextmanager
def malformed_as_damage() -> Iterator[None]:
    """A manifest that passed its checksum and still makes no sense is damage too."""
    try:
        yield
    except FormatError as error:
        raise _DamageError(f"its manifest is malformed: {error}") from error


def restore(reader: CheckpointReader, request: RestoreRequest) -> None:
    """Collective."""
    group = reader.fetcher.topology.group
    plan = _match(reader, request)
    reads = plan.targets.reads
    finish_device_work(read.memory for read in reads)
    request.on_touch()
    reader.fill(reads)
    overlapping = plan.targets.overlapping()
    if any(group.all_gather("filled", bool(overlapping))):
        checks = [(path, read._replace(memory=Comparison(read.memory))) for path, read in overlapping]
        reader.fill([read for _, read in checks])
        if clashes := [path for path, read in checks if isinstance(read.memory, Comparison) and read.memory.differs]:
            raise MismatchError(
                f"{', '.join(clashes[:5])} can't hold the saved values: that memory is shared with another "
                "tracked array here, and was not in the checkpoint"
            )
        group.all_gather("compared")
    for action in plan.actions:
        action()
    first = reader.manifests[0].trees.get(generators.GLOBALS) if group.rank == 0 else None
    source = group.all_gather("applied", first and digest(dumps(first).encode()))[0]
    for action in plan.joint_actions:
        action()
    finish_device_work()
    if request.is_training and source:
        if group.rank in reader.manifests:
            generators.restore_globals(reader.manifests[group.rank].trees[generators.GLOBALS])
        else:
            generators.reseed_globals(source, group.rank)
    for warning in dict.fromkeys(plan.warnings + plan.targets.warnings):
        warn(warning)


def _match(reader: CheckpointReader, request: RestoreRequest) -> RestorePlan:
    """Bind the objects to this rank's own trees if they fit, and else to those of all saved ranks."""
    group, record = reader.fetcher.topology.group, reader.record
    saved_size = len(record.ranks)
    is_same_size = saved_size == group.size
    if not is_same_size and not request.may_reshard:
        raise MismatchError(
            f"step {record.step} was saved by {saved_size} ranks and this job has {group.size}, which "
            "reshard=False forbids. Run on as many ranks, or allow resharding."
        )
    own = reader.manifests.get(group.rank) if is_same_size else None
    layout = Layout(group.rank, group.size, saved_size, own.held if own else {}, request.may_reshard, reader.check_size)
    try:
        tracked = Tracked(request.objects)
    except UnsupportedError as error:
        raise MismatchError(f"a tracked module {error}") from None
    left_out = {*request.skip, generators.GLOBALS}
    complaint = None
    if own is not None:
        spread = {name for theirs in group.all_gather("spread", own.spread) for name in theirs}
        trees = own.trees | (reader.merged(left_out, group.rank, spread) if spread else {})
        plan = _bind(reader, request, tracked, layout, trees)
        complaint = _complaint(reader, plan, any_rank_may_claim=False)
        if complaint is None:
            return plan
    if own is None or (request.may_reshard and group.size > 1):
        only = request.objects if request.ignores_others else None
        trees = reader.merged(left_out, group.rank if own else None, only, request.rules)
        plan = _bind(reader, request, tracked, layout, trees)
        second = _complaint(reader, plan, any_rank_may_claim=True)
        if second is None:
            return plan
        complaint = complaint or second
    raise MismatchError(
        f"step {record.step} does not fit the tracked objects, and nothing has been changed:\n{complaint}\n"
        "Make them match, or leave whole objects out with skip=[name]."
    )


def _bind(
    reader: CheckpointReader, request: RestoreRequest, tracked: Tracked, layout: Layout, trees: dict[str, Any]
) -> RestorePlan:
    def walk(plan: RestorePlan) -> None:
        plan.torch_ranks = request.torch_ranks
        for name in tracked.objects:
            if name in trees and name not in request.skip:
                plan.bind_tracked(name, trees[name])
            elif name not in request.skip:
                plan.problems.append(f"{name} is not in the checkpoint")
        if not request.ignores_others:
            others = trees.keys() - tracked.objects.keys() - {*request.skip, generators.GLOBALS}
            plan.unclaimed += sorted(others)

    return _settle(
        reader, lambda memo: RestorePlan(tracked, layout, request.rules, memo, is_training=request.is_training), walk
    )


def _settle(
    reader: CheckpointReader, create: Callable[[Memo], RestorePlan], walk: Callable[[RestorePlan], object]
) -> RestorePlan:
    """Bind, read whatever that turns out to depend on, and bind again, until no rank needs more."""
    memo = Memo()
    while True:
        plan = create(memo)
        walk(plan)
        if not any(reader.fetcher.topology.group.all_gather("bound", bool(plan.early.reads or plan.targets.must_redo))):
            return plan
        reader.fill(plan.early.reads)


def _complaint(reader: CheckpointReader, plan: RestorePlan, *, any_rank_may_claim: bool) -> str | None:
    group = reader.fetcher.topology.group
    unclaimed = plan.unclaimed
    if any_rank_may_claim:
        everyone = [set(theirs) for theirs in group.all_gather("unclaimed", unclaimed)]
        unclaimed = [path for path in unclaimed if all(_holds(theirs, path) for theirs in everyone)]
    problems = [*plan.problems, *(f"{path} is in the checkpoint, and not here" for path in unclaimed)]
    reports = group.all_gather("problems", [len(problems), problems[:_MAX_PROBLEMS]])
    ranks: dict[str, list[int]] = {}
    for rank, (_, theirs) in enumerate(reports):
        for problem in theirs:
            ranks.setdefault(problem, []).append(rank)
    lines = [
        f"  - {problem}" + (f" (rank {found[0]})" if len(found) < group.size else "")
        for problem, found in list(ranks.items())[:_MAX_PROBLEMS]
    ]
    if (most := max(count for count, _ in reports)) > len(lines):
        lines.append(f"  - and {most - len(lines)} more")
    return "\n".join(lines) or None


def _holds(paths: set[str], path: str) -> bool:
    """Whether `paths` has `path`, or something that it lies in."""
    while path and path not in paths:
        path = path.rpartition("/")[0]
    return bool(path)


def detach(reader: CheckpointReader, node: Any, path: str, rules: Reducers) -> Any:
    """A saved value on its own, with its shards joined."""
    layout = Layout(0, 1, len(reader.record.ranks), check_size=reader.check_size)
    found = [ABSENT]

    def walk(plan: RestorePlan) -> None:
        try:
            found[0] = plan.detach(node, path)
        except UnsupportedError as error:
            plan.problems.append(f"{path} {error}")
        if plan.problems:
            raise MismatchError("\n".join(plan.problems[:_MAX_PROBLEMS]))

    _settle(reader, lambda memo: RestorePlan(Tracked({}), layout, rules, memo, is_training=False), walk)
    return found[0]
