"""Finding what changes, carries over from step to step, and is in no checkpoint."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from relume._script import kinds
from relume._script.coverage import Coverage
from relume._script.flow import Flow, keys_of
from relume._script.habits import Habits
from relume._script.process_state import lazy_set_up
from relume._script.scan import Leaf, Scanner
from relume._script.seeding import SeedFlags
from relume._script.source import Position, place_of
from relume._state import classes, registry
from relume._state.fingerprints import COUNTERS
from relume._state.handlers.stateful import is_stateful
from relume._state.origins import is_plain
from relume._state.paths import Patterns
from relume._text import some

_MAX_LEAVES, _MAX_VALUES = 4, 3000
_MOVES_WHEN_USED = ("scheduler", "generator", "loader")


class Forgotten(NamedTuple):
    """An object or a value that a restart would lose."""

    name: str
    kind: str
    type: str
    leaves: list[str]
    """The names of some values in it that tell its state. None for a log or a count that no step depends on."""
    guards_seed: bool = False
    """Such a flag is not among the `leaves`: a right resume may leave it unset, and a wrong one shows in the draws."""


def as_path(name: str) -> str:
    """A leaf's name in the language of paths."""
    return "/".join(each.lstrip(".") for each in keys_of(name))


def _has_position(generator: GeneratorType[Any, Any, Any]) -> bool:
    """False for one of the script's that only goes round a `while`, and counts nothing."""
    frame = generator.gi_frame
    if frame is None or classes.is_library(frame.f_globals.get("__name__")):
        return frame is not None
    position = Position.of(place_of(frame))
    if not (loops := [each for each in position.statements if isinstance(each, (ast.For, ast.While))]):
        return True
    is_counting = any(isinstance(each, ast.AugAssign) for each in ast.walk(loops[-1]))
    return is_counting or any(isinstance(each, ast.For) for each in loops)


def _without_watched(variables: dict[str, Any], coverage: Coverage, lazy: set[str], flags: set[str]) -> dict[str, Any]:
    """A module that `track_all` watches has its changes saved, but for `lazy` ones, some on code, and iterators'."""
    watched = {name for name, each in variables.items() if type(each) is ModuleType and coverage.has(each)}
    return {
        name: each
        for name, each in variables.items()
        if name.rpartition(".")[0] not in watched
        or name in lazy
        or issubclass(type(each), type)
        or (type(each) is FunctionType and not flags.isdisjoint(vars(each)))
        or (kinds.kind_of(each) == "loader" and type(each) not in COUNTERS)
    }


def _keys_of_variables(names: list[str], habits: Habits) -> list[str]:
    """A helper module's variable is an attribute to the script, and a bare name to that module's functions."""
    keys = [keys_of(name)[-1] for name in names]
    return keys + [each[1:] for each in keys if each[0] == "." and each[1:] in habits.source.changeable]


class Look:
    """The script's untracked values at one boundary."""

    def __init__(self, habits: Habits, coverage: Coverage, step: int, seeds: SeedFlags | None) -> None:
        variables, flow = habits.variables(), habits.loop
        helpers = {
            name: each
            for name, each in variables.items()
            if type(each) is ModuleType and not classes.is_library(each.__name__)
        }
        self.lazy = {f"{home}.{name}" for home, module in helpers.items() for name in lazy_set_up(module)}
        """A restart sets these again, which is wrong only if they are made from something that has moved."""
        variables = _without_watched(variables, coverage, self.lazy, seeds.names if seeds else set())
        self.step = step
        self.tracked = {name for name, each in variables.items() if name in flow.read_first and coverage.has(each)}
        self.tracked |= {name for name in habits.start.read_first & variables.keys() if coverage.has(variables[name])}
        names: dict[int, list[str]] = {}
        for name, value in variables.items():
            names.setdefault(id(name if is_plain(value) else value), []).append(name)
        self.aliases = {each[0]: _keys_of_variables(each, habits) for each in names.values()}
        """The keys of all variables that refer to one object, under the name of the outermost."""
        lasting = {name: variables[name] for name in self.aliases if self._may_last(habits, name, variables[name])}
        self.leaves = Scanner(coverage.has, _MAX_VALUES).run(lasting)
        self.seed_flags = {name for name, leaf in self.leaves.items() if seeds and seeds.has_flipped(leaf)}
        self.idle = {
            name for name, each in lasting.items() if isinstance(each, GeneratorType) and not _has_position(each)
        }

    def _may_last(self, habits: Habits, root: str, value: Any) -> bool:
        flow, keys = habits.loop, self.aliases[root]
        if flow.read_first.isdisjoint(keys):
            is_changeable = not habits.source.changeable.isdisjoint(keys) and not kinds.is_foreign(value)
            is_state = (
                issubclass(type(value), type) or kinds.kind_of(value) is not None
            )  # a class may hand out a singleton
            return not any(map(flow.is_fresh, keys)) and (is_changeable or is_state)
        return not (kinds.is_foreign(value) and (flow.altered | flow.rebound).isdisjoint(keys))

    def keys(self, leaf: Leaf, name: str) -> tuple[list[str], list[str]]:
        """For a leaf or its owner: the keys that stand for it, and all keys on the way there."""
        inner = keys_of(name)[len(keys_of(leaf.root)) :]
        return inner[-1:] or self.aliases[leaf.root], [*self.aliases[leaf.root], *inner]


