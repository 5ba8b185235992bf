"""One description for every kind of live array, and new arrays to a saved description."""

from __future__ import annotations

import array
import functools
import json
import sys
from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np

from relume._format.document import FormatError
from relume._format.manifest import MOST_ARRAY_BYTES, MOST_AXES, check_extent
from relume._state.memory import Memory
from relume._state.shard import Shard, _misfit
from relume.errors import _missing_extra

Node: TypeAlias = dict[str, Any]

_PLAIN_ARRAYS = (np.ndarray, np.memmap)


class UnsupportedError(Exception):
    """A value that can't be saved or filled. The walker that catches this adds its path."""


class ArrayInfo:
    """What this rank holds of an array."""

    __slots__ = (
        "blocks",
        "dtype",
        "facts",
        "identity",
        "is_fillable",
        "item_bytes",
        "library",
        "mesh",
        "shape",
        "span",
    )

    def __init__(self, library: str, dtype: str, memory: Memory, identity: Hashable) -> None:
        self.library = library
        self.dtype = dtype
        self.item_bytes = memory.item_bytes
        self.shape = list(memory.shape)
        """The global shape."""
        self.blocks: list[tuple[list[int], Memory]] = [([0] * len(self.shape), memory)]
        """Offsets and memory. Only a strided DTensor has several."""
        self.identity = identity
        """Equal for two arrays that are the very same memory."""
        self.span: tuple[str, int, int] | None = None
        """The device, and the addresses that it lies between."""
        self.facts: Node | None = None
        """What else it takes to allocate its like."""
        self.mesh: tuple[list[int], list[int]] | None = None
        """For a DTensor, the torch ranks that hold it, and those that hold the same blocks as this one."""
        self.is_fillable = True

    def note(self, **facts: Any) -> None:
        self.facts = {**(self.facts or {}), **facts}


@functools.cache
def torch_support() -> Any:
    try:
        from relume._state.handlers.torch import tensors
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise _missing_extra("torch", "Loading torch's objects") from error
    return tensors


def is_torch(value: object, *kind: str) -> bool:
    """`isinstance(value, torch.<kind>)`, without importing torch."""
    found: Any = sys.modules.get("torch")
    for name in kind:
        found = getattr(found, name, None)
    return found is not None and isinstance(value, found)


def is_tensor(value: object) -> bool:
    """`is_torch(value, "Tensor")`, for where it is asked of every array."""
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind is not None and (type(value) is kind or isinstance(value, kind))


def describe(value: Any) -> ArrayInfo | None:
    """`value` as an array, or None if it is no such thing."""
    if is_tensor(value):
        live: ArrayInfo = torch_support().describe(value)
        return live
    if isinstance(value, np.ndarray):
        return _describe_numpy(value)
    if isinstance(value, Shard):
        return _describe_shard(value)
    return None if isinstance(value, (np.generic, bytes)) else _describe_buffer(value)


def _describe_numpy(value: np.ndarray) -> ArrayInfo:
    if type(value) not in _PLAIN_ARRAYS:
        raise UnsupportedError(f"is a {type(value).__name__}, which would come back as a plain array; use np.asarray()")
    if value.ndim > MOST_AXES:
        raise UnsupportedError(f"has more than {MOST_AXES} axes; reshape it")
    dtype = dtype_name(value.dtype)
    memory = Memory.of(value.view(np.ndarray))
    address = value.__array_interface__["data"][0]
    live = ArrayInfo("numpy", dtype, memory, (address, value.shape, value.strides, dtype) if value.size else id(value))
    live.is_fillable = value.flags.writeable
    if isinstance(value.base, np.ndarray) and value.base.nbytes > value.nbytes:
        live.note(part=[address - value.base.__array_interface__["data"][0], value.base.nbytes, *value.strides])
    place(live, "cpu", address, None if memory.flat is not None else value.strides)
    return live


def place(live: ArrayInfo, device: str, address: int, strides: Sequence[int] | None) -> None:
    """Note where a whole array lies; `strides` are in bytes, and None if it is contiguous."""
    if strides is None:
        live.span = device, address, address + live.blocks[0][1].size_bytes
        return
    reach = [(length - 1) * stride for length, stride in zip(live.shape, strides, strict=True)]
    low, high = sum(min(each, 0) for each in reach), sum(max(each, 0) for each in reach)
    live.span = device, address + low, address + high + live.item_bytes
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    if any(length > 1 and not stride for length, stride in zip(live.shape, strides, strict=True)):
        live.note(broadcast=True)
    elif order != sorted(order):
        live.note(order=order)  # it decides the order of sums, and so their last bits


