"""Where a .ckpt file left off, as a point at which Relume would have saved.

Lightning writes those files from inside its hooks, so their counters stand in the middle of a batch or of an
epoch's end.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.utilities.migration.utils import migrate_checkpoint

_BATCHES = "epoch_loop.batch_progress"


def migrated(imported: Mapping[str, Any]) -> dict[str, Any]:
    """What `relume import` has kept of the file, in the form of this release of Lightning."""
    checkpoint, _ = migrate_checkpoint({"pytorch-lightning_version": "0.0.0", **imported})
    if "loops" not in imported:  # before version 1.5, and Lightning would count batches and logs from 0 again
        loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
        loop[_BATCHES]["total"]["processed"] = loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    return {"callbacks": {}, **checkpoint}


@dataclass(frozen=True)
class Place:
    """A point between two batches."""

    fit_loop: dict[str, Any]
    """The loops' counters there."""
    epoch: int
    batches: int
    """How many of that epoch's are done."""
    was_unfinished: bool
    """Whether the epoch before had yet to end when the file was written."""

    def doubt(self, is_in_fixed_order: bool, has_plateau: bool) -> str | None:
        """What will not be as in the run that wrote the file, beside its random draws."""
        if self.batches:
            order = " The file has no order of samples, so some may come twice in this epoch, and others not at all."
            return (
                f"The imported checkpoint goes on after batch {self.batches} of epoch {self.epoch}, whose logged "
                f"averages and metrics cover only the rest.{'' if is_in_fixed_order else order}"
            )
        if self.was_unfinished and has_plateau:
            return (
                f"The imported checkpoint was written before epoch {self.epoch - 1} had ended, and has no metrics. "
                "As in Lightning's own resume, the scheduler that waits for a plateau misses that epoch."
            )
        return None


def locate(saved: Mapping[str, Any], epoch_length: Callable[[], float], accumulation: int) -> Place:
    """The place to go on from. `saved` are the counters of the fit loop."""
    loop = copy.deepcopy(dict(saved))
    epochs, progress = loop["epoch_progress"]["current"], loop[_BATCHES]
    epoch, batches, total = epochs["completed"], progress["current"]["processed"], progress["total"]["processed"]
    is_open = epochs["started"] > epoch
    if not is_open and (epochs["ready"] > epoch or not epoch):  # the count is still that of the epoch before
        batches = 0
    elif batches and not is_open:  # max_steps may have cut it short, and then it is taken up again
        epoch -= 1
    is_last = progress["is_last_batch"] and batches == progress["current"]["ready"]
    is_over = batches > 0 and (is_last or batches >= epoch_length())
    # The gradients of the batches since the last step are in no file.
    lost = 0 if is_over else batches % accumulation
    if is_open and batches and not lost and epochs["processed"] == epoch and batches == progress["current"]["ready"]:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1  # loggers' count, which goes up after the hooks
    epoch, batches = (epoch + 1, 0) if is_over else (epoch, batches - lost)
    for tracker in loop["epoch_progress"].values():
        tracker.update(ready=epoch + bool(batches), started=epoch + bool(batches), processed=epoch, completed=epoch)
    progress["is_last_batch"] = False
    progress["current"], progress["total"] = (
        dict.fromkeys(progress["current"], each) for each in (batches, total - lost)
    )
    return Place(loop, epoch, batches, is_over and is_open)
