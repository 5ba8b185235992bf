"""Verified blocks, from wherever they can be had: this disk, a peer's, parity, and then the archive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TypeVar

import numpy as np
import xxhash

from relume._engine.catalog.catalog import Catalog, StoredFile
from relume._engine.cluster.topology import Topology
from relume._engine.cluster.transfer import Request, Transfer, run_transfers
from relume._engine.restore.deltas import sources
from relume._engine.runtime import Runtime
from relume._format.container import INDEX, DataFile
from relume._redundancy.stripes import Stripe
from relume._storage import Bytes, Source, check_cancelled, is_damage
from relume._storage.held import HeldFiles
from relume.errors import _DamageError, _UnreachableError

_BLOCKS_A_TURN = 8
_Range = tuple[str, int, int]
"""A file's name, an offset and a size."""
_Copy = TypeVar("_Copy", bound=tuple[Source, str, DataFile])


class BlockRead:
    """A block, and what to do with it once it has passed its checksum."""

    __slots__ = ("block", "deliver", "file", "is_met")

    def __init__(self, file: DataFile, block: int, deliver: Callable[[Bytes], object]) -> None:
        self.file, self.block, self.deliver = file, block, deliver
        self.is_met = False


def read_or_nothing(storage: Source, name: str, offset: int, size_bytes: int, scratch: Bytes) -> Bytes:
    """A damaged file reads as empty, which no checksum accepts."""
    try:
        return storage.read(name, offset, size_bytes, scratch)
    except OSError as error:
        if not is_damage(error):
            raise
        return np.empty(0, np.uint8)


def _is_gone(storage: Source, name: str) -> bool:
    with suppress(OSError):
        return not storage.exists(name)
    return False


def _part(block: int) -> str:
    return "the index" if block == INDEX else f"block {block}"


def verified_chunks(
    storage: Source, name: str, file: DataFile, scratch: Bytes, parts: range | None = None
) -> Iterator[Bytes]:
    """One copy of a file, or the blocks `parts` of it, and then its index. Each chunk is valid until the next."""

    def sound(block: int, index: bytes) -> Bytes:
        data = read_or_nothing(storage, name, *file.span(block), scratch)
        if file.is_sound(block, data, index):
            return data
        fault = "it is missing" if _is_gone(storage, name) else f"{_part(block)} fails its checksum"
        raise _DamageError(f"{name} in {storage.location}: {fault}")

    index = sound(INDEX, b"").tobytes()
    for block in parts or range(file.blocks):
        yield sound(block, index)
    yield np.frombuffer(index, np.uint8)


def is_intact(chunks: Iterator[Bytes]) -> bool:
    """Whether `verified_chunks` gets to its end."""
    try:
        for _ in chunks:
            pass
    except _DamageError:
        return False
    return True


def not_intact(runtime: Runtime, copies: Sequence[_Copy], threads: int | None = None) -> list[_Copy]:
    """Those of the copies, each with its place, its name there and its file, that fail a checksum or are gone."""
    intact: set[int] = set()

    def check(at: int) -> None:
        source, name, file = copies[at]
        if is_intact(verified_chunks(source, name, file, runtime.scratch)):
            intact.add(at)

    runtime.map(check, range(len(copies)), threads)
    return [each for at, each in enumerate(copies) if at not in intact]


