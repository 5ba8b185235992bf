"""`attach`, and what it refuses."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import Trainer

from relume._frameworks.checkpointer import TrainerCheckpointer, check_options
from relume._frameworks.patches import Original, StandIn
from relume.errors import _OptionError
from relume.transformers import _trl
from relume.transformers._internals import Internals
from relume.transformers._training import OWN_NAMES, Training

_DISTRIBUTIONS = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")
_REFUSED_ARGUMENTS = {
    "auto_find_batch_size": "would restart training inside one job. Set the batch size",
    "enable_jit_checkpoint": "would answer SIGTERM as well as Relume. Turn it off",
    "ignore_data_skip": "would repeat data, and Relume goes to the next batch without it. Turn it off",
    "save_only_model": "leaves nothing to resume from. Turn it off; export=True writes folders of the weights alone",
}


def attach(
    trainer: Trainer,
    directory: str | os.PathLike[str] | None = None,
    *,
    resume: Mapping[str, Any] | None = None,
    track: Mapping[str, Any] | None = None,
    export: bool = False,
    **options: Any,
) -> None:
    """Have `trainer.train()` save through a `Checkpointer`, and resume when the script is run again.

        relume.transformers.attach(trainer, every="10min")
        trainer.train()

    Args:
        trainer: A `Trainer`, or an instance of any subclass.
        directory: The run's folder. None: "checkpoints" in `output_dir`.
        resume: Arguments for `Checkpointer.resume`, such as `{"init_from": "runs/base"}`.
        track: Further objects to save and restore, by name, such as `{"ema": ema}`.
        export: Also write Trainer's `checkpoint-N` folders, with the weights alone, for `from_pretrained`.
        options: Those of `Checkpointer`. `every`, `keep` and `best` default to what `save_steps`,
            `save_total_limit` and `metric_for_best_model` say.
    """
    if not isinstance(trainer, Trainer):
        raise _OptionError(f"attach takes a transformers.Trainer, not a {type(trainer).__name__}.")
    if "train" in vars(trainer):
        raise _OptionError("This Trainer's train() has been replaced already. Call attach once for each Trainer.")
    check_options(options, resume, track, OWN_NAMES)
    tracked = dict(track or {})
    _check_supported(trainer, export)
    internals = Internals(trainer)

    def train_and_save(
        train: Original, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **named: Any
    ) -> Any:
        if trial is not None:
            raise _OptionError(
                "Relume does not support hyperparameter_search, whose trials would share one folder. Search with a "
                "Trainer that is not attached."
            )
        if resume_from_checkpoint not in (None, False, True):
            raise _OptionError(
                f"Relume resumes by itself, and can't read resume_from_checkpoint={resume_from_checkpoint!r}. To go on "
                'from it, convert it with `relume import`, and pass resume={"init_from": ...} to attach.'
            )
        folder = os.path.join(trainer.args.output_dir or ".", "checkpoints") if directory is None else directory
        resuming = {"required": bool(resume_from_checkpoint), **(resume or {})}
        with Training(trainer, internals, partial(TrainerCheckpointer, folder, options, resuming), tracked, export):
            return train(None, None, *others, **named) if others else train(**named)

    vars(trainer)["train"] = StandIn(train_and_save, trainer.train)


def _check_supported(trainer: Any, is_exporting: bool) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    splits = getattr(accelerator, "parallelism_config", None)
    strategies = {
        "parallelism_config": splits is not None and splits.total_size > splits.data_parallel_size,
        "a model that was loaded sharded": getattr(trainer, "is_distributed_loading_by_transformers", False),
        "SageMaker": args.parallel_mode.name.startswith("SAGEMAKER"),
        accelerator.distributed_type.name: accelerator.distributed_type.name not in _DISTRIBUTIONS,
    }
    for name, is_used in strategies.items():
        if is_used:
            raise _OptionError(f"Relume does not support Trainer with {name}. Use DDP, FSDP or DeepSpeed's ZeRO.")
    for name, why in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, False):
            raise _OptionError(f"Relume does not support {name}=True, which {why}.")
    _trl.check(trainer)
    if is_exporting:
        _check_exportable(trainer)
    elif args.push_to_hub and args.hub_strategy != "end":
        raise _OptionError('push_to_hub sends checkpoint-N folders. Pass export=True, or set hub_strategy="end".')
    if accelerator.split_batches:
        raise _OptionError("Relume does not support split_batches=True. Divide the batch size by the number of ranks.")
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        raise _OptionError('Relume does not support train_sampling_strategy="batch_rebalance". Use "group_by_length".')


def _check_exportable(trainer: Any) -> None:
    """Refuse the settings under which `save_model` writes no weights."""
    state = trainer.accelerator.state
    if trainer.is_fsdp_enabled and "FULL_STATE_DICT" not in str(state.fsdp_plugin.state_dict_type):
        raise _OptionError('With FSDP, export=True needs state_dict_type="FULL_STATE_DICT". Or use `relume export`.')
    zero = state.deepspeed_plugin.deepspeed_config.get("zero_optimization", {}) if trainer.is_deepspeed_enabled else {}
    if zero.get("stage") == 3 and not zero.get("stage3_gather_16bit_weights_on_model_save"):
        raise _OptionError(
            "With ZeRO 3, export=True needs stage3_gather_16bit_weights_on_model_save. Or use `relume export`."
        )