def _has_changed(leaf: Leaf, earlier: Look) -> bool:
    before = earlier.leaves.get(leaf.name)
    return before is None or before.text != leaf.text


def _is_moving(keys: list[str], flow: Flow, now: Look) -> bool:
    """Whether they are made from the tracked state, or from the count of steps."""
    return bool(flow.behind(keys) & now.tracked) or any(map(flow.is_count, flow.behind(keys, is_direct=True)))


def _is_lost(leaf: Leaf, habits: Habits, now: Look, earlier: Look) -> bool:
    flow, kind = habits.loop, leaf.owner.kind
    own, way = now.keys(leaf, leaf.owner.name)
    is_nature = kind in kinds.BY_NATURE
    parts = way if kind in ("object", *_MOVES_WHEN_USED) else now.keys(leaf, leaf.name)[1]
    if any(flow.is_fresh(key) for key in parts[len(now.aliases[leaf.root]) :]) or any(map(flow.is_count, own)):
        return False
    if not is_nature and flow.is_timer(own if kind == "object" else parts[-1:] + own):
        return False
    if kind != "generator" and habits.is_restored(own, () if is_nature else now.tracked):
        return False
    if leaf.root in now.idle and not leaf.text.startswith("#"):
        return False
    if leaf.root in now.lazy:
        return kind == "value" and (_is_moving(own, flow, now) or own[0] in flow.rebound)
    is_driven, has_changed = not flow.driven.isdisjoint(own), _has_changed(leaf, earlier)
    if kind == "object":
        return has_changed and not flow.read_first.isdisjoint(own) and (is_driven or not flow.rebound.isdisjoint(own))
    if is_nature:
        return has_changed or (is_driven and kind in _MOVES_WHEN_USED and leaf.root not in now.idle)
    if flow.read_first.isdisjoint(way):
        return False
    if has_changed:
        return True
    # It may change only now and then. An attribute's name alone does not say whose is meant.
    is_meant = len(way) == len(own) or not flow.altered.isdisjoint(now.aliases[leaf.root])
    if kind == "value" and not flow.rebound.isdisjoint(own):
        return is_meant and (_is_moving(own, flow, now) or (leaf.text != "None" and not flow.updated.isdisjoint(own)))
    return is_meant and flow.rebound.isdisjoint(own) and not flow.updated.isdisjoint(own)


def _guards_seed(leaf: Leaf, habits: Habits, now: Look) -> bool:
    return leaf.name in now.seed_flags and not habits.is_restored(now.keys(leaf, leaf.name)[0], now.tracked)


def _follows_steps(leaf: Leaf, now: Look, earlier: Look) -> bool:
    before = earlier.leaves.get(leaf.name, leaf).text
    is_count = leaf.text.isdigit() and before.isdigit() and abs(int(leaf.text) - now.step) <= 1
    return is_count and int(leaf.text) - int(before) == now.step - earlier.step


