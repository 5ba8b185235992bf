"""What Linux can tell and do about pages of memory, where Python has no call for it."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
import resource
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from relume._storage.base import Bytes

_TMPFS = 0x01021994
_LOCAL = {_TMPFS, 0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x794C7630}
"""The numbers of tmpfs, ext4, XFS, Btrfs, ZFS, F2FS and overlayfs."""
_FAILED = ctypes.c_void_p(-1).value
# For each version of control groups: its root, its files of the limit and the use, and the line of what can be dropped.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "(?:in)?active_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
}


@functools.cache
def _libc() -> Any:
    libc, address, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype = address
    libc.mmap.argtypes = [address, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = [address, size]
    libc.madvise.argtypes = [address, size, ctypes.c_int]
    libc.mincore.argtypes = [address, size, address]
    return libc


def _file_system(file: str | int) -> int | None:
    if sys.platform != "linux":
        return None
    facts = (ctypes.c_long * 32)()
    status = _libc().fstatfs(file, facts) if isinstance(file, int) else _libc().statfs(os.fsencode(file), facts)
    return None if status else facts[0]


def is_in_ram(file: str | int) -> bool:
    """Whether a path or an open file lies on tmpfs."""
    return _file_system(file) == _TMPFS


def is_local(path: str) -> bool:
    """Whether a folder is known to lie on this machine, where an open file outlives its deletion."""
    return _file_system(path) in _LOCAL


def _map(descriptor: int, offset: int, size_bytes: int, protection: int) -> int:
    address: int = _libc().mmap(None, size_bytes, protection, mmap.MAP_SHARED, descriptor, offset)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _unmap(address: int, size_bytes: int, owner: int) -> None:
    if os.getpid() == owner:
        _libc().munmap(address, size_bytes)


class _Mapping:
    """A mapped file with no descriptor. Python's `mmap` keeps one, and so forked workers would keep its pages."""

    def __init__(self, descriptor: int, size_bytes: int) -> None:
        address = _map(descriptor, 0, size_bytes, mmap.PROT_READ | mmap.PROT_WRITE)
        weakref.finalize(self, _unmap, address, size_bytes, os.getpid()).atexit = False
        _libc().madvise(address, size_bytes, mmap.MADV_DONTFORK)
        self.__array_interface__ = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 3}


def map_file(descriptor: int, size_bytes: int) -> Bytes:
    """The start of a file as writable memory, with its pages mapped already. It is unmapped with its last view."""
    data = np.asarray(_Mapping(descriptor, size_bytes))
    data[:: 16 * mmap.PAGESIZE].sum()  # a fault on reading maps its neighbours too, and one on writing does not
    return data


def is_cached(descriptor: int, offset: int, size_bytes: int) -> bool:
    """Whether all of a range of a file is in the page cache. The offset must be that of a page."""
    pages = np.zeros(-(-size_bytes // mmap.PAGESIZE), np.uint8)
    with suppress(OSError):
        address = _map(descriptor, offset, size_bytes, mmap.PROT_READ)
        _libc().mincore(address, size_bytes, pages.ctypes.data)
        _libc().munmap(address, size_bytes)
    return bool((pages & 1).all())


def _numbers(path: Path, label: str) -> list[int]:
    return [int(each) for each in re.findall(rf"(?m)^{label}:?[ \t]+([0-9]+)", path.read_text())]


def free_memory_bytes(root: Path = Path("/")) -> int:
    """What this process could take before the machine or one of its control groups runs out; huge if unknown."""
    found = [sys.maxsize]
    with suppress(OSError):
        found += [kib << 10 for kib in _numbers(root / "proc/meminfo", "MemAvailable")]
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in _CGROUPS:
                continue
            top, limit, used, cache = _CGROUPS[controllers]
            own = Path(path.lstrip("/"))
            for group in (root / top / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # it is not there, or its limit is "max"
                    left_bytes = int((group / limit).read_text()) - int((group / used).read_text())
                    found.append(left_bytes + sum(_numbers(group / "memory.stat", cache)))
    return min(found)


def spare_address_bytes(held_bytes: int) -> int:
    """What `ulimit -v` and `-d` leave beyond the most that this process has had, not counting `held_bytes`."""
    found = [sys.maxsize]
    for kind, label in ((resource.RLIMIT_AS, "VmPeak"), (resource.RLIMIT_DATA, "VmData")):
        if (limit_bytes := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with suppress(OSError):
                used = _numbers(Path("/proc/self/status"), label)
                found += [max(limit_bytes - (kib << 10) + held_bytes, 0) for kib in used]
    return min(found)
