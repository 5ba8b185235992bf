"""Gradients that the loop may still need, and sparse tensors, which gradients often are."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from relume._state.capture import Capture, Refusal
from relume._state.handlers.torch import fsdp1, spent, steps
from relume._state.handlers.torch.tensors import allocate_like, is_dtensor, is_wrapper, local_of
from relume._state.handlers.torch.views import TorchIndex
from relume._state.nodes import ABSENT, DIRECT, STATE, ArrayNode, Node, UnsupportedError, type_of
from relume._state.restore_plan import RestorePlan, resolved

ZEROS = "zeros"
UNSPLITTABLE = (
    "was saved in the middle of gradient accumulation, and can't be split anew. "
    "Resume on the same layout, and save after an optimizer step"
)


def _after_step(optimizer: Any) -> None:
    steps.after_step(optimizer)
    spent.note_step(optimizer)


_hooks = steps.hooks(steps.before_step, _after_step)


def watch_optimizers(objects: Iterable[Any], end: ExitStack) -> None:
    """Until `end`, tell the gradients that a step has used from those still being gathered, and hold steps."""
    _hooks.keep_until(end)
    steps.watch(objects, end)


def watch_for_life(optimizer: Any) -> None:
    """For a program with no Checkpointer. Until now no step was seen, so the gradients are taken to be used."""
    if isinstance(optimizer, torch.optim.Optimizer) and not steps.is_watched(optimizer):
        watch_optimizers([optimizer], end := ExitStack())
        weakref.finalize(optimizer, end.close).atexit = False
        spent.note_step(optimizer)


def copy_mark(gradient: Any, successor: Any) -> None:
    """Have `successor` count as spent, unless it stands for a `gradient` that awaits its step."""
    spent.set_spent(successor, gradient is None or spent.is_spent(gradient))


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


def capture_tensor(
    capture: Capture, tensor: Any, path: str, node: Node | None = None, part: fsdp1.Part | None = None
) -> Node:
    """The node of a tensor, with its gradient if that is part of the state. Under FSDP1, that of a `part`."""
    if node is None:
        node = _capture_sparse(capture, tensor, path) if tensor.is_sparse else capture.array(tensor, path)[0]
        mark_trained(node, tensor)
    gradient: Any = tensor.grad if tensor.is_leaf else None
    if part is not None and part.is_apart and not part.count:
        node["idle"] = True  # only the other ranks can tell whether it has a gradient
        return node
    if gradient is None or (part is not None and part.unit.has_unsynced_gradients()):
        return node
    is_spent, mark = spent.is_spent(gradient), spent.mark_of(gradient)
    # Where the loop's body goes on after the save, it clears what the step has used.
    is_cleared = is_spent and (mark.is_disposable or not capture.is_last_in_loop())
    is_cleared |= gradient.dtype != tensor.dtype and fsdp1.is_flattened(tensor)
    is_plain = not is_dtensor(gradient) and not gradient.is_sparse and part is None
    if part is not None and part.is_apart and not is_cleared and capture.name not in capture.snapshot.spread:
        capture.snapshot.spread.append(capture.name)
    if not is_cleared or (mark.is_kept and is_plain):
        # An optimizer steps a parameter whose gradient is zero, and skips one that has none.
        if is_plain and (is_cleared or _is_zero(gradient)):
            return {"type": "graded", "value": node, "gradient": ZEROS}
        name, capture.name = capture.name, f"{capture.name}/(grad)"
        try:
            # A used one matters only to a loop that adds to it, which is no reason to refuse a save.
            with suppress(*[Refusal] * is_spent):
                value = gradient.detach() if gradient.requires_grad else gradient
                saved = capture.encode(part.of(value, "gradient") if part else value, f"{path}/(grad)")
                return {"type": "graded", "value": node, "gradient": saved} | ({"spent": True} if is_spent else {})
        finally:
            capture.name = name
    if node["type"] == "array":
        node["spent"] = True
    return node


class Gradients:
    """The gradients that a restore is to leave. A live one stays, since a CUDA graph or a flat buffer may hold it."""

    def __init__(self, plan: RestorePlan) -> None:
        self._wanted: dict[int, tuple[Any, Any, bool]] = {}
        """By `id`: a tensor; its gradient, which may be `ZEROS` or None; and whether a step had used that."""
        self._targets, self._index = plan.targets, plan.tracked.index(TorchIndex)
        plan.last_actions.append(self._apply)

    @classmethod
    def of(cls, plan: RestorePlan) -> Gradients:
        gradients: Gradients = plan.gradients or cls(plan)
        plan.gradients = gradients
        return gradients

    def want(self, tensor: Any, gradient: Any, is_spent: bool) -> None:
        self._wanted[id(tensor)] = tensor, gradient, is_spent

    def hand_over(self, copy: Any, tensor: Any) -> None:
        """Give `tensor` what was meant for the `copy` that it has been loaded from."""
        _, gradient, is_spent = self._wanted.get(id(copy), (None, None, False))
        self.want(tensor, gradient if getattr(copy, "shape", None) == tensor.shape else None, is_spent)

    def _apply(self) -> None:
        with torch.no_grad():
            for tensor, gradient, is_spent in self._wanted.values():
                if (made := self._make(tensor, resolved(gradient), is_spent)) is not tensor.grad:
                    tensor.grad = made
        for tensor, gradient, is_spent in self._wanted.values():  # only now, as views share a version counter
            if tensor.grad is not None:
                spent.set_spent(tensor.grad, is_spent or gradient is None or isinstance(gradient, str), tensor)
        spent.start_over(self._wanted)

    def _make(self, tensor: Any, gradient: Any, is_spent: bool) -> Any:
        live = _fillable_gradient(tensor)
        if isinstance(gradient, torch.Tensor):
            if live is None or live is gradient or gradient.is_sparse or gradient.dtype != live.dtype:
                return gradient.to(tensor.device)
            return live.copy_(gradient)
        if live is not None and (gradient == ZEROS or is_spent or self._is_held(live)):
            return live if self._targets.claimant(live) else live.zero_()
        return torch.zeros_like(tensor) if gradient == ZEROS else None

    def _is_held(self, gradient: Any) -> bool:
        """Whether the loop has come to rely on its memory since the checkpoint. DDP ties its own views anew."""
        mark = spent.mark_of(gradient)
        wrappers = (each for view in self._index.views.values() for each in view.wrappers.values())
        is_view = mark.is_kept and gradient._base is not None
        return mark.is_replayed or (is_view and not any(each.gradient_as_bucket_view for each in wrappers))


def _fillable_gradient(tensor: Any) -> Any:
    """The live gradient, if it is laid out as its tensor is and takes writes."""
    live = tensor.grad
    if live is None or live.layout is not torch.strided or live.requires_grad or live.is_inference():
        return None
    if live.shape != tensor.shape or getattr(live, "placements", None) != getattr(tensor, "placements", None):
        return None
    is_broadcast = any(length > 1 and not step for length, step in zip(live.shape, live.stride(), strict=True))
    return None if is_broadcast else live


def plan_no_gradient(plan: RestorePlan, node: Node, tensor: Any) -> None:
    """For a tensor whose own node has been bound. A "graded" node around that has the last word."""
    is_spent = node.get("spent") is True
    is_trained = is_spent or tensor.requires_grad
    if (is_trained or (type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter))) and tensor.is_leaf:
        Gradients.of(plan).want(tensor, None, is_spent)


def bind_graded(plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
    """Plan a tensor's restore together with its gradient's."""
    value = plan.bind(node["value"], live, path, place)
    tensor = getattr(value, "local", value)
    if not isinstance(tensor, torch.Tensor):
        return value

    def beside(saved: ArrayNode) -> Any:
        if list(tensor.shape) != saved["shape"]:
            raise UnsupportedError(UNSPLITTABLE)
        return allocate_like(tensor, saved)

    gradient, is_spent = node["gradient"], node.get("spent") is True
    is_dense = type_of(gradient) == "array"
    if is_dense and list(value.shape) != gradient["shape"] == _saved_shape(node["value"]):
        gradient = gradient | {"shape": list(value.shape), "within": gradient["shape"]}  # its tensor has been grown
    if is_spent and type(gradient) is dict and list(tensor.shape) != gradient.get("shape"):
        gradient = None  # it can't be split anew, and on another layout no later step is exact anyway
    elif gradient != ZEROS:
        present = _fillable_gradient(tensor) if is_dense and "within" not in gradient else None
        is_filled = (
            present is not None
            and (list(present.shape), str(present.dtype)) == (gradient["shape"], f"torch.{gradient['dtype']}")
            and not is_wrapper(local_of(present))
            and not plan.targets.claimant(present)
        )
        gradient = plan.bind_beside(
            beside, gradient, present if is_filled else ABSENT, f"{path}/(grad)", DIRECT if is_filled else STATE
        )
        if plan.is_cutting and plan.surgery.leaves(f"{path}/(grad)"):
            gradient = None
    Gradients.of(plan).want(tensor, gradient, is_spent)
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
    return any(each is not None and not spent.is_spent(each) and not _is_zero(each) for each in gradients)


def has_hidden_gradients(roots: Iterable[Any]) -> bool:
    """Whether FSDP holds gradients that can't be saved: unsynced ones, or FSDP1's in a lower precision."""
    modules = [each for root in roots for each in root.modules()] if "torch.distributed.fsdp" in sys.modules else []
    with suppress(UnsupportedError):  # the save will tell
        for unit in fsdp1.units_of(modules):
            narrow = (each.grad for each in unit.stepped if each.grad is not None and each.grad.dtype != each.dtype)
            if unit.has_unsynced_gradients() or not all(spent.is_spent(each) or _is_zero(each) for each in narrow):
                return True
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if kind is None:
        return False
    for module in (each for each in modules if isinstance(each, kind)):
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
