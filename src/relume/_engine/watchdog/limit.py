"""How long a step may take."""

from __future__ import annotations

import math

from relume._engine.ledger import Ledger

_MARGIN, _FLOOR_S, _STEPS_TO_LEARN = 10, 60.0, 5


class Limit:
    """The one that was given, or one that follows the longest step of this job and of earlier ones."""

    def __init__(self, given_s: float | None, ledger: Ledger) -> None:
        self._given_s = given_s
        self.longest_s = ledger.longest_step_s
        self._is_remembered = self.longest_s > 0
        hangs = [each for each in ledger.incidents if each["kind"] == "hang"]
        self._last_hang = (hangs[-1]["step"], hangs[-1].get("limit_s", 0.0)) if hangs else (-1, 0.0)

    def at(self, step: int, steps_seen: int) -> float:
        """The limit for that step, after this job has watched so many."""
        if self._given_s is not None:
            return self._given_s
        if not self._is_remembered and steps_seen < _STEPS_TO_LEARN:
            return math.inf
        # The last hang may have been a step that is really so long. Without more room it would never end.
        hung_step, hung_limit_s = self._last_hang
        return max(_FLOOR_S, _MARGIN * self.longest_s, 2 * hung_limit_s if step <= hung_step else 0)
