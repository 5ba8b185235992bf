"""Lightning and Trainer under a guard and a watchdog, with 40 steps of two samples a rank."""

import math
import threading
import time
from pathlib import Path

import lightning
import torch
import transformers

import relume.transformers
from relume.lightning import CheckpointCallback
from tests.frameworks import lightning_jobs, transformers_jobs
from tests.frameworks.jobs import digest, rank, ranks

POISONED = 5


def _harmed(loss, step, indices, fault):
    """A glitch or a hang strikes once, on the last rank."""
    if fault == "poison":
        return loss * math.nan if POISONED in indices else loss
    if fault and step == int(fault.split()[1]) and rank() == ranks() - 1 and not Path("struck").exists():
        Path("struck").touch()
        if fault.startswith("hang"):
            threading.Event().wait()
        return loss * (math.nan if fault.startswith("nan") else 1e6)
    return loss


def _outcome(model):
    return digest(model.state_dict()) if all(each.isfinite().all() for each in model.parameters()) else "not finite"


def fit(fault=None, options=None, evaluation_s=0):
    class Model(lightning_jobs.Model):
        def training_step(self, batch, index):
            loss = _harmed(self.loss(batch), self.global_step + 1, batch[1], fault)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, index):
            time.sleep(evaluation_s * (self.global_step == 10))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(1)
    model, quiet = Model(), {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [CheckpointCallback("run", every=4, **options or {})]
    trainer = lightning.Trainer(
        max_epochs=2, val_check_interval=10, accelerator="cpu", devices=ranks(), callbacks=callbacks, **quiet
    )
    data = [torch.utils.data.DataLoader(lightning_jobs.Noisy(each * ranks()), 2) for each in (40, 2)]
    trainer.fit(model, *data)
    return [_outcome(model), trainer.global_step]


def train(fault=None, options=None, evaluation_s=0, accumulation=1):
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            indices = inputs["input_ids"][:, 0]
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            if return_outputs:
                time.sleep(evaluation_s * (self.state.global_step == 10))
                return result
            return _harmed(result, self.state.global_step + 1, indices, fault)

    transformers.set_seed(1)
    arguments = transformers_jobs.arguments(num_train_epochs=2, save_steps=4, eval_strategy="steps", eval_steps=10)
    arguments.gradient_accumulation_steps = accumulation
    samples = 40 * ranks() * accumulation + 2 * (accumulation > 1)  # so an epoch ends on a step of one batch
    crops = torch.utils.data.Subset(transformers_jobs.Crops(80, False), [each % 80 for each in range(samples)])
    data = {"train_dataset": crops, "eval_dataset": transformers_jobs.Crops(2)}
    trainer = Trainer(transformers_jobs.tiny(), arguments, **data)
    relume.transformers.attach(trainer, "run", **options or {})
    trainer.train()
    return [_outcome(trainer.model), trainer.state.global_step]
