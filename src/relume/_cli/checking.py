"""`relume verify` and `relume repair`, and what they say of the checkpoints that they have read."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from relume._cli.arguments import Archive, Json, Locations, Step, Tag
from relume._cli.output import DATA_LOST, NEEDS_ATTENTION, Output, answering
from relume._cli.places import (
    NAME_THE_REST,
    RunLocation,
    choose,
    describe_leftovers,
    describe_verdict,
    opened,
    volume_name,
)
from relume._engine.catalog.history import Choice
from relume._engine.cluster.topology import Topology
from relume._engine.events import size_text
from relume._engine.repair import copying, offline
from relume._engine.repair.verify import LOST, REPAIRABLE, SOUND, Fault, Verdict, Verifier, fitted, leftovers
from relume._engine.restore.run_reader import RunReader
from relume._format.redundancy import Scheme
from relume._redundancy import schemes
from relume._storage import Folder, is_url
from relume._text import count, some
from relume.errors import UnrecoverableError, _OptionError

_MAX_FAULTS = 10
_EXIT_CODES = {SOUND: 0, REPAIRABLE: NEEDS_ATTENTION, LOST: DATA_LOST}


def verify(
    locations: Locations, step: Step = None, tag: Tag = None, archive: Archive = None, is_json: Json = False
) -> None:
    """Read every block of every copy, and say what to do about any damage.

    Exits 0 if all is sound, 1 if repairable, 2 on wrong usage and 3 if data is lost. Where no node
    sees all the disks, start it with mpiexec or torchrun, one process a node.
    """
    with answering(is_json) as output, opened(output, locations, archive) as place:
        choice = _choice(step, tag)
        run_reader, verifier = place.check(lambda run: _read_all(run, choice, output))
        output.document(_report_findings(output, place, run_reader, verifier, choice))


def repair(
    locations: Locations,
    to: Annotated[
        str | None, typer.Option("--to", metavar="FOLDER", help="Write whole copies there, and change nothing here.")
    ] = None,
    redundancy: Annotated[
        str | None, typer.Option("--redundancy", metavar="SCHEME", help='Protect with this, such as "xor:4".')
    ] = None,
    step: Step = None,
    tag: Tag = None,
    archive: Archive = None,
    is_json: Json = False,
) -> None:
    """Rebuild missing and damaged files from redundancy or the archive, then verify.

    The job must be gone. Exits as verify would afterwards. Where no node sees all the disks,
    start it with mpiexec or torchrun, one process a node.
    """
    with answering(is_json) as output, opened(output, locations, archive) as place:
        run_reader, choice = place.look(), _choice(step, tag)
        if to is not None:
            _repair_into(output, place, run_reader, to, redundancy, choice)
            return
        if not all(isinstance(each, Folder) for each in place.storages):
            raise _OptionError(
                f"files can't be rebuilt in a bucket, and {place.folders} is one. Add --to FOLDER, and upload that."
            )
        with place.writing(is_locked=True) as topology:
            run_reader, scheme = place.run_reader(topology), _scheme(topology, redundancy)
            run_reader.check_fresh()
            if scheme == schemes.NONE and run_reader.catalog.maps:
                raise _OptionError("repair does not take redundancy away. For a copy without it, use --to FOLDER.")
            verifier = _read_all(run_reader, choice, output)
            repaired = offline.repair(run_reader, verifier, scheme, place.token, output.watch)
            for verdict in verifier.verdicts:
                now = scheme or fitted(topology, verdict.scheme)
                if verdict.record in repaired:
                    output.line(f"Repaired step {verdict.record.step}; its redundancy is {schemes.describe(now)}.")
            if repaired or verifier.faults:
                run_reader = place.run_reader(topology)
                verifier = _read_all(run_reader, choice, output)
            else:
                output.line("Nothing was changed.")
            report = _report_findings(output, place, run_reader, verifier, choice)
            output.document(report | {"repaired": [record.step for record in repaired]})


def _choice(step: int | None, tag: str | None) -> Choice | None:
    return None if step is None and tag is None else Choice.of(step, tag)


def _read_all(run_reader: RunReader, choice: Choice | None, output: Output) -> Verifier:
    """Read every block of the chosen checkpoint, or with no choice, of all."""
    records = list(run_reader.history.records.values()) if choice is None else [choose(run_reader, choice, output)]
    return Verifier(run_reader, records, is_deep=True, watch=output.watch)


def _scheme(topology: Topology, text: str | None) -> Scheme | None:
    if text is None:
        return None
    nodes = len(set(topology.nodes))
    scheme = schemes.parse_scheme(text) or schemes.cheapest(nodes if len(topology.volumes) > 1 else 1)
    if scheme.width > nodes:
        raise _OptionError(f"{scheme} needs {scheme.width} nodes, and there are {nodes}. Add an empty folder for each.")
    return scheme


def _repair_into(
    output: Output, source: RunLocation, run_reader: RunReader, to: str, redundancy: str | None, choice: Choice | None
) -> None:
    if is_url(to) or ("{node}" in to and source.group.size == 1):
        raise _OptionError(
            f"--to takes one folder, not {to}. For a URL or for {{node}} without a launcher, use `relume copy`."
        )
    target = RunLocation(source.group, source.runtime, output, [to])
    sources = [*source.storages, *filter(None, [source.archive])]
    if os.path.realpath(target.storages[0].location) in (os.path.realpath(each.location) for each in sources):
        raise _OptionError(f"--to {to} is a part of the run itself. To repair in place, leave --to out.")
    verifier = _read_all(run_reader, choice, output)
    whole = [verdict.record for verdict in verifier.verdicts if not verdict.loss]
    lost = {f"step {verdict.record.step}": verdict.loss for verdict in verifier.verdicts if verdict.loss}
    lost |= {} if choice else run_reader.history.unreadable
    if not whole:
        reasons = "; ".join(map(str, lost.values()))[:2000]
        raise UnrecoverableError(
            f"no checkpoint can be made whole from {source.folders}. If the run has other nodes or an archive, name "
            f"them too. {reasons}"
        )
    with target.writing(is_locked=True) as topology:
        scheme = _scheme(topology, redundancy or "auto")
        if (there := RunReader(topology)).history.has_trace:
            raise _OptionError(f"{to} holds checkpoints already. Give --to a new folder.")
        copying.check_same_line(run_reader, whole, there)
        copying.copy(run_reader, whole, there, target.token, output.watch)
        copied = RunReader(topology)
        offline.repair(copied, Verifier(copied, whole, is_deep=False), scheme, target.token, output.watch)
        output.line(f"Wrote step {some([str(record.step) for record in whole], 20)} to {to}.")
        copied = RunReader(topology)
        report = _report_findings(
            output, target, copied, Verifier(copied, whole, is_deep=True, watch=output.watch), None
        )
    for name, why in lost.items():
        output.line(f"Left behind, since it is lost: {name}: {why}")
        output.exit_code = DATA_LOST
    output.document(report | {"repaired": [record.step for record in whole], "left_behind": lost})


def _faults(topology: Topology, faults: Sequence[Fault]) -> list[dict[str, Any]]:
    return [
        {"where": None if volume is None else volume_name(topology, volume), "file": name, "problem": problem}
        for volume, name, problem in faults
    ]


def _describe(run_reader: RunReader, verdict: Verdict) -> dict[str, Any]:
    return describe_verdict(run_reader, verdict) | {
        "spare_nodes": None if verdict.loss else verdict.spare_nodes,
        "loss": verdict.loss,
        "faults": _faults(run_reader.topology, verdict.faults),
    }


def _report_findings(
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
