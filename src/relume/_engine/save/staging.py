"""The copy that lets training go on while a save is written."""

from __future__ import annotations

import queue
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from relume._engine import events
from relume._engine.runtime import Runtime
from relume._format.sizes import sizes
from relume._state.memory import SMALL_BYTES, Copy, Device, Memory, finish_device_work
from relume._state.snapshot import Array, Snapshot
from relume._state.steady import Steady, holds, ticks
from relume._storage import Bytes
from relume.errors import SaveError

_T = TypeVar("_T")
_LATE_FROM_BYTES = 16 << 10
_COPY_BYTES = 32 << 20  # large enough for memcpy to bypass the cache
_SAMPLES, _SAMPLE_BYTES = 16, 256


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


class Overlap:
    """The part of a snapshot that is copied while the next forward and backward pass run.

    It takes no lock, so that an interrupt at any line leaves it usable.
    """

    def __init__(self, copy: Callable[[], str | None], steady: dict[str, Steady]) -> None:
        """`copy` returns the key of an array that it saw change, if any."""
        self.changed: str | None = None
        self._copy: Callable[[], str | None] | None = copy
        self._is_whole = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._versions = [(key, each, each.version()) for key, each in steady.items()]
        self._verdicts: list[str | None] = []

    def copy(self) -> None:
        try:
            if (copy := self._copy) is not None:
                self.changed = copy()
                self._is_whole = self._copy is not None
        finally:
            self.release()

    def release(self) -> None:
        """Stop holding the optimizer. If the copy has not ended, `confirm` will fail."""
        self._copy = None
        self._wake.put(None)

    def hold(self) -> None:
        """Wait until the tensors may change. They must not have done so until now."""
        while self._copy is not None:
            with suppress(queue.Empty):
                self._wake.get(timeout=0.05)  # another thread may take the one wake-up
        # Only the first verdict counts: a later one may have seen the step that the first let go.
        self._verdicts.append(next((key for key, each, version in self._versions if each.version() != version), None))
        self._versions = []
        del self._verdicts[1:]

    def confirm(self) -> None:
        self.hold()
        if not self._is_whole:
            raise SaveError("the save was given up before its arrays had been copied")
        self.changed = self._verdicts[0] or self.changed
        if self.changed:
            raise SaveError(
                f"{self.changed} was changed outside an optimizer's step while it was being saved. "
                "overlap=True promises that this does not happen: turn it off."
            )


class StagingBuffer:
    """One buffer, reused by every save, in which each file lies as it will on the disk."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._buffer: Bytes = np.empty(0, np.uint8)
        self._devices: set[Device] = set()
        """Those that may have pinned the buffer, or be copying into it."""
        self._overlap: Overlap | None = None
        self._fill_tick = 0
        self._distrust: str | None = None
        self._has_warned = False

    def hold(self) -> None:
        """Wait until the live tensors of the last `fill` may change."""
        if (overlap := self._overlap) is not None:
            overlap.hold()

    def abandon(self) -> None:
        """Give up the late copies of the last `fill`, whose save will not run."""
        if (overlap := self._overlap) is not None:
            overlap.release()

    def release(self) -> None:
        """Free the buffer. Its save must have ended."""
        self.abandon()
        holds.discard(self.hold)
        for device in self._devices:
            device.finish_copies()
        for device in self._devices:
            device.unpin(self._buffer)
        self._devices = set()
        self._buffer, self._overlap = np.empty(0, np.uint8), None

    def fill(self, snapshot: Snapshot, overlap: bool) -> Overlap | None:
        """Point `snapshot` at a copy of its arrays. With `overlap`, the steady ones are copied later."""
        self.abandon()
        if self._overlap is not None and self._overlap.changed:
            self._distrust = f"{self._overlap.changed} has changed during a save"
        self._overlap = None
        files = snapshot.files()
        # That includes the copies of an interrupted fill, which would land on top of this one's.
        finish_device_work(memory for pieces in files.values() for _, _, memory in pieces)
        file_sizes = [sum(memory.size_bytes for _, _, memory in pieces) for pieces in files.values()]
        needed_bytes = sum(file_sizes) + 4096 * len(files) + (2 * _SAMPLES * _SAMPLE_BYTES if overlap else 0)
        if not needed_bytes <= len(self._buffer) <= 4 * needed_bytes:
            self.release()
            self._buffer = self._runtime.buffer(needed_bytes + min(needed_bytes // 16, 8 << 20))
        buffer = self._buffer
        for array in snapshot.arrays:
            array.blocks = []
        now: list[Copy] = []
        later: list[tuple[str, Copy]] = []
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
                if overlap and memory.size_bytes >= _LATE_FROM_BYTES and (trusted := self._trusted(array)):
                    later.append((array.key, (memory, flat)))
                    steady[array.key] = trusted
                else:
                    now.append((memory, flat))
        self._fill_tick = next(ticks)
        self._start(now)()
        if later:
            holds.add(self.hold)
            self._overlap = Overlap(self._start_late(later, buffer[position:]), steady)
        return self._overlap

    def _trusted(self, array: Array) -> Steady | None:
        if array.steady is None:
            return None
        doubt = self._distrust or array.steady.doubt(self._fill_tick)
        if doubt and not self._has_warned:
            self._has_warned = True
            events.warn(
                f"overlap=True can't cover {array.key}: {doubt}. Such tensors are copied before training goes on."
            )
        return None if doubt else array.steady

    def _start_late(self, later: list[tuple[str, Copy]], spare: Bytes) -> Callable[[], str | None]:
        """As `_start`. A step with no hook may bump no version either, so a few values are read before and after."""
        picks = sorted({(len(later) - 1) * at // (_SAMPLES - 1) for at in range(_SAMPLES)})
        samples = {later[at][0]: _sample(later[at][1][0]) for at in picks}
        before, after = (
            [(each, slot[: each.size_bytes]) for each, slot in zip(samples.values(), slots, strict=False)]
            for slots in spare[: 2 * _SAMPLES * _SAMPLE_BYTES].reshape(2, _SAMPLES, _SAMPLE_BYTES)
        )
        self._start(before)()
        finish, sample_again = self._start([copy for _, copy in later]), self._start(after)

        def copy() -> str | None:
            finish()
            sample_again()
            pairs = zip(samples, before, after, strict=True)
            return next((key for key, (_, old), (_, new) in pairs if not np.array_equal(old, new)), None)

        return copy

    def _start(self, copies: Sequence[Copy]) -> Callable[[], None]:
        """Queue the copies that devices make by themselves. The result makes the others, and waits for all."""
        queued: defaultdict[Device, list[Copy]] = defaultdict(list)
        others: list[Copy] = []
        for copy in copies:
            device = copy[0].device
            (queued[device] if device is not None and device.can_queue(copy[0]) else others).append(copy)
        self._devices.update(queued)
        waits = [device.queue_copies(its, self._buffer) for device, its in queued.items()]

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
            self._runtime.map(_copy_all, batched((part for part in parts if part[0] >= SMALL_BYTES), sizes.block_bytes))
            for wait in waits:
                wait()

        return finish


def _sample(memory: Memory) -> Memory:
    """The start of its first row."""
    *others, length = memory.shape
    return memory.part(([0] * len(memory.shape), [*[1] * len(others), min(length, _SAMPLE_BYTES // memory.item_bytes)]))


def _copy_all(parts: list[tuple[Memory, int, Bytes]]) -> None:
    for memory, start, out in parts:
        memory.read(start, out)
