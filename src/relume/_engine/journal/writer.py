"""Getting a rank's entries into its files."""

from __future__ import annotations

import math
from collections import deque
from contextlib import suppress
from typing import Any

from relume._engine.runtime import Runtime
from relume._engine.tasks import Task
from relume._format import names
from relume._format.journal import dump_line
from relume._format.record import Metrics, Record
from relume._storage import Folder

_FLUSH_S = 0.65
_PAGE_BYTES, _FINGERPRINTS_BYTES = 128 << 10, 4 << 20
_MAX_WAITING = 4096


class JournalWriter:
    """The job's thread adds entries, and any thread may write them. One of its own does so every `_FLUSH_S`."""

    def __init__(self, runtime: Runtime, folder: Folder, rank: int) -> None:
        self.leg: str | None = None
        """None until the run has begun. Entries wait for that."""
        self._runtime, self._folder, self._rank = runtime, folder, rank
        self._rows: deque[tuple[int, int, Metrics]] = deque(maxlen=16 * _MAX_WAITING)
        """Each with the step before it. Steps that just follow on, with no metrics, get no entry."""
        self._fingerprints: deque[dict[str, Any]] = deque(maxlen=_MAX_WAITING)
        self._ended = self._written = self._page = self._page_bytes = 0
        self._head, self._gap = b"", b"\n"  # the last job may have left a torn line
        self._changed: dict[str, None] = {}
        """The pages that `settle` has yet to hear of."""
        self._writing, self._bell = runtime.lock(), runtime.bell()
        self._task: Task | None = None
        self._is_closed = self._is_busy = False

    def begin(self, leg: str, previous: Record | None) -> None:
        """Start the leg that follows that checkpoint, or the start of the run."""
        self.flush()
        with self._writing:
            self.leg, self._page, self._page_bytes = leg, 0, 0
            self._head = dump_line({"after": previous and previous.leg, "step": previous.step if previous else 0})

    def restart(self, step: int) -> None:
        """The steps go on from that one, and any that wait have been undone."""
        with self._writing:
            self._rows.clear()
            self._fingerprints.clear()
            self._ended = self._written = step

    def add(self, step: int, metrics: Metrics) -> None:
        if self._rank == 0:
            if metrics or not 0 <= step - self._ended <= 1:
                self._rows.append((self._ended, step, metrics))
                if len(self._rows) >= _MAX_WAITING and not self._is_busy:
                    self.flush()
            self._ended = step
            self.start()

    def add_fingerprint(self, entry: dict[str, Any]) -> None:
        self._fingerprints.append(entry)
        self.start()

    def start(self) -> None:
        """Start its thread, unless that runs."""
        if self._task is None:
            self._task = Task(self._runtime, self._work)
            if self._runtime.has_threads and self._runtime.flushes_journal:
                self._task.start("relume-journal")

    def _work(self) -> None:
        while not self._is_closed:
            self._bell.wait(_FLUSH_S)
            self.flush()

    def flush(self) -> None:
        with self._writing:
            try:
                self._is_busy = True
                if self.leg is not None:
                    self._write(self.leg)
            finally:
                self._is_busy = False

    def _write(self, leg: str) -> None:
        lines: list[bytes] = []
        ended = self._ended
        while self._rows:
            before, step, metrics = self._rows.popleft()
            lines += [*self._blank_up_to(before), dump_line({"step": step, "metrics": metrics})]
            self._written, ended = step, step if self._rows else self._ended
        lines += self._blank_up_to(ended)
        entries = [self._fingerprints.popleft() for _ in range(len(self._fingerprints))]
        with suppress(OSError):
            if entries:
                data = self._gap + b"".join(dump_line({"leg": leg, **each}) for each in entries)
                self._gap = b"\n"
                self._append(names.fingerprints(self._rank), data, _FINGERPRINTS_BYTES)
                self._gap = b""
        if lines:
            self._write_page(leg, b"".join(lines))

    def _blank_up_to(self, step: int) -> list[bytes]:
        first, self._written = self._written + 1, max(step, self._written)
        return [dump_line({"first": first, "step": step})] if first <= step else []

    def _write_page(self, leg: str, data: bytes) -> None:
        if self._page_bytes > _PAGE_BYTES:
            self._page, self._page_bytes = self._page + 1, 0
        name, data = names.page(leg, self._page), data if self._page_bytes else self._head + data
        self._changed[name], self._page_bytes = None, self._page_bytes + len(data)
        try:
            self._append(name, data, math.inf)
        except OSError:
            self._page_bytes += _PAGE_BYTES  # this one may end in a torn line

    def _append(self, name: str, data: bytes, limit_bytes: float) -> None:
        try:
            self._folder.append(name, data, limit_bytes)
        except FileNotFoundError:
            if self._folder.exists(names.LOCK):  # or else the run has been removed, and must not come back
                self._folder.touch(name)
                self._folder.append(name, data, limit_bytes)

    def settle(self) -> list[str]:
        """Make the history so far durable. Returns the pages that have changed since the last call."""
        self.flush()
        with self._writing:
            changed, self._changed = list(self._changed), {}
        with suppress(OSError):
            for name in changed:
                self._folder.append(name, b"", math.inf, syncs=True)
            if changed:
                self._folder.sync(names.JOURNAL)
        return changed

    def close(self) -> None:
        self._is_closed = True
        self._bell.ring()
        if self._task is not None and not self._task.cancel():
            self._task.wait()
        self.flush()
        self.leg = None
