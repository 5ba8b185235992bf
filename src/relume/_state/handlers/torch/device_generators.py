"""The default generators of accelerators."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from relume._state.handlers.torch import devices
from relume._state.tracked import estimate


class _DeviceGenerator:
    """A device's default generator, with the methods of a `torch.Generator`."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self.device = backend, device

    def __str__(self) -> str:
        return str(self.device)

    def get_state(self) -> Any:
        return self._backend.get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        self._backend.set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self.device).manual_seed(seed).get_state())


def generators(wanted: Collection[str]) -> dict[str, Any]:
    """The generators of the devices in use, and of those `wanted`, without waking any other device.

    The current one is named by its kind alone, and the others by their indexes.
    """
    found: dict[str, Any] = {}
    for kind in devices.kinds():
        backend = devices.backend_of(kind) if devices.is_awake(kind) or kind in wanted else None
        if backend is None or not hasattr(backend, "get_rng_state"):
            continue
        current = devices.current(kind)
        found[kind] = _DeviceGenerator(backend, current)
        for index in range(backend.device_count() if kind == "cuda" else 0):
            name = f"cuda:{index}"
            if index != current.index and (name in wanted or devices.has_context(index)):
                found[name] = _DeviceGenerator(backend, torch.device(name))
        if f"{kind}#0" in wanted and not devices.used(kind):  # the script has yet to choose one
            found[f"{kind}#0"] = found[kind]
    return found


def by_role(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the devices that the job works on, under names that hold when it comes back on others.

    "cuda#0" is the GPU with most of the tracked state, "cuda#1" the next, and so on.
    """
    found: dict[str, Any] = {}
    for kind in devices.kinds():
        places = devices.used(kind)
        if not places or not hasattr(backend := devices.backend_of(kind), "get_rng_state"):
            continue
        if len(places) > 1 or (kind != "cuda" and backend.device_count() > 1):
            held = (each.where for each in estimate(objects)[1] if isinstance(each, devices.TorchDevice))
            places = [each for each in held if each.type == kind]
        found |= {f"{kind}#{at}": _DeviceGenerator(backend, each) for at, each in enumerate(places)}
    return found
