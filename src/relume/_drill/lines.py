"""Inside a restarted process: which of the script's own lines each step runs."""

from __future__ import annotations

import ast
import os
import sys
import time
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from relume._drill import conditions, flow
from relume._drill.trace import StepLines
from relume._drill.variables import is_users, running_frames

_REWRITTEN = ("__compiled_fn", "__resume_at")
"""Names in the code that torch.compile runs in a function's place, whose lines say nothing of what it computes."""


def _places() -> list[tuple[str, int]]:
    return [(code.co_filename, line) for code, line in reversed(flow.running_lines().items())]


class LineWatch:
    """Traces the thread that makes it. It gives up on a step that it has slowed for `patience_s`."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s, self._resumed_at = patience_s, _places()
        self._tests: dict[str, dict[int, dict[str, ast.AST]]] = {}
        self._is_on = sys.gettrace() is None  # a debugger's or a coverage tool's stays
        self._clear()
        if self._is_on:
            os.register_at_fork(after_in_child=lambda: sys.settrace(None))
            self.go_on()

    def _clear(self) -> None:
        self._ran: dict[tuple[str, int], None] = {}
        self._readings: dict[tuple[str, int], list[conditions.Reading]] = {}
        self._compiled: set[tuple[str, int]] = set()

    def go_on(self) -> None:
        """Watch the next step."""
        if not self._is_on:
            return
        self._deadline_s = time.monotonic() + self._patience_s
        for frame in running_frames():
            frame.f_trace = self._on_call(frame, "call", None)
        sys.settrace(self._on_call)

    def end_step(self) -> StepLines | None:
        """Pause, and give what has run since `go_on`; None if some of it was missed."""
        self._is_on = self._is_on and sys.gettrace() == self._on_call
        if not self._is_on:
            return None
        sys.settrace(None)
        readings = [(*place, some) for place, some in self._readings.items()]
        found = StepLines([*self._ran], readings, [*self._compiled], self._resumed_at, _places(), flow.script_files())
        self._clear()
        return found

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if time.monotonic() > self._deadline_s:
            sys.settrace(None)
        name = frame.f_globals.get("__name__")
        return self._enter(frame.f_code) if type(name) is str and is_users(name) else None

    def _enter(self, code: CodeType) -> Any:
        if any(name.startswith(_REWRITTEN) for name in code.co_names) or "dynamo_resume" in code.co_name:
            self._compiled.add((code.co_filename, code.co_firstlineno))
            return None
        if code.co_filename not in self._tests:
            nodes = flow.parse_files([code.co_filename]).get(code.co_filename, [])
            self._tests[code.co_filename] = {
                node.test.lineno: {ast.unparse(each): each for each in conditions.operands(node.test)}
                for node in nodes
                if isinstance(node, ast.If)
            }
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            place = path, line = frame.f_code.co_filename, frame.f_lineno
            self._ran[place] = None
            if parts := self._tests[path].get(line):
                self._read(self._readings.setdefault(place, []), parts, frame)
            if time.monotonic() > self._deadline_s:
                sys.settrace(None)
        return self._on_line

    @staticmethod
    def _read(readings: list[conditions.Reading], parts: dict[str, ast.AST], frame: FrameType) -> None:
        if len(readings) < conditions.MOST_READINGS:
            with suppress(Exception):  # an odd object costs a hint, and must not end the script
                readings.append(conditions.read(parts, frame))
