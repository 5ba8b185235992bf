"""Objects with `state_dict` and `load_state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from relume._format.container import checksum, read_blocks
from relume._state import classes, registry
from relume._state.capture import Capture
from relume._state.given import Given
from relume._state.handlers.objects import note_attributes
from relume._state.nodes import ABSENT, STATE, Node
from relume._state.registry import Reach
from relume._state.restore_plan import RestorePlan, misfit, resolved
from relume._state.targets import ArrayRead, Filled
from relume._state.walk import walk
from relume.errors import MismatchError

Lent = list[tuple[Filled, list[ArrayRead]]]
"""The arrays that were filled in place, and are handed back to their object."""


def is_stateful(value: Any) -> bool:
    """Whether it can give its state and take it back."""
    try:
        return not isinstance(value, type) and callable(value.state_dict) and callable(value.load_state_dict)
    except Exception:  # a `__getattr__` may raise anything, as that of a dict of settings does
        return False


def capture_state(capture: Capture, value: Any, path: str) -> Node:
    """The node of what an object's `state_dict` gives."""
    return {"type": "stateful", "state": capture.apart(capture.encode, value.state_dict(), path)}


def present_state(live: Any, give: Callable[[Any], Any] = lambda live: live.state_dict()) -> Any:
    try:
        return give(live) if getattr(registry.handler_of(live), "may_be_asked", True) else ABSENT
    except Exception:  # many have no state to give before their first use
        return ABSENT


def children_of_state(state: Any) -> Iterable[tuple[Any, Any]] | None:
    """What lies in the state that an object has given. It adds nothing to their paths."""
    return registry.handler_of(state).children(state, Reach.PATHS)


class StatefulHandler(registry.TypeHandler):
    """Objects with a `state_dict`. The arrays of their present state are filled in place, and handed back."""

    names: Collection[str] = ("stateful",)
    is_given = True
    remade_from: tuple[str, ...] | None = ("torch.optim.", "torch.amp.")
    may_be_asked = True
    """Whether a restore may call its `state_dict`."""

    def matches(self, value: Any) -> bool:
        return is_stateful(value)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        return capture_state(capture, value, path)

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if not is_stateful(live):
            raise misfit(live, "an object with a state_dict")
        if plan.is_rehearsal:  # asking for its state a second time might have effects
            return live
        own = found if isinstance(found := registry.handler_of(live), StatefulHandler) else self
        start, problems = len(plan.targets.filled), len(plan.problems)
        state = plan.bind(own.for_layout(node["state"], live), present_state(live), path, STATE)
        if len(plan.problems) == problems:
            try:
                own.check(live, state)
            except MismatchError as error:
                plan.refuse(path, f": {error}")
        lent = [(each, plan.targets.reads_of(each)) for each in plan.targets.filled[start:]]
        plan.actions.append(lambda: own.load(live, resolved(state), lent))
        own.plan_after_load(plan, live, path)
        return live

    def plan_after_load(self, plan: RestorePlan, live: Any, path: str) -> None:
        """Add the actions that are to follow `load`."""

    def for_layout(self, state: Node, live: Any) -> Node:
        """The saved state, in which a handler may settle what differs between the saved ranks."""
        return state

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]] | None:
        if reach == Reach.BESIDE:  # a library's own word is taken for all that there is
            return () if classes.is_library(type(value).__module__) else [(None, value)]
        return children_of_state(present_state(value)) if reach == Reach.PATHS else None

    def note_start(self, given: Given, value: Any, path: str) -> None:
        if given.is_settled and hasattr(value, "_relume_settings"):
            given.note(value._relume_settings(), path)
        else:
            note_attributes(given, value, path, classes.mentioned(type(value), "state_dict"))

    def check(self, live: Any, state: Any) -> None:
        """Raise the `MismatchError` that loading would, and change nothing."""
        if hasattr(live, "_relume_check"):
            live._relume_check(state)

    def load(self, live: Any, state: Any, lent: Lent) -> None:
        # What it gives a second time is its own memory, and no copy.
        visits = walk({"": present_state(live)}) if lent else ()
        own = {info.identity for each in visits if (info := registry.try_describe(each.value))}
        lent = [(filled, reads) for filled, reads in lent if filled.identity in own]
        before = [_fingerprint(reads) for _, reads in lent]
        live.load_state_dict(state)
        for (filled, reads), old in zip(lent, before, strict=True):
            if _fingerprint(reads) != old:
                raise MismatchError(
                    f"{type(live).__name__}.load_state_dict changed {filled.path}, which was restored in place and "
                    "handed to it. Let state_dict() return a copy of it, or don't clear it before loading."
                )


def _fingerprint(reads: list[ArrayRead]) -> list[bytes]:
    memories = (read.memory for read in reads)
    return [checksum(data.data) for memory in memories for data in read_blocks(memory.view, memory.size_bytes)]
