"""Watching a run from outside for its next checkpoint. Nothing is written there."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

from relume._engine.cluster.topology import local_topology
from relume._engine.events import warn
from relume._engine.restore.holding import hold
from relume._engine.restore.run_reader import RunReader
from relume._engine.runtime import Runtime
from relume._format import names
from relume._format.record import Record
from relume._storage import Folder, Storage, UnreachableError
from relume._storage.held import HeldFiles
from relume.errors import CheckpointError, UnrecoverableError, _DamageError

_SHORTEST_PAUSE_S, _FOLDER_PAUSE_S, _BUCKET_PAUSE_S = 0.02, 0.5, 2.0
_FIRST_RETRY_S = 2.0
"""A checkpoint that seems damaged is tried again at growing intervals, since a file system may only have lagged."""
_MISSES_TO_TELL = 3


class _RotatedError(Exception):
    """The checkpoint that was being fetched has been deleted."""


class Follower:
    """Finds each newer checkpoint of a run, and holds its files."""

    def __init__(self, open_storages: Callable[[], list[Storage]]) -> None:
        self._open_storages, self._runtime = open_storages, Runtime()
        self._storages = open_storages()
        self._held = HeldFiles()
        self._given: tuple[RunReader, Record] | None = None
        self._listed: object = None
        """The records and notes at the last look that left nothing to try."""
        self._failures: dict[str, tuple[float, float]] = {}
        """When to try each damaged checkpoint again, and the pause until then."""
        self._has_answered = False
        self._misses = 0

    def next(self, timeout_s: float) -> tuple[RunReader, Record] | None:
        """The newest checkpoint after the last that was given, or None if none has come within that time."""
        if self._given is not None and self._given[0].held is not None:
            self._given[0].held.extents = {}
        runtime, failure = self._runtime, None
        start_s = runtime.monotonic()
        while True:
            try:
                if found := self._look():
                    self._misses = 0
                    return found
                failure = None
            except _RotatedError as error:  # so there is a newer one
                self._misses += 1
                if self._misses == _MISSES_TO_TELL:
                    warn(
                        f"{error} while it was being fetched, as were those before it. Have the job keep more "
                        "checkpoints there, or save less often."
                    )
                continue
            except CheckpointError as error:
                if not (self._has_answered and isinstance(error.__cause__, UnreachableError)):
                    raise
                if failure is None:
                    warn(f"still following, but {error}")
                failure = error
            if (waited_s := runtime.monotonic() - start_s) >= timeout_s:
                if failure is not None:
                    raise CheckpointError(f"cannot tell whether there is a newer checkpoint: {failure}") from failure
                return None
            longest_s = _FOLDER_PAUSE_S if isinstance(self._storages[0], Folder) else _BUCKET_PAUSE_S
            runtime.sleep(min(max(waited_s / 10, _SHORTEST_PAUSE_S), longest_s, timeout_s - waited_s))

    def _look(self) -> tuple[RunReader, Record] | None:
        if isinstance(self._storages[0], Folder):  # nodes come and go
            self._storages = self._open_storages()
        try:
            listed = [each.list(folder) for each in self._storages for folder in (names.COMMITS, names.NOTES)]
        except OSError as error:
            raise CheckpointError(f"reading {self._storages[0].location} failed: {error}") from error
        self._has_answered = True
        now_s = self._runtime.monotonic()
        if listed == self._listed and all(now_s < retry_s for retry_s, _ in self._failures.values()):
            return None
        self._listed = None
        run_reader = RunReader(local_topology(Runtime(), self._storages))
        candidates = self._candidates(run_reader)
        self._failures = {each.id: self._failures[each.id] for each in candidates if each.id in self._failures}
        for record in candidates:
            if now_s < self._failures.get(record.id, (-math.inf,))[0]:
                continue
            try:
                return self._take(run_reader, record)
            except _DamageError as error:
                with suppress(UnrecoverableError):
                    run_reader.check_kept(record)
                    self._pass_over(record, error)
                    continue
                raise _RotatedError(f"step {record.step} was rotated out") from None
        self._listed = None if run_reader.catalog.is_changing or run_reader.catalog.stale else listed
        return None

    def _candidates(self, run_reader: RunReader) -> list[Record]:
        history, last = run_reader.history, self._given[1] if self._given else None
        newest_first = {each.id: each for each in (history.newest(), *history.newest_first()) if each}.values()
        return [each for each in newest_first if last is None or each.run != last.run or each.id > last.id]

    def _take(self, run_reader: RunReader, record: Record) -> tuple[RunReader, Record]:
        topology = run_reader.topology
        with topology.runtime.working(), topology.group.collective(CheckpointError, f"fetching step {record.step}"):
            run_reader.check_present(record)
            self._held = hold(run_reader, record, self._held)
        run_reader.held = HeldFiles(self._held.extents)
        self._given = run_reader, record
        return self._given

    def _pass_over(self, record: Record, error: _DamageError) -> None:
        if record.id not in self._failures:
            warn(f"passing over step {record.step}, which can't be read whole: {error}")
        pause_s = 2 * self._failures.get(record.id, (0, _FIRST_RETRY_S / 2))[1]
        self._failures[record.id] = self._runtime.monotonic() + pause_s, pause_s
