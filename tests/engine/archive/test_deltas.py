"""An archive of deltas, in a folder and on a real S3 server."""

import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
from safetensors.numpy import load_file

import relume
from relume._format import delta
from relume._format.document import FormatError
from relume._storage import open_storage
from tests.support.command import relume_
from tests.support.faults import flip
from tests.support.ranks import run_ranks
from tests.support.runs import steps_in
from tests.support.sizes import scaled
from tests.support.tables import TABLE_BYTES, archive_table, table_at


def stored(archive):
    return open_storage(archive).list("data", bool)


def deltas_in(archive):
    return sorted(Path(archive, name) for name in stored(archive) if ".delta-" in name)


def assert_whole(archive, steps):
    assert steps_in(archive) == steps
    for each in relume.checkpoints(archive):
        assert np.array_equal(each["table"], table_at(each.step))


def test_a_table_costs_an_eighth_and_the_archive_stays_small(tmp_path, archive):
    sent, held = [], []

    def archived(event):
        sent.append(event["bytes"])
        held.append(sum(stored(archive).values()))

    archive_table(tmp_path / "run", archive, range(1, 21), archived)
    assert sent[0] > TABLE_BYTES and sum(sent) < 20 * TABLE_BYTES / 8
    assert held[1] - held[0] == sent[1]
    assert max(held) < 3 * TABLE_BYTES
    assert_whole(archive, [19, 20])
    assert not list((tmp_path / "run").rglob("*delta*"))
    assert steps_in(tmp_path / "run") == [19, 20]
    assert np.array_equal(load_file(max((tmp_path / "run").rglob("*-main.safetensors")))["table"], table_at(20))


def test_chains_end_and_rotation_then_frees_them(tmp_path):
    archive, held = tmp_path / "archive", []
    archive_table(tmp_path / "run", archive, range(1, 56), lambda event: held.append(len(deltas_in(archive))), keep=1)
    assert 10 < max(held) <= 24 and held.count(0) >= 3
    assert_whole(archive, [55])


def test_state_that_changes_everywhere_is_sent_whole_and_once(tmp_path):
    weights, sent = np.zeros(100_000, np.float32), []
    with relume.Checkpointer(
        tmp_path / "run", archive=tmp_path / "archive", archive_deltas=True, on_event=sent.append
    ) as ckpt:
        ckpt.track(weights=weights)
        for step in (1, 2, 3):
            weights[:] = np.random.default_rng(step).normal(size=len(weights))
            ckpt.save(step, tag=f"t{step}")
    sizes = [each["bytes"] for each in sent if each["event"] == "archive"]
    assert sizes == [each["bytes"] for each in sent if each["event"] == "save"] and len(sizes) == 3
    assert not deltas_in(tmp_path / "archive")


@pytest.mark.parametrize("block_bytes", [4096, 4 << 20])
def test_files_grow_and_shrink(tmp_path, block_bytes):
    state = {"table": table_at(0), "text": ""}
    with (
        scaled(block_bytes=block_bytes),
        relume.Checkpointer(
            tmp_path / "run", archive=tmp_path / "archive", archive_deltas=True, keep=None, archive_keep=None
        ) as ckpt,
    ):
        ckpt.track(state=state)
        lengths = [1, 30, 9000, 9010, 5, 700, 0]
        for step, length in enumerate(lengths):
            state["text"] = "x" * length
            ckpt.save(step, tag=f"t{step}")
        ckpt.close()
        assert len(deltas_in(tmp_path / "archive")) == 6
        assert [len(each["state"]["text"]) for each in relume.checkpoints(tmp_path / "archive")] == lengths


def test_all_disks_are_lost_and_other_ranks_go_on_with_a_whole_copy(tmp_path, archive):
    run_ranks(3, lambda group: archive_table(tmp_path / "run/{node}", archive, [1, 2, 3, 4], group=group))
    assert len(deltas_in(archive)) == 9
    shutil.rmtree(tmp_path / "run")
    sent = []

    def go_on(group):
        record = (lambda event: sent.append(event["bytes"])) if group.rank == 0 else None
        return archive_table(tmp_path / "run/{node}", archive, [5, 6], record, group=group)

    assert run_ranks(2, go_on) == [4, 4]
    assert sent[0] > TABLE_BYTES > 10 * sent[1]
    assert_whole(archive, [5, 6])
    assert len(deltas_in(archive)) == 2


