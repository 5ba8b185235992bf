"""What the script holds besides its tracked state: its variables, and the objects that they lead to.

Only attributes are read. No `state_dict` or property of the script's is called, since that might
change something, or wait for other ranks.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import os
import sys
import sysconfig
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from relume._drill.checksums import Checksums, array_text, json_checksum, shorten
from relume._drill.trace import Variable
from relume._state import registry
from relume._state.classes import attributes
from relume._state.generators import GeneratorHandler
from relume._state.handlers.objects import has_fields

_MAX_VALUES = 100_000
_MAX_DEPTH = 12
_MAX_ITEMS = 64
_MAX_CHUNKS = 4
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_OURS = ("relume", "sitecustomize")
_LIBRARIES = {*_OURS, *sys.stdlib_module_names, "torch", "lightning", "transformers", "accelerate"}
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_HIDDEN = ("__", "_relume")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@functools.cache
def is_users(module_name: str) -> bool:
    """Whether a module is the script's own, and not an installed one."""
    path = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    if module_name in ("__main__", "__mp_main__"):
        return True
    if not isinstance(path, str) or not os.path.isabs(path) or module_name.partition(".")[0] in _OURS:
        return False
    return not path.startswith(_STANDARD) and "site-packages" not in path and "dist-packages" not in path


