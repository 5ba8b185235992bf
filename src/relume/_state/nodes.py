"""The nodes of a saved tree. Each is JSON, and docs/format.md says what its fields mean."""

from __future__ import annotations

from typing import Any, TypeAlias, TypedDict

Node: TypeAlias = Any
"""Null, a boolean, a number, a string, a list of nodes, or an object with a "type"."""

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "<absent>"})()
"""Stands for no value, where None is one."""

GLOBALS, GIVEN, GUARD = RESERVED = ("(generators)", "(given)", "(guard)")
"""Relume's own trees: the global generators, what the script gave at its start, and what the guard has learned."""

ENGINE = "(engine)"
"""In a module's paths: what the engine around it holds."""


class UnsupportedError(Exception):
    """A value that can't be saved or filled. The walk that catches this adds its path."""


def unknown_type(kind: type, why: str) -> UnsupportedError:
    """The error for a value that needs a handler, with the call that gives it one."""
    return UnsupportedError(
        f"is a {kind.__module__}.{kind.__qualname__}, which is {why}. Give it state_dict() and load_state_dict(), or "
        f"say how to save it: relume.register({kind.__name__}, to_state=lambda value: {{...}}, "
        f"from_state=lambda state, current: {kind.__name__}(...))"
    )


class LargerError(UnsupportedError):
    """A live array that the saved one would fit into."""


class ArrayNode(TypedDict, total=False):
    """An array. Its bytes lie in pieces, which are found by `key` and by `domain`, its owner."""

    type: str
    key: str
    domain: int
    library: str
    dtype: str
    item_bytes: int
    shape: list[int]
    digest: str
    lead: bool
    same: bool
    order: list[int]
    broadcast: bool
    part: list[int]
    device: str
    trains: str
    spent: bool
    sharded: str
    axes: list[int | None]
    weak: bool
    within: list[int]
    """Never stored: the saved shape, where `shape` has been grown."""


class DictNode(TypedDict, total=False):
    """A dict. Once ranks are merged, `partial` lists the entries that only some of them had."""

    type: str
    kind: str
    keys: list[Node]
    values: list[Node]
    factory: str | None
    partial: list[int]


class ModuleNode(TypedDict, total=False):
    """A torch module, as tables by name. Once ranks are merged, `holders` has those of the buffers that some lack."""

    type: str
    state: dict[str, Node]
    buffers: dict[str, Node]
    shards: dict[str, Node]
    ddp: dict[str, Any]
    engine: Node
    adapters: dict[str, Any]
    holders: dict[str, list[int]]
    partial: bool


class EachNode(TypedDict):
    """A value that differed between the saved ranks: each version, and who had it. It is never stored."""

    type: str
    ranks: list[list[int]]
    values: list[Node]


# "class" is a keyword, so these can't be written as classes.
SequenceNode = TypedDict(
    "SequenceNode", {"type": str, "items": list[Node], "maxlen": int | None, "class": list[str]}, total=False
)
FieldsNode = TypedDict("FieldsNode", {"type": str, "class": list[str], "fields": dict[str, Node]})


def type_of(node: Node) -> str | None:
    """A node's type; None for a plain JSON value."""
    kind: str | None = node["type"] if type(node) is dict else "list" if type(node) is list else None
    return kind


def join(path: str, key: Any) -> str:
    """The path of an entry. Keys that could be mistaken for others, such as 1 for "1", get brackets."""
    if type(key) is str and key and key[0] != "[" and "/" not in key and key.isprintable():
        return f"{path}/{key}"
    return f"{path}/[{key!a}]"
