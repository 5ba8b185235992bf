"""Real models, real text and real SIGKILLs."""

import json
import multiprocessing
import os
import re
import signal
import sys
from pydoc_data.topics import topics

import pytest
import torch
import xxhash

import relume
import relume.torch
from tests.support.processes import ROOT, run, torch_ranks

pytestmark = pytest.mark.slow


@pytest.mark.soak
def test_the_demo():
    _, output = run([sys.executable, ROOT / "examples" / "language_model" / "demo.py", "--ranks", "3"])
    whole, killed, resumed, shrunk = re.findall(r"ran steps (\d+) to (\d+), (to the end|then SIGKILL)", output)
    assert (whole, shrunk) == (("1", "40", "to the end"), ("41", "50", "to the end"))
    assert killed[::2] == ("1", "then SIGKILL")
    assert resumed[0] in ("11", "21", "31") and resumed[1:] == ("40", "to the end")
    assert "resharded from 3 ranks to 2" in output
    assert "All checks passed" in output


def fine_tune(load, passages, folder, log, seed, dies_in):
    """Three steps. Logs each one's loss, and a hash of the live state at the end."""
    torch.manual_seed(seed)
    model = load().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1)
    loader = relume.torch.DataLoader(passages, batch_size=2, shuffle=True, seed=seed)
    batches = loader.cycle()
    ckpt = folder and relume.Checkpointer(folder, every=1, keep=1)
    if ckpt:
        ckpt.track(model=model, optimizer=optimizer, scheduler=scheduler, data=loader)
    lines = []
    for step in ckpt.steps(3) if ckpt else (1, 2, 3):
        tokens = next(batches)
        loss = model(tokens, labels=tokens).loss
        lines.append([step, loss.item()])
        log.write_text(json.dumps(lines))
        if step == dies_in:
            ckpt.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    digest = xxhash.xxh3_128(repr(scheduler.state_dict()).encode())
    moments = [value for each in model.parameters() for _, value in sorted(optimizer.state[each].items())]
    for tensor in (*model.parameters(), *moments, torch.get_rng_state()):
        digest.update(tensor.detach().numpy().tobytes())
    log.write_text(json.dumps([*lines, digest.hexdigest(), model.lm_head.weight is model.transformer.wte.weight]))


def fine_tune_four_times(pretrained, folder):
    """Each time in a process of its own, forked so that transformers is imported once."""
    from transformers import GPT2LMHeadModel, GPT2Tokenizer

    tokens = GPT2Tokenizer.from_pretrained(pretrained)(topics["assignment"][:2000])["input_ids"]
    passages = torch.tensor(tokens[:192]).view(-1, 12)
    results = []
    for location, seed, dies_in in [(None, 0, None), (folder, 0, 2), (folder, 1, 3), (folder, 2, None)]:
        log = folder.with_name(f"log{len(results)}")
        arguments = lambda: GPT2LMHeadModel.from_pretrained(pretrained), passages, location, log, seed, dies_in
        process = multiprocessing.get_context("fork").Process(target=fine_tune, args=arguments)
        process.start()
        process.join()
        results.append((process.exitcode, json.loads(log.read_text())))
    return results


def test_distilgpt2_is_killed_twice_and_ends_the_same(tmp_path):
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
        pretrained = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except LocalEntryNotFoundError:
        pytest.skip("distilgpt2 is not cached, and the model hub can't be reached")
    (code, whole), *attempts = torch_ranks(0, fine_tune_four_times, pretrained, tmp_path / "run")[0]
    assert code == 0 and [step for step, _ in whole[:3]] == [1, 2, 3] and whole[-1] is True
    assert attempts == [(-signal.SIGKILL, whole[:2]), (-signal.SIGKILL, whole[1:3]), (0, whole[2:])]
