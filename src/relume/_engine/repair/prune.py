"""Removing checkpoints and leftovers from outside a job. Collective; the caller holds the locks."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from relume._engine.catalog import keeper
from relume._engine.catalog.catalog import StoredFile
from relume._engine.catalog.scan import logged_saves
from relume._engine.cluster.topology import Topology
from relume._engine.events import Watch
from relume._engine.repair.verify import LOST, SOUND, Verifier, leftovers
from relume._engine.restore.run_reader import RunReader
from relume._format import names
from relume._format.notes import IdSet
from relume._format.record import Record
from relume._policy import retention
from relume.errors import CheckpointError, _OptionError


class Pruned(NamedTuple):
    """What a prune has removed, or would."""

    reasons: dict[str, str]
    """By checkpoint."""
    files: list[StoredFile]
    spared: list[StoredFile]
    """Files that a job which can't be shown to have ended may still be writing."""
    lost: set[str]
    """The damaged checkpoints that stay."""


def prune(
    run_reader: RunReader,
    token: str,
    *,
    keep: int | None = None,
    named: Collection[Record] = (),
    bad: bool = False,
    damaged: bool = False,
    is_dry: bool = False,
    watch: Watch | None = None,
) -> Pruned:
    """Remove leftovers, the `named` checkpoints, and those that the other arguments select."""
    topology, catalog, history = run_reader.topology, run_reader.catalog, run_reader.history
    run_reader.check_fresh()
    if keep and catalog.lost_notes:
        raise CheckpointError(
            f"nothing was removed, since {catalog.lost_notes}. Run `relume repair`, tag what must stay, and retry."
        )
    verifier = Verifier(
        run_reader, list(history.records.values()), is_deep=bool(keep or named or bad or damaged), watch=watch
    )
    states = {verdict.record.id: verdict.state for verdict in verifier.verdicts}
    is_job_folder = _is_job_folder(topology)
    horizon = keeper.find_horizon(topology, catalog) if is_job_folder and not is_dry else None
    if horizon is not None and (newest := max(states, default="")) and not _is_logged(topology, newest):
        del states[newest]  # a live job takes a record back if its save fails, so nothing may count on this one
    reasons = _by_rule(run_reader, states, keep, bad, damaged)
    for record in named:
        if tags := history.tags_of(record.id):
            raise _OptionError(
                f"step {record.step} is tagged {tags[0]!r}. First remove that with `relume tag --delete`."
            )
        reasons[record.id] = "named by --step"
    folders, files, spared = _leftovers_after(run_reader, reasons, is_job_folder, horizon)
    staying = [each.id for each in (*history.newest_first(), history.newest()) if each and each.id not in reasons]
    if (reasons or files) and SOUND not in map(states.get, staying):
        raise CheckpointError(
            "nothing was removed, since no sound checkpoint would stay: those left are damaged, marked bad, left by a "
            "rollback or on other nodes too. Name every node's folder; `relume verify` shows what is there."
        )
    if not is_dry and (reasons or files):
        with topology.group.collective(CheckpointError, f"pruning {topology.location}"):
            _remove(run_reader, token, reasons, folders, horizon)
    lost = {*history.unreadable, *(each for each, state in states.items() if state == LOST)} - set(reasons)
    return Pruned(reasons, files, spared, lost)


def _leftovers_after(
    run_reader: RunReader, doomed: Collection[str], is_job_folder: bool, horizon: str | None
) -> tuple[set[str] | None, list[StoredFile], list[StoredFile]]:
    """With `doomed` gone: the checkpoints whose folders to sweep, the files that go, and those that must be spared."""
    topology, catalog = run_reader.topology, run_reader.catalog
    after = copy.deepcopy(catalog, {id(record): record for record in catalog.records.values()})
    emptied = after.forget(doomed)
    # An archive is filled in any order, so a stray file there may be a live job's upload. That job tidies up itself.
    folders = None if is_job_folder else emptied
    stray = [file for file in leftovers(topology, after) if folders is None or _checkpoint_of(file.name) in folders]
    safe = set(keeper.leftovers(after, (file.name for file in stray), horizon))
    return folders, [file for file in stray if file.name in safe], [file for file in stray if file.name not in safe]


def _remove(
    run_reader: RunReader, token: str, doomed: Collection[str], folders: Collection[str] | None, horizon: str | None
) -> None:
    topology, catalog = run_reader.topology, run_reader.catalog
    keeper.check_unchanged(topology.managed.values(), catalog)
    before = catalog.notes
    keeper.absorb_notes(topology, catalog)
    if (before.tags, before.marks) != (catalog.notes.tags, catalog.notes.marks):
        raise CheckpointError("nothing was removed, since a tag or mark has just changed. Run prune again.")
    if failure := keeper.remove(topology, catalog, token, list(doomed) or None, folders, horizon, copies=2):
        raise CheckpointError(f"some files could not be removed: {failure}. Run prune again.")


def _by_rule(
    run_reader: RunReader, states: dict[str, str], keep: int | None, bad: bool, damaged: bool
) -> dict[str, str]:
    history = run_reader.history
    whole = [history.records[each] for each, state in states.items() if state != LOST]
    expired = retention.expired(whole, dataclasses.replace(history.notes, held=IdSet()), keep, history.rule)
    # As in a job, nothing goes before its successor is protected.
    newest = next((each.id for each in history.newest_first() if states.get(each.id) == SOUND), "")
    reasons = {
        each: "left by a rollback"
        if history.notes.is_abandoned(each) or history.is_bad(each)
        else "the base of a loop that has ended"
        if history.records[each].base
        else "left by a loop, and since saved again"
        if history.records[each].partial
        else f"not among the newest {keep}"
        for each in expired
        if each != newest
    }
    if bad:
        reasons |= {each: "marked bad" for each in history.records if history.is_bad(each)}
    if damaged:
        reasons |= {each: "it can't be made whole" for each, state in states.items() if state == LOST}
        reasons |= history.unreadable
    return reasons


def _is_job_folder(topology: Topology) -> bool:
    return any(
        topology.group.all_gather("log", any(names.EVENTS in storage.list("") for storage in topology.managed.values()))
    )


def _is_logged(topology: Topology, checkpoint: str) -> bool:
    saves = (event for storage in topology.managed.values() for event in logged_saves(storage))
    return any(topology.group.all_gather("logged", any(event["checkpoint"] == checkpoint for event in saves)))


def _checkpoint_of(name: str) -> str | None:
    return record[1] if (record := names.RECORD.fullmatch(name)) else names.checkpoint_of(name)
