"""Which gradients an optimizer has used, and what the loop does with them afterwards.

Marks go by a gradient's storage. An attribute would be pickled with it, and `Module.to` can't swap a tensor that has a
weak reference.
"""

from __future__ import annotations

import weakref
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from relume._state.handlers.torch import fsdp1, steps
from relume._state.handlers.torch.tensors import local_of, version_of

_KEPT = -1
_NEW_IN_A_ROW = 3  # a loop that drops its gradients only now and then does not get that far


@dataclass(slots=True)
class Mark:
    """What is known of one gradient's memory."""

    version: int | None = None
    """As the last step left it."""
    counter: weakref.ref[Any] | None = None
    """Whose version that is. FSDP1 adds to the same memory through a new tensor, which counts from 0 again."""
    is_kept: bool = False
    """Whether two steps have used it."""
    is_replayed: bool = False
    """Whether it gets its values past autograd, as from a CUDA graph."""
    is_disposable: bool = False
    """Whether the loop has always dropped its forerunners, so that its values will not be needed again."""


@dataclass
class _Habits:
    """What one optimizer's steps have shown."""

    step_tick: int = 0
    new_in_a_row: dict[int, int] = field(default_factory=dict)
    """By the `id` of a parameter: how many steps have each had a new gradient, or `_KEPT`."""


_marks: weakref.WeakKeyDictionary[Any, dict[int, Mark]] = weakref.WeakKeyDictionary()
_habits: Any = WeakIdKeyDictionary()


def mark_of(gradient: Any) -> Mark:
    """Its mark, which lasts as long as its memory."""
    local = local_of(gradient)
    with suppress(RuntimeError):  # it has no storage
        dense = local._values() if local.is_sparse else local
        if not dense.is_inference():
            return _marks.setdefault(dense.untyped_storage(), {}).setdefault(dense.storage_offset(), Mark())
    return Mark()


def is_spent(gradient: Any) -> bool:
    """Whether it is as a step has left it."""
    return _is_as_marked(gradient, mark_of(gradient))


def _counter_of(gradient: Any) -> Any:
    return gradient if gradient._base is None else gradient._base


def _is_as_marked(gradient: Any, mark: Mark) -> bool:
    is_same = mark.counter is None or mark.counter() is _counter_of(gradient)
    return is_same and mark.version is not None and mark.version == version_of(gradient)


def _note_counter(parameter: Any, gradient: Any, mark: Mark) -> None:
    if fsdp1.is_flattened(parameter):
        mark.counter = weakref.ref(_counter_of(gradient))


def set_spent(gradient: Any, is_so: bool, parameter: Any = None) -> None:
    """For a gradient that a restore has written."""
    mark = mark_of(gradient)
    mark.version, mark.is_disposable = version_of(gradient) if is_so and not gradient.is_inference() else None, False
    if parameter is not None:
        _note_counter(parameter, gradient, mark)


def note_step(optimizer: Any) -> None:
    """Mark the gradients that it has just used."""
    habits = _habits.get(optimizer) or _habits.setdefault(optimizer, _Habits())
    # A subclass's step may call its base's, which runs the hooks again.
    is_again, habits.step_tick = habits.step_tick == (tick := steps.last_step_tick(optimizer)), tick
    found = [
        (each, gradient, mark_of(gradient), version_of(gradient))
        for each in steps.parameters_of(optimizer)
        if (gradient := each.grad) is not None and not gradient.is_inference()
    ]
    is_replayed = not is_again and all(_is_as_marked(gradient, mark) for _, gradient, mark, _ in found)
    for parameter, gradient, mark, version in found:
        if not is_again:
            mark.is_kept |= mark.version is not None
            mark.is_replayed |= is_replayed
            count = habits.new_in_a_row.get(key := id(parameter), 0)
            count = habits.new_in_a_row[key] = _KEPT if mark.is_kept or count == _KEPT else count + 1
            # These get new memory even as they are added to.
            mark.is_disposable = count >= _NEW_IN_A_ROW and not (gradient.is_sparse or gradient.requires_grad)
        mark.version = version
        _note_counter(parameter, gradient, mark)


def start_over(parameters: Container[int]) -> None:
    """After a restore, a new gradient of those parameters says nothing about the loop."""
    for habits in list(_habits.values()):
        counts = habits.new_in_a_row.items()
        habits.new_in_a_row = {key: count for key, count in counts if count == _KEPT or key not in parameters}
