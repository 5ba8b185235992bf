"""Walking a saved tree without live objects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from relume._state import values
from relume._state.nodes import ABSENT, ENGINE, SHALLOW, ArrayNode, Node, UnsupportedError, join, type_of

WRAPPED = {
    **{"stateful": "state", "registered": "state", "long bytes": "array"},
    **dict.fromkeys(("graded", "graph", "subclass"), "value"),
}
"""The types that stand for what one of their fields holds."""
TABLES = {
    **dict.fromkeys(("fields", "parts", "reduced"), ("fields",)),
    "module": ("state", "shards", "buffers"),
    "optimizer": ("state",),
    "changed": ("attributes", "contents", "made"),
}
FURTHER = {
    "module": ("engine", ENGINE),
    "graded": ("gradient", "(grad)"),
    "subclass": ("attributes", "(attributes)"),
    "dict": ("function", "(factory)"),
}
"""A further field that a type may have, and what it adds to the path."""


class Child(NamedTuple):
    """A node inside another."""

    part: str
    """The parent's field that holds it."""
    key: Node
    """What it adds to the path; `ABSENT` for nothing."""
    node: Node


def is_plain(node: Node) -> bool:
    """Whether it is a value that can name an entry in a path."""
    if type(node) is not dict:
        return type(node) is not list
    if node["type"] in ("tuple", "frozenset"):
        return "label" not in node and "origin" not in node and all(map(is_plain, node["items"]))
    return node["type"] in values.NAMES or node["type"] in ("torch.dtype", "torch.device", "torch.Size")


def _slots(node: Node) -> list[tuple[str, Any, Node]]:
    """For each child: the field that holds it, its index there or `ABSENT`, and its key."""
    kind = type_of(node) or ""
    if kind in ("list", "tuple", "deque", "set", "frozenset"):
        return [("items", at, at) for at, each in enumerate(node["items"]) if "set" not in kind or not is_plain(each)]
    if kind == "each":
        return [("values", at, ABSENT) for at in range(len(node["values"]))]
    if kind == "sparse":
        return [(part, ABSENT, f"({part})") for part in ("indices", "values")]
    found: list[tuple[str, Any, Node]] = [(part, name, name) for part in TABLES.get(kind, ()) for name in node[part]]
    for at, key in enumerate(node["keys"] if kind == "dict" else ()):
        is_name = is_plain(key)
        found += [("values", at, key)] if is_name else [("keys", at, f"(key {at})"), ("values", at, f"(entry {at})")]
    if kind == "optimizer":
        groups = (("groups", at, f"(group {at})") for at in range(len(node["groups"])))
        return [*groups, *found, ("extra", ABSENT, ABSENT)]
    if kind in WRAPPED:
        found.append((WRAPPED[kind], ABSENT, ABSENT))
    if kind in FURTHER and FURTHER[kind][0] in node:
        found.append((FURTHER[kind][0], ABSENT, FURTHER[kind][1]))
    return found + [("deep", at, f"(deep {at})") for at in range(len(node["deep"]) if kind == "graph" else 0)]


def children(node: Node) -> list[Child]:
    """What lies directly inside a node. Every walk of a tree goes through this."""
    if type(node) is list:
        return [Child("items", *each) for each in enumerate(node)]
    return [Child(part, key, node[part] if at is ABSENT else node[part][at]) for part, at, key in _slots(node)]


def nodes_in(node: Node, skip: Collection[str] = ()) -> Iterator[Node]:
    """`node` and all under it that are no plain JSON, leaving out the parts named in `skip`."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if type(node) is list:  # of plain values, as often as not
            waiting += [each for each in reversed(node) if type(each) in (dict, list)]
        elif type(node) is dict:
            yield node
            if node["type"] == "fields":
                waiting += [each for each in reversed(node["fields"].values()) if type(each) in (dict, list)]
            elif node["type"] != "array":
                waiting += [child.node for child in reversed(children(node)) if child.part not in skip]


def arrays_in(node: Node, skip: Collection[str] = ()) -> Iterator[ArrayNode]:
    """Every array node under `node`, leaving out the parts named in `skip`."""
    return (each for each in nodes_in(node, skip) if each["type"] == "array")


def root_of(tree: Node) -> Node:
    """A tree's top. What lies deep in it is found by its labels."""
    return tree["value"] if type_of(tree) == "graph" else tree


class Labels:
    """The nodes that others refer to. They are looked for only once one is asked for."""

    def __init__(self, trees: Iterable[Node]) -> None:
        self._trees = list(trees)
        self._nodes: dict[str, Node] = {}

    def __getitem__(self, label: str) -> Node:
        while label not in self._nodes and self._trees:
            for node in nodes_in(self._trees.pop()):
                if "label" in node:
                    self._nodes.setdefault(node["label"], node)
        if label not in self._nodes:
            raise UnsupportedError(f"is the same object as {label}, which has not been loaded")
        return self._nodes[label]

    def note(self, node: Node) -> None:
        """Where the ranks differ, a label stands for the version that was read last."""
        self._nodes[node["label"]] = node


def unfolded(trees: Mapping[str, Node]) -> dict[str, Node]:
    """Trees that each stand by themselves, for a reader. Only modules and small containers are repeated in one."""
    labels = Labels(trees.values())

    def unfold(node: Node, depth: int, present: set[str | None]) -> Node:
        if type_of(node) == "ref" and depth < SHALLOW:
            target = labels[node["to"]]
            if node["to"] not in present or target["type"] in ("module", "optimizer") or _is_small(target):
                present.update(each.get("label") for each in nodes_in(target))
                node = target
        is_open = type_of(node) not in (None, "array") and depth < 2 * SHALLOW
        return with_children(node, lambda child: unfold(child.node, depth + 1, present)) if is_open else node

    return {
        name: unfold(tree, 0, {each.get("label") for each in nodes_in(tree)})
        if any(each["type"] == "ref" for each in nodes_in(tree))
        else tree
        for name, tree in trees.items()
    }


def _is_small(node: Node) -> bool:
    """Whether it is a container of a few values, which refers to nothing else."""
    inside = [each["type"] for each in islice(nodes_in(node), 65)]
    return len(inside) < 65 and not {"ref", "fields"} & set(inside) and len(children(node)) < 65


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
    for (part, at, _), child in zip(_slots(node), children(node), strict=True):
        if at is ABSENT:
            parts[part] = change(child)
        else:
            (parts.get(part) or parts.setdefault(part, node[part].copy()))[at] = change(child)
    return node | parts if parts else node


def as_one_had(node: Node, rank: int | None = None) -> Node:
    """A merged tree as that rank had it, or else the first."""
    if type_of(node) != "each":
        return with_children(node, lambda child: as_one_had(child.node, rank))
    return next(each for ranks, each in zip(node["ranks"], node["values"], strict=True) if rank in (None, *ranks))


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
    if kind == "ref":
        return {"same as": node["to"]}
    if kind == "code":
        return node["text"]
    if kind == "appended":
        return {"file": node["name"], "length": node["length"]}
    if kind in ("dict", "fields", "parts", "module", "reduced"):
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
