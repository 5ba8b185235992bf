"""What the run changes beside the tracked state.

That is an attribute which a `state_dict()` leaves out, and whatever lies under one; and an object that has left the
tracked state, while the script still holds it. Only what differs from the script's start is saved, so a dataset's
samples cost nothing. A rollback undoes the changes that came after its checkpoint.
"""

from __future__ import annotations

import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

from relume._state import classes, reducers, registry
from relume._state.capture import Capture, Met, Refusal
from relume._state.decode import Problem
from relume._state.fingerprints import Fingerprint, OfAttributes, members
from relume._state.identity import Identities
from relume._state.nodes import ABSENT, CHANGED, CONTAINER, DIRECT, Node, join
from relume._state.origins import MODULES, Origin, Origins
from relume._state.paths import dotted
from relume._state.restore_plan import Later, RestorePlan, resolved_items
from relume._state.tree import TABLES
from relume._text import some

_DELETED = {"type": "deleted"}
_SLOW_S = 0.5


def _watched(origins: Origins, but: Container[int] = (), or_else: Container[int] = ()) -> list[tuple[str, Origin]]:
    """Of the objects whose `id` is in `but` or `or_else`, only those that have a `state_dict`."""
    return [(path, each) for path, each in origins.owners.items() if each.first is not None] + [
        (each.label, each)
        for each in origins.all
        if each.is_watched
        and (key := id(value := each.get())) not in but
        and key not in or_else
        and value is not ABSENT
    ]


def _inner(entry: Origin, path: str) -> str:
    """The path to walk it under. Another object may now lie where this one once did, also inside one that has left."""
    return path if entry.is_beside or entry.handler.is_given else f"{CHANGED}/{path}/(now)"


