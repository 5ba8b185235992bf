"""Gradients and optimizer state under FSDP1: cut up by parameter for a save, and joined again by a restore."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import torch

from relume._format.document import digest, dumps
from relume._state import values
from relume._state.handlers.torch.fsdp1 import Part, Unit
from relume._state.handlers.torch.gradients import UNSPLITTABLE, ZEROS, Gradients
from relume._state.handlers.torch.tensors import DTYPES
from relume._state.nodes import ABSENT, COPY, DIRECT, STATE, ArrayNode, Node, join, type_of
from relume._state.restore_plan import Later, RestorePlan, resolved
from relume._state.tree import arrays_in, children
from relume._text import some

COUNTERS = ("step", "mu_product", "eta", "mu")
NOT_BY_ELEMENT = (
    "has optimizer state that is not by element, so FSDP1's parts of it can't be cut anew. Resume on the ranks and "
    "with the wrapping that saved it, or leave the optimizer out with skip="
)
_CUT = "(cut)"
"""In state that is stored as its rank has it: a checksum of the parts that it belongs to."""


class PartGradients:
    """The plan for the gradients of one module's parts."""

    def __init__(self, plan: RestorePlan, units: Sequence[Unit]) -> None:
        self._plan = plan
        self._made: dict[int, torch.Tensor] = {}
        for unit in units:
            plan.actions += [unit.settle, *[unit.drop_gradients] * plan.is_training]

    def bind(self, part: Part, node: Node, path: str) -> None:
        """`node` is that of its weights."""
        plan, parameter, where = self._plan, part.parameter, f"{path}/(grad)"
        if not plan.is_training or plan.is_rehearsal:
            return
        saved = node["gradient"] if type_of(node) == "graded" else None
        is_spent = type(node) is dict and node.get("spent") is True
        if saved not in (None, ZEROS):
            is_whole = type_of(saved) == "array" and tuple(saved["shape"]) == part.shape
            # That of a rank of its own may be unsynced, and then a part of it means nothing.
            if not is_whole or (part.unit.is_sharded and "sharded" not in saved and plan.layout.saved_size > 1):
                saved = None
                if not is_spent:
                    plan.refuse(where, UNSPLITTABLE)
        if saved is None or (part.is_apart and not part.count) or plan.surgery.leaves(where):
            if id(parameter) not in self._made:
                Gradients.of(plan).want(parameter, None, is_spent)
            return
        if id(parameter) not in self._made:
            self._made[id(parameter)] = part.unit.local.new_zeros(part.stepped_shape)
            Gradients.of(plan).want(parameter, self._made[id(parameter)], is_spent)
        if saved != ZEROS:
            plan.bind(saved, part.of(self._made[id(parameter)], "gradient"), where, DIRECT)


def _cut(parts: Mapping[str, Part]) -> str:
    return digest(dumps([[each.position, each.start, each.count] for each in parts.values()]).encode())[:16]


def _is_by_element(part: Part, key: Any, value: Any) -> bool:
    return type(value) is torch.Tensor and value.shape == part.stepped_shape and key != "step" and not value.is_sparse


def can_split(parts: Mapping[str, Part], entry: Any) -> bool:
    """Whether a parameter's optimizer state has only counters, and tensors with a value for each element."""
    part = next(iter(parts.values()))
    return isinstance(entry, dict) and all(
        type(each) in values.JSON_TYPES or getattr(each, "ndim", 1) == 0 or _is_by_element(part, key, each)
        for key, each in entry.items()
    )


def split_state(parts: Mapping[str, Part], entry: Any, optimizer: Any, may_split: bool) -> dict[str, Any]:
    """A parameter's optimizer state, by the names of its parts. Each gets counters of its own."""
    name, first = next(iter(parts.items()))
    if first.is_apart and not first.count:  # it is never stepped here
        return {}
    if not may_split:
        return {name: {_CUT: _cut(parts), "state": entry}}
    return {
        name: {
            key: part.of(each, (id(optimizer), key)) if _is_by_element(part, key, each) else copy.deepcopy(each)
            for key, each in entry.items()
        }
        for name, part in parts.items()
    }


def is_uncut(node: Node) -> bool:
    """Whether a parameter's saved optimizer state fits only the parts that its rank had."""
    return type_of(node) == "dict" and _CUT in node["keys"]


