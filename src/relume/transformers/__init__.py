"""For Transformers: one call that has a `Trainer` save through Relume and resume exactly.

    trainer = transformers.Trainer(model, args, train_dataset=dataset)
    relume.transformers.attach(trainer, every="10min")
    trainer.train()

Run the same script again, and it goes on at the next batch. For one `train`, the Trainer's methods are wrapped so that
it saves between two steps, and starts at the restored epoch and batch.
"""

from relume.errors import _missing_extra

try:
    import accelerate as _accelerate  # noqa: F401
    import torch as _torch  # noqa: F401
    import transformers as _transformers  # noqa: F401
except ImportError as _error:
    raise _missing_extra("transformers", "relume.transformers") from _error

from relume.transformers._attach import attach

__all__ = ["attach"]
