"""The system calls under a `Folder`, one method each, so that a simulated disk can stand in."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from relume._bell import Bell
from relume._storage import pages
from relume._storage.base import Bytes
from relume.errors import _OptionError

_DIRECT = getattr(os, "O_DIRECT", 0)
_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}
_HEARTBEAT_S = 1.0
_locks: set[int] = set()


def _drop_locks_in_child() -> None:
    # A forked loader worker that outlives its rank must not keep the folder locked.
    while _locks:
        with suppress(OSError):
            os.close(_locks.pop())


os.register_at_fork(after_in_child=_drop_locks_in_child)


@functools.cache
def _fallocate() -> Callable[[int, int, int, int], int] | None:
    # Not posix_fallocate: where the file system can't do it, glibc writes every block instead.
    call = getattr(ctypes.CDLL(None), "fallocate64", None)
    if call is not None:
        call.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    return call


def _wants_direct_io() -> bool:
    setting = os.environ.get("RELUME_DIRECT_IO", "")
    word = setting.strip().lower()
    if word not in ("", "1", "true", "yes", "on", "0", "false", "no", "off"):
        raise _OptionError(f"RELUME_DIRECT_IO must be 0 or 1, not {setting!r}")
    return word not in ("0", "false", "no", "off")


class System:
    """The real machine's system calls."""

    reserve_bytes = 64 << 10
    """What a job's lock file sets aside for a full disk."""
    is_direct = True
    """Whether to use O_DIRECT, preallocation, and the pages of old files."""

    def __init__(self) -> None:
        self.is_direct = _wants_direct_io()

    def truncate(self, descriptor: int, size_bytes: int) -> None:
        os.ftruncate(descriptor, size_bytes)

    def rename(self, source: str, target: str) -> None:
        os.rename(source, target)

    def unlink(self, path: str) -> None:
        os.unlink(path)

    def make_folder(self, path: str) -> None:
        os.mkdir(path)

    def remove_folder(self, path: str) -> None:
        os.rmdir(path)

    def touch_folder(self, path: str) -> None:
        os.utime(path)

    def token(self) -> str:
        return os.urandom(4).hex()

    def open(self, path: str, flags: int) -> int:
        # O_NONBLOCK keeps a FIFO in a file's place from hanging us, and means nothing for files.
        return os.open(path, flags | os.O_NONBLOCK, 0o666)

    @contextmanager
    def opened(self, path: str, flags: int) -> Iterator[int]:
        descriptor = self.open(path, flags)
        try:
            yield descriptor
        finally:
            self.close(descriptor)

    def open_direct(self, path: str, flags: int) -> int | None:
        """A descriptor that bypasses the page cache, or None where there is no such thing."""
        try:
            return self.open(path, flags | _DIRECT) if _DIRECT and self.is_direct else None
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                return None
            raise

    def close(self, descriptor: int) -> None:
        _locks.discard(descriptor)
        os.close(descriptor)

    def allocate(self, descriptor: int, size_bytes: int) -> None:
        """A hint. If it fails for lack of space, so will the writes. In RAM it would only hold them up."""
        if self.is_direct and (call := _fallocate()) and not pages.is_in_ram(descriptor):
            call(descriptor, 0, 0, size_bytes)

    def is_in_ram(self, path: str) -> bool:
        return pages.is_in_ram(path)

    def free_bytes(self, path: str) -> int:
        return shutil.disk_usage(path).free

    def is_cached(self, descriptor: int, offset: int, size_bytes: int) -> bool:
        return pages.is_cached(descriptor, offset, size_bytes)

    def map(self, descriptor: int, size_bytes: int) -> Bytes:
        """A file in a RAM folder, made at least that long, as memory."""
        os.posix_fallocate(descriptor, 0, size_bytes)  # a page that found no room later would be a SIGBUS
        return pages.map_file(descriptor, size_bytes)

    def is_sole_user(self, descriptor: int) -> bool:
        """Whether the file has one name, and no process has it open or mapped but through this descriptor."""
        # Whoever opens the file while we hold the lease has a signal sent to us, by default a fatal one.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:
            return False
        try:
            return os.fstat(descriptor).st_nlink == 1
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def read(self, descriptor: int, offset: int, out: Bytes) -> int:
        return os.preadv(descriptor, [out.data], offset)

    def write(self, descriptor: int, offset: int, data: Bytes) -> int:
        return os.pwrite(descriptor, data.data, offset)

    def size(self, descriptor: int) -> int:
        return os.fstat(descriptor).st_size

    def sync_file(self, descriptor: int) -> None:
        if sys.platform == "darwin":  # whose fsync stops at the drive's cache
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)

    def sync_folder(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            self.sync_file(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # some network and FUSE file systems have nothing to sync
                raise
        finally:
            os.close(descriptor)

    def link(self, source: str, target: str) -> None:
        os.link(source, target, follow_symlinks=False)

    def scan(self, path: str) -> dict[str, int | None]:
        """Files with their sizes, and folders with None. Links to folders are not followed."""
        found: dict[str, int | None] = {}
        with os.scandir(path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_dir(follow_symlinks=False):
                        found[entry.name] = None
                    elif entry.is_file():
                        found[entry.name] = entry.stat().st_size
        return found

    def lock(self, descriptor: int) -> bool | None:
        """Try to lock until closed. None: this file system has no locks."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # File systems refuse in many ways, some with codes that have no name.
            return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
        _locks.add(descriptor)
        return True

    def unlock(self, descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def start_heartbeat(self, path: str) -> Callable[[], None]:
        """Keep touching a file. Returns the way to stop."""
        stop = Bell()

        def beat() -> None:
            while not stop.wait(_HEARTBEAT_S):
                with suppress(OSError):
                    os.utime(path, follow_symlinks=False)

        def end() -> None:
            stop.ring()
            if thread.is_alive():
                thread.join(_HEARTBEAT_S)

        thread = threading.Thread(target=beat, name="relume-heartbeat", daemon=True)
        with suppress(RuntimeError):  # the interpreter is ending
            thread.start()
        return end

    def heartbeat(self, path: str) -> object:
        """Something that changes while a process keeps touching that file."""
        with suppress(OSError), open(path, "rb") as file:  # opening makes NFS look at the server
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def lock_scope(self, descriptor: int) -> str:
        """Names this boot and mount. Within them a lock is sure to be seen, even where locks are local to a client."""
        boot = ""
        with suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()}/{boot}/{os.fstat(descriptor).st_dev}"
