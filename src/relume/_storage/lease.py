"""A worker's permission to change files. A thread can't be stopped, but it can be made harmless."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from relume.errors import SaveError

_held: ContextVar[Lease | None] = ContextVar("lease", default=None)


class Lease:
    """Once it is revoked, the thread that holds it starts no further write, rename or deletion."""

    def __init__(self) -> None:
        self.is_revoked = False
        self.deleting: str | None = None
        """The file of the last deletion, which may still be under way."""

    @contextmanager
    def held(self) -> Iterator[None]:
        token = _held.set(self)
        try:
            yield
        finally:
            _held.reset(token)


def check_lease(deleting: str | None = None) -> None:
    """Raise if the calling thread's work has been abandoned."""
    if (lease := _held.get()) is not None:
        lease.deleting = deleting  # first, so that whoever revokes the lease sees it
        if lease.is_revoked:
            raise SaveError("this work was abandoned by the call that started it, so it may change no more files")
