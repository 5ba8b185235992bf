"""Programs for Transformers' Trainer and for Accelerate, written as their users would write them."""

import copy
import os
import types

import torch
import transformers
from torch.utils.data import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_callback import ExportableState

import relume.accelerate
import relume.transformers
from tests.frameworks.jobs import Fate, Stream, digest, error_of, noise, on_own_node, run_docs
from tests.support import footprint
from tests.support.alone import heard

TEXT = b"A job is killed, loses nodes and their disks, comes back on other machines, and goes on from the bits it had."


class Crops(Dataset):
    """Random crops of a text. The first token tells which sample it is."""

    def __init__(self, size, is_random=True):
        self.size, self.is_random = size, is_random

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError(index)
        start = index + (int(noise() * 20) if self.is_random else 0)
        tokens = torch.tensor([index, *TEXT[start : start + 5]])
        return {"input_ids": tokens, "labels": tokens}


def tiny():
    shape = {"vocab_size": 128, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))


class Diary(transformers.TrainerCallback, ExportableState):
    """Each event must count once, and see the same counters."""

    def __init__(self):
        self.entries, self.seen = [], []

    def on_train_begin(self, args, state, control, **others):
        self.entries = [["begin", noise()]]

    def on_epoch_begin(self, args, state, control, **others):
        self.entries.append(["epoch begin", state.global_step, noise()])

    def on_step_end(self, args, state, control, **others):
        self.entries.append(["step", state.global_step, state.epoch])

    def on_evaluate(self, args, state, control, metrics, **others):
        self.entries.append(["evaluation", state.global_step, metrics["eval_loss"]])

    def on_epoch_end(self, args, state, control, **others):
        self.entries.append(["epoch end", state.global_step, noise()])

    def state(self):
        return {"args": {}, "attributes": {"entries": self.entries, "seen": self.seen}}


class Watcher(transformers.TrainerCallback):
    def __init__(self, fate, stop_at):
        self.fate, self.stop_at, self.weights = fate, stop_at, {}

    def on_pre_optimizer_step(self, args, state, control, **others):
        self.fate.during(state.global_step + 1)

    def on_step_end(self, args, state, control, **others):
        control.should_training_stop |= state.global_step == self.stop_at

    def on_evaluate(self, args, state, control, model, **others):
        self.weights[state.global_step] = digest(model.state_dict())


