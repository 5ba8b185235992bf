"""Inside the script's processes: its variables as `_script` reads them, and what its loop does with each."""

from __future__ import annotations

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from relume._drill.checksums import Checksums
from relume._drill.trace import CARRIED, IDLE, SET_LATE, Variable
from relume._script import kinds, scan
from relume._script.flow import Flow, keys_of
from relume._script.habits import Habits, locals_of, running_places, visible
from relume._script.selection import LOCALS
from relume._script.source import Place, Source, script_frames
from relume._state import classes
from relume._state.classes import NAMESPACES, is_library

_MACHINERY = {"relume", "torch", "lightning", "pytorch_lightning", "transformers", "accelerate"}
_MACHINERY |= sys.stdlib_module_names
"""Of these packages' objects, only those that are state by their nature count."""
_HOLDERS = (*NAMESPACES, FunctionType, MethodType, GeneratorType, type)


def own_modules() -> dict[str, ModuleType]:
    """The script's, by their files. The drill's `sitecustomize` is none of them."""
    found = {name: each for name, each in (sys.modules | {"sitecustomize": None}).items() if not is_library(name)}
    return {vars(each).get("__file__") or name: each for name, each in found.items() if isinstance(each, ModuleType)}


def _is_relumes(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "relume"


class _Scanner(scan.Scanner):
    """It also goes into what is tracked, for the attributes that a restore leaves out."""

    def __init__(self, checksums: Checksums, ignored: set[int]) -> None:
        super().__init__(lambda value: id(value) in ignored, 100_000, sys.maxsize, whole_bytes=256 << 20)
        self._checksums = checksums

    def _visit(self, value: Any, path: scan.Path) -> None:
        if path.root.startswith(":") and not path.depth:
            path = path.owned_by(value, "attribute")
        elif not path.depth and (name := self._checksums.names.get(id(value))):
            return self._note(path, "tracked", value, name)
        return super()._visit(value, path)

    def _array(self, value: Any, path: scan.Path) -> None:
        del self._seen[id(value)]  # which variables share an array may differ after a restart
        if (saved := self._checksums.path_of(value)) is None:
            super()._array(value, path)
        elif path.owner is None:
            self._note(path, "tracked", value, saved)

    def _object(self, value: Any, path: scan.Path) -> None:
        kind, saved, objects = kinds.kind_of(value), self._checksums.saved, self._checksums.objects
        if hasattr(type(value), "__next__") and kinds.draws_on(value, lambda each: id(each) in saved):
            kind = None  # it is new after a restart, and has lost nothing by that
        if kind == "loader" and path.depth and _is_relumes(value) and _is_relumes(objects.get(path.root[1:])):
            return  # an integration's, which saves its position for it
        if not (kind or kinds.is_own(value) or isinstance(value, _HOLDERS)):
            kind, package = "object", type(value).__module__.partition(".")[0]
            # What lies in a library's tracked object, such as an engine's timers, is that library's affair.
            is_covered = id(value) in saved or (path.root[0] == ":" and not kinds.is_own(objects[path.root[1:]]))
            if is_covered or package in _MACHINERY or kinds.is_output(value) or classes.is_dataset(value):
                return
        is_part = path.owner is not None and (path.owner.kind != "attribute" or kind in ("stateful", "module"))
        if kind and not is_part and id(value) not in saved:
            is_plain = kind == "loader" and not (hasattr(type(value), "state_dict") or scan.position(value))
            path = path.owned_by(value, "plain loader" if is_plain else kind)
        self._enter(value, kind, path)
        if kind == "optimizer":
            self._visit([each | {"params": None} for each in value.param_groups], path.inner(".param_groups"))


def find_variables(checksums: Checksums) -> dict[str, Variable]:
    """All that the script holds now and has not told a Checkpointer to ignore, by scope and name."""
    scopes = [(f"{each.f_code.co_name}() in ", each.f_code.co_filename, locals_of(each)) for each in script_frames()]
    scopes = [*reversed(scopes), *(("", path, vars(module)) for path, module in own_modules().items())]
    roots = {f"{at}{os.path.basename(path)}:{name}": own[name] for at, path, own in scopes for name in visible(own)}
    scanner = _Scanner(checksums, {id(each) for key, each in roots.items() if checksums.ignores(key, "")})
    # The tracked objects come first, so that their parts go by the names that the checkpoint has.
    leaves = scanner.run({f":{name}": each for name, each in checksums.objects.items()}) | scanner.run(roots)
    found = {}
    for key, (root, _, owner, text, _) in leaves.items():
        at, kind = root.index(":") + 1, owner.kind.replace("container", "value")
        if not checksums.ignores(key, kind):
            found[key] = Variable(key[at:], key[: at - 1], root, kind, owner.name[at:], owner.type, text)
    return found


def _callbacks(source: Source) -> Iterator[ast.expr]:
    """What a library may run at any time: each lambda, and a call of each function that the script does not call."""
    parts = [part for file in source.files for part in ast.walk(file.tree)]
    called = {"__init__", *(getattr(each.func, "id", "") for each in parts if isinstance(each, ast.Call))}
    yield from (each for each in parts if isinstance(each, ast.Lambda))
    yield from (ast.Call(ast.Name(name, ast.Load()), [], []) for name in source.functions.keys() - called)


def with_uses(variables: Mapping[str, Variable], resumed_at: Sequence[Place]) -> dict[str, Variable]:
    """`variables` with their `use` filled in where the source tells it. Call it at a step's end."""
    found, used, written, by_kind = dict(variables), set[str](), set[str](), defaultdict[str, set[str]](set)
    keys = {name: keys_of(each.owner if each.kind == "object" else each.name) for name, each in found.items()}
    for name, each in found.items():
        by_kind[each.kind].update(keys[name])
    tracked = by_kind.pop("tracked", set()) | {each[1][1:] for each in keys.values() if each[0] == LOCALS and each[1:]}
    with suppress(Exception):  # odd source costs a hint, and must not end the script
        habits = Habits(resumed_at)
        source = Source(running_places(), habits.variables().values())
        asides = [(flow := Flow(source), flow.read(each, set())) for each in _callbacks(source)]
        for flow, result in [(habits.loop, set()), *asides]:
            ends = flow.effects | result | tracked | flow.altered.difference(*by_kind.values())
            # An environment's reset() does not make it new.
            used |= (flow.read_first | (by_kind["object"] - flow.rebound)) & flow.behind(ends)
            written |= flow.written
        picked = {each.root for name, each in found.items() if used.intersection(keys[name][1:])}
        for name, each in variables.items() if habits.has_loop else ():
            own = keys[name] if each.root in picked else keys[name][:1]  # else it may be used as a whole
            if (written.intersection(own) | habits.loop.altered.intersection(own[-1:])) - used:
                found[name] = each._replace(use=IDLE)
            elif used.intersection(own):
                found[name] = each._replace(use=SET_LATE if habits.start.written.intersection(own) else CARRIED)
    return found
