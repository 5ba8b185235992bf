"""A Checkpointer under a framework's loop."""

from __future__ import annotations

import difflib
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import Module

from relume._engine.events import warn
from relume._frameworks.loaders import OWN_TO_RANK, ResumableLoader
from relume._state import generators
from relume._state.handlers.stateful import is_stateful
from relume._state.scalars import reported
from relume._state.tracked import check_trackable
from relume.checkpointer import Checkpointer
from relume.errors import _OptionError
from relume.torch._fingerprint import fingerprint

Gather = Callable[[], Any]


def check_options(options: Mapping[str, Any], resume: Any, track: Any, own_names: Collection[str]) -> None:
    """Catch a wrong name at the line that has it. The Checkpointer itself is made much later."""
    if not isinstance(resume, Mapping | None):
        raise _OptionError(
            f'resume takes the arguments of Checkpointer.resume, as in {{"tag": "best"}}, not {resume!r}'
        )
    takers: list[tuple[Any, Mapping[str, Any]]] = [(Checkpointer, options), (Checkpointer.resume, resume or {})]
    for taker, given in takers:
        parameters = inspect.signature(taker).parameters.values()
        known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        for name in sorted(set(given) - set(known)):
            near = difflib.get_close_matches(str(name), known, 1)
            advice = f"Did you mean {near[0]!r}?" if near else f"It has {', '.join(known)}."
            raise _OptionError(f"{taker.__qualname__} has no option {name!r}. {advice}")
    if not isinstance(track, Mapping | None) or not all(isinstance(name, str) for name in track or ()):
        raise _OptionError(f'track takes a dict of names and objects, as in {{"ema": ema}}, not {track!r}')
    for name, value in (track or {}).items():
        if name in own_names:
            raise _OptionError(f"The name {name!r} in track= is the integration's own. Choose another.")
        check_trackable(name, value)


class _DeferredState:
    """A tracked object for framework state, which it gathers at each save, and keeps as data after a restore.

    Frameworks want their state back in an order of their own, which a `load_state_dict` could not keep.
    """

    def __init__(self, gather: Gather, settings: Gather = dict) -> None:
        self.gather = gather
        self._relume_settings = settings
        self.restored: Any = None
        self.is_live = False
        """Until then it lends no arrays for a restore to fill, and runs none of the program's hooks."""

    def state_dict(self) -> Any:
        return self.gather() if self.is_live else {}

    def load_state_dict(self, state: Any) -> None:
        self.restored = state


class TrainerCheckpointer:
    """A Checkpointer that tracks the framework's own state as "trainer", and the position in the data as "data"."""

    def __init__(
        self, directory: str | os.PathLike[str], options: Mapping[str, Any], resume: Mapping[str, Any], **defaults: Any
    ) -> None:
        # Running losses and clocks differ by rank, and must not bar a resume on another number of ranks.
        rules = dict.fromkeys(["trainer", *OWN_TO_RANK], "first")
        self._resume = {**resume, "reduce": {**rules, **(resume.get("reduce") or {})}}
        self.checkpointer = Checkpointer(directory, **{**defaults, **options})
        self.job = self.checkpointer._job
        self.guarded = self.job.options.guard
        """The name of the metric that `guard=` watches."""
        self.has_surgery = any(resume.get(name) for name in ("skip", "rename", "grow", "init_only"))
        self._generators: Any = None
        self._is_saved = False

    def resume(
        self, objects: Mapping[str, Any], trainer: Gather, data: Gather, settings: Gather, **more: Any
    ) -> tuple[Any, Any]:
        """Restore `objects`. Returns what `trainer` and `data` gave at the save; None for a first run.

        `settings` gives the part of the trainer's state in which the script's own choices lie. `more` are
        further arguments for `Checkpointer.resume`.
        """
        sections = {"trainer": _DeferredState(trainer, settings), "data": _DeferredState(data)}
        self.checkpointer.track(**objects, **sections)
        step = self.checkpointer.resume(**self._resume | more)
        if step or sections["trainer"].restored is not None:
            self.keep_generators()
        states = sections["trainer"].restored, sections["data"].restored
        for section in sections.values():
            section.is_live, section.restored = True, None
        return states

    def watch(self, loaders: Iterable[ResumableLoader], scaler: Any, *, is_fed: bool = True) -> None:
        """Show the journal and the guard what the framework holds. With `is_fed`, only `observe` feeds the guard."""
        ours = {f"data/{at}": each.loader for at, each in enumerate(loaders)}
        self.job.recorder.fingerprinter.more_loaders = ours
        self.job.recorder.fingerprinter.forget()
        if (guard := self.job.guard) is not None:
            listed = {path: each for path, each in ours.items() if each._stream is None}  # a stream has no substitutes
            guard.take_framework(listed, scaler, is_fed=is_fed)

    def observe(self, value: Any) -> None:
        """Give the guard a value of the step under way."""
        if (guard := self.job.guard) is not None:
            guard.observe(value)

    def unwatched(self, work: Callable[..., Any], *others: Any, **named: Any) -> Any:
        """Do work that may take any time."""
        with self.checkpointer.unwatched():
            return work(*others, **named)

    @contextmanager
    def repeating_hooks(self, further: Mapping[str, Any]) -> Iterator[None]:
        """Around start-up hooks that the first run has had too. Warns if they change these restored objects."""

        def fingerprints() -> dict[str, int]:
            is_opaque = {name: is_stateful(each) and not isinstance(each, Module) for name, each in further.items()}
            return {name: fingerprint(each.state_dict() if is_opaque[name] else each) for name, each in further.items()}

        before = {} if self._generators is None else fingerprints()
        yield
        if before and (changed := [name for name, each in fingerprints().items() if before[name] != each]):
            warn(
                f"a hook at the start of training has changed {', '.join(map(repr, changed))} after the restore, so "
                "the resumed run is not exact. Have it do so only while global_step is 0."
            )

    def keep_generators(self) -> None:
        """Make the global generators' present state the one to rewind to."""
        self._generators = generators.encode_globals()

    def rewind_generators(self) -> None:
        """Undo what start-up hooks have drawn since the restore: the first run has made those draws."""
        if self._generators is not None:
            generators.restore_globals(self._generators)

    def step(self, step: int, metrics: Mapping[str, Any], row: Mapping[str, Any], *, must_save: bool = False) -> None:
        """End a step, and save if that is due or `must_save`. `metrics` are for its checkpoint, `row` for the history.

        The two differ, since a framework's metrics include times, and values that are left from earlier steps.
        """
        self.checkpointer.report(**metrics)
        self.job.recorder.row = reported(row)
        self._is_saved = self.checkpointer.step(step)
        self.job.recorder.row = {}
        if must_save:
            self.save(step, metrics)

    def save(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Save the state that the last `step` saw, unless that call did."""
        if not self._is_saved:
            self.checkpointer.save(step, metrics=metrics)
            self._is_saved = True


def scalar(value: Any) -> Tensor | None:
    """`value` in a form that one rank can read alone, if it is a tensor of one real number."""
    if not isinstance(value, Tensor) or value.numel() != 1 or value.is_complex():
        return None
    detached: Any = value.detach()
    local: Tensor = detached.to_local() if hasattr(detached, "to_local") else detached
    return local.reshape(()) if local.numel() else None
