"""From the locations on the command line to a run that the engine can work on."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from relume._cli import launch
from relume._cli.output import Output
from relume._engine.catalog.catalog import StoredFile
from relume._engine.catalog.history import Choice
from relume._engine.cluster.topology import Topology, local_topology, lock, reading_topology, unlock, writing_topology
from relume._engine.repair.verify import SOUND, Verdict, Verifier
from relume._engine.restore.loader import malformed_as_damage
from relume._engine.restore.reader import CheckpointReader
from relume._engine.restore.run_reader import RunReader
from relume._engine.runtime import Runtime
from relume._format import names
from relume._format.record import Record
from relume._group import Group, Solo
from relume._storage import Folder, Storage, open_storage, open_storages
from relume._text import some
from relume.errors import CheckpointError, UnrecoverableError, _DamageError, _OptionError

_MAX_CHECKS = 10
NAME_THE_REST = "If the run has other nodes or an archive, name them too: every folder, a {node} pattern, or --archive."
_OURS = {names.COMMITS, names.NOTES, names.ATTEMPTS, names.LOCK, names.EVENTS, names.LEDGER, names.JOURNAL}
_IMPORTABLE = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp")


def _entries(storage: Storage) -> set[str]:
    folders: set[str] = set()
    return set(storage.list("", folders.add)) | folders


def _is_absent(storage: Storage) -> bool:
    return isinstance(storage, Folder) and not os.path.isdir(storage.location)


def is_foreign(storage: Storage) -> bool:
    """Whether it holds files, and none of a run."""
    entries = _entries(storage) - {"lost+found", names.DATA}
    return bool(entries) and not entries & _OURS


def _why_no_run(storage: Storage) -> str:
    where = storage.location
    if "{node}" in where:
        return f"no folder matches {where}. Check the path, and that the disks are mounted"
    if _is_absent(storage):
        if os.path.exists(where):
            return f"{where} is a file, not a run's folder (`relume import` converts other formats)"
        return f"{where} does not exist. Check the path, and that its disk is mounted"
    entries = _entries(storage)
    if not entries:
        return f"{where} is empty. Name the folder that the job saved in"
    if entries & _OURS:
        return f"{where} holds no checkpoint: a job started there, and committed none. Wait for its first save"
    if any(entry.endswith(_IMPORTABLE) for entry in entries):
        return f"{where} is not a Relume run, but has files that `relume import` may convert"
    inner = sorted(entry for entry in entries if os.path.isdir(os.path.join(where, entry, names.COMMITS)))
    if len(inner) == 1:
        return f"{where} is not a Relume run, but {os.path.join(where, inner[0])} is. Name that"
    if inner:
        return f"{where} is not a Relume run, but its folders {some(inner, 4)} are. Name one, or '{where}/{{node}}'"
    return f"{where} is not a Relume run: it holds only other files. Name the folder that the job saved in"


class RunLocation:
    """A run as the user named it. Its methods are collective."""

    def __init__(
        self, group: Group, runtime: Runtime, output: Output, locations: Sequence[str], archive: str | None = None
    ) -> None:
        self.group = group
        self.runtime = runtime
        self.token: str = group.all_gather("token", runtime.token())[0]
        self.archive = None if archive is None else open_storage(archive)
        self.folders = shlex.join(locations)
        """What names this run in a command that we suggest; `arguments` has its archive too."""
        self.arguments = f"{self.folders} --archive {shlex.quote(archive)}" if archive else self.folders
        self._output, self._locations = output, locations
        if group.size > 1 and len(locations) > 1:
            raise _OptionError('under a launcher, give one folder, with "{node}" in it if the nodes\' paths differ')
        if group.size > 1:
            self._named = [open_storage(locations[0].replace("{node}", launch.node_name()))]
        else:
            self._named = [storage for location in locations for storage in self._expand(location)]
        if self.archive is not None and _is_absent(self.archive):
            raise _OptionError(
                f"the archive {self.archive.location} is not a folder that exists. Correct --archive, or leave it out."
            )

    def _expand(self, location: str) -> list[Storage]:
        found = open_storages(location)
        if "{node}" not in location:
            return found
        archive = self.archive and self.archive.location
        nodes = [each for each in found if each.location != archive and not is_foreign(each)]
        return nodes or found

    @property
    def storages(self) -> list[Storage]:
        """Each folder once. One that is gone counts only where nothing else does."""
        distinct = {os.path.realpath(each.location): each for each in self._named if not _is_absent(each)}
        return list(distinct.values()) or self._named[:1]

    @property
    def nodes(self) -> list[str]:
        """What "{node}" stands for in each folder, or where several are named, the last part of each one's path."""
        pattern = re.escape(open_storage(self._locations[0]).location).replace(re.escape("{node}"), "([^/]+)")
        if "{node}" in self._locations[0]:
            return [match[1] for each in self.storages if (match := re.fullmatch(pattern, each.location))]
        return [*dict.fromkeys(os.path.basename(each.location) for each in self.storages)] * (len(self.storages) > 1)

    def look(self) -> RunReader:
        """The run as it is now. Raises if there is none."""
        storages = self.storages
        if any(os.path.isfile(each.location) for each in self._named):
            raise _OptionError(next(_why_no_run(each) for each in self._named if os.path.isfile(each.location)))
        if self.group.size == 1:
            topology = local_topology(self.runtime, storages)
        else:
            topology = reading_topology(self.group, self.runtime, storages, launch.node_name())
        run_reader = self.run_reader(topology)
        if not run_reader.history.has_trace:
            reasons = self.group.all_gather("reasons", [f"{_why_no_run(each)}." for each in self._named[:4]])
            raise _OptionError(" ".join([*dict.fromkeys(each for theirs in reasons for each in theirs)][:4]))
        for storage in self._named:
            if _is_absent(storage) and storage not in storages:
                self._output.warn(f"{storage.location} does not exist, so it counts as a lost node")
        return run_reader

    def check(self, verify: Callable[[RunReader], Verifier]) -> tuple[RunReader, Verifier]:
        """Look and verify. It starts over if a live job has changed the files under it."""
        for _ in range(_MAX_CHECKS):
            run_reader = self.look()
            verifier = verify(run_reader)
            is_amiss = verifier.unreadable or any(each.state != SOUND for each in verifier.verdicts)
            is_unsure = run_reader.catalog.is_changing or run_reader.catalog.stale
            is_outrun = is_unsure if is_amiss else not verifier.verdicts
            if not is_outrun or self.look().history.notes == run_reader.history.notes:
                return run_reader, verifier
        raise CheckpointError(
            f"a live job replaces the checkpoints in {self.folders} faster than they can be checked. "
            "Tag one with `relume tag`, and check that one."
        )

    def run_reader(self, topology: Topology) -> RunReader:
        run_reader = RunReader(topology, self.archive)
        if run_reader.archive_failure:
            raise CheckpointError(f"{run_reader.archive_failure}. Try again, or leave --archive out.")
        return run_reader

    @contextmanager
    def writing(self, *, is_locked: bool) -> Iterator[Topology]:
        """The topology for writing here. The lock keeps a training job out, and is refused while one lives."""
        storage = self.storages[0]
        if self.group.size == 1:
            topology = local_topology(self.runtime, self.storages)
        elif isinstance(storage, Folder):
            topology = writing_topology(self.group, self.runtime, storage, launch.node_name(), self.token)
        else:
            raise _OptionError(f"every node sees {storage.location}, so run this without a launcher")
        try:
            if is_locked:
                lock(topology, self.token)
            yield topology
        finally:
            unlock(topology)


