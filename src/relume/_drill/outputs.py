"""The job's own files in which a resume repeats rows or loses them.

The files are read between launches, when nothing writes. The three launches with kills do the same steps as one with
none, so together they should leave as many rows as that one did.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from relume._drill.trace import Trace

_MAX_ENTRIES = 50_000
_MAX_TEXT_BYTES = 4 << 20
_END_BYTES = 4096


class _Contents(NamedTuple):
    """What one file held after one launch."""

    size: int
    rows: Counter[bytes] | None
    """Counted by their words, since numbers may be times. None for a large or binary file."""
    end: bytes
    is_extended: bool
    """Whether the launch added to the file, and left what was in it."""


_MISSING = _Contents(0, Counter(), b"", False)


def _read(path: str, before: _Contents) -> _Contents:
    with suppress(OSError), open(path, "rb") as file:
        text, size, rows = file.read(_MAX_TEXT_BYTES), os.path.getsize(path), None
        if size == len(text) and b"\0" not in text:
            rows = Counter(b" ".join(re.findall(rb"\b[A-Za-z]+\b", line)) for line in text.splitlines())
        file.seek(before.size - len(before.end))
        is_extended = size > before.size and file.read(len(before.end)) == before.end
        file.seek(max(size - _END_BYTES, 0))
        return _Contents(size, rows, file.read(), is_extended)
    return _MISSING


def _stamps() -> Iterator[tuple[str, int, int]]:
    """The path, size and time of all that lies in the working directory, the nearest first."""
    folders = [os.getcwd()]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns


def _surpluses(history: list[_Contents], steps: int, first_kill: int, done: int) -> Iterator[int]:
    """For each kind of row that the steps write, how many too many the restarts have left. Negative if too few."""
    first, whole, killed, *_, last = history
    is_text = all(each.rows is not None for each in history)

    def count(contents: _Contents, kind: bytes) -> int:
        return contents.rows[kind] if is_text and contents.rows is not None else contents.size

    for kind in (whole.rows or ()) if is_text else [b""]:
        # A file that a fresh start does not empty still has the rows of the earlier launches.
        wanted = count(whole, kind) - whole.is_extended * count(first, kind)
        at_kill, at_end = (count(each, kind) - whole.is_extended * count(whole, kind) for each in (killed, last))
        # A header is there by the first kill. Short of the end, only rows that come at a steady pace can be foreseen.
        if at_kill < wanted and (done == steps or at_kill * steps == wanted * first_kill):
            surplus = at_end - wanted * done // steps
            if abs(surplus) > wanted / steps / 2:  # numbers in a large text differ a little in length
                yield surplus


class Outputs:
    """The files that the first launch has changed, followed through the others."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._before: set[tuple[str, int, int]] | None = set(islice(_stamps(), _MAX_ENTRIES))
        self._histories: dict[str, list[_Contents]] = {}

    def look(self, trace: Trace) -> None:
        """Read them, after the launch that left `trace`."""
        if self._before is not None:
            changed = {path for path, *_ in set(islice(_stamps(), _MAX_ENTRIES)) - self._before}
            runs = (Path(rank.directory).resolve() for rank in trace.ranks.values())
            ours = {self._scratch.resolve(), *(run for run in runs if not Path.cwd().is_relative_to(run))}
            for path in sorted({*map(os.path.realpath, changed | trace.written)} - trace.streams):
                if os.path.isfile(path) and ours.isdisjoint(Path(path).parents):
                    self._histories[path] = []
            self._before = None
        for path, history in self._histories.items():
            history.append(_read(path, history[-1] if history else _MISSING))

    def notes(self, steps: int, first_kill: int, done: int, uses_comb: bool) -> Iterator[str]:
        """One for each file that the restarts have spoilt, now that `done` of the `steps` have run."""
        for path, history in self._histories.items():
            name = path.removeprefix(os.path.join(os.getcwd(), ""))
            cure = "protect its length, and cut it back to that after COMB_Recover"
            cure = cure if uses_comb else f'track it as relume.Appended("{name}")'
            surpluses = list(_surpluses(history, steps, first_kill, done))
            if any(each < 0 for each in surpluses) and not all(each.is_extended for each in history[3:]):
                yield f"a resume wipes the earlier rows of {name}. To keep them, append to it and {cure}."
            elif any(each > 0 for each in surpluses):
                yield f"a resume repeats the rows written to {name} since the checkpoint. To keep each once, {cure}."
