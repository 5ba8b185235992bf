"""The state of the program's own objects, gathered and handed back through Lightning's public hooks."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.fabric.utilities import move_data_to_device
from torchmetrics import Metric

from relume.errors import CheckpointWarning
from relume.lightning._internals import set_update_count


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


def restore(trainer: Any, state: Mapping[str, Any]) -> None:
    """Hand back what `gather` gave."""
    module = trainer.lightning_module
    checkpoint = _standard_entries(trainer) | state["checkpoint"]
    module.on_load_checkpoint(checkpoint)
    if state["datamodule"] and trainer.datamodule is not None:
        trainer.datamodule.load_state_dict(state["datamodule"])
    saved = checkpoint["callbacks"]
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, module, checkpoint)
    for callback in trainer.callbacks:
        if callback.state_key in saved:
            callback.load_state_dict(saved[callback.state_key])
    if gone := saved.keys() - {callback.state_key for callback in trainer.callbacks}:
        warnings.warn(f"The Trainer no longer has the saved callbacks {sorted(gone)}.", CheckpointWarning, stacklevel=2)
    if state["precision"]:
        trainer.precision_plugin.load_state_dict(state["precision"])
    if "switches" in state:
        _restore_format_1(module, state)


def _restore_format_1(module: Any, state: Mapping[str, Any]) -> None:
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


def _standard_entries(trainer: Any) -> dict[str, Any]:
    """Entries that hooks expect in a checkpoint, and that are saved elsewhere or not at all."""
    module = trainer.lightning_module
    return {
        "state_dict": module.state_dict(),
        # ZeroRedundancyOptimizer has no state_dict until it is consolidated.
        "optimizer_states": [getattr(each, "optim", each).state_dict() for each in trainer.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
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
    if any(weights.get(name) is not value for name, value in checkpoint.get("state_dict", {}).items()):
        del standard["state_dict"]  # a hook keeps weights of its own there, as WeightAveraging does
    return {name: value for name, value in checkpoint.items() if name not in standard}
