"""Checksummed, versioned JSON, and the checks that stand between a stranger's file and our code."""

from __future__ import annotations

import json
import re
from typing import Any, TypeVar

import xxhash

from relume.errors import _NewerFormatError

VERSION = 3
MAX_DOCUMENT_BYTES = 64 << 20
MAX_RANKS = 1 << 20
MAX_FILE_BYTES = 1 << 42

_HEAD = re.compile(rb'\{"checksum":"([0-9a-f]{32})",')
_KIND_NAMES = {"guard": "redundancy map"}
"""What messages call a kind of document, where that is not its stored name."""
_T = TypeVar("_T")

dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class FormatError(ValueError):
    """The error for bytes that are not what they should be: damaged, or not ours."""


def digest(data: Any) -> str:
    """A checksum in hex."""
    return xxhash.xxh3_128_hexdigest(data)


def seal(kind: str, fields: dict[str, Any]) -> bytes:
    """A document's bytes, with its kind, version and checksum."""
    rest = dumps({"relume": kind, "format": VERSION, **fields})[1:].encode() + b"\n"
    return b'{"checksum":"%s",%s' % (digest(rest).encode(), rest)


def unseal(kind: str, data: bytes, name: str) -> dict[str, Any]:
    """The fields of a sound document of that kind."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise FormatError(f"it is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    head = _HEAD.match(data)
    if head is None or digest(data[head.end() :]) != head[1].decode():
        raise FormatError("it fails its checksum")
    fields = parse(data)
    version = integer(fields.get("format"), "format", 1, 1 << 31)
    if version > VERSION:
        raise _NewerFormatError(
            f"{name} has format version {version}, and this Relume reads up to version {VERSION}. "
            "Upgrade Relume. Nothing was changed."
        )
    if fields.get("relume") != kind:
        raise FormatError(f"it is not a {_KIND_NAMES.get(kind, kind)}")
    return fields


def parse(data: bytes) -> dict[str, Any]:
    """A JSON object from a file."""
    try:
        return typed(json.loads(data), dict, "the document")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON ({str(error)[:100]})") from None


def typed(value: Any, kind: type[_T], what: str) -> _T:
    """`value`, if it is of that type."""
    if type(value) is not kind:
        raise FormatError(f"{what} is not of type {kind.__name__}")
    return value


def integer(value: Any, what: str, least: int, most: int) -> int:
    """`value`, if it is an integer in that range."""
    if type(value) is not int or not least <= value <= most:
        raise FormatError(f"{what} is not a whole number from {least} to {most}")
    return value


def text(value: Any, what: str, pattern: re.Pattern[str]) -> str:
    """`value`, if it is a string of that form."""
    if type(value) is not str or pattern.fullmatch(value) is None:
        raise FormatError(f"{what} is malformed")
    return value


def row(value: Any, what: str, length: int) -> list[Any]:
    """`value`, if it is a list of that length."""
    if type(value) is not list or len(value) != length:
        raise FormatError(f"{what} is not a list of {length}")
    return value
