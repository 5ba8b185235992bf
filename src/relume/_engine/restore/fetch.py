"""Verified blocks, from wherever they can be had: this disk, a peer's, parity, and then the archive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

import numpy as np

from relume._engine.catalog.catalog import Catalog, Copy
from relume._engine.cluster.topology import Job
from relume._engine.cluster.transfer import Errand, Request, run_errands
from relume._format.container import INDEX, DataFile
from relume._redundancy.stripes import Stripe
from relume._storage import Bytes, Storage, check_lease, is_damage
from relume.errors import _DamageError, _UnreachableError


class Need:
    """A block, and what to do with it once it has passed its checksum."""

    __slots__ = ("block", "deliver", "file", "is_met")

    def __init__(self, file: DataFile, block: int, deliver: Callable[[Bytes], object]) -> None:
        self.file, self.block, self.deliver = file, block, deliver
        self.is_met = False


def read_or_nothing(storage: Storage, name: str, offset: int, size_bytes: int, scratch: Bytes) -> Bytes:
    """A damaged file reads as empty, which no checksum accepts."""
    try:
        return storage.read(name, offset, size_bytes, scratch)
    except OSError as error:
        if not is_damage(error):
            raise
        return np.empty(0, np.uint8)


def _is_gone(storage: Storage, name: str) -> bool:
    with suppress(OSError):
        return not storage.exists(name)
    return False


def _part(block: int) -> str:
    return "the index" if block == INDEX else f"block {block}"


def verified_chunks(storage: Storage, name: str, file: DataFile, scratch: Bytes) -> Iterator[Bytes]:
    """One copy of a file from start to end. Each chunk is valid until the next."""

    def sound(block: int, index: bytes) -> Bytes:
        data = read_or_nothing(storage, name, *file.span(block), scratch)
        if file.is_sound(block, data, index):
            return data
        fault = "it is missing" if _is_gone(storage, name) else f"{_part(block)} fails its checksum"
        raise _DamageError(f"{name} in {storage.location}: {fault}")

    index = sound(INDEX, b"").tobytes()
    for block in range(file.blocks):
        yield sound(block, index)
    yield np.frombuffer(index, np.uint8)


def is_intact(chunks: Iterator[Bytes]) -> bool:
    try:
        for _ in chunks:
            pass
    except _DamageError:
        return False
    return True


class Fetcher:
    def __init__(self, job: Job, catalog: Catalog, archive: Storage | None = None) -> None:
        self.job = job
        self.damaged: set[tuple[int, str]] = set()
        """The site and name of each copy that failed this rank."""
        self.sources: set[str] = set()
        self._catalog = catalog
        self._archive = archive
        self._indexes: dict[DataFile, bytes] = {}

    def fetch(self, needs: Sequence[Need]) -> None:
        """Collective. Delivers each need once, on any thread and in any order, or raises."""
        unknown = dict.fromkeys(need.file for need in needs if need.file not in self._indexes)
        self._meet([Need(file, INDEX, partial(self._keep_index, file)) for file in unknown])
        self._meet(needs)

    def _keep_index(self, file: DataFile, data: Bytes) -> None:
        self._indexes[file] = data.tobytes()

    def _meet(self, needs: Sequence[Need]) -> None:
        self.job.machine.map(self._from_disk, needs)
        if not any(self.job.group.share("fetch", not all(need.is_met for need in needs))):
            return
        for make in (self._from_peer, self._from_parity):
            for turn in count():
                errands = [errand for need in needs if not need.is_met for errand in make(need, turn)]
                if not any(self.job.group.share("fetch", bool(errands))):
                    break
                run_errands(self.job, errands, self._serve)
        if self._archive is not None:
            self.job.machine.map(
                partial(self._from_archive, self._archive), [need for need in needs if not need.is_met]
            )
        if unmet := next((need for need in needs if not need.is_met), None):
            storages = self.job.storages
            copies = self._copies(unmet.file.name)
            is_missing = all(copy.site in storages and _is_gone(storages[copy.site], copy.name) for copy in copies)
            fault = "it is missing" if is_missing else f"{_part(unmet.block)} fails its checksum"
            raise _DamageError(f"{unmet.file.name}: {fault}, and no copy or parity makes up for that")

    def _offer(self, need: Need, data: Bytes, source: str, copy: Copy | None = None) -> None:
        if need.file.is_sound(need.block, data, self._indexes.get(need.file, b"")):
            check_lease()  # the memory of a restore that was broken off is the program's again
            need.deliver(data)
            need.is_met = True
            self.sources.add(source)
        elif copy is not None:
            self.damaged.add((copy.site, copy.name))

    def _copies(self, name: str) -> list[Copy]:
        return self._catalog.inventory.get(name, [])

    def _serve(self, seat: int, name: str, offset: int, size_bytes: int) -> Bytes:
        storage = self.job.storages[self.job.seats[seat].site]
        return read_or_nothing(storage, name, offset, size_bytes, self.job.machine.scratch)

    def _from_disk(self, need: Need) -> None:
        for copy in self._copies(need.file.name):
            if copy.site in self.job.storages and not need.is_met:
                span = need.file.span(need.block)
                data = read_or_nothing(self.job.storages[copy.site], copy.name, *span, self.job.machine.scratch)
                self._offer(need, data, "local", copy)

    def _from_peer(self, need: Need, turn: int) -> list[Errand]:
        # Another rank at our own site is worth asking too: our view of it may be stale.
        seats = [
            (seat, copy)
            for step in (0, 1)
            for copy in self._copies(need.file.name)
            if step < len(self.job.sites[copy.site]) and not self.job.is_mine(seat := self.job.seat_at(copy.site, step))
        ]
        if turn >= len(seats):
            return []
        seat, copy = seats[turn]
        request = Request(seat, copy.name, *need.file.span(need.block))
        return [Errand([request], lambda parts: self._offer(need, parts[0], "peer", copy))]

    def _from_parity(self, need: Need, turn: int) -> list[Errand]:
        communities = [each for each in self._catalog.communities_with(need.file.name) if each.scheme.parity]
        # As for copies, a second pass reads through other ranks of each site, whose view may be fresher.
        passes = 2 if len(self.job.sites) < len(self.job.seats) else 1
        if turn >= passes * len(communities):
            return []
        step, number = divmod(turn, len(communities))
        community = communities[number]
        position, cell_bytes = community.position_of(need.file.name), community.cell_bytes
        if community.files[position] != (need.file.name, need.file.size_bytes):
            return []
        offset, size_bytes = need.file.span(need.block)
        cells = range(offset // cell_bytes, (offset + size_bytes - 1) // cell_bytes + 1)
        mended: list[Bytes] = []

        def handle(cell: int, stripe: Stripe, slot: int, slots: list[int], parts: list[Bytes]) -> None:
            found: dict[int, list[Bytes]] = {}
            for at, part in zip(slots, parts, strict=True):
                found.setdefault(at, []).append(part)
            if (data := stripe.mend(found, slot)) is not None:
                start = cell * cell_bytes
                mended.append(data[max(offset - start, 0) : offset + size_bytes - start].copy())
            if cell == cells[-1] and mended:
                self._offer(need, np.concatenate(mended), "parity")
                mended.clear()

        errands = []
        for cell in cells:
            stripe, slot = Stripe.of_data(community, position, cell)
            # Every copy of every cell, since any of them may turn out to be damaged.
            asked = [
                (at, Request(self.job.seat_at(copy.site, step), copy.name, each.offset, each.size_bytes))
                for at, each in enumerate(stripe.cells())
                for copy in self._copies(each.name)[: community.scheme.copies + 2]
                if each.size_bytes
            ]
            slots = [at for at, _ in asked]
            errands.append(Errand([request for _, request in asked], partial(handle, cell, stripe, slot, slots)))
        return errands

    def _from_archive(self, archive: Storage, need: Need) -> None:
        try:
            data = read_or_nothing(archive, need.file.name, *need.file.span(need.block), self.job.machine.scratch)
        except OSError as error:
            raise _UnreachableError(f"the archive can't be read: {error}") from error
        self._offer(need, data, "archive")
