"""What the guard has found and done. It lies in the notes, outside the state that a rollback restores."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, TypeAlias

from relume._format import names
from relume._format.document import MAX_RANKS, integer, row, text, typed
from relume._format.record import MAX_STEPS

Place: TypeAlias = tuple[int, int]
"""In a loader's data: the epoch, and how many items of its order lie before."""

REPLAY, SKIP, STOP, WITHDRAW = ROLLBACKS = "replay", "skip", "stop", "withdraw"
GLITCH, ACCEPT = "glitch", "accept"
_KIND = re.compile("|".join((*ROLLBACKS, GLITCH, ACCEPT)))
_ANY = re.compile(".*", re.DOTALL)


@dataclass(frozen=True)
class Strike:
    """One decision about a faulty step."""

    kind: str
    step: int
    ranks: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()
    """Where the fault showed. Both are empty if it showed on all of several ranks."""
    limit: float | None = None
    """The value that a spike has passed; None for a NaN or an infinity."""
    condemned: tuple[str, ...] = ()
    """The checkpoints that it has marked bad. Rotation removes them."""
    starts_over: bool = False
    """Whether no checkpoint was early enough, so that the run must start afresh."""
    skipped: tuple[tuple[str, Place, Place], ...] = ()
    """Each loader's path, with the places from which and up to which it leaves batches out."""
    steps: int = 0
    """How many steps the replay of a spike runs again. A glitch has those that it has shown to be well spent."""

    @classmethod
    def parse(cls, value: Any) -> Strike:
        fields = typed(value, dict, "a strike")

        def listed(key: str) -> list[Any]:
            return typed(fields.get(key), list, key)

        def place(pair: Any) -> Place:
            epoch, offset = (integer(each, "a place", 0, MAX_STEPS) for each in row(pair, "a place", 2))
            return epoch, offset

        skipped = (row(each, "a skip", 3) for each in listed("skipped"))
        return cls(
            kind=text(fields.get("kind"), "a strike", _KIND),
            step=integer(fields.get("step"), "step", 0, MAX_STEPS),
            ranks=tuple(integer(each, "a rank", 0, MAX_RANKS) for each in listed("ranks")),
            nodes=tuple(text(each, "a node", _ANY) for each in listed("nodes")),
            limit=None if fields.get("limit") is None else typed(fields["limit"], float, "limit"),
            condemned=tuple(text(each, "an id", names.ID) for each in listed("condemned")),
            starts_over=typed(fields.get("starts_over"), bool, "starts_over"),
            skipped=tuple((text(path, "a path", _ANY), place(start), place(end)) for path, start, end in skipped),
            steps=integer(fields.get("steps", 0), "steps", 0, MAX_STEPS),
        )
