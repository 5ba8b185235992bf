"""Finding the NaNs and infinities in what a save writes, so that rotation can spare a checkpoint from before them."""

from __future__ import annotations

import cmath
import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from relume._engine.save.plan import FilePlan
from relume._state import values
from relume._state.arrays import numpy_dtype
from relume._state.nodes import UnsupportedError
from relume._storage import Bytes

_INFINITY_BITS: dict[str, Any] = {
    "float16": np.uint16(0x7C00),
    "bfloat16": np.uint16(0x7F80),
    **dict.fromkeys(("float32", "complex64"), np.uint32(0x7F80_0000)),
    **dict.fromkeys(("float64", "complex128"), np.uint64(0x7FF0 << 48)),
}
_NUMBER_NODE = re.compile(rb'\{"type":"(?:float"|complex"|scalar","dtype":"(?:float|complex))[^{}]*\}')
_NAN, _INFINITY, _MOSTLY = "NaN in ", "infinity in ", "mostly infinity in "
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
        dtype, infinity = plan.specs[at][3], _INFINITY_BITS.get(plan.specs[at][3])

        def part(first: int, last: int) -> Any:
            stop = min(plan.starts[last] + plan.sizes[last], end)
            return data[max(plan.starts[first] - offset, 0) : stop - offset]

        if _rare_floats(dtype) if infinity is None else _has_any(part(at, after - 1).view(infinity.dtype), infinity):
            for piece in range(at, min(after, bisect_right(plan.starts, end - 1))):
                name, lead_bytes = plan.specs[piece][0], min(plan.starts[piece] - offset, 0)
                for is_nan, is_infinite in _tests(part(piece, piece), dtype, lead_bytes):
                    found[_NAN + name] += int(np.count_nonzero(is_nan))
                    found[_INFINITY + name] += (count := int(np.count_nonzero(is_infinite)))
                    found[_MOSTLY + name] += 4 * count > 3 * is_infinite.size
        at = after
    return +found


@cache
def _rare_floats(dtype: str) -> bool:
    """Whether it holds floats that `_INFINITY_BITS` lacks: long or swapped ones, or the fields of a record."""
    try:
        return bool(_float_fields(np.empty(0, numpy_dtype(dtype))))
    except UnsupportedError:
        return False


def _float_fields(array: Any) -> list[Any]:
    if array.dtype.names is None:
        return [array] if array.dtype.kind in "fc" else []
    return [each for name in array.dtype.names for each in _float_fields(array[name])]


def _tests(data: Any, dtype: str, lead_bytes: int) -> list[tuple[Any, Any]]:
    """Where the NaNs and the infinities are, in bytes of an array that starts `lead_bytes` from them."""
    if (infinity := _INFINITY_BITS.get(dtype)) is not None:
        magnitudes = data.view(infinity.dtype) & (~infinity.dtype.type(0) >> infinity.dtype.type(1))
        return [(magnitudes > infinity, magnitudes == infinity)]
    kind = numpy_dtype(dtype)
    whole = data[lead_bytes % kind.itemsize :]
    items = np.frombuffer(whole, kind, len(whole) // kind.itemsize)
    return [(np.isnan(each), np.isinf(each)) for each in _float_fields(items)]


def _has_any(bits: Any, infinity: Any) -> bool:
    """Read as integers, the values that are not finite are the largest of each sign. That needs no second array."""
    if not len(bits):
        return False
    sign = 1 << (8 * bits.itemsize - 1)
    return int(bits.max()) >= sign | int(infinity) or int(bits.view(f"i{bits.itemsize}").max()) >= int(infinity)


def _among(numbers: Iterable[tuple[str, Any]]) -> Iterator[str]:
    for name, value in numbers:
        if isinstance(value, (float, complex, np.inexact)) and not cmath.isfinite(value):
            yield (_NAN if cmath.isnan(value) else _INFINITY) + name


def _numbers(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The items of a list go by its path, since a history grows."""
    if type(node) is list:
        yield from (number for each in node if type(each) in (list, dict) for number in _numbers(each, path))
    elif type(node) is dict and node.get("type") in ("float", "complex", "scalar"):
        yield f"the value {path}", values.decode(node)
    elif type(node) is dict and "keys" in node and "values" in node:
        for key, each in zip(node["keys"], node["values"], strict=True):
            yield from _numbers(each, f"{path}/{key}" if type(key) is str else path)
    elif type(node) is dict:
        yield from _numbers(list(node.values()), path)


def in_manifest(manifest: bytes) -> Findings:
    """For the numbers that lie in no array."""
    if not any(_among(("", values.decode(json.loads(each))) for each in _NUMBER_NODE.findall(manifest))):
        return Counter()
    trees = json.loads(manifest)["skeletons"].items()
    return Counter({each for name, tree in trees if name[0] != "(" for each in _among(_numbers(tree, name))})


def summary(parts: Iterable[Mapping[str, int]], metrics: Mapping[str, Any] = {}) -> dict[str, int]:
    """The sum, at a bounded size. Infinities count once for each name, since a mask may grow and shrink."""
    total = Counter(_among((f"the metric {name}", value) for name, value in metrics.items()))
    for part in parts:
        total.update(part)
    counts = sorted((name, count if name.startswith(_NAN) else 1) for name, count in total.items())
    rest = sum(count for _, count in counts[_MAX_FINDINGS:])
    return dict(counts[:_MAX_FINDINGS]) | ({"more of them": rest} if rest else {})
