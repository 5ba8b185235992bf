"""Lightning programs that are resumed twice: by Relume, and by Lightning itself as the reference."""

import inspect
import json
import shutil
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import relume
from relume.lightning import CheckpointCallback
from tests.frameworks.jobs import digest, error_of, ranks
from tests.frameworks.lightning_jobs import QUIET
from tests.support.command import relume_

SAMPLES = torch.arange(24.0).reshape(8, 3).sin()


class Crash(Exception):
    pass


class Small(lightning.LightningModule):
    """Nothing in it is random, so that a file without generators goes on exactly."""

    def __init__(self, crash_at=None, first="first"):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential()
        self.net.add_module(first, nn.Linear(3, 3))
        self.net.add_module("head", nn.Linear(3, 1))
        self.crash_at, self.trained = crash_at, []

    def loss(self, batch):
        return self.net(torch.cat(batch) if isinstance(batch, list) else batch).sub(1).square().mean()

    def training_step(self, batch, index):
        if self.global_step == self.crash_at:
            raise Crash
        self.trained.append([self.current_epoch, index])
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", abs(self.current_epoch - 1.0), batch_size=1)  # best after the second epoch

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        steps, epochs = (torch.optim.lr_scheduler.ExponentialLR(optimizer, each) for each in (0.99, 0.7))
        return [optimizer], [{"scheduler": steps, "interval": "step"}, epochs]


class ByHand(Small):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters()) for each in self.net]