@contextmanager
def opened(output: Output, locations: Sequence[str], archive: str | None) -> Iterator[RunLocation]:
    """For the verbs that also run under a launcher."""
    runtime = Runtime()
    with launch.joined(output) as group, runtime.working():
        yield RunLocation(group, runtime, output, locations, archive)


def volume_name(topology: Topology, volume: int) -> str:
    """A folder's path, or under a launcher its node."""
    return topology.nodes[topology.volumes[volume][0]]


def describe_leftovers(topology: Topology, files: Sequence[StoredFile]) -> list[dict[str, Any]]:
    """As `--json` lists them."""
    return [
        {"where": volume_name(topology, volume), "file": name, "size_bytes": size_bytes}
        for volume, name, size_bytes in files
    ]


def describe_verdict(run_reader: RunReader, verdict: Verdict) -> dict[str, Any]:
    """What the `--json` of both `ls` and `verify` says of a checkpoint."""
    record = verdict.record
    return {
        "id": record.id,
        "step": record.step,
        "state": verdict.state,
        "bad": run_reader.history.is_bad(record.id),
        "size_bytes": record.size_bytes,
        "redundancy": str(verdict.scheme),
        "archived": run_reader.archived is not None and record.id in run_reader.archived.records,
    }


def choose(run_reader: RunReader, choice: Choice, output: Output) -> Record:
    """The checkpoint that the options name, with a warning of whatever puts that in doubt."""
    history = run_reader.history
    try:
        record = history.find(choice)
    except UnrecoverableError as error:
        if history.unreadable or not history.records:
            raise
        raise _OptionError(str(error)) from None
    for text in history.warnings(choice, record):
        output.warn(text)
    return record


@contextmanager
def reader(
    output: Output, locations: Sequence[str], archive: str | None, choice: Choice | Record
) -> Iterator[CheckpointReader]:
    """One checkpoint, for the verbs that read its values in one process."""
    runtime, group = Runtime(), Solo()
    with runtime.working():
        place = RunLocation(group, runtime, output, locations, archive)
        run_reader = place.look()
        record = choice if isinstance(choice, Record) else choose(run_reader, choice, output)
        try:
            with group.collective(CheckpointError, f"reading step {record.step}"), malformed_as_damage():
                run_reader.check_present(record)
                yield run_reader.read(record)
        except _DamageError as error:
            run_reader.check_kept(record)
            raise UnrecoverableError(
                f"step {record.step} is damaged: {error}. `relume verify {place.arguments}` shows which are sound."
            ) from error
        except CheckpointError as error:
            if isinstance(error.__cause__, BrokenPipeError):
                raise error.__cause__ from None
            raise
