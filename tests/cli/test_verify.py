"""verify and repair."""

import errno
import itertools
import json
import shlex
import shutil
import sys

import numpy as np
import pytest

import relume
from relume._engine.catalog.scan import read_document
from relume._engine.repair import verify as verifying
from tests.support import processes
from tests.support.command import contents, field, flip, make_run, newest, relume_, resumed_step, save_alone


def verify(*arguments, code):
    return relume_("verify", *arguments, "--json", code=code).json


def states(report):
    return {row["step"]: row["state"] for row in report["checkpoints"]}


def shard(root, rank):
    return newest(root, f"rank0000{rank}-main.safetensors")


def flip_a_byte(root):
    flip(shard(root, 1))


def flip_the_index(root):
    flip(shard(root, 1), -1)


def truncate(root):
    shard(root, 1).write_bytes(shard(root, 1).read_bytes()[:-100])


def lengthen(root):
    shard(root, 1).write_bytes(shard(root, 1).read_bytes() + b"\0")


def remove(root):
    shard(root, 1).unlink()


def swap_equal_shards(root):
    first, second = shard(root, 1), shard(root, 2)
    assert first.stat().st_size == second.stat().st_size
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


HARMS = [flip_a_byte, flip_the_index, truncate, lengthen, remove, swap_equal_shards]


@pytest.mark.parametrize("harm", [each for each in HARMS if each is not lengthen])
def test_damage_with_no_redundancy_is_lost_data(tmp_path, harm):
    run = make_run(tmp_path, redundancy="none")
    harm(tmp_path)
    before = contents(tmp_path)
    report = verify(run, code=3)
    assert states(report) == {1: "sound", 2: "lost"}
    assert any("rank00001-main" in fault["file"] for fault in report["checkpoints"][1]["faults"])
    assert "Step 1 can be restored" in relume_("repair", run, code=3).out
    assert contents(tmp_path).keys() == before.keys()
    assert all(data == before[name] for name, data in contents(tmp_path).items() if not name.endswith(".lock"))


@pytest.mark.parametrize("redundancy", ["partner:2", "rs:2+2"])
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.slow
def test_the_printed_command_mends_damage(tmp_path, harm, redundancy):
    root = tmp_path / "a run"
    run = make_run(root, redundancy=redundancy)
    originals = {rank: shard(root, rank).read_bytes() for rank in range(4)}
    harm(root)
    before = contents(root)
    line = relume_("verify", run, code=1).out.splitlines()[-1]
    assert contents(root) == before
    assert "Repaired step 2" in relume_(*shlex.split(line.partition("To mend it: relume ")[2])).out
    assert {rank: shard(root, rank).read_bytes() for rank in range(4)} == originals
    assert states(verify(run, code=0)) == {1: "sound", 2: "sound"}


@pytest.mark.parametrize(
    ("redundancy", "pattern"),
    [
        ("xor:4", "parity-*.bin"),
        ("partner:2", "*.copy1"),
        ("xor:4", "guard-*.json"),
        ("xor:4", "commits/*.json"),
    ],
)
@pytest.mark.parametrize("harm", [flip, lambda path: path.unlink()])
@pytest.mark.slow
def test_damage_that_a_restore_would_not_notice(tmp_path, redundancy, pattern, harm):
    run = make_run(tmp_path, redundancy=redundancy)
    path = newest(tmp_path / "n2", pattern)
    harm(path)
    report = verify(run, code=1)
    assert [fault["file"] for fault in report["checkpoints"][1]["faults"]] == [str(path.relative_to(tmp_path / "n2"))]
    relume_("repair", run)
    report = verify(run, code=0)
    assert ([row["spare_nodes"] for row in report["checkpoints"]], report["leftovers"]) == ([1, 1], [])
    shutil.rmtree(tmp_path / "n3")
    assert np.array_equal(relume.open(run)["field"], field(2))


def test_damaged_notes_and_guards_are_written_anew(tmp_path):
    run = make_run(tmp_path, steps=[1])
    flip(newest(tmp_path / "n1", "notes/*.json"))
    for guard in tmp_path.rglob("guard-*.json"):
        flip(guard)
    report = verify(run, code=1)
    assert (len(report["faults"]), report["checkpoints"][0]["spare_nodes"]) == (1, 0)
    relume_("repair", run)
    assert verify(run, code=0)["checkpoints"][0]["spare_nodes"] == 1


@pytest.mark.parametrize(
    ("redundancy", "nodes", "spare"),
    [("none", 3, 0), ("partner:2", 4, 1), ("xor:4", 4, 1), ("rs:2+2", 4, 2), ("partner:2+xor:3", 6, 3)],
)
@pytest.mark.slow
def test_spare_nodes_are_what_trying_every_loss_gives(tmp_path, redundancy, nodes, spare):
    make_run(tmp_path, nodes, steps=[1], redundancy=redundancy)
    folders = sorted(tmp_path.iterdir())

    def survives(left):
        return relume_("diff", *left, "vs", *folders, code=None).code == 0

    for seen, expected in ((folders, spare), (folders[1:], spare - 1))[: spare + 1]:
        assert verify(*seen, code=None)["checkpoints"][0]["spare_nodes"] == expected
        assert all(map(survives, itertools.combinations(seen, len(seen) - expected)))
        assert not all(map(survives, itertools.combinations(seen, len(seen) - expected - 1)))


