"""Moving parts of saved trees to other paths."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from relume._state.nodes import ABSENT, Node, type_of
from relume._state.paths import dotted, is_under, rest_of
from relume._state.tree import TABLES, WRAPPED, children, nodes_in, paths_in
from relume.errors import _OptionError


def renamed(path: str, moves: Mapping[str, str]) -> str:
    """Where `path` ends up. The longest rule that covers it counts."""
    old = max((each for each in moves if is_under(path, each)), key=len, default=None)
    return path if old is None else moves[old] + (rest_of(path, old) or "")


def rename(trees: dict[str, Node], moves: Mapping[str, str]) -> dict[str, Node]:
    """Make all the moves at once, in place. What lay at a new path gives way."""
    root = {"type": "fields", "fields": trees}
    before = list(paths_in(root, ""))
    taken = {old: _cut(root, dotted(old)) for old in sorted(moves, key=len, reverse=True)}
    for old in sorted(moves, key=lambda old: len(moves[old])):
        if not is_under(old, moves[old]):
            _cut(root, dotted(moves[old]))
        if taken[old] is not ABSENT:
            _paste(root, moves[old], taken[old])
    after = list(paths_in(root, ""))
    for old, new in moves.items():
        if any(is_under(each[1:], old) for each in before) and not any(is_under(each[1:], new) for each in after):
            raise _OptionError(
                f"{old} can't be renamed to {new}: only names and string keys can move. Rename the container that "
                "holds it, or leave it out with skip=."
            )
    for node in nodes_in(root):
        if "tie" in node:
            node["tie"] = renamed(node["tie"], moves)
        if node["type"] == "optimizer":
            for part in node.keys() & {"parameters", "own parameters", "state"}:
                moved = {
                    renamed(name, moves): each for name, each in node[part].items() if renamed(name, moves) != name
                }
                stays = (name for name in node[part] if not any(is_under(name, each) for each in moves))
                displaced = [new for old, new in moves.items() if not is_under(old, new)]
                kept = {name: node[part][name] for name in stays if not any(is_under(name, each) for each in displaced)}
                node[part] = kept | moved
    return trees


def _tables(node: Node) -> list[Any]:
    """What holds a node's named parts. A dict's node is its own."""
    if (kind := type_of(node)) in ("stateful", "registered", "graph", "subclass"):
        return _tables(node[WRAPPED[kind]])
    if kind in ("list", "tuple", "deque"):  # items can be reached, but keep their numbers
        return [{f"[{key}]": child for _, key, child in children(node)}]
    return [_Entries(node)] if kind == "dict" else [node[part] for part in TABLES.get(kind or "", ())]


class _Entries:
    """The entries of a dict's node that have strings for keys, as a table."""

    def __init__(self, node: Node) -> None:
        self._keys, self._values = node["keys"], node["values"]

    def items(self) -> list[tuple[str, Node]]:
        return [each for each in zip(self._keys, self._values, strict=True) if type(each[0]) is str]

    def pop(self, key: str) -> Node:
        self._keys.pop(at := self._keys.index(key))
        return self._values.pop(at)

    def __setitem__(self, key: str, node: Node) -> None:
        self._keys.append(key)
        self._values.append(node)


def _spelt(key: str) -> str:
    return dotted(f"/{key}")[1:]


def _empty(like: Node) -> Node:
    if type_of(like) == "module":
        return {"type": "module", "state": {}, "shards": {}, "buffers": {}, "ddp": {}}
    return {"type": "dict", "kind": "dict", "keys": [], "values": []}


def _cut(node: Node, rest: str) -> Node:
    """Take out what lies at the dotted path `rest`. Entries that only begin with it come out as a node of their own."""
    part, is_found = _empty(node), False
    for table, into in zip(_tables(node), _tables(part), strict=False):
        for key, child in list(table.items()):
            if (name := _spelt(key)) == rest:
                return table.pop(key)
            if rest.startswith(f"{name}."):
                found = _cut(child, rest[len(name) + 1 :])
                if found is not ABSENT and type_of(child) == "module" and not children(child):
                    table.pop(key)  # all of it has moved
                return found
            if name.startswith(f"{rest}."):
                into[key[len(rest) + 1 :]], is_found = table.pop(key), True
    return part if is_found else ABSENT


def _paste(node: Node, rest: str, part: Node) -> None:
    if not (tables := _tables(node)):
        return
    is_module = type_of(node) == "module"
    for key, child in [] if is_module else tables[0].items():
        if (inside := rest_of(f"/{rest}", f"/{key}")) is not None:
            return _paste(child, inside[1:], part)
    prefix = f"{dotted(rest)}." if rest else ""
    if not rest or (is_module and type_of(part) == "module"):
        for table, source in zip(tables, _tables(part), strict=False):
            for key, child in source.items():
                table[prefix + key] = child
        node.get("ddp", {}).clear()  # its bucket order has the old names
    elif is_module or "/" not in rest:
        tables[0][dotted(rest) if is_module else rest] = part
    else:
        key, _, rest = rest.partition("/")
        tables[0][key] = holder = _empty(part)
        _paste(holder, rest, part)
