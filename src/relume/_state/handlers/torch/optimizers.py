"""An optimizer's node, which has its state by parameter name."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.handlers.stateful import capture_state
from relume._state.handlers.torch import fsdp1_state
from relume._state.handlers.torch.settings import NOT_SETTINGS
from relume._state.handlers.torch.steps import Stepped, parameters_of, watch_too
from relume._state.handlers.torch.views import TorchIndex
from relume._state.handlers.torch.wrappers import unwrapped
from relume._state.nodes import Node, UnsupportedError
from relume._state.shard import Shard
from relume._state.tracked import Tracked


def inner_of(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state. ZeRO's own `state_dict` would gather everyone's."""
    if not any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        return optimizer
    if not isinstance(getattr(optimizer, "optim", None), Optimizer):
        raise UnsupportedError(
            "is a ZeroRedundancyOptimizer with overlap_with_ddp=True, which is not supported; turn that off"
        )
    return optimizer.optim


def names_of(tracked: Tracked, optimizer: Any) -> dict[int, str]:
    """A name for each parameter, by `id`. One that no tracked object holds goes by its position."""
    known = tracked.index(TorchIndex).parameter_names()
    return {id(each): known.get(id(each), f"#{at}") for at, each in enumerate(parameters_of(optimizer))}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group without its parameters."""
    return {key: value for key, value in group.items() if key not in NOT_SETTINGS}


def counts_on_device(group: Any) -> bool:
    """Whether torch keeps the step counts of this group on its parameters' device, and not on the host."""
    return isinstance(group, dict) and bool(group.get("fused") or group.get("capturable"))


def saved_members(node: Node, at: int) -> list[str]:
    """The names of the parameters that all saved ranks had in that group."""
    return [name for name, saved in node["parameters"].items() if type(saved) is list and saved[0] == at]


def _is_standard(state: Any, optimizer: Any) -> bool:
    try:
        sizes = [len(group["params"]) for group in state["param_groups"]]
        indexes = {index for group in state["param_groups"] for index in group["params"]}
        return sizes == [len(group["params"]) for group in optimizer.param_groups] and indexes >= set(state["state"])
    except (KeyError, TypeError):
        return False


def follows(shard: Shard, shape: Any, of: Any) -> bool:
    """Whether state of `shape` is laid out like a parameter of shape `of`: by element, or by row."""
    shape, of = tuple(shape), tuple(of)
    is_by_rows = tuple(shard.local.shape[1:]) == tuple(shard.shape[1:])
    return bool(shape) and (shape == of or (is_by_rows and shape in (of[:1], (of[0], 1))))


def as_shard(shard: Shard, value: Any) -> Any:
    """`value`, declared with the layout of its parameter's `shard` if it has that layout."""
    if type(value) is not torch.Tensor or value.is_sparse or not follows(shard, value.shape, shard.local.shape):
        return value
    return shard._like(value, None if value.shape == shard.local.shape else (shard.shape[0], 1)[: value.ndim])


def declared(shard: Shard | None, state: Any) -> Any:
    """A parameter's state, with a `Shard` around each tensor that is laid out like its `shard`."""
    if shard is None or not isinstance(state, dict):
        return state
    return {key: as_shard(shard, value) for key, value in state.items()}


def capture_optimizer(capture: Capture, optimizer: Any, path: str) -> Node:
    """An optimizer's node, with its state by parameter name."""
    optimizer = unwrapped(optimizer)
    watch_too(optimizer)
    inner = inner_of(optimizer)
    whole = inner.state_dict()
    if not _is_standard(whole, inner):
        return capture_state(capture, optimizer, path)
    names = names_of(capture.tracked, optimizer)
    indexes = (index for group in whole["param_groups"] for index in group["params"])
    entries = [(each, whole["state"].get(index)) for index, each in zip(indexes, parameters_of(inner), strict=True)]
    parts = {id(each): capture.tracked.index(TorchIndex).parts_of(each) for each in parameters_of(optimizer)}
    may_split = all(
        fsdp1_state.can_split(parts[id(each)], entry) for each, entry in entries if entry and parts[id(each)]
    )
    state: dict[str, Node] = {}
    for parameter, entry in (each for each in entries if each[1]):
        if parts[id(parameter)]:
            named = fsdp1_state.split_state(parts[id(parameter)], entry, optimizer, may_split)
        else:
            named = {names[id(parameter)]: declared(capture.tracked.shard_of(parameter), entry)}
        for name, value in named.items():
            start = len(capture.snapshot.arrays)
            state[name] = capture.encode(value, f"{path}/{name}")
            watched = None if id(parameter) in capture.tracked.index(TorchIndex).renormed else parameter
            for array in capture.snapshot.arrays[start:]:
                key = array.key.rpartition("/")[2]
                if (
                    isinstance(entry, dict)
                    and isinstance(entry.get(key), torch.Tensor)
                    and array.key == f"{path}/{name}/{key}"
                ):
                    array.steady = Stepped(entry[key], optimizer, watched)
    # FSDP1 too may leave a rank with no state for a parameter.
    if inner is not optimizer or any(part.is_apart for each in parts.values() for part in each.values()):
        capture.snapshot.spread.append(capture.name)
    groups = optimizer.param_groups if inner is not optimizer else whole["param_groups"]
    extra = {key: value for key, value in whole.items() if key not in ("state", "param_groups")}
    labels = {
        names[id(each)]: label
        for group in optimizer.param_groups[1:]  # only a later group may have to be made again
        for each, label in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    return {
        "type": "optimizer",
        **({"param_names": labels} if labels else {}),
        "class": type(inner).__name__,
        "groups": [capture.encode(settings_of(group), f"{path}/(group {at})") for at, group in enumerate(groups)],
        "parameters": {
            name: [at, list(shape)]
            for at, group in enumerate(optimizer.param_groups)
            for each in group["params"]
            for name, shape in [(name, part.shape) for name, part in parts[id(each)].items()]
            or [(names[id(each)], (capture.tracked.shard_of(each) or each).shape)]
        },
        "state": state,
        "extra": capture.encode(extra, path),
    }


def decode_optimizer(decoder: Decoder, node: Node, path: str) -> dict[str, Any]:
    """As torch's `state_dict`, with names in place of numbers."""
    groups = [
        decoder.value(group, f"{path}/(group {at})") | {"params": saved_members(node, at)}
        for at, group in enumerate(node["groups"])
    ]
    state = {name: decoder.value(entry, f"{path}/{name}") for name, entry in node["state"].items()}
    return {**decoder.value(node["extra"], path), "state": state, "param_groups": groups}
