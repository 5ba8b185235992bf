"""Copying many arrays to the host: on a device's own stream where it can, and else in threads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from relume._engine.runtime import Runtime
from relume._format.sizes import sizes
from relume._state.memory import SMALL_BYTES, Copy, Device, Memory
from relume._storage import Bytes

_T = TypeVar("_T")
_COPY_BYTES = 32 << 20  # large enough for memcpy to bypass the cache
_PACED_BYTES = 32 << 20  # a copy of the job's own waits for at most this much, which is under a millisecond


def batched(items: Iterable[tuple[int, _T]], size_bytes: int) -> list[list[_T]]:
    """Items, each given with its size, in lists that are worth handing to a thread."""
    batches: list[list[_T]] = []
    used_bytes = size_bytes
    for item_bytes, item in items:
        if used_bytes >= size_bytes:
            batches.append([])
            used_bytes = 0
        batches[-1].append(item)
        used_bytes += item_bytes
    return batches


def start_copies(runtime: Runtime, copies: Sequence[Copy]) -> Callable[[], None]:
    """Queue the copies that devices make by themselves. The result makes the others, and waits for all."""
    queued: defaultdict[Device, list[Copy]] = defaultdict(list)
    others: list[Copy] = []
    for copy in copies:
        device = copy[0].device
        (queued[device] if device is not None and device.can_queue(copy[0]) else others).append(copy)
    waits = [device.queue_copies(its) for device, its in queued.items()]

    def finish() -> None:
        parts = []
        for memory, out in others:
            if memory.size_bytes <= sizes.block_bytes:
                parts.append((memory.size_bytes, (memory, 0, out)))
                continue
            step = _COPY_BYTES if memory.flat is not None else sizes.block_bytes
            parts += [(step, (memory, start, out[start : start + step])) for start in range(0, len(out), step)]
        # Threads only take turns at the interpreter over small copies.
        _copy_all([part for size_bytes, part in parts if size_bytes < SMALL_BYTES])
        large = batched((part for part in parts if part[0] >= SMALL_BYTES), sizes.block_bytes)
        runtime.map(_copy_all, large, runtime.cores)
        for wait in waits:
            wait()

    return finish


def _copy_all(parts: list[tuple[Memory, int, Bytes]]) -> None:
    for memory, start, out in parts:
        memory.read(start, out)


def copy_paced(device: Device, source: Memory, start: int, out: Bytes) -> None:
    """Copy from a device's flat buffer, a little at a time, so that the job's own copies get their turn."""
    for done in range(0, len(out), _PACED_BYTES):
        part = out[done : done + _PACED_BYTES]
        device.queue_copies([(source.part(([start + done], [len(part)])), part)])()