class StatePlan:
    """The plan for the optimizer state of one flat parameter, or of one that lies in it."""

    def __init__(
        self, plan: RestorePlan, parts: Mapping[str, Part], path: str, new_array: Callable[[ArrayNode], Any]
    ) -> None:
        self._plan, self._parts, self._path = plan, parts, path
        self._first = next(iter(parts.values()))
        self._bind = partial(plan.bind_beside, new_array)

    def make(self, saved: Mapping[str, Node], left: Sequence[str], present: Any) -> Any:
        """The state to be. `saved` has the parts' nodes, and those that are `left` keep what is `present`."""
        plan, first = self._plan, self._first
        if plan.is_rehearsal or (first.is_apart and not first.count):
            return present
        if not saved:
            return present if left else ABSENT
        tables = {name: {key: child for _, key, child in children(node)} for name, node in saved.items()}
        for name, node in saved.items():
            if is_uncut(node) and tables[name][_CUT] == _cut(self._parts):
                return self._bind(tables[name]["state"], ABSENT, f"{self._path}/{name}/state", STATE)
            if is_uncut(node) or type_of(node) != "dict":
                return self._refuse(name)
        live = present if isinstance(present, dict) else {}
        entry, counters = {}, {}
        for key in dict.fromkeys(key for table in tables.values() for key in table):
            nodes = {name: table[key] for name, table in tables.items() if key in table}
            arrays = {name: array for name, node in nodes.items() for array in [*arrays_in(node)][:1]}
            if self._is_by_element(key, arrays):
                entry[key] = self._bind_moment(key, nodes, arrays, left, live.get(key))
            elif odd := [name for name, array in arrays.items() if prod(array["shape"]) != 1]:
                return self._refuse(odd[0])
            else:
                places = [(live.get(key, ABSENT), STATE), *[(ABSENT, COPY)] * len(nodes)]
                counters[key] = [
                    self._bind(node, old, join(f"{self._path}/{name}", key), place)
                    for (name, node), (old, place) in zip(nodes.items(), places, strict=False)
                ]
                entry[key] = counters[key][0]
        return Later(partial(self._finish, entry, counters, len(saved) < len(self._parts)))

    def _refuse(self, name: str) -> Any:
        self._plan.refuse(f"{self._path}/{name}", NOT_BY_ELEMENT)
        return ABSENT

    def _is_by_element(self, key: Any, arrays: Mapping[str, ArrayNode]) -> bool:
        fits = all(tuple(each["shape"]) == self._parts[name].shape for name, each in arrays.items())
        return fits and any("sharded" in each or key not in COUNTERS for each in arrays.values())

    def _bind_moment(
        self, key: Any, nodes: Mapping[str, Node], arrays: Mapping[str, ArrayNode], left: Sequence[str], live: Any
    ) -> torch.Tensor:
        """The live one where it can be filled as it is. Padding, and whatever the checkpoint lacks, is zero."""
        first, dtype = self._first, DTYPES.get(next(iter(arrays.values()))["dtype"])
        blank = [name for name in self._parts if name not in left and "within" in arrays.get(name, ("within",))]
        if not _is_by_element(first, key, live) or live.dtype != dtype:
            live = first.unit.local.new_zeros(first.stepped_shape, dtype=dtype)
        elif blank:
            live = live.clone()
            for name in blank:
                self._parts[name].of(live, key).local.zero_()
        for name, node in nodes.items():
            shard = self._parts[name].of(live, (self._path, key))
            self._plan.bind(node, shard, join(f"{self._path}/{name}", key), DIRECT)
        moment: torch.Tensor = live
        return moment

    def _finish(self, entry: dict[Any, Any], counters: dict[Any, list[Any]], is_partial: bool) -> dict[Any, Any]:
        found = [[*map(resolved, each)] for each in counters.values()]
        if found and (is_partial or any(bool(other != each[0]) for each in found for other in each[1:])):
            self._plan.warnings.append(
                f"{self._path} had stepped {some(list(self._parts))} unequally often, or not all of them are restored. "
                "FSDP1 steps them as one, so they share one count from here on. To keep a count for each, wrap with "
                "use_orig_params=True."
            )
        return {key: resolved(each) for key, each in entry.items()}
