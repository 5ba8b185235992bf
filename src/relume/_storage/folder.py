"""A run in a POSIX folder."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress

import numpy as np

from relume._storage.base import ALIGNMENT_BYTES, Bytes, Storage, check_cancelled, is_full
from relume._storage.lock import Lock
from relume._storage.spares import Spare, Spares
from relume._storage.system import System

# Below this, the page cache is as fast, and a second descriptor is not worth opening.
_DIRECT_FROM_BYTES = 512 << 10


def _is_aligned(data: Bytes) -> bool:
    return data.ctypes.data % ALIGNMENT_BYTES == 0


class Writer(AbstractContextManager["Writer"]):
    """A file under a temporary name. Threads may `write` at once; leaving without `finish` removes it."""

    def __init__(self, system: System, path: str, size_bytes: int, spare: Spare | None = None) -> None:
        """With a `spare`, every byte must be written, or lie in its memory already."""
        self._system = system
        self._path = path
        self._temporary = f"{path}.{system.token()}.tmp"
        self._descriptors: list[int] = []
        self._mapped_at = None if spare is None or spare.memory is None else spare.memory.ctypes.data
        self._direct: int | None = None
        self._finished = self._is_closed = False
        self._writes: set[int] = set()
        """The offsets of the writes under way."""
        if spare is not None:
            self._write_over(spare, size_bytes)
            return
        self._descriptors.append(system.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        if size_bytes >= _DIRECT_FROM_BYTES:
            system.allocate(self._descriptors[0], size_bytes)
            with suppress(OSError):
                self._direct = system.open_direct(self._temporary, os.O_WRONLY)
            if self._direct is not None:
                self._descriptors.append(self._direct)

    def _write_over(self, spare: Spare, size_bytes: int) -> None:
        try:
            self._system.rename(spare.path, self._temporary)
            self._descriptors.append(self._system.open(self._temporary, os.O_WRONLY))
            self._system.truncate(self._descriptors[0], size_bytes)
        except BaseException:
            self.__exit__()
            raise

    def write(self, offset: int, data: Bytes) -> None:
        # A descriptor that was closed under a write could by then belong to another file.
        self._writes.add(offset)
        try:
            check_cancelled()
            if self._is_closed:
                raise OSError(errno.EBADF, "the file was given up", self._path)
            if self._mapped_at is None or data.ctypes.data != self._mapped_at + offset:
                self._write(offset, data)
        finally:
            self._writes.discard(offset)
            self._close_if_idle()

    def _write(self, offset: int, data: Bytes) -> None:
        done = 0
        direct = self._direct
        whole = len(data) - len(data) % ALIGNMENT_BYTES
        try:
            if direct is not None and whole and offset % ALIGNMENT_BYTES == 0 and _is_aligned(data):
                try:
                    done = self._system.write(direct, offset, data[:whole])
                except OSError as error:
                    if error.errno not in (errno.EINVAL, errno.EFAULT):
                        raise
                    self._direct = None  # it wants a coarser alignment, or can't pin this memory
            while done < len(data):
                count = self._system.write(self._descriptors[0], offset + done, data[done:])
                if count == 0:
                    raise OSError(errno.EIO, "the file system took no bytes")
                done += count
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None

    def finish(self) -> None:
        """Sync the file and give it its name. The name is durable once its folder is synced."""
        self._system.sync_file(self._descriptors[0])
        while self._descriptors:  # NFS may report a failed write only now
            self._system.close(self._descriptors.pop())
        check_cancelled()
        self._system.rename(self._temporary, self._path)
        self._finished = True

    def _close_if_idle(self) -> None:
        while self._is_closed and not self._writes and self._descriptors:
            with suppress(OSError, IndexError):
                self._system.close(self._descriptors.pop())

    def __exit__(self, *error: object) -> None:
        self._is_closed = True
        self._close_if_idle()
        if not self._finished:
            with suppress(OSError):
                self._system.unlink(self._temporary)


class Folder(Storage):
    """A run's files on a file system."""

    def __init__(self, path: str | os.PathLike[str], system: System | None = None) -> None:
        # Absolute, so that a later chdir does not move the run.
        self.location = os.path.abspath(os.path.expanduser(path))
        self._system = system or System()
        self.lock: Lock | None = None
        """The lock that this process holds here."""
        self.spares: Spares | None = None
        """Set while a job writes to a folder in RAM."""
        self._is_anchored = False

    @property
    def is_in_ram(self) -> bool:
        return self._system.is_in_ram(self.location)

    def keep_spares(self, new_name: Callable[[], str], least_bytes: int) -> None:
        """If this folder is in RAM, recycle files of at least that size until `unlock`."""
        if self._system.is_direct and self.is_in_ram:
            self.spares = Spares(self._system, self.location, new_name, least_bytes)

    def _path(self, name: str) -> str:
        return os.path.join(self.location, name).rstrip("/") or "/"

    def _make(self, path: str) -> None:
        with suppress(FileExistsError):
            try:
                self._system.make_folder(path)
            except FileNotFoundError:
                self._make(os.path.dirname(path))
                self._system.make_folder(path)

    def list(self, folder: str, descend: Callable[[str], object] | None = None) -> dict[str, int]:
        try:
            entries = self._system.scan(self._path(folder))
        except FileNotFoundError:
            return {}
        found: dict[str, int] = {}
        for entry, size_bytes in entries.items():
            name = f"{folder}/{entry}" if folder else entry
            if size_bytes is not None:
                found[name] = size_bytes
            elif descend is not None and descend(entry):
                found.update(self.list(name) or {f"{name}/": 0})
        return found

    def refresh(self, folder: str) -> None:
        # A network file system's client forgets the listing of a folder that it has touched itself.
        with suppress(OSError):
            self._system.touch_folder(self._path(folder))

    def read(self, name: str, offset: int, size_bytes: int, scratch: Bytes | None = None) -> Bytes:
        path = self._path(name)
        if scratch is not None and size_bytes >= _DIRECT_FROM_BYTES and _is_aligned(scratch):
            data = self._read_direct(path, offset, size_bytes, scratch)
            if data is not None:
                return data
        with self._system.opened(path, os.O_RDONLY) as descriptor:
            size_bytes = max(0, min(size_bytes, self._system.size(descriptor) - offset))
            if scratch is None or len(scratch) < size_bytes:
                scratch = np.empty(size_bytes, np.uint8)
            done = 0
            while done < size_bytes:
                count = self._system.read(descriptor, offset + done, scratch[done:size_bytes])
                if count == 0:
                    break
                done += count
            return scratch[:done]

    def read_cached(self, name: str, offset: int, size_bytes: int, scratch: Bytes) -> Bytes:
        if size_bytes < _DIRECT_FROM_BYTES or not self._system.is_direct:
            return scratch[:0]
        with self._system.opened(self._path(name), os.O_RDONLY) as descriptor:
            is_cached = self._system.is_cached(descriptor, offset, size_bytes)
            return scratch[: self._system.read(descriptor, offset, scratch[:size_bytes]) if is_cached else 0]

    def _read_direct(self, path: str, offset: int, size_bytes: int, scratch: Bytes) -> Bytes | None:
        lead = offset % ALIGNMENT_BYTES
        span = -(-(lead + size_bytes) // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        descriptor = self._system.open_direct(path, os.O_RDONLY) if span <= len(scratch) else None
        if descriptor is None:
            return None
        try:
            count = self._system.read(descriptor, offset - lead, scratch[:span])
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT):
                raise
            return None
        finally:
            self._system.close(descriptor)
        return scratch[lead : lead + size_bytes] if count >= lead + size_bytes else None

    def create(self, name: str, size_bytes: int, spare: Spare | None = None) -> Writer:
        """A new file, over that spare or any other if there is one."""
        check_cancelled()
        path = self._path(name)
        if (spares := self.spares) is not None and size_bytes >= spares.least_bytes:
            spares.written[name] = size_bytes
            spare = spare or spares.take(size_bytes)
        if spare is not None:
            self._make(os.path.dirname(path))
            with suppress(FileNotFoundError):  # it has been swept away
                return Writer(self._system, path, size_bytes, spare)
        try:
            return Writer(self._system, path, size_bytes)
        except FileNotFoundError:
            self._make(os.path.dirname(path))
            return Writer(self._system, path, size_bytes)

    def store(self, name: str, size_bytes: int, chunks: Iterable[Bytes], *, may_be_less: bool = False) -> None:
        with self.create(name, 0 if may_be_less else size_bytes) as writer:
            offset = 0
            for chunk in chunks:
                writer.write(offset, chunk)
                offset += len(chunk)
            writer.finish()
        self.sync(os.path.dirname(name))

    def put(self, name: str, data: bytes) -> None:
        try:
            super().put(name, data)
        except OSError as error:
            if not (is_full(error) and self.free_reserve()):
                raise
            super().put(name, data)

    def delete(self, name: str) -> None:
        check_cancelled(deleting=name)
        with suppress(FileNotFoundError):
            if not name.endswith("/"):
                self._system.unlink(self._path(name))
                return
            try:
                self._system.remove_folder(self._path(name))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def sync(self, folder: str) -> None:
        # The folder may be new, or made by a rank that has not synced it yet: go up to the run.
        path = self._path(folder)
        self._system.sync_folder(path)
        while path != self.location:
            path = os.path.dirname(path)
            self._system.sync_folder(path)
        while not self._is_anchored and path != os.path.dirname(path):
            path = os.path.dirname(path)
            with suppress(PermissionError):  # a parent that we may not read is not one that we made
                self._system.sync_folder(path)
        self._is_anchored = True

    def touch(self, name: str) -> None:
        """Create an empty file, with no promise that it lasts."""
        self._make(os.path.dirname(self._path(name)))
        self._system.close(self._system.open(self._path(name), os.O_WRONLY | os.O_CREAT))

    def append(self, name: str, data: bytes, limit_bytes: float, *, syncs: bool = False) -> bool:
        """Add to a log, which only lasts if it `syncs`. Past `limit_bytes` it becomes `name.1`: then True."""
        path = self._path(name)
        with self._system.opened(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW) as descriptor:
            size_bytes, done = self._system.size(descriptor), 0
            while done < len(data) and (
                count := self._system.write(descriptor, size_bytes + done, np.frombuffer(data[done:], np.uint8))
            ):
                done += count
            if syncs:
                self._system.sync_file(descriptor)
        if size_bytes > limit_bytes:
            self._system.rename(path, f"{path}.1")
        return size_bytes > limit_bytes

    def try_lock(self, name: str, holder: str) -> bool | None:
        """Try to lock the folder until `unlock` or death. None: this file system has no locks."""
        self._make(self.location)
        self.lock = Lock(self._system, self._path(name))
        if (taken := self.lock.take(holder)) is False:
            self.unlock()
        return taken

    def heartbeat(self, name: str) -> object:
        """Something that keeps changing while the holder of that lock lives."""
        return self._system.heartbeat(self._path(name))

    def free_reserve(self) -> bool:
        """Give up the spare files, or else the space that the lock has set aside. False if there is none."""
        return (self.spares is not None and self.spares.clear()) or (self.lock is not None and self.lock.free_reserve())

    def unlock(self) -> None:
        if self.spares is not None:
            self.spares.clear()
            self.spares = None
        if self.lock is not None:
            self.lock.release()
            self.lock = None

    def move(self, target: str) -> None:
        """Give the whole folder, or a file in its place, another name durably."""
        self._system.rename(self.location, target)
        self._system.sync_folder(os.path.dirname(target))
