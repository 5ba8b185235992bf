"""What a restore takes from the page cache."""

import numpy as np

import relume
from relume._format.sizes import sizes
from relume._storage.system import System


def test_only_the_blocks_that_the_cache_lacks_are_read_past_it(tmp_path, monkeypatch):
    saved = np.arange(sizes.block_bytes, dtype=np.int64)
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(values=saved)
        ckpt.save(1)
    evicted, direct = {0, 3 * sizes.block_bytes}, []
    monkeypatch.setattr(System, "is_cached", lambda self, descriptor, offset, size_bytes: offset not in evicted)
    monkeypatch.setattr(System, "open_direct", lambda self, path, flags: direct.append(path))
    restored = np.zeros_like(saved)
    relume.open(tmp_path).load_into(values=restored)
    assert np.array_equal(restored, saved)
    assert len(direct) == len(evicted)
