"""Noticing the state that a subclass of `Trainer` keeps, and that no checkpoint has."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from transformers import Trainer

from relume._engine.events import warn
from relume._state.tracked import Tracked
from relume.torch._fingerprint import fingerprint

_NO_DATA = fingerprint(object())


@cache
def _trainer_names(kind: Any) -> set[str]:
    """The attributes that Transformers' own code sets on a trainer of this class."""
    own = next(each for each in kind.__mro__ if each.__module__.startswith("transformers."))
    members = (*inspect.getmembers(own, inspect.isfunction), *inspect.getmembers(Trainer, inspect.isfunction))
    functions = (inspect.unwrap(each) for _, each in members)
    return {step.argval for each in functions for step in dis.get_instructions(each) if step.opname == "STORE_ATTR"}


class Subclass:
    """Compares the attributes that a subclass has added with what they were at the start."""

    def __init__(self, trainer: Any, tracked: dict[str, Any], known_names: Iterable[str]) -> None:
        self._trainer, self._tracked = trainer, tracked
        self._known_names = {*known_names}
        self._first = self._fingerprints()

    def _fingerprints(self) -> dict[str, int]:
        trainer, tracked = self._trainer, Tracked(self._tracked)
        if type(trainer) is Trainer or any(each is trainer for each in self._tracked.values()):
            return {}
        saved = [trainer, trainer.model, *self._tracked.values(), *(each for _, _, each in tracked.found)]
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
