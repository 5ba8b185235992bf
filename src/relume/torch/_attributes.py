"""What an iterable carries from one epoch to the next: the data in its attributes, and in those of its parts."""

from __future__ import annotations

import copy
import operator
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from relume._script.selection import refusals
from relume._state import registry
from relume._state.fingerprints import is_generator, is_same
from relume._state.origins import is_plain

_MAX_DEPTH, _MAX_PARTS, _MAX_ITEMS, _MAX_BYTES = 4, 64, 1 << 20, 16 << 20
_GENERATOR, _ARRAY, _ITEMS, _ORDER, _VALUE = "generator", "array", "items", "order", "value"
_HUGGING_FACE = "_starting_state_dict"
"""All that one of its datasets keeps between passes."""
Entry = list[Any]
"""One of those kinds, and what an attribute holds."""


def library_of(value: Any) -> set[str]:
    """The packages that its class and those before it come from."""
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}


def _places(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each attribute's path, table and name."""
    if isinstance(value, (list, tuple)) and len(value) <= _MAX_PARTS:
        inner: dict[Any, Any] = dict(enumerate(value))
    elif hasattr(type(value), "__iter__") and hasattr(value, "__dict__") and not isinstance(value, torch.Tensor):
        table = vars(value)
        inner = {
            name: each for name, each in table.items() if name == _HUGGING_FACE or "datasets" not in library_of(value)
        }
        yield from ((path + name, table, name) for name in inner)
    else:
        return
    for name, each in inner.items() if depth < _MAX_DEPTH else ():
        yield from _places(each, f"{path}{name}.", depth + 1)


def _entry(value: Any) -> Entry | None:
    """A copy that is as shallow as will do. None for what is no data, or is too large."""
    if is_plain(value):
        return [_VALUE, value]
    if is_generator(handler := registry.handler_of(value)):
        return [_GENERATOR, handler.encode(value)]  # type: ignore[attr-defined]
    if type(value) in (list, deque, set, dict) and len(value) <= _MAX_ITEMS:
        return [_ITEMS, [*value.items()] if type(value) is dict else list(value)]
    if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and value.nbytes <= _MAX_BYTES:
        return [_ARRAY, value.detach().clone()]
    return [_ARRAY, value.copy()] if type(value) is np.ndarray and value.nbytes <= _MAX_BYTES else None


def _is_alike(first: Entry, second: Entry) -> bool:
    (kind, old), (other, new) = first, second
    if kind != other:
        return False
    if kind == _ARRAY:
        bits = (
            each.contiguous().view(-1).view(torch.uint8).numpy() if type(each) is torch.Tensor else each
            for each in (old, new)
        )
        return bool(old.shape == new.shape and operator.eq(*(each.tobytes() for each in bits)))
    if kind == _ITEMS:
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(is_same, old, new)))
    return bool(old == new) if kind == _GENERATOR else is_same(old, new)


def _put(table: dict[str, Any], name: str, kind: str, saved: Any) -> None:
    live = table[name]
    if kind == _GENERATOR:
        if is_generator(handler := registry.handler_of(live)):
            handler.restore(live, saved)  # type: ignore[attr-defined]
    elif kind == _ITEMS and type(live) in (list, deque, set, dict):
        live.clear()
        (live.update if type(live) in (set, dict) else live.extend)(saved)
    else:
        table[name] = copy.deepcopy(saved) if kind == _ARRAY else copy.copy(saved)


class Attributes:
    """They are noted as the script has made them, so that a checkpoint needs only what has changed."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable
        self._first = self._entries()

    def _entries(self) -> dict[str, Entry]:
        return {path: entry for path, table, name in _places(self._iterable) if (entry := _entry(table[name]))}

    def changes(self) -> dict[str, Entry]:
        found = {}
        for path, entry in self._entries().items():
            if (first := self._first.get(path)) and _is_alike(first, entry):
                continue
            places = (
                {id(each): at for at, each in enumerate(first[1])} if first and first[0] == entry[0] == _ITEMS else {}
            )
            if places and all(id(each) in places for each in entry[1]):  # it has been shuffled
                found[path] = [_ORDER, np.array([places[id(each)] for each in entry[1]], np.int64)]
            elif not refusals(path, entry[1]):
                found[path] = entry
        return found

    def rewind(self, changes: Mapping[str, Entry]) -> None:
        """Put them back to when they gave those."""
        for path, table, name in list(_places(self._iterable)):
            wanted = changes.get(path) or self._first.get(path)
            if wanted and wanted[0] == _ORDER:
                wanted = [_ITEMS, [self._first[path][1][at] for at in wanted[1]]]
            if wanted and not ((now := _entry(table[name])) and _is_alike(wanted, now)):
                _put(table, name, *wanted)

    def unset(self) -> list[tuple[dict[str, Any], str, Any]]:
        """The table, name and value of each that is None, zero or False."""
        places = ((table, name, table[name]) for _, table, name in _places(self._iterable))
        return [each for each in places if each[2] is None or (type(each[2]) in (int, bool) and not each[2])]
