"""A guess at what a save will copy, made without running any of the program's code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from relume._state import registry, values
from relume._state.memory import Device
from relume._state.nodes import UnsupportedError


def estimate(objects: Mapping[str, Any]) -> tuple[int, list[Device]]:
    """This rank's bytes, and their devices, the fullest first. What only a `state_dict()` would show is left out."""
    sizes: dict[Hashable, int] = {}
    devices: Counter[Device] = Counter()
    seen: dict[int, Any] = {}
    waiting = [(each, 1) for each in objects.values()]
    while waiting:
        value, holders = waiting.pop()
        if type(value) in values.JSON_TYPES or id(value) in seen:
            continue
        seen[id(value)] = value
        with suppress(UnsupportedError):  # the save will tell
            if (live := registry.describe(value)) is None:
                waiting += registry.handler_of(value).arrays(value)
                continue
            memories = [memory for _, memory in live.blocks]
            sizes[live.identity] = sum(each.size_bytes for each in memories) // (
                len(live.mesh[1]) if live.mesh else holders
            )
            for memory in memories:
                if memory.device is not None:
                    devices[memory.device] += memory.size_bytes
    return sum(sizes.values()), [device for device, _ in devices.most_common()]
