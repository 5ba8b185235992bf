"""A job whose every value is its step's number, so that any checkpoint can be checked by itself."""

import numpy as np

import relume


class Counting:
    """Has arrays of several blocks, small ones, and one that never changes and so is shared between checkpoints."""

    def __init__(self, items=1000, frozen_items=0):
        self.arrays = [np.zeros(items), np.zeros(items // 3), np.zeros(7)]
        self.plain = {"step": 0}
        self.frozen = np.arange(frozen_items)

    def tracked_by(self, ckpt):
        ckpt.track(arrays=self.arrays, plain=self.plain, frozen=self.frozen)
        return self

    def at(self, step):
        for array in self.arrays:
            array[:] = step
        self.plain["step"] = step
        return step


def checked_steps(location):
    """The steps of a run's whole checkpoints, once each is seen to hold its own step's values."""
    found = [each for each in relume.checkpoints(location) if not each._record.partial]
    for checkpoint in found:
        assert checkpoint["plain"] == {"step": checkpoint.step}
        assert all((array == checkpoint.step).all() for array in checkpoint["arrays"]), f"step {checkpoint.step}"
        assert np.array_equal(checkpoint["frozen"], np.arange(len(checkpoint["frozen"])))
    return [checkpoint.step for checkpoint in found]


def start(folder, resume=None, items=1000, frozen_items=0, **options):
    """A Checkpointer that has resumed, and its state."""
    ckpt = relume.Checkpointer(folder, **options)
    state = Counting(items, frozen_items).tracked_by(ckpt)
    assert ckpt.resume(**resume or {}) == state.plain["step"]
    return ckpt, state


def run_steps(folder, steps, resume=None, tags=None, **options):
    """Resume, and save each of `steps`. Returns the step that was resumed."""
    ckpt, state = start(folder, resume, **options)
    resumed = state.plain["step"]
    with ckpt:
        for step in steps:
            ckpt.save(state.at(step), tag=(tags or {}).get(step))
    return resumed
