"""Facts that change after a commit.

A note holds all of them, in a form that merges in any order. So a node that was away for a month
neither needs a history nor can undo one, and only the newest notes are kept.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from relume._format import names
from relume._format.document import MAX_RANKS, FormatError, integer, row, seal, text, typed, unseal
from relume._format.record import MAX_STEPS, TAG, Ranges, parse_ranges

Stamp: TypeAlias = tuple[str, int]
"""When something was said: the id of the newest checkpoint then, and a count since."""
Latest: TypeAlias = dict[str, tuple[Stamp, str]]

BAD, DAMAGED, SOUND = "bad", "damaged", "sound"
_MARK = re.compile(f"{BAD}|{DAMAGED}|{SOUND}")
_TARGET = re.compile(f"({names.ID.pattern})?")
Cursor: TypeAlias = tuple[int, int]
"""A point in a loader's data: the epoch, and how many items of its order lie before."""

REPLAY, SKIP, STOP, WITHDRAW = ROLLBACKS = "replay", "skip", "stop", "withdraw"
GLITCH, ACCEPT = "glitch", "accept"
_KIND = re.compile("|".join((*ROLLBACKS, GLITCH, ACCEPT)))
_ANY = re.compile(".*", re.DOTALL)


@dataclass(frozen=True)
class Strike:
    """One decision of the guard about a faulty step. It lies outside the state that a rollback restores."""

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
    skipped: tuple[tuple[str, Cursor, Cursor], ...] = ()
    """Each loader's path, with the cursors from which and up to which it leaves batches out."""
    steps: int = 0
    """How many steps the replay of a spike runs again. A glitch has those that it has shown to be well spent."""

    @classmethod
    def parse(cls, value: Any) -> Strike:
        fields = typed(value, dict, "a strike")

        def listed(key: str) -> list[Any]:
            return typed(fields.get(key), list, key)

        def cursor(pair: Any) -> Cursor:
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
            skipped=tuple((text(path, "a path", _ANY), cursor(start), cursor(end)) for path, start, end in skipped),
            steps=integer(fields.get("steps", 0), "steps", 0, MAX_STEPS),
        )


@dataclass(frozen=True)
class IdSet:
    """Checkpoint ids, as runs of sequence numbers in each attempt."""

    runs: dict[str, list[tuple[int, int]]] = field(default_factory=dict)

    @classmethod
    def of(cls, ids: Iterable[str]) -> IdSet:
        runs: dict[str, list[tuple[int, int]]] = {}
        for attempt, sequence in map(names.split_id, ids):
            runs.setdefault(attempt, []).append((sequence, sequence))
        return cls() | cls(runs)

    def __contains__(self, checkpoint: str) -> bool:
        attempt, sequence = names.split_id(checkpoint)
        runs = self.runs.get(attempt, [])
        at = bisect_right(runs, (sequence, math.inf))
        return at > 0 and sequence <= runs[at - 1][1]

    def __or__(self, other: IdSet) -> IdSet:
        merged = dict(self.runs)
        for attempt, runs in other.runs.items():
            joined: list[tuple[int, int]] = []
            for first, last in sorted([*merged.get(attempt, ()), *runs]):
                if joined and first <= joined[-1][1] + 1:
                    joined[-1] = joined[-1][0], max(last, joined[-1][1])
                else:
                    joined.append((first, last))
            if joined:
                merged[attempt] = joined
        return IdSet(merged)

    @property
    def newest(self) -> str | None:
        return max((names.join_id(attempt, runs[-1][1]) for attempt, runs in self.runs.items()), default=None)

    @classmethod
    def parse(cls, value: Any) -> IdSet:
        def span(pair: Any) -> tuple[int, int]:
            first, last = row(pair, "a range", 2)
            return integer(first, "a sequence", 0, 10**10 - 1), integer(last, "a sequence", first, 10**10 - 1)

        return cls() | cls(
            {
                text(attempt, "an attempt", names.ATTEMPT): [span(pair) for pair in typed(runs, list, "ranges")]
                for attempt, runs in typed(value, dict, "a set of checkpoints").items()
            }
        )


