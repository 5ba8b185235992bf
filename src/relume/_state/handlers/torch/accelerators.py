"""The count of an accumulation under Accelerate. The `Accelerator` has it, and it belongs with the optimizer."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from relume._state import variables
from relume._state.nodes import Node
from relume._state.restore_plan import RestorePlan

_owners: weakref.WeakKeyDictionary[Any, Callable[[], Any]] = weakref.WeakKeyDictionary()


def find(kind: type, is_wanted: Callable[[Any], bool]) -> Any:
    """An instance to which nothing at hand leads, or None. The script's variables spare a search of the heap."""
    for search in (lambda: variables.read().values(), lambda: gc.get_referrers(kind, *kind.__subclasses__())):
        for each in search():
            if issubclass(type(each), kind) and vars(each) and is_wanted(each):
                return each
    return None


def _accelerator_of(optimizer: Any) -> Any:
    """The one that has prepared it, if that accumulates."""
    if type(optimizer).__name__ != "AcceleratedOptimizer" or optimizer.gradient_state.num_steps == 1:
        return None
    if optimizer not in _owners:
        found = find(sys.modules["accelerate"].Accelerator, lambda each: optimizer in getattr(each, "_optimizers", ()))
        _owners[optimizer] = (lambda: None) if found is None else weakref.ref(found)
    return _owners[optimizer]()


def count_of(optimizer: Any) -> Node:
    """What to add to its node."""
    accelerator = _accelerator_of(optimizer)
    if accelerator is None or not accelerator.step:
        return {}
    return {"accumulation": [accelerator.step, accelerator.gradient_accumulation_steps]}


def plan_count(plan: RestorePlan, node: Node, optimizer: Any) -> None:
    """With another number of batches in a step, only those of the step under way count."""
    if plan.is_training and not plan.is_rehearsal and (accelerator := _accelerator_of(optimizer)) is not None:
        count, per_step = node.get("accumulation", [0, 1])
        count = count if per_step == accelerator.gradient_accumulation_steps else count % max(per_step, 1)
        plan.actions.append(partial(setattr, accelerator, "step", count))
