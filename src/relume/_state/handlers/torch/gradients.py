"""Gradients that an optimizer has yet to use, and sparse tensors, which gradients often are."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch

from relume._state.capture import Capture
from relume._state.handlers.torch import steps
from relume._state.handlers.torch.tensors import allocate_like, is_dtensor, local_of, version_of
from relume._state.nodes import ABSENT, ArrayNode, Node, UnsupportedError, type_of
from relume._state.restore_plan import STATE, RestorePlan, resolved

_ZEROS = "zeros"


def _after_step(optimizer: Any) -> None:
    steps.after_step(optimizer)
    gradients = [each.grad for each in steps.parameters_of(optimizer) if each.grad is not None]
    # A tensor that is marked twice belongs to a loop that zeroes its gradients in place, new ones too.
    is_kept = any(hasattr(gradient, "_relume_spent") for gradient in gradients)
    for gradient in gradients:
        gradient._relume_spent = version_of(gradient), is_kept


_hooks = steps.hooks(steps.before_step, _after_step)


def watch_optimizers(objects: Iterable[Any], end: ExitStack) -> None:
    """Until `end`, tell the gradients that a step has used from those still being gathered, and hold steps."""
    _hooks.keep_until(end)
    steps.watch(objects, end)


def _is_spent(gradient: Any) -> bool:
    return bool(getattr(gradient, "_relume_spent", (None,))[0] == version_of(gradient))


def copy_mark(gradient: Any, successor: Any) -> None:
    """Have `successor` count as spent, unless it stands for a `gradient` that awaits its step."""
    if gradient is None or _is_spent(gradient):
        successor._relume_spent = version_of(successor), gradient is not None


def _is_zero(gradient: Any) -> bool:
    local = local_of(gradient).detach()
    if local.is_sparse:
        return not local._nnz()
    if local.is_complex() or (local.numel() and local[(0,) * local.ndim] != 0):
        return False
    return not local.any() and not local.signbit().any()


def mark_trained(node: Node, tensor: Any) -> None:
    """Note in a tensor's node whether it gathers gradients, so that a new one does too."""
    if tensor.requires_grad and tensor.is_leaf:
        node["trains"] = "parameter" if isinstance(tensor, torch.nn.Parameter) else "tensor"


def capture_tensor(capture: Capture, tensor: Any, path: str, node: Node | None = None) -> Node:
    """The node of a tensor, with its gradient if that is part of the state."""
    if node is None:
        node = _capture_sparse(capture, tensor, path) if tensor.is_sparse else capture.array(tensor, path)[0]
        mark_trained(node, tensor)
    gradient = tensor.grad if tensor.is_leaf else None
    if gradient is None:
        return node
    saved: Any
    if _is_spent(gradient):
        # An optimizer steps a parameter whose gradient is zero, and skips one that has none.
        saved = _ZEROS if gradient._relume_spent[1] else None
    elif not is_dtensor(gradient) and not gradient.is_sparse and _is_zero(gradient):
        saved = _ZEROS
    else:
        name, capture.name = capture.name, f"{capture.name}/(grad)"
        saved = capture.encode(gradient.detach() if gradient.requires_grad else gradient, f"{path}/(grad)")
        capture.name = name
    if saved == _ZEROS and gradient.is_sparse:
        saved = _capture_sparse(capture, gradient.detach().clone().zero_(), f"{path}/(grad)")
    return node if saved is None else {"type": "graded", "value": node, "gradient": saved}


def bind_graded(plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
    """Plan a tensor's restore together with its gradient's."""
    value = plan.bind(node["value"], live, path, place)
    tensor = getattr(value, "local", value)
    if not isinstance(tensor, torch.Tensor):
        return value

    def beside(saved: ArrayNode) -> Any:
        if list(tensor.shape) != saved["shape"]:
            raise UnsupportedError(
                "was saved in the middle of gradient accumulation, and can't be split anew. "
                "Resume on the same layout, and save after an optimizer step"
            )
        return allocate_like(tensor, saved)

    gradient = node["gradient"]
    if type_of(gradient) == "array" and list(value.shape) != gradient["shape"] == _saved_shape(node["value"]):
        gradient = gradient | {"shape": list(value.shape), "within": gradient["shape"]}  # its tensor has been grown
    if gradient != _ZEROS:
        outer, plan.new_array = plan.new_array, beside
        gradient = plan.bind(gradient, ABSENT, f"{path}/(grad)", STATE)
        plan.new_array = outer

    def attach() -> None:
        if gradient is ABSENT:
            tensor.grad = None
        elif isinstance(gradient, str):
            tensor.grad = torch.zeros_like(tensor)
            tensor.grad._relume_spent = version_of(tensor.grad), True  # type: ignore[attr-defined]
        else:
            tensor.grad = resolved(gradient).to(tensor.device)

    plan.actions.append(attach)
    return value


def _saved_shape(node: Node) -> Any:
    return node.get("within", node.get("shape"))


def _capture_sparse(capture: Capture, tensor: Any, path: str) -> Node:
    plain = tensor.detach()
    return {
        "type": "sparse",
        "shape": list(tensor.shape),
        "coalesced": tensor.is_coalesced(),
        "indices": capture.array(plain._indices(), f"{path}/(indices)")[0],
        "values": capture.array(plain._values(), f"{path}/(values)")[0],
    }


def is_accumulating(optimizers: Iterable[Any]) -> bool:
    """Whether some gradient waits for its optimizer's step."""
    gradients = (each.grad for optimizer in optimizers for each in steps.parameters_of(optimizer))
    return any(each is not None and not _is_spent(each) and not _is_zero(each) for each in gradients)


def has_hidden_gradients(roots: Iterable[Any]) -> bool:
    """Whether FSDP2 holds unsynced gradients, which live outside `.grad` and can't be saved."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if kind is None:
        return False
    for module in (each for root in roots for each in root.modules() if isinstance(each, kind)):
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            if group._partial_reduce_output is not None:
                return True
            for parameter in group.fsdp_params:
                unsharded = getattr(parameter, "_unsharded_param", None)
                if parameter.unsharded_accumulated_grad is not None or getattr(unsharded, "grad", None) is not None:
                    return True
    return False
