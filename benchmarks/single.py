"""One process: every contender in turn, round after round, beside the raw limits."""

from __future__ import annotations

import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import Dcp, Relume, Safetensors, State, TorchSave
from benchmarks.measure import Results, evict, raw_read, raw_write, read_through, seconds, seconds_and_mib
from relume._storage.pages import is_in_ram

_LAYER = [768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768]
GPT2 = [50257 * 768, 1024 * 768, *_LAYER * 12, 768, 768]
SIZES = {"large": GPT2 * 3, "5,000 small": [1024] * 5000, "20,000 small": [1024] * 20_000}
STAGING_MIB = 256


def change(state: State) -> None:
    """So that no save can reuse an earlier file, and no restore can pass by doing nothing."""
    torch._foreach_add_(list(state.values()), 1.0)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def warm_up(state: State, path: Path) -> None:
    """A virtual machine gives free memory back to its host, and is then several times slower to take it again."""
    if is_in_ram(str(path.parent)):
        raw_write(path, sum(value.nbytes for value in state.values()))
        remove(path)


def raw_limits(results: Results, name: str, state: State, copy: State, path: Path) -> None:
    def warm_copy() -> None:
        torch._foreach_copy_(list(copy.values()), list(state.values()), non_blocking=True)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    size_bytes = sum(value.nbytes for value in state.values())
    results.add(name, "stall, s", "warm copy", seconds(warm_copy))
    warm_up(state, path)
    results.add(name, "blocking save, s", "raw write", seconds(lambda: raw_write(path, size_bytes)))
    if not is_in_ram(str(path.parent)):
        results.add(name, "cold restore, s", "raw read", seconds(lambda: raw_read(path)))
    remove(path)


def blocking(results: Results, name: str, contender: Any, state: State, path: Path) -> None:
    warm_up(state, path)
    took_s, extra_mib = seconds_and_mib(lambda: contender.save(state, path))
    results.add(name, "blocking save, s", contender.name, took_s)
    results.add(name, "blocking save, extra MiB", contender.name, extra_mib)
    expected = [value[-1].item() for value in state.values()]
    caches = {"cached": read_through} if is_in_ram(str(path.parent)) else {"cold": evict, "cached": read_through}
    for cache, arrange in caches.items() if contender.name != "DCP, tuned" else ():  # it loads as the plain one does
        change(state)
        arrange(path)
        took_s, extra_mib = seconds_and_mib(lambda: contender.load(state, path))
        results.add(name, f"{cache} restore, s", contender.name, took_s)
        results.add(name, "restore, extra MiB", contender.name, extra_mib)
        if [value[-1].item() for value in state.values()] != expected:
            raise RuntimeError(f"{contender.name} restored wrong values")
    remove(path)


def background(results: Results, name: str, contender: Any, state: State, path: Path, is_first: bool) -> None:
    stall_s = []

    def save() -> None:
        start = time.perf_counter()
        wait = contender.start(state, path)
        stall_s.append(time.perf_counter() - start)
        wait()

    change(state)
    took_s, extra_mib = seconds_and_mib(save)
    if is_first:
        results.add(name, "background save, extra MiB", contender.name, extra_mib)
    else:
        results.add(name, "stall, s", contender.name, stall_s[0])
        results.add(name, "time to commit, s", contender.name, took_s)
    remove(path)


def main(folder: Path, rounds: int, name: str, device: str = "cpu") -> None:
    results, path, is_large = Results(), folder / "saved", name == "large"
    state = {f"tensor{number}": torch.rand(size, device=device) for number, size in enumerate(SIZES[name])}
    copy = {key: value.cpu().pin_memory() if value.is_cuda else value.clone() for key, value in state.items()}
    ours, tuned = Relume(), Dcp(is_tuned=True)
    # DCP needs many seconds for each save of the small tensors.
    contenders: list[Any] = [ours, TorchSave(), Safetensors(), Dcp(is_tuned=False), *[tuned] * is_large]
    bounded = Relume(f"Relume, staging={STAGING_MIB}MiB", staging=f"{STAGING_MIB}MiB")
    name = name if device == "cpu" else f"{name} on {device}"
    raw_limits(Results(), name, state, copy, folder / "raw")  # a virtual disk is slow where it was never written
    for number in range(rounds):
        raw_limits(results, name, state, copy, folder / "raw")
        for contender in contenders[number:] + contenders[:number]:
            blocking(results, name, contender, state, path)
    for contender in (ours, bounded, tuned) if is_large else (ours,):
        background(results, name, contender, state, path, is_first=True)
        background(Results(), name, contender, state, path, is_first=False)  # the first to rotate a checkpoint
        for _ in range(rounds):
            background(results, name, contender, state, path, is_first=False)
        if contender is not tuned:
            contender.close()
            remove(folder / contender.name)
    if is_large:
        extra_mib = results.median(f"{name} / background save, extra MiB / {bounded.name}")
        results.add(name, "MiB beyond staging=", "Relume", extra_mib - STAGING_MIB)
    else:
        beyond_s = results.median(f"{name} / stall, s / Relume") - results.median(f"{name} / stall, s / warm copy")
        results.add(name, "µs a tensor beyond the copy", "Relume", beyond_s / len(state) * 1e6)
    results.emit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
