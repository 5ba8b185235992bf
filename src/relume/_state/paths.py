"""Paths as users type them: "model/head" names that value and all inside it, and `*` stands for anything."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator

from relume.errors import _OptionError


def dotted(path: str) -> str:
    """One spelling for a path. Inside a module, a dot separates as a slash does."""
    return path.replace("/", ".")


def is_under(path: str, root: str) -> bool:
    """Whether `path` is `root` or lies in it."""
    return f"{dotted(path)}.".startswith(f"{dotted(root)}.")


def prefixes(path: str) -> Iterator[str]:
    """All that `path` lies in, from the outermost, and then itself."""
    yield from (path[: each.start()] for each in re.finditer("[./]", path))
    yield path


def nearest(path: str, known: Iterable[str]) -> str:
    """A sentence that suggests what `path` may have meant."""
    choices = {prefix for each in known for prefix in prefixes(each)}
    if close := difflib.get_close_matches(path, choices, 1):
        return f"Did you mean {close[0]!r}?"
    return f"The names are {', '.join(sorted({each.partition('/')[0] for each in choices})[:20])}."


def _expression(pattern: str) -> str:
    if not re.search("[./*]", pattern):  # a tracked name, which may be the start of another with a dot in it
        return f"{re.escape(pattern)}(?:/|$)"
    parts = (
        rf"\[?{part}\]?" if part.isdecimal() else ".*".join(map(re.escape, part.split("*")))  # an index has brackets
        for part in re.split("[./]", pattern)
    )
    return "[./]".join(parts) + "(?:[./]|$)"


class Patterns:
    """The paths of one option, such as `skip`."""

    def __init__(self, given: Iterable[str] | str | None = (), option: str = "") -> None:
        listed = [] if given is None else [given] if isinstance(given, str) else given
        listed = list(listed) if isinstance(listed, Iterable) else [listed]
        if not all(isinstance(each, str) for each in listed):
            raise _OptionError(f'{option} takes paths, as in {option}=["model/head"], not {given!r}')
        self.texts = sorted({each.strip("/") for each in listed})
        self._any = re.compile("|".join(map(_expression, self.texts)) or "(?!)")

    def __bool__(self) -> bool:
        return bool(self.texts)

    def match(self, path: str) -> bool:
        return self._any.match(path) is not None