@dataclass(frozen=True)
class Notes:
    """All that is known of a run beyond its records."""

    committed: IdSet = field(default_factory=IdSet)
    """What was ever committed in this place, so that a vanished record is missed."""
    deleted: IdSet = field(default_factory=IdSet)
    """What was rotated out of this place, so that a stale node does not bring it back."""
    tags: Latest = field(default_factory=dict)
    """Tag to checkpoint id; an empty id removes the tag."""
    marks: Latest = field(default_factory=dict)
    abandoned: tuple[str, Ranges] = ("", ())
    """The newest checkpoint that has left others behind, and which."""
    held: IdSet = field(default_factory=IdSet)
    """What rotation leaves alone, because it may have had a tag in notes that were lost."""
    strikes: dict[str, Strike] = field(default_factory=dict)
    """The guard's decisions. Each has an id from the checkpoints' sequence, and never changes."""

    def __or__(self, other: Notes) -> Notes:
        return Notes(
            self.committed | other.committed,
            self.deleted | other.deleted,
            _later(self.tags, other.tags),
            _later(self.marks, other.marks),
            max(self.abandoned, other.abandoned),
            self.held | other.held,
            self.strikes | other.strikes,
        )

    @property
    def portable(self) -> Notes:
        """The facts that hold in every place. The archive keeps and loses checkpoints on its own."""
        marks = {checkpoint: said for checkpoint, said in self.marks.items() if said[1] != DAMAGED}
        return Notes(tags=self.tags, marks=marks, abandoned=self.abandoned, strikes=self.strikes)

    def mark(self, checkpoint: str) -> str:
        return self.marks[checkpoint][1] if checkpoint in self.marks else SOUND

    def is_abandoned(self, checkpoint: str) -> bool:
        return any(after < checkpoint <= last for after, last in self.abandoned[1])

    def stamped(self, newest: str, tags: Mapping[str, str] = {}, marks: Mapping[str, str] = {}) -> Notes:
        """These tags and marks as news, later than all that has been said and than the checkpoint `newest`."""
        checkpoint, count = max([(newest, 0), *(said[0] for said in (*self.tags.values(), *self.marks.values()))])
        dated = ({key: ((checkpoint, count + 1), what) for key, what in each.items()} for each in (tags, marks))
        return Notes(tags=next(dated), marks=next(dated))

    def dump(self, run: str, name: str) -> bytes:
        fields: dict[str, Any] = {"committed": self.committed.runs, "deleted": self.deleted.runs}
        if self.abandoned[0]:
            fields["abandoned"] = self.abandoned
        if self.held.runs:
            fields["held"] = self.held.runs
        if self.strikes:
            fields["strikes"] = {key: vars(each) for key, each in sorted(self.strikes.items())}
        return seal("note", {"run": run, "name": name, **fields, "tags": self.tags, "marks": self.marks})

    @classmethod
    def parse(cls, data: bytes, name: str) -> tuple[str, Notes]:
        """The run that a note belongs to, and what it says."""
        fields = unseal("note", data, name)
        if fields.get("name", name) != name:  # an older note in a newer one's place would hide that one's loss
            raise FormatError("it holds another note")
        by, ranges = row(fields.get("abandoned", ["", []]), "a rollback", 2)
        return text(fields.get("run"), "run", names.TOKEN), cls(
            IdSet.parse(fields.get("committed")),
            IdSet.parse(fields.get("deleted")),
            _parse_latest(fields.get("tags"), TAG, _TARGET),
            _parse_latest(fields.get("marks"), names.ID, _MARK),
            (text(by, "a rollback", _TARGET), parse_ranges(ranges)),
            IdSet.parse(fields.get("held", {})),
            {
                text(key, "a strike's id", names.ID): Strike.parse(each)
                for key, each in typed(fields.get("strikes", {}), dict, "strikes").items()
            },
        )


def _later(first: Latest, second: Latest) -> Latest:
    return first | {key: max(said, first.get(key, said)) for key, said in second.items()}


def _parse_latest(value: Any, keys: re.Pattern[str], values: re.Pattern[str]) -> Latest:
    parsed = {}
    for key, said in typed(value, dict, "tags or marks").items():
        stamp, what = row(said, "a tag or mark", 2)
        checkpoint, count = row(stamp, "a stamp", 2)
        stamp = text(checkpoint, "a stamp", names.ID), integer(count, "a stamp", 0, 1 << 62)
        parsed[text(key, "a tag or mark", keys)] = stamp, text(what, "a tag or mark", values)
    return parsed
