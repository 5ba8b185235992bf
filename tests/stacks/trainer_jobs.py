"""Trainer on the stacks that are built around it."""

import os

import accelerate
import datasets
import peft
import torch
import torch.distributed as dist
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM, Trainer

import relume.transformers
from relume._format.sizes import sizes
from tests.frameworks.jobs import Fate, digest, ranks
from tests.frameworks.transformers_jobs import Crops, Watcher, arguments
from tests.stacks import deepspeed_jobs
from tests.support.alone import heard
from tests.support.sharded import put_fsdp1_on_cpus

# Loaded here once, and not in each job.
TRAINERS = {kind: getattr(trl, f"{kind}Trainer") for kind in ("SFT", "DPO", "GRPO")}


def llama(seed=0, width=16):
    transformers.set_seed(seed)
    shape = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, pad_token_id=0, eos_token_id=1, attention_dropout=0.1, **shape))


def finish(trainer, fate, options, weights=lambda trainer: digest(trainer.model.state_dict())):
    trainer.add_callback(Watcher(fate, None))
    written = []

    def on_event(event):
        written.extend([event["bytes"]] if event["event"] == "save" else [])
        fate.on_event(event)

    with heard() as texts:
        relume.transformers.attach(trainer, on_event=on_event, **options or {})
        trainer.train()
    log = [
        {name: value for name, value in entry.items() if not name.endswith(("time", "second", "train_loss"))}
        for entry in trainer.state.log_history
    ]
    if written and ranks() == 1:
        torch.save(written, "written")
    return {"weights": weights(trainer), "log": repr(log), "warnings": texts, "steps": trainer.state.global_step}


def qlora(bits, optimizer, kill=None, options=None, base=0):
    sizes.shareable_from_bytes = 1024
    llama(base, 128).save_pretrained("base")
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    quantized = BitsAndBytesConfig(**four if bits == 4 else {"load_in_8bit": True})
    model = LlamaForCausalLM.from_pretrained("base", quantization_config=quantized, device_map="cpu")
    transformers.set_seed(0)
    # An 8-bit optimizer keeps 8-bit state only for tensors of 4,096 elements or more.
    lora = peft.LoraConfig(r=32, target_modules=["q_proj"], lora_dropout=0.1, task_type="CAUSAL_LM")
    settings = arguments(max_steps=4, save_steps=2, optim=optimizer)
    return finish(Trainer(peft.get_peft_model(model, lora), settings, train_dataset=Crops(8)), Fate(kill), options)


def under_deepspeed(stage):
    deepspeed_jobs.join()
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config = {"zero_optimization": deepspeed_jobs.zero(stage), "bf16": {"enabled": True}, **automatic}
    return {"deepspeed": config, "bf16": True, "optim": "adamw_torch", "gradient_accumulation_steps": 2}


def engine_contents(trainer):
    assert trainer.model_wrapped.zero_optimization_stage()
    return deepspeed_jobs.contents(trainer.model_wrapped)


def reinforced(kind, kill=None, options=None, stage=None):
    words = Tokenizer(models.WordLevel({str(at): at for at in range(128)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    texts = [f"{at} {at + 20} " for at in range(2, 18)]
    settings = {"output_dir": "out", "max_steps": 6, "save_steps": 1, "logging_steps": 2, "learning_rate": 0.02}
    settings |= {"per_device_train_batch_size": 4, "use_cpu": True, "bf16": False, "report_to": "none"}
    settings |= {"disable_tqdm": True, "gradient_checkpointing": False}
    settings |= under_deepspeed(stage) if stage else {}

    def reward(prompts, completions, **others):
        assert prompts[::2] == prompts[1::2], "the completions of a prompt must be neighbours"
        return [float(sum(map(ord, each))) for each in completions]

    if kind == "SFT":
        data, own, more = {"text": texts}, {}, {}
    elif kind == "DPO":
        data = {"prompt": texts, "chosen": texts[::-1], "rejected": texts[1:] + texts[:1]}
        own, more = {"sync_ref_model": True, "ref_model_sync_steps": 2}, {"ref_model": llama()}
    else:
        data, more = {"prompt": texts}, {"reward_funcs": reward}
        own = {"num_iterations": 2, "num_generations": 2, "max_completion_length": 3}
    trainer = TRAINERS[kind](
        llama(),
        args=getattr(trl, f"{kind}Config")(**settings, **own),
        train_dataset=datasets.Dataset.from_dict(data),
        processing_class=tokenizer,
        **more,
    )
    return finish(trainer, Fate(kill), options, *[engine_contents] * bool(stage))


def with_fsdp(version=2, **options):
    """On CPUs Accelerate would fall back to DDP."""
    original = accelerate.state.AcceleratorState.__init__

    def init(self, *others, **named):
        original(self, *others, **named)
        if getattr(self, "fsdp_plugin", None) is None:
            self.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=version,
                auto_wrap_policy="transformer_based_wrap",
                cpu_ram_efficient_loading=False,
                **options,
            )
        self.distributed_type = accelerate.DistributedType.FSDP
        accelerate.PartialState._shared_state["distributed_type"] = accelerate.DistributedType.FSDP

    accelerate.state.AcceleratorState.__init__ = init


def sharded(way, kill=None, options=None, seed=0, has_lora=False):
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 6 // ranks(), "logging_steps": 1}
    if way == "fsdp2":
        with_fsdp()

        def weights(trainer):
            assert all(isinstance(each, dist.tensor.DTensor) for each in trainer.model.parameters())
            return digest(trainer.model.state_dict(), trainer.optimizer.state_dict())

    elif way == "fsdp1":
        with_fsdp(1, use_orig_params=not has_lora)  # PEFT gives its trained layers flat parameters of their own
        put_fsdp1_on_cpus()
        settings |= {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}

        def weights(trainer):
            assert isinstance(trainer.model, dist.fsdp.FullyShardedDataParallel)
            with trainer.model.summon_full_params(trainer.model):
                return digest({name: each.clone() for name, each in trainer.model.named_parameters()})

    else:
        settings, weights = settings | under_deepspeed(way), engine_contents

    model = peft.get_peft_model(llama(seed), peft.LoraConfig(r=3, task_type="CAUSAL_LM")) if has_lora else llama(seed)
    return finish(
        Trainer(model, arguments(**settings), train_dataset=Crops(36), eval_dataset=Crops(6)),
        Fate(kill),
        options,
        weights,
    )


def accelerated(kill=None, options=None, seed=0):
    os.environ["ACCELERATE_USE_CPU"] = "1"
    with_fsdp()
    accelerator, model, fate = accelerate.Accelerator(), llama(seed), Fate(kill)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    assert all(isinstance(each, dist.tensor.DTensor) for each in model.parameters())
    loader = relume.torch.DataLoader(Crops(24), 2, shuffle=True, seed=1)
    batches = loader.cycle()
    with heard() as texts, relume.Checkpointer("run", **{"every": 2} | (options or {}), on_event=fate.on_event) as ckpt:
        ckpt.track(model=model, optimizer=optimizer, data=loader)
        for step in ckpt.steps(4):
            fate.during(step)
            accelerator.backward(model(**next(batches)).loss)
            optimizer.step()
            optimizer.zero_grad()
    return {"weights": digest(model.state_dict(), optimizer.state_dict()), "warnings": texts}
