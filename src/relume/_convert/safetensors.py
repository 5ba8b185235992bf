"""Headers of other tools' safetensors files, which are far smaller than the tensors that stream past them."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from relume._format.document import FormatError, integer, parse, row, typed
from relume._format.manifest import check_extent
from relume._storage import Storage

INDEX = "model.safetensors.index.json"
METADATA = "__metadata__"
MOST_HEADER_BYTES = 100_000_000

DTYPES: dict[str, tuple[str, int]] = {
    "bool": ("BOOL", 1),
    "bfloat16": ("BF16", 2),
    "complex64": ("C64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
"""Each dtype's code and item size."""
_NAMES = {code: name for name, (code, _) in DTYPES.items()}


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]

    @property
    def item_bytes(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.item_bytes


def dump_header(entries: Iterable[Entry], metadata: dict[str, str]) -> bytes:
    fields: dict[str, object] = {METADATA: metadata}
    offset = 0
    for entry in entries:
        span = [offset, offset + entry.size_bytes]
        fields[entry.name] = {"dtype": DTYPES[entry.dtype][0], "shape": entry.shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def read_header(storage: Storage, name: str, size_bytes: int) -> tuple[list[tuple[Entry, int]], dict[str, object]]:
    """Each tensor with its position in the file, and the metadata."""
    header_bytes = int.from_bytes(storage.read(name, 0, 8).tobytes(), "little")
    integer(header_bytes, "its header's size", 2, min(MOST_HEADER_BYTES, size_bytes - 8))
    fields = parse(storage.read(name, 8, header_bytes).tobytes())
    metadata = typed(fields.pop(METADATA, None) or {}, dict, "its metadata")
    found = []
    for key, described in fields.items():
        code = typed(typed(described, dict, key).get("dtype"), str, f"the dtype of {key}")
        if code not in _NAMES:
            raise FormatError(f"{key} has the unsupported dtype {code[:20]}")
        check_extent(described.get("shape"))
        entry = Entry(key, _NAMES[code], described["shape"])
        start, stop = (typed(each, int, "an offset") for each in row(described.get("data_offsets"), "a span", 2))
        if start < 0 or stop - start != entry.size_bytes or 8 + header_bytes + stop > size_bytes:
            raise FormatError(f"{key} does not lie inside the file, which may be cut short")
        found.append((entry, 8 + header_bytes + start))
    return found, metadata
