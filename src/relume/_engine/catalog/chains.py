"""Which data files of a place are stored as deltas, and what each of those needs. The names alone tell that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from relume._format import names


class Chains:
    """The data files on one volume. A file's chain is its delta, the delta of its base, and so on to a whole file.

    A whole file ends a chain even if it also has a delta, since that is how a damaged chain is replaced.
    """

    def __init__(self, listing: Mapping[str, int]) -> None:
        self.sizes: dict[str, int] = {}
        """By stored name."""
        self.deltas: dict[str, str] = {}
        """The stored name of each file that has a delta."""
        self.add(listing)

    def add(self, listing: Mapping[str, int]) -> None:
        for name, size_bytes in listing.items():
            if names.DATA_FILE.fullmatch(name):
                self.sizes[name] = size_bytes
            elif names.DELTA.fullmatch(name) and names.base_of(name) < names.original(name):  # so no chain is a ring
                self.sizes[name], self.deltas[names.original(name)] = size_bytes, name

    def discard(self, stored: Iterable[str]) -> None:
        for name in stored:
            self.sizes.pop(name, None)
            if self.deltas.get(names.original(name)) == name:
                del self.deltas[names.original(name)]

    def links(self, name: str) -> list[str]:
        """The stored names that make up a file, the newest first. The last is no delta, and may be missing."""
        found = []
        while name not in self.sizes and name in self.deltas:
            found.append(self.deltas[name])
            name = names.base_of(found[-1])
        return [*found, name]

    def is_complete(self, name: str) -> bool:
        return self.links(name)[-1] in self.sizes

    def needed(self, files: Iterable[str]) -> Callable[[str], bool]:
        """Tells the stored names that `files` need. A link that is not listed may need any earlier one of its kind."""
        found = {link for name in files for link in self.links(name)}
        breaks = {names.kind(name): name for name in sorted(found - self.sizes.keys())}
        return lambda name: name in found or names.original(name) <= breaks.get(names.kind(name), "")
