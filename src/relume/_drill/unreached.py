"""What a drill that passed has not met, and the --steps that would meet it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from relume._drill.lines import Coverage
from relume._drill.milestones import END
from relume._drill.report import Unreached
from relume._drill.trace import RankTrace

_STEPS_PAST = 2
"""The last kill comes up to this many steps before a drill's end."""


def _steps_to(rank: RankTrace, what: str) -> int | None:
    """How many more steps lead to a milestone, at the pace at which it last came nearer."""
    lefts = [next((each.left for each in some if each.what == what), None) for some in rank.milestones]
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
    ends = (last + int(each.left) for each in rank.milestones[-1] if each.what == END and each.left is not None)
    return next(ends, rank.total)


class _Survey:
    """The steps and milestones that lay ahead when the run with no kill was ended."""

    def __init__(self, reference: Mapping[int, RankTrace], most_steps: int) -> None:
        self._reference, self._first = reference, next(iter(reference.values()))
        self._steps = [moment.step for moment in self._first.steps]
        self._total = _last_step(self._first, most_steps)

    def _count_to(self, step: int) -> int:
        """The --steps that ends at `step`. A script that only saves may count many steps from one to the next."""
        stride = max(self._steps[-1] - self._steps[-2], 1)
        return len(self._steps) + math.ceil((step - self._steps[-1]) / stride)

    def steps(self) -> Iterator[Unreached]:
        """The steps that were left."""
        last, total = self._steps[-1], self._total
        if total is None:
            yield Unreached("steps", f"any step after {last}")
        elif total > last:
            text = f"step {total}" if total == last + 1 else f"steps {last + 1} to {total}"
            yield Unreached("steps", text, self._count_to(total))

    def milestones(self, first_restart: int) -> Iterator[Unreached]:
        """Those that no rank has passed since the first restart, and that the run would come to."""
        if self._total == self._steps[-1]:
            return
        at, passed = self._steps.index(first_restart), set()
        waiting: dict[str, RankTrace] = {}
        for rank in self._reference.values():
            before = {each.what: each.passed for each in rank.milestones[at]}
            for each in rank.milestones[-1]:
                if each.passed != before.get(each.what, each.passed):
                    passed.add(each.what)
                waiting.setdefault(each.what, rank)
        for what, rank in waiting.items():
            if what != END and what not in passed:
                more = _steps_to(rank, what)
                most = math.inf if self._total is None else self._count_to(self._total)
                if more is None:
                    yield Unreached("milestone", what)
                elif len(self._steps) + more <= most:
                    yield Unreached("milestone", what, int(min(len(self._steps) + more + _STEPS_PAST, most)))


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
    survey = _Survey(reference, most_steps)
    return [*survey.steps(), *survey.milestones(first_restart), *_lines(restarts)]
