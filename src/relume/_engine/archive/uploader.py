"""What the archive is owed, worked out from the catalog, and which rank sends each file. All ranks decide alike."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import suppress
from functools import partial

from relume._engine.archive.index import ArchiveIndex, find_gaps
from relume._engine.archive.sender import LocalFile, Sender, Upload
from relume._engine.archive.worker import CHECK, NOTES, UploadWorker, describe, warn_of_gaps
from relume._engine.catalog import keeper
from relume._engine.catalog.catalog import Catalog
from relume._engine.events import Reporter
from relume._engine.journal.pages import copy_pages
from relume._engine.options import Options
from relume._engine.repair.rebuild import write_files
from relume._engine.restore.fetch import Fetcher, not_intact
from relume._engine.restore.run_reader import RunReader
from relume._format import names
from relume._format.notes import SOUND, Notes
from relume._format.record import Record
from relume._policy import retention
from relume._storage import Storage
from relume._text import some
from relume.errors import CheckpointError, SaveError


class Uploader:
    """Works out from the catalog what the archive is owed, never from a request, and tells the worker."""

    def __init__(self, run_reader: RunReader, archive: Storage, options: Options, reporter: Reporter, claim: str):
        catalog, archived = run_reader.catalog, run_reader.archived or Catalog()
        self._topology = topology = run_reader.topology
        self._options = options
        self._last = max(archived.records.values(), key=lambda record: record.id, default=None)
        """The newest checkpoint that is in the archive or on its way."""
        self._uploads: dict[str, Upload] = {}
        self._catalog = catalog
        self._notes = archived.notes.portable if archived.has_trace else Notes()
        """What the archive knows, or is being told."""
        self._notes_items: list[str] = []
        self._mended: set[str] = set()
        self._serial = 0
        if run_reader.archived is not None and topology.group.rank == 0:
            with suppress(OSError, CheckpointError):  # every copy tries again, and reports it
                keeper.claim(archive, claim)
                keeper.make_durable(archive, ())  # a killed job's last record must last, as it now counts as archived
        whole, gaps = find_gaps(archived)
        usable = {record.id for record in retention.usable(catalog.records.values(), catalog.notes)}
        warn_of_gaps(reporter, set(gaps) - usable, catalog.notes, archive)
        new_index = partial(ArchiveIndex, archive, topology.runtime, options, catalog.run or "", claim)
        sender = Sender(topology.runtime, archive, names.join_id(claim.partition("/")[2], 0))
        group = topology.group.split()
        group.allows_threads = topology.group.allows_threads
        send_history = partial(copy_pages, options.folder, archive)
        self._worker = UploadWorker(
            group, topology.runtime, archive, sender, new_index, send_history, reporter, whole, gaps
        )
        self._worker.sends_deltas = self._worker.keeps_base = options.archive_deltas
        self.start, self.pinned, self.close = self._worker.start, self._worker.pinned, self._worker.close

    def update(self, catalog: Catalog, *, is_due: bool = False, checks: bool = False) -> None:
        """Owe the newest checkpoint if its time has come, those that are kept for good, and the notes."""
        if catalog is not self._catalog:  # a resume may have moved files
            self._catalog, self._uploads = catalog, {}
        usable = retention.usable(catalog.records.values(), catalog.notes)
        uploads = {each.id: self._uploads.get(each.id) or self._upload_of(catalog, each) for each in usable}
        items = retention.special(usable, catalog.notes, self._options.best) & uploads.keys()
        newest = next(reversed(retention.live(usable, catalog.notes)), None)
        is_spoilt = self._last is not None and catalog.notes.mark(self._last.id) != SOUND
        if newest and (is_due or is_spoilt or newest.id in items or self._is_due(newest)):
            self._last = newest
        items |= {self._last.id} & uploads.keys() if self._last else set()
        # What a record says of itself travels with it.
        notes = catalog.notes.portable
        tags = {tag: said for tag, said in notes.tags.items() if said[0][1]}
        if (told := self._notes | Notes(tags=tags, marks=notes.marks, strikes=notes.strikes)) != self._notes:
            self._serial += 1
            self._notes, self._notes_items = told, [f"{NOTES} {self._serial}"]
        if checks:
            self._serial += 1
            items.add(f"{CHECK} {self._serial}")
        self._uploads = uploads
        self._worker.set_backlog([*items, *self._notes_items], uploads, notes)

    def _is_due(self, record: Record) -> bool:
        (steps, seconds), last = self._options.archive_every, self._last
        if steps is not None:
            return record.step // steps != (last.step if last else 0) // steps
        return seconds is None or last is None or abs(record.created - last.created) >= seconds

    def _upload_of(self, catalog: Catalog, record: Record) -> Upload:
        topology, rank = self._topology, self._topology.group.rank
        load: Counter[int] = Counter()
        mine = []
        for writer, files in enumerate(record.ranks):
            for file in files:
                copies = [each for each in catalog.copies(file.name) if each.size_bytes == file.size_bytes]
                if not copies:  # rank 0 finds it in the archive, or reports it missing
                    slot, name = 0, file.name
                elif writer < len(topology.slots) and topology.slots[writer].volume == copies[0].volume:
                    slot, name = writer, copies[0].name
                else:
                    slot, name = min(topology.volumes[copies[0].volume], key=load.__getitem__), copies[0].name
                load[slot] += file.size_bytes
                if slot == rank:
                    mine.append(LocalFile(file, topology.folder(slot), name))
        return Upload(record, mine)

    def release_base(self) -> None:
        """From now on, no checkpoint stays in the folder only so that the next delta can build on it."""
        self._worker.keeps_base = False

    def rotted(self) -> list[str]:
        """The checkpoints whose copy has met a damaged local file, and that `mend` has not seen yet."""
        return sorted(self._worker.rotted.keys() - self._mended)

    def mend(self, catalog: Catalog, checkpoint: str) -> None:
        """Collective. Put its damaged files right from other copies or parity, so that its copy is tried again."""
        self._mended.add(checkpoint)
        if (upload := self._uploads.get(checkpoint)) is None:
            return
        broken = not_intact(self._topology.runtime, [(folder, name, file) for file, folder, name in upload.files])
        write_files(Fetcher(self._topology, catalog), broken)
        del self._uploads[checkpoint]
        self.update(catalog)

    def finish(self, catalog: Catalog, patience_s: float = math.inf, *, checks: bool = False) -> None:
        """Send the newest checkpoint whatever the cadence, and wait. With `checks`, look for gaps too."""
        self.update(catalog, is_due=True, checks=checks)
        self._worker.drain(patience_s)

    def check(self) -> None:
        """Raise unless the archive has all that it is owed."""
        if unsettled := self._worker.unsettled():
            what = [describe(item, self._worker.backlog) for item in unsettled]
            raise SaveError(
                f"{some(what, 5)}: committed locally, but did not reach the archive, and the next start "
                f"tries again: {next(iter(unsettled.values()))}"
            )
