"""JAX: its arrays, typed keys and pytrees, and Flax's NNX objects."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from relume._state import registry, values
from relume._state.arrays import ArrayInfo, Itself, dtype_name, numpy_dtype
from relume._state.capture import Capture
from relume._state.classes import attributes
from relume._state.decode import Decoder
from relume._state.handlers.stateful import is_stateful
from relume._state.memory import Memory
from relume._state.nodes import ABSENT, STATE, ArrayNode, Node, UnsupportedError, join, type_of
from relume._state.registry import Reach
from relume._state.restore_plan import MISSING, RestorePlan, misfit, resolved
from relume._state.tree import children, describe

_Box = tuple[tuple[int, ...], tuple[int, ...]]
_SHARED_OUT_BYTES = 1 << 20


def _box(index: Any, shape: Sequence[int]) -> _Box:
    edges = [part.indices(length)[:2] for part, length in zip(index, shape, strict=True)]
    return tuple(start for start, _ in edges), tuple(stop - start for start, stop in edges)


class _ShardMemory(Memory):
    """Some rows of one device's block. They come to the host only if they are read, which a restore never does."""

    __slots__ = ("_data", "_rows")

    def __init__(self, data: Any, rows: Any, shape: Sequence[int]) -> None:
        super().__init__(shape, data.dtype.itemsize, None)
        self._data, self._rows = data, rows

    @property
    def words(self) -> Any:
        if self._words is None:
            self._words = Memory.of(np.asarray(self._data)[self._rows]).words
        return self._words


