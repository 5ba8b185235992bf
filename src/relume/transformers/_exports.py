"""Trainer's `checkpoint-N` folders: who needs them, and when they can't be written."""

from __future__ import annotations

import inspect
import re
from typing import Any

from transformers import TrainerCallback

from relume._engine.events import warn
from relume.errors import _OptionError

_UPLOAD_SWITCH = re.compile(r"_?log_(model|artifacts|assets|checkpoints)")


def check_possible(trainer: Any) -> None:
    """Refuse the settings under which `save_model` writes no weights."""
    state = trainer.accelerator.state
    if trainer.is_fsdp_enabled and "FULL_STATE_DICT" not in str(state.fsdp_plugin.state_dict_type):
        raise _OptionError('With FSDP, export=True needs state_dict_type="FULL_STATE_DICT". Or use `relume export`.')
    zero = state.deepspeed_plugin.deepspeed_config.get("zero_optimization", {}) if trainer.is_deepspeed_enabled else {}
    if zero.get("stage") == 3 and not zero.get("stage3_gather_16bit_weights_on_model_save"):
        raise _OptionError(
            "With ZeRO 3, export=True needs stage3_gather_16bit_weights_on_model_save. Or use `relume export`."
        )


def _seems_to_need_one(callback: Any) -> bool:
    kind = type(callback)
    if kind.on_save is TrainerCallback.on_save:
        return False
    if kind.on_save.__module__.startswith("transformers."):  # the loggers upload only if they are told to
        switches = (each for name, each in vars(callback).items() if _UPLOAD_SWITCH.fullmatch(name))
        return any(str(getattr(each, "value", each)).lower() not in ("false", "none", "end") for each in switches)
    functions = (each for _, each in inspect.getmembers(kind, inspect.isfunction))
    codes = [each.__code__ for each in functions if not each.__module__.startswith("transformers.")]
    words = repr([(*each.co_names, *each.co_consts) for each in codes])
    return re.search(r"checkpoint-|output_dir|_checkpoint'|CHECKPOINT_DIR", words) is not None


def warn_of_callbacks(trainer: Any) -> None:
    """For a run that writes none."""
    if names := [type(each).__name__ for each in trainer.callback_handler.callbacks if _seems_to_need_one(each)]:
        warn(
            f"on_save of {', '.join(names)} seems to need Trainer's checkpoint-N folders, which are not written. "
            "To have them, call attach(trainer, export=True)."
        )
