"""Writing an HDF5 file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from relume._convert.datasets import Contents, Dataset
from relume._plan.boxes import boxes_of_range, slices
from relume._state.arrays import dtype_name
from relume.errors import _missing_extra, _OptionError

try:
    import h5py
except ImportError as error:
    raise _missing_extra("hdf5", "Writing HDF5") from error


def write(path: str, contents: Contents, step: int) -> None:
    # Through a Python file it takes no lock, which many cluster file systems lack, and a full disk is an OSError.
    with open(path, "w+b") as stream:
        file = h5py.File(stream, "w")
        try:
            file.attrs["step"] = step
            for dataset, parts in contents:
                _write_dataset(file, dataset, parts)
        except BaseException:
            with suppress(Exception):  # it would hide the cause
                file.close()
            raise
        file.close()


def _write_dataset(file: Any, dataset: Dataset, parts: Iterator[np.ndarray]) -> None:
    dtype = _stored_dtype(dataset.dtype)
    try:
        target = file.create_dataset(dataset.name, dataset.shape, dtype)
    except (TypeError, ValueError) as error:
        raise _OptionError(
            f"HDF5 can't hold {dataset.name} ({error}). Leave it out with --skip, or export to .npz."
        ) from None
    if dataset.lacking or dtype != dataset.dtype:
        target.attrs["saved_dtype"] = dataset.lacking or dtype_name(dataset.dtype)
    start = 0
    for part in parts:
        values = part if dtype == part.dtype else _stored(part, dtype)
        for offset, shape in boxes_of_range(dataset.shape, start, start + len(values)):
            box = slices((offset, shape), [0] * len(shape))
            target[box], values = values[: prod(shape)].reshape(shape), values[prod(shape) :]
        start += len(part)


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    """HDF5 has neither times nor UTF-32."""
    if dtype.subdtype:
        return np.dtype((_stored_dtype(dtype.base), dtype.shape))
    if dtype.names:
        fields = [(name, _stored_dtype(dtype[name])) for name in dtype.names]
        return dtype if all(dtype[name] == each for name, each in fields) else np.dtype(fields)
    if dtype.kind == "U":
        text: np.dtype = h5py.string_dtype("utf-8", max(dtype.itemsize, 1))
        return text
    return np.dtype(np.int64) if dtype.kind in "mM" else dtype


def _stored(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    stored = np.empty(values.shape, dtype)
    if dtype.names:
        for name in dtype.names:
            stored[name] = _stored(values[name], dtype[name].base)
    elif values.dtype.kind == "U":
        stored[...] = np.char.encode(values, "utf-8", "surrogatepass")
    else:
        stored[...] = values.astype(dtype, copy=False)
    return stored
