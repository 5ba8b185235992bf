"""What is noted of the job after a step, for a restart to compare with."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from relume._script import kinds
from relume._script.samples import sample
from relume._state import classes, registry
from relume._state.fingerprints import is_generator
from relume._state.generators import global_generators
from relume._state.memory import finish_device_work
from relume._state.nodes import UnsupportedError
from relume._state.paths import Patterns
from relume._state.registry import Reach
from relume._state.walk import Visit, walk

POSITIONS, HOST, DEVICES = 1, 2, 3
"""How much a fingerprint has: generators and loaders; also numbers and the host's arrays; also the devices' arrays."""
_MAX_NAMES, _MAX_VISITS, _MAX_ITEMS = 32, 128, 64
_MAX_EACH, _MAX_ARRAYS_OF_A_NAME = 16, 2
_WHOLE_BYTES = 64 << 10


class Fingerprinter:
    """It holds on to the generators and loaders that it has found, until it is told to `forget` them."""

    def __init__(self) -> None:
        self.more_loaders: Mapping[str, Any] = {}
        """Those that a framework holds."""
        self.lengths: dict[str, int | None] = {}
        """Of the loaders' datasets, under names for a message."""
        self.has_waited = False
        """Whether the last fingerprint has waited for a device."""
        self._generators: dict[str, tuple[Any, Any]] = {}
        self._loaders: dict[str, Any] = {}
        self._checksums: dict[str, str] = {}

    def forget(self) -> None:
        self._generators, self._loaders, self._checksums = {}, {}, {}

    def take(self, objects: Mapping[str, Any], ignored: Patterns, depth: int) -> dict[str, Any]:
        found: dict[str, Any] = {"depth": depth}
        self.has_waited = False
        if depth > POSITIONS or not self._checksums:
            self._generators = {f"({name})": (handler, each) for name, handler, each in global_generators()}
            self._loaders = dict(self.more_loaders)
            found |= {"numbers": {}, "arrays": {}}
            for name, value in islice(objects.items(), _MAX_NAMES):
                self._look_into(name, value, ignored, found)
            self.lengths = {f"the length of {name}": each._length() for name, each in self._loaders.items()}
        found["generators"] = now = {name: handler.checksum(each) for name, (handler, each) in self._generators.items()}
        if "arrays" in found:  # those that have stood still since the last such look can wait for the next
            self._generators = {
                key: each for key, each in self._generators.items() if self._checksums.get(key) != now[key]
            }
            self._checksums = now
        found["loaders"] = {name: list(each._relume_place()) for name, each in self._loaders.items()}
        return found

    def _look_into(self, name: str, root: Any, ignored: Patterns, found: dict[str, Any]) -> None:
        numbers, arrays = found["numbers"], found["arrays"]
        most_arrays = min(len(arrays) + _MAX_ARRAYS_OF_A_NAME, _MAX_EACH)
        for visit in islice(walk({name: root}, Reach.CONTAINERS), _MAX_VISITS):
            value, handler, path = visit.value, visit.handler, visit.path
            if ignored and ignored.match(path):
                visit.goes_in = False
            elif visit.is_container:
                visit.shows_plain = isinstance(value, dict) or "fields" in handler.names
                visit.goes_in &= not isinstance(value, kinds.CONTAINERS) or len(value) <= _MAX_ITEMS
                visit.goes_in &= isinstance(value, kinds.CONTAINERS) or _is_scripts(value)
            elif type(value) in (int, float) and len(numbers) < _MAX_EACH:
                numbers[path] = value
            elif isinstance(value, (np.integer, np.floating)) and value.itemsize <= 8 and len(numbers) < _MAX_EACH:
                numbers[path] = value.item()
            elif is_generator(handler) and len(self._generators) < _MAX_EACH:
                self._generators[path] = handler, value
            elif hasattr(type(value), "_relume_place"):
                self._loaders[path] = value
            elif "optimizer" in handler.names and isinstance(rate := _rate_of(value), float):
                numbers[f"{path}/lr"] = rate
            for key, each in _arrays_in(visit) if len(arrays) < most_arrays else ():
                if not (ignored and ignored.match(key)):
                    self._add_sample(arrays, key, each, found["depth"])

    def _add_sample(self, arrays: dict[str, Any], path: str, value: Any, depth: int) -> None:
        with suppress(UnsupportedError):
            if (live := registry.describe(value)) and live.blocks:
                if (memory := live.blocks[0][1]).device is not None:
                    if depth < DEVICES:
                        return
                    finish_device_work([memory])
                    self.has_waited = True
                arrays[path] = list(sample(live, _WHOLE_BYTES))


def _is_scripts(value: Any) -> bool:
    """A library's object may hold caches and times, which the script knows nothing of."""
    return kinds.is_own(value) or type(value) in classes.NAMESPACES


def _rate_of(optimizer: Any) -> Any:
    return next((each.get("lr") for each in getattr(optimizer, "param_groups", ())), None)


def _arrays_in(visit: Visit) -> list[tuple[str, Any]]:
    """An array itself, or the first and the last of the parameters that a module trains."""
    if visit.handler.arrays:
        return [(visit.path, visit.value)]
    if "module" not in visit.handler.names or not hasattr(visit.value, "named_parameters"):
        return []
    trained = [(name, each) for name, each in visit.value.named_parameters() if each.requires_grad and each.numel()]
    return [(f"{visit.path}/{name.removeprefix('module.')}", each) for name, each in trained[:1] + trained[1:][-1:]]
