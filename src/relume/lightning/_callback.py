"""The callback, and what it refuses."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer, callbacks, strategies
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from relume._frameworks.checkpointer import TrainerCheckpointer, check_options
from relume._state.handlers.torch.workers import shield_all_loaders
from relume.errors import _OptionError
from relume.lightning._fit import OWN_NAMES, Fit
from relume.lightning._internals import is_tuning

_STRATEGIES = (
    strategies.SingleDeviceStrategy,
    strategies.DDPStrategy,
    strategies.FSDPStrategy,
    strategies.ModelParallelStrategy,
)
_OWN_ARGUMENTS = ("self", "directory", "resume", "track", "misspelt")
_REFUSED_CALLBACKS = {
    callbacks.StochasticWeightAveraging: "swaps schedulers during the run. Use WeightAveraging, which came "
    "with Lightning 2.6",
    callbacks.BaseFinetuning: "adds parameter groups during the run. Give the optimizer every parameter at the "
    "start, and switch requires_grad in a hook",
    callbacks.ModelPruning: "replaces parameters during the run. Prune between runs",
    callbacks.BatchSizeFinder: "would search again at each restart. Run Tuner.scale_batch_size once instead",
    callbacks.LearningRateFinder: "would search again at each restart. Run Tuner.lr_find once instead",
}


class CheckpointCallback(callbacks.Checkpoint):
    """A callback that saves `Trainer.fit` through a `Checkpointer`, and resumes it when the script is run again.

        trainer = lightning.Trainer(callbacks=[CheckpointCallback("runs/gpt", every="10min")])
        trainer.fit(model, loader)

    The options from `every` on are those of `Checkpointer`.

    Args:
        directory: The run's folder.
        resume: Arguments for `Checkpointer.resume`, such as `{"init_from": "runs/base"}`.
        track: Further objects to save and restore, by name, as for `Checkpointer.track`.
        best: "min:val_loss" or "max:accuracy", where the metric is one that the module logs.
    """

    __module__ = "relume.lightning"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        resume: Mapping[str, Any] | None = None,
        track: Mapping[str, Any] | None = None,
        every: int | str | timedelta | None = None,
        keep: int | None = 2,
        keep_every: int | None = None,
        best: str | None = None,
        redundancy: str = "auto",
        archive: str | os.PathLike[str] | None = None,
        archive_every: int | str | timedelta | None = None,
        archive_keep: int | str | None = "same",
        archive_deltas: bool = False,
        background: bool = True,
        overlap: bool = False,
        staging: str | int | None = None,
        device_staging: str | int | None = None,
        group: Any = None,
        timeout: str | float | timedelta = "10min",
        node: str | None = None,
        mtbf: str | float | timedelta = "24h",
        deadline: datetime | str | float | timedelta | None = None,
        stop_file: str | os.PathLike[str] | None = None,
        grace: str | float | timedelta = "2min",
        on_event: Callable[[dict[str, Any]], object] | None = None,
        watchdog: str | float | timedelta | None = None,
        guard: str | None = None,
        skip_spikes: bool = False,
        info: Mapping[str, Any] | None = None,
        **misspelt: NoReturn,
    ) -> None:
        options = {name: value for name, value in dict(locals()).items() if name not in _OWN_ARGUMENTS}
        check_options(options | misspelt, resume, track, OWN_NAMES)
        self._further = dict(track or {})
        self._open = partial(TrainerCheckpointer, directory, options, dict(resume or {}))
        self._fit: Fit | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer, Trainer):
            raise _OptionError(
                "CheckpointCallback needs the Trainer of `lightning`, not that of `pytorch_lightning`. Import the "
                "Trainer and the LightningModule from lightning.pytorch."
            )
        if stage != "fit" or getattr(trainer, "fast_dev_run", False) or is_tuning(trainer):
            return
        _check_supported(trainer, pl_module)
        # ckpt_path="best" asks the first checkpoint callback, which should be a ModelCheckpoint if there is one.
        vars(trainer)["callbacks"] = sorted(vars(trainer)["callbacks"], key=lambda each: each is self)
        self._fit = Fit(trainer, self._open, self._further)
        shield_all_loaders(self._fit)  # the sanity check starts workers before anything is tracked

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None:
            self._fit.take_outputs(outputs)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and not trainer.sanity_checking:
            self._fit.has_validated = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._detach()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def __getattr__(self, name: str) -> NoReturn:
        advice = ""
        if name == "best_model_path":  # trainer.test() asks, if it is given no model
            advice = (
                ', since it writes no .ckpt files. Call relume.open(directory, tag="best").load_into(model=model), '
                "and pass the model."
            )
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{advice}")

    def _detach(self) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.close()


def _check_supported(trainer: Trainer, module: LightningModule) -> None:
    kinds = type(trainer.strategy).__mro__
    if next(kind for kind in kinds if kind.__module__.startswith("lightning.")) not in _STRATEGIES:
        raise _OptionError(
            f"Relume does not support Lightning's strategy {kinds[0].__name__}. Use a single device, "
            'strategy="ddp", strategy="fsdp", or ModelParallelStrategy for FSDP2.'
        )
    present: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
    for callback in present:
        for kind, why in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise _OptionError(f"Relume can't resume the callback {type(callback).__name__}, which {why}.")
    if sum(isinstance(each, CheckpointCallback) for each in present) > 1:
        raise _OptionError("A Trainer takes one CheckpointCallback. For a second place, pass archive= to it.")
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        raise _OptionError("Relume can't resume training_step(dataloader_iter). Have it take a batch.")
