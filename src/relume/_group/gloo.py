"""A gloo group beside the job's own, whatever its backend.

It is not in torch's registry, so it outlives `destroy_process_group()`.
"""

from __future__ import annotations

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch._C._distributed_c10d import PrefixStore

from relume._group import network
from relume._group.base import Bytes, Group, Wait
from relume._group.rendezvous import Meeting, meet
from relume.errors import CheckpointError


class GlooGroup(Group):
    """A channel over gloo."""

    def __init__(self, store: Any, meeting: Meeting, rank: int, size: int, timeout_s: float) -> None:
        self.rank, self.size, self.timeout_s = rank, size, timeout_s
        self._store = store
        self._meeting = meeting
        self._splits = 0
        self._pending: Any = None
        self._gloo: Any = self._connect()

    def _connect(self) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        where = os.environ.get("GLOO_SOCKET_IFNAME")
        timeout = timedelta(seconds=self.timeout_s)
        options: Any = timeout  # with that alone, torch picks the interface
        for name in network.interfaces_between_hosts() if self._meeting.spans_hosts else ():
            with suppress(RuntimeError):  # it has no address
                devices = [gloo.create_device(interface=name)]
                options, where = gloo._Options(), name
                options._devices, options._timeout = devices, timeout
                break
        try:
            return gloo(PrefixStore(self._meeting.prefix, self._store), self.rank, self.size, options)
        except RuntimeError as error:
            raise CheckpointError(
                f"rank {self.rank} could not connect to its peers from {where or network.host_address()} "
                f"({str(error).partition(chr(10))[0][:300]}). Set GLOO_SOCKET_IFNAME to an interface on which all "
                "nodes reach each other; if there are too many open files, raise `ulimit -Hn`."
            ) from error

    @classmethod
    def beside(cls, group: dist.ProcessGroup, timeout_s: float) -> GlooGroup:
        store = dist.distributed_c10d._get_default_store()
        members = xxhash.xxh3_64_hexdigest(repr(dist.get_process_group_ranks(group)).encode())
        network.make_room_for_sockets(group.size())
        meeting = meet(store, f"relume/{members}", group.rank(), group.size(), timeout_s)
        connected = cls(store, meeting, group.rank(), group.size(), timeout_s)
        connected.all_gather("connect")
        return connected

    def split(self) -> Group:
        self._splits += 1
        meeting = self._meeting._replace(prefix=f"{self._meeting.prefix}/{self._splits}")
        return GlooGroup(self._store, meeting, self.rank, self.size, self.timeout_s)

    def close(self) -> None:
        self.broken = self.broken or "this Checkpointer is closed"
        gloo, self._gloo = self._gloo, None
        if self._pending is not None and not self._pending.is_completed():
            # Its destructor would wait for peers that may never answer this vote.
            with suppress(Exception):
                gloo.recv([torch.empty(1, device="cpu")], (self.rank + 1) % self.size, 1).wait(
                    timedelta(milliseconds=1)
                )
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
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.from_numpy(data if data.flags.writeable else data.copy())
