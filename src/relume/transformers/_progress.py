"""The state of a Trainer's counters and callbacks, through their public surface."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from transformers.trainer_callback import EarlyStoppingCallback, ExportableState

from relume._state.handlers.stateful import is_stateful

# The other fields follow from the arguments, which a rerun may change.
_COUNTERS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


def _callbacks(trainer: Any) -> Iterator[tuple[str, Any]]:
    seen: Counter[str] = Counter()
    for callback in trainer.callback_handler.callbacks:
        if is_stateful(callback) or isinstance(callback, ExportableState):
            name = type(callback).__name__
            seen[name] += 1
            yield name if seen[name] == 1 else f"{name} {seen[name]}", callback


def has_stopped_early(trainer: Any) -> bool:
    """Only such a stop is for good. Other callbacks stop a job that is meant to be run again."""
    stoppers = (each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback))
    return any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)


def gather(trainer: Any) -> dict[str, Any]:
    """The counters and the callbacks' states, to save."""
    return {"state": {name: getattr(trainer.state, name) for name in _COUNTERS}, **callback_states(trainer)}


def callback_states(trainer: Any) -> dict[str, Any]:
    """The callbacks' part of that."""
    states = {name: each.state_dict() if is_stateful(each) else each.state() for name, each in _callbacks(trainer)}
    return {"callbacks": states}


def restore(trainer: Any, progress: Mapping[str, Any]) -> None:
    """In place: the program may hold its callbacks. It may be called again with the same `progress`."""
    for name in progress["state"].keys() & _COUNTERS:
        setattr(trainer.state, name, copy.copy(progress["state"][name]))
    if not os.path.isdir(trainer.state.best_model_checkpoint or ""):
        trainer.state.best_model_checkpoint = None
    for name, callback in _callbacks(trainer):
        if name not in progress["callbacks"]:
            continue
        state = copy.deepcopy(progress["callbacks"][name])
        if is_stateful(callback):
            callback.load_state_dict(state)
            continue
        arguments = {key: value for key, value in state.get("args", {}).items() if hasattr(callback, key)}
        for key, value in (arguments | state.get("attributes", {})).items():
            setattr(callback, key, value)


def from_imported(trainer: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    """What `gather` would have given, from the trainer_state.json of a `checkpoint-N` folder."""
    callbacks = {}
    for name, states in (saved.get("stateful_callbacks") or {}).items():
        count = sum(type(each).__name__ == name for each in trainer.callback_handler.callbacks)
        for at, each in enumerate(states[-count:] if isinstance(states, list) else [states]):
            # As in Trainer's own resume, the script's arguments stay.
            callbacks[f"{name} {at + 1}" if at else name] = {"attributes": each.get("attributes", {})}
    exportable = {name for name, each in _callbacks(trainer) if not is_stateful(each)}
    return {
        "state": {name: saved[name] for name in _COUNTERS if name in saved},
        "callbacks": {name: each for name, each in callbacks.items() if name in exportable},
    }
