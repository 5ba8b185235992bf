"""The commit record: its presence anywhere proves that the checkpoint was complete."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from relume._format import names
from relume._format.container import DataFile
from relume._format.document import MAX_RANKS, FormatError, integer, row, seal, text, typed, unseal

Metrics: TypeAlias = dict[str, "float | int | str | bool"]
Ranges: TypeAlias = tuple[tuple[str, str], ...]
"""Checkpoints, as pairs of ids: those after the first, up to and including the second."""

MAX_STEPS = (1 << 63) - 1
TAG = re.compile(r"[^\x00-\x1f\x7f-\x9f]{1,200}")
_ALWAYS_WRITTEN = ("parent", "metrics", "tag", "best", "milestone", "rollback")
BEST = re.compile(r"(min|max):(.+)")


@dataclass(frozen=True)
class Record:
    """What a commit says of its checkpoint."""

    id: str
    run: str
    step: int
    created: float
    """Seconds since 1970, for people. Order comes from `id`."""
    ranks: list[list[DataFile]]
    """Each rank's files, the main one first."""
    parent: str | None = None
    metrics: Metrics = field(default_factory=dict)
    tag: str | None = None
    best: str | None = None
    milestone: bool = False
    rollback: str | None = None
    """The request, such as "step=100", that this checkpoint's attempt was rolled back by."""
    abandoned: Ranges = ()
    """The earlier checkpoints that rollbacks have left off this one's line."""
    sound_step: int | None = None
    """In a guarded run, the last step whose metric was seen to be sound."""
    spike_limit: float | None = None
    """What that metric had to stay below by then."""
    base: bool = False
    """Whether it is the start of a guarded loop, for that job alone. It has what the script did before the loop,
    which a restarted script would do a second time."""
    partial: bool = False
    """Whether it is the state in which a loop was left, which may hold half a step. It is for readers."""
    non_finite: dict[str, int] = field(default_factory=dict)
    """Its NaNs and infinities, as counts under names such as "NaN in model/weight"."""
    leg: str | None = None
    """The stretch of the journal that its step lies in."""
    info: dict[str, Any] = field(default_factory=dict)
    """What the job that saved it was."""
    drifted: bool = False
    """Whether the run's replicas have been seen to differ, so that each rank has saved its own."""
    stops: int | None = None
    """How many of the run's loops with no total have stopped."""
    stopped: bool = False
    """Whether the script called `stop` in this very step."""

    @property
    def is_aside(self) -> bool:
        """Whether it lies beside the run's line, so that a plain resume passes over it."""
        return self.base or self.partial

    @property
    def files(self) -> Iterator[DataFile]:
        return (file for files in self.ranks for file in files)

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def dump(self) -> bytes:
        # JSON has no NaN or infinity, and a diverged loss is worth recording.
        metrics = {
            name: [repr(value)] if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in self.metrics.items()
        }
        fields = {**vars(self), "metrics": metrics}
        unset = [key for key, each in fields.items() if each is None or each is False or each in ((), {})]
        return seal("record", {key: each for key, each in fields.items() if key in _ALWAYS_WRITTEN or key not in unset})

    @classmethod
    def parse(cls, data: bytes, name: str) -> Record:
        fields = unseal("record", data, name)

        def optional(key: str, pattern: re.Pattern[str]) -> str | None:
            return None if fields.get(key) is None else text(fields[key], key, pattern)

        listed = typed(fields.get("ranks"), list, "ranks")
        integer(len(listed), "the number of ranks", 1, MAX_RANKS)
        ranks = [[DataFile.parse(file) for file in typed(files, list, "a rank's files")] for files in listed]
        if not all(files and files[0].manifest_bytes for files in ranks):
            raise FormatError("a rank has no manifest")
        if len({file.name for files in ranks for file in files}) != sum(map(len, ranks)):
            raise FormatError("it names a file twice")
        record = cls(
            id=text(fields.get("id"), "id", names.ID),
            run=text(fields.get("run"), "run", names.TOKEN),
            step=integer(fields.get("step"), "step", 0, MAX_STEPS),
            created=typed(fields.get("created"), float, "created"),
            ranks=ranks,
            parent=optional("parent", names.ID),
            metrics={key: _metric(value) for key, value in typed(fields.get("metrics"), dict, "metrics").items()},
            tag=optional("tag", TAG),
            best=optional("best", BEST),
            milestone=typed(fields.get("milestone"), bool, "milestone"),
            rollback=optional("rollback", re.compile(".{1,300}")),
            abandoned=parse_ranges(fields.get("abandoned", [])),
            sound_step=integer(fields["sound_step"], "sound_step", 0, MAX_STEPS) if "sound_step" in fields else None,
            spike_limit=typed(fields["spike_limit"], float, "spike_limit") if "spike_limit" in fields else None,
            base=typed(fields.get("base", False), bool, "base"),
            partial=typed(fields.get("partial", False), bool, "partial"),
            leg=optional("leg", names.ID),
            info=typed(fields.get("info", {}), dict, "info"),
            drifted=typed(fields.get("drifted", False), bool, "drifted"),
            stopped=typed(fields.get("stopped", False), bool, "stopped"),
            stops=integer(fields["stops"], "stops", 1, MAX_STEPS) if "stops" in fields else None,
            non_finite={
                key: integer(count, "a count", 1, MAX_STEPS)
                for key, count in typed(fields.get("non_finite", {}), dict, "non_finite").items()
            },
        )
        if not 0 <= record.created < 1e11:
            raise FormatError("its time is out of range")
        if names.record(record.id) != name:
            raise FormatError(f"it is the record of another checkpoint, {record.id}")
        return record


def parse_ranges(value: Any) -> Ranges:
    """Ranges of checkpoints, from their JSON."""
    pairs = (row(pair, "a range", 2) for pair in typed(value, list, "ranges"))
    return tuple((text(after, "an id", names.ID), text(last, "an id", names.ID)) for after, last in pairs)


def _metric(value: Any) -> float | int | str | bool:
    if value in (["nan"], ["inf"], ["-inf"]):
        return float(value[0])
    if not isinstance(value, (float, int, str)):
        raise FormatError("a metric is not a number or a string")
    return value
