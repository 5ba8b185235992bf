"""Imported state as the snapshot that live objects would have given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import xxhash

from relume._convert.importers.source import (
    MODULE,
    NNX,
    OPTIMIZER,
    PYTREE,
    STATEFUL,
    ImportedObject,
    LazyTensor,
    Read,
    Source,
    Weights,
)
from relume._engine.events import Advance
from relume._format.container import read_blocks
from relume._state import registry
from relume._state.arrays import ArrayInfo
from relume._state.capture import Capture
from relume._state.memory import Memory
from relume._state.nodes import ENGINE, GLOBALS, Node, join
from relume._state.snapshot import Snapshot
from relume._storage import Bytes
from relume._text import some
from relume.errors import _OptionError

_ELEMENTWISE = ("exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev")
"""State of torch's optimizers that has its parameter's shape."""


class _Streamed(Memory):
    """A piece that is read from the source's files on demand, reporting progress."""

    __slots__ = ("_advance", "_read")

    def __init__(self, shape: Sequence[int], item_bytes: int, read: Read, advance: Advance) -> None:
        super().__init__(tuple(shape), item_bytes, None)
        self._read, self._advance = read, advance

    def read(self, start: int, out: Bytes) -> None:
        self._read(start, out)
        self._advance(len(out))


class _LazyHandler(registry.TypeHandler, registry.Arrays):
    """The handler of a `LazyTensor`, which is saved as the array that it stands for."""

    types, has_identity = (LazyTensor,), False

    def __init__(self, advance: Advance) -> None:
        self._advance, self.arrays = advance, self

    def describe(self, value: LazyTensor) -> ArrayInfo:
        info = ArrayInfo(value.library, value.dtype, Memory(tuple(value.shape), value.item_bytes, None), value)
        info.blocks = [
            (list(at), _Streamed(shape, value.item_bytes, read, self._advance)) for (at, shape), read in value.pieces
        ]
        return info

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        return capture.array(value, path, replicas=[0])[0]  # with an owner, its pieces make one array


class _PartHandler(registry.TypeHandler):
    """The handler of an `ImportedObject` inside another."""

    types, has_identity = (ImportedObject,), False

    def __init__(self, source: Source) -> None:
        self._source = source

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        return _node(capture, self._source, value.kind, value.value, path)


def snapshot_of(source: Source, advance: Advance) -> Snapshot:
    """Adds to `source.notes`. Unless the source has global generators, a resume leaves them alone."""
    registry.register(_LazyHandler(advance), _PartHandler(source))
    capture = Capture({}, 0, {})
    for name, part in source.objects.items():
        capture.add_tree(name, partial(_tree, capture, source, part.kind, part.value, name))
    if source.generators:
        capture.snapshot.trees[GLOBALS] = source.generators
    return capture.finish()


def _tree(capture: Capture, source: Source, kind: str, value: Any, name: str) -> Node:
    if type(value) is not tuple:
        return _node(capture, source, kind, value, name)
    items = [_node(capture, source, kind, each, join(name, at)) for at, each in enumerate(value)]
    return {"type": "tuple", "items": items} if items else []


def _node(capture: Capture, source: Source, kind: str, value: Any, path: str) -> Node:
    if kind == MODULE:
        return capture.apart(_module, capture, value, path)
    if kind == OPTIMIZER:
        return capture.apart(_optimizer, capture, source, value, path)
    if kind in (PYTREE, NNX):
        fields = {key: capture.encode(each, join(path, key)) for key, each in value.items()}
        # Unlike a dict's node, these fit only a live value with the same names and shapes.
        known: Node = {"static": {}} if kind == NNX else {"class": ["builtins", "dict"], "static": "[]"}
        return {"type": "parts", "kind": f"jax.{kind}", **known, "fields": fields}
    value = dict(value) if type(value) is Weights else value
    if kind == STATEFUL:
        return {"type": "stateful", "state": capture.apart(capture.encode, value, path)}
    return capture.encode(value, path)


