"""Restoring an optimizer, with no dummy step and with its state in the saved dtype."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import ASGD, Optimizer

from relume._state.decode import Problem
from relume._state.handlers.torch.fsdp1 import Part
from relume._state.handlers.torch.fsdp1_state import COUNTERS, NOT_BY_ELEMENT, StatePlan, is_uncut
from relume._state.handlers.torch.optimizers import (
    as_shard,
    counts_on_device,
    declared,
    follows,
    inner_of,
    names_of,
    saved_members,
    settings_of,
)
from relume._state.handlers.torch.settings import GROUPS, IMPLEMENTATION, apply_changes
from relume._state.handlers.torch.steps import parameters_of
from relume._state.handlers.torch.tensors import allocate, allocate_like, is_dtensor
from relume._state.handlers.torch.views import ModuleTree, TorchIndex
from relume._state.handlers.torch.wrappers import unwrapped
from relume._state.nodes import ABSENT, STATE, ArrayNode, Node, UnsupportedError, type_of
from relume._state.paths import dotted
from relume._state.restore_plan import RestorePlan, resolved
from relume._state.shard import Shard
from relume._state.tree import arrays_in, children
from relume._text import some
from relume.errors import MismatchError


def _respelt(node: Node, name_for: Callable[[str], str]) -> Node:
    """An optimizer's node, with other names for its parameters."""
    return node | {
        part: {name_for(name): each for name, each in node[part].items()} for part in ("parameters", "state")
    }


def _new_state(
    optimizer: Any, group: Any, saved_group: Any, parameter: Any, shard: Shard | None, node: ArrayNode
) -> Any:
    """Unfilled state for a fresh optimizer, laid out as the live parameter is."""
    shape = node["shape"]
    if node["library"] != "torch":
        return None
    is_counter = node["key"].endswith(("/step", "/mu_product"))
    # torch counts on the host, but for these settings and in ASGD. Other optimizers keep the habit that was saved.
    was_on_host = node.get("device", "cpu") == "cpu" or counts_on_device(saved_group)
    is_on_host = is_counter and was_on_host and not (counts_on_device(group) or isinstance(optimizer, ASGD))
    device = "cpu" if is_on_host else parameter.device
    if shard is not None and follows(shard, shape, shard.shape):
        local = shard.local.shape if tuple(shape) == tuple(shard.shape) else (shard.local.shape[0], 1)[: len(shape)]
        return as_shard(shard, allocate(node, local, device))
    if not is_lazy(parameter) and shape == list(parameter.shape) and not is_counter and not parameter.is_sparse:
        return allocate_like(parameter, node)
    if is_dtensor(parameter) and (node.get("sharded") or shape):
        from relume._state.handlers.torch.dtensors import allocate_beside

        return allocate_beside(parameter, node, allocate({**node, "order": []}, ()).dtype)
    return allocate(node, shape, device)


