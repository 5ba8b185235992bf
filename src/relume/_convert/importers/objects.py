"""Which parts of a source become which tracked objects. Whatever is inferred is also said."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relume._convert.lazy import LazyTensor
from relume._format.record import MAX_STEPS, Metrics
from relume._state.arrays import numpy_dtype
from relume._state.nodes import RESERVED, UnsupportedError
from relume._text import some
from relume.errors import _OptionError

MODULE, OPTIMIZER, STATEFUL, PLAIN = KINDS = ("module", "optimizer", "stateful", "plain")

_WHOLE_NAMES = {MODULE: "model", OPTIMIZER: "optimizer", STATEFUL: "state"}
"""For a source that is one object's state_dict."""
_STEP_KEYS = ("step", "global_step", "iteration", "iter_num")
_STATEFUL_KEYS = ("last_epoch", "_growth_tracker")
"""What torch's schedulers and its gradient scaler keep."""
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class ImportOptions:
    """What --take, --kind, --tie, --keep-names and --step ask for."""

    take: dict[str, str]
    kinds: dict[str, str]
    ties: dict[str, str]
    keep_names: bool
    step: int | None


@dataclass
class ImportedObject:
    """A part of the source that becomes one tracked object."""

    kind: str
    path: str
    """Where it was in the source."""
    value: Any

    @property
    def size_bytes(self) -> int:
        found, waiting = set(), [self.value]
        while waiting:
            value = waiting.pop()
            if isinstance(value, LazyTensor):
                found.add(value)
            elif isinstance(value, (dict, list, tuple)):
                waiting += value.values() if isinstance(value, dict) else value
        return sum(each.size_bytes for each in found)


@dataclass
class ImportPlan:
    """What the new checkpoint will hold, and notes on what was inferred."""

    objects: dict[str, ImportedObject] = field(default_factory=dict)
    step: int = 0
    metrics: Metrics = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _is_module(value: Any) -> bool:
    if not isinstance(value, dict) or not value or not all(type(key) is str for key in value):
        return False
    return all(isinstance(each, LazyTensor) or key.endswith("_extra_state") for key, each in value.items())


def _is_optimizer(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("state", {}), dict):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(each, dict) and type(each.get("params")) is list for each in groups
    )


def _kind(value: Any) -> str:
    if _is_optimizer(value):
        return OPTIMIZER
    if isinstance(value, dict) and any(key in value for key in _STATEFUL_KEYS):
        return STATEFUL
    return MODULE if _is_module(value) else PLAIN


def _number(value: Any) -> float | int | str | bool | None:
    """A bare number or string, or the number in a tensor with no axes."""
    if isinstance(value, LazyTensor) and not value.shape:
        data = np.empty(value.item_bytes, np.uint8)
        value.blocks[0][1](0, data)
        try:
            value = data.view(numpy_dtype(value.dtype))[0].item()
        except UnsupportedError:
            return None
    return value if isinstance(value, (float, int, str)) else None


def plan_import(source: Any, options: ImportOptions) -> ImportPlan:
    """Choose the objects, their names and kinds, and the step."""
    if not isinstance(source, dict) or not source:
        kind = "lone tensor" if isinstance(source, LazyTensor) else type(source).__name__
        what = f"a {kind}" if source else "nothing"
        raise _OptionError(f"the source holds {what}, and import needs a dict of named values")
    plan, whole = ImportPlan(), _WHOLE_NAMES.get(_kind(source))
    paths = {whole: ""} if whole else _default_paths(source, plan, is_chosen=bool(options.take))
    for name, path in (options.take or paths).items():
        value = _follow(source, path)
        if name in RESERVED or not isinstance(value, (dict, list, LazyTensor)):
            raise _OptionError(f"{name}={path} can't be tracked: take a dict, a list or a tensor")
        plan.objects[name] = ImportedObject(_kind(value), path, value)
    if not plan.objects:
        raise _OptionError("the source holds no tensor, state_dict or container to import")
    _apply_kinds(plan, options.kinds)
    _normalize_names(plan, options)
    _choose_step(plan, options.step)
    return plan


