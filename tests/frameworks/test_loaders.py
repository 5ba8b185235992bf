"""The loader that a framework iterates, without a framework."""

import pytest

from relume._frameworks.loaders import MapStyleLoader
from relume.errors import MismatchError
from relume.torch import DataLoader


def make(size):
    return MapStyleLoader(DataLoader(range(size), 2, collate_fn=list))


def test_another_length_is_refused_unless_the_counters_can_follow():
    with pytest.raises(MismatchError, match="had 8 samples and has 12 now"):
        make(12).restore(make(8).position(), 0, 0)


def test_an_epoch_that_ran_out_before_the_framework_ended_it_is_not_repeated():
    first, resumed = make(8), make(8)
    list(first)
    assert resumed.restore(first.position(), 0, 4) == 4
    resumed.set_epoch(0)
    assert list(resumed) == []
    resumed.begin(1)
    assert len(list(resumed)) == 4