class OptimizerPlan:
    """The plan of an optimizer's restore, which matches its parameters to the saved ones."""

    def __init__(self, plan: RestorePlan, node: Node, live: Any, path: str) -> None:
        self._plan, self._path = plan, path
        self._optimizer = optimizer = unwrapped(live)
        self._inner = inner_of(optimizer)
        self._index = plan.tracked.index(TorchIndex)
        self._self_loading = self._index.self_loading()
        self._names = names = names_of(plan.tracked, optimizer)
        self._is_by_position = bool(node.get("by_position"))
        if self._is_by_position:  # imported from torch's own format, which has no names
            self._names = {id(each): f"#{at}" for at, each in enumerate(parameters_of(optimizer))}
        if not plan.layout.may_reshard:  # ZeRO's node comes merged with those of the other pipeline stages
            node = node | {"parameters": node.get("own parameters", node["parameters"])}
        if former := self._index.former_paths():
            node = _respelt(node, lambda name: former.get(name, name))
        if plan.surgery.rename:  # which can't know where a module's own names begin
            flat = (name for each in parameters_of(optimizer) for name in self._index.parts_of(each))
            spelt = {dotted(each): each for each in (*self._index.parameter_names().values(), *names.values(), *flat)}
            node = _respelt(node, lambda name: spelt.get(dotted(name), name))
        self._node = node
        self._shapes: dict[str, list[int]] = {}
        """The saved shapes that a module's own code has yet to give its parameters."""

    def make(self) -> None:
        plan, node, path, optimizer = self._plan, self._node, self._path, self._optimizer
        if node["class"] not in (None, type(self._inner).__name__, f"Fabric{type(self._inner).__name__}"):
            plan.warnings.append(
                f"{path} is a {type(self._inner).__name__} here, and was a {node['class']}. It takes the saved state "
                f"as it is; to start it anew, pass skip=[{path!r}]."
            )
        problems = len(plan.problems)
        groups = optimizer.param_groups[: self._groups_to_keep()]
        added = self._added_groups()
        for at, group in enumerate(groups):
            self._check_group(at, group)
        mine = {name for each in parameters_of(optimizer) for name in self._members(self._names[id(each)], each)}
        mine |= {member for new in added for name, each in new.items() for member in self._members(name, each)}
        for name in node["parameters"]:
            if name not in mine and not self._leaves(name, ABSENT):
                plan.unclaimed.append(f"{path}/{name}")
        if plan.is_rehearsal:
            self._check_growth()
        if len(plan.problems) > problems:
            return
        settings = [
            plan.bind(saved, settings_of(groups[at]) if at < len(groups) else ABSENT, f"{path}/(group {at})", STATE)
            for at, saved in enumerate(node["groups"][: len(groups) + len(added)])
        ]
        for group, saved in zip(groups, settings, strict=False):
            self._check_kernels(group, saved)
        kept = {id(each): at for at, group in enumerate(groups) for each in group["params"]}
        members = [
            (self._names[id(each)], each, kept[id(each)]) for each in parameters_of(self._inner) if id(each) in kept
        ]
        members += [(name, each, at) for at, new in enumerate(added, len(groups)) for name, each in new.items()]
        state = [
            self._bind_state(name, each, groups[at] if at < len(groups) else settings[at], settings[at:][:1])
            for name, each, at in members
        ]
        extra = plan.bind(node["extra"], ABSENT, path, STATE)
        plan.last_actions.append(partial(self._apply, len(groups), added, settings, state, extra))

    def _members(self, name: str, parameter: Any) -> dict[str, Any]:
        """What a parameter is saved as, by name: itself, or its parts under FSDP1."""
        parts = self._index.parts_of(parameter)
        if parts and self._is_by_position:
            if not (first := next(iter(parts.values()))).is_apart:
                raise UnsupportedError(
                    "has no names in the checkpoint, and FSDP1 has put its parameters in another order; wrap with "
                    "use_orig_params=True"
                )
            return {name: first}
        return parts or {name: parameter}

    def _leaves(self, name: str, live: Any) -> bool:
        plan = self._plan
        return plan.surgery.leaves_state_of(name) or plan.leaves(
            f"{self._path}/{name}", live, is_saved=name in self._node["parameters"]
        )

    def _groups_to_keep(self) -> int | None:
        """A rollback takes away the groups that the run has added since."""
        changes = self._plan.changes
        if changes is None or self._inner is not self._optimizer or self._path not in changes.given.kept:
            return None
        return max(len(changes.given.kept[self._path]), len(self._node["groups"]))

    def _added_groups(self) -> list[dict[str, Any]]:
        """The parameters, by name, of each group that the run had added. None stands for one that is yet to be made."""
        changes, node, count = self._plan.changes, self._node, len(self._optimizer.param_groups)
        if changes is None or self._inner is not self._optimizer or count >= len(node["groups"]):
            return []
        known = {name: each for each, name in self._index.named_parameters()}
        added = []
        for at in range(count, len(node["groups"])):
            names = [name for name in saved_members(node, at) if not self._leaves(name, ABSENT)]
            is_scripts = at < changes.before.get(f"{self._path}/{GROUPS}", 0)  # and the script has dropped it
            can_be_had = all(name in known or name.startswith(self._self_loading) for name in names)
            if is_scripts or not names or not can_be_had or not set(names).isdisjoint(self._names.values()):
                break
            is_first = {name: next(iter(self._members(name, known.get(name)))) == name for name in names}
            added.append({name: known.get(name) for name in names if is_first[name]})
        return added

    def _check_group(self, at: int, group: dict[str, Any]) -> None:
        plan, node = self._plan, self._node
        members = (self._members(self._names[id(each)], each) for each in group["params"])
        for name, each in (member for table in members for member in table.items()):
            if self._leaves(name, each):
                continue
            saved, text = node["parameters"].get(name), None
            if saved is None:
                is_nameless = name[0] == "#" and not self._is_by_position
                hint = " (track its module too, so that it has a name)" if is_nameless else ""
                text = f"has parameter {name}{hint}, which it did not have in the checkpoint"
            elif type(saved) is not list:
                text = f"had parameter {name} in different groups on different ranks"
            elif (
                name.startswith(self._self_loading)
                and saved[0] == at
                and not (type(each) is Part or self._grows(name, each))
            ):
                self._shapes[name] = saved[1]
            elif saved[0] != at or (saved[1] not in (self._shape(each), None) and not self._grows(name, each)):
                here = f"in group {at} with shape {self._shape(each)}"
                text = f"has {name} {here}, and had it in group {saved[0]} with {saved[1]}"
            if text:
                plan.problems.append(Problem(self._path, text, parameter=name))

    def _shape(self, parameter: Any) -> list[int] | None:
        if type(parameter) is Part:
            return list(parameter.shape)
        return None if is_lazy(parameter) else list((self._plan.tracked.shard_of(parameter) or parameter).shape)

    def _grows(self, name: str, parameter: Any) -> bool:
        grow, saved, shape = self._plan.surgery.grow, self._node["parameters"][name][1], self._shape(parameter)
        if not grow or shape is None or saved in (None, shape) or len(saved) != len(shape):
            return False
        is_named = any(map(grow.match, self._index.paths_of(parameter)))
        return is_named and all(here >= there for here, there in zip(shape, saved, strict=True))

    def _check_growth(self) -> None:
        """At a run's first save: parameters that have joined since its start, in a way that a restore can't repeat."""
        firsts = self._plan.changes.given.kept.get(self._path, ()) if self._plan.changes else ()
        for at, group in enumerate(self._optimizer.param_groups if firsts else ()):
            is_nameless = any(self._names[id(each)][0] == "#" for each in group["params"])
            if (
                firsts[at]["params"] != len(group["params"])
                if at < len(firsts)
                else is_nameless or self._inner is not self._optimizer
            ):
                self._plan.refuse(
                    self._path, f"has other parameters in group {at} than at the start, which a resume can't give it"
                )

    def _check_kernels(self, group: dict[str, Any], saved: Any) -> None:
        keys = [key for key in IMPLEMENTATION if key in group and type(saved) is dict and key in saved]
        if changed := [key for key in keys if group[key] != saved[key]]:
            here, there = (", ".join(f"{key}={each[key]}" for key in changed) for each in (group, saved))
            self._plan.warnings.append(
                f"{self._path} keeps {here}, where the checkpoint has {there}: "
                "later steps may differ in their last bits"
            )

    def _bind_state(self, name: str, parameter: Any, group: Any, saved_group: list[Any]) -> Any:
        plan, where = self._plan, f"{self._path}/{name}"
        present = self._inner.state.get(parameter, ABSENT)
        if self._index.parts_of(parameter):
            new_counter = partial(_new_state, self._inner, group, saved_group[0], parameter, None)
            return self._bind_parts(self._members(name, parameter), present, new_counter)
        if self._leaves(name, ABSENT) or name not in self._node["state"]:
            return present if self._leaves(name, ABSENT) else ABSENT
        if plan.is_rehearsal and plan.changes and plan.changes.given.paths.get(self._path):  # it began with no state
            present = ABSENT
        node, shard = self._node["state"][name], plan.tracked.shard_of(parameter)
        if is_uncut(node):
            plan.refuse(where, NOT_BY_ELEMENT)
            return ABSENT
        if parameter is not None and self._grows(name, parameter):
            node, present = _grown(node, self._node["parameters"][name][1], self._shape(parameter), plan, where), ABSENT
        if parameter is None:
            return plan.bind(node, declared(shard, present), where, STATE)
        new_state = partial(_new_state, self._inner, group, saved_group[0], parameter, shard)
        return plan.bind_beside(new_state, node, declared(shard, present), where, STATE, parameter)

    def _bind_parts(self, parts: dict[str, Part], present: Any, new_counter: Callable[[ArrayNode], Any]) -> Any:
        plan, node = self._plan, self._node
        left = [name for name in parts if self._leaves(name, ABSENT)]
        saved = {name: node["state"][name] for name in parts if name in node["state"] and name not in left}
        for name in saved:
            if self._grows(name, parts[name]):
                shapes = node["parameters"][name][1], list(parts[name].shape)
                saved[name] = _grown(saved[name], *shapes, plan, f"{self._path}/{name}")
        return StatePlan(plan, parts, self._path, new_counter).make(saved, left, present)

    def _apply(self, kept: int, added: list[dict[str, Any]], settings: list[Any], state: list[Any], extra: Any) -> None:
        optimizer, inner = self._optimizer, self._inner
        now: dict[str, Any] = {}
        for path, module in self._index.modules.items() if added or self._shapes else ():
            now |= {f"{path}/{name}": each for name, each in ModuleTree(module).parameters.items()}
        for name, shape in self._shapes.items():
            if shape is not None and name in now and self._shape(now[name]) != shape:
                raise MismatchError(
                    f"{self._path} had {name} with shape {shape}, and it is {self._shape(now[name])} here, once its "
                    f"module has loaded. Make them match, or pass skip=[{self._path!r}]."
                )
        settings = [*map(resolved, settings)]
        if inner is optimizer:
            del optimizer.param_groups[kept:]
        for new, saved in zip(added, settings[kept:], strict=True):
            if lacking := [name for name, each in new.items() if now.get(name, each) is None]:
                raise MismatchError(
                    f"{self._path} had {some(lacking)}, which no tracked module has here. Make them before resume(), "
                    f"or pass skip=[{self._path!r}]."
                )
            labels = self._node.get("param_names", {})
            named = [(labels.get(name, name), now.get(name, each)) for name, each in new.items()]
            has_names = "param_names" in optimizer.param_groups[0]
            optimizer.add_param_group(saved | {"params": named if has_names else [each for _, each in named]})
        entries = zip(parameters_of(inner), map(resolved, state), strict=True)
        _load(optimizer, inner, settings, [each for each in entries if each[1] is not ABSENT], resolved(extra))
        if self._node["class"] is None:
            _adopt(inner)
        if self._plan.changes is not None:
            apply_changes(self._plan.changes, optimizer, self._path, self._plan.surgery.leaves)


