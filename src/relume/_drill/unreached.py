"""What a drill that passed has not met, and the --steps that would meet it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from relume._drill.landmarks import END
from relume._drill.lines import Coverage
from relume._drill.report import Unreached
from relume._drill.trace import RankTrace

_STEPS_PAST = 2
"""The last kill comes up to this many steps before a drill's end."""


def _steps_to(rank: RankTrace, what: str) -> int | None:
    """How many more steps lead to a landmark, at the pace at which it last came nearer."""
    lefts = [next((each.left for each in some if each.what == what), None) for some in rank.landmarks]
    known = [each for each in lefts if each is not None and math.isfinite(each)]
    paces = [before - after for before, after in pairwise(known) if after <= before]
    if not sum(paces) or known[-1] != lefts[-1]:
        return None
    return math.ceil(known[-1] * len(paces) / sum(paces) - 1e-6)


def _last_step(rank: RankTrace, most_steps: int) -> int | None:
    """The step at which the script would end, if that is known."""
    last = rank.steps[-1].step
    if not rank.is_halted or len(rank.steps) < most_steps:
        return last
    ends = (last + int(each.left) for each in rank.landmarks[-1] if each.what == END and each.left is not None)
    return next(ends, rank.total)


def _ahead(reference: Mapping[int, RankTrace], first_restart: int, most_steps: int) -> Iterator[Unreached]:
    """The steps that the run with no kill had left, and its landmarks that no rank has passed since `first_restart`."""
    first = next(iter(reference.values()))
    steps, total = [moment.step for moment in first.steps], _last_step(first, most_steps)
    last, most = steps[-1], math.inf
    if total == last:
        return
    if total is None:
        yield Unreached("steps", f"any step after {last}")
    else:  # a script that only saves may count many steps from one to the next
        most = len(steps) + math.ceil((total - last) / max(last - steps[-2], 1))
        if total > last:
            yield Unreached("steps", f"step {total}" if total == last + 1 else f"steps {last + 1} to {total}", most)
    passed, waiting = {END}, dict[str, RankTrace]()
    for rank in reference.values():
        before = {each.what: each.passed for each in rank.landmarks[steps.index(first_restart)]}
        for each in rank.landmarks[-1]:
            if each.passed != before.get(each.what, each.passed):
                passed.add(each.what)
            waiting.setdefault(each.what, rank)
    for what, rank in waiting.items():
        if what not in passed:
            if (more := _steps_to(rank, what)) is None:
                yield Unreached("milestone", what)
            elif len(steps) + more <= most:
                yield Unreached("milestone", what, int(min(len(steps) + more + _STEPS_PAST, most)))


def _lines(restarts: Sequence[RankTrace]) -> list[Unreached]:
    """The script's own lines that never ran after a restart."""
    if not all(each for rank in restarts for each in rank.lines):
        text = "perhaps some of the script's lines: another tracer was at work, or tracing was too slow"
        return [Unreached("unwatched", text)]
    coverage = Coverage([[*filter(None, rank.lines)] for rank in restarts])
    return [Unreached("lines", text) for text in coverage.branches(hook for rank in restarts for hook in rank.hooks)]


def find_unreached(
    reference: Mapping[int, RankTrace], restarts: Sequence[RankTrace], first_restart: int, most_steps: int
) -> list[Unreached]:
    """`reference` is the run with no kill, by rank, and `restarts` has every rank of every restart."""
    return [*_ahead(reference, first_restart, most_steps), *_lines(restarts)]
