"""Which parts of a source become which tracked objects. Whatever is inferred is also said."""

from __future__ import annotations

import copy
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from relume._convert.importers.source import (
    KINDS,
    MODULE,
    OPTIMIZER,
    PLAIN,
    PYTREE,
    STATEFUL,
    ImportedObject,
    LazyTensor,
    Settings,
    Source,
    UnreadTensor,
    Weights,
    is_optimizer,
    listed,
)
from relume._format.record import MAX_STEPS
from relume._state import registry
from relume._state.arrays import numpy_dtype
from relume._state.nodes import ENGINE, RESERVED, UnsupportedError
from relume._text import some
from relume.errors import _OptionError

_WHOLE_NAMES = {MODULE: "model", OPTIMIZER: "optimizer", STATEFUL: "state"}
"""For a source that is one object's state_dict."""
_STEP_KEYS = ("step", "global_step", "iteration", "iter_num")
_STATEFUL_KEYS = ("last_epoch", "_schedulers", "_growth_tracker")
"""What torch's schedulers and its gradient scaler keep."""
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_LIGHTNING_PARTS = ("state_dict", "optimizer_states", "lr_schedulers")


def _tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays in a value, read or not, with their paths."""
    if isinstance(value, (LazyTensor, UnreadTensor, np.ndarray)):
        yield path, value
    elif isinstance(value, ImportedObject):
        yield from _tensors_in(value.value, path)
    elif isinstance(value, (dict, list, tuple, deque)):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(each, f"{path}/{key}") if type(each) not in (int, float, str) else ()
        yield from _tensors_in(value.engine, f"{path}/{ENGINE}") if isinstance(value, Weights) else ()


def size_of(value: Any) -> int:
    """The bytes of the distinct arrays in a value."""
    distinct = {id(each): each for _, each in _tensors_in(value)}.values()
    return sum(each.size_bytes if isinstance(each, LazyTensor) else each.nbytes for each in distinct)


def check_whole(source: Source) -> None:
    """Refuse objects with tensors that are missing or are mere placeholders, whichever format they come from."""
    for name, part in source.objects.items():
        tensors = [*_tensors_in(part.value, name)]
        if unread := [f"{path} ({each.what})" for path, each in tensors if isinstance(each, UnreadTensor)]:
            raise _OptionError(
                f"the source has no values that import can read for {some(unread, 3)}. Save them as plain tensors, "
                "or choose other parts with --take."
            )
        if part.kind == MODULE and not part.value:
            raise _OptionError(" ".join([f"the source holds no tensors for {name}.", *source.notes]))
        # A module may well have an empty buffer, or a dummy parameter.
        empty = [path for path, each in tensors if list(each.shape) == [0]]
        is_hollow = part.kind == MODULE and (len(empty) == len(tensors) or f"{name}/weight" in empty)
        if hollow := [path for path in empty if is_hollow or path.endswith(".weight")]:
            raise _OptionError(
                f"the source has only empty placeholders for {some(hollow, 3)}, as in a state_dict under DeepSpeed's "
                "ZeRO 3 or FSDP. Import the folder with all ranks' files, or choose other parts with --take."
            )
        if empty:
            source.notes.append(f"These tensors are empty in the source: {listed(empty)}.")


def _is_module(value: Any) -> bool:
    if not isinstance(value, dict) or not value or not all(type(key) is str for key in value):
        return False
    return all(
        isinstance(each, (LazyTensor, UnreadTensor)) or key.endswith("_extra_state") for key, each in value.items()
    )


def _kind(value: Any) -> str:
    if is_optimizer(value):
        return OPTIMIZER
    if isinstance(value, dict) and any(key in value for key in _STATEFUL_KEYS):
        return STATEFUL
    return MODULE if _is_module(value) else PLAIN


def number_of(value: Any) -> float | int | str | bool | None:
    """A bare number or string, or the one in an array with no axes."""
    if isinstance(value, LazyTensor) and not value.shape:
        data = np.empty(value.item_bytes, np.uint8)
        value.pieces[0][1](0, data)
        try:
            value = data.view(numpy_dtype(value.dtype))[0]
        except UnsupportedError:
            return None
    if isinstance(value, (np.generic, np.ndarray)) and not value.shape and value.dtype.kind not in "mM":
        value = value.item()
    return value if isinstance(value, (float, int, str)) else None


def _is_trackable(value: Any) -> bool:
    return isinstance(value, (LazyTensor, UnreadTensor)) or not registry.handler_of(value).is_immutable


def choose(source: Source, take: dict[str, str], kinds: dict[str, str], ties: dict[str, str], keep_names: bool) -> None:
    """Settle the objects, with their names and kinds, as --take, --kind, --tie and --keep-names say."""
    if _is_lightnings(source.value):
        _arrange_for_lightning(source)
    if take or not source.objects:
        _choose_objects(source, take)
    _apply_kinds(source, kinds)
    _normalize_names(source, ties, keep_names)


def _choose_objects(source: Source, take: dict[str, str]) -> None:
    usual, source.objects, source.usage = source.objects, {}, None
    top = _children(source.value) if type(source.value) in (list, tuple) else source.value
    if not isinstance(top, dict) or not top:
        kind = "lone tensor" if isinstance(top, LazyTensor) else type(top).__name__
        what = "nothing" if top is None or isinstance(top, dict) else f"a {kind}"
        raise _OptionError(
            " ".join([f"the source holds {what}, and import needs a dict of named values.", *source.notes])
        )
    whole = _WHOLE_NAMES.get(_kind(top))
    paths = {whole: ""} if whole else _default_paths(top, source, is_chosen=bool(take))
    for name, path in (take or paths).items():
        value = _follow(top, path or source.main)
        if type(value) in (Settings, tuple):
            value = dict(value) if type(value) is Settings else list(value)
        elif type(value) is dict and Settings in map(type, value.values()):
            value = {key: dict(each) if type(each) is Settings else each for key, each in value.items()}
        if name in RESERVED or not _is_trackable(value):
            raise _OptionError(f"{name}={path} can't be tracked: take a dict, a list or a tensor")
        kind = usual[path].kind if source.main and path in usual else _kind(value)
        if isinstance(value, ImportedObject):  # a tracked name is restored in place, which a pytree can't be
            kind, value = PLAIN if value.kind == PYTREE else value.kind, value.value
        source.objects[name] = ImportedObject(kind, path, value)
    if not source.objects:
        raise _OptionError(" ".join(["the source holds no tensor, state_dict or container to import.", *source.notes]))
    untaken = _untaken(top, "", [path or source.main for path in take.values()]) if take else []
    if rest := [each for each in untaken if each not in source.metrics]:
        source.notes.append(f"Not taken: {listed(rest)}.")


def _untaken(value: Any, path: str, taken: list[str]) -> list[str]:
    if path in taken:
        return []
    if path and not any(each.startswith(f"{path}/") for each in taken):
        return [path]
    return [
        each for key, child in _children(value).items() for each in _untaken(child, f"{path}/{key}".lstrip("/"), taken)
    ]


def _default_paths(top: dict[Any, Any], source: Source, *, is_chosen: bool) -> dict[str, str]:
    prefix, (only_key, inner) = "", next(iter(top.items()))
    # DCP's own recipe wraps everything in one object.
    if len(top) == 1 and _kind(inner) == PLAIN and isinstance(inner, dict) and {*map(_kind, inner.values())} - {PLAIN}:
        top, prefix = inner, f"{only_key}/"
    paths, left_out, takeable = {}, [], []
    for key, value in top.items():
        if (number := number_of(value)) is not None:
            source.metrics[str(key)] = number
        elif type(value) in (Settings, tuple, set, bytearray):
            takeable.append(f"{prefix}{key}")
        elif _is_trackable(value):
            name = "model" if key == "state_dict" else str(key).removesuffix("_state_dict")
            paths[str(key) if name in top or name in paths else name] = f"{prefix}{key}"
        else:
            left_out.append(str(key))
    if source.metrics:
        source.notes.append(
            f"Bare values can't be tracked, so these are in ckpt.restored.metrics: {listed(source.metrics)}."
        )
    if left_out and not is_chosen:
        source.notes.append(f"Left out, since they can't be restored in place: {listed(left_out)}.")
    if takeable and not is_chosen:
        source.notes.append(f"Left out, but --take can have them: {listed(takeable)}.")
    return paths


def _children(value: Any) -> dict[str, Any]:
    value = value.value if isinstance(value, ImportedObject) else value
    entries = value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ()
    return {str(key): each for key, each in entries}


def _follow(value: Any, path: str) -> Any:
    """A key may itself hold a slash."""
    rest = path
    while rest:
        children = _children(value)
        key = rest if rest in children else rest.partition("/")[0]
        if key not in children:
            raise _OptionError(
                f"the source has no {path!r}; in place of {key!r} it has {some([*children], 20) or 'nothing'}. "
                "Correct --take."
            )
        value, rest = children[key], rest[len(key) + 1 :]
    return value


def _apply_kinds(source: Source, kinds: dict[str, str]) -> None:
    for name, kind in kinds.items():
        if name not in source.objects or kind not in KINDS:
            raise _OptionError(
                f"--kind {name}={kind}: the names are {some([*source.objects])}; the kinds are {some(KINDS)}"
            )
        value = source.objects[name].value
        is_named = isinstance(value, dict) and all(type(key) is str for key in value)
        if (kind == MODULE and not is_named) or (kind == OPTIMIZER and not is_optimizer(value)):
            raise _OptionError(
                f"--kind {name}={kind}: it is not the state_dict of such an object. Choose another kind, or another "
                "part with --take."
            )
        source.objects[name].kind = kind


def _normalize_names(source: Source, ties: dict[str, str], keep_names: bool) -> None:
    """Relume names a module's entries as they are without DDP, compilation or activation checkpointing."""
    unused = dict(ties)
    for name, part in source.objects.items():
        if part.kind != MODULE:
            continue
        keys = list(part.value)
        if not keep_names:
            keys = [_WRAPPERS.sub("", key) for key in keys]
            if all(key.startswith("module.") for key in keys):
                keys = [key.removeprefix("module.") for key in keys]
        if len(set(keys)) < len(keys):
            raise _OptionError(f"{name} has entries that differ only in their wrappers' prefixes. Add --keep-names.")
        if renamed := [(old, new) for old, new in zip(part.value, keys, strict=True) if old != new]:
            source.notes.append(f"Took wrappers' prefixes off {name}: {renamed[0][0]} is now {renamed[0][1]}.")
        state, part.value = part.value, copy.copy(part.value)
        part.value.clear()
        part.value.update(zip(keys, state.values(), strict=True))
        if isinstance(state, Weights) and state.engine:
            new_names = dict(zip(state, keys, strict=True))
            parameters = {new_names.get(key, key): each for key, each in state.engine["parameters"].items()}
            part.value.engine = state.engine | {"parameters": parameters}
        for absent, present in ties.items():
            if present in part.value and part.value.setdefault(absent, part.value[present]) is part.value[present]:
                unused.pop(absent, None)
    for absent, present in unused.items():
        raise _OptionError(
            f"--tie {absent}={present}: no module has {present} and lacks {absent}. Check both names, and give the "
            "absent one first."
        )


