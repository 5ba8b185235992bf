"""The program's `on_load_checkpoint` hooks, whose edits count as they do in Lightning's own resume.

Lightning runs them before it loads anything, and Relume has restored the objects by then. So the hooks get the
restored state, and what they change in it is loaded afterwards.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from relume._state.handlers.torch.optimizers import settings_of
from relume._state.handlers.torch.steps import parameters_of, replace_parameters
from relume.errors import MismatchError


def state_owners(trainer: Any) -> dict[str, list[Any]]:
    """The optimizers and schedulers, under the keys that their states have in a .ckpt file."""
    return {
        # ZeroRedundancyOptimizer has no state_dict until it is consolidated.
        "optimizer_states": [getattr(each, "optim", each) for each in trainer.optimizers],
        "lr_schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
    }


class LoadHooks:
    """One run of the load hooks. It is made before the restore, since a hook may ask for what the script set up."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._owners = state_owners(trainer)
        self._has_own = is_overridden("on_load_checkpoint", self._module)
        self._has_any = self._has_own or any(
            is_overridden("on_load_checkpoint", each, Callback) for each in trainer.callbacks
        )
        self._is_flat = isinstance(trainer.strategy, FSDPStrategy)
        """Under FSDP1, Lightning too loads the weights and the optimizers before the hooks, and without them."""
        if self._is_flat:
            del self._owners["optimizer_states"]
        self._first_weights = _on_host(self._tensors()) if self._has_own and not self._is_flat else {}
        self._first_states = {
            name: [_copied(each.state_dict(), torch.clone) for each in owners]
            for name, owners in self._owners.items()
            if self._has_any
        }
        self._states: dict[str, list[Any]] = {}
        self._unloaded: dict[str, Any] = {}

    @property
    def may_mend(self) -> bool:
        """Whether Lightning might load a checkpoint that does not fit the module and its optimizers."""
        return not self._is_flat and (self._has_any or not self._module.strict_loading)

    def take_unloaded(self, weights: dict[str, Any], optimizers: list[dict[str, Any]]) -> None:
        """Have the hooks work on this saved state, which the restore has left out since it did not fit."""
        names = [name for each in optimizers for group in each["param_groups"] for name in group["params"]]
        live = {id(each): f"model/{name}" for name, each in self._module.named_parameters()}
        present = [live.get(id(each)) for optimizer in self._trainer.optimizers for each in parameters_of(optimizer)]
        for saved, here in zip(names, present, strict=False) if len(names) == len(present) else ():
            if saved != here and saved in live.values():
                raise MismatchError(f"an optimizer has {here} where it had {saved}")
        self._unloaded = {"state_dict": weights, "optimizer_states": [*map(_numbered, optimizers)]}

    def run(self, checkpoint: dict[str, Any]) -> None:
        """Add the state of the module, optimizers and schedulers to `checkpoint`, and run the module's hook."""
        self._states = {name: [each.state_dict() for each in owners] for name, owners in self._owners.items()}
        checkpoint |= _copied(self._states)
        checkpoint |= {name: each for name, each in self._unloaded.items() if name != "state_dict"}
        parameters = dict(self._module.named_parameters())
        if self._is_flat:
            self._module.on_load_checkpoint(checkpoint)
        elif self._unloaded:
            checkpoint.setdefault("state_dict", self._unloaded["state_dict"])
            self._module.on_load_checkpoint(checkpoint)
            self._load_weights(checkpoint["state_dict"])
        elif "state_dict" in checkpoint:
            self._run_on_other_weights(checkpoint)
        else:
            self._run_on_own_weights(checkpoint)
        self._follow(parameters)

    def _tensors(self) -> dict[str, Any]:
        module = self._module
        return dict(
            chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
        )

    def _run_on_own_weights(self, checkpoint: dict[str, Any]) -> None:
        """Meanwhile the module has its first weights: a hook may put those in, or delete a key to keep them."""
        tensors, state = self._tensors(), self._module.state_dict()
        is_alike = {
            name: (first.shape, first.dtype) == (tensors[name].shape, tensors[name].dtype)
            for name, first in self._first_weights.items()
            if name in state and name in tensors and _is_same_memory(state[name], tensors[name])
        }
        restored = _on_host({name: tensors[name] for name in is_alike})
        state.update(restored)
        _fill(tensors, {name: self._first_weights[name] for name in is_alike if is_alike[name]})
        checkpoint["state_dict"] = copy.copy(state)
        self._module.on_load_checkpoint(checkpoint)
        if _is_same(checkpoint["state_dict"], state) and _is_same(self._tensors(), tensors):
            _fill(tensors, restored)  # which runs no loading code for a second time
        else:
            self._load_weights(checkpoint["state_dict"])

    def _run_on_other_weights(self, checkpoint: dict[str, Any]) -> None:
        """A save hook has put in weights of its own. Undoing that must not replace the module's exact ones."""
        saved = dict(checkpoint["state_dict"])
        state = self._module.state_dict()
        own = [name for name, each in state.items() if self._has_own and _is_equal(each, saved.get(name))]
        self._module.on_load_checkpoint(checkpoint)
        edited = checkpoint["state_dict"]
        if changes := {
            name: edited[name] for name in own if name in edited and not _is_equal(edited[name], state[name])
        }:
            state.update(changes)
            self._load_weights(state)

    def _load_weights(self, state: Mapping[str, Any]) -> None:
        try:
            self._module.load_state_dict(state, strict=self._module.strict_loading)
        except RuntimeError as error:
            raise MismatchError(
                f"The state_dict that on_load_checkpoint leaves does not fit. Have the hook make it match the module. "
                f"torch says: {error}"
            ) from error

    def _follow(self, before: Mapping[str, Any]) -> None:
        """Lightning makes its optimizers after the hook, so they have the parameters that it has replaced."""
        now = dict(self._module.named_parameters())
        successors = {id(old): now[name] for name, old in before.items() if now.get(name, old) is not old}
        if not successors:
            return
        if self._trainer.strategy.model is not self._module:
            raise MismatchError("on_load_checkpoint replaces parameters that DDP already syncs. Do that in setup().")
        self._module.to(self._trainer.strategy.root_device)
        for optimizer in self._trainer.optimizers:
            replace_parameters(optimizer, successors)

    def finish(self, checkpoint: Mapping[str, Any]) -> None:
        """Load what any hook has changed of the optimizers and schedulers. One that it has dropped starts anew."""
        for name, states in self._states.items():
            edited = checkpoint.get(name, ())
            for at, restored in enumerate(states):
                state = edited[at] if at < len(edited) else self._first_states.get(name, states)[at]
                if not _is_same(state, restored):
                    self._load_state(name, at, state)

    def _load_state(self, name: str, at: int, state: Any) -> None:
        owner = self._owners[name][at]
        try:
            owner.load_state_dict(state)
        except ValueError as error:
            raise MismatchError(
                f"The {name} that on_load_checkpoint leaves do not fit: {error}. Have the hook make them match, or "
                "drop them to start anew."
            ) from error
        if name == "optimizer_states" and (outer := self._trainer.optimizers[at]) is not owner:
            for group, own in zip(outer.param_groups, owner.param_groups, strict=True):  # ZeRO hands these down
                group.update(settings_of(own))


