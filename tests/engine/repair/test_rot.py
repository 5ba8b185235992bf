"""Rot in what later saves and resumes lean on is found, and renewed from sound bytes."""

import shutil

import numpy as np
import pytest

import relume
from relume._format.sizes import sizes
from tests.support.command import relume_
from tests.support.faults import Faulty, flip
from tests.support.ranks import run_ranks
from tests.support.sizes import scaled

pytestmark = pytest.mark.filterwarnings("ignore:a file that several")
MESH_BYTES = 256 << 10


@pytest.fixture(autouse=True)
def _small_files():
    with scaled(block_bytes=1024, max_cell_bytes=1024, shareable_from_bytes=4096):
        yield


def job(folder, steps, before=lambda step: None, redundancy="none", size=1, **options):
    def body(group):
        mesh = np.full(MESH_BYTES // 8, group.rank + 1.0)
        place = options.get("directory", folder / "{node}")
        with relume.Checkpointer(place, group=group, node=f"n{group.rank}", redundancy=redundancy, keep=None) as ckpt:
            ckpt.track(mesh=mesh)
            done = ckpt.resume()
            for step in steps:
                if group.rank == 0:
                    before(step)
                ckpt.save(step, wait=True)
        return done

    return run_ranks(size, body)[0]


def rot(folder, pattern, offset=None):
    paths = [path for path in folder.glob(f"n0/data/*/{pattern}") if path.stat().st_size > MESH_BYTES // 4]
    assert paths
    for path in paths:
        flip(path, offset and path.stat().st_size + offset)


@pytest.mark.parametrize("offset", [None, -1], ids=["a block", "the index"])
def test_the_next_save_mends_a_shared_file_for_all_checkpoints(tmp_path, offset):
    job(tmp_path, range(1, 4), lambda step: step == 3 and rot(tmp_path, "*large*", offset))
    assert [each["mesh"].min() for each in relume.checkpoints(tmp_path / "n0")] == [1, 1, 1]


@pytest.mark.parametrize(("redundancy", "size", "pattern"), [("xor:3", 3, "parity*"), ("partner:2", 2, "*.copy1")])
@pytest.mark.parametrize("renewal", ["a save", "a resume"])
def test_rotted_redundancy_is_renewed(tmp_path, redundancy, size, pattern, renewal):
    options = {"redundancy": redundancy, "size": size}
    job(tmp_path, range(1, 4), lambda step: (step, renewal) == (3, "a save") and rot(tmp_path, pattern), **options)
    if renewal == "a resume":
        rot(tmp_path, pattern)
        with scaled(recheck_bytes=0):  # the restored checkpoint is checked whatever that costs
            job(tmp_path, (), **options)
        relume_("verify", tmp_path / "{node}")
    shutil.rmtree(tmp_path / "n1")
    assert job(tmp_path, (), **options) == 3


def test_a_save_reads_only_a_share_and_in_time_all(tmp_path):
    system, read = Faulty(), []

    def before(step):
        read.append(system.read_bytes)
        if step == 2:
            rot(tmp_path, "*large*", -5000)

    with scaled(recheck_bytes=0):
        job(tmp_path, range(1, sizes.recheck_every + 3), before, directory=system.folder(tmp_path / "n0"))
    assert 0 < max(np.diff(read)) < MESH_BYTES / 4
    assert relume.open(tmp_path / "n0")["mesh"].min() == 1


def test_the_last_step_reads_all(tmp_path):
    with scaled(recheck_bytes=0), relume.Checkpointer(tmp_path / "n0", every=1, background=False) as ckpt:
        ckpt.track(mesh=(mesh := np.ones(MESH_BYTES // 8)))
        for step in ckpt.steps(2):
            if step == 2:
                rot(tmp_path, "*large*")
    assert np.array_equal(relume.open(tmp_path / "n0")["mesh"], mesh)
