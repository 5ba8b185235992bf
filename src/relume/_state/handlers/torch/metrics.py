"""What torchmetrics' objects have gathered. Their `state_dict` leaves it out."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from relume._state.handlers.torch.views import ModuleView
from relume._state.handlers.torch.wrappers import is_instance
from relume._state.nodes import ABSENT, COPY, ModuleNode
from relume._state.restore_plan import RestorePlan
from relume._state.tree import as_one_had

_COUNT = "_update_count"
_OF_WRAPPERS = ("_num_vals_seen", "min_val", "max_val")
"""What `Running` and `MinMaxMetric` keep beside their declared states."""
_JOINS = {"dim_zero_sum": torch.add, "dim_zero_max": torch.maximum, "dim_zero_min": torch.minimum}


def states(view: ModuleView) -> dict[str, tuple[Any, str]]:
    """Each state's metric and attribute, by its name in the module."""
    if "torchmetrics" not in sys.modules:
        return {}
    found = [(prefix, each) for prefix, each in view.owners.items() if is_instance(each, "torchmetrics", "Metric")]
    return {
        prefix + key: (each, key)
        for prefix, each in found
        for key in (*each.metric_state, _COUNT, *(key for key in _OF_WRAPPERS if key in vars(each)))
    }


def gather(view: ModuleView) -> dict[str, Any]:
    """The states that the module's `state_dict` lacks."""
    for each in view.owners.values() if "torchmetrics" in sys.modules else ():
        if is_instance(each, "torchmetrics", "MetricCollection"):
            each.values(copy_state=False)  # brings the members that share a state up to date
    found = {name: getattr(*place) for name, place in states(view).items() if name not in view.raw_names}
    return {name: _mapped(torch.Tensor.detach, each) for name, each in found.items()}


def _mapped(function: Any, state: Any) -> Any:
    if isinstance(state, (list, tuple)):
        return (
            [_mapped(function, each) for each in state]
            if type(state) is list
            else tuple(_mapped(function, list(state)))
        )
    return function(state) if isinstance(state, torch.Tensor) else state


def plan_restore(plan: RestorePlan, view: ModuleView, node: ModuleNode, path: str) -> None:
    """On another number of ranks, each takes over what some of the saved ones had gathered."""
    is_asked_for = any(is_instance(view.module, "torchmetrics", name) for name in ("Metric", "MetricCollection"))
    layout = plan.layout
    for name, (metric, key) in states(view).items() if plan.is_training or is_asked_for else ():
        where, saved = f"{path}/{name}", node["buffers"].get(name, ABSENT)
        if name in node["state"] or plan.surgery.leaves(where):
            continue
        if saved is ABSENT:
            plan.warnings += [f"the checkpoint lacks what {path} had gathered, so that starts anew"] * is_asked_for
            continue
        ranks = node.get("holders", {}).get(name, range(layout.saved_size))
        is_same_layout = layout.size == layout.saved_size and layout.rank in ranks
        if plan.has_reducer(where):
            versions = [saved]
        else:
            mine = [layout.rank] if is_same_layout else ranks[layout.rank :: layout.size]
            versions = [as_one_had(saved, rank) for rank in mine]
        join = _join(metric, key)
        if join is None and len(ranks) != layout.size and not is_same_layout and not plan.has_reducer(where):
            plan.warnings.append(
                f"{where} can't be shared out over other ranks, so some ranks' part of it is lost. "
                "To keep it, resume on the layout that saved it."
            )
        found = [plan.bind(each, ABSENT, where, COPY) for each in (versions if join else versions[:1])]
        plan.then(found, functools.partial(_put, metric, key, join))


def _join(metric: Any, key: str) -> Any:
    if key == _COUNT or type(metric._defaults.get(key)) is list:
        return lambda one, other: one + other
    return _JOINS.get(getattr(metric._reductions.get(key), "__name__", ""))


def _put(metric: Any, key: str, join: Any, found: list[Any]) -> None:
    state = functools.reduce(join, found) if found else metric._defaults.get(key, getattr(metric, key))
    if key == _COUNT:
        state = state or int(not found)  # a rank with nothing must still take part in compute()
    # A copy, since the members of a collection share their states only until they are made anew.
    setattr(metric, key, _mapped(lambda each: each.to(metric.device, copy=True), state))
    metric._computed = None
