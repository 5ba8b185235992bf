"""One `Trainer.fit` under a Checkpointer: where it saves, and how it goes on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar

from relume._frameworks.checkpointer import TrainerCheckpointer, scalar
from relume._frameworks.patches import Original, Patches
from relume.errors import _OptionError
from relume.lightning import _user_state
from relume.lightning._data import TrainingData
from relume.lightning._internals import Internals
from relume.lightning._resumption import Resumption
from relume.lightning._stoppers import Stoppers

OWN_NAMES = ("model", "optimizers", "schedulers", "trainer", "data")
"""What a `Fit` tracks by itself."""


class Fit(Patches):
    """The patches of one `fit`. It saves between two batches, or after all that ends an epoch: not on its last one."""

    _run: TrainerCheckpointer

    def __init__(
        self, trainer: Any, open_checkpointer: Callable[[], TrainerCheckpointer], further: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.has_validated = False
        self._trainer, self._open, self._further = trainer, open_checkpointer, further
        self._internals = internals = Internals(trainer)
        self._data = TrainingData(trainer, internals, self)
        self._stoppers = Stoppers(trainer, self)
        self._is_mid_epoch = False
        """Whether the last step boundary lay inside an epoch."""
        self._is_reentering = False
        """Whether the start of an epoch is to be left out, since the first run has made it."""
        self._has_stopped_mid_epoch = False
        self._last_step: tuple[int, dict[str, Any]] | None = None
        self._losses: list[Any] = []
        self._logged: dict[str, Any] = {}
        """These two are of the step under way, for the history."""
        internals.wrap(
            self,
            load_training=self._data.load_training,
            load_validation=self._data.load_validation,
            run=self._run_loop,
            start=self._start,
            start_epoch=self._start_epoch,
            reset_epoch=self._reset_epoch,
            end_batch=self._end_batch,
            end_epoch=self._end_epoch,
            end=self._end,
        )

    def _run_loop(self, run: Original) -> None:
        trainer = self._trainer
        if trainer.ckpt_path is not None:
            raise _OptionError(
                f"CheckpointCallback resumes by itself, so fit() takes no ckpt_path (it got {trainer.ckpt_path}). To "
                'go on from that file, convert it with `relume import`, and pass resume={"init_from": ...}.'
            )
        self._internals.release_signals()
        self._run = self._open()
        self._run.job.recorder.total = trainer.max_steps if trainer.max_steps > 0 else trainer.max_epochs
        with self._run.checkpointer:
            objects = {
                "model": trainer.strategy.model,  # with DDP's wrapper, whose bucket order is state too
                "optimizers": tuple(trainer.optimizers) or [],
                "schedulers": tuple(config.scheduler for config in trainer.lr_scheduler_configs) or [],
                **self._further,
            }
            resumption = Resumption(trainer, self._internals, self._data, self._stoppers, self._run)
            is_finished = resumption.resume(objects, self._gather)
            self._is_reentering, self._losses = resumption.is_mid_epoch, resumption.losses
            self._internals.wrap(self, validate=self._validate, log=self._log_step, log_epoch=self._log_epoch)
            if self._run.guarded not in (None, "loss"):
                self.wrap(trainer.lightning_module, "log", self._log)
            if is_finished:
                self._run.job.say_finished(trainer.global_step)
                self._has_stopped_mid_epoch = self._is_reentering
                self._internals.run_closing_hooks(self._is_reentering)
            else:
                run()

    def _log(self, log: Original, name: str, value: Any, *others: Any, **named: Any) -> None:
        log(name, value, *others, **named)
        if name == self._run.guarded:
            # A torchmetrics Metric keeps the last batch's value.
            self._run.observe(getattr(value, "_forward_cache", value))

    def _log_step(self, update: Original, key: str, *others: Any, **named: Any) -> None:
        update(key, *others, **named)
        self._logged |= self._internals.logged_on_step(key)

    def _log_epoch(self, log: Original) -> None:
        self._logged |= self._internals.logged_on_epoch()
        log()

    def _validate(self, validate: Original) -> Any:
        results = self._run.unwatched(validate)
        for each in results or ():
            self._logged |= each
        return results

    def take_outputs(self, outputs: Any) -> None:
        """What `training_step` has returned."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if self._run.guarded == "loss" and loss is not None:
            self._run.observe(loss)
        if (share := scalar(loss)) is not None:
            self._losses.append(share * self._trainer.accumulate_grad_batches)  # which Lightning has divided it by

    def _take_row(self) -> dict[str, Any]:
        """The history's row for the step that has just ended."""
        losses, logged, self._losses, self._logged = self._losses, self._logged, [], {}
        row = {name: each for name, value in logged.items() if (each := scalar(value)) is not None}
        return row | ({"loss": sum(losses) / len(losses)} if losses else {})

    def _gather(self) -> dict[str, Any]:
        return {
            "counters": self._internals.counters(),
            "logged": self._internals.logged(),
            "is_mid_epoch": self._is_mid_epoch,
            "losses": self._losses,
            # Only such a stop is for good. Other callbacks stop a job that is meant to be run again.
            "has_stopped_early": bool(self._trainer.should_stop) and self._stoppers.have_stopped(),
            "stop_reasons": self._stoppers.reasons,
            **_user_state.gather(self._trainer),
        }

    def _start(self, start: Original) -> None:
        with self._run.repeating_hooks(self._further):
            start()
        self._run.rewind_generators()

    def _start_epoch(self, start_epoch: Original) -> None:
        trainer = self._trainer
        if self._is_reentering:
            for callback in trainer.callbacks:
                if isinstance(callback, (ProgressBar, GradientAccumulationScheduler)):  # these keep no state
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)
            self._internals.restart_fetching()
        else:
            self._run.unwatched(start_epoch)
            if trainer.current_epoch:  # the first epoch began when its loader was made
                self._data.begin()
        self._run.watch(self._data.loaders, getattr(trainer.precision_plugin, "scaler", None))

    def _reset_epoch(self, reset: Original) -> None:
        if not self._is_reentering:
            reset()
        self._is_reentering = False

    def _end_batch(self, end_batch: Original, data_fetcher: Any) -> None:
        end_batch(data_fetcher)
        internals = self._internals
        if internals.is_last_batch():
            return
        # Lightning closes an epoch that max_steps cuts short. Saved before that, it can be taken up again.
        self._has_stopped_mid_epoch = bool(self._trainer.fit_loop.epoch_loop.done)
        if self._has_stopped_mid_epoch or not internals.is_accumulating():
            self._step(is_mid_epoch=True, must_save=self._has_stopped_mid_epoch)

    def _end_epoch(self, end_epoch: Original) -> None:
        self._run.unwatched(end_epoch)
        if not self._has_stopped_mid_epoch:
            self._step(is_mid_epoch=False)

    def _step(self, *, is_mid_epoch: bool, must_save: bool = False) -> None:
        trainer = self._trainer
        # By hand, a batch may step any number of optimizers, and global_step counts each.
        is_automatic = trainer.lightning_module.automatic_optimization
        step = trainer.global_step if is_automatic else self._internals.batches.total.ready
        metrics = {}
        if self.has_validated or not is_mid_epoch:  # reading them at every step would stall the device
            found = self._internals.metrics.items()
            metrics = {name: value for name, value in found if hasattr(value, "numel") and value.numel() == 1}
        self._is_mid_epoch, self.has_validated, self._last_step = is_mid_epoch, False, (step, metrics)
        self._data.batches = self._internals.batches.current.completed if is_mid_epoch else 0
        row = {} if is_mid_epoch and self._internals.is_accumulating() else self._take_row()
        self._run.step(step, metrics, row, must_save=must_save)

    def _end(self, end: Original) -> None:
        self._run.job.conclude()
        if self._last_step is not None:
            self._run.save(*self._last_step)
        self._run.checkpointer.wait()
        end()
