"""For Lightning: a callback that saves `Trainer.fit` and resumes it exactly.

    from relume.lightning import CheckpointCallback

    trainer = lightning.Trainer(max_epochs=3, callbacks=[CheckpointCallback("runs/gpt", every="10min")])
    trainer.fit(model, loader)

Run the same script again, and it goes on at the next batch. The callback wraps the methods of the Trainer's loops for
one `fit`, saves between two batches, and puts the loops' counters back as if they had never stopped.
"""

from relume.errors import _missing_extra

try:
    import lightning.pytorch as _lightning  # noqa: F401
except ImportError as _error:
    raise _missing_extra("lightning", "relume.lightning") from _error

from relume.lightning._callback import CheckpointCallback

__all__ = ["CheckpointCallback"]
