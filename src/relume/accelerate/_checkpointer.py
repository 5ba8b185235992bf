"""The Checkpointer that `attach` gives."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from relume._engine.events import say
from relume._frameworks.patches import Original, Patches, StandIn
from relume._state import generators, variables
from relume._state.handlers.torch.accelerators import find
from relume._state.handlers.torch.wrappers import is_engine, is_engine_optimizer, unwrapped
from relume._state.paths import Patterns
from relume._text import some
from relume.accelerate._breaks import exits_after
from relume.accelerate._ending import Ending
from relume.accelerate._loader import Point, PreparedLoader
from relume.accelerate._saves import Saves
from relume.accelerate._script_loops import Site, Statement, all_loops, asking_statement, running_loops
from relume.accelerate._sources import seed_of
from relume.checkpointer import Checkpointer, _adopt
from relume.errors import _OptionError

TESTED = "1.16.0"
_DEFAULTS = {name: each.default for name, each in inspect.signature(Checkpointer.resume).parameters.items()}
_GOES_ON = "the last job left its loop after step {step}, and this one trains on"
_ENDED = (
    f"{_GOES_ON}. If that job had finished the run, as by early stopping, these steps are too many. In that case, "
    "track what the loop ends on, and check it before the loop."
)
_LEFT = (Point.BREAK, Point.BREAK_BEFORE_MORE, Point.CLOSE)
_DOUBTS = {
    Point.CLOSE: _ENDED,
    Point.INSIDE: (
        "step {step} was saved in the middle of the loop's body. What the script did in the rest of that round, be it "
        "a `break`, is not repeated. If that matters, put ckpt.step() or ckpt.save() last in the body."
    ),
}


def _numbered(name: str, objects: Iterable[Any]) -> dict[str, Any]:
    """Named as the files of `save_state` are, so that an import of those fits."""
    distinct = {id(each): each for each in objects}.values()
    return {f"{name}_{at}" if at or name == "custom" else name: each for at, each in enumerate(distinct)}


def _with_wrapper(model: Any) -> Any:
    """The accelerator keeps the module inside DDP, whose order of buckets is state too."""
    return find(DistributedDataParallel, lambda each: each.module is model) or model


class AcceleratorCheckpointer(Checkpointer):
    """It tracks an accelerator's objects, and brings the script's loops back to where a checkpoint was saved."""

    def __init__(
        self,
        accelerator: Any,
        directory: str | os.PathLike[str],
        resume: Mapping[str, Any],
        track: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(directory, **options)
        self._accelerator, self._arguments = accelerator, resume
        self._last_arguments: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._loaders: dict[int, PreparedLoader] = {}
        self._generators: Any = None
        self._known = 0
        """How many optimizers the accelerator had when its objects were last collected."""
        self._told: set[str] = set()
        self.saves = Saves(self._job, self._loaders.values())
        self._point = Point.END
        """The restored checkpoint's."""
        self._doubt = ""
        """What to warn of if the script trains on from there."""
        self._ending: Ending | None = None
        """Until the script trains, if the last job has ended with the restored checkpoint."""
        self._repeated: tuple[Statement | None, bool] | None = None
        """Then also the `for` statement whose sequel runs a second time, and whether the last job had left it early."""
        self._lacks_sequel = False
        """Whether the restored checkpoint was saved at a `break`, and the script has yet to run what follows that."""
        self._is_passing = self._has_passed_all = False
        """Whether the script goes through epochs that the checkpoint has behind it, and is in the last of them."""
        self.outer_loops = running_loops()
        """Those that lie around the whole run, and so count no epochs."""
        self._patches = patches = Patches()
        self._job.on_close(patches.close)
        self._job.on_close(self._name_repeats)
        try:
            if isinstance(vars(accelerator).get("backward"), StandIn):
                raise _OptionError("This Accelerator is attached already. Close that Checkpointer first.")
            self._collect()
            self.track(**track)
        except BaseException as error:
            self._job.close(error)
            raise
        patches.wrap(accelerator, "backward", self._backward)
        patches.wrap(accelerator, "end_training", self._end_training)
        if accelerator.num_processes > 1:
            patches.wrap(torch.distributed, "destroy_process_group", self._destroy_group)

    def _collect(self) -> None:
        """Collective. Track what has been prepared or registered since the last time."""
        accelerator, job = self._accelerator, self._job
        new = [each for each in accelerator._dataloaders if hasattr(each, "base_dataloader")]
        seeds = job.call(lambda: job.control.all_gather("seeds", [*map(seed_of, new)]))[0]
        for at, each in enumerate(new):
            if id(each) not in self._loaders:
                seed = seeds[at] if at < len(seeds) else seed_of(each)
                self._loaders[id(each)] = PreparedLoader(each, seed + at, accelerator, self, self._patches)
        models = accelerator._models
        in_engines = [each.lr_scheduler for each in models if is_engine(each)]
        is_wrapped = accelerator.distributed_type.name.startswith("MULTI_")
        objects = _numbered("model", map(_with_wrapper, models) if is_wrapped else models)
        # An engine has its optimizer, and perhaps its scheduler.
        inner = [each.optimizer for each in models if is_engine(each)]
        objects |= {
            name: each
            for name, each in _numbered("optimizer", accelerator._optimizers).items()
            if unwrapped(each) not in inner and not is_engine_optimizer(unwrapped(each))
        }
        schedulers = _numbered("scheduler", accelerator._schedulers)
        objects |= {name: each for name, each in schedulers.items() if each.scheduler not in in_engines}
        objects |= _numbered("scaler", filter(None, [accelerator.scaler]))
        objects |= _numbered("custom", accelerator._custom_objects)
        data = _numbered("data", (self._loaders.get(id(each), each) for each in accelerator._dataloaders))
        objects, data = ({name: each[name] for name in each if name not in self._own} for each in (objects, data))
        self._own |= objects | data
        self._check_names(job.tracking.objects)
        job.track(objects)
        job.track(data, is_optional=True)  # an import has none
        self._known = len(accelerator._optimizers)

    def _check_names(self, objects: Mapping[str, Any]) -> None:
        for name in objects.keys() & self._own.keys():
            if objects[name] is not self._own[name]:
                raise _OptionError(f"The name {name!r} is that of an object of the accelerator's. Choose another.")

    def track(self, **objects: Any) -> None:
        _adopt(sys._getframe(1))
        known = {id(each) for each in self._own.values()} | self._loaders.keys()
        objects = {name: each for name, each in objects.items() if id(each) not in known}
        self._check_names(objects)
        super().track(**objects)

    def _resume(self, **arguments: Any) -> int:
        if not self._job.restores:
            self._collect()
            self.outer_loops, self.saves.outer_loops = running_loops(), all_loops()
            given = {name: each for name, each in arguments.items() if each != _DEFAULTS.get(name, False)}
            arguments = arguments | dict(self._arguments) | given
        else:  # a rollback names its own checkpoint
            arguments |= {"reduce": arguments.get("reduce") or self._arguments.get("reduce")}
        names = [name for name, each in self._own.items() if isinstance(each, PreparedLoader)]
        arguments["reduce"] = dict.fromkeys(names, "first") | dict(arguments.get("reduce") or {})
        step = self._restore(arguments)
        is_left_out = Patterns(arguments.get("skip", ())).match("data")
        if step and "data" in names and not is_left_out and self.restored is not None and "data" not in self.restored:
            self._own["data"].go_on_after(step, self._accelerator.gradient_accumulation_steps)
        return step

    def _restore(self, arguments: dict[str, Any]) -> int:
        step = super()._resume(**arguments)
        self._last_arguments = arguments
        self._point = next((each.saved_point for each in self._loaders.values()), Point.END)
        self._doubt = _DOUBTS.get(self._point, "").format(step=step)
        self._ending = Ending(self._job.tracking.objects) if self._point == Point.CLOSE else None
        self._repeated, self._lacks_sequel = None, self._point == Point.BREAK_BEFORE_MORE
        if self._point == Point.INSIDE and any(each.is_awaited for each in self._loaders.values()):
            self.warn(self._doubt)
        if self.restored is not None and any(map(is_engine, self._accelerator._models)):
            self._accelerator.step = 0  # an engine is saved only between two accumulations
        self._generators = generators.encode_globals() if self.restored is not None else None
        self._is_passing = self._has_passed_all = False
        return step

    def warn(self, text: str) -> None:
        """Once for each text."""
        if text not in self._told:
            self._told.add(text)
            self._job.run.reporter.warn(text)

    def doubt(self, text: str) -> None:
        """Warn if the script trains on."""
        self._doubt = text

    def _name_repeats(self) -> None:
        ending, self._ending, step = self._ending, None, self._job.loop.ended
        with suppress(Exception):  # the script may have taken its model apart
            if changed := ending and ending.changed():
                self.warn(
                    f"the last job had ended after step {step}, and its checkpoint has what it did then. This job has "
                    f"trained no further, and has changed {some(changed)} once more. For the run's result, use "
                    "relume.open() or `relume export`."
                )
        if self._lacks_sequel:
            self.warn(
                f"step {step} was saved at a `break`, and this job has not entered that loop, so it has left out the "
                "code that follows it there. Have the script enter the loop even if no step is left."
            )

    def undo_repeats(self, site: Site) -> None:
        """At a further pass. The script has done again what the checkpoint has, but for its loaders and generators."""
        if self._repeated is None or self._repeated[0] != site.statement:
            return
        was_left = self._repeated[1]
        states, drawn = {each: each.state_dict() for each in self._loaders.values()}, generators.encode_globals()
        with self._job.recorder.keeping_comparison():
            self._restore(self._last_arguments)
        if was_left:  # they were saved as they were at that point
            for loader, state in states.items():
                loader.load_state_dict(state)
            generators.restore_globals(drawn)
            self._generators, self._point, self._doubt = drawn, Point.END, ""

    def pass_over(self, epoch: int, *, is_last: bool) -> None:
        """A loop that the checkpoint has behind it is given no batches."""
        if not self._is_passing and not self._job.control.rank:
            say(
                f"the script's loop over epochs begins before epoch {epoch}, so its finished epochs get no batches. "
                "The code between them runs again, and then the checkpoint is loaded once more. To spare that, begin "
                "the loop at the prepared loader's `epoch`."
            )
        self._is_passing, self._has_passed_all = True, is_last

    def arrive(self) -> None:
        """The script has passed over all finished epochs. Undo what it has done between them."""
        if self._is_passing:
            with self._job.recorder.keeping_comparison():
                self._restore(self._last_arguments)

    def has_left(self, index: int | None = None, *, is_inside: bool) -> bool:
        """Whether the script had come to a `break` right after the restored step."""
        step = self.restored.step if self.restored is not None else 0
        is_left, tell = self._point in _LEFT, str if self._job.control.rank else say
        exits = exits_after(step, index, self.saves.is_tracked if is_left else lambda *_: False, is_inside=is_inside)
        if taken := next((each for each in exits if each.is_taken), None):
            tell(f"the script's loop had ended after step {step}, as `{taken.condition}`, so it gets no more batches")
            variables.write(taken.assigned)
            self._repeated = (asking_statement(), is_inside) if self._point == Point.CLOSE else None
        if is_left:
            # With no way out in sight, a loop over batches was left by an exit or an exception.
            is_open = all(each.is_taken is False for each in exits) and bool(exits or not is_inside)
            self._doubt = "" if is_open or (taken and taken.is_plain) else _ENDED.format(step=step)
            if is_open and exits:
                why = f", as `{' or '.join(each.condition for each in exits)}` is false"
                more = ". The checkpoint also has what that job did after the loop" * (self._point == Point.CLOSE)
                tell(_GOES_ON.format(step=step) + why + more)
        return taken is not None

    def rewind(self) -> None:
        """The script is back inside the loop that saved. What it has drawn on its way there, it had drawn before."""
        self._lacks_sequel = False
        if self._generators is not None:
            generators.restore_globals(self._generators)
        for each in self._loaders.values():
            each.rewind()

    def _is_repeated(self, step: int) -> bool:
        """Whether the call comes from between two finished epochs, where the state is that of no step."""
        if not self._is_passing:
            return False
        saved = self.restored.step if self.restored is not None else 0
        if step == saved and self._has_passed_all:  # this very call has made the checkpoint
            self.arrive()
        self._is_passing &= step <= saved
        return step <= saved

    def _note_training(self, *, is_backward: bool) -> None:
        if self._doubt and (is_backward or any(each.passes for each in self._loaders.values())):
            self.warn(self._doubt)
        self._ending, self._repeated, self._lacks_sequel = None, None, False
        for each in self._loaders.values():
            each.note_training(is_backward=is_backward)
        if len(self._accelerator._optimizers) > self._known:
            if self._job.restores:
                self.warn("an optimizer was prepared after resume(), and is in no checkpoint. Prepare it before.")
            elif not is_backward:
                self._collect()

    def _backward(self, backward: Original, *others: Any, **named: Any) -> Any:
        self._note_training(is_backward=True)
        for each in self._accelerator.gradient_state.dataloader_references:
            if hasattr(each, "base_dataloader") and not (id(each) in self._loaders and self._loaders[id(each)].passes):
                self.warn(
                    "the script trains with an iterator from before attach(), or with a loader from after resume(), "
                    "whose position is in no checkpoint. Prepare first, then attach, and then call iter(). A resume "
                    "goes on at the next batch with no skip_first_batches."
                )
        return backward(*others, **named)

    def _end_training(self, end: Original) -> None:
        self.saves.finish()
        end()

    def _destroy_group(self, destroy: Original, group: Any = None) -> None:
        """A distributed model can't be saved without its group."""
        if group in (None, torch.distributed.group.WORLD):
            self.saves.finish()
        destroy(group)

    def step(self, step: int) -> bool:
        if self._is_repeated(step):
            return False
        self._note_training(is_backward=False)
        return self.saves.step(step)

    def wait(self) -> None:
        self.saves.hurry()
        super().wait()

    def save(
        self, step: int, *, metrics: Mapping[str, Any] | None = None, tag: str | None = None, wait: bool = False
    ) -> None:
        if not self._is_repeated(step):
            self._note_training(is_backward=False)
            self.saves.save(partial(super().save, step, metrics=metrics, tag=tag, wait=wait))
