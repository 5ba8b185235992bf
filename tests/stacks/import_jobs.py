"""Jobs that save with their own library after step 3, and jobs that go on from the import of that.

Each trains to step 6. The one that goes on starts from another seed, so all that it has must come from the import.
"""

import os
import random

import accelerate
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch
import transformers
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
from flax import nnx
from flax.linen import Partitioned
from flax.training.train_state import TrainState
from torch import nn

import relume
import relume.transformers
from tests.frameworks.jobs import Fate, digest, rank, ranks
from tests.frameworks.transformers_jobs import Crops, Watcher, arguments, tiny
from tests.stacks import deepspeed_jobs, jax_jobs, trainer_jobs
from tests.support.alone import heard
from tests.support.command import relume_


def command(words):
    """For the tests whose own process would have to import JAX."""
    return relume_(*words, code=None)


def go_on(**objects):
    with heard() as texts, relume.Checkpointer("new") as ckpt:
        ckpt.track(**objects)
        step = ckpt.resume(init_from="imported")
    assert not texts, texts
    return step


def zero(stage, is_old, total=6, is_scaled=False, **config):
    engine, _ = deepspeed_jobs.engine_of(stage, seed=0 if is_old else 9, **config)
    if is_scaled:  # as under fp16, which needs a GPU
        engine.optimizer.loss_scaler = DynamicLossScaler(4.0, 2, 1, 1, False)
        engine.optimizer.dynamic_loss_scale = True
    for step in range(1 if is_old else go_on(model=engine) + 1, total + 1):
        torch.manual_seed(10 * step + rank())  # DeepSpeed saves no generators
        deepspeed_jobs.advance(engine)
        if is_old and step in (2, 3):
            engine.save_checkpoint("old", client_state={"epoch": 7, "seen": [1, 2]})
    scale = engine.optimizer.loss_scaler.cur_scale if is_scaled else None
    trained = digest([each for each in engine.module.parameters() if each.requires_grad]) if stage < 3 else None
    return deepspeed_jobs.contents(engine) | {"samples": engine.global_samples, "scale": scale, "trained": trained}


def trainer(is_old):
    settings = arguments(max_steps=6, save_steps=3, **trainer_jobs.under_deepspeed(3))
    model = trainer_jobs.llama(0 if is_old else 9)
    made = transformers.Trainer(model, settings, train_dataset=Crops(24, is_random=False))
    if not is_old:
        relume.transformers.attach(made, "new", resume={"init_from": "imported"})
    made.train()
    return trainer_jobs.engine_contents(made)


def with_dropout(is_old, size, stop=None):
    """Three shuffled epochs."""
    transformers.set_seed(0 if is_old else 9)
    settings = arguments(num_train_epochs=3, save_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    made = transformers.Trainer(tiny(), settings, train_dataset=Crops(size, is_random=False))
    made.add_callback(Watcher(fate := Fate(stop), None))
    if not is_old:
        relume.transformers.attach(made, "new", resume={"init_from": "imported"}, on_event=fate.on_event)
    with heard() as texts:
        made.train()
    return [digest(made.model.state_dict()), texts]


class Tally:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def accelerated(is_old, way):
    """With two models, unless they are sharded. On one rank it also draws from every global generator."""
    os.environ["ACCELERATE_USE_CPU"] = "1"
    accelerate.utils.set_seed(0 if is_old else 9)
    options, tally = {}, Tally()
    if way == "zero":
        deepspeed_jobs.join()
        config = {"zero_optimization": deepspeed_jobs.zero(2), "train_micro_batch_size_per_gpu": 2}
        options = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config=config)}
        del os.environ["ACCELERATE_USE_CPU"]  # with which it would fall back to DDP
    elif way.endswith("STATE_DICT"):
        os.environ["FSDP_STATE_DICT_TYPE"] = way
        trainer_jobs.with_fsdp()
    accelerator = accelerate.Accelerator(**options)
    accelerator.register_for_checkpointing(tally)
    model = trainer_jobs.llama(0 if is_old else 9)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    objects = {"model": model, "scheduler": scheduler, "custom_0": tally}
    objects |= {} if way == "zero" else {"optimizer": optimizer}
    optimizers = [optimizer]
    if way in ("safetensors", "bin"):
        head = nn.Linear(1, 1)
        head, second = accelerator.prepare(head, torch.optim.SGD(head.parameters(), 0.01, momentum=0.9))
        objects |= {"model_1": head, "optimizer_1": second}
        optimizers.append(second)
    for step in range(1 if is_old else go_on(**objects) + 1, 7):
        if ranks() > 1:
            accelerate.utils.set_seed(10 * step + rank())
        tokens, tally.count = torch.randint(2, 128, (2, 5)), tally.count + 1
        loss = model(tokens, labels=tokens).loss * (random.random() + np.random.rand() + tally.count)
        accelerator.backward(objects["model_1"](loss[None]).square().sum() if "model_1" in objects else loss)
        for each in optimizers:
            each.step()
            each.zero_grad()
        scheduler.step()
        if is_old and step == 3:
            accelerator.save_state("old", safe_serialization=way != "bin")
    return digest([each.state_dict() for name, each in objects.items() if name.startswith("model")])


