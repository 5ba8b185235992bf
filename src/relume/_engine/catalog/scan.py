"""Building the catalog from what every rank sees. It reads, and changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TypeAlias

from relume._engine.catalog.catalog import Catalog, StoredFile
from relume._engine.catalog.chains import Chains
from relume._engine.cluster.topology import Topology
from relume._engine.ledger import logged_events
from relume._format import names
from relume._format.document import MAX_DOCUMENT_BYTES, FormatError, digest
from relume._format.notes import IdSet, Notes
from relume._format.record import Record
from relume._format.redundancy import parse_map
from relume._storage import Folder, Storage, is_damage
from relume.errors import CheckpointError

Listing: TypeAlias = dict[str, int]
_Views: TypeAlias = dict[int, list[Listing]]

_DOCUMENTS = (names.RECORD, names.NOTE, names.REDUNDANCY_MAP)
_MAX_LOOKS = 4


def list_volume(storage: Storage) -> Listing:
    """The names and sizes of a run's files. Data comes first, so that a record is seen if its files are."""
    listing = storage.list(names.DATA, names.ID.fullmatch)
    for folder in (names.COMMITS, names.NOTES, names.ATTEMPTS):
        listing.update(storage.list(folder))
    return listing


def read_document(storage: Storage, name: str) -> tuple[str, Any]:
    """A record, note or map, as text and parsed."""
    data = storage.read(name, 0, MAX_DOCUMENT_BYTES + 1).tobytes()
    return data.decode("latin-1"), _parse_document(name, data)


def _parse_document(name: str, data: bytes) -> Any:
    if names.RECORD.fullmatch(name):
        return Record.parse(data, name)
    return Notes.parse(data, name) if names.NOTE.fullmatch(name) else parse_map(data, name)


def logged_saves(storage: Storage, ignored: type[OSError] = OSError) -> Iterator[dict[str, Any]]:
    """The saves in the event log, the newest first."""
    saves = (event for event in logged_events(storage, names.EVENTS, ignored) if event["event"] == "save")
    return (event for event in saves if names.ID.fullmatch(str(event.get("checkpoint"))))


def scan(topology: Topology) -> Catalog:
    """Collective. It looks again if files change under it, as they do beside a live job."""
    earlier: set[tuple[int, str]] = set()
    for _ in range(_MAX_LOOKS):
        catalog, inconsistent = _look(topology)
        if lasting := inconsistent & earlier:
            catalog.stale = (
                f"the file system's listing is out of date: it is wrong about {min(lasting)[1]}, so there may be "
                "newer checkpoints than it shows. Try again in a minute, or from another node"
            )
        if lasting or not inconsistent:
            break
        catalog.is_changing = True
        earlier = inconsistent
        for volume, storage in _looked_at(topology).items():
            unlisted = {name.rpartition("/")[0] for at, name in inconsistent if at == volume}
            for folder in {names.DATA, names.COMMITS, names.NOTES, names.ATTEMPTS, *unlisted}:
                storage.refresh(folder)
    return catalog


