"""The start of a `fit`: the Trainer is put where a checkpoint of Relume's, or an imported one, had it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping, Timer

from relume._frameworks.checkpointer import Gather, TrainerCheckpointer
from relume.errors import CheckpointWarning, MismatchError
from relume.lightning import _imported, _user_state
from relume.lightning._data import TrainingData
from relume.lightning._internals import Internals
from relume.lightning._load_hooks import LoadHooks


class Resumption:
    """One restore of a Trainer."""

    def __init__(self, trainer: Any, internals: Internals, data: TrainingData, run: TrainerCheckpointer) -> None:
        self._trainer, self._internals, self._data, self._run = trainer, internals, data, run
        self._hooks = LoadHooks(trainer)
        self.is_mid_epoch = False
        """Whether the run goes on inside an epoch."""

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
        warnings.warn(
            "The checkpoint did not fit the module and its optimizers, so they were loaded as Lightning loads them: "
            "through on_load_checkpoint and strict_loading, and with optimizer state by position. The saved rates "
            "hold. Running torchmetrics, unsaved buffers and flipped flags start over.",
            CheckpointWarning,
            stacklevel=2,
        )
        return is_finished

    def _stays_stopped(self) -> bool:
        """For a run that has stopped early: whether that holds. More patience lets it go on."""
        stoppers = [each for each in self._trainer.callbacks if isinstance(each, EarlyStopping)]
        patient = [
            each
            for each in stoppers
            if each.stopping_reason.name == "PATIENCE_EXHAUSTED" and each.wait_count < each.patience
        ]
        for each in patient:
            each.stopping_reason, each.stopping_reason_message = type(each.stopping_reason).NOT_STOPPED, None
            each.stopped_epoch = 0
        return not patient or any(each.stopping_reason.name != "NOT_STOPPED" for each in stoppers)

    def _is_out_of_time(self) -> bool:
        left_s = (each.time_remaining() for each in self._trainer.callbacks if isinstance(each, Timer))
        return any(each is not None and each <= 0 for each in left_s)

    def _restore(self, state: Mapping[str, Any], data: Mapping[str, Any] | None) -> bool:
        """Returns whether the restored run has no batch left to train."""
        trainer, internals = self._trainer, self._internals
        if "imported" in state:
            counters, data = self._restore_imported(state["imported"])
        else:
            counters, is_in_place = self._restore_own(state)
            data = data if is_in_place else None
        # A stop by max_time is judged anew, so that raising it lets the run go on.
        is_stopped = (state.get("has_stopped_early", False) and self._stays_stopped()) or self._is_out_of_time()
        trainer.should_stop = trainer.strategy.broadcast(is_stopped)
        batches = self._data.restore(data, counters, internals.epoch_batches if self.is_mid_epoch else 0)
        if self.is_mid_epoch:
            internals.set_epoch_batches(batches)
        return internals.is_finished

    def _run_hooks(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Returns the fit loop's counters as the hooks leave them: with none, those of a first run."""
        first = self._internals.counters()["fit_loop"]
        self._internals.restore_counters(checkpoint.get("loops") or {"fit_loop": first})
        _user_state.restore(self._trainer, checkpoint, self._hooks)
        fit_loop: dict[str, Any] = first | (checkpoint.get("loops") or {}).get("fit_loop", {})
        return fit_loop

    def _restore_own(self, state: Mapping[str, Any]) -> tuple[Mapping[str, Any], bool]:
        """Returns the counters, and whether they still have the saved place in the data."""
        trainer, internals, counters = self._trainer, self._internals, state["counters"]
        loops = {"loops": {"fit_loop": copy.deepcopy(counters["fit_loop"])}}
        fit_loop = self._run_hooks(_user_state.as_checkpoint(trainer, state) | loops)
        place = trainer.current_epoch, internals.epoch_batches
        internals.restore_counters({"fit_loop": fit_loop})
        if "switches" in state:
            _user_state.restore_format_1(trainer.lightning_module, state)
        if place != (trainer.current_epoch, internals.epoch_batches):
            return {"loaded_in_epoch": trainer.current_epoch}, False
        self.is_mid_epoch = state["is_mid_epoch"]
        internals.restore_logged(state["logged"])
        return counters, True

    def _restore_imported(self, imported: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
        """Returns the counters, and the state that the data would have there."""
        trainer, internals = self._trainer, self._internals
        fit_loop = self._run_hooks(_imported.migrated(imported))
        place = _imported.locate(fit_loop, internals.epoch_length, trainer.accumulate_grad_batches)
        every = trainer.reload_dataloaders_every_n_epochs
        counters = {"fit_loop": place.fit_loop, "loaded_in_epoch": place.epoch // every * every if every else 0}
        internals.restore_counters(counters)
        self.is_mid_epoch = place.batches > 0
        data = self._data.state_after(counters, place.batches) if place.batches else None
        has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if trainer.is_global_zero and (doubt := place.doubt(self._data.is_in_fixed_order, has_plateau)):
            warnings.warn(doubt, CheckpointWarning, stacklevel=2)
        return counters, data
