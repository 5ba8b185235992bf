"""Keeping a place in order: its claim, its records and notes, and the deletion of what it no longer needs.

Only the latest claim may commit or delete. A writer looks at the claims after it has written a record, and a sweep
looks at the records after its own claim. So one of the two sees the other, even where no lock keeps a second job out.

A deletion is noted everywhere before any file goes. Files go when no live checkpoint needs them, and only if they match
our patterns. A job's rotation, the archive's and `relume prune` all end in `remove`.
Each function that takes a topology is collective.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.chains import Chains
from relume._engine.catalog.scan import list_volume, read_document
from relume._engine.cluster.topology import Topology
from relume._format import names
from relume._format.document import FormatError
from relume._format.notes import DAMAGED, IdSet, Notes
from relume._format.record import Record
from relume._format.redundancy import dump_map
from relume._storage import Folder, Storage, is_full
from relume.errors import _FencedError, _FullError


def latest_claim(storage: Storage) -> str:
    """The name of the claim that holds there; empty if there is none."""
    return max(filter(names.CLAIM.fullmatch, storage.list(names.ATTEMPTS)), default="")


def fenced(storage: Storage) -> _FencedError:
    """The error for a job whose claim no longer holds."""
    return _FencedError(
        f"a later start of this run has claimed {storage.location}, so this job no longer writes or deletes "
        "there. If it is the one to go on, stop the other and restart this one."
    )


def check_claim(storage: Storage, mine: str) -> bool:
    """Raise if a later start has claimed the place. Returns whether our own claim is there."""
    if (latest := latest_claim(storage)) > mine:
        raise fenced(storage)
    return latest == mine


def claim(storage: Storage, mine: str) -> None:
    """See that our claim is there, so that earlier starts stop and later ones take a higher number."""
    if check_claim(storage, mine):
        return
    storage.put(mine, b"")
    if isinstance(storage, Folder) and storage.lock is not None:
        storage.lock.sign(mine.rpartition("-")[2])
    for name in storage.list(names.ATTEMPTS):
        if names.CLAIM.fullmatch(name) and name < mine:
            with suppress(OSError):
                storage.delete(name)


def take_over(topology: Topology, catalog: Catalog, mine: str) -> None:
    """Collective. Claim every volume."""
    for storage in topology.managed.values():
        claim(storage, mine)
    topology.group.all_gather("claimed")
    catalog.claim = mine


def check_unchanged(storages: Iterable[Storage], catalog: Catalog, attempt: int = 0) -> None:
    """Raise if any of them has a claim that the catalog lacks, or such a record of that attempt or a later one."""
    for storage in storages:
        listed = filter(None, map(names.RECORD.fullmatch, storage.list(names.COMMITS)))
        records = (each for each in listed if int(each[1][:6]) >= attempt)
        is_saved = any(not catalog.knows(record[1]) and storage.exists(record[0]) for record in records)
        if is_saved or latest_claim(storage) > catalog.claim:
            raise _FencedError(
                f"another live job is using {storage.location}: it has just started or saved there, and the folder's "
                "lock does not reach it. Stop it, and try again."
            )


def find_horizon(topology: Topology, catalog: Catalog, *, trusts_other_hosts: bool = False) -> str | None:
    """Collective. The id after which an earlier start may still be writing; None if it has surely ended."""

    def has_ended(storage: Storage) -> bool:
        lock, token = storage.lock if isinstance(storage, Folder) else None, latest_claim(storage).rpartition("-")[2]
        return not token or (lock is not None and lock.has_ended(token, trusts_other_hosts=trusts_other_hosts))

    if all(topology.group.all_gather("ended", all(map(has_ended, topology.managed.values())))):
        return None
    start = names.join_id(catalog.claim.partition("/")[2], 0) if catalog.claim else ""
    return max(start, catalog.notes.committed.newest or "")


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


class Collected(NamedTuple):
    """The outcome of a sweep."""

    failure: str | None = None
    unfinished: Collection[str] = ()
    """The checkpoints that were never committed, and whose files it has removed."""


def _referenced(catalog: Catalog) -> set[str]:
    found = {file.name for record in catalog.records.values() for file in record.files}
    for checkpoint in (*catalog.records, *catalog.unreadable):
        found.update(catalog.maps.get(checkpoint, ()))
        found.update(
            names.parity(each.name, at) for each in catalog.sets(checkpoint) for at in range(each.scheme.width)
        )
    return found


def _chained(catalog: Catalog, chains: Chains, doubt: str) -> list[str]:
    """The kept files that are or may be stored as deltas, and those that any record up to `doubt` may name."""
    kept = (file.name for record in catalog.records.values() for file in record.files)
    doubtful = (
        name for name in chains.deltas.keys() - chains.sizes.keys() if (names.checkpoint_of(name) or "") <= doubt
    )
    return [*(name for name in kept if name in chains.deltas or not catalog.copies(name)), *doubtful]


def leftovers(catalog: Catalog, listing: Iterable[str], horizon: str | None = None) -> list[str]:
    """Those of the names that we wrote and that nothing needs, folders last.

    With a `horizon`, a job may be writing later checkpoints, or repairing kept ones, and all that is left out.
    """
    needed = _referenced(catalog)
    # A record that can't be read today may name any shareable file that is older than it.
    doubt = max(catalog.unreadable, default="")
    linked = [each.needed(_chained(catalog, each, doubt)) for each in catalog.chains.values()]
    files, folders = [], set()
    for name in sorted(set(listing) - needed):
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
        elif checkpoint is None or checkpoint in catalog.unreadable or any(is_link(name) for is_link in linked):
            continue
        elif names.DELTA.fullmatch(name) and (linked or names.original(name) not in needed):
            files.append(name)
        elif names.original(name) in needed:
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
    topology: Topology,
    catalog: Catalog,
    checkpoints: Collection[str] | None = None,
    horizon: str | None = None,
    *,
    is_noted: bool = False,
) -> Collected:
    """Delete the leftovers in the folders of `checkpoints`, or everywhere. No rank may be writing meanwhile.

    It raises, with no data deleted, if anyone else has started or saved there since the catalog was made.
    `is_noted` says that every volume has a note of all those checkpoints. Then none has to wait for the others.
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
                check_unchanged([storage], catalog)
            delete(storage, records)
            if doomed:
                check_unchanged([storage], catalog)
        except OSError as error:
            failures.append(str(error))
        else:
            plans.append((storage, [name for name in doomed if not name.startswith(f"{names.COMMITS}/")]))
    collected = {names.checkpoint_of(name) for _, doomed in plans for name in doomed}
    unfinished = [
        each for each in collected if each and each not in catalog.notes.committed and not catalog.knows(each)
    ]
    everyone = [] if is_noted else topology.group.all_gather("sweeping", sorted(unfinished))
    for storage, doomed in plans:
        delete(storage, doomed)
    failure = next((theirs[0] for theirs in topology.group.all_gather("swept", failures[:1]) if theirs), None)
    for name in leftovers(catalog, catalog.inventory, horizon):
        catalog.inventory.pop(name, None)
    for chains in catalog.chains.values():
        chains.discard(leftovers(catalog, chains.sizes, horizon))
    return Collected(failure, {each for theirs in everyone for each in theirs})


