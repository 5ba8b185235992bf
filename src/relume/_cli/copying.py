"""`relume copy`."""

from __future__ import annotations

import os
from typing import Annotated

from typer import Argument, Option

from relume._cli.arguments import Archive, Json, Locations, Step, Tag
from relume._cli.output import DATA_LOST, Output, answering
from relume._cli.places import RunLocation, choose, is_foreign, opened
from relume._engine.catalog.history import Choice
from relume._engine.cluster.topology import Topology
from relume._engine.events import size_text
from relume._engine.repair import copying, offline
from relume._engine.repair.verify import SOUND, Verifier
from relume._engine.restore.holding import open_files
from relume._engine.restore.run_reader import RunReader
from relume._format.record import Record
from relume._redundancy import schemes
from relume._storage import Folder, is_url, open_storage, open_storages
from relume._text import some
from relume.errors import CheckpointError, UnrecoverableError, _DamageError, _OptionError


def copy(
    locations: Locations,
    destination: Annotated[str, Argument(metavar="DESTINATION", help="A folder, a pattern with {node}, or a URL.")],
    step: Step = None,
    tag: Tag = None,
    is_all: Annotated[bool, Option("--all", help="Take every checkpoint.")] = False,
    archive: Archive = None,
    is_json: Json = False,
) -> None:
    """Copy a checkpoint, by default the newest, to where it stands by itself, and verify it there.

    After an interruption, run the same command again. Exits 3 if a checkpoint is lost, and so was left behind.
    """
    with answering(is_json) as output, opened(output, locations, archive) as place:
        if is_all and (step is not None or tag is not None):
            raise _OptionError("--all takes every checkpoint, so leave --step and --tag out")
        source = place.look()
        records = _records(source, None if is_all else Choice.of(step, tag), output)
        lost = dict(source.history.unreadable) if is_all else {}
        source.held = open_files(source, [file for record in reversed(records) for file in record.files])[0]
        copied, written_bytes = [], 0
        target = _target(output, place, destination)
        with target.writing(is_locked=True) as topology:
            there = RunReader(topology)
            copying.check_same_line(source, records, there)
            for record in records:
                try:
                    source.check_present(record)
                    written_bytes += copying.copy(source, [record], there, target.token, output.watch)
                    copied.append(record)
                except _DamageError as error:
                    lost[f"step {record.step}"] = _why(source, record, error)
                    there = RunReader(topology)
            if not copied:
                reasons = "; ".join(f"{name}: {why}" for name, why in lost.items())[:2000]
                raise UnrecoverableError(
                    f"nothing was copied from {place.folders}. {reasons or source.history.summary()}"
                )
            _protect_and_verify(output, topology, copied, target.token)
        steps = some([str(record.step) for record in copied], 20)
        output.line(f"Copied step {steps} to {destination} ({size_text(written_bytes)} written), and verified it.")
        for name, why in lost.items():
            output.line(f"Left behind: {name}: {why}")
            output.exit_code = DATA_LOST
        rows = [{"id": record.id, "step": record.step} for record in copied]
        output.document({"checkpoints": rows, "size_bytes": written_bytes, "left_behind": lost})


def _records(source: RunReader, choice: Choice | None, output: Output) -> list[Record]:
    history = source.history
    if choice is None:
        return [each for each in history.records.values() if not each.base]
    record = choose(source, choice, output)
    # A job can't resume the state in which a loop was left, so its last whole step comes along.
    return [*history.newest_first()[: record.partial and not choice.text], record]


def _why(source: RunReader, record: Record, error: _DamageError) -> str:
    try:
        source.check_kept(record)
    except UnrecoverableError as rotated:
        return str(rotated)
    return str(error)


def _target(output: Output, source: RunLocation, destination: str) -> RunLocation:
    locations = [destination]
    if "{node}" in destination and is_url(destination):
        raise _OptionError('a URL is one place for all nodes, so it can\'t have "{node}" in it')
    if "{node}" in destination and source.group.size == 1:
        locations = [each.location for each in open_storages(destination) if not is_foreign(each)]
        if not locations or "{node}" in locations[0]:
            locations = [destination.replace("{node}", node) for node in source.nodes]
        if not locations:
            raise _OptionError(f"no folder matches {destination}. Make one for each node, or name a single folder.")
    ours = {os.path.realpath(each.location) for each in (*source.storages, source.archive) if each}
    for storage in map(open_storage, locations if source.group.size == 1 else ()):
        if os.path.realpath(storage.location) in ours:
            raise _OptionError(f"{storage.location} is a part of the source. Name another place.")
        if isinstance(storage, Folder) and os.path.isfile(storage.location):
            raise _OptionError(f"{storage.location} is a file. Name a folder; `relume export` writes single files.")
        if isinstance(storage, Folder):
            os.makedirs(storage.location, exist_ok=True)
    return RunLocation(source.group, source.runtime, output, locations)


def _protect_and_verify(output: Output, topology: Topology, records: list[Record], token: str) -> None:
    if len(topology.volumes) > 1:
        there, scheme = RunReader(topology), schemes.cheapest(len(set(topology.nodes)))
        offline.repair(there, Verifier(there, records, is_deep=False), scheme, token, output.watch)
    verdicts = Verifier(RunReader(topology), records, is_deep=True, watch=output.watch).verdicts
    if len(verdicts) < len(records) or any(each.state != SOUND for each in verdicts):
        raise CheckpointError(
            f"the copy in {topology.location} does not read back as it was written. `relume verify` shows what is "
            "wrong there, and the same command writes those files again."
        )
