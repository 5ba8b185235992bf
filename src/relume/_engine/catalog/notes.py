"""Keeping every site's records and notes up to date. Each function is collective."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from contextlib import suppress

from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.scan import read_document
from relume._engine.cluster.topology import Job
from relume._format import names
from relume._format.document import FormatError
from relume._format.notes import DAMAGED, Notes
from relume._format.record import Record
from relume._format.redundancy import dump_guard
from relume._storage import Storage, is_full
from relume.errors import _FullError


def make_durable(storage: Storage, records: Collection[Record]) -> None:
    """Sync the folders of `records`. A killed job may have renamed files there that a power cut would still take."""
    used = {names.checkpoint_of(file.name) for record in records for file in record.files}
    for folder in (*map(names.folder, sorted({*filter(None, used), *(each.id for each in records)})), names.COMMITS):
        with suppress(FileNotFoundError):
            storage.sync(folder)


def spread(job: Job, catalog: Catalog) -> None:
    """Give every site the records and guards that it lacks, so that any one survivor remembers them."""
    for site, storage in job.led.items():
        make_durable(storage, catalog.records.values())
        present = catalog.sound_documents.setdefault(site, set())
        for record in catalog.records.values():
            for name, communities in catalog.guards.get(record.id, {}).items():
                if name not in present:
                    storage.put(name, dump_guard(record.id, communities))
                    present.add(name)
            if names.record(record.id) not in present:
                storage.put(names.record(record.id), record.dump())
                present.add(names.record(record.id))
    job.group.share("spread")


def absorb_notes(job: Job, catalog: Catalog) -> set[str]:
    """Take in what the command has said since the survey. Returns the checkpoints whose folders that has emptied."""
    news = {}
    for storage in job.led.values():
        for name in storage.list(names.NOTES).keys() - catalog.note_names:
            if names.NOTE.fullmatch(name):
                with suppress(OSError, FormatError):
                    news[name] = read_document(storage, name)[0]
    emptied: set[str] = set()
    for theirs in job.group.share("notes", news):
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


def note(job: Job, catalog: Catalog, token: str, news: Notes | None = None, *, copies: int = 1) -> None:
    """Write down the notes with `news`. What no record implies should have two `copies`."""
    notes = catalog.notes | (news or Notes())
    live = {key: said for key, said in notes.marks.items() if key not in notes.deleted or said[1] != DAMAGED}
    notes = dataclasses.replace(notes, marks=live)
    copies = copies if catalog.is_noted_twice else 2
    generation = max((int(name[len(names.NOTES) + 1 :][:12]) for name in catalog.note_names), default=0)
    new = [f"{names.NOTES}/{min(generation + 1 + at, 10**12 - 1):012}-{token}.json" for at in range(copies)]
    superseded = sorted(catalog.note_names - set(new))[: len(catalog.note_names) + copies - 2]
    catalog.note_names.update(new)
    catalog.is_noted_twice = False
    failure = None
    try:
        for storage in job.led.values():
            for name in new:
                _put_note(storage, name, notes.dump(catalog.run or token))
    except OSError as error:
        if not is_full(error):
            raise
        failure = str(error)
    if failure := next(filter(None, job.group.share("noted", failure)), None):
        raise _FullError(f"there is no room for a note: {failure}")
    catalog.notes, catalog.is_noted_twice = notes, True
    catalog.note_names.difference_update(superseded)
    for storage in job.led.values():
        for name in superseded:
            with suppress(OSError):
                storage.delete(name)
