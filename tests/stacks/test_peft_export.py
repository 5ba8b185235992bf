"""`relume export` of PEFT models, judged by what `PeftModel.from_pretrained` makes of it."""

import copy
import runpy
import signal
import subprocess
import sys
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import relume
from tests.support.command import relume_, save_alone
from tests.support.processes import environment

TOKENS = torch.tensor([[1, 5, 9, 2, 7, 3], [4, 8, 6, 1, 2, 9]])
TARGETS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}


@pytest.fixture(scope="module")
def base_folder(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    folder = tmp_path_factory.mktemp("base")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def base(base_folder):
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(base_folder, **options)


def moved(model):
    """As training would leave it: whatever is trainable has changed."""
    with torch.no_grad():
        for each in model.parameters():
            if each.requires_grad:
                each += torch.randn_like(each) / 10
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def export(tmp_path, *arguments, **tracked):
    return relume_("export", save_alone(tmp_path / "run", **tracked), "-o", tmp_path / "out", *arguments)


def assert_loads(base, folder, model, **options):
    assert not torch.equal(logits(base), logits(model))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, folder, **options)), logits(model))


CONFIGS = {
    "lora": peft.LoraConfig(r=4, lora_alpha=9, rank_pattern={"v_proj": 2}, **TARGETS),
    "dora": peft.LoraConfig(use_dora=True, **TARGETS),
    "modules_to_save": peft.LoraConfig(modules_to_save=["lm_head", "norm"], **TARGETS),
    "embedding": peft.LoraConfig(target_modules=["embed_tokens"]),
    "tokens": peft.LoraConfig(trainable_token_indices=[1, 5], **TARGETS),
    "all-linear": peft.LoraConfig(target_modules="all-linear", use_rslora=True),
    "pissa": peft.LoraConfig(init_lora_weights="pissa", **TARGETS),
    "ia3": peft.IA3Config(feedforward_modules=[], **TARGETS),
    "loha": peft.LoHaConfig(**TARGETS),
    "vera": peft.VeraConfig(r=4, **TARGETS),
    "adalora": peft.AdaLoraConfig(total_step=10, **TARGETS),
    "vblora": peft.VBLoRAConfig(vector_length=16, num_vectors=8, save_only_topk_weights=True, **TARGETS),
    "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "prompt": peft.PromptTuningConfig(**PROMPT),
    "prefix": peft.PrefixTuningConfig(**PROMPT),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_tuner(tmp_path, base, kind):
    model = moved(peft.get_peft_model(base(), copy.deepcopy(CONFIGS[kind]), "mine"))
    before = copy.deepcopy(model.peft_config)
    answer = export(tmp_path, model=model, optimizer=torch.optim.AdamW(model.parameters()))
    assert "PeftModel.from_pretrained(base" in answer.out and not answer.err
    assert model.peft_config == before
    assert_loads(base(), tmp_path / "out", model)


def test_the_files_are_those_of_save_pretrained(tmp_path, base):
    model = moved(peft.get_peft_model(base(), copy.deepcopy(CONFIGS["modules_to_save"])))
    export(tmp_path, "--only", "model", model=torch.compile(model))
    model.save_pretrained(tmp_path / "own")
    folders = [tmp_path / "out", tmp_path / "own"]
    torch.testing.assert_close(*(load_file(each / "adapter_model.safetensors") for each in folders), rtol=0, atol=0)
    ours, theirs = (peft.PeftConfig.from_pretrained(each) for each in folders)
    assert ours == theirs
    assert "--force" in relume_("export", tmp_path / "run", "-o", tmp_path / "out", code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_base(tmp_path, base, bits):
    def quantized():
        return base(quantization_config=transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}))

    model = moved(peft.get_peft_model(quantized(), peft.LoraConfig(**TARGETS)))
    export(tmp_path, model=model)
    assert_loads(quantized(), tmp_path / "out", model)


