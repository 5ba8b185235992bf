"""A gloo group beside the job's own, whatever its backend.

It is not in torch's registry, so it outlives `destroy_process_group()`.
"""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch._C._distributed_c10d import PrefixStore

from relume._group.base import Bytes, Group, Wait
from relume.errors import CheckpointError

_connections: Counter[str] = Counter()


class GlooGroup(Group):
    """A channel over gloo."""

    def __init__(self, store: Any, prefix: str, rank: int, size: int, timeout_s: float) -> None:
        self.rank, self.size, self.timeout_s = rank, size, timeout_s
        self._store = store
        self._prefix = prefix
        self._splits = 0
        self._pending: Any = None
        arguments = PrefixStore(prefix, store), rank, size, timedelta(seconds=timeout_s)
        self._gloo: Any = self._link(dist.ProcessGroupGloo, *arguments)

    @classmethod
    def beside(cls, group: dist.ProcessGroup, timeout_s: float) -> GlooGroup:
        store = dist.distributed_c10d._get_default_store()
        members = xxhash.xxh3_64_hexdigest(repr(dist.get_process_group_ranks(group)).encode())
        _connections[members] += 1
        # A launcher's store outlives restarts, and gloo would dial the addresses of the dead.
        key = f"relume/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{members}/{_connections[members]}"
        try:
            if group.rank() == 0:
                store.set(key, os.urandom(8).hex())
            store.wait([key], timedelta(seconds=timeout_s))
            token = store.get(key).decode()
        except RuntimeError as error:
            raise CheckpointError(
                f"rank 0 did not create its Checkpointer within {timeout_s:g} s. Every rank of the group must "
                'create one; for one rank alone, pass group="self".'
            ) from error
        connected = cls(store, f"relume/{token}", group.rank(), group.size(), timeout_s)
        connected.all_gather("connect")
        if group.rank() == 0:
            with suppress(RuntimeError):
                store.delete_key(key)
        return connected

    def split(self) -> Group:
        self._splits += 1
        return GlooGroup(self._store, f"{self._prefix}/{self._splits}", self.rank, self.size, self.timeout_s)

    def close(self) -> None:
        self.broken = self.broken or "this Checkpointer is closed"
        gloo, self._gloo = self._gloo, None
        if self._pending is not None and not self._pending.is_completed():
            # Its destructor would wait for peers that may never answer this vote.
            with suppress(Exception):
                gloo.recv([torch.empty(1)], (self.rank + 1) % self.size, 1).wait(timedelta(milliseconds=1))
        self._pending = None

    def _gather(self, mine: Bytes, everyone: Bytes) -> Wait:
        rows = list(torch.from_numpy(everyone).view(self.size, -1).unbind())
        self._pending = work = self._gloo.allgather([rows], [torch.from_numpy(mine)])
        return work.wait  # type: ignore[no-any-return]

    def _all_to_all(self, sent: Bytes, sent_sizes: list[int], received: Bytes, sizes: list[int]) -> Wait:
        work = self._gloo.alltoall_base(_tensor(received), _tensor(sent), sizes, sent_sizes)
        return work.wait  # type: ignore[no-any-return]

    def _send(self, peer: int, data: Bytes) -> Wait:
        return self._gloo.send([_tensor(data)], peer, 0).wait  # type: ignore[no-any-return]

    def _receive(self, peer: int, out: Bytes) -> Wait:
        return self._gloo.recv([_tensor(out)], peer, 0).wait  # type: ignore[no-any-return]


def _tensor(data: Bytes) -> torch.Tensor:
    if not len(data):
        return torch.empty(0, dtype=torch.uint8)
    return torch.from_numpy(data if data.flags.writeable else data.copy())
