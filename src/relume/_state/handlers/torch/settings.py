"""The settings of optimizers and schedulers, and going on with new ones."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from relume._format.document import digest
from relume._state.given import Changes, Given, Trust
from relume._state.handlers.stateful import StatefulHandler, is_stateful
from relume._state.nodes import join
from relume._state.paths import is_under
from relume.errors import MismatchError

NOT_SETTINGS = ("params", "param_names")
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")
"""Settings that choose the kernels. What is right depends on the machine, so the live optimizer keeps its own."""
GROUPS = "(groups)"
_FUNCTIONS = "(functions)"
_OF_THE_SCHEDULE = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
_NOT_GIVEN = {
    *("last_epoch", "_step_count", "_last_lr", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"),
    *("base_lrs", "base_momentums", "max_momentums", "_is_initial", "_get_lr_called_within_step", "verbose"),
}
"""A scheduler's progress, and its copies of the optimizer's settings."""


def _scheduled(group: dict[str, Any]) -> set[str]:
    """The keys that a scheduler works out from others."""
    return {*["lr"] * ("initial_lr" in group), *["momentum", "betas"] * ("max_momentum" in group)}


def _number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def note_optimizer(given: Given, optimizer: Any, path: str) -> None:
    """Tell `given` of an optimizer's groups as the script made them."""
    groups = optimizer.param_groups
    has_stepped = any(
        float(each.get("step", 1)) for each in optimizer.state.values() if each and isinstance(each, dict)
    )
    given.kept[path] = [
        {**{key: _copy(each) for key, each in group.items()}, "params": len(group["params"])} for group in groups
    ]
    given.paths[path] = not optimizer.state
    with given.trusting(Trust.SETTING):
        given.note(len(groups), f"{path}/{GROUPS}")
        for at, group in enumerate(groups if given.is_settled or not has_stepped else ()):
            given.paths[f"{path}/(group {at})"] = False
            # The rate of an optimizer that has been in use may be anyone's doing.
            for key in group.keys() - {*NOT_SETTINGS, *IMPLEMENTATION, *_scheduled(group), *["lr"] * has_stepped}:
                given.note(_number(group[key]), join(f"{path}/(group {at})", key))


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _unwrap(scheduler: Any) -> Any:
    return scheduler.scheduler if type(scheduler).__name__ == "AcceleratedScheduler" else scheduler


def _without_progress(state: Any) -> Any:
    if type(state) is dict:
        return {key: _without_progress(each) for key, each in state.items() if key not in _NOT_GIVEN}
    return [*map(_without_progress, state)] if type(state) is list else state


