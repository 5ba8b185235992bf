"""Making a checkpoint whole and protected again on the nodes that there are now.

A redundancy set of the right scheme gets back only what it lacks. Files that are in no such set get new ones.
Files are only added, or replaced whole by rename, until the new map is written everywhere. So a
kill at any point leaves at least what there was.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from relume._engine.catalog.catalog import Catalog, Damaged, StoredFile
from relume._engine.cluster.topology import Topology
from relume._engine.events import Advance
from relume._engine.repair.encode import protect, read_whole, register_copies
from relume._engine.repair.placing import Placer
from relume._engine.restore.fetch import BlockRead, Fetcher, not_intact
from relume._engine.restore.run_reader import RunReader
from relume._format import names
from relume._format.container import INDEX, DataFile
from relume._format.record import Record
from relume._format.redundancy import RedundancySet, Scheme, dump_map
from relume._redundancy.schemes import NONE, are_apart
from relume._redundancy.stripes import holdings
from relume._storage import Bytes, Folder, Writer

_OPEN_FILES = 64


def _is_whole(topology: Topology, catalog: Catalog, redundancy_set: RedundancySet, damaged: Damaged) -> bool:
    """Whether all of a redundancy set's files are there, each position's on a node of its own."""
    choices = []
    for position in range(redundancy_set.scheme.width):
        if held := [
            catalog.volumes_with_sound(name, size, damaged) for name, size, _ in holdings(redundancy_set, position)
        ]:
            choices.append(
                {topology.nodes[slot] for volume in set.intersection(*held) for slot in topology.volumes[volume]}
            )
    return are_apart(choices)


def intact_sets(
    topology: Topology, catalog: Catalog, record: Record, scheme: Scheme, damaged: Damaged
) -> tuple[list[RedundancySet], set[str]]:
    """The sets of `scheme` that still protect files of `record`, each file at most once, and the other files' names."""
    loose = {file.name for file in record.files}
    found = []

    def consider(redundancy_set: RedundancySet) -> None:
        fits = redundancy_set.scheme == scheme and loose.issuperset(redundancy_set.file_names)
        if fits and _is_whole(topology, catalog, redundancy_set, damaged):
            found.append(redundancy_set)
            loose.difference_update(redundancy_set.file_names)

    # Its own are nearly always enough, and a frozen file may be in those of every other checkpoint.
    for redundancy_set in catalog.sets(record.id):
        consider(redundancy_set)
    for name in sorted(loose):
        for redundancy_set in catalog.sets_with(name):
            if name not in loose:
                break
            consider(redundancy_set)
    return found, loose


def rebuild(
    run_reader: RunReader,
    record: Record,
    scheme: Scheme,
    damaged: set[tuple[int, str]],
    map_id: str,
    advance: Advance = int,
) -> int | None:
    """Collective. Returns the bytes of data rebuilt, or None if there was nothing to do.

    The copies that it writes again are taken out of `damaged`.
    """
    topology, catalog = run_reader.topology, run_reader.catalog
    kept, unprotected = intact_sets(topology, catalog, record, scheme, damaged)
    loose = [file for file in record.files if file.name in unprotected]
    old_maps = catalog.maps.get(record.id, {})
    if scheme == NONE:
        loose = [file for file in loose if not catalog.volumes_with_sound(file.name, file.size_bytes, damaged)]
    is_recorded = scheme == NONE or (len(old_maps) == 1 and set(catalog.sets(record.id)) == set(kept))
    if not loose and is_recorded:
        return None
    homes, planned = Placer(topology, catalog, record).plan(loose, scheme, damaged, map_id)
    rebuilt_bytes = _fill_homes(run_reader.fetcher(record), catalog, homes, damaged, advance)
    if scheme != NONE:
        protect(topology, planned, partial(read_whole, topology))
        topology.group.all_gather("protected")
        map_name, sets = names.redundancy_map(record.id, map_id), kept + [each[0] for each in planned]
        for storage in topology.managed.values():
            storage.put(map_name, dump_map(record.id, sets))
        topology.group.all_gather("mapped")
        damaged -= register_copies(topology, catalog, planned)
        catalog.drop_maps(record.id)
        catalog.add_map(map_name, sets)
        for present in catalog.sound_documents.values():
            present.add(map_name)
    damaged -= {(topology.slots[slot].volume, file.name) for slot, file in homes}
    drop_damaged(topology, catalog, loose, damaged)
    return rebuilt_bytes


def write_files(fetcher: Fetcher, orders: Sequence[tuple[Folder, str, DataFile]], advance: Advance = int) -> None:
    """Collective. Write each file in that folder and under that name, from whatever blocks pass their checksums."""
    group = fetcher.topology.group

    def deliver(writer: Writer, offset: int, data: Bytes) -> None:
        writer.write(offset, data)
        advance(len(data))

    for start in range(0, max(group.all_gather("orders", len(orders))), _OPEN_FILES):
        batch = orders[start : start + _OPEN_FILES]
        with ExitStack() as stack:
            writers = [stack.enter_context(folder.create(name, file.size_bytes)) for folder, name, file in batch]
            reads = [
                BlockRead(file, block, partial(deliver, writer, file.span(block)[0]))
                for (_, _, file), writer in zip(batch, writers, strict=True)
                for block in (*range(file.blocks), INDEX)
            ]
            fetcher.fetch(reads)
            group.all_gather("fetched")  # peers may be reading the sound blocks of what we are to replace
            for (folder, name, _), writer in zip(batch, writers, strict=True):
                writer.finish()
                folder.sync(name.rpartition("/")[0])
        group.all_gather("replaced")


def _fill_homes(
    fetcher: Fetcher, catalog: Catalog, homes: list[tuple[int, DataFile]], damaged: Damaged, advance: Advance
) -> int:
    """See that each home has a verified copy: parity over damaged bytes would protect the damage."""
    topology = fetcher.topology
    broken: list[tuple[Folder, str, DataFile]] = []
    unread = broken.copy()
    for slot, file in homes:
        if topology.is_mine(slot):
            is_there = topology.slots[slot].volume in catalog.volumes_with_sound(file.name, file.size_bytes, damaged)
            (unread if is_there else broken).append((topology.folder(slot), file.name, file))
    broken += not_intact(topology.runtime, unread, topology.io_threads)
    write_files(fetcher, broken, advance)
    rebuilt_bytes = sum(topology.group.all_gather("rebuilt", sum(file.size_bytes for _, _, file in broken)))
    for slot, file in homes:
        catalog.add_copy(StoredFile(topology.slots[slot].volume, file.name, file.size_bytes))
    return int(rebuilt_bytes)


def drop_damaged(topology: Topology, catalog: Catalog, files: Iterable[DataFile], damaged: Damaged) -> None:
    """Remove the damaged copies of files that are known to have a sound one."""
    for file in files:
        copies = catalog.inventory[file.name]
        for copy in [each for each in copies if each[:2] in damaged or each.size_bytes != file.size_bytes]:
            copies.remove(copy)
            # The rank that reported it may only have had a stale view.
            if (storage := topology.managed.get(copy.volume)) and not_intact(
                topology.runtime, [(storage, copy.name, file)]
            ):
                with suppress(OSError):
                    storage.delete(copy.name)
