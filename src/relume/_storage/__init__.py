"""POSIX folders and object stores: the only code that opens, syncs or renames.

A `Storage` is a `Folder`, which makes its calls through a `System`, or a `Bucket`. A file with its final name is whole,
and never changes: a `Writer` fills it under a temporary name, syncs and renames it, and then its folder is synced. In a
RAM folder a rotated file is written over (`spares`), but only once the kernel shows that nobody else can reach it.
"""

from __future__ import annotations

import glob
import os
import re

from relume._storage.base import (
    Bytes,
    CancelToken,
    Source,
    Storage,
    UnreachableError,
    aligned_buffer,
    check_cancelled,
    is_damage,
    is_full,
)
from relume._storage.folder import Folder, Writer
from relume._storage.pages import free_memory_bytes
from relume._storage.spares import Spare
from relume.errors import _OptionError

__all__ = [
    "Bytes",
    "CancelToken",
    "Folder",
    "Source",
    "Spare",
    "Storage",
    "UnreachableError",
    "Writer",
    "aligned_buffer",
    "bare",
    "check_cancelled",
    "free_memory_bytes",
    "is_damage",
    "is_full",
    "is_url",
    "open_storage",
    "open_storages",
]


def is_url(location: object) -> bool:
    """Whether a location has a scheme, such as s3://."""
    return isinstance(location, str) and re.match(r"[A-Za-z][A-Za-z0-9+]*://", location) is not None


def bare(location: str) -> str:
    """A URL without its user, password and query, none of which a bucket uses. Anything else as it is."""
    if not is_url(location):
        return location
    scheme, _, rest = location.partition("://")
    if scheme == "az" and re.match(r"[\w$-]+@\w+\.(blob|dfs)\.", rest):  # what looks like a user is the container
        return re.split("[?#]", location)[0]
    # A secret key may have slashes in it, and a path may have an @.
    return f"{scheme}://" + re.split("[?#]", re.sub(r"^([^/@?]*:[^@]*@)?([^/?]*@)?", "", rest))[0]


def open_storage(location: str | os.PathLike[str] | Storage, timeout_s: float = 600.0) -> Storage:
    """The storage at a folder or URL. Nothing is created or contacted yet."""
    if isinstance(location, Storage):
        return location
    if not isinstance(location, (str, os.PathLike)) or not os.fspath(location):
        raise _OptionError(f"expected a folder or a URL, not {location!r}")
    if is_url(location):
        from relume._storage.bucket import Bucket

        return Bucket(bare(os.fspath(location)), timeout_s)
    if re.match("(s3|gs|az):/", os.fsdecode(location)) and not os.path.isdir(location):
        raise _OptionError("give a URL as a string, with both its slashes: a Path makes the name of a folder of it")
    return Folder(location)


def open_storages(location: str | os.PathLike[str] | Storage, timeout_s: float = 600.0) -> list[Storage]:
    """The same, where "{node}" in a path stands for every node's folder that can be seen from here."""
    storage = open_storage(location, timeout_s)
    if not isinstance(storage, Folder) or "{node}" not in storage.location:
        return [storage]
    pattern = "*".join(map(glob.escape, storage.location.split("{node}")))
    return [Folder(path) for path in sorted(glob.glob(pattern)) if os.path.isdir(path)] or [storage]
