"""Copying checkpoints to another place, as whole files that need nothing else. Collective; the caller holds the locks.

A record is written only after its files. A file that an interrupted copy has finished is verified, and not sent again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

from relume._engine.catalog import keeper
from relume._engine.catalog.catalog import Catalog, StoredFile
from relume._engine.catalog.scan import list_volume
from relume._engine.cluster.topology import Topology
from relume._engine.events import Advance, Watch
from relume._engine.journal import pages
from relume._engine.repair.rebuild import write_files
from relume._engine.restore.fetch import BlockRead, Fetcher, not_intact
from relume._engine.restore.run_reader import RunReader
from relume._engine.tasks import Task
from relume._format import names
from relume._format.container import INDEX, DataFile
from relume._format.record import Record
from relume._storage import Bytes, Folder
from relume.errors import CheckpointError, _OptionError

_BLOCKS_AT_ONCE = 8


def copy(source: RunReader, records: Sequence[Record], target: RunReader, token: str, watch: Watch) -> int:
    """Give `target` those checkpoints of `source`, which is only read. Returns the bytes that were written."""
    topology, catalog, history = target.topology, target.catalog, source.history
    written_bytes, had_tags = 0, set(catalog.notes.tags)
    with topology.group.collective(CheckpointError, f"copying to {topology.location}"):
        catalog.run = history.run
        if not catalog.note_names or catalog.noted_run != history.run:
            keeper.write_notes(topology, catalog, token)
        _remove_unfinished(topology, records)
        for record in records:
            orders = _lacking(topology, catalog, record)
            written_bytes += sum(file.size_bytes for _, file in orders)
            mine = [(slot, file) for slot, file in orders if topology.is_mine(slot)]
            with watch(f"copying step {record.step}", sum(file.size_bytes for _, file in mine)) as advance:
                _write(source.fetcher(record), topology, mine, advance)
            catalog.add(record)
            keeper.replicate(topology, catalog)
        pages.catch_up(topology, [*source.topology.managed.values(), source.archive])
        said = history.notes.portable
        # A tag whose checkpoint stays behind is removed, or an older record's own tag would come back. But one that
        # the target had before stays, since it may be all that keeps an earlier copy.
        tags = {tag: (stamp, "") for tag, (stamp, _) in said.tags.items() if tag not in had_tags}
        tags |= {tag: each for tag, each in said.tags.items() if each[1] in catalog.records}
        keeper.write_notes(topology, catalog, token, catalog.applicable(dataclasses.replace(said, tags=tags)), copies=2)
    return written_bytes


def check_same_line(source: RunReader, records: Sequence[Record], target: RunReader) -> None:
    """Raise unless `target` is new, or holds only what belongs with `records`."""
    target.check_fresh()
    history, there, where = source.history, target.catalog, target.topology.location
    # Before its first commit, only its note and its files tell of a job or a copy there.
    run = there.run or (there.noted_run if there.inventory or there.claim else None)
    if run not in (None, history.run) or (there.has_trace and run is None):
        raise _OptionError(f"{where} holds another run, and nothing was copied. Name a new folder or prefix.")
    if gone := [record for record in records if record.id in there.notes.deleted]:
        raise _OptionError(
            f"{where} has rotated out or pruned step {gone[0].step}, and can't take it again. Name a new place."
        )
    newest = there.notes.committed.newest
    known = history.notes.committed | (source.archived or Catalog()).notes.committed
    if newest is None or newest in known or any(each.parent == newest for each in history.records.values()):
        return
    # The source may have skipped it, as an archive does, or be an older copy.
    attempt, sequence = names.split_id(newest)
    if attempt in known.runs and (sequence < known.runs[attempt][-1][1] or attempt == max(known.runs)):
        return
    if max(known.runs) in there.notes.committed.runs and all(each.id in there.notes.committed for each in records):
        return
    raise _OptionError(
        f"{where} holds this run, but with checkpoints that the source knows nothing of, so the two may have gone on "
        "separately. Nothing was copied. Name a new folder or prefix."
    )


def _remove_unfinished(topology: Topology, records: Sequence[Record]) -> None:
    """Half-written files of an earlier try would take the room that this one needs."""
    wanted = {file.name for record in records for file in record.files}
    for storage in topology.managed.values():
        for name in filter(names.is_temporary, list_volume(storage)):
            if name.rsplit(".", 2)[0] in wanted:
                storage.delete(name)


def _lacking(topology: Topology, catalog: Catalog, record: Record) -> list[tuple[int, DataFile]]:
    """The files of which the target has no sound, whole copy, each with the slot that is to write it."""
    homes = {}
    for rank, files in enumerate(record.ranks):
        for file in files:
            near = (topology.volumes[volume][0] for volume in catalog.volumes_with(file.name))
            homes[file] = next(near, rank * len(topology.slots) // len(record.ranks))
    mine = [(topology.slots[slot].volume, file) for file, slot in homes.items() if topology.is_mine(slot)]
    found = [(topology.storages[volume], file.name, file) for volume, file in mine if catalog.copies(file.name)]
    sound = [name for _, name, _ in set(found) - set(not_intact(topology.runtime, found))]
    there = {name for theirs in topology.group.all_gather("sound", sound) for name in theirs}
    for file, slot in homes.items():
        catalog.add_copy(StoredFile(topology.slots[slot].volume, file.name, file.size_bytes))
    return [(slot, file) for file, slot in homes.items() if file.name not in there]


def _write(fetcher: Fetcher, target: Topology, orders: Sequence[tuple[int, DataFile]], advance: Advance) -> None:
    if all(isinstance(each, Folder) for each in target.storages.values()):
        write_files(fetcher, [(target.folder(slot), file.name, file) for slot, file in orders], advance)
        return
    for slot, file in orders:
        target.storages[target.slots[slot].volume].store(file.name, file.size_bytes, _in_order(fetcher, file, advance))


def _in_order(fetcher: Fetcher, file: DataFile, advance: Advance) -> Iterator[Bytes]:
    blocks = [*range(file.blocks), INDEX]
    fetched: dict[int, Bytes] = {}

    def keep(block: int, data: Bytes) -> None:
        fetched[block] = data.copy()

    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        batch = blocks[start : start + _BLOCKS_AT_ONCE]
        reads = [BlockRead(file, block, partial(keep, block)) for block in batch]
        # A bucket's client asks for chunks on a thread from which it can't be called itself.
        task = Task(fetcher.topology.runtime, partial(fetcher.fetch, reads))
        task.start("relume-copy")
        task.wait()
        if task.error is not None:
            raise task.error
        for block in batch:
            advance(len(fetched[block]))
            yield fetched.pop(block)
