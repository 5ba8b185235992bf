"""DDP's own state: above all, the layout of its gradient buckets.

After its first backward pass DDP regroups its buckets in the order in which the gradients came. On
three ranks or more, that changes the order of summation, and a hook may keep state for each bucket. A fresh DDP
would sum the first step after a resume in its initial order, so we replay the saved order into it first.

It also matters which gradients are views of a bucket, and which parameters were used under `no_sync`.
"""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from relume._state import classes, registry
from relume._state.handlers import objects
from relume._state.handlers.torch import devices
from relume._state.handlers.torch.gradients import copy_mark
from relume._state.nodes import Node

_INEXACT = "the resumed run may differ from an uninterrupted one in the last bits"
_HELD = (
    f"DDP keeps its present buckets, since a CUDA graph may be writing to them: {_INEXACT}. "
    "To avoid that, capture the graph after resume()."
)
_NOT_TOGETHER = f"DDP's buckets can only be restored by all of its ranks together (pass group=): {_INEXACT}"
_orders: Any = WeakIdKeyDictionary()
"""By reducer: the `id`s of the parameters in its regrouped buckets."""


def ranks_of(ddp: Any) -> list[int]:
    """The ranks that a DDP wrapper syncs."""
    return dist.get_process_group_ranks(ddp.process_group)


def syncs(ddp: Any) -> set[int]:
    """The `id`s of the parameters that are equal on all ranks by DDP's contract."""
    if getattr(ddp, "_comm_hooks", None):  # a hook may average late, or never
        return set()
    return {id(each) for each in getattr(ddp, "_module_parameters", ()) if each.requires_grad}


def hook_states(ddp: Any) -> list[Any]:
    """The states of its communication hooks that can change."""
    states = (state for _, state in getattr(ddp, "_comm_hooks", ()))
    return [each for each in states if not registry.handler_of(each).is_immutable]


class HookStates:
    """The hooks' states from before a restore, to stand in for the restored ones while a replay runs the hooks."""

    def __init__(self, ddp: Any) -> None:
        self._before: list[tuple[Any, Any]] | None = None
        with suppress(Exception):  # whatever can't be copied can't be shielded
            self._before = [(each, _copied(_contents(each), ddp)) for each in hook_states(ddp)]

    @property
    def can_stand_in(self) -> bool:
        return self._before is not None

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        restored = [(state, _contents(state)) for state, _ in self._before or ()]
        try:
            for state, contents in self._before or ():
                _put(state, contents)
            yield
        finally:
            for state, contents in restored:
                _put(state, contents)


def _contents(state: Any) -> Any:
    if isinstance(state, (dict, list)):
        return state.copy()
    kind: type = type(state)
    if not classes.layout(kind).is_plain and not objects.has_fields(kind):
        raise TypeError(kind)
    return classes.attributes(state)


def _copied(contents: Any, ddp: Any) -> Any:
    items = contents.values() if isinstance(contents, dict) else contents
    kept = (
        ddp.process_group,
        dist.group.WORLD,
        *(each for each in items if isinstance(each, (dist.ProcessGroup, torch.nn.Module))),
    )
    return copy.deepcopy(contents, {id(each): each for each in kept})


def _put(state: Any, contents: Any) -> None:
    if isinstance(state, (dict, list)):
        state.clear()
        state.update(contents) if isinstance(state, dict) else state.extend(contents)
    else:
        classes.set_attributes(state, contents, classes.attributes(state).keys() - contents.keys())


def _order_matters(ddp: Any) -> bool:
    is_felt = ddp.process_group.size() > 2 or hook_states(ddp)
    return bool(is_felt and (ddp.static_graph or not ddp.find_unused_parameters))


