"""The hooks around the steps that change tracked parameters, and what they have seen."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from relume._state.handlers.torch import devices
from relume._state.handlers.torch.tensors import version_of
from relume._state.handlers.torch.wrappers import unwrapped
from relume._state.shard import Shard
from relume._state.shared import SharedChange
from relume._state.steady import Steady, holds, ticks
from relume._state.walk import walk

_UNCOUNTED = -1
_FLAT = {str, torch.Tensor, torch.nn.Parameter}


def _version(tensor: Any) -> int:
    try:
        return version_of(tensor)
    except RuntimeError:  # it was made in inference mode
        return _UNCOUNTED


@dataclass
class _History:
    """What the hooks have seen of one optimizer."""

    step_tick: int = 0
    is_in_graph: bool = False
    versions: dict[int, int] = field(default_factory=dict)
    """Of each parameter, by `id`, as the last step left it."""
    write_ticks: dict[int, int] = field(default_factory=dict)
    """When each parameter was last found to have changed between two steps."""

    def is_written(self, parameter: Any) -> bool:
        return self.versions.get(id(parameter)) not in (None, _version(parameter))


_histories: Any = WeakIdKeyDictionary()
_watched: dict[ExitStack, set[int]] = {}
"""For each Checkpointer, the `id`s of its optimizers and parameters. References would keep them alive."""
_trained: set[int] = set()
"""The `id`s of the parameters that were trainable in a step that the hooks saw."""


def parameters_of(optimizer: Any) -> Iterator[Any]:
    """An optimizer's parameters, in order."""
    return (each for group in optimizer.param_groups for each in group["params"])


def replace_parameters(optimizer: Any, successors: Mapping[int, Any]) -> None:
    """Have an optimizer drive each parameter's successor, which goes by its `id`, with the state that it had."""
    for group in optimizer.param_groups:
        for at, old in enumerate(group["params"]):
            if id(old) in successors:
                group["params"][at] = successors[id(old)]
                if old in optimizer.state:
                    optimizer.state[successors[id(old)]] = optimizer.state.pop(old)


def _breaks_graph(optimizer: Any) -> bool:
    return "differentiable" in optimizer.defaults and type(optimizer).step.__module__.startswith("torch.optim.")


def as_hook(function: Callable[[Any], None]) -> Callable[..., None]:
    """A step hook that calls `function` with a watched optimizer, and never lets `torch.compile` trace it."""

    @_disable_dynamo  # torch.compiler.disable would import Dynamo now
    def untraced(optimizer: Any) -> None:
        if is_watched(optimizer):
            function(optimizer)

    def hook(optimizer: Any, arguments: Any, keywords: Any) -> None:
        # The call breaks the graph. A step with no break of its own may be compiled with fullgraph=True,
        # where that is an error, so it goes unseen.
        if not torch.compiler.is_compiling() or _breaks_graph(optimizer):
            untraced(optimizer)

    return hook


def hooks(before: Callable[[Any], None], after: Callable[[Any], None]) -> SharedChange:
    """The two hooks. They are torch's global ones, which no copy takes along, and which enclose the program's own."""

    def register(undo: ExitStack) -> None:
        undo.callback(_histories.clear)
        undo.callback(_trained.clear)
        undo.enter_context(register_optimizer_step_pre_hook(as_hook(before)))
        undo.enter_context(register_optimizer_step_post_hook(as_hook(after)))

    return SharedChange(register)


def watch(objects: Iterable[Any], end: ExitStack) -> None:
    """Until `end`, have the hooks see the optimizers among `objects`, and any other that steps a tensor of theirs."""
    if end not in _watched:
        end.callback(_watched.pop, end, None)
    known = _watched.setdefault(end, set())
    for visit in walk({str(at): each for at, each in enumerate(objects)}):
        if isinstance(value := visit.value, torch.Tensor):
            known.add(id(value))
        elif type(value) is dict and _FLAT.issuperset(map(type, chain(value, value.values()))):
            known.update(id(each) for each in chain(value, value.values()) if type(each) is not str)
            visit.goes_in = False  # a visit to each would take far longer
        elif isinstance(value, torch.nn.Module):
            known.update(map(id, value.parameters()))
        elif isinstance(value, torch.optim.Optimizer):
            known.update((id(unwrapped(value)), *map(id, parameters_of(value))))
        elif isinstance(value, Shard):
            known.add(id(value.local))


def watch_too(optimizer: Any) -> None:
    """For a tracked optimizer that may have been put into its container since `track`."""
    if not is_watched(optimizer):
        for known in tuple(_watched.values()):
            known.add(id(optimizer))


def is_watched(optimizer: Any) -> bool:
    """Whether the hooks see its steps."""
    return any(
        id(optimizer) in known or not known.isdisjoint(map(id, parameters_of(optimizer)))
        for known in tuple(_watched.values())
    )


def before_step(optimizer: Any) -> None:
    """Wait for the saves that hold the step back, and note what has changed since the last."""
    for hold in tuple(holds):
        hold()
    history = _histories.get(optimizer) or _histories.setdefault(optimizer, _History())
    history.step_tick = tick = next(ticks)
    history.is_in_graph |= devices.is_capturing()
    history.write_ticks |= {id(each): tick for each in parameters_of(optimizer) if history.is_written(each)}
    _trained.update(id(each) for each in parameters_of(optimizer) if each.requires_grad)
    history.versions = {}  # a subclass's step may call its base's, which runs the hooks again


def after_step(optimizer: Any) -> None:
    """Note the versions that the step has left."""
    if history := _histories.get(optimizer):
        history.versions = {id(each): _version(each) for each in parameters_of(optimizer)}


def last_step_tick(optimizer: Any) -> int:
    """When its latest step began."""
    return (_histories.get(optimizer) or _History()).step_tick


def is_trained(parameter: Any) -> bool:
    """Whether it is trainable now, or was in a step that the hooks saw."""
    return bool(parameter.requires_grad) or id(parameter) in _trained


class Stepped(Steady):
    """A parameter or its optimizer state. Writes to `parameter` between steps cast doubt on either."""

    __slots__ = ("_optimizer", "_parameter", "_tensor")

    def __init__(self, tensor: Any, optimizer: Any, parameter: Any) -> None:
        self._tensor, self._optimizer, self._parameter = tensor, optimizer, parameter

    def version(self) -> int:
        return _version(self._tensor)

    def doubt(self, since_tick: int) -> str | None:
        optimizer, parameter = self._optimizer, self._parameter
        if optimizer is None:
            return "no tracked optimizer steps it"
        if self.version() == _UNCOUNTED:
            return "it was made in inference mode, so writes to it can't be seen"
        history = _histories.get(optimizer) or _History()
        if history.is_in_graph or any(group.get("capturable") for group in optimizer.param_groups):
            return "its optimizer is capturable or in a CUDA graph, and a replayed step can't be held"
        if history.step_tick <= since_tick:
            return "its optimizer has not been seen to step since the last save, or the start"
        if parameter is not None and (
            history.write_ticks.get(id(parameter), 0) > since_tick or history.is_written(parameter)
        ):
            return "it has changed outside its optimizer's step"
        return None
