"""Reads partner-xor's INI file, as people type it.

`configparser` needs a section header, keeps quotes and can't give the line of a value.
"""

from __future__ import annotations

import difflib
import json
import re
from configparser import ConfigParser
from dataclasses import dataclass
from typing import Any

from relume._redundancy.schemes import parse_scheme
from relume.errors import CheckpointError

MAX_SIZE_BYTES = 1 << 20

_LINE_END = re.compile(r"\r\n|\r|\n")
_SECTION = re.compile(r"\[[^\[\]]*\]\s*(?:[#;].*)?")
_SETTING = re.compile(r"([^=:]*)[=:](.*)")
_COMMENT = re.compile(r"[#;]")
_COMMENT_AFTER_SPACE = re.compile(r"\s[#;]")
_INVISIBLE = re.compile("[\ufeff\u200b]")
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}
_LEAST = {"partner_group_size": 2, "xor_group_size": 3, "cp_history": 1}
_PATHS = ("cp_path", "archive")


@dataclass(frozen=True, kw_only=True)
class CombConfig:
    """partner-xor's five settings and two of Relume's, under their names in the file."""

    partner_group_size: int = 2
    xor_group_size: int = 4
    cp_path: str
    cp_history: int = 2
    consider_ranks_per_node: bool = True
    redundancy: str | None = None
    """If set, it takes the place of the two group sizes."""
    archive: str | None = None


_KEYS = list(CombConfig.__annotations__)


def parse(data: bytes, name: str) -> CombConfig:
    """Reads the bytes of the file called `name`, or raises a `CheckpointError` that gives the line."""
    if len(data) > MAX_SIZE_BYTES:
        raise CheckpointError(
            f"{name} is over {MAX_SIZE_BYTES} bytes. Is it the configuration file? Give COMB_Init the path of the INI "
            "file."
        )
    values: dict[str, Any] = {}
    first_lines: dict[str, int] = {}
    for number, raw in enumerate(_LINE_END.split(_decode(data, name)), start=1):
        line = _INVISIBLE.sub("", raw).strip()
        if not line or line[0] in "#;" or _SECTION.fullmatch(line):
            continue
        try:
            key, value = _read_setting(line)
            if values.setdefault(key, value) != value:
                raise ValueError(
                    f"{key} is {_show(value)} here but {_show(values[key])} on line {first_lines[key]}. "
                    "Remove one of them."
                )
        except ValueError as error:
            raise CheckpointError(f"{name}, line {number}: {error}") from None
        first_lines.setdefault(key, number)
    if "cp_path" not in values:
        raise CheckpointError(f"{name} does not set cp_path. Add a line such as: cp_path = /scratch/run")
    return CombConfig(**values)


def _decode(data: bytes, name: str) -> str:
    encoding = json.detect_encoding(data)  # by the byte order mark, or by the zeros around a first ASCII character
    try:
        # A legacy code page is harmless in a comment, and a path keeps the bytes that it has on disk.
        return data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{name} starts like {encoding.upper()} text but is not, at byte {error.start}. Save it as UTF-8."
        ) from None


def _read_setting(line: str) -> tuple[str, object]:
    match = _SETTING.fullmatch(line)
    if match is None:
        raise ValueError(f"expected 'key = value', found {_show(line)}. A comment starts with # or ;.")
    typed_key = match[1].strip().strip("\"'")
    key = typed_key.lower()
    if key not in _KEYS:
        close = difflib.get_close_matches(key[:80], _KEYS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(_KEYS)}."
        raise ValueError(f"unknown key {_show(typed_key)}. {hint}")
    text = _unwrap(key, match[2])
    if not text.strip():
        raise ValueError(f"{key} has no value. Give it one, or remove the line.")
    return key, _convert(key, text)


def _unwrap(key: str, raw: str) -> str:
    """Takes off the quotes and the comment."""
    text = raw.strip()
    if text[:1] not in _QUOTES:
        # A path may hold # and ;, so there a comment needs a space before it.
        comment = _COMMENT_AFTER_SPACE if key in _PATHS else _COMMENT
        return comment.split(raw, maxsplit=1)[0].strip()
    inside, closing, rest = text[1:].partition(_QUOTES[text[0]])
    if not closing:
        raise ValueError(f"the value of {key} has no closing quote. Add one.")
    if rest.strip()[:1] not in ("", "#", ";"):
        raise ValueError(f"{_show(rest.strip())} follows the quoted value of {key}. Remove it.")
    return inside


def _convert(key: str, text: str) -> object:
    if key in _LEAST:
        if not re.fullmatch(r"\+?[0-9]{1,9}", text.strip()) or int(text) < _LEAST[key]:
            raise ValueError(f"{key} must be a whole number from {_LEAST[key]} to 999999999, not {_show(text)}.")
        return int(text)
    if key == "redundancy":
        try:
            return str(parse_scheme(text) or "auto")
        except CheckpointError as error:
            raise ValueError(error) from None
    is_on = ConfigParser.BOOLEAN_STATES.get(text.strip().lower())
    if key == "archive" and is_on:
        raise ValueError(f"archive must be a folder or a URL, or none, not {_show(text)}.")
    if key == "archive" and (is_on is False or text.strip().lower() == "none"):
        return None
    if key in _PATHS:
        if re.search(r"[\x00-\x1f]", text):
            raise ValueError(f"{key} holds a control character: {_show(text)}. Remove it.")
        return text
    if is_on is None:
        raise ValueError(f"{key} must be 1, true, yes, 0, false or no, not {_show(text)}.")
    return is_on


def _show(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
