"""A save and a resume in the test's own process."""

import warnings
from contextlib import contextmanager

import relume


def save(folder, background=True, **objects):
    with relume.Checkpointer(folder, background=background) as ckpt:
        ckpt.track(**objects)
        ckpt.save(1)


def resume(folder, **objects):
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(**objects)
        assert ckpt.resume() == 1


@contextmanager
def heard():
    """The texts of Relume's warnings, once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is relume.CheckpointWarning]


def run(folder, objects, total, step=lambda step: None, /, **options):
    """A script that resumes with `options` and goes on to step `total`. Returns its warnings.

    A test's `step` keeps records of its own, so that about forgotten state is left out.
    """
    with heard() as texts, relume.Checkpointer(folder, keep=None) as ckpt:
        ckpt.track(**objects)
        ckpt.resume(**options)
        for number in ckpt.steps(total):
            step(number)
    return [each for each in texts if not each.startswith("a restart would lose")]
