"""Generated nests of every supported type come back with the same types and bits."""

import argparse
import array
import datetime
import decimal
import random
import tempfile
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.testing._internal.two_tensor import TwoTensor

import relume
from tests.state.test_values import Episode, Phase, Point
from tests.support.alone import heard, resume, save


class Plain:
    def __init__(self, inner):
        self.inner = inner


class Boxed:
    __reduce__ = None

    def __init__(self, inner):
        self.inner = inner


relume.register(Boxed, to_state=lambda box: [box.inner], from_state=lambda state, _: Boxed(state[0]))


class Token(uuid.UUID):
    pass


relume.register(Token, to_state=lambda token: token.int, from_state=lambda state, _: Token(int=state))


def form(value):
    if isinstance(value, TwoTensor):
        inner = value.a, value.b
    elif isinstance(value, torch.Tensor):
        inner = value.dtype, value.shape, value.numpy().tobytes()
    elif value is np.ma.masked:
        inner = None
    elif isinstance(value, np.ma.MaskedArray):
        inner = value.data, value.mask, value.hardmask, value._fill_value
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        inner = str(value.dtype), value.shape, value.ravel().tolist()
    elif isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    elif isinstance(value, np.random.Generator):
        inner = value.bit_generator.state
    elif isinstance(value, (np.random.SeedSequence, random.Random)):
        inner = getattr(value, "state", None) or value.getstate()
    elif isinstance(value, (set, frozenset)):
        return type(value), sorted(map(repr, value))
    elif isinstance(value, (list, tuple, deque, dict)):
        return type(value), [form(each) for each in (value.items() if isinstance(value, dict) else value)]
    elif isinstance(value, (Plain, Boxed, Episode, SimpleNamespace, argparse.Namespace)):
        inner = vars(value)
    else:
        return type(value), repr(value)
    return type(value), form(inner)


def objects(items):
    made = np.empty(len(items), object)
    for at, item in enumerate(items):
        made[at] = item
    return made


shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
numbers = arrays.arrays(st.sampled_from(["?", "i1", "u2", "i8", "f4", "f8", "c8"]), shapes)
tensors = numbers.map(lambda each: torch.from_numpy(each.copy()))
keys = st.one_of(
    st.text(max_size=3), st.integers(), st.uuids().map(lambda each: Token(int=each.int)), st.tuples(st.none())
)
leaves = st.one_of(
    keys,
    st.floats(),
    st.binary(max_size=3),
    st.fractions(),
    st.dates(),
    st.sets(keys, max_size=2),
    st.frozensets(keys, max_size=2),
    st.sampled_from([None, True, 1j, Phase.COLD, Path("a"), decimal.Decimal("0.1"), datetime.timedelta(1), range(2)]),
    st.sampled_from([np.ma.masked, np.float16(1), np.dtype("f4"), torch.float16, torch.Size([2])]),
    st.binary(max_size=3).map(bytearray),
    st.binary(max_size=3).map(lambda each: array.array("B", each)),
    st.integers(0, 99).flatmap(
        lambda seed: st.sampled_from([random.Random, np.random.default_rng, np.random.SeedSequence]).map(
            lambda kind: kind(seed)
        )
    ),
    numbers,
    tensors,
    tensors.map(lambda each: TwoTensor(each, each.clone())),
    arrays.arrays(st.sampled_from(["M8[s]", "U2", [("a", "i2"), ("b", "f4")]]).map(np.dtype), shapes),
    st.builds(lambda data, hard: np.ma.array(data, mask=data == 0, hard_mask=hard), numbers, st.booleans()),
    numbers.map(np.ma.array),
    arrays.arrays("f4", (2, 2)).map(lambda each: each.view(np.matrix)),
    arrays.arrays(np.dtype([("a", "i2")]), 2).map(lambda each: each.view(np.recarray)),
    st.lists(st.text("ab", max_size=3), max_size=2).map(lambda each: np.array(each, np.dtypes.StringDType())),
)


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(keys, inner, max_size=3)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, deque, objects)),
        *(dicts.map(kind) for kind in (dict, OrderedDict, lambda each: defaultdict(list, each))),
        st.lists(keys, max_size=2).map(Counter),
        *(inner.map(kind) for kind in (Plain, Boxed, lambda each: SimpleNamespace(inner=each))),
        st.builds(Point, inner, inner),
        st.builds(Episode, inner, frames=lists),
    )


nests = st.lists(st.recursive(leaves, containers, max_leaves=8), min_size=1, max_size=3)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(nests, nests)
@pytest.mark.slow
def test_any_nest_comes_back_into_nothing_into_itself_and_into_any_other(nest, other):
    expected = form(nest)
    with tempfile.TemporaryDirectory() as folder, heard():
        save(folder, nest=nest)
        assert form(relume.open(folder)["nest"]) == expected
        for live in ([], nest, other):
            resume(folder, nest=live)
            assert form(live) == expected
