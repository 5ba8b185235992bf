"""One description for every kind of live array, and the names of dtypes."""

from __future__ import annotations

import functools
import json
from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from relume._format.document import FormatError
from relume._format.manifest import MAX_ARRAY_BYTES, MAX_AXES, check_extent
from relume._state.memory import Memory
from relume._state.nodes import ArrayNode, UnknownTypeError, UnsupportedError


class ArrayInfo:
    """What this rank holds of an array."""

    def __init__(self, library: str, dtype: str, memory: Memory, identity: Hashable) -> None:
        self.library = library
        self.dtype = dtype
        self.item_bytes = memory.item_bytes
        self.shape = list(memory.shape)
        """The global shape."""
        self.blocks: list[tuple[list[int], Memory]] = [([0] * len(self.shape), memory)]
        """Offsets and memory. Most arrays have one."""
        self.identity = identity
        """Equal for two arrays that are the very same memory."""
        self.span: tuple[str, int, int] | None = None
        """The device, and the addresses that it lies between."""
        self.facts: ArrayNode = {}
        """What else it takes to allocate its like."""
        self.mesh: tuple[list[int], list[int]] | None = None
        """If it is spread over ranks: those that hold it, and those that hold the same blocks as this one."""
        self.ids: ArrayInfo | None = None
        """If it is rows by their global numbers: those. Its one block then has the offset 0."""
        self.is_fillable = True
        self.is_job_wide = False
        """Whether the blocks of all ranks together make up the array, each element once."""


class Itself:
    """The `identity` of an array with no address. It keeps the array alive, as a temporary's id() is soon another's."""

    __slots__ = ("_value",)

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Itself) and other._value is self._value


class Ids(NamedTuple):
    """The global numbers of some rows."""

    memory: Memory
    dtype: str

    def numbers(self, total: int) -> np.ndarray:
        """As they are now. Each must be below `total`."""
        if not (size_bytes := self.memory.size_bytes):
            return np.empty(0, np.int64)
        ids = self.memory.view(0, size_bytes, np.empty(size_bytes, np.uint8)).view(self.dtype)
        if (lowest := int(ids.min())) < 0 or (highest := int(ids.max())) >= total:
            raise UnsupportedError(
                f"has the id {lowest if lowest < 0 else highest}, and its shape allows only 0 to {total - 1}; "
                "correct the Shard's ids or its shape"
            )
        return ids.astype(np.int64, copy=False)


class Form:
    """What all plain arrays of one dtype, shape and device have in common. None of it may be changed.

    A plain array is contiguous, not empty, no view of another, and whole on this rank.
    """

    __slots__ = ("device", "item_bytes", "name", "node", "origin", "shape", "size_bytes")

    def __init__(self, library: str, dtype: str, item_bytes: int, shape: tuple[int, ...], device: str) -> None:
        self.shape, self.size_bytes, self.device = shape, prod(shape) * item_bytes, device
        self.item_bytes = item_bytes
        self.name = f"{dtype}{shape}{device}"
        """With an address, the `identity` of a contiguous array."""
        self.origin = [0] * len(shape)
        facts: ArrayNode = {} if device == "cpu" else {"device": device.partition(":")[0]}
        self.node = array_node("", library, dtype, item_bytes, list(shape)) | facts


Plain = tuple[Form, int, Memory]
"""A plain array's form, address and memory."""


def array_node(key: str, library: str, dtype: str, item_bytes: int, shape: list[int]) -> ArrayNode:
    """The fields that every array's node has."""
    return {"type": "array", "key": key, "library": library, "dtype": dtype, "item_bytes": item_bytes, "shape": shape}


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
        live.facts["broadcast"] = True
    elif order != sorted(order):
        live.facts["order"] = order  # it decides the order of sums, and so their last bits


def describe_numpy(value: np.ndarray) -> ArrayInfo:
    """Host memory that NumPy can see."""
    if type(value) not in (np.ndarray, np.memmap):
        raise UnknownTypeError(type(value), "is an array that would come back as a plain one")
    if value.ndim > MAX_AXES:
        raise UnsupportedError(f"has more than {MAX_AXES} axes; reshape it")
    dtype = dtype_name(value.dtype)
    memory = Memory.of(value.view(np.ndarray))
    address = value.__array_interface__["data"][0]
    identity = (address, value.shape, value.strides, dtype) if value.size else Itself(value)
    info = ArrayInfo("numpy", dtype, memory, identity)
    info.is_fillable = value.flags.writeable
    if isinstance(value.base, np.ndarray) and value.base.nbytes > value.nbytes:
        info.facts["part"] = [address - value.base.__array_interface__["data"][0], value.base.nbytes, *value.strides]
    place(info, "cpu", address, None if memory.flat is not None else value.strides)
    return info


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype) -> str:
    """A dtype as a file names it."""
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
    """The reverse of `dtype_name`."""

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
        raise UnsupportedError(
            f"has dtype {name[:60]}, which NumPy does not know; upgrade NumPy and ml_dtypes"
        ) from None
    if dtype.hasobject or dtype.subdtype:  # filling one from a file would forge pointers
        raise FormatError("an array has a dtype of Python objects")
    return dtype


def check_array(node: ArrayNode) -> None:
    """Refuse an array node that can't be trusted to size an allocation."""
    check_extent(node["shape"])
    item_bytes = node["item_bytes"]
    if type(item_bytes) is not int or item_bytes < 0 or prod(node["shape"]) * item_bytes > MAX_ARRAY_BYTES:
        raise FormatError("an array's size is out of range")
    if type(node["key"]) is not str or type(node["dtype"]) is not str:
        raise FormatError("an array's key or dtype is not a string")