def choose_step(source: Source, step: int | None) -> int:
    """The number of steps done: `step`, or else what the source says. Call it after `choose`."""
    step = source.step if step is None else step
    given = {key: source.metrics[key] for key in _STEP_KEYS if type(source.metrics.get(key)) is int}
    values = {int(each) for each in given.values()}
    if step is None and len(values) > 1:
        raise _OptionError(f"the source counts its steps in several ways ({given}). Choose with --step.")
    if step is None and not values:
        source.notes.append("The source does not say how many steps were done, so this is step 0. Set it with --step.")
    elif step is None:
        source.notes.append(f"The step is the source's {next(iter(given))!r}, taken as the number of steps done.")
    source.step = next(iter(values), 0) if step is None else step
    if not 0 <= source.step <= MAX_STEPS:
        raise _OptionError(f"{source.step} is not a number of steps. Give one with --step.")
    return source.step


def _is_lightnings(value: Any) -> bool:
    """Whether a Lightning `Trainer` has written it."""
    if not isinstance(value, dict) or not isinstance(value.get("state_dict"), dict):
        return False
    return "pytorch-lightning_version" in value or value.keys() >= {*_LIGHTNING_PARTS, "global_step", "epoch"}


def _arrange_for_lightning(source: Source) -> None:
    """Make a .ckpt file into the objects that `CheckpointCallback` tracks."""
    saved = source.value
    source.objects = {"model": ImportedObject(MODULE, "state_dict", saved["state_dict"])}
    source.step = _lightning_step(saved)
    optimizers, schedulers = saved.get("optimizer_states"), saved.get("lr_schedulers")
    if type(optimizers) is not list or type(schedulers) is not list or not all(map(is_optimizer, optimizers)):
        rest = listed(str(key) for key in saved if key != "state_dict")
        source.notes.append(f"It has no optimizer state to go on with, so only the model is taken, and not {rest}.")
        source.usage = ['CheckpointCallback(..., resume={{"init_from": {run}, "init_only": ["model"]}})']
        return
    others = {
        key: dict(each) if type(each) is Settings else each
        for key, each in saved.items()
        if key not in _LIGHTNING_PARTS
    }
    source.objects |= {
        "optimizers": ImportedObject(OPTIMIZER, "optimizer_states", tuple(optimizers)),
        "schedulers": ImportedObject(STATEFUL, "lr_schedulers", tuple(schedulers)),
        "trainer": ImportedObject(STATEFUL, "all the rest", {"imported": others}),
        "data": ImportedObject(STATEFUL, "", None),
    }
    source.usage = ['CheckpointCallback(..., resume={{"init_from": {run}}})']
    source.notes.append(
        "A .ckpt file has no generators and no order of samples, so random draws and shuffles will differ from those "
        "that the old run would have made."
    )


def _lightning_step(saved: dict[str, Any]) -> int | None:
    """As the callback counts: under manual optimization, in batches."""
    try:
        loop = saved["loops"]["fit_loop"]
        if any(key.endswith("optim_step_progress") and each["total"]["completed"] for key, each in loop.items()):
            return int(loop["epoch_loop.batch_progress"]["total"]["processed"])
    except (LookupError, TypeError, AttributeError):
        pass  # before version 1.5
    step = saved.get("global_step")
    return step if type(step) is int else None
