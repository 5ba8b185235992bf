"""Each checkpointer behind one interface. Every save is durable when it counts as done."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import relume
from benchmarks.measure import sync

State = dict[str, torch.Tensor]
Wait = Callable[[], object]

warnings.filterwarnings("ignore", message=".*torch.distributed is (disabled|unavailable)")


class TorchSave:
    name = "torch.save"

    def save(self, state: State, path: Path) -> None:
        torch.save(state, path)
        sync(path)

    def load(self, state: State, path: Path) -> None:
        for key, value in torch.load(path, mmap=True, weights_only=True).items():
            state[key].copy_(value)


class Safetensors:
    name = "safetensors"

    def save(self, state: State, path: Path) -> None:
        safetensors.torch.save_file(state, path)
        sync(path)

    def load(self, state: State, path: Path) -> None:
        for key, value in safetensors.torch.load_file(path).items():
            state[key].copy_(value)


class Dcp:
    """Tuned: a reused stager, cached plans and two writer threads."""

    def __init__(self, *, is_tuned: bool) -> None:
        self.name = "DCP, tuned" if is_tuned else "DCP"
        self._is_tuned = is_tuned
        plain = StagingOptions(False, False, False, False)
        self._stager = DefaultStager(plain) if is_tuned else None

    def _arguments(self, path: Path) -> dict[str, Any]:
        return {
            "storage_writer": dcp.FileSystemWriter(path, thread_count=2 if self._is_tuned else 1, sync_files=True),
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=self._is_tuned),
            "no_dist": not dist.is_initialized(),
        }

    def save(self, state: dict[str, Any], path: Path) -> None:
        dcp.save(state, **self._arguments(path))

    def start(self, state: State, path: Path) -> Wait:
        started = dcp.async_save(state, async_stager=self._stager, **self._arguments(path))
        return getattr(started, "upload_completion", started).result

    def load(self, state: dict[str, Any], path: Path) -> None:
        dcp.load(state, checkpoint_id=path, no_dist=not dist.is_initialized())


class Relume:
    """Blocking saves and restores pay for a new Checkpointer each time. Background saves share one."""

    def __init__(self, name: str = "Relume", **options: Any) -> None:
        self.name, self._options = name, options
        self._background: relume.Checkpointer | None = None

    def save(self, state: State, path: Path) -> None:
        with relume.Checkpointer(path, background=False) as ckpt:
            ckpt.track(state=state)
            ckpt.save(1)

    def start(self, state: State, path: Path) -> Wait:
        if self._background is None:
            self._background = relume.Checkpointer(path.with_name(self.name), keep=1, **self._options)
            self._background.track(state=state)
        self._background.save(1)
        return self._background.wait

    def load(self, state: State, path: Path) -> None:
        with relume.Checkpointer(path) as ckpt:
            ckpt.track(state=state)
            ckpt.resume(required=True)

    def close(self) -> None:
        if self._background is not None:
            self._background.close()
