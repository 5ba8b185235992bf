"""The trees of several saved ranks as one, for a job of another layout.

What all ranks agree on stays as it is. Modules and optimizers become the union of their parts, as
pipeline stages and ZeRO need. Anything else that differs becomes an "each" node, for a rule or the
user to settle.
"""

from __future__ import annotations

from typing import Any

from relume._format.document import dumps
from relume._state.nodes import MARKS, Node, bare, marked, type_of
from relume._state.reducers import Reducers, is_splittable, split
from relume._state.tree import TABLES, WRAPPED, Child, arrays_in, path_of, with_children

Variant = tuple[list[int], Any]
"""The ranks that saved a node, and the node."""

_UNIONS = {
    "module": ("state", "buffers", "shards"),
    "optimizer": ("parameters", "state"),
    "changed": TABLES["changed"],
}
_MORE = ("deep", "attributes")
_COMPOUND = {"dict", "list", "tuple", "deque", "fields", "parts", "reduced", "sparse", *WRAPPED}


def merge(variants: list[Variant], prefer: int | None, name: str, rules: Reducers) -> Any:
    """`prefer` is a rank whose own version settles any difference."""
    for ranks, node in variants:
        _name_owner(node, prefer if prefer in ranks else ranks[0])
    is_gathering = bool(rules.gathering) and sum(len(ranks) for ranks, _ in variants) > 1
    if prefer is None and (is_gathering or rules.has_split):
        variants = [(ranks, _set_apart(node, ranks, name, rules, is_gathering)) for ranks, node in variants]
    return _merge(sorted(variants, key=lambda variant: (prefer not in variant[0], variant[0][0])), prefer)


def _name_owner(node: Any, rank: int) -> None:
    for array in arrays_in(node):
        array.setdefault("domain", rank)


def _set_apart(node: Any, ranks: list[int], path: str, rules: Reducers, is_gathering: bool) -> Any:
    """Make "each" nodes of the values that a reducer must see even if the ranks happen to agree."""
    kind, is_split = type_of(node), rules.has_split and rules.find(path) is split

    def inner(child: Child) -> Node:
        is_apart = kind not in _UNIONS or child.part in ("state", "buffers")
        return _set_apart(child.node, ranks, path_of(path, child), rules, is_gathering) if is_apart else child.node

    is_open = kind in ("dict", "stateful", "registered", "fields", "graph", "subclass", *_UNIONS)
    if is_open or (kind == "parts" and is_split and not is_splittable(node)):
        return with_children(node, inner)
    is_gathered = (
        is_gathering
        and kind not in ("graded", "generator", "ref", "code")
        and not _is_job_wide(node)
        and rules.gathering.names(path)
    )
    if is_splittable(node) if is_split else is_gathered:
        marks = {key: node[key] for key in MARKS if key in node} if type(node) is dict else {}
        return {"type": "each", "ranks": [ranks], "values": [bare(node)]} | marks
    return with_children(node, inner) if kind in ("list", "tuple") and rules.has_split else node


def _merge(variants: list[Variant], prefer: int | None) -> Any:
    """Which object a node is has no bearing on whether the ranks agree. The first rank's word counts."""
    if len(variants) == 1:
        return variants[0][1]
    marks = {key: node[key] for _, node in reversed(variants) if type(node) is dict for key in MARKS if key in node}
    if "origin" in marks and not (type(first := variants[0][1]) is dict and "origin" in first):
        del marks["origin"]
    return marked(_merge_bare([(ranks, bare(node)) for ranks, node in variants], prefer), marks)


def _merge_bare(variants: list[Variant], prefer: int | None) -> Any:
    variants = _with_idle_following(variants)
    first = variants[0][1]
    if all(type_of(node) == "each" for _, node in variants):
        return first | {part: [each for _, node in variants for each in node[part]] for part in ("ranks", "values")}
    if prefer not in variants[0][0]:
        variants = _without_used_gradients(variants)
    merged = _merge_alike(variants, prefer) if len({_outline(node) for _, node in variants}) == 1 else None
    if merged is not None:
        return merged[0]
    if prefer in variants[0][0]:
        return first
    return {
        "type": "each",
        "ranks": [ranks for ranks, _ in variants],
        "values": [node for _, node in variants],
    }


def _with_idle_following(variants: list[Variant]) -> list[Variant]:
    """A rank that holds nothing of an array can't tell whether that has a gradient, so the others' word counts."""
    if not any(type(node) is dict and "idle" in node for _, node in variants):
        return variants
    graded = {_outline(node["value"]): node for _, node in variants if type_of(node) == "graded"}
    return [
        (ranks, graded.get(_outline(node), node) if type(node) is dict and "idle" in node else node)
        for ranks, node in variants
    ]


def _without_used_gradients(variants: list[Variant]) -> list[Variant]:
    """Gradients that await no step are no reason for a conflict. Where the ranks differ in them, they are left out."""
    used = [type_of(node) == "graded" and (node.get("spent") or node["gradient"] == "zeros") for _, node in variants]
    if not any(used) or (
        all(used) and len({(_outline(node), *map(_outline, arrays_in(node["gradient"]))) for _, node in variants}) == 1
    ):
        return variants
    return [
        (ranks, _as_spent(node["value"]) if is_used else node)
        for (ranks, node), is_used in zip(variants, used, strict=True)
    ]


