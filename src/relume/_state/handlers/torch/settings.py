"""The settings of optimizers and schedulers, and going on with new ones."""

from __future__ import annotations

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from relume._format.document import digest
from relume._state.changes import Changes
from relume._state.given import Given
from relume._state.handlers.stateful import StatefulHandler, is_stateful, present_state
from relume._state.nodes import ABSENT, Node, join
from relume._state.paths import is_under
from relume._state.restore_plan import RestorePlan
from relume.errors import MismatchError

NOT_SETTINGS = ("params", "param_names")
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")
"""Settings that choose the kernels. What is right depends on the machine, so the live optimizer keeps its own."""
GROUPS = "(groups)"
_FUNCTIONS, _CLASS = "(functions)", "(class)"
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
    given.note(len(groups), f"{path}/{GROUPS}", is_of_schedule=True)
    for at, group in enumerate(groups if given.is_settled or not has_stepped else ()):
        given.paths[f"{path}/(group {at})"] = False
        # The rate of an optimizer that has been in use may be anyone's doing.
        for key in group.keys() - {*NOT_SETTINGS, *IMPLEMENTATION, *_scheduled(group), *["lr"] * has_stepped}:
            given.note(_number(group[key]), join(f"{path}/(group {at})", key), is_of_schedule=True)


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
            # Of an object such as the script's arguments, only what the function reads.
            tables = [each if type(each) is dict else getattr(each, "__dict__", {}) for each in found]
            keys = [each for each in (*function.__code__.co_names, *function.__code__.co_consts) if type(each) is str]
            found += [table[key] for table in tables for key in keys if key in table]
        yield from (each for each in found if type(each) in (int, float))


class SchedulerHandler(StatefulHandler):
    """torch's schedulers of the learning rate."""

    names = ()

    def matches(self, value: Any) -> bool:
        return isinstance(_unwrap(value), LRScheduler) and is_stateful(value)

    def note_start(self, given: Given, value: Any, path: str) -> None:
        scheduler, state = _unwrap(value), present_state(value)
        with suppress(Exception):  # then it can't be run again from its start
            given.kept[path] = scheduler, copy.deepcopy(state)
        given.note(_without_progress(state), path, is_of_schedule=True)
        given.note(digest(repr([*_function_inputs(scheduler)]).encode()), f"{path}/{_FUNCTIONS}", is_of_schedule=True)
        given.note(type(scheduler).__name__, f"{path}/{_CLASS}", is_of_schedule=True)
        given.paths[path] = False

    def plan_after_load(self, plan: RestorePlan, live: Any, path: str) -> None:
        steps_for_each_rank = _unwrap(live) is not live and live.step_with_optimizer and not live.split_batches
        if steps_for_each_rank and plan.layout.size != plan.layout.saved_size:
            plan.actions.append(partial(_follow_ranks, plan, live.scheduler, path))

    def check(self, live: Any, state: Any) -> None:
        here, there = (
            len(each.get("base_lrs", ())) for each in (vars(_unwrap(live)), state if type(state) is dict else {})
        )
        if 0 < there < here:
            raise MismatchError(f"it schedules {here} parameter groups here, and {there} in the checkpoint")


def _follow_ranks(plan: RestorePlan, scheduler: Any, path: str) -> None:
    """Accelerate steps a schedule once a rank, so scripts stretch it by their number. Its progress must follow."""
    changes, old, new = plan.changes, plan.layout.saved_size, plan.layout.size
    if changes is None or not hasattr(scheduler, "last_epoch"):
        return
    done, scaled = scheduler.last_epoch, scheduler.last_epoch * new // old
    changed = [each for each in changes.differing if is_under(each, path)]
    if changed == [f"{path}/{_FUNCTIONS}"] and type(scheduler).get_lr is LambdaLR.get_lr:
        rates = zip(scheduler.lr_lambdas, scheduler.base_lrs, scheduler.get_last_lr(), strict=False)
        if all(math.isclose(base * function(scaled), last) for function, base, last in rates):
            scheduler.last_epoch = scaled
        elif _gives_another_rate(scheduler):
            plan.targets.warnings.append(
                f"{path} has changed with the number of ranks, and its rate jumps. Accelerate has stepped it once for "
                f"each of {old} ranks, up to {done}. To go on elsewhere, set its scheduler.last_epoch after resume()."
            )
    elif changed and all(
        changes.takes(each) and _is_stretched(changes.before[each], changes.differing[each], old, new)
        for each in changed
    ):
        scheduler.last_epoch = scaled  # up to which the new schedule is replayed


def _is_stretched(before: Node, now: Node, old: int, new: int) -> bool:
    if type(before) is type(now) is list:
        return len(before) == len(now) and all(map(partial(_is_stretched, old=old, new=new), before, now))
    return type(before) is type(now) is int and before * new == now * old


