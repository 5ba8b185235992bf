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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from relume._format.document import dumps, typed
from relume._format.manifest import MAX_DEPTH
from relume._state import registry
from relume._state.capture import Capture
from relume._state.nodes import ABSENT, Node, UnsupportedError, join
from relume._state.surgery import Surgery
from relume._state.tree import describe
from relume._text import some

_MAX_ITEMS = 64
_NUMBERS = (bool, int, float, np.number, np.bool_)
_OF_THE_PROCESS = re.compile(r"seed|elapsed|(?<![a-z])(p?id|port|rank|time|timestamp|started|t0)(?![a-z])", re.I)
_SKIP = "(skip)"


class Trust(enum.IntEnum):
    """How sure it is that a plain value is a setting."""

    DATA = 0
    """It lies in a container. A zero there is a placeholder."""
    OBJECT = 1
    """It is part of an object's state, and may as well be a clock's reading or a random number."""
    SETTING = 2


class Flag(NamedTuple):
    """A switch, `getattr(table[key], attribute)`, and how the script set it."""

    table: Any
    key: Any
    attribute: str
    first: bool

    def get(self) -> bool:
        with suppress(KeyError, AttributeError):
            return bool(getattr(self.table[self.key], self.attribute))
        return self.first

    def set(self, is_on: bool) -> None:
        if self.get() != is_on:
            with suppress(KeyError):
                setattr(self.table[self.key], self.attribute, is_on)


def signature(array: Any) -> list[Any]:
    """A live array's shape and dtype."""
    return [list(array.shape) if hasattr(array, "shape") else [len(array)], str(getattr(array, "dtype", ""))]


