"""Open files, which stay readable whatever becomes of their names."""

from __future__ import annotations

import errno
import os
import tempfile
import weakref
from typing import NamedTuple

import numpy as np

from relume._storage.base import Bytes, Source
from relume._storage.folder import Folder
from relume._storage.system import System
from relume.errors import CheckpointError


class OpenFile:
    """A descriptor that is closed when nothing refers to it any more."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, folder: Folder, name: str) -> OpenFile:
        return cls(System().open(os.path.join(folder.location, name), os.O_RDONLY))

    @classmethod
    def temporary(cls) -> OpenFile:
        """One with no name, so that a killed process leaves nothing behind."""
        with tempfile.TemporaryFile(prefix="relume-") as file:
            return cls(os.dup(file.fileno()))


class Extent(NamedTuple):
    """The part of an open file that has a data file's bytes."""

    file: OpenFile
    start: int
    size_bytes: int

    def write(self, offset: int, data: Bytes) -> None:
        done = 0
        try:
            while done < len(data):
                done += System().write(self.file.descriptor, self.start + offset + done, data[done:])
        except OSError as error:
            raise CheckpointError(
                f"cannot keep a copy in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with room for two "
                "checkpoints."
            ) from error


class HeldFiles(Source):
    """Data files by name, as parts of open files."""

    location = "the files that are held open"

    def __init__(self, extents: dict[str, Extent] | None = None) -> None:
        self.extents = extents or {}
        self._system = System()

    def __contains__(self, name: str) -> bool:
        return name in self.extents

    def read(self, name: str, offset: int, size_bytes: int, scratch: Bytes | None = None) -> Bytes:
        if (extent := self.extents.get(name)) is None:
            raise FileNotFoundError(errno.ENOENT, "It is not held", name)
        size_bytes, done = max(0, min(size_bytes, extent.size_bytes - offset)), 0
        out = np.empty(size_bytes, np.uint8) if scratch is None else scratch[:size_bytes]
        while count := self._system.read(extent.file.descriptor, extent.start + offset + done, out[done:]):
            done += count
        return out[:done]
