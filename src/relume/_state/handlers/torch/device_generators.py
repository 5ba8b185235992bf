"""The default generators of accelerators."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from relume._state.handlers.torch import devices


class _DeviceGenerator:
    """A device's default generator, with the methods of a `torch.Generator`."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self.device = backend, device

    def get_state(self) -> Any:
        return self._backend.get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        self._backend.set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self.device).manual_seed(seed).get_state())


def generators(wanted: Collection[str]) -> dict[str, Any]:
    """The generators of the devices in use, and of those `wanted`, without waking any other device.

    The current one is named by its kind alone, so that a rank may come back on another GPU.
    """
    found: dict[str, Any] = {}
    for kind in devices.KINDS:
        backend = devices.backend_of(kind) if devices.is_awake(kind) or kind in wanted else None
        if backend is None:
            continue
        current = devices.available(kind)
        found[kind] = _DeviceGenerator(backend, current)
        for index in range(backend.device_count() if kind == "cuda" else 0):
            name = f"cuda:{index}"
            if index != current.index and (name in wanted or devices.has_context(index)):
                found[name] = _DeviceGenerator(backend, torch.device(name))
    return found
