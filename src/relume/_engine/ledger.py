"""Where a run's time has gone, added up from its events.

One rank at each volume appends to a ledger file. That has the events, and entries for each job's start and end.
A `totals` entry stands for all before it, so nothing is lost when the file is rotated or made anew on another disk.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from relume._format import names
from relume._storage import Storage

USEFUL, SAVES, RESTARTS, REPEATED, HANGS, ROLLBACKS, STOPPED = KINDS = (
    "useful", "saves", "restarts", "repeated", "hangs", "rollbacks", "stopped",
)  # fmt: skip
PEER_LOST = "a peer was lost"
_MAX_INCIDENTS, _MAX_SPANS, _MAX_MARKS = 100, 200, 50
_MAX_LOG_BYTES = 4 << 20
_MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError, OverflowError)

Event = dict[str, Any]


def logged_events(storage: Storage, log: str = names.EVENTS, ignored: type[OSError] = OSError) -> Iterator[Event]:
    """A log's entries, the newest first. It is neither synced nor checksummed, so a broken line is left out."""
    for name in (log, f"{log}.1"):
        with suppress(ignored):
            for line in reversed(storage.read(name, 0, _MAX_LOG_BYTES).tobytes().splitlines()):
                with suppress(*_MALFORMED):
                    if isinstance((event := json.loads(line))["event"], str):
                        yield event


