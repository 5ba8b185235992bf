"""The journal's lines. Each has its own checksum, since these files are appended to, and a last line may be torn."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import xxhash

MAX_FILE_BYTES = 16 << 20
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dump_line(entry: dict[str, Any]) -> bytes:
    text = _encode(entry).encode()
    return b"%s %s\n" % (xxhash.xxh32_hexdigest(text).encode(), text)


def parse_lines(data: bytes) -> Iterator[dict[str, Any]]:
    """The sound entries. Each has a step."""
    for line in data.splitlines():
        checksum, _, text = line.partition(b" ")
        if checksum == xxhash.xxh32_hexdigest(text).encode():
            with suppress(ValueError, RecursionError):
                if type(entry := json.loads(text)) is dict and type(entry.get("step")) is int:
                    yield entry
