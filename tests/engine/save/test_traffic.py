"""What the ranks say to one another in a save."""

import numpy as np
import pytest

import relume
from tests.support.ranks import ThreadGroup, run_ranks


@pytest.mark.parametrize("scheme", ["none", "partner:2", "xor:4"])
def test_a_later_save_takes_ten_collectives_and_a_kilobyte_from_each_peer(tmp_path, monkeypatch, scheme):
    received = []

    def counting(method, place):
        def counted(group, *arguments):
            received.extend([len(arguments[place])] * (group.rank == 1))
            return method(group, *arguments)

        return counted

    monkeypatch.setattr(ThreadGroup, "_gather", counting(ThreadGroup._gather, 1))
    monkeypatch.setattr(ThreadGroup, "_all_to_all", counting(ThreadGroup._all_to_all, 2))

    def body(group):
        rows, node = np.zeros(1000), str(group.rank // 2)
        with relume.Checkpointer(tmp_path / "{node}", group=group, node=node, redundancy=scheme) as ckpt:
            ckpt.track(rows=relume.Shard(rows, offset=[1000 * group.rank], shape=[8000]))
            for step in range(1, 5):
                rows += 1
                before = len(received)
                ckpt.save(step, wait=True)
            return received[before:]

    last = run_ranks(8, body)[1]
    assert 0 < len(last) <= 10 and sum(last) <= 8 * 1000