def _as_spent(node: Any) -> Any:
    return node | {"spent": True} if type_of(node) == "array" else node


def _outline(node: Any) -> Any:
    """What must be equal for two nodes to be merged part by part."""
    if type(node) is list:
        return "list", len(node)
    if type(node) is not dict:
        return type(node), repr(node)
    kind = node["type"]
    if kind == "array":
        # A checksum proves two arrays equal; without one, they must be the very same array.
        source = "lead" if node.get("lead") else node.get("digest") or (node["key"], node["domain"])
        return kind, node["dtype"], tuple(node["shape"]), source
    if kind in _UNIONS:
        return kind
    if kind in _COMPOUND:
        parts = ("keys", "values", "items", "fields", "state", "value", "gradient", "indices", "array", *_MORE)
        same = {key: value for key, value in node.items() if key not in parts}
        return dumps([same, len(node.get("items", ())), sorted(node.get("fields", ()))])
    return dumps(node)


def _merge_alike(variants: list[Variant], prefer: int | None) -> tuple[Any] | None:
    first = variants[0][1]

    def part(key: Any, among: list[Variant] = variants) -> Any:
        return _merge([(ranks, node[key]) for ranks, node in among], prefer)

    def table(key: str) -> Node:
        holders: dict[str, list[Variant]] = {}
        for ranks, node in variants:
            for name, child in node[key].items():
                holders.setdefault(name, []).append((ranks, child))
        return {name: _merge(held, prefer) for name, held in holders.items()}

    if type(first) is list:
        return ([part(index) for index in range(len(first))],)
    kind = type_of(first)
    if kind in _UNIONS:
        merged = first | {key: table(key) for key in _UNIONS[kind]}
        if kind == "module":
            holders = {
                name: [rank for ranks, node in variants if name in node["buffers"] for rank in ranks]
                for name in merged["buffers"]
                if not all(name in node["buffers"] for _, node in variants)
            }
            merged["holders"] = holders
            if engines := [each for each in variants if "engine" in each[1]]:
                merged["engine"] = part("engine", engines)
        if kind == "module" and prefer in variants[0][0]:
            _withhold_ambiguous(merged["state"], variants)
        if kind == "optimizer":
            if prefer in variants[0][0]:
                merged["own parameters"] = first["parameters"]
            merged["extra"] = part("extra")
            merged["groups"] = [
                part(
                    index,
                    [(ranks, node["groups"]) for ranks, node in variants if index < len(node["groups"])],
                )
                for index in range(max(len(node["groups"]) for _, node in variants))
            ]
        return (merged,)
    if kind == "dict":
        return _merge_dicts(variants, prefer)
    if kind in ("fields", "parts", "reduced"):
        return (first | {"fields": table("fields")},)
    if kind in _COMPOUND:
        keys = [
            key for key in ("items", "state", "value", "gradient", "indices", "values", "array", *_MORE) if key in first
        ]
        return (first | {key: part(key) for key in keys},)
    return (first,)


def _withhold_ambiguous(state: Node, variants: list[Variant]) -> None:
    """Keep the first variant's rank from taking entries of a module that uses its names for other values.

    Pipeline stages that each count their layers from 0 can't be split anew: no name says which layer is meant.
    """
    own_ranks, own = variants[0][0], variants[0][1]["state"]
    for ranks, node in variants[1:]:
        theirs = node["state"]
        others = theirs.keys() - own.keys()
        if others and any(_is_other_array(own[name], theirs[name]) for name in theirs.keys() & own.keys()):
            for name in others:
                state[name] = {"type": "each", "ranks": [ranks, own_ranks], "values": [theirs[name]] * 2}


def _is_other_array(one: Any, other: Any) -> bool:
    outlines = [[*map(_outline, arrays_in(node, skip=("gradient",)))] for node in (one, other)]
    return outlines[0] != outlines[1]


def _merge_dicts(variants: list[Variant], prefer: int | None) -> tuple[Any] | None:
    holders: dict[str, tuple[Any, list[Variant]]] = {}
    for ranks, node in variants:
        for key, child in zip(node["keys"], node["values"], strict=True):
            holders.setdefault(dumps(key), (key, []))[1].append((ranks, child))
    rows = list(holders.values())
    partial = [index for index, (_, held) in enumerate(rows) if len(held) < len(variants)]
    if not all(_is_job_wide(child) for index in partial for _, child in rows[index][1]):
        return None
    merged = {"keys": [key for key, _ in rows], "values": [_merge(held, prefer) for _, held in rows]}
    return (variants[0][1] | merged | {"partial": partial},)


def _is_job_wide(node: Any) -> bool:
    """Whether a value belongs to the job, so that it is no conflict if only some ranks had it."""
    if type_of(node) == "parts":
        return any(map(_is_job_wide, node["fields"].values()))
    return type(node) is dict and (node["type"] in _UNIONS or "sharded" in node)