def remove(
    topology: Topology,
    catalog: Catalog,
    token: str,
    doomed: Collection[str] | None,
    also: Collection[str] | None = (),
    horizon: str | None = None,
    *,
    copies: int = 1,
    ours: Collection[str] = (),
) -> str | None:
    """Delete the checkpoints `doomed`, and the leftovers in the folders of `also`, or with None anywhere.

    The deletion is noted first, unless there is no room for the note until the files have gone, or `doomed` is None.
    A job gives its token, and any ids that it will write again, as `ours`. Returns why some files are still there.
    """
    is_noted = True
    try:
        if doomed is not None:
            write_notes(topology, catalog, token, Notes(deleted=IdSet.of(doomed)), copies=copies)
    except _FullError:
        is_noted = False
    emptied = catalog.forget(doomed or ())
    if doomed and not is_noted:  # then nothing else keeps a power cut from bringing a record back without its files
        for storage in topology.managed.values():
            for checkpoint in doomed:
                storage.delete(names.record(checkpoint))
            with suppress(FileNotFoundError):
                storage.sync(names.COMMITS)
    # A broken chain may have held on to any earlier file. Only the job knows that none is of a copy under way.
    for chains in catalog.chains.values() if ours else ():
        emptied.update(filter(None, map(names.checkpoint_of, leftovers(catalog, chains.sizes, horizon))))
    folders = None if also is None else emptied.union(also)
    collected = Collected()
    if folders is None or folders:
        are_known = folders is not None and doomed is not None and all(map(catalog.knows, folders))
        collected = collect_garbage(topology, catalog, folders, horizon, is_noted=is_noted and are_known)
    if not is_noted:
        write_notes(topology, catalog, token, copies=copies)
    # Should the record of a stalled job still land, it must not count without its files.
    if void := [each for each in collected.unfinished if ours and each not in ours and each[-16:] not in ours]:
        write_notes(topology, catalog, token, Notes(deleted=IdSet.of(void)))
    return collected.failure


def erase(topology: Topology, token: str) -> None:
    """Remove every file that Relume wrote, so that the next start is a first one.

    A kill part-way leaves either the newest checkpoint whole, or no trace of any.
    """
    listings = [(storage, sorted(list_volume(storage))) for storage in topology.managed.values()]
    blank = f"{names.NOTES}/{0:012}-{token}.json"  # data with no note at all would look like a damaged run
    for storage, _ in listings:
        with suppress(OSError):
            storage.put(blank, Notes().dump(token, blank))
        journal = [each for each in storage.list(names.JOURNAL) if names.is_journal(each) or names.is_temporary(each)]
        logs = (f"{names.EVENTS}.1", names.EVENTS, f"{names.LEDGER}.1", names.LEDGER, names.OUTPUTS)
        for name in (*logs, *journal, f"{names.JOURNAL}/"):
            storage.delete(name)
        storage.sync("")
    topology.group.all_gather("erased")
    for pattern in (names.NOTE, names.RECORD, names.REDUNDANCY_MAP, names.DELTA, names.STORED, names.CLAIM):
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
