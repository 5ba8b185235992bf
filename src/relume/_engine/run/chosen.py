"""What `track_all` has chosen, kept in step with the script's variables."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from itertools import takewhile
from types import ModuleType
from typing import Any

from relume._engine import events
from relume._script import kinds
from relume._script.process_state import lazy_set_up, unset_mixed_flags
from relume._script.selection import LOCALS, UNSET, Selection, is_mere_output, refusals
from relume._state import variables
from relume._state.appended import output_of
from relume._state.capture import Refusal
from relume._state.handlers.stateful import is_stateful
from relume._state.origins import MODULES
from relume._state.paths import Patterns
from relume._state.watching import Namespaces


def _is_unset(table: Mapping[str, Any], name: str) -> bool:
    return type(value := table.get(name, UNSET)) is str and value == UNSET


def _outline(value: Any) -> object:
    """What an object must have in common with another for its state to mean the same there."""
    kind = kinds.kind_of(value)
    if kind == "optimizer":
        return type(value), [[each.shape for each in group["params"]] for group in getattr(value, "param_groups", ())]
    return type(value), repr(value) if kind == "module" else None if kind == "scheduler" else id(value)


class Chosen:
    """It holds only names. The tracked `objects` have the values, those of rebound variables in the dict `LOCALS`."""

    def __init__(self, on_new: Callable[[Any], object]) -> None:
        """`on_new` hears of each object that takes the place of a tracked one."""
        self.names: set[str] = set()
        """Of the objects, some of which may be constants."""
        self._doubtful: set[str] = set()
        self._to_come: set[str] = set()
        self._unchecked: set[str] = set()
        self._weak: dict[str, weakref.ref[Any]] = {}
        """The values of doubtful variables, which may be activations that the next step needs the memory of."""
        self.around_shards: list[str] = []
        self.namespaces = Namespaces()
        self._scopes: dict[str, list[str]] = {}
        """The variables that `LOCALS` stands for."""
        self._followed: set[str] = set()
        """The tracked names that go with one of those."""
        self._mixed_flags: dict[ModuleType, set[str]] = {}
        self._on_new, self._has_resumed, self._is_used = on_new, False, False

    def add(self, selection: Selection, objects: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what is to be tracked besides those `objects`."""
        for scope, names in selection.scopes.items():
            self._scopes[scope] = list(dict.fromkeys([*self._scopes.get(scope, ()), *names]))
        self.names.update(selection.objects)
        self._doubtful.update(selection.doubtful)
        self._to_come.update(selection.to_come)
        self._unchecked.update(selection.to_come)
        self._is_used = True
        self.around_shards += selection.around_shards
        (modules, classes, updated), new = self.namespaces, selection.namespaces
        self.namespaces = Namespaces([*modules, *new.modules], [*classes, *new.classes], updated | new.updated)
        self._mixed_flags |= {each: flags for each in new.modules if (flags := unset_mixed_flags(each))}
        self._followed |= selection.rebound.keys() & {*objects, *selection.objects}
        table = dict.fromkeys(selection.to_come, UNSET) | objects.get(LOCALS, {}) | selection.rebound
        return selection.objects | ({LOCALS: table} if selection.scopes else {})

    def drop(self, ignored: Patterns, objects: Mapping[str, Any]) -> None:
        for names in self._scopes.values():
            for name in list(filter(ignored.match, names)):
                names.remove(name)
                objects[LOCALS].pop(name, None)
                self._weak.pop(name, None)

    @property
    def dispensable(self) -> Patterns:
        """The paths that must not keep a job from resuming, since the script may have no use for them, or no place."""
        paths = [f"{LOCALS}/{each}" for each in sorted(self._doubtful | self._to_come)]
        return Patterns([LOCALS] if self._is_used and not self._scopes else paths)

    @property
    def lazy_paths(self) -> list[str]:
        """What the helper modules have set up for this process."""
        modules = self.namespaces.modules
        return [f"{MODULES}/{each.__name__}/{name}" for each in modules for name in lazy_set_up(each)]

    def mixed_set_up(self, ignored: Patterns) -> list[str]:
        """A warning for each flag that the run has set, and whose code a restart may neither repeat nor skip."""
        flags = (
            f"{module.__name__}.{name}"
            for module, names in self._mixed_flags.items()
            for name in sorted(names - unset_mixed_flags(module))
            if not ignored.match(f"{MODULES}/{module.__name__}/{name}")
        )
        return [
            f"`{each}` guards code that both seeds and sets up the process, and the loop has run it. A restart must "
            "repeat the set-up and not the seed, which it can't. Run that code before track_all()."
            for each in flags
        ]

    def part_around(self, refusal: Refusal) -> str | None:
        """What to leave out for a value that can't be saved: a list goes whole. None if the save has to fail."""
        parts = [*takewhile(lambda part: not part.startswith("["), refusal.path.split("/"))]
        if refusal.is_code and (parts[0] in self.names or (parts[0] == LOCALS and self._scopes)):
            return "/".join(parts)
        return "/".join(parts[:2]) if parts[0] == LOCALS and self._doubtful.intersection(parts[1:2]) else None

    @property
    def saved_variables(self) -> list[str]:
        """Those that no inner function's variable hides at this point."""
        innermost = {key.partition(":")[2]: key for key in reversed(variables.read() if self._scopes else {})}
        return [name for at, names in self._scopes.items() for name in names if innermost.get(name) == f"{at}:{name}"]

    @property
    def saved_attributes(self) -> list[str]:
        """Those of classes, by whatever way the script reaches them."""
        _, classes, updated = self.namespaces
        return [
            f"*{kind.__name__}.{name}"
            for kind in classes
            for base in kind.__mro__
            for name in updated.intersection(vars(base))
        ]

    def read(self, objects: dict[str, Any], *, is_whole: bool) -> None:
        """Bring the `objects` up to date with the variables. Unless that `is_whole`, the doubtful are held weakly."""
        if not self._scopes or (table := objects.get(LOCALS)) is None:
            return
        alive = {name: each() for name, each in self._weak.items()} if is_whole else {}
        now = {name: each for name, each in alive.items() if each is not None} | variables.pick(self._scopes)
        for name in self._unchecked.intersection(now):  # the loop has just made it
            self._unchecked.remove(name)
            value = now[name]
            is_handle = is_mere_output(value) and not (kinds.is_own(value) or output_of(value))
            if is_handle or refusals(name, value):
                del now[name]
                self._scopes = {at: [each for each in names if each != name] for at, names in self._scopes.items()}
                if not is_handle:
                    events.say(f"can't save {name} (a {type(value).__name__})")
        table.update(now)
        for name in self._followed.intersection(now):
            self._follow(objects, name, now[name])
        for name in () if is_whole else self._doubtful.intersection(table):
            if name in now:
                self._weak.pop(name, None)
            if type(table[name]).__weakrefoffset__:
                self._weak[name], table[name] = weakref.ref(table[name]), UNSET

    def _follow(self, objects: dict[str, Any], name: str, value: Any) -> None:
        """The loop may have put a new model or optimizer in the place of a tracked one."""
        if name not in objects or not is_stateful(value) or any(value is each for each in objects.values()):
            return
        self._on_new(value)
        old, objects[name] = objects[name], value
        if self._has_resumed and _outline(value) != _outline(old):
            events.warn(
                f"`{name}` now holds an object that is built otherwise, and a restart would put its state into the "
                "first. Make both before track_all(), and let the loop only choose between them."
            )

    def write(self, objects: dict[str, Any]) -> None:
        """After a resume: give the variables their values."""
        table, self._has_resumed = objects.get(LOCALS, {}), True
        pairs = ((at, name) for at, names in self._scopes.items() for name in names if not _is_unset(table, name))
        variables.write({f"{at}:{name}": table[name] for at, name in pairs})
        self.read(objects, is_whole=False)
