"""The contract of relume.comb, on 6 ranks."""

import array
import ctypes
import io
import os
import shutil
from contextlib import contextmanager, redirect_stderr

import numpy as np

import relume
from relume.comb import (
    COMB_FAILED,
    COMB_SUCCESS,
    COMB_Checkpoint,
    COMB_Finalize,
    COMB_Init,
    COMB_Protect,
    COMB_Recover,
)
from tests.launch.programs.rank import on_data_write


def _configure(world, folder, *lines, node=None):
    """Each rank has its own copy of the file, as on local disks. Returns it, and the rank's cp_path."""
    node = os.environ["RELUME_NODE"] = node or world.node
    (folder / node).mkdir(exist_ok=True)
    path = folder / f"config{world.rank}.ini"
    path.write_text("\n".join(["xor_group_size = 3", f"cp_path = {folder}/{{node}} ; local", *lines]))
    return path, folder / node


@contextmanager
def _printing(*texts):
    with redirect_stderr(io.StringIO()) as printed:
        yield
    assert all(text in printed.getvalue() for text in texts), printed.getvalue()


def _start(world, config, items=100):
    grid = np.zeros(items + world.rank)
    assert COMB_Init(world.comm, config) == COMB_SUCCESS
    assert COMB_Protect(grid) == COMB_SUCCESS
    return grid


def _write_versions(world, config, first, last):
    grid = _start(world, config)
    assert COMB_Recover() == (COMB_SUCCESS, first - 1)
    assert (grid == (first - 1) * (world.rank + 1)).all()
    for version in range(first, last + 1):
        grid[:] = version * (world.rank + 1)
        assert COMB_Checkpoint() == COMB_SUCCESS
    assert COMB_Finalize(False) == COMB_SUCCESS
    world.barrier()


def _versions(folder):
    return [each.step for each in relume.checkpoints(folder / "{node}")]


def _lose(world, disk, ranks):
    if world.rank in ranks:
        shutil.rmtree(disk)
        disk.mkdir()


def versions_count_from_one_and_go_on(world, folder):
    config, _ = _configure(world, folder)
    _write_versions(world, config, 1, 3)
    assert _versions(folder) == [2, 3]
    _write_versions(world, config, 4, 4)
    assert _versions(folder) == [3, 4]


def any_writable_buffer_comes_back(world, folder):
    config, _ = _configure(world, folder)
    for is_first in (True, False):
        value = world.rank + 1 if is_first else 0
        buffers = [
            bytearray([value] * 5),
            array.array("d", [value] * 3),
            ctypes.c_int(value),
            np.full((2, 3), value, np.complex64, order="F"),
            np.array(value),
            bytearray(),
        ]
        partial = bytearray([value] * 4)
        assert COMB_Init(world.comm, config) == COMB_SUCCESS
        assert [COMB_Protect(each) for each in buffers] == [COMB_SUCCESS] * len(buffers)
        assert COMB_Protect(partial, 3) == COMB_SUCCESS
        if is_first:
            saved = [bytes(memoryview(each)) for each in buffers]
            assert COMB_Checkpoint() == COMB_SUCCESS
            assert _versions(folder) == [1]
        else:
            assert COMB_Recover() == (COMB_SUCCESS, 1)
            assert [bytes(memoryview(each)) for each in buffers] == saved
            assert list(partial) == [world.rank + 1] * 3 + [0]
        assert COMB_Finalize(False) == COMB_SUCCESS


def calls_out_of_order_fail_and_say_why(world, folder):
    config, _ = _configure(world, folder)
    with _printing("COMB_Recover failed: COMB_Init has not succeeded"):
        assert COMB_Recover() == (COMB_FAILED, 0)
    with _printing("COMB_Protect failed", "COMB_Checkpoint failed", "COMB_Finalize failed"):
        assert [COMB_Protect(bytearray(1)), COMB_Checkpoint(), COMB_Finalize(0)] == [COMB_FAILED] * 3
    _write_versions(world, config, 1, 1)
    _start(world, config)
    with _printing("COMB_Init failed", "called already"):
        assert COMB_Init(world.comm, config) == COMB_FAILED
    with _printing("COMB_Checkpoint failed", "COMB_Recover"):
        assert COMB_Checkpoint() == COMB_FAILED
    assert COMB_Recover() == (COMB_SUCCESS, 1)
    with _printing("Protect everything first"):
        assert COMB_Protect(bytearray(1)) == COMB_FAILED
    assert COMB_Finalize(False) == COMB_SUCCESS


def bad_buffers_are_refused(world, folder):
    _start(world, _configure(world, folder)[0])
    for bad in (3, b"frozen", [1.0], np.zeros(8)[::2], np.array([None])):
        with _printing("no contiguous writable buffer"):
            assert COMB_Protect(bad) == COMB_FAILED
    for size in (-1, 5, 2.0, "2"):
        with _printing("size is"):
            assert COMB_Protect(bytearray(4), size) == COMB_FAILED
    assert COMB_Finalize(False) == COMB_SUCCESS


