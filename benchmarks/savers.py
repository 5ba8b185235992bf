"""The checkpointers of a training loop behind one interface, and the bare data path that bounds them all."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import relume
from benchmarks.contenders import State
from benchmarks.measure import BLOCK_BYTES
from relume._format.container import checksum


class Saver:
    """One save at a time, in the background."""

    is_done: Callable[[], bool]

    def start(self) -> None:
        raise NotImplementedError

    def before_update(self) -> None:
        """Called before the optimizer changes the state."""

    def after_step(self) -> None:
        """Called after a step that does not save."""

    def close(self) -> None:
        raise NotImplementedError


class RelumeSaver(Saver):
    """With a schedule, as in a real loop, though the benchmark says when."""

    def __init__(self, objects: dict[str, Any], folder: Path, **options: Any) -> None:
        self._committed = threading.Event()
        self.is_done = self._committed.is_set
        self._ckpt = relume.Checkpointer(folder, every="100h", keep=1, on_event=self._note, **options)
        self._ckpt.track(**objects)
        self._ckpt.resume()
        self._step = 0

    def _note(self, event: dict[str, Any]) -> None:
        if event["event"] == "save":
            self._committed.set()

    def start(self) -> None:
        self._committed.clear()
        self._step += 1
        self._ckpt.save(self._step)

    def after_step(self) -> None:
        self._step += 1
        self._ckpt.step(self._step)

    def close(self) -> None:
        self._ckpt.close()


class DcpSaver(Saver):
    """DCP at its best: shared and pinned staging in the background, a writer process, and cached plans."""

    def __init__(self, state: State, folder: Path) -> None:
        self._state, self._folder = state, folder
        is_cuda = any(each.is_cuda for each in state.values())
        self._stager = DefaultStager(StagingOptions(is_cuda, True, True, is_cuda))
        self._staged: Future[Any] | None = None

    def start(self) -> None:
        response: Any = dcp.async_save(
            self._state,
            storage_writer=dcp.FileSystemWriter(self._folder, thread_count=min(os.cpu_count() or 1, 8)),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
            async_stager=self._stager,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        )
        written, self._staged = response.upload_completion, response.staging_completion
        self.is_done = lambda: written.done() and written.result() is not None

    def before_update(self) -> None:
        if self._staged is not None:
            self._staged.result()

    def close(self) -> None:
        self._stager.close()


class BarePath(Saver):
    """No checkpointer: one copy into a reused, mapped file, and its checksums. A GPU first makes a copy of its own."""

    def __init__(self, state: State, folder: Path) -> None:
        self._sources = [each.reshape(-1).view(torch.uint8) for each in state.values()]
        rooms = [len(each) + -len(each) % 256 for each in self._sources]
        folder.mkdir()
        self._file = torch.from_numpy(np.memmap(folder / "data", np.uint8, "w+", shape=sum(rooms))).zero_()
        self._stream = torch.cuda.Stream() if self._sources[0].is_cuda else None
        self._snapshot = torch.empty_like(self._file, device="cuda") if self._stream else self._file
        self._pinned = self._file
        if self._stream and int(torch.cuda.cudart().cudaHostRegister(self._file.data_ptr(), sum(rooms), 1)):
            # Linux refuses to pin a file on a disk, so the copy needs a stop on its way there.
            with suppress(RuntimeError):  # CUDA repeats the error at the next kernel
                torch.zeros(1, device="cuda")
            self._pinned = torch.empty_like(self._file, pin_memory=True)
        self._places = [
            room[: len(each)] for room, each in zip(self._snapshot.split(rooms), self._sources, strict=True)
        ]
        self._drainer, self._hashers = ThreadPoolExecutor(1), ThreadPoolExecutor(4 if self._stream else 1)

    def start(self) -> None:
        if self._stream:
            torch.cuda.synchronize()
        torch._foreach_copy_(self._places, self._sources)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        drained = self._drainer.submit(self._drain)
        self.is_done = lambda: drained.done() and bool(drained.result())

    def _drain(self) -> list[object]:
        def hash_blocks(part: torch.Tensor, in_file: torch.Tensor) -> list[bytes]:
            if self._pinned is not self._file:
                in_file.copy_(part)
            return [checksum(block.numpy().data) for block in part.split(BLOCK_BYTES)]

        hashing = []
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            parts = (each.split(64 << 20) for each in (self._snapshot, self._pinned, self._file))
            for source, target, in_file in zip(*parts, strict=True):
                if self._stream:
                    target.copy_(source, non_blocking=True)
                    self._stream.synchronize()
                hashing.append(self._hashers.submit(hash_blocks, target, in_file))
        return [each.result() for each in hashing]

    def close(self) -> None:
        if self._stream and self._pinned is self._file:
            torch.cuda.cudart().cudaHostUnregister(self._file.data_ptr())