class Noting(Trainer):
    """A subclass, as libraries make them."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.diary.seen += inputs["input_ids"][:, 0].tolist()
        return super().training_step(model, inputs, num_items_in_batch)


def arguments(**settings):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    return TrainingArguments("out", **quiet | {"per_device_train_batch_size": 2, "learning_rate": 1e-3} | settings)


def train(
    kill=None, preempt=None, model=None, size=8, stream=False, patience=None, stop_at=None, options=None, **given
):
    """With 8 samples for each rank: three epochs of four steps, unless `given` says otherwise."""
    transformers.set_seed(1)
    fate, diary = Fate(kill, preempt), Diary()
    place = on_own_node() if given.pop("spread", False) else {}
    watcher = Watcher(fate, stop_at)
    stoppers = [transformers.EarlyStoppingCallback(patience, 100)] if patience else []
    trainer = Noting(
        GPT2LMHeadModel.from_pretrained(model) if model else tiny(),
        arguments(**{"num_train_epochs": 3, "save_steps": 2, "logging_steps": 3, "warmup_steps": 1} | given),
        train_dataset=Stream(Crops(size)) if stream else Crops(size),
        eval_dataset=Crops(4, is_random=False),
        callbacks=[diary, watcher, *stoppers],
    )
    trainer.diary = diary
    relume.transformers.attach(trainer, on_event=fate.on_event, **place | (options or {}))
    output = trainer.train()
    steady = ("loss", "eval_loss", "grad_norm", "learning_rate", "epoch", "step", "total_flos")
    weights = digest(trainer.model.state_dict())
    return {
        "weights": weights,
        "optimizer": digest(trainer.optimizer.state_dict()),
        "scheduler": digest(trainer.lr_scheduler.state_dict()),
        "counters": [trainer.state.epoch, trainer.state.global_step, trainer.state.best_metric],
        "loss": round(output.training_loss, 5),
        "log": [{name: entry[name] for name in steady if name in entry} for entry in trainer.state.log_history],
        "diary": diary.entries,
        "seen": diary.seen,
        "is_best": trainer.args.load_best_model_at_end
        and watcher.weights.get(trainer.state.best_global_step) == weights,
    }


def split_stream(size, **settings):
    """The samples of each step of one epoch, under Accelerate's own loader and under Relume's."""

    class Listing(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            found[-1].append(inputs["input_ids"][:, 0].tolist())
            return torch.zeros(())

    found = []
    for is_attached in (False, True):
        found.append([])
        stream = Stream(Crops(size, is_random=False), seed=1)
        trainer = Listing(tiny(), arguments(max_steps=20, save_strategy="no", **settings), train_dataset=stream)
        trainer.add_callback(OneEpoch())
        if is_attached:
            relume.transformers.attach(trainer)
        trainer.train()
    return found


class OneEpoch(transformers.TrainerCallback):
    def on_epoch_end(self, args, state, control, **others):
        control.should_training_stop = True


def refusals():
    def attached(change=lambda trainer: None, options=None, **settings):
        trainer = Trainer(tiny(), arguments(**settings), train_dataset=Crops(4))
        change(trainer)
        relume.transformers.attach(trainer, **options or {})
        return trainer

    def changed():
        Trainer._save_checkpoint = lambda self, model, trial, metrics: None
        del Trainer._load_rng_state
        Trainer.get_resumed_dataloader = lambda self, dataloader, skipped: dataloader
        attached()

    attempts = {
        "sharded": lambda: attached(lambda trainer: setattr(trainer, "is_distributed_loading_by_transformers", True)),
        "argument": lambda: attached(auto_find_batch_size=True),
        "sampling": lambda: attached(train_sampling_strategy="batch_rebalance"),
        "option": lambda: attached(options={"kep": 3}),
        "track": lambda: attached(options={"track": {"model": tiny()}}),
        "twice": lambda: relume.transformers.attach(attached()),
        "no trainer": lambda: relume.transformers.attach(tiny()),
        "path": lambda: attached().train("out/checkpoint-500"),
        "trial": lambda: attached().train(trial={}),
        "required": lambda: attached().train(resume_from_checkpoint=True),
        "changed": changed,
    }
    return {name: error_of(attempt) for name, attempt in attempts.items()}


def as_a_guest():
    """What differs after training with Relume from after training without, and whether a copy is attached."""

    def train(attach):
        settings = {"max_steps": 2, "save_strategy": "no", "eval_strategy": "steps", "eval_steps": 1}
        trainer = Trainer(tiny(), arguments(**settings), train_dataset=Crops(4), eval_dataset=Crops(2))
        attach(trainer)
        is_copy_attached = copy.deepcopy(trainer).train.__class__ is not types.MethodType
        trainer.train()
        vars(trainer).pop("train", None)  # which is what attach() is for
        trainer.callback_handler.train_dataloader = None  # Trainer remembers the loader that it was handed
        parts = [trainer, trainer.accelerator, trainer.callback_handler, *trainer.model.modules()]
        return {"attached copy": is_copy_attached} | footprint.of_objects(parts) | footprint.of_process()

    return footprint.changes(train(lambda trainer: None), train(relume.transformers.attach))


class Averaging(Trainer):
    """A subclass with state of its own."""

    def __init__(self, *others, **named):
        super().__init__(*others, **named)
        self.average, self.count, self.constant = tiny().requires_grad_(False), 0, [1, 2]

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.count += 1
        for mean, each in zip(self.average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(each.data, 1 / self.count)
        return super().training_step(model, inputs, num_items_in_batch)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Resetting(transformers.TrainerCallback):
    def __init__(self, average):
        self.average = average

    def on_train_begin(self, args, state, control, **others):
        torch.nn.init.zeros_(self.average.lm_head.weight)


def subclassed(tracked, kill=None, options=None, resets=False):
    transformers.set_seed(1)
    fate = Fate(kill)
    trainer = Averaging(tiny(), arguments(max_steps=4, save_steps=1), train_dataset=Crops(8))
    trainer.add_callback(Watcher(fate, None))
    if resets:
        trainer.add_callback(Resetting(trainer.average))
    track = {name: {"average": trainer.average, "own": trainer}[name] for name in tracked}
    with heard() as texts:
        relume.transformers.attach(trainer, track=track, on_event=fate.on_event, **options or {})
        trainer.train()
    return {"average": digest(trainer.average.state_dict()), "warnings": texts}


class Uploader(transformers.TrainerCallback):
    def __init__(self):
        self.is_whole = []

    def on_save(self, args, state, control, model, **others):
        folder = f"{args.output_dir}/checkpoint-{state.global_step}"
        with torch.random.fork_rng():
            exported = GPT2LMHeadModel.from_pretrained(folder).state_dict() if os.path.isdir(folder) else {}
        self.is_whole.append(digest(exported) == digest(model.state_dict()))


def exporting(export=True, kill=None, options=None):
    transformers.set_seed(1)
    settings = {"max_steps": 6, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 2}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    fate, uploader, data = Fate(kill), Uploader(), Crops(8, is_random=False)
    trainer = Trainer(tiny(), arguments(**settings), train_dataset=data, eval_dataset=data)
    for callback in (Watcher(fate, None), uploader):
        trainer.add_callback(callback)
    with heard() as texts:
        relume.transformers.attach(trainer, export=export, on_event=fate.on_event, **options or {})
        trainer.train()
    return {
        "weights": digest(trainer.model.state_dict()),
        "folders": sorted(name for name in os.listdir("out") if name.startswith("checkpoint-")),
        "best": trainer.state.best_model_checkpoint,
        "is_whole": all(uploader.is_whole),
        "warnings": texts,
    }


def manual_page():
    names = run_docs("Transformers", {"model": tiny(), "args": arguments(max_steps=3), "dataset": Crops(8)})
    return names["trainer"].state.global_step


def accelerate_page(kill=None, options=None):
    """The manual's loop, as it stands there."""
    os.environ["ACCELERATE_USE_CPU"] = "1"
    transformers.set_seed(1)
    fate, model = Fate(kill), tiny()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    optimizer.register_step_pre_hook(lambda *_: fate.during(names["step"] + 1))
    make = relume.accelerate.attach
    relume.accelerate.attach = lambda *given, **named: make(*given, **named | (options or {}), on_event=fate.on_event)
    loader = torch.utils.data.DataLoader(Crops(52), 2, shuffle=True)
    names = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    run_docs("Accelerate", names)
    return [digest(model.state_dict(), optimizer.state_dict(), scheduler.state_dict()), names["step"]]
