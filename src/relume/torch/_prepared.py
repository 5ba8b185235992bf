"""Relume's loader once it has been given to `Accelerator.prepare`.

Accelerate would build a loader of its own from the parts, and this one's position would never move. So this one says
that it is prepared already, and does the rest itself.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any


class Prepared:
    """What an accelerator knows of a loader, and does to its batches."""

    def __init__(self, accelerator: Any, is_placed: bool | None) -> None:
        is_placed = accelerator.device_placement if is_placed is None else is_placed
        self._device, self._is_non_blocking = accelerator.device if is_placed else None, accelerator.non_blocking
        self._state = accelerator.gradient_state
        self.end_of_dataloader, self.remainder = False, -1

    def batches(self, batches: Iterator[Any], is_spent: Callable[[], bool], remainder: int) -> Iterator[Any]:
        """On the device. An epoch's last batch ends an accumulation."""
        send = sys.modules["accelerate"].utils.send_to_device
        self.end_of_dataloader, self.remainder = False, remainder
        self._state._add_dataloader(self)
        try:
            for batch in batches:
                self.end_of_dataloader = is_spent()
                yield batch if self._device is None else send(batch, self._device, self._is_non_blocking)
        finally:
            self._state._remove_dataloader(self)
