"""One save: every rank's files, then redundancy, then the record.

The ranks meet to begin, to tell the sizes of their files, before redundancy moves, once all is written, and once the
record is. Whatever else they have to say goes along with one of those.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from relume._engine.catalog import keeper
from relume._engine.catalog.catalog import Catalog, StoredFile
from relume._engine.cluster.topology import Topology
from relume._engine.events import warn
from relume._engine.journal import pages
from relume._engine.repair.encode import PlannedSet, lay_out, protect, read_whole, register_copies
from relume._engine.repair.rebuild import intact_sets
from relume._engine.repair.scrub import Problems, Scrubber
from relume._engine.restore.fetch import read_or_nothing
from relume._engine.save import non_finite
from relume._engine.save.dedup import EqualArrays, LayoutCheck, RowCheck, Step, TwinCheck
from relume._engine.save.file_builder import FileBuilder
from relume._engine.save.staged import Handover
from relume._format import names
from relume._format.container import INDEX, MAX_MANIFEST_BYTES, DataFile
from relume._format.document import MAX_DOCUMENT_BYTES, MAX_FILE_BYTES
from relume._format.manifest import dump_manifest
from relume._format.record import Record
from relume._format.redundancy import RedundancySet, Scheme, dump_map
from relume._format.sizes import sizes
from relume._redundancy.schemes import NONE
from relume._state.memory import devices_of
from relume._state.snapshot import Snapshot
from relume._storage import Bytes, Folder, Writer, is_full
from relume._text import some
from relume.errors import CheckpointError, SaveError, _FullError

_BACKGROUND_THREADS = 4


@contextmanager
def _telling_full(folder: Folder, doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_full(error):
            folder.free_reserve()
            raise _FullError(
                f"{doing} failed: {error}. Free some space; `relume prune` removes checkpoints."
            ) from error
        raise


class CheckpointWriter:
    """Writes and commits a job's checkpoints. Each resume makes a new one. Slot and rank are the same here."""

    def __init__(
        self, topology: Topology, catalog: Catalog, scheme: Scheme, previous: Record | None, claim: str
    ) -> None:
        self.previous = previous
        self.written_bytes = 0
        """The data that the last save wrote, over all ranks."""
        self._topology = topology
        self._catalog = catalog
        self._scheme = scheme
        self._claim = claim
        self._folder = topology.folder(topology.group.rank)
        self._volume = topology.slots[topology.group.rank].volume
        self._checks = RowCheck(), LayoutCheck(), TwinCheck()
        self._scrubber = Scrubber()

    def save(
        self,
        snapshot: Snapshot,
        draft: Record,
        handover: Handover,
        settle_history: Callable[[], list[str]],
        *,
        is_final: bool = False,
    ) -> Record:
        """Collective. Commits rank 0's `draft` with the snapshot's files, or leaves nothing of it and raises."""
        topology, catalog = self._topology, self._catalog
        record = None
        sets: list[RedundancySet] = []
        doing = f"saving step {draft.step} in {topology.location}"
        map_name = names.redundancy_map(draft.id, draft.id)
        try:
            with topology.group.collective(SaveError, doing), _telling_full(self._folder, doing):
                if topology.managed:
                    keeper.claim(self._folder, self._claim)
                handover.copy()
                history = pages.offer(topology, settle_history())
                with handover.pinning(devices_of(memory for _, _, memory in snapshot.pieces())):
                    with topology.runtime.busy():
                        draft, shared = self._begin(snapshot, draft, history)
                        builders = self._builders(snapshot, draft.id, handover)
                    fresh, draft, damaged = self._choose_files(builders, draft, shared, is_final)
                    sets, planned = self._write(builders, fresh, draft, damaged, handover)
                handover.confirm()
                found = non_finite.summary(each for builder in builders for each in builder.findings.values())
                everyone = topology.group.all_gather("written", [[each.file.digest for each in builders], found])
                record = dataclasses.replace(
                    draft,
                    ranks=[
                        [DataFile(*file[:-1], digest) for file, digest in zip(files, digests, strict=True)]
                        for files, (digests, _) in zip(draft.ranks, everyone, strict=True)
                    ],
                    non_finite=non_finite.summary((theirs for _, theirs in everyone), draft.metrics),
                )
                self._commit(record, map_name, sets)
        except CheckpointError as error:
            if self._is_fenced():  # it may have resumed from this very record, or have swept the files away
                raise keeper.fenced(self._folder) from error
            self._withdraw(draft.id, record)
            raise
        self._enter(record, {map_name: sets} if sets else {})
        register_copies(topology, catalog, planned)
        self.previous = record
        return record

    def _begin(self, snapshot: Snapshot, draft: Record, history: dict[str, str]) -> tuple[Record, list[list[DataFile]]]:
        """Settle who writes what. Returns rank 0's draft, and each rank's earlier files that may be shared."""
        topology, previous = self._topology, self.previous
        steps: list[Step] = [*self._checks, EqualArrays()]
        known_info = previous.info if previous else {}
        label = [draft.created, draft.metrics, 0 if draft.info == known_info else draft.info, history]
        # Whoever commits must see the previous record too, and its view may lag.
        mine: list[Any] = [0 if topology.group.rank else label, int(self._has_previous())]
        mine += [each.question(topology, snapshot) for each in steps]
        labels, have_previous, *answers = zip(*topology.group.all_gather("begin", mine), strict=True)
        created, metrics, info, history = labels[0]
        pages.accept(topology, history)
        for each, everyone in zip(steps, answers, strict=True):
            each.settle(topology, snapshot, everyone)
        ranks = previous.ranks if previous and previous.id in self._catalog.records and all(have_previous) else []
        draft = dataclasses.replace(draft, created=created, metrics=metrics, info=known_info if info == 0 else info)
        return draft, ranks if len(ranks) == topology.group.size else []

    def _builders(self, snapshot: Snapshot, checkpoint: str, handover: Handover) -> list[FileBuilder]:
        topology, rank = self._topology, self._topology.group.rank
        pieces = snapshot.pieces()
        plan, memories = handover.planner.plan(pieces), [memory for _, _, memory in pieces]
        if plan is not handover.plan:
            handover.plan = None
        manifest = dump_manifest(snapshot.trees, plan.listing, snapshot.held(), snapshot.spread, snapshot.by_ids())
        builders = [
            FileBuilder(topology.runtime, names.data_file(checkpoint, rank, label), file, memories, manifest)
            for label, file in plan.files.items()
        ]
        if len(manifest) > MAX_MANIFEST_BYTES or max(builder.file.body_bytes for builder in builders) > MAX_FILE_BYTES:
            raise SaveError(
                "a rank may save at most 4 TiB of arrays and 1 GiB of plain values; keep long lists in arrays"
            )
        return builders

    def _is_reused(self, builder: FileBuilder, previous: list[DataFile]) -> bool:
        """Whether one of this rank's `previous` files has the same contents."""
        topology, label = self._topology, names.label(builder.file.name)
        earlier = next((file for file in previous if names.label(file.name) == label), None)
        if earlier is None or label == names.MAIN:
            return False
        if self._volume not in self._catalog.volumes_with(earlier.name):
            return False
        index = read_or_nothing(self._folder, earlier.name, *earlier.span(INDEX), topology.runtime.scratch).tobytes()
        return builder.adopt(earlier, index)

    def _scrub(self, record: Record, is_final: bool) -> Problems:
        """Read back some of what `record` shares with earlier checkpoints, and after a job's final save all of it."""
        shared = [file for file in record.files if names.checkpoint_of(file.name) != record.id]
        if not shared:
            return {}
        damaged = self._scrubber.run(self._topology, self._catalog, shared, reads_all=is_final)
        if damaged and self._topology.group.rank == 0:
            listed = some(sorted(name for _, name in damaged))
            warn(f"a file that several checkpoints share was damaged, and is being written again: {listed}")
        return damaged

    def _make_room(self, rank_bytes: int, rooms: Sequence[int | None]) -> None:
        """Where a folder is nearly full, spare files that may not fit this save must not keep it from being written."""
        topology, scheme = self._topology, self._scheme
        stored_bytes = rank_bytes * scheme.copies * scheme.members / scheme.data + sizes.block_bytes
        sharers = (len(topology.volumes[slot.volume]) for slot in topology.slots)
        if any(room is not None and room < stored_bytes * count for room, count in zip(rooms, sharers, strict=True)):
            if self._folder.spares is not None:
                self._folder.spares.clear()
            topology.group.all_gather("room")

    def _has_previous(self) -> bool:
        """A record goes before its files do, so while it is there they may be shared."""
        return self.previous is not None and self._folder.exists(names.record(self.previous.id))

    def _choose_files(
        self, builders: list[FileBuilder], draft: Record, shared: list[list[DataFile]], is_final: bool
    ) -> tuple[list[FileBuilder], Record, Problems]:
        """The files that this rank must write, `draft` with all ranks' files, and the damage in shared ones."""
        group = self._topology.group
        fresh = [each for each in builders if not (shared and self._is_reused(each, shared[group.rank]))]
        room_bytes = self._folder.spares.room_bytes() if self._folder.spares else None
        mine = [[names.label(each.file.name), *(each.file[1:4] if each in fresh else ())] for each in builders]
        listed, rooms = zip(*group.all_gather("files", [mine, room_bytes]), strict=True)

        def file_of(rank: int, label: str, *lengths: Any) -> DataFile:
            if lengths:
                return DataFile._make((names.data_file(draft.id, rank, label), *lengths, ""))
            return next(file for file in shared[rank] if names.label(file.name) == label)

        ranks = [[file_of(rank, *file) for file in files] for rank, files in enumerate(listed)]
        new_bytes = [sum(file.size_bytes for file in files if not file.digest) for files in ranks]
        self.written_bytes = sum(new_bytes)
        self._make_room(max(new_bytes), rooms)
        record = dataclasses.replace(draft, ranks=ranks)
        damaged = self._scrub(record, is_final)
        # Under its old name, which also mends the earlier checkpoints that have it.
        fresh += [each for each in builders if (self._volume, each.file.name) in damaged]
        return fresh, record, damaged

    def _write(
        self,
        builders: list[FileBuilder],
        fresh: list[FileBuilder],
        draft: Record,
        damaged: Problems,
        handover: Handover,
    ) -> tuple[list[RedundancySet], list[PlannedSet]]:
        """Write and sync this rank's data and redundancy. Returns all of the checkpoint's sets, and the new ones."""
        topology = self._topology
        kept: list[RedundancySet] = []
        planned: list[PlannedSet] = []
        if self._scheme != NONE:
            kept, loose = intact_sets(topology, self._catalog, draft, self._scheme, damaged)
            homes = {at: [each for each in files if each.name in loose] for at, files in enumerate(draft.ranks)}
            planned = lay_out(topology, self._scheme, homes, names.parity_prefix(draft.id, draft.id))
        with ExitStack() as stack:
            writers = {builder: stack.enter_context(self._create(builder, handover)) for builder in fresh}
            blocks = [(builder, block) for builder in fresh for block in range(builder.file.blocks)]
            if (threads := topology.io_threads) and handover.is_background:
                threads = min(max(threads // 2, 1), _BACKGROUND_THREADS)

            def write(item: tuple[FileBuilder, int]) -> None:
                item[0].write_block(writers[item[0]], item[1])

            if (gate := handover.gate) is not None:  # the job is waiting for these
                live = {(builder, block) for builder in fresh for block in builder.live_blocks()}
                topology.runtime.map(write, [each for each in blocks if each in live])
                gate.release()
                blocks = [each for each in blocks if each not in live]
            with topology.runtime.running(write, blocks, threads) as wait:
                if planned and gate is None:
                    protect(topology, planned, self._server(builders, wait), draft.id)
            topology.runtime.map(lambda builder: builder.finish(writers[builder]), fresh)
        if planned and gate is not None:
            protect(topology, planned, partial(read_whole, topology), draft.id)
        for folder in sorted({builder.file.name.rpartition("/")[0] for builder in fresh}):
            self._folder.sync(folder)
        return kept + [each.redundancy_set for each in planned], planned

    def _create(self, builder: FileBuilder, handover: Handover) -> Writer:
        spare = None
        if handover.plan is not None:  # else the pieces lie elsewhere than the file needs them
            handover.written.add(label := names.label(builder.file.name))
            spare = handover.spares.pop(label, None)
        return self._folder.create(builder.file.name, builder.file.size_bytes, spare)

    def _server(self, builders: list[FileBuilder], wait: Callable[[], None]) -> Callable[[int, str, int, int], Bytes]:
        by_name = {builder.file.name: builder for builder in builders}

        def read(slot: int, name: str, offset: int, size_bytes: int) -> Bytes:
            if offset + size_bytes > by_name[name].file.body_bytes:
                wait()  # for the index
            return by_name[name].lend(offset, size_bytes)

        return read

    def _commit(self, record: Record, map_name: str, sets: list[RedundancySet]) -> None:
        if not self._topology.managed:
            return
        documents = {map_name: dump_map(record.id, sets)} if sets else {}
        documents[names.record(record.id)] = record.dump()
        if max(map(len, documents.values())) > MAX_DOCUMENT_BYTES:
            raise SaveError(f"the record would pass its limit of {MAX_DOCUMENT_BYTES >> 20} MiB; report fewer metrics")
        keeper.check_claim(self._folder, self._claim)
        for name, data in documents.items():
            self._folder.put(name, data)
        # Whoever starts or prunes from now on sees the record, and here we see whoever came before it.
        keeper.check_claim(self._folder, self._claim)
        mine = (file for slot in self._topology.volumes[self._volume] for file in record.ranks[slot])
        if any(names.checkpoint_of(file.name) != record.id for file in mine) and not self._has_previous():
            raise SaveError(
                f"the checkpoint that step {record.step} shares files with was pruned meanwhile. Save again."
            )

    def _enter(self, record: Record, maps: dict[str, list[RedundancySet]]) -> None:
        catalog = self._catalog
        catalog.add(record)
        for name, sets in maps.items():
            catalog.add_map(name, sets)
        for rank, files in enumerate(record.ranks):
            for file in files:
                catalog.add_copy(StoredFile(self._topology.slots[rank].volume, file.name, file.size_bytes))
        for volume in self._topology.managed:
            catalog.sound_documents[volume].update([names.record(record.id), *maps])

    def _is_fenced(self) -> bool:
        """Whether a later start has claimed any volume."""
        is_fenced = False
        with suppress(OSError):
            is_fenced = bool(self._topology.managed) and keeper.latest_claim(self._folder) > self._claim
        with suppress(CheckpointError):  # with the group broken, nothing is taken back either
            return any(self._topology.group.all_gather("fenced", is_fenced))
        return False

    def _withdraw(self, checkpoint: str, record: Record | None) -> None:
        """Take back a failed save. Its files stay for as long as any volume may have its record."""
        topology = self._topology
        if topology.group.broken:
            return
        with suppress(CheckpointError), topology.group.collective(SaveError, "taking a save back"):
            is_gone = True
            if record is not None and topology.managed:
                try:
                    self._folder.delete(names.record(checkpoint))
                    with suppress(FileNotFoundError):
                        self._folder.sync(names.COMMITS)
                except OSError:
                    is_gone = False
            if all(topology.group.all_gather("withdrawn", is_gone)):
                keeper.collect_garbage(topology, self._catalog, [checkpoint])
            else:  # It must not count as kept. The next rotation writes this down, and only then sweeps.
                self._catalog.forget([checkpoint])
