"""The objects that the script had built when its run began, and where they lay.

A fresh start of the script builds them again, in the same places. So the path at the start, its *origin*, names an
object across processes, wherever the run moves it. There are three kinds:

- what the tracked state holds;
- what lies beside it: in attributes that a `state_dict()` leaves out, in its classes, and in helper modules;
- small things that only the script's variables hold, such as constants that the run may put into the state.

No origin of the first or third kind keeps alive what the run has let go of, past the next `sweep`.
"""

from __future__ import annotations

import inspect
import math
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from relume._format.document import digest
from relume._state import classes, fingerprints, registry, values, variables, watching
from relume._state.fingerprints import Fingerprint, OfArray, OfAttributes, is_generator
from relume._state.nodes import ABSENT, UnsupportedError, join
from relume._state.registry import Reach, TypeHandler
from relume._state.walk import Member, Visit
from relume._state.watching import FEW, MANY, MAX_ARRAYS, Namespaces

VARIABLES = "(variables)"
"""What the label of the third kind starts with."""
MODULES = "(modules)"
"""What the path of a helper module starts with."""
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_MAX_NOTED = 20_000
_MAX_CHECKED_BYTES = 32 << 20
_CONSTANT_BYTES = 1 << 20
_Waiting = deque[tuple[str, Any, bool]]
"""Objects beside the state, each with its path and whether to watch it."""


class Origin:
    """One of the script's objects."""

    __slots__ = (
        *("_held", "_is_kept", "_weak", "first", "handler", "holders"),
        *("is_beside", "is_gone", "is_watched", "label", "memory", "other_paths"),
    )

    def __init__(self, value: Any, label: str, handler: TypeHandler, is_kept: bool) -> None:
        self.label, self.handler = label, handler
        self.other_paths: list[str] | None = None
        self._held, self._is_kept = value, is_kept
        self._weak: weakref.ref[Any] | None = None
        # `Module.to` can't swap a tensor that has a weak reference.
        if (
            not is_kept
            and (kind := type(value)).__weakrefoffset__
            and not (handler.turn == 0 and hasattr(kind, "grad"))
        ):
            self._held, self._weak = ABSENT, weakref.ref(value)
        self.first: Fingerprint | None = None
        self.is_watched = False
        """Whether what the run changes in it is saved, even while the tracked state does not hold it."""
        self.is_beside = False
        self.is_gone = False
        """Whether the run has let go of it altogether, and of its memory."""
        self.memory: weakref.ref[Any] | None = None
        self.holders = 0
        """For an array: how many references to it there were outside the tracked state."""

    def get(self) -> Any:
        """The object, or `ABSENT` if it is no more."""
        return self._held if self._weak is None else ABSENT if (value := self._weak()) is None else value

    def drop(self) -> None:
        self._held, self.first, self.is_gone = ABSENT, None, self.memory is None or self.memory() is None

    @property
    def is_held(self) -> bool:
        """Whether this counts among the object's references."""
        return self._weak is None

    def keep(self) -> None:
        """Hold it for good, since a rollback may need it."""
        self._held, self._weak, self._is_kept = self.get(), None, True

    def forget(self) -> None:
        self._held, self._weak, self.first, self.is_gone = ABSENT, None, None, True

    def pin(self) -> bool:
        """Have its fingerprint hold on to what it had in it. False if some of that is no more."""
        items = self.first and self.first.items
        if items and Origin in map(type, items):
            items[:] = [now if type(each) is Origin and (now := each.get()) is not ABSENT else each for each in items]
        return not (items and Origin in map(type, items))


def is_plain(value: Any) -> bool:
    """Whether it is a value with no identity, such as a number or a tuple of them."""
    if type(value) in values.JSON_TYPES:
        return True
    if type(value) in (tuple, frozenset):
        return values.JSON_TYPES.issuperset(map(type, value))
    handler = registry.handler_of(value)
    return (
        handler.is_immutable
        and not (handler.has_identity or handler.arrays or handler.is_code)
        and not getattr(value, "tzinfo", None)
        and not getattr(value, "fold", 0)
    )


