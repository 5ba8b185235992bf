"""Every loss that a scheme should survive, and every one that it should not."""

import itertools
import os
import random
import shutil
import threading
import warnings
from collections import Counter

import numpy as np
import pytest

import relume
from relume._engine.run import housekeeping
from relume._redundancy.schemes import group_slots, parse_scheme, strongest_within
from tests.support.faults import contents, flip, newest_files
from tests.support.ranks import outcomes, run_ranks

SIZES = [1001, 0, 77_777, 3, 4096, 12_345, 1, 50_000]

THEORY = {
    "partner:2": lambda lost: not any({first, first + 1} <= lost for first in range(0, 8, 2)),
    "xor:4": lambda lost: max(Counter(node // 4 for node in lost).values(), default=0) <= 1,
    "partner:2+xor:4": lambda lost: sum({first, first + 1} <= lost for first in range(0, 8, 2)) <= 1,
    "rs:5+3": lambda lost: len(lost) <= 3,
}


def payload(rank, step, sizes):
    return np.random.default_rng([rank, step]).integers(0, 256, sizes[rank % len(sizes)], "u1")


def job(folder, scheme, nodes, saves=(), sizes=SIZES, **options):
    """Each rank resumes, checks its bytes, and saves. Returns the step resumed, or the error, by rank."""

    def body(group):
        data = np.zeros(sizes[group.rank % len(sizes)], "u1")
        with relume.Checkpointer(
            folder / "{node}", group=group, node=str(nodes[group.rank]), redundancy=scheme, **options
        ) as ckpt:
            ckpt.track(data=data)
            resumed = ckpt.resume()
            assert not resumed or np.array_equal(data, payload(group.rank, resumed, sizes))
            for step in saves:
                data[:] = payload(group.rank, step, sizes)
                ckpt.save(step, metrics={"loss": step})
        return resumed

    return outcomes(len(nodes), body)


def is_refusal(results):
    return all(isinstance(each, relume.UnrecoverableError) and "rank0" in str(each) for each in results)


@pytest.mark.slow
@pytest.mark.parametrize("count", [24, pytest.param(256, marks=pytest.mark.soak)])
@pytest.mark.parametrize("scheme", THEORY)
def test_losses_of_8_nodes_end_as_theory_says(tmp_path, scheme, count, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # nothing here cuts the power
    # Nearly equal, so that every file is in every stripe. The loss of a short file can cost less than theory says.
    sizes = [20_001 + 14 * rank for rank in range(8)]
    assert job(tmp_path / "saved", scheme, range(8), [1], sizes) == [0] * 8
    survived = Counter()
    # Most patterns lose half the nodes or more, so a sample takes as many small losses as large ones.
    patterns = sorted(random.Random(scheme).sample(range(256), 256), key=int.bit_count)
    for pattern in patterns if count == 256 else [*patterns[:37:4], *patterns[37::18], 255]:
        lost = {node for node in range(8) if pattern >> node & 1}
        run = tmp_path / str(pattern)
        for node in set(range(8)) - lost:
            shutil.copytree(tmp_path / "saved" / str(node), run / str(node))
        before = contents(run)
        results = job(run, scheme, range(8), sizes=sizes)
        if len(lost) == 8:
            assert results == [0] * 8
        elif THEORY[scheme](lost):
            assert results == [1] * 8, lost
            survived[len(lost)] += 1
        else:
            assert is_refusal(results) and contents(run) == before, lost
        shutil.rmtree(run)
    assert 1 < survived.total() < count - 1
    if (scheme, count) == ("partner:2+xor:4", 256):
        assert (survived[3], survived[4]) == (56, 64)


@pytest.mark.parametrize(
    "scheme, cost", [("partner:2", 2), ("xor:4", 4 / 3), ("partner:2+xor:4", 8 / 3), ("rs:5+3", 1.6)]
)
def test_a_scheme_stores_what_it_says(tmp_path, scheme, cost):
    job(tmp_path, scheme, range(8), [1], sizes=[1_000_000])
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert stored / 8_000_000 == pytest.approx(cost, rel=0.04)


@pytest.mark.parametrize("scheme", ["partner:2", "xor:4", "rs:2+2", "auto"])
@pytest.mark.slow
def test_spares_and_shuffles_one_loss_after_another(tmp_path, scheme):
    generator, nodes = random.Random(0), list("abcd")
    job(tmp_path, scheme, nodes, [1, 2, 3], best="min:loss")
    for lost, spare in zip("abcd", "efgh", strict=True):
        shutil.rmtree(tmp_path / lost)
        nodes[nodes.index(lost)] = spare
        generator.shuffle(nodes)
        assert job(tmp_path, scheme, nodes, best="min:loss") == [3] * 4
    shutil.rmtree(tmp_path / "e")
    for step in (1, 2, 3):
        saved = relume.open(tmp_path / "{node}", step=step, reduce={"data": list})["data"]
        assert all(np.array_equal(each, payload(rank, step, SIZES)) for rank, each in enumerate(saved))


@pytest.mark.parametrize("scheme, rewritten", [("partner:2", 1), ("xor:4", 0), ("partner:2+xor:4", 3)])
def test_a_rebuild_writes_little_beyond_what_was_lost(tmp_path, scheme, rewritten):
    def stored():
        files = [each for each in tmp_path.glob("*/data/*/*") if each.suffix != ".json"]
        return {each: (each.stat().st_mtime_ns, each.read_bytes()) for each in files}

    job(tmp_path, scheme, range(8), [1], sizes=[20_000])
    before = stored()
    shutil.rmtree(tmp_path / "2")
    assert job(tmp_path, scheme, range(8), sizes=[20_000]) == [1] * 8
    after = stored()
    assert {each: data for each, (_, data) in after.items()} == {each: data for each, (_, data) in before.items()}
    assert sum(after[each] != before[each] for each in after if tmp_path / "2" not in each.parents) == rewritten


@pytest.mark.parametrize("nodes", ["aabbccdd", "abcdabcd", "aaaabcd", "abcde", "aabbbcd"])
@pytest.mark.parametrize("scheme", ["partner:2", "xor:3", "rs:2+2"])
@pytest.mark.slow
def test_any_ranks_a_node_survive_what_the_scheme_does(tmp_path, scheme, nodes):
    job(tmp_path / "saved", scheme, nodes, [1])
    for lost in itertools.combinations(sorted(set(nodes)), parse_scheme(scheme).survives):
        run = tmp_path / "".join(lost)
        shutil.copytree(tmp_path / "saved", run, ignore=lambda folder, names: set(names) & set(lost))  # noqa: B023
        assert len(relume.open(run / "{node}", reduce={"data": list})["data"]) == len(nodes)


def test_placement_keeps_nodes_apart_and_covers_everyone():
    generator = random.Random(0)
    for _ in range(300):
        nodes = tuple(str(generator.randrange(9)) for _ in range(generator.randint(2, 40)))
        width = generator.randint(1, len(set(nodes)))
        groups = group_slots(nodes, width)
        assert all(len({nodes[each.slot] for each in group}) == len(group) == width for group in groups)
        assert sorted(each.slot for group in groups for each in group if each.has_files) == list(range(len(nodes)))
        assert len(groups) == max(-(-len(nodes) // width), *Counter(nodes).values())


@pytest.mark.parametrize(
    "asked, nodes, fitted",
    [("xor:4", 3, "xor:3"), ("xor:4", 2, "partner:2"), ("rs:5+3", 6, "rs:3+3"), ("rs:5+3", 4, "partner:4"),
     ("partner:2+xor:4", 7, "partner:2+xor:3"), ("partner:2+xor:4", 5, "partner:4"), ("partner:3", 1, "none")],
)  # fmt: skip
def test_the_strongest_scheme_that_fits(asked, nodes, fitted):
    assert str(strongest_within(parse_scheme(asked), nodes)) == fitted


def test_too_few_nodes_is_an_error_at_first_and_a_warning_later(tmp_path):
    assert all("needs 4 nodes" in str(error) for error in job(tmp_path, "xor:4", "aabc"))
    job(tmp_path, "xor:4", "abcd", [1])
    with pytest.warns(relume.CheckpointWarning, match="using xor:3"):
        assert job(tmp_path, "xor:4", "abcc") == [1] * 4
    shutil.rmtree(tmp_path / "c")
    with pytest.warns(relume.CheckpointWarning, match="using partner:2"):
        assert job(tmp_path, "xor:4", "aabb") == [1] * 4


@pytest.mark.parametrize("scheme", ["partner:2", "xor:4", "rs:2+2"])
@pytest.mark.slow
def test_a_damaged_block_is_an_erasure_of_that_block_alone(tmp_path, scheme):
    sizes = [26_000_001, 25_000_000, 27_000_003, 26_000_000]
    job(tmp_path, scheme, range(4), [1], sizes)
    files = [newest_files(tmp_path / str(node), "*large0.safetensors")[0] for node in range(4)]
    sound = [path.read_bytes() for path in files]
    for node, path in enumerate(files):
        flip(path, 2_000_000 + node * 7_000_000)
    assert job(tmp_path, scheme, range(4), sizes=sizes) == [1] * 4
    assert [path.read_bytes() for path in files] == sound


def test_every_loss_of_one_or_two_files(tmp_path):
    job(tmp_path / "saved", "xor:3", range(3), [1])
    files = sorted(path.relative_to(tmp_path / "saved") for path in (tmp_path / "saved").glob("*/data/*/[rp]*"))
    assert len(files) == 6
    for number, lost in enumerate([*itertools.combinations(files, 1), *itertools.combinations(files, 2)]):
        run = shutil.copytree(tmp_path / "saved", tmp_path / str(number))
        for name in lost:
            (run / name).unlink()
        before = contents(run)
        results = job(run, "xor:3", range(3))
        if len({name.parts[0] for name in lost}) == 1 or all(name.suffix == ".bin" for name in lost):
            assert results == [1] * 3, lost
        else:
            assert results == [1] * 3 or (is_refusal(results) and contents(run) == before), lost


@pytest.mark.parametrize("scheme, spare", [("partner:2", "*.copy1"), ("xor:4", "*.bin")])
def test_damaged_redundancy_is_noticed_and_the_archive_is_used(tmp_path, scheme, spare):
    run, archive, sizes = tmp_path / "run", tmp_path / "archive", [50_000]
    job(run, scheme, range(4), [1], sizes, archive=archive)
    shutil.rmtree(run / "0")
    flip(newest_files(run / "1", spare)[0], 9000)
    assert is_refusal(job(run, scheme, range(4), sizes=sizes))
    assert job(run, scheme, range(4), sizes=sizes, archive=archive) == [1] * 4


def test_a_node_that_returns_from_an_abandoned_attempt_does_not_win(tmp_path):
    job(tmp_path, "partner:2", "ab", [1, 2, 3])
    shutil.move(tmp_path / "b", tmp_path.parent / f"{tmp_path.name}-away")
    assert job(tmp_path, "partner:2", "ac", [1]) == [3, 3]
    shutil.move(tmp_path.parent / f"{tmp_path.name}-away", tmp_path / "b")
    with warnings.catch_warnings(record=True) as caught:
        assert job(tmp_path, "partner:2", "bc") == [1, 1]
    assert not caught and [each.step for each in relume.checkpoints(tmp_path / "b")] == [3, 1]


@pytest.mark.soak
def test_a_shard_over_2_gib_through_save_parity_rebuild_and_reshard(tmp_path):
    total = (1 << 28) + 12_345 + 2000

    def body(group, cuts, is_saving):
        low, high = cuts[group.rank : group.rank + 2]
        local = np.arange(low, high) if is_saving else np.zeros(high - low, int)
        with relume.Checkpointer(
            tmp_path / "{node}", group=group, node=str(group.rank + (not is_saving)), background=False
        ) as ckpt:
            ckpt.track(x=relume.Shard(local, offset=[low], shape=[total]))
            ckpt.save(1) if is_saving else ckpt.resume(required=True)
        for start in range(0, high - low, 1 << 24):
            part = local[start : start + (1 << 24)]
            assert np.array_equal(part, np.arange(low + start, low + start + len(part)))

    run_ranks(3, lambda group: body(group, [0, total - 2000, total - 1000, total], True), timeout_s=600)
    shutil.rmtree(tmp_path / "0")
    run_ranks(2, lambda group: body(group, [0, 777, total], False), timeout_s=600)


def test_a_resume_goes_on_before_redundancy_is_renewed_and_the_next_save_waits_for_that(tmp_path, monkeypatch):
    assert job(tmp_path, "xor:3", [0, 1, 2], [1, 2]) == [0, 0, 0]
    shutil.rmtree(tmp_path / "1")
    all_have_resumed, events, real = threading.Barrier(6), [], housekeeping.rebuild

    def held(run_reader, record, *rest):
        if record.step == 2:
            all_have_resumed.wait(60)
        return real(run_reader, record, *rest)

    def body(group):
        data, options = np.zeros(SIZES[group.rank], "u1"), {"node": str(group.rank), "on_event": events.append}
        with relume.Checkpointer(tmp_path / "{node}", group=group, redundancy="xor:3", **options) as ckpt:
            ckpt.track(data=data)
            assert ckpt.resume() == 2 and np.array_equal(data, payload(group.rank, 2, SIZES))
            data[:] = payload(group.rank, 3, SIZES)
            all_have_resumed.wait(60)
            ckpt.save(3)

    with monkeypatch.context() as patch:
        patch.setattr(housekeeping, "rebuild", held)
        run_ranks(3, body)
    told = [(each["event"], each["step"]) for each in events]
    assert told == [("restore", 2), ("repair", 2), ("repair", 1), ("save", 3)] and events[1]["stall_s"] == 0
    shutil.rmtree(tmp_path / "0")
    assert np.array_equal(
        relume.open(tmp_path / "{node}", step=2, reduce={"data": "first"})["data"], payload(0, 2, SIZES)
    )
