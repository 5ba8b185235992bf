"""What `track_all` takes of the caller's variables."""

from __future__ import annotations

import argparse
import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import Any

from relume._script import kinds
from relume._script.coverage import Coverage
from relume._script.flow import Flow, last_words
from relume._script.habits import locals_of, visible
from relume._script.process_state import signal_flags
from relume._script.source import Position, Source, helper_modules, place_of, read, updated_attributes
from relume._state import classes, registry
from relume._state.appended import Appended, output_of
from relume._state.capture import Capture, Refusal
from relume._state.handlers.stateful import is_stateful
from relume._state.nodes import RESERVED, UnsupportedError
from relume._state.origins import is_plain
from relume._state.paths import Patterns
from relume._state.shard import Shard
from relume._state.variables import scope_of
from relume._state.walk import walk
from relume._state.watching import Namespaces
from relume._text import some
from relume.errors import CheckpointError

LOCALS = "locals"
"""The name of the tracked dict that stands for the variables which the code rebinds."""
UNSET = "(not set)"
"""Its entry for a variable that the loop has yet to make, so that all ranks have the same entries."""
_MAX_VISITS, _MAX_REFUSALS = 2000, 16


@dataclass
class Selection:
    """The caller's variables, sorted by what becomes of them."""

    objects: dict[str, Any] = field(default_factory=dict)
    rebound: dict[str, Any] = field(default_factory=dict)
    """Those that the code gives new values, so that the variable is what has to be saved."""
    to_come: list[str] = field(default_factory=list)
    """More of them, which only the loop makes."""
    scopes: dict[str, list[str]] = field(default_factory=dict)
    """The names of those, by the scope that has them."""
    doubtful: list[str] = field(default_factory=list)
    """Those among both that most likely carry nothing, and are taken only in case."""
    around_shards: list[str] = field(default_factory=list)
    """The paths of arrays that are a `Shard`'s memory, perhaps with a rim. They fit only the layout that saved."""
    left_out: list[str] = field(default_factory=list)
    """The paths of signals' flags, and inside the objects, of datasets and of what can't be saved."""
    unsaved: list[str] = field(default_factory=list)
    restarting: list[str] = field(default_factory=list)
    """The iterators among the parts that are left out."""
    namespaces: Namespaces = field(default_factory=Namespaces)
    repeating: list[str] = field(default_factory=list)
    """The outputs that only the script can have cut back."""

    @property
    def text(self) -> str:
        taken = some([*(self.objects | self.rebound), *self.to_come], 30) or "nothing"
        clauses = {
            "watching the variables of {}": [each.__name__ for each in self.namespaces.modules],
            "can't save {}": self.unsaved,
            "a restart repeats rows in {}, unless relume.Appended tracks that": self.repeating,
        }
        return "; ".join([f"tracking {taken}", *(text.format(some(each)) for text, each in clauses.items() if each)])


def _ahead(frame: FrameType, variables: Mapping[str, Any]) -> Flow:
    """The flow of the first loop that is left of that frame's function, and of all that follows it."""
    position = Position.of(place := place_of(frame))
    flow = Flow(Source([place], variables.values()), [position.function])
    ends = zip(position.statements, position.rests, strict=True)
    flow.run_ahead([each for statement, rest in ends for each in (*last_words(statement), *rest)])
    flow.run_callbacks({name for name, each in variables.items() if not kinds.is_output(each)})
    flow.expose_unseen()
    if (code := frame.f_code).co_name != "<module>":  # what is not its own outlives the function
        flow.exposed |= flow.rebound.difference(code.co_varnames, code.co_cellvars)
    bound = {id(part) for name in flow.driven & variables.keys() for part in kinds.bound_to(variables[name])}
    flow.altered.update(name for name, each in variables.items() if id(each) in bound)
    return flow


def _holds_state(value: Any) -> bool:
    visits = islice(walk({"": value}), _MAX_VISITS)
    return any(each.handler.arrays or kinds.kind_of(each.value) for each in visits if not _prune(each))


def _prune(visit: Any) -> bool:
    """Keep a walk out of a dataset. Returns whether it is one."""
    visit.goes_in &= not (is_dataset := classes.is_dataset(visit.value))
    return is_dataset


def is_mere_output(value: Any) -> bool:
    """For a variable that the loop rebinds. Which function it holds is state."""
    return kinds.is_output(value) and not inspect.isroutine(value)