def one_ranks_bad_configuration_fails_all(world, folder):
    config, disk = _configure(world, folder, "cp_histroy = 2" if world.rank == 4 else "")
    with _printing("rank 4", "line 3", "Did you mean cp_history"):
        assert COMB_Init(world.comm, config) == COMB_FAILED
    _configure(world, folder)
    with _printing("absent.ini"):
        assert COMB_Init(world.comm, folder / "absent.ini" if world.rank == 1 else config) == COMB_FAILED
    if world.rank == 3:
        disk.rmdir()
    with _printing("rank 3", "cp_path", "does not exist"):
        assert COMB_Init(world.comm, config) == COMB_FAILED
    assert disk.exists() == (world.rank != 3)


def ranks_of_one_node_are_kept_apart_unless_told_not_to(world, folder):
    node = f"node{world.rank // 2}"
    config, _ = _configure(world, folder, node=node)
    with _printing("need 6 nodes", "has 3", "consider_ranks_per_node"):
        assert COMB_Init(world.comm, config) == COMB_FAILED
    _configure(world, folder, "consider_ranks_per_node = 0", node=node)
    _write_versions(world, config, 1, 1)
    _write_versions(world, config, 2, 2)


def a_history_of_one_is_safe(world, folder):
    def fail():
        if world.rank == 5:
            raise OSError("the disk broke")

    config, disk = _configure(world, folder, "cp_history = 1")
    _write_versions(world, config, 1, 2)
    assert _versions(folder) == [2]
    _start(world, config)
    assert COMB_Recover() == (COMB_SUCCESS, 2)
    with on_data_write(fail), _printing("COMB_Checkpoint failed", "rank 5", "the disk broke"):
        assert COMB_Checkpoint() == COMB_FAILED
    assert COMB_Finalize(False) == COMB_SUCCESS
    _lose(world, disk, {0, 1, 4})
    _write_versions(world, config, 3, 3)


def a_loss_beyond_repair_fails_and_harms_nothing(world, folder):
    config, disk = _configure(world, folder)
    _write_versions(world, config, 1, 1)
    _lose(world, disk, {0, 1, 2, 3})
    before = set(disk.glob("data/*/*"))
    grid = _start(world, config)
    with _printing("COMB_Recover failed", "rank"):
        assert COMB_Recover() == (COMB_FAILED, 0)
    assert not grid.any()
    assert COMB_Checkpoint() == COMB_FAILED
    assert COMB_Finalize(False) == COMB_SUCCESS
    assert set(disk.glob("data/*/*")) == before


def a_buffer_of_another_size_fails(world, folder):
    config, _ = _configure(world, folder)
    _write_versions(world, config, 1, 1)
    grid = _start(world, config, 50 if world.rank == 2 else 100)
    with _printing("COMB_Recover failed", "buffer0"):
        assert COMB_Recover() == (COMB_FAILED, 0)
    assert not grid.any()
    with _printing("COMB_Finalize failed", "did not load"):
        assert COMB_Finalize(True) == COMB_FAILED
    _start(world, config)
    with _printing("COMB_Checkpoint failed", "COMB_Finalize failed"):
        assert [COMB_Checkpoint(), COMB_Finalize(True)] == [COMB_FAILED] * 2
    _write_versions(world, config, 2, 2)


def cleanup_removes_only_our_files(world, folder):
    config, disk = _configure(world, folder)
    _write_versions(world, config, 1, 1)
    (checkpoint,) = disk.glob("data/*")
    foreign = {disk / "results.txt", disk / "data" / "input.bin", checkpoint / "mine.safetensors"}
    for path in foreign:
        path.write_text("not Relume's")
    _start(world, config)
    with _printing(*["files are kept, since rank 1"] * (world.rank == 0)):
        assert COMB_Finalize(world.rank == 0) == COMB_SUCCESS
    _start(world, config)
    assert COMB_Recover() == (COMB_SUCCESS, 1)
    assert COMB_Finalize(1) == COMB_SUCCESS
    assert set(disk.rglob("*")) == foreign | {disk / "data", checkpoint}
    _write_versions(world, config, 1, 1)


def cleanup_leaves_the_archive(world, folder):
    archive = folder / "shared" / "archive"
    config, disk = _configure(world, folder, f"archive = {archive}", "redundancy = xor:6")
    _write_versions(world, config, 1, 1)
    _start(world, config)
    assert COMB_Recover() == (COMB_SUCCESS, 1)
    assert [COMB_Checkpoint(), COMB_Finalize(True)] == [COMB_SUCCESS] * 2  # while the copy is under way
    assert not [*disk.iterdir()] and relume.open(archive).step == 2
    _start(world, config)
    assert COMB_Recover() == (COMB_SUCCESS, 2)
    if world.rank == 0:
        shutil.rmtree(archive)
        archive.touch()
    assert COMB_Checkpoint() == COMB_SUCCESS
    with _printing("COMB_Finalize failed", "did not reach the archive"):
        assert COMB_Finalize(True) == COMB_FAILED
    assert _versions(folder)[-1] == 3


CHECKS = [
    versions_count_from_one_and_go_on,
    any_writable_buffer_comes_back,
    calls_out_of_order_fail_and_say_why,
    bad_buffers_are_refused,
    one_ranks_bad_configuration_fails_all,
    ranks_of_one_node_are_kept_apart_unless_told_not_to,
    a_history_of_one_is_safe,
    a_loss_beyond_repair_fails_and_harms_nothing,
    a_buffer_of_another_size_fails,
    cleanup_removes_only_our_files,
    cleanup_leaves_the_archive,
]


def check_all(world, folder):
    world.check_all(CHECKS, folder)