@pytest.mark.parametrize("harm", [flip, Path.unlink])
@pytest.mark.parametrize("link", [0, 1], ids=["the whole file", "a delta"])
def test_a_damaged_link_is_found_and_the_next_copy_is_sound(tmp_path, harm, link):
    archive = tmp_path / "archive"

    def damage(event):
        if event["step"] == 3:
            harm(sorted(archive.rglob("*-main.safetensors*"))[link])
            with pytest.raises(relume.CheckpointError):
                relume.open(archive, step=3)["table"]
            relume_("verify", archive, code=3)
        elif event["step"] > 3:
            assert np.array_equal(relume.open(archive)["table"], table_at(event["step"]))

    archive_table(tmp_path / "run", archive, range(1, 7), damage)
    assert_whole(archive, [5, 6])
    relume_("verify", archive)


def test_milestones_on_a_damaged_chain_are_sent_again(tmp_path):
    def damage(event):
        if event["step"] == 5:
            flip(min((tmp_path / "archive").rglob("*-main.safetensors")))

    with scaled(recheck_bytes=0), pytest.warns(relume.CheckpointWarning, match="is damaged or gone"):
        archive_table(tmp_path / "run", tmp_path / "archive", range(1, 8), damage, keep_every=2)
    assert_whole(tmp_path / "archive", [2, 4, 6, 7])


def test_arrays_that_come_or_grow_do_not_shift_the_others(tmp_path):
    state, events = {"losses": np.zeros(1), "table": table_at(0), "seen": []}, []
    options = {"archive": tmp_path / "archive", "archive_deltas": True, "on_event": events.append}
    with relume.Checkpointer(tmp_path / "run", **options) as ckpt:
        ckpt.track(state=state)
        for step in range(1, 7):
            state["losses"], state["table"][:] = np.append(state["losses"], step), table_at(step)
            state["seen"] += [np.ones(1) for _ in range(50)]
            ckpt.save(step, tag=f"t{step}")
    sent = [each["bytes"] for each in events if each["event"] == "archive"]
    assert len(sent) == 6 and max(sent[2:]) < TABLE_BYTES / 4
    assert np.array_equal(relume.open(tmp_path / "archive")["state"]["losses"], range(7))


def test_the_commands_work_on_it(tmp_path, archive):
    archive_table(tmp_path / "run", archive, range(1, 7), keep=None, archive_keep=None)
    assert [each["step"] for each in relume_("ls", archive, "--json").json["checkpoints"]] == [*range(1, 7)]
    relume_("verify", archive)
    relume_("export", archive, "-o", tmp_path / "out.safetensors", "--step", 4)
    assert np.array_equal(load_file(tmp_path / "out.safetensors")["table"], table_at(4))
    relume_("prune", archive, "--keep", 2)
    assert_whole(archive, [5, 6])

    newest = max((tmp_path / "run").rglob("*-main.safetensors"))
    flip(newest)
    relume_("repair", tmp_path / "run", "--archive", archive)
    assert np.array_equal(load_file(newest)["table"], table_at(6))


@pytest.mark.parametrize("seed", range(40))
def test_a_frame_gives_the_block_back_and_a_damaged_one_raises_or_differs(seed):
    random, generator = Random(seed), np.random.default_rng(seed)
    old = generator.integers(0, 256, random.choice([0, 7, 4096, 10_001]), np.uint8)
    new = delta.fitted(old, size := max(len(old) + random.choice([0, 0, -3, 5]), 1))[:size]
    for _ in range(random.choice([0, 1, 30])):
        new[(at := random.randrange(size)) : at + random.choice([1, 64])] += 1
    frame = delta.frame(new, old)
    if len(frame) == len(new):
        assert np.array_equal(frame, new)
        return
    block = delta.fitted(old, size)
    if len(frame):
        with pytest.raises(FormatError):
            delta.apply(frame[:-1], block.copy())
        delta.apply(frame, block)
    assert np.array_equal(block[:size], new)
