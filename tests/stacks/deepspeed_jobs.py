"""Loops around a bare DeepSpeed engine."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

import relume
from tests.frameworks.jobs import Fate, digest, error_of, rank, ranks, run_docs
from tests.support.alone import heard

# Building this takes minutes, and gloo does its work too.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def join():
    torch._dynamo.config.disable = True
    os.environ |= {"LOCAL_SIZE": str(ranks()), "RANK": str(rank()), "LOCAL_RANK": str(rank())}
    os.environ |= {"WORLD_SIZE": str(ranks()), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


class Network(nn.Module):
    """Odd sizes, so that partitions end inside rows. It has a frozen layer, a tied one and a buffer."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        self.convolution = nn.Conv1d(7, 7, 3, padding=1)
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.first, self.second, self.head = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 5)
        self.second.weight = self.first.weight

    def forward(self, inputs):
        self.calls += 1
        hidden = self.convolution(self.frozen(inputs)[:, :, None])[:, :, 0] + self.calls.item() / 8
        return self.head(self.second(nn.functional.dropout(self.first(hidden).tanh(), 0.2)))


def zero(stage, **more):
    sizes = {"reduce_bucket_size": 100, "allgather_bucket_size": 100, "stage3_prefetch_bucket_size": 100}
    return {"stage": stage, "sub_group_size": 30, "stage3_param_persistence_threshold": 10, **sizes, **more}


