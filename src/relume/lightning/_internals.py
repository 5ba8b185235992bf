"""Every use of Lightning's private parts. `Internals` checks that they are there before training starts.

No public hook runs between two batches or two epochs, once validation and the schedulers have had their
turn. Only there is the state whole. Lightning's own restart logic, which guesses where a checkpoint was
made, is kept out: a restored loop is told that it has been running all along.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import lightning
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.trainer.connectors.logger_connector import result

from relume._frameworks.patches import Patches, missing_names, unsupported_version

_TESTED = "2.6.6"
_ATTRIBUTES = (
    "_accelerator_connector.is_distributed",
    "_accelerator_connector.use_distributed_sampler",
    "_logger_connector._callback_metrics",
    "_logger_connector._current_fx",
    "_logger_connector._first_loop_iter",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.epoch_progress.current.completed",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.batch_progress.current.completed",
    "fit_loop.epoch_loop.batch_progress.total.ready",
)
_HOOKS = {
    "load_training": "fit_loop._data_source.dataloader",
    "load_validation": "fit_loop.epoch_loop.val_loop._data_source.dataloader",
    "run": "fit_loop.run",
    "start": "fit_loop.on_run_start",
    "start_epoch": "fit_loop.on_advance_start",
    "reset_epoch": "fit_loop.epoch_loop.reset",
    "validate": "fit_loop.epoch_loop.val_loop.run",
    "log": "fit_loop.epoch_loop._results.update_metrics",
    "log_epoch": "_logger_connector.update_train_epoch_metrics",
    "end_batch": "fit_loop.epoch_loop.on_advance_end",
    "end_epoch": "fit_loop.on_advance_end",
    "end": "fit_loop.on_run_end",
}
_METHODS = dict.fromkeys(
    (
        *_HOOKS.values(),
        "_signal_connector.teardown",
        "fit_loop.on_iteration_done",
        "fit_loop.setup_data",
        "fit_loop.state_dict",
        "fit_loop.epoch_loop._num_ready_batches_reached",
        "fit_loop.epoch_loop._should_accumulate",
    ),
    (),
) | {
    "fit_loop.load_state_dict": ("state_dict",),
    _HOOKS["end_batch"]: ("data_fetcher",),
    _HOOKS["log"]: ("key", "value", "batch_size"),
}
_RESULT_PARTS = {
    "_Metadata": ("fx", "name", "reduce_fx", "metric_attribute"),
    "_ResultMetric": ("metadata", "is_tensor"),
    "_Sync": ("fn", "_should", "rank_zero_only"),
}
_RUNNING_VALUES = ("value", "cumulated_batch_size", "_forward_cache", "_update_count", "has_reset")


def is_tuning(trainer: Any) -> bool:
    """Whether this `fit` is only a search by `Tuner`."""
    return any(getattr(each, "_early_exit", False) for each in trainer.callbacks)


def cycles_shorter_loaders(combined: Any) -> bool:
    """Whether a CombinedLoader restarts its shorter loaders until the longest ends."""
    return bool(combined._mode == "max_size_cycle")


def set_update_count(metric: Any, count: int) -> None:
    """Of a torchmetrics Metric, which must also forget its last result."""
    metric._update_count, metric._computed = count, None


def wrap_verdict(patches: Patches, stopper: Any, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` around the method by which an `EarlyStopping` says whether to stop, and why."""
    patches.wrap(stopper, "_evaluate_stopping_criteria", wrapper)


def _detached(value: Any) -> Any:
    return value.detach() if hasattr(value, "detach") else value


