"""The copy that lets training go on while a save is written."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from relume._engine.machine import Machine
from relume._format.container import BLOCK_BYTES
from relume._state.memory import SMALL_BYTES, Memory
from relume._state.snapshot import Snapshot
from relume._storage import Bytes
from relume.errors import SaveError

_T = TypeVar("_T")
_LATE_FROM_BYTES = 16 << 10
_COPY_BYTES = 8 * BLOCK_BYTES  # large enough for memcpy to bypass the cache
Copy = tuple[Memory, Bytes]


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


def finish_device_work(memories: Iterable[Memory]) -> None:
    if "relume._state.torch.devices" in sys.modules:
        sys.modules["relume._state.torch.devices"].finish_work(memories)


class Overlap:
    """The part of a snapshot that is copied while the next forward and backward pass run."""

    def __init__(self, copy: Callable[[], None], tensors: dict[str, Any]) -> None:
        from relume._state.torch.gradients import version_of

        self._copy: Callable[[], None] | None = copy
        self._version_of = version_of
        self._versions = [(key, tensor, version_of(tensor)) for key, tensor in tensors.items()]
        self._changed: str | None = None
        self._copied = threading.Event()
        self._checking = threading.Lock()

    def copy(self) -> None:
        try:
            if self._copy is not None:
                self._copy()
        finally:
            self.release()

    def release(self) -> None:
        self._copy = None
        self._copied.set()

    def hold(self) -> None:
        """Wait until the tensors may change. They must not have done so until now."""
        self._copied.wait()
        with self._checking:
            versions, self._versions = self._versions, []
            changed = (key for key, tensor, version in versions if self._version_of(tensor) != version)
            self._changed = self._changed or next(changed, None)

    def confirm(self) -> None:
        self.hold()
        if self._changed:
            raise SaveError(
                f"{self._changed} was changed outside an optimizer's step while it was being saved. "
                "overlap=True promises that this does not happen: turn it off."
            )


class Stage:
    """One buffer, reused by every save, in which each file lies as it will on the disk."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._buffer: Bytes = np.empty(0, np.uint8)
        self._pinning: Any = None
        self._overlap: Overlap | None = None
        self._hook: Any = None

    def abandon(self) -> None:
        if self._overlap is not None:
            self._overlap.release()

    def hold(self) -> None:
        """Wait until the live tensors of the last `fill` may change."""
        overlap, self._overlap = self._overlap, None
        if overlap is not None:
            overlap.hold()

    def release(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
        if self._pinning is not None:
            self._pinning.release()
        self._buffer, self._pinning = np.empty(0, np.uint8), None

    def fill(self, snapshot: Snapshot, overlap: bool) -> Overlap | None:
        """Point `snapshot` at a copy of its arrays. With `overlap`, the steady ones are copied later."""
        files = snapshot.files()
        sizes = [sum(memory.size_bytes for _, _, memory in pieces) for pieces in files.values()]
        needed_bytes = sum(sizes) + 4096 * len(sizes)
        if not needed_bytes <= len(self._buffer) <= 4 * needed_bytes:
            self.release()
            self._buffer = self._machine.buffer(needed_bytes + min(needed_bytes // 16, 8 << 20))
        buffer = self._buffer
        for array in snapshot.arrays:
            array.blocks = []
        now: list[Copy] = []
        later: list[Copy] = []
        steady = {}
        position = 0
        for pieces in files.values():
            position += -position % 4096
            for array, offset, memory in pieces:
                flat = buffer[position : position + memory.size_bytes]
                staged = Memory(memory.shape, memory.item_bytes, flat)
                staged.origin = buffer, position
                array.blocks.append((offset, staged))
                position += memory.size_bytes
                if overlap and array.steady is not None and memory.size_bytes >= _LATE_FROM_BYTES:
                    later.append((memory, flat))
                    steady[array.key] = array.steady
                else:
                    now.append((memory, flat))
        self._start(now)()
        self._overlap = Overlap(self._start(later), steady) if later else None
        if later and self._hook is None:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            self._hook = register_optimizer_step_pre_hook(lambda *arguments: self.hold())
        return self._overlap

    def _start(self, copies: Sequence[Copy]) -> Callable[[], None]:
        """Queue the device's copies. The result makes the host's, and waits for both."""
        waits = []
        if any(memory.flat is None for memory, _ in copies) and "relume._state.torch.devices" in sys.modules:
            from relume._state.torch.devices import Pinning

            if pinned := [copy for copy in copies if Pinning.takes(copy[0])]:
                self._pinning = self._pinning or Pinning(self._buffer)
                waits.append(self._pinning.start(pinned))
                copies = [copy for copy in copies if not Pinning.takes(copy[0])]
            finish_device_work(memory for memory, _ in copies)

        def finish() -> None:
            parts = []
            for memory, out in copies:
                if memory.size_bytes <= BLOCK_BYTES:
                    parts.append((memory.size_bytes, (memory, 0, out)))
                    continue
                step = _COPY_BYTES if memory.flat is not None else BLOCK_BYTES
                parts += [(step, (memory, start, out[start : start + step])) for start in range(0, len(out), step)]
            # Threads only take turns at the interpreter over small copies.
            _copy_all([part for size_bytes, part in parts if size_bytes < SMALL_BYTES])
            self._machine.map(_copy_all, batched((part for part in parts if part[0] >= SMALL_BYTES), BLOCK_BYTES))
            for wait in waits:
                wait()

        return finish


def _copy_all(parts: list[tuple[Memory, int, Bytes]]) -> None:
    for memory, start, out in parts:
        memory.read(start, out)
