"""One save: every rank's files, then redundancy, then the record."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from relume._engine.catalog import claims
from relume._engine.catalog import gc as sweeping
from relume._engine.catalog.catalog import Catalog, Copy
from relume._engine.cluster.topology import Job
from relume._engine.events import warn
from relume._engine.repair.encode import Seated, lay_out, protect, take_stock
from relume._engine.repair.rebuild import standing
from relume._engine.restore.fetch import is_intact, read_or_nothing, verified_chunks
from relume._engine.save.dedup import CopyCheck, LayoutCheck, share_equal_arrays
from relume._engine.save.file_builder import Image
from relume._engine.save.staging import Overlap
from relume._format import names
from relume._format.container import INDEX, MOST_MANIFEST_BYTES, DataFile
from relume._format.document import MOST_DOCUMENT_BYTES, MOST_FILE_BYTES
from relume._format.manifest import dump_manifest
from relume._format.record import Record
from relume._format.redundancy import Community, Scheme, dump_guard
from relume._plan.writes import SHAREABLE_FROM_BYTES
from relume._redundancy.schemes import NONE
from relume._state.snapshot import Snapshot
from relume._storage import Bytes, Folder, is_full
from relume.errors import CheckpointError, SaveError, _FullError

RECHECK_EVERY = 16
"""Files that checkpoints share are read back, and their redundancy made anew, once in this many saves."""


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


class Saver:
    """Lives from one survey to the next. Seat and rank are the same here."""

    def __init__(self, job: Job, catalog: Catalog, scheme: Scheme, previous: Record | None, claim: str) -> None:
        self.previous = previous
        self.written_bytes = 0
        """The data that the last save wrote, over all ranks."""
        self._job = job
        self._catalog = catalog
        self._scheme = scheme
        self._claim = claim
        self._folder = job.folder(job.group.rank)
        self._layout = LayoutCheck()
        self._copies = CopyCheck()
        self._count = 0

    def save(self, snapshot: Snapshot, draft: Record, overlap: Overlap | None) -> Record:
        """Collective. Commits `draft` with the snapshot's files, or leaves nothing of it and raises."""
        job, catalog = self._job, self._catalog
        record = None
        communities: list[Community] = []
        doing = f"saving step {draft.step} in {job.location}"
        guard = f"{names.folder(draft.id)}/guard-{draft.id}.json"
        try:
            with job.group.together(SaveError, doing), _telling_full(self._folder, doing):
                if overlap is not None:
                    overlap.copy()
                images = self._images(snapshot, draft.id)
                communities, planned = self._write(images, draft)
                if overlap is not None:
                    overlap.confirm()
                everyone = job.group.share("written", [image.file for image in images])
                record = dataclasses.replace(draft, ranks=[[DataFile(*file) for file in files] for files in everyone])
                self._commit(record, guard, communities)
        except CheckpointError as error:
            if self._is_fenced():  # it may have resumed from this very record, or have swept the files away
                raise claims.fenced(self._folder) from error
            self._withdraw(draft.id, record)
            raise
        self._enter(record, {guard: communities} if communities else {})
        take_stock(job, catalog, planned)
        self.previous = record
        self._count += 1
        return record

    def _images(self, snapshot: Snapshot, checkpoint: str) -> list[Image]:
        job, rank = self._job, self._job.group.rank
        self._layout.run(job, snapshot)
        self._copies.run(job, snapshot)
        share_equal_arrays(job, snapshot)
        files = snapshot.files()
        pieces = {
            label: [
                (
                    array.key,
                    rank if array.owner is None else array.owner,
                    offset,
                    memory.shape,
                    memory.item_bytes,
                )
                for array, offset, memory in listed
            ]
            for label, listed in files.items()
        }
        manifest = dump_manifest(snapshot.trees, pieces, snapshot.held(), snapshot.spread)
        images = [
            Image(
                job.machine,
                names.data_file(checkpoint, rank, names.MAIN),
                files.pop(names.MAIN, []),
                manifest,
            )
        ]
        images += [Image(job.machine, names.data_file(checkpoint, rank, label), each) for label, each in files.items()]
        if len(manifest) > MOST_MANIFEST_BYTES or max(image.file.body_bytes for image in images) > MOST_FILE_BYTES:
            raise SaveError(
                "a rank may save at most 4 TiB of arrays and 1 GiB of plain values; keep long lists in arrays"
            )
        return images

    def _is_reused(self, image: Image) -> bool:
        """Whether the previous checkpoint's file will do, with no writing."""
        job, label = self._job, names.label(image.file.name)
        previous = self.previous.ranks if self.previous and self.previous.id in self._catalog.records else []
        if len(previous) != job.group.size or label == names.MAIN or image.file.body_bytes < SHAREABLE_FROM_BYTES:
            return False
        earlier = next((file for file in previous[job.group.rank] if names.label(file.name) == label), None)
        if earlier is None or not self._has_previous():
            return False
        index = read_or_nothing(self._folder, earlier.name, *earlier.span(INDEX), job.machine.scratch).tobytes()
        if not image.adopt(earlier, index):
            return False
        if self._count % RECHECK_EVERY or is_intact(
            verified_chunks(self._folder, earlier.name, earlier, job.machine.scratch)
        ):
            return True
        warn(f"{earlier.name}, which several checkpoints share, was damaged and is being written again")
        return False

    def _has_previous(self) -> bool:
        """A record goes before its files do, so while it is there they may be shared."""
        return self.previous is not None and self._folder.exists(names.record(self.previous.id))

    def _write(self, images: list[Image], draft: Record) -> tuple[list[Community], list[Seated]]:
        job = self._job
        fresh = [image for image in images if not self._is_reused(image)]
        everyone = job.group.share(
            "files", [[image.file for image in images], sum(each.file.size_bytes for each in fresh)]
        )
        self.written_bytes = sum(size_bytes for _, size_bytes in everyone)
        kept: list[Community] = []
        planned: list[Seated] = []
        if self._scheme != NONE:
            ranks = [[DataFile(*file) for file in files] for files, _ in everyone]
            if self._count % RECHECK_EVERY:
                kept = standing(job, self._catalog, dataclasses.replace(draft, ranks=ranks), self._scheme, ())
            covered = {name for community in kept for name in community.file_names}
            homes = {rank: [file for file in files if file.name not in covered] for rank, files in enumerate(ranks)}
            planned = lay_out(job, self._scheme, homes, f"{names.folder(draft.id)}/parity-{draft.id}")
        with ExitStack() as stack:
            writers = {
                image: stack.enter_context(self._folder.create(image.file.name, image.file.size_bytes))
                for image in fresh
            }
            blocks = [(image, block) for image in fresh for block in range(image.file.blocks)]
            with job.machine.running(lambda item: item[0].write_block(writers[item[0]], item[1]), blocks) as wait:
                if planned:
                    protect(job, planned, self._server(images, wait))
            job.machine.map(lambda image: image.finish(writers[image]), fresh)
        for folder in sorted({image.file.name.rpartition("/")[0] for image in fresh}):
            self._folder.sync(folder)
        return kept + [each.community for each in planned], planned

    def _server(self, images: list[Image], wait: Callable[[], None]) -> Callable[[int, str, int, int], Bytes]:
        by_name = {image.file.name: image for image in images}

        def read(seat: int, name: str, offset: int, size_bytes: int) -> Bytes:
            if offset + size_bytes > by_name[name].file.body_bytes:
                wait()  # for the index
            return by_name[name].view(offset, size_bytes)

        return read

    def _commit(self, record: Record, guard: str, communities: list[Community]) -> None:
        if not self._job.led:
            return
        documents = {guard: dump_guard(record.id, communities)} if communities else {}
        documents[names.record(record.id)] = record.dump()
        if max(map(len, documents.values())) > MOST_DOCUMENT_BYTES:
            raise SaveError(f"the record would pass its limit of {MOST_DOCUMENT_BYTES >> 20} MiB; report fewer metrics")
        claims.check_claim(self._folder, self._claim)
        for name, data in documents.items():
            self._folder.put(name, data)
        # Whoever starts or prunes from now on sees the record, and here we see whoever came before it.
        claims.check_claim(self._folder, self._claim)
        mine = (
            file for seat in self._job.sites[self._job.seats[self._job.group.rank].site] for file in record.ranks[seat]
        )
        if any(names.checkpoint_of(file.name) != record.id for file in mine) and not self._has_previous():
            raise SaveError(
                f"the checkpoint that step {record.step} shares files with was pruned meanwhile. Save again."
            )

    def _enter(self, record: Record, guards: dict[str, list[Community]]) -> None:
        catalog = self._catalog
        catalog.add(record)
        for name, communities in guards.items():
            catalog.add_guard(name, communities)
        for rank, files in enumerate(record.ranks):
            for file in files:
                catalog.add_copy(Copy(self._job.seats[rank].site, file.name, file.size_bytes))
        for site in self._job.led:
            catalog.sound_documents[site].update([names.record(record.id), *guards])

    def _is_fenced(self) -> bool:
        """Whether a later start has claimed any site."""
        is_fenced = False
        with suppress(OSError):
            is_fenced = bool(self._job.led) and claims.latest_claim(self._folder) > self._claim
        with suppress(CheckpointError):  # with the group broken, nothing is taken back either
            return any(self._job.group.share("fenced", is_fenced))
        return False

    def _withdraw(self, checkpoint: str, record: Record | None) -> None:
        """Take back a failed save. Its files stay for as long as any site may have its record."""
        job = self._job
        if job.group.broken:
            return
        with suppress(CheckpointError), job.group.together(SaveError, "taking a save back"):
            is_gone = True
            if record is not None and job.led:
                try:
                    self._folder.delete(names.record(checkpoint))
                    with suppress(FileNotFoundError):
                        self._folder.sync(names.COMMITS)
                except OSError:
                    is_gone = False
            if all(job.group.share("withdrawn", is_gone)):
                sweeping.sweep(job, self._catalog, [checkpoint])
            else:  # It must not count as kept. The next rotation writes this down, and only then sweeps.
                self._catalog.forget([checkpoint])
