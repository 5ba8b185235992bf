"""The values that the script's variables lead to, each as a short text.

Only attributes are read. No `state_dict` or property of the script's is called, since that might change something, or
wait for other ranks.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from relume._script import kinds
from relume._script.samples import sample
from relume._state import classes, fingerprints, registry

_MAX_DEPTH, _MAX_ITEMS, _MAX_LETTERS = 8, 64, 60
_LIBRARY_DEPTH = 4  # further in lies the library's machinery
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_HIDDEN = ("__", "_relume")
_CODE = (FunctionType, MethodType, type)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class Owner(NamedTuple):
    """An object that would be tracked as a whole."""

    kind: str
    """One of `kinds.BY_NATURE`, "object" for any other of a library's, "array", "container" or "value"."""
    name: str
    type: str


class Leaf(NamedTuple):
    """One value, and the way to it."""

    root: str
    """The variable."""
    name: str
    """Such as `sim.clock["t"]`."""
    owner: Owner
    text: str
    """Equal in two processes if the value is."""
    is_in_output: bool = False
    """Whether it lies in an object of the script's that looks like a log, since that holds a file or another handle."""


class Path(NamedTuple):
    """The way from a variable to a value."""

    root: str
    name: str
    depth: int = 0
    owner: Owner | None = None
    is_in_output: bool = False

    def inner(self, suffix: str) -> Path:
        return self._replace(name=self.name + suffix, depth=self.depth + 1)

    def owned_by(self, value: Any, kind: str) -> Path:
        return self._replace(owner=Owner(kind, self.name, type(value).__name__))


def _checksum(text: str) -> str:
    return f"#{xxhash.xxh32_hexdigest(text.encode(errors='replace'))}"


def _text_of(value: Any) -> str:
    """A string may be a secret."""
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return _checksum(text) if isinstance(value, (str, bytes)) or len(text) > _MAX_LETTERS else text