class _Collector:
    """The tree of one save's changes."""

    def __init__(self, capture: Capture, origins: Origins, warnings: list[str]) -> None:
        self._capture, self._origins, self._warnings = capture, origins, warnings
        self.node: Node = {"type": "changed", "attributes": {}, "contents": {}, "made": {}}
        self._anchors: set[int] = set()
        self._looked_at = 0

    def collect(self) -> Node:
        capture, done, owners = self._capture, set[Origin](), set(self._origins.owners.values())
        capture.is_beside_state = True
        for met in capture.made:
            self._add_made(met)
        # What a change refers to comes to be watched too.
        while waiting := [each for each in _watched(self._origins, capture.met, capture.outer) if each[1] not in done]:
            done.update(entry for _, entry in waiting)
            for path, entry in sorted(waiting, key=lambda each: each[1].handler.arrays is not None):  # views first
                if capture.is_ignored(path):
                    continue
                if (value := entry.get()) is not ABSENT and (entry in owners or not capture.has_met(value)):
                    entry.pin()
                    self._add(entry, value, path, is_owner=entry in owners)
            if not any(self.node[part] for part in TABLES["changed"]):
                break
        return self.node

    def _add_made(self, met: Met) -> None:
        capture, key = self._capture, f"{CHANGED}/{met.path}/(made)"
        met.node["made"], capture.is_in_made = [classes.full_name(type(met.value)), key], True
        with suppress(Refusal):  # an object of its class can still take its state
            with capture.all_or_nothing():
                whole = capture.plainly(registry.named("made"), met.value, key)
            self.node["made"][key] = whole
        capture.is_in_made = False

    def _add(self, entry: Origin, value: Any, path: str, *, is_owner: bool) -> None:
        moved, first = self._origins.moved.get(entry), entry.first
        if type(first) is OfAttributes:
            changed = first.changed(value)
            if moved or (is_owner and not classes.is_library(type(value).__module__)):
                now = members(value)
                changed |= {name: now.get(name, ABSENT) for name in moved or ()} | self._tied(
                    now, first.watched(value, now)
                )
            self._add_attributes(value, changed, path, _inner(entry, path))
        elif entry.handler.is_given and not (entry.handler.changes_unseen and entry.is_beside):
            return
        elif moved is not None or first is None or self._has_changed(first, value, path) or self._is_viewed(entry):
            with self._trying(path):
                encode = self._capture.plainly if entry.handler.arrays else self._capture.once
                self.node["contents"][path] = encode(entry.handler, value, _inner(entry, path))

    def _has_changed(self, first: Fingerprint, value: Any, path: str) -> bool:
        start_s = time.thread_time()
        has_changed = first.has_changed(value)
        if not has_changed and time.thread_time() - start_s > _SLOW_S and path.startswith(MODULES):
            name = dotted(path.partition("/")[2])
            self._warnings.append(
                f'each save is slow to find that {name} has not changed. If it never does, add: ckpt.ignore("{name}")'
            )
        return has_changed

    def _tied(self, attributes: dict[str, Any], watched: dict[str, Any]) -> dict[str, Any]:
        """The containers that a `load_state_dict` would replace, and that the tracked state holds too."""
        shared = {name: each for name, each in attributes.items() if id(each) in self._capture.met}
        return {
            name: each
            for name, each in shared.items()
            if name not in watched and type(each) in registry.handler_of(each).types
            if not registry.handler_of(each).is_immutable
        }

    def _is_viewed(self, entry: Origin) -> bool:
        """Whether the tracked state has a view of it, through which the run may yet write."""
        if (memory := entry.memory and entry.memory()) is None or entry.is_beside:
            return False
        new = islice(self._capture.outer.values(), self._looked_at, None)
        self._anchors.update(id(registry.anchor(each)) for _, each in new)
        self._looked_at = len(self._capture.outer)
        return id(memory) in self._anchors

    def _add_attributes(self, owner: Any, changed: dict[str, Any], path: str, inner: str) -> None:
        """All of them or none, since one may be a flag that speaks of another. A method that is patched is no state."""
        kind = type(owner)
        changed = {
            name: each
            for name, each in changed.items()
            if (name.isidentifier() or name.isdigit()) and not (callable(each) and callable(getattr(kind, name, None)))
            if not self._capture.is_ignored(join(path, name))
        }
        is_ours = kind is ModuleType or not classes.is_library(kind.__module__)
        groups = [changed] if is_ours else [dict([each]) for each in changed.items()]
        for group in filter(None, groups):
            # A library's object in a class is that class's lazy set-up. One of the program's may hold state.
            has_ours = isinstance(owner, type) and not all(
                classes.is_library(type(each).__module__) for each in group.values()
            )
            with self._trying(f"{path}/{some(list(group))}", is_quiet=not (is_ours or has_ours)):
                self.node["attributes"] |= {
                    join(path, name): _DELETED if each is ABSENT else self._capture.encode(each, join(inner, name))
                    for name, each in group.items()
                }

    @contextmanager
    def _trying(self, what: str, *, is_quiet: bool = False) -> Iterator[None]:
        """Nobody has asked for these, so they never fail a save."""
        try:
            with self._capture.all_or_nothing():
                yield
        except Refusal as refusal:
            self._warnings += [
                f"the run has changed {what}, which no state_dict() holds, and a resume will not bring that back: "
                f"{refusal}."
            ] * (not is_quiet)


def capture_changes(origins: Origins, warnings: list[str], capture: Capture) -> None:
    """Add the tree of the changes to a snapshot, if there are any."""
    collector = _Collector(capture, origins, warnings)
    capture.add_tree(CHANGED, collector.collect)
    if not any(collector.node[part] for part in TABLES["changed"]):
        del capture.snapshot.trees[CHANGED]


def plan_changes(plan: RestorePlan) -> None:
    """Once the tracked objects have been bound. The changes come before those, which may read them as they load."""
    if not (identities := plan.identities) or plan.changes is None:
        return
    origins, moved, rest = identities.origins, dict[Origin, dict[str, Any]](), plan.actions
    plan.actions, plan.usual_rule = [], reducers.first
    for part in ("contents", "attributes") if plan.beside else ():
        for saved, node in plan.beside[part].items():
            path = plan.changes.renamed(saved)
            where, _, name = path.rpartition("/") if part == "attributes" else (path, "", "")
            entry = origins.owners.get(where) or identities.entry(where)
            if plan.is_cutting and plan.surgery.leaves(path):
                continue
            if where in origins.by_path and entry is None:  # it is gone, but the script may hold some of what it did
                _try_bind(plan, node, ABSENT, f"{CHANGED}/{path}/(now)", CONTAINER)
            elif entry is None or entry.get() is ABSENT or name.startswith("__"):
                lacks = f"the run had changed {path}, which this script does not have, so that is dropped."
                plan.warnings += [lacks] * (plan.changes.is_own and path[0] != "(")
            else:
                _bind(plan, entry, name, node, where, moved)
    plan.take_up()
    for entry, items in moved.items():
        if items:
            plan.actions += [partial(_set, entry.get(), items)] * (Later not in map(type, items.values()))
            plan.last_actions.append(partial(_set, entry.get(), items))
    if not plan.changes.given.is_first_restore:
        _plan_undoing(plan, identities, moved)
    for _, entry in _watched(origins, plan.taken):  # a rollback to this checkpoint may have to undo what comes next
        if (
            entry.first
            and entry.first.items
            and entry.label not in plan.changes.gone
            and not plan.has_taken(entry.get())
        ):
            plan.last_actions.append(entry.pin)
    plan.last_actions.append(partial(_note, origins, moved))
    holding = [action for each in moved for action in (each.keep, each.pin)]  # for a rollback to an earlier one
    plan.actions, plan.usual_rule = holding + plan.actions + rest, None


