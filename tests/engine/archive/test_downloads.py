"""A job that restores from its archive reads each block there about once."""

import errno
import itertools

import numpy as np
import pytest

import relume
from relume._storage import Folder
from tests.support.ranks import run_ranks

ITEMS = 3 << 20


@pytest.mark.parametrize(("size", "failing_reads"), [(4, 0), (3, 0), (4, 2)])
def test_replicated_state_is_downloaded_once_for_the_job(tmp_path, size, failing_reads):
    read_bytes, count = [], itertools.count()

    class Counted(Folder):
        def read(self, name, offset, size_bytes, scratch=None):
            if size_bytes == 4 << 20 and offset and next(count) < failing_reads:
                raise OSError(errno.ECONNRESET, "the link dropped")
            read_bytes.append(len(data := super().read(name, offset, size_bytes, scratch)))
            return data

    def job(group, folder):
        shared, rows = np.zeros(ITEMS), np.zeros((12 // group.size, 1000))
        with relume.Checkpointer(tmp_path / folder, group=group, archive=Counted(tmp_path / "archive")) as ckpt:
            ckpt.track(shared=shared, rows=relume.Shard(rows, offset=(len(rows) * group.rank, 0), shape=(12, 1000)))
            mine = np.arange(12.0).reshape(group.size, -1, 1)[group.rank]
            if not ckpt.resume():
                shared[:], rows[:] = np.arange(ITEMS), mine
                ckpt.save(1)
        return np.array_equal(shared, np.arange(ITEMS)) and (rows == mine).all()

    run_ranks(4, lambda group: job(group, "first"))
    read_bytes.clear()
    assert all(run_ranks(size, lambda group: job(group, "second")))
    assert 8 * ITEMS < sum(read_bytes) < 1.6 * 8 * ITEMS + failing_reads * size * (4 << 20)
