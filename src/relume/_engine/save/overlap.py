"""Copying parameters and optimizer state while the next forward and backward pass run.

A hook holds the optimizer's step until the copy is done. So whatever may change past that hook is copied at once:
parameters that no tracked optimizer steps, all of an optimizer that a CUDA graph may replay or whose hook has not run
since the last save, and a parameter whose version counter has moved between steps.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from relume._bell import Bell
from relume._engine import events
from relume._engine.runtime import Runtime
from relume._engine.save.copies import start_copies
from relume._engine.save.plan import TINY_BYTES
from relume._engine.save.staged import PendingCopy
from relume._state.memory import Copy, Memory
from relume._state.snapshot import Array
from relume._state.steady import Steady, ticks
from relume._storage import Bytes
from relume.errors import SaveError

_SAMPLES, _SAMPLE_BYTES = 16, 256
ROOM_BYTES = 2 * _SAMPLES * _SAMPLE_BYTES
"""What `Overlaps.start` needs for itself."""


class Overlap(PendingCopy):
    """The part of a snapshot that is copied while the next forward and backward pass run.

    It takes no lock, so that an interrupt at any line leaves it usable.
    """

    def __init__(self, copy: Callable[[], str | None], steady: dict[str, Steady]) -> None:
        """`copy` returns the key of an array that it saw change, if any."""
        self.changed: str | None = None
        self._copy: Callable[[], str | None] | None = copy
        self._is_whole = False
        self._wake = Bell()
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
        self._wake.ring()

    def hold(self) -> None:
        """Wait until the tensors may change. They must not have done so until now."""
        while self._copy is not None:
            self._wake.wait(0.05)  # another thread may take the one wake-up
        # Only the first verdict counts: a later one may have seen the step that the first let go.
        self._verdicts.append(next((key for key, each, version in self._versions if each.version() != version), None))
        self._versions = []
        del self._verdicts[1:]

    def confirm(self) -> None:
        self.hold()
        if not self._is_whole:
            raise SaveError("the save was given up before its arrays had been copied. Save again.")
        self.changed = self._verdicts[0] or self.changed
        if self.changed:
            raise SaveError(
                f"{self.changed} was changed outside an optimizer's step while it was being saved. "
                "overlap=True promises that this does not happen: turn it off."
            )


class Overlaps:
    """Decides, save after save, which arrays may be copied late."""

    def __init__(self) -> None:
        self.last: Overlap | None = None
        self._since_tick = 0
        self._distrust: str | None = None
        self._has_warned = False

    def abandon(self) -> None:
        """Give up the late copies of the last save, which will not run or has ended."""
        if (last := self.last) is not None:
            last.release()
            if last.changed:
                self._distrust = f"{last.changed} has changed during a save"

    def trusted(self, array: Array, memory: Memory) -> Steady | None:
        """What vouches for a piece until the next step, if it is worth copying late."""
        if array.steady is None or memory.size_bytes < TINY_BYTES:
            return None
        doubt = self._distrust or array.steady.doubt(self._since_tick)
        if memory.device is not None and not memory.device.is_thread_safe:
            doubt = "its device can't be read beside the job's own work"
        if doubt and not self._has_warned:
            self._has_warned = True
            events.warn(
                f"overlap=True can't cover {array.key}: {doubt}. Such tensors are copied before training goes on."
            )
        return None if doubt else array.steady

    def start(self, later: list[tuple[str, Steady, Copy]], room: Bytes, runtime: Runtime) -> None:
        """Begin a save's late copies. A step with no hook may bump no version, so a few values are read twice."""
        self._since_tick = next(ticks)
        if not later:
            return
        picks = sorted({(len(later) - 1) * at // (_SAMPLES - 1) for at in range(_SAMPLES)})
        samples = {later[at][0]: _sample(later[at][2][0]) for at in picks}
        before, after = (
            [(each, target[: each.size_bytes]) for each, target in zip(samples.values(), targets, strict=False)]
            for targets in room[:ROOM_BYTES].reshape(2, _SAMPLES, _SAMPLE_BYTES)
        )
        start_copies(runtime, before)()
        finish, sample_again = start_copies(runtime, [copy for _, _, copy in later]), start_copies(runtime, after)

        def copy() -> str | None:
            finish()
            sample_again()
            pairs = zip(samples, before, after, strict=True)
            return next((key for key, (_, old), (_, new) in pairs if not np.array_equal(old, new)), None)

        self.last = Overlap(copy, {key: steady for key, steady, _ in later})


def _sample(memory: Memory) -> Memory:
    """The start of its first row."""
    *others, length = memory.shape
    return memory.part(([0] * len(memory.shape), [*[1] * len(others), min(length, _SAMPLE_BYTES // memory.item_bytes)]))
