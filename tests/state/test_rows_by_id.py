"""Shards by id and `"split"`, over random partitions with ghosts and empty ranks."""

import dataclasses

import numpy as np
import pytest

import relume
from tests.support.command import relume_
from tests.support.ranks import outcomes, run_ranks
from tests.support.sizes import scaled

RECORD = np.dtype([("position", "<f4", (3,)), ("kind", "u1")])


@pytest.fixture(autouse=True)
def _many_trips():
    with scaled(trip_bytes=300):
        yield


def random_array(chance, rows):
    dtype = np.dtype(chance.choice(["f8", "u1", "c16", ">i2", RECORD]))
    shape = (rows, *[(), (1,), (3,), (2, 4)][chance.integers(4)])
    return np.frombuffer(chance.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


def partition(chance, rows, ranks):
    """Each rank's ids: shuffled, of any integer type, with ghosts, and now and then none."""
    owners = chance.choice(chance.choice(ranks, chance.integers(1, ranks + 1), replace=False), rows)
    ghosts = [chance.integers(0, rows, chance.choice([0, 0, 9])) if rows else [] for _ in range(ranks)]
    parts = [np.concatenate([np.flatnonzero(owners == rank), ghosts[rank]]) for rank in range(ranks)]
    return [chance.permutation(each).astype(chance.choice(["i8", "i4", "u2"])) for each in parts]


def layout(chance, shape, ranks):
    """Each rank's keywords for a Shard, and its index into the whole array."""
    if chance.random() < 0.7:
        return [({"ids": ids}, ids.astype(int)) for ids in partition(chance, shape[0], ranks)]
    axis = chance.integers(len(shape))
    cuts = [0, *sorted(chance.integers(0, shape[axis] + 1, ranks - 1)), shape[axis]]
    offsets = [[at * (each == axis) for each in range(len(shape))] for at in cuts]
    return [({"offset": offsets[at]}, (*[slice(None)] * axis, slice(*cuts[at : at + 2]))) for at in range(ranks)]


def job(folder, size, make, *, saves=False, **resume):
    def body(group):
        state = make(group.rank)
        with relume.Checkpointer(folder, group=group, timeout=20) as ckpt:
            ckpt.track(**state)
            step = ckpt.resume(**resume)
            if saves:
                ckpt.save(step + 1)
        return state

    return body if size is None else run_ranks(int(size), body)


@pytest.mark.parametrize("seed", range(60))
def test_any_partition_loads_on_any_other(tmp_path, seed):
    chance = np.random.default_rng(seed)
    whole = random_array(chance, chance.choice([0, 1, 5, 120]))
    before = layout(chance, whole.shape, chance.integers(1, 5))

    def shards(parts, is_blank):
        def make(rank):
            local = whole[parts[rank][1]].copy(order="F" if seed % 3 == 0 else "C")
            return {
                "cells": relume.Shard(np.zeros_like(local) if is_blank else local, **parts[rank][0], shape=whole.shape)
            }

        return make

    job(tmp_path, len(before), shards(before, False), saves=True)
    assert relume.open(tmp_path)["cells"].tobytes() == whole.tobytes()
    for after in (before, layout(chance, whole.shape, len(before)), layout(chance, whole.shape, chance.integers(1, 6))):
        for state, (_, index) in zip(job(tmp_path, len(after), shards(after, True)), after, strict=True):
            assert state["cells"].local.tobytes() == whole[index].tobytes()


def by_ids(ids, total=6, values=None):
    values = ids if values is None else values
    return lambda rank: {"u": relume.Shard(np.array(values[rank], float), ids=ids[rank], shape=total)}


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (by_ids([[0, 1, 2, 3], [3, 4, 5]], 6, [[0, 1, 2, 3], [-3, 4, 5]]), "id 3 that differ, on rank 0 and rank 1"),
        (by_ids([[0, 1, 2, 2], [3, 4, 5]], 6, [[0, 1, 2, -2], [3, 4, 5]]), "id 2 that differ, on rank 0. Exchange"),
        (by_ids([[0, 1, 2], [2, 3, 5]]), "lacks the row with id 4"),
        (by_ids([[1, 2, 3], [4, 5, 6]]), "has the id 6, and its shape allows only 0 to 5"),
        (by_ids([[0, -1], [2, 3, 4, 5]]), "has the id -1"),
        (by_ids([[0], [1]], 2**50), "the ranks have only 2"),
        (lambda rank: by_ids([[0, 1, 2], [3, 4, 5]], 6 + rank)(rank), "disagree on its global shape"),
        (
            lambda rank: {"u": relume.Shard(np.zeros(3), **[{"offset": 0}, {"ids": [3, 4, 5]}][rank], shape=6)},
            "rank 1 gives ids=, and rank 0 gives offset=",
        ),
    ],
)
def test_a_wrong_partition_fails_the_save_on_all_ranks(tmp_path, make, text):
    for error in outcomes(2, job(tmp_path, None, make, saves=True)):
        assert isinstance(error, relume.SaveError) and text in str(error)
    assert relume.checkpoints(tmp_path) == []


