"""What the script gave at its start, before any restore: its settings, its flags and the shapes of its arrays.

Each checkpoint has a record of that. Only by comparing it with the next start's can a restore tell what the
script has changed from what the run has moved.
"""

from __future__ import annotations

import enum
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from relume._state import registry
from relume._state.capture import Capture
from relume._state.nodes import ABSENT, Node, UnsupportedError
from relume._state.tracked import Tracked
from relume._state.walk import Visit, walk

REPLACED = "container"
"""In a record's `rebound`: the run has put another container in the place of the script's."""
_MAX_ITEMS = 64
_NUMBERS = (bool, int, float, np.integer, np.floating, np.bool_)
_NOT_CHOSEN = re.compile(r"seed|elapsed|job|(?<![a-z])(p?id|port)(?![a-z])|^_?((local|global|node)_)?rank$|world", re.I)
_CHOSEN = re.compile(
    r"(^|_)(lr|wd|rate|decay|dropout|patience|warmup|milestones|rank|interval|every|batch_size|end|dt)(_|$)"
    r"|^(max|min|total|num|n)_(steps|epochs|iters|iterations)$",
    re.I,
)

Switches = Callable[[Tracked | None], Mapping[str, tuple[Any, str]]]
"""Gives the flags that some object has now: by path, their owners and attributes."""


class Trust(enum.IntEnum):
    """How sure it is that a plain value is a setting."""

    DATA = 0
    """It lies in a container, where most things are state."""
    OBJECT = 1
    """It is part of an object's state, and may as well be a clock's reading or a random number."""
    SETTING = 2


def _is_typed(number: Any) -> bool:
    """Whether a person may have typed it. Clocks and generators give long numbers."""
    if isinstance(number, (float, np.floating)) and abs(float(number)) < 1e6:
        return number in (float(f"{number:.4g}"), float(Fraction(float(number)).limit_denominator(999)))
    return bool(abs(number) < 100_000 or float(f"{number:.3g}") == number)


def _looks_chosen(numbers: Collection[Any], name: str, trust: Trust) -> bool:
    """Whether numbers outside any optimizer or scheduler are likely to be a script's choice, and the same next time."""
    if _NOT_CHOSEN.search(name) or not numbers or not all(map(_is_typed, numbers)):
        return False
    if _CHOSEN.search(name):
        return True
    if all(isinstance(each, (float, np.floating)) for each in numbers):
        return trust == Trust.OBJECT or not all(each in (0, -1, math.inf, -math.inf) for each in numbers)
    return trust == Trust.OBJECT and len(numbers) == 1


def signature(array: Any) -> tuple[Any, Any]:
    """A live array's shape and dtype, as its library has them. That is quick to get and to compare."""
    shape = getattr(array, "shape", None)
    return (len(array),) if shape is None else shape, getattr(array, "dtype", "")


def spelt(signature: tuple[Any, Any]) -> list[Any]:
    """A signature as JSON."""
    return [list(signature[0]), str(signature[1])]


def _anchor(array: Any) -> Any:
    arrays = registry.handler_of(array).arrays
    return arrays and arrays.anchor(array)