def running_frames() -> list[FrameType]:
    """The caller's frame and those that have led to it, innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


def _scopes() -> Iterator[tuple[str, dict[str, Any]]]:
    """The script's running functions, outermost first, and then its modules."""
    for frame in reversed(running_frames()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES and frame.f_code.co_name != "<module>":
            yield f"{frame.f_code.co_name}() in {os.path.basename(frame.f_code.co_filename)}", frame.f_locals
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and is_users(name):
            yield os.path.basename(vars(module).get("__file__") or name), vars(module)


def _kind_of(value: Any) -> str | None:
    """The kinds of object that belong in a checkpoint."""
    kind = type(value)
    for name in {"module", "optimizer"}.intersection(registry.handler_of(value).names):
        return name
    is_stateful = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    names = " ".join(each.__name__ for each in kind.__mro__)
    if is_stateful and "Schedule" in names:
        return "scheduler"
    if "DataLoader" in names or (is_stateful and ("Loader" in names or "Sampler" in names)):
        return "loader"
    if hasattr(kind, "__next__") and not hasattr(kind, "read"):
        return "loader"
    return "stateful" if is_stateful else None


class _Path(NamedTuple):
    """The way from one of the script's variables to a value."""

    name: str
    where: str
    root: str
    depth: int = 0
    owner: tuple[str, str, str] | None = None
    """The kind, name and type of the object that this is a part of."""

    def inner(self, suffix: str) -> _Path:
        return self._replace(name=self.name + suffix, depth=self.depth + 1)


class _Scanner:
    """A bounded, breadth-first walk over the script's objects."""

    def __init__(self, checksums: Checksums) -> None:
        self.found: dict[str, Variable] = {}
        self._checksums = checksums
        self._tracked = {id(value): name for name, value in checksums.objects.items()}
        self._seen: dict[int, Any] = {}
        self._waiting: deque[tuple[Any, _Path]] = deque()

    def run(self) -> dict[str, Variable]:
        # Tracked objects first, so that their parts go by the names that the checkpoint has.
        for name, value in self._checksums.objects.items():
            self._waiting.append((value, _Path(name, "", name, owner=("attribute", name, type(value).__name__))))
        self._drain()
        for where, scope in _scopes():
            names = [name for name in scope if isinstance(name, str) and not name.startswith("__")]
            self._waiting += [(scope[name], _Path(name, where, f"{where}:{name}")) for name in names]
        self._drain()
        return self.found

    def _drain(self) -> None:
        for _ in range(_MAX_VALUES):
            if not self._waiting:
                return
            with suppress(Exception):  # an odd object costs a hint, and must not end the script
                self._visit(*self._waiting.popleft())
        self._waiting.clear()

    def _note(self, path: _Path, kind: str, value: Any, text: str, *, is_own: bool = False) -> None:
        owner = (kind, path.name, type(value).__name__) if is_own or path.owner is None else path.owner
        self.found[f"{path.where}:{path.name}"] = Variable(path.name, path.where, path.root, *owner, text)

    def _visit(self, value: Any, path: _Path) -> None:
        if isinstance(value, _PLAIN):
            self._note(path, "value", value, shorten(repr(value)))
        elif (handler := registry.handler_of(value)).turn == 0:
            self._array(value, path)
        elif path.where and not path.depth and id(value) in self._tracked:
            self._note(path, "tracked", value, self._tracked[id(value)])
        elif id(value) not in self._seen and path.depth <= _MAX_DEPTH and not isinstance(value, ModuleType):
            self._seen[id(value)] = value
            if isinstance(handler, GeneratorHandler):
                self._note(path, "generator", value, json_checksum(handler.encode(value)), is_own=True)
            elif isinstance(value, (dict, list, tuple, deque, set, frozenset)):
                self._container(value, path)
            else:
                self._object(value, path)

    def _array(self, value: Any, path: _Path) -> None:
        live = registry.describe(np.asarray(value) if isinstance(value, np.ndarray) else value)
        if live is None or live.span is None:
            return
        if (saved := self._checksums.path_at(live.span)) is not None:
            if path.owner is None:
                self._note(path, "tracked", value, saved)
            return
        text = array_text(live.dtype, live.shape, (memory for _, memory in live.blocks), _MAX_CHUNKS)
        self._note(path, "array" if math.prod(live.shape) > 1 else "value", value, text)

    def _container(self, value: Any, path: _Path) -> None:
        is_table = isinstance(value, dict)
        if len(value) > _MAX_ITEMS or isinstance(value, (set, frozenset)):
            items = value.values() if is_table else () if isinstance(value, (set, frozenset)) else value
            ends = [*itertools.islice(items, 256), *itertools.islice(reversed(items), 256)]
            plain = [repr(each) for each in ends if isinstance(each, _PLAIN)]
            self._note(path, "value", value, f"{len(value)} items {json_checksum(plain)}")
            return
        if isinstance(value, (list, deque)) or not value:
            self._note(path, "value", value, f"{len(value)} items")
        for index, (key, item) in enumerate(value.items() if is_table else enumerate(value)):
            self._waiting.append((item, path.inner(f"[{(key if isinstance(key, _PLAIN) else index)!r}]")))

    def _object(self, value: Any, path: _Path) -> None:
        kind = None if id(value) in self._tracked else _kind_of(value)
        if kind == "loader" and hasattr(type(value), "__next__") and self._draws_on_tracked(value):
            kind = None
        is_part = path.owner is not None and (kind in ("stateful", "module", path.owner[0]))
        if kind is not None and not is_part:
            path = path._replace(owner=(kind, path.name, type(value).__name__))
        if kind == "loader":
            self._position(value, path)
        parts = _parts(value, is_state=kind is not None)
        self._waiting += [(parts[name], path.inner(f".{name}")) for name in parts if not name.startswith(_HIDDEN)]

    def _draws_on_tracked(self, iterator: Any) -> bool:
        """An iterator over a tracked loader is new after a restart, and has lost nothing by that."""
        frame = getattr(iterator, "gi_frame", None) if isinstance(iterator, GeneratorType) else None
        parts = frame.f_locals if frame else attributes(iterator)
        return any(id(each) in self._tracked and _kind_of(each) == "loader" for each in parts.values())

    def _position(self, value: Any, path: _Path) -> None:
        if isinstance(value, itertools.count):
            self._note(path, "loader", value, repr(value))
        elif type(value).__module__ == "builtins" and (left := operator.length_hint(value, -1)) >= 0:
            self._note(path, "loader", value, f"{left} left")
        elif not hasattr(type(value), "state_dict"):
            self._note(path, "plain loader", value, "", is_own=True)


def _is_users_own(value: Any) -> bool:
    return any(is_users(kind.__module__) for kind in type(value).__mro__)


def _parts(value: Any, *, is_state: bool) -> dict[str, Any]:
    """What to look into, by name. Of a library's objects, that is only those that hold state."""
    if isinstance(value, type):
        return dict(vars(value)) if is_users(value.__module__) else {}
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return dict(frame.f_locals) if frame and is_users(frame.f_globals.get("__name__", "")) else {}
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, FunctionType):
        cells = (value.__closure__ or ()) if is_users(value.__module__) else ()
        return {name: cell.cell_contents for name, cell in zip(value.__code__.co_freevars, cells, strict=False)}
    if "module" in registry.handler_of(value).names:
        parts = {name: each for name, each in attributes(value).items() if not name.endswith("_hooks")}
        tables = [parts.pop(name) for name in _MODULE_TABLES]
        parts = {name: each for name, each in parts.items() if not name.startswith("_") or _is_users_own(value)}
        return parts | {name: each for table in tables for name, each in table.items()}
    if "optimizer" in registry.handler_of(value).names:
        entries = itertools.islice(value.state.values(), _MAX_ITEMS)
        return {"state": tuple(entries), "param_groups": tuple(value.param_groups)}
    return attributes(value) if is_state or _is_users_own(value) or has_fields(type(value)) else {}


def find_variables(checksums: Checksums) -> dict[str, Variable]:
    """All that the script holds now, by scope and name."""
    return _Scanner(checksums).run()