@pytest.mark.parametrize(
    "given", [{}, {"ids": [0, 1], "offset": 0}, {"ids": [0.0, 1.0]}, {"ids": [True, False]}, {"ids": [0]}, {"ids": 2}]
)
def test_wrong_arguments(given):
    with pytest.raises(ValueError, match="Shard: "):
        relume.Shard(np.zeros(2), **given, shape=(2,))


def test_ids_are_written_once_and_a_change_of_them_or_of_a_ghost_is_seen(tmp_path):
    events = []

    def body(group):
        ids = np.append(np.arange(group.rank, 20_000, 2), 1 - group.rank)
        values = {name: ids + 0.0 for name in "uv"}
        with relume.Checkpointer(tmp_path, group=group, on_event=events.append) as ckpt:
            ckpt.track(**{name: relume.Shard(each, ids=ids, shape=20_000) for name, each in values.items()})
            ckpt.save(1)
            ckpt.save(2)
            for each in (ids, *values.values()):
                each[:] = each[::-1].copy()
            ckpt.save(3, wait=True)
            values["v"][0] += group.rank
            with pytest.raises(relume.SaveError, match="v: it has copies of the row with id 0"):
                ckpt.save(4, wait=True)

    with scaled(trip_bytes=1 << 16):
        run_ranks(2, body)
        assert [round(each["bytes"] / 160_000) for each in events[:-1]] == [3, 2, 3]
        assert np.array_equal(relume.open(tmp_path)["v"], np.arange(20_000))


def test_ids_that_are_tracked_too_are_restored_first(tmp_path):
    def make(order):
        def state(rank):
            ids = np.array(order[rank])
            return {"ids": ids, "u": relume.Shard(ids * 10.0, ids=ids, shape=4)}

        return state

    job(tmp_path, 2, make([[3, 0], [1, 2]]), saves=True)
    assert [each["u"].local.tolist() for each in job(tmp_path, 2, make([[0, 1], [2, 3]]))] == [[30, 0], [10, 20]]


class Mesh:
    def __init__(self, ids):
        self.ids = np.array(ids)
        self.u = self.ids * 10.0

    def state_dict(self):
        return {"ids": self.ids, "u": relume.Shard(self.u, ids=self.ids, shape=4)}

    def load_state_dict(self, state):
        self.ids, self.u = state["ids"], state["u"].local


@pytest.mark.parametrize("make", [Mesh, lambda ids: Mesh(ids).state_dict()], ids=["state_dict", "dict"])
@pytest.mark.parametrize(("size", "resume"), [(2, {}), (1, {"reduce": {"mesh/ids": "split"}})])
@pytest.mark.filterwarnings("ignore:.*has been replaced")
def test_rows_are_never_left_under_ids_that_a_restore_replaces(tmp_path, make, size, resume):
    def meshes(order):
        return lambda rank: {"mesh": make(order[rank])}

    job(tmp_path, 2, meshes([[3, 0, 1], [2]]), saves=True)
    job(tmp_path, 2, meshes([[3, 0, 1], [2]]))
    others = meshes([[0, 1], [2, 3]] if size == 2 else [[0, 1, 2, 3]])
    for error in outcomes(size, job(tmp_path, None, others, **resume)):
        assert isinstance(error, relume.MismatchError) and "mesh/ids" in str(error)
        assert "held the ids of the Shard mesh/u" in str(error) or make is not Mesh
    job(tmp_path, size, others, skip=["mesh/ids"])


def test_a_tracked_copy_of_the_ids_that_comes_to_differ_is_a_warning(tmp_path):
    def state(order):
        return lambda _: {"ids": np.array(order), "u": relume.Shard(np.array(order) * 10.0, ids=order, shape=3)}

    job(tmp_path, 1, state([2, 0, 1]), saves=True)
    with pytest.warns(relume.CheckpointWarning, match="ids held the ids of the Shard u"):
        job(tmp_path, 1, state([0, 1, 2]))


def test_grow_and_no_resharding(tmp_path):
    job(tmp_path, 2, by_ids([[5, 0, 2], [1, 4, 3]]), saves=True)
    job(tmp_path, 2, by_ids([[5, 0, 2], [1, 4, 3]]), reshard=False)
    with pytest.raises(relume.MismatchError, match="reshard=False"):
        job(tmp_path, 2, by_ids([[0, 5, 2], [1, 4, 3]]), reshard=False)
    grown = job(tmp_path, 2, by_ids([[7, 0, 1, 5], [6, 2, 3, 4]], 8, [[-1] * 4] * 2), grow=["u"])
    assert [each["u"].local.tolist() for each in grown] == [[-1, 0, 1, 5], [-1, 2, 3, 4]]


def test_the_command_sees_the_whole_array(tmp_path, monkeypatch):
    monkeypatch.setattr("relume._convert.leaves.WINDOW_BYTES", 16)
    job(tmp_path / "a", 2, by_ids([[5, 0, 2, 1], [1, 4, 3]]), saves=True)
    job(tmp_path / "b", 1, lambda rank: {"u": relume.Shard(np.arange(6.0), offset=0, shape=6)}, saves=True)
    relume_("export", tmp_path / "a", "-o", tmp_path / "u.npz")
    assert np.load(tmp_path / "u.npz")["u"].tolist() == [*range(6)]
    assert "2 pieces by id" in relume_("show", tmp_path / "a").out
    relume_("diff", tmp_path / "a", tmp_path / "b", "--only", "u")


