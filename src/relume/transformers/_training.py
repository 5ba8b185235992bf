"""One `Trainer.train` under a Checkpointer: where it saves, and how it goes on."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from accelerate.utils import send_to_device

from relume._engine.events import warn
from relume._frameworks import loaders
from relume._frameworks.checkpointer import TrainerCheckpointer, scalar
from relume._frameworks.patches import Original, Patches
from relume._state.scalars import reported
from relume.errors import MismatchError
from relume.torch import DataLoader
from relume.transformers import _imported, _progress, _trl
from relume.transformers._advice import Subclass, warn_of_callbacks
from relume.transformers._internals import Internals

OWN_NAMES = ("model", "optimizer", "scheduler", "scaler", "trainer", "data")
_TIMES = ("_runtime", "_per_second", "_time")
"""How the names of logged metrics end if they depend on the clock."""


class Training(Patches):
    """The patches of one `train`. It saves between two steps, or after all that ends an epoch: not on its last step."""

    _run: TrainerCheckpointer
    _loader: loaders.ResumableLoader
    _subclass: Subclass

    def __init__(
        self,
        trainer: Any,
        internals: Internals,
        open_checkpointer: Callable[..., TrainerCheckpointer],
        tracked: Mapping[str, Any],
        is_exporting: bool,
    ) -> None:
        super().__init__()
        self._trainer, self._internals, self._open = trainer, internals, open_checkpointer
        self._epoch = self._batches = 0
        """The next batch to train on."""
        self._ended_step = 0
        self._losses: list[Any] = []
        """Each batch's share of the loss of the step under way."""
        self._is_save_requested = self._has_stopped = self._has_trained = self._is_reentering = False
        self._is_imported = self._has_old_order = False
        self._restored: Mapping[str, Any] | None = None
        self._further, self._is_exporting = tracked, is_exporting
        self._objects: dict[str, Any] = {}
        self.wrap(trainer, "get_train_dataloader", self._load_training)
        self.wrap(trainer, "get_eval_dataloader", self._load_evaluation)
        self.wrap(trainer, "get_batch_samples", self._fetch)
        self.wrap(trainer.callback_handler, "on_train_begin", self._begin)
        internals.wrap_start(self, lambda: self._loader, self._start)
        internals.wrap_epoch(self, self._run_epoch)
        internals.replace_saves(self, self._request_save, is_exporting=is_exporting)
        internals.wrap_end(self, self._end)

    def _load_training(self, request: Original) -> Any:
        if "_loader" in vars(self):  # a callback is asking
            return request()
        args, to_split, split = self._trainer.args, [], []

        def prepare(original: Original, loader: Any, *others: Any, **named: Any) -> Any:
            is_dealt = loaders.is_map_style(loader) or isinstance(loader, DataLoader)
            if is_dealt or self._trainer.accelerator.dispatch_batches is not False:
                to_split.append(loader)
                return loader
            split.append(original(loader, *others, **named).base_dataloader)  # whose dataset is this rank's share
            return split[-1]

        with Patches() as patches:
            patches.wrap(self._trainer.accelerator, "prepare_data_loader", prepare)
            loader = request()
        seed = args.seed if args.data_seed is None else args.data_seed
        if isinstance(loader, DataLoader):
            self._loader = loaders.ResumableLoader(loader)
        elif any(each is loader for each in to_split):
            self._loader = loaders.make_resumable(loader, seed, None)
            self._loader.loader._deals_runs = _trl.compares_rollouts(self._trainer)
            if not loaders.is_map_style(loader):
                self._loader.loader._read_in_order().deals_batches = True  # as Accelerate does
        elif any(each is loader for each in split):  # all ranks must shuffle alike before they take their shares
            self._loader = loaders.make_resumable(loader, seed, "self")
        else:  # a subclass has kept it from Accelerate, so it is this rank's own
            self._loader = loaders.make_resumable(loader, seed + args.process_index, "self")
        return self._loader

    def _load_evaluation(self, request: Original, *others: Any, **named: Any) -> Any:
        loader = request(*others, **named)
        loaders.isolate_generator(loader, self)
        return loader

    def _default_options(self) -> dict[str, Any]:
        args = self._trainer.args
        defaults: dict[str, Any] = {}
        if args.save_strategy == "steps" and self._trainer.state.save_steps > 0:
            defaults["every"] = int(self._trainer.state.save_steps)
        if args.save_total_limit:
            defaults["keep"] = args.save_total_limit
        if args.metric_for_best_model is not None:
            name = args.metric_for_best_model.removeprefix("eval_")
            defaults["best"] = f"{'max' if args.greater_is_better else 'min'}:eval_{name}"
        return defaults

    def _start(self) -> int:
        """Resume. Returns the epoch to begin with."""
        trainer = self._trainer
        self._run = self._open(**self._default_options())
        self.enter_context(self._run.checkpointer)
        self._run.job.recorder.total = trainer.state.max_steps
        # The model with DDP's wrapper, whose bucket order is state too.
        objects = {"model": trainer.model_wrapped, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler is not None:
            objects["scaler"] = trainer.accelerator.scaler
        if trainer.is_deepspeed_enabled:  # the engine has the optimizer, and perhaps the scheduler
            del objects["optimizer"]
            if trainer.model_wrapped.lr_scheduler is not None:
                del objects["scheduler"]
        objects |= self._further
        optional = {name: each for name, each in _trl.objects(trainer).items() if name not in objects}
        self._objects = objects | optional
        self._run.job.track(optional, is_optional=True)  # earlier releases did not save them
        state, data = self._run.resume(
            objects,
            self._gather,
            lambda: self._loader.position(self._batches),
            partial(_progress.callback_states, trainer),
        )
        for name in ("evaluate", "predict", "save_model"):
            self.wrap(trainer, name, self._run.unwatched)
        self.wrap(trainer, "training_step", self._train_on_batch)
        if state is None:
            return 0
        if "imported" in state or state.get("is_imported"):
            self._is_imported, self._has_old_order = True, _imported.keep_order(trainer, self._loader)
        if "imported" in state:
            state, data = self._take_over(state)
        self._restored, self._epoch, self._has_stopped = state, state["epoch"], state["has_stopped"]
        _progress.restore(trainer, state)
        _trl.restore(trainer, state)
        self._ended_step = trainer.state.global_step
        self._batches = 0 if data is None else self._restore_data(data, state["batches"])
        self._is_reentering = data is not None and state["batches"] > 0
        if trainer.args.eval_on_start:
            self.callback(setattr, trainer.args, "eval_on_start", True)
            trainer.args.eval_on_start = False
        is_finished = self._has_stopped or trainer.state.global_step >= trainer.state.max_steps
        if is_finished or self._epoch >= trainer.state.num_train_epochs:
            self._run.job.say_finished(trainer.state.global_step)
        return int(trainer.state.num_train_epochs) if is_finished else self._epoch

    def _train_on_batch(self, train: Original, *others: Any, **named: Any) -> Any:
        """The logged loss won't do for the guard or the history: it is a mean of many steps, and leaves NaNs out."""
        loss = train(*others, **named)
        if (share := scalar(loss)) is not None:
            self._losses.append(share)
        if self._run.guarded == "loss":
            # Trainer has divided it by the step's number of batches, which is lower at the end of an epoch.
            self._run.observe(loss * self._trainer.current_gradient_accumulation_steps)
        return loss

    def _take_over(self, imported: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """The state and the data's position that stand for a `checkpoint-N` folder of Trainer's own."""
        trainer, loader, step = self._trainer, self._loader, imported["imported"]["global_step"]
        per_step = trainer.args.gradient_accumulation_steps
        try:
            epoch, steps = divmod(step, max(-(-len(loader) // per_step), 1))
        except TypeError:  # Trainer takes a stream for one long epoch
            epoch, steps = 0, step
        loader.begin(epoch)
        data = loader.position_after(steps * per_step) if steps else None
        if has_same_ranks := _imported.restore_generators(imported.get("generators"), trainer.args):
            self._run.keep_generators()
        if data is not None and data.get("order") != "sequential" and not (has_same_ranks and self._has_old_order):
            warn(
                f"step {step} lies inside epoch {epoch}, whose order is not in a checkpoint-N folder. The rest of "
                "that epoch may repeat some samples and miss others."
            )
        losses = {"since_log": 0.0, "total": 0.0, "logged_step": step, "flos": 0.0, "first_step": step}
        state = {"epoch": epoch, "batches": steps * per_step, "has_stopped": False, "losses": losses}
        return state | _progress.from_imported(trainer, imported["imported"]), data

    def _restore_data(self, data: Mapping[str, Any], batches: int) -> int:
        """Returns how many batches of the epoch count as done."""
        loader = self._loader
        loader.may_resize = True
        done = loader.restore(data, self._epoch, batches)
        before, length = data.get("dataset_length"), loader.loader._length() if "offset" in data else None
        if before != length and (advice := self._advice_against_early_end(done)):
            raise MismatchError(
                f"The training dataset had {before} samples and has {length} now. Trainer works out its steps and "
                f"epochs as if it always had, and would end this run early. {advice}"
            )
        return done

    def _advice_against_early_end(self, batches: int) -> str | None:
        """Trainer stops at a number of steps or of epochs, and derives the one from the other."""
        args, state = self._trainer.args, self._trainer.state
        per_step = args.gradient_accumulation_steps
        per_epoch = max(-(-len(self._loader) // per_step), 1)
        counted = self._epoch * per_epoch + batches // per_step  # the steps so far, had all epochs been like this
        if self._has_stopped:
            return None
        if args.max_steps > 0:
            room = max(state.num_train_epochs * per_epoch - counted, 0)
            return "Set num_train_epochs in place of max_steps." if room < state.max_steps - state.global_step else None
        is_cut = counted < min(state.global_step, state.max_steps)
        return "Set max_steps in place of num_train_epochs." if is_cut else None

    def _gather(self) -> dict[str, Any]:
        self._subclass.check()
        return {
            "epoch": self._epoch,
            "batches": self._batches,
            "has_stopped": self._has_stopped,
            "losses": self._internals.losses(),
            **({"is_imported": True} if self._is_imported else {}),
            **_progress.gather(self._trainer),
            **_trl.gather(self._trainer),
        }

    def _begin(self, begin: Original, *others: Any, **named: Any) -> Any:
        with self._run.repeating_hooks(self._further):
            control = begin(*others, **named)
        self._rewind(is_last_time=not self._is_reentering)
        self._subclass = Subclass(self._trainer, self._objects, _trl.known_names(self._trainer))
        if not self._is_exporting and self._trainer.args.save_strategy != "no":
            warn_of_callbacks(self._trainer)
        return control

    def _rewind(self, is_last_time: bool) -> None:
        """Callbacks hear of the start of training, and of a resumed epoch, a second time. Undo what that did."""
        if self._restored is not None:
            _progress.restore(self._trainer, self._restored)
            self._internals.restore_losses(self._restored["losses"])
            self._run.rewind_generators()
        if is_last_time:
            self._restored = None

    def _run_epoch(self, epoch: int, run: Callable[[int], None]) -> None:
        trainer = self._trainer
        self._rewind(is_last_time=True)
        if not self._is_reentering:
            self._loader.begin(epoch)
            if self._is_imported:
                _imported.draw_like_torch(self._loader, epoch)
        self._run.watch([self._loader], trainer.accelerator.scaler, is_fed=self._run.guarded == "loss")
        self._epoch, self._has_trained, self._is_reentering = epoch, True, False
        run(self._batches - self._batches % trainer.args.gradient_accumulation_steps)
        is_stopping = trainer.control.should_training_stop
        self._has_stopped = is_stopping and _progress.has_stopped_early(trainer)
        if not is_stopping or trainer.control.should_epoch_stop or self._is_exhausted():
            self._epoch, self._batches = epoch + 1, 0
        self._step()

    def _is_exhausted(self) -> bool:
        return self._loader.has_length and self._batches >= len(self._loader)

    def _fetch(self, fetch: Original, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """Trainer comes here first thing in a step, when the one before has been logged and evaluated."""
        if self._trainer.state.global_step != self._ended_step:
            self._step()
        elif not self._ended_step:  # for eval_on_start
            self._run.job.recorder.note(0, reported(self._take_row()))
        found = fetch(map(partial(send_to_device, device=device), epoch_iterator), num_batches, device)
        self._batches += len(found[0])
        return found

    def _request_save(self) -> None:
        state = self._trainer.state
        is_periodic = self._trainer.args.save_strategy == "steps" and state.save_steps > 0
        if not (is_periodic and state.global_step % state.save_steps == 0):  # `every` has taken those over
            self._is_save_requested = True

    def _metrics(self) -> dict[str, Any]:
        state, metrics = self._trainer.state, {}
        for entry in reversed(state.log_history):
            if entry.get("step") != state.global_step:
                break
            metrics.update({name: value for name, value in entry.items() if isinstance(value, numbers.Real)})
        metrics.pop("step", None)
        return metrics

    def _take_row(self) -> dict[str, Any]:
        """The history's row for the step that has just ended."""
        losses, self._losses = self._losses, []
        row = {name: each for name, each in self._metrics().items() if not name.endswith(_TIMES)}
        if "loss" in row:
            row["logged_loss"] = row.pop("loss")
        return ({"loss": sum(losses)} if losses else {}) | row

    def _step(self) -> None:
        must_save, self._is_save_requested = self._is_save_requested, False
        self._ended_step = self._trainer.state.global_step
        self._run.step(self._ended_step, self._metrics(), self._take_row(), must_save=must_save)

    def _end(self) -> None:
        trainer, checkpointer = self._trainer, self._run.checkpointer
        self._run.job.conclude()
        if self._has_trained:
            self._run.save(self._ended_step, self._metrics())
        checkpointer.wait()
        if trainer.args.load_best_model_at_end and trainer.state.best_metric is not None:
            # A resume, since the files may be spread over the nodes. Nothing is saved after it.
            checkpointer.resume(
                tag="best", skip=[name for name in (*self._objects, "trainer", "data") if name != "model"]
            )