def _describe_shard(shard: Shard) -> ArrayInfo:
    if shard.local is None or getattr(shard.local, "is_meta", False):
        raise UnsupportedError("is a Shard that is not allocated yet; allocate its local block first")
    if fault := _misfit(shard):
        raise UnsupportedError(f"is a Shard, and {fault}")
    live = describe(shard.local)
    if live is None or live.mesh or live.library not in ("numpy", "torch"):
        raise UnsupportedError("is a Shard whose local block is not a plain NumPy array or tensor")
    live.shape = [int(length) for length in shard.shape]
    live.blocks = [([int(start) for start in shard.offset], live.blocks[0][1])]
    live.identity = live.identity, tuple(shard.offset), tuple(shard.shape)
    live.facts = {"sharded": "shard", "device": (live.facts or {}).get("device", "cpu")}
    return live


def _describe_buffer(value: Any) -> ArrayInfo | None:
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        return None
    if not view.c_contiguous:
        return _describe_numpy(np.asarray(view))
    live = _describe_numpy(np.frombuffer(view, np.uint8) if view.nbytes else np.empty(0, np.uint8))
    live.library = f"array:{value.typecode}" if isinstance(value, array.array) else "buffer"
    return live


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype) -> str:
    if dtype.hasobject:
        raise UnsupportedError(f"has dtype {dtype}, which holds Python objects; use a list, or a fixed-size dtype")
    if dtype.names is not None:
        name = json.dumps(np.lib.format.dtype_to_descr(dtype))
    elif dtype.isnative and (dtype.kind in "biufc" or dtype.type.__module__.startswith("ml_dtypes")):
        name = dtype.name
    else:
        name = dtype.str
    try:
        if numpy_dtype(name) == dtype:
            return name
    except UnsupportedError:
        pass
    raise UnsupportedError(f"has dtype {dtype}, which can't be named in a file; view it as bytes")


def numpy_dtype(name: str) -> np.dtype:
    def fields(listed: Any) -> Any:
        if isinstance(listed, str):
            return listed
        return [(field[0], fields(field[1]), *map(tuple, field[2:])) for field in listed]

    try:
        if name.startswith("["):
            dtype = np.lib.format.descr_to_dtype(fields(json.loads(name)))
        else:
            if name.isidentifier() and name not in np.sctypeDict:
                import ml_dtypes  # noqa: F401 - teaches NumPy the names

            dtype = np.dtype(name)
    except (TypeError, ValueError, IndexError, KeyError, SyntaxError, RecursionError):
        raise UnsupportedError(f"has dtype {name[:60]}, which NumPy does not know") from None
    if dtype.hasobject or dtype.subdtype:  # filling one from a file would forge pointers
        raise FormatError("an array has a dtype of Python objects")
    return dtype


def check_array(node: Node) -> None:
    """Refuse an array node that can't be trusted to size an allocation."""
    check_extent(node["shape"])
    item_bytes = node["item_bytes"]
    if type(item_bytes) is not int or item_bytes < 0 or prod(node["shape"]) * item_bytes > MOST_ARRAY_BYTES:
        raise FormatError("an array's size is out of range")
    if type(node["key"]) is not str or type(node["dtype"]) is not str:
        raise FormatError("an array's key or dtype is not a string")


def allocate(node: Node, shape: Sequence[int], device: Any = None) -> Any:
    """An unfilled array like the saved one. A tensor goes on `device`, or on the kind that it was on."""
    library = node["library"]
    if library == "torch":
        return torch_support().allocate(node, shape, device)
    if node["item_bytes"] != (numpy_dtype(node["dtype"]).itemsize if library == "numpy" else 1):
        raise FormatError("an array has a dtype and an item size that do not match")
    if library == "buffer":
        return bytearray(prod(shape))
    if library.startswith("array:"):
        return array.array(library[6:], bytes(prod(shape)))
    if library != "numpy":
        raise FormatError("an array is of an unknown kind")
    order = node.get("order") or range(len(shape))
    block = np.empty([shape[axis] for axis in order], numpy_dtype(node["dtype"]))
    return block.transpose(np.argsort(order)) if "order" in node else block
