"""Every use of `Trainer`'s private parts. `Internals` checks that they are there before training starts.

No callback can replace a save, choose the epoch and batch to start at, or run once a step's evaluation is over.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import transformers

from relume._frameworks.patches import Original, Patches, missing_names, unsupported_version

_TESTED = "5.27.1"
_METHODS = {
    "_init_training_state": (
        "max_steps",
        "num_update_steps_per_epoch",
        "num_train_epochs",
        "resume_from_checkpoint",
        "trial",
    ),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_run_epoch": (
        *("model", "epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch", "trial"),
        *("ignore_keys_for_eval", "start_time", "resume_from_checkpoint", "epochs_trained"),
        "steps_trained_in_current_epoch",
    ),
    "_finalize_training": ("trial", "num_train_samples", "start_time"),
    "_save_checkpoint": ("model", "trial"),
    "_load_rng_state": ("checkpoint",),
    "_load_best_model": (),
}
# These exist only while it trains, so they are looked for in the code that sets them.
_LOSS_ATTRIBUTES = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def _names_in(method: str) -> tuple[str, ...]:
    return tuple(inspect.unwrap(getattr(transformers.Trainer, method, lambda: None)).__code__.co_names)


class Internals:
    """The private parts of one Trainer, under names that stay the same."""

    def __init__(self, trainer: Any) -> None:
        missing = missing_names(trainer, ("current_flos",), _METHODS)
        # Python 3.10 has only releases that skip batches through a function of their module.
        owner, skip = trainer, "get_resumed_dataloader"
        if not hasattr(owner, skip):
            owner, skip = transformers.trainer, "skip_first_batches"
        self._skipping = owner, skip
        missing += missing_names(owner, (), {skip: ("dataloader", "num_batches")})
        if skip not in _names_in("_run_epoch"):
            missing.append("get_resumed_dataloader")
        missing += [name for name in _LOSS_ATTRIBUTES if name not in _names_in("_inner_training_loop")]
        if missing:
            raise unsupported_version("transformers", transformers.__version__, _TESTED, missing)
        self._trainer = trainer
        self._first_step = 0
        """The step since which the losses have been summed."""

    def wrap_start(self, patches: Patches, loader: Callable[[], Any], start: Callable[[], int]) -> None:
        """Call `start` once model and optimizer are ready. It returns the epoch to begin with."""
        prepare = self._trainer._prepare_for_training
        prepared = []

        def init(original: Original, max_steps: int, *others: Any, **named: Any) -> tuple[int, int]:
            original(max_steps, *others, **named)
            # Trainer settles on the epoch first and prepares next. A restore needs the opposite order.
            prepared.append(prepare(max_steps, loader(), None))
            return start(), 0

        patches.wrap(self._trainer, "_init_training_state", init)
        patches.wrap(self._trainer, "_prepare_for_training", lambda *_, **__: prepared.pop())

    def wrap_epoch(self, patches: Patches, around: Callable[[int, Callable[[int], None]], None]) -> None:
        """`around` gets the epoch, and a function that runs it from a given batch."""

        def run_epoch(original: Original, **named: Any) -> None:
            def run(batches: int) -> None:
                resumed = {"resume_from_checkpoint": "relume", "epochs_trained": named["epoch"]} if batches else {}
                original(**named | resumed | {"steps_trained_in_current_epoch": batches})

            around(named["epoch"], run)

        patches.wrap(self._trainer, "_run_epoch", run_epoch)
        # The loader and the generators are in place already.
        patches.wrap(*self._skipping, lambda original, dataloader, num_batches: dataloader)
        patches.wrap(self._trainer, "_load_rng_state", lambda *_, **__: None)

    def replace_saves(self, patches: Patches, request: Callable[[], None], *, is_exporting: bool) -> None:
        """Call `request` wherever Trainer would write a checkpoint. With `is_exporting`, it still writes the model."""
        args = self._trainer.args

        def save(original: Original, *others: Any, **named: Any) -> None:
            request()
            if is_exporting:
                args.save_only_model = True
                try:
                    original(*others, **named)
                finally:
                    args.save_only_model = False

        patches.wrap(self._trainer, "_save_checkpoint", save)
        patches.wrap(self._trainer, "_load_best_model", lambda *_: None)

    def wrap_end(self, patches: Patches, before: Callable[[], None]) -> None:
        """Call `before` ahead of Trainer's final report."""
        trainer = self._trainer

        def finalize(original: Original, *others: Any, **named: Any) -> Any:
            before()
            if trainer._initial_global_step:
                # Trainer divides by the steps since the resume, and the sum covers the whole run.
                steps = max(trainer.state.global_step - self._first_step, 1)
                mean = (trainer._total_loss_scalar + trainer._tr_loss.item()) / steps
                trainer._total_loss_scalar = mean * max(trainer.state.global_step - trainer._initial_global_step, 0.001)
                trainer._tr_loss.zero_()
            return original(*others, **named)

        patches.wrap(trainer, "_finalize_training", finalize)

    def losses(self) -> dict[str, Any]:
        """The running sums behind the logged loss, to save."""
        trainer = self._trainer
        return {
            "since_log": trainer._tr_loss.item(),
            "total": trainer._total_loss_scalar,
            "logged_step": trainer._globalstep_last_logged,
            "flos": trainer.current_flos,
            "first_step": self._first_step,
        }

    def restore_losses(self, losses: Mapping[str, Any]) -> None:
        """Put back what `losses` gave."""
        trainer = self._trainer
        trainer._tr_loss.fill_(losses["since_log"])
        trainer._total_loss_scalar, trainer._globalstep_last_logged = losses["total"], losses["logged_step"]
        trainer.current_flos, self._first_step = losses["flos"], losses.get("first_step", 0)
