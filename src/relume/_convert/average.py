"""The mean of the weights in several checkpoints, as a stream."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from relume._convert.leaves import Leaf, leaves_of, read_arrays
from relume._engine.restore.reader import CheckpointReader
from relume._state.arrays import numpy_dtype
from relume._state.nodes import Node
from relume.errors import UnrecoverableError, _DamageError, _OptionError

_AVERAGED = re.compile(r"b?float(?!.*_x2$).*|complex.*|[<>][fc]\d+")
"""The names of all floats and complex numbers, but for those that are packed two to a byte."""
_MAX_SHARES = 8
"""The checkpoints share one window, until a share would be smaller than a block."""
_ELEMENTS_AT_ONCE = 1 << 19


class Average:
    """The earlier checkpoints that go into a mean with the newest."""

    def __init__(self, readers: Sequence[CheckpointReader], newest: CheckpointReader, rank: int | None) -> None:
        self._readers, self._newest = readers, newest
        for reader in readers:  # each has a pool of threads, whose buffers would add up
            reader.fetcher.topology.runtime.close()
        self._leaves = [{leaf.keys: leaf for leaf in leaves_of(reader, rank=rank)} for reader in readers]

    def versions(self, leaf: Leaf) -> tuple[Node, ...]:
        """The earlier arrays of a weight. Anything else has none, and so comes from the newest checkpoint."""
        is_weight = leaf.is_array and _AVERAGED.fullmatch(leaf.node["dtype"])
        if leaf.is_in_optimizer or not (is_weight or (leaf.is_array and leaf.is_in_sparse)):
            return ()
        for reader, leaves in zip(self._readers, self._leaves, strict=True):
            old, step = leaves.get(leaf.keys), reader.record.step
            if not (old and old.is_array and all(old.node[key] == leaf.node[key] for key in ("shape", "dtype"))):
                raise _OptionError(
                    f"{leaf.path} can't be averaged: it is {leaf.text} in the newest checkpoint, and "
                    f"{old.text if old else 'absent'} at step {step}. Lower --average, or leave it out with --skip."
                )
            if old.ranks:
                raise _OptionError(f"the ranks saved different values of {leaf.path} at step {step}. Add --rank.")
            if not is_weight and _checksum(reader, old.node) != _checksum(self._newest, leaf.node):
                raise _OptionError(
                    f"the sparse tensor with {leaf.path} can't be averaged, since those were others at step {step}. "
                    "Lower --average, or leave it out with --skip."
                )
        return tuple(leaves[leaf.keys].node for leaves in self._leaves if is_weight)

    def means(self, arrays: Sequence[Sequence[Node]]) -> Iterator[np.ndarray]:
        """The elements of the means, in flat parts of a wide dtype. Each array is its nodes, the newest first."""
        readers = [self._newest, *self._readers]
        sizes = [nodes[0]["item_bytes"] * min(len(readers), _MAX_SHARES) for nodes in arrays]
        streams = [_read(reader, [nodes[at] for nodes in arrays], sizes) for at, reader in enumerate(readers)]
        for first, *others in zip(*streams, strict=True):
            for start in range(0, len(first), _ELEMENTS_AT_ONCE):
                part = slice(start, start + _ELEMENTS_AT_ONCE)
                total = first[part].astype(_wider(first.dtype))
                with np.errstate(all="ignore"):
                    for values in others:
                        total += values[part].astype(total.dtype)
                    total /= len(readers)
                yield total


def _wider(dtype: np.dtype) -> type:
    if dtype.kind == "c":
        return np.complex128 if dtype.itemsize <= 8 else np.clongdouble
    return np.float64 if dtype.itemsize <= 4 else np.longdouble


def _checksum(reader: CheckpointReader, node: Node) -> bytes:
    state = xxhash.xxh3_128()
    for part in _read(reader, [node], [node["item_bytes"]]):
        state.update(part.data)
    return state.digest()


def _read(reader: CheckpointReader, nodes: Sequence[Node], item_sizes: Sequence[int]) -> Iterator[np.ndarray]:
    try:
        for number, data in read_arrays(reader, nodes, item_sizes):
            yield data.view(numpy_dtype(nodes[number]["dtype"]))
    except _DamageError as error:  # further up, it would be laid to whichever checkpoint was opened last
        raise UnrecoverableError(
            f"step {reader.record.step} is damaged: {error}. `relume verify` shows which are sound."
        ) from error
