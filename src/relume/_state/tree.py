"""Walking a saved tree without live objects."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from relume._state import values
from relume._state.arrays import Node, UnsupportedError

# Where each type of node keeps its children. A table maps names to nodes, and is no node itself.
_CHILDREN = {
    "dict": ("values",),
    "list": ("items",),
    "tuple": ("items",),
    "deque": ("items",),
    "stateful": ("state",),
    "graded": ("value", "gradient"),
    "sparse": ("indices", "values"),
    "long bytes": ("array",),
    "each": ("values",),
    "optimizer": ("groups", "extra"),
}
_TABLES = {"fields": ("fields",), "module": ("state", "buffers", "shards"), "optimizer": ("state",)}


def arrays_in(node: Any, skip: Collection[str] = ()) -> Iterator[Node]:
    """Every array node under `node`, leaving out the parts named in `skip`."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if type(node) is list:
            waiting += reversed(node)
        elif type(node) is dict:
            kind = node["type"]
            if kind == "array":
                yield node
            else:
                waiting += [node[part] for part in _CHILDREN.get(kind, ()) if part not in skip]
                waiting += [list(node[part].values()) for part in _TABLES.get(kind, ()) if part not in skip]


def describe(node: Any) -> Any:
    """The outline of a saved value: its containers and plain values, and each array's shape and dtype."""
    if type(node) is list:
        return [*map(describe, node)]
    if type(node) is not dict:
        return node
    kind = node["type"]
    if kind in ("array", "sparse"):
        return {"shape": tuple(node["shape"]), "dtype": node.get("values", node)["dtype"]}
    if kind == "dict":
        return {
            _hashable(describe(key)): describe(child) for key, child in zip(node["keys"], node["values"], strict=True)
        }
    if kind in ("list", "tuple", "deque", "set", "frozenset"):
        return (tuple if kind == "tuple" else list)(map(describe, node["items"]))
    if kind in ("fields", "module"):
        tables = [node["fields"]] if kind == "fields" else [node["state"], node["shards"]]
        return {name: describe(child) for table in tables for name, child in table.items()}
    if kind == "optimizer":
        state = {name: describe(child) for name, child in node["state"].items()}
        return {"state": state, "param_groups": describe(node["groups"])}
    if kind in ("stateful", "graded", "long bytes"):
        return describe(node[_CHILDREN[kind][0]])
    if kind == "each":  # as the first rank had it
        return describe(node["values"][0])
    if kind == "generator":
        return {"generator": node["kind"]}
    try:
        return node.get("text", node.get("parts")) if kind.startswith("torch.") else values.decode(node)
    except UnsupportedError:
        return node.get("text")


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, (list, tuple)) else repr(key) if isinstance(key, dict) else key
