"""Warnings of what a run will lack: the state of a subclass of `Trainer`, and the folders that a callback needs."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from relume._engine.events import warn
from relume._state.tracked import Tracked
from relume.torch._fingerprint import fingerprint

_NO_DATA = fingerprint(object())
_UPLOAD_SWITCH = re.compile(r"_?log_(model|artifacts|assets|checkpoints)")


@cache
def _trainer_names(kind: Any) -> set[str]:
    """The attributes that Transformers' own code sets on a trainer of this class."""
    own = next(each for each in kind.__mro__ if each.__module__.startswith("transformers."))
    members = (*inspect.getmembers(own, inspect.isfunction), *inspect.getmembers(Trainer, inspect.isfunction))
    functions = (inspect.unwrap(each) for _, each in members)
    return {step.argval for each in functions for step in dis.get_instructions(each) if step.opname == "STORE_ATTR"}


class Subclass:
    """A watch on the attributes that a subclass has added, which compares them with what they were at the start."""

    def __init__(self, trainer: Any, tracked: dict[str, Any], known_names: Iterable[str]) -> None:
        self._trainer, self._tracked = trainer, tracked
        self._known_names = {*known_names}
        self._first = self._fingerprints()

    def _fingerprints(self) -> dict[str, int]:
        trainer, tracked = self._trainer, Tracked(self._tracked)
        if type(trainer) is Trainer or any(each is trainer for each in self._tracked.values()):
            return {}
        saved = [trainer, trainer.model, *self._tracked.values(), *(each.value for each in tracked.found)]
        saved += trainer.callback_handler.callbacks
        modules = [each for each in saved if isinstance(each, torch.nn.Module)]
        known = {*map(id, saved), *(id(each) for it in modules for each in (*it.parameters(), *it.buffers()))}
        own = {
            name: vars(trainer)[name]
            for name in vars(trainer).keys() - _trainer_names(trainer.__class__) - self._known_names
        }
        # Equal numbers are often one object, wherever they lie.
        known |= {id(each) for each in own.values() if not isinstance(each, (int, str)) and tracked.holds(each)}
        return {name: fingerprint(own[name], known) for name in sorted(own)}

    def check(self) -> None:
        """Warn, once for each, of those that have changed."""
        found = self._fingerprints()
        if changed := [name for name, each in found.items() if self._first.get(name, _NO_DATA) != each]:
            self._known_names.update(changed)
            warn(
                f"{type(self._trainer).__name__} changes {', '.join(map(repr, changed))} as it trains, and no "
                "checkpoint has that, so a resumed run would start it anew. If it matters, pass it to "
                "attach(track={...}); for a number, give the trainer state_dict() and load_state_dict(), and pass "
                'track={"own": trainer}.'
            )


def _seems_to_need_folders(callback: Any) -> bool:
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
    """For a run that writes no `checkpoint-N` folders."""
    if names := [type(each).__name__ for each in trainer.callback_handler.callbacks if _seems_to_need_folders(each)]:
        warn(
            f"on_save of {', '.join(names)} seems to need Trainer's checkpoint-N folders, which are not written. "
            "To have them, call attach(trainer, export=True)."
        )