def test_a_lost_node_is_replaced_and_a_second_loss_survived(tmp_path):
    run = make_run(tmp_path)
    shutil.rmtree(tmp_path / "n1")
    assert [row["spare_nodes"] for row in verify(run, code=1)["checkpoints"]] == [0, 0]
    assert "its redundancy is xor:3" in relume_("repair", run).out
    assert "needs 4 nodes" in relume_("repair", run, "--redundancy", "xor:4", code=2).err
    (tmp_path / "n4").mkdir()
    report = relume_("repair", run, "--redundancy", "xor:4", "--json").json
    assert [(row["redundancy"], row["spare_nodes"]) for row in report["checkpoints"]] == [("xor:4", 1)] * 2
    assert relume_("repair", run, "--json").json["repaired"] == []
    shutil.rmtree(tmp_path / "n0")
    assert resumed_step(run, [2, 3, 4]) == 2


def test_the_last_node_of_two_is_left_sound(tmp_path):
    run = make_run(tmp_path, 2)
    shutil.rmtree(tmp_path / "n0")
    assert "survives no lost disk" in relume_("repair", run).out
    (tmp_path / "n2").mkdir()
    verify(run, code=1)
    assert [row["spare_nodes"] for row in relume_("repair", run, "--json").json["checkpoints"]] == [1, 1]


def test_a_pattern_leaves_other_folders_alone(tmp_path):
    run = make_run(tmp_path)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "out.txt").write_text("mine")
    shutil.rmtree(tmp_path / "n1")
    relume_("repair", run, tmp_path / "mistyped")
    assert contents(tmp_path / "logs") == {"out.txt": b"mine"}
    assert not (tmp_path / "mistyped").exists()


def test_leftovers_are_not_damage(tmp_path):
    run = make_run(tmp_path)
    stray = tmp_path / "n0/data/000001-0000000099-0123456789abcdef/rank00000-main.safetensors"
    stray.parent.mkdir()
    stray.write_bytes(b"half")
    (tmp_path / "n0/data/mine.txt").write_text("not Relume's")
    assert [(each["file"].rpartition("/")[2], each["size_bytes"]) for each in verify(run, code=0)["leftovers"]] == [
        (stray.name, 4)
    ]
    assert "Harmless: 1 file" in relume_("verify", run).out


def test_a_record_lost_everywhere_is_lost_data(tmp_path):
    run = make_run(tmp_path)
    for node in tmp_path.iterdir():
        flip(newest(node, "commits/*.json"))
    report = verify(run, code=3)
    assert states(report) == {1: "sound"}
    assert "fails its checksum" in report["unreadable"][0]["reason"]
    verify(run, "--step", 1, code=0)


def test_damage_in_a_bad_checkpoint_counts_only_when_asked_about(tmp_path):
    run = make_run(tmp_path, redundancy="none")
    relume_("mark-bad", run)
    flip_a_byte(tmp_path)
    verify(run, code=0)
    verify(run, "--step", 2, code=3)


def test_repair_takes_off_a_mark_that_is_no_longer_true(tmp_path):
    run = make_run(tmp_path, redundancy="none")
    path = shard(tmp_path, 1)
    flip(path)
    with pytest.warns(relume.CheckpointWarning):
        assert resumed_step(run, [0, 1, 2, 3]) == 1
    flip(path)
    verify(run, code=1)
    relume_("repair", run)
    assert relume_("ls", run, "--json").json["checkpoints"][1]["mark"] == "sound"


@pytest.mark.parametrize("gone", [["n0", "n1"], ["n0", "n1", "n2", "n3"]])
def test_repair_from_the_archive(tmp_path, gone):
    archive = tmp_path / "archive"
    run = make_run(tmp_path / "run", steps=[2], archive=archive)
    for node in gone:
        shutil.rmtree(tmp_path / "run" / node)
        (tmp_path / "run" / node).mkdir()
    before = contents(archive)
    assert "--archive" in verify(run, "--archive", archive, code=1)["commands"][0]
    relume_("repair", run, "--archive", archive)
    assert states(verify(run, code=0)) == {2: "sound"}
    assert contents(archive) == before
    assert resumed_step(run, [0, 1, 2, 3]) == 2