def engine_of(stage, seed=0, rate=0.05, accumulation=1, zero_options=None, **config):
    join()
    torch.manual_seed(seed)
    model = Network()
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [each for each in trained if each.ndim > 1]}]
    groups.append({"params": [each for each in trained if each.ndim == 1], "weight_decay": 0})
    client = torch.optim.AdamW(groups, lr=rate)
    config |= {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": accumulation}
    config |= {"zero_optimization": zero(stage, **zero_options or {}), "gradient_clipping": 0.5}
    scheduler = torch.optim.lr_scheduler.ExponentialLR(client, 0.9)
    engine = deepspeed.initialize(model=model, optimizer=client, lr_scheduler=scheduler, config=config)[0]
    torch.manual_seed(seed + rank())
    return engine, client


def advance(engine):
    inputs = torch.randn(4, 5).to(engine.get_data_types()[0])
    loss = (engine(inputs) - inputs).square().mean()
    engine.backward(loss)
    engine.step()
    return loss.item()


def contents(engine):
    """Whole values, as DeepSpeed's own functions give them."""
    named = dict(engine.module.named_parameters())
    with deepspeed.zero.GatheredParameters(list(named.values()), enabled=engine.zero_optimization_stage() == 3):
        found = {"weights": digest(named)}
    if engine.zero_optimization_stage() and engine.global_steps:
        if engine.zero_optimization_stage() < 3:  # by itself it links the first group alone
            engine.optimizer._hp_optimizer_states_linked = False
            engine.optimizer._lazy_init_hp_params_optimizer_state()
        trained = [each for each in named.values() if each.requires_grad]
        found["fp32"] = digest([safe_get_full_fp32_param(each) for each in trained])
        keys = ("exp_avg", "exp_avg_sq")
        found["moments"] = digest([safe_get_full_optimizer_state(each, key) for each in trained for key in keys])
    return found | {"steps": engine.global_steps, "rate": engine.get_lr()}


def train(stage, kill=None, options=None, also=None, total=6, seed=0, resume=None, is_scaled=False, **config):
    engine, client = engine_of(stage, seed, **config)
    if is_scaled:  # as under fp16, which needs a GPU
        engine.optimizer.loss_scaler = DynamicLossScaler(4.0, 2, 1, 1, False)
        engine.optimizer.dynamic_loss_scale = True
    fate, stats = Fate(kill), {"losses": []}
    with heard() as texts, relume.Checkpointer("run", **{"every": 2} | (options or {}), on_event=fate.on_event) as ckpt:
        ckpt.track(model=engine, stats=stats)
        if also:
            ckpt.track(optimizer=client if also == "client" else engine.optimizer)
        ckpt.resume(reduce={"stats": "first"}, **resume or {})
        for step in ckpt.steps(total):
            fate.during(step)
            stats["losses"].append(advance(engine))
    scale = getattr(getattr(engine.optimizer, "loss_scaler", None), "cur_scale", None)
    return {"contents": contents(engine), "samples": engine.global_samples, "scale": scale, "warnings": texts, **stats}


def loaded(stage, resume=None, **config):
    """Why the run is refused; or its weights, and whether the fp32 ones are those. It saves the run anew."""
    engine, _ = engine_of(stage, 9, **config)
    with heard() as texts, relume.Checkpointer("run") as ckpt:
        ckpt.track(model=engine, stats={"losses": []})
        if (error := error_of(lambda: ckpt.resume(reduce={"stats": "first"}, **resume or {}))) != "no error":
            return error
        ckpt.save(engine.global_steps)
    zero, at = engine.optimizer, rank()
    pairs = zip(zero.single_partition_of_fp32_groups, zero.parallel_partitioned_bit16_groups, strict=True)
    fits = all(torch.equal(master.to(parts[at].dtype), parts[at]) for master, parts in pairs)
    return {"weights": digest(dict(engine.module.named_parameters())), "fits": fits, "warnings": texts}


def for_inference():
    model = Network().bfloat16()
    relume.open("run").load_into(model=model)
    return digest(dict(model.named_parameters()))


def fine_tune(stage):
    """The first step must go on from the loaded weights, and not from fp32 copies of the script's."""
    torch.manual_seed(5)
    base = Network()
    with relume.Checkpointer("base") as ckpt:
        ckpt.track(model=base)
        ckpt.save(1)
    results = []
    for seed in (5, 6):
        engine, _ = engine_of(stage, seed)
        with relume.Checkpointer(f"run{seed}") as ckpt:
            ckpt.track(model=engine)
            ckpt.resume(**{"init_from": "base", "init_only": ["model"]} if seed == 6 else {})
        torch.manual_seed(0)
        advance(engine)
        results.append(contents(engine))
    return results


def rolled_back():
    """For each set-up: the losses after a save, and after a rollback to it from between two micro-batches."""
    offload = {"zero_options": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}
    found = []
    for at, (stage, config) in enumerate([(0, {}), (1, {}), (2, {}), (3, {}), (2, offload), (3, offload)]):
        engine, _ = engine_of(stage, accumulation=2, **config)
        with relume.Checkpointer(f"run{at}") as ckpt:
            ckpt.track(model=engine)
            advance(engine), advance(engine)
            ckpt.save(1)
            first = [advance(engine) for _ in range(5)]
            engine.backward(engine(torch.ones(4, 5)).sum() * torch.nan)
            ckpt.resume()
            found.append([first, [advance(engine) for _ in range(5)]])
    return found


def misuses():
    def saved(name, **objects):
        with heard() as texts, relume.Checkpointer(name) as ckpt:
            ckpt.track(**objects)
            ckpt.save(1, wait=True)
        return texts

    engine, client = engine_of(2, accumulation=2)
    advance(engine)
    found = {"mid step": error_of(lambda: saved("a", model=engine))}
    advance(engine)
    found["inner module"] = saved("b", model=engine.module, optimizer=client)
    found["wrapper alone"] = error_of(lambda: saved("c", optimizer=engine.optimizer))
    found["stage 0"] = error_of(lambda: saved("d", model=engine_of(0, bf16={"enabled": True})[0]))
    del engine.optimizer.single_partition_of_fp32_groups
    return found | {"changed": error_of(lambda: saved("e", model=engine))}


def manual_page():
    join()
    model = nn.Linear(4, 1)
    model.forward = lambda batch: nn.Linear.forward(model, batch).square().mean()
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "zero_optimization": zero(2)}
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "config": config}
    return run_docs("DeepSpeed", names | {"dataset": torch.randn(12, 4)})["engine"].global_steps