def apply_changes(changes: Changes, optimizer: Any, path: str, is_left: Callable[[str], bool]) -> None:
    """Once an optimizer and its schedulers have been restored: note what the script has changed, and let that win."""
    firsts, groups = changes.given.kept.get(path, ()), optimizer.param_groups
    schedulers = {
        where: kept
        for where, kept in changes.given.kept.items()
        if type(kept) is tuple and getattr(kept[0].optimizer, "param_groups", None) is groups
    }
    # A new function shows only in what it gives now, and only before the rates are touched.
    is_rescheduled = any(
        f"{where}/{_FUNCTIONS}" in changes.differing
        and changes.takes(where)
        and not is_left(where)
        and _gives_another_rate(scheduler)
        for where, (scheduler, _) in schedulers.items()
    )
    rates = [_number(group.get("lr")) for group in groups]
    for at, (group, first) in enumerate(zip(groups, firsts, strict=False)):
        if not is_left(f"{path}/(group {at})"):
            is_rescheduled |= _change_group(changes, group, first, f"{path}/(group {at})", is_left)
    for where in (each for each in schedulers if not is_left(each)):
        changes.meet(f"{where}/{_CLASS}")
        is_rescheduled |= any(is_under(each, where) for each in changes.met)
    of_schedule = [each for each in changes.met if each.endswith(_OF_THE_SCHEDULE) and is_under(each, path)]
    of_schedule += [each for each in changes.met if any(is_under(each, where) for where in schedulers)]
    if not changes.is_new or not is_rescheduled or not schedulers:
        return
    # A replay takes all of the script's schedule, so it won't do where only a part of that is to win.
    if all(_can_replay(each) for each, _ in schedulers.values()) and all(map(changes.takes, of_schedule)):
        _replay(optimizer, firsts, list(schedulers.values()), rates, path)
    for scheduler, _ in schedulers.values():
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [_copy(group.get("initial_lr", group["lr"])) for group in groups]


def _change_group(
    changes: Changes, group: dict[str, Any], first: dict[str, Any], path: str, is_left: Callable[[str], bool]
) -> bool:
    """Returns whether the schedule has changed with it."""
    now, other = ("initial_lr", "lr") if "initial_lr" in first else ("lr", "initial_lr")
    if (
        f"{path}/{other}" in changes.before
        and f"{path}/{now}" not in changes.before
        and f"{path}/{now}" in changes.given.settings
    ):
        # A scheduler has come or gone, and the saved rate is its doing, or knows nothing of it.
        if _number(group["lr"]) != _number(first["lr"]):
            changes.met[f"{path}/lr"] = _number(group["lr"]), _number(first["lr"])
        changes.corrections |= {f"{path}/lr": ABSENT, f"{path}/initial_lr": ABSENT}
        kept = now if changes.takes(f"{path}/lr") else other
        changes.corrections[f"{path}/{kept}"] = (changes.given.settings | changes.before)[f"{path}/{kept}"]
        if changes.takes(f"{path}/lr"):
            _set(group, "lr", first["lr"])
            if "initial_lr" not in first:
                group.pop("initial_lr", None)
    is_rescheduled = False
    for key in first.keys() & group.keys():
        where, was_chosen = join(path, key), join(path, key) in changes.met
        if where not in changes.differing or is_left(where):
            continue
        # The run may have got there by itself.
        if (not was_chosen and _number(group[key]) == _number(first[key])) or not changes.meet(where):
            continue
        is_rescheduled |= key in _OF_THE_SCHEDULE
        old, rate = changes.before[where], _number(group["lr"]) if "lr" in group else None
        _set(group, key, first[key])
        if (key == "initial_lr" or (key == "lr" and not was_chosen)) and type(old) is float and old:
            _set(group, "lr", rate * (_number(first[key]) / old))  # what a plateau has taken off stays off
    return is_rescheduled


def _gives_another_rate(scheduler: Any) -> bool:
    if type(scheduler).get_lr is not LambdaLR.get_lr:
        return True
    rates = zip(scheduler.lr_lambdas, scheduler.base_lrs, scheduler.get_last_lr(), strict=False)
    return any(base * function(scheduler.last_epoch) != last for function, base, last in rates)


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


def _replay(
    optimizer: Any, firsts: list[dict[str, Any]], schedulers: list[tuple[Any, Any]], rates: list[Any], path: str
) -> None:
    """Run the script's schedulers from their start, for as many steps as the restored ones had made.

    `rates` are the saved ones. The groups that the run has added follow the first.
    """
    groups, counts, fractions = optimizer.param_groups, [], []
    # The one that gave the saved rate was the last to step.
    schedulers.sort(key=lambda each: _number(each[0].get_last_lr()[0]) == rates[0])
    saved_share = rates[0] / (_number(getattr(schedulers[-1][0], "base_lrs", [0])[0]) or math.inf)
    for scheduler, state in schedulers:
        done = _progress(scheduler)
        fractions.append(getattr(scheduler, "T_cur", 0) % 1)  # it was stepped with epoch + batch / batches
        scheduler.load_state_dict(copy.deepcopy(state))
        counts.append(done - _progress(scheduler))
    for group, first in zip(groups, firsts, strict=False):
        for key in {"lr", *_scheduled(first)} & first.keys():
            _set(group, key, first[key])
    # Schedulers with equal counts have stepped together, and others one after another.
    turns = [each for (each, _), count in zip(schedulers, counts, strict=True) for _ in range(count)]
    turns = [each for each, _ in schedulers] * counts[0] if len(set(counts)) == 1 else turns
    optimizer.param_groups = groups[: len(firsts)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped
            for scheduler in turns:
                scheduler.step()
            for (scheduler, _), fraction in zip(schedulers, fractions, strict=True):
                if fraction:
                    scheduler.step(scheduler.last_epoch + fraction)
    except Exception as error:
        raise MismatchError(
            f"the new schedule of {path} does not reach the step that the run is at: {error}. Make it longer, or "
            'resume without settings="new".'
        ) from error
    finally:
        optimizer.param_groups = groups
    share = _number(groups[0]["lr"]) / (_number(groups[0]["initial_lr"]) or math.inf)
    for group, rate in zip(groups[len(firsts) :], rates[len(firsts) :], strict=True):
        _set(group, "lr", rate * share / saved_share if saved_share else share * _number(group.get("initial_lr", rate)))


def _progress(scheduler: Any) -> int:
    return int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else _progress(scheduler._schedulers[0])
