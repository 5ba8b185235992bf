"""Pinned host memory, which a device reaches ten times as fast as any other."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager

from relume._engine.events import warn
from relume._engine.runtime import Runtime
from relume._state.memory import Device
from relume._storage import Bytes


def pin(runtime: Runtime, device: Device, buffer: Bytes) -> None:
    """Where that fails, say so and stop trying: copies still work, only more slowly."""
    if runtime.may_pin and (failure := device.pin(buffer)):
        is_first, runtime.may_pin = runtime.may_pin, False
        if is_first:
            warn(f"memory could not be pinned, so copies to and from the GPU will be slower: {failure}")


class PinnedBlocks:
    """Pins each thread's buffer of one block. While one waits for its device, the others hash or write."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._blocks: dict[int, tuple[Device, Bytes]] = {}

    @contextmanager
    def pinning(self, devices: Collection[Device], *, is_thread_passing: bool = False) -> Iterator[None]:
        """Pin each block that is used meanwhile. That of a calling thread which is about to end is left out."""
        seen = {threading.get_ident()} if is_thread_passing else set()

        def pin_once(block: Bytes) -> None:
            if threading.get_ident() not in seen:
                seen.add(threading.get_ident())
                device, _ = self._blocks.setdefault(id(block), (next(iter(devices)), block))
                pin(self._runtime, device, block)

        if not devices:
            yield
            return
        try:
            self._runtime.on_scratch = pin_once
            yield
        finally:
            self._runtime.on_scratch = None

    def close(self) -> None:
        """Not beside the job's steps, since unpinning may wait for its kernels."""
        for device, block in list(self._blocks.values()):
            device.unpin(block)
        self._blocks.clear()


@contextmanager
def pinned_blocks(runtime: Runtime, devices: Collection[Device]) -> Iterator[None]:
    """Have each thread's block pinned for a while."""
    with closing(PinnedBlocks(runtime)) as blocks, blocks.pinning(devices):
        yield
