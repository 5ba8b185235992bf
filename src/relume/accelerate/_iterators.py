"""Python's iterators between a `for` statement and its loader. A resume makes them anew, so they count from 0."""

from __future__ import annotations

import ctypes
import gc
import itertools
import operator
import sys
import traceback
from types import GeneratorType
from typing import Any

from relume._script.source import script_frames
from relume._state import classes

_LAYERS = (enumerate, zip, map, itertools.islice)
_LISTS: tuple[type, ...] = (type(iter(range(0))), type(iter([])), type(iter(())), itertools.count)


def _fields(layer: Any, count: int) -> Any:
    """The first members of its C struct. Python has no call that would get or set them."""
    return (ctypes.c_ssize_t * count).from_address(id(layer) + object.__basicsize__)


def _sources(layer: Any) -> Any:
    return gc.get_referents(layer) if type(layer) is itertools.islice else layer.__reduce__()[1]


def _is_prepared(source: Any) -> bool:
    """Whether it is a pass over a prepared loader, perhaps in a wrapper such as a progress bar's."""
    if type(source) in _LAYERS:
        return any(map(_is_prepared, _sources(source)))
    frame = source.gi_frame if type(source) is GeneratorType else None
    if frame is None or frame.f_globals.get("__package__") == __package__:
        return frame is not None
    return any(type(each) is GeneratorType and _is_prepared(each) for each in gc.get_referents(source, frame))


class Iterators:
    """Those that are now asking a loader for its first batch, although the epoch has had `batches` already."""

    def __init__(self, batches: int) -> None:
        caller, stack = script_frames()[0], dict(traceback.walk_stack(sys._getframe(1)))
        between = [*itertools.takewhile(lambda frame: frame is not caller, stack)]

        def is_asking(each: Any) -> bool:
            if type(each) in _LAYERS:
                return any(map(is_asking, _sources(each)))
            return type(each) is GeneratorType and each.gi_frame in between

        everything = gc.get_objects() if sys.implementation.name == "cpython" else ()
        self._layers = [each for each in everything if type(each) in _LAYERS and is_asking(each)]
        self._batches = batches
        self._before: list[Any] = []
        """What a `zip` has asked before the loader."""
        self.after: list[Any] = []
        """What it asks next."""
        for sources in (_sources(each) for each in self._layers if type(each) is zip):
            at = [*map(is_asking, sources)].index(True)
            self._before += sources[:at]
            self.after += sources[at + 1 :]
        self.is_behind = any(type(each) not in _LISTS and not _is_prepared(each) for each in self._before)
        """Whether a `zip` asks something first whose state a save may have seen."""
        self.index: int | None = None
        """What an `enumerate` had given the last of those batches."""
        self.is_misnumbered = False
        """Whether a `zip` has paired the next batch with the first item of a range or a list."""

    def count_on(self) -> float:
        """Bring them to where they were. Returns how many batches they take in the whole epoch."""
        limit = float("inf")
        for each in self._layers:
            if type(each) is itertools.islice:
                source, start, stop, stride = _fields(each, 4)
                if source in map(id, _sources(each)) and (start, stride) == (0, 1) and stop >= 0:
                    limit = min(limit, stop)
        frames = [each.gi_frame for each in self._before if type(each) is GeneratorType and each.gi_frame]
        if any(classes.is_library(each.f_globals.get("__name__")) for each in frames):
            return limit  # an earlier loader of the zip has seen to the rest
        for each in self._layers:
            # From any other start, the script has chosen where to go on.
            if type(each) is enumerate and (start := _sources(each)[1]) in (0, 1) and _fields(each, 1)[0] == start:
                _fields(each, 1)[0] += self._batches
                self.index = start + self._batches - 1
        for each in (*self._before, *self.after):
            if type(each) in _LISTS:
                skipped = sum(1 for _ in itertools.islice(each, self._batches))
                is_before = any(each is other for other in self._before)
                self.is_misnumbered |= is_before
                if skipped < self._batches or not (is_before or operator.length_hint(each, 1)):
                    limit = self._batches
        return limit