def _has_more_than_output(value: Any, flow: Flow) -> bool:
    """An object of the script's that holds a file or a logger may be a solver as well as a log."""
    parts = classes.attributes(value) if kinds.is_own(value) and not kinds.is_handle(value) else {}
    changed = flow.written | flow.altered
    return any(output_of(each) or (f".{name}" in changed and not kinds.is_output(each)) for name, each in parts.items())


def _is_wanted(name: str, value: Any, flow: Flow) -> bool:
    """Whether an object may be state. Nothing but the source tells a constant, so without it there are none."""
    if output_of(value):
        return not getattr(value, "closed", False)
    if is_plain(value) or classes.is_dataset(value):
        return False
    if kinds.is_output(value):
        return _has_more_than_output(value, flow)
    if registry.handler_of(value).arrays:
        return bool(getattr(getattr(value, "flags", None), "writeable", True))
    if kinds.kind_of(value):
        return True
    may_change = not flow.has_loop or name in flow.altered
    if isinstance(value, argparse.Namespace):  # the next job's arguments are meant to count
        may_change = name in flow.altered and any(f".{each}" in flow.written for each in vars(value))
    if isinstance(value, kinds.CONTAINERS) or kinds.is_own(value) or type(value) in classes.NAMESPACES:
        return (may_change and not isinstance(value, (tuple, frozenset))) or _holds_state(value)
    return may_change


def refusals(name: str, value: Any) -> dict[str, Any]:
    """By path: what can't be saved in a value, and its datasets. An object with a `state_dict` is not asked."""
    found = {}
    for visit in walk({name: value}):
        handler = visit.handler
        if _prune(visit) or handler.refusal or type(visit.value).__module__ == "torch.utils.data.dataloader":
            found[visit.path], visit.goes_in = visit.value, False
        elif not (visit.is_container or handler.is_given):
            try:
                Capture({}, 0, {}).encode(visit.value, visit.path)
            except (Refusal, UnsupportedError, CheckpointError):
                found[visit.path] = visit.value
        if len(found) > _MAX_REFUSALS:
            return {name: value}
    return found


def _needs_tracking(name: str, value: Any, flow: Flow) -> bool:
    """For a helper module's variable. Watching does not do for an object that gives its own state."""
    kind, key = kinds.kind_of(value), name.rpartition(".")[2]
    is_used = kind == "loader" or not flow.exposed.isdisjoint((key, f".{key}"))  # an iterator may draw on a loader
    return is_used and bool(output_of(value) or (kind and is_stateful(value)))


def _sort(found: Selection, variables: Mapping[str, Any], flow: Flow, tracked: Mapping[str, Any]) -> None:
    """Decide of each variable whether it is saved itself, or its object is, or neither."""
    for name, value in variables.items():
        is_rebound = name in flow.rebound or (name in flow.written and registry.handler_of(value).is_immutable)
        has_state = is_stateful(value)
        if is_rebound and not has_state:
            is_timer = flow.is_timer([name]) and is_plain(value)
            is_handle = is_mere_output(value) and not _has_more_than_output(value, flow)
            if name in flow.exposed and not is_timer and not is_handle:
                found.rebound[name] = value
        elif name not in tracked and _is_wanted(name, value := kinds.file_behind(value) or value, flow):
            found.objects[name] = value
        if has_state and name in flow.rebound_in_loop & flow.exposed and not kinds.is_output(value):
            found.rebound[name] = value


def _made_later(frame: FrameType, flow: Flow, variables: Mapping[str, Any], ignored: Patterns) -> list[str]:
    """The variables that may carry over, and that only the loop makes."""
    here = {each.id for each in ast.walk(read(frame.f_code.co_filename).tree) if isinstance(each, ast.Name)}
    names = (flow.rebound & flow.exposed & here) - flow.set_late - variables.keys()
    return sorted(each for each in names if each.isidentifier() and not (flow.is_timer([each]) or ignored.match(each)))


