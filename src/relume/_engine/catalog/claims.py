"""Who may write to a place. A lock keeps a second job out where it works; claims hold where it does not.

Each start writes a claim, and the latest claim wins. A writer looks at the claims after it has written a
record, and a sweep looks at the records after its own claim. So one of the two always sees the other.
"""

from __future__ import annotations

from contextlib import suppress

from relume._engine.catalog.catalog import Catalog
from relume._engine.cluster.topology import Topology
from relume._format import names
from relume._storage import Folder, Storage
from relume.errors import _FencedError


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


def check_unchanged(storage: Storage, catalog: Catalog) -> None:
    """Raise if the place has a claim or a record that the catalog lacks."""
    records = filter(None, map(names.RECORD.fullmatch, storage.list(names.COMMITS)))
    is_saved = any(not catalog.knows(record[1]) and storage.exists(record[0]) for record in records)
    if is_saved or latest_claim(storage) > catalog.claim:
        raise _FencedError(
            f"another live job is using {storage.location}: it has just started or saved there, and the folder's "
            "lock does not reach it. Stop it, and try again."
        )


def horizon(topology: Topology, catalog: Catalog, *, trusts_other_hosts: bool = False) -> str | None:
    """Collective. The id after which an earlier start may still be writing; None if it has surely ended."""

    def has_ended(storage: Storage) -> bool:
        lock, token = storage.lock if isinstance(storage, Folder) else None, latest_claim(storage).rpartition("-")[2]
        return not token or (lock is not None and lock.has_ended(token, trusts_other_hosts=trusts_other_hosts))

    if all(topology.group.all_gather("ended", all(map(has_ended, topology.managed.values())))):
        return None
    start = names.join_id(catalog.claim.partition("/")[2], 0) if catalog.claim else ""
    return max(start, catalog.notes.committed.newest or "")
