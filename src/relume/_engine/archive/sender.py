"""One rank's files on their way to the archive, each whole or as a delta.

A delta builds on the file that this rank has sent last under the same label. Only the first try at one of the job's
own files may be a delta, so no file ever has two. Before it counts, a stretch of the file is read back through its
whole chain. Whatever is in doubt is sent whole.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from relume._engine.catalog.chains import Chains
from relume._engine.events import warn
from relume._engine.restore.deltas import ChainReader
from relume._engine.restore.fetch import is_intact, read_or_nothing, verified_chunks
from relume._engine.runtime import Runtime
from relume._format import delta, names
from relume._format.container import DataFile
from relume._format.record import Record
from relume._format.sizes import sizes
from relume._storage import Bytes, Folder, Storage, check_cancelled
from relume.errors import _DamageError

_PLANNED_SHARE, _GREATEST_SHARE = 0.5, 0.75
"""What a chain's deltas may add to its whole file: by the estimate, and in fact. That bounds restores and storage."""
_SAMPLES, _PASSES, _SAMPLES_A_BLOCK, _LEAST_SAMPLE_BYTES = 64, 8, 256, 64


class LocalFile(NamedTuple):
    """A data file, and the copy of it that this rank can read."""

    file: DataFile
    folder: Folder
    name: str


class Upload(NamedTuple):
    """A checkpoint, and the files that this rank is to send for it."""

    record: Record
    files: Sequence[LocalFile]


class Sent(NamedTuple):
    """What one rank has done for a checkpoint."""

    stored: dict[str, int]
    """The sizes of the new objects, by name."""
    sent_bytes: int
    has_met_damage: bool = False


class _NoDeltaError(Exception):
    """A delta has turned out to be too large, or its base to be damaged."""


