"""NumPy's .npy and .npz files and its pickled arrays, scalars and generators, made from their bytes alone."""

from __future__ import annotations

import ast
import io
from math import prod
from typing import Any

import numpy as np

from relume._convert.importers import pickles
from relume._convert.importers.files import Zip
from relume._convert.importers.pickles import Call, name_of
from relume._convert.importers.rebuilding import Build, Builder, Rebuilder, as_bytes, of_arguments
from relume._convert.importers.source import Unread
from relume._format.document import FormatError
from relume._state.arrays import dtype_name, numpy_dtype
from relume._state.handlers.numpy import BIT_GENERATORS
from relume._state.nodes import UnsupportedError
from relume._storage import Bytes

NPY = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 20


def _dtype(call: Call, build: Build) -> Any:
    """NumPy's own `__setstate__` would believe the file about sizes and pointers."""
    code = call.arguments[0]
    if (name := name_of(code) or "").startswith("ml_dtypes."):
        return numpy_dtype(name.rpartition(".")[2])
    _, order, inner, names, fields, item_bytes, *rest = build(call.state)
    if names is not None:
        formats, offsets = zip(*(fields[each][:2] for each in names), strict=True)
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": item_bytes})
    if inner is not None:
        return np.dtype(inner)
    if code in ("M8", "m8"):
        unit, count = rest[-1][1][:2]
        code = f"{code}[{count}{as_bytes(unit).decode()}]"
    dtype: np.dtype[Any] = np.dtype(code)
    return dtype.newbyteorder(order) if order == ">" else dtype


def _array_of(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    """The array whose bytes are `data`. Raises if its dtype can't be saved."""
    dtype_name(dtype)
    if not dtype.itemsize or not prod(shape):
        return np.zeros(shape, dtype)
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _array(call: Call, build: Build) -> Any:
    if name_of(call.arguments[0]) not in ("numpy.ndarray", "numpy.memmap"):
        raise TypeError("a subclass has state of its own")
    shape, dtype, is_by_columns, data = build(call.state)[-4:]
    if dtype != np.dtype(object):
        return _array_of(as_bytes(data), dtype, shape, "F" if is_by_columns else "C")
    for length in reversed(shape[1:]):  # Python's objects, as nested lists
        data = [data[at : at + length] for at in range(0, len(data), length)]
    return data if shape else data[0]


def _from_buffer(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: str, axes: Any = None) -> np.ndarray:
    return _array_of(data, dtype, shape, order) if axes is None else _array_of(data, dtype, shape).transpose(axes)


def _bit_generator(call: Call, build: Build) -> Any:
    """Releases differ in where they put its state: beside a seed sequence, in an argument, or on its own."""
    state = call.state[0] if type(call.state) is tuple else call.state
    if state is None:
        return build(call.arguments[0])
    state = build(state)
    if state["bit_generator"] not in BIT_GENERATORS:
        raise ValueError("not one of NumPy's own")
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return bits


def _random_state(call: Call, build: Build) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(build(call.state))
    return generator


BUILDERS: dict[str, Builder] = {
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": _array,
    "numpy.core.multiarray.scalar": of_arguments(lambda dtype, data: _array_of(as_bytes(data), dtype, ())[()]),
    "numpy.core.numeric._frombuffer": of_arguments(_from_buffer),
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle.__generator_ctor": lambda call, build: np.random.Generator(_bit_generator(call, build)),
    "numpy.random._pickle.__randomstate_ctor": _random_state,
    "numpy.random.__RandomState_ctor": _random_state,
}


def read_npz(archive: Zip) -> dict[str, Any]:
    """The arrays of an .npz file, by name."""
    return {
        name.removesuffix(".npy"): read_npy(archive.read(name), name) if name.endswith(".npy") else Unread("no array")
        for name in archive.members
    }


def read_npy(data: Bytes, name: str) -> Any:
    """The array in an .npy file, which stays where it lies. One of Python's objects becomes lists."""
    try:
        is_first_version, is_unicode = data[6] == 1, data[6] >= 3
        start = 10 if is_first_version else 12
        stop = start + min(int.from_bytes(data[8:start].tobytes(), "little"), _MAX_HEADER_BYTES)
        header = ast.literal_eval(data[start:stop].tobytes().decode("utf-8" if is_unicode else "latin1"))
        dtype, shape = np.lib.format.descr_to_dtype(header["descr"]), tuple(header["shape"])
        order = "F" if header["fortran_order"] else "C"
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError):
        raise FormatError(f"{name} has no header of an array") from None
    if dtype.hasobject:
        return Rebuilder(BUILDERS, {}).build(pickles.load(io.BytesIO(data[stop:].data)))
    size_bytes = prod(shape) * dtype.itemsize
    if len(data) < stop + size_bytes:
        raise FormatError(f"{name} is cut short")
    try:
        return _array_of(data[stop : stop + size_bytes].data, dtype, shape, order)
    except UnsupportedError:
        return Unread(f"an array of {dtype}")
