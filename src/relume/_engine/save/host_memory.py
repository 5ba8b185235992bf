"""The host memory of background saves: one reused buffer, and in a RAM folder the next files themselves."""

from __future__ import annotations

from collections.abc import Collection
from typing import cast

import numpy as np

from relume._engine import events
from relume._engine.pinning import pin
from relume._engine.runtime import Runtime
from relume._engine.save.overlap import ROOM_BYTES
from relume._engine.save.plan import FilePlan, SavePlan
from relume._engine.save.staged import Region
from relume._engine.tasks import Task
from relume._format.sizes import sizes
from relume._state.memory import Device
from relume._storage import Bytes, Folder, Spare
from relume._storage.pages import spare_address_bytes

_TOUCH_BYTES = 32 << 20


class HostMemory:
    """The host memory that saves are staged in, within the limit and within what the machine has left."""

    def __init__(self, runtime: Runtime, folder: Folder, limit_bytes: int | None) -> None:
        self.spares: dict[str, Spare] = {}
        """By label, the mapped files that the next save can be staged in."""
        self._runtime, self._folder, self._limit_bytes = runtime, folder, limit_bytes
        self._is_limit_given = limit_bytes is not None
        self._buffer: Bytes = np.empty(0, np.uint8)
        self._devices: set[Device] = set()
        """Those that may have pinned the buffer, or be copying into it."""
        self._preparing: Task | None = None
        self._to_pin: Collection[Device] = ()
        """The devices that the buffer is being prepared for."""
        self._is_wanted = True
        self._has_warned = False

    @property
    def overlap_room(self) -> Bytes:
        return self._buffer[-ROOM_BYTES:]

    @property
    def is_refused(self) -> bool:
        """Whether the machine has no room for any of it."""
        return self._has_warned and self._limit_bytes == 0

    def _allowed_bytes(self, size_bytes: int) -> int:
        """How much of a save to stage. Being told, and a longer stall, are better than being killed."""
        wanted_bytes = size_bytes if self._limit_bytes is None else min(size_bytes, self._limit_bytes)
        held_bytes = len(self._buffer) + sum(len(cast(Bytes, each.memory)) for each in self.spares.values())
        if wanted_bytes <= held_bytes:
            return wanted_bytes
        text = events.size_text
        # Under `ulimit -v` it is the job's next allocation that fails, and its largest may be yet to come.
        spare_bytes = spare_address_bytes(held_bytes)
        if wanted_bytes > spare_bytes * (0.9 if self._is_limit_given else 0.125):
            self._bound(
                0,
                f"a background save would take {text(wanted_bytes)} of memory on this rank, but ulimit leaves it only "
                f"{text(spare_bytes)} to spare. So saves will block. Set staging= to choose the amount, or raise the "
                "limit.",
            )
            return 0
        free_bytes = self._runtime.free_memory_bytes() + held_bytes
        file_bytes = size_bytes if self._folder.spares is not None else 0
        if wanted_bytes + file_bytes <= 0.9 * free_bytes:
            return wanted_bytes
        limit_bytes = min(wanted_bytes, max(free_bytes - file_bytes, 0) // 2)
        in_ram = f", and its files another {text(file_bytes)}, since the folder is in RAM" if file_bytes else ""
        way_out = "Use a folder on a disk" if file_bytes > free_bytes else "Set staging= to choose the amount"
        self._bound(
            limit_bytes,
            f"a background save would take {text(wanted_bytes)} of memory on this rank{in_ram}, but its share of "
            f"what is free is {text(free_bytes)}. So saves will copy only {text(limit_bytes)}, and block "
            f"until the rest is written. {way_out}, or give the job more memory.",
        )
        return limit_bytes

    def _bound(self, limit_bytes: int, why: str) -> None:
        self._limit_bytes = limit_bytes
        if not self._has_warned:
            self._has_warned = True
            events.warn(why)

    def _resize(self, size_bytes: int, file_count: int) -> bool:
        """Returns whether the buffer is a new one. If the system refuses it, it is empty, and the limit is 0."""
        needed_bytes = size_bytes + sizes.page_bytes * file_count + ROOM_BYTES
        most_bytes = 4 * needed_bytes if self._limit_bytes is None else self._limit_bytes + (16 << 20)
        if needed_bytes <= len(self._buffer) <= min(4 * needed_bytes, most_bytes):
            return False
        self._free_buffer()
        try:
            self._buffer = self._runtime.buffer(needed_bytes + min(needed_bytes // 16, 8 << 20))
        except (OSError, MemoryError) as error:
            self._bound(
                0,
                f"this rank could not get {events.size_text(size_bytes)} of memory for a background save ({error!r}). "
                "So saves will block. Set staging= to a smaller amount, or give the job more memory.",
            )
        return len(self._buffer) > 0

    def _pin(self, devices: Collection[Device]) -> None:
        self._devices.update(devices)
        for device in devices if len(self._buffer) else ():
            pin(self._runtime, device, self._buffer)

    def _touch(self) -> None:
        for start in range(0, len(self._buffer), _TOUCH_BYTES):
            if self._is_wanted:
                self._buffer[start : start + _TOUCH_BYTES : sizes.page_bytes] = 0

    def prepare(self, size_bytes: int, devices: Collection[Device]) -> None:
        """Before a first save: have a thread fault in a buffer of about that size."""
        if (size_bytes := self._allowed_bytes(size_bytes)) <= max(len(self._buffer), sizes.block_bytes):
            return
        self._stop_preparing()
        self._resize(size_bytes, 1)
        self._preparing, self._to_pin = Task(self._runtime, self._touch), devices
        self._preparing.start("relume-prepare")

    def pin_prepared(self) -> None:
        """Pin it once it is ready. Only between two steps is the job sure not to be capturing a graph."""
        if self._to_pin and self._preparing is not None and self._preparing.is_done:
            devices, self._to_pin = self._to_pin, ()
            self._pin(devices)

    def _stop_preparing(self) -> None:
        if self._preparing is not None:
            self._is_wanted = False
            self._preparing.wait()
        self._preparing, self._is_wanted = None, True

    def prepare_next(self, plan: SavePlan, labels: Collection[str]) -> None:
        """After a save: map a spare file for each of `labels` that there is one for, and fit the buffer to the rest."""
        spares = self._folder.spares
        if spares is None or self._devices or plan.size_bytes > self._allowed_bytes(plan.size_bytes):
            return
        self.give_back(self.spares.keys() - labels)
        for label in sorted(labels - self.spares.keys()):
            end = _end_of(plan.files[label])
            if spare := spares.take(end + min(end // 64, 8 << 20), is_mapped=True):
                self.spares[label] = spare
        rest = [file.size_bytes for label, file in plan.files.items() if label not in self.spares]
        if self._resize(sum(rest), len(plan.files)):
            self._touch()

    def give_back(self, labels: Collection[str]) -> None:
        """Unmap those files, and leave them to whatever is written next."""
        for label in list(labels):
            if self._folder.spares is not None:
                self._folder.spares.give_back(self.spares[label])
            del self.spares[label]

    def lay_out(self, plan: SavePlan, regions: dict[str, Region], devices: Collection[Device]) -> None:
        """Give each region its memory. Where there is too little, the ends of the last files get it."""
        self._stop_preparing()
        left_bytes = self._allowed_bytes(plan.size_bytes)
        is_mappable = not devices and left_bytes == plan.size_bytes
        for label, region in regions.items():
            memory = self.spares[label].memory if label in self.spares and is_mappable else None
            if memory is not None and len(memory) >= _end_of(file := plan.files[label]):
                region.start, region.buffer = 0, memory[file.header.size_bytes : _end_of(file)]
                left_bytes -= file.size_bytes
            elif label in self.spares:
                del memory
                self.give_back([label])
        self.give_back(self.spares.keys() - regions.keys())
        self._resize(left_bytes, len(regions))
        left_bytes = min(left_bytes, len(self._buffer))
        self._pin(devices)
        position = 0
        for label in reversed([label for label in regions if label not in self.spares]):
            region, size_bytes = regions[label], plan.files[label].size_bytes
            start = max(size_bytes - left_bytes, 0)
            region.start = min(start + -start % sizes.page_bytes, size_bytes)
            region.buffer = self._buffer[position : position + size_bytes - region.start]
            left_bytes -= len(region.buffer)
            position += len(region.buffer) + -len(region.buffer) % sizes.page_bytes

    def _free_buffer(self) -> None:
        for device in self._devices:
            device.finish_copies()
        for device in self._devices if len(self._buffer) else ():
            device.unpin(self._buffer)
        self._devices = set()
        self._buffer = np.empty(0, np.uint8)

    def release(self) -> None:
        """Free it all. No save may be using it."""
        self._stop_preparing()
        self.give_back(self.spares)
        self._free_buffer()


def _end_of(file: FilePlan) -> int:
    return file.header.size_bytes + file.size_bytes
