"""A new library of arrays takes one handler, even where its arrays can't be changed."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import relume
from relume._state import registry
from relume._state.arrays import describe_numpy, numpy_dtype
from tests.support.alone import resume, save
from tests.support.ranks import run_ranks


class Frozen:
    """Like a JAX array, it takes its values when it is made, and never again."""

    def __init__(self, values, device="host"):
        self.data, self.device = np.array(values), device
        self.data.flags.writeable = False


class FrozenArrays(registry.Arrays):
    is_immutable = True

    def describe(self, value):
        info = describe_numpy(value.data)
        info.library = "frozen"
        return info

    def allocate(self, node, shape, like=None, tracked=None):
        return np.empty(shape, numpy_dtype(node["dtype"]))

    def finish(self, filled, like):
        return Frozen(filled, getattr(like, "device", "host"))


class FrozenHandler(registry.TypeHandler):
    types, names, arrays, is_immutable = (Frozen,), ("array frozen",), FrozenArrays(), True


registry.register(FrozenHandler())


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: Frozen
    rest: tuple


def state(value, device="host"):
    shared = Frozen([value] * 3, device)
    return {"layer": Layer(shared, (Frozen([[value, 2 * value]], device), np.full(2, value))), "same": [shared]}


def test_immutable_arrays_come_back_in_containers_that_are_built_around_them(tmp_path):
    save(tmp_path, state=state(7))
    live = state(0, "accelerator")
    mutable = live["layer"].rest[1]
    resume(tmp_path, state=live)
    weight, (other, filled) = live["layer"].weight, live["layer"].rest
    assert (weight.data.tolist(), other.data.tolist(), filled.tolist()) == ([7] * 3, [[7, 14]], [7, 7])
    assert live["same"][0] is weight and weight.device == "accelerator" and filled is mutable
    assert relume.open(tmp_path)["state"]["same"][0].data.tolist() == [7] * 3


def test_they_resume_on_another_number_of_ranks(tmp_path):
    def job(group, value):
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track(state=(live := state(value)))
            ckpt.save(ckpt.resume() + 1)
        return live["layer"].weight.data.tolist()

    run_ranks(2, lambda group: job(group, 7))
    assert run_ranks(3, lambda group: job(group, 0)) == [[7] * 3] * 3


def test_a_bare_one_is_refused_when_it_is_tracked(tmp_path):
    with pytest.raises(relume.CheckpointError, match="Keep it in a dict"):
        save(tmp_path, weight=Frozen([1]))


@pytest.mark.slow
def test_torch_is_loaded_only_for_a_value_that_needs_it(tmp_path):
    import torch

    save(tmp_path, plain={"x": np.ones(2)}, tensors={"x": torch.ones(2)})
    script = (
        "import sys, relume; found = relume.open(sys.argv[1]); found['plain'], found.describe()\n"
        "assert 'torch' not in sys.modules; assert found['tensors']['x'].sum().item() == 2"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0