def _blocks(value: Any) -> Iterator[tuple[list[int], Memory]]:
    """What this process is to write. Of a large block that several processes have, each takes some rows."""
    indexes = {} if value.is_fully_addressable else value.sharding.devices_indices_map(value.shape)
    copies = Counter(_box(index, value.shape) for index in indexes.values())
    for shard in value.addressable_shards:
        offset, shape = box = _box(shard.index, value.shape)
        writers = copies[box] if box in copies and shard.data.nbytes >= _SHARED_OUT_BYTES else 1
        if writers > 1:
            first, last = (shape[0] * turn // writers for turn in (shard.replica_id, shard.replica_id + 1))
            rows = _ShardMemory(shard.data, slice(first, last), (last - first, *shape[1:]))
            yield [offset[0] + first, *offset[1:]], rows
        elif shard.replica_id == 0:
            yield list(offset), _ShardMemory(shard.data, ..., shape)


@dataclasses.dataclass
class _HostBlocks:
    """The blocks of an array that this process's devices are to get."""

    node: ArrayNode
    sharding: Any
    blocks: dict[_Box, np.ndarray]


class _Arrays(registry.Arrays):
    """JAX, as a library of arrays."""

    is_immutable = True

    def describe(self, value: Any) -> ArrayInfo:
        if type(value) is _HostBlocks:
            shape, dtype = value.node["shape"], numpy_dtype(value.node["dtype"])
        elif isinstance(value, jax.core.Tracer):
            raise UnsupportedError("is being traced. Save outside jax.jit")
        elif value.is_deleted():
            raise UnsupportedError("has been donated or deleted. Put each step's result back into the tracked dict")
        else:
            shape, dtype = value.shape, value.dtype
        info = ArrayInfo("jax", dtype_name(dtype), Memory(shape, dtype.itemsize, None), Itself(value))
        if type(value) is _HostBlocks:
            info.blocks = [(list(box[0]), Memory.of(each)) for box, each in value.blocks.items()]
            return info
        info.blocks, info.is_fillable, info.is_job_wide = list(_blocks(value)), False, not value.is_fully_addressable
        info.facts = {"weak": True} if value.weak_type else {}
        return info

    def allocate(self, node: ArrayNode, shape: Sequence[int], like: Any = ABSENT, tracked: Any = None) -> Any:
        dtype = numpy_dtype(node["dtype"])
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise UnsupportedError(f"is {dtype} in the checkpoint, which JAX would round. Turn jax_enable_x64 on")
        is_alike = isinstance(like, (jax.Array, jax.ShapeDtypeStruct)) and list(like.shape) == list(shape)
        # An array that was left on the default device must stay free to join others.
        sharding = like.sharding if is_alike and getattr(like, "committed", True) else None
        boxes = {((0,) * len(shape), tuple(shape))}
        if sharding is not None:
            boxes = {_box(index, shape) for index in sharding.addressable_devices_indices_map(tuple(shape)).values()}
        return _HostBlocks(node, sharding, {box: np.empty(box[1], dtype) for box in sorted(boxes)})

    def assign(self, plan: RestorePlan, value: Any, live: Any) -> Any:
        if type(value) is bytearray and len(value) == live.nbytes:
            value = np.frombuffer(value, live.dtype).reshape(live.shape)
        elif type(value) is bytearray:
            raise UnsupportedError(f"has {live.nbytes} bytes here, and {len(value)} in the checkpoint")
        return jax.device_put(value, live.sharding if live.committed and np.shape(value) == live.shape else None)

    def finish(self, filled: Any, like: Any) -> Any:
        shape, blocks = tuple(filled.node["shape"]), filled.blocks
        if filled.sharding is None:
            made = jax.device_put(*blocks.values())
        else:
            made = jax.make_array_from_callback(shape, filled.sharding, lambda index: blocks[_box(index, shape)])
        if not filled.node.get("weak"):
            return made
        # A weak type, as a Python number has, decides the dtype of whatever is computed from it.
        return jax.lax.convert_element_type_p.bind(made, new_dtype=made.dtype, weak_type=True, sharding=None)


class JaxArrayHandler(registry.TypeHandler):
    """Arrays, which come back with the sharding of the live array or `ShapeDtypeStruct` in their place."""

    types, bases = (_HostBlocks,), (jax.Array,)
    names, arrays, turn, has_identity = ("array jax",), _Arrays(), 0, False
    is_immutable = is_rebound = True


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


class KeyHandler(registry.TypeHandler):
    """Typed random keys, as their data and the name of their generator."""

    names = ("parts jax.key",)
    turn = 0
    is_immutable = is_rebound = True

    def matches(self, value: Any) -> bool:
        return _is_key(value)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        data = capture.encode(jax.random.key_data(value), join(path, "data"))
        return {"type": "parts", "kind": "jax.key", "fields": {"data": data, "impl": str(jax.random.key_impl(value))}}

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        return jax.random.wrap_key_data(decoder.value(node["fields"]["data"], path), impl=node["fields"]["impl"])

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        present = jax.random.key_data(live) if _is_key(live) and not live.is_deleted() else ABSENT
        data = plan.bind(node["fields"]["data"], present, join(path, "data"), STATE)
        if not isinstance(data, jax.Array):  # not read yet
            return live
        return jax.random.wrap_key_data(data, impl=node["fields"]["impl"])


def _check_structure(plan: RestorePlan, saved: Mapping[Any, Node], present: Mapping[Any, Any], path: str) -> None:
    """The structure is the script's, so the names and shapes must be those that were saved, at every depth."""
    for name in {**saved, **present}:
        where, live, node = join(path, name), present.get(name), saved.get(name, ABSENT)
        if plan.surgery.leaves(where):
            continue
        if name not in present:
            plan.unclaimed.append(where)
        elif name not in saved:
            plan.refuse(where, MISSING)
        elif type_of(node) == "array" and isinstance(live, jax.Array) and live.size:
            if list(live.shape) != node["shape"]:
                here = f"{live.dtype}{list(live.shape)}"
                plan.refuse(where, f"is {here} here, and {node['dtype']}{node['shape']} in the checkpoint")
        elif type_of(node) in ("dict", "tuple") and isinstance(live, (dict, tuple)) and live:
            inner = {describe(key): each for _, key, each in children(node)}
            _check_structure(plan, inner, live if isinstance(live, dict) else dict(enumerate(live)), where)


def _bind_leaves(plan: RestorePlan, node: Node, present: Mapping[str, Any], path: str) -> list[Any]:
    """New containers are built, since the script may share the live ones with other pytrees."""
    saved = node["fields"]
    _check_structure(plan, saved, _without_functions(present), path)
    return [
        plan.bind(saved[name], each, join(path, name), STATE) if name in saved else each
        for name, each in present.items()
    ]


def _has_arrays(value: Any) -> bool:
    return any(isinstance(each, (jax.Array, jax.ShapeDtypeStruct)) for each in jax.tree.leaves(value))


def _without_functions(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """An activation function that is a leaf is code, and stays the script's."""
    return {name: each for name, each in leaves.items() if not callable(each) or _has_arrays(each)}


def _one_level(value: Any) -> tuple[dict[str, Any], Any]:
    """A pytree node's children by name, and the structure that they fit into."""
    pairs, structure = jax.tree_util.tree_flatten_with_path(value, lambda each: each is not value)
    named = {jax.tree_util.keystr(key, simple=True): each for key, each in pairs}
    return named if len(named) == len(pairs) else {str(at): each for at, (_, each) in enumerate(pairs)}, structure


def _static(data: Any) -> list[Any]:
    """The plain values among what a pytree node keeps beside its children."""
    if type(data) in (tuple, list):
        return [each for item in data for each in _static(item)]
    return [data] if type(data) in (bool, int, float) else []


class PytreeHandler(registry.TypeHandler):
    """Registered pytree nodes that hold arrays, such as Flax's `TrainState`. Static fields stay the script's."""

    names = ("parts jax.pytree",)
    is_immutable = is_rebound = True

    def matches(self, value: Any) -> bool:
        kind: Any = type(value)
        is_mutable = not getattr(getattr(kind, "__dataclass_params__", None), "frozen", True)
        if is_mutable and not any(map(inspect.isroutine, attributes(value).values())):
            return False  # a dataclass of data alone is restored in place
        is_leaf = isinstance(value, (jax.Array, jax.ShapeDtypeStruct))
        return not (is_leaf or isinstance(value, tuple) or is_stateful(value)) and _has_arrays(value)

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        return _without_functions(_one_level(value)[0]).items()

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        structure = _one_level(value)[1]
        return {
            "type": "parts",
            "kind": "jax.pytree",
            "class": values.class_name(type(value)),
            "static": repr(_static(structure.node_data()[1])),
            "fields": {
                name: capture.encode(each, join(path, name)) for name, each in self.children(value, Reach.CONTAINERS)
            },
        }

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        # An import knows no classes, so its dicts fit any node that has the same children.
        is_imported = node["class"] == ["builtins", "dict"] and not jax.tree_util.all_leaves([live])
        if not is_imported and values.class_name(type(live))[1] != node["class"][1]:
            raise misfit(live, f"a {node['class'][1]}, which only the script can make,")
        present, structure = _one_level(live)
        if (static := repr(_static(structure.node_data()[1]))) != node["static"] and not is_imported:
            plan.warnings.append(
                f"{path} keeps its static fields {static}, where the checkpoint had {node['static']}. "
                "To go on as before, put the old ones back in the script."
            )
        return plan.build(_bind_leaves(plan, node, present, path), structure.unflatten)


def _flat_state(value: Any) -> Any:
    """What `sow` has noted is an output, which a fresh model does not have."""
    nnx = sys.modules["flax.nnx"]
    return nnx.to_flat_state(nnx.state(value, nnx.Not(nnx.Intermediate)))


def _variables(value: Any) -> dict[str, Any]:
    kind = sys.modules["flax.nnx"].Variable
    return {
        ".".join(map(str, key)): each.get_value() if isinstance(each, kind) else each
        for key, each in _flat_state(value)
    }


def _numbers(value: Any) -> dict[str, str]:
    """The plain numbers among the attributes of an NNX object and its parts. NNX takes them for structure."""
    nnx = sys.modules["flax.nnx"]
    parts = ((key, vars(each)) for key, each in nnx.iter_graph(value) if isinstance(each, nnx.Pytree))
    found = ((*key, name, each) for key, own in parts for name, each in own.items() if type(each) in (int, float))
    return {".".join(map(str, key)): repr(each) for *key, each in found}


def _update(value: Any, leaves: list[Any]) -> None:
    nnx = sys.modules["flax.nnx"]
    pairs = zip(_flat_state(value), leaves, strict=True)
    nnx.update(value, nnx.from_flat_state({key: resolved(new) for (key, _), new in pairs}))


class NnxHandler(registry.TypeHandler):
    """NNX's modules, optimizers, metrics and `Rngs`, which are updated in place."""

    names = ("parts jax.nnx",)
    is_given = is_always_essential = True

    def matches(self, value: Any) -> bool:
        nnx = sys.modules.get("flax.nnx")
        return isinstance(value, getattr(nnx, "Pytree", ()))

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]] | None:
        return dict.fromkeys(_variables(value)).items() if reach == Reach.PATHS else None

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        fields = {name: capture.encode(each, join(path, name)) for name, each in _variables(value).items()}
        return {"type": "parts", "kind": "jax.nnx", "static": _numbers(value), "fields": fields}

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if not self.matches(live):
            raise misfit(live, "an NNX object")
        for name, now in _numbers(live).items():
            if (before := node["static"].get(name, now)) != now and not plan.surgery.leaves(join(path, name)):
                plan.warnings.append(
                    f"{path}/{name} is no NNX variable, so it stays {now}, though it was {before}. "
                    "To have it restored, keep it in an nnx.Variable."
                )
        plan.actions.append(partial(_update, live, _bind_leaves(plan, node, _variables(live), path)))
        return live


def _info() -> dict[str, Any]:
    # Asking for a device would start the back end.
    return {"jax": jax.__version__, "jax_enable_x64": bool(jax.config.read("jax_enable_x64"))}


LIBRARY = registry.Library((KeyHandler(), JaxArrayHandler(), NnxHandler(), PytreeHandler()), info=_info)
