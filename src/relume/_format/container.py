"""A data file: valid safetensors, whose last tensor holds a checksum for each block before it.

header | pieces | manifest (a rank's main file only) | index
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple

import numpy as np
import xxhash

from relume._format import names
from relume._format.document import MAX_FILE_BYTES, VERSION, dumps, integer, row, text
from relume._format.sizes import sizes
from relume._storage import Bytes

CHECKSUM_BYTES = 16
MAX_MANIFEST_BYTES = 1 << 30
INDEX = -1
"""The block number that stands for a file's index."""

_DIGEST = re.compile("[0-9a-f]{32}")
SAFETENSORS_DTYPES = {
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

Tensors = Sequence[tuple[str, str, Sequence[int], int, int]]
"""Each one's name, dtype, shape, item size and size in bytes, in the order in which they follow a header."""

checksum = xxhash.xxh3_128_digest


def block_count(body_bytes: int) -> int:
    """How many blocks, and so checksums, a file's body has."""
    return -(-body_bytes // sizes.block_bytes)


def body_bytes_of(size_bytes: int) -> int:
    """How much of a data file of that size precedes its index."""
    return size_bytes - -(-size_bytes // (sizes.block_bytes + CHECKSUM_BYTES)) * CHECKSUM_BYTES


def read_blocks(view: Callable[[int, int, Bytes], Bytes], size_bytes: int) -> Iterator[Bytes]:
    """An array's bytes through its `view`, a block at a time, to hash them. Each block is valid until the next."""
    scratch = np.empty(min(size_bytes, sizes.block_bytes), np.uint8)
    for start in range(0, size_bytes, sizes.block_bytes):
        yield view(start, min(sizes.block_bytes, size_bytes - start), scratch)


class DataFile(NamedTuple):
    """What a record knows of a data file. `digest`, the checksum of the index, vouches for every byte."""

    name: str
    header_bytes: int
    body_bytes: int
    """All that precedes the index."""
    manifest_bytes: int
    digest: str

    @property
    def blocks(self) -> int:
        return block_count(self.body_bytes)

    @property
    def size_bytes(self) -> int:
        return self.body_bytes + self.blocks * CHECKSUM_BYTES

    def span(self, block: int) -> tuple[int, int]:
        """A block's offset and size."""
        if block == INDEX:
            return self.body_bytes, self.blocks * CHECKSUM_BYTES
        return block * sizes.block_bytes, min(sizes.block_bytes, self.body_bytes - block * sizes.block_bytes)

    def is_sound(self, block: int, data: Any, index: bytes) -> bool:
        """Whether `data` is that block, by its checksum in `index`. The index itself goes by `digest`."""
        if len(data) != self.span(block)[1]:
            return False
        if block == INDEX:
            return checksum(data).hex() == self.digest
        return checksum(data) == index[block * CHECKSUM_BYTES : (block + 1) * CHECKSUM_BYTES]

    @classmethod
    def parse(cls, value: Any) -> DataFile:
        name, header_bytes, body_bytes, manifest_bytes, digest = row(value, "a file entry", 5)
        integer(body_bytes, "a file's size", 8, MAX_FILE_BYTES)
        integer(header_bytes, "a header's size", 8, body_bytes)
        integer(header_bytes % 8, "a header's misalignment", 0, 0)
        integer(manifest_bytes, "a manifest's size", 0, min(body_bytes - header_bytes, MAX_MANIFEST_BYTES))
        text(name, "a file name", names.DATA_FILE)
        return cls(name, header_bytes, body_bytes, manifest_bytes, text(digest, "a digest", _DIGEST))


def _open_header(tensors: Tensors, metadata: dict[str, str], as_bytes: Sequence[str] = ()) -> tuple[str, int]:
    """A header's JSON without its closing brace, and the size of the data. A dtype with no code goes as bytes."""
    entries = [f'"__metadata__":{dumps(metadata)}']
    offset = 0
    for name, dtype, shape, item_bytes, size_bytes in tensors:
        if dtype in SAFETENSORS_DTYPES and dtype not in as_bytes:
            code = SAFETENSORS_DTYPES[dtype][0]
        else:
            code, shape = "U8", (*shape, item_bytes)
        entries.append(
            f'{encode_basestring_ascii(name)}:{{"dtype":"{code}","shape":{list(shape)},'
            f'"data_offsets":[{offset},{offset + size_bytes}]}}'
        )
        offset += size_bytes
    return "{" + ",".join(entries), offset


def export_header(tensors: Tensors, step: int) -> bytes:
    """The header of a plain safetensors file, with no manifest and no index."""
    known = _open_header(tensors, {"format": "pt", "step": str(step)})[0] + "}"
    known += " " * (-len(known) % 8)
    return struct.pack("<Q", len(known)) + known.encode()


class Header:
    """The header of a data file. Its size is known before that of the manifest, so the pieces can be laid out."""

    def __init__(self, tensors: Tensors, has_manifest: bool) -> None:
        as_bytes = ("complex64", "float8_e8m0fnu")  # as in format 1
        known, self._data_bytes = _open_header(tensors, {"format": "pt", "relume": str(VERSION)}, as_bytes)
        self._known = known.encode()
        # Page alignment lets staged memory go to the disk as it lies. 96 bytes hold the manifest's entry, and 128
        # the index's.
        alignment = 4096 if self._data_bytes >= 1 << 20 else 8
        self.size_bytes = -(-(8 + len(known) + 96 * has_manifest + 128) // alignment) * alignment

    def dump(self, manifest_bytes: int) -> bytes:
        entry = b',"(%b)":{"dtype":"U8","shape":[%d],"data_offsets":[%d,%d]}'
        end = self._data_bytes + manifest_bytes
        index_bytes = block_count(self.size_bytes + end) * CHECKSUM_BYTES
        manifest = entry % (b"manifest", manifest_bytes, self._data_bytes, end) if manifest_bytes else b""
        text = b"%b%b%b}" % (self._known, manifest, entry % (b"index", index_bytes, end, end + index_bytes))
        return struct.pack("<Q", self.size_bytes - 8) + text.ljust(self.size_bytes - 8)
