"""Tensor subclasses that keep their values in other tensors, such as quantized weights and low-bit optimizer state."""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from relume._state import registry, values
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.handlers.torch.gradients import capture_tensor, mark_trained, plan_no_gradient
from relume._state.handlers.torch.tensors import (
    DTYPES,
    allocate,
    as_trained,
    is_dtensor,
    is_wrapper,
    local_of,
    spread_like,
)
from relume._state.nodes import ABSENT, COPY, DIRECT, STATE, Node, UnsupportedError, join, type_of
from relume._state.restore_plan import RestorePlan, misfit, resolved_items
from relume.errors import MismatchError

_CONTEXT = "(context)"
_BY_BLOCK = ("codes", "scale")
"""The flat parts of torchao's optimizer state. Each entry stands for a run of elements."""


def _axes(dtensor: Any) -> set[int] | None:
    """The axes that are split. None unless every rank has one block, and all of one size."""
    shape = list(dtensor.shape)
    for size, placement in zip(dtensor.device_mesh.shape, dtensor.placements, strict=True):
        if type(placement).__name__ == "Shard" and size > 1:
            if shape[placement.dim] % size or shape[placement.dim] == size:
                return None
            shape[placement.dim] //= size
        elif size > 1 and not placement.is_replicate():
            return None
    return {axis for axis, (local, whole) in enumerate(zip(shape, dtensor.shape, strict=True)) if local != whole}


def _is_split(kind: type, name: str, shape: Any, outer_shape: Any, axes: set[int] | None) -> bool:
    """Whether a part is cut as the tensor is. The shapes are both local, or both global."""
    if not axes:
        return False
    if kind.__module__.startswith("torchao.optim") and name in _BY_BLOCK and axes == {0}:
        return True
    return max(axes) < len(shape) <= len(outer_shape) and all(shape[axis] == outer_shape[axis] for axis in axes)


