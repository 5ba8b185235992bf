"""How a long task tells whoever started it how far it has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

Advance: TypeAlias = Callable[[int], object]
"""Takes the number of bytes done since it was last called."""
Watch: TypeAlias = Callable[[str, int], AbstractContextManager[Advance]]
"""Follows a task, given its name and its size in bytes."""


@contextmanager
def unwatched(task: str, size_bytes: int) -> Iterator[Advance]:
    """A `Watch` that shows nothing."""
    yield lambda done_bytes: None
