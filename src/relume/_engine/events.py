"""What Relume says: lines on standard error, warnings, and structured events."""

from __future__ import annotations

import json
import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from relume._engine.runtime import Runtime
from relume._format import names
from relume._storage import Folder
from relume.errors import CheckpointWarning

_LOG_LIMIT_BYTES = 256 << 10


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is at that moment."""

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
    logger.info("%s", text)


def warn(text: str) -> None:
    """Issue a `CheckpointWarning`."""
    try:
        warnings.warn(text, CheckpointWarning, stacklevel=2)
    except CheckpointWarning:  # raising on one rank, in the middle of a protocol, would help nobody
        logger.warning("%s", text)


def size_text(size_bytes: float) -> str:
    """A size for people to read."""
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"


class Reporter:
    """Speaks for the whole job, on rank 0 alone."""

    def __init__(
        self,
        is_speaker: bool,
        folder: Folder | None,
        runtime: Runtime,
        callback: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        self._is_speaker = is_speaker
        self._folder = folder
        self._runtime = runtime
        self._callback = callback
        self._writing = runtime.lock()

    def say(self, text: str) -> None:
        if self._is_speaker:
            say(text)

    def warn(self, text: str) -> None:
        if self._is_speaker:
            warn(text)

    def event(self, kind: str, text: str, **fields: Any) -> None:
        if not self._is_speaker:
            return
        say(text)
        event = {"event": kind, "time": self._runtime.now(), **fields}
        if self._folder is not None:
            with self._writing, suppress(OSError):  # a log is not worth a failed save
                self._folder.append(names.EVENTS, json.dumps(event).encode() + b"\n", _LOG_LIMIT_BYTES)
        if self._callback is not None:
            try:
                self._callback(event)
            except BaseException as error:
                # Only on the main thread can sys.exit() or Ctrl-C mean the program.
                if not isinstance(error, Exception) and self._runtime.is_main_thread():
                    raise
                warn(f"on_event raised {error!r}")