def _numbered(optimizer: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state with torch's positions in place of names."""
    names = (name for group in optimizer["param_groups"] for name in group["params"])
    numbers = {name: at for at, name in enumerate(names)}
    groups = [group | {"params": [numbers[name] for name in group["params"]]} for group in optimizer["param_groups"]]
    state = {numbers[name]: each for name, each in optimizer["state"].items()}
    return optimizer | {"state": state, "param_groups": groups}


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta


def _is_same_memory(first: Any, second: Any) -> bool:
    return (
        _is_plain(first) and _is_plain(second) and first.data_ptr() == second.data_ptr() and first.shape == second.shape
    )


def _is_equal(first: Any, second: Any) -> bool:
    return _is_plain(first) and _is_plain(second) and first.dtype == second.dtype and first.cpu().equal(second.cpu())


def _on_host(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of those that are plain, with one for all names of a tied weight."""
    distinct = {id(each): each for each in tensors.values() if _is_plain(each)}
    copies = {key: each.detach().to("cpu", copy=True) for key, each in distinct.items()}
    return {name: copies[id(each)] for name, each in tensors.items() if id(each) in copies}


def _fill(tensors: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    with torch.no_grad():
        for name, each in values.items():
            if 0 not in tensors[name].stride():  # an expanded constant can't be written to
                tensors[name].copy_(each)


def _copied(value: Any, copy_tensor: Any = None) -> Any:
    """New containers around the same values."""
    if isinstance(value, dict):
        made = copy.copy(value)
        for key, each in value.items():
            made[key] = _copied(each, copy_tensor)
        return made
    if type(value) in (list, tuple):
        return type(value)(_copied(each, copy_tensor) for each in value)
    return copy_tensor(value) if copy_tensor and isinstance(value, torch.Tensor) else value


def _is_same(first: Any, second: Any) -> bool:
    """Whether two nests of containers hold the very same values."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_same(each, second[key]) for key, each in first.items())
    if type(first) in (list, tuple) and type(first) is type(second):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return first is second or (type(first) is type(second) and isinstance(first, (int, float, str)) and first == second)
