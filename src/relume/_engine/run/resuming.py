"""Which checkpoint a resume tries, what it takes from it, and what it says of the outcome."""

from __future__ import annotations

import dataclasses
from bisect import bisect_right
from itertools import takewhile

from relume._engine.catalog.history import Choice, History
from relume._engine.events import Reporter, size_text
from relume._engine.restore.matching import RestoreRequest
from relume._engine.restore.run_reader import Found, RunReader
from relume._format.record import Ranges, Record
from relume._state.paths import Patterns


def candidates(
    source: RunReader, request: RestoreRequest, choice: Choice, best: str | None, reporter: Reporter
) -> list[Record]:
    """What to try, in order. The state in which a loop was left can start another run, but not continue one."""
    line, left = source.candidates(choice, best), source.history.newest()
    if choice.text or left is None or not left.partial:
        return line
    if not request.is_training:
        return [left, *line]
    if not line and not request.is_own:
        reporter.warn(f"init_from has only the state in which a loop was left, so step {left.step} may be half done")
        return [left]
    reporter.say(
        "passing over the state in which a loop was left, as it may hold half a step; "
        f"resume(step={left.step}) takes it"
    )
    return line


def since_rollback(history: History, choice: Choice) -> list[Record]:
    """A rollback that is asked for again, by a requeued script, goes on from its own saves."""
    return [*takewhile(lambda each: each.rollback == choice.text, history.newest_first())] if choice.text else []


def announce(
    found: Found,
    source: RunReader,
    reporter: Reporter,
    start_s: float,
    is_continued: bool = True,
    rollback: str | None = None,
) -> Found:
    """Collective. Report a restore, and return `found` with the damage that any rank has met.

    `rollback` is one that an earlier job has made, and that this job has asked for again.
    """
    fetcher, record, topology = found.reader.fetcher, found.reader.record, source.topology
    took_s = topology.runtime.monotonic() - start_s
    everyone = topology.group.all_gather("sources", [sorted(fetcher.sources), sorted(fetcher.damaged)])
    places = "+".join(sorted({each for sources, _ in everyone for each in sources}))
    if source.archive_failure:
        reporter.warn(f"going on without the archive, which may hold a newer checkpoint: {source.archive_failure}")
    details = [f"{size_text(record.size_bytes)}, {took_s:.2f} s, source: {places}"]
    if len(record.ranks) != topology.group.size:
        details.append(f"resharded from {len(record.ranks)} ranks to {topology.group.size}")
    if found.passed_over:
        reasons = "; ".join(found.passed_over.values())
        reporter.warn(f"fell back to step {record.step} past damaged checkpoints, which are left in place: {reasons}")
        details.append(f"passed over {len(found.passed_over)} damaged")
    if rollback:
        details.append(f"going on from the saves made since the rollback to {rollback}")
    doing = "resumed" if is_continued else "starting at step 0 with parts of"
    text = f"{doing} step {record.step} from {topology.location} ({'; '.join(details)})"
    reporter.moved("restore", text, record, record.size_bytes, stall_s=took_s, source=places)
    return found._replace(damaged={(volume, name) for _, damaged in everyone for volume, name in damaged})


def narrowed(request: RestoreRequest, *, is_own: bool, has_origin: bool) -> RestoreRequest:
    """`init_only`, and the `skip` that comes with it, are for the other run's checkpoint alone."""
    request, surgery = dataclasses.replace(request, is_own=is_own, has_origin=has_origin), request.surgery
    if surgery.only and is_own:
        return dataclasses.replace(request, surgery=dataclasses.replace(surgery, only=Patterns(), skip=Patterns()))
    return dataclasses.replace(request, is_training=False, given=None) if surgery.only else request


def abandoned(run_reader: RunReader, target: Record | None) -> Ranges:
    """The checkpoints that the next commit leaves off its line: after a rollback to `target`, all since that too."""
    history = run_reader.history
    known = sorted({*history.records, *history.unreadable})
    ranges = history.notes.abandoned[1] if target is None else (*target.abandoned, (target.id, known[-1]))
    return tuple(
        (after, last)
        for after, last in ranges
        if bisect_right(known, after) < bisect_right(known, last) or (run_reader.archive_failure and after < last)
    )
