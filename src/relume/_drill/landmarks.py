"""Inside the script's processes: what its loaders, schedules and trainer have yet to come to.

A library's objects are known by their classes' names, so that nothing is imported for them.
"""

from __future__ import annotations

import inspect
import itertools
import math
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from relume._drill.trace import Landmark
from relume._state.classes import is_library
from relume._state.tracked import Tracked

END = "the end"
_EPOCH, _EVALUATION = "the end of an epoch", "an evaluation"
_TURNING_POINT = re.compile(r"_?milestones|total_iters|T_0|(num_)?(warm_?up|stable)(_steps|_iters|_epochs)?")
_IN_LOOP = re.compile(r"epoch|batch|step|valid|eval|log|backward|zero_grad|on_save$")
_OUT_OF_LOOP = re.compile(r"test|predict(?!ion_step)|loader|sampler|^create_|^configure_|^_")


def _is(value: Any, package: str, name: str) -> bool:
    return any(kind.__name__ == name and package in kind.__module__.partition(".")[0] for kind in type(value).__mro__)


def _of_loader(loader: Any, path: str) -> Iterator[Landmark]:
    state = loader.state_dict()
    left = None if state["size"] is None else state["size"] - state["offset"]
    yield Landmark(f"{_EPOCH} of `{path}`", state["epoch"], left)


def _turning_points(scheduler: Any) -> Iterator[int]:
    settings = [vars(scheduler), *(getattr(each, "keywords", {}) for each in getattr(scheduler, "lr_lambdas", ()))]
    for name, value in (item for each in settings for item in each.items()):
        if _TURNING_POINT.fullmatch(name):
            yield from value if isinstance(value, (list, tuple, dict)) else [value]
    yield from (math.ceil(phase["end_step"]) for phase in getattr(scheduler, "_schedule_phases", ())[:-1])


def _of_scheduler(scheduler: Any, path: str) -> Iterator[Landmark]:
    if not hasattr(scheduler, "last_epoch"):  # a chain
        for each in scheduler._schedulers:
            yield from _of_scheduler(each, path)
        return
    now = scheduler.last_epoch
    yield Landmark(f"a step of the schedule `{path}`", now, None)
    if type(period := getattr(scheduler, "step_size", None)) is int:
        yield Landmark(f"a decay of the schedule `{path}`", now // period, period - now % period)
    if ahead := [each for each in _turning_points(scheduler) if type(each) is int and each > now]:
        yield Landmark(f"the milestone at {min(ahead)} of the schedule `{path}`", 0, min(ahead) - now)


def _of_transformers(trainer: Any) -> Iterator[Landmark]:
    args, state = trainer.args, trainer.state
    yield Landmark(END, 0, 0 if trainer.control.should_training_stop else state.max_steps - state.global_step)
    epochs, part = divmod(state.epoch, 1)
    yield Landmark(_EPOCH, int(epochs), 1 - part)
    if args.eval_strategy == "no":
        return
    if args.eval_strategy == "steps":
        due = math.ceil(max(state.global_step + 1, args.eval_delay) / state.eval_steps) * state.eval_steps
        left = due - state.global_step
    else:
        left = max(epochs + 1, math.ceil(args.eval_delay)) - state.epoch
    yield Landmark(_EVALUATION, sum(any(key.startswith("eval_") for key in row) for row in state.log_history), left)


def _of_lightning(trainer: Any) -> Iterator[Landmark]:
    loop, epoch, length = trainer.fit_loop.epoch_loop, trainer.current_epoch, trainer.num_training_batches
    done = 0 if loop.batch_progress.is_last_batch else loop.batch_progress.current.completed
    ends = [trainer.max_steps - trainer.global_step] if trainer.max_steps > 0 else []
    if (trainer.max_epochs or 0) > 0 and length < math.inf:
        per_step = trainer.accumulate_grad_batches
        ends.append((trainer.max_epochs - epoch) * math.ceil(length / per_step) - done // per_step)
    if ends and trainer.lightning_module.automatic_optimization:
        yield Landmark(END, 0, min(ends))
    yield Landmark(_EPOCH, epoch, length - done)
    if trainer.enable_validation:
        every, period = trainer.val_check_batch or math.inf, trainer.check_val_every_n_epoch
        if period is None:
            left = every - loop.batch_progress.total.completed % every
        elif waiting := -(epoch + 1) % period:
            left = waiting * length - done + every
        else:
            left = every - done % every
        yield Landmark(_EVALUATION, loop.val_loop.batch_progress.total.completed, left)


_TRAINERS: dict[str, tuple[Callable[[Any], Iterator[Landmark]], Callable[[Any], list[Any]]]] = {
    "transformers": (_of_transformers, lambda trainer: [trainer, *trainer.callback_handler.callbacks]),
    "lightning": (_of_lightning, lambda trainer: [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]),
}
"""By package: a trainer's landmarks, and the objects whose methods it calls."""


def _running_trainer() -> tuple[Any, str] | None:
    for (frame, _), package in itertools.product(traceback.walk_stack(inspect.currentframe()), _TRAINERS):
        if package in str(frame.f_globals.get("__package__")) and _is(frame.f_locals.get("self"), package, "Trainer"):
            return frame.f_locals["self"], package
    return None


def find_landmarks(objects: Mapping[str, Any]) -> list[Landmark]:
    """Those of the running trainer and of the tracked `objects`, at this moment."""
    sources = [_TRAINERS[running[1]][0](running[0])] if (running := _running_trainer()) else []
    for path, value in ((each.path, each.value) for each in Tracked(objects).found):
        if _is(value, "relume", "DataLoader"):
            sources.append(_of_loader(value, path))
        elif _is(value, "torch", "LRScheduler"):
            sources.append(_of_scheduler(value, path))
    found: list[Landmark] = []
    for source in sources:
        with suppress(Exception):  # an odd object costs a hint, and must not end the script
            found.extend(source)
    return found


def find_hooks() -> list[tuple[str, int, str]]:
    """The file, line and name of each method of the script's that the running trainer may call in its loop."""
    found = []
    with suppress(Exception):
        for owner in _TRAINERS[running[1]][1](running[0]) if (running := _running_trainer()) else ():
            offered = {name for kind in type(owner).__mro__ if is_library(kind.__module__) for name in vars(kind)}
            for name in sorted(each for each in offered if _IN_LOOP.search(each) and not _OUT_OF_LOOP.search(each)):
                method = inspect.getattr_static(type(owner), name)
                if isinstance(method, FunctionType) and not is_library(method.__module__):
                    code = inspect.unwrap(method).__code__
                    found.append((code.co_filename, code.co_firstlineno, f"{type(owner).__name__}.{name}"))
    return found
