"""The ranks, and which of them see the same folder."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from relume._engine import events
from relume._engine.runtime import Runtime
from relume._format import names
from relume._format.document import digest, dumps
from relume._group import Group, Solo
from relume._storage import Folder, Storage
from relume.errors import CheckpointError

_LOCK_PATIENCE_S = 3.0  # for a job that has just been killed to finish dying
_LOCK_LEASE_S = 100.0  # NFS keeps the locks of a dead node for 90 s


class Slot(NamedTuple):
    """A reader and writer of files: a rank in a job, or for the command one of its folders."""

    rank: int
    volume: int
    """Slots with the same volume see the same files."""
    node: str


@dataclass
class Topology:
    """The ranks, their nodes, and the volumes that they see."""

    group: Group
    runtime: Runtime
    slots: list[Slot]
    storages: dict[int, Storage]
    """The volumes that this rank reaches by itself."""

    @cached_property
    def volumes(self) -> dict[int, list[int]]:
        """The slots at each volume."""
        volumes: dict[int, list[int]] = {}
        for number, slot in enumerate(self.slots):
            volumes.setdefault(slot.volume, []).append(number)
        return volumes

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        return tuple(slot.node for slot in self.slots)

    @cached_property
    def managed(self) -> dict[int, Storage]:
        """The volumes whose bookkeeping this rank writes."""
        return {volume: each for volume, each in self.storages.items() if self.is_mine(self.volumes[volume][0])}

    @cached_property
    def io_threads(self) -> int | None:
        """How many threads use this rank's volumes at once. For a disk they mostly wait; in RAM each takes a core."""
        is_in_ram = all(isinstance(each, Folder) and each.is_in_ram for each in self.storages.values())
        return self.runtime.cores if is_in_ram else None

    @property
    def location(self) -> str:
        return ", ".join(storage.location for storage in self.storages.values())

    def is_mine(self, slot: int) -> bool:
        return self.slots[slot].rank == self.group.rank

    def folder(self, slot: int) -> Folder:
        storage = self.storages[self.slots[slot].volume]
        if not isinstance(storage, Folder):
            raise CheckpointError(f"{storage.location} is not a folder, so files can't be rebuilt there")
        return storage

    def slot_at(self, volume: int, turn: int = 0) -> int:
        """A slot that can read at `volume` for us: our own if there is one, else one that others do not all pick."""
        slots = self.volumes[volume]
        rank = self.group.rank
        first = slots.index(rank) if volume in self.storages and self.group.size > 1 and rank in slots else rank
        return slots[(first + turn) % len(slots)]


def local_topology(runtime: Runtime, storages: Sequence[Storage]) -> Topology:
    """One process that sees all of `storages`, each standing for a node."""
    slots = [Slot(0, volume, storage.location) for volume, storage in enumerate(storages)]
    return Topology(Solo(), runtime, slots, dict(enumerate(storages)))


def reading_topology(group: Group, runtime: Runtime, storages: Sequence[Storage], node: str) -> Topology:
    """A job on folders that it may not write to. Those that list the same files count as one."""
    prints = [digest(dumps(sorted(each.list(names.DATA, names.ID.fullmatch).items())).encode()) for each in storages]
    volumes: dict[str, int] = {}
    slots = [
        Slot(rank, volumes.setdefault(each, len(volumes)), their_node)
        for rank, (their_node, theirs) in enumerate(group.all_gather("volumes", [node, prints]))
        for each in dict.fromkeys(theirs)
    ]
    return Topology(
        group, runtime, slots, {volumes[each]: storage for each, storage in zip(prints, storages, strict=True)}
    )


def writing_topology(group: Group, runtime: Runtime, folder: Folder, node: str, token: str) -> Topology:
    """Find out who shares a folder by who sees whose fresh file. Paths and host names can't tell."""
    if group.size == 1:
        return Topology(group, runtime, [Slot(0, 0, node)], {0: folder})
    probe = f"{names.ATTEMPTS}/probe-{token}-"
    try:
        # Rank 0 goes first, so that on a shared folder nobody else has to write or list.
        if group.rank == 0:
            folder.touch(f"{probe}0")
        group.all_gather("probe")
        leader = 0 if folder.exists(f"{probe}0") else None
        if leader is None:
            folder.touch(f"{probe}{group.rank}")
        group.all_gather("probe")
        if leader is None:
            seen = (name[len(probe) :] for name in folder.list(names.ATTEMPTS) if name.startswith(probe))
            leader = min([group.rank, *map(int, filter(str.isdecimal, seen))])
        everyone = group.all_gather("volumes", [leader, node])
    finally:
        with suppress(OSError):
            folder.delete(f"{probe}{group.rank}")
    slots: list[Slot] = []
    for rank, (seen_rank, their_node) in enumerate(everyone):
        slots.append(Slot(rank, rank if seen_rank == rank else slots[seen_rank].volume, their_node))
    return Topology(group, runtime, slots, {slots[group.rank].volume: folder})


def lock(topology: Topology, token: str) -> None:
    """Keep other jobs out of every volume, until `unlock` or death."""
    folders = [storage for storage in topology.managed.values() if isinstance(storage, Folder)]
    start_s, most_s = topology.runtime.monotonic(), topology.group.timeout_s / 2
    beats: dict[Folder, set[object]] = {folder: set() for folder in folders}
    has_told = False
    while True:
        taken = [folder.try_lock(names.LOCK, token) for folder in folders]
        if None in taken:
            events.warn(f"{topology.location} has no file locks, so a second job there would take the run over")
        is_nameless = any(folder.lock is not None and folder.lock.is_nameless for folder in folders)
        ours = (token.encode(), b"") if any(topology.group.all_gather("lock", is_nameless)) else (token.encode(),)
        # A stale listing may have hidden that two of our own volumes are one.
        folders = [
            folder
            for folder, is_taken in zip(folders, taken, strict=True)
            if is_taken is False and folder.read(names.LOCK, 0, len(token)).tobytes() not in ours
        ]
        waited_s = topology.runtime.monotonic() - start_s
        for folder in folders:
            beats[folder].add(folder.heartbeat(names.LOCK))
            if waited_s > min(_LOCK_PATIENCE_S if len(beats[folder]) > 1 else _LOCK_LEASE_S, most_s):
                raise CheckpointError(
                    f"another live job is using {folder.location}. Stop it, or give this job a folder of its own."
                )
            if waited_s > _LOCK_PATIENCE_S and not has_told:
                has_told = True
                events.say(
                    f"{folder.location} is locked by a job that shows no sign of life; waiting up to "
                    f"{min(_LOCK_LEASE_S, most_s):g} s for the lock to lapse"
                )
        if not any(topology.group.all_gather("lock", bool(folders))):
            return
        topology.runtime.sleep(0.05 if waited_s < _LOCK_PATIENCE_S else 0.5)


def unlock(topology: Topology) -> None:
    """Give up the locks of `lock`."""
    for storage in topology.storages.values():
        if isinstance(storage, Folder):
            storage.unlock()
