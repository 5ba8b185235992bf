"""import, from the folders that Transformers and PEFT have written."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import relume
from tests.support.command import relume_

SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def build(name, seed=0, **settings):
    import transformers

    torch.manual_seed(seed)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES, intermediate_size=8, **settings))
    for each in model.parameters():
        nn.init.normal_(each)
    return model


def write(folder, model, state, **config):
    """As the releases before safetensors did, in two shards."""
    folder.mkdir()
    config = model.config.to_dict() | {"architectures": [type(model).__name__]} | config
    (folder / "config.json").write_text(json.dumps(config))
    files = {key: f"pytorch_model-0000{1 + at % 2}-of-00002.bin" for at, key in enumerate(state)}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for name in set(files.values()):
        torch.save({key: each for key, each in state.items() if files[key] == name}, folder / name)
    return folder


def assert_fits(folder, model, fresh, *arguments):
    notes = relume_("import", folder, run := f"{folder}-run", *arguments).out
    with relume.Checkpointer(f"{run}-next") as ckpt:
        ckpt.track(model=fresh)
        ckpt.resume(init_from=run)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    return notes


@pytest.mark.slow
def test_experts_that_are_saved_apart_and_live_together(tmp_path):
    settings = {"num_key_value_heads": 2, "num_local_experts": 11}
    model = build("MixtralForCausalLM", **settings)
    model.save_pretrained(tmp_path / "hub", max_shard_size="2KB")
    notes = assert_fits(tmp_path / "hub", model, build("MixtralForCausalLM", 1, **settings))
    assert "not imported: config.json, generation_config.json" in notes
    relume_("import", tmp_path / "hub", tmp_path / "raw", "--keep-names")
    assert "model.layers.0.block_sparse_moe.experts.10.w1.weight" in relume.open(tmp_path / "raw")["model"]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--tie", "lm_head.weight=transformer.wte.weight"]])
def test_no_prefix_no_tied_weight_and_stale_buffers(tmp_path, arguments):
    model = build("GPT2LMHeadModel")
    state = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(4), "h.0.attn.masked_bias": torch.ones(())}
    notes = assert_fits(write(tmp_path / "hub", model, state), model, build("GPT2LMHeadModel", 1), *arguments)
    assert all(each in notes for each in ("leave out: lm_head.weight", "h.0.attn.bias, h.0.attn.masked_bias"))


@pytest.mark.slow
def test_old_names_and_heads_that_the_named_class_lacks(tmp_path):
    model = build("BertForPreTraining")
    state = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): each
        for key, each in model.state_dict().items()
    } | {"bert.embeddings.position_ids": torch.arange(4)}
    named = write(tmp_path / "named", model, state, architectures=["BertForMaskedLM"])
    assert "bert.pooler.dense.bias" in assert_fits(named, model, build("BertForPreTraining", 1))
    relume.open(f"{named}-run").load_into(model=(smaller := build("BertForMaskedLM", 1)))
    assert torch.equal(smaller.cls.predictions.bias, model.cls.predictions.bias)
    assert_fits(write(tmp_path / "own", model, state, architectures=["Mine"]), model, build("BertForPreTraining", 1))


@pytest.mark.slow
def test_a_head_that_is_saved_apart_is_not_what_the_embeddings_are_tied_to(tmp_path):
    model = build("T5ForConditionalGeneration", d_ff=8, d_kv=4, num_decoder_layers=1)
    state = {key: each for key, each in model.state_dict().items() if "embed_tokens" not in key}
    relume_("import", write(tmp_path / "hub", model, state | {"lm_head.weight": torch.ones(16, 8)}), tmp_path / "run")
    found = relume.open(tmp_path / "run")["model"]
    assert torch.equal(found["decoder.embed_tokens.weight"], model.shared.weight)
    assert torch.equal(found["lm_head.weight"], torch.ones(16, 8))


@pytest.mark.slow
def test_a_folders_own_code_is_never_run(tmp_path):
    model, names = build("GPT2Model"), {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    for name, config in {"own": {"architectures": ["Model"]}, "known": {"_attn_implementation": "own/kernel"}}.items():
        folder = write(tmp_path / name, model, model.state_dict(), auto_map=names, **config)
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        assert ("stay as they were saved" in assert_fits(folder, model, build("GPT2Model", 1))) == (name == "own")
    assert not (tmp_path / "ran").exists()


def test_a_trainers_folder(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    generators = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    files = {
        "optimizer.pt": optimizer.state_dict(),
        "scheduler.pt": torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict(),
        "scaler.pt": torch.amp.GradScaler("cpu", init_scale=8.0).state_dict(),
        "rng_state_0.pth": generators,
        "rng_state_1.pth": {},
        "rng_state_3.pth": {},
        "pytorch_model.bin": model.state_dict(),
    }
    (folder := tmp_path / "checkpoint-4").mkdir()
    for name, value in files.items():
        torch.save(value, folder / name)
    state = {"global_step": 4, "log_history": [{"grad_norm": float("inf")}]}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    assert "not imported: rng_state_3.pth." in relume_("import", folder, tmp_path / "run").out
    found = relume.open(tmp_path / "run")
    assert (found.step, list(found)) == (4, ["data", "model", "optimizer", "scaler", "scheduler", "trainer"])
    assert (found["trainer"]["imported"], found["scaler"]["scale"], found["data"]) == (state, 8.0, None)
    first, second = found["trainer"]["generators"]
    np.testing.assert_equal([first | {"cpu": None}, second], [generators | {"cpu": None}, {}])
    assert torch.equal(found["optimizer"]["state"]["#0"]["exp_avg"], optimizer.state[model.weight]["exp_avg"])
    assert "Not taken: optimizer" in relume_("import", folder, tmp_path / "some", "--take", "net=").out
    (folder / "optimizer.pt").unlink()
    assert "only the model" in relume_("import", folder, tmp_path / "bare").out


def test_an_adapter_fills_what_trains_and_leaves_the_base(tmp_path):
    def wrapped(**adapters):
        return nn.ModuleDict({name: nn.ModuleDict({"default": each}) for name, each in adapters.items()})

    layer, head = wrapped(lora_A=nn.Linear(2, 1, bias=False)), wrapped(modules_to_save=nn.Linear(1, 1, bias=False))
    layer["base_layer"] = nn.Linear(2, 2).requires_grad_(False)
    model, base = nn.ModuleDict({"query": layer, "score": head}), layer["base_layer"].weight.clone()
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "modules_to_save": ["score"]}))
    save_file(
        {"query.lora_A.weight": torch.ones(1, 2), "score.weight": torch.ones(1, 1)},
        folder / "adapter_model.safetensors",
    )
    relume_("import", folder, tmp_path / "run")
    relume.open(tmp_path / "run").load_into(model=model)
    assert [each.tolist() for each in model.parameters() if each.requires_grad] == [[[1, 1]], [[1]]]
    assert torch.equal(layer["base_layer"].weight, base)
    layer["base_layer"].bias.requires_grad_()
    with pytest.raises(relume.MismatchError, match=r"base_layer\.bias is not in the checkpoint"):
        relume.open(tmp_path / "run").load_into(model=model)