class Sender:
    """Sends this rank's files, and reads back what a checkpoint is to share with earlier ones."""

    def __init__(self, runtime: Runtime, archive: Storage, start: str) -> None:
        """`start` is an id that sorts just before all of this job's."""
        self.moved_bytes = 0
        """It grows for as long as a copy gets on."""
        self._runtime, self._archive, self._tried = runtime, archive, start
        self._chains = Chains({})
        self._next_blocks: dict[str, int] = {}
        """Where the reading back of each label's chain goes on."""
        self._begun = 0
        self._suspects: set[str] = set()
        """The links of the chains that have failed a reading back."""

    def send(self, upload: Upload, present: Mapping[str, int], base: Upload | None) -> Sent:
        """`present` has the objects that make up those of its files that the archive has already."""
        tried, self._tried = self._tried, max(self._tried, upload.record.id)
        budget_bytes = sizes.recheck_bytes if self._begun % sizes.recheck_every else math.inf
        self._begun += 1
        there, stored = Chains(present), {}
        chains = Chains({**self._chains.sizes, **present})
        bases = {names.kind(each.name): each for each in base.files} if base else {}
        sent, suspects = Counter[str](), len(self._suspects)
        for local in upload.files:
            file = local.file
            if there.is_complete(file.name):
                if file.size_bytes > budget_bytes and self._suspects.isdisjoint(there.links(file.name)):
                    continue
                budget_bytes -= file.size_bytes
                if self._is_intact(there, file, range(file.blocks)):
                    continue
            earlier = bases.get(names.kind(file.name)) if (names.checkpoint_of(file.name) or "") > tried else None
            try:
                name = self._store(local, earlier, chains, sent)
            except _DamageError as error:
                raise _DamageError(f"the local copy is damaged: {error}") from error
            stored[name] = sent[name]
        chains.add(stored)
        if upload.record.id >= tried:
            links = {link for each in upload.files for link in chains.links(each.file.name)}
            self._chains = Chains({name: each for name, each in chains.sizes.items() if name in links})
        return Sent(stored, sent.total(), len(self._suspects) > suspects)

    def _store(self, local: LocalFile, base: LocalFile | None, chains: Chains, sent: Counter[str]) -> str:
        """Returns the name of the object that counts. `sent` gets the bytes of each try."""
        file = local.file

        def counted(name: str, chunks: Iterator[Bytes], most_bytes: int) -> Iterator[Bytes]:
            for chunk in chunks:
                if sent[name] + len(chunk) > most_bytes:
                    raise _NoDeltaError
                sent[name] += len(chunk)
                yield chunk

        if base is not None and (room_bytes := self._room_for_delta(local, base, chains)):
            name = names.delta(file.name, base.file.name)
            chunks = delta.chunks(file.body_bytes, self._read(local), self._read_base(base))
            with suppress(_NoDeltaError):
                self._archive.store(name, room_bytes, counted(name, chunks, room_bytes), may_be_less=True)
                if self._read_back(Chains({**chains.sizes, name: sent[name]}), file):
                    return name
                self._suspects.update(chains.links(base.file.name))
                warn(
                    f"a link in the chain of {base.file.name} is damaged or gone in {self._archive.location}. Whole "
                    "files are being sent; `relume verify` shows which archived checkpoints are sound."
                )
        self._archive.store(file.name, file.size_bytes, counted(file.name, self._read(local), file.size_bytes))
        return file.name

    def _moving(self, chunks: Iterator[Bytes]) -> Iterator[Bytes]:
        for chunk in chunks:
            check_cancelled()
            self.moved_bytes += len(chunk)
            yield chunk

    def _read(self, local: LocalFile) -> Iterator[Bytes]:
        return self._moving(verified_chunks(local.folder, local.name, local.file, self._runtime.scratch))

    def _read_base(self, base: LocalFile) -> Iterator[Bytes]:
        scratch = self._runtime.kept_buffer("base", len(self._runtime.scratch))
        try:
            yield from islice(verified_chunks(base.folder, base.name, base.file, scratch), base.file.blocks)
        except _DamageError as error:
            raise _NoDeltaError from error

    def _room_for_delta(self, local: LocalFile, base: LocalFile, chains: Chains) -> int:
        """The most that a delta on `base` may take; 0 if the file is to go whole."""
        *deltas, whole = chains.links(base.file.name)
        if whole not in chains.sizes or len(deltas) >= sizes.max_deltas:
            return 0
        size_bytes = min(local.file.size_bytes, chains.sizes[whole])
        used_bytes = sum(chains.sizes[each] for each in deltas)
        if used_bytes + self._estimate_bytes(local, base) > _PLANNED_SHARE * size_bytes:
            return 0
        return int(_GREATEST_SHARE * size_bytes) - used_bytes

    def _estimate_bytes(self, local: LocalFile, base: LocalFile) -> float:
        """The size of the delta, from samples, so that state which changes everywhere costs next to no time."""
        body_bytes = local.file.body_bytes
        sample_bytes = max(sizes.block_bytes // _SAMPLES_A_BLOCK, _LEAST_SAMPLE_BYTES)
        stride_bytes = max(body_bytes // _SAMPLES // 8 * 8, sample_bytes)
        if stride_bytes == sample_bytes:  # all of it
            sample_bytes = stride_bytes = sizes.block_bytes
        seen_bytes = stored_bytes = 0
        scratch = self._runtime.scratch
        offsets = range(0, body_bytes, stride_bytes)
        for count, offset in enumerate(each for first in range(_PASSES) for each in offsets[first::_PASSES]):
            if count == _SAMPLES // _PASSES and stored_bytes > _GREATEST_SHARE * seen_bytes:
                break  # a first pass has shown enough
            span = offset, min(sample_bytes, body_bytes - offset)
            old = read_or_nothing(base.folder, base.name, *span, scratch).copy()
            new = read_or_nothing(local.folder, local.name, *span, scratch)
            seen_bytes, stored_bytes = seen_bytes + span[1], stored_bytes + len(delta.frame(new, old))
        return body_bytes * stored_bytes / seen_bytes + delta.tail_bytes(body_bytes)

    def _read_back(self, chains: Chains, file: DataFile) -> bool:
        """Whether every link of a chain is there, and its next stretch is sound. All of it comes up in turn."""
        whole = chains.links(file.name)[-1]
        if not len(read_or_nothing(self._archive, whole, chains.sizes[whole] - 1, 1, self._runtime.scratch)):
            return False
        count = max(-(-file.blocks // sizes.recheck_every), sizes.recheck_chain_bytes // sizes.block_bytes)
        first = self._next_blocks.get(kind := names.kind(file.name), 0) % file.blocks
        self._next_blocks[kind] = stop = min(first + count, file.blocks)
        return self._is_intact(chains, file, range(first, stop))

    def _is_intact(self, chains: Chains, file: DataFile, blocks: range) -> bool:
        reader = ChainReader(self._archive, chains, self._runtime)
        return is_intact(self._moving(verified_chunks(reader, file.name, file, self._runtime.scratch, blocks)))
