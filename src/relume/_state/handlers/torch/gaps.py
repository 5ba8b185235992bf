"""At a run's first save: what belongs to a module or an optimizer, changes, and is in no checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from relume._state.handlers.torch import ddp
from relume._state.handlers.torch.optimizers import names_of
from relume._state.handlers.torch.steps import parameters_of
from relume._state.handlers.torch.views import ModuleView, TorchIndex
from relume._state.handlers.torch.wrappers import is_fabric_module, unwrapped
from relume._state.nodes import Node
from relume._state.tracked import Tracked
from relume._state.tree import arrays_in
from relume._text import some


def in_module(tracked: Tracked, view: ModuleView, node: Node) -> Iterator[str]:
    """What to say of a module, after its path."""
    optimizers = tracked.index(TorchIndex).optimizers
    saved = {id(view.parameters.get(name)) for name in view.raw_names}
    trained = {id(each) for optimizer in optimizers for each in parameters_of(optimizer) if each.requires_grad}
    unsaved = [name for name, each in view.parameters.items() if id(each) in trained and id(each) not in saved]
    unsaved = [each for each in unsaved if not each.startswith(view.self_loading)]
    if unsaved := [each for each in unsaved if not tracked.holds(view.parameters[each])]:
        yield f"leaves parameters that are being trained out of its state_dict(): {some(unsaved)}"
    for wrapper in view.wrappers.values():
        for state in ddp.hook_states(wrapper):
            if not tracked.holds(state):
                yield (
                    f"has a communication hook whose state, a {type(state).__name__}, is not tracked. If that "
                    "changes as the job runs, a resumed run will take another course. Add track(hook=state)"
                )
    for _, each in view.all:
        scaler = getattr(each._strategy.precision, "scaler", None) if is_fabric_module(each) else None
        if scaler is not None and scaler.is_enabled() and not tracked.holds(scaler):
            yield "runs under a loss scale that is not tracked. Add track(scaler=fabric.strategy.precision.scaler)"
        if each is not view.engine:
            yield from _held_optimizers(tracked, each, node)


def in_optimizer(tracked: Tracked, optimizer: Any, node: Node) -> Iterator[str]:
    """What to say of an optimizer, after its path."""
    index, names = tracked.index(TorchIndex), names_of(tracked, optimizer)
    nameless = [each for each in parameters_of(optimizer) if names[id(each)][0] == "#" and not tracked.holds(each)]
    stepped = {id(each) for other in index.optimizers for each in parameters_of(other)}
    if nameless and any(each.requires_grad and id(each) not in stepped for each, _ in index.named_parameters()):
        yield (
            "steps other tensors than the tracked module's parameters, as a wrapper with master weights does, and "
            "those are not tracked. Track the wrapper or engine that owns them, or the tensors themselves"
        )
    yield from _held_optimizers(tracked, unwrapped(optimizer), node)


def _held_optimizers(tracked: Tracked, holder: Any, node: Node) -> Iterator[str]:
    """For a wrapper or engine that Relume doesn't know: the optimizers inside it whose state it does not give."""
    known = {id(unwrapped(each).state) for each in tracked.index(TorchIndex).optimizers}
    for name, each in vars(holder).items():
        if isinstance(each, Optimizer) and id(unwrapped(each).state) not in known:
            keys = {key for entry in each.state.values() if isinstance(entry, dict) for key in entry}
            if keys and keys.isdisjoint(array["key"].rpartition("/")[2] for array in arrays_in(node)):
                yield (
                    f"is or has a {type(holder).__name__}, which Relume does not know, and whose state_dict() leaves "
                    f"out the state of its {type(each).__name__} {name!r}. Track that optimizer too"
                )