def _function_inputs(scheduler: Any) -> Iterator[Any]:
    """The numbers that its functions are made from. No state holds those, so the script's always count."""
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _function_inputs(inner)
    for function in getattr(scheduler, "lr_lambdas", ()):
        found = [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
        if inspect.isfunction(function := getattr(function, "func", function)):
            with suppress(ValueError):  # a name that is not bound yet
                named = inspect.getclosurevars(function)
                found += [*named.nonlocals.values(), *(named.globals[name] for name in sorted(named.globals))]
            found += [*function.__code__.co_consts, *(function.__defaults__ or ())]
        for each in found:
            fields = vars(each).values() if type(each).__name__.endswith("Namespace") else [each]
            yield from (field for field in fields if type(field) in (int, float))


class SchedulerHandler(StatefulHandler):
    """torch's schedulers of the learning rate."""

    names = ()

    def matches(self, value: Any) -> bool:
        return isinstance(_unwrap(value), LRScheduler) and is_stateful(value)

    def note_start(self, given: Given, value: Any, path: str) -> None:
        scheduler, state = _unwrap(value), self.present_state(value)
        with suppress(Exception):  # then it can't be run again from its start
            given.kept[path] = scheduler, copy.deepcopy(state)
        with given.trusting(Trust.SETTING):
            given.note(_without_progress(state), path)
            given.note(digest(repr([*_function_inputs(scheduler)]).encode()), f"{path}/{_FUNCTIONS}")
        given.paths[path] = False

    def check(self, live: Any, state: Any) -> None:
        here, there = (
            len(each.get("base_lrs", ())) for each in (vars(_unwrap(live)), state if type(state) is dict else {})
        )
        if 0 < there < here:
            raise MismatchError(f"it schedules {here} parameter groups here, and {there} in the checkpoint")


def apply_changes(changes: Changes, optimizer: Any, path: str, is_left: Any) -> None:
    """Once an optimizer and its schedulers have been restored: note what the script has changed, and let that win."""
    firsts, is_rescheduled = changes.given.kept.get(path, ()), False
    rescale = []
    for at, (group, first) in enumerate(zip(optimizer.param_groups, firsts, strict=False)):
        for key in first:
            where = join(f"{path}/(group {at})", key)
            if where not in changes.differing or is_left(where) or key not in group:
                continue
            if where not in changes.met and _number(group[key]) == _number(first[key]):
                continue  # the run has got there by itself
            was_chosen = where in changes.met
            if not changes.meet(where):
                continue
            is_rescheduled |= key in _OF_THE_SCHEDULE
            old = changes.before[where]
            ratio = _number(first[key]) / old if key in ("lr", "initial_lr") and type(old) is float and old else None
            if key == "lr" and ratio is not None and not was_chosen and not isinstance(group[key], torch.Tensor):
                group[key] *= ratio  # what a plateau has taken off stays off
            else:
                _set(group, key, first[key])
            if key == "initial_lr":
                rescale.append((group, first["lr"] if ratio is None else _number(group["lr"]) * ratio))
    schedulers = {
        where: kept
        for where, kept in changes.given.kept.items()
        if type(kept) is tuple and getattr(kept[0].optimizer, "param_groups", None) is optimizer.param_groups
    }
    is_rescheduled |= any(
        is_under(each, where) and (each in changes.met or each.endswith(_FUNCTIONS)) and not is_left(each)
        for each in changes.differing
        for where in schedulers
    )
    if not changes.is_new or not is_rescheduled:
        return
    if (
        schedulers
        and len(firsts) == len(optimizer.param_groups)
        and all(_can_replay(each) for each, _ in schedulers.values())
    ):
        _replay(optimizer, firsts, list(schedulers.values()), path)
        return
    for group, rate in rescale:
        _set(group, "lr", rate)
    for scheduler, _ in schedulers.values() if rescale else ():
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [_copy(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group[key], torch.Tensor):  # a captured graph may hold it
        group[key].copy_(torch.as_tensor(value))
    else:
        group[key] = _copy(value)


def _can_replay(scheduler: Any) -> bool:
    """Whether its course depends on nothing but the number of its steps."""
    arguments = inspect.signature(scheduler.step).parameters.values()
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in arguments
    )


def _replay(optimizer: Any, firsts: list[dict[str, Any]], schedulers: list[tuple[Any, Any]], path: str) -> None:
    """Run the script's schedulers from their start, for as many steps as the restored ones had made."""
    steps = []
    for order, (scheduler, state) in enumerate(schedulers):
        done = _progress(scheduler)
        scheduler.load_state_dict(copy.deepcopy(state))
        count = done - _progress(scheduler)
        steps += [((at + 1) / count, order) for at in range(count)]  # each at its own pace
    for group, first in zip(optimizer.param_groups, firsts, strict=True):
        for key in {"lr", *_scheduled(first)} & first.keys():
            _set(group, key, first[key])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped
            for _, order in sorted(steps):
                schedulers[order][0].step()
    except Exception as error:
        raise MismatchError(
            f"the new schedule of {path} does not reach the step that the run is at: {error}"
        ) from error


def _progress(scheduler: Any) -> int:
    return int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else _progress(scheduler._schedulers[0])
