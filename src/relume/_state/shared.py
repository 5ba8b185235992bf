"""Changes to a library, which all Checkpointers of a process share."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack


class SharedChange:
    """A change that is made for its first user, and undone after its last."""

    def __init__(self, make: Callable[[ExitStack], object]) -> None:
        """`make` makes the change, and tells the stack how to undo it."""
        self._make = make
        self._undo = ExitStack()
        self._turn = threading.RLock()
        self.users: set[ExitStack] = set()

    def keep_until(self, end: ExitStack) -> None:
        """Have the change in place until `end` is closed."""
        with self._turn:
            if end not in self.users:
                end.callback(self._leave, end)
                self.users.add(end)
                if len(self.users) == 1:
                    self._make(self._undo)

    def _leave(self, end: ExitStack) -> None:
        with self._turn:
            self.users.discard(end)
            if not self.users:
                self._undo.close()
