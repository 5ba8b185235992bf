"""A module, an optimizer or another object with a `state_dict` that the run has made.

A fresh script has no such object to load that into. So its attributes are written too, among the run's changes, and a
restore makes it from them as it would a plain object. Its arrays are stored only once.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from relume._state import classes, registry, tree
from relume._state.capture import Capture
from relume._state.handlers import objects
from relume._state.nodes import ABSENT, CONTAINER, COPY, Node, UnsupportedError, join, type_of
from relume._state.restore_plan import RestorePlan, misfit, resolved


class MadeHandler(registry.TypeHandler):
    """The attributes of such an object. Its own handler writes its state."""

    names = ("made",)
    is_given = True

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        kind: type = type(value)
        if classes.by_name(kind.__module__, kind.__qualname__) is not kind and kind not in capture.tracked.classes:
            raise UnsupportedError(f"is a {kind.__name__}, a class that the run has made")
        if not any(each.__module__.startswith("torch.") for each in kind.__mro__):
            return objects.capture_fields(capture, value, path)
        fields = {  # torch's `__getstate__` needs a `__setstate__`, which may not be run
            name: capture.encode(each, join(path, name))
            for name, each in classes.attributes(value).items()
            if not (name == "step" and callable(each))  # as a scheduler wraps it
        }
        if any("sharded" in each for node in fields.values() for each in tree.arrays_in(node)):
            raise UnsupportedError("is spread over ranks")
        return {"type": "fields", "class": [kind.__module__, kind.__qualname__], "fields": fields}

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        """`node` is that of its state. Gives `ABSENT` if that is to be loaded into `live`."""
        name, key = node["made"]
        is_alike, whole = classes.full_name(type(live)) == name, plan.made.get(key)
        if is_alike and (plan.surgery or plan.is_rehearsal):
            return ABSENT
        if whole and plan.identities and not any(each["type"] == "each" for each in tree.nodes_in(whole)):
            # In a rollback the run's own object stays, since anything may refer to it by now.
            is_own = is_alike and not (plan.identities.is_first_restore or plan.identities.origins.of(live))
            marks = {"label": node["label"]} if "label" in node else {}
            made = plan.bind_inside(whole | marks, live if is_own else ABSENT, key, CONTAINER)
            if not plan.is_rehearsal:
                _plan_loading(plan, node, made, path)
            return made
        if live is not ABSENT and not is_alike and plan.identities:
            raise misfit(live, f"a {name.rpartition('.')[2]} that the run had made")
        return ABSENT


def _plan_loading(plan: RestorePlan, node: Node, made: Any, path: str) -> None:
    kind: type = type(made)
    if hasattr(kind, "_patch_step_function"):  # without which an optimizer's steps run no hooks
        plan.actions.append(made._patch_step_function)
    elif type_of(node) == "stateful" and kind in plan.tracked.classes and not classes.is_library(kind.__module__):
        plan.actions.append(partial(_load, made, plan.bind(node["state"], ABSENT, path, COPY)))


def _load(made: Any, state: Any) -> None:
    """For whatever state lies outside it. Its attributes keep their ties."""
    attributes = classes.attributes(made)
    made.load_state_dict(resolved(state))
    classes.set_attributes(made, attributes)
