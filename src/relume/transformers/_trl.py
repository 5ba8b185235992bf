"""What TRL's trainers keep beside Trainer's own state. Every use of TRL's private names is here.

A name that a later TRL adds is not lost in silence: `Subclass` warns of whatever changes and is not listed.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from relume._engine.events import warn
from relume._frameworks.patches import unsupported_version

_TESTED = "1.20.0"
_ROLLOUTS = "_buffered_inputs"
_SAVED = (_ROLLOUTS, "_step", "_metrics", "_total_train_tokens", "entropy_coef", "_last_world_entropy")
# Clocks, texts that are only logged, what each batch makes anew, and vLLM's mark, which must not come back.
_NOT_STATE = (
    *("_current_train_step_time", "_logs", "_pending_extra_logs", "_pending_metrics", "_last_loaded_step"),
    *("_batch_environments", "_async_tool_dicts", "_sync_tool_dicts", "_tool_dicts", "environments"),
)


def _is_trl(trainer: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def compares_rollouts(trainer: Any) -> bool:
    """Whether it gathers the ranks' batches, and takes neighbouring samples for one prompt's completions."""
    return _is_trl(trainer) and hasattr(trainer, "num_generations")


def check(trainer: Any) -> None:
    """Refuse a release of TRL that keeps its rollouts elsewhere."""
    is_buffered = compares_rollouts(trainer) and hasattr(trainer.args, "steps_per_generation")
    if is_buffered and (missing := [name for name in (_ROLLOUTS, "_step") if name not in vars(trainer)]):
        import trl

        raise unsupported_version("trl", trl.__version__, _TESTED, missing, "transformers")


def objects(trainer: Any) -> dict[str, Any]:
    """The reference model, if training moves it. One that stays as the script loads it is not worth the room."""
    is_moving = _is_trl(trainer) and getattr(trainer.args, "sync_ref_model", False)
    return {"ref_model": trainer.ref_model} if is_moving and trainer.ref_model is not None else {}


def known_names(trainer: Any) -> tuple[str, ...]:
    """The attributes that are saved, or are no state."""
    return (*_SAVED, *_NOT_STATE) if _is_trl(trainer) else ()


def gather(trainer: Any) -> dict[str, Any]:
    """Its part of the trainer's state."""
    saved = {name: vars(trainer)[name] for name in _SAVED if name in vars(trainer)}
    return {"trl": saved | {"layout": _layout(trainer)}} if _is_trl(trainer) else {}


def _layout(trainer: Any) -> list[Any]:
    args = trainer.args
    return [args.world_size, args.per_device_train_batch_size, getattr(args, "steps_per_generation", None)]


def restore(trainer: Any, state: Mapping[str, Any]) -> None:
    """Put back what `gather` gave. TRL generates anew where it finds no rollouts."""
    saved = state.get("trl", {})
    is_alike = saved.get("layout") == _layout(trainer)
    for name in saved.keys() & vars(trainer).keys() & {*_SAVED} - ({_ROLLOUTS, "_step"} if not is_alike else set()):
        setattr(trainer, name, copy.copy(saved[name]))
    if _ROLLOUTS in vars(trainer) and not is_alike:
        args = trainer.args
        trainer._step = trainer.state.global_step * args.gradient_accumulation_steps
        if trainer._step % (getattr(args, "steps_per_generation", 1) * getattr(args, "num_iterations", 1)):
            warn(
                "the checkpoint has no rollouts for this layout, so those that were under way are generated anew. "
                "To keep them, resume with the number of ranks, batch size and steps_per_generation that saved it."
            )
