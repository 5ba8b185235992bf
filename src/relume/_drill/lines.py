"""Inside a restarted process: which of the script's own lines each step runs."""

from __future__ import annotations

import os
import sys
import time
from types import FrameType
from typing import Any

from relume._drill import flow
from relume._drill.trace import Place, StepLines
from relume._drill.variables import is_users, running_frames

_REWRITTEN = ("__compiled_fn", "__resume_at")
"""Names in the code that torch.compile runs in a function's place, whose lines say nothing of what it computes."""


def _places() -> list[tuple[str, int]]:
    return [(code.co_filename, line) for code, line in reversed(flow.running_lines().items())]


class LineWatch:
    """Traces the thread that makes it. It gives up on a step that it has slowed for `patience_s`."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s, self._resumed_at = patience_s, _places()
        self._is_on = sys.gettrace() is None  # a debugger's or a coverage tool's stays
        if self._is_on:
            os.register_at_fork(after_in_child=lambda: sys.settrace(None))
            self.go_on()

    def go_on(self) -> None:
        """Watch the next step."""
        if not self._is_on:
            return
        self._ran: dict[Place, None] = {}
        self._compiled: set[Place] = set()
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
        return StepLines([*self._ran], [*self._compiled], self._resumed_at, _places(), flow.script_files())

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if time.monotonic() > self._deadline_s:
            sys.settrace(None)
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if type(module) is not str or not is_users(module):
            return None
        if any(name.startswith(_REWRITTEN) for name in code.co_names) or "dynamo_resume" in code.co_name:
            self._compiled.add((code.co_filename, code.co_firstlineno))
            return None
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._ran[frame.f_code.co_filename, frame.f_lineno] = None
            if time.monotonic() > self._deadline_s:
                sys.settrace(None)
        return self._on_line
