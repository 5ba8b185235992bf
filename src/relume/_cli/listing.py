"""`relume ls`."""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import takewhile
from typing import Any

from relume._cli.arguments import Archive, Json, Locations
from relume._cli.output import Output, answering
from relume._cli.places import NAME_THE_REST, describe_verdict, opened, volume_name
from relume._engine.catalog.scan import logged_saves
from relume._engine.cluster.topology import Topology
from relume._engine.events import size_text
from relume._engine.repair.verify import LOST, SOUND, Verdict, Verifier
from relume._engine.restore.run_reader import RunReader
from relume._format.record import Record
from relume._text import some

_TIMES = ("stall_s", "commit_s")


def ls(locations: Locations, archive: Archive = None, is_json: Json = False) -> None:
    """List a run's checkpoints, and the one that resume() would take.

    It looks at which files are there. To read them, use verify.
    """
    with answering(is_json) as output, opened(output, locations, archive) as place:
        run_reader, verifier = place.check(lambda run: Verifier(run, [*run.history.records.values()], is_deep=False))
        history, times, verdicts = run_reader.history, _save_times(run_reader.topology), verifier.verdicts
        best = history.best()
        rows = [
            _describe(run_reader, each, best) | times.get(each.record.id, dict.fromkeys(_TIMES)) for each in verdicts
        ]
        tried = {each.id for each in history.newest_first()}
        usable = (row for row in reversed(rows) if row["state"] != LOST and row["id"] in tried)
        chosen = next(usable, None)
        for doubt in history.doubts:
            output.warn(doubt)
        lost = [{"id": checkpoint, "reason": why} for checkpoint, why in verifier.unreadable.items()]
        resume = chosen and {"id": chosen["id"], "step": chosen["step"]}
        output.document({"run": history.run, "resume": resume, "checkpoints": rows, "unreadable": lost})
        _print(output, rows, chosen, place.runtime.now())
        for each in lost:
            output.line(f"Checkpoint {each['id']} is lost: {each['reason']}.")
        otherwise = "start afresh" if history.starts_over else "raise: none is usable"
        output.line(f"resume() would take step {chosen['step']}." if chosen else f"resume() would {otherwise}.")
        if lost or any(row["state"] != SOUND for row in rows):
            output.line(f"Files are missing or damaged. For details: relume verify {place.arguments}")
        if chosen is None and any(row["state"] == LOST for row in rows):
            output.line(NAME_THE_REST)


def _save_times(topology: Topology) -> dict[str, dict[str, Any]]:
    """From the event log, which is neither synced nor checksummed."""
    times = {}
    for event in (event for storage in topology.managed.values() for event in logged_saves(storage)):
        with suppress(ValueError, TypeError, KeyError, OverflowError):
            times[event["checkpoint"]] = {key: float(event[key]) for key in _TIMES}
    return {key: each for theirs in topology.group.all_gather("times", times) for key, each in theirs.items()}


def _describe(run_reader: RunReader, verdict: Verdict, best: Record | None) -> dict[str, Any]:
    record, history = verdict.record, run_reader.history
    copies: dict[str, list[str]] = {}
    for file in record.files:
        for copy in run_reader.catalog.inventory.get(file.name, ()):
            copies.setdefault(volume_name(run_reader.topology, copy.volume), []).append(copy.name)
    return describe_verdict(run_reader, verdict) | {
        "created": record.created,
        "ranks": len(record.ranks),
        "metrics": record.metrics,
        "tags": sorted({*history.tags_of(record.id), *(["best"] if record is best else [])}),
        "milestone": record.milestone,
        "base": record.base,
        "partial": record.partial,
        "abandoned": history.notes.is_abandoned(record.id),
        "mark": history.notes.mark(record.id),
        "copies": dict(sorted(copies.items())),
    }


def _age(seconds: float) -> str:
    for unit, length_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds // length_s:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _print(output: Output, rows: list[dict[str, Any]], chosen: dict[str, Any] | None, now: float) -> None:
    # The nodes' folders differ in one part of their paths, so that part is enough.
    parts = [place.split(os.sep) for place in {place for row in rows for place in row["copies"]}]
    columns = zip(*(each[:-1] for each in parts), strict=False)
    shared = len([*takewhile(lambda column: len(set(column)) == 1, columns)])

    def cells(row: dict[str, Any]) -> list[object]:
        metrics = (f"{key}={f'{each:.4g}' if type(each) is float else each}" for key, each in row["metrics"].items())
        places = [os.sep.join(place.split(os.sep)[shared:]) for place in row["copies"]]
        files = {SOUND: "complete", LOST: "lost"}.get(row["state"], "incomplete")
        return [
            "*" if row is chosen else "",
            row["step"],
            _age(now - row["created"]),
            size_text(row["size_bytes"]),
            row["ranks"],
            row["redundancy"],
            files + ("" if row["mark"] == SOUND else f", marked {row['mark']}"),
            " + ".join(filter(None, [some(places, 4), "archive" if row["archived"] else ""])),
            *(None if row[key] is None else f"{row[key]:.3f} s" for key in _TIMES),
            ", ".join(
                [*row["tags"], *(f"({key})" for key in ("milestone", "base", "partial", "abandoned") if row[key])]
            ),
            " ".join(metrics),
        ]

    headings = "", "step", "age", "size", "ranks", "redundancy", "files", "where", "stall", "save", "tags", "metrics"
    output.table(headings, map(cells, rows))
