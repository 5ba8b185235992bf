"""A real model under FSDP2, out to Hugging Face and in from torch's formats."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import relume
from tests.support.command import relume_
from tests.support.processes import torch_ranks

pytestmark = pytest.mark.slow

NAME = "distilbert/distilgpt2"
TOKENS = [[464, 3290, 3332, 319, 262, 2603], [32, 1693, 318, 2923, 290, 2058]]


def build(folder):
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(folder).eval()  # with no dropout, steps can be compared bit for bit
    # Training the last block alone keeps the optimizer small, and the test short.
    model.requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)
    for block in model.transformer.h:
        fully_shard(block)
    fully_shard(model)
    return model, torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)


def train_step(model, optimizer):
    tokens = torch.tensor([TOKENS[dist.get_rank()]])
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), [each.to_local().double().sum().item() for each in model.transformer.h[-1].parameters()]


def train_and_save(folder, root):
    model, optimizer = build(folder)
    train_step(model, optimizer)
    with relume.Checkpointer(root / "run", background=False) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        ckpt.save(1)
    named = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(named | {"step": 1}, checkpoint_id=root / "dcp")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    state = tree_map_only(DTensor, DTensor.full_tensor, state)
    if dist.get_rank() == 0:
        torch.save(state, root / "last.pt")
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS)).logits
    return logits.numpy(), train_step(model, optimizer)


def train_on(folder, root, runs):
    results = []
    for run in runs:
        model, optimizer = build(folder)
        with relume.Checkpointer(root / f"after {run}") as ckpt:
            ckpt.track(model=model, optimizer=optimizer)
            results.append((ckpt.resume(init_from=root / run), train_step(model, optimizer)))
    return results


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors"])
    root = tmp_path_factory.mktemp("distilgpt2")
    yield folder, root, torch_ranks(2, train_and_save, folder, root)
    shutil.rmtree(root)


def test_from_pretrained_loads_an_export_with_the_same_logits(trained):
    from transformers import AutoModelForCausalLM

    folder, root, [(logits, _), _] = trained
    arguments = ["--only", "model", "-o", root / "hf", "--config", folder, "--shard-size", "200MB", "--json"]
    assert len(relume_("export", root / "run", *arguments).json["files"]) > 1
    model, report = AutoModelForCausalLM.from_pretrained(root / "hf", output_loading_info=True)
    assert not any(report.values())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as the ranks had
    try:
        with torch.no_grad():
            assert torch.equal(model(torch.tensor(TOKENS)).logits, torch.from_numpy(logits))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.soak
def test_dcp_and_torch_save_runs_import_and_train_on(trained):
    folder, root, ranks = trained
    relume_("import", root / "dcp", root / "from dcp")
    relume_("import", root / "last.pt", root / "from torch")
    relume_("diff", root / "run", root / "from dcp")
    relume_("diff", root / "run", root / "from torch", "--only", "model")
    resumed = torch_ranks(2, train_on, folder, root, ["from dcp", "from torch"])
    assert resumed == [[(1, next_step)] * 2 for _, next_step in ranks]
