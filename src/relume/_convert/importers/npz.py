"""NumPy's .npy and .npz files."""

from __future__ import annotations

import ast
import io
from math import prod
from typing import Any

import numpy as np

from relume._convert.importers import numpy_values, pickles
from relume._convert.importers.files import Zip
from relume._convert.importers.rebuilding import Rebuilder
from relume._convert.importers.source import Unread
from relume._format.document import FormatError
from relume._state.nodes import UnsupportedError
from relume._storage import Bytes

NPY = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 20


def read(archive: Zip) -> dict[str, Any]:
    """The arrays of an .npz file, by name."""
    return {
        name.removesuffix(".npy"): read_array(archive.read(name), name) if name.endswith(".npy") else Unread("no array")
        for name in archive.members
    }


def read_array(data: Bytes, name: str) -> Any:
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
        return Rebuilder(numpy_values.BUILDERS, {}).build(pickles.load(io.BytesIO(data[stop:].data)))
    size_bytes = prod(shape) * dtype.itemsize
    if len(data) < stop + size_bytes:
        raise FormatError(f"{name} is cut short")
    try:
        return numpy_values.array_of(data[stop : stop + size_bytes].data, dtype, shape, order)
    except UnsupportedError:
        return Unread(f"an array of {dtype}")
