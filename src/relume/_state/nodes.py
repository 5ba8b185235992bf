"""The nodes of a saved tree. Each is JSON, and docs/format.md says what its fields mean."""

from __future__ import annotations

import re
from typing import Any, TypeAlias, TypedDict

from relume._state import classes

Node: TypeAlias = Any
"""Null, a boolean, a number, a string, a list of nodes, or an object with a "type"."""

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "<absent>"})()
"""Stands for no value, where None is one."""

GLOBALS, GIVEN, GUARD, CHANGED = RESERVED = ("(generators)", "(given)", "(guard)", "(changed)")
"""Relume's own trees: the global generators, what the script gave at its start, what the guard has learned, and what
the run has changed beside the tracked state."""

SHALLOW = 32
"""How deep a walk goes before it puts an object aside, to take it up again with an empty stack and a short path."""
DEEP = re.compile(r"/\(deep (\d+)\)$")
"""The end of such a path."""

MARKS = ("label", "origin")
"""The fields that say which object a node is, and not what it holds."""

DIRECT, CONTAINER, STATE, COPY, PRIVATE = range(5)
"""Where a value lies: tracked by name, in a container, or in what a `state_dict()` returned. The last two are as
`STATE`, but for code that must be handed arrays which no live one shares, or which nothing shares at all."""

ENGINE = "(engine)"
"""In a module's paths: what the engine around it holds."""


class UnsupportedError(Exception):
    """A value that can't be saved or filled. The walk that catches this adds its path."""


class UnknownTypeError(UnsupportedError):
    """A value of a type that needs a handler."""

    def __init__(self, kind: type, why: str) -> None:
        self.kind, self.why, name = kind, why, classes.public_name(kind)
        remedy = "Keep it out of the tracked objects, and make it anew after resume()"
        if name and not name.startswith("builtins."):
            start = f"import {name[: -len(kind.__qualname__) - 1]}; " if "." in name else ""
            remedy = (
                f"Say how to save it: {start}relume.register({name}, to_state=lambda value: {{...}}, "
                "from_state=lambda state, current: ...). Or keep it out of the tracked objects"
            )
        super().__init__(f"is a {classes.full_name(kind)}, which {why}. {remedy}")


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
    idle: bool
    sharded: str
    axes: list[int | None]
    weak: bool
    view: list[Any]
    alias: str
    origin: str | None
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


# "class" is a keyword, so this can't be written as a class.
SequenceNode = TypedDict(
    "SequenceNode", {"type": str, "items": list[Node], "maxlen": int | None, "class": list[str]}, total=False
)


def type_of(node: Node) -> str | None:
    """A node's type; None for a plain JSON value."""
    kind: str | None = node["type"] if type(node) is dict else "list" if type(node) is list else None
    return kind


def bare(node: Node) -> Node:
    """A node without its `MARKS`."""
    if type(node) is not dict or not ("label" in node or "origin" in node):
        return node
    found = {key: each for key, each in node.items() if key not in MARKS}
    return found["items"] if found["type"] == "list" and len(found) == 2 else found


def marked(node: Node, marks: dict[str, Any]) -> Node:
    """The reverse of `bare`. Only what is no plain JSON value takes marks."""
    if not marks or type(node) not in (dict, list):
        return node
    return ({"type": "list", "items": node} if type(node) is list else node) | marks


def join(path: str, key: Any) -> str:
    """The path of an entry. Keys that could be mistaken for others, such as 1 for "1", get brackets."""
    if type(key) is str and key and key[0] != "[" and "/" not in key and key.isprintable():
        return f"{path}/{key}"
    return f"{path}/[{hex(key) if type(key) is int and key.bit_length() > 4000 else ascii(key)}]"
