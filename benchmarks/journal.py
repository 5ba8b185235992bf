"""What the journal adds to a step of 50 ms: the processor time of the job's recorder, and of the other threads."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import relume.torch
from benchmarks.measure import Results

_STEP_S, _STEPS = 0.05, 1000


def _timed(call: Callable[..., None], spent_s: list[float], *arguments: Any, **named: Any) -> None:
    start_s = time.thread_time()
    call(*arguments, **named)
    spent_s.append(time.thread_time() - start_s)


def main(folder: Path, rounds: int) -> None:
    results = Results()
    for number in range(min(rounds, 3)):
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12)))
        optimizer = torch.optim.AdamW(model.parameters())
        loader = relume.torch.DataLoader(torch.randn(4096, 256), 64, True)
        batches, spent_s = loader.cycle(), []
        with relume.Checkpointer(folder / f"journal{number}") as ckpt:
            ckpt.track(model=model, optimizer=optimizer, data=loader)
            ckpt.resume()
            recorder: Any = ckpt._job.recorder
            recorder.end_step = partial(_timed, recorder.end_step, spent_s)
            for step in range(1, _STEPS + 11):
                if step == 11:  # the look for forgotten state is over
                    ckpt.save(step - 1, wait=True)
                    others_s = time.process_time() - time.thread_time()
                end_s = time.perf_counter() + _STEP_S
                loss = model(next(batches)).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                time.sleep(max(end_s - time.perf_counter(), 0))
                ckpt.report(loss=loss)
                ckpt.step(step)
            others_s = time.process_time() - time.thread_time() - others_s
        share = (sum(spent_s[10:]) + others_s) / (_STEPS * _STEP_S)
        results.add("journal", "% of a 50 ms step", f"{_STEPS} steps after a save", 100 * share)
        results.add("journal", "% of a 50 ms step", "the first 4 of them", 100 * sum(spent_s[10:14]) / (4 * _STEP_S))
        results.add("look for forgotten state", "ms", "in all", 1000 * sum(spent_s[:10]))
    results.emit()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), int(sys.argv[2]))
