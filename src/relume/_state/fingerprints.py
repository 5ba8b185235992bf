"""What an object held at one moment, so that a later one can tell whether it has changed, and perhaps undo that."""

from __future__ import annotations

import math
import operator
import pickle
from collections import deque
from collections.abc import Container, Mapping
from contextlib import suppress
from inspect import ismodule
from itertools import chain, count, cycle, islice
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from relume._format.container import read_blocks
from relume._state import classes, registry, values
from relume._state.memory import SMALL_BYTES, gather
from relume._state.nodes import ABSENT, UnsupportedError
from relume._state.registry import Reach

WHOLE_BYTES = 16 << 20
"""By default, a larger array is judged by samples of it."""
_SAMPLES, _SAMPLE_BYTES = 256, 256
_WHOLE_ITEMS = 100_000
COUNTERS = (count, cycle)
"""These move unseen, so an attribute that holds one counts as changed."""
LOADING = ("state_dict", "load_state_dict", "set_extra_state", "_load_from_state_dict")
"""The methods by which an object sees to its own state."""


def is_same(first: Any, second: Any) -> bool:
    """Whether they are one object, or plain values with the same bits."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and all(map(is_same, first, second))
    return (node := values.encode(first)) is not ABSENT and repr(node) == repr(values.encode(second))


class Fingerprint:
    """What one object held."""

    items: list[Any] | None = None
    """The objects that were in it."""

    def has_changed(self, value: Any) -> bool:
        raise NotImplementedError

    def can_undo(self, value: Any) -> bool:
        return True

    def undo(self, value: Any) -> None:
        """Give the object back what it held."""
        raise NotImplementedError


class OfItems(Fingerprint):
    """A container's items. Those of a very long one are only sampled."""

    items: list[Any]

    def __init__(self, value: Any) -> None:
        self._length = len(value)
        self.items = self._items_of(value)

    def _items_of(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            return [*chain.from_iterable(islice(value.items(), _WHOLE_ITEMS))]
        if len(value) > _WHOLE_ITEMS and type(value) is list:
            return value[:: len(value) // _SAMPLES]
        return [*islice(value, _WHOLE_ITEMS)]

    def has_changed(self, value: Any) -> bool:
        now = self._items_of(value)
        return len(value) != self._length or not (
            all(map(operator.is_, now, self.items)) or all(map(is_same, now, self.items))
        )

    def can_undo(self, value: Any) -> bool:
        return self._length <= _WHOLE_ITEMS

    def undo(self, value: Any) -> None:
        value.clear()
        if isinstance(value, dict):
            for key, item in zip(self.items[::2], self.items[1::2], strict=True):
                value[key] = item
        else:
            (value.update if isinstance(value, set) else value.extend)(self.items)


def members(value: Any) -> dict[str, Any]:
    """An object's attributes, with a torch module's direct submodules. Of a class or a Python module, only its data."""
    if isinstance(value, ModuleType):  # an import of a package's submodule adds to it
        return {name: each for name, each in vars(value).copy().items() if name[:2] != "__" and not ismodule(each)}
    if isinstance(value, type):
        return {name: each for name, each in vars(value).items() if name[:2] != "__" and not hasattr(each, "__get__")}
    found = classes.attributes(value)
    return found | found["_modules"] if type(found.get("_modules")) is dict else found


def _is_view_of_flat(value: Any) -> bool:
    """Whether it is what FSDP1 leaves in the place of a parameter. Its memory is gone between two passes."""
    return hasattr(type(value), "_base") and hasattr(value._base, "_is_flat_param")


def _is_replacement(old: Any, new: Any) -> bool:
    """False for a submodule that has been removed or wrapped, as set-up code may do again at each start.

    One that has been added with parameters is left to the loading code of the module that holds it.
    """
    before, after = classes.submodules(old), classes.submodules(new)
    if old is new or not (before or after):
        return True
    is_apart = registry.can_remake(new) and {*map(id, before)}.isdisjoint(map(id, after))
    return is_apart and bool(before or not [*new.parameters(), *new.buffers()])


class OfAttributes(Fingerprint):
    """An object's attributes."""

    items: list[Any]

    def __init__(self, value: Any, *, is_saved: bool | None = None, only: Container[str] | None = None) -> None:
        """For an object with a `state_dict`, `is_saved` says whether a checkpoint has what that gives."""
        self._is_saved, self.only = is_saved, only
        found = self._all_of(value)
        self.names, self.items = tuple(found), list(found.values())
        self.hidden: dict[str, Any] | None = None
        """What its `__getstate__` blanks or leaves out."""
        if is_saved is None and classes.layout(type(value)).getstate:
            self.hidden = {name: each for name, each in classes.attributes(value).items() if name not in found}

    def _all_of(self, value: Any) -> dict[str, Any]:
        found = members(value) if self._is_saved or isinstance(value, (type, ModuleType)) else classes.attributes(value)
        if self._is_saved is not None or classes.layout(type(value)).getstate is None:
            return found
        shown = dict(registry.handler_of(value).children(value, Reach.CONTAINERS) or ())
        return {name: each for name, each in found.items() if shown.get(name, ABSENT) is each}

    def first(self) -> dict[str, Any]:
        return dict(zip(self.names, self.items, strict=True))

    def watched(self, value: Any, found: Mapping[str, Any]) -> dict[str, Any]:
        """Of some attributes: those that neither a `state_dict` nor a library sees to."""
        if self._is_saved is None:
            return {name: each for name, each in found.items() if self.only is None or name in self.only}
        kind: type = type(value)
        covered, ours = classes.mentioned(kind, *LOADING) if self._is_saved else (), classes.mentioned_by_program(kind)
        if "__dict__" in covered and not hasattr(kind, "_load_from_state_dict"):
            return {}  # it gives all that it wants saved
        is_library = classes.is_library(kind.__module__)
        is_all_ours = not any(classes.is_library(each.__module__) for each in kind.__mro__[:-1])
        return {
            name: each
            for name, each in found.items()
            if name not in covered
            and not _is_view_of_flat(each)
            and (is_all_ours or (name != "training" and (name in ours or not name.startswith("_"))))
            and not (is_library and getattr(each, "grad_fn", None) is not None)  # as weight_norm derives in each pass
        }

    def changed(self, value: Any) -> dict[str, Any]:
        """Those that differ now, with their values. A deleted one is `ABSENT`."""
        now = self._all_of(value)
        counters = {name: each for name, each in now.items() if type(each) in COUNTERS}
        if tuple(now) == self.names and all(map(operator.is_, now.values(), self.items)):
            return self.watched(value, counters) if counters else {}
        first = self.first()
        found = {name: now.get(name, ABSENT) for name in first | now}
        for name in list(found) if "_modules" in first else ():
            if not _is_replacement(first.get(name), found[name]):
                del found[name]
        return self.watched(
            value, counters | {key: each for key, each in found.items() if not is_same(first.get(key, ABSENT), each)}
        )


class OfArray(Fingerprint):
    """An array's bytes if they are few, and else their checksum. Of a device's array, only its count of writes."""

    def __init__(self, value: Any, whole_bytes: float = WHOLE_BYTES) -> None:
        self._whole_bytes = whole_bytes
        self.size_bytes = 0
        self.content = self._content_of(value)

    def _content_of(self, value: Any) -> tuple[Any, bytes] | None:
        if plain := registry.plain(value):
            memory, form = plain[2], (plain[0].node["dtype"], plain[0].node["shape"])
        elif (info := registry.try_describe(value)) and len(info.blocks) == 1 and info.is_fillable:
            memory, form = info.blocks[0][1], (info.dtype, info.shape)
        else:
            return None
        self.size_bytes = size_bytes = memory.size_bytes
        if memory.device is None and size_bytes <= SMALL_BYTES:
            gather([memory], [0], copy := np.empty(size_bytes, np.uint8))
            return form, copy.tobytes()
        checksum, scratch = xxhash.xxh3_128(), np.empty(_SAMPLE_BYTES, np.uint8)
        if memory.device is None and size_bytes <= self._whole_bytes:
            for data in read_blocks(memory.view, size_bytes):
                checksum.update(data.data)
            return form, checksum.digest()
        starts = range(0, size_bytes - _SAMPLE_BYTES, size_bytes // _SAMPLES // 8 * 8) if memory.device is None else ()
        if starts and (flat := memory.flat) is not None:  # at once, since a start may sample hundreds of arrays
            checksum.update(np.ndarray((len(starts), _SAMPLE_BYTES), np.uint8, flat, 0, (starts[1], 1)).tobytes())
        else:
            for start in starts:
                checksum.update(memory.view(start, _SAMPLE_BYTES, scratch).data)
        with suppress(RuntimeError):  # a tensor of inference mode counts no writes
            checksum.update(b"%d" % getattr(value, "_version", 0))
        return form, checksum.digest()

    def has_changed(self, value: Any) -> bool:
        return self._content_of(value) != self.content

    def can_undo(self, value: Any) -> bool:
        now = self._content_of(value)
        is_alike = now is not None and self.content is not None and now[0] == self.content[0]
        return is_alike and self.size_bytes <= SMALL_BYTES and getattr(value, "is_cpu", True)

    def undo(self, value: Any) -> None:
        if (info := registry.describe(value)) and self.content:
            info.blocks[0][1].write(0, np.frombuffer(self.content[1], np.uint8))


class OfGenerator(Fingerprint):
    """A random generator's state."""

    def __init__(self, value: Any, handler: Any) -> None:
        self._handler, self._node = handler, handler.encode(value)

    def has_changed(self, value: Any) -> bool:
        return bool(self._handler.encode(value) != self._node)

    def undo(self, value: Any) -> None:
        self._handler.restore(value, self._node)


def _has_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


class _Outliner(pickle.Pickler):
    """Writes all that lies in a value, for a checksum alone. Pickle goes through plain containers far faster."""

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        return list, (), [id(type(value)), _outline(value)]


def _outline(value: Any) -> Any:
    handler = registry.handler_of(value)
    if _has_objects(value):
        return value.tolist()
    if handler.arrays:
        content = OfArray(value, whole_bytes_of(value)).content
        return content and (content[0], xxhash.xxh3_128_digest(content[1]))  # since pickle holds on to it
    if is_generator(handler):
        return handler.encode(value)  # type: ignore[attr-defined]
    if handler.is_immutable and (node := values.encode(value)) is not ABSENT:
        return node
    if handler.is_code or handler.is_given or classes.is_dataset(value):
        return id(value)
    if "reduced" in handler.names:
        return reduced_state(value) or id(value)
    return [*chain.from_iterable(handler.children(value, Reach.CONTAINERS) or ())]


def reduced_state(value: Any) -> Any:
    """What pickle would make an object from. None for one that it refuses, and for an iterator."""
    with suppress(Exception):
        return None if hasattr(type(value), "__next__") else value.__reduce_ex__(5)[1:3]  # 5 copies no buffers
    return None


def _checksum(value: Any) -> bytes | None:
    checksum = xxhash.xxh3_128()
    try:
        _Outliner(SimpleNamespace(write=checksum.update), pickle.HIGHEST_PROTOCOL).dump(value)
    except (RuntimeError, UnsupportedError, pickle.PicklingError):  # it is too deep, or a thread is changing it
        return None
    return checksum.digest()


class OfContents(Fingerprint):
    """A checksum of all that lies in an object whose parts have no fingerprints of their own."""

    def __init__(self, value: Any) -> None:
        self._checksum = _checksum(value)

    def has_changed(self, value: Any) -> bool:
        return self._checksum is None or _checksum(value) != self._checksum

    def can_undo(self, value: Any) -> bool:
        return False


def whole_bytes_of(value: Any) -> float:
    """Up to what size an array is read whole where no change may be missed. A file's may exceed all memory."""
    is_constant = isinstance(value, np.ndarray) and (0 in value.strides or not value.flags.writeable)
    return WHOLE_BYTES if is_constant or isinstance(value, np.memmap) else math.inf


def exactly(value: Any, handler: registry.TypeHandler, *, with_contents: bool) -> Fingerprint | None:
    """As `of`, but with no samples. `with_contents`, it also tells of changes inside a container's items."""
    first = of(value, handler, whole_bytes_of(value))
    if type(first) is OfItems and first.can_undo(value):
        with_contents = with_contents and not values.JSON_TYPES.issuperset(map(type, first.items))
    return OfContents(value) if with_contents or _has_objects(value) else first


def is_generator(handler: registry.TypeHandler) -> bool:
    return hasattr(handler, "reseed")


def of(value: Any, handler: registry.TypeHandler, whole_bytes: float = WHOLE_BYTES) -> Fingerprint | None:
    """None for an object whose changes can't be told."""
    if handler.arrays:
        return OfArray(value, whole_bytes)
    if "fields" in handler.names:
        return OfAttributes(value)
    if type(value) in handler.types and isinstance(value, (dict, list, set, deque)):
        return OfItems(value)
    with suppress(UnsupportedError):
        return OfGenerator(value, handler) if is_generator(handler) else None
    return None