def select(frame: FrameType, tracked: Mapping[str, Any], ignored: Patterns) -> Selection:
    """For the script's frame that has called `track_all`."""
    own, shared, code = visible(locals_of(frame)), visible(frame.f_globals), frame.f_code
    flow, found = _ahead(frame, shared | own), Selection()
    modules = list(helper_modules((shared | own).values()))
    helpers = {f"{home.__name__}.{name}": each for home in modules for name, each in visible(vars(home)).items()}
    named = (each for each in (shared | own | helpers).values() if issubclass(type(each), type))
    own_classes = [each for each in named if not classes.is_library(each.__module__)]
    found.namespaces = Namespaces(modules, own_classes, updated_attributes([frame.f_globals, *map(vars, modules)]))
    found.left_out += signal_flags(shared | own | helpers, str(frame.f_globals.get("__name__")))
    ignored = Patterns([*ignored.texts, *found.left_out])
    if code.co_name != "<module>":
        shared = {name: each for name, each in shared.items() if name in flow.exposed}
    variables = shared | own | {name: each for name, each in helpers.items() if _needs_tracking(name, each, flow)}
    variables = {name: each for name, each in variables.items() if not (name in RESERVED or ignored.match(name))}
    _sort(found, variables, flow, tracked)

    loaders = {id(each) for each in (*variables.values(), *tracked.values()) if is_stateful(each)}
    visits = (each for each in islice(walk({**tracked, **found.objects}), _MAX_VISITS) if not _prune(each))
    loaders.update(id(each.value) for each in visits if is_stateful(each.value))
    _drop_parts(found.objects, tracked)
    found.rebound |= {
        name: found.objects.pop(name) for name, each in list(found.objects.items()) if not _is_fillable(each)
    }
    for table in (found.objects, found.rebound):
        for name in list(table):
            _vet(found, table, name, loaders)

    found.restarting = [each for each in found.restarting if not ignored.match(each)]
    paths = found.objects | {f"{LOCALS}/{name}": each for name, each in found.rebound.items()}
    found.around_shards = _around_shards(paths, {**tracked, **paths})
    if not any(isinstance(each, Appended) for each in (*tracked.values(), *found.objects.values())):
        found.repeating = [*sorted(flow.reopened), *(name for name, each in variables.items() if kinds.grows(each))]
    found.to_come = _made_later(frame, flow, variables, ignored)
    found.doubtful = [each for each in (*found.rebound, *found.to_come) if each not in flow.read_first]
    for name in (*found.rebound, *found.to_come):
        is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        found.scopes.setdefault(scope_of(frame, is_local=is_local), []).append(name)
    return found


def _around_shards(chosen: Mapping[str, Any], tracked: Mapping[str, Any]) -> list[str]:
    def is_around(outer: Any, inner: Any) -> bool:
        if not (outer and inner and outer.span and inner.span and outer.span[0] == inner.span[0]):
            return False
        return (
            len(outer.shape) == len(inner.shape) and inner.span[1] - outer.span[1] == outer.span[2] - inner.span[2] >= 0
        )

    visits = (each for each in islice(walk(tracked), _MAX_VISITS) if not _prune(each))
    shards = [registry.describe(each.value.local) for each in visits if type(each.value) is Shard]
    arrays = {path: each for path, each in chosen.items() if shards and registry.handler_of(each).arrays}
    return [
        path
        for path, each in arrays.items()
        if type(each) is not Shard and any(is_around(registry.describe(each), shard) for shard in shards)
    ]


def _vet(found: Selection, table: dict[str, Any], name: str, loaders: set[int]) -> None:
    """Leave out what can't be saved of a value, or all of it."""
    value, path = table[name], name if table is found.objects else f"{LOCALS}/{name}"
    if _is_iterator(value) and kinds.draws_on(value, lambda each: each is not value and id(each) in loaders):
        del table[name]
        return
    refused = refusals(path, value)
    if path in refused or (refused and not (kinds.is_own(value) or isinstance(value, kinds.CONTAINERS))):
        del table[name]
        found.unsaved.append(f"{name} (a {type(value).__name__})")
    else:
        found.left_out += refused
        found.unsaved += refused
        found.restarting += (path for path, each in refused.items() if _is_iterator(each))


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def _is_fillable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fillable, value))
    handler = registry.handler_of(value)
    return not (handler.is_immutable or (_is_iterator(value) and "reduced" in handler.names))


def _drop_parts(objects: dict[str, Any], tracked: Mapping[str, Any]) -> None:
    """Leave out second names, and what lies in a module or is tracked already."""
    modules = {name: each for name, each in objects.items() if kinds.kind_of(each) == "module"}
    known, in_modules, seen = Coverage([tracked]), Coverage([modules]), set[int]()
    inner = {id(part) for each in modules.values() for part in classes.submodules(each)[1:]}
    for name, value in list(objects.items()):
        is_part = id(value) in inner or (registry.handler_of(value).arrays and in_modules.has(value))
        if id(value) in seen or is_part or known.has(value):
            del objects[name]
        seen.add(id(value))
