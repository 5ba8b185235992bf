"""Snapshots in spare device memory, which take milliseconds and are drained to the host while the job goes on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from relume._engine.save.copies import copy_paced
from relume._engine.save.plan import SavePlan
from relume._engine.save.staged import PendingCopy, Region
from relume._state.memory import Device, DeviceBuffer, Memory

_ALIGNMENT_BYTES = 256


class DeviceStaging(PendingCopy):
    """Each device's spare memory, in which pieces that are neighbours in a file are neighbours too."""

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
            if (low := max(first, region.start)) < end:
                copy_paced(device, source, start + low - first, region.buffer[low - region.start : end - region.start])
        if not self._is_read_later:
            self.free()

    def free(self) -> None:
        """Give the memory back to the job. No save may be reading it."""
        self._drains, self._is_read_later = [], False
        for buffer in filter(None, self._buffers.values()):
            buffer.free()
