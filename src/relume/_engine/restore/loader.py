"""One checkpoint into live objects: match, fill, and only then change anything else."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from relume._engine.events import say, warn
from relume._engine.restore.matching import MAX_PROBLEMS, RENAMES, Matcher, RestoreRequest
from relume._engine.restore.reader import CheckpointReader
from relume._format.document import FormatError, digest, dumps
from relume._state import generators, id_copies
from relume._state.decode import Decoder, Problem, ReadAhead
from relume._state.memory import Comparison, finish_device_work
from relume._state.nodes import ABSENT, GLOBALS, UnsupportedError
from relume._state.paths import Patterns, nearest
from relume._state.reducers import Reducers
from relume._state.restore_plan import RestorePlan, resolved
from relume._state.targets import Layout
from relume._state.tracked import Tracked
from relume._state.tree import Labels
from relume._text import some
from relume.errors import MismatchError, _DamageError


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
    around_shards = request.around_shards if len(reader.record.ranks) != group.size else ()
    skip = Patterns([*request.surgery.skip.texts, *request.ignored.texts, *around_shards])
    matcher = Matcher(reader, replace(request, surgery=replace(request.surgery, skip=skip)))
    plan, idle = matcher.match(), matcher.idle_skips(request.surgery.skip.texts)
    reads = plan.targets.reads
    finish_device_work(read.memory for read in reads)
    copies = id_copies.find(plan.vectors, reads)
    strayed = plan.identities.strayed(plan.tracked.objects) if plan.identities else {}
    request.on_touch()
    reader.fill(reads)
    _check_overlaps(reader, plan)
    try:
        for action in (*plan.actions, *plan.last_actions):
            action()
        plan.warnings += id_copies.check(copies)
    except MismatchError as error:
        if matcher.advice:
            raise MismatchError(f"{error}\n{matcher.advice}") from error
        raise
    finish_device_work()
    first = reader.manifests[0].trees.get(GLOBALS) if group.rank == 0 else None
    matched = [text for text, warning in idle.items() if not warning]
    sources, everyones = zip(
        *group.all_gather("applied", [first and digest(dumps(first).encode()), matched]), strict=True
    )
    source = sources[0]
    plan.warnings += [each for text, each in idle.items() if each and not any(text in theirs for theirs in everyones)]
    for action in plan.joint_actions:
        action()
    finish_device_work()
    if plan.identities:
        plan.identities.conclude(lambda path: resolved(plan.values.get(path, ABSENT)), strayed)
    plan.discard()
    if plan.changes is not None:
        plan.changes.conclude(plan.surgery)
        plan.changes.given.in_force.pop(RENAMES, None)  # each start records its own
    if request.is_training and request.sets_global_generators and source:
        if group.rank in reader.manifests:
            saved = reader.manifests[group.rank].trees[GLOBALS]
            plan.warnings += generators.restore_globals(saved, plan.tracked.objects)
        else:
            generators.reseed_globals(source, group.rank)
    lines, warnings = _summary(plan, request)
    request.told += lines
    request.outputs += plan.outputs
    for line in lines if group.rank == 0 else ():
        say(line)
    for warning in dict.fromkeys(plan.warnings + plan.targets.warnings + warnings):
        warn(warning)


def _check_overlaps(reader: CheckpointReader, plan: RestorePlan) -> None:
    """Collective. Live arrays that share memory must have been saved with values that agree."""
    group, overlapping = reader.fetcher.topology.group, plan.targets.overlapping()
    if any(group.all_gather("filled", bool(overlapping))):
        checks = [(path, read._replace(memory=Comparison(read.memory))) for path, read in overlapping]
        reader.fill([read for _, read in checks])
        if clashes := [path for path, read in checks if isinstance(read.memory, Comparison) and read.memory.differs]:
            raise MismatchError(
                f"{', '.join(clashes[:5])} can't hold the saved values: that memory is shared with another "
                "tracked array here, and was not in the checkpoint"
            )
        group.all_gather("compared")


def _summary(plan: RestorePlan, request: RestoreRequest) -> tuple[list[str], list[str]]:
    """The lines and the warnings that say in what the objects now differ from the checkpoint, or from the script."""
    surgery, changes = plan.surgery, plan.changes
    grown, left, dropped = (list(filterfalse(request.ignored.match, each)) for each in plan.outcomes.values())
    loaded = [name for name in plan.tracked.objects if name not in left]
    around_shards = [each for each in left if each in request.around_shards]
    unfit = [each for each in left if request.dispensable.match(each) and not request.surgery.skip.match(each)]
    left, dropped = ([each for each in paths if each not in around_shards + unfit] for paths in (left, dropped))
    parts = {
        "renamed": [f"{old} to {new}" for old, new in surgery.rename.items()],
        "did not rename, since the checkpoint fits as it is": [] if request.is_own else list(surgery.idle),
        "grew": grown,
        "filled only where a Shard lies": around_shards,
        "left as the script made it": left,
        "dropped from the checkpoint": dropped,
    }
    lines = [f"{what}: {some(paths)}" for what, paths in parts.items() if paths]
    lines[:0] = [f"loaded: {some(loaded, 20) or 'nothing'}"] if lines else []
    warnings = [
        f"{path} was to be left as it is, but it is the same array as {other}, which was loaded. Skip that too."
        for path, live in plan.left
        if path not in request.around_shards and (other := plan.targets.claimant(live))
    ][:5]
    if unfit:
        warnings.append(
            f"{some(unfit)} can't be restored, and so stays as the script has it. If the script needs that value, give "
            "the variable one of the same kind before track_all(); if not, name it in ckpt.ignore()."
        )
    if changes is None:
        return lines, warnings
    warnings += filter(None, [changes.doubt()])
    notice, is_warning = changes.notice()
    (warnings if is_warning else lines).extend(filter(None, [notice]))
    warnings += [
        f"{each!r} in settings= matches no plain value. {nearest(each, changes.given.settings)}"
        for each in changes.idle()
    ]
    again = Patterns([each for each in surgery.skip.texts if request.has_origin or changes.was_skipped(each)])
    if request.is_own and (lost := [path for path in dropped if path in left and again.match(path)]):
        warnings.append(
            f"skip= drops this run's own {some(lost)}, as it will at every restart. If that was meant for the first "
            "start alone, take it out now, or use resume(init_from=..., init_only=[...]), which is safe to requeue."
        )
    return lines, warnings


def decode(reader: CheckpointReader, trees: Mapping[str, Any], path: str, rules: Reducers) -> Any:
    """One of the `trees` as a value on its own, with its shards joined."""
    ahead = ReadAhead(Layout(0, 1, len(reader.record.ranks), check_size=reader.check_size), Tracked({}))
    problems: list[Problem] = []
    decoder = Decoder(ahead, rules, problems, Labels(trees.values()), is_strict=False)
    try:
        while (value := decoder.decode(trees[path], path)) is ABSENT and ahead.targets.reads:
            reader.fill(ahead.targets.reads)
            ahead.note_filled()
    except UnsupportedError as error:
        problems.append(Problem(path, str(error)))
    if problems:
        raise MismatchError("\n".join(map(str, problems[:MAX_PROBLEMS])))
    return value