def _looked_at(topology: Topology) -> dict[int, Storage]:
    """Several ranks look at a shared volume, since any one of them may have a stale view."""
    return {
        volume: storage
        for volume, storage in topology.storages.items()
        if any(topology.is_mine(topology.volumes[volume][at]) for at in (0, len(topology.volumes[volume]) // 2, -1))
    }


def _gather_views(topology: Topology, mine: dict[int, Storage]) -> tuple[_Views, set[str], str | None]:
    """What all ranks list, the last saves that the event logs tell of, and why a log could not be read."""
    looks = []
    for volume, storage in mine.items():
        last = failure = None
        try:
            last = next(logged_saves(storage, FileNotFoundError), None) if isinstance(storage, Folder) else None
        except OSError as error:
            failure = str(error)
        looks.append((volume, last and last["checkpoint"], list_volume(storage), failure))
    views: _Views = {volume: [] for volume in topology.volumes}
    logged, unread_log = set(), None
    for volume, checkpoint, listing, failure in chain.from_iterable(topology.group.all_gather("listing", looks)):
        views[volume].append(listing)
        unread_log = unread_log or failure
        logged |= {checkpoint} if checkpoint else set()
    return views, logged, unread_log


def _look(topology: Topology) -> tuple[Catalog, set[tuple[int, str]]]:
    """The catalog, and the names on which listings and reads disagree."""
    views, logged, unread_log = _gather_views(topology, mine := _looked_at(topology))
    listings = {volume: {name: size for view in each for name, size in view.items()} for volume, each in views.items()}
    catalog = Catalog(sound_documents={volume: set() for volume in topology.volumes})
    _enter_documents(catalog, _gather_documents(topology, mine, listings, logged, catalog))
    inconsistent = set()
    for volume, each in views.items():
        found = catalog.sound_documents[volume] | {name for at, name in catalog.damaged_documents if at == volume}
        if all(wrong := [_inconsistencies(view, found, logged) for view in each]):
            inconsistent |= {(volume, name) for names_of_view in wrong for name in names_of_view}
    _enter_files(catalog, listings)
    # A file that is only missing from a listing must not condemn its checkpoint.
    if absent := {file.name for each in catalog.records.values() for file in each.files} - catalog.inventory.keys():
        there = [(volume, name) for volume, storage in mine.items() for name in absent if _is_there(storage, name)]
        inconsistent |= {tuple(each) for theirs in topology.group.all_gather("unlisted", there) for each in theirs}
    if not inconsistent:
        _doubt_notes(catalog)
    if logged and not catalog.has_trace:
        catalog.unreadable[max(logged)] = f"its record is gone, though {names.EVENTS} shows that it was committed"
    if unread_log and not catalog.has_trace:  # nothing else would show that an empty listing is out of date
        catalog.stale = f"it lists no checkpoint, and the log that could tell of one can't be read: {unread_log}"
    catalog.attempt = max([catalog.attempt, *(int(each[:6]) for each in catalog.unreadable)])
    return catalog, inconsistent


def _is_there(storage: Storage, name: str) -> bool:
    with suppress(OSError):
        return storage.exists(name)
    return False


def _inconsistencies(listing: Listing, found: set[str], logged: set[str]) -> set[str]:
    """The records and notes that are listed and gone, and a last save that is there and not listed."""
    gone = {name for name in listing.keys() - found if names.RECORD.fullmatch(name) or names.NOTE.fullmatch(name)}
    unlisted = logged - set(map(names.checkpoint_of, listing))
    return gone | (found.intersection(map(names.record, unlisted)) - listing.keys())


def _gather_documents(
    topology: Topology, mine: dict[int, Storage], listings: dict[int, Listing], logged: set[str], catalog: Catalog
) -> dict[tuple[str, str], Any]:
    """By name and digest: sound copies may differ where files were mixed up, and all ranks must know the same."""
    read: dict[tuple[str, str], tuple[str, Any]] = {}
    report = []
    for volume, storage in mine.items():
        listed = {name for name in listings[volume] if any(pattern.fullmatch(name) for pattern in _DOCUMENTS)}
        # A record that a listing has missed would turn its data into a leftover.
        unlisted = {names.record(each) for each in (*map(names.checkpoint_of, listings[volume]), *logged) if each}
        for name in sorted(listed | unlisted):
            try:
                text, parsed = read_document(storage, name)
                version = digest(text.encode("latin-1"))
                read[name, version] = text, parsed
                report.append((volume, name, version, "", False))
            except FileNotFoundError:
                continue
            except (OSError, FormatError) as error:
                if isinstance(error, OSError) and not is_damage(error):
                    raise
                report.append((volume, name, "", str(error), isinstance(error, OSError)))
    holders: dict[tuple[str, str], int] = {}
    for rank, theirs in enumerate(topology.group.all_gather("documents", report)):
        for volume, name, version, fault, may_pass in theirs:
            if fault:
                catalog.damaged_documents[volume, name] = fault
                if may_pass and names.NOTE.fullmatch(name):
                    catalog.unread_note = max(catalog.unread_note, name)
            else:
                catalog.sound_documents[volume].add(name)
                holders.setdefault((name, version), rank)
    if any(name == catalog.unread_note for name, _ in holders):
        catalog.unread_note = ""
    offered = [(*key, text) for key, (text, _) in read.items() if holders[key] == topology.group.rank]
    return {
        (name, version): read[name, version][1]
        if (name, version) in read
        else _parse_document(name, text.encode("latin-1"))
        for theirs in topology.group.all_gather("documents", offered)
        for name, version, text in theirs
    }


def _enter_documents(catalog: Catalog, documents: dict[tuple[str, str], Any]) -> None:
    runs: dict[str, str] = {}
    records = []
    for (name, _), parsed in sorted(documents.items()):
        if isinstance(parsed, Record):
            records.append(parsed)
        elif isinstance(parsed, tuple):
            if parsed[1] != Notes(deleted=parsed[1].deleted):  # a start that committed nothing belongs to no run
                runs.setdefault(parsed[0], name)
            catalog.noted_run = parsed[0]
            catalog.notes |= parsed[1]
        else:
            catalog.add_map(name, parsed)
    records = [record for record in records if record.id not in catalog.notes.deleted]
    runs |= {record.run: names.record(record.id) for record in reversed(records)}
    if len(runs) > 1:
        raise CheckpointError(
            f"the checkpoints of two different runs are mixed here ({' and '.join(list(runs.values())[:2])}). "
            "Move one run's files away, or give each run a folder of its own."
        )
    catalog.run = next(iter(runs), None)
    catalog.add(*records)


def _enter_files(catalog: Catalog, listings: dict[int, Listing]) -> None:
    notes = catalog.notes
    seen = {*catalog.records, *filter(None, [notes.committed.newest])}
    for volume, listing in listings.items():
        for name, size_bytes in listing.items():
            if checkpoint := names.checkpoint_of(name):
                seen.add(checkpoint)
                if names.STORED.fullmatch(name):
                    catalog.add_copy(StoredFile(volume, name, size_bytes))
            elif claim := names.CLAIM.fullmatch(name):
                catalog.claim, catalog.attempt = max(catalog.claim, name), max(catalog.attempt, int(claim[1]))
            elif names.NOTE.fullmatch(name):
                catalog.note_names.add(name)
        if any(".delta-" in name for name in listing):
            catalog.chains[volume] = Chains(listing)
    catalog.add_chained(catalog.records.values())
    reasons = {checkpoint: "its record is gone" for checkpoint in seen if checkpoint in notes.committed}
    for (_, name), fault in catalog.damaged_documents.items():
        if record := names.RECORD.fullmatch(name):
            reasons[record[1]] = f"its record {name} is damaged: {fault}"
    catalog.unreadable = {each: reason for each, reason in sorted(reasons.items()) if not catalog.knows(each)}
    catalog.attempt = max([catalog.attempt, *(int(checkpoint[:6]) for checkpoint in (*seen, *reasons))])


def _doubt_notes(catalog: Catalog) -> None:
    """A start writes a note before any data, and each tag or mark twice. So it shows when notes were lost."""
    sound = catalog.note_names & set().union(*catalog.sound_documents.values())
    # One that only some ranks list, and that is gone, has just been replaced by a newer one.
    damaged = sorted(catalog.note_names & {name for _, name in catalog.damaged_documents} - sound)
    is_first, catalog.is_noted_twice = not catalog.has_trace, not damaged
    if sound and len(damaged) < 2 and not (damaged and is_first):
        return
    # Only a main file that no delta builds on tells of its own checkpoint: the others live on as parts of later ones.
    deltas = [name for each in catalog.chains.values() for name in each.deltas.values()]
    files = {*catalog.inventory, *map(names.original, deltas)} - set(map(names.base_of, deltas))
    mains = (name for name in files if names.DATA_FILE.fullmatch(name) and names.label(name) == names.MAIN)
    for checkpoint in sorted(filter(None, map(names.checkpoint_of, files if is_first else mains))):
        if not catalog.knows(checkpoint):
            catalog.unreadable[checkpoint] = "its files are there, and neither a record nor a note of it"
    if damaged or catalog.records:
        what = f"are damaged ({', '.join(damaged[:2])})" if damaged else "are missing"
        catalog.lost_notes = f"the run's notes {what}, so a tag or a mark such as 'bad' may have been forgotten"
    catalog.notes |= Notes(committed=IdSet.of(catalog.unreadable), held=IdSet.of(catalog.records))
