"""Arrays that change only in an optimizer's step, so that they can be copied while that step is held back."""

from __future__ import annotations

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable

ticks = itertools.count(1)
"""Puts steps and saves in order."""

holds: set[Callable[[], None]] = set()
"""Called before every optimizer's step. Each returns once the step may begin."""
os.register_at_fork(after_in_child=holds.clear)


class Steady(ABC):
    """A live array that is expected to change only in a step that `holds` can delay."""

    __slots__ = ()

    @abstractmethod
    def version(self) -> int:
        """A count that ordinary writes raise."""

    @abstractmethod
    def doubt(self, since_tick: int) -> str | None:
        """Why its next change might not wait for `holds`, going by what has happened since then."""
