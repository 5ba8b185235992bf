"""Optimizers: state by parameter name, restored with no dummy step and in its saved dtype."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.optim import ASGD, Optimizer

from relume._state.capture import Capture
from relume._state.handlers.stateful import capture_state
from relume._state.handlers.torch.modules import TorchIndex
from relume._state.handlers.torch.steps import Stepped, parameters_of
from relume._state.handlers.torch.tensors import allocate, allocate_like, is_dtensor
from relume._state.nodes import ABSENT, ArrayNode, Node, UnsupportedError
from relume._state.restore_plan import STATE, RestorePlan
from relume._state.shard import Shard
from relume._state.tracked import Tracked

_NOT_SETTINGS = ("params", "param_names")
_IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")
"""Settings that choose the kernels. What is right depends on the machine, so the live optimizer keeps its own."""


def _inner(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state. ZeRO's own `state_dict` would gather everyone's."""
    if not any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        return optimizer
    if not isinstance(getattr(optimizer, "optim", None), Optimizer):
        raise UnsupportedError("is a ZeroRedundancyOptimizer with overlap_with_ddp=True, which is not supported")
    return optimizer.optim


def _unwrap(optimizer: Any) -> Any:
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


def _names(tracked: Tracked, optimizer: Any) -> dict[int, str]:
    """A name for each parameter, by `id`. One that no tracked object holds goes by its position."""
    known = tracked.index(TorchIndex).parameter_names()
    return {id(each): known.get(id(each), f"#{at}") for at, each in enumerate(parameters_of(optimizer))}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _is_standard(state: Any, optimizer: Any) -> bool:
    try:
        sizes = [len(group["params"]) for group in state["param_groups"]]
        indexes = {index for group in state["param_groups"] for index in group["params"]}
        return sizes == [len(group["params"]) for group in optimizer.param_groups] and indexes >= set(state["state"])
    except (KeyError, TypeError):
        return False


def _follows(shard: Shard, shape: Any, of: Any) -> bool:
    """Whether state of `shape` is laid out like a parameter of shape `of`: by element, or by row."""
    shape, of = tuple(shape), tuple(of)
    is_by_rows = tuple(shard.local.shape[1:]) == tuple(shard.shape[1:])
    return bool(shape) and (shape == of or (is_by_rows and shape in (of[:1], (of[0], 1))))


def _as_shard(shard: Shard, value: Any) -> Any:
    """`value`, declared with the layout of its parameter's `shard` if it has that layout."""
    if type(value) is not torch.Tensor or value.is_sparse or not _follows(shard, value.shape, shard.local.shape):
        return value
    if value.shape == shard.local.shape:
        return Shard(value, offset=shard.offset, shape=shard.shape)
    return Shard(value, offset=(shard.offset[0], 0)[: value.ndim], shape=(shard.shape[0], 1)[: value.ndim])


def _declared(shard: Shard | None, state: Any) -> Any:
    if shard is None or not isinstance(state, dict):
        return state
    return {key: _as_shard(shard, value) for key, value in state.items()}


def capture_optimizer(capture: Capture, optimizer: Any, path: str) -> Node:
    """An optimizer's node, with its state by parameter name."""
    optimizer = _unwrap(optimizer)
    inner = _inner(optimizer)
    whole = inner.state_dict()
    if not _is_standard(whole, inner):
        return capture_state(capture, optimizer, path)
    names = _names(capture.tracked, optimizer)
    indexes = (index for group in whole["param_groups"] for index in group["params"])
    state = {}
    for index, parameter in zip(indexes, parameters_of(inner), strict=True):
        if entry := whole["state"].get(index):
            name, start = names[id(parameter)], len(capture.snapshot.arrays)
            state[name] = capture.encode(_declared(capture.tracked.shard_of(parameter), entry), f"{path}/{name}")
            watched = None if id(parameter) in capture.tracked.index(TorchIndex).renormed else parameter
            for array in capture.snapshot.arrays[start:]:
                key = array.key.rpartition("/")[2]
                if isinstance(entry, dict) and isinstance(entry.get(key), torch.Tensor):
                    array.steady = Stepped(entry[key], optimizer, watched)
    if inner is not optimizer:
        capture.snapshot.spread.append(capture.name)
    groups = optimizer.param_groups if inner is not optimizer else whole["param_groups"]
    extra = {key: value for key, value in whole.items() if key not in ("state", "param_groups")}
    return {
        "type": "optimizer",
        "class": type(inner).__name__,
        "groups": [capture.encode(_settings(group), f"{path}/(group {at})") for at, group in enumerate(groups)],
        "parameters": {
            names[id(each)]: [at, list((capture.tracked.shard_of(each) or each).shape)]
            for at, group in enumerate(optimizer.param_groups)
            for each in group["params"]
        },
        "state": state,
        "extra": capture.encode(extra, path),
    }


def _counts_on_device(group: Any) -> bool:
    return isinstance(group, dict) and bool(group.get("fused") or group.get("capturable"))


