"""Runs train.py with faults. Each strikes once, since a file in $FAULTS notes that it has.

$FAULTS/plan.json maps a step to a rank and "kill", "hang" or "nan".
"""

from __future__ import annotations

import json
import math
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
import train

import relume

FOLDER, RANK = Path(os.environ["FAULTS"]), int(os.environ["RANK"])
PLAN = json.loads((FOLDER / "plan.json").read_text())
os.environ["RELUME_NODE"] = f"node{RANK}"
steps, forward, fault = relume.Checkpointer.steps, train.LanguageModel.forward, ""


def sabotaged_steps(ckpt: relume.Checkpointer, total: int) -> Iterator[int]:
    global fault
    for step in steps(ckpt, total):
        rank, fault = PLAN.get(str(step), (None, ""))
        if rank != RANK or (FOLDER / str(step)).exists():
            fault = ""
        else:
            (FOLDER / str(step)).touch()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            threading.Event().wait()
        yield step


def sabotaged_forward(model: train.LanguageModel, tokens: torch.Tensor) -> torch.Tensor:
    logits = forward(model, tokens)
    return logits * math.nan if fault == "nan" else logits


relume.Checkpointer.steps, train.LanguageModel.forward = sabotaged_steps, sabotaged_forward
train.main()
