"""Deleting checkpoints and leftovers. Each function that takes a job is collective."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from relume._engine.catalog import notes as upkeep
from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.claims import check_unchanged
from relume._engine.catalog.scan import list_site
from relume._engine.cluster.topology import Job
from relume._format import names
from relume._format.notes import IdSet, Notes
from relume._redundancy.stripes import parity_file
from relume._storage import Storage
from relume.errors import _FullError


class Swept(NamedTuple):
    """The outcome of a sweep."""

    failure: str | None = None
    unfinished: Collection[str] = ()
    """The checkpoints that were never committed, and whose files it has removed."""


def _referenced(catalog: Catalog) -> set[str]:
    found = {file.name for record in catalog.records.values() for file in record.files}
    for checkpoint in (*catalog.records, *catalog.unreadable):
        found.update(catalog.guards.get(checkpoint, ()))
        for community in catalog.communities(checkpoint):
            parity = (parity_file(community, position) for position in range(community.scheme.width))
            found.update(file[0] for file in parity if file)
    return found


def leftovers(catalog: Catalog, listing: Iterable[str], horizon: str | None = None) -> list[str]:
    """Those of the names that we wrote and that nothing needs, folders last.

    With a `horizon`, a job may be writing later checkpoints, or mending kept ones, and all that is left out.
    """
    needed = _referenced(catalog)
    # A record that can't be read today may name any shareable file that is older than it.
    doubt = max(catalog.unreadable, default="")
    files, folders = [], set()
    for name in sorted(listing):
        checkpoint = names.checkpoint_of(name)
        if record := names.RECORD.fullmatch(name):
            files += [name] if record[1] in catalog.notes.deleted else []
            continue
        is_temporary = names.is_temporary(name)
        if horizon is not None and (
            checkpoint is None or checkpoint > horizon or checkpoint in catalog.records
            or (is_temporary and checkpoint in catalog.notes.committed)
        ):  # fmt: skip
            continue
        if is_temporary:
            files.append(name)
        elif checkpoint is None or checkpoint in catalog.unreadable or names.original(name) in needed:
            continue
        elif names.STORED.fullmatch(name) or names.GUARD.fullmatch(name):
            is_shareable = names.DATA_FILE.fullmatch(names.original(name)) and names.label(name) != names.MAIN
            if not (is_shareable and checkpoint < doubt):
                files.append(name)
        if checkpoint and checkpoint not in catalog.records and checkpoint not in catalog.unreadable:
            folders.add(f"{names.folder(checkpoint)}/")
    return [*files, *sorted(folders)]


def _list_folders(storage: Storage, checkpoints: Collection[str] | None) -> list[str]:
    if checkpoints is None:
        return list(list_site(storage))
    folders = map(names.folder, checkpoints)
    return [*map(names.record, checkpoints), *(name for each in folders for name in (f"{each}/", *storage.list(each)))]


def sweep(job: Job, catalog: Catalog, checkpoints: Collection[str] | None = None, horizon: str | None = None) -> Swept:
    """Delete the leftovers in the folders of `checkpoints`, or everywhere. No rank may be writing meanwhile.

    It raises, with no data deleted, if anyone else has started or saved there since the catalog was made.
    """
    failures: list[str] = []

    def delete(storage: Storage, doomed: Iterable[str]) -> None:
        for name in doomed:
            try:
                storage.delete(name)
            except OSError as error:
                failures.append(str(error))

    plans = []
    for storage in job.led.values():
        try:
            doomed = leftovers(catalog, _list_folders(storage, checkpoints), horizon)
            # Records go first, half-written ones too: after that, none can appear for the data that goes next.
            records = [name for name in doomed if name.startswith(f"{names.COMMITS}/")]
            if any(map(names.is_temporary, records)):
                check_unchanged(storage, catalog)
            delete(storage, records)
            if doomed:
                check_unchanged(storage, catalog)
        except OSError as error:
            failures.append(str(error))
        else:
            plans.append((storage, [name for name in doomed if not name.startswith(f"{names.COMMITS}/")]))
    swept = {names.checkpoint_of(name) for _, doomed in plans for name in doomed}
    unfinished = [each for each in swept if each and each not in catalog.notes.committed and not catalog.knows(each)]
    everyone = job.group.share("sweeping", sorted(unfinished))
    for storage, doomed in plans:
        delete(storage, doomed)
    for name in leftovers(catalog, catalog.inventory, horizon):
        catalog.inventory.pop(name, None)
    failure = next((theirs[0] for theirs in job.group.share("swept", failures[:1]) if theirs), None)
    return Swept(failure, {each for theirs in everyone for each in theirs})


def remove(
    job: Job,
    catalog: Catalog,
    token: str,
    doomed: Collection[str],
    also: Collection[str] | None = (),
    horizon: str | None = None,
    *,
    copies: int = 1,
) -> Swept:
    """Delete the checkpoints `doomed`, and the leftovers in the folders of `also`, or with None anywhere.

    The deletion is noted first, unless there is no room for the note until the files have gone.
    """
    try:
        upkeep.note(job, catalog, token, Notes(deleted=IdSet.of(doomed)), copies=copies)
        is_noted = True
    except _FullError:
        is_noted = False
    emptied = catalog.forget(doomed)
    if doomed and not is_noted:  # then nothing else keeps a power cut from bringing a record back without its files
        for storage in job.led.values():
            for checkpoint in doomed:
                storage.delete(names.record(checkpoint))
            with suppress(FileNotFoundError):
                storage.sync(names.COMMITS)
    folders = None if also is None else emptied.union(also)
    swept = sweep(job, catalog, folders, horizon) if folders is None or folders else Swept()
    if not is_noted:
        upkeep.note(job, catalog, token, copies=copies)
    return swept


def erase(job: Job, token: str) -> None:
    """Remove every file that Relume wrote, so that the next start is a first one.

    A kill part-way leaves either the newest checkpoint whole, or no trace of any.
    """
    listings = [(storage, sorted(list_site(storage))) for storage in job.led.values()]
    blank = f"{names.NOTES}/{0:012}-{token}.json"  # data with no note at all would look like a damaged run
    for storage, _ in listings:
        with suppress(OSError):
            storage.put(blank, Notes().dump(token))
        for name in (f"{names.EVENTS}.1", names.EVENTS):
            storage.delete(name)
        storage.sync("")
    job.group.share("erased")
    for pattern in (names.NOTE, names.RECORD, names.GUARD, names.STORED, names.CLAIM):
        for storage, listing in listings:
            doomed = list(filter(pattern.fullmatch, listing))
            for name in doomed:
                storage.delete(name)
            for folder in sorted({name.rpartition("/")[0] for name in doomed}):
                storage.sync(folder)
        job.group.share("erased")
    for storage, listing in listings:
        folders = {f"{names.folder(each)}/" for each in map(names.checkpoint_of, listing) if each}
        folders_above = (f"{each}/" for each in (names.DATA, names.COMMITS, names.NOTES, names.ATTEMPTS))
        for name in (*filter(names.is_temporary, listing), blank, *folders, *folders_above, names.LOCK):
            storage.delete(name)