class Scanner:
    """A breadth-first walk, which stays out of what `is_saved`. It goes into each object once."""

    def __init__(
        self,
        is_saved: Callable[[Any], bool],
        most_values: int = 10_000,
        most_bytes: int = 64 << 20,
        whole_bytes: int = 16 << 20,
    ) -> None:
        """Arrays over `whole_bytes` are sampled, and so are all once `most_bytes` have been read."""
        self._is_saved, self._values_left, self._bytes_left = is_saved, most_values, most_bytes
        self._whole_bytes = whole_bytes
        self._found: dict[str, Leaf] = {}
        self._seen: dict[int, Any] = {}
        self._waiting: deque[tuple[Any, Path]] = deque()

    def run(self, variables: dict[str, Any], only: Container[str] | None = None) -> dict[str, Leaf]:
        """The leaves, by their names. `only` has all the names on the way to those that are wanted."""
        self._found, self._waiting = {}, deque((value, Path(name, name)) for name, value in variables.items())
        while self._waiting and self._values_left > 0:
            value, path = self._waiting.popleft()
            if only is None or path.name in only:
                self._values_left -= 1
                with suppress(Exception):  # an odd object costs a hint, and must not end the script
                    self._visit(value, path)
        return self._found

    def _note(self, path: Path, kind: str, value: Any, text: str) -> None:
        owner = path.owner or Owner(kind, path.name, type(value).__name__)
        self._found[path.name] = Leaf(path.root, path.name, owner, text, path.is_in_output)

    def _visit(self, value: Any, path: Path) -> None:
        if isinstance(value, _PLAIN):
            return self._note(path, "value", value, _text_of(value))
        if isinstance(value, ModuleType) or (isinstance(value, (type, FunctionType)) and not _bound(value)):
            return None  # most of a script's variables are, so this comes first
        if id(value) in self._seen or path.depth > _MAX_DEPTH or self._is_saved(value):
            return None
        self._seen[id(value)] = value
        if isinstance(value, kinds.CONTAINERS) and not kinds.kind_of(value):
            return self._container(value, path)
        if registry.handler_of(value).arrays:
            return self._array(value, path)
        return self._object(value, path)

    def _array(self, value: Any, path: Path) -> None:
        if (live := registry.describe(np.asarray(value) if isinstance(value, np.ndarray) else value)) is not None:
            whole_bytes = self._whole_bytes if self._bytes_left > 0 else 0
            self._bytes_left -= min(sum(memory.size_bytes for _, memory in live.blocks), self._whole_bytes)
            text = f"{live.dtype}{live.shape} #{sample(live, whole_bytes).checksum}"
            self._note(path, "array" if math.prod(live.shape) > 1 else "value", value, text)

    def _container(self, value: Any, path: Path) -> None:
        is_table, is_set = isinstance(value, dict), isinstance(value, (set, frozenset))
        text = f"{len(value)} items"
        entries = () if is_set else value.items() if is_table else enumerate(value)
        if len(value) > _MAX_ITEMS and not is_set:
            items = value.values() if is_table else value
            ends = [*itertools.islice(items, 256), *itertools.islice(reversed(items), 256)]
            text += f" {_checksum(repr([each for each in ends if isinstance(each, _PLAIN)]))}"
        if not (is_table and 0 < len(value) <= _MAX_ITEMS and all(type(key) is str for key in value)):
            self._note(path, "container", value, text)
        for index, (key, item) in enumerate(itertools.islice(entries, _MAX_ITEMS if len(value) <= _MAX_ITEMS else 4)):
            self._waiting.append((item, path.inner(f"[{(key if isinstance(key, _PLAIN) else index)!r}]")))

    def _object(self, value: Any, path: Path) -> None:
        kind = kinds.kind_of(value)
        if classes.is_dataset(value) and not kinds.is_own(value):
            return
        if not isinstance(value, _CODE):
            if hasattr(type(value), "__next__") and kinds.draws_on(value, self._is_saved):
                return
            if kinds.is_output(value):
                if kinds.is_handle(value) or not kinds.is_own(value):
                    return
                path = path._replace(is_in_output=True)
            if path.owner is None and (kind or not (kinds.is_own(value) or type(value) in classes.NAMESPACES)):
                path = path.owned_by(value, kind or "object")
                path = path if kind else path._replace(depth=max(path.depth, _MAX_DEPTH - _LIBRARY_DEPTH))
        self._enter(value, kind, path)

    def _enter(self, value: Any, kind: str | None, path: Path) -> None:
        """Note where an object stands, and have its parts visited."""
        parts = _bound(value) if isinstance(value, _CODE) else _parts(value, kind)
        if kind == "generator":
            self._note(path, kind, value, f"#{registry.handler_of(value).checksum(value)}")  # type: ignore[attr-defined]
        elif kind in ("loader", "scheduler"):
            self._note(path, kind, value, position(value))
        self._waiting += [(parts[name], path.inner(f".{name}")) for name in parts if not name.startswith(_HIDDEN)]


def position(value: Any) -> str:
    """Where an iterator stands, if it tells."""
    if isinstance(value, itertools.count):
        return repr(value)
    is_builtin = type(value).__module__ == "builtins"
    return f"{left} left" if is_builtin and (left := operator.length_hint(value, -1)) >= 0 else ""


def _bound(code: Any) -> dict[str, Any]:
    """The data that one of the script's classes, methods or closures carries."""
    if isinstance(code, MethodType):
        return {"self": code.__self__}
    if classes.is_library(code.__module__):
        return {}
    if isinstance(code, type):
        return fingerprints.members(code)
    cells = zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)
    return {**{name: cell.cell_contents for name, cell in cells}, **vars(code)}


def _parts(value: Any, kind: str | None) -> dict[str, Any]:
    """What to look into, by name."""
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return {} if frame is None or classes.is_library(frame.f_globals.get("__name__")) else dict(frame.f_locals)
    if kind == "optimizer":
        return {"state": tuple(itertools.islice(value.state.values(), _MAX_ITEMS))}
    parts = classes.attributes(value)
    if kind == "module":
        tables = [parts.pop(name, {}) for name in _MODULE_TABLES]
        parts = {name: each for name, each in parts.items() if name != "training" and not name.endswith("_hooks")}
        parts = {name: each for name, each in parts.items() if not name.startswith("_") or kinds.is_own(value)}
        return parts | {name: each for table in tables for name, each in table.items()}
    if kind == "scheduler":
        parts.pop("optimizer", None)
    return {} if kind == "generator" else parts
