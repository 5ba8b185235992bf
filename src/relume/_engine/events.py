"""What Relume says: lines on standard error, warnings, and structured events."""

from __future__ import annotations

import json
import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeAlias

from relume._engine.ledger import PEER_LOST, Ledger
from relume._engine.runtime import Runtime
from relume._format import names
from relume._format.record import Record
from relume._group import Group
from relume._storage import Folder
from relume._text import without_secrets
from relume.errors import CheckpointError, CheckpointWarning

_LOG_LIMIT_BYTES = 256 << 10

Advance: TypeAlias = Callable[[int], object]
"""Takes the number of bytes that a long task has done since it was last called."""
Watch: TypeAlias = Callable[[str, int], AbstractContextManager[Advance]]
"""Follows a long task, given its name and its size in bytes."""


class _StandardError(logging.Handler):
    """A log handler that writes to whatever `sys.stderr` is at that moment."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, ValueError, AttributeError):  # a closed pipe must not fail a save
            sys.stderr.write(f"relume: {record.getMessage()}\n")
            sys.stderr.flush()


# Whether a job resumed or started afresh must be seen whatever the program does about logging.
logger = logging.getLogger("relume")
logger.addHandler(_StandardError())
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def say(text: str) -> None:
    """Print a line on standard error."""
    logger.info("%s", without_secrets(text))


def warn(text: str) -> None:
    """Issue a `CheckpointWarning`."""
    text = without_secrets(text)
    try:
        warnings.warn(text, CheckpointWarning, stacklevel=2)
    except CheckpointWarning:  # raising on one rank, in the middle of a protocol, would help nobody
        logger.warning("%s", text)


def cause_of(error: BaseException) -> str:
    """An error in one line, fit for a file."""
    text = without_secrets(str(error), is_foreign=not isinstance(error, CheckpointError))
    return f"{type(error).__name__.lstrip('_')}: {text}".partition("\n")[0]


def size_text(size_bytes: float) -> str:
    """A size for people to read."""
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"


class Reporter:
    """Prints and logs for the whole job, on rank 0 alone. One rank at each volume keeps the ledger."""

    def __init__(
        self, is_speaker: bool, runtime: Runtime, callback: Callable[[dict[str, Any]], object] | None = None
    ) -> None:
        self.ledger = Ledger()
        self.longest_step_s = 0.0
        """As far as a watchdog has seen."""
        self._is_speaker = is_speaker
        self._runtime = runtime
        self._callback = callback
        self._writing = runtime.lock()
        self._start_time = runtime.now()
        self._folder: Folder | None = None
        self._keeps_log = self._is_behind = False
        self._start: dict[str, Any] | None = None
        """Logged with the first event, since a job that only looks leaves no trace."""

    def open_log(self, group: Group, folder: Folder, keeps_log: bool, node: str, last_alive: object) -> None:
        """Collective. Go on from the best of the volumes' logs. `last_alive` is the last job's final heartbeat."""
        own = Ledger.read(folder) if keeps_log else Ledger()
        last_time = last_alive / 1e9 if isinstance(last_alive, int) else 0.0
        counts, times, nodes, keepers = zip(
            *group.all_gather("logs", [own.count, last_time, node, keeps_log]), strict=True
        )
        best = counts.index(max(counts))
        self.ledger = Ledger.of(group.all_gather("totals", vars(own) if group.rank == best else None)[best])
        self._folder, self._keeps_log = folder, keeps_log
        self._is_behind = own.count < counts[best] or (own.count > 0 and not own.jobs)
        empty = {node for node, count, is_keeper in zip(nodes, counts, keepers, strict=True) if is_keeper and not count}
        self._start = {"event": "start", "time": self._start_time, "last_alive": max(times)}
        self._start |= {"nodes": sorted(set(nodes)), "empty_nodes": sorted(empty)}

    def close_log(self) -> None:
        self._folder = None

    def say(self, text: str) -> None:
        if self._is_speaker:
            say(text)

    def warn(self, text: str) -> None:
        if self._is_speaker:
            warn(text)

    def log(self, kind: str, **fields: Any) -> None:
        """An entry for the ledger alone. Any rank may log a failure, since it may be the only one that knows why."""
        if kind == "afresh" or self._start is None:
            self._log({"event": kind, "time": self._runtime.now(), **fields})

    def _log(self, event: dict[str, Any]) -> None:
        with self._writing:
            start, self._start = self._start, None
            if not self._keeps_log and (event["event"] != "failure" or event["cause"] == PEER_LOST):
                return
            for each in filter(None, (start, event)):
                self._write_totals()
                self.ledger.add(each)
                self._is_behind = self._append(each)
            self._write_totals()

    def _write_totals(self) -> None:
        if self._is_behind and self._keeps_log:
            self._is_behind = self._append({"event": "totals", "time": self.ledger.last, "totals": vars(self.ledger)})

    def _append(self, entry: dict[str, Any]) -> bool:
        """Whether the log now lacks something: it has been rotated, or the write has failed."""
        with suppress(OSError):  # a log is not worth a failed save
            line = json.dumps(entry).encode() + b"\n"
            return self._folder is not None and self._folder.append(names.LEDGER, line, _LOG_LIMIT_BYTES)
        return True

    def moved(self, kind: str, text: str, record: Record, size_bytes: int, **fields: Any) -> None:
        """The event for so many bytes of a checkpoint that have been saved, restored, archived or rebuilt."""
        self.event(kind, text, step=record.step, checkpoint=record.id, bytes=size_bytes, **fields)

    def event(self, kind: str, text: str | None, **fields: Any) -> None:
        """A line, an entry in the log, and a call of `on_event`."""
        if text is not None:
            self.say(text)
        event = {"event": kind, "time": self._runtime.now(), **fields}
        if self._is_speaker and self._folder is not None:
            with self._writing, suppress(OSError):
                self._folder.append(names.EVENTS, json.dumps(event).encode() + b"\n", _LOG_LIMIT_BYTES)
        self._log(event | {"longest_step_s": self.longest_step_s} if self.longest_step_s else event)
        self.tell(kind, **event)

    def tell(self, kind: str, **fields: Any) -> None:
        """Only the call of `on_event`."""
        event = {"event": kind, "time": self._runtime.now(), **fields}
        if self._is_speaker and self._callback is not None:
            try:
                self._callback(event)
            except BaseException as error:
                # Only on the main thread can sys.exit() or Ctrl-C mean the program.
                if not isinstance(error, Exception) and self._runtime.is_main_thread():
                    raise
                warn(f"on_event raised {error!r}")
