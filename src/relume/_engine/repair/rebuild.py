"""Making a checkpoint whole and protected again on the nodes that there are now.

Files are only added, or replaced whole by rename, until the new guard is written everywhere. So a
kill at any point leaves at least what there was.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial

from relume._engine.catalog.catalog import Catalog, Copy
from relume._engine.cluster.topology import Job
from relume._engine.repair.encode import lay_out, protect, read_whole, take_stock
from relume._engine.restore.fetch import Fetcher, Need, is_intact, verified_chunks
from relume._format import names
from relume._format.container import INDEX, DataFile
from relume._format.record import Record
from relume._format.redundancy import Community, Scheme, dump_guard
from relume._redundancy.placement import are_apart
from relume._redundancy.schemes import NONE
from relume._redundancy.stripes import holdings
from relume._storage import Storage

Damaged = Collection[tuple[int, str]]
"""The site and name of copies that are known to be damaged."""


def _sites_with(catalog: Catalog, name: str, size_bytes: int, damaged: Damaged) -> set[int]:
    copies = catalog.inventory.get(names.original(name), ())
    return {each.site for each in copies if each[1:] == (name, size_bytes) and each[:2] not in damaged}


def is_standing(job: Job, catalog: Catalog, community: Community, damaged: Damaged) -> bool:
    """Whether all of a community's files are there, each position's on a node of its own."""
    choices = []
    for position in range(community.scheme.width):
        if held := [_sites_with(catalog, name, size, damaged) for name, size, _ in holdings(community, position)]:
            choices.append({job.nodes[seat] for site in set.intersection(*held) for seat in job.sites[site]})
    return are_apart(choices)


def standing(job: Job, catalog: Catalog, record: Record, scheme: Scheme, damaged: Damaged) -> list[Community]:
    """Communities of `scheme` that still protect files of `record`, each file at most once."""
    loose = {file.name for file in record.files}
    found = []

    def consider(community: Community) -> None:
        fits = community.scheme == scheme and loose.issuperset(community.file_names)
        if fits and is_standing(job, catalog, community, damaged):
            found.append(community)
            loose.difference_update(community.file_names)

    # Its own are nearly always enough, and a frozen file may be in those of every other checkpoint.
    for community in catalog.communities(record.id):
        consider(community)
    for name in sorted(loose):
        for community in catalog.communities_with(name):
            if name not in loose:
                break
            consider(community)
    return found


def mend(
    job: Job,
    catalog: Catalog,
    record: Record,
    scheme: Scheme,
    damaged: Damaged,
    archive: Storage | None,
    guard_id: str,
) -> int | None:
    """Collective. Returns the bytes of data rebuilt, or None if there was nothing to do."""
    kept = standing(job, catalog, record, scheme, damaged)
    covered = {name for community in kept for name in community.file_names}
    loose = [file for file in record.files if file.name not in covered]
    old_guards = catalog.guards.get(record.id, {})
    if scheme == NONE:
        loose = [file for file in loose if not _sites_with(catalog, file.name, file.size_bytes, damaged)]
    is_recorded = scheme == NONE or (len(old_guards) == 1 and set(catalog.communities(record.id)) == set(kept))
    if not loose and is_recorded:
        return None
    homes = _choose_homes(job, catalog, record, loose)
    rebuilt_bytes = _rebuild(job, catalog, homes, archive)
    if scheme != NONE:
        planned = lay_out(job, scheme, homes, f"{names.folder(record.id)}/parity-{guard_id}")
        protect(job, planned, partial(read_whole, job))
        job.group.share("protected")
        guard, communities = (
            f"{names.folder(record.id)}/guard-{guard_id}.json",
            kept + [each[0] for each in planned],
        )
        for storage in job.led.values():
            storage.put(guard, dump_guard(record.id, communities))
        job.group.share("guarded")
        rewritten = {
            (job.seats[seat].site, name)
            for community, seats in planned
            for position, seat in enumerate(seats)
            for name, _, _ in holdings(community, position)
        }
        take_stock(job, catalog, planned)
        catalog.drop_guards(record.id)
        catalog.add_guard(guard, communities)
        for present in catalog.sound_documents.values():
            present.add(guard)
    else:
        rewritten = {(job.seats[seat].site, file.name) for seat, files in homes.items() for file in files}
    _drop_damaged(job, catalog, loose, set(damaged) - rewritten)
    return rebuilt_bytes


def _choose_homes(job: Job, catalog: Catalog, record: Record, loose: list[DataFile]) -> dict[int, list[DataFile]]:
    """A file stays at the site that has it. One that is gone goes to the seat with the least."""
    homes: defaultdict[int, list[DataFile]] = defaultdict(list)
    load: Counter[int] = Counter()
    wanted = set(loose)
    homeless = []
    for file in record.files:
        sites = [copy.site for copy in catalog.inventory.get(file.name, ()) if copy.name == file.name]
        if not sites:
            homeless += [file] if file in wanted else []
            continue
        seat = min((seat for site in sites for seat in job.sites[site]), key=load.__getitem__)
        load[seat] += file.size_bytes
        if file in wanted:
            homes[seat].append(file)
    for file in sorted(homeless, key=lambda file: -file.size_bytes):
        seat = min(range(len(job.seats)), key=load.__getitem__)
        load[seat] += file.size_bytes
        homes[seat].append(file)
    return homes


def _rebuild(job: Job, catalog: Catalog, homes: dict[int, list[DataFile]], archive: Storage | None) -> int:
    """See that each home has a verified copy: parity over damaged bytes would protect the damage."""
    broken: list[tuple[int, DataFile]] = []

    def check(item: tuple[int, DataFile]) -> None:
        if not is_intact(verified_chunks(job.folder(item[0]), item[1].name, item[1], job.machine.scratch)):
            broken.append(item)

    job.machine.map(check, [(seat, file) for seat, files in homes.items() if job.is_mine(seat) for file in files])
    with ExitStack() as stack:
        writers = [stack.enter_context(job.folder(seat).create(file.name, file.size_bytes)) for seat, file in broken]
        Fetcher(job, catalog, archive).fetch(
            [
                Need(file, block, partial(writer.write, file.span(block)[0]))
                for (_, file), writer in zip(broken, writers, strict=True)
                for block in (*range(file.blocks), INDEX)
            ]
        )
        job.group.share("fetched")  # peers may be reading the sound blocks of what we are to replace
        for (seat, file), writer in zip(broken, writers, strict=True):
            writer.finish()
            job.folder(seat).sync(file.name.rpartition("/")[0])
    rebuilt_bytes = sum(job.group.share("rebuilt", sum(file.size_bytes for _, file in broken)))
    for seat, files in homes.items():
        for file in files:
            catalog.add_copy(Copy(job.seats[seat].site, file.name, file.size_bytes))
    return int(rebuilt_bytes)


def _drop_damaged(job: Job, catalog: Catalog, files: list[DataFile], damaged: Damaged) -> None:
    """Remove the damaged copies that new ones elsewhere have replaced."""
    for file in files:
        for copy in [
            each for each in catalog.inventory[file.name] if each[:2] in damaged or each.size_bytes != file.size_bytes
        ]:
            catalog.inventory[file.name].remove(copy)
            # The rank that reported it may only have had a stale view.
            if copy.site in job.led and not is_intact(
                verified_chunks(job.led[copy.site], copy.name, file, job.machine.scratch)
            ):
                with suppress(OSError):
                    job.led[copy.site].delete(copy.name)
