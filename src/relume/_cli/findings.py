"""What `relume verify` and `relume repair` say of the checkpoints that they have read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relume._cli.output import DATA_LOST, NEEDS_ATTENTION, Output
from relume._cli.places import NAME_THE_REST, RunLocation, describe_leftovers, is_archived, volume_name
from relume._engine.catalog.history import Choice
from relume._engine.cluster.topology import Topology
from relume._engine.events import size_text
from relume._engine.repair.verify import LOST, REPAIRABLE, SOUND, Fault, Verdict, Verifier, leftovers
from relume._engine.restore.run_reader import RunReader
from relume._storage import Folder
from relume._text import count

_MAX_FAULTS = 10
_EXIT_CODES = {SOUND: 0, REPAIRABLE: NEEDS_ATTENTION, LOST: DATA_LOST}


def _faults(topology: Topology, faults: Sequence[Fault]) -> list[dict[str, Any]]:
    return [
        {"where": None if volume is None else volume_name(topology, volume), "file": name, "problem": problem}
        for volume, name, problem in faults
    ]


def _describe(run_reader: RunReader, verdict: Verdict) -> dict[str, Any]:
    record = verdict.record
    return {
        "id": record.id,
        "step": record.step,
        "state": verdict.state,
        "bad": run_reader.history.is_bad(record.id),
        "size_bytes": record.size_bytes,
        "redundancy": str(verdict.scheme),
        "spare_nodes": None if verdict.loss else verdict.spare_nodes,
        "archived": is_archived(run_reader, record),
        "loss": verdict.loss,
        "faults": _faults(run_reader.topology, verdict.faults),
    }


def report_findings(
    output: Output, place: RunLocation, run_reader: RunReader, verifier: Verifier, choice: Choice | None
) -> dict[str, Any]:
    """Print the findings, set the exit code, and return them for `--json`."""
    topology, history = run_reader.topology, run_reader.history
    rows = [_describe(run_reader, verdict) for verdict in verifier.verdicts]
    unreadable = {} if choice else verifier.unreadable
    # Nothing resumes from a checkpoint that is marked bad, so its damage counts only if it is asked about.
    states = {row["state"] for row in rows if choice or not row["bad"]}
    is_lost = LOST in states or bool(unreadable) or not history.records
    state = LOST if is_lost else REPAIRABLE if REPAIRABLE in states or verifier.faults else SOUND
    commands = []
    if REPAIRABLE in states or (verifier.faults and history.records):
        in_bucket = not isinstance(place.storages[0], Folder)
        commands.append(f"relume repair {place.arguments}{' --to NEW_FOLDER' if in_bucket else ''}")
    if is_lost and states - {LOST}:
        commands.append(f"relume prune {place.folders} --damaged")
    report = {
        "state": state,
        "checkpoints": rows,
        "unreadable": [{"id": checkpoint, "reason": why} for checkpoint, why in unreadable.items()],
        "faults": _faults(topology, verifier.faults),
        "leftovers": describe_leftovers(topology, leftovers(topology, run_reader.catalog)),
        "commands": commands,
    }
    output.exit_code = _EXIT_CODES[state]
    _print_findings(output, report)
    _print_advice(output, place, report)
    return report


def _print_findings(output: Output, report: dict[str, Any]) -> None:
    def print_faults(faults: list[dict[str, Any]]) -> None:
        for fault in faults[:_MAX_FAULTS]:
            output.line(f"  {fault['file']}{' in ' + fault['where'] if fault['where'] else ''}: {fault['problem']}")
        if len(faults) > _MAX_FAULTS:
            output.line(f"  and {len(faults) - _MAX_FAULTS} more; --json lists them all")

    output.table(
        ["step", "state", "size", "redundancy", "more nodes that may be lost", ""],
        (
            [
                *(row[key] for key in ("step", "state")),
                size_text(row["size_bytes"]),
                *(row[key] for key in ("redundancy", "spare_nodes")),
                ", ".join(text for key, text in (("archived", "in the archive"), ("bad", "marked bad")) if row[key]),
            ]
            for row in report["checkpoints"]
        ),
    )
    for row in report["checkpoints"]:
        if row["state"] != SOUND:
            output.line(f"Step {row['step']} is {row['state']}: {row['loss'] or ''}".rstrip())
            print_faults(row["faults"])
    for each in report["unreadable"]:
        output.line(f"Checkpoint {each['id']} is lost: {each['reason']}")
    if report["faults"]:
        output.line("The notes of tags and marks are damaged:")
        print_faults(report["faults"])


def _print_advice(output: Output, place: RunLocation, report: dict[str, Any]) -> None:
    if stray := report["leftovers"]:
        output.line(
            f"Harmless: {count(len(stray), 'file')} ({size_text(sum(each['size_bytes'] for each in stray))}) left by "
            f"unfinished saves or deletions. With the job gone, this removes them: relume prune {place.folders}"
        )
    usable = [row["step"] for row in report["checkpoints"] if row["state"] != LOST and not row["bad"]]
    if report["state"] == LOST:
        output.line(f"Data is lost. {f'Step {usable[-1]} can' if usable else 'None of these can'} be restored.")
        output.line(NAME_THE_REST)
    else:
        output.line("No damage." if report["state"] == SOUND else "No data is lost, and the job can resume as it is.")
    launcher = ", under the same launcher" if place.group.size > 1 else ""
    for command in report["commands"]:
        purpose = "To mend it" if command.startswith("relume repair") else "To remove what is lost for good"
        output.line(f"{purpose}{launcher}: {command}")
