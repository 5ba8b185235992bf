"""Inside the script's processes: the files that they write, which need not lie in the working directory."""

from __future__ import annotations

import ctypes
import gc
import glob
import io
import os
import stat
import threading
from contextlib import suppress
from typing import Any

_FLUSH_S = 2.0
_opened: set[str] = set()


def note_open(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook, for the files that Python opens and closes within a step."""
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        with suppress(TypeError, OSError):  # a descriptor has no path
            _opened.add(os.path.abspath(os.fsdecode(arguments[0])))


def written() -> list[str]:
    """Those that are open for writing, or have been since the last call."""
    paths = [_opened.pop() for _ in range(len(_opened))]
    for link in glob.glob("/proc/self/fd/*"):
        with suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:
                paths.append(os.readlink(link))
    return paths


def streams() -> list[str]:
    """Where the output and the errors go, of this process and of the launchers above it."""
    paths, pid = [], os.getpid()
    with suppress(OSError):
        while pid:
            paths += [os.path.realpath(f"/proc/{pid}/fd/{number}") for number in (1, 2)]
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    return paths


def flush() -> None:
    """Write out the buffers, which a long run fills and a few steps don't."""
    # On a thread, since the program may hold a file's lock, as in Fortran's `print *, COMB_Checkpoint()`.
    thread = threading.Thread(target=_flush_all, daemon=True)
    thread.start()
    thread.join(_FLUSH_S)


def _flush_all() -> None:
    for each in gc.get_objects():
        if issubclass(type(each), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with suppress(Exception):
                each.flush()
    for name in ("fflush", "_gfortran_flush_i4"):
        with suppress(AttributeError):
            getattr(ctypes.CDLL(None), name)(None)
