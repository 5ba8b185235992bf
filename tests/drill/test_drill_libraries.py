"""Scripts whose loop or loader belongs to a library."""

import pytest

from tests.drill.drilling import assert_exact, drill, named, script, unreached

pytestmark = [pytest.mark.slow, pytest.mark.soak, pytest.mark.timeout(1200)]


def test_lightning():
    words = script("""
        import lightning, torch
        import relume.lightning, relume.torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
            def training_step(self, batch):
                return self.net(batch).square().mean()
            def validation_step(self, batch):
                self.log("loss", self.net(batch).mean())
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        torch.manual_seed(0)
        loader = relume.torch.DataLoader(torch.randn(20, 4), 4, shuffle=True, seed=0)
        callback = relume.lightning.CheckpointCallback("run", every="10min")
        options = {"accelerator": "cpu", "logger": False, "callbacks": [callback], "check_val_every_n_epoch": 3}
        checks = torch.utils.data.DataLoader(torch.ones(4, 4))
        lightning.Trainer(max_epochs=5, **options).fit(Model(), loader, checks)
    """)
    report = drill(words)
    assert_exact(report)
    hook = "train.py:14-15, Model.validation_step()"
    assert unreached(report) == [("steps 9 to 25", 25), ("an evaluation", 17), (hook, None)]


def test_transformers():
    words = script("""
        import torch, transformers
        import relume.transformers

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
            def forward(self, x):
                return {"loss": self.net(x).square().mean()}

        class Decay(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, optimizer, **others):
                if state.global_step % 40 == 0:
                    optimizer.param_groups[0]["weight_decay"] /= 2
            def on_evaluate(self, args, state, control, **others):
                control.should_save = True

        torch.manual_seed(0)
        data = [{"x": row} for row in torch.randn(20, 4)]
        arguments = transformers.TrainingArguments(
            "out", max_steps=50, per_device_train_batch_size=4, logging_steps=2, use_cpu=True, report_to=[],
            eval_strategy="steps", eval_steps=20, warmup_steps=30,
        )
        trainer = transformers.Trainer(Model(), arguments, train_dataset=data, eval_dataset=data, callbacks=[Decay()])
        relume.transformers.attach(trainer, every="10min")
        trainer.train()
    """)
    report = drill(words)
    assert_exact(report)
    assert unreached(report) == [
        ("steps 9 to 50", 50),
        ("an evaluation", 22),
        ("the milestone at 30 of the schedule `scheduler`", 32),
        ("train.py:18, under `if state.global_step % 40 == 0`", None),
        ("train.py:19-20, Decay.on_evaluate()", None),
    ]


def test_compiled_code_is_neither_disturbed_nor_listed():
    words = script("""
        import torch

        @torch.compile(backend="eager", fullgraph=True)
        def advance(x):
            y = x.sin()
            if y.ndim == 1:
                y = y + 1
            return y

        @torch.compile(backend="eager")
        def broken(x):
            y = x.cos()
            if y.sum() > -100:
                y = y * 2
            return y

        x = torch.zeros(4)
        ckpt = relume.Checkpointer("run")
        ckpt.track(x=x)
        for step in ckpt.steps(4):
            x += broken(advance(x))
    """)
    report = drill(words)
    assert_exact(report)
    assert report["unreached"] == []


def test_a_plain_torch_loader_is_named():
    words = script("""
        import torch

        torch.manual_seed(0)
        x = torch.zeros(4)
        loader = torch.utils.data.DataLoader(torch.randn(100, 4), 4, shuffle=True)
        ckpt = relume.Checkpointer("run")
        ckpt.track(x=x)
        step = ckpt.resume()
        for batch in loader:
            x += batch.sum(0)
            step += 1
            ckpt.step(step)
    """)
    assert named(drill(words))[0] == ("loader", "loader")
