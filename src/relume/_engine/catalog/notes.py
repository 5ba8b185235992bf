"""Keeping every volume's records and notes up to date. Each function is collective."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from contextlib import suppress

from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.scan import read_document
from relume._engine.cluster.topology import Topology
from relume._format import names
from relume._format.document import FormatError
from relume._format.notes import DAMAGED, Notes
from relume._format.record import Record
from relume._format.redundancy import dump_map
from relume._storage import Storage, is_full
from relume.errors import _FullError


def make_durable(storage: Storage, records: Collection[Record]) -> None:
    """Sync the folders of `records`. A killed job may have renamed files there that a power cut would still take."""
    used = {names.checkpoint_of(file.name) for record in records for file in record.files}
    for folder in (*map(names.folder, sorted({*filter(None, used), *(each.id for each in records)})), names.COMMITS):
        with suppress(FileNotFoundError):
            storage.sync(folder)


def replicate(topology: Topology, catalog: Catalog) -> None:
    """Give every volume the records and maps that it lacks, so that any one survivor remembers them."""
    for volume, storage in topology.managed.items():
        make_durable(storage, catalog.records.values())
        present = catalog.sound_documents.setdefault(volume, set())
        for record in catalog.records.values():
            for name, sets in catalog.maps.get(record.id, {}).items():
                if name not in present:
                    storage.put(name, dump_map(record.id, sets))
                    present.add(name)
            if names.record(record.id) not in present:
                storage.put(names.record(record.id), record.dump())
                present.add(names.record(record.id))
    topology.group.all_gather("spread")


def absorb_notes(topology: Topology, catalog: Catalog) -> set[str]:
    """Take in what the command has said since the scan. Returns the checkpoints whose folders that has emptied."""
    news = {}
    for storage in topology.managed.values():
        for name in storage.list(names.NOTES).keys() - catalog.note_names:
            if names.NOTE.fullmatch(name):
                with suppress(OSError, FormatError):
                    news[name] = read_document(storage, name)[0]
    emptied: set[str] = set()
    for theirs in topology.group.all_gather("notes", news):
        for name, text in theirs.items():
            run, notes = Notes.parse(text.encode("latin-1"), name)
            if run == catalog.run:
                emptied |= catalog.absorb(notes)
                catalog.note_names.add(name)
    return emptied


def _put_note(storage: Storage, name: str, data: bytes) -> None:
    try:
        storage.put(name, data)
    except FileNotFoundError:  # the command takes no lock, so a job's sweep may take its temporary file
        storage.put(name, data)


def write_notes(
    topology: Topology, catalog: Catalog, token: str, news: Notes | None = None, *, copies: int = 1
) -> None:
    """Write down the notes with `news`. What no record implies should have two `copies`."""
    notes = catalog.notes | (news or Notes())
    live = {key: said for key, said in notes.marks.items() if key not in notes.deleted or said[1] != DAMAGED}
    notes = dataclasses.replace(notes, marks=live)
    copies = copies if catalog.is_noted_twice else 2
    generation = max((int(name[len(names.NOTES) + 1 :][:12]) for name in catalog.note_names), default=0)
    new = [f"{names.NOTES}/{min(generation + 1 + at, 10**12 - 1):012}-{token}.json" for at in range(copies)]
    superseded = sorted(catalog.note_names - set(new))[: len(catalog.note_names) + copies - 2]
    superseded = [name for name in superseded if name != catalog.unread_note]
    catalog.note_names.update(new)
    catalog.is_noted_twice = False
    failure = None
    try:
        for storage in topology.managed.values():
            for name in new:
                _put_note(storage, name, notes.dump(catalog.run or token, name))
    except OSError as error:
        if not is_full(error):
            raise
        failure = str(error)
    if failure := next(filter(None, topology.group.all_gather("noted", failure)), None):
        raise _FullError(f"there is no room for a note: {failure}. Free some space there.")
    catalog.notes, catalog.is_noted_twice = notes, True
    catalog.note_names.difference_update(superseded)
    for storage in topology.managed.values():
        for name in superseded:
            with suppress(OSError):
                storage.delete(name)
        if superseded and copies > 1:  # an old note that a power cut brought back could hide the loss of these
            with suppress(OSError):
                storage.sync(names.NOTES)
