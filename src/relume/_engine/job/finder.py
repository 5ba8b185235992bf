"""The look at a job's first steps for state that the script has forgotten."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from relume._script import forgotten
from relume._script.coverage import Coverage
from relume._script.forgotten import Forgotten, Look
from relume._script.habits import Habits, running_places
from relume._script.seeding import SeedFlags
from relume._state.paths import Patterns

_LOOKS = (1, 3, 10)
"""After how many steps. The last is for what changes only with the optimizer's step, in a loop that accumulates."""


class Finder:
    """It gives one warning at most, and then is done. None of it is collective."""

    def __init__(self, coverage: Callable[[], Coverage], warn: Callable[[str], None]) -> None:
        self.habits: Habits | None = None
        self.found: list[Forgotten] = []
        self.is_done = False
        self._coverage, self._warn = coverage, warn
        self._resumed_at, self._counts_itself = running_places(), False
        self._earlier: Look | None = None
        self._seeds: SeedFlags | None = None
        self._steps = 0

    def resumed(self, *, by_script: bool, is_fresh: bool) -> None:
        if not self._steps:
            self._resumed_at, self._counts_itself = running_places(), by_script
            self._seeds = SeedFlags() if is_fresh else None  # parsing the source would lengthen a restart's pause

    def end_step(self, step: int, ignored: Callable[[], Patterns], *, is_last: bool) -> None:
        self._steps += 1
        if self._steps not in _LOOKS and not is_last:
            return
        self.is_done = True  # unless this look comes to an end
        habits = self.habits = self.habits or Habits(self._resumed_at)
        if not habits.has_loop:
            return
        now = Look(habits, self._coverage(), step, self._seeds)
        if self._earlier or is_last:
            self.found = forgotten.find(habits, now, self._earlier or now, ignored(), counts_itself=self._counts_itself)
        if self.found:
            self._warn(forgotten.advice(self.found, habits))
        self.is_done = bool(self.found) or is_last or self._steps == _LOOKS[-1]
        self._earlier = None if self.is_done else now

    @property
    def suspects(self) -> list[str]:
        """What it has found that later steps depend on."""
        return [each.name for each in self.found if each.leaves][:8]

    def fingerprint(self, more: Collection[str]) -> dict[str, Any]:
        """For the journal: the state of what it has found, and of `more` leaves."""
        leaves = {*more, *(leaf for each in self.found[:16] for leaf in each.leaves)}
        if not leaves or self.habits is None:
            return {}
        texts = forgotten.texts_of(self.habits, sorted(leaves))
        return {"forgotten": self.suspects, "untracked": texts}
