"""For Accelerate: one call that gives a `Checkpointer` for all that an `Accelerator` has prepared.

    ckpt = relume.accelerate.attach(accelerator, "runs/demo", every="10min")
    step = ckpt.resume()
    for epoch in range(loader.epoch, 10):
        for batch in loader:
            train(batch)
            step += 1
            ckpt.step(step)

The script keeps its prepared loaders. Until the Checkpointer is closed, Relume's loader fetches their batches.
"""

from relume.errors import _missing_extra

try:
    import accelerate as _accelerate  # noqa: F401
    import torch as _torch  # noqa: F401
except ImportError as _error:
    raise _missing_extra("accelerate", "relume.accelerate") from _error

from relume.accelerate._attach import attach

__all__ = ["attach"]