def test_repair_to_another_folder_only_reads_the_run(tmp_path):
    root, copy = tmp_path / "run", tmp_path / "copy"
    run = make_run(root, steps=[1, 2, 3])
    relume_("tag", run, "kept", "--step", 1)
    flip(shard(root, 0))
    shutil.rmtree(root / "n1")
    shard(root, 2).unlink()
    before = contents(root)
    assert "Left behind, since it is lost: step 3" in relume_("repair", run, "--to", copy, code=3).out
    assert contents(root) == before
    assert states(verify(copy, code=0)) == {1: "sound", 2: "sound"}
    assert np.array_equal(relume.open(copy, tag="kept")["field"], field(1))
    assert relume.history(copy) == [{"step": step, "loss": 1 / step} for step in (1, 2, 3)]
    assert relume_("prune", copy, "--json").json["files"] == [] and len(relume.history(copy)) == 3
    assert "holds checkpoints already" in relume_("repair", run, "--to", copy, code=2).err
    assert "part of the run" in relume_("repair", run, "--to", root / "n0", code=2).err


def test_every_block_of_a_large_file_is_read(tmp_path):
    run = save_alone(tmp_path, weights=np.arange(10 << 18, dtype=np.float32))
    largest = max(tmp_path.rglob("*.safetensors"), key=lambda path: path.stat().st_size)
    flip(largest, 9 << 20)
    assert verify(run, code=3)["checkpoints"][0]["faults"][0]["problem"] == "block 2 fails its checksum"


def test_rotation_during_verify_is_not_damage(tmp_path, monkeypatch):
    with relume.Checkpointer(tmp_path, keep=2) as ckpt:
        ckpt.track(stats={})
        for step in (1, 2):
            ckpt.save(step, wait=True)
        inspect = verifying.Verifier._inspect
        monkeypatch.setattr(verifying.Verifier, "_inspect", lambda *args: ckpt.save(3, wait=True) or inspect(*args))
        assert states(verify(tmp_path, code=0)) == {2: "sound"}


@pytest.mark.parametrize("error", [FileNotFoundError(), OSError(errno.EIO, "Input/output error")])
def test_nor_is_it_if_each_note_is_replaced_before_it_can_be_read(tmp_path, monkeypatch, error):
    def read_too_late(storage, name):
        if name.startswith("notes/"):
            raise error
        return read(storage, name)

    def rotate_first(*arguments):
        ckpt.save(3, wait=True)
        monkeypatch.setattr("relume._engine.catalog.scan.read_document", read_too_late)
        return inspect(*arguments)

    with relume.Checkpointer(tmp_path, keep=2) as ckpt:
        ckpt.track(stats={})
        for step in (1, 2):
            ckpt.save(step, wait=True)
        inspect, read = verifying.Verifier._inspect, read_document
        monkeypatch.setattr(verifying.Verifier, "_inspect", rotate_first)
        assert states(verify(tmp_path, code=0)) == {2: "sound"}


def test_a_live_job_keeps_repair_and_prune_out(tmp_path, monkeypatch):
    monkeypatch.setattr("relume._engine.cluster.topology._LOCK_PATIENCE_S", 0.0)
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(stats={})
        ckpt.save(1, wait=True)
        for verb in ("repair", "prune"):
            assert "another live job" in relume_(verb, tmp_path, code=2).err


def under_mpiexec(nodes, *arguments):
    command = [processes.BIN / "mpiexec"]
    for node in nodes:
        command += ["-n", 1, "env", f"RELUME_NODE=n{node}", sys.executable, "-m", "relume", *arguments, ":"]
    code, output = processes.run(command[:-1], check=False)
    return code, json.loads(output)


@pytest.mark.slow
def test_under_mpiexec_each_process_sees_one_folder(tmp_path):
    root = tmp_path / "run"
    run = make_run(root, 3)
    shutil.rmtree(root / "n0")
    nodes = [3, 1, 2]  # a spare in place of the lost node
    code, report = under_mpiexec(nodes, "verify", run, "--json")
    assert (code, states(report)) == (1, {1: "repairable", 2: "repairable"})
    assert not (root / "n3").exists()
    assert under_mpiexec(nodes, "stats", run, "--json")[1]["curves"]["loss"]["points"] == [[1, 1.0], [2, 0.5]]
    code, report = under_mpiexec(nodes, "repair", run, "--json")
    assert (code, report["repaired"], report["checkpoints"][1]["spare_nodes"]) == (0, [1, 2], 1)
    flip(newest(root / "n2", "*.safetensors"))
    assert len(relume.history(root / "n3")) == 2
    shutil.rmtree(root / "n3/journal")
    code, report = under_mpiexec(nodes, "repair", run, "--to", tmp_path / "whole", "--json")
    assert (code, report["state"], len(relume.history(tmp_path / "whole"))) == (0, "sound", 2)
    assert np.array_equal(relume.open(tmp_path / "whole")["field"], field(2))
    relume_("repair", run)
    shutil.rmtree(root / "n1")
    assert resumed_step(run, [2, 3]) == 2


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    run = make_run(tmp_path, 2)
    flip(shard(tmp_path, 1))
    script = 'RELUME_NODE=n$RANK exec "$@"'
    launcher = processes.torchrun(2, "--no-python", "sh", "-c", script, "sh", sys.executable)
    _, output = processes.run([*launcher, "-m", "relume", "repair", run])
    assert output.count("Repaired step 2") == 1
    verify(run, code=0)