@dataclass
class Ledger:
    """A run's totals of useful and lost time. Every second from the first event to the last is of one kind."""

    count: int = 0
    """Of the events so far. Of several nodes' logs, the one with the most is the best."""
    first: float = 0.0
    last: float = 0.0
    doing: str = ""
    """The kind of the time that has passed since the last event."""
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    spans: list[Any] = field(default_factory=list)
    """The latest stretches of lost time, as start, end and kind. A later one covers an earlier one."""
    marks: dict[str, Any] = field(default_factory=dict)
    """For the latest checkpoints: the useful time that each holds, and when it was taken."""
    undone: Any = None
    """Work that a restore has gone back on, which is lost only if the job saves again."""
    blame: str = ""
    """What that work counts as, if a failure or the guard has made its loss certain."""
    incidents: list[Event] = field(default_factory=list)
    jobs: int = 0
    failures: int = 0
    saves: int = 0
    commit_s: float = 0.0
    step: int = 0
    longest_step_s: float = 0.0
    nodes: list[str] = field(default_factory=list)
    missing: str = ""
    """What the log does not cover."""

    @classmethod
    def read(cls, storage: Storage) -> Ledger:
        """From one folder. A run of the first release has only its event log."""
        return cls._add_up(logged_events(storage, names.LEDGER)) or cls._add_up(logged_events(storage)) or cls()

    @classmethod
    def _add_up(cls, newest_first: Iterator[Event]) -> Ledger | None:
        ledger, later = cls(), []
        for event in newest_first:
            with suppress(*_MALFORMED):
                if event["event"] == "totals":
                    ledger = cls.of(event["totals"])
                    break
                later.append(event)
        for event in reversed(later):
            ledger.add(event)
        return ledger if ledger.count else None

    @classmethod
    def of(cls, totals: dict[str, Any]) -> Ledger:
        """From `vars` of another."""
        blank = vars(cls())
        ledger = cls(
            **{name: totals[name] if each is None else type(each)(totals[name]) for name, each in blank.items()}
        )
        ledger.seconds = {kind: float(ledger.seconds[kind]) for kind in KINDS}
        return ledger

    def add(self, event: Event) -> None:
        with suppress(*_MALFORMED):
            kind, time = event["event"], float(event["time"])
            if not self.doing:
                self.first = self.last = time
                self.doing = RESTARTS if kind == "start" else USEFUL
                if kind != "start":
                    self.missing = f"the log does not go back to the start of the run, but to step {event['step']}"
            if kind == "start":
                self._start(event, time)
            self._advance(time)
            # A rank that only saw its peer go knows less than the one that logged why.
            self.count += event.get("cause") != PEER_LOST
            if kind in ("restore", "afresh"):
                self._restore(event)
            elif kind == "save":
                self._save(event)
            elif kind == "end" and self.doing == USEFUL:
                self.doing, self.undone = RESTARTS if event["reason"] else STOPPED, None
            elif kind in ("failure", "hang"):
                self._fail(event)
            elif kind in ("rollback", "glitch", "skip", "accept"):
                self._note(event, event["cause"])
                if kind == "rollback":
                    self.doing, self.blame = STOPPED if event["gives_up"] else ROLLBACKS, ROLLBACKS

    def _advance(self, time: float) -> None:
        if time > self.last:  # the nodes' clocks differ
            self.seconds[self.doing] += time - self.last
            self._mark_span(self.last, time, self.doing)
            self.last = time

    def _mark_span(self, start: float, end: float, kind: str) -> None:
        if kind != USEFUL:
            self.spans = [*self.spans[1 - _MAX_SPANS :], [start, end, kind]]

    def _lose(self, duration_s: float, kind: str) -> None:
        """Time that had counted as useful."""
        duration_s = min(max(duration_s, 0.0), self.seconds[USEFUL])
        self.seconds[USEFUL] -= duration_s
        self.seconds[kind] += duration_s

    def _start(self, event: Event, time: float) -> None:
        if self.doing == USEFUL:
            self._advance(min(event["last_alive"] or 0.0, time))
            self._fail({"event": "failure", "time": self.last, "step": None, "cause": "killed"})
        elif self.doing == STOPPED:
            self._advance(time)
            self.doing = RESTARTS
        gone = sorted(set(self.nodes) - set(event["nodes"]).difference(event["empty_nodes"]))
        if self.blame == REPEATED and gone and self.incidents[-1]["cause"] in ("killed", PEER_LOST):
            last = self.incidents[-1]
            last |= {"nodes": last["nodes"] or gone[:16], "cause": "killed, and a node or its disk was lost"}
        self.jobs, self.nodes = self.jobs + 1, event["nodes"]

    def _restore(self, event: Event) -> None:
        self.step, mark = int(event["step"]), self.marks.get(event.get("checkpoint", ""))
        if event["event"] == "afresh":
            mark = self.marks[event.get("checkpoint", "")] = [0.0, self.first]
        if mark is None and not self.saves:
            self.missing = f"the log does not go back to the start of the run, but to step {self.step}"
        elif mark is None:  # its commit came just before a kill, or long ago
            self.missing = self.missing or "some repeated steps may count as useful: a resumed save is not in the log"
        self.undone = mark and [self.seconds[USEFUL] - mark[0], mark[1], self.last]
        if self.blame:
            self._lose_undone(self.blame)
        self.doing, self.blame = USEFUL, ""

    def _lose_undone(self, kind: str) -> None:
        if self.undone and self.undone[0] > 0:
            duration_s, start, end = self.undone
            self._lose(duration_s, kind)
            self.spans.insert(sum(each[1] <= start for each in self.spans), [start, end, kind])
        self.undone = None

    def _save(self, event: Event) -> None:
        stall_s, commit_s = float(event["stall_s"]), float(event["commit_s"])
        self._lose_undone(ROLLBACKS)
        self._lose(stall_s, SAVES)
        mark = [self.seconds[USEFUL] - (commit_s - stall_s), self.last - (commit_s - stall_s)]
        self.marks = dict([*self.marks.items()][1 - _MAX_MARKS :]) | {event["checkpoint"]: mark}
        self.saves, self.commit_s, self.step = self.saves + 1, self.commit_s + commit_s, int(event["step"])
        self.longest_step_s = max(self.longest_step_s, event.get("longest_step_s", 0.0))

    def _fail(self, event: Event) -> None:
        cause = event.get("cause", "hang")
        if self.doing == USEFUL:
            self.failures += 1
            self.doing, self.blame = RESTARTS, REPEATED
        elif self.blame == REPEATED and self.incidents[-1]["cause"] == PEER_LOST:
            self.incidents.pop()
        else:
            return
        self._note(event, cause)
        if cause == "hang":
            self._lose(event["stall_s"], HANGS)
            self._mark_span(self.last - event["stall_s"], self.last, HANGS)
            self.incidents[-1]["limit_s"] = event["limit_s"]

    def _note(self, event: Event, cause: str) -> None:
        incident = {"time": event["time"], "kind": event["event"], "step": event["step"], "cause": cause}
        incident |= {"ranks": event.get("ranks", [])[:16], "nodes": event.get("nodes", [])[:16]}
        self.incidents = [*self.incidents[1 - _MAX_INCIDENTS :], incident]
