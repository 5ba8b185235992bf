"""The names of exported arrays, respelt where a format has no room for them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import count
from urllib.parse import quote

_MAX_CHARACTERS = 4000
"""A zip file has room for 65,535 bytes, and an escaped character takes up to 12."""


def _escaped(text: str) -> str:
    return "".join(each if each.isprintable() else quote(each, errors="surrogatepass") for each in text)


def _spelt(name: str, format_name: str | None) -> str:
    if format_name == "hdf5":
        return "/".join({"": "%", ".": "%2E"}.get(part, _escaped(part)) for part in name.split("/"))
    if format_name == "npz":
        return _escaped(name[:_MAX_CHARACTERS])
    return re.sub("[\ud800-\udfff]", lambda found: _escaped(found[0]), name)  # a safetensors header is UTF-8


def respelt(names: Sequence[str], format_name: str | None) -> list[str]:
    """Distinct names that the format can hold. A name that is taken gets a number, as in `name~2`."""
    spelt = [_spelt(name, format_name) for name in names]
    if format_name == "hdf5":  # a group's name can't be a dataset's too
        taken = {name[: slash.start()] for name in spelt for slash in re.finditer("/", name)}
    else:
        taken = set() if format_name else {"__metadata__"}
    wanted, found = set(spelt), []
    for name in spelt:
        if name in taken:
            numbered = (f"{name}~{number}" for number in count(2))
            name = next(each for each in numbered if each not in taken and each not in wanted)
        taken.add(name)
        found.append(name)
    return found