def _default_paths(top: dict[Any, Any], plan: ImportPlan, *, is_chosen: bool) -> dict[str, str]:
    prefix, (only_key, inner) = "", next(iter(top.items()))
    # DCP's own recipe wraps everything in one object.
    if len(top) == 1 and _kind(inner) == PLAIN and isinstance(inner, dict) and {*map(_kind, inner.values())} - {PLAIN}:
        top, prefix = inner, f"{only_key}/"
    paths, left_out = {}, []
    for key, value in top.items():
        if (number := _number(value)) is not None:
            plan.metrics[str(key)] = number
        elif isinstance(value, (dict, list, LazyTensor)):
            name = "model" if key == "state_dict" else str(key).removesuffix("_state_dict")
            paths[str(key) if name in top or name in paths else name] = f"{prefix}{key}"
        else:
            left_out.append(str(key))
    if plan.metrics:
        plan.notes.append(
            f"Bare values can't be tracked, so these are in ckpt.restored.metrics: {some([*plan.metrics])}."
        )
    if left_out and not is_chosen:
        plan.notes.append(f"Left out, since they can't be restored in place: {some(left_out)}.")
    return paths


def _follow(value: Any, path: str) -> Any:
    """A key may itself hold a slash."""
    rest = path
    while rest:
        entries = value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ()
        children = {str(key): each for key, each in entries}
        key = rest if rest in children else rest.partition("/")[0]
        if key not in children:
            raise _OptionError(
                f"the source has no {path!r}; in place of {key!r} it has {some([*children], 20) or 'nothing'}"
            )
        value, rest = children[key], rest[len(key) + 1 :]
    return value


def _apply_kinds(plan: ImportPlan, kinds: dict[str, str]) -> None:
    for name, kind in kinds.items():
        if name not in plan.objects or kind not in KINDS:
            raise _OptionError(f"--kind {name}={kind}: the names are {some([*plan.objects])}; the kinds, {some(KINDS)}")
        value = plan.objects[name].value
        is_named = isinstance(value, dict) and all(type(key) is str for key in value)
        if (kind == MODULE and not is_named) or (kind == OPTIMIZER and not _is_optimizer(value)):
            raise _OptionError(f"--kind {name}={kind}: it is not the state_dict of such an object")
        plan.objects[name].kind = kind


def _normalize_names(plan: ImportPlan, options: ImportOptions) -> None:
    """Relume names a module's entries as they are without DDP, compilation or activation checkpointing."""
    unused = dict(options.ties)
    for name, part in plan.objects.items():
        if part.kind != MODULE:
            continue
        keys = list(part.value)
        if not options.keep_names:
            keys = [_WRAPPERS.sub("", key) for key in keys]
            if all(key.startswith("module.") for key in keys):
                keys = [key.removeprefix("module.") for key in keys]
        if len(set(keys)) < len(keys):
            raise _OptionError(f"{name} has entries that differ only in their wrappers' prefixes. Add --keep-names.")
        if renamed := [(old, new) for old, new in zip(part.value, keys, strict=True) if old != new]:
            plan.notes.append(f"Took wrappers' prefixes off {name}: {renamed[0][0]} is now {renamed[0][1]}.")
        part.value = dict(zip(keys, part.value.values(), strict=True))
        for absent, present in options.ties.items():
            if present in part.value and absent not in part.value:
                part.value[absent] = part.value[present]
                unused.pop(absent, None)
    for absent, present in unused.items():
        raise _OptionError(f"--tie {absent}={present}: no module has {present} and lacks {absent}")


def _choose_step(plan: ImportPlan, step: int | None) -> None:
    given = {key: plan.metrics[key] for key in _STEP_KEYS if type(plan.metrics.get(key)) is int}
    values = {int(each) for each in given.values()}
    if step is None and len(values) > 1:
        raise _OptionError(f"the source counts its steps in several ways ({given}). Choose with --step.")
    if step is None and not values:
        plan.notes.append("The source does not say how many steps were done, so this is step 0. Set it with --step.")
    elif step is None:
        plan.notes.append(f"The step is the source's {next(iter(given))!r}, taken as the number of steps done.")
    plan.step = next(iter(values), 0) if step is None else step
    if not 0 <= plan.step <= MAX_STEPS:
        raise _OptionError(f"{plan.step} is not a number of steps. Give one with --step.")