class Rows(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


LOADERS = {
    "plain": lambda: DataLoader(SAMPLES, 2),
    "shuffled": lambda: DataLoader(SAMPLES, 2, shuffle=True),
    "stream": lambda: DataLoader(Rows(), 2),
    "cycled": lambda: [DataLoader(SAMPLES, 2), DataLoader(SAMPLES[:4], 2)],
}


def train(module, *extra, loader="plain", ckpt_path=None, scaled=False, **settings):
    """Three epochs of four batches. Returns the Trainer, and Relume's warnings."""
    if scaled:
        settings["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0, growth_interval=3))
    trainer = lightning.Trainer(
        callbacks=list(extra), **QUIET | {"max_epochs": 3, "num_sanity_val_steps": 0} | settings
    )
    with warnings.catch_warnings(record=True) as seen, suppress(Crash):
        warnings.simplefilter("always")
        data = LOADERS[loader]() if isinstance(loader, str) else loader
        trainer.fit(module, data, DataLoader(SAMPLES[:1]), ckpt_path=ckpt_path)
    return trainer, [str(each.message) for each in seen if each.category is relume.CheckpointWarning]


def outcome(trainer):
    return {
        "weights": digest(trainer.lightning_module.state_dict()),
        "optimizers": digest([each.state_dict() for each in trainer.optimizers]),
        "precision": trainer.precision_plugin.state_dict(),
        "counters": [trainer.current_epoch, trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped],
    }


def as_before_version_1_5(path):
    saved = torch.load(path)
    del saved["loops"]
    for entry in saved["optimizer_states"][0]["state"].values():
        entry["step"] = int(entry["step"])
    torch.save(saved | {"pytorch-lightning_version": "1.4.9", "epoch": saved["epoch"] + 1, "callbacks": {}}, path)


def averaging(is_averaged):
    is_there = hasattr(callbacks, "EMAWeightAveraging")  # it came with Lightning 2.6
    return [callbacks.EMAWeightAveraging(decay=0.5)] if is_averaged and is_there else []


@cache
def uninterrupted(arguments):
    kind, is_averaged, settings = json.loads(arguments)
    return train(globals()[kind](), *averaging(is_averaged), enable_checkpointing=False, **settings)[0]


def on_from(run, saving=None, crash_at=None, cut=None, model="Small", is_old=False, is_averaged=False, **settings):
    """An old run ends in a crash or at the limits of `cut`, and Relume goes on from its last file."""
    kind, whole = globals()[model], uninterrupted(json.dumps([model, is_averaged, settings]))
    files = callbacks.ModelCheckpoint(run, "last", enable_version_counter=False, **saving or {})
    old, _ = train(kind(crash_at), *averaging(is_averaged), files, **settings | (cut or {}))
    if cut:
        old.save_checkpoint(f"{run}/last.ckpt")
    if is_old:
        as_before_version_1_5(f"{run}/last.ckpt")
    step = relume_("import", f"{run}/last.ckpt", f"{run}/imported", "--json").json["step"]
    saving = CheckpointCallback(f"{run}/new", resume={"init_from": f"{run}/imported"})
    new, said = train(kind(), *averaging(is_averaged), saving, **settings)
    trained = new.lightning_module.trained
    return {
        "step": step,
        "first": trained[0],
        "is_tail": trained == whole.lightning_module.trained[-len(trained) :],
        "is_exact": outcome(new) == outcome(whole),
        "said": " ".join(said),
    }


def imported(cases):
    return {name: on_from(name, **settings) for name, settings in cases.items()}


def on_with_ranks(source):
    loader = DataLoader(SAMPLES.repeat(ranks(), 1), 2)
    saving = CheckpointCallback("new", resume={"init_from": source})
    trainer, _ = train(Small(), saving, loader=loader, devices=ranks())
    return [trainer.lightning_module.trained[0], outcome(trainer)]


def _set_rate(module, checkpoint):
    checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.3


def _drop_head(module, checkpoint):
    module.strict_loading = False
    del checkpoint["state_dict"]["net.head.weight"]


def _new_head(module, checkpoint):
    module.net.head = nn.Linear(3, 1)


def _rename(module, checkpoint):
    checkpoint["state_dict"] = {key.replace("first", "body"): each for key, each in checkpoint["state_dict"].items()}


EDITS = {
    "nothing": lambda module, checkpoint: None,
    "weight": lambda module, checkpoint: checkpoint["state_dict"].update({"net.head.bias": torch.ones(1)}),
    "weight in place": lambda module, checkpoint: checkpoint["state_dict"]["net.head.weight"].data.mul_(2),
    "first weights": lambda module, checkpoint: checkpoint["state_dict"].update(
        module.net.head.state_dict(prefix="net.head.")
    ),
    "dropped key": _drop_head,
    "new module": _new_head,
    "renamed": _rename,
    "rate": _set_rate,
    "by a callback": _set_rate,
    "no optimizer": lambda module, checkpoint: checkpoint.update(optimizer_states=[], lr_schedulers=[]),
    "schedule": lambda module, checkpoint: checkpoint["lr_schedulers"][0].update(gamma=0.5),
    "patience": lambda module, checkpoint: [each.update(patience=0) for each in checkpoint["callbacks"].values()],
    "no loops": lambda module, checkpoint: checkpoint.pop("loops"),
}


def edited():
    """For each edit, what Lightning's own resume and Relume's come to."""

    class Hooked(Small):
        def on_load_checkpoint(self, checkpoint):
            if edit != "by a callback":
                EDITS[edit](self, checkpoint)

    class Editor(callbacks.EarlyStopping):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            if edit == "by a callback":
                EDITS[edit](module, checkpoint)

    def go_on(*extra, **way):
        module = Hooked(first="body" if edit == "renamed" else "first")
        return outcome(
            train(module, Editor("val_loss", patience=9), *extra, max_epochs=4, limit_train_batches=1, **way)[0]
        )

    old, _ = train(
        Small(), Editor("val_loss", patience=9), CheckpointCallback("run"), max_epochs=2, limit_train_batches=1
    )
    old.save_checkpoint("old.ckpt")
    found = {}
    for edit in EDITS:
        copy = shutil.copytree("run", edit)
        found[edit] = go_on(ckpt_path="old.ckpt", enable_checkpointing=False), go_on(CheckpointCallback(copy))
    return found


def unmended():
    """A hook that has nothing to do with a misfit must not hide it."""

    class Idle(Small):
        def on_load_checkpoint(self, checkpoint):
            pass

    class Reversed(Idle):
        def configure_optimizers(self):
            groups = [{"params": each.parameters()} for each in self.net[::-1]]
            optimizer = torch.optim.Adam(groups)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for _ in range(2)]

    train(Small(), CheckpointCallback("run"), max_epochs=1)
    return [
        error_of(lambda each=each: train(each, CheckpointCallback("run"))) for each in (Idle(first="body"), Reversed())
    ]


def patience():
    """The epochs that a run gets to, which has stopped early and is then given more patience."""
    found = []
    for count, settings in ((1, "saved"), (3, "saved"), (3, "new")):
        saving = CheckpointCallback("run", resume={"settings": settings})
        trainer, said = train(Small(), callbacks.EarlyStopping("val_loss", patience=count), saving, max_epochs=9)
        found.append([trainer.current_epoch, said])
    return found


def best_file():
    found = []
    for root, crash_at in (("whole", None), ("cut", 9), ("cut", None)):
        files, saving = callbacks.ModelCheckpoint(monitor="val_loss"), CheckpointCallback(f"{root}/run", every=1)
        logger = lightning.pytorch.loggers.CSVLogger(root)
        train(Small(crash_at), files, saving, logger=logger)
        best = Path(files.best_model_path)
        found.append([best.name, best.exists(), float(files.best_model_score), Path(files.dirpath).parent.name])
    return found


def moved_weights():
    class Curriculum(lightning.Callback):
        def __init__(self):
            self.sampler = WeightedRandomSampler(torch.ones(8), 8)

        def on_train_batch_end(self, *others):
            self.sampler.weights += torch.arange(8)

    found = []
    for run, crash_at in (("whole", None), ("cut", 6), ("cut", None)):
        curriculum = Curriculum()
        loader = DataLoader(SAMPLES, 2, sampler=curriculum.sampler)
        found.append(outcome(train(Small(crash_at), curriculum, CheckpointCallback(run, every=1), loader=loader)[0]))
    return found[0], found[2]


def tracked():
    class Counter(lightning.Callback):
        def on_train_batch_end(self, *others):
            stats["batches"] += 1

    for crash_at in (6, None):
        stats = {"batches": 0}
        train(Small(crash_at), Counter(), CheckpointCallback("run", every=1, track={"stats": stats}))
    return [stats, error_of(lambda: CheckpointCallback("run", track={"data": {}}))]


def options():
    """Those of the Checkpointer and of the callback, with their types and defaults."""
    signatures = map(inspect.signature, (relume.Checkpointer, CheckpointCallback))
    return [{name: str(each) for name, each in signature.parameters.items()} for signature in signatures]
