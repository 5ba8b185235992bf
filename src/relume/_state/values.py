"""Plain values, as JSON that gives back the same type and bits."""

from __future__ import annotations

import base64
import datetime
import decimal
import enum
import fractions
import math
import pathlib
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from relume._format.document import FormatError
from relume._state.arrays import dtype_name, numpy_dtype
from relume._state.nodes import ABSENT, Node, UnsupportedError

_TEXT_TYPES: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "path": (type(pathlib.Path()), str, pathlib.Path),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
}
_TEXT_NAMES = {entry[0]: name for name, entry in _TEXT_TYPES.items()}
_PARTS_TYPES: dict[str, type] = {"range": range, "fraction": fractions.Fraction, "timedelta": datetime.timedelta}
JSON_TYPES = frozenset((type(None), bool, int, float, str))
TYPES = (*JSON_TYPES, bytes, complex, *_TEXT_NAMES, *_PARTS_TYPES.values())
NAMES = ("int", "float", "complex", "bytes", "str", "scalar", "dtype", "enum", *_TEXT_TYPES, *_PARTS_TYPES)


def to_text(data: bytes) -> str:
    """Bytes as base64."""
    return base64.b64encode(data).decode()


def from_text(text: str) -> bytes:
    """The reverse of `to_text`."""
    return base64.b64decode(text, validate=True)


def encode(value: Any) -> Any:
    """The node for a plain value, or `ABSENT` if it is not one."""
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if value.bit_length() < 64 else {"type": "int", "hex": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"type": "float", "hex": struct.pack(">d", value).hex()}
    if kind is str:
        if value.isprintable() or not any("\ud800" <= letter <= "\udfff" for letter in value):
            return value
        return {"type": "str", "base64": to_text(value.encode("utf-8", "surrogatepass"))}
    if kind is bytes:
        return {"type": "bytes", "base64": to_text(value)}
    if kind is complex:
        return {"type": "complex", "hex": struct.pack(">dd", value.real, value.imag).hex()}
    if isinstance(value, np.generic):
        return {
            "type": "scalar",
            "dtype": dtype_name(np.asarray(value).dtype),
            "base64": to_text(np.asarray(value).tobytes()),
        }
    return _encode_rare(value)


def _is_offset(zone: Any) -> bool:
    """Whether a time's text says all about its zone."""
    return zone is None or (type(zone) is datetime.timezone and len(zone.__getinitargs__()) == 1)  # type: ignore[attr-defined]


def _encode_rare(value: Any) -> Any:
    kind = type(value)
    if kind is datetime.datetime and (value.fold or not _is_offset(value.tzinfo)):
        return ABSENT
    if name := _TEXT_NAMES.get(kind):
        return {"type": name, "text": _TEXT_TYPES[name][1](value)}
    if kind is range:
        return {"type": "range", "parts": [*map(encode, (value.start, value.stop, value.step))]}
    if kind is fractions.Fraction:
        return {"type": "fraction", "parts": [*map(encode, value.as_integer_ratio())]}
    if kind is datetime.timedelta:
        return {"type": "timedelta", "parts": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, np.dtype):
        return {"type": "dtype", "text": dtype_name(value)}
    if isinstance(value, enum.Enum) and value.name in kind.__members__:
        return {"type": "enum", "class": class_name(kind), "text": value.name}
    return ABSENT


def decode(node: Any, live: Any = ABSENT) -> Any:
    """The plain value of a node. `live` may show which class an enum has."""
    if type(node) is not dict:
        return node
    kind = node["type"]
    if kind == "int":
        return int(node["hex"], 16)
    if kind == "float":
        return struct.unpack(">d", bytes.fromhex(node["hex"]))[0]
    if kind == "complex":
        return complex(*struct.unpack(">dd", bytes.fromhex(node["hex"])))
    if kind == "bytes":
        return from_text(node["base64"])
    if kind == "str":
        return from_text(node["base64"]).decode("utf-8", "surrogatepass")
    if kind == "scalar":
        return np.frombuffer(bytearray(from_text(node["base64"])), numpy_dtype(node["dtype"]))[0]
    if kind in _TEXT_TYPES:
        return _TEXT_TYPES[kind][2](node["text"])
    if kind in _PARTS_TYPES:
        return _PARTS_TYPES[kind](*(int(decode(part)) for part in node["parts"]))
    if kind == "dtype":
        return numpy_dtype(node["text"])
    if kind == "enum":
        members = find_class(node, live, enum.Enum, lambda found: True).__members__  # type: ignore[attr-defined]
        if node["text"] not in members:
            raise UnsupportedError(f"was {node['class'][1]}.{node['text']}, which no longer exists; define it again")
        return members[node["text"]]
    raise FormatError(f"a value has the unknown type {kind[:40]!r}")


def class_name(kind: type) -> list[str]:
    """A class as a file names it."""
    return [kind.__module__, kind.__qualname__]


def find_class(node: Node, live: Any, base: type, is_fit: Callable[[type], bool]) -> type:
    """The class of a saved value, among those that the program has itself defined or imported."""
    module, name = node["class"]
    if type(live).__qualname__ == name and isinstance(live, base) and is_fit(type(live)):
        return type(live)
    found, seen, waiting = [], set(), [base]
    while waiting:
        kind = waiting.pop()
        if id(kind) not in seen:
            seen.add(id(kind))
            waiting += type.__subclasses__(kind)
            if kind.__qualname__ == name and is_fit(kind):
                found.append(kind)
    exact = [kind for kind in found if kind.__module__ == module]
    if exact or len(found) == 1:
        return (exact or found)[0]
    raise UnsupportedError(f"was a {module}.{name}; define or import that class first")
