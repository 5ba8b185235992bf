"""Programs that each release ran once whole, and once until a kill. Change them, and those runs no longer fit.

Each gives what every step began with. Only the first step after a resume can be compared by its state, since another
CPU may round the later ones differently.
"""

import lightning
import torch
import transformers
from torch.utils.data import DataLoader, Dataset

import relume.lightning
import relume.transformers
from tests.frameworks.jobs import Fate, digest, noise


class Samples(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"index": index, "inputs": torch.full((2,), index + noise())}


def _network():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))


def _beginning(step, epoch, batch, *stateful):
    state = [each.state_dict() for each in stateful]
    state[1] = state[1]["state"]  # torch adds settings to an optimizer's groups from release to release
    data = [batch["index"].tolist(), batch["inputs"].tolist()]
    return {"step": step, "epoch": epoch, "data": data, "draw": noise(), "state": digest(state)}


def fit(kill=None):
    """Three epochs of four batches under Lightning."""
    lightning.seed_everything(1, verbose=False)
    fate, steps = Fate(kill), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.count = _network(), 0

        def training_step(self, batch, index):
            fate.during(self.global_step + 1)
            optimizer, self.count = self.trainer.optimizers[0], self.count + 1
            began = _beginning(self.global_step + 1, self.current_epoch, batch, self, optimizer)
            steps.append(began | {"rate": optimizer.param_groups[0]["lr"], "count": self.count})
            return self.net(batch["inputs"]).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.5)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5), "interval": "step"}]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["count"] = self.count

        def on_load_checkpoint(self, checkpoint):
            self.count = checkpoint["count"]

    saving = relume.lightning.CheckpointCallback("run", every=6, on_event=fate.on_event)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saving], **quiet)
    trainer.fit(Model(), DataLoader(Samples(), 2, shuffle=True))
    return steps


def train(kill=None):
    """The same under Transformers' Trainer."""
    transformers.set_seed(1)
    fate, steps = Fate(kill), []

    class Training(transformers.Trainer):
        def compute_loss(self, model, inputs, **others):
            step = self.state.global_step + 1
            fate.during(step)
            began = _beginning(step, self.state.epoch, inputs, model, self.optimizer)
            steps.append(began | {"rate": self.lr_scheduler.get_last_lr(), "count": len(self.state.log_history)})
            return model(inputs["inputs"]).square().mean()

    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    settings = {"per_device_train_batch_size": 2, "num_train_epochs": 3, "save_steps": 6, "logging_steps": 2}
    arguments = transformers.TrainingArguments("out", remove_unused_columns=False, **quiet | settings)
    trainer = Training(_network(), arguments, train_dataset=Samples())
    relume.transformers.attach(trainer, directory="run", on_event=fate.on_event)
    trainer.train()
    return steps