def _parts(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Its inner tensors, as DTensors where they are blocks of larger ones, and the rest of what it is made from."""
    local = local_of(tensor)
    names, context = local.__tensor_flatten__()
    parts = {name: getattr(local, name).detach() for name in names}
    for name, part in parts.items() if local is not tensor else ():
        if _is_split(type(local), name, part.shape, local.shape, _axes(tensor)):
            parts[name] = type(tensor).from_local(part, tensor.device_mesh, tensor.placements, run_check=False)
    return parts, context


def _resized(context: Any, old: list[int], new: Any) -> Any:
    """A context for a block of another shape."""
    if isinstance(context, (tuple, list)) and all(type(each) is int for each in context):
        return type(context)(new) if list(context) == old else context
    if type(context) is dict:
        return {key: _resized(each, old, new) for key, each in context.items()}
    return type(context)(_resized(each, old, new) for each in context) if type(context) in (tuple, list) else context


class SubclassHandler(registry.TypeHandler):
    """Tensor subclasses, as what `__tensor_flatten__` gives, alone or inside a DTensor."""

    names = ("parts torch.subclass",)
    turn, has_identity = 0, False

    def matches(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and is_wrapper(local_of(value))

    def is_essential(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Parameter)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        local, (parts, context) = local_of(value), _parts(value)
        fields = {name: capture.encode(each, join(path, name)) for name, each in parts.items()}
        node = {
            "type": "parts",
            "kind": "torch.subclass",
            "class": values.class_name(type(local)),
            "shape": list(value.shape),
            "local": list(local.shape),
            "stride": list(local.stride()),
            "fields": fields | {_CONTEXT: capture.apart(capture.encode, context, join(path, _CONTEXT))},
        }
        mark_trained(node, value)
        return capture_tensor(capture, value, path, node)

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        kind, parts, shape = decoder.find_class(node, torch.Tensor, _can_unflatten), {}, node["shape"]
        for name, child in node["fields"].items():
            if (
                shape != node["local"]
                and type_of(child) == "array"
                and _would_be_cut(kind or type, name, child, node, shape)
            ):
                raise _split_otherwise(node)
            parts[name] = decoder.value(child, join(path, name))
        return parts if kind is None else as_trained(_unflatten(kind, node, parts, shape), node)

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        kind: Any = plan.decoder.find_class(node, torch.Tensor, _can_unflatten, local_of(live))
        is_alike = type(local_of(live)) is kind and list(live.shape) == node["shape"]
        stays = place == DIRECT or registry.is_essential(live)
        if stays and not is_alike:
            raise misfit(live, f"a {node['class'][1]} of shape {node['shape']}")
        like = next(
            (each for each in (live, plan.companion) if is_dtensor(each) and list(each.shape) == node["shape"]), None
        )
        shape = list(local_of(like).shape) if like is not None else node["shape"]
        if like is None and node["local"] != shape and plan.layout.size > 1:
            raise UnsupportedError(
                "is sharded in the checkpoint, and there is no shard of that shape to fill here. Allocate this rank's "
                "part before resume()"
            )
        inner = COPY if place == COPY else DIRECT if stays else STATE
        parts = _bind_parts(plan, node, live if is_alike else None, path, inner, kind, like)

        def make() -> Any:
            made = _unflatten(kind, node, resolved_items(parts), shape)
            if is_alike and (stays or place != COPY) and made.dtype == live.dtype:
                vars(local_of(live)).update(vars(made))  # such a tensor is nothing but its attributes
                return live
            if stays:
                raise MismatchError(
                    f"{path} is {live.dtype} here, and {made.dtype} in the checkpoint. Make it in the saved dtype, or "
                    f"pass skip=[{path!r}]."
                )
            return as_trained(made if like is None else spread_like(like, made), node)

        if plan.is_training and is_alike and (stays or place != COPY):
            plan_no_gradient(plan, node, live)
        value = plan.later(make)
        return live if stays else value


def _bind_parts(
    plan: RestorePlan, node: Node, live: Any, path: str, place: int, kind: type, like: Any
) -> dict[str, Any]:
    """Its inner tensors and its context. `like` is a DTensor whose layout they are to have, if there is one."""
    present, context = ({}, ABSENT) if live is None else _parts(live)
    shape, parts = node["shape"] if like is None else list(local_of(like).shape), {}
    for name, child in node["fields"].items():
        is_array = type_of(child) == "array"
        was_whole = is_array and ("sharded" in child or node["local"] == node["shape"])
        is_split = like is not None and was_whole and _is_split(kind, name, child["shape"], node["shape"], _axes(like))
        if shape != node["local"] and is_array and not is_split and _would_be_cut(kind, name, child, node, shape):
            raise _split_otherwise(node)
        new_array = _allocator(like if is_split else None, like if like is not None else plan.companion)
        part, inner = (context, COPY) if name == _CONTEXT else (present.get(name, ABSENT), place)
        parts[name] = plan.bind_beside(new_array, child, part, join(path, name), inner)
    return parts


def _can_unflatten(kind: type) -> bool:
    return hasattr(kind, "__tensor_unflatten__")


def _unflatten(kind: Any, node: Node, parts: dict[str, Any], shape: list[int]) -> Any:
    inner = {name: local_of(each) for name, each in parts.items()}
    context = _resized(inner.pop(_CONTEXT), node["local"], shape)
    stride = node["stride"] if shape == node["local"] else torch.empty(shape, device="meta").stride()
    return kind.__tensor_unflatten__(inner, context, torch.Size(shape), tuple(stride))


def _split_otherwise(node: Node) -> UnsupportedError:
    return UnsupportedError(
        f"is a {node['class'][1]} that is split otherwise than in the checkpoint, which needs blocks of "
        "one size on all ranks, then and now. Resume on the layout that saved it"
    )


def _would_be_cut(kind: type, name: str, part: Node, node: Node, shape: list[int]) -> bool:
    """Whether a saved part is needed in a shape that can't be worked out: `shape` is the tensor's block here."""
    if "sharded" in part:
        return bool(shape != node["shape"])
    changed = {axis for axis, (was, now) in enumerate(zip(node["local"], shape, strict=True)) if was != now}
    return _is_split(kind, name, part["shape"], node["local"], changed) and prod(part["shape"]) > 1


def _allocator(split_like: Any, beside: Any) -> Any:
    def new(node: Node) -> Any:
        if split_like is not None:
            from relume._state.handlers.torch.dtensors import allocate_split

            return allocate_split(split_like, node["shape"], DTYPES[node["dtype"]])
        return None if beside is None else allocate(node, node["shape"], beside.device)

    return new