@dataclasses.dataclass
class Swarm:
    number: np.ndarray
    record: np.ndarray
    fields: list
    steps: int = 0


def swarm(numbers):
    record = np.zeros(len(numbers), RECORD)
    record["position"] = numbers[:, None]
    return Swarm(numbers, record, [np.stack([numbers, -numbers], 1)])


@pytest.mark.filterwarnings("error::relume.CheckpointWarning")
@pytest.mark.parametrize("seed", range(30))
def test_split_deals_every_row_to_one_rank(tmp_path, seed):
    chance = np.random.default_rng(seed)
    counts = chance.choice([0, 0, 1, 7, 7, 300], chance.integers(1, 5))
    parts = np.split(np.arange(counts.sum()), np.cumsum(counts)[:-1])
    reduce, blank = {"particles": "split"}, lambda rank: {"particles": swarm(np.arange(2))}
    job(tmp_path, len(parts), lambda rank: {"particles": swarm(parts[rank])}, saves=True)
    for size in (len(parts), *chance.integers(1, 7, 2)):
        found = [each["particles"] for each in job(tmp_path, size, blank, reduce=reduce)]
        lengths = [len(each.number) for each in found]
        assert lengths == counts.tolist() if size == len(parts) else max(lengths) - min(lengths) <= 1
        assert np.concatenate([each.number for each in found]).tolist() == [*range(counts.sum())]
        for each in found:
            assert each.record.tobytes() == swarm(each.number).record.tobytes()
            assert np.array_equal(each.fields[0], swarm(each.number).fields[0])
    whole = relume.open(tmp_path, reduce=reduce)["particles"]
    assert whole.number.tolist() == [*range(counts.sum())]


def test_split_with_equal_ranks_blank_ranks_and_counters(tmp_path):
    states = [{"x": np.ones((200, 3)), "born": 5}, {"x": np.ones((200, 3)), "born": 9}]
    states += [{"x": np.empty(0), "born": 0}, {"x": None, "born": 0}]
    job(tmp_path, 4, lambda rank: {"particles": states[rank]}, saves=True)
    blank = lambda rank: {"particles": {"x": None, "born": 0}}  # noqa: E731
    with pytest.raises(relume.MismatchError, match=r"particles/born .*no NumPy array or tensor of rows"):
        job(tmp_path, 3, blank, reduce={"particles": "split"})
    found = job(tmp_path, 3, blank, reduce={"particles": "split", "particles/born": max})
    assert [(each["particles"]["x"].shape, each["particles"]["born"]) for each in found] == [
        ((133, 3), 9),
        ((133, 3), 9),
        ((134, 3), 9),
    ]


def test_split_keeps_aliases_and_says_what_it_cannot_align(tmp_path):
    def state(count):
        mass = np.arange(count + 0.0)
        return {"p": {"mass": mass, "weight": mass, "xyz": np.zeros(3 * count)}, "raw": {"b": bytearray(2000 * count)}}

    job(tmp_path, 2, lambda rank: state(2 + rank), saves=True)
    with pytest.warns(relume.CheckpointWarning, match="p/mass and p/xyz have different numbers of rows"):
        found = job(tmp_path, 3, lambda _: state(0), reduce={"p": "split"}, skip=["raw"])
    assert all(each["p"]["mass"] is each["p"]["weight"] for each in found)
    with pytest.raises(relume.MismatchError, match=r"raw/b .*no NumPy array or tensor"):
        job(tmp_path, 3, lambda _: state(0), reduce={"*": "split"})


def test_a_bare_array_is_split_in_place_or_says_what_to_do(tmp_path):
    job(tmp_path, 2, lambda rank: {"x": np.arange(3.0) + 3 * rank}, saves=True)
    found = job(tmp_path, 3, lambda rank: {"x": np.zeros(2)}, reduce={"x": "split"})
    assert [each["x"].tolist() for each in found] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(relume.MismatchError, match="in a dict"):
        job(tmp_path, 3, lambda rank: {"x": np.zeros(3)}, reduce={"x": "split"})


def test_the_members_of_an_ensemble_stop_together_under_one_checkpointer(tmp_path):
    def body(group):
        member, part = divmod(group.rank, 2)
        field = np.zeros(1)
        with relume.Checkpointer(tmp_path / "run", group=group, stop_file=tmp_path / f"stop{group.rank}") as ckpt:
            ckpt.track(**{f"member{member}": {"u": relume.Shard(field, ids=[1 - part], shape=2)}})
            done = ckpt.resume()
            assert field[0] == done * (group.rank + 1)
            for _ in ckpt.steps(10**6):
                field += group.rank + 1
                group.all_gather("coupling")

    (tmp_path / "stop3").touch()
    first, second = ({each.step for each in outcomes(4, body)} for _ in range(2))
    assert len(first) == len(second) == 1 and min(first) < min(second)