def test_several_adapters(tmp_path, base):
    model = moved(peft.get_peft_model(base(), peft.LoraConfig(**TARGETS)))
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["k_proj"], modules_to_save=["lm_head"]))
    model.set_adapter("second")
    assert export(tmp_path, "--json", model=moved(model)).json["adapters"] == {"second": "", "default": "default"}
    assert_loads(base(), tmp_path / "out", model)
    model.set_adapter("default")
    assert_loads(base(), tmp_path / "out", model, subfolder="default")
    relume_("export", tmp_path / "run", "--only", "model/*.default", "-o", tmp_path / "first")
    assert_loads(base(), tmp_path / "first", model)


@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_what_has_changed_in_the_base_goes_along(tmp_path, base, kind):
    def resized():
        model = base()
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    model = peft.get_peft_model(resized(), copy.deepcopy(CONFIGS[kind]))
    model.get_base_model().model.norm.requires_grad_(True)
    export(tmp_path, model=moved(model))
    assert_loads(resized(), tmp_path / "out", model)


@pytest.mark.parametrize("is_stepped", [True, False], ids=["between two saves", "by hand, over a save"])
def test_what_was_trained_and_frozen_again_goes_along_after_a_restart_too(tmp_path, base, is_stepped):
    for job in range(3):
        model = peft.get_peft_model(base(), peft.LoraConfig(**TARGETS))
        norm = model.get_base_model().model.norm
        with relume.Checkpointer(tmp_path / "run") as ckpt:
            ckpt.track(model=model)
            step = ckpt.resume()
            if not job:
                norm.requires_grad_(True)
                if is_stepped:
                    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
                    torch.optim.SGD(model.parameters(), lr=1).step()
                    model.zero_grad()
                else:
                    moved(model)
                    ckpt.save(1)
                norm.requires_grad_(False)
            ckpt.save(step + 2)
        relume_("export", tmp_path / "run", "-o", tmp_path / "out", "--force")
        assert_loads(base(), tmp_path / "out", model)
        names = load_file(tmp_path / "out/adapter_model.safetensors")
        assert [each for each in names if "lora_" not in each] == ["base_model.model.model.norm.weight"]


def test_adalora_after_pruning(tmp_path, base):
    model = moved(peft.get_peft_model(base(), peft.AdaLoraConfig(target_r=2, total_step=4, tfinal=1, **TARGETS)))
    for step in range(4):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        model.base_model.update_and_allocate(step)
    pattern = copy.deepcopy(model.peft_config["default"].rank_pattern)
    export(tmp_path, model=model)
    assert pattern and model.peft_config["default"].rank_pattern == pattern
    assert_loads(base(), tmp_path / "out", model)


def test_what_the_adapter_alone_does_not_give_is_named(tmp_path, base):
    model = peft.get_peft_model(base(), peft.LoraConfig(init_lora_weights="pissa_niter_1", **TARGETS))
    start, head = export(tmp_path, "--json", model=model, head=torch.nn.Linear(2, 2)).json["warnings"]
    assert "fits only the base" in start and "head/weight, head/bias" in head


def test_running_statistics_go_along(tmp_path):
    plain = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model, rows = (
        moved(peft.get_peft_model(copy.deepcopy(plain), peft.LoraConfig(target_modules=["0"]))),
        torch.randn(8, 4),
    )
    model(rows)
    export(tmp_path, model=model)
    assert torch.equal(peft.PeftModel.from_pretrained(plain, tmp_path / "out").eval()(rows), model.eval()(rows))


def test_an_adapter_that_transformers_has_added(tmp_path, base):
    model = base()
    model.add_adapter(peft.LoraConfig(**TARGETS))
    export(tmp_path, model=moved(model))
    assert_loads(base(), tmp_path / "out", model)


@pytest.mark.slow
def test_a_part_of_a_lightning_module(tmp_path, base):
    import lightning

    import relume.lightning

    class Tuned(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.head = peft.get_peft_model(base(), peft.LoraConfig(**TARGETS)), torch.nn.Linear(32, 1)

        def training_step(self, batch):
            return self.head(self.net(batch).logits).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    module, callback = Tuned(), relume.lightning.CheckpointCallback(tmp_path / "run")
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, callbacks=[callback], default_root_dir=tmp_path
    )
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS))
    assert "model/head.weight" in relume_("export", tmp_path / "run", "-o", tmp_path / "out").err
    assert_loads(base(), tmp_path / "out", module.net)
    assert not relume_("export", tmp_path / "run", "--only", "model/net", "-o", tmp_path / "net").err


