"""Reading files that are stored as deltas as if they were whole. The caller checks each block, as it would any."""

from __future__ import annotations

import errno
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.chains import Chains
from relume._engine.cluster.topology import Topology
from relume._engine.runtime import Runtime
from relume._format import delta, names
from relume._format.container import body_bytes_of
from relume._format.document import FormatError
from relume._format.sizes import sizes
from relume._storage import Bytes, Source
from relume._storage.held import HeldFiles

_T = TypeVar("_T")
_WINDOWS = 64
_WINDOWS_A_BLOCK = 4
_TABLES = 256


class ChainReader(Source):
    """A volume's files, whichever way they are stored. A chain is followed only as far as a file that is `held`."""

    def __init__(self, storage: Source, chains: Chains, runtime: Runtime, held: HeldFiles | None = None) -> None:
        self.location = storage.location
        self._storage, self._chains, self._held = storage, chains, held
        self._lock = runtime.lock()
        self._tables, self._windows = (lru_cache(size)(lambda *key: [runtime.lock()]) for size in (_TABLES, _WINDOWS))

    def read_cached(self, name: str, offset: int, size_bytes: int, scratch: Bytes) -> Bytes:
        is_plain = name not in self._chains.deltas
        return self._storage.read_cached(name, offset, size_bytes, scratch) if is_plain else scratch[:0]

    def read(self, name: str, offset: int, size_bytes: int, scratch: Bytes | None = None) -> Bytes:
        if len(links := self._chains.links(name)) == 1:
            return self._storage.read(name, offset, size_bytes, scratch)
        held = self._held
        known = next((at for at, link in enumerate(links) if at and held and names.original(link) in held), -1)
        source, name_there = held if held and known > 0 else self._storage, names.original(links[known])
        base_bytes = held.extents[name_there].size_bytes if held and known > 0 else self._chains.sizes.get(name_there)

        is_alone = offset % sizes.block_bytes + size_bytes <= sizes.block_bytes  # no other block needs `scratch`

        def base(block: int) -> Bytes:
            if base_bytes is None:
                raise FileNotFoundError(f"{name_there} is missing")
            start = block * sizes.block_bytes
            length = min(body_bytes_of(base_bytes) - start, sizes.block_bytes)
            room = scratch if is_alone and scratch is not None and len(scratch) >= length else None
            return source.read(name_there, start, length, room) if length > 0 else np.empty(0, np.uint8)

        try:
            table, parts, end = self._table(links[0]), [], offset + size_bytes
            while offset < min(end, table.body_bytes):
                block, start = divmod(offset, sizes.block_bytes)
                parts.append(self._block(links[:known], base, block)[start : start + end - offset])
                offset += len(parts[-1])
            if offset < end or not parts:
                parts.append(table.checksums[max(offset - table.body_bytes, 0) :][: end - offset])
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        except (FileNotFoundError, FormatError) as error:
            if self._storage.exists(name):  # the chain has been replaced since it was listed
                return self._storage.read(name, offset, size_bytes, scratch)
            code = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EBADMSG
            raise OSError(code, f"its chain of deltas is broken: {error}", name) from error

    def _block(self, deltas: list[str], read_base: Callable[[int], Bytes], block: int) -> Bytes:
        # Threads at neighbouring blocks need the same ranges, so each begins at another delta.
        tables = {name: self._table(name) for name in _turned(deltas, block)}
        last = next((name for name in deltas if tables[name].span(block)[1] == tables[name].block_bytes(block)), None)
        patched = deltas[: deltas.index(last)] if last else deltas
        patches = {name: self._range(name, *tables[name].span(block)) for name in _turned(patched, block)}
        data = self._range(last, *tables[last].span(block)) if last else read_base(block)
        # New memory takes longer than the patches, so the base's block is changed where it lies.
        size_bytes = len(data) if not last and data.flags.writeable and not len(data) % 8 else None
        for name in reversed(patched):
            if size_bytes != tables[name].block_bytes(block):
                data = delta.fitted(data[:size_bytes], size_bytes := tables[name].block_bytes(block))
            if len(patches[name]):
                delta.apply(patches[name], data)
        return data[:size_bytes]

    def _table(self, name: str) -> delta.Table:
        return self._once(
            self._tables, (name,), partial(delta.Table.read, partial(self._range, name), self._chains.sizes[name])
        )

    def _range(self, name: str, offset: int, size_bytes: int) -> Bytes:
        """Small ranges come from windows that are read whole, since a bucket takes as long for few bytes."""
        window_bytes = sizes.block_bytes // _WINDOWS_A_BLOCK
        if not size_bytes:
            return np.empty(0, np.uint8)
        if size_bytes > window_bytes:
            data = self._storage.read(name, offset, size_bytes)
        else:
            parts = [
                self._once(self._windows, (name, start), partial(self._storage.read, name, start, window_bytes))[
                    max(offset - start, 0) : offset + size_bytes - start
                ]
                for start in range(offset - offset % window_bytes, offset + size_bytes, window_bytes)
            ]
            data = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if len(data) != size_bytes:
            raise FormatError(f"{name} is cut short")
        return data

    def _once(self, cache: Callable[..., list[Any]], key: tuple[object, ...], load: Callable[[], _T]) -> _T:
        with self._lock:
            entry = cache(*key)
        with entry[0]:
            if len(entry) == 1:
                entry.append(load())
        value: _T = entry[1]
        return value


def _turned(items: list[str], turn: int) -> list[str]:
    turn %= len(items) or 1
    return items[turn:] + items[:turn]


def sources(topology: Topology, catalog: Catalog, held: HeldFiles | None = None) -> dict[int, Source]:
    """What to read this rank's volumes through."""
    return {
        volume: ChainReader(each, catalog.chains[volume], topology.runtime, held) if volume in catalog.chains else each
        for volume, each in topology.storages.items()
    }