def _grown(entry: Node, old: list[int], new: Any, plan: RestorePlan, path: str) -> Node:
    """A parameter's state, with the shapes that go with its larger one. The new parts will be zero."""
    entry = copy.deepcopy(entry)
    if any(type_of(each.node) == "parts" for each in children(entry)):
        plan.refuse(path, "is packed, so it can't be grown")
    for array in arrays_in(entry):
        shape, axes = array["shape"], range(len(old))
        if len(shape) == len(old) - 1:  # a factored moment, by rows or by columns
            is_columns = array["key"].endswith("col") or shape != old[:-1]
            axes = [*axes[:-2], axes[-1]] if is_columns else axes[:-1]  # type: ignore[assignment]
        if len(shape) == len(axes) and all(length in (1, old[axis]) for length, axis in zip(shape, axes, strict=True)):
            larger = [new[axis] if length == old[axis] else 1 for length, axis in zip(shape, axes, strict=True)]
            array.update({"shape": larger, "within": shape} if larger != shape else {})
        elif prod(shape) > 1:
            plan.refuse(path, f"has state of shape {shape}, which can't be grown with its parameter")
    return entry


def _adopt(optimizer: Any) -> None:
    """Do for imported state, which may be of an older release, what torch's own loading would have done."""
    optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})
    if type(optimizer).__module__.startswith("torch.optim."):  # others may keep a wider dtype on purpose
        for parameter, entry in optimizer.state.items():
            for key, value in entry.items():
                if torch.is_tensor(value) and value.is_floating_point() and key not in COUNTERS:
                    entry[key] = value.to(parameter.dtype) if parameter.is_floating_point() else value


