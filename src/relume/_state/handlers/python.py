"""Which containers there are, and what lies in them. Saving and restoring walk them alike."""

from __future__ import annotations

import argparse
import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (int, float, list, dict, set, str, deque, Counter)}
NAMESPACES = (SimpleNamespace, argparse.Namespace)
_MAPPING_TYPES = frozenset(MAPPINGS.values())


def join(path: str, key: Any) -> str:
    """The path of an entry. Keys that could be mistaken for others, such as 1 for "1", get brackets."""
    if type(key) is str and key and key[0] != "[" and "/" not in key and key.isprintable():
        return f"{path}/{key}"
    return f"{path}/[{key!a}]"


def is_stateful(value: Any) -> bool:
    return (
        callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
        and not isinstance(value, type)
    )


def is_namedtuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def has_fields(kind: type) -> bool:
    return kind in NAMESPACES or dataclasses.is_dataclass(kind)


def fields(value: Any) -> dict[str, Any]:
    """A dataclass's or namespace's attributes, those set outside its declared fields included."""
    declared = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    found = {name: getattr(value, name) for name in declared if hasattr(value, name)}
    found.update(getattr(value, "__dict__", {}))
    found.pop("__orig_class__", None)
    return found


def entries(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values of a container that can hold objects; None for anything else."""
    kind = type(value)
    if kind in _MAPPING_TYPES:
        items: Iterable[tuple[Any, Any]] = value.items()
        return items
    if kind in (list, tuple, deque) or is_namedtuple(kind):
        return enumerate(value)
    return fields(value).items() if has_fields(kind) and not is_stateful(value) else None
