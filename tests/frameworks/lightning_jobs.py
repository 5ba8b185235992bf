"""Lightning programs, written as their users would write them."""

import copy
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.utils.data import DataLoader, Dataset, DistributedSampler, WeightedRandomSampler

import relume
import relume.torch
from relume.lightning import CheckpointCallback
from tests.frameworks.jobs import Fate, SizedStream, Stream, digest, error_of, noise, on_own_node, rank, ranks, run_docs
from tests.support import footprint
from tests.support.sharded import put_fsdp1_on_cpus


class Noisy(Dataset):
    def __init__(self, size, shift=0.0):
        self.size, self.shift = size, shift

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.arange(4.0).mul(index + self.shift).sin() + noise() / 10, index


class Model(lightning.LightningModule):
    def __init__(self, fate=None):
        super().__init__()
        self.during = lambda step: fate and fate.during(step)  # a deep copy of the module leaves this alone
        self.net = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.3), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 1))
        self.error = torchmetrics.MeanAbsoluteError()
        self.seen = []
        self.lr = 0.02

    def loss(self, batch):
        if isinstance(batch, dict):
            return sum(self.loss(each) for each in batch.values() if each is not None)
        inputs, indices = batch
        outputs, targets = self.net(inputs).squeeze(1), indices.cos()
        if self.training:
            self.seen += indices.tolist()
            self.error(outputs, targets)
        return (outputs - targets).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=2)
        self.log("error", self.error, on_step=False, on_epoch=True)
        if index == 0:
            self.log("first", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.during(self.global_step + 1)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        assert self.trainer.estimated_stepping_batches  # which loads the data before the resume
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.97), "interval": "step"},
            {"scheduler": schedulers.StepLR(optimizer, 1, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


class Manual(Model):
    """Two optimizers, one of which gathers gradients over two batches."""

    def __init__(self, fate):
        super().__init__()
        self.automatic_optimization, self.fate = False, fate

    def training_step(self, batch, index):
        self.fate.during(self.trainer.fit_loop.total_batch_idx + 1)
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[: 1 + index % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[0].parameters()), torch.optim.Adam(self.net[1:].parameters())


class Sharded(Model):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class FSDPOnCPUs(strategies.FSDPStrategy):
    """Lightning refuses its own class without a GPU, and gives torch no device for a CPU."""

    def setup_environment(self):
        unshard = FlatParamHandle.unshard

        def only_in_a_pass(handle):
            assert handle._training_state.name != "SUMMON_FULL_PARAMS" or self.lightning_module.trainer.state.finished
            unshard(handle)

        FlatParamHandle.unshard = only_in_a_pass
        put_fsdp1_on_cpus()
        super().setup_environment()


class Diary(lightning.Callback):
    """Each hook must run once, and see the same counters and metrics."""

    def __init__(self):
        self.entries = []

    def note(self, trainer, hook):
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.entries.append([hook, trainer.current_epoch, trainer.global_step, metrics, noise()])

    def on_train_start(self, trainer, module):
        noise()

    def on_train_epoch_start(self, trainer, module):
        self.note(trainer, "epoch start")

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.note(trainer, f"batch {index}")

    def on_validation_end(self, trainer, module):
        self.note(trainer, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.note(trainer, "epoch end")

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


class Freezer(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.net[0].requires_grad_(False)
            module.net[1].eval()


class Reloading(lightning.LightningDataModule):
    """Its dataset depends on the epoch and on chance."""

    def train_dataloader(self):
        return DataLoader(Noisy(8, shift=self.trainer.current_epoch + noise()), batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Noisy(4), batch_size=2)


def _two(mode):
    loaders = {"long": DataLoader(Noisy(8), 2, shuffle=True), "short": DataLoader(Noisy(3), 2, shuffle=True)}
    return loaders if mode is None else CombinedLoader(loaders, mode)


class OwnShare:
    """A sampler that knows its rank, and has no length."""

    def __init__(self, data):
        self.indices, self.world_size = range(rank(), len(data), ranks()), ranks()

    def __iter__(self):
        return iter(self.indices)


LOADERS = {
    "plain": lambda data: DataLoader(data, 2, shuffle=True),
    "workers": lambda data: DataLoader(data, 2, shuffle=True, num_workers=1, persistent_workers=True),
    "weighted": lambda data: DataLoader(data, 2, sampler=WeightedRandomSampler(range(1, len(data) + 1), len(data))),
    "distributed": lambda data: DataLoader(data, 2, sampler=DistributedSampler(data)),
    "relume": lambda data: relume.torch.DataLoader(data, 2, shuffle=True, seed=3),
    "stream": lambda data: DataLoader(Stream(data), 2),
    "stream in workers": lambda data: DataLoader(Stream(data), 2, num_workers=2, persistent_workers=True),
    "sized stream": lambda data: DataLoader(SizedStream(data), 2),
    "own stream": lambda data: DataLoader(SizedStream(torch.utils.data.Subset(data, [*OwnShare(data)])), 2),
    "own sampler": lambda data: DataLoader(data, 2, sampler=OwnShare(data)),
    "unrepeatable stream": lambda data: DataLoader(Stream(data, seed=Path("run").exists() * 7), 2),
    "cycled": lambda data: _two(None),
    "padded": lambda data: _two("max_size"),
    "with another": lambda data: {"own": DataLoader(data, 2), "other": DataLoader(Noisy(3), 2)},
    "reloaded": lambda data: Reloading(),
}
CALLBACKS = {
    "average": getattr(callbacks, "EMAWeightAveraging", lightning.Callback),  # it came with Lightning 2.6
    "accumulate": lambda: callbacks.GradientAccumulationScheduler({1: 2}),
    "freeze": Freezer,
    "stop": lambda: callbacks.LambdaCallback(on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", 1)),
    "files": lambda: callbacks.ModelCheckpoint("files", monitor="val_loss"),
    "early": lambda: callbacks.EarlyStopping("val_loss", patience=2, min_delta=100),
}
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def fit(kill=None, preempt=None, loader="plain", size=None, model="Model", extra=(), options=None, **settings):
    """Three epochs of four batches, unless `settings` say otherwise."""
    lightning.seed_everything(1, verbose=False)
    fate, diary = Fate(kill, preempt), Diary()
    module = globals()[model](fate)
    torch.manual_seed(1 + rank())
    if model == "Sharded":
        settings["strategy"] = strategies.ModelParallelStrategy(data_parallel_size=ranks(), tensor_parallel_size=1)
    if (fsdp := settings.pop("fsdp", None)) is not None:
        settings["strategy"] = FSDPOnCPUs(auto_wrap_policy={nn.Linear}, **fsdp)
    if settings.pop("scaled", False):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
        settings["plugins"] = MixedPrecision("16-mixed", "cpu", scaler)
    place = on_own_node() if settings.pop("spread", False) else {"directory": "run"}
    saving = CheckpointCallback(**place | {"every": 2, "on_event": fate.on_event} | (options or {}))
    trainer = lightning.Trainer(
        callbacks=[saving, diary, *(CALLBACKS[name]() for name in extra)],
        **QUIET | {"devices": ranks(), "max_epochs": 3} | settings,
    )
    data = LOADERS[loader](Noisy(size or 8 * ranks()))
    if loader == "reloaded":
        trainer.fit(module, data)
    else:
        validation = DataLoader(Noisy(4), 2)
        if loader == "workers":
            validation = DataLoader([Noisy(4)[at] for at in range(4)], 2, num_workers=1, persistent_workers=True)
        trainer.fit(module, data, validation)
    return {
        "weights": digest((module if fsdp is None else trainer.strategy.model).state_dict()),
        "optimizers": digest([each.state_dict() for each in trainer.optimizers]),
        "schedulers": digest([each.scheduler.state_dict() for each in trainer.lr_scheduler_configs]),
        "precision": trainer.precision_plugin.state_dict(),
        "counters": [trainer.current_epoch, trainer.global_step],
        "diary": diary.entries,
        "seen": module.seen,
    }


def _fit_with(*extra, loader=None, module=None, ckpt_path=None, **settings):
    trainer = lightning.Trainer(callbacks=[CheckpointCallback("run"), *extra], max_epochs=1, **QUIET | settings)
    trainer.fit(module or Model(), DataLoader(Noisy(4), 2) if loader is None else loader, ckpt_path=ckpt_path)


def refusals():
    class Elsewhere(strategies.ParallelStrategy):
        root_device = torch.device("cpu")
        barrier = broadcast = model_to_device = reduce = lambda self, *_, **__: None

    class OwnIteration(DataLoader):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    class Iterating(Model):
        def training_step(self, dataloader_iter):
            pass

    def with_path():
        trainer = lightning.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
        trainer.fit(Model(), DataLoader(Noisy(4), 2))
        trainer.save_checkpoint("old.ckpt")
        _fit_with(ckpt_path="old.ckpt")

    def changed():
        del lightning.pytorch.loops._FitLoop.on_advance_end
        _fit_with()

    stream = Stream(Noisy(4))
    attempts = {
        "strategy": lambda: _fit_with(strategy=Elsewhere(), devices=1),
        "callback": lambda: _fit_with(callbacks.StochasticWeightAveraging(0.1)),
        "twice": lambda: _fit_with(CheckpointCallback("other")),
        "option": lambda: CheckpointCallback("run", evry=3),
        "resume option": lambda: CheckpointCallback("run", resume={"tags": "best"}),
        "dataloader_iter": lambda: _fit_with(module=Iterating()),
        "own iteration": lambda: _fit_with(loader=OwnIteration(Noisy(4), 2)),
        "generator": lambda: _fit_with(loader=iter(DataLoader(Noisy(4), 2))),
        "two streams": lambda: _fit_with(loader={"a": DataLoader(stream, 2), "b": DataLoader(stream, 2)}),
        "ckpt_path": with_path,
        "changed": changed,
    }
    return {name: error_of(attempt) for name, attempt in attempts.items()}


def beside_training():
    """Trial runs must neither save nor resume, and the Trainer must be left as it was found."""
    loader, module = DataLoader(Noisy(8), 2), Model()
    _fit_with(fast_dev_run=True)
    trainer = lightning.Trainer(callbacks=[CheckpointCallback("run")], max_epochs=1, **QUIET)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=module.lr)
    Tuner(trainer).lr_find(module, loader, num_training=4, update_attr=False)
    trainer.validate(module, loader, verbose=False)
    before = Path("run").exists()
    trainer.fit(module, loader)
    trainer.save_checkpoint("export.ckpt")
    loaded = Model()
    relume.open("run").load_into(model=loaded)
    same = digest(loaded.state_dict()) == digest(module.state_dict())
    return [before, [each.step for each in relume.checkpoints("run")], same, "run" in vars(trainer.fit_loop)]


def as_a_guest():
    """What differs after a fit with Relume from after one without. The module is copied on the way."""

    class Copying(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            assert footprint.of_process()["patches"] or not trainer.checkpoint_callbacks
            twin = copy.deepcopy(module)
            assert twin.log.__self__ is twin and not footprint.is_in_pickle(module)
            copy.deepcopy(trainer.checkpoint_callbacks)

    def fit(*ours):
        module, stream = Plain(), DataLoader(Stream(Noisy(4)), 2)
        combined = CombinedLoader([stream], "max_size_cycle")
        validation = DataLoader(Noisy(2), 2, num_workers=1, persistent_workers=True)
        options = {"max_epochs": 1, "enable_checkpointing": bool(ours)}
        trainer = lightning.Trainer(callbacks=[Copying(), *ours], **QUIET | options)
        trainer.fit(module, combined, validation)
        loops = trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop
        given = combined.flattened == [stream], stream.generator, stream.worker_init_fn, validation.generator
        return {"given": given} | footprint.of_objects([module, stream, validation, *loops]) | footprint.of_process()

    return footprint.changes(fit(), fit(CheckpointCallback("run", guard="own")))


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def training_step(self, batch, index):
        self.log("own", loss := self.net(batch[0][0]).sum())
        return loss

    def validation_step(self, batch, index):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def best_file():
    loader, errors = DataLoader(Noisy(4), 2), []
    for name, extra in {"with": [CALLBACKS["files"]()], "without": []}.items():
        trainer = lightning.Trainer(callbacks=[CheckpointCallback(name), *extra], max_epochs=1, **QUIET)
        trainer.fit(Model(), loader, loader)
        try:
            trainer.validate(dataloaders=loader, ckpt_path="best", verbose=False)
        except AttributeError as error:
            errors.append([name, str(error)])
    return errors


def manual_page():
    names = run_docs("Lightning", {"model": Model(), "loader": DataLoader(Noisy(8), 2, shuffle=True)})
    return names["trainer"].global_step


def without(package, module):
    for name in [name for name in sys.modules if name.startswith((module, package))]:
        del sys.modules[name]
    sys.modules[package] = None
    return error_of(lambda: __import__(module))
