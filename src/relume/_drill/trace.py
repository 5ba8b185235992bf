"""What passes between the drill and the script's processes: a plan one way, events the other."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from relume._script.source import Place

PLAN_VARIABLE = "RELUME_DRILL_PLAN"
TRIPWIRE = "relume drill/could not reach this process"
"""The job's $RELUME_NODE until the probe is in. No node may have that name, so a Checkpointer that the
probe has missed fails before it opens the real folder."""
CARRIED, SET_LATE, IDLE = "carried", "set late", "idle"
"""The loop acts on a value before it overwrites it; the same, but the script sets it between the restore and the loop;
the loop overwrites it first, or only counts with it and logs it."""


class Plan(NamedTuple):
    """The drill's orders to the processes of one launch, which get them as JSON in `PLAN_VARIABLE`."""

    disks: str
    """Stands in for the root of every path that a Checkpointer writes to."""
    traces: str
    most_steps: int
    save_after: int | None
    """Save after this many steps, and halt at the end of the next."""
    splits_nodes: bool
    real_node: str | None
    timeout_s: float


class Variable(NamedTuple):
    """A value that the script holds, tracked or not."""

    name: str
    where: str
    root: str
    """The key of the variable that it was reached from."""
    kind: str
    owner: str
    """The name of the object that it is a part of, or its own."""
    owner_type: str
    value: str
    use: str = ""
    """What the loop does with it, as the source tells after the first step of a restart."""


def as_path(name: str) -> str:
    """A variable's name as a path: `box.rows[0]['a']` is "box/rows/0/a"."""
    return re.sub(r"""(?<!/)\[['"]?(.*?)['"]?\]""", r"/\1", name).replace(".", "/")


@dataclass
class StepState:
    """One rank's values at the end of a step or right after a restore, as short texts: equal if the bits are."""

    step: int
    state: dict[str, str]
    variables: dict[str, Variable]


class StepLines(NamedTuple):
    """The script's own lines that one step ran."""

    ran: list[Place]
    """In the order of their first runs."""
    compiled: list[Place]
    """The functions that torch.compile ran."""
    resumed_at: list[Place]
    stack: list[Place]
    """Where the script was at the step's end, innermost first."""
    files: list[str]


class Landmark(NamedTuple):
    """A point that a run comes to now and then, or once, such as the end of an epoch."""

    what: str
    passed: int
    """A count that goes up whenever the run gets there."""
    left: float | None
    """How far off the next time is, in any unit."""


@dataclass
class RankTrace:
    """The record of what one rank did in one launch."""

    steps: list[StepState] = field(default_factory=list)
    landmarks: list[list[Landmark]] = field(default_factory=list)
    """At the end of each step."""
    lines: list[StepLines | None] = field(default_factory=list)
    """For each step of a restart; None where they could not be watched."""
    hooks: list[tuple[str, int, str]] = field(default_factory=list)
    total: int | None = None
    """What the script gave to `steps()`."""
    restored: StepState | None = None
    repeated: StepState | None = None
    """The restored step, if the script ended it a second time."""
    has_called_resume: bool = False
    uses_comb: bool = False
    directory: str = ""
    node: str = ""
    job_size: int = 1
    saved_step: int | None = None
    is_halted: bool = False


def write(plan: Plan, rank: int, **facts: Any) -> None:
    """Tell the drill of one more `step`, or of other fields of the `Trace` or the rank's `RankTrace`."""
    with open(os.path.join(plan.traces, f"{os.getpid()}.jsonl"), "a") as file:
        file.write(json.dumps([rank, facts]) + "\n")


class Trace:
    """The events of one launch, read as they come."""

    def __init__(self, folder: Path) -> None:
        self.refusal: str | None = None
        self.failure: str | None = None
        """How it ended, if neither well nor by the planned kill."""
        self.output: list[str] = []
        self.is_reached = False
        """Whether any process has begun to open a run."""
        self.written: set[str] = set()
        self.streams: set[str] = set()
        """The files that stand for standard output and standard error."""
        self._folder = folder
        self._ranks: dict[int, RankTrace] = {}
        self._offsets: dict[Path, int] = {}

    @property
    def ranks(self) -> dict[int, RankTrace]:
        """Those that have ended a step."""
        return {number: rank for number, rank in sorted(self._ranks.items()) if rank.steps}

    @property
    def first(self) -> RankTrace:
        return next(iter(self.ranks.values()))

    def read(self) -> bool:
        """Take in the whole lines that are new. Returns whether there were any."""
        has_news = False
        for path in self._folder.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                data = file.read()
            whole = data[: data.rfind(b"\n") + 1]
            self._offsets[path] = self._offsets.get(path, 0) + len(whole)
            for line in whole.splitlines():
                self._take(*json.loads(line))
                has_news = True
        return has_news

    def _take(self, number: int, facts: dict[str, Any]) -> None:
        rank = self._ranks.setdefault(number, RankTrace())
        for name, value in facts.items():
            if isinstance(value, dict):
                variables = {key: Variable(*row) for key, row in value["variables"].items()}
                value = StepState(value["step"], value["state"], variables)
            if name == "step":
                rank.steps.append(value)
            elif name == "landmarks":
                rank.landmarks.append([Landmark(*row) for row in value])
            elif name == "lines":
                if value:  # JSON has made lists of the tuples
                    value = StepLines._make([*([*map(Place._make, rows)] for rows in value[:-1]), value[-1]])
                rank.lines.append(value)
            elif name in ("written", "streams"):
                getattr(self, name).update(value)
            else:
                setattr(self if name in ("refusal", "is_reached") else rank, name, value)
