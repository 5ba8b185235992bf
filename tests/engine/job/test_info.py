import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import relume


def job(folder, total, **info):
    with relume.Checkpointer(folder, info=info) as ckpt:
        ckpt.track(state={})
        list(ckpt.steps(total))


def test_a_checkpoint_has_what_its_job_was_and_a_resume_names_the_changes(tmp_path, capsys):
    config = argparse.Namespace(data=Path("here"), rate=np.float32(0.5))
    job(tmp_path, 1, config=config)
    info = relume.open(tmp_path).info
    assert (info["torch"], info["numpy"], info["ranks"]) == (torch.__version__, np.__version__, 1)
    assert info["config"] == {"data": "here", "rate": 0.5}
    job(tmp_path, 2, config=config)
    assert "not like" not in capsys.readouterr().err
    config.rate = 0.25
    torch.use_deterministic_algorithms(True)
    try:
        job(tmp_path, 3, config=config)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic_algorithms was false and is true, config/rate was 0.5 and is 0.25" in capsys.readouterr().err


def test_no_secret_reaches_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2-from-the-environment")
    monkeypatch.setattr(sys, "argv", ["job.py", "--password", "hunter2"])
    job(tmp_path, 1, api_key="hunter2", database="postgres://me:hunter2@db/x", note="hunter2-from-the-environment")
    assert not [each for each in tmp_path.rglob("*") if each.is_file() and b"hunter2" in each.read_bytes()]


def test_info_must_be_a_dict(tmp_path):
    with pytest.raises(ValueError, match="info must be a dict"):
        relume.Checkpointer(tmp_path, info="lr=3")
