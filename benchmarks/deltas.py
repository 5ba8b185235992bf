"""An archive of deltas against one of whole copies: the bytes and time of 20 saves, and a restore of the last.

python -m benchmarks.deltas FOLDER ROUNDS [URL]; with no URL, the archives are in FOLDER.
"""

from __future__ import annotations

import queue
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import relume
from benchmarks.measure import MIB, Results, seconds
from relume._storage import open_storage

_SAVES, _STATE_BYTES = 20, 128 * MIB
_State = tuple[dict[str, torch.Tensor], Callable[[], object]]


def _table() -> _State:
    table = torch.randn(_STATE_BYTES // 256, 64)

    def update() -> None:
        rows = torch.randperm(len(table))[: len(table) // 50]
        table[rows] += 0.01 * torch.randn(len(rows), 64)

    return {"table": table}, update


def _bf16() -> _State:
    """Steps of 1e-6, as Adam takes in fine-tuning, on weights of 0.02 that are kept in fp32 and saved in bf16."""
    master, step = 0.02 * torch.randn(_STATE_BYTES // 2), 1e-6 * torch.randn(_STATE_BYTES // 2)
    weights = master.bfloat16()
    return {"weights": weights}, lambda: weights.copy_(master.add_(step.roll(int(torch.randint(1, 1000, ())))))


def _dense() -> _State:
    weights, mean, square = (0.02 * torch.randn(_STATE_BYTES // 12) for _ in range(3))
    square.square_()

    def update() -> None:
        gradient = torch.randn_like(weights)
        weights.addcdiv_(mean.lerp_(gradient, 0.1), square.lerp_(gradient.square(), 0.001).sqrt() + 1e-8, value=-1e-3)

    return {"weights": weights, "mean": mean, "square": square}, update


def _measure(make: Callable[[], _State], folder: Path, archive: str, has_deltas: bool) -> dict[str, float]:
    torch.manual_seed(0)
    state, update = make()
    events, copies = queue.SimpleQueue[dict[str, Any]](), []
    with relume.Checkpointer(folder, archive=archive, archive_deltas=has_deltas, on_event=events.put) as ckpt:
        ckpt.track(state=state)
        for step in range(1, _SAVES + 1):
            update()
            ckpt.save(step, wait=True)
            while (event := events.get())["event"] != "archive":
                pass
            copies.append(event)
    shutil.rmtree(folder)
    restored = {name: torch.zeros_like(each) for name, each in state.items()}
    restore_s = min(seconds(lambda: relume.open(archive).load_into(state=restored)) for _ in range(3))
    assert all(torch.equal(restored[name], each) for name, each in state.items())
    storage = open_storage(archive)
    for name in storage.list("data", bool):
        storage.delete(name)
    sent_bytes, sent_s = (sum(each[field] for each in copies) for field in ("bytes", "commit_s"))
    return {"MiB sent": sent_bytes / MIB, "time to send, s": sent_s, "restore, s": restore_s}


def main(folder: Path, rounds: int, place: str) -> None:
    results = Results()
    for name, make in {"table": _table, "bf16": _bf16, "dense": _dense}.items():
        for turn, contender in enumerate(["whole", "deltas"] * rounds):
            found = _measure(make, folder / "run", f"{place}/{name}-{turn}", contender == "deltas")
            for measure, value in found.items():
                results.add(f"archived {name}", measure, contender, value)
    results.emit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] if sys.argv[3:] else sys.argv[1])
