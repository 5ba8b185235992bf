"""Training time lost: a stretch of GPT-2 small with AdamW that holds one whole save, less as many steps with none."""

from __future__ import annotations

import ctypes
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.measure import Results
from benchmarks.savers import BarePath, DcpSaver, RelumeSaver, Saver

_CORES = len(os.sched_getaffinity(0))
# For each loop: the shape of a batch, and the threads that compute.
_LOOPS = {
    "cpu": {"a core spare": ((1, 8), max(_CORES - 1, 1)), "all cores busy": ((1, 8), _CORES)},
    "cuda": {"GPU-bound loop": ((16, 1024), _CORES), "host-bound loop": ((1, 8), _CORES)},
}


class Job:
    """The model and its optimizer, which together are the "large" state."""

    def __init__(self, device: str) -> None:
        self.device, self.batch = device, (1, 8)
        self.model = GPT2LMHeadModel(GPT2Config()).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.step(Saver())
        self.state = {name: each.detach() for name, each in self.model.named_parameters()}
        for name, parameter in self.model.named_parameters():
            self.state |= {f"{name}.{key}": value for key, value in self.optimizer.state[parameter].items()}

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def step(self, saver: Saver) -> None:
        tokens = torch.randint(50257, self.batch, device=self.device)
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        saver.before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()
        saver.after_step()

    def step_s(self, saver: Saver) -> float:
        count, start = 20 if self.device == "cuda" else 2, self.now()
        for _ in range(count):
            self.step(saver)
        return (self.now() - start) / count

    def stretch(self, saver: Saver) -> dict[str, float]:
        before_s, start = self.step_s(saver), self.now()
        saver.start()
        stall_s, count = time.perf_counter() - start, 0
        while not count or not saver.is_done():
            self.step(saver)
            count += 1
        committed_s = self.now() - start
        self.step(saver)  # what follows a commit counts too, such as deleting the last checkpoint
        whole_s = self.now() - start
        step_s = statistics.mean([before_s, self.step_s(saver)])
        return {"time lost": whole_s - (count + 1) * step_s, "stall": stall_s, "until committed": committed_s}


def _keep_freed_memory() -> None:
    """Or each step would fault its gradients in anew, which varies by more than a save costs."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def main(folder: Path, rounds: int, device: str) -> None:
    _keep_freed_memory()
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # for DCP's writer process
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    results, job = Results(), Job(device)
    ours = partial(RelumeSaver, {"model": job.model, "optimizer": job.optimizer})
    savers: dict[str, Callable[[Path], Saver]] = {
        "bare path": partial(BarePath, job.state),
        "Relume": ours,
        "Relume, overlap": partial(ours, overlap=True),
        **({"Relume, device_staging": partial(ours, device_staging="auto")} if device == "cuda" else {}),
        "DCP at its best": partial(DcpSaver, job.state),
    }
    for name, create in savers.items():
        saver = create(folder / "run")
        job.step_s(saver)
        results.add("training", "stall, s", f"{name}'s first", job.stretch(saver)["stall"])
        job.stretch(saver)  # the first to rotate a checkpoint
        for loop, (job.batch, threads) in _LOOPS[device].items():
            torch.set_num_threads(threads)
            job.step(saver)
            for _ in range(rounds):
                figures = job.stretch(saver)
                results.add("training", "stall, s", name, figures.pop("stall"))
                for measure, value in figures.items():
                    results.add(loop, f"{measure}, s", name, value)
        saver.close()
        shutil.rmtree(folder / "run")
    results.emit()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
