"""What the engine may ask of any storage."""

from __future__ import annotations

import errno
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from relume.errors import SaveError

Bytes: TypeAlias = "np.ndarray[tuple[int, ...], np.dtype[np.uint8]]"

ALIGNMENT_BYTES = 4096
_HUGE_PAGE_BYTES = 2 << 20
_WIPE_ON_FORK = 18

_DAMAGE_NAMES = ("ENOENT", "EIO", "EISDIR", "ENOTDIR", "ESTALE", "EBADMSG", "EUCLEAN", "EFBIG", "ELOOP")
_DAMAGE = {getattr(errno, name) for name in _DAMAGE_NAMES if hasattr(errno, name)}
_held: ContextVar[CancelToken | None] = ContextVar("cancel_token", default=None)


class UnreachableError(OSError):
    """The error of a store that did not answer, or refused us. That says nothing about what it holds."""


def is_damage(error: OSError) -> bool:
    """Whether a failed read condemns the file. Running out of descriptors or rights does not."""
    return error.errno in _DAMAGE


def is_full(error: OSError) -> bool:
    """Whether a write failed for lack of space."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def aligned_buffer(size_bytes: int) -> Bytes:
    """Page-aligned memory, as direct I/O needs, that goes back to the system when dropped."""
    huge_bytes = size_bytes - size_bytes % _HUGE_PAGE_BYTES
    # Linux aligns only mappings of whole huge pages. Over small pages, a block takes three disk requests, not one.
    mapped_bytes = size_bytes + -size_bytes % _HUGE_PAGE_BYTES if huge_bytes else max(size_bytes, 1)
    memory = mmap.mmap(-1, mapped_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, 0, huge_bytes)
    if sys.platform == "linux":
        with suppress(OSError):  # else each fork of a loader worker makes every page copy-on-write
            memory.madvise(_WIPE_ON_FORK)
    return np.frombuffer(memory, np.uint8)[:size_bytes]


class Source(ABC):
    """Files to read, named by relative paths with forward slashes. Failures are `OSError`s."""

    location: str

    @abstractmethod
    def read(self, name: str, offset: int, size_bytes: int, scratch: Bytes | None = None) -> Bytes:
        """That range, cut short where the file ends. The result may lie in `scratch`, if that is aligned."""

    def read_cached(self, name: str, offset: int, size_bytes: int, scratch: Bytes) -> Bytes:
        """A large range from a cache that has all of it, or else nothing. It does not show the state of the disk."""
        return scratch[:0]

    def exists(self, name: str) -> bool:
        """Ask for a file by its name, which a stale listing does not affect."""
        try:
            self.read(name, 0, 0)
        except FileNotFoundError:
            return False
        return True


class Storage(Source):
    """A place for a run's files."""

    @abstractmethod
    def list(self, folder: str, descend: Callable[[str], object] | None = None) -> dict[str, int]:
        """Names and sizes of the files in `folder`, and in the subfolders that `descend` accepts.

        An absent folder is empty. An accepted subfolder with no files may appear as "name/".
        """

    @abstractmethod
    def store(self, name: str, size_bytes: int, chunks: Iterable[Bytes], *, may_be_less: bool = False) -> None:
        """Write a file durably. It appears whole or not at all. A chunk may be reused for the next."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, or an empty "folder/". It is no error if there is none."""

    @abstractmethod
    def sync(self, folder: str) -> None:
        """Make the files that have appeared in or left `folder` do so for good."""

    def refresh(self, folder: str) -> None:
        """Try to have the next listing of `folder` come from the server, and not from a cache."""

    def put(self, name: str, data: bytes) -> None:
        self.store(name, len(data), [np.frombuffer(data, np.uint8)])


class CancelToken:
    """A way to make a thread harmless, since it can't be stopped: once cancelled, it changes no more files."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self.deleting: str | None = None
        """The file of the last deletion, which may still be under way."""

    @contextmanager
    def held(self) -> Iterator[None]:
        previous = _held.set(self)
        try:
            yield
        finally:
            _held.reset(previous)


def check_cancelled(deleting: str | None = None) -> None:
    """Raise if the calling thread's work has been abandoned."""
    if (token := _held.get()) is not None:
        token.deleting = deleting  # first, so that whoever cancels sees it
        if token.is_cancelled:
            raise SaveError("this work was abandoned by the call that started it, so it may change no more files")