class Given:
    """The tracked objects as the script set them up."""

    def __init__(self) -> None:
        self.is_settled = False
        """Whether a resume has taken it. What `track` alone has seen may have been trained already."""
        self.is_first_restore = True
        self.settings: dict[str, Node] = {}
        self.flags: dict[str, Flag] = {}
        self.shapes: dict[str, tuple[list[Any], Any]] = {}
        """Each array's signature, and a weak reference to it."""
        self.paths: dict[str, bool] = {}
        """All that was there, and whether that is known of its entries too."""
        self.kept: dict[str, Any] = {}
        """What handlers remember of a path. It is not saved."""
        self.guesses: set[str] = set()
        """The settings that may be none."""
        self.in_force: dict[str, Node] = {}
        """Where a restore has overridden a setting: the one that the run goes on with."""
        self._trust = Trust.DATA
        self._depth = 0

    @property
    def is_reliable(self) -> bool:
        """Whether it holds anything that a later start could go by."""
        return bool(self.settings or self.in_force or self.flags or self.shapes)

    def take(self, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            self.note(value, name)

    def note(self, value: Any, path: str) -> None:
        """Walk one value. Whatever can't be saved is reported by the first save."""
        if value is not None:
            self.paths[path] = type(value) in (list, tuple)
        items = value.values() if type(value) is Counter else value if type(value) in (list, tuple) else [value]
        kinds = (*_NUMBERS, str, type(None)) if self._trust == Trust.SETTING else _NUMBERS
        if len(items) <= _MAX_ITEMS and all(isinstance(each, kinds) for each in items):
            is_placeholder = self._trust == Trust.DATA and all(each in (0, -1, math.inf, -math.inf) for each in items)
            if self._trust == Trust.SETTING or (self.is_settled and not is_placeholder):
                self.settings[path] = Capture({}, 0, {}).encode(value, path)
                self.guesses.update([path] if self._trust < Trust.SETTING else [])
        elif self._depth < MAX_DEPTH and not isinstance(value, (str, type(None))):
            self._depth += 1
            with suppress(UnsupportedError):
                registry.handler_of(value).note_start(self, value, path)
            self._depth -= 1

    def note_entries(self, entries: Iterable[tuple[Any, Any]] | None, path: str) -> None:
        self.paths[path] = entries is not None
        for at, (key, item) in enumerate(entries or () if self.is_settled or self._trust == Trust.SETTING else ()):
            if at < _MAX_ITEMS * 4 or not isinstance(item, (*_NUMBERS, str)):  # a long table of those is data
                self.note(item, join(path, key))

    def note_array(self, array: Any, path: str) -> None:
        with suppress(TypeError, RuntimeError):  # no length, or lazy
            self.shapes[path] = signature(array), None
            self.shapes[path] = self.shapes[path][0], weakref.ref(array)

    @contextmanager
    def trusting(self, trust: Trust) -> Iterator[None]:
        outer, self._trust = self._trust, max(trust, self._trust)
        try:
            yield
        finally:
            self._trust = outer

    def record(self, arrays: Iterable[tuple[Any, Any]]) -> Node:
        """What a checkpoint keeps. `arrays` are those of its capture."""
        rebound = {}
        for array, value in arrays if self.shapes else ():
            first, reference = self.shapes.get(array.key, (None, None))
            if first and first != signature(value) and (reference is None or reference() is not value):
                rebound[array.key] = first
        flipped = {path: not flag.first for path, flag in self.flags.items() if flag.get() != flag.first}
        return {"settings": self.settings | self.in_force, "flags": flipped, "rebound": rebound}


class Changes:
    """What this start's script has changed, going by one checkpoint's record, and which side has won."""

    def __init__(self, given: Given, records: Sequence[Node], *, is_new: bool, is_own: bool) -> None:
        """`records` are those of the saved ranks that this one stands for. With `is_new` the script wins."""
        self.given, self.is_new, self.is_own = given, is_new, is_own
        self.has_record = bool(records)
        self.before, self.flags, self.rebound = (_agreed(records, part) for part in ("settings", "flags", "rebound"))
        self.differing = {
            path: new
            for path, new in given.settings.items()
            if dumps(old := self.before.get(path, new)) != dumps(new)
            and not (path in given.guesses and _may_differ_by_itself(path, old, new))
        }
        self.met: dict[str, tuple[Node, Node]] = {}
        """The changed settings that the restore has come upon, with the old value and the new."""
        self.unknown: dict[str, tuple[Node, Node]] = {}
        """With no record: the settings that differ from their saved values."""

    def meet(self, path: str) -> bool:
        """Note that a setting is being restored. Returns whether the script has changed it, and wins."""
        if path in self.differing:
            self.met[path] = self.before[path], self.differing[path]
        return self.is_new and path in self.differing

    def choose(self, node: Node, path: str) -> Node:
        """The node to restore. A value that the run has moved is progress, and no setting."""
        if path in self.differing and node == self.before[path] and self.meet(path):
            return self.differing[path]
        if not self.has_record and self.given.settings.get(path, node) != node and path not in self.given.guesses:
            self.unknown[path] = node, self.given.settings[path]
        return node

    def was_skipped(self, pattern: str) -> bool:
        """Whether the start that saved the checkpoint had that in its `skip` too."""
        return pattern in typed(self.before.get(_SKIP, []), list, "skip")

    def conclude(self, surgery: Surgery) -> None:
        """After the restore: put the flags back, and have the next record keep the settings that are now in force."""
        given, lost = self.given, {} if self.is_new else {path: old for path, (old, _) in self.met.items()}
        for path, flag in given.flags.items() if self.is_own and self.has_record else ():
            # One that the run never flipped is as the script now has it. A flipped one is the other way from what
            # the script gave then, so a script that has changed it agrees.
            if not surgery.leaves(path):
                flag.set(bool(self.flags.get(path, flag.first)))
        unseen = {path: old for path, old in self.before.items() if path not in given.settings}
        given.in_force = unseen | lost | {_SKIP: surgery.skip.texts}
        given.is_first_restore = False

    def notice(self) -> str | None:
        """A sentence on each changed setting, for a warning or, where the script has won, a plain line."""
        if self.met and self.is_new:
            return f"the script's new settings hold: {_listed(self.met, '{old} → {new}')}"
        if self.met:
            return (
                "the checkpoint overrides settings that the script has changed: "
                f"{_listed(self.met, 'stays {old}, not {new}')}. To use the new ones and keep the progress, call "
                'resume(settings="new"); to be rid of this warning, put the old ones back in the script.'
            )
        return None

    def doubt(self) -> str | None:
        """Why `settings="new"` has had no effect, where it may have been meant to."""
        if not (self.is_new and self.unknown):
            return None
        return (
            'settings="new" has no effect, since this checkpoint has no record of what the script gave then. These '
            f"keep their saved values, whether the script or the run moved them: {_listed(self.unknown, '{old}')}. "
            "To change one, set it after resume()."
        )


def _agreed(records: Sequence[Node], part: str) -> dict[str, Node]:
    """The entries that no two ranks had differently."""
    found: dict[str, Node] = {}
    for record in records:
        for path, node in typed(typed(record, dict, "a record")[part], dict, part).items():
            found[path] = node if found.get(path, node) == node else ABSENT
    return {path: node for path, node in found.items() if node is not ABSENT}


def _may_differ_by_itself(path: str, old: Node, new: Node) -> bool:
    """Whether an unchanged script might give both. People type short numbers; clocks and generators give long ones."""

    def is_long(node: Node) -> bool:
        numbers = re.findall(r"[\d.]+", str(describe(node)))
        return any(len(each.replace(".", "").strip("0")) > 7 for each in numbers)

    return bool(_OF_THE_PROCESS.search(path.rpartition("/")[2])) or (is_long(old) and is_long(new))


def _listed(pairs: Mapping[str, tuple[Node, Node]], form: str) -> str:
    # A scheduler keeps the rate that the script gave under another name.
    texts = [
        f"{path.replace('/initial_lr', '/lr')} {form.format(old=describe(old), new=describe(new))}"
        for path, (old, new) in pairs.items()
    ]
    return some(sorted(texts), 40)
