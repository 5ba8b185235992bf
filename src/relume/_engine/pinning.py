"""Pinned host memory, which a device reaches ten times as fast as any other."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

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


@contextmanager
def pinned_blocks(runtime: Runtime, devices: Collection[Device]) -> Iterator[None]:
    """Have each thread's block pinned. While one waits for its copy, the others read, hash or write theirs."""
    if (device := next(iter(devices), None)) is None:
        yield
        return
    blocks: dict[int, Bytes] = {}

    def pin_once(block: Bytes) -> None:
        if id(block) not in blocks:
            blocks[id(block)] = block
            pin(runtime, device, block)

    try:
        runtime.on_scratch = pin_once
        yield
    finally:
        runtime.on_scratch = None
        for block in list(blocks.values()):
            device.unpin(block)
