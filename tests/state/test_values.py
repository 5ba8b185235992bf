"""What goes in comes back: types, bits, identity and ties."""

import array
import dataclasses
import datetime
import enum
import fractions
import functools
import pickle
import random
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import safetensors
import torch

import relume
from tests.support.alone import resume, save
from tests.support.faults import Faulty, newest_files

Point = namedtuple("Point", "x y")


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


@dataclasses.dataclass(frozen=True)
class Episode:
    reward: float
    type: str = "array"
    frames: list = dataclasses.field(default_factory=list)


def bits(value):
    """A form in which equal means the same types and the same bits."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().resolve_conj().contiguous().reshape(-1)
        return value.dtype, value.shape, plain.view(torch.uint8).tolist() if plain.numel() else []
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):
        return struct.pack("d", value)
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), [(bits(k), bits(v)) for k, v in value.items()]
    if isinstance(value, (list, tuple, deque)):
        return type(value), getattr(value, "maxlen", None), [*map(bits, value)]
    return type(value), value


def plain_values():
    return {
        "keys": {
            1: "int",
            "1": "str",
            (1, "a"): "tuple",
            None: 0,
            2.5: 1,
            "a.b": 1,
            "a": {"b": 2},
            "a/b": 3,
            "": 4,
            b"k": 5,
        },
        "floats": [float("nan"), -float("nan"), float("inf"), -0.0, 0.1, 5e-324, 1.0, 1, True, 1 + 2j],
        "ints": [2**63, -(2**200), 10**5000, 0],
        "text": ["é☃\n", "\ud83d\ude00", "\udc80", b"", b"\x00\xff", bytes(range(256)) * 1000],
        "containers": [(), {}, [], set(), {1, "a", (2, 3)}, frozenset({1}), deque([1, 2], maxlen=5), Point(1, [2])],
        "mappings": [Counter({10: 1, 20: 2}), OrderedDict(b=1, a=2), defaultdict(list, x=[1])],
        "scalars": [
            np.float32(0.1),
            np.float64(0.1),
            np.int8(-3),
            np.bool_(True),
            np.str_("ab"),
            np.str_(""),
            np.datetime64("2026-01-02"),
        ],
        "objects": [
            Episode(1.5, frames=[1]),
            Phase.COLD,
            SimpleNamespace(a=1),
            Path("a/b"),
            range(1, 9, 2),
            fractions.Fraction(1, 3),
        ],
        "times": [datetime.datetime(2026, 1, 2, 3), datetime.date(2026, 1, 2), datetime.timedelta(1, 2, 3)],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), np.dtype("f2")],
        "buffers": [bytearray(b"abc"), bytearray(), array.array("d", [1.5, 2.5])],
        "type": "array",
    }


def test_plain_values_round_trip_twice_into_an_empty_container(tmp_path):
    first, second = {}, {"stale": 1}
    save(tmp_path / "a", state=plain_values())
    resume(tmp_path / "a", state=first)
    save(tmp_path / "b", state=first)
    resume(tmp_path / "b", state=second)
    assert bits(second) == bits(plain_values())
    assert bits(relume.open(tmp_path / "b")["state"]) == bits(plain_values())
    assert relume.open(tmp_path / "b").describe()["state"]["keys"][1, "a"] == "tuple"


def views(block):
    return [block, block.T, block[::2, 1:], block[:0], block[:, :0], block[1, 1, ...], block[:, 2]]


NUMPY = ["?", "i1", "u8", "f2", ">f4", "c8", "c16", "g", "U3", "S5", "M8[ns]", [("a", "i1"), ("b", "f8", (2,))]]


@pytest.mark.parametrize("background", [True, False])
def test_every_dtype_and_view(tmp_path, background):
    def build(seed):
        generator = np.random.default_rng(seed)
        arrays = []
        for dtype in map(np.dtype, [*NUMPY, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]):
            raw = generator.integers(0, 2, (7, 20 * dtype.itemsize), np.uint8)
            arrays += [views(row.view(dtype).reshape(5, 4))[at] for at, row in enumerate(raw)]
        for dtype in (torch.bool, torch.bfloat16, torch.float8_e5m2, torch.uint16, torch.complex128, torch.float32):
            raw = torch.from_numpy(generator.integers(0, 2, (7, 20 * dtype.itemsize), np.uint8))
            arrays += [views(row.clone().view(dtype).reshape(5, 4))[at] for at, row in enumerate(raw)]
        return arrays

    save(tmp_path, background, arrays=build(0))
    live, fresh = build(1), []
    before = list(live)
    resume(tmp_path, arrays=live)
    resume(tmp_path, arrays=fresh)
    assert bits(live) == bits(fresh) == bits(build(0))
    assert all(one is other for one, other in zip(before, live, strict=True))


@pytest.mark.parametrize("background", [True, False])
def test_strided_arrays_across_many_blocks(tmp_path, background):
    source = np.random.default_rng(0).random((701, 37, 61)).transpose(2, 0, 1)
    save(tmp_path, background, x=source, odd=np.arange(3, dtype="u1"))
    target = np.zeros((61, 701, 74))[:, :, ::2]
    resume(tmp_path, x=target, odd=np.zeros(3, "u1"))
    assert np.array_equal(target, source)
    assert relume.open(tmp_path)["x"].strides == source.strides


def test_stock_safetensors_opens_a_data_file(tmp_path):
    weights = {"w": torch.randn(300, 1000).bfloat16(), "c": torch.ones(2, dtype=torch.complex128), "s": torch.tensor(3)}
    save(tmp_path, weights=weights)
    with safetensors.safe_open(newest_files(tmp_path)[0], "pt") as file:
        assert torch.equal(file.get_tensor("weights/w"), weights["w"])
        assert file.get_tensor("weights/s").item() == 3
        assert file.get_tensor("weights/c").shape == (2, 16)


def test_the_checkpoint_holds_the_values_at_the_call(tmp_path):
    disk = Faulty()
    state = {"t": torch.ones(5), "a": np.ones(5), "n": torch.tensor(1), "l": [1], "b": bytearray(b"a")}
    with relume.Checkpointer(disk.folder(tmp_path)) as ckpt:
        ckpt.track(state=state)
        arrived, released = disk.hold("create", "safetensors")
        ckpt.save(1)
        assert arrived.wait(60)
        for name in "tan":
            state[name] += 1
        state["l"].append(2)
        state["b"] += b"grown"
        state["t"].resize_(100)
        released.set()
    expected = {"t": torch.ones(5), "a": np.ones(5), "n": torch.tensor(1), "l": [1], "b": bytearray(b"a")}
    assert bits(relume.open(tmp_path)["state"]) == bits(expected)


def test_empty_arrays_are_told_apart_and_one_under_two_names_stays_one(tmp_path):
    twice = bytearray()
    save(tmp_path, state=[twice, array.array("B"), array.array("d"), bytearray(), np.empty(0, np.uint8), twice])
    for state in ([], [bytearray(), array.array("B"), array.array("d"), bytearray(), np.empty(0, np.uint8)]):
        resume(tmp_path, state=state)
        assert [getattr(each, "typecode", type(each)) for each in state[:5]] == [
            bytearray,
            *"Bd",
            bytearray,
            np.ndarray,
        ]
        assert state[0] is state[5] and state[0] is not state[3]


def test_a_buffer_and_an_array_over_it_keep_their_types(tmp_path):
    raw = bytearray(b"abc")
    save(tmp_path, state=[raw, np.frombuffer(raw, np.uint8)])
    buffer, view = relume.open(tmp_path)["state"]
    assert (type(buffer), type(view), buffer, view.tobytes()) == (bytearray, np.ndarray, b"abc", b"abc")
    raw[:] = b"xyz"
    state = [raw, np.frombuffer(raw, np.uint8)]
    resume(tmp_path, state=state)
    assert state[0] is raw and raw == b"abc" and np.shares_memory(state[1], raw)


def test_containers_are_refilled_and_may_grow(tmp_path):
    save(tmp_path, state={"same": np.ones(3), "grown": np.ones(9), "history": [{"a": 1}], "episode": Episode(2.0)})
    state = {"same": np.zeros(3), "grown": np.zeros(2), "history": [], "episode": Episode(0.0), "extra": 1}
    same, history, episode = state["same"], state["history"], state["episode"]
    resume(tmp_path, state=state)
    assert state["same"] is same and state["history"] is history and state["episode"] is episode
    assert (same.tolist(), len(state["grown"]), history, episode.reward) == ([1, 1, 1], 9, [{"a": 1}], 2.0)
    assert "extra" not in state


def test_names_that_share_memory_now_get_their_own_saved_values(tmp_path):
    save(tmp_path, state={"u": np.ones(3), "w": np.full(3, 2.0), "lists": [[1], [2]]}, z=np.full(3, 3.0))
    shared = np.zeros(3)
    state = {"u": shared, "w": shared, "lists": [[]] * 2}
    resume(tmp_path, state=state, z=shared)
    assert (state["u"][0], state["w"][0], shared[0], state["lists"]) == (1, 2, 3, [[1], [2]])


def test_a_parameter_outranks_a_container_that_aliases_it(tmp_path):
    model = torch.nn.Linear(2, 2)
    save(tmp_path, model=model, best={"weight": torch.zeros(2, 2)})
    fresh = torch.nn.Linear(2, 2)
    best = {"weight": fresh.weight.data}
    resume(tmp_path, model=fresh, best=best)
    assert torch.equal(fresh.weight, model.weight) and not best["weight"].any()


def test_ties_and_views_survive(tmp_path):
    grid = np.arange(6.0)
    save(tmp_path, state={"grid": grid, "inner": grid[1:-1], "again": grid})
    live = np.zeros(6)
    state = {"grid": live, "inner": live[1:-1], "again": np.zeros(6)}
    resume(tmp_path, state=state)
    assert live.tolist() == grid.tolist() and state["inner"].base is live and state["again"] is live


def test_a_view_of_the_wrong_array_is_an_error_and_stops_saving(tmp_path):
    u, w = np.ones(6), np.full(6, 2.0)
    save(tmp_path, state={"u": w, "w": u, "view": u[1:-1]})
    ckpt = relume.Checkpointer(tmp_path)
    ckpt.track(state={"u": u, "w": w, "view": u[1:-1]})
    with pytest.raises(relume.MismatchError, match="shared with another"):
        ckpt.resume()
    with pytest.raises(relume.SaveError, match="part-way"):
        ckpt.save(2)


def test_a_mismatch_lists_every_difference_and_changes_nothing(tmp_path):
    save(tmp_path, a=np.ones(3), b=np.ones(3), c=np.ones(3), gone={}, stats={"n": 1})
    a, b, c, stats = np.zeros(3), np.zeros(4), np.zeros(3, "f4"), {"n": 0}
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(a=a, b=b, c=c, new=[], stats=stats)
        state = random.getstate()
        with pytest.raises(relume.MismatchError) as error:
            ckpt.resume()
        for text in ("b is float64[4]", "c is float32[3]", "new is not in", "gone is in the checkpoint"):
            assert text in str(error.value)
        assert not a.any() and stats == {"n": 0} and random.getstate() == state
        assert ckpt.resume(skip=["b", "c", "new", "gone"]) == 1
    assert a.all() and not b.any() and stats == {"n": 1}


def test_an_object_that_clears_what_it_is_handed_is_caught(tmp_path):
    class Buffer:
        def __init__(self, value):
            self.data = np.full(4, value)

        def state_dict(self):
            return {"data": self.data}

        def load_state_dict(self, state):
            self.data[:] = 0
            self.data += state["data"]

    save(tmp_path, buffer=Buffer(7))
    with pytest.raises(relume.MismatchError, match="buffer/data"):
        resume(tmp_path, buffer=Buffer(0))


def test_generators_go_on_with_no_unpickling(tmp_path, monkeypatch):
    def build(seed):
        bits = [np.random.Philox(seed), np.random.SFC64(seed), np.random.MT19937(seed)]
        return [
            random.Random(seed),
            np.random.RandomState(seed),
            torch.Generator().manual_seed(seed),
            np.random.default_rng(seed),
            *map(np.random.Generator, bits),
        ]

    def draw(own):
        drawn = [own[0].gauss(0, 1), own[1].randn(), torch.rand(1, generator=own[2]).item()]
        drawn += [(each.integers(9, dtype="u4"), each.random()) for each in own[3:]]
        drawn += [each.spawn(1)[0].random() for each in own[3:] if hasattr(each, "spawn")]  # from NumPy 1.25
        return [*drawn, random.gauss(0, 1), np.random.randn(), torch.randn(1).item()]

    own = build(1)
    draw(own)
    save(tmp_path, own=own)
    expected = draw(own)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    for live in (build(2), []):
        resume(tmp_path, own=live)
        assert draw(live) == expected
    state = random.getstate()
    relume.open(tmp_path).load_into(own=build(3))
    assert random.getstate() == state


@pytest.mark.parametrize(
    "value, cause",
    [
        ((each for each in ()), "generator"),
        (lambda: functools.wraps(len)(lambda: 1), "which the run has made"),
        (np.zeros(1, [("name", object)]), "Python objects"),
        (torch.empty(2, device="meta"), "meta"),
        (relume.Shard(None, offset=[0], shape=[4]), "not allocated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_value_fails_the_save_by_its_path(tmp_path, value, cause):
    state = {"deep": [1]}
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(state=state)
        ckpt.save(1)
        state["deep"].append(value() if cause == "which the run has made" else value)
        with pytest.raises(relume.SaveError, match=f"state/deep/.*{cause}"):
            ckpt.save(2)
    assert [each.step for each in relume.checkpoints(tmp_path)] == [1]


@pytest.mark.parametrize("value", [3, 0.5, "text", None, np.float32(1), (1, np.zeros(1)), b"x"])
def test_a_bare_value_is_refused(tmp_path, value):
    with pytest.raises(relume.CheckpointError, match="Keep it in a dict"):
        relume.Checkpointer(tmp_path).track(value=value)


def test_track_after_resume_is_refused(tmp_path):
    ckpt = relume.Checkpointer(tmp_path)
    ckpt.resume()
    with pytest.raises(relume.CheckpointError, match="after resume"):
        ckpt.track(late={})


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_dropped_array_gets_a_warning_and_a_view_does_not(tmp_path, zeros):
    u, kept, base = zeros(3), zeros(3), zeros(3)
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(u=u, kept=kept, view=base[1:])
        u = u + 1
        with pytest.warns(relume.CheckpointWarning) as caught:
            ckpt.save(1)
    assert ["'u'" in str(each.message) for each in caught] == [True]
