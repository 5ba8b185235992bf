"""The ranks, and which of them see the same folder."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from relume._engine import events as messages
from relume._engine.runtime import Machine
from relume._format import names
from relume._format.document import digest, dumps
from relume._group import Group, Solo
from relume._storage import Folder, Storage
from relume.errors import CheckpointError

_LOCK_PATIENCE_S = 3.0  # for a job that has just been killed to finish dying


class Seat(NamedTuple):
    """A place for files. In a job each rank has one; one process may have one for each of several folders."""

    rank: int
    site: int
    """Seats with the same site see the same files."""
    node: str


@dataclass
class Job:
    group: Group
    machine: Machine
    seats: list[Seat]
    storages: dict[int, Storage]
    """The sites that this rank reaches by itself."""

    @cached_property
    def sites(self) -> dict[int, list[int]]:
        """The seats at each site."""
        sites: dict[int, list[int]] = {}
        for number, seat in enumerate(self.seats):
            sites.setdefault(seat.site, []).append(number)
        return sites

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        return tuple(seat.node for seat in self.seats)

    @cached_property
    def led(self) -> dict[int, Storage]:
        """The sites whose bookkeeping this rank writes."""
        return {site: each for site, each in self.storages.items() if self.is_mine(self.sites[site][0])}

    @property
    def location(self) -> str:
        return ", ".join(storage.location for storage in self.storages.values())

    def is_mine(self, seat: int) -> bool:
        return self.seats[seat].rank == self.group.rank

    def folder(self, seat: int) -> Folder:
        storage = self.storages[self.seats[seat].site]
        if not isinstance(storage, Folder):
            raise CheckpointError(f"{storage.location} is not a folder, so files can't be rebuilt there")
        return storage

    def seat_at(self, site: int, turn: int = 0) -> int:
        """A seat that can read at `site` for us: our own if there is one, else one that others do not all pick."""
        seats = self.sites[site]
        rank = self.group.rank
        first = seats.index(rank) if site in self.storages and self.group.size > 1 and rank in seats else rank
        return seats[(first + turn) % len(seats)]


def lone_job(machine: Machine, storages: Sequence[Storage]) -> Job:
    """One process that sees all of `storages`, each standing for a node."""
    seats = [Seat(0, site, storage.location) for site, storage in enumerate(storages)]
    return Job(Solo(), machine, seats, dict(enumerate(storages)))


def reading_job(group: Group, machine: Machine, storages: Sequence[Storage], node: str) -> Job:
    """A job on folders that it may not write to. Those that list the same files count as one."""
    prints = [digest(dumps(sorted(each.list(names.DATA, names.ID.fullmatch).items())).encode()) for each in storages]
    sites: dict[str, int] = {}
    seats = [
        Seat(rank, sites.setdefault(each, len(sites)), their_node)
        for rank, (their_node, theirs) in enumerate(group.share("sites", [node, prints]))
        for each in dict.fromkeys(theirs)
    ]
    return Job(group, machine, seats, {sites[each]: storage for each, storage in zip(prints, storages, strict=True)})


def writing_job(group: Group, machine: Machine, folder: Folder, node: str, token: str) -> Job:
    """Find out who shares a folder by who sees whose fresh file. Paths and host names can't tell."""
    if group.size == 1:
        return Job(group, machine, [Seat(0, 0, node)], {0: folder})
    probe = f"{names.ATTEMPTS}/probe-{token}-"
    leader: int | None = None
    try:
        # Rank 0 goes first, so that on a shared folder nobody else has to write or list.
        if group.rank == 0:
            folder.touch(f"{probe}0")
        group.share("probe")
        with suppress(FileNotFoundError):
            folder.read(f"{probe}0", 0, 0)
            leader = 0
        if leader is None:
            folder.touch(f"{probe}{group.rank}")
        group.share("probe")
        if leader is None:
            seen = (name[len(probe) :] for name in folder.list(names.ATTEMPTS) if name.startswith(probe))
            leader = min([group.rank, *map(int, filter(str.isdecimal, seen))])
        everyone = group.share("sites", [leader, node])
    finally:
        with suppress(OSError):
            folder.delete(f"{probe}{group.rank}")
    seats: list[Seat] = []
    for rank, (seen_rank, their_node) in enumerate(everyone):
        seats.append(Seat(rank, rank if seen_rank == rank else seats[seen_rank].site, their_node))
    return Job(group, machine, seats, {seats[group.rank].site: folder})


def lock(job: Job, token: str) -> None:
    """Keep other jobs out of every site, until `unlock` or death."""
    folders = [storage for storage in job.led.values() if isinstance(storage, Folder)]
    deadline_s = job.machine.monotonic() + min(_LOCK_PATIENCE_S, job.group.timeout_s / 2)
    while True:
        taken = [folder.try_lock(names.LOCK, token) for folder in folders]
        if None in taken:
            messages.warn(f"{job.location} has no file locks, so a second job there would take the run over")
        job.group.share("lock")
        # A stale listing may have hidden that two of our own sites are one.
        folders = [
            folder
            for folder, is_taken in zip(folders, taken, strict=True)
            if is_taken is False and folder.read(names.LOCK, 0, len(token)).tobytes() != token.encode()
        ]
        if folders and job.machine.monotonic() > deadline_s:
            raise CheckpointError(
                f"another live job is using {folders[0].location}. Stop it, or give this job a folder of its own."
            )
        if not any(job.group.share("lock", bool(folders))):
            return
        job.machine.sleep(0.05)


def unlock(job: Job) -> None:
    for storage in job.storages.values():
        if isinstance(storage, Folder):
            storage.unlock()