class Fetcher:
    """Reads blocks, and delivers only those that pass their checksums. `_offer` is the one way to live memory."""

    def __init__(
        self, topology: Topology, catalog: Catalog, archive: Source | None = None, held: HeldFiles | None = None
    ) -> None:
        self.topology = topology
        self.damaged: set[tuple[int, str]] = set()
        """The volume and name of each copy that failed this rank."""
        self.sources: set[str] = set()
        self._catalog = catalog
        self._archive, self._held = archive, held
        self._volumes = sources(topology, catalog, held)
        self._indexes: dict[DataFile, bytes] = {}

    def fetch(self, reads: Sequence[BlockRead]) -> None:
        """Collective. Delivers each need once, on any thread and in any order, or raises."""
        unknown = dict.fromkeys(read.file for read in reads if read.file not in self._indexes)
        self._meet([BlockRead(file, INDEX, partial(self._keep_index, file)) for file in unknown])
        self._meet(reads)

    def _keep_index(self, file: DataFile, data: Bytes) -> None:
        self._indexes[file] = data.tobytes()

    def _meet(self, reads: Sequence[BlockRead]) -> None:
        runtime = self.topology.runtime
        if (held := self._held) is not None:
            runtime.map(partial(self._from_held, held), [read for read in reads if read.file.name in held])
            reads = [read for read in reads if not read.is_met]
        # More threads than cores would push each other's blocks out of the processor's cache.
        runtime.map(self._from_cache, reads, runtime.cores)
        runtime.map(self._from_disk, [read for read in reads if not read.is_met], self.topology.io_threads)
        for make in (self._from_peer, self._from_parity):
            for turn in count():
                reads = [read for read in reads if not read.is_met]
                transfers = [transfer for read in reads for transfer in make(read, turn)]
                lack, ask = zip(*self.topology.group.all_gather("fetch", [bool(reads), bool(transfers)]), strict=True)
                if not any(lack):
                    return
                if not any(ask):
                    break
                run_transfers(self.topology, transfers, self._serve)
        if (archive := self._archive) is not None:
            if self.topology.group.size > 1:
                _share_downloads(self.topology, archive, [self._download(read) for read in reads if not read.is_met])
            runtime.map(partial(self._from_archive, archive), [read for read in reads if not read.is_met])
        if unmet := next((read for read in reads if not read.is_met), None):
            storages = self._volumes
            copies = self._catalog.copies(unmet.file.name)
            is_missing = all(copy.volume in storages and _is_gone(storages[copy.volume], copy.name) for copy in copies)
            fault = "it is missing" if is_missing else f"{_part(unmet.block)} fails its checksum"
            raise _DamageError(f"{unmet.file.name}: {fault}, and no copy or parity makes up for that")

    def _offer(self, read: BlockRead, data: Bytes, source: str, copy: StoredFile | None = None) -> None:
        if read.file.is_sound(read.block, data, self._indexes.get(read.file, b"")):
            check_cancelled()  # the memory of a restore that was broken off is the program's again
            read.deliver(data)
            read.is_met = True
            self.sources.add(source)
        elif copy is not None:
            self.damaged.add((copy.volume, copy.name))

    def _serve(self, slot: int, name: str, offset: int, size_bytes: int) -> Bytes:
        storage = self._volumes[self.topology.slots[slot].volume]
        return read_or_nothing(storage, name, offset, size_bytes, self.topology.runtime.scratch)

    def _from_held(self, held: HeldFiles, read: BlockRead) -> None:
        data = read_or_nothing(held, read.file.name, *read.file.span(read.block), self.topology.runtime.scratch)
        self._offer(read, data, "local")

    def _from_cache(self, read: BlockRead) -> None:
        """A block that is not in the page cache is left to the disk, and so is whatever goes wrong here."""
        storages, data = self._volumes, (scratch := self.topology.runtime.scratch)[:0]
        if copy := next((each for each in self._catalog.copies(read.file.name) if each.volume in storages), None):
            with suppress(OSError):
                data = storages[copy.volume].read_cached(copy.name, *read.file.span(read.block), scratch)
            self._offer(read, data, "local")

    def _from_disk(self, read: BlockRead) -> None:
        for copy in self._catalog.copies(read.file.name):
            if copy.volume in self._volumes and not read.is_met:
                storage, span = self._volumes[copy.volume], read.file.span(read.block)
                data = read_or_nothing(storage, copy.name, *span, self.topology.runtime.scratch)
                self._offer(read, data, "local", copy)

    def _from_peer(self, read: BlockRead, turn: int) -> list[Transfer]:
        # Another rank at our own volume is worth asking too: our view of it may be stale.
        slots = [
            (slot, copy)
            for step in (0, 1)
            for copy in self._catalog.copies(read.file.name)
            if step < len(self.topology.volumes[copy.volume])
            and not self.topology.is_mine(slot := self.topology.slot_at(copy.volume, step))
        ]
        if turn >= len(slots):
            return []
        slot, copy = slots[turn]
        request = Request(slot, copy.name, *read.file.span(read.block))
        return [Transfer([request], lambda parts: self._offer(read, parts[0], "peer", copy))]

    def _from_parity(self, read: BlockRead, turn: int) -> list[Transfer]:
        sets = [each for each in self._catalog.sets_with(read.file.name) if each.scheme.parity]
        # As for copies, a second pass reads through other ranks of each volume, whose view may be fresher.
        passes = 2 if len(self.topology.volumes) < len(self.topology.slots) else 1
        if turn >= passes * len(sets):
            return []
        step, number = divmod(turn, len(sets))
        redundancy_set = sets[number]
        position, cell_bytes = redundancy_set.position_of(read.file.name), redundancy_set.cell_bytes
        if redundancy_set.files[position] != (read.file.name, read.file.size_bytes):
            return []
        offset, size_bytes = read.file.span(read.block)
        cells = range(offset // cell_bytes, (offset + size_bytes - 1) // cell_bytes + 1)
        repaired: list[Bytes] = []

        def handle(cell: int, stripe: Stripe, slot: int, slots: list[int], parts: list[Bytes]) -> None:
            found: dict[int, list[Bytes]] = {}
            for at, part in zip(slots, parts, strict=True):
                found.setdefault(at, []).append(part)
            if (data := stripe.rebuild(found, slot)) is not None:
                start = cell * cell_bytes
                repaired.append(data[max(offset - start, 0) : offset + size_bytes - start].copy())
            if cell == cells[-1] and repaired:
                self._offer(read, np.concatenate(repaired), "parity")
                repaired.clear()

        transfers = []
        for cell in cells:
            stripe, slot = Stripe.of_data(redundancy_set, position, cell)
            # Every copy of every cell, since any of them may turn out to be damaged.
            asked = [
                (at, Request(self.topology.slot_at(copy.volume, step), copy.name, each.offset, each.size_bytes))
                for at, each in enumerate(stripe.cells())
                for copy in self._catalog.copies(each.name)[: redundancy_set.scheme.copies + 2]
                if each.size_bytes
            ]
            slots = [at for at, _ in asked]
            transfers.append(Transfer([request for _, request in asked], partial(handle, cell, stripe, slot, slots)))
        return transfers

    def _download(self, read: BlockRead) -> Transfer:
        request = Request(0, read.file.name, *read.file.span(read.block))
        return Transfer([request], lambda parts: self._offer(read, parts[0], "archive"))

    def _from_archive(self, archive: Source, read: BlockRead) -> None:
        try:
            data = read_or_nothing(archive, read.file.name, *read.file.span(read.block), self.topology.runtime.scratch)
        except OSError as error:
            raise _UnreachableError(f"the archive can't be read: {error}") from error
        self._offer(read, data, "archive")


def _share_downloads(topology: Topology, archive: Source, transfers: Sequence[Transfer]) -> None:
    """Collective. Where several ranks need one block from the archive, one downloads it and passes it on.

    Each transfer has one range, whose slot means nothing. A download that fails arrives as zeros.
    """
    group = topology.group
    questions = defaultdict(list)
    for number, transfer in enumerate(transfers):
        _, name, offset, size_bytes = transfer.requests[0]
        downloader = xxhash.xxh3_64_intdigest(f"{name} {offset}".encode()) % group.size
        questions[downloader].append((number, name, offset, size_bytes))
    askers: defaultdict[_Range, list[tuple[int, int]]] = defaultdict(list)
    for rank, theirs in group.all_to_all("downloads", questions).items():
        for number, name, offset, size_bytes in theirs:
            askers[name, offset, size_bytes].append((rank, number))
    shared = sorted(wanted for wanted, its in askers.items() if len(its) > 1)
    answers = defaultdict(list)
    for at, wanted in enumerate(shared):
        for rank, number in askers[wanted]:
            answers[rank].append((at // _BLOCKS_A_TURN, number))
    slots = {slot.rank: number for number, slot in enumerate(topology.slots)}
    turns = defaultdict(list)
    for rank, theirs in sorted(group.all_to_all("downloads", answers).items()):
        for turn, number in theirs:
            (request,), handle = transfers[number]
            turns[turn].append(Transfer([Request(slots[rank], *request[1:])], handle))
    held: dict[_Range, Bytes] = {}

    def download(wanted: _Range) -> None:
        held[wanted] = np.empty(0, np.uint8)
        with suppress(OSError):
            held[wanted] = archive.read(*wanted)

    for turn, first in enumerate(range(0, max(group.all_gather("downloads", len(shared))), _BLOCKS_A_TURN)):
        held.clear()
        topology.runtime.map(download, shared[first : first + _BLOCKS_A_TURN])
        run_transfers(topology, turns[turn], lambda slot, *wanted: held[wanted])
