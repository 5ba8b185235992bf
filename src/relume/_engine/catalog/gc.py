"""Deleting checkpoints and leftovers. Each function that takes a topology is collective."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.claims import check_unchanged
from relume._engine.catalog.notes import write_notes
from relume._engine.catalog.scan import list_volume
from relume._engine.cluster.topology import Topology
from relume._format import names
from relume._format.notes import IdSet, Notes
from relume._redundancy.stripes import parity_file
from relume._storage import Storage
from relume.errors import _FullError


class Collected(NamedTuple):
    """The outcome of a sweep."""

    failure: str | None = None
    unfinished: Collection[str] = ()
    """The checkpoints that were never committed, and whose files it has removed."""


def _referenced(catalog: Catalog) -> set[str]:
    found = {file.name for record in catalog.records.values() for file in record.files}
    for checkpoint in (*catalog.records, *catalog.unreadable):
        found.update(catalog.maps.get(checkpoint, ()))
        for redundancy_set in catalog.sets(checkpoint):
            parity = (parity_file(redundancy_set, position) for position in range(redundancy_set.scheme.width))
            found.update(file[0] for file in parity if file)
    return found


def leftovers(catalog: Catalog, listing: Iterable[str], horizon: str | None = None) -> list[str]:
    """Those of the names that we wrote and that nothing needs, folders last.

    With a `horizon`, a job may be writing later checkpoints, or repairing kept ones, and all that is left out.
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
        elif names.STORED.fullmatch(name) or names.REDUNDANCY_MAP.fullmatch(name):
            is_shareable = names.DATA_FILE.fullmatch(names.original(name)) and names.label(name) != names.MAIN
            if not (is_shareable and checkpoint < doubt):
                files.append(name)
        if checkpoint and checkpoint not in catalog.records and checkpoint not in catalog.unreadable:
            folders.add(f"{names.folder(checkpoint)}/")
    return [*files, *sorted(folders)]


def _list_folders(storage: Storage, checkpoints: Collection[str] | None) -> list[str]:
    if checkpoints is None:
        return list(list_volume(storage))
    folders = map(names.folder, checkpoints)
    return [*map(names.record, checkpoints), *(name for each in folders for name in (f"{each}/", *storage.list(each)))]


def collect_garbage(
    topology: Topology, catalog: Catalog, checkpoints: Collection[str] | None = None, horizon: str | None = None
) -> Collected:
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
    for storage in topology.managed.values():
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
    collected = {names.checkpoint_of(name) for _, doomed in plans for name in doomed}
    unfinished = [
        each for each in collected if each and each not in catalog.notes.committed and not catalog.knows(each)
    ]
    everyone = topology.group.all_gather("sweeping", sorted(unfinished))
    for storage, doomed in plans:
        delete(storage, doomed)
    for name in leftovers(catalog, catalog.inventory, horizon):
        catalog.inventory.pop(name, None)
    failure = next((theirs[0] for theirs in topology.group.all_gather("swept", failures[:1]) if theirs), None)
    return Collected(failure, {each for theirs in everyone for each in theirs})


def remove(
    topology: Topology,
    catalog: Catalog,
    token: str,
    doomed: Collection[str],
    also: Collection[str] | None = (),
    horizon: str | None = None,
    *,
    copies: int = 1,
) -> Collected:
    """Delete the checkpoints `doomed`, and the leftovers in the folders of `also`, or with None anywhere.

    The deletion is noted first, unless there is no room for the note until the files have gone.
    """
    try:
        write_notes(topology, catalog, token, Notes(deleted=IdSet.of(doomed)), copies=copies)
        is_noted = True
    except _FullError:
        is_noted = False
    emptied = catalog.forget(doomed)
    if doomed and not is_noted:  # then nothing else keeps a power cut from bringing a record back without its files
        for storage in topology.managed.values():
            for checkpoint in doomed:
                storage.delete(names.record(checkpoint))
            with suppress(FileNotFoundError):
                storage.sync(names.COMMITS)
    folders = None if also is None else emptied.union(also)
    collected = collect_garbage(topology, catalog, folders, horizon) if folders is None or folders else Collected()
    if not is_noted:
        write_notes(topology, catalog, token, copies=copies)
    return collected


def erase(topology: Topology, token: str) -> None:
    """Remove every file that Relume wrote, so that the next start is a first one.

    A kill part-way leaves either the newest checkpoint whole, or no trace of any.
    """
    listings = [(storage, sorted(list_volume(storage))) for storage in topology.managed.values()]
    blank = f"{names.NOTES}/{0:012}-{token}.json"  # data with no note at all would look like a damaged run
    for storage, _ in listings:
        with suppress(OSError):
            storage.put(blank, Notes().dump(token, blank))
        for name in (f"{names.EVENTS}.1", names.EVENTS, f"{names.LEDGER}.1", names.LEDGER):
            storage.delete(name)
        storage.sync("")
    topology.group.all_gather("erased")
    for pattern in (names.NOTE, names.RECORD, names.REDUNDANCY_MAP, names.STORED, names.CLAIM):
        for storage, listing in listings:
            doomed = list(filter(pattern.fullmatch, listing))
            for name in doomed:
                storage.delete(name)
            for folder in sorted({name.rpartition("/")[0] for name in doomed}):
                storage.sync(folder)
        topology.group.all_gather("erased")
    for storage, listing in listings:
        folders = {f"{names.folder(each)}/" for each in map(names.checkpoint_of, listing) if each}
        folders_above = (f"{each}/" for each in (names.DATA, names.COMMITS, names.NOTES, names.ATTEMPTS))
        for name in (*filter(names.is_temporary, listing), blank, *folders, *folders_above, names.LOCK):
            storage.delete(name)
