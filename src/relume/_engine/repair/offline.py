"""Mending a run whose job is gone, in place or into another folder. Collective; the caller holds the locks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from relume._engine.catalog import claims
from relume._engine.catalog import gc as sweeping
from relume._engine.catalog import notes as upkeep
from relume._engine.catalog.catalog import Catalog, Copy
from relume._engine.cluster.topology import Job
from relume._engine.repair.rebuild import mend
from relume._engine.repair.verify import LOST, REPAIRABLE, Advance, Audit, Watch, fitted
from relume._engine.restore.fetch import Fetcher, Need
from relume._engine.restore.run_reader import Library
from relume._format import names
from relume._format.container import INDEX, DataFile
from relume._format.notes import DAMAGED, SOUND, Notes
from relume._format.record import Record
from relume._format.redundancy import Scheme
from relume._storage import Bytes, Folder, Writer
from relume.errors import CheckpointError

_OPEN_FILES = 64

Order = tuple[Folder, str, DataFile]
"""Where to write a file, and under which name."""


def _next_attempt(library: Library) -> int:
    return max(library.catalog.attempt, library.archived.attempt if library.archived else 0) + 1


def _write_files(library: Library, record: Record, orders: Sequence[Order], advance: Advance) -> None:
    """Carry out this rank's `orders`, from whatever blocks pass their checksums."""
    group = library.job.group
    fetcher = Fetcher(library.job, library.catalog, library.archive_with(record))

    def deliver(writer: Writer, offset: int, data: Bytes) -> None:
        writer.write(offset, data)
        advance(len(data))

    for start in range(0, max(group.share("orders", len(orders))), _OPEN_FILES):
        batch = orders[start : start + _OPEN_FILES]
        with ExitStack() as stack:
            writers = [stack.enter_context(folder.create(name, file.size_bytes)) for folder, name, file in batch]
            fetcher.fetch(
                [
                    Need(file, block, partial(deliver, writer, file.span(block)[0]))
                    for (_, _, file), writer in zip(batch, writers, strict=True)
                    for block in (*range(file.blocks), INDEX)
                ]
            )
            group.share("fetched")  # peers may be reading the sound blocks of what we are to replace
            for (folder, name, _), writer in zip(batch, writers, strict=True):
                writer.finish()
                folder.sync(name.rpartition("/")[0])
        group.share("replaced")


def repair(library: Library, audit: Audit, scheme: Scheme | None, token: str, watch: Watch) -> list[Record]:
    """Mend what `audit` found, and return the checkpoints that changed. `scheme` replaces their redundancy."""
    job, catalog = library.job, library.catalog
    wanted = [
        verdict
        for verdict in reversed(audit.verdicts)
        if verdict.state == REPAIRABLE
        or (verdict.state != LOST and scheme not in (None, verdict.scheme) and verdict.record.id in catalog.records)
    ]
    if not wanted and not audit.faults:
        return []
    with job.group.together(CheckpointError, f"repairing {job.location}"):
        attempt = _next_attempt(library)  # so that the new guards sort after the old
        claims.take_over(job, catalog, names.claim(attempt, token))
        catalog.run, catalog.notes = library.history.run, library.history.notes
        damaged = set(audit.damaged)
        for sequence, verdict in enumerate(wanted, 1):
            record, guard_id = verdict.record, names.checkpoint_id(attempt, sequence, token)
            with watch(f"repairing step {record.step}", record.size_bytes) as advance:
                _replace_damaged(library, record, damaged, advance)
                layout = scheme or fitted(job, verdict.scheme)
                mend(job, catalog, record, layout, damaged, library.archive_with(record), guard_id)
            job.group.share("mended")
            catalog.add(record)
        upkeep.spread(job, catalog)
        mended = [verdict.record for verdict in reversed(wanted)]
        stamp = catalog.notes.next_stamp(names.checkpoint_id(attempt, 0, token))
        marks = {record.id: (stamp, SOUND) for record in mended if catalog.notes.mark(record.id) == DAMAGED}
        upkeep.note(job, catalog, token, Notes(marks=marks), copies=2)
        if len(audit.verdicts) == len(library.history.records) and not any(each.loss for each in audit.verdicts):
            # Parity that is still damaged has been replaced under a new name, and no checkpoint needs it.
            for site, name in damaged:
                if site in job.led and names.original(name).endswith(".bin"):
                    job.led[site].delete(name)
        folders = {names.checkpoint_of(file.name) or record.id for record in mended for file in record.files}
        if failure := sweeping.sweep(job, catalog, folders).failure:
            raise CheckpointError(f"the repair is done, but the old redundancy could not be removed: {failure}")
    return mended


def _replace_damaged(library: Library, record: Record, damaged: set[tuple[int, str]], advance: Advance) -> None:
    """Rewrite damaged copies where they lie, which leaves their redundancy standing."""
    job, catalog = library.job, library.catalog
    broken = [
        (copy, file) for file in record.files for copy in catalog.inventory.get(file.name, ()) if copy[:2] in damaged
    ]
    orders = [(job.folder(job.sites[copy.site][0]), copy.name, file) for copy, file in broken if copy.site in job.led]
    _write_files(library, record, orders, advance)
    for copy, file in broken:
        damaged.discard((copy.site, copy.name))
        catalog.add_copy(Copy(copy.site, copy.name, file.size_bytes))


def copy_out(library: Library, records: Sequence[Record], target: Job, token: str, watch: Watch) -> None:
    """Write `records` whole into `target`, which holds no run. The source is only read."""
    history, catalog = library.history, Catalog(run=library.history.run)
    with target.group.together(CheckpointError, f"copying to {target.location}"):
        claims.take_over(target, catalog, names.claim(_next_attempt(library), token))
        upkeep.note(target, catalog, token)
        seats: dict[DataFile, int] = {}
        for record in records:
            fresh = [file for file in record.files if file not in seats]
            for file in fresh:
                seats[file] = len(seats) % len(target.seats)
            orders = [(target.folder(seats[file]), file.name, file) for file in fresh if target.is_mine(seats[file])]
            with watch(f"copying step {record.step}", sum(file.size_bytes for _, _, file in orders)) as advance:
                _write_files(library, record, orders, advance)
            catalog.add(record)
        upkeep.spread(target, catalog)
        notes = history.notes.portable
        # A tag on a checkpoint that stays behind is removed, or an older record's own tag would come back.
        tags = {tag: (stamp, each if each in catalog.records else "") for tag, (stamp, each) in notes.tags.items()}
        upkeep.note(target, catalog, token, dataclasses.replace(notes, tags=tags), copies=2)
