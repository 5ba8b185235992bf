"""What a job has asked to keep: tags, milestones and a best. Only a commit settles any of it."""

from __future__ import annotations

import difflib

from relume._engine.run.run import Run, SaveRequest
from relume._format.record import Metrics
from relume._policy import retention

_MILESTONE, _BEST = "the milestone", "the new best"
_MAX_NAMES = 100


class PendingSaves:
    """The saves that mattered and have no commit to show yet, by what they were for."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._rule = run.options.best
        self._open: dict[str, SaveRequest] = {}
        self._line: object = None
        self._best_score: float | None = None
        self._names: set[str] | None = None
        """The metrics that steps have had; None before the first step."""
        self._has_score = False

    def _committed_score(self) -> float | None:
        if self._line is not (line := self._run.line):
            best = retention.best_of(line, self._rule)
            self._best_score, self._line = retention.score(best.metrics, self._rule) if best else None, line
        return self._best_score

    def is_best(self, metrics: Metrics) -> bool:
        """Whether `metrics` beat every committed checkpoint's. Rank 0 alone can tell."""
        score = retention.score(metrics, self._rule) if self._run.group.rank == 0 else None
        return score is not None and ((best := self._committed_score()) is None or score < best)

    def observe(self, metrics: Metrics) -> None:
        """Take note of a step's metrics, while the one that `best=` names has not been among them."""
        if not self._has_score:
            self._names = set(sorted({*(self._names or ()), *metrics})[:_MAX_NAMES])
            self._has_score = retention.score(metrics, self._rule) is not None

    def make(self, request: SaveRequest) -> None:
        wishes = {
            f"the tag {request.tag!r}": request.tag,
            _MILESTONE: request.milestone,
            _BEST: self.is_best(request.metrics),
        }
        self._open |= {what: request for what, is_wished in wishes.items() if is_wished}

    def settle(self) -> None:
        """Drop those that a commit has kept."""
        self._open = {what: request for what, request in self._open.items() if not self._is_kept(what, request)}

    def _is_kept(self, what: str, request: SaveRequest) -> bool:
        if what == _BEST:
            return not self.is_best(request.metrics)
        since = (record for record in self._run.line if record.step >= request.step)
        return any(record.milestone if what == _MILESTONE else record.tag == request.tag for record in since)

    @property
    def owes_milestone(self) -> bool:
        return _MILESTONE in self._open

    def forget(self) -> None:
        """After a resume, the steps that they were made in are undone."""
        self._open = {}

    def report(self) -> None:
        """Warn of what was asked for and never came about."""
        self.settle()
        for what, request in self._open.items():
            self._run.reporter.warn(f"{what} of step {request.step} was never committed")
        line = self._run.line
        if self._rule and (line or self._names is not None) and not self._has_score and self._committed_score() is None:
            name = self._rule.partition(":")[2]
            names = sorted({*(self._names or ()), *(each for record in line for each in record.metrics)})
            near = difflib.get_close_matches(name, set(names) - {name}, 1)
            self._run.reporter.warn(
                f'best="{self._rule}" has kept nothing so far: no step has given a number for {name!r} to report() '
                f"or save(). The metrics seen are {', '.join(names[:20]) or 'none'}."
                + (f" Did you mean {near[0]!r}?" if near else "")
            )
