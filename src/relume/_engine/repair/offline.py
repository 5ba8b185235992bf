"""Repairing and annotating a run from outside a job. Collective; the caller holds the locks."""

from __future__ import annotations

from collections.abc import Mapping

from relume._engine.catalog import keeper
from relume._engine.cluster.topology import Topology, local_topology
from relume._engine.events import Watch
from relume._engine.journal import pages
from relume._engine.repair.rebuild import drop_damaged, rebuild
from relume._engine.repair.verify import LOST, REPAIRABLE, Verifier, fitted
from relume._engine.restore.run_reader import RunReader
from relume._format import names
from relume._format.notes import DAMAGED, SOUND
from relume._format.record import Record
from relume._format.redundancy import Scheme
from relume.errors import CheckpointError


def repair(run_reader: RunReader, verifier: Verifier, scheme: Scheme | None, token: str, watch: Watch) -> list[Record]:
    """Repair what `verifier` found, and return the checkpoints that changed. `scheme` replaces their redundancy."""
    topology, catalog = run_reader.topology, run_reader.catalog
    wanted = [
        verdict
        for verdict in reversed(verifier.verdicts)
        if verdict.state == REPAIRABLE
        or (verdict.state != LOST and scheme not in (None, verdict.scheme) and verdict.record.id in catalog.records)
    ]
    if not wanted and not verifier.faults:
        return []
    with topology.group.collective(CheckpointError, f"repairing {topology.location}"):
        attempt = run_reader.next_attempt  # so that the new maps sort after the old
        keeper.take_over(topology, catalog, names.claim(attempt, token))
        catalog.run, catalog.notes = run_reader.history.run, run_reader.history.notes
        damaged = set(verifier.damaged)
        for sequence, verdict in enumerate(wanted, 1):
            record, map_id = verdict.record, names.checkpoint_id(attempt, sequence, token)
            with watch(f"repairing step {record.step}", record.size_bytes) as advance:
                rebuild(run_reader, record, scheme or fitted(topology, verdict.scheme), damaged, map_id, advance)
            drop_damaged(topology, catalog, record.files, damaged)  # also spare copies, outside the sets
            topology.group.all_gather("mended")
            catalog.add(record)
        keeper.replicate(topology, catalog)
        pages.catch_up(topology, [run_reader.archive] * (topology.group.rank == 0))
        repaired = [verdict.record for verdict in reversed(wanted)]
        marks = {record.id: SOUND for record in repaired if catalog.notes.mark(record.id) == DAMAGED}
        news = catalog.notes.stamped(names.checkpoint_id(attempt, 0, token), marks=marks)
        keeper.write_notes(topology, catalog, token, news, copies=2)
        has_seen_all = len(verifier.verdicts) == len(run_reader.history.records)
        if has_seen_all and not any(each.loss for each in verifier.verdicts):
            # Parity that is still damaged has been replaced elsewhere, and no checkpoint needs it.
            for volume, name in damaged:
                if volume in topology.managed and names.original(name).endswith(".bin"):
                    topology.managed[volume].delete(name)
        folders = {names.checkpoint_of(file.name) or record.id for record in repaired for file in record.files}
        if failure := keeper.collect_garbage(topology, catalog, folders).failure:
            raise CheckpointError(
                f"the repair is done, but the old redundancy could not be removed: {failure}. Mend that, and run "
                "`relume prune`."
            )
    return repaired


def annotate(run_reader: RunReader, topology: Topology, token: str, **said: Mapping[str, str]) -> None:
    """Write `tags` or `marks` in the folders and the archive. It needs no lock, so the job may be live."""
    history, catalog, archived = run_reader.history, run_reader.catalog, run_reader.archived
    news = history.notes.stamped(max(history.records, default=names.checkpoint_id(0, 0, token)), **said)
    catalog.run = history.run
    keeper.write_notes(topology, catalog, token, news, copies=2)
    if run_reader.archive is not None and archived is not None and archived.run and topology.group.rank == 0:
        archive = local_topology(topology.runtime, [run_reader.archive])
        keeper.write_notes(archive, archived, token, archived.applicable(news), copies=2)
