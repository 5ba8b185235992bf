"""Walking a saved tree without live objects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from relume._state import values
from relume._state.nodes import ABSENT, ENGINE, ArrayNode, Node, UnsupportedError, join, type_of

WRAPPED = {"stateful": "state", "registered": "state", "graded": "value", "long bytes": "array"}
"""The types that stand for what one of their fields holds."""
TABLES = {
    "fields": ("fields",),
    "parts": ("fields",),
    "module": ("state", "shards", "buffers"),
    "optimizer": ("state",),
}


class Child(NamedTuple):
    """A node inside another."""

    part: str
    """The parent's field that holds it."""
    key: Node
    """What it adds to the path; `ABSENT` for nothing."""
    node: Node


def children(node: Node) -> list[Child]:
    """What lies directly inside a node. Every walk of a tree goes through this."""
    kind = type_of(node)
    if kind in ("list", "tuple", "deque"):
        return [Child("items", *each) for each in enumerate(node if type(node) is list else node["items"])]
    if kind == "dict":
        return [Child("values", *each) for each in zip(node["keys"], node["values"], strict=True)]
    if kind == "each":
        return [Child("values", ABSENT, each) for each in node["values"]]
    if kind == "sparse":
        return [Child(part, f"({part})", node[part]) for part in ("indices", "values")]
    found = [Child(part, *each) for part in TABLES.get(kind or "", ()) for each in node[part].items()]
    if kind == "optimizer":
        groups = (Child("groups", f"(group {at})", each) for at, each in enumerate(node["groups"]))
        return [*groups, *found, Child("extra", ABSENT, node["extra"])]
    if kind == "module" and "engine" in node:
        found.append(Child("engine", ENGINE, node["engine"]))
    if kind in WRAPPED:
        found.append(Child(WRAPPED[kind], ABSENT, node[WRAPPED[kind]]))
    return [*found, Child("gradient", "(grad)", node["gradient"])] if kind == "graded" else found


def arrays_in(node: Node, skip: Collection[str] = ()) -> Iterator[ArrayNode]:
    """Every array node under `node`, leaving out the parts named in `skip`."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if type(node) is list:  # of plain values, as often as not
            waiting += [each for each in reversed(node) if type(each) in (dict, list)]
        elif type_of(node) == "array":
            yield node
        else:
            waiting += [child.node for child in reversed(children(node)) if child.part not in skip]


def path_of(path: str, child: Child) -> str:
    """A child's path, given its parent's."""
    if child.key is ABSENT:
        return path
    # An optimizer's state goes by its parameter's path, slash included.
    return f"{path}/{child.key}" if child.part == "state" and "/" in child.key else join(path, describe(child.key))


def with_children(node: Node, change: Callable[[Child], Node]) -> Node:
    """A copy of a node, in which `change` has replaced each of its `children`."""
    if type(node) is list:
        return [*map(change, children(node))]
    parts: dict[str, Any] = {}
    for child in children(node):
        if child.part in ("items", "groups") or (child.part == "values" and node["type"] != "sparse"):
            parts.setdefault(child.part, []).append(change(child))
        elif child.part in TABLES.get(node["type"], ()):
            parts.setdefault(child.part, {})[child.key] = change(child)
        else:
            parts[child.part] = change(child)
    return node | parts if parts else node


def paths_in(node: Node, path: str) -> Iterator[str]:
    """`path`, and the paths of all that lies in its node, but for the items of a list of plain values."""
    yield path
    for child in children(node) if type(node) is not list or any(map(type_of, node)) else ():
        yield from paths_in(child.node, path_of(path, child)) if child.part != "gradient" else ()


def describe(node: Any) -> Any:
    """The outline of a saved value: its containers and plain values, and each array's shape and dtype."""
    if type(node) is list:
        return [*map(describe, node)]
    if type(node) is not dict:
        return node
    kind = node["type"]
    if kind in ("array", "sparse"):
        return {"shape": tuple(node["shape"]), "dtype": node.get("values", node)["dtype"]}
    if kind in ("dict", "fields", "parts", "module"):
        return {_hashable(describe(key)): describe(each) for part, key, each in children(node) if part != "buffers"}
    if kind in ("list", "tuple", "deque", "set", "frozenset"):
        return (tuple if kind == "tuple" else list)(map(describe, node["items"]))
    if kind == "optimizer":
        state = {name: describe(child) for name, child in node["state"].items()}
        return {"state": state, "param_groups": describe(node["groups"])}
    if kind in (*WRAPPED, "each"):  # the last as the first rank had it
        return describe(children(node)[0].node)
    if kind == "generator":
        return {"generator": node["kind"]}
    try:  # a type with a dot is a library's own, which a reader need not have
        return node.get("text", node.get("parts")) if "." in kind else values.decode(node)
    except UnsupportedError:
        return node.get("text")


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, (list, tuple)) else repr(key) if isinstance(key, dict) else key
