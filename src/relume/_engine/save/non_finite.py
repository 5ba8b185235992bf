"""Finding the NaNs and infinities in what a save writes, so that rotation can spare a checkpoint from before them."""

from __future__ import annotations

import json
import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from relume._engine.save.plan import FilePlan
from relume._state import values
from relume._storage import Bytes

_INFINITY_BITS: dict[str, Any] = {
    "float16": np.uint16(0x7C00),
    "bfloat16": np.uint16(0x7F80),
    **dict.fromkeys(("float32", "complex64"), np.uint32(0x7F80_0000)),
    **dict.fromkeys(("float64", "complex128"), np.uint64(0x7FF0 << 48)),
}
_NUMBER_NODE = re.compile(rb'\{"type":"(?:float"|scalar","dtype":"float)[^{}]*\}')
_NAN, _INFINITY = "NaN in ", "infinity in "
_MAX_FINDINGS = 100

Findings = Counter[str]
"""How many values there are under a name such as "NaN in model/weight"."""


def in_file(plan: FilePlan, offset: int, data: Bytes) -> Findings:
    """For a block that lies `offset` bytes after the start of the file's first piece."""
    found: Findings = Counter()
    end = min(offset + len(data), plan.size_bytes)
    at = max(bisect_right(plan.starts, offset) - 1, 0)
    while at < len(plan.starts) and max(plan.starts[at], offset) < end:
        after = plan.dtype_changes[bisect_right(plan.dtype_changes, at)]
        if (infinity := _INFINITY_BITS.get(plan.specs[at][3])) is not None:

            def bits(first: int, last: int, kind: Any = infinity.dtype) -> Any:
                stop = min(plan.starts[last] + plan.sizes[last], end)
                return data[max(plan.starts[first] - offset, 0) : stop - offset].view(kind)

            if _has_any(bits(at, after - 1), infinity):
                for piece in range(at, min(after, bisect_right(plan.starts, end - 1))):
                    magnitudes = bits(piece, piece) & (~infinity.dtype.type(0) >> infinity.dtype.type(1))
                    found[_NAN + plan.specs[piece][0]] += int(np.count_nonzero(magnitudes > infinity))
                    found[_INFINITY + plan.specs[piece][0]] += int(np.count_nonzero(magnitudes == infinity))
        at = after
    return +found


def _has_any(bits: Any, infinity: Any) -> bool:
    """Read as integers, the values that are not finite are the largest of each sign. That needs no second array."""
    if not len(bits):
        return False
    sign = 1 << (8 * bits.itemsize - 1)
    return int(bits.max()) >= sign | int(infinity) or int(bits.view(f"i{bits.itemsize}").max()) >= int(infinity)


def _among(numbers: Iterable[tuple[str, Any]]) -> Iterator[str]:
    for name, value in numbers:
        if isinstance(value, (float, np.floating)) and not math.isfinite(value):
            yield (_NAN if math.isnan(value) else _INFINITY) + name


def in_manifest(manifest: bytes) -> Findings:
    """For the numbers that lie in no array."""
    nodes = map(json.loads, _NUMBER_NODE.findall(manifest))
    return Counter(_among(("the plain values", values.decode(node)) for node in nodes))


def summary(parts: Iterable[Mapping[str, int]], metrics: Mapping[str, Any] = {}) -> dict[str, int]:
    """The sum, at a bounded size. Infinities count once for each name, since a mask may grow and shrink."""
    total = Counter(_among((f"the metric {name}", value) for name, value in metrics.items()))
    for part in parts:
        total.update(part)
    counts = sorted((name, 1 if name.startswith(_INFINITY) else count) for name, count in total.items())
    rest = sum(count for _, count in counts[_MAX_FINDINGS:])
    return dict(counts[:_MAX_FINDINGS]) | ({"more of them": rest} if rest else {})
