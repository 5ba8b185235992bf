"""Checkpoint/restart for PyTorch training and MPI/NumPy simulations.

    ckpt = relume.Checkpointer("runs/gpt", every="10min")
    ckpt.track(model=model, optimizer=optimizer, data=loader)
    for step in ckpt.steps(100_000):
        train_step()

A save turns the tracked objects into JSON and arrays, which each rank writes with checksums and redundancy. The next
start finds the newest checkpoint that can be made whole, and fills the same objects in place.
"""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from relume.errors import (
    CheckpointError,
    CheckpointWarning,
    MismatchError,
    Preempted,
    SaveError,
    UnrecoverableError,
)

if _typing.TYPE_CHECKING:
    from relume._checkpoint import Checkpoint, checkpoints, follow, history, open
    from relume._state.appended import Appended
    from relume._state.handlers.registered import register
    from relume._state.shard import Shard
    from relume.checkpointer import Checkpointer

__version__ = "0.3.0"

__all__ = [
    "Appended",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "Checkpointer",
    "MismatchError",
    "Preempted",
    "SaveError",
    "Shard",
    "UnrecoverableError",
    "checkpoints",
    "follow",
    "history",
    "open",
    "register",
]

# Loaded on first use: every spawned loader worker imports the package, and few need the engine.
_HOMES = {
    "Checkpointer": "checkpointer",
    "Appended": "_state.appended",
    "Shard": "_state.shard",
    "register": "_state.handlers.registered",
    **dict.fromkeys(("Checkpoint", "checkpoints", "follow", "history", "open"), "_checkpoint"),
}
_WAYS_IN = ("torch", "comb", "lightning", "transformers", "accelerate")

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _WAYS_IN:
            return _importlib.import_module(f"relume.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'relume' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"relume.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
