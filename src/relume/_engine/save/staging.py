"""The copy that lets training go on while a save is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from relume._engine.options import Options
from relume._engine.pinning import PinnedBlocks
from relume._engine.runtime import Runtime
from relume._engine.save.copies import DeviceStaging, start_copies
from relume._engine.save.host_memory import HostMemory
from relume._engine.save.overlap import Overlaps
from relume._engine.save.plan import FilePlan, Planner, SavePlan
from relume._engine.save.staged import FailedCopy, Gate, Handover, PartlyStaged, Region, Staged
from relume._format.sizes import sizes
from relume._state.memory import Copy, Memory, devices_of, finish_device_work, gather
from relume._state.snapshot import Block, Snapshot
from relume._state.steady import Steady, holds
from relume._state.tracked import estimate


class _Layout:
    """A plan's regions, and where each piece lies in them."""

    def __init__(self, plan: SavePlan) -> None:
        self.plan = plan
        self.regions = {label: Region() for label in plan.files}
        targets: dict[int, Staged] = {}
        for label, file in plan.files.items():
            region = self.regions[label]
            for number, spec, size_bytes, start in zip(file.numbers, file.specs, file.sizes, file.starts, strict=True):
                targets[number] = Staged(spec[6], spec[7], size_bytes, region, start)
        self.targets = [targets[number] for number in range(len(targets))]
        self.pieces: list[list[tuple[list[int], Memory]]] = [
            [(spec[5], target)] for spec, target in zip(plan.specs, self.targets, strict=True)
        ]
        """What each piece becomes in its array, once it is staged."""


class Staging:
    """Copies a snapshot out of the job's memory. Each file's pieces come to lie as they will on the disk."""

    def __init__(self, runtime: Runtime, options: Options, rank: int) -> None:
        self._runtime, self._options = runtime, options
        self._planner = Planner(rank, options.archive_deltas)
        self._host = HostMemory(runtime, options.folder, options.staging_bytes)
        self._device = DeviceStaging(options.device_staging_bytes)
        self._overlaps = Overlaps()
        self._blocks = PinnedBlocks(runtime)
        self._layout: _Layout | None = None
        self._has_trained = False
        """Until the job has taken a step, its devices' memory only looks spare."""

    def prepare(self, objects: Mapping[str, Any]) -> None:
        """After a step: get ready for a first background save."""
        self._has_trained = True
        if self._layout is None:
            size_bytes, devices = estimate(objects)
            self._host.prepare(size_bytes, set(devices))

    def on_step(self) -> None:
        """On the job's thread, between two steps."""
        self._host.pin_prepared()

    def hold(self) -> None:
        """Wait until the live tensors of the last `fill` may change."""
        if (last := self._overlaps.last) is not None:
            last.hold()

    def abandon(self) -> None:
        """Let go of all that the last `fill` left. Its save has ended or will not run, and no worker is reading."""
        self._overlaps.abandon()
        self._device.free()
        for region in self._layout.regions.values() if self._layout else ():
            region.buffer = np.empty(0, np.uint8)

    def release(self) -> None:
        """Free all memory."""
        self.abandon()
        holds.discard(self.hold)
        self._host.release()
        self._blocks.close()
        self._overlaps.last = self._layout = None

    def bypass(self, snapshot: Snapshot) -> Handover:
        """For a blocking save, which reads live memory."""
        finish_device_work(memory for array in snapshot.arrays for _, memory in array.blocks)
        self._host.give_back(self._host.spares)
        return Handover(self._planner, self._blocks)

    def failed(self, error: Exception) -> Handover:
        """For a rank that could not stage. It goes the way of the others, up to where they hear of that."""
        return Handover(self._planner, self._blocks, pending=[FailedCopy(error)])

    def fill(self, snapshot: Snapshot) -> Handover:
        """Point `snapshot` at a copy of its arrays, as far as there is room. The writer makes some of the copies."""
        self.abandon()
        self._overlaps.last = None
        pieces = snapshot.pieces()
        live = [memory for _, _, memory in pieces]
        # That includes the copies of an interrupted fill, which would land on top of this one's.
        finish_device_work(live)
        plan, devices = self._planner.plan(pieces), devices_of(live)
        if (layout := self._layout) is None or layout.plan is not plan:
            layout = self._layout = _Layout(plan)
        self._host.lay_out(plan, layout.regions, devices)
        is_spare = devices and self._options.device_staging_bytes and self._has_trained
        on_device = self._device.fill(plan, live, layout.regions) if is_spare else {}
        self._has_trained = True
        unstaged: dict[int, Memory] = {}
        now: list[Copy] = []
        later: list[tuple[str, Steady, Copy]] = []
        for label, file in plan.files.items():
            region = layout.regions[label]
            others = file.numbers if devices or region.start else _copy_small(file, live, region)
            for number in others:
                memory, target = live[number], layout.targets[number]
                if target.position < region.start:
                    unstaged[number] = on_device.get(number) or _copy_end(memory, target)
                elif number in on_device:
                    continue
                elif self._options.overlap and (steady := self._overlaps.trusted(pieces[number][0], memory)):
                    later.append((pieces[number][0].key, steady, (memory, target.flat)))
                else:
                    now.append((memory, target.flat))
        _point_at(snapshot, pieces, layout, unstaged)
        start_copies(self._runtime, now)()
        if later:
            holds.add(self.hold)
        self._overlaps.start(later, self._host.overlap_room, self._runtime)
        handover = Handover(self._planner, self._blocks, plan, self._host.spares, is_background=True)
        if any(each.live_bytes for each in unstaged.values()):
            handover.gate, handover.is_inline = Gate(self._runtime), self._host.is_refused
        handover.pending = [each for each in (self._overlaps.last, self._device, handover.gate) if each]
        return handover

    def conclude(self, handover: Handover) -> None:
        """On the thread of a save that has committed and rotated."""
        self.abandon()
        if handover.plan is not None:
            self._host.prepare_next(handover.plan, handover.written)


def _point_at(snapshot: Snapshot, pieces: list[Block], layout: _Layout, unstaged: dict[int, Memory]) -> None:
    """Replace the arrays' memory. It makes no object for most, since each would cost the garbage collector time."""
    staged = layout.pieces.copy()
    for number, memory in unstaged.items():
        staged[number] = [(pieces[number][1], memory)]
    none: list[Any] = []
    for array in snapshot.arrays:
        array.blocks = none
    for (array, _, _), piece in zip(pieces, staged, strict=True):
        array.blocks = array.blocks + piece if array.blocks else piece


def _copy_small(file: FilePlan, live: list[Memory], region: Region) -> list[int]:
    """Copy the small pieces of a file in one go, and return the numbers of the others."""
    numbers, starts, others = file.by_size
    gather(map(live.__getitem__, numbers), starts, region.buffer)
    return others


def _copy_end(memory: Memory, target: Staged) -> Memory:
    """A piece that begins before its region does."""
    region = target.region
    if (end_bytes := target.position + target.size_bytes - region.start) <= 0:
        return memory
    for done in range(0, end_bytes, sizes.block_bytes):  # a strided tensor passes through a temporary of that size
        memory.read(memory.size_bytes - end_bytes + done, region.buffer[:end_bytes][done : done + sizes.block_bytes])
    return PartlyStaged(memory, region.buffer[:end_bytes])
