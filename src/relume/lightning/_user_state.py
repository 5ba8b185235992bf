"""The state of the program's own objects, gathered and handed back through Lightning's public hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import lightning
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy
from torchmetrics import Metric

from relume._engine.events import warn
from relume._state.handlers.torch.views import ModuleTree
from relume.lightning._internals import set_update_count
from relume.lightning._load_hooks import LoadHooks, state_owners

_OLD_SCALERS = ("MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "native_amp_scaling_state")
"""Where earlier releases of Lightning kept the loss scale."""


def gather(trainer: Any) -> dict[str, Any]:
    """The state of the callbacks, hooks, datamodule and precision plugin."""
    return {
        "checkpoint": _hooked_checkpoint(trainer),
        "datamodule": {} if trainer.datamodule is None else trainer.datamodule.state_dict(),
        "precision": trainer.precision_plugin.state_dict(),
    }


def settings(trainer: Any) -> dict[str, Any]:
    """The part of that in which a script's choices lie, such as a patience."""
    return {"checkpoint": {"callbacks": _callback_states(trainer)}}


def _callback_states(trainer: Any) -> dict[str, Any]:
    return {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())}


def as_checkpoint(trainer: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """What `gather` gave, under the keys that it would have in a .ckpt file."""
    owners = {"datamodule": trainer.datamodule, "precision": trainer.precision_plugin}
    states = {
        type(owner).__qualname__: state[name] for name, owner in owners.items() if state[name] and owner is not None
    }
    return {"hyper_parameters": dict(trainer.lightning_module.hparams), **states, **state["checkpoint"]}


def restore(trainer: Any, checkpoint: dict[str, Any], hooks: LoadHooks) -> None:
    """Hand a checkpoint to the program's objects, in Lightning's order."""
    module, datamodule, precision = trainer.lightning_module, trainer.datamodule, trainer.precision_plugin
    hooks.run(checkpoint)
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, module, checkpoint)
    saved = checkpoint.get("callbacks") or {}
    # Before version 1.5, a callback's state went by its class.
    keys = [each.state_key if each.state_key in saved else type(each).__qualname__ for each in trainer.callbacks]
    for callback, key in zip(trainer.callbacks, keys, strict=True):
        if saved.get(key):
            callback.load_state_dict(_with_best_files(trainer, callback, saved[key]))
    if gone := sorted(map(str, saved.keys() - {*keys})):
        warn(
            f"The Trainer no longer has the saved callbacks {gone}. Their state is dropped; to keep it, give the "
            "Trainer those callbacks again."
        )
    if scaling := next(filter(None, map(checkpoint.get, (type(precision).__qualname__, *_OLD_SCALERS))), None):
        precision.load_state_dict(scaling)
    hooks.finish(checkpoint)


def _with_best_files(trainer: Any, callback: Any, state: dict[str, Any]) -> dict[str, Any]:
    """ModelCheckpoint forgets its best in a new folder, and the default logger gives it one at every launch."""
    if not isinstance(callback, ModelCheckpoint) or not (before := state.get("dirpath")):
        return state
    is_there = trainer.is_global_zero and before != callback.dirpath and get_filesystem(before).exists(before)
    return state | {"dirpath": callback.dirpath} if trainer.strategy.broadcast(is_there) else state


def restore_format_1(module: Any, state: Mapping[str, Any]) -> None:
    """That format has the module's flags and metrics here. Later ones have them with the module."""
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(state["switches"]["requires_grad"].get(name, parameter.requires_grad))
    for name, each in module.named_modules():
        each.training = state["switches"]["training"].get(name, each.training)
        if isinstance(each, Metric) and name in state["metrics"]:
            count, values = state["metrics"][name]
            set_update_count(each, count)
            for key in values.keys() & each.metric_state.keys():
                setattr(each, key, move_data_to_device(values[key], each.device))


def _local_state(trainer: Any) -> Any:
    """The module's `state_dict`. Under FSDP1 that would gather the whole model, so it has only this rank's parts."""
    if not isinstance(trainer.strategy, FSDPStrategy):
        return trainer.lightning_module.state_dict()
    tree = ModuleTree(trainer.strategy.model)
    with tree.unflattened():
        return {tree.our_name(name): each for name, each in tree.module.state_dict().items()}


def _standard_entries(trainer: Any) -> dict[str, Any]:
    """Entries that hooks expect in a checkpoint, and that are saved elsewhere or not at all."""
    module = trainer.lightning_module
    return {
        "state_dict": _local_state(trainer),
        **{name: [each.state_dict() for each in owners] for name, owners in state_owners(trainer).items()},
        "hyper_parameters": dict(module.hparams),
    }


def _hooked_checkpoint(trainer: Any) -> dict[str, Any]:
    """The callbacks' states, and whatever the `on_save_checkpoint` hooks add."""
    module, standard = trainer.lightning_module, _standard_entries(trainer)
    weights = dict(standard["state_dict"])
    checkpoint: dict[str, Any] = standard | {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": lightning.__version__,
        "callbacks": _callback_states(trainer),
    }
    for callback in trainer.callbacks:
        callback.on_save_checkpoint(trainer, module, checkpoint)
    module.on_save_checkpoint(checkpoint)
    is_changed = any(weights.get(name) is not value for name, value in checkpoint.get("state_dict", {}).items())
    if is_changed and not isinstance(trainer.strategy, FSDPStrategy):  # under which no load hook gets them
        del standard["state_dict"]  # a hook keeps weights of its own there, as WeightAveraging does
    return {name: value for name, value in checkpoint.items() if name not in standard}
