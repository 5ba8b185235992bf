"""`relume verify` and `relume repair`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from relume._cli.arguments import Archive, Json, Locations, Step, Tag
from relume._cli.output import DATA_LOST, NEEDS_ATTENTION, Output, answering
from relume._cli.places import Place, choose, opened, site_name
from relume._engine.catalog.history import Choice
from relume._engine.cluster.topology import Job
from relume._engine.events import size_text
from relume._engine.repair import offline as repairing
from relume._engine.repair.verify import LOST, REPAIRABLE, SOUND, Audit, Fault, Verdict, fitted, leftovers
from relume._engine.restore.run_reader import Library
from relume._format.record import Record
from relume._format.redundancy import Scheme
from relume._redundancy import schemes
from relume._storage import Folder, is_url
from relume._text import count, some
from relume.errors import UnrecoverableError, _OptionError

_MOST_FAULTS = 10
_EXIT_CODES = {SOUND: 0, REPAIRABLE: NEEDS_ATTENTION, LOST: DATA_LOST}


def verify(
    locations: Locations, step: Step = None, tag: Tag = None, archive: Archive = None, is_json: Json = False
) -> None:
    """Read every block of every copy, and say what to do about any damage.

    Exits 0 if all is sound, 1 if repairable, 2 on wrong usage and 3 if data is lost. Where no machine
    sees all the disks, start it with mpiexec or torchrun, one process a node.
    """
    with answering(is_json) as output, opened(output, locations, archive) as place:
        library, choice = place.look(), _choice(step, tag)
        audit = Audit(library, _records(library, choice, output), is_deep=True, watch=output.watch)
        output.document(_report(output, place, library, audit, choice))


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

    The job must be gone. Exits as verify would afterwards. Where no machine sees all the disks,
    start it with mpiexec or torchrun, one process a node.
    """
    with answering(is_json) as output, opened(output, locations, archive) as place:
        library, choice = place.look(), _choice(step, tag)
        if to is not None:
            _repair_into(output, place, library, to, redundancy, choice)
            return
        if not all(isinstance(each, Folder) for each in place.storages):
            raise _OptionError("files can't be rebuilt in a bucket. Add --to FOLDER, and upload that.")
        with place.writing(is_locked=True) as job:
            library, scheme = place.library(job), _scheme(job, redundancy)
            library.check_fresh()
            if scheme == schemes.NONE and library.catalog.guards:
                raise _OptionError("repair does not take redundancy away. For a copy without it, use --to FOLDER.")
            audit = Audit(library, _records(library, choice, output), is_deep=True, watch=output.watch)
            mended = repairing.repair(library, audit, scheme, place.token, output.watch)
            for verdict in audit.verdicts:
                now = scheme or fitted(job, verdict.scheme)
                if verdict.record in mended:
                    output.line(f"Repaired step {verdict.record.step}; its redundancy is {schemes.describe(now)}.")
            if mended or audit.faults:
                library = place.library(job)
                audit = Audit(library, _records(library, choice, output), is_deep=True, watch=output.watch)
            else:
                output.line("Nothing was changed.")
            report = _report(output, place, library, audit, choice)
            output.document(report | {"repaired": [record.step for record in mended]})


def _choice(step: int | None, tag: str | None) -> Choice | None:
    return None if step is None and tag is None else Choice.of(step, tag)


def _records(library: Library, choice: Choice | None, output: Output) -> list[Record]:
    return list(library.history.records.values()) if choice is None else [choose(library, choice, output)]


def _scheme(job: Job, text: str | None) -> Scheme | None:
    if text is None:
        return None
    nodes = len(set(job.nodes))
    scheme = schemes.parse_scheme(text) or schemes.cheapest(nodes if len(job.sites) > 1 else 1)
    if scheme.width > nodes:
        raise _OptionError(f"{scheme} needs {scheme.width} nodes, and there are {nodes}. Add an empty folder for each.")
    return scheme


