"""Reading stored files back a part at a time, to find rot while sound bytes are still at hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from relume._engine.catalog.catalog import Catalog, StoredFile
from relume._engine.cluster.topology import Topology
from relume._engine.events import Advance
from relume._engine.restore.deltas import sources
from relume._engine.restore.fetch import read_or_nothing, verified_chunks
from relume._format.container import DataFile
from relume._format.redundancy import RedundancySet
from relume._format.sizes import sizes
from relume._redundancy.stripes import Stripe, parity_cell_bytes, parity_file
from relume._storage import Bytes, Source
from relume.errors import _DamageError

Problems = dict[tuple[int, str], str]
"""What is wrong with each damaged copy, by volume and name."""

_PARTS_PER_CHECK = 16


class Check(NamedTuple):
    """A stretch of one stored copy, and the way to read it."""

    copy: StoredFile
    source: Source
    size_bytes: int
    read: Callable[..., Iterator[Bytes]]
    """Takes a source, a name and `scratch`, and raises if the stretch is damaged."""


def _read_parity(
    redundancy_set: RedundancySet, position: int, storage: Source, name: str, scratch: Bytes, parts: range
) -> Iterator[Bytes]:
    cell_bytes = parity_cell_bytes(redundancy_set)
    for cell in parts:
        data = read_or_nothing(storage, name, cell * cell_bytes, cell_bytes, scratch)
        stripe, number = Stripe.of_parity(redundancy_set, position, cell)
        if len(data) != cell_bytes or not stripe.is_sealed(number, data):
            raise _DamageError(f"parity cell {cell} fails its checksum")
        yield data


def plan_checks(topology: Topology, catalog: Catalog, files: Iterable[DataFile]) -> tuple[list[Check], Problems]:
    """This rank's share of reading `files` with their copies and parity, and what their sizes alone show."""
    stored: dict[str, tuple[int, int, Callable[..., Iterator[Bytes]]]] = {}
    seen: set[str] = set()
    for file in dict.fromkeys(files):
        stored[file.name] = file.size_bytes, file.blocks, partial(verified_chunks, file=file)
        for each in catalog.sets_with(file.name):
            for position in range(0 if each.name in seen else each.scheme.width):
                if parity := parity_file(each, position):
                    cells = parity[1] // parity_cell_bytes(each)
                    stored[parity[0]] = parity[1], cells, partial(_read_parity, each, position)
            seen.add(each.name)
    checks: list[Check] = []
    problems: Problems = {}
    turns, volumes = dict.fromkeys(topology.volumes, 0), sources(topology, catalog)
    for name, (size_bytes, count, read) in stored.items():
        for copy in catalog.copies(name):
            slots = topology.volumes[copy.volume]
            turns[copy.volume] += 1
            if copy.size_bytes != size_bytes:
                problems[copy.volume, copy.name] = f"it has {copy.size_bytes} bytes, and should have {size_bytes}"
            elif topology.is_mine(slots[turns[copy.volume] % len(slots)]):
                for first in range(0, count, _PARTS_PER_CHECK):
                    parts = range(first, min(first + _PARTS_PER_CHECK, count))
                    share_bytes = size_bytes * parts.stop // count - size_bytes * first // count
                    checks.append(Check(copy, volumes[copy.volume], share_bytes, partial(read, parts=parts)))
    return checks, problems


def run_checks(topology: Topology, checks: list[Check], advance: Advance = int) -> Problems:
    """Collective. Each rank makes its own checks, and all get the outcome."""
    found: list[tuple[int, str, str]] = []

    def run(check: Check) -> None:
        storage, name = check.source, check.copy.name
        try:
            for _ in check.read(storage, name, scratch=topology.runtime.scratch):
                pass
        except _DamageError as error:
            found.append((check.copy.volume, name, str(error).removeprefix(f"{name} in {storage.location}: ")))
        advance(check.size_bytes)

    topology.runtime.map(run, checks, topology.io_threads)
    everyone = topology.group.all_gather("read", sorted(found, reverse=True))
    return {(volume, name): why for theirs in everyone for volume, name, why in theirs}


def first_checks(checks: list[Check], budget_bytes: float) -> list[Check]:
    """As many as it takes to spend the budget."""
    for count, check in enumerate(checks):
        if budget_bytes <= 0:
            return checks[:count]
        budget_bytes -= check.size_bytes
    return checks


class Scrubber:
    """Reads back the files that saves share. Each save reads on from where the last one stopped."""

    def __init__(self) -> None:
        self._done = 0

    def run(self, topology: Topology, catalog: Catalog, files: Iterable[DataFile], *, reads_all: bool) -> Problems:
        """Collective."""
        checks, problems = plan_checks(topology, catalog, files)
        start = self._done % max(len(checks), 1)
        share_bytes = sum(each.size_bytes for each in checks) / sizes.recheck_every
        due = first_checks(
            checks[start:] + checks[:start], math.inf if reads_all else max(share_bytes, sizes.recheck_bytes)
        )
        self._done = start + len(due)
        return problems | run_checks(topology, due)