def _module(capture: Capture, saved: dict[str, Any], path: str) -> Node:
    known = saved if isinstance(saved, Weights) else Weights()
    state = {key: capture.encode(each, f"{path}/{key}") for key, each in _tied(saved).items()}
    buffers = {key: state.pop(key) for key in sorted(known.optional & state.keys())}  # a module may lack those
    node = {"type": "module", "state": state, "buffers": buffers, "shards": {}, "ddp": {}}
    if known.engine:
        node["engine"] = capture.encode(known.engine, join(path, ENGINE))
    return node | {"partial": True} if known.is_partial else node


def _tied(state: dict[str, Any]) -> dict[str, Any]:
    """DCP and gathered state_dicts hold a tied weight twice. Stored once, it fits a model with or without the tie."""
    tensors = dict.fromkeys(each for each in state.values() if isinstance(each, LazyTensor))
    kinds, first = Counter((each.dtype, *each.shape) for each in tensors), dict[bytes, LazyTensor]()
    same = {each: first.setdefault(_digest(each), each) for each in tensors if kinds[(each.dtype, *each.shape)] > 1}
    return {key: same.get(each, each) if isinstance(each, LazyTensor) else each for key, each in state.items()}


def _digest(tensor: LazyTensor) -> bytes:
    digest = xxhash.xxh3_128(repr((tensor.dtype, tensor.shape, [box for box, _ in tensor.pieces])).encode())
    for (_, shape), read in tensor.pieces:
        memory = _Streamed(shape, tensor.item_bytes, read, lambda done_bytes: None)
        for block in read_blocks(memory.view, memory.size_bytes):
            digest.update(block.data)
    return digest.digest()


def _optimizer(capture: Capture, source: Source, saved: dict[str, Any], name: str) -> Node:
    """By name where the source has names that fit one module. Else by position, as torch itself would load it."""
    groups = saved["param_groups"]
    keys = [(at, str(key)) for at, group in enumerate(groups) for key in group["params"]]
    state = {str(key): entry for key, entry in saved.get("state", {}).items()}
    if len({key for _, key in keys}) < len(keys):
        raise _OptionError(f"{name} lists a parameter twice. Leave it out by choosing the rest with --take.")
    if stray := sorted(state.keys() - {key for _, key in keys}):
        raise _OptionError(
            f"{name} has state for {some(stray, 4)}, which none of its groups lists, as when pipeline stages save "
            "under one key. Leave it out by choosing the rest with --take."
        )
    is_named = all(type(key) is str for group in groups for key in group["params"])
    owners = [
        module
        for module, part in source.objects.items()
        if is_named and part.kind == MODULE and all(isinstance(part.value.get(key), LazyTensor) for _, key in keys)
    ]
    parameters, entries = {}, {}
    for position, (group, key) in enumerate(keys):
        entry = state.get(key)
        if len(owners) == 1:
            label, like = f"{owners[0]}/{key}", source.objects[owners[0]].value[key]
        else:
            known = entry if isinstance(entry, dict) else {}
            label, like = f"#{position}", next((known[each] for each in _ELEMENTWISE if each in known), None)
        parameters[label] = [group, list(like.shape) if isinstance(like, LazyTensor) else None]
        if entry:
            entries[label] = capture.encode(entry, f"{name}/{label}")
    if len(owners) != 1:
        source.notes.append(f"{name} goes by position, as in torch: give it its parameters in the order that it had.")
    settings = ({key: each for key, each in group.items() if key not in ("params", "param_names")} for group in groups)
    extra = {key: each for key, each in saved.items() if key not in ("state", "param_groups")}
    return {
        "type": "optimizer",
        "class": None,
        "by_position": len(owners) != 1,
        "groups": [capture.encode(each, f"{name}/(group {at})") for at, each in enumerate(settings)],
        "parameters": parameters,
        "state": entries,
        "extra": capture.encode(extra, name),
    }