class Internals:
    """The private parts of one Trainer, under names that stay the same."""

    def __init__(self, trainer: Any) -> None:
        missing = missing_names(trainer, _ATTRIBUTES, _METHODS)
        if missing := missing + missing_names(result, ("_Metadata.forked_name",), _RESULT_PARTS):
            raise unsupported_version("lightning", lightning.__version__, _TESTED, missing)
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        self._logger = trainer._logger_connector
        self.splits_data: bool = trainer._accelerator_connector.use_distributed_sampler
        self.batches = self._epoch.batch_progress
        """The counts of training batches: the `total`, and the `current` epoch's."""
        self.is_last_batch = self._epoch._num_ready_batches_reached
        self.is_accumulating = self._epoch._should_accumulate

    def wrap(self, patches: Patches, **wrappers: Callable[..., Any]) -> None:
        """Put each wrapper around the method that `_HOOKS` has under its name."""
        for hook, wrapper in wrappers.items():
            owner, _, method = _HOOKS[hook].rpartition(".")
            patches.wrap(attrgetter(owner)(self._trainer), method, wrapper)

    def release_signals(self) -> None:
        """Lightning's SIGTERM handler starts a collective wherever it interrupts, and leaves without a save."""
        self._trainer._signal_connector.teardown()

    @property
    def metrics(self) -> dict[str, Any]:
        """`trainer.callback_metrics`, without the collectives that its property may start."""
        metrics: dict[str, Any] = self._logger._callback_metrics
        return metrics

    def logged_on_step(self, key: str) -> dict[str, Any]:
        """What the call of `self.log` that has just updated `key` gives a logger for this step."""
        entry = self._epoch._results[key]
        return {entry.meta.forked_name(True): entry._forward_cache} if entry.meta.on_step and entry.meta.logger else {}

    def logged_on_epoch(self) -> dict[str, Any]:
        """What a logger is about to get for the training epoch that has ended."""
        return dict(self._logger.metrics["log"])

    def counters(self) -> dict[str, Any]:
        """The progress of the loops, to save."""
        return {"fit_loop": self._fit.state_dict(), "loaded_in_epoch": self._fit._last_train_dl_reload_epoch}

    def restore_counters(self, counters: Mapping[str, Any]) -> None:
        """Put the loops where `counters` had them, as if they had never stopped."""
        self._fit.load_state_dict(counters["fit_loop"])
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def epoch_length(self) -> float:
        """How many batches an epoch has."""
        self._fit.setup_data()
        return float(self._trainer.num_training_batches)

    def restore_loader(self, counters: Mapping[str, Any]) -> None:
        """Ask the program for its loader anew, as in the epoch in which the first run last did."""
        current = self._fit.epoch_progress.current
        present, current.completed = current.completed, counters["loaded_in_epoch"]
        try:
            self._fit._combined_loader = None
            self._fit.setup_data()
        finally:
            current.completed = present

    def restart_fetching(self) -> None:
        """Drop what was prefetched. Lightning does so itself at the start of every epoch but the first."""
        if self._trainer.current_epoch == 0:
            iter(self._fit._data_fetcher)

    def run_closing_hooks(self, is_mid_epoch: bool) -> None:
        """What a run that has no batch left would otherwise skip."""
        self._fit.on_run_start()
        if is_mid_epoch:
            self._fit.on_advance_end()
        self._fit.on_run_end()

    def logged(self) -> dict[str, Any]:
        """What `self.log` has gathered. Plateau schedulers and early stopping act on it."""
        running = {}
        for key, entry in self._epoch._results.items():
            meta = entry.meta
            if entry.has_reset or meta.sync.group is not None:
                continue
            names = [each.name for each in dataclasses.fields(meta) if each.name != "_sync"]
            kept = [name for name in _RUNNING_VALUES if hasattr(entry, name) and (entry.is_tensor or name != "value")]
            running[key] = {
                "options": {name: getattr(meta, name) for name in names} | {"reduce_fx": meta.reduce_fx.__name__},
                "sync": [meta.sync.should, meta.sync.rank_zero_only],
                "values": {name: _detached(getattr(entry, name)) for name in kept},
            }
        latest = {name: _detached(value) for name, value in self.metrics.items()}
        hook = [self._logger._current_fx, self._logger._first_loop_iter]
        return {"running": running, "latest": latest, "place": hook}

    def restore_logged(self, logged: Mapping[str, Any]) -> None:
        """Put back what `logged` gave."""
        strategy = self._trainer.strategy
        for key, saved in logged["running"].items():
            meta = result._Metadata(**saved["options"])
            should, rank_zero_only = saved["sync"]
            should = should and self._trainer._accelerator_connector.is_distributed
            meta.sync = result._Sync(fn=strategy.reduce, _should=should, rank_zero_only=rank_zero_only)
            entry = result._ResultMetric(meta, is_tensor="value" in saved["values"])
            for name in saved["values"].keys() & _RUNNING_VALUES:
                setattr(entry, name, saved["values"][name])
            if not entry.is_tensor:
                entry.value = self._trainer.lightning_module.get_submodule(meta.metric_attribute)
            self._epoch._results[key] = entry.to(strategy.root_device)
        self.metrics.update(move_data_to_device(logged["latest"], strategy.root_device))
        self._logger._current_fx, self._logger._first_loop_iter = logged["place"]
