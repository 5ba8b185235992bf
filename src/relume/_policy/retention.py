"""What to keep."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from relume._format.notes import BAD, SOUND, Notes
from relume._format.record import BEST, Record
from relume.errors import _OptionError

TRUST_STEPS = 3
"""A finite loss can come just before poisoned weights. So a checkpoint is trusted once this many more were sound."""


def check_best(best: object) -> None:
    """Refuse what can't be a `best=`."""
    if best is not None and not (isinstance(best, str) and BEST.fullmatch(best)):
        raise _OptionError(f'best must be like "min:loss" or "max:accuracy", not {best!r}')


def score(metrics: Mapping[str, Any], best: str | None) -> float | None:
    """Lower is better. None if the metric is absent or NaN."""
    direction, _, name = (best or "").partition(":")
    value = metrics.get(name)
    if not isinstance(value, (int, float)) or (isinstance(value, float) and math.isnan(value)):
        return None
    return value if direction == "min" else -value


def usable(records: Iterable[Record], notes: Notes) -> list[Record]:
    """Those not marked bad or damaged, oldest first."""
    return sorted((record for record in records if notes.mark(record.id) == SOUND), key=lambda record: record.id)


def live(records: Iterable[Record], notes: Notes) -> list[Record]:
    """The usable ones that a job may resume from, oldest first."""
    return [record for record in usable(records, notes) if not record.is_aside and not notes.is_abandoned(record.id)]


def best_of(records: Iterable[Record], best: str | None) -> Record | None:
    """The checkpoint with the best score; of equals, the oldest."""
    scored = [(value, record.id, record) for record in records if (value := score(record.metrics, best)) is not None]
    return min(scored, key=lambda row: row[:2])[2] if scored else None


def special(records: Iterable[Record], notes: Notes, best: str | None) -> set[str]:
    """The checkpoints that rotation and a slow archive never pass over, however old they are."""
    sound = usable(records, notes)
    chosen = {target for _, target in notes.tags.values()} | {record.id for record in sound if record.milestone}
    line = live(sound, notes)
    others = (best_of(line, best), *last_finite(line), left_state(sound, notes))
    return chosen | {record.id for record in others if record}


def worsened(earlier: Record, later: Record) -> list[str]:
    """The NaNs and infinities that `later` has more of. With another number of ranks, only the names count."""
    has_counts = len(earlier.ranks) == len(later.ranks)
    return [
        name
        for name, count in later.non_finite.items()
        if name not in earlier.non_finite or (has_counts and count > earlier.non_finite[name])
    ]


def _subjects(record: Record) -> set[str]:
    return {name.partition(" in ")[2] for name in record.non_finite}


def last_finite(line: list[Record]) -> list[Record]:
    """The newest checkpoint from before values stopped being finite, if they have.

    Some may have done so for good and on purpose. So the one from before the latest array followed is given too.
    """
    sound = before_latest = None
    for record in line:
        sound = record if sound is None or not worsened(sound, record) else sound
    for earlier, later in pairwise(line):
        if sound and earlier.id > sound.id and (_subjects(later) - _subjects(earlier)) & _subjects(line[-1]):
            before_latest = earlier
    return [each for each in (sound, before_latest) if each and each is not line[-1]]


def left_state(records: Iterable[Record], notes: Notes) -> Record | None:
    """The state in which a loop was left, unless the run has saved since."""
    newest = next((each for each in reversed(usable(records, notes)) if not each.base), None)
    return newest if newest and newest.partial else None


def trusted(line: list[Record]) -> list[Record]:
    """Those of a guarded run that enough sound steps have followed."""
    sound_step = line[-1].sound_step if line else None
    return [record for record in line if sound_step is not None and record.step <= sound_step - TRUST_STEPS]


def _fallbacks(line: list[Record], best: str | None) -> set[str]:
    """In a guarded run: the newest trusted checkpoint, the next to become that, and the best that is trusted."""
    if line[-1].sound_step is None:
        return set()
    count = len(proven := trusted(line))
    return {record.id for record in (*line[max(count - 1, 0) : count + 1], best_of(proven, best)) if record}


def _replaced(records: list[Record], line: list[Record], notes: Notes) -> list[str]:
    """Those that the guard has condemned, once the run has made up for them."""
    condemned = {each for key, strike in notes.strikes.items() if key < line[-1].id for each in strike.condemned}
    condemned -= {target for _, target in notes.tags.values()}
    last_milestone = max((record.step for record in line if record.milestone), default=-1)
    bad = (record for record in records if record.id in condemned and notes.mark(record.id) == BAD)
    return sorted(each.id for each in bad if each.step <= (last_milestone if each.milestone else line[-1].step))


def expired(records: Iterable[Record], notes: Notes, keep: int | None, best: str | None) -> list[str]:
    """What rotation removes. Bad and damaged checkpoints stay for inspection, unless the guard has condemned them."""
    records = list(records)
    sound = usable(records, notes)
    line, kept = live(sound, notes), special(sound, notes, best)
    bases = [record.id for record in records if record.base and record.id not in kept]  # a live job pins its own
    bases += [record.id for record in sound if record.partial and record.id not in kept]
    condemned = _replaced(records, line, notes) if line else []
    if keep is None or not line:
        return [*bases, *condemned]
    kept |= {record.id for record in line[-keep:]} | _fallbacks(line, best)
    others = (record.id for record in sound if not record.is_aside)
    return [*bases, *condemned, *(each for each in others if each not in kept and each not in notes.held)]
