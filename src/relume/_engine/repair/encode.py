"""Laying out and writing redundancy."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from relume._engine.catalog.catalog import Catalog, Copy
from relume._engine.cluster.topology import Job
from relume._engine.cluster.transfer import Errand, Read, Request, run_errands
from relume._format import names
from relume._format.container import BLOCK_BYTES, DataFile
from relume._format.redundancy import Community, Scheme
from relume._redundancy.placement import place
from relume._redundancy.stripes import Stripe, cell_bytes_for, holdings, parity_cell_bytes, parity_file
from relume._storage import Bytes, Writer
from relume.errors import _DamageError

_BATCH_BYTES = 4 * BLOCK_BYTES


class Seated(NamedTuple):
    community: Community
    seats: list[int]
    """The seat at each position."""


def lay_out(job: Job, scheme: Scheme, homes: Mapping[int, Sequence[DataFile]], prefix: str) -> list[Seated]:
    """Communities for the files that each seat has. Their names start with `prefix`."""
    planned: list[Seated] = []
    for group in place(job.nodes, scheme.width):
        # Files of one label go together, so that parity over frozen files can outlive a checkpoint.
        layers: defaultdict[tuple[str, int], dict[int, DataFile]] = defaultdict(dict)
        for position, (seat, has_files) in enumerate(group):
            for file in homes.get(seat, ()) if has_files else ():
                depth = 0
                while position in layers[names.label(file.name), depth]:
                    depth += 1
                layers[names.label(file.name), depth][position] = file
        for _, layer in sorted(layers.items()):
            files = tuple((layer[at].name, layer[at].size_bytes) if at in layer else None for at in range(len(group)))
            cell_bytes = cell_bytes_for(scheme, max(file.size_bytes for file in layer.values()))
            community = Community(f"{prefix}-{len(planned)}", scheme, cell_bytes, files)
            planned.append(Seated(community, [position.seat for position in group]))
    return planned


def take_stock(job: Job, catalog: Catalog, planned: Sequence[Seated]) -> None:
    for community, seats in planned:
        for position, seat in enumerate(seats):
            for name, size_bytes, _ in holdings(community, position):
                catalog.add_copy(Copy(job.seats[seat].site, name, size_bytes))


def read_whole(job: Job, seat: int, name: str, offset: int, size_bytes: int) -> Bytes:
    data = job.folder(seat).read(name, offset, size_bytes, job.machine.scratch)
    if len(data) < size_bytes:
        raise _DamageError(f"{name} is shorter than it was")
    return data


class _Output:
    """A file written from start to end, in whole pages so that direct I/O takes them."""

    def __init__(self, job: Job, open_writer: Callable[[], Writer], size_bytes: int) -> None:
        self._job = job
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
        whole_bytes = BLOCK_BYTES // 2
        buffer = self._job.machine.buffer(whole_bytes + size_bytes) if self._buffer is None else self._buffer
        end = self._waiting_bytes + size_bytes
        fill(buffer[self._waiting_bytes : end])
        ready = end if self._written_bytes + end == self._size_bytes else end - end % whole_bytes
        if ready:
            self._write(buffer[:ready])
            buffer[: end - ready] = buffer[ready:end]
        self._waiting_bytes = end - ready
        self._buffer = buffer if self._written_bytes < self._size_bytes else None


class _Protection:
    def __init__(self, job: Job, planned: Sequence[Seated], writers: ExitStack) -> None:
        self.folders: set[tuple[int, str]] = set()
        self._job = job
        self._planned = planned
        self._mine = [(each, at) for each in planned for at, seat in enumerate(each.seats) if job.is_mine(seat)]
        self._writers = writers
        self._outputs: list[_Output] = []

    def _output(self, seat: int, name: str, size_bytes: int) -> _Output:
        self.folders.add((seat, name.rpartition("/")[0]))
        create = partial(self._job.folder(seat).create, name, size_bytes)
        self._outputs.append(_Output(self._job, lambda: self._writers.enter_context(create()), size_bytes))
        return self._outputs[-1]

    def finish(self) -> None:
        self._job.group.share("carried")  # a peer whose read failed has sent zeros, which must get no name
        while self._outputs:
            self._outputs.pop().finish()

    def copies(self, *, of_parity: bool) -> Iterator[Errand]:
        for (community, seats), position in self._mine:
            for name, size_bytes, source in holdings(community, position):
                if source != position and name.startswith(community.name) == of_parity:
                    copy = self._output(seats[position], name, size_bytes).copy
                    for offset in range(0, size_bytes, BLOCK_BYTES):
                        span = offset, min(BLOCK_BYTES, size_bytes - offset)
                        yield Errand([Request(seats[source], names.original(name), *span)], copy)

    def _parity_files(self) -> Iterator[tuple[Seated, int, _Output, int]]:
        """Each position of this rank that holds parity, its file, and its number of rows."""
        for seated, position in self._mine:
            if file := parity_file(seated.community, position):
                yield seated, position, self._output(seated.seats[position], *file), _rows(seated.community, position)

    def single_parity(self) -> Iterator[Errand]:
        """Where a stripe has one parity cell, its holder computes it."""

        def seal(output: _Output, stripe: Stripe, size_bytes: int, parts: list[Bytes]) -> None:
            output.append(size_bytes, lambda out: stripe.seal(parts, [out]))

        for seated, position, output, rows in self._parity_files():
            for row in range(rows):
                stripe, _ = Stripe.of_parity(seated.community, position, row)
                yield Errand(
                    _data_of(seated, stripe), partial(seal, output, stripe, parity_cell_bytes(seated.community))
                )

    def write_multiple_parity(self, read: Read) -> None:
        """Where it has several, the holder of the first computes them all, and the others fetch theirs from it."""
        job, planned, files = self._job, self._planned, list(self._parity_files())
        row_bytes: Counter[int] = Counter()
        for community, seats in planned:
            for seat in seats:
                row_bytes[job.seats[seat].rank] += community.scheme.parity * parity_cell_bytes(community)
        step = max(1, _BATCH_BYTES // max(row_bytes.values()))
        buffer = job.machine.kept_buffer("parity", step * row_bytes[job.group.rank])
        sealed: dict[tuple[str, int], Bytes] = {}

        def take(output: _Output, parts: list[Bytes]) -> None:
            output.append(len(parts[0]), lambda out: np.copyto(out, parts[0]))

        for first in range(0, max(_rows(each.community, 0) for each in planned), step):
            encoding, fetching = [], []
            used_bytes = 0
            for seated, position, output, rows in files:
                scheme, size_bytes = seated.community.scheme, parity_cell_bytes(seated.community)
                for cell in range(first * scheme.parity, min(first + step, rows) * scheme.parity):
                    stripe, number = Stripe.of_parity(seated.community, position, cell)
                    places = stripe.cells()[scheme.data :]
                    request = Request(seated.seats[places[0].position], *places[number][1:])
                    fetching.append(Errand([request], partial(take, output)))
                    if number == 0:
                        outs = [buffer[used_bytes + at * size_bytes :][:size_bytes] for at in range(scheme.parity)]
                        used_bytes += scheme.parity * size_bytes
                        sealed.update({(each.name, each.offset): out for each, out in zip(places, outs, strict=True)})
                        encoding.append(Errand(_data_of(seated, stripe), partial(stripe.seal, outs=outs)))
            run_errands(job, encoding, read)
            run_errands(job, fetching, lambda seat, name, offset, size_bytes: sealed.pop((name, offset)))


def _rows(community: Community, position: int) -> int:
    file = parity_file(community, position)
    return file[1] // (community.scheme.parity * parity_cell_bytes(community)) if file else 0


def _data_of(seated: Seated, stripe: Stripe) -> list[Request]:
    return [Request(seated.seats[cell.position], *cell[1:]) for cell in stripe.cells()[: seated.community.scheme.data]]


def protect(job: Job, planned: Sequence[Seated], read: Read) -> None:
    """Collective. Each rank writes and syncs what its positions hold; `read` serves the data files.

    All of `planned` have one scheme.
    """
    scheme = planned[0].community.scheme if planned else Scheme()
    with ExitStack() as writers:
        protection = _Protection(job, planned, writers)
        if scheme.parity > 1:
            protection.write_multiple_parity(read)
        else:
            run_errands(job, [*protection.single_parity(), *protection.copies(of_parity=False)], read)
        protection.finish()
        if scheme.copies > 1 and scheme.parity:
            run_errands(job, list(protection.copies(of_parity=True)), partial(read_whole, job))
            protection.finish()
    for seat, folder in sorted(protection.folders):
        job.folder(seat).sync(folder)
