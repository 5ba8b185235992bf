"""Laying out and writing redundancy."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from relume._engine.catalog.catalog import Catalog, StoredFile
from relume._engine.cluster.topology import Topology
from relume._engine.cluster.transfer import Read, Request, Transfer, run_transfers
from relume._format import names
from relume._format.container import DataFile
from relume._format.redundancy import RedundancySet, Scheme
from relume._format.sizes import sizes
from relume._redundancy.schemes import group_slots
from relume._redundancy.stripes import Stripe, cell_bytes_for, holdings, parity_cell_bytes, parity_file
from relume._storage import Bytes, Writer
from relume.errors import _DamageError


class PlannedSet(NamedTuple):
    """A redundancy set, and where it is to be written."""

    redundancy_set: RedundancySet
    slots: list[int]
    """The slot at each position."""
    intact: Collection[str] = ()
    """The files that are there already, with all their copies."""


def lay_out(
    topology: Topology, scheme: Scheme, homes: Mapping[int, Sequence[DataFile]], prefix: str
) -> list[PlannedSet]:
    """Redundancy sets for the files that each slot has. Their names start with `prefix`."""
    planned: list[PlannedSet] = []
    for group in group_slots(topology.nodes, scheme.width):
        # Files of one label go together, so that parity over frozen files can outlive a checkpoint.
        layers: defaultdict[tuple[str, int], dict[int, DataFile]] = defaultdict(dict)
        for position, (slot, has_files) in enumerate(group):
            for file in homes.get(slot, ()) if has_files else ():
                depth = 0
                while position in layers[names.label(file.name), depth]:
                    depth += 1
                layers[names.label(file.name), depth][position] = file
        for _, layer in sorted(layers.items()):
            files = tuple((layer[at].name, layer[at].size_bytes) if at in layer else None for at in range(len(group)))
            cell_bytes = cell_bytes_for(scheme, max(file.size_bytes for file in layer.values()))
            redundancy_set = RedundancySet(f"{prefix}-{len(planned)}", scheme, cell_bytes, files)
            planned.append(PlannedSet(redundancy_set, [position.slot for position in group]))
    return planned


def register_copies(topology: Topology, catalog: Catalog, planned: Sequence[PlannedSet]) -> set[tuple[int, str]]:
    """Enter the files of sets that have been written in the catalog. Returns the volume and name of each."""
    written = set()
    for redundancy_set, slots, intact in planned:
        for position, slot in enumerate(slots):
            for name, size_bytes, _ in holdings(redundancy_set, position):
                if not intact or names.original(name) not in intact:
                    catalog.add_copy(copy := StoredFile(topology.slots[slot].volume, name, size_bytes))
                    written.add(copy[:2])
    return written


def read_whole(topology: Topology, slot: int, name: str, offset: int, size_bytes: int) -> Bytes:
    """A range of a file, which must all be there."""
    data = topology.folder(slot).read(name, offset, size_bytes, topology.runtime.scratch)
    if len(data) < size_bytes:
        raise _DamageError(
            f"{name} in {topology.folder(slot).location} is shorter than it was, so something else has changed it"
        )
    return data


class _Output:
    """A file written from start to end, in whole pages so that direct I/O takes them."""

    def __init__(self, topology: Topology, open_writer: Callable[[], Writer], size_bytes: int) -> None:
        self._topology = topology
        self._open_writer = open_writer
        self._size_bytes = size_bytes
        self._buffer: Bytes | None = None
        self._writer: Writer | None = None
        self._written_bytes = self._waiting_bytes = 0

    def _write(self, data: Bytes) -> None:
        self._writer = self._writer or self._open_writer()
        self._writer.write(self._written_bytes, data)
        self._written_bytes += len(data)

    def finish(self) -> None:
        if self._writer is not None:
            self._writer.finish()

    def copy(self, parts: list[Bytes]) -> None:
        self._write(parts[0])

    def append(self, size_bytes: int, fill: Callable[[Bytes], object]) -> None:
        whole_bytes = sizes.block_bytes // 2
        buffer = self._topology.runtime.buffer(whole_bytes + size_bytes) if self._buffer is None else self._buffer
        end = self._waiting_bytes + size_bytes
        fill(buffer[self._waiting_bytes : end])
        ready = end if self._written_bytes + end == self._size_bytes else end - end % whole_bytes
        if ready:
            self._write(buffer[:ready])
            buffer[: end - ready] = buffer[ready:end]
        self._waiting_bytes = end - ready
        self._buffer = buffer if self._written_bytes < self._size_bytes else None


class _Protection:
    """A rank's share of writing some redundancy sets. No file is made until its transfers are handled."""

    def __init__(self, topology: Topology, planned: Sequence[PlannedSet], writers: ExitStack, rank: int) -> None:
        self.folders: set[tuple[int, str]] = set()
        self._topology = topology
        self._planned = planned
        self._mine = [
            (each, at) for each in planned for at, slot in enumerate(each.slots) if topology.slots[slot].rank == rank
        ]
        self._writers = writers
        self._outputs: list[_Output] = []

    def _output(self, slot: int, name: str, size_bytes: int) -> _Output:
        self.folders.add((slot, name.rpartition("/")[0]))

        def create() -> Writer:
            return self._writers.enter_context(self._topology.folder(slot).create(name, size_bytes))

        self._outputs.append(_Output(self._topology, create, size_bytes))
        return self._outputs[-1]

    def finish(self) -> None:
        while self._outputs:
            self._outputs.pop().finish()

    def copies(self, *, of_parity: bool) -> Iterator[Transfer]:
        for (redundancy_set, slots, intact), position in self._mine:
            for name, size_bytes, source in holdings(redundancy_set, position):
                is_due = name.startswith(redundancy_set.name) == of_parity and names.original(name) not in intact
                if source != position and is_due:
                    copy = self._output(slots[position], name, size_bytes).copy
                    for offset in range(0, size_bytes, sizes.block_bytes):
                        span = offset, min(sizes.block_bytes, size_bytes - offset)
                        yield Transfer([Request(slots[source], names.original(name), *span)], copy)

    def _parity_files(self) -> Iterator[tuple[PlannedSet, int, _Output, int]]:
        """Each position of this rank that holds parity, its file, and its number of rows."""
        for plan, position in self._mine:
            if (file := parity_file(plan.redundancy_set, position)) and file[0] not in plan.intact:
                output = self._output(plan.slots[position], *file)
                yield plan, position, output, _rows(plan.redundancy_set, position)

    def single_parity(self) -> Iterator[Transfer]:
        """Where a stripe has one parity cell, its holder computes it."""

        def seal(output: _Output, stripe: Stripe, size_bytes: int, parts: list[Bytes]) -> None:
            output.append(size_bytes, lambda out: stripe.seal(parts, [out]))

        for plan, position, output, rows in self._parity_files():
            for row in range(rows):
                stripe, _ = Stripe.of_parity(plan.redundancy_set, position, row)
                yield Transfer(
                    _data_of(plan, stripe), partial(seal, output, stripe, parity_cell_bytes(plan.redundancy_set))
                )

    def write_multiple_parity(self, read: Read) -> None:
        """Where it has several, the holder of the first computes them all, and the others fetch theirs from it."""
        topology, planned, files = self._topology, self._planned, list(self._parity_files())
        row_bytes: Counter[int] = Counter()
        for redundancy_set, slots, _ in planned:
            for slot in slots:
                row_bytes[topology.slots[slot].rank] += redundancy_set.scheme.parity * parity_cell_bytes(redundancy_set)
        step = max(1, 4 * sizes.block_bytes // max(row_bytes.values()))
        buffer = topology.runtime.kept_buffer("parity", step * row_bytes[topology.group.rank])
        sealed: dict[tuple[str, int], Bytes] = {}

        def take(output: _Output, parts: list[Bytes]) -> None:
            output.append(len(parts[0]), lambda out: np.copyto(out, parts[0]))

        for first in range(0, max(_rows(each.redundancy_set, 0) for each in planned), step):
            encoding, fetching = [], []
            used_bytes = 0
            for plan, position, output, rows in files:
                scheme, size_bytes = plan.redundancy_set.scheme, parity_cell_bytes(plan.redundancy_set)
                for cell in range(first * scheme.parity, min(first + step, rows) * scheme.parity):
                    stripe, number = Stripe.of_parity(plan.redundancy_set, position, cell)
                    cells = stripe.cells()[scheme.data :]
                    request = Request(plan.slots[cells[0].position], *cells[number][1:])
                    fetching.append(Transfer([request], partial(take, output)))
                    if number == 0:
                        outs = [buffer[used_bytes + at * size_bytes :][:size_bytes] for at in range(scheme.parity)]
                        used_bytes += scheme.parity * size_bytes
                        sealed.update({(each.name, each.offset): out for each, out in zip(cells, outs, strict=True)})
                        encoding.append(Transfer(_data_of(plan, stripe), partial(stripe.seal, outs=outs)))
            run_transfers(topology, encoding, read)
            run_transfers(topology, fetching, lambda slot, name, offset, size_bytes: sealed.pop((name, offset)))


def _rows(redundancy_set: RedundancySet, position: int) -> int:
    file = parity_file(redundancy_set, position)
    return file[1] // (redundancy_set.scheme.parity * parity_cell_bytes(redundancy_set)) if file else 0


def _data_of(plan: PlannedSet, stripe: Stripe) -> list[Request]:
    return [Request(plan.slots[cell.position], *cell[1:]) for cell in stripe.cells()[: plan.redundancy_set.scheme.data]]


def protect(topology: Topology, planned: Sequence[PlannedSet], read: Read, uncommitted: str | None = None) -> None:
    """Collective. Each rank writes and syncs what its positions hold; `read` serves the data files.

    All of `planned` have one scheme. Any failure must lead the caller to drop the checkpoint `uncommitted`.
    """
    scheme, rank = planned[0].redundancy_set.scheme if planned else Scheme(), topology.group.rank
    ranks = [{topology.slots[slot].rank for slot in each.slots} for each in planned]
    neighbours = {peer for members in ranks if rank in members for peer in members} - {rank}
    near = [each for each, members in zip(planned, ranks, strict=True) if not neighbours.isdisjoint(members)]
    files = (name for each in planned for name in each.redundancy_set.file_names)
    is_new = all(names.checkpoint_of(name) == uncommitted for name in files)
    with ExitStack() as writers:
        protection = _Protection(topology, planned, writers, rank)
        peers = {peer: _Protection(topology, near, writers, peer) for peer in neighbours}

        def carry(transfers: Callable[[_Protection], Iterable[Transfer]], read: Read) -> None:
            theirs = {peer: list(transfers(each)) for peer, each in peers.items()}
            run_transfers(topology, list(transfers(protection)), read, theirs)

        def finish() -> None:
            if not is_new:  # a peer whose read has failed has sent zeros, which must get no name that counts
                topology.group.all_gather("carried")
            protection.finish()

        if scheme.parity > 1:
            protection.write_multiple_parity(read)
        else:
            carry(lambda each: [*each.single_parity(), *each.copies(of_parity=False)], read)
        finish()
        if scheme.copies > 1 and scheme.parity:
            carry(lambda each: each.copies(of_parity=True), partial(read_whole, topology))
            finish()
    for slot, folder in sorted(protection.folders):
        topology.folder(slot).sync(folder)
