"""A Lightning .ckpt file, as the objects that `CheckpointCallback` tracks."""

from __future__ import annotations

from typing import Any

from relume._convert.importers.source import (
    MODULE,
    OPTIMIZER,
    STATEFUL,
    ImportedObject,
    Settings,
    Source,
    is_optimizer,
    listed,
)

_PARTS = ("state_dict", "optimizer_states", "lr_schedulers")


def is_checkpoint(value: Any) -> bool:
    """Whether a Lightning `Trainer` has written it."""
    if not isinstance(value, dict) or not isinstance(value.get("state_dict"), dict):
        return False
    return "pytorch-lightning_version" in value or value.keys() >= {*_PARTS, "global_step", "epoch"}


def arrange(source: Source) -> None:
    """Say what `source` becomes."""
    saved = source.value
    source.objects = {"model": ImportedObject(MODULE, "state_dict", saved["state_dict"])}
    source.step = _step(saved)
    optimizers, schedulers = saved.get("optimizer_states"), saved.get("lr_schedulers")
    if type(optimizers) is not list or type(schedulers) is not list or not all(map(is_optimizer, optimizers)):
        rest = listed(str(key) for key in saved if key != "state_dict")
        source.notes.append(f"It has no optimizer state to go on with, so only the model is taken, and not {rest}.")
        source.usage = ['CheckpointCallback(..., resume={{"init_from": {run}, "init_only": ["model"]}})']
        return
    others = {key: dict(each) if type(each) is Settings else each for key, each in saved.items() if key not in _PARTS}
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


def _step(saved: dict[str, Any]) -> int | None:
    """As the callback counts: under manual optimization, in batches."""
    try:
        loop = saved["loops"]["fit_loop"]
        if any(key.endswith("optim_step_progress") and each["total"]["completed"] for key, each in loop.items()):
            return int(loop["epoch_loop.batch_progress"]["total"]["processed"])
    except (LookupError, TypeError, AttributeError):
        pass  # before version 1.5
    step = saved.get("global_step")
    return step if type(step) is int else None
