"""The one language of paths, for `skip`, `reduce`, `rename`, `grow`, the commands and the drill.

"model/head" names that value and all inside it. A dot separates as a slash does, `*` stands for anything, and the
brackets around an index or an odd key may be left out.
"""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterable, Iterator

from relume.errors import _OptionError

_INDEX = re.compile(r"(?<=[./])\[(\d+)\](?=[./]|$)")


def dotted(path: str) -> str:
    """One spelling for a path."""
    return (_INDEX.sub(r"\1", path) if "[" in path else path).replace("/", ".")


def prefixes(path: str) -> Iterator[str]:
    """All that `path` lies in, from the outermost, and then itself."""
    yield from (path[: each.start()] for each in re.finditer("[./]", path))
    yield path


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str, has_stars: bool = True) -> re.Pattern[str]:
    """It matches the start of each path that `pattern` covers, up to where that pattern ends."""
    parts = [re.escape(each).replace(r"\*", ".*" if has_stars else r"\*") for each in re.split("[./]", pattern)]
    if len(parts) == 1 and not (has_stars and "*" in pattern):  # a tracked name; another may add a dot and more to it
        return re.compile(f"{parts[0]}(?=/|$)")
    return re.compile("[./]".join(rf"(?:\['?)?{each}(?:'?\])?" for each in parts) + "(?=[./]|$)")


def rest_of(path: str, root: str) -> str | None:
    """What follows `root` in `path`, from the separator on; None if it does not lie there."""
    found = _compiled(root, False).match(path)
    return found and path[found.end() :]


def is_under(path: str, root: str) -> bool:
    """Whether `path` is `root` or lies in it. `root` is a path itself, in which `*` is only a letter."""
    return rest_of(path, root) is not None


def nearest(path: str, known: Iterable[str]) -> str:
    """A sentence that suggests what `path` may have meant."""
    choices = {prefix for each in known for prefix in prefixes(each)}
    if close := difflib.get_close_matches(path, choices, 1):
        return f"Did you mean {close[0]!r}?"
    return f"The names are {', '.join(sorted({each.partition('/')[0] for each in choices})[:20])}."


class Patterns:
    """The paths of one option, such as `skip`."""

    def __init__(self, given: Iterable[str] | str | None = (), option: str = "") -> None:
        listed = [] if given is None else [given] if isinstance(given, str) else given
        listed = list(listed) if isinstance(listed, Iterable) else [listed]
        if not all(isinstance(each, str) for each in listed):
            raise _OptionError(f'{option} takes paths, as in {option}=["model/head"], not {given!r}')
        self.texts = sorted({each.strip("/") for each in listed})
        self._any = re.compile("|".join(_compiled(each).pattern for each in self.texts) or "(?!)")

    def __bool__(self) -> bool:
        return bool(self.texts)

    def match(self, path: str) -> bool:
        """Whether one of them covers `path`."""
        return self._any.match(path) is not None

    def names(self, path: str) -> bool:
        """Whether one of them means that very path, and not only something that holds it."""
        return self._any.fullmatch(path) is not None
