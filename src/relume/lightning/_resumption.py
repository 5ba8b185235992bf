"""The start of a `fit`: the Trainer is put where a checkpoint of Relume's, or an imported one, had it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.migration.utils import migrate_checkpoint

from relume._engine.events import warn
from relume._frameworks.checkpointer import Gather, TrainerCheckpointer
from relume.errors import CheckpointWarning, MismatchError
from relume.lightning import _user_state
from relume.lightning._data import TrainingData
from relume.lightning._internals import Internals
from relume.lightning._load_hooks import LoadHooks
from relume.lightning._stoppers import Stoppers

_BATCHES = "epoch_loop.batch_progress"


class Resumption:
    """One restore of a Trainer: its objects first, then the load hooks, the counters and the data."""

    def __init__(
        self, trainer: Any, internals: Internals, data: TrainingData, stoppers: Stoppers, run: TrainerCheckpointer
    ) -> None:
        self._trainer, self._internals, self._data, self._run = trainer, internals, data, run
        self._hooks, self._stoppers = LoadHooks(trainer), stoppers
        self.is_mid_epoch = False
        """Whether the run goes on inside an epoch."""
        self.losses: list[Any] = []
        """Those of the batches so far, if it goes on inside a step."""

    def resume(self, objects: Mapping[str, Any], gather: Gather) -> bool:
        """Returns whether there is a restored run, and it has no batch left to train."""
        trainer = self._trainer
        resume = partial(self._run.resume, objects, gather, self._data.gather, partial(_user_state.settings, trainer))
        try:
            state, data = resume()
        except MismatchError as misfit:
            if not self._hooks.may_mend or self._run.has_surgery:
                raise
            return self._resume_through_hooks(resume, misfit)
        return state is not None and self._restore(state, data)

    def _resume_through_hooks(self, resume: Callable[..., Any], misfit: MismatchError) -> bool:
        """Let the hooks make the saved module and optimizers fit, as they might in Lightning's own resume."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "skip= drops", CheckpointWarning)
                state, data = resume(skip=["model", "optimizers"])
            saved: Any = self._run.checkpointer.restored
            self._hooks.take_unloaded(saved["model"], saved["optimizers"])
        except MismatchError:
            raise misfit from None
        try:
            is_finished = self._restore(state, data)
        except MismatchError as error:
            raise MismatchError(f"{error}\nWithout the hooks, {misfit}") from error
        warn(
            "The checkpoint did not fit the module and its optimizers, so they were loaded as Lightning loads them: "
            "through on_load_checkpoint and strict_loading, and with optimizer state by position. The saved rates "
            "hold. Running torchmetrics, unsaved buffers and flipped flags start over."
        )
        return is_finished

    def _is_out_of_time(self) -> bool:
        left_s = (each.time_remaining() for each in self._trainer.callbacks if isinstance(each, Timer))
        return any(each is not None and each <= 0 for each in left_s)

    def _restore(self, state: Mapping[str, Any], data: Mapping[str, Any] | None) -> bool:
        """Returns whether the restored run has no batch left to train."""
        trainer, internals = self._trainer, self._internals
        if "imported" in state:
            counters, data = self._restore_imported(state["imported"])
        else:
            counters, is_unmoved = self._restore_own(state)
            data = data if is_unmoved else None
        self._stoppers.reasons = dict(state.get("stop_reasons", {}))
        # A stop by max_time is judged anew, so that raising it lets the run go on.
        is_stopped = (state.get("has_stopped_early", False) and self._stoppers.stay_stopped()) or self._is_out_of_time()
        trainer.should_stop = trainer.strategy.broadcast(is_stopped)
        current = internals.batches.current
        batches = self._data.restore(data, counters, current.completed if self.is_mid_epoch else 0)
        if self.is_mid_epoch:
            current.ready = current.started = current.processed = current.completed = batches
        return bool(trainer.fit_loop.done)

    def _run_hooks(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Returns the fit loop's counters as the hooks leave them: with none, those of a first run."""
        first = self._internals.counters()["fit_loop"]
        self._internals.restore_counters(checkpoint.get("loops") or {"fit_loop": first})
        _user_state.restore(self._trainer, checkpoint, self._hooks)
        fit_loop: dict[str, Any] = first | (checkpoint.get("loops") or {}).get("fit_loop", {})
        return fit_loop

    def _restore_own(self, state: Mapping[str, Any]) -> tuple[Mapping[str, Any], bool]:
        """Returns the counters, and whether they still have the saved position in the data."""
        trainer, internals, counters = self._trainer, self._internals, state["counters"]
        loops = {"loops": {"fit_loop": copy.deepcopy(counters["fit_loop"])}}
        fit_loop = self._run_hooks(_user_state.as_checkpoint(trainer, state) | loops)
        position = trainer.current_epoch, internals.batches.current.completed
        internals.restore_counters({"fit_loop": fit_loop})
        if "switches" in state:
            _user_state.restore_format_1(trainer.lightning_module, state)
        if position != (trainer.current_epoch, internals.batches.current.completed):
            return {"loaded_in_epoch": trainer.current_epoch}, False
        self.is_mid_epoch, self.losses = state["is_mid_epoch"], list(state.get("losses", ()))
        internals.restore_logged(state["logged"])
        return counters, True

    def _restore_imported(self, imported: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
        """Returns the counters, and the state that the data would have there."""
        trainer, internals = self._trainer, self._internals
        fit_loop = self._run_hooks(_migrated(imported))
        fit_loop, was_unfinished = _locate(fit_loop, internals.epoch_length, trainer.accumulate_grad_batches)
        epoch, batches = (fit_loop[name]["current"]["completed"] for name in ("epoch_progress", _BATCHES))
        every = trainer.reload_dataloaders_every_n_epochs
        counters = {"fit_loop": fit_loop, "loaded_in_epoch": epoch // every * every if every else 0}
        internals.restore_counters(counters)
        self.is_mid_epoch = batches > 0
        data = self._data.state_after(counters, batches) if batches else None
        has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if trainer.is_global_zero and batches:
            order = " The file has no order of samples, so some may come twice in this epoch, and others not at all."
            warn(
                f"The imported checkpoint goes on after batch {batches} of epoch {epoch}, whose logged averages and "
                f"metrics cover only the rest.{'' if self._data.is_in_fixed_order else order}"
            )
        elif trainer.is_global_zero and was_unfinished and has_plateau:
            warn(
                f"The imported checkpoint was written before epoch {epoch - 1} had ended, and has no metrics. "
                "As in Lightning's own resume, the scheduler that waits for a plateau misses that epoch."
            )
        return counters, data


def _migrated(imported: Mapping[str, Any]) -> dict[str, Any]:
    """What `relume import` has kept of the file, in the form of this release of Lightning."""
    checkpoint, _ = migrate_checkpoint({"pytorch-lightning_version": "0.0.0", **imported})
    if "loops" not in imported:  # before version 1.5, and Lightning would count batches and logs from 0 again
        loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
        loop[_BATCHES]["total"]["processed"] = loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    return {"callbacks": {}, **checkpoint}


def _locate(saved: dict[str, Any], epoch_length: Callable[[], float], accumulation: int) -> tuple[dict[str, Any], bool]:
    """The counters between two batches at which a .ckpt file goes on, and whether the epoch before had yet to end.

    Lightning saves inside its hooks, so the fit loop's `saved` counters stand within a batch or an epoch's end.
    """
    loop = copy.deepcopy(saved)
    epochs, progress = loop["epoch_progress"]["current"], loop[_BATCHES]
    epoch, batches, total = epochs["completed"], progress["current"]["processed"], progress["total"]["processed"]
    is_open = epochs["started"] > epoch
    if not is_open and (epochs["ready"] > epoch or not epoch):  # the count is still that of the epoch before
        batches = 0
    elif batches and not is_open:  # max_steps may have cut it short, and then it is taken up again
        epoch -= 1
    is_last = progress["is_last_batch"] and batches == progress["current"]["ready"]
    is_over = batches > 0 and (is_last or batches >= epoch_length())
    # The gradients of the batches since the last step are in no file.
    lost = 0 if is_over else batches % accumulation
    if is_open and batches and not lost and epochs["processed"] == epoch and batches == progress["current"]["ready"]:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1  # loggers' count, which goes up after the hooks
    epoch, batches = (epoch + 1, 0) if is_over else (epoch, batches - lost)
    for tracker in loop["epoch_progress"].values():
        tracker.update(ready=epoch + bool(batches), started=epoch + bool(batches), processed=epoch, completed=epoch)
    progress["is_last_batch"] = False
    progress["current"], progress["total"] = (
        dict.fromkeys(progress["current"], each) for each in (batches, total - lost)
    )
    return loop, is_over and is_open
