"""Running a module's `load_state_dict`, and mending what that leaves behind."""

from __future__ import annotations

import gc
from collections import OrderedDict
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from relume._state.handlers.torch.gradients import Gradients
from relume._state.handlers.torch.partitions import is_partitioned
from relume._state.handlers.torch.steps import replace_parameters
from relume._state.handlers.torch.views import ModuleTree, ModuleView, TorchIndex
from relume._state.restore_plan import RestorePlan, resolved
from relume._state.shard import Shard
from relume._text import some
from relume.errors import MismatchError


class Loading:
    """One call of `load_state_dict`. An entry that is not in `values` is handed over as it is by then."""

    def __init__(self, view: ModuleView, path: str, plan: RestorePlan) -> None:
        self.values: dict[str, Any] = {}
        self.withheld: set[str] = set()
        """The names that the checkpoint lacks, or that the module would not take."""
        self.is_needed = False
        self._view, self._path, self._is_training = view, path, plan.is_training
        self._gradients = Gradients.of(plan)
        self._warnings, self._optimizers = plan.warnings, plan.tracked.index(TorchIndex).optimizers

    def run(self) -> None:
        view, path = self._view, self._path
        values = {name: resolved(each) for name, each in self.values.items()}
        state = self._state(values)
        try:
            with torch.inference_mode(False), view.unflattened():
                result = view.module.load_state_dict(state)
        except Exception as error:
            raise MismatchError(
                f"{path}: the module's own load_state_dict refuses the checkpoint, and may have changed the module. "
                f'Make them match, or leave parts out, as in skip=["{path}/<name>"]. It says: {error}'
            ) from error
        for names, what in (
            (getattr(result, "missing_keys", ()), "left as it was"),
            (getattr(result, "unexpected_keys", ()), "dropped"),
        ):
            if names:
                self._warnings.append(
                    f"{path}: the module's own load_state_dict has {what}: {some(list(names))}. "
                    "If the names have changed, map them with rename=."
                )
        after = ModuleTree(view.module).parameters
        loaded = {name: each for name, each in after.items() if name in values}
        if unmade := [name for name, each in loaded.items() if each.is_meta]:
            raise MismatchError(f"{path} has {some(unmade)} on the meta device; call to_empty() first")
        if cast := [name for name, each in loaded.items() if getattr(values[name], "dtype", each.dtype) != each.dtype]:
            self._warnings.append(
                f"{path} has another dtype here than in the checkpoint for {some(cast)}, so its loading code has "
                "cast them. To keep their bits, make the module in the saved dtype."
            )
        for name, old in view.parameters.items() if self._is_training else ():
            if name in after and after[name] is not old and not old.requires_grad:
                after[name].requires_grad_(False)  # a new Parameter is trainable by default, not by choice
        self._follow({id(old): after[name] for name, old in view.parameters.items() if after.get(name, old) is not old})
        for name, each in loaded.items() if self._is_training else ():
            self._gradients.hand_over(getattr(values[name], "local", values[name]), each)
        view.parameters = after

    def _state(self, values: dict[str, Any]) -> Any:
        view = self._view
        state: Any = OrderedDict()
        state._metadata = getattr(view.raw, "_metadata", None)
        # torch misses the entries that a state_dict() leaves out, unless the module's own code sees to them.
        buffers = (name for name, (owner, key) in view.buffers.items() if key not in owner._non_persistent_buffers_set)
        implied = [name for name in (*view.parameters, *buffers) if not name.startswith(view.self_loading)]
        is_stock = type(view.module).load_state_dict is Module.load_state_dict
        for name in dict.fromkeys((*view.raw_names, *implied, *values)):
            value, own = view.entry(name)
            if name in view.buffers and name not in values:  # it may have been replaced
                value = view.buffers[name][0]._buffers[view.buffers[name][1]]
            value = own if is_partitioned(own) else value.local if name in view.parts else values.get(name, value)
            if (
                type(value) is Shard
                and own is not None
                and (is_stock or type(view.raw.get(view.raw_names.get(name))) is not Shard)
            ):
                value = value.local  # torch would not take a Shard
            if name.startswith(view.self_loading) and isinstance(value, torch.Tensor) and value is not values.get(name):
                value = value.detach().clone()  # its code may clear the live one first
            if name not in self.withheld and (value is not None or name in view.raw_names):
                state[view.raw_names.get(name) or view.raw_name(name)] = value
        return state

    def _follow(self, successors: dict[int, Any]) -> None:
        """Have every optimizer, tracked or not, drive the parameters that have taken the place of its own."""
        if not successors:
            return
        if self._view.wrappers:
            self._warnings.append(
                f"{self._path} has replaced its parameters as it loaded, and DDP syncs only the old ones. Restore "
                "the module before wrapping it."
            )
        for optimizer in (*self._optimizers, *(each for each in gc.get_objects() if issubclass(type(each), Optimizer))):
            if "param_groups" in vars(optimizer):  # a wrapper has none of its own
                replace_parameters(optimizer, successors)
