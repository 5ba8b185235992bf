"""Wording that messages share."""

import os
import re
from collections.abc import Sequence

_SECRET_NAME = r"pass(?:word|wd|phrase)|secret|token|credential|signature|authorization|(?:api|access|account)[-_]?key"
_IN_URLS = (
    re.compile(r"(?<=://)[^\s/@]*:(?!\d+/)\S*(?=@)|(?<=://)[^\s/]+(?=@)"),  # people leave a slash or an @ in a password
    re.compile(r"(?<=[?&;])([\w.-]+=)[^\s&'\"]+"),
)
_ELSEWHERE = (
    re.compile(
        rf"((?:{_SECRET_NAME}|pwd)['\"]?\s*[=:]\s*|bearer\s+|--[\w-]*(?:{_SECRET_NAME})['\",]*\s+)"
        r"(?:'[^']*'|\"[^\"]*\"|(?:bearer |basic )?\S+)",
        re.I,
    ),
    re.compile(r"(?<![\w/.+-])(?=[\w+-]*\d)[\w+-]{20,}"),  # but not as a part of a path
)


def _hidden(match: re.Match[str]) -> str:
    return f"{''.join(match.groups())}***"


def is_secret(name: str, value: object) -> bool:
    """Whether a value is a string under a name such as "api_key"."""
    return isinstance(value, str) and bool(re.search(f"(?:{_SECRET_NAME}|_key|_pwd)$", name, re.I))


def without_secrets(text: str, *, is_foreign: bool = False) -> str:
    """`text` without the credentials and query values of its URLs, and the values of secret environment variables.

    A text that `is_foreign` is the program's own and may hold anything, so whatever looks like a key goes too.
    """
    for pattern in (*(_IN_URLS if "://" in text else ()), *(_ELSEWHERE if is_foreign else ())):
        text = pattern.sub(_hidden, text)
    for name, value in list(os.environ.items()):
        if len(value) >= 8 and value in text and is_secret(name, value):
            text = text.replace(value, "***")
    return text


def printable(text: object) -> str:
    """`text` with its control and direction characters spelled out."""
    text = str(text)
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def count(number: int, noun: str) -> str:
    """As in "1 file" and "2 files"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(items: Sequence[str], most: int = 8) -> str:
    """The first `most` items, and how many more there are."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
