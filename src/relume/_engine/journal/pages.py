"""The run's history: copying its pages, and reading them. A page only grows, so the longest copy is the right one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from relume._engine.cluster.topology import Topology
from relume._format import names
from relume._format.document import digest, dumps
from relume._format.journal import MAX_FILE_BYTES, parse_lines
from relume._storage import Storage

_MAX_BLANK_STEPS = 1 << 32


def _listing(storage: Storage) -> dict[str, int]:
    with suppress(OSError):
        return {name: size for name, size in sorted(storage.list(names.JOURNAL).items()) if names.PAGE.fullmatch(name)}
    return {}


def read(storage: Storage, name: str) -> bytes:
    """A file of the journal. One that can't be read is empty."""
    with suppress(OSError):
        return storage.read(name, 0, MAX_FILE_BYTES).tobytes()
    return b""


def copy_pages(source: Storage, target: Storage) -> None:
    """Those of which the target has less."""
    offered = _listing(source)
    present = _listing(target) if offered else {}
    for name, size_bytes in offered.items():
        if size_bytes > present.get(name, 0) and len(data := read(source, name)) > present.get(name, 0):
            target.put(name, data)


def sweep(storage: Storage) -> None:
    """Remove the copies that were cut short."""
    for name in filter(names.is_temporary, storage.list(names.JOURNAL)):
        storage.delete(name)


def _longest(storages: Iterable[Storage]) -> dict[str, tuple[int, Storage]]:
    """By name, in order: the size of each page's longest copy, and where that is."""
    copies = sorted((name, size, at, each) for at, each in enumerate(storages) for name, size in _listing(each).items())
    return {name: (size_bytes, storage) for name, size_bytes, _, storage in copies}


def offer(topology: Topology, changed: Sequence[str]) -> dict[str, str]:
    """Those pages of rank 0 as text, if there are other volumes to `accept` them."""
    sources = topology.managed.values() if topology.group.rank == 0 and len(topology.volumes) > 1 else ()
    return {name: read(source, name).decode("latin-1") for source in sources for name in changed}


def accept(topology: Topology, offered: Mapping[str, str], holder: int = 0) -> None:
    """Put that rank's pages on this rank's volumes."""
    for storage in topology.managed.values() if topology.group.rank != holder else ():
        for name in filter(offered.get, offered):
            with suppress(OSError):
                storage.put(name, offered[name].encode("latin-1"))


def catch_up(topology: Topology, others: Sequence[Storage | None]) -> None:
    """Collective. Give every volume all that any of them has, or any rank's `others`."""
    group, storages = topology.group, list(topology.managed.values())
    sources = [*filter(None, others), *storages]
    for source, target in itertools.product(sources, storages):
        with suppress(OSError):
            if source is target:
                sweep(target)
            else:
                copy_pages(source, target)
    if group.size == 1:
        return
    copies = _longest(sources)
    mine = {name: size_bytes for name, (size_bytes, _) in copies.items()}
    checksums = group.all_gather("history", digest(dumps(mine).encode()) if sources else None)
    speakers = {each: rank for rank, each in enumerate(checksums) if each}.values()
    if len(speakers) > 1:
        everyone = group.all_gather("history", mine if group.rank in speakers else None)
        for name in sorted({name for rank in speakers for name in everyone[rank]}):
            sizes = sorted((everyone[rank].get(name, 0), rank) for rank in speakers)
            if sizes[0][0] < sizes[-1][0]:
                holder = sizes[-1][1]
                text = read(copies[name][1], name).decode("latin-1") if group.rank == holder else None
                accept(topology, {name: group.all_gather("history", text)[holder]}, holder)


def _entries(pages: dict[str, Storage], leg: str) -> Iterator[dict[str, Any]]:
    for name, storage in pages.items():
        if name.startswith(f"{names.JOURNAL}/{leg}"):
            yield from parse_lines(read(storage, name))


def history(storages: Iterable[Storage]) -> list[dict[str, Any]]:
    """A row for each step on the line of the latest leg."""
    pages = {name: storage for name, (_, storage) in _longest(storages).items()}
    rows: dict[int, dict[str, Any]] = {}
    leg, last = max((match[1] for match in map(names.PAGE.fullmatch, pages) if match), default=""), float("inf")
    while leg:
        own: dict[int, dict[str, Any]] = {}
        head: dict[str, Any] = {"after": None, "step": 0}
        for entry in _entries(pages, leg):
            step, first, metrics = entry["step"], entry.get("first"), entry.get("metrics")
            if "after" in entry:
                head = entry
            elif type(first) is int and step - first < _MAX_BLANK_STEPS:
                own |= {each: own.get(each, {}) for each in range(first, int(min(step, last)) + 1)}
            elif step <= last and type(metrics) is dict:
                own[step] = own.get(step, {}) | metrics
        rows |= {step: metrics | rows.get(step, {}) for step, metrics in own.items()}
        leg, last = head["after"] if str(head["after"]) < leg else "", min(head["step"], last)
    return [{"step": step} | rows[step] | {"step": step} for step in sorted(rows)]