def _parameters(ddp: Any) -> tuple[list[Any], list[bool]]:
    """In the reducer's order, and whether each has sparse gradients."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    parameters, sparse = build()
    return list(parameters), list(sparse)


def _bucket_order(reducer: Any) -> list[int]:
    if reducer not in _orders:  # this allocates the buckets a second time, so it is asked once
        buckets = reducer._get_zeros_like_grad_buckets()
        _orders[reducer] = [id(each) for bucket in buckets for each in bucket.parameters()]
    order: list[int] = _orders[reducer]
    return order


def _has_buckets(ddp: Any, order: list[Any]) -> bool:
    """Whether DDP has regrouped its buckets in this order of parameters, and no backward pass was broken off."""
    try:
        ddp.reducer._check_reducer_finalized()
        return bool(ddp._has_rebuilt_buckets) and _bucket_order(ddp.reducer) == [*map(id, order)]
    except (AttributeError, RuntimeError):
        return False


def _may_be_captured(ddp: Any) -> bool:
    """Whether a CUDA graph may hold the addresses of its buckets. Those of `torch.compile` never do."""
    if not getattr(ddp, "_has_rebuilt_buckets", False) or not devices.is_awake("cuda"):
        return False
    everything = gc.get_objects()
    compiled = {id(vars(each).get("graph")) for each in everything if type(each).__name__ == "CUDAGraphNode"}
    return any(issubclass(type(each), torch.cuda.CUDAGraph) and id(each) not in compiled for each in everything)


def _on_any_rank(ddp: Any, device: Any, *facts: bool) -> list[bool]:
    found = torch.tensor(facts, dtype=torch.int32, device=device)
    dist.all_reduce(found, group=ddp.process_group)
    return [*map(bool, found.tolist())]


def _is_view(gradient: Any) -> bool:
    return getattr(gradient, "_base", None) is not None


def _ready_order(ddp: Any, names: dict[int, str]) -> list[str] | None:
    if ddp._has_rebuilt_buckets:
        return [names[each] for each in _bucket_order(ddp.reducer)]
    # The regrouping is still to come. The reducer has timed each gradient of the first pass.
    times = ddp.reducer.get_backward_stats()
    ordered = sorted(zip(times, _parameters(ddp)[0], strict=True), key=lambda pair: pair[0])
    return [names[id(each)] for _, each in ordered] if any(times) else None


def capture_ddp(ddp: Any, names: dict[int, str]) -> Node:
    """What `restore_ddp` needs."""
    node: Node = {"ranks": ddp.process_group.size(), "syncs_buffers": bool(ddp.require_forward_param_sync)}
    if _order_matters(ddp):
        try:
            node["order"] = _ready_order(ddp, names)
        except (AttributeError, KeyError, RuntimeError, ValueError):
            node["order"] = "unknown"
    if ddp.gradient_as_bucket_view and ddp.process_group.size() > 2:
        node["views"] = [names[id(each)] for each in ddp.parameters() if _is_view(each.grad)]
    return node


class _Replay(torch.autograd.Function):
    """The reducer's hook must be called from inside a backward pass."""

    @staticmethod
    def forward(context: Any, seed: torch.Tensor, reducer: Any, order: list[int]) -> torch.Tensor:
        context.reducer, context.order = reducer, order
        return seed.clone()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        for index in context.order:
            context.reducer._autograd_hook(index)
        return gradients[0], None, None


def restore_ddp(ddp: Any, node: Node, parameters: dict[str, Any], is_collective: bool, hooks: HookStates) -> str | None:
    """Put DDP back as it was, once the gradients are. Returns a warning if that can't be done."""
    ddp.require_forward_param_sync = node["syncs_buffers"]
    order = node.get("order")
    if order is None and "order" in node and _order_matters(ddp) and (warning := _start_over(ddp)):
        return warning
    needs_order = _order_matters(ddp) and (order is not None or getattr(ddp, "_has_rebuilt_buckets", True))
    needs_views = ddp.gradient_as_bucket_view and "views" in node
    needs_uses = ddp.find_unused_parameters and not ddp.static_graph and not node["syncs_buffers"]
    if ddp.static_graph and needs_order:
        return f"DDP's bucket order can't be restored with static_graph=True: {_INEXACT}. To avoid that, turn it off."
    if ddp.static_graph or not (needs_order or needs_views or needs_uses):
        return None
    try:
        live, sparse = _parameters(ddp)
        is_known = bool(ddp.reducer._autograd_hook and ddp.reducer._rebuild_buckets and ddp.reducer._reset_state)
    except AttributeError:
        is_known = False
    if not is_known or (needs_order and not isinstance(order, list)):
        return f"DDP's buckets can't be restored with this checkpoint and torch {torch.__version__}: {_INEXACT}"
    warning = None
    # Without a saved order, a replay would regroup the buckets too early; unless DDP never regroups them.
    if needs_order or (needs_views and ddp.find_unused_parameters):
        warning = _NOT_TOGETHER
        if is_collective:
            ordered = [*map(parameters.get, node["order"])] if needs_order else None
            views = {*map(id, map(parameters.get, node["views"]))} if needs_views else None
            warning = _restore_buckets(ddp, live, sparse, ordered, views, hooks)
    if needs_uses:
        _mark_used(ddp, live)
    return warning


def _start_over(ddp: Any) -> str | None:
    if _may_be_captured(ddp):
        return _HELD
    if not _forget_order(ddp):
        return f"This DDP can't go back to before its first backward pass, except by a restart: {_INEXACT}"
    return None


def _mark_used(ddp: Any, live: list[Any]) -> None:
    """DDP leaves a gradient unaveraged unless some rank has used its parameter since the last sync."""
    for index, each in enumerate(live):
        if each.grad is not None:
            ddp.reducer._autograd_hook(index)


