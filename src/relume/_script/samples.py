"""A quick look at an array: a checksum of some of its bytes, and a measure of how far apart two such looks are."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
import xxhash

from relume._state.arrays import ArrayInfo

_PARTS, _PART_BYTES = 8, 512
_LEAST_TOLERANCE = 1e-5
_TOLERANCES = {"float64": _LEAST_TOLERANCE, "float32": _LEAST_TOLERANCE, "float16": 2e-3, "bfloat16": 2e-2}
_PAIRS = {"complex64": "float32", "complex128": "float64"}


class Sample(NamedTuple):
    """What is kept of an array."""

    checksum: str
    mix: float = 0.0
    """For floats: their sum under fixed random weights."""
    tolerance: float = 0.0
    """How far rounding could move that."""

    def is_near(self, other: Sample) -> bool:
        return self.tolerance > 0 and abs(self.mix - other.mix) <= self.tolerance


def is_near(first: object, second: object) -> bool:
    """Whether two numbers differ by no more than rounding would explain."""
    return type(first) is float and type(second) is float and math.isclose(first, second, rel_tol=_LEAST_TOLERANCE)


@functools.cache
def _weights() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_PARTS * _PART_BYTES // 2)


def sample(array: ArrayInfo, whole_bytes: int) -> Sample:
    """Of this rank's first block. The checksum covers all of that if it is on the host, and at most `whole_bytes`."""
    if not array.blocks:
        return Sample("")
    memory = array.blocks[0][1]
    size_bytes = memory.size_bytes

    def view(start: int, length: int) -> np.ndarray:
        return memory.view(start, length, np.empty(length, np.uint8))

    if size_bytes <= _PARTS * _PART_BYTES:
        data = whole = view(0, size_bytes)
    else:
        parts = size_bytes // _PART_BYTES
        starts = (parts * (2 * at + 1) // (2 * _PARTS) * _PART_BYTES for at in range(_PARTS))
        data = np.concatenate([view(start, _PART_BYTES) for start in starts])
        whole = view(0, size_bytes) if size_bytes <= whole_bytes and memory.device is None else data
    checksum, dtype = xxhash.xxh32_hexdigest(whole.data), _PAIRS.get(array.dtype, array.dtype)
    if dtype not in _TOLERANCES:
        return Sample(checksum)
    floats = (
        (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else data.view(dtype)
    )
    with np.errstate(all="ignore"):
        wide = floats[: len(_weights())].astype(np.float64)
        # Not through BLAS, whose first call takes buffers and threads.
        mix, norm = float((wide * _weights()[: len(wide)]).sum()), math.sqrt((wide * wide).sum())
    return Sample(checksum, mix, norm * _TOLERANCES[dtype]) if math.isfinite(norm) else Sample(checksum)
