"""For PyTorch: a loader that resumes mid-epoch, and a plain pair of save and load functions.

    loader = relume.torch.DataLoader(dataset, batch_size=32, shuffle=True)
    ckpt = relume.Checkpointer("runs/gpt", every="10min")
    ckpt.track(model=model, optimizer=optimizer, data=loader)
    batches = loader.cycle()
    for step in ckpt.steps(100_000):
        train(next(batches))

An epoch's order follows from the seed and the epoch alone, so the loader's state is little more than an offset in it.
`save_checkpoint` and `load_checkpoint` are for a script that decides by itself when to save and to load.
"""

from relume.errors import _missing_extra

try:
    import torch as _torch  # noqa: F401
except ImportError as _error:
    raise _missing_extra("torch", "relume.torch") from _error

from relume.torch._functions import load_checkpoint, save_checkpoint
from relume.torch._loader import DataLoader

__all__ = ["DataLoader", "load_checkpoint", "save_checkpoint"]
