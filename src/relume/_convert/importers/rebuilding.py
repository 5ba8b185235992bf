"""Data from a pickle's record: Python's containers and plain values, and whatever a table of builders adds."""

from __future__ import annotations

import datetime
import decimal
import fractions
import numbers
import pathlib
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from relume._convert.importers.pickles import Call, name_of, stand_in
from relume._convert.importers.source import Settings, Unread
from relume._format.document import FormatError
from relume._format.manifest import MAX_DEPTH

Build: TypeAlias = Callable[[Any], Any]
Builder: TypeAlias = Callable[[Call, Build], Any]
"""Makes the value that a call would have given. It may raise anything if the call is not of the usual form."""


def of_arguments(make: Callable[..., Any]) -> Builder:
    """The builder of a value that its arguments alone describe."""
    return lambda call, build: make(*map(build, call.arguments))


def as_bytes(value: str | bytes | bytearray) -> bytes | bytearray:
    """Python 2 pickled bytes as strings."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogateescape")
    if not isinstance(value, (bytes, bytearray)):
        raise TypeError("not bytes")
    return value


class Rebuilder:
    """A builder of data from the record of one pickle, with an `Unread` for each part that is none."""

    def __init__(self, builders: Mapping[str, Builder], constants: Mapping[str, Any]) -> None:
        """`constants` are the values of bare names."""
        self._builders, self._constants = {**_BUILDERS, **builders}, constants
        self._built: dict[int, tuple[Any, Any]] = {}
        self._depth = 0

    def build(self, value: Any) -> Any:
        """The data that `value` stands for."""
        if name := name_of(value):
            return self._constants.get(name, Unread(name))
        if not isinstance(value, (Call, dict, list, tuple, set, frozenset)):
            return value
        if self._depth > MAX_DEPTH - 10:
            return Unread("nested too deeply")
        if id(value) not in self._built:
            self._built[id(value)] = value, Unread("it contains itself")
            self._depth += 1
            try:
                self._built[id(value)] = value, self._call(value) if isinstance(value, Call) else self._container(value)
            finally:
                self._depth -= 1
        return self._built[id(value)][1]

    def _container(self, value: Any) -> Any:
        if isinstance(value, dict):
            return _mapping(value.items(), self.build)
        items = [*map(self.build, value)]
        return type(value)(items) if isinstance(value, (list, tuple)) else _set(type(value), items)

    def _call(self, call: Call) -> Any:
        try:
            return self._builders.get(call.name, _other)(call, self.build)
        except (FormatError, OSError, MemoryError):
            raise
        except Exception:  # its arguments may be anything
            return Unread(call.name)


def _is_key(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_key, value))
    return value is None or isinstance(value, (str, bytes, numbers.Number, pathlib.Path, *_TIMES))


def _mapping(pairs: Any, build: Build) -> dict[Any, Any]:
    found = {}
    for key, value in pairs:
        # Lightning once kept each callback's state under its class.
        key = name.rpartition(".")[2] if (name := name_of(key)) else build(key)
        found[key if _is_key(key) or isinstance(key, Unread) else Unread(f"a {type(key).__name__}")] = build(value)
    return found


def _set(kind: type, items: Any) -> Any:
    return kind(items) if all(map(_is_key, items)) else Unread("a set of objects")


def _entries(call: Call, build: Build) -> dict[Any, Any]:
    given = next((each for each in call.arguments if type(each) in (dict, list)), ())
    return _mapping([*(given.items() if isinstance(given, dict) else given), *call.entries], build)


def _deque(call: Call, build: Build) -> deque[Any]:
    items, maxlen = call.arguments or ((), None)
    return deque(map(build, [*items, *call.items]), maxlen)


def _reconstructed(call: Call, build: Build) -> Any:
    """Protocols 0 and 1 make every object through one function."""
    kind, _, content = call.arguments
    plain = stand_in(name_of(kind) or call.name)()
    plain.state = call.state
    plain.entries = [*content.items()] if type(content) is dict else []
    plain.items = content if type(content) is list else []
    return build(plain)


def _random(call: Call, build: Build) -> random.Random:
    generator = random.Random()
    generator.setstate(build(call.state))
    return generator


def _module_state(attributes: dict[str, Any], prefix: str, build: Build, depth: int) -> dict[str, Any]:
    """What torch's own `state_dict` would give of a module that was pickled whole."""

    def table(name: str) -> list[Any]:
        found = attributes[name]
        return [*found.items()] if type(found) is dict else [*(found.arguments or [[]])[0], *found.entries]

    if depth > MAX_DEPTH:
        raise ValueError("it contains itself")
    passing = build(attributes.get("_non_persistent_buffers_set", ()))
    own = (*table("_parameters"), *table("_buffers"))
    state = {prefix + name: build(each) for name, each in own if each is not None and name not in passing}
    for name, child in table("_modules"):
        state |= {} if child is None else _module_state(child.state, f"{prefix}{name}.", build, depth + 1)
    return state


def _other(call: Call, build: Build) -> Any:
    """An object of a class that is not known by name."""
    attributes = call.state if type(call.state) is dict else {}
    if call.name.startswith("omegaconf."):
        content = build(attributes["_val" if "_val" in attributes else "_content"])
        return Settings(content) if type(content) is dict else content
    if attributes.keys() >= {"_parameters", "_buffers", "_modules"}:
        return _module_state(attributes, "", build, 0)
    if call.entries:  # a subclass of dict
        return _mapping(call.entries, build)
    return build(call.items) if call.items else Unread(call.name)


def _latin(text: str, encoding: str) -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("another encoding could name a module to import")
    return text.encode("latin1")


_TIMES = (datetime.date, datetime.datetime, datetime.timedelta)
_PLAIN_TYPES = (complex, range, decimal.Decimal, fractions.Fraction, *_TIMES)
_BUILDERS: dict[str, Builder] = {
    **{f"{kind.__module__}.{kind.__name__}": of_arguments(kind) for kind in _PLAIN_TYPES},
    **dict.fromkeys(("builtins.dict", "collections.defaultdict"), _entries),
    **dict.fromkeys(
        ("argparse.Namespace", "types.SimpleNamespace", "jsonargparse._namespace.Namespace"),
        lambda call, build: Settings(build(call.state or {})),
    ),
    **dict.fromkeys(("pathlib.PosixPath", "pathlib.PurePosixPath", "pathlib.Path"), of_arguments(pathlib.Path)),
    **dict.fromkeys(
        ("pathlib.WindowsPath", "pathlib.PureWindowsPath"),
        of_arguments(lambda *parts: str(pathlib.PureWindowsPath(*parts))),
    ),
    "_codecs.encode": of_arguments(_latin),
    "builtins.bytearray": of_arguments(lambda data=b"": bytearray(as_bytes(data))),
    "builtins.bytes": of_arguments(lambda: b""),
    "builtins.frozenset": of_arguments(lambda items: _set(frozenset, [*items])),
    "builtins.set": of_arguments(lambda items: _set(set, [*items])),
    "builtins.xrange": of_arguments(range),
    "collections.Counter": lambda call, build: Counter(_entries(call, build)),
    "collections.OrderedDict": lambda call, build: OrderedDict(_entries(call, build)),
    "collections.deque": _deque,
    "copyreg._reconstructor": _reconstructed,
    "random.Random": _random,
}
