"""A path means the same in every option."""

import numpy as np
import pytest

import relume
from tests.support.alone import run
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.parametrize("path", ["state/items/0", "state/items/[0]", "state.items.0", "state/*/0"])


def items(*values):
    return {"state": {"items": [np.array(each, float) for each in values]}}


def found(objects):
    return [each.tolist() for each in objects["state"]["items"]]


def test_skip(tmp_path, path):
    run(tmp_path, items([1], [2]), 1)
    run(tmp_path, fresh := items([0], [0]), 1, skip=[path])
    assert found(fresh) == [[0], [2]]


def test_grow(tmp_path, path):
    run(tmp_path, items([1], [2]), 1)
    run(tmp_path, fresh := items([0, 7], [0]), 1, grow=[path])
    assert found(fresh) == [[1, 7], [2]]


def test_rename(tmp_path, path):
    run(tmp_path, items([1]), 1)
    relume.open(tmp_path, rename={path.replace("*", "items"): "first"}).load_into(first=(first := np.zeros(1)))
    assert first.tolist() == [1]


def test_reduce(tmp_path, path):
    def save(group):
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track(**items([group.rank + 1], [5]))
            ckpt.save(1)

    run_ranks(2, save)
    run(tmp_path, fresh := items([0], [0]), 1, reduce={path: "sum"})
    assert found(fresh) == [[3], [5]]