class Given:
    """The tracked objects as the script set them up."""

    def __init__(self, *, is_settled: bool = False) -> None:
        self.is_settled = is_settled
        """Whether a resume has taken it. What `track` alone has seen may have been trained already."""
        self.is_first_restore = True
        self.settings: dict[str, Node] = {}
        self.flags: dict[str, bool] = {}
        """How each was set. One that is made later counts as having been on."""
        self.switches: dict[str, Switches] = {}
        self.used: set[str] = set()
        """The paths in `switches` whose objects an earlier Checkpointer of this process has had."""
        self.shapes: dict[str, tuple[tuple[Any, Any], Any]] = {}
        """Each array's signature, and perhaps a weak reference to it."""
        self.paths: dict[str, bool] = {}
        """All that was there, and whether that is known of its entries too."""
        self.kept: dict[str, Any] = {}
        """What handlers remember of a path. It is not saved."""
        self.guesses: set[str] = set()
        """The settings that may be none."""
        self.in_force: dict[str, Node] = {}
        """Where a restore has overridden a setting: the one that the run goes on with."""
        self._containers: dict[str, int] = {}
        """The `id` of each dict and list. A reference would keep the arrays of the first step alive."""
        self._trust = Trust.DATA
        self._seen: dict[int, Any] = {}

    @property
    def is_reliable(self) -> bool:
        """Whether it holds anything that a later start could go by."""
        return bool(self.settings or self.in_force or self.flags or self.shapes)

    def take(self, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            self.note(value, name)
        self._seen = {}

    def note(self, value: Any, path: str, trust: Trust = Trust.DATA) -> None:
        """Walk one value. Whatever can't be saved is reported by the first save."""
        outer = self._trust
        trusts: dict[Visit | None, Trust] = {None: max(trust, outer)}
        for visit in walk({path: value}, but_first=4 * _MAX_ITEMS):  # a long table of numbers is data
            if visit.index < 4 * _MAX_ITEMS or not isinstance(visit.value, _NUMBERS):
                self._trust = trusts[visit.parent]
                visit.goes_in &= self._note_one(visit)
                trusts[visit] = self._trust
        self._trust = outer

    def _note_one(self, visit: Visit) -> bool:
        """Returns whether to look inside it."""
        value, path, is_sure = visit.value, visit.path, self._trust == Trust.SETTING
        if value is not None:
            self.paths[path] = type(value) in (list, tuple)
        if visit.handler.arrays:
            self.note_array(value, path, _anchor)
            return False
        if type(value) in (dict, list):
            self._containers[path] = id(value)
        items = value.values() if type(value) is Counter else value if type(value) in (list, tuple) else [value]
        kinds = (*_NUMBERS, str, type(None)) if is_sure else _NUMBERS
        if len(items) <= _MAX_ITEMS and all(isinstance(each, kinds) for each in items):
            if is_sure or (self.is_settled and _looks_chosen(items, path.rpartition("/")[2], self._trust)):
                self.settings[path] = Capture({}, 0, {}).encode(value, path)
                self.guesses.update([] if is_sure else [path])
            return False
        if isinstance(value, (str, type(None))):
            return False
        is_first = id(value) not in self._seen
        self._seen[id(value)], self.paths[path] = value, is_first and visit.is_container
        if is_first:
            with suppress(UnsupportedError):
                visit.handler.note_start(self, value, path)
        return is_first and (self.is_settled or is_sure)

    def raise_trust(self, trust: Trust) -> None:
        """For all that lies in the value that is being noted."""
        self._trust = max(trust, self._trust)

    def note_array(self, array: Any, path: str, anchor: Any = None) -> None:
        """With its handler's `anchor`, a later save can tell whether it was resized or replaced."""
        try:
            self.shapes[path] = first = signature(array), None
            if anchor is not None:
                self.shapes[path] = first[0], weakref.ref(anchor(array))
        except (TypeError, RuntimeError):  # it has no length, is lazy, or takes no weak reference
            pass

    def record(self, capture: Capture) -> Node:
        """What the checkpoint of that capture keeps."""
        rebound: dict[str, Any] = {}
        if any(each.is_rebound for each in registry.handlers()):
            for path, now in sorted((path, id(value)) for path, value in capture.containers()):
                # What lies in a container that the script gave twice is known under its first path alone.
                unknown = None if path.rpartition("/")[0] in rebound else now
                rebound.update({path: REPLACED} if self._containers.get(path, unknown) != now else {})
        for array, value in capture.arrays.values() if self.shapes else ():
            first, reference = self.shapes.get(array.key, (None, None))
            if first and first != signature(value) and (reference is None or reference() is not _anchor(value)):
                rebound[array.key] = spelt(first)
        flags = {
            path: is_on
            for find in self.switches.values()
            for path, place in find(capture.tracked).items()
            if (is_on := bool(getattr(*place))) != self.flags.get(path, True)
        }
        settings = {path: node for path, node in (self.settings | self.in_force).items() if node is not ABSENT}
        return {"settings": settings, "flags": flags, "rebound": rebound}
