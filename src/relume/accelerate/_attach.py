"""`attach`, and what it refuses."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

import accelerate

from relume._frameworks.checkpointer import check_options
from relume._frameworks.patches import missing_names, unsupported_version
from relume.accelerate._checkpointer import TESTED, AcceleratorCheckpointer
from relume.checkpointer import Checkpointer, _adopt
from relume.errors import _OptionError

_PRIVATE = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects", "step", "scaler")


def attach(
    accelerator: accelerate.Accelerator,
    directory: str | os.PathLike[str],
    *,
    resume: Mapping[str, Any] | None = None,
    track: Mapping[str, Any] | None = None,
    **options: Any,
) -> Checkpointer:
    """A `Checkpointer` that tracks all that `accelerator` has prepared or registered by the time of `resume()`.

        ckpt = relume.accelerate.attach(accelerator, "runs/demo", every=500, track={"ema": ema})
        step = ckpt.resume()

    The objects are named `model`, `optimizer`, `scheduler`, `scaler`, `data` and `custom_0`, and further ones of a kind
    `model_1` and so on. A prepared loader gets the attribute `epoch`, at which the script's loop should begin.

    Args:
        accelerator: An `Accelerator`.
        directory: The run's folder.
        resume: Arguments for `Checkpointer.resume`, such as `{"init_from": "runs/base"}`.
        track: Further objects to save and restore, by name, such as `{"ema": ema}`.
        options: Those of `Checkpointer`.
    """
    if not isinstance(accelerator, accelerate.Accelerator):
        raise _OptionError(f"attach takes an accelerate.Accelerator, not a {type(accelerator).__name__}.")
    if missing := missing_names(accelerator, _PRIVATE, {}):
        raise unsupported_version("accelerate", accelerate.__version__, TESTED, missing)
    _adopt(sys._getframe(1))
    check_options(options, resume, track, ())
    splits, kind = getattr(accelerator, "parallelism_config", None), accelerator.distributed_type.name
    is_split = splits is not None and splits.total_size > splits.data_parallel_size
    if is_split or kind in ("XLA", "MEGATRON_LM"):
        what = "tensor, context or sequence parallelism" if is_split else kind
        raise _OptionError(f"Relume does not support Accelerate with {what}. Use DDP, FSDP or DeepSpeed's ZeRO.")
    return AcceleratorCheckpointer(accelerator, directory, resume or {}, track or {}, options)
