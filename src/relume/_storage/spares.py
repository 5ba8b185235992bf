"""In a RAM folder, fresh pages cost more than the copy into them. So the files of rotated checkpoints are written over.

A file gets a second name just before its checkpoint is deleted, by whichever rank. It is used only if the kernel then
shows that this is its last name and that nobody has it open, so no file that anyone could still read ever changes.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from relume._storage.base import Bytes
from relume._storage.system import System


class Spare(NamedTuple):
    """A file that is free to be written over."""

    path: str
    memory: Bytes | None = None
    """Its start, if that is mapped. What is put there need not be written."""


class Spares:
    """The spare files of one process in one folder. Whoever sweeps leftovers may delete any of them at any time."""

    def __init__(self, system: System, location: str, new_name: Callable[[], str], least_bytes: int) -> None:
        self.least_bytes = least_bytes
        self.written: dict[str, int] = {}
        """The names and sizes of the files that this process has made, and that are large enough."""
        self._system, self._location, self._new_name = system, location, new_name
        self._free: dict[str, int] = {}

    def keep(self, names: Collection[str]) -> None:
        """Hold on to the pages of those written files, which are about to be deleted, and let all others go."""
        self.clear()
        for name in names:
            path = os.path.join(self._location, self._new_name())
            self._free[path] = self.written[name]
            with suppress(OSError):
                self._system.link(os.path.join(self._location, name), path)

    def take(self, size_bytes: int, *, is_mapped: bool = False) -> Spare | None:
        """The spare that is nearest to that size. With `is_mapped`, that much of it comes as memory."""
        most_bytes = 2 * (size_bytes + self.least_bytes)  # the size of what is mapped leaves out the manifest
        fitting = [(abs(each - size_bytes), path) for path, each in self._free.copy().items() if each < most_bytes]
        for _, path in sorted(fitting) if size_bytes >= self.least_bytes else ():
            if self._free.pop(path, None) is None:
                continue
            with suppress(OSError), self._system.opened(path, os.O_RDWR | os.O_NOFOLLOW) as descriptor:
                if self._system.is_sole_user(descriptor):
                    return Spare(path, self._system.map(descriptor, size_bytes) if is_mapped else None)
            self._remove(path)
        return None

    def give_back(self, spare: Spare) -> None:
        """Return one that was mapped and not used. Until its memory is dropped, it counts as open."""
        self._free[spare.path] = 0 if spare.memory is None else len(spare.memory)

    def _remove(self, path: str) -> None:
        with suppress(OSError):
            self._system.unlink(path)

    def room_bytes(self) -> int | None:
        """What is free in the folder; None if this process has no spare that could give way."""
        with suppress(OSError):
            return self._system.free_bytes(self._location) if self._free else None
        return 0

    def clear(self) -> bool:
        """Give their memory back. False if there were none."""
        paths = list(self._free)
        for path in paths:
            self._remove(path)
            self._free.pop(path, None)
        return bool(paths)