def test_what_is_no_adapter_is_exported_as_it_is(tmp_path, base, base_folder):
    model = peft.get_peft_model(base(), peft.LoraConfig(**TARGETS))
    encoder = peft.get_peft_model(base(), peft.PromptEncoderConfig(encoder_hidden_size=8, **PROMPT))
    run = save_alone(tmp_path / "run", model=model, encoder=encoder)
    for at, (arguments, warning) in enumerate(
        [
            ([], "Choose one with --only: encoder, model"),
            (["--only", "encoder"], "PEFT computes some of its tensors"),
            (["--only", "model/*lora_A"], "it also needs"),
            (["--only", "model", "--config", base_folder], ""),
            (["--only", "model/*.lm_head"], ""),
        ]
    ):
        facts = relume_("export", run, "-o", tmp_path / str(at), "--json", *arguments).json
        assert facts["files"] == ["model-00001-of-00001.safetensors"]
        assert [warning in each for each in facts["warnings"]] == ([True] if warning else [])
    relume_("export", run, "--only", "model", "-o", tmp_path / "all.safetensors")
    assert load_file(tmp_path / "all.safetensors").keys() == model.state_dict().keys()


def test_peft_is_asked_once_and_a_restore_ignores_the_config(tmp_path, base, monkeypatch):
    model, calls, ask = (
        moved(peft.get_peft_model(base(), peft.LoraConfig(**TARGETS))),
        [],
        peft.get_peft_model_state_dict,
    )
    monkeypatch.setattr(
        peft, "get_peft_model_state_dict", lambda *given, **named: calls.append(1) or ask(*given, **named)
    )
    with relume.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.track(model=model)
        ckpt.save(1)
        ckpt.save(2)
    assert len(calls) == 1
    other = peft.get_peft_model(base(), peft.LoraConfig(lora_alpha=3, **TARGETS))
    relume.open(tmp_path / "run").load_into(model=other)
    assert other.peft_config["default"].lora_alpha == 3
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


TRAINING = """
import os, signal, sys
import peft, torch, transformers
import relume.transformers
from transformers import GPT2LMHeadModel

base, folder, last = sys.argv[1:]
if int(last) and os.fork():  # the child is killed and this process resumes, which saves importing twice
    print("ended with", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    last = 0


class Killer(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        print("ended step", state.global_step, flush=True)
        if state.global_step == int(last):
            os.kill(os.getpid(), signal.SIGKILL)


torch.set_num_threads(1)
transformers.set_seed(0)
config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
model = peft.get_peft_model(GPT2LMHeadModel.from_pretrained(base), config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(5000, (6, 8))]
arguments = transformers.TrainingArguments(
    folder, max_steps=4, per_device_train_batch_size=2, learning_rate=1e-2, use_cpu=True, report_to=[]
)
trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Killer()])
relume.transformers.attach(trainer, every=2, background=False)
trainer.train()
"""


@pytest.mark.slow
def test_a_pretrained_model_is_tuned_killed_resumed_exported_and_loaded(tmp_path, monkeypatch, request):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    script = tmp_path / "train.py"
    script.write_text(TRAINING)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(sys, "argv", ["", folder, str(tmp_path / "whole"), "0"])
    whole = runpy.run_path(script)["model"]
    words = [sys.executable, script, folder, tmp_path / "killed", "3"]
    done = subprocess.run(words, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ends = [int(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("ended ")]
    assert ends == [1, 2, 3, -signal.SIGKILL, 3, 4]
    runs = [tmp_path / name / "checkpoints" for name in ("whole", "killed")]
    relume_("diff", *runs, "--skip", "trainer", "--generators")  # the trainer's log has times
    assert relume_("export", runs[1], "-o", tmp_path / "out", "--json").json["size_bytes"] < 1 << 20
    assert_loads(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path / "out", whole)
