"""What the script gave at its start, before any restore: its objects, its plain values and its flags.

Each checkpoint has a record of that. Only by comparing it with the next start's can a restore tell what the
script has changed from what the run has moved.
"""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sized
from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from typing import Any

from relume._format.document import digest, dumps
from relume._state import classes, registry, values, variables
from relume._state.capture import Capture
from relume._state.nodes import ABSENT, SHALLOW, Node, UnsupportedError, join, type_of
from relume._state.origins import VARIABLES, Origin, Origins, is_plain
from relume._state.paths import Patterns
from relume._state.registry import Reach, TypeHandler
from relume._state.tracked import Tracked
from relume._state.walk import Visit, walk
from relume._state.watching import Namespaces

_MAX_ENTRIES, _MAX_ITEMS, _MAX_PATHS = 1024, 4096, 10_000
"""A longer table, a longer list, and whatever comes after so many paths, is data and holds no settings."""
_MAX_LETTERS = 400
_ITEM = itemgetter(1)

Switches = Callable[[Tracked | None], Mapping[str, tuple[Any, str]]]
"""Gives the flags that some object has now: by path, their owners and attributes."""


def has_text(node: Node) -> bool:
    """Whether a setting is or holds a string, which may be a secret."""
    if type(node) is list or type_of(node) in ("tuple", "set", "frozenset"):
        return any(map(has_text, node if type(node) is list else node["items"]))
    return type(node) is str or type_of(node) in ("str", "bytes", "path", "digest")


def stored(node: Node) -> Node:
    """A setting as a record has it. Strings and long lists are only compared, so their checksum will do."""
    if type(node) in (int, float, bool) or type_of(node) == "digest":
        return node
    text = dumps(node)
    return {"type": "digest", "hex": digest(text.encode())[:16]} if has_text(node) or len(text) > _MAX_LETTERS else node


def _setting(value: Any, is_of_schedule: bool) -> Node:
    """The node of a plain value or a list of them. `ABSENT` for anything else."""
    if type(value) in values.JSON_TYPES:
        return values.encode(value)
    is_list = type(value) in (list, tuple, set, frozenset) or (is_of_schedule and type(value) is Counter)
    if is_list and len(value) > _MAX_ITEMS:
        return ABSENT
    is_short = not isinstance(value, Sized) or len(value) <= _MAX_ITEMS if is_plain(value) else is_list
    if is_short and (not is_list or all(map(is_plain, value))):
        return Capture({}, 0, {}).encode(value, "")
    return ABSENT


def signature(array: Any) -> tuple[Any, Any]:
    """A live array's shape and dtype, as its library has them. That is quick to get and to compare."""
    shape = getattr(array, "shape", None)
    return (len(array),) if shape is None else shape, getattr(array, "dtype", "")


def spelt(signature: tuple[Any, Any]) -> list[Any]:
    """A signature as JSON."""
    return [list(signature[0]), str(signature[1])]


def _lead_nowhere(handler: TypeHandler, found: Collection[Any]) -> bool:
    """Whether they are ordinary arrays, or objects that hold only numbers and strings."""
    if handler.is_immutable or handler.is_code or "reduced" in handler.names:
        return False
    inners = map(handler.children, found, repeat(Reach.CONTAINERS))
    if handler.arrays:
        return all(each is None for each in inners) and not handler.refusal
    return all(each is not None and values.JSON_TYPES.issuperset(map(type, map(_ITEM, each))) for each in inners)


