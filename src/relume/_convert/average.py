"""The mean of the weights in several checkpoints, as a stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from relume._convert.leaves import Leaf, leaves_of, read_arrays
from relume._engine.restore.reader import CheckpointReader
from relume._state.arrays import numpy_dtype
from relume._state.nodes import Node
from relume.errors import UnrecoverableError, _DamageError, _OptionError

_SUMS: dict[str, Any] = dict.fromkeys(("float16", "bfloat16", "float32"), np.float64)
_SUMS |= {"float64": np.longdouble, "complex64": np.complex128, "complex128": np.clongdouble}
"""The dtypes that are averaged, and those in which they are summed."""
_MAX_SHARES = 8
"""The checkpoints share one window, until a share would be smaller than a block."""
_ELEMENTS_AT_ONCE = 1 << 19


class Average:
    """The earlier checkpoints that go into a mean with the newest."""

    def __init__(self, readers: Sequence[CheckpointReader], rank: int | None) -> None:
        self._readers = readers
        for reader in readers:  # each has a pool of threads, whose buffers would add up
            reader.fetcher.topology.runtime.close()
        self._leaves = [{leaf.keys: leaf for leaf in leaves_of(reader, rank=rank)} for reader in readers]

    def versions(self, leaf: Leaf) -> tuple[Node, ...]:
        """The earlier arrays of a weight. Anything else has none, and so comes from the newest checkpoint."""
        if not leaf.is_array or leaf.node["dtype"] not in _SUMS or leaf.is_in_optimizer:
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
        return tuple(leaves[leaf.keys].node for leaves in self._leaves)

    def means(self, newest: CheckpointReader, arrays: Sequence[Sequence[Node]]) -> Iterator[np.ndarray]:
        """The elements of the means, in flat parts of a wide dtype. Each array is its nodes, the newest first."""
        readers = [newest, *self._readers]
        sizes = [nodes[0]["item_bytes"] * min(len(readers), _MAX_SHARES) for nodes in arrays]
        streams = [_read(reader, [nodes[at] for nodes in arrays], sizes) for at, reader in enumerate(readers)]
        for first, *others in zip(*streams, strict=True):
            for start in range(0, len(first), _ELEMENTS_AT_ONCE):
                part = slice(start, start + _ELEMENTS_AT_ONCE)
                total = first[part].astype(_SUMS[first.dtype.name])
                with np.errstate(all="ignore"):
                    for values in others:
                        total += values[part]
                    total /= len(readers)
                yield total


def _read(reader: CheckpointReader, nodes: Sequence[Node], item_sizes: Sequence[int]) -> Iterator[np.ndarray]:
    try:
        for number, data in read_arrays(reader, nodes, item_sizes):
            yield data.view(numpy_dtype(nodes[number]["dtype"]))
    except _DamageError as error:  # further up, it would be laid to whichever checkpoint was opened last
        raise UnrecoverableError(
            f"step {reader.record.step} is damaged: {error}. `relume verify` shows which are sound."
        ) from error
