"""The one walk over live objects. It changes nothing, needs no recursion, and goes into each object once."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from relume._state import registry, values
from relume._state.nodes import SHALLOW, join
from relume._state.registry import Reach


class Member(str):
    """The key of something in a set. It may differ from one process to the next, so such a place is visited last."""


class Visit:
    """A value that the walk has come to, and the way there."""

    __slots__ = ("depth", "goes_in", "handler", "is_container", "key", "parent", "path", "shows_plain", "value")

    def __init__(self, parent: Visit | None, key: Any, value: Any) -> None:
        self.parent, self.key, self.value = parent, key, value
        self.path: str = key if parent is None else join(parent.path, key)
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.handler = registry.handler_of(value)
        self.is_container = self.goes_in = False
        """Whoever gets the visit may clear `goes_in`, to keep the walk out of the value."""
        self.shows_plain = False
        """Or set this, to be shown all that lies directly in it."""


def walk(
    objects: Mapping[str, Any], reach: Reach = Reach.CONTAINERS, *, passes_over: Collection[type] = values.JSON_TYPES
) -> Iterator[Visit]:
    """Every value in `objects`, each container before its contents. One that lies in two places is visited in both.

    Values of the types in `passes_over` are left out.
    """
    seen: dict[int, Any] = {}  # it holds on to them, so that no id is used again
    stack: list[tuple[Visit | None, Iterator[tuple[Any, Any]]]] = [(None, iter(objects.items()))]
    members: deque[tuple[Visit | None, Iterator[tuple[Any, Any]]]] = deque()
    deep: Counter[str] = Counter()
    while stack or members:
        stack += () if stack else (members.popleft(),)
        parent, entries = stack[-1]
        skipped = () if parent is not None and parent.shows_plain else passes_over
        for key, value in entries:
            if type(value) in skipped:
                continue
            if type(key) is Member:
                members.append((parent, iter([(str(key), value)])))
                continue
            visit = Visit(parent, key, value)
            if (inner := visit.handler.children(value, reach)) is not None:
                visit.is_container, visit.goes_in = True, id(value) not in seen
                if visit.goes_in and visit.depth >= SHALLOW:
                    name = visit.path.partition("/")[0]
                    visit.path, visit.depth, visit.parent = f"{name}/(deep {deep[name]})", 0, None
                    deep[name] += 1
            yield visit
            if visit.goes_in and inner is not None:
                seen[id(value)] = value
                stack.append((visit, iter(inner)))
                break
        else:
            stack.pop()