def _bind(plan: RestorePlan, entry: Origin, name: str, node: Node, where: str, moved: dict[Origin, Any]) -> None:
    """The contents of the object at `where`, or its attribute of that name."""
    live, inner, place = entry.get(), _inner(entry, where), DIRECT
    if name:
        live, inner, place = classes.attributes(live).get(name, ABSENT), join(inner, name), CONTAINER
    value, faults = _try_bind(plan, node, live, inner, place)
    if faults:
        path = join(where, name) if name else where
        plan.warnings.append(f"the run had changed {path}, and that can't be brought back: {faults[0]}.")
    else:
        moved.setdefault(entry, {}).update({name: value} if name else {})


def _try_bind(plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> tuple[Any, list[Problem]]:
    """The value, and the ways in which it does not fit. Those never fail a restore: the change is left out."""
    problems, actions = len(plan.problems), len(plan.actions)
    value = ABSENT if node == _DELETED else plan.bind(node, live, path, place)
    if faults := plan.problems[problems:]:
        del plan.problems[problems:], plan.actions[actions:]
    return value, faults


def _set(owner: Any, items: dict[str, Any]) -> None:
    for name, each in resolved_items(items).items():
        # A class and a torch module keep these elsewhere than in a `__dict__` that can be written.
        if isinstance(owner, (type, ModuleType)) or any(map(classes.submodules, (each, members(owner).get(name)))):
            with suppress(AttributeError):
                delattr(owner, name) if each is ABSENT else setattr(owner, name, each)
        else:
            classes.set_attributes(owner, {} if each is ABSENT else {name: each}, [name] * (each is ABSENT))


def _note(origins: Origins, moved: dict[Origin, dict[str, Any]]) -> None:
    origins.moved = {entry: set(items) for entry, items in moved.items()}
    for entry in moved:
        entry.is_watched |= not entry.handler.is_given


def _plan_undoing(plan: RestorePlan, identities: Identities, moved: dict[Origin, dict[str, Any]]) -> None:
    """What has changed by now, and had not at the checkpoint, goes back to how the script gave it."""
    lost, filled = [], {id(registry.anchor(each)) for each in plan.values.values()}
    for path, entry in _watched(identities.origins, plan.taken):
        value, first = entry.get(), entry.first
        if first is None or value is ABSENT or plan.surgery.leaves(path) or plan.has_taken(value):
            continue
        if entry.handler.arrays and id(registry.anchor(value)) in filled:
            continue  # it is a view of what the checkpoint has
        is_whole = entry.pin()
        if type(first) is OfAttributes:
            start = first.first()
            items = {
                name: start.get(name, ABSENT) for name in first.changed(value).keys() - moved.get(entry, {}).keys()
            }
            items = {
                name: each
                for name, each in items.items()
                if not (callable(getattr(type(value), name, None)) or plan.surgery.leaves(join(path, name)))
            }
            lost += [path] * (Origin in map(type, items.values()))
            plan.actions.append(
                partial(_set, value, {key: each for key, each in items.items() if type(each) is not Origin})
            )
        elif entry not in moved and first.has_changed(value):
            if is_whole and first.can_undo(value):
                plan.actions.append(partial(first.undo, value))
            else:
                lost.append(path)
    if lost:
        plan.warnings.append(
            f"the run has first changed {some(lost)} since this checkpoint, which so lacks it, and it stays as it is. "
            "Track it, so that every checkpoint has it."
        )
