"""The one walk over live objects. It changes nothing, needs no recursion, and goes into each object once."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from relume._format.manifest import MAX_DEPTH
from relume._state import registry, values
from relume._state.nodes import join
from relume._state.registry import Reach


class Visit:
    """A value that the walk has come to, and the way there."""

    __slots__ = ("goes_in", "handler", "index", "is_container", "key", "parent", "value")

    def __init__(self, parent: Visit | None, index: int, key: Any, value: Any) -> None:
        self.parent, self.index, self.key, self.value = parent, index, key, value
        self.handler = registry.handler_of(value)
        self.is_container = self.goes_in = False
        """Whoever gets the visit may clear `goes_in`, to keep the walk out of the value."""

    @property
    def path(self) -> str:
        return self.key if self.parent is None else join(self.parent.path, self.key)


def walk(
    objects: Mapping[str, Any],
    reach: Reach = Reach.CONTAINERS,
    *,
    passes_over: Collection[type] = values.JSON_TYPES,
    but_first: float = 0,
) -> Iterator[Visit]:
    """Every value in `objects`, each container before its contents. One that lies in two places is visited in both.

    Values of the types in `passes_over` are left out, `but_first` so many places of each container.
    """
    seen: dict[int, Any] = {}  # it holds on to them, so that no id is used again
    stack: list[tuple[Visit | None, Iterator[tuple[int, tuple[Any, Any]]]]] = [(None, enumerate(objects.items()))]
    while stack:
        parent, entries = stack[-1]
        for index, (key, value) in entries:
            if index >= but_first and type(value) in passes_over:
                continue
            visit = Visit(parent, index, key, value)
            if (inner := visit.handler.children(value, reach)) is not None:
                visit.is_container, visit.goes_in = True, id(value) not in seen and len(stack) <= MAX_DEPTH
            yield visit
            if visit.goes_in and inner is not None:
                seen[id(value)] = value
                stack.append((visit, enumerate(inner)))
                break
        else:
            stack.pop()
