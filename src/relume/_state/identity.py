"""Which of the script's objects a saved node is to fill.

A node stands for the object that lay at its `origin` when the run began; with no origin, at its own path. Any other
node is of an object that the run has made. That may fill the live object in its place only if the saving run had let go
of it, since nothing can then depend on its first values.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from relume._state import registry, variables
from relume._state.changes import Changes
from relume._state.fingerprints import OfAttributes
from relume._state.nodes import ABSENT, Node, type_of
from relume._state.origins import Origin
from relume._state.surgery import Surgery
from relume._state.walk import walk


class Identities:
    """The script's objects, and what one checkpoint says has become of them."""

    def __init__(self, changes: Changes, surgery: Surgery) -> None:
        self.origins, self._changes, self._gone = changes.given.origins, changes, changes.gone
        self.is_first_restore = changes.given.is_first_restore
        self._surgery = surgery if surgery.skip or surgery.only else None

    def entry(self, label: Any) -> Origin | None:
        """The script's object of that origin, unless the saving run had let go of it, or it is to be left alone."""
        entry = self.origins.by_path.get(label)
        if entry is None or entry.label in self._gone or entry.get() is ABSENT:
            return None
        return None if self._surgery and self._surgery.leaves(label) and not entry.handler.is_code else entry

    def own(self, node: Node, path: str) -> Origin | None:
        """The script's object that the node is."""
        if type(node) is not dict or "origin" not in node:
            return self.entry(path)
        return node["origin"] and self.entry(self._changes.renamed(node["origin"]))

    def may_stand_in(self, live: Any, node: Node) -> bool:
        """Whether `live` may take the contents of an object that the run has made."""
        handler = registry.handler_of(live)
        if handler.is_given or handler.is_essential(live) or (handler.is_immutable and not handler.has_identity):
            return True  # there is no making another, or nothing is written to it
        if (entry := self.origins.of(live)) is not None and entry.label not in self._gone:
            return False
        if handler.arrays and type_of(node) in ("array", "graded") and (anchor := registry.anchor(live)) is not None:
            if id(anchor) in self._anchors:
                return False
            self._anchors[id(anchor)] = anchor
        return True

    @cached_property
    def _anchors(self) -> dict[int, Any]:
        """The owners of the memory that is spoken for."""
        found = (each.memory() for each in self.origins.all if each.memory and each.label not in self._gone)
        return {id(each): each for each in found if each is not None}

    def strayed(self, tracked: dict[str, Any]) -> dict[str, Any]:
        """Before a rollback: the variables that were first rebound after its checkpoint, to a part of the state.

        Each comes with its first value.
        """
        changes, origins = self._changes, self.origins
        if changes.given.is_first_restore or not changes.is_own:
            return {}
        moved = {
            name: (value, first)
            for name, value in variables.read().items()
            if changes.variables.get(name) == {"first": True}
            if (first := origins.first_value(name)) is not ABSENT and value is not first
        }
        roots = tracked | {each.label: each.get() for each in origins.all if each.is_watched} if moved else {}
        inside = {id(each.value): each.value for each in walk(roots)}
        return {name: first for name, (value, first) in moved.items() if id(value) in inside}

    def conclude(self, value_at: Callable[[str], Any], strayed: dict[str, Any]) -> None:
        """After the restore: have the script's variables lead where they did."""
        origins, changes, rebound = self.origins, self._changes, dict(strayed)
        for name, target in changes.variables.items() if changes.is_own else ():
            entry = self.entry(changes.renamed(target["origin"])) if "origin" in target else None
            path, _, attribute = changes.renamed(target.get("attribute", "")).rpartition("/")
            owner = origins.owners.get(path)
            first = owner.first.first().get(attribute) if owner and type(owner.first) is OfAttributes else None
            is_alike = origins.first_value(name) is (first if owner else entry and entry.get())
            if name not in origins.variables or ("first" in target and self.is_first_restore and not is_alike):
                continue  # the script has since given the name to something else
            if owner:
                rebound[name] = getattr(owner.get(), "__dict__", {}).get(attribute, ABSENT)
            elif "path" in target:
                rebound[name] = value_at(changes.renamed(target["path"]))
            elif entry:
                rebound[name] = entry.get()
        variables.write({name: value for name, value in rebound.items() if value is not ABSENT})
        for label in self._gone:  # from now on it is the run's own
            if (entry := origins.by_path.get(label)) is not None and not entry.handler.is_given:
                entry.forget()
