"""What `track_all` takes of the caller's variables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import Any

from relume._script import kinds
from relume._script.coverage import Coverage
from relume._script.flow import CLOCK, Flow
from relume._script.habits import locals_of, visible
from relume._script.source import Position, Source, place_of
from relume._state import classes, registry
from relume._state.appended import output_of
from relume._state.capture import Capture, Refusal
from relume._state.nodes import RESERVED, UnsupportedError
from relume._state.origins import is_plain
from relume._state.paths import Patterns
from relume._state.variables import scope_of
from relume._state.walk import walk
from relume._text import some
from relume.errors import CheckpointError

LOCALS = "locals"
"""The name of the tracked dict that stands for the variables which the code rebinds."""
_MAX_VISITS, _MAX_REFUSALS = 2000, 16


@dataclass
class Selection:
    """The caller's variables, sorted by what becomes of them."""

    objects: dict[str, Any] = field(default_factory=dict)
    rebound: dict[str, Any] = field(default_factory=dict)
    """Those that the code gives new values, so that the variable is what has to be saved."""
    scopes: dict[str, list[str]] = field(default_factory=dict)
    """The names of those, by the scope that has them."""
    left_out: list[str] = field(default_factory=list)
    """The paths of datasets, and of what can't be saved, inside the objects."""
    unsaved: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        taken = some([*self.objects, *self.rebound], 30) or "nothing"
        return f"tracking {taken}" + (f"; can't save {some(self.unsaved)}" if self.unsaved else "")


def _ahead(frame: FrameType, variables: Mapping[str, Any]) -> Flow:
    """The flow of the first loop that is left of that frame's function, and of all that follows it."""
    position = Position.of(place := place_of(frame))
    flow = Flow(Source([place], variables.values()), [position.function])
    flow.run_ahead([each for rest in position.rests for each in rest])
    flow.run_callbacks({name for name, each in variables.items() if not kinds.is_output(each)})
    return flow


def _holds_state(value: Any) -> bool:
    visits = islice(walk({"": value}), _MAX_VISITS)
    return any(each.handler.arrays or kinds.kind_of(each.value) for each in visits if not _prune(each))


def _prune(visit: Any) -> bool:
    """Keep a walk out of a dataset. Returns whether it is one."""
    visit.goes_in &= not (is_dataset := kinds.is_dataset(visit.value))
    return is_dataset


def _is_wanted(name: str, value: Any, flow: Flow) -> bool:
    """Whether an object may be state. Nothing but the source tells a constant, so without it there are none."""
    if output_of(value):
        return not getattr(value, "closed", False)
    if is_plain(value) or kinds.is_output(value) or kinds.is_dataset(value):
        return False
    if registry.handler_of(value).arrays:
        return bool(getattr(getattr(value, "flags", None), "writeable", True))
    if kinds.kind_of(value):
        return True
    may_change = not flow.has_loop or name in flow.altered
    if isinstance(value, kinds.CONTAINERS) or kinds.is_own(value) or type(value) in classes.NAMESPACES:
        return (may_change and not isinstance(value, (tuple, frozenset))) or _holds_state(value)
    return may_change


def _refusals(name: str, value: Any) -> list[str]:
    """The paths in a value that can't be saved, or that are datasets. An object with a `state_dict` is not asked."""
    found = []
    for visit in walk({name: value}):
        handler = visit.handler
        if _prune(visit) or handler.refusal:
            found.append(visit.path)
        elif not (visit.is_container or handler.is_given):
            try:
                Capture({}, 0, {}).encode(visit.value, visit.path)
            except (Refusal, UnsupportedError, CheckpointError):
                found.append(visit.path)
        if len(found) > _MAX_REFUSALS:
            return [name]
    return found


def select(frame: FrameType, tracked: Mapping[str, Any], ignored: Patterns) -> Selection:
    """For the script's frame that has called `track_all`."""
    own, shared = visible(locals_of(frame)), visible(frame.f_globals)
    flow, found = _ahead(frame, shared | own), Selection()
    if frame.f_code.co_name != "<module>":
        shared = {name: each for name, each in shared.items() if name in flow.read_first}
    variables = {name: each for name, each in (shared | own).items() if not (name in RESERVED or ignored.match(name))}
    for name, value in variables.items():
        is_rebound = name in flow.rebound or (name in flow.written and registry.handler_of(value).is_immutable)
        if is_rebound and kinds.kind_of(value) != "loader":
            if name in flow.read_first and CLOCK not in flow.behind([name]) and not kinds.is_output(value):
                found.rebound[name] = value
        elif name not in tracked and _is_wanted(name, value, flow):
            found.objects[name] = value
    _drop_parts(found.objects, tracked)
    for table in (found.objects, found.rebound):
        for name, value in list(table.items()):
            path = name if table is found.objects else f"{LOCALS}/{name}"
            refused = _refusals(path, value)
            is_whole = path in refused or (refused and not (kinds.is_own(value) or isinstance(value, kinds.CONTAINERS)))
            if is_whole or (table is found.objects and not _is_fillable(value)):
                del table[name]
                found.unsaved.append(f"{name} (a {type(value).__name__})")
            else:
                found.left_out += refused
                found.unsaved += refused
    for name in found.rebound:
        found.scopes.setdefault(scope_of(frame, is_local=name in own), []).append(name)
    return found


def _is_fillable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fillable, value))
    return not registry.handler_of(value).is_immutable


def _drop_parts(objects: dict[str, Any], tracked: Mapping[str, Any]) -> None:
    """Leave out second names, what lies in a module, and iterators over a loader that is tracked."""
    modules = {name: each for name, each in objects.items() if kinds.kind_of(each) == "module"}
    known, in_modules, seen = Coverage([tracked]), Coverage([modules]), set[int]()
    inner = {id(part) for each in modules.values() for part in classes.submodules(each)[1:]}
    loaders = {id(each) for each in (*objects.values(), *tracked.values()) if hasattr(each, "state_dict")}
    for name, value in list(objects.items()):
        is_iterator = hasattr(type(value), "__next__") and kinds.draws_on(
            value,
            lambda each, value=value: each is not value and id(each) in loaders,  # type: ignore[misc]
        )
        is_part = id(value) in inner or (registry.handler_of(value).arrays and in_modules.has(value))
        if id(value) in seen or is_iterator or is_part or known.has(value):
            del objects[name]
        seen.add(id(value))
