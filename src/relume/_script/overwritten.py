"""Which keys have lost their first value at one point of the script's code."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple


class Overwritten(NamedTuple):
    """Two answers: a guess, so that advice stays quiet, and a certainty, so that `track_all` leaves nothing out."""

    likely: frozenset[str] = frozenset()
    """If each loop has a round, and a condition that is asked again has the same answer."""
    sure: frozenset[tuple[Hashable, ...]] = frozenset()
    """Each a key, followed by the conditions that it depends on, the innermost first."""

    def is_sure(self, key: str) -> bool:
        return (key,) in self.sure

    def plus(self, key: str) -> Overwritten:
        return Overwritten(self.likely | {key}, self.sure | {(key,)})

    def common(self, other: Overwritten) -> Overwritten:
        """Where two paths meet."""
        return Overwritten(self.likely & other.likely, self.sure & other.sure)

    def unsure_since(self, before: Overwritten) -> Overwritten:
        """For code that may not have run."""
        return Overwritten(self.likely, self.sure & before.sure)

    def given(self, condition: Hashable, likely: frozenset[str]) -> Overwritten:
        """Inside a branch on that condition, under which the `likely` keys have been overwritten before."""
        return Overwritten(self.likely | likely, self.sure | {each[:-1] for each in self.sure if each[-1] == condition})

    def or_if(self, condition: Hashable, sure: frozenset[tuple[Hashable, ...]]) -> Overwritten:
        """After a branch that has overwritten those."""
        return Overwritten(self.likely, self.sure | {(*each, condition) for each in sure})
