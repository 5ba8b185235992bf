"""Whether all ranks have made their sampler alike, or each has a share of its own.

As for the seed, no collective can tell, since some ranks may never use the loader. So each leaves a checksum in the
job's store, and the first verdict that is written there holds for all.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import Any

import torch.distributed as dist

from relume.errors import CheckpointError

_PATIENCE_S = 10.0
_uses: Counter[str] = Counter()


class Likeness:
    """One rank's part in the comparison, which it begins by being made."""

    def __init__(self, site: int, ranks: list[int], checksum: int) -> None:
        """`site` stands for the calls that have made the loader."""
        self._store: Any = dist.distributed_c10d._get_default_store()
        job = self._store.compare_set("relume/seeds", "", os.urandom(8).hex()).decode()
        _uses[name := f"{job}/{site:x}/{ranks[0]}-{ranks[-1]}-{len(ranks)}"] += 1
        self._key, self._ranks = f"relume/samplers/{name}/{_uses[name]}", len(ranks)
        self._is_odd = self._store.compare_set(self._key, "", str(checksum)) != str(checksum).encode()
        self._store.add(f"{self._key}/odd", int(self._is_odd))
        self._store.add(f"{self._key}/come", 1)

    def is_alike(self) -> bool:
        start_s = time.monotonic()
        while self._store.add(f"{self._key}/come", 0) < self._ranks and time.monotonic() < start_s + _PATIENCE_S:
            time.sleep(0.001 + (time.monotonic() - start_s) / 8)
        verdict = self._store.compare_set(f"{self._key}/verdict", "", str(self._store.add(f"{self._key}/odd", 0)))
        if verdict == b"0" and self._is_odd:
            raise CheckpointError(
                "This rank's sampler differs from that of another, which has long since begun to deal its own out. "
                'Pass group="self" to the loader, or make it on all ranks at the same time.'
            )
        return bool(verdict == b"0")
