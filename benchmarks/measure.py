"""Timing, peak memory, the page cache, and the machine's raw limits. Linux only."""

from __future__ import annotations

import functools
import json
import logging
import mmap
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from relume._storage.pages import is_in_ram

BLOCK_BYTES = 4 << 20
MIB = 1 << 20

logging.getLogger("relume").setLevel(logging.WARNING)


class Results:
    """Samples by "state / measure / contender". A section prints them for `__main__` to collect."""

    def __init__(self) -> None:
        self.samples: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, state: str, measure: str, contender: str, value: float) -> None:
        self.samples[f"{state} / {measure} / {contender}"].append(value)

    def median(self, key: str) -> float:
        if key not in self.samples:
            raise KeyError(key)
        return statistics.median(self.samples[key])

    def emit(self) -> None:
        sys.stdout.write(f"\nRESULTS {json.dumps(self.samples)}\n")
        sys.stdout.flush()


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _status_mib(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def seconds_and_mib(action: Callable[[], object]) -> tuple[float, float]:
    """The time that `action` takes, and how far it raises the resident set at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    before_mib = _status_mib("VmRSS")
    return seconds(action), max(_status_mib("VmHWM") - before_mib, 0.0)


def files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]


def sync(path: Path) -> None:
    """What a contender that does not sync by itself still owes."""
    for each in {*files_in(path), path, path.parent}:
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(path: Path) -> None:
    for each in files_in(path):
        with each.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path: Path) -> None:
    """Bring files into the page cache."""
    for each in files_in(path):
        with each.open("rb", buffering=0) as file:
            while file.readinto(_warm_block(0)):
                pass


def _direct(path: Path) -> int:
    return 0 if is_in_ram(str(path.parent)) else os.O_DIRECT


@functools.cache
def _warm_block(thread: int) -> mmap.mmap:
    block = mmap.mmap(-1, BLOCK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    block.madvise(mmap.MADV_HUGEPAGE)
    block.write(os.urandom(4096) * (BLOCK_BYTES // 4096))
    return block


def _in_blocks(size_bytes: int, move: Callable[[mmap.mmap, int], object]) -> None:
    def work(first: int) -> None:
        for offset in range(first * BLOCK_BYTES, size_bytes, 8 * BLOCK_BYTES):
            move(_warm_block(first), offset)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def raw_write(path: Path, size_bytes: int) -> None:
    """Eight threads write one hot block over and over, past any cache, then sync. No state is read or hashed."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | _direct(path))
    os.posix_fallocate(descriptor, 0, size_bytes)

    def write(buffer: mmap.mmap, offset: int) -> None:
        with memoryview(buffer) as view:
            os.pwrite(descriptor, view[: -(-(size_bytes - offset) // 4096) * 4096], offset)

    _in_blocks(size_bytes, write)
    os.close(descriptor)
    sync(path)


def raw_read(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | _direct(path))
    _in_blocks(path.stat().st_size, lambda buffer, offset: os.preadv(descriptor, [buffer], offset))
    os.close(descriptor)
