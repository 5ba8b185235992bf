"""Waiting for a GPU on which a NCCL send or receive is open.

Such a transfer occupies its stream until the peer joins in. If that is in the next step, the peer is now in Relume's
vote, and a wait for the whole device would never end. torch does not tell which of its streams NCCL has.
"""

from __future__ import annotations

import json
import time
from functools import cached_property
from typing import Any

import torch

_POOL_SIZE = 32
_PATIENCE_S = 5.0


def _recorded(*, only_active: bool) -> list[Any]:
    """The sends and receives in torch's flight recorder."""
    dump = getattr(getattr(torch._C, "_distributed_c10d", None), "_dump_nccl_trace_json", None)
    entries = json.loads(dump(True, only_active)).get("entries", ()) if dump else ()
    return [each for each in entries if each.get("is_p2p")]


def _open_count() -> int:
    """How many streams they may occupy. In a batch, only the last entry is ever seen to end."""
    entries = [((each["pg_id"], each["p2p_seq_id"]), each) for each in _recorded(only_active=False)]
    ended = {batch for batch, each in entries if each["state"] == "completed" or each["retired"]}
    return len({(batch[0], each["profiling_name"]) for batch, each in entries if batch not in ended})


class Transfers:
    """One GPU's streams, and which of them have turned out to wait for a peer."""

    def __init__(self, cuda: Any, where: torch.device) -> None:
        self._cuda, self._where = cuda, where
        self._waiting: set[Any] = set()

    @cached_property
    def _pool(self) -> set[Any]:
        """Going once round leaves the pool at the stream that the job would have got next."""
        lowest, highest = self._cuda.Stream.priority_range()
        priorities = range(highest, lowest + 1)
        return {self._cuda.Stream(self._where, priority=each) for each in priorities for _ in range(_POOL_SIZE)}

    def wait_for_the_rest(self) -> bool:
        """Wait for the streams that wait for no peer. False if the whole device can be waited for."""
        if not _recorded(only_active=True):
            return False
        self._cuda.current_stream(self._where).synchronize()
        self._cuda.default_stream(self._where).synchronize()
        since_s = time.monotonic()
        while busy := {each for each in self._pool if not each.query()}:
            if busy <= self._waiting:
                return True
            if time.monotonic() - since_s >= _PATIENCE_S:
                if len(busy) <= _open_count():
                    self._waiting |= busy
                    return True
                since_s = time.monotonic()
            time.sleep(0.001)
        return False
