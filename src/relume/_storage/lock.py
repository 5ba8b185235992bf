"""A folder's lock file.

A lock alone proves little: the file may have been purged, or the lock may be local to one client. So a job
that writes also signs the file, and whoever holds the lock later can tell whether that job is surely gone.
A lock can also outlast its node, so the holder keeps touching the file, and whoever waits can tell that it lives.
The signed file also holds a little space in reserve, for the records and notes that a full disk would refuse.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import xxhash

from relume._storage.system import System

_FIELD_BYTES = 16  # the holder's token, the last writer's token, and the scope of that writer's lock
_CLOSED, _UNLOCKED = "closed".ljust(_FIELD_BYTES), "unlocked".ljust(_FIELD_BYTES)


class Lock:
    """An open lock file."""

    def __init__(self, system: System, path: str) -> None:
        self._system = system
        self._path = path
        self._descriptors = [system.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)]
        self._scope = _UNLOCKED
        self._signer: str | None = None
        self._has_reserve = False
        self._stop_heartbeat: Callable[[], None] = lambda: None
        self.is_nameless = False
        """Whether it was taken, but a full disk kept the holder's name out of it."""

    def take(self, holder: str) -> bool | None:
        """False if another process has it. None if locks do not work here."""
        system, descriptor = self._system, self._descriptors[0]
        if not (taken := system.lock(descriptor)):
            return taken
        with system.opened(self._path, os.O_RDWR | os.O_NOFOLLOW) as rival:
            is_working = not system.lock(rival)  # some file systems grant every request
        self.is_nameless = not self._write(0, holder)
        if not is_working:
            system.lock(descriptor)  # where locks belong to the process, closing the rival has dropped ours
            return None
        self._scope = xxhash.xxh3_64_hexdigest(system.lock_scope(descriptor).encode())
        self._stop_heartbeat = system.start_heartbeat(self._path)
        return True

    def sign(self, token: str) -> None:
        """Say that the job with this token writes here for as long as it holds the lock."""
        self._signer = token
        self._write(1, token + self._scope + " " * self._system.reserve_bytes)
        self._has_reserve = True

    def free_reserve(self) -> bool:
        """False if there was none to free."""
        had_reserve, self._has_reserve = self._has_reserve, False
        if had_reserve:
            with suppress(OSError):
                self._system.truncate(self._descriptors[0], 3 * _FIELD_BYTES)
        return had_reserve

    def has_ended(self, token: str, *, trusts_other_hosts: bool) -> bool:
        """Whether that job closed, or held this very lock, which it can't hold any more."""
        data = np.zeros(2 * _FIELD_BYTES, np.uint8)
        with suppress(OSError):
            self._system.read(self._descriptors[0], _FIELD_BYTES, data)
        text = data.tobytes().decode("latin-1")
        signer, scope = text[:_FIELD_BYTES], text[_FIELD_BYTES:]
        is_proof = _UNLOCKED not in (scope, self._scope) and (trusts_other_hosts or scope == self._scope)
        return signer == token and (scope == _CLOSED or is_proof)

    def release(self) -> None:
        """It can be called again after an interrupt, which then costs a descriptor at most, and never the lock."""
        while self._descriptors:
            if self._signer is not None:
                self.free_reserve()
                self._write(1, self._signer + _CLOSED)
            with suppress(OSError):
                self._system.unlock(self._descriptors[0])
            with suppress(OSError):
                self._system.close(self._descriptors.pop())
        self._stop_heartbeat()

    def _write(self, field: int, text: str) -> bool:
        with suppress(OSError):  # on a full disk the lock still holds
            data, done = np.frombuffer(text.encode(), np.uint8), 0
            while count := self._system.write(self._descriptors[0], field * _FIELD_BYTES + done, data[done:]):
                done += count
            self._system.sync_file(self._descriptors[0])
            return True
        return False