def _new_state(
    optimizer: Any, group: Any, saved_group: Any, parameter: Any, shard: Shard | None, node: ArrayNode
) -> Any:
    """Unfilled state for a fresh optimizer, laid out as the live parameter is."""
    shape = node["shape"]
    if node["library"] != "torch":
        return None
    is_counter = node["key"].endswith(("/step", "/mu_product"))
    # torch counts on the host, but for these settings and in ASGD. Other optimizers keep the habit that was saved.
    was_on_host = node.get("device", "cpu") == "cpu" or _counts_on_device(saved_group)
    is_on_host = is_counter and was_on_host and not (_counts_on_device(group) or isinstance(optimizer, ASGD))
    device = "cpu" if is_on_host else parameter.device
    if shard is not None and _follows(shard, shape, shard.shape):
        local = shard.local.shape if tuple(shape) == tuple(shard.shape) else (shard.local.shape[0], 1)[: len(shape)]
        return _as_shard(shard, allocate(node, local, device))
    if shape == list(parameter.shape) and not is_counter and not parameter.is_sparse:
        return allocate_like(parameter, node)
    if is_dtensor(parameter) and (node.get("sharded") or shape):
        from relume._state.handlers.torch.dtensors import allocate_beside

        return allocate_beside(parameter, node, allocate({**node, "order": []}, ()).dtype)
    return allocate(node, shape, device)


def bind_optimizer(plan: RestorePlan, node: Node, live: Any, path: str) -> Any:
    """Match an optimizer's parameters to the saved ones, and plan its restore."""
    optimizer = _unwrap(live)
    inner = _inner(optimizer)
    names = _names(plan.tracked, optimizer)
    if is_by_position := node.get("by_position"):  # imported from torch's own format, which has no names
        names = {id(each): f"#{at}" for at, each in enumerate(parameters_of(optimizer))}
    if not plan.layout.may_reshard:  # ZeRO's node comes merged with those of the other pipeline stages
        node = node | {"parameters": node.get("own parameters", node["parameters"])}
    if node["class"] not in (None, type(inner).__name__):
        plan.warnings.append(f"{path} is a {type(inner).__name__} here, and was a {node['class']}")
    problems = len(plan.problems)
    for at, group in enumerate(optimizer.param_groups):
        for each in group["params"]:
            name, shape = names[id(each)], list((plan.tracked.shard_of(each) or each).shape)
            saved = node["parameters"].get(name)
            if saved is None:
                hint = " (track its module too, so that it has a name)" if name[0] == "#" and not is_by_position else ""
                plan.problems.append(f"{path} has parameter {name}{hint}, which it did not have in the checkpoint")
            elif type(saved) is list and saved not in ([at, shape], [at, None]):
                plan.problems.append(
                    f"{path} has {name} in group {at} with shape {shape}, "
                    f"and had it in group {saved[0]} with {saved[1]}"
                )
            elif type(saved) is not list:
                plan.problems.append(f"{path} had parameter {name} in different groups on different ranks")
    mine = set(names.values())
    plan.unclaimed += [f"{path}/{name}" for name in node["parameters"] if name not in mine]
    if len(optimizer.param_groups) > len(node["groups"]):
        plan.problems.append(f"{path} has more parameter groups than the {len(node['groups'])} in the checkpoint")
    if len(plan.problems) > problems:
        return live
    settings = [
        plan.bind(saved, _settings(group), f"{path}/(group {at})", STATE)
        for at, (saved, group) in enumerate(zip(node["groups"], optimizer.param_groups, strict=False))
    ]
    groups: dict[int, tuple[Any, Any]] = {}
    for group, saved in zip(optimizer.param_groups, settings, strict=False):
        groups |= dict.fromkeys(map(id, group["params"]), (group, saved))
        if changed := [key for key in _IMPLEMENTATION if key in group and key in saved and group[key] != saved[key]]:
            here, there = (", ".join(f"{key}={each[key]}" for key in changed) for each in (group, saved))
            plan.warnings.append(
                f"{path} keeps {here}, where the checkpoint has {there}: later steps may differ in their last bits"
            )
    state, outer = [], plan.new_array
    for parameter in parameters_of(inner):
        name = names[id(parameter)]
        if name in node["state"]:
            shard = plan.tracked.shard_of(parameter)
            plan.new_array = partial(_new_state, inner, *groups[id(parameter)], parameter, shard)
            present = _declared(shard, inner.state.get(parameter, ABSENT))
            state.append((parameter, plan.bind(node["state"][name], present, f"{path}/{name}", STATE)))
    plan.new_array = outer
    extra = plan.bind(node["extra"], ABSENT, path, STATE)
    plan.actions.append(partial(_load, optimizer, inner, settings, state, extra))
    return live


def _load(optimizer: Any, inner: Any, settings: list[Any], state: list[tuple[Any, Any]], extra: Any) -> None:
    for parameter, entry in state:
        if isinstance(entry, dict):
            entry.update(
                {key: value.to(parameter.device) for key, value in entry.items() if getattr(value, "is_sparse", False)}
            )
            entry.update({key: value.local for key, value in entry.items() if type(value) is Shard})
    for owner in (optimizer, inner):
        for group, saved in zip(owner.param_groups, settings, strict=False):
            group.update({key: value for key, value in saved.items() if key not in _IMPLEMENTATION})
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
    inner.load_state_dict({**extra, "state": entries, "param_groups": groups})
    for parameter, entry in state:
        loaded = inner.state.get(parameter, {})
        for key, value in entry.items():
            if (
                isinstance(value, torch.Tensor)
                and getattr(loaded.get(key), "dtype", None) == parameter.dtype != value.dtype
            ):
                loaded[key] = value


def detach_optimizer(plan: RestorePlan, node: Node, path: str) -> dict[str, Any]:
    """As torch's `state_dict`, with names in place of numbers."""
    groups = [
        plan.detach(group, f"{path}/(group {at})")
        | {"params": [name for name, saved in node["parameters"].items() if type(saved) is list and saved[0] == at]}
        for at, group in enumerate(node["groups"])
    ]
    state = {name: plan.detach(entry, f"{path}/{name}") for name, entry in node["state"].items()}
    return {**plan.detach(node["extra"], path), "state": state, "param_groups": groups}
