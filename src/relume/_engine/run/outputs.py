"""Cutting back the files that a job appends to."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from relume._engine.cluster.topology import Topology
from relume._engine.events import say
from relume._format import names
from relume._format.document import MAX_DOCUMENT_BYTES, FormatError, seal, typed, unseal
from relume._state.appended import Output, output_of
from relume._state.tracked import Tracked
from relume.errors import CheckpointError


class Outputs:
    """One job's cuts. Until a step or a save follows, the job may only be looking, and so can take them back."""

    def __init__(self, topology: Topology) -> None:
        self._topology, self._group = topology, topology.group
        self._cuts: list[tuple[Output, dict[str, Any], str]] = []

    def cut(self, wanted: Sequence[tuple[Output, int]]) -> None:
        """Collective. Ranks that share a file have measured it one after the other, so the greatest length is true."""
        group = self._group
        with group.collective(CheckpointError, "cutting back the files that the job appends to", vote=False):
            if not any(group.all_gather("outputs", bool(wanted))):
                return
            mine = {_identity(output): (output, length) for output, length in wanted}
            everyone = group.all_gather("outputs", {key: length for key, (_, length) in mine.items()})
            for key, (output, _) in mine.items():
                length, rank = max((theirs[key], -rank) for rank, theirs in enumerate(everyone) if key in theirs)
                if -rank == group.rank and (extra := output.length() - length) > 0:
                    side = output.cut(length)
                    if sum(key in theirs for theirs in everyone) == 1:  # or else another rank may have it open
                        output.remove_if_empty()
                    self._cuts.append((output, output.mark(), side))
                    say(f"cut {extra} {output.unit} off {output.name}, and put them in {side}")
            group.all_gather("outputs")
        for output, _ in wanted:
            output.follow()

    def start_afresh(self, objects: Mapping[str, Any]) -> None:
        """Collective. Go back to where the files ended when the run first began, and write that down."""
        group, found = self._group, dict[str, Output]()
        with group.collective(CheckpointError, "noting the files that the job appends to", vote=False):
            found |= {each.name: each for visit in Tracked(objects).found if (each := output_of(visit.value))}
            if not any(group.all_gather("outputs", bool(found))):
                return
            known = {key: each for theirs in group.all_gather("outputs", self._read()) for key, each in theirs.items()}
            marks, wanted = {}, []
            for name, output in found.items():
                mark = known.get(key := f"{group.rank} {name}")
                marks[key] = mark if mark is not None and output.doubt(mark) is None else output.mark()
                wanted.append((output, marks[key]["length"]))
            marks = {key: each for theirs in group.all_gather("outputs", marks) for key, each in theirs.items()}
            for storage in self._topology.managed.values() if marks != known else ():
                storage.put(names.OUTPUTS, seal("outputs", {"marks": marks}))
            group.all_gather("outputs")
        self.cut(wanted)

    def _read(self) -> dict[str, Any]:
        for storage in self._topology.managed.values():
            with suppress(FileNotFoundError, FormatError):
                data = storage.read(names.OUTPUTS, 0, MAX_DOCUMENT_BYTES).tobytes()
                return typed(unseal("outputs", data, names.OUTPUTS).get("marks"), dict, "marks")
        return {}

    def keep_cuts(self) -> None:
        """The job has built on them. Not collective."""
        self._cuts.clear()

    def take_back(self) -> None:
        """Undo each cut that is not to be kept, unless the file has changed since. Not collective."""
        while self._cuts:
            output, mark, side = self._cuts.pop()
            with suppress(OSError):
                if output.mark() == mark:
                    output.put_back(side)
                    say(f"put back what was cut off {output.name}, since no step has followed")


def _identity(output: Output) -> str:
    """Equal for ranks that see one file. On each node's own disk, the same path is another."""
    with suppress(FileNotFoundError):
        return f"{output.name} {os.stat(output.path).st_ino} {output.checksum(min(output.length(), 1 << 16))}"
    return output.name