def find(habits: Habits, now: Look, earlier: Look, ignored: Patterns, *, counts_itself: bool) -> list[Forgotten]:
    """With `counts_itself`, the script has a variable for the step, which `resume()` has given it."""
    changed = [each for each in now.leaves.values() if _has_changed(each, earlier)]
    keys = {key for each in changed for key in keys_of(each.name)}
    habits.loop.run_callbacks(keys - habits.loop.written - habits.loop.read_first)
    found: dict[str, Forgotten] = {}
    state = now.tracked | set(filter(ignored.match, now.aliases))
    used, feeds_state = habits.loop.behind(habits.loop.effects | state), habits.loop.feeding(state)
    for leaf in dict.fromkeys([*changed, *now.leaves.values()]):
        names = (alias.lstrip(".") + leaf.name[len(leaf.root) :] for alias in now.aliases[leaf.root])
        if any(ignored.match(as_path(each)) for each in (leaf.name, *names)):
            continue
        if leaf.is_in_output and feeds_state.isdisjoint(now.keys(leaf, leaf.name.partition("[")[0])[0]):
            continue
        is_lost = _is_lost(leaf, habits, now, earlier)
        guards_seed = not is_lost and _guards_seed(leaf, habits, now)
        if (is_lost or guards_seed) and not (counts_itself and _follows_steps(leaf, now, earlier)):
            owner = leaf.owner
            name = owner.name if owner.kind in kinds.BY_NATURE else owner.name.partition("[")[0]
            kind = owner.kind if name == owner.name else "container"
            entry = found.setdefault(name, Forgotten(name, kind, owner.type if name == owner.name else "", []))
            found[name] = entry._replace(guards_seed=entry.guards_seed or guards_seed)
            is_log = kind in ("container", "value") and used.isdisjoint(now.keys(leaf, name)[0])
            entry.leaves.extend([] if is_log or guards_seed else [leaf.name][: _MAX_LEAVES - len(entry.leaves)])
    return list(found.values())


def texts_of(habits: Habits, leaves: Collection[str]) -> dict[str, str]:
    """What some leaves hold now. Call it at a boundary."""
    ways = {name[:at] for name in leaves for at, letter in enumerate(f"{name}.") if letter in ".["}
    variables = {name: each for name, each in habits.variables().items() if name in ways}
    found = Scanner(lambda value: False, whole_bytes=64 << 10).run(variables, ways)
    return {name: found[name].text for name in leaves if name in found}


def _may_be_lazy(name: str, variables: dict[str, Any], rebound: set[str]) -> bool:
    home, _, key = name.rpartition(".")
    kind = type(variables.get(home))
    return issubclass(kind, type) or (kind is ModuleType and key in rebound)


def advice(found: Sequence[Forgotten], habits: Habits) -> str:
    """The warning, with the lines to add."""
    rebound, variables = habits.loop.rebound, habits.variables()
    plain, bare, roots = list[str](), list[str](), dict[str, None]()
    for name, kind, *_ in (each for each in found if not each.guards_seed):
        root = name if kind in kinds.BY_NATURE or "." not in name else name.rpartition(".")[0]
        is_rebound = name in variables and (kind == "value" or name in rebound)
        if kind == "loader" and not is_stateful(variables.get(name)):
            plain.append(name)
        elif is_rebound or registry.handler_of(variables.get(root)).is_code:
            bare.append(name)
        else:
            roots[root] = None
    listed = some([f"`{each.name}`" + f" ({each.type})" * bool(each.type) for each in found], 12)
    lines = [f"a restart would lose what the loop carries from step to step in {listed}. No checkpoint has that."]
    if roots:
        arguments = ", ".join(f"{keys_of(name)[-1].lstrip('.')}={name}" for name in roots)
        lines.append(f"Before the loop, add: ckpt.track({arguments})")
        if late := [each for each in roots if _may_be_lazy(each, variables, rebound)]:
            lines.append(f"If {some(late)} is made only at its first use, make it before that line.")
    if bare:
        is_called = any(
            getattr(each, "attr", "") == "track_all" for file in habits.source.files for each in ast.walk(file.tree)
        )
        way = "add ckpt.track_all() before the loop, or " * (variables.keys() >= {*bare} and not is_called)
        lines.append(f"For {some(bare)}, {way}keep the value in a dict and track that.")
    if plain:
        lines.append(f"In place of {some(plain)}, track a relume.torch.DataLoader or something else with a state_dict.")
    if flags := [each.name for each in found if each.guards_seed]:
        lines.append(
            f"Without {some(flags)}, a restart may seed again. If the code that it guards runs only once, run that "
            "before the loop and any resume(). If it runs again later, keep the flag in a tracked dict."
        )
    ignore = ", ".join(f'"{as_path(each.name)}"' for each in found[:12])
    return "\n  ".join([*lines, f"For what is meant to start afresh, add: ckpt.ignore({ignore})"])
