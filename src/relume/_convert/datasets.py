"""Saved values as NumPy arrays to export, and their elements as a stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from relume._convert.average import Average
from relume._convert.leaves import Leaf, read_arrays
from relume._engine.events import Advance
from relume._engine.restore.reader import CheckpointReader
from relume._format.document import FormatError
from relume._state.arrays import numpy_dtype
from relume._state.nodes import Node, UnsupportedError, type_of
from relume._state.tree import describe

FLOATS = ("float16", "bfloat16", "float32", "float64")
_ELEMENTS_AT_ONCE = 1 << 20
_PLAIN = (None, "int", "float", "complex", "scalar", "list", "tuple", "deque")
_WIDER = {"uint": "uint8", "int": "int8", "complex": "complex64"}


class Dataset(NamedTuple):
    """An array as it will be exported, and where it comes from."""

    name: str
    shape: tuple[int, ...]
    source: Node | np.ndarray
    source_dtype: np.dtype
    dtype: np.dtype
    lacking: str | None = None
    """The saved dtype, if another must stand in for it."""
    earlier: tuple[Node, ...] = ()
    """The arrays that it is averaged with."""

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


Contents = Iterator[tuple[Dataset, Iterator[np.ndarray]]]
"""Each dataset with its elements in C order, as flat parts. All parts must be taken before the next dataset."""


def dataset_of(name: str, leaf: Leaf, floats: str | None) -> Dataset | None:
    """None for a value that no array holds exactly. With `floats`, that is the dtype for any of `FLOATS`."""
    if not leaf.is_array:
        array = None if leaf.ranks else _plain(leaf.node)
        return None if array is None else Dataset(name, array.shape, array, array.dtype, array.dtype)
    node, item_bytes = leaf.node, leaf.node["item_bytes"]
    try:
        dtype = numpy_dtype(node["dtype"])
    except UnsupportedError:  # one of torch's, so its bits are all that NumPy can hold
        bits = np.dtype(f"u{item_bytes}" if item_bytes in (1, 2, 4, 8) else f"V{item_bytes}")
        return Dataset(name, tuple(node["shape"]), node, bits, bits, node["dtype"])
    if dtype.itemsize != item_bytes:
        raise FormatError(f"{leaf.path} has a dtype and an item size that do not match")
    wanted = numpy_dtype(floats) if floats and dtype.name in FLOATS else dtype
    return Dataset(name, tuple(node["shape"]), node, dtype, wanted)


def widened(dataset: Dataset) -> Dataset:
    """For a format that has only NumPy's own dtypes. The one that stands in holds every value of the narrow one."""
    if not dataset.dtype.type.__module__.startswith("ml_dtypes"):
        return dataset
    wide = next((each for kind, each in _WIDER.items() if kind in dataset.dtype.name), "float32")
    return dataset._replace(dtype=np.dtype(wide), lacking=dataset.dtype.name)


def _plain(node: Node) -> np.ndarray | None:
    """A number, a string or a list of them."""
    value: Any = describe(node) if type_of(node) in _PLAIN else None
    if value is None:
        return None
    array = np.asarray(value)
    if array.dtype.hasobject:
        return None
    # NumPy would make strings of [1, "a"], and round [2**60 + 1, 0.5].
    items = list(value) if array.ndim else value
    return array if type_of(node) in ("scalar", "float", "complex") or array.tolist() == items else None


def contents(
    reader: CheckpointReader, datasets: Sequence[Dataset], advance: Advance, overflowed: set[str], average: Average
) -> Contents:
    """Streams `datasets`, and adds to `overflowed` those in which a number became infinite."""
    nodes = [each.source for each in datasets if not isinstance(each.source, np.ndarray) and not each.earlier]
    means = average.means([(each.source, *each.earlier) for each in datasets if each.earlier])
    stream = read_arrays(reader, nodes, [node["item_bytes"] for node in nodes])

    def saved_parts(dataset: Dataset) -> Iterator[np.ndarray]:
        if isinstance(dataset.source, np.ndarray):
            yield dataset.source.reshape(-1)
            return
        left = prod(dataset.shape) if dataset.size_bytes else 0
        while left:
            values = next(means) if dataset.earlier else next(stream)[1].view(dataset.source_dtype)
            left -= len(values)
            yield values

    def parts(dataset: Dataset) -> Iterator[np.ndarray]:
        for values in saved_parts(dataset):
            is_same = values.dtype == dataset.dtype
            for part in [values] if is_same else _converted(values, dataset.name, dataset.dtype, overflowed):
                yield part
                advance(part.nbytes)

    return ((dataset, parts(dataset)) for dataset in datasets)


def _converted(values: np.ndarray, name: str, dtype: np.dtype, overflowed: set[str]) -> Iterator[np.ndarray]:
    """Numbers as another dtype, in small parts. `name` is added to `overflowed` if one becomes infinite."""
    for start in range(0, len(values), _ELEMENTS_AT_ONCE):
        before = values[start : start + _ELEMENTS_AT_ONCE]
        with np.errstate(all="ignore"):
            after = before.astype(dtype)
            if (infinite := np.isinf(after)).any() and np.isfinite(before[infinite]).any():
                overflowed.add(name)
        yield after