class Given:
    """The tracked objects as the script set them up."""

    def __init__(self, *, is_settled: bool = False) -> None:
        self.is_settled = is_settled
        """Whether a resume has taken it. What `track` alone has seen may have been trained already."""
        self.is_first_restore = True
        self.origins = Origins()
        self.settings: dict[str, Node] = {}
        self.ordinary: dict[str, Node] = {}
        """The settings that are no optimizer's or scheduler's, as `stored` has them."""
        self.parents: set[str] = set()
        """The paths of what holds a setting."""
        self.listed: dict[str, bool] = {}
        """The other entries of short tables, and whether each is such a table itself."""
        self.flags: dict[str, bool] = {}
        """How each was set. One that is made later counts as having been on."""
        self.switches: dict[str, Switches] = {}
        self.used: set[str] = set()
        """The paths in `switches` whose objects an earlier Checkpointer of this process has had."""
        self.shapes: dict[str, tuple[Any, Any]] = {}
        """Each array's signature."""
        self._memories: dict[str, weakref.ref[Any] | None] = {}
        self._last_signature: tuple[Any, Any] = (None, None)
        self.paths: dict[str, bool] = {}
        """All that was there, and whether that is known of its entries too."""
        self.kept: dict[str, Any] = {}
        """What handlers remember of a path. It is not saved."""
        self.in_force: dict[str, Node] = {}
        """Where a restore has overridden a setting: the one that the run goes on with."""
        self._seen: dict[int, Any] = {}
        """What `take` has dealt with, and the walk has not gone into."""

    @property
    def is_reliable(self) -> bool:
        """Whether it holds anything that a later start could go by."""
        return bool(self.settings or self.in_force or self.origins.all or self.origins.owners)

    def take(self, objects: Mapping[str, Any], ignored: Patterns, namespaces: Namespaces) -> None:
        self._take(objects, ignored)  # whose variables must be gone before references are counted
        self._seen = {}
        self.origins.finish(namespaces)

    def _take(self, objects: Mapping[str, Any], ignored: Patterns) -> None:
        has_ignored = bool(ignored)
        for visit in walk(objects):
            if has_ignored and ignored.match(visit.path):
                visit.goes_in = False
                continue
            visit.goes_in = visit.goes_in and id(visit.value) not in self._seen
            entry = self.origins.note(visit)
            if self._note_one(visit, entry, False) and visit.path not in self.settings:
                self.listed[visit.path] = visit.shows_plain
            if visit.goes_in and type(visit.value) in (dict, list) and len(visit.value) > _MAX_ENTRIES:
                self._take_table(visit, ignored)

    def _take_table(self, table: Visit, ignored: Patterns) -> None:
        """Note a long table's entries at once, if they are new, alike and lead nowhere. That takes half the time."""
        entries = table.handler.children(table.value, Reach.CONTAINERS) or ()
        found = {join(table.path, key): each for key, each in entries if type(each) not in values.JSON_TYPES}
        handlers, by_id = {*map(registry.handler_of, found.values())}, {id(each): each for each in found.values()}
        if len(handlers) != 1 or len(by_id) < len(found) or not self.origins.by_id.keys().isdisjoint(by_id):
            return
        if table.depth + 1 >= SHALLOW or (ignored and any(map(ignored.match, found))):
            return
        if not _lead_nowhere(handler := handlers.pop(), found.values()):
            return
        noted = self.origins.note_new(found, handler)
        self.paths.update(dict.fromkeys(found, not handler.arrays))
        if handler.arrays:
            for (path, array), entry in zip(found.items(), noted, strict=True):
                self.note_array(array, path, entry.memory)
        else:
            self._seen |= by_id
        self._seen[id(table.value)], table.goes_in = table.value, False

    def note(self, value: Any, path: str, *, is_of_schedule: bool = False) -> None:
        """For a handler: a part of an object's own state. Whatever can't be saved is reported by the first save."""
        for visit in walk({path: value}, passes_over=() if type(value) in values.JSON_TYPES else values.JSON_TYPES):
            self._note_one(visit, self.origins.of(visit.value), is_of_schedule)
            visit.goes_in &= visit.shows_plain

    def _note_one(self, visit: Visit, entry: Origin | None, is_of_schedule: bool) -> bool:
        """Returns whether it is one of the values that a record names."""
        value, path, handler = visit.value, visit.path, visit.handler
        is_named = (self.is_settled or is_of_schedule) and (visit.parent is None or visit.parent.shows_plain)
        if value is not None:
            self.paths[path] = visit.goes_in
        if handler.arrays:
            self.note_array(value, path, entry.memory if entry else None)
        elif is_named and (node := _setting(value, is_of_schedule)) is not ABSENT:
            self.settings[path] = node
            self.parents.add(path.rpartition("/")[0])
            self.ordinary.update({} if is_of_schedule else {path: stored(node)})
        elif visit.goes_in:
            has_room = is_of_schedule or len(self.settings) + len(self.listed) < _MAX_PATHS
            is_short = not isinstance(value, (dict, list, tuple, set, deque)) or len(value) <= _MAX_ENTRIES
            visit.shows_plain = is_named and has_room and is_short
        elif not visit.is_container and not handler.is_immutable and id(value) not in self._seen:
            self._seen[id(value)] = value
            with suppress(UnsupportedError):
                handler.note_start(self, value, path)
        return is_named

    def note_array(self, array: Any, path: str, memory: weakref.ref[Any] | None = None) -> None:
        """With the owner of its `memory`, a later save can tell whether it was resized or replaced."""
        try:
            found, last = signature(array), self._last_signature
        except (TypeError, RuntimeError):  # it has no length, or is lazy
            return
        # Neighbours that are alike share one, which spares the garbage collector most of its work here.
        self.shapes[path] = self._last_signature = last if found[1] is last[1] and found == last else found
        self._memories[path] = memory

    def record(self, capture: Capture) -> Node:
        """What the checkpoint of that capture keeps."""
        rebound, resized = dict[str, Node](), dict[str, Node]()
        last_first = last_shape = None
        for array, value in capture.arrays.values() if self.shapes else ():
            first, shape = self.shapes.get(array.key), array.nodes[0]["shape"]
            if first is None or (first is last_first and shape is last_shape):  # only arrays of one `Form` share a list
                continue
            if first == signature(value):
                last_first, last_shape = first, shape
            else:
                reference = self._memories[array.key]
                is_same = reference is not None and reference() is registry.anchor(value)
                (resized if is_same else rebound)[array.key] = spelt(first)
        flags = {
            path: is_on
            for find in self.switches.values()
            for path, place in find(capture.tracked).items()
            if (is_on := bool(getattr(*place))) != self.flags.get(path, True)
        }
        settings = self.settings | self.ordinary | self.in_force
        return {
            "settings": {path: node for path, node in settings.items() if node is not ABSENT},
            "listed": self.listed | {path: False for path, node in self.in_force.items() if node is ABSENT},
            **{"flags": flags, "rebound": rebound, "resized": resized},
            **{"gone": dict.fromkeys(self.origins.gone(), True), "variables": self._variables(capture)},
        }

    def _variables(self, capture: Capture) -> dict[str, Node]:
        """Where in the state each of the script's variables leads, and whether the run has yet to rebind it."""
        origins, found = self.origins, dict[str, Node]()
        attributes = {  # which a `load_state_dict` may replace
            id(each): join(path, name)
            for path, entry in origins.owners.items()
            if not isinstance(owner := entry.get(), type) and not classes.is_library(type(owner).__module__)
            for name, each in getattr(owner, "__dict__", {}).items()
            if name in classes.mentioned(type(owner), "load_state_dict") and not is_plain(each)
        }
        for name, value in variables.read().items() if origins.variables else ():
            # What is the script's own for good, such as a function, needs no record until it is rebound.
            if name not in origins.variables or (value is origins.variables[name] and value is not None):
                continue
            if capture.ignored and capture.ignored.match(name.partition(":")[2]):
                continue
            target: Node = {"first": True} if value is origins.first_value(name) else {}
            if met := capture.met.get(id(value)):
                target["path"] = met.path
            elif id(value) in capture.outer:
                target["path"] = capture.outer[id(value)][0]
            elif id(value) in attributes:
                target["attribute"] = attributes[id(value)]
            entry = origins.of(value)
            is_named = entry and origins.by_path[entry.label] is entry  # a later `track` may have used its path again
            if entry and is_named and not ("first" in target and entry.label.startswith(VARIABLES)):
                target["origin"] = entry.label
            found |= {name: target} if target else {}
        return found
