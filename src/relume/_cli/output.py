"""What the command prints. Whatever a checkpoint names is shown as text, never as markup or escapes."""

from __future__ import annotations

import json
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from relume._engine.events import Advance, size_text
from relume._text import printable, without_secrets
from relume.errors import CheckpointError, UnrecoverableError

NEEDS_ATTENTION, WRONG_USAGE, DATA_LOST = 1, 2, 3

_COLOURS = {"sound": "green", "repairable": "yellow", "lost": "red"}
_UNLIMITED_COLUMNS = 100_000
_LOG_EVERY_S = 30.0


class Output:
    """A verb's answer: lines and tables, or one JSON document. Under a launcher only rank 0 speaks."""

    def __init__(self, is_json: bool) -> None:
        self.is_json = is_json
        self.is_speaker = True
        self.exit_code = 0
        self._console = Console(markup=False, emoji=False, highlight=False)
        if not self._console.is_terminal:
            self._console.width = _UNLIMITED_COLUMNS

    def line(self, text: str = "") -> None:
        """Print a line, unless the answer is JSON."""
        if self.is_speaker and not self.is_json:
            print(printable(text), flush=True)

    def warn(self, text: str) -> None:
        """Print a line on standard error."""
        if self.is_speaker:
            print(f"relume: {printable(text)}", file=sys.stderr, flush=True)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Columns with nothing in them are left out."""
        cells = [[printable("" if cell is None else cell) for cell in row] for row in rows]
        if not self.is_speaker or self.is_json or not cells:
            return
        used = [at for at in range(len(headings)) if any(row[at] for row in cells)]
        table = Table(box=None, pad_edge=False)
        for at in used:
            table.add_column(Text(headings[at]), overflow="fold")
        for row in cells:
            table.add_row(*(Text(row[at], _COLOURS.get(row[at], "") if headings[at] == "state" else "") for at in used))
        self._console.print(table)

    def document(self, value: dict[str, Any]) -> None:
        """Print the answer, if it is to be JSON."""
        if self.is_speaker and self.is_json:
            finite = json.loads(json.dumps(value), parse_constant=lambda name: repr(float(name)))  # JSON has no NaN
            print(json.dumps(finite, indent=2), flush=True)

    def fail(self, error: Exception) -> None:
        """Report `error` in one line, and set the exit code for it."""
        text = " ".join(line.strip() for line in without_secrets(str(error)).split("\n"))
        self.exit_code = DATA_LOST if isinstance(error, UnrecoverableError) else WRONG_USAGE
        self.warn(text)
        self.document({"error": text})

    @contextmanager
    def watch(self, task: str, size_bytes: int) -> Iterator[Advance]:
        """A bar on a terminal, and a line now and then in a log."""
        console = Console(stderr=True)
        if not self.is_speaker or not size_bytes:
            yield lambda done_bytes: None
        elif console.is_terminal:
            columns = TextColumn(task, markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
            with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
                bar = progress.add_task(task, total=size_bytes)
                yield lambda done_bytes: progress.advance(bar, done_bytes)
        else:
            turn, total_bytes, said_s = threading.Lock(), 0, time.monotonic()

            def advance(done_bytes: int) -> None:
                nonlocal total_bytes, said_s
                with turn:
                    total_bytes += done_bytes
                    if time.monotonic() - said_s >= _LOG_EVERY_S:
                        said_s = time.monotonic()
                        self.warn(f"{task}: {size_text(total_bytes)} of {size_text(size_bytes)}")

            yield advance


@contextmanager
def answering(is_json: bool) -> Iterator[Output]:
    """The frame of every verb: a failure becomes one line and an exit code."""
    output = Output(is_json)
    try:
        yield output
    except BrokenPipeError:
        raise  # as in `relume show run | head`, which typer ends quietly
    except (CheckpointError, OSError) as error:
        output.fail(error)
    raise typer.Exit(output.exit_code)
