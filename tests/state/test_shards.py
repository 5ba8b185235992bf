"""Shards, and what belongs to a rank, on other numbers of ranks."""

import itertools
import random

import numpy as np
import pytest

import relume
from relume._format.manifest import Piece
from relume._plan import boxes, directory
from tests.support.faults import Faulty, newest_files
from tests.support.ranks import outcomes, run_ranks


def random_split(generator, shape, count):
    """`count` boxes that tile `shape`, some of them empty, in no order."""
    parts = [([0] * len(shape), list(shape))]
    while len(parts) < count:
        offset, size = parts.pop(generator.randrange(len(parts)))
        axis = generator.randrange(len(shape))
        cut = generator.randint(0, size[axis])
        after = [*offset[:axis], offset[axis] + cut, *offset[axis + 1 :]]
        parts += [
            (offset, [*size[:axis], cut, *size[axis + 1 :]]),
            (after, [*size[:axis], size[axis] - cut, *size[axis + 1 :]]),
        ]
    generator.shuffle(parts)
    return parts


def exchange(folder, whole, split, is_saving, **options):
    def body(group):
        offset, size = split[group.rank]
        expected = whole[boxes.slices((offset, size), [0] * whole.ndim)]
        local = expected if is_saving else np.zeros(size, whole.dtype, order="CF"[group.rank % 2])
        with relume.Checkpointer(folder, group=group, node=f"n{group.rank}", **options) as ckpt:
            ckpt.track(state={"x": relume.Shard(local, offset=offset, shape=whole.shape)})
            assert ckpt.resume() == (0 if is_saving else 1)
            if is_saving:
                ckpt.save(1)
        assert local.tobytes() == expected.tobytes()

    run_ranks(len(split), body)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_random_shapes_and_splits(tmp_path, seed):
    generator = random.Random(seed)
    axes = generator.randint(1, 4)
    longest = round((3e6 if seed % 4 == 0 else 200) ** (1 / axes))
    shape = [generator.randint(longest // 2 if seed % 8 else 0, longest) for _ in range(axes)]
    dtype = np.dtype(generator.choice(["u1", "f2", "f8", "c16", "S3"]))
    whole = (
        np.random.default_rng(seed).integers(0, 256, np.prod(shape) * dtype.itemsize, "u1").view(dtype).reshape(shape)
    )
    before, after = generator.randint(1, 5), generator.randint(1, 6)
    folder = tmp_path / ("{node}" if after >= before and seed % 2 else "shared")
    exchange(folder, whole, random_split(generator, shape, before), True, background=seed % 3 > 0, redundancy="none")
    exchange(folder, whole, random_split(generator, shape, after), False)
    assert relume.open(folder)["state"]["x"].tobytes() == whole.tobytes()
    assert relume.open(folder).describe()["state"]["x"]["shape"] == whole.shape


def test_a_rank_reads_only_the_blocks_that_it_needs(tmp_path):
    whole = np.arange(8 << 20, dtype="f8")
    exchange(tmp_path, whole, [([0], [len(whole)])], True)

    def body(group):
        disk, local = Faulty(), np.empty(1 << 20)
        with relume.Checkpointer(disk.folder(tmp_path), group=group) as ckpt:
            ckpt.track(state={"x": relume.Shard(local, offset=[group.rank << 20], shape=whole.shape)})
            ckpt.resume()
        return disk.read_bytes

    assert max(run_ranks(8, body)) < 13 << 20


def test_swapped_shards_of_equal_size_are_caught(tmp_path):
    whole = np.arange(100.0)
    split = [([0], [50]), ([50], [50])]
    exchange(tmp_path, whole, split, True)
    one, other = newest_files(tmp_path)
    first, second = one.read_bytes(), other.read_bytes()
    one.write_bytes(second)
    other.write_bytes(first)
    with pytest.raises(relume.UnrecoverableError, match="checksum"):
        exchange(tmp_path, whole, split, False)


@pytest.mark.parametrize(
    "blocks, words",
    [
        ([(0, 6, 10), (4, 6, 10)], "overlap"),
        ([(0, 4, 10), (5, 5, 10)], "missing"),
        ([(0, 5, 10), (4, 5, 10)], "overlap, and leave"),
        ([(0, 5, 10), (5, 5, 11)], "disagree on its global shape"),
    ],
)
def test_a_bad_tiling_fails_the_save_on_all_ranks(tmp_path, blocks, words):
    def body(group):
        start, length, total = blocks[group.rank]
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track(state={"table": relume.Shard(np.zeros(length), offset=[start], shape=[total])})
            ckpt.save(1)

    for error in outcomes(2, body):
        assert isinstance(error, relume.SaveError) and "state/table" in str(error) and words in str(error)
    assert relume.checkpoints(tmp_path) == []


def test_the_tiling_check_agrees_with_counting():
    generator = random.Random(0)
    for _ in range(2000):
        shape = [generator.randint(1, 4) for _ in range(generator.randint(1, 3))]
        split = random_split(generator, shape, generator.randint(1, 5))
        if generator.random() < 0.6:
            size = split[0][1]
            split[0] = [generator.randint(0, full - length) for full, length in zip(shape, size, strict=True)], size
        counts = np.zeros(shape, int)
        for box in split:
            counts[boxes.slices(box, [0] * len(shape))] += 1
        assert (boxes.tiling_fault(shape, split) is None) == (counts == 1).all()


def test_the_index_finds_what_a_scan_finds():
    generator = random.Random(0)
    for _ in range(50):
        pieces = [Piece("k", 0, *box, 1, "file", 0) for box in random_split(generator, [30, 20], 40)]
        found = directory.Pieces(pieces)
        for box in random_split(generator, [30, 20], 6):
            assert sorted(found.overlapping("k", 0, *box)) == sorted(p for p in pieces if boxes.intersect(p[2:4], box))


def test_a_repeated_save_checks_no_layout_anew(tmp_path, monkeypatch):
    from relume._engine.save import dedup

    calls = []
    monkeypatch.setattr(dedup, "layout_faults", lambda mail: calls.append(1) or directory.layout_faults(mail))
    state = {"x": relume.Shard(np.zeros(4), offset=[0], shape=[4])}
    with relume.Checkpointer(tmp_path, background=False) as ckpt:
        ckpt.track(state=state)
        for step in range(3):
            ckpt.save(step)
        assert len(calls) == 1
        state["x"] = relume.Shard(np.zeros(3), offset=[0], shape=[4])
        with pytest.raises(relume.SaveError, match="missing"):
            ckpt.save(3)


def session(folder, size, build, save=False, **resume):
    def body(group):
        state = build(group.rank)
        with relume.Checkpointer(folder, group=group) as ckpt:
            ckpt.track(state=state)
            ckpt.resume(**resume)
            if save:
                ckpt.save(1)
        return state

    return run_ranks(size, body)


def test_equal_values_are_stored_once_and_others_come_back_to_their_rank(tmp_path):
    same = np.random.default_rng(0).random(300_000)
    session(tmp_path / "equal", 3, lambda rank: {"x": same.copy()}, save=True)
    sizes = [path.stat().st_size for path in newest_files(tmp_path / "equal")]
    assert len(sizes) == 3 and max(sizes) < same.nbytes * 0.4
    assert all(np.array_equal(state["x"], same) for state in session(tmp_path / "equal", 5, lambda rank: {}))

    def nearly(rank):
        array = same.copy()
        array[123_456] = rank
        return {"x": array}

    session(tmp_path / "own", 3, nearly, save=True)
    assert [state["x"][123_456] for state in session(tmp_path / "own", 3, lambda rank: {})] == [0, 1, 2]
    with pytest.raises(relume.MismatchError, match=r'reduce=\{"state/x"'):
        session(tmp_path / "own", 2, lambda rank: {})


def test_reducers_settle_what_differs(tmp_path):
    session(tmp_path, 3, lambda rank: {"n": rank, "seen": np.full(2, rank), "log": [0] * rank, "lr": 0.1}, save=True)
    reduce = {"state/n": max, "state.seen": "sum", "*/log": lambda lists: [*itertools.chain(*lists)]}
    for state in session(tmp_path, 2, lambda rank: {"seen": np.zeros(2, int)}, reduce=reduce):
        assert (state["n"], state["seen"].tolist(), state["log"], state["lr"]) == (2, [3, 3], [0, 0, 0], 0.1)
    assert relume.open(tmp_path, reduce={"state": list})["state"]["n"] == [0, 1, 2]
    with pytest.raises(relume.MismatchError, match="state/n differs"):
        relume.open(tmp_path)["state"]


def test_new_ranks_get_fresh_distinct_reproducible_streams(tmp_path):
    def build(rank):
        return {"own": np.random.default_rng(rank), "shared": random.Random(5)}

    session(tmp_path, 2, build, save=True)
    first, second = (
        [(s["own"].random(), s["shared"].random()) for s in session(tmp_path, 4, lambda rank: build(9))] for _ in "ab"
    )
    assert first == second and len({own for own, _ in first}) == 4
    assert [own for own, _ in first[:2]] == [np.random.default_rng(rank).random() for rank in range(2)]
    assert {shared for _, shared in first} == {random.Random(5).random()}


def test_reshard_false_refuses_other_sizes_and_boundaries(tmp_path):
    def rows(cut):
        return lambda rank: {"x": relume.Shard(np.ones([cut, 8 - cut, 0][rank]), offset=[[0, cut, 8][rank]], shape=[8])}

    session(tmp_path, 2, rows(4), save=True)
    session(tmp_path, 2, rows(4), reshard=False)
    for size, cut in ((3, 4), (2, 5)):
        with pytest.raises(relume.MismatchError, match="reshard=False"):
            session(tmp_path, size, rows(cut), reshard=False)


def test_a_shard_with_no_live_block_is_never_loaded_whole(tmp_path):
    session(tmp_path, 2, lambda rank: {"x": relume.Shard(np.full(4, rank), offset=[4 * rank], shape=[8])}, save=True)
    assert [(s["x"].offset, s["x"].local[0]) for s in session(tmp_path, 2, lambda rank: {})] == [((0,), 0), ((4,), 1)]
    with pytest.raises(relume.MismatchError, match="state/x is sharded"):
        session(tmp_path, 3, lambda rank: {})


@pytest.mark.parametrize("counts", [(100, 101), (100, 100)])
def test_a_sum_is_taken_even_if_the_ranks_happen_to_agree(tmp_path, counts):
    def body(group):
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track(stats={"seen": counts[group.rank]})
            ckpt.save(1)

    run_ranks(2, body)
    assert relume.open(tmp_path, reduce={"stats/seen": sum})["stats"]["seen"] == sum(counts)


def test_a_function_gets_whole_lists_whatever_their_lengths(tmp_path):
    session(tmp_path, 2, lambda rank: {"log": [rank, 7]}, save=True)
    assert session(tmp_path, 1, lambda rank: {}, reduce={"state/log": list}) == [{"log": [[0, 7], [1, 7]]}]