def bits(tree):
    leaves = (jax.random.key_data(each) if "key" in str(each.dtype) else each for each in jax.tree.leaves(tree))
    return [[str(each.dtype), np.asarray(each).tobytes().hex()] for each in leaves]


def linen(is_old, way):
    jax.config.update("jax_num_cpu_devices", 2)
    model, seed = jax_jobs.Network(), 0 if is_old else 9
    tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(0.05, 6)))
    params = jax.jit(model.init)(jax.random.key(seed), jnp.zeros((1, 6)))
    key = jax.random.PRNGKey(seed) if way == "msgpack" else jax.random.key(seed, impl="rbg")
    state = {"train": TrainState.create(apply_fn=model.apply, params=params, tx=tx), "key": key}
    table = jax.device_put(jnp.arange(8.0) + seed, jax_jobs.on("x"))
    state["rest"] = {
        "params": {"boxed": Partitioned(table, ("x",))},
        "table": table,
        "wide": np.arange(2) + 2**40 + seed,
    }

    @jax.jit
    def advance(train, key):
        key, data, dropout = jax.random.split(key, 3)
        inputs = jax.random.normal(data, (4, 6))
        gradients = jax.grad(lambda each: jnp.mean(train.apply_fn(each, inputs, rngs={"dropout": dropout}) ** 2))
        return {"train": train.apply_gradients(grads=gradients(train.params)), "key": key}

    for step in range(1 if is_old else go_on(state=state) + 1, 7):
        state |= advance(state["train"], state["key"])
        if is_old and step == 3 and way == "msgpack":
            with open("old", "wb") as file:
                file.write(flax.serialization.to_bytes(state))
        elif is_old and step in (2, 3) and way == "orbax":
            with ocp.CheckpointManager(os.path.abspath("old")) as manager:
                manager.save(step, args=ocp.args.StandardSave(state))
    rest = state.pop("rest")
    return [bits([state, rest["params"]]), rest["table"].tolist(), len(rest["table"].devices()), rest["wide"].tolist()]


def nnx_objects(is_old):
    model, seen = jax_jobs.Layers(nnx.Rngs(0 if is_old else 9)), {"sum": 0}
    optimizer = nnx.Optimizer(model, optax.adamw(0.05), wrt=nnx.Param)
    state = {"model": model, "optimizer": optimizer}

    @nnx.jit
    def advance(model, optimizer, inputs):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(inputs) ** 2))(model))

    def saved():
        return {name: nnx.state(each, nnx.Not(nnx.Intermediate)) for name, each in state.items()}

    for step in range(1 if is_old else go_on(state=state, seen=seen) + 1, 7):
        advance(model, optimizer, jax.random.normal(jax.random.key(step), (5, 4)))
        seen["sum"] += step
        if is_old and step == 3:
            items = {"state": ocp.args.PyTreeSave(saved()), "seen": ocp.args.JsonSave(seen)}
            with ocp.CheckpointManager(os.path.abspath("old")) as manager:
                manager.save(step, args=ocp.args.Composite(**items, key=ocp.args.JaxRandomKeySave(jax.random.key(0))))
    return [bits(saved()), seen]
