"""Copying many arrays to the host: in threads, on a device's own stream, or by way of its spare memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from relume._engine.runtime import Runtime
from relume._engine.save.plan import SavePlan
from relume._engine.save.staged import PendingCopy, Region
from relume._format.sizes import sizes
from relume._state.memory import SMALL_BYTES, Copy, Device, DeviceBuffer, Memory
from relume._storage import Bytes

_T = TypeVar("_T")
_COPY_BYTES = 32 << 20  # large enough for memcpy to bypass the cache
_PACED_BYTES = 32 << 20  # a copy of the job's own waits for at most this much, which is under a millisecond
_ALIGNMENT_BYTES = 256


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


class DeviceStaging(PendingCopy):
    """A snapshot in spare device memory, which takes milliseconds and goes to the host while the job goes on.

    Pieces that are neighbours in a file are neighbours there too.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._buffers: dict[Device, DeviceBuffer | None] = {}
        self._drains: list[tuple[Device, Memory, int, Region, int, int]] = []
        """A device, its buffer and a start there, and a region with the start and the end of what goes to it."""
        self._is_read_later = False

    def fill(self, plan: SavePlan, memories: Sequence[Memory], regions: dict[str, Region]) -> dict[int, Memory]:
        """Copy as many pieces as there is room for, in the files' order. Returns the copies by their numbers."""
        pieces: defaultdict[Device, list[tuple[int, Region, int]]] = defaultdict(list)
        for label, file in plan.files.items():
            for number, position in zip(file.numbers, file.starts, strict=True):
                if (device := memories[number].device) is not None:
                    pieces[device].append((number, regions[label], position))
        copies: dict[int, Memory] = {}
        for device, its in pieces.items():
            if device not in self._buffers:
                self._buffers[device] = device.new_buffer()
            if (buffer := self._buffers[device]) is not None:
                copies |= self._fill(device, buffer, its, memories)
        return copies

    def _fill(
        self, device: Device, buffer: DeviceBuffer, pieces: list[tuple[int, Region, int]], memories: Sequence[Memory]
    ) -> dict[int, Memory]:
        room_bytes = min(self._limit_bytes, buffer.room_bytes())
        numbers, starts = [], []
        runs: list[tuple[int, Region, int, int]] = []
        used_bytes = 0
        for number, region, position in pieces:
            size_bytes = memories[number].size_bytes
            start = used_bytes + (position - used_bytes) % _ALIGNMENT_BYTES
            if start + size_bytes > room_bytes:
                continue
            if runs and runs[-1][1] is region and runs[-1][3] == position:
                runs[-1] = (*runs[-1][:3], position + size_bytes)
            else:
                runs.append((start, region, position, position + size_bytes))
            numbers.append(number)
            starts.append(start)
            used_bytes = start + size_bytes
        if not numbers or (filled := buffer.fill([memories[number] for number in numbers], starts)) is None:
            return {}
        self._drains += [(device, filled[0], *run) for run in runs]
        self._is_read_later |= any(first < region.start for _, region, first, _ in runs)
        return dict(zip(numbers, filled[1], strict=True))

    def copy(self) -> None:
        """Copy to the host all that has room there. The writer reads the rest from where it is."""
        for device, source, start, region, first, end in self._drains:
            # A little at a time, so that the job's own copies get their turn.
            for low in range(max(first, region.start), end, _PACED_BYTES):
                out = region.buffer[low - region.start : min(low + _PACED_BYTES, end) - region.start]
                device.queue_copies([(source.part(([start + low - first], [len(out)])), out)])()
        if not self._is_read_later:
            self.free()

    def free(self) -> None:
        """Give the memory back to the job. No save may be reading it."""
        self._drains, self._is_read_later = [], False
        for buffer in filter(None, self._buffers.values()):
            buffer.free()
