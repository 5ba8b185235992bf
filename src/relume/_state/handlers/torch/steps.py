"""The hooks around every optimizer's step, and what they have seen."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.utils.weak import WeakIdKeyDictionary

from relume._state.handlers.torch import devices
from relume._state.handlers.torch.tensors import version_of
from relume._state.steady import Steady, holds, ticks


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
        return self.versions.get(id(parameter)) not in (None, version_of(parameter))


_histories: Any = WeakIdKeyDictionary()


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
    """A step hook that calls `function` with the optimizer, and never lets `torch.compile` trace it."""
    untraced = _disable_dynamo(function)  # torch.compiler.disable would import Dynamo now

    def hook(optimizer: Any, arguments: Any, keywords: Any) -> None:
        # The call breaks the graph. A step with no break of its own may be compiled with fullgraph=True,
        # where that is an error, so it goes unseen.
        if not torch.compiler.is_compiling() or _breaks_graph(optimizer):
            untraced(optimizer)

    return hook


def before_step(optimizer: Any) -> None:
    """Wait for the saves that hold the step back, and note what has changed since the last."""
    for hold in tuple(holds):
        hold()
    history = _histories.get(optimizer) or _histories.setdefault(optimizer, _History())
    history.step_tick = tick = next(ticks)
    history.is_in_graph |= devices.is_capturing()
    history.write_ticks |= {id(each): tick for each in parameters_of(optimizer) if history.is_written(each)}
    history.versions = {}  # a subclass's step may call its base's, which runs the hooks again


def after_step(optimizer: Any) -> None:
    """Note the versions that the step has left."""
    if history := _histories.get(optimizer):
        history.versions = {id(each): version_of(each) for each in parameters_of(optimizer)}


class Stepped(Steady):
    """A parameter or its optimizer state. Writes to `parameter` between steps cast doubt on either."""

    __slots__ = ("_optimizer", "_parameter", "_tensor")

    def __init__(self, tensor: Any, optimizer: Any, parameter: Any) -> None:
        self._tensor, self._optimizer, self._parameter = tensor, optimizer, parameter

    def version(self) -> int:
        return version_of(self._tensor)

    def doubt(self, since_tick: int) -> str | None:
        optimizer, parameter = self._optimizer, self._parameter
        if optimizer is None:
            return "no tracked optimizer steps it"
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