class Origins:
    """All of them, by `id` and by path."""

    def __init__(self) -> None:
        self.all: list[Origin] = []
        self.by_path: dict[str, Origin] = {}
        self.by_id: dict[int, Origin] = {}
        self.owners: dict[str, Origin] = {}
        """The objects whose `state_dict` is saved, by a path that no wrapper changes."""
        self.by_code: dict[Any, Origin] = {}
        """Functions that are nothing but their code, so that one is as good as another."""
        self.makers: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        """The script's functions, by the code of each function that they can make."""
        self.classes: set[type] = set()
        self.variables: dict[str, Any] = {}
        """The script's variables, each with its origin. Else with its value if that is None or code, or `ABSENT`."""
        self.moved: dict[Origin, set[str]] = {}
        """What a restore has set beside the state, with the attributes. It counts as changed, whatever it holds."""
        self.doubtful: list[Origin] = []
        """Tracked values that there may be no way to save."""
        self._new: list[Origin] = []
        self._checked_bytes = self._arrays = self._room = 0

    def of(self, value: Any) -> Origin | None:
        found = self.by_id.get(id(value))
        return found if found is not None and found.get() is value and value is not ABSENT else None

    def _add(self, value: Any, label: str, handler: TypeHandler, is_kept: bool = False) -> Origin:
        entry = self.by_id[id(value)] = Origin(value, label, handler, is_kept)
        self.by_path.setdefault(label, entry)
        self.all.append(entry)
        if handler.arrays:
            try:
                entry.memory = weakref.ref(handler.arrays.anchor(value))
            except TypeError:  # it has no memory yet, or is a buffer that takes no weak reference
                entry.memory = None
        elif type(value) is FunctionType:
            self.makers.update(dict.fromkeys(classes.inner_code(value.__code__), value))
            if not (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
                self.by_code[value.__code__] = entry
        return entry

    def note(self, visit: Visit) -> Origin | None:
        """A value in the tracked state. Returns its origin, unless it is plain. `finish` follows the last."""
        value, handler, path = visit.value, visit.handler, visit.path
        if handler.is_immutable and is_plain(value):
            return None
        entry = self.of(value) if id(value) in self.by_id else None
        if entry is not None and entry.label.startswith(VARIABLES):  # of an earlier `track`
            entry.forget()
        elif entry is not None:
            entry.holders -= 1
            is_steady = not (type(visit.key) is str and visit.key.startswith("(member "))
            if is_steady and self.by_path.setdefault(path, entry) is entry and path != entry.label:
                entry.other_paths = entry.other_paths or []
                entry.other_paths.append(path)
            return entry
        entry = self._add(value, path, handler, handler.is_code)
        entry.is_watched, entry.holders = not handler.is_immutable, -1
        self._new.append(entry)
        self.classes.add(type(value))
        if not visit.is_container and (handler.refusal or "reduced" in handler.names):
            self.doubtful.append(entry)
        return entry

    def note_new(self, found: dict[str, Any], handler: TypeHandler) -> list[Origin]:
        """As `note`, for values by their paths that can change, are in no doubt, and have not been seen."""
        entries = [self._add(value, path, handler) for path, value in found.items()]
        for entry in entries:
            entry.is_watched, entry.holders = True, -1
        self._new += entries
        self.classes.update(map(type, found.values()))
        return entries

    def finish(self, namespaces: Namespaces) -> None:
        """Note what the new objects and some `namespaces` hold, what lies beside them, and the variables."""
        self.sweep()  # of the containers that handlers have made on the way
        count, watched, scripts = 0, [], []
        for entry in self._new:
            if (value := entry.get()) is ABSENT:
                continue
            count, handler = count + 1, entry.handler
            if handler.arrays:
                entry.holders += sys.getrefcount(value) - 2 - (entry._weak is None)
            if handler.is_given or handler.is_code:
                scripts.append(entry)
            if count <= _MAX_NOTED and entry.is_watched and not handler.is_given:
                watched.append(entry)
        self._new = []
        for entry in watched:
            if self._arrays < MAX_ARRAYS or not entry.handler.arrays:
                self._take_first(entry, entry.get())
        for entry in scripts:
            if entry.handler.is_given:
                with suppress(UnsupportedError):  # a save will tell
                    self._note_beside(entry)
            else:
                self._note_all(deque((join(entry.label, key), each, True) for key, each in watching.bound(entry.get())))
        self._note_homes(namespaces, [each.get() for each in scripts if each.handler.is_code])
        self._room = MANY
        for name, value in variables.read().items():
            if self.of(value) is None and not is_plain(value):
                self._note_constant(value, f"{VARIABLES}/{name}", 3)
            is_lasting = value is None or isinstance(value, (type, FunctionType, BuiltinFunctionType, ModuleType))
            self.variables[name] = self.of(value) or (value if is_lasting else ABSENT)

    def first_value(self, variable: str) -> Any:
        """What a variable referred to at the start, if that is known and still there. Else `ABSENT`."""
        entry = self.variables.get(variable, ABSENT)
        return entry.get() if type(entry) is Origin else entry

    def _take_first(self, entry: Origin, value: Any) -> None:
        """What it holds stands by its origin, so as not to be kept alive."""
        self._arrays += bool(entry.handler.arrays)
        if not entry.handler.arrays or self._arrays <= MAX_ARRAYS:
            has_room = self._checked_bytes <= _MAX_CHECKED_BYTES
            entry.first = fingerprints.of(value, entry.handler, fingerprints.WHOLE_BYTES if has_room else 0)
        if type(entry.first) is OfArray:
            self._checked_bytes += min(entry.first.size_bytes, fingerprints.WHOLE_BYTES)
        elif (items := entry.first and entry.first.items) and not values.JSON_TYPES.issuperset(map(type, items)):
            found = zip(items, map(self.by_id.get, map(id, items)), strict=True)
            items[:] = [origin if origin and origin.get() is each else each for each, origin in found]

    def _note_beside(self, root: Origin) -> None:
        """Walk what a `state_dict()` may leave out."""
        waiting: _Waiting = deque()
        for key, owner in root.handler.children(root.get(), Reach.BESIDE) or ():
            path, handler = root.label if key is None else f"{root.label}/{key}", registry.handler_of(owner)
            if handler is not root.handler:
                waiting.append((path, owner, True))
                continue
            label = f"{path}/(unwrapped)" if path in self.by_path else path  # a wrapper adds nothing to a path
            if (entry := self.of(owner) or self._add(owner, label, handler)).first is None:
                entry.first = first = OfAttributes(owner, is_saved=True)
                entry.is_watched, self.owners[path], found = False, entry, first.first()
                watched = first.watched(owner, found)
                names = (name for name, each in found.items() if name in watched or inspect.isroutine(each))
                inside = found.get("_modules", ())  # each is an owner itself
                waiting += ((join(path, name), found[name], name in watched) for name in names if name not in inside)
        self._note_all(waiting)

    def _note_homes(self, namespaces: Namespaces, code: list[Any]) -> None:
        """The data that the program's modules and classes hold themselves, such as a counter of their objects."""
        modules = {f"{MODULES}/{each.__name__}": each for each in namespaces.modules}
        self._note_all(self._note_exactly(self._note_namespaces(modules)))
        named = watching.own_classes(namespaces.classes)
        for path, kind in watching.own_classes([*self.classes, *code]).items():
            waiting = self._note_namespaces({path: kind})
            self._note_all(self._note_exactly(waiting) if path in named else waiting)
        self._note_all(self._note_exactly(self._note_namespaces(named, only=namespaces.updated)))

    def _note_namespaces(self, found: Mapping[str, type | ModuleType], only: frozenset[str] | None = None) -> _Waiting:
        """Returns what they hold. With `only`, no other attribute's new value counts, nor an empty dict's cache."""
        waiting: _Waiting = deque()
        for path, owner in found.items():
            if path not in self.owners:
                entry = self.owners[path] = Origin(owner, path, registry.handler_of(owner), is_kept=True)
                entry.first, entry.is_beside = OfAttributes(owner, only=only), True
                waiting += (
                    (join(path, name), each, only is None or type(each) is not dict or bool(each))
                    for name, each in entry.first.first().items()
                )
        return waiting

    def _is_new(self, value: Any) -> bool:
        return not is_plain(value) and self.of(value) is None and type(value) not in fingerprints.COUNTERS

    def _add_beside(self, value: Any, path: str) -> Origin:
        entry = self._add(value, path, registry.handler_of(value), is_kept=True)
        entry.is_beside = True
        self.classes.add(type(value))
        return entry

    def _note_all(self, waiting: _Waiting) -> None:
        """Those objects, and what lies in them."""
        limit = len(self.all) + _MAX_NOTED
        while waiting and len(self.all) < limit:
            path, value, is_watched = waiting.popleft()
            if self._is_new(value):
                waiting += _under(path, _watch(self._add_beside(value, path), value, is_watched))

    def _note_exactly(self, waiting: _Waiting) -> _Waiting:
        """As `_note_all`, whatever their size. Returns the datasets and the models, which would cost too much."""
        limit, rest = len(self.all) + _MAX_NOTED, _Waiting()
        while waiting:
            path, value, is_watched = item = waiting.popleft()
            if not self._is_new(value):
                continue
            handler = registry.handler_of(value)
            if not is_watched or handler.is_given or classes.is_dataset(value):
                rest.append(item)
            elif handler.arrays or (isinstance(value, _CONTAINERS) and "fields" not in handler.names):
                room = min(MANY, limit - len(self.all) - len(waiting))
                is_long = not handler.arrays and (len(value) > room or watching.has_many_arrays(value))
                entry = self._add_beside(value, path)
                entry.first = fingerprints.exactly(value, handler, with_contents=is_long)
                entry.is_watched = entry.first is not None
                inner = None if is_long or handler.arrays else handler.children(value, Reach.CONTAINERS)
                waiting += _under(path, ((*each, True) for each in inner or () if not is_plain(each[1])))
            elif watching.is_table(value, handler):
                entry = self._add_beside(value, path)
                entry.first, entry.is_watched = fingerprints.OfContents(value), True
                self.classes.update(map(type, classes.attributes(value).values()))
            else:
                waiting += _under(path, _watch(self._add_beside(value, path), value, is_watched))
        return rest

    def _note_constant(self, value: Any, path: str, depth: int) -> tuple[float, str]:
        """Returns its size and a text of what it holds. That is part of its label, so an edited one is another."""
        handler, self._room, first = registry.handler_of(value), self._room - 1, None
        if is_plain(value):
            return 0, repr([*map(values.encode, value if type(value) is tuple else [value])])
        if (entry := self.of(value)) is not None:
            return 0, entry.label
        if handler.is_code:
            size, text = 0.0, classes.full_name(value)
            if classes.by_name(getattr(value, "__module__", ""), getattr(value, "__qualname__", "?")) is value:
                return size, text
            if not callable(value) and type(value) is not object:
                return math.inf, text  # a handle, which must not be kept open
        elif handler.arrays and self._room > 0 and (first := _small_array(value)):
            size, text = first.size_bytes, repr(first.content)
        elif (inner := _few_children(value, handler) if depth and self._room > 0 else None) is not None:
            parts = [(key, *self._note_constant(each, join(path, key), depth - 1)) for key, each in inner]
            size, text = sum(each[1] for each in parts), repr([(key, each) for key, _, each in parts])
        else:
            return math.inf, ""
        text = digest(text.encode(errors="replace"))[:12]
        if size <= _CONSTANT_BYTES and self.of(value) is None:
            entry = self._add(value, f"{path}#{text}", handler)
            entry.first = first
            if not first and not handler.is_immutable:
                self._take_first(entry, value)
        return size, text

    def holders(self, entry: Origin) -> tuple[int, int]:
        """How many of the script's variables refer to an array, and how many other things outside the state."""
        count = sum(each is entry for each in self.variables.values())
        return count, max(entry.holders - count, 0)

    def sweep(self) -> None:
        """Let go of whatever nothing else refers to. A container comes before its contents."""
        for entry in self.all:
            if entry._weak is not None:
                is_used = entry._weak() is not None
            else:  # the slot and the call each refer to it
                is_used = entry._held is not ABSENT and (entry._is_kept or sys.getrefcount(entry._held) > 2)
            if not (is_used or entry.is_gone):
                entry.drop()

    def gone(self) -> list[str]:
        return [each.label for each in self.all if each.is_gone and not each.label.startswith(VARIABLES)]


def _under(path: str, parts: Iterable[tuple[Any, Any, bool]]) -> Iterator[tuple[str, Any, bool]]:
    return ((join(path, str(key) if type(key) is Member else key), each, is_so) for key, each, is_so in parts)


def _small_array(value: Any) -> OfArray | None:
    with suppress(RuntimeError, ValueError):  # a lazy or sparse tensor has no such size
        if getattr(value, "nbytes", math.inf) <= _CONSTANT_BYTES and getattr(value, "is_cpu", True):
            return first if (first := OfArray(value)).content else None
    return None


def _few_children(value: Any, handler: TypeHandler) -> list[tuple[Any, Any]] | None:
    """What lies in a short container, or in an object of the program's own."""
    if type(value) in (dict, list, tuple):
        return list(handler.children(value, Reach.CONTAINERS) or ()) if len(value) <= FEW else None
    kind: type = type(value)
    is_ours = kind in classes.NAMESPACES or not classes.is_library(kind.__module__)
    if "fields" not in handler.names or not is_ours or classes.layout(kind).getstate:
        return None
    return found if len(found := list(classes.attributes(value).items())) <= FEW else None


def _watch(entry: Origin, value: Any, is_watched: bool) -> Iterator[tuple[Any, Any, bool]]:
    """Note what an object beside the state holds. Yields what to look at next, and whether to watch that.

    Of a library's object that is no mere data, only generators and the program's own objects are watched.
    """
    handler, is_ours = entry.handler, not classes.is_library(type(value).__module__)
    if handler.is_code:
        yield from ((*each, True) for each in watching.bound(value) if is_watched)
    elif handler.changes_unseen:
        entry.is_watched = is_watched
    elif handler.is_given:
        if is_ours or (is_watched and handler.is_essential(value)):
            first = entry.first = OfAttributes(value, is_saved=False)
            entry.is_watched, arrays = True, dict(handler.children(value, Reach.ARRAYS) or ())
            yield from ((*each, True) for each in (first.watched(value, first.first()) | arrays).items())
    elif "fields" in handler.names:
        first = entry.first = OfAttributes(value)
        entry.is_watched = is_ours or (is_watched and watching.is_data(value))
        for name, each in first.first().items():
            if entry.is_watched or name[0] != "_" or is_generator(registry.handler_of(each)):
                yield name, each, entry.is_watched
        entry.first = first if entry.is_watched else None
    else:
        entry.first = fingerprints.of(value, handler) if is_watched or is_generator(handler) else None
        entry.is_watched = entry.first is not None and not handler.is_immutable
        if isinstance(value, _CONTAINERS) and watching.is_worth_entering(value):
            yield from ((*each, is_watched) for each in handler.children(value, Reach.CONTAINERS) or ())
