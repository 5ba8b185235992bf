"""Keras on torch. Its layers are modules, but their `state_dict` lacks the optimizer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from relume._state import registry
from relume._state.capture import Capture
from relume._state.handlers.torch.wrappers import is_instance
from relume._state.nodes import DIRECT, Node
from relume._state.registry import Reach
from relume._state.restore_plan import MISSING, RestorePlan, misfit

_OPTIMIZER = "optimizer."


def _variables(value: Any) -> dict[str, Any]:
    """By their number, since Keras's own names count the layers that the process has made."""
    metrics = {*map(id, value.metrics_variables)}  # which are built as they are first used, and start anew each epoch
    own = (each for each in value.variables if id(each) not in metrics)
    found = {f"{at}.{each.name}": each for at, each in enumerate(own)}
    optimizer = getattr(value, "optimizer", None)
    return found | {f"{_OPTIMIZER}{at}": each for at, each in enumerate(getattr(optimizer, "variables", ()))}


class KerasHandler(registry.TypeHandler):
    """Keras's layers, and its models with their optimizers and the states of their random layers."""

    names, turn = ("parts torch.keras",), 2
    is_given = is_always_essential = True

    def matches(self, value: Any) -> bool:
        return is_instance(value, "keras", "Layer") and hasattr(value, "state_dict")

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]] | None:
        return (
            [(name, each.value) for name, each in _variables(value).items()]
            if reach in (Reach.ARRAYS, Reach.PATHS)
            else None
        )

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        fields = {
            name: capture.array(each.value.detach(), f"{path}/{name}")[0] for name, each in _variables(value).items()
        }
        return {"type": "parts", "kind": "torch.keras", "fields": fields}

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if not self.matches(live):
            raise misfit(live, "a Keras layer")
        saved, optimizer = node["fields"], getattr(live, "optimizer", None)
        if optimizer is not None and not optimizer.built and f"{_OPTIMIZER}{len(optimizer.variables)}" in saved:
            optimizer.build(live.trainable_variables)  # as its first step would
        present = _variables(live)
        for name in {**saved, **present}:
            where, is_optional = f"{path}/{name}", name.startswith(_OPTIMIZER)
            if name in saved and name in present:
                plan.bind(saved[name], present[name].value.detach(), where, DIRECT)
            elif plan.leaves(where, None, is_saved=name in saved) or (is_optional and not plan.is_training):
                continue
            elif name in saved:
                plan.unclaimed.append(where)
            elif is_optional and f"{_OPTIMIZER}0" in saved:  # from before its first step
                plan.actions.append(present[name].value.detach().zero_)
            else:
                plan.refuse(where, MISSING)
        return live