def _load(optimizer: Any, inner: Any, settings: list[Any], state: list[tuple[Any, Any]], extra: Any) -> None:
    for parameter, entry in state:
        if isinstance(entry, dict):
            entry.update(
                {key: value.to(parameter.device) for key, value in entry.items() if getattr(value, "is_sparse", False)}
            )
            entry.update({key: value.local for key, value in entry.items() if type(value) is Shard})
    for owner in (optimizer, inner):
        for group, saved in zip(owner.param_groups, settings, strict=False):
            group.update(
                {key: value for key, value in ({} if saved is ABSENT else saved).items() if key not in IMPLEMENTATION}
            )
    hooks = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    if type(inner).load_state_dict is Optimizer.load_state_dict and not any(
        getattr(inner, name, None) for name in hooks
    ):
        # torch's own method would cast all state to its parameter's dtype.
        inner.state.clear()
        inner.state.update(state)
        return
    indexes = {id(each): index for index, each in enumerate(parameters_of(inner))}
    groups = [group | {"params": [indexes[id(each)] for each in group["params"]]} for group in inner.param_groups]
    entries = {indexes[id(parameter)]: dict(entry) for parameter, entry in state}
    inner.load_state_dict({**({} if extra is ABSENT else extra), "state": entries, "param_groups": groups})
    for parameter, entry in state:
        loaded = inner.state.get(parameter, {})
        for key, value in entry.items():
            if (
                isinstance(value, torch.Tensor)
                and getattr(loaded.get(key), "dtype", None) == parameter.dtype != value.dtype
            ):
                loaded[key] = value
