"""Getting hold of a checkpoint's files, so that a reader no longer depends on the run that keeps them."""

from __future__ import annotations

import resource
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

from relume._engine.restore.fetch import BlockRead, not_intact
from relume._engine.restore.run_reader import RunReader
from relume._format import names
from relume._format.container import INDEX, DataFile
from relume._format.record import Record
from relume._storage import Folder
from relume._storage.held import Extent, HeldFiles, OpenFile
from relume._storage.pages import is_local


def hold(run_reader: RunReader, record: Record, earlier: HeldFiles) -> HeldFiles:
    """Every file of `record`, verified. A sound one on a local disk is only kept open, and any other is copied.

    What `earlier` has is not read again, and deltas are applied to it.
    """
    runtime = run_reader.topology.runtime
    held = {file.name: earlier.extents[file.name] for file in record.files if file.name in earlier}
    opened, lasting = open_files(run_reader, [file for file in record.files if file.name not in held])
    broken = {name for _, name, _ in not_intact(runtime, [(opened, file.name, file) for file in lasting])}
    held |= {file.name: opened.extents[file.name] for file in lasting if file.name not in broken}
    # Files of one label change together, so a frozen one keeps no other's copy alive.
    copies: defaultdict[str, OpenFile] = defaultdict(OpenFile.temporary)
    ends: Counter[str] = Counter()
    reads = []
    for file in [each for each in record.files if each.name not in held]:
        label = names.label(file.name)
        extent = held[file.name] = Extent(copies[label], ends[label], file.size_bytes)
        ends[label] += file.size_bytes
        blocks = (*range(file.blocks), INDEX)
        reads += [BlockRead(file, block, partial(extent.write, file.span(block)[0])) for block in blocks]
    run_reader.held = HeldFiles(earlier.extents | opened.extents)
    try:
        run_reader.fetcher(record).fetch(reads)
    finally:
        run_reader.held = None
    return HeldFiles(held)


def open_files(run_reader: RunReader, files: list[DataFile]) -> tuple[HeldFiles, list[DataFile]]:
    """Open those that lie in folders, all before any is read, since a fast trainer may soon rotate them away.

    The list has those that will stay readable after that. On a network file system they may not.
    """
    storages, opened, lasting = run_reader.topology.storages, HeldFiles(), []
    most = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 0) or len(files)
    for file in [*dict.fromkeys(files)][:most]:
        for copy in run_reader.catalog.copies(file.name)[:1]:
            if isinstance(folder := storages[copy.volume], Folder):
                with suppress(OSError):
                    opened.extents[file.name] = Extent(OpenFile.of(folder, copy.name), 0, file.size_bytes)
                    lasting += [file] * is_local(folder.location)
    return opened, lasting
