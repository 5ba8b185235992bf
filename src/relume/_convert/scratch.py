"""A whole file or none, for writers that need a path and go back and forth in it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from relume._storage import Folder, Storage
from relume._storage.system import System

_CHUNK_BYTES = 8 << 20


@contextmanager
def becoming(storage: Storage, name: str) -> Iterator[str]:
    """A path to write, which becomes `name` if the block ends well. For a bucket it lies in the temporary folder."""
    system = System()
    folder = storage if isinstance(storage, Folder) else Folder(tempfile.gettempdir())
    temporary = f"{name}.{system.token()}.tmp"
    path = os.path.join(folder.location, temporary)
    try:
        folder.touch(temporary)
        yield path
        descriptor = system.open(path, os.O_RDWR)
        try:
            size_bytes = system.size(descriptor)
            system.sync_file(descriptor)
        finally:
            system.close(descriptor)
        if folder is storage:
            system.rename(path, os.path.join(folder.location, name))
            folder.sync("")
        else:
            chunks = (folder.read(temporary, at, _CHUNK_BYTES) for at in range(0, size_bytes, _CHUNK_BYTES))
            storage.store(name, size_bytes, chunks)
    except OSError as error:
        raise error if error.filename or not error.errno else OSError(error.errno, error.strerror, path) from None
    finally:
        folder.delete(temporary)
