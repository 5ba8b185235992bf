"""A snapshot between the call that staged it and the thread that writes it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from relume._engine.pinning import PinnedBlocks
from relume._engine.save.plan import Planner, SavePlan
from relume._engine.tasks import POLL_S, Task, Threads
from relume._plan.boxes import Box, Extent, flat_range
from relume._state.memory import Device, Memory
from relume._storage import Bytes, Spare
from relume.errors import SaveError

_ANSWER_S = 60.0


class Region:
    """The host memory that stands for one file's pieces, from `start` bytes on."""

    def __init__(self) -> None:
        self.buffer: Bytes = np.empty(0, np.uint8)
        self.start = 0


class Staged(Memory):
    """A piece in its region. It stays the same from save to save, while the region's buffer may change."""

    __slots__ = ("position", "region")

    def __init__(self, shape: Extent, item_bytes: int, size_bytes: int, region: Region, position: int) -> None:
        self.shape, self.item_bytes, self.size_bytes = shape, item_bytes, size_bytes
        self.region, self.position = region, position

    @property
    def flat(self) -> Bytes:
        start = self.position - self.region.start
        return self.region.buffer[start : start + self.size_bytes]

    @property
    def live_bytes(self) -> int:
        return 0

    def part(self, box: Box) -> Memory:
        """Whole rows, as ranks share them out."""
        first, last = (at * self.item_bytes for at in flat_range(box, ([0] * len(self.shape), self.shape)))
        return Staged(box[1], self.item_bytes, last - first, self.region, self.position + first)


class PartlyStaged(Memory):
    """A piece of which only the end has found room."""

    __slots__ = ("_end", "_live")

    def __init__(self, live: Memory, end: Bytes) -> None:
        super().__init__(live.shape, live.item_bytes, None)
        self._live, self._end = live, end

    @property
    def live_bytes(self) -> int:
        return self.size_bytes - len(self._end)

    def part(self, box: Box) -> Memory:
        return self if tuple(box[1]) == tuple(self.shape) else self._live.part(box)

    def read(self, start: int, out: Bytes) -> None:
        cut = min(max(self.live_bytes - start, 0), len(out))
        if cut:
            self._live.read(start, out[:cut])
        first = start + cut - self.live_bytes
        out[cut:] = self._end[first : first + len(out) - cut]


class PendingCopy:
    """A part of a snapshot that is still to be read when the call that began the save has staged the rest."""

    def copy(self) -> None:
        """On the writer's thread, before it reads anything."""

    def confirm(self) -> None:
        """Before the commit: raise unless all that was read is as it was at the call."""

    def release(self) -> None:
        """Let the job go on, however the save has ended."""


@dataclass
class FailedCopy(PendingCopy):
    """A copy that could not be begun."""

    error: Exception

    def copy(self) -> None:
        raise self.error


class Gate(PendingCopy):
    """A pending copy that keeps the job in its call while the writer reads live memory. Any line may be interrupted."""

    def __init__(self, threads: Threads) -> None:
        self._is_open = False
        self._answers: list[bool] = []
        """The first tells whether the job did stay until then."""
        self._to_job, self._to_save = threads.bell(), threads.bell()

    def release(self) -> None:
        self._is_open = True
        self._to_job.ring()

    def wait(self, saving: Task) -> None:
        while not self._is_open and not saving.is_done:
            if not self._to_job.wait(POLL_S):
                saving.wait(0)

    def answer(self, has_stayed: bool) -> None:
        self._answers.append(has_stayed)
        self._to_save.ring()

    @property
    def was_left(self) -> bool:
        """Whether an interrupt has taken the job out of its call too soon."""
        return self._answers[:1] == [False]

    def confirm(self) -> None:
        if not self._answers:
            self._to_save.wait(_ANSWER_S)
        if self._answers[:1] != [True]:
            raise SaveError(
                "the save was interrupted while it read the arrays that staging= has no room for. Save again."
            )


@dataclass
class Handover(PendingCopy):
    """What a save's call leaves to its writer, with all pending copies as one. A blocking save has none."""

    planner: Planner
    blocks: PinnedBlocks
    plan: SavePlan | None = None
    """The one that the pieces were staged by."""
    spares: dict[str, Spare] = field(default_factory=dict)
    """By label, the files that hold their pieces already. The writer takes out those that it uses."""
    is_background: bool = False
    written: set[str] = field(default_factory=set)
    """The labels of the files that the writer made anew, and as they were staged."""
    pending: Sequence[PendingCopy] = ()
    gate: Gate | None = None
    """The one of those that keeps the job in its call."""
    is_inline: bool = False
    """Whether the job's thread is to write it: it would only wait, and a new thread takes address space too."""

    def copy(self) -> None:
        for each in self.pending:
            each.copy()

    def confirm(self) -> None:
        for each in self.pending:
            each.confirm()

    def release(self) -> None:
        for each in self.pending:
            each.release()

    def pinning(self, devices: Collection[Device]) -> AbstractContextManager[None]:
        """For as long as the writer reads from those devices."""
        return self.blocks.pinning(devices, is_thread_passing=self.is_background)
