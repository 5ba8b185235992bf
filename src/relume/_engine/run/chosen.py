"""What `track_all` has chosen, kept in step with the script's variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

from relume._engine import events
from relume._script import kinds
from relume._script.selection import LOCALS, UNSET, Selection, refusals
from relume._state import variables
from relume._state.paths import Patterns


def _is_unset(table: Mapping[str, Any], name: str) -> bool:
    return type(value := table.get(name, UNSET)) is str and value == UNSET


def _outline(value: Any) -> object:
    """What a model or an optimizer must have in common with another to take its state."""
    groups = [each["params"] for each in getattr(value, "param_groups", ())]
    groups += [[*value.parameters()]] if kinds.kind_of(value) == "module" and hasattr(value, "parameters") else []
    return type(value), [len(each) for each in groups]


class Chosen:
    """It holds only names. The tracked `objects` have the values, those of rebound variables in the dict `LOCALS`."""

    def __init__(self, on_new: Callable[[Any], object]) -> None:
        """`on_new` hears of each object that takes the place of a tracked one."""
        self.names: set[str] = set()
        """Of the objects, some of which may be constants."""
        self.doubtful: list[str] = []
        self.around_shards: list[str] = []
        self._scopes: dict[str, list[str]] = {}
        """The variables that `LOCALS` stands for."""
        self._followed: set[str] = set()
        """The tracked names that go with one of those."""
        self._on_new, self._has_resumed = on_new, False

    def add(self, selection: Selection, objects: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what is to be tracked besides those `objects`."""
        for scope, names in selection.scopes.items():
            self._scopes[scope] = list(dict.fromkeys([*self._scopes.get(scope, ()), *names]))
        self.names.update(selection.objects)
        self.doubtful += selection.doubtful
        self.around_shards += selection.around_shards
        self._followed |= selection.rebound.keys() & {*objects, *selection.objects}
        table = dict.fromkeys(selection.to_come, UNSET) | objects.get(LOCALS, {}) | selection.rebound
        return selection.objects | ({LOCALS: table} if selection.scopes else {})

    def drop(self, ignored: Patterns, objects: Mapping[str, Any]) -> None:
        for names in self._scopes.values():
            for name in list(filter(ignored.match, names)):
                names.remove(name)
                objects[LOCALS].pop(name, None)

    def part_around(self, path: str) -> str | None:
        """What can be left out with the value at that path: a list goes whole. None if it is not among the chosen."""
        parts = [*takewhile(lambda part: not part.startswith("["), path.split("/"))]
        return "/".join(parts) if parts[0] in self.names or (parts[0] == LOCALS and self._scopes) else None

    @property
    def saved_variables(self) -> list[str]:
        """Those that no inner function's variable hides at this point."""
        innermost = {key.partition(":")[2]: key for key in reversed(variables.read() if self._scopes else {})}
        return [name for at, names in self._scopes.items() for name in names if innermost.get(name) == f"{at}:{name}"]

    def read(self, objects: dict[str, Any]) -> None:
        """Bring the `objects` up to date with the variables."""
        if not self._scopes or (table := objects.get(LOCALS)) is None:
            return
        now = variables.pick(self._scopes)
        for name in [each for each in now if _is_unset(table, each)]:  # the loop has just made it
            if refusals(name, now[name]):
                events.say(f"can't save {name} (a {type(now.pop(name)).__name__})")
                self._scopes = {at: [each for each in names if each != name] for at, names in self._scopes.items()}
        table.update(now)
        for name in self._followed.intersection(now):
            self._follow(objects, name, now[name])

    def _follow(self, objects: dict[str, Any], name: str, value: Any) -> None:
        """The loop may have put a new model or optimizer in the place of a tracked one."""
        if name not in objects or not hasattr(value, "state_dict") or any(value is each for each in objects.values()):
            return
        self._on_new(value)
        old, objects[name] = objects[name], value
        if self._has_resumed and _outline(value) != _outline(old):
            events.warn(
                f"`{name}` now holds an object of another class or size, which a restart can't follow. Make both "
                "objects before track_all(), and let the loop only choose between them."
            )

    def write(self, objects: Mapping[str, Any]) -> None:
        """After a resume: give the variables their values."""
        table, self._has_resumed = objects.get(LOCALS, {}), True
        pairs = ((at, name) for at, names in self._scopes.items() for name in names if not _is_unset(table, name))
        variables.write({f"{at}:{name}": table[name] for at, name in pairs})