def _repair_into(
    output: Output, source: Place, library: Library, to: str, redundancy: str | None, choice: Choice | None
) -> None:
    if is_url(to) or ("{node}" in to and source.group.size == 1):
        raise _OptionError('--to takes one folder; "{node}" may be in it only under a launcher')
    target = Place(source.group, source.machine, output, [to])
    sources = [*source.storages, *filter(None, [source.archive])]
    if os.path.realpath(target.storages[0].location) in (os.path.realpath(each.location) for each in sources):
        raise _OptionError(f"--to {to} is a part of the run itself. To repair in place, leave --to out.")
    audit = Audit(library, _records(library, choice, output), is_deep=True, watch=output.watch)
    whole = [verdict.record for verdict in audit.verdicts if not verdict.loss]
    lost = {f"step {verdict.record.step}": verdict.loss for verdict in audit.verdicts if verdict.loss}
    lost |= {} if choice else library.history.unreadable
    if not whole:
        raise UnrecoverableError(f"no checkpoint can be made whole. {'; '.join(map(str, lost.values()))[:2000]}")
    with target.writing(is_locked=True) as job:
        scheme = _scheme(job, redundancy or "auto")
        if Library(job).history.has_trace:
            raise _OptionError(f"{to} holds checkpoints already. Give --to a new folder.")
        repairing.copy_out(library, whole, job, target.token, output.watch)
        copied = Library(job)
        repairing.repair(copied, Audit(copied, whole, is_deep=False), scheme, target.token, output.watch)
        output.line(f"Wrote step {some([str(record.step) for record in whole], 20)} to {to}.")
        copied = Library(job)
        report = _report(output, target, copied, Audit(copied, whole, is_deep=True, watch=output.watch), None)
    for name, why in lost.items():
        output.line(f"Left behind, since it is lost: {name}: {why}")
        output.exit_code = DATA_LOST
    output.document(report | {"repaired": [record.step for record in whole], "left_behind": lost})


def _faults(job: Job, faults: Sequence[Fault]) -> list[dict[str, Any]]:
    return [
        {"where": None if site is None else site_name(job, site), "file": name, "problem": problem}
        for site, name, problem in faults
    ]


def _describe(library: Library, verdict: Verdict) -> dict[str, Any]:
    record = verdict.record
    return {
        "id": record.id,
        "step": record.step,
        "state": verdict.state,
        "bad": library.history.is_bad(record.id),
        "size_bytes": record.size_bytes,
        "redundancy": str(verdict.scheme),
        "spare_nodes": None if verdict.loss else verdict.spare_nodes,
        "archived": library.archived is not None and record.id in library.archived.records,
        "loss": verdict.loss,
        "faults": _faults(library.job, verdict.faults),
    }


def _report(output: Output, place: Place, library: Library, audit: Audit, choice: Choice | None) -> dict[str, Any]:
    """Print the findings, set the exit code, and return them for `--json`."""
    job, history = library.job, library.history
    rows = [_describe(library, verdict) for verdict in audit.verdicts]
    unreadable = {} if choice else history.unreadable
    # Nothing resumes from a checkpoint that is marked bad, so its damage counts only if it is asked about.
    states = {row["state"] for row in rows if choice or not row["bad"]}
    is_lost = LOST in states or bool(unreadable) or not history.records
    state = LOST if is_lost else REPAIRABLE if REPAIRABLE in states or audit.faults else SOUND
    commands = []
    if REPAIRABLE in states or (audit.faults and history.records):
        in_bucket = not isinstance(place.storages[0], Folder)
        commands.append(f"relume repair {place.arguments}{' --to NEW_FOLDER' if in_bucket else ''}")
    if is_lost and states - {LOST}:
        commands.append(f"relume prune {place.folders} --damaged")
    report = {
        "state": state,
        "checkpoints": rows,
        "unreadable": [{"id": checkpoint, "reason": why} for checkpoint, why in unreadable.items()],
        "faults": _faults(job, audit.faults),
        "leftovers": [
            {"where": site_name(job, site), "file": name, "size_bytes": size_bytes}
            for site, name, size_bytes in leftovers(job, library.catalog)
        ],
        "commands": commands,
    }
    output.exit_code = _EXIT_CODES[state]
    _print_findings(output, report)
    _print_advice(output, place, report)
    return report


def _print_findings(output: Output, report: dict[str, Any]) -> None:
    def print_faults(faults: list[dict[str, Any]]) -> None:
        for fault in faults[:_MOST_FAULTS]:
            output.line(f"  {fault['file']}{' in ' + fault['where'] if fault['where'] else ''}: {fault['problem']}")
        if len(faults) > _MOST_FAULTS:
            output.line(f"  and {len(faults) - _MOST_FAULTS} more; --json lists them all")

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


def _print_advice(output: Output, place: Place, report: dict[str, Any]) -> None:
    if stray := report["leftovers"]:
        output.line(
            f"Harmless: {count(len(stray), 'file')} ({size_text(sum(each['size_bytes'] for each in stray))}) left by "
            f"unfinished saves or deletions. With the job gone, this removes them: relume prune {place.folders}"
        )
    usable = [row["step"] for row in report["checkpoints"] if row["state"] != LOST and not row["bad"]]
    if report["state"] == LOST:
        output.line(f"Data is lost. {f'Step {usable[-1]} can' if usable else 'None of these can'} be restored.")
        output.line(
            "If the run has other nodes or an archive, name them too: every folder, a {node} pattern, or --archive."
        )
    else:
        output.line("No damage." if report["state"] == SOUND else "No data is lost.")
    launcher = ", under the same launcher" if place.group.size > 1 else ""
    for command in report["commands"]:
        purpose = "To mend it" if command.startswith("relume repair") else "To remove what is lost for good"
        output.line(f"{purpose}{launcher}: {command}")