def _restore_buckets(
    ddp: Any, live: list[Any], sparse: list[bool], ordered: list[Any] | None, views: set[int] | None, hooks: HookStates
) -> str | None:
    """Collective. Give the buckets that order of parameters, and have those parameters' gradients be views of them."""
    indexes = {id(each): index for index, each in enumerate(live)}
    order = [indexes.get(id(each), -1) for each in (live if ordered is None else ordered)]
    if sorted(order) != list(range(len(live))):
        return f"DDP syncs other parameters than it did: {_INEXACT}"
    if not hooks.can_stand_in:
        return (
            f"DDP's buckets can't be restored past a communication hook whose state can't be copied: {_INEXACT}. "
            "To avoid that, keep the hook's state in a dict or a plain object."
        )
    is_other = ordered is not None and not _has_buckets(ddp, ordered)
    # Each rank has timed its own first pass, so the saved orders may differ.
    is_other, is_held = _on_any_rank(ddp, live[0].device, is_other, is_other and _may_be_captured(ddp))
    regroups = not is_held and (is_other or ordered is None)
    if regroups or views is not None:
        with hooks.standing_in():
            _replay(ddp, live, sparse, order, views or set(), regroups)
    return _HELD if is_held else None


def _gradients_apart(ddp: Any, live: list[Any]) -> list[Any]:
    """The gradients, with a copy of each that lies in a bucket."""
    gradients = [each.grad for each in live]
    for at, gradient in enumerate(gradients):
        if ddp.gradient_as_bucket_view and _is_view(gradient):
            gradients[at] = gradient.clone()
            copy_mark(gradient, gradients[at])
    return gradients


def _forget_order(ddp: Any) -> bool:
    """Give a DDP that has seen a backward pass a new reducer, as unpickling would. False if that would change it."""
    try:
        times = ddp.reducer.get_backward_stats()
        if not ddp._has_rebuilt_buckets and not any(times):
            return True
        live, sparse = _parameters(ddp)
        has_builtin_hook = not ddp._comm_hooks and ddp._get_ddp_logging_data().get("comm_hook")
        steps_in_backward = any(hasattr(each, "_in_backward_optimizers") for each in live)
        if ddp.static_graph or ddp.mixed_precision or has_builtin_hook or steps_in_backward or len(live) != len(times):
            return False
        names, build = ddp._build_debug_param_to_name_mapping(live), ddp._ddp_init_helper
        ddp._remove_autograd_hooks()
    except AttributeError:
        return False
    gradients = _gradients_apart(ddp, live)
    for each in live:  # or the new reducer would make them views of its buckets
        each.grad = None
    build(live, sparse, names, False)
    for each, gradient in zip(live, gradients, strict=True):
        each.grad = gradient
    hooks, ddp._comm_hooks, ddp._has_rebuilt_buckets = ddp._comm_hooks, [], False
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    return True


def _replay(ddp: Any, live: list[Any], sparse: list[bool], order: list[int], views: set[int], regroups: bool) -> None:
    """Collective. Take the reducer through a backward pass of zeros. If it `regroups`, its buckets are new memory."""
    reducer = ddp.reducer
    gradients = _gradients_apart(ddp, live)
    for each, is_sparse in zip(live, sparse, strict=True):
        each.grad = _empty_sparse(each) if is_sparse else torch.zeros_like(each)
    if regroups:
        reducer._reset_state()
    reducer.prepare_for_forward()
    with torch.enable_grad():
        reducer.prepare_for_backward([each.view_as(each) for each in live] if ddp.find_unused_parameters else [])
        seed = torch.zeros((), device=live[0].device, requires_grad=True)
        _Replay.apply(seed, reducer, order).backward()  # type: ignore[no-untyped-call]
    for each in live:
        if id(each) not in views:
            each.grad = None
    if regroups:
        ddp._has_rebuilt_buckets = reducer._rebuild_buckets()
        _orders.pop(reducer, None)
    # DDP divides a view by the number of ranks, but multiplies any other gradient by the inverse.
    for each, gradient in zip(live, gradients, strict=True):
        if each.grad is None:
            each.grad = gradient
        elif gradient is not None:
            each.grad.copy_(gradient)
    for each, gradient in zip(live, gradients, strict=True):  # only now: the views share a version counter
        if each.grad is not gradient:
            copy_mark(gradient, each.grad)


def _empty_sparse(parameter: Any) -> torch.Tensor:
    indices = parameter.new_empty((1, 0), dtype=torch.long)
    return torch.sparse_coo_tensor(
        indices, parameter.new_empty((0, *parameter.shape[1:])), parameter.shape, check_invariants=False
    )
