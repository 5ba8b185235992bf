"""A gloo group beside the job's own, whatever its backend.

It is not in torch's registry, so it outlives `destroy_process_group()`.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch._C._distributed_c10d import PrefixStore

from relume._group import network
from relume._group.base import Bytes, Group, Wait
from relume.errors import CheckpointError

_ADVICE = 'Every rank of the group must create one; for one rank alone, pass group="self".'


class Meeting(NamedTuple):
    """What the ranks have agreed on."""

    prefix: str
    spans_hosts: bool


def meet(store: Any, key: str, rank: int, size: int, timeout_s: float, purpose: str = "Checkpointer") -> Meeting:
    """Collective. Agree on a fresh name in the job's store, which may hold the keys of earlier starts.

    Nothing that a rank knows by itself tells this start from those: a replaced node counts restarts from zero. So each
    rank draws a ticket from a counter in the store, and only a live rank 0 can answer one that has just been drawn.
    """
    try:
        return (
            _host(store, key, size, timeout_s, purpose)
            if rank == 0
            else _join(store, key, timedelta(seconds=timeout_s))
        )
    except RuntimeError as error:
        who = "rank 0, or another rank," if rank else "another rank"
        raise CheckpointError(f"{who} did not create its {purpose} within {timeout_s:g} s. {_ADVICE}") from error


def _host(store: Any, key: str, size: int, timeout_s: float, purpose: str) -> Meeting:
    prefix, start_s, answered = f"relume/{os.urandom(8).hex()}", time.monotonic(), 0
    while (joined := store.add(f"{prefix}/joined", 0)) < size - 1:
        drawn = store.add(key, 0)
        for ticket in range(max(answered, drawn - (size - 1)), drawn):  # any before those are of the dead
            store.set(f"{key}/{ticket + 1}", f"{prefix} {network.host_identity()}")
        answered = drawn
        if (waited_s := time.monotonic() - start_s) > timeout_s:
            raise CheckpointError(
                f"{size - 1 - joined} of {size} ranks did not create a {purpose} within {timeout_s:g} s. {_ADVICE}"
            )
        time.sleep(min(0.001 + waited_s / 8, 0.1))
    spans_hosts = store.add(f"{prefix}/elsewhere", 0) > 0
    store.set(f"{prefix}/spans", str(spans_hosts))
    return Meeting(prefix, spans_hosts)


def _join(store: Any, key: str, timeout: timedelta) -> Meeting:
    def awaited(name: str) -> str:
        store.wait([name], timeout)
        return str(store.get(name).decode())

    ticket = f"{key}/{store.add(key, 1)}"
    prefix, _, host = awaited(ticket).partition(" ")
    with suppress(RuntimeError):
        store.delete_key(ticket)
    store.add(f"{prefix}/elsewhere", int(host != network.host_identity()))
    store.add(f"{prefix}/joined", 1)
    return Meeting(prefix, awaited(f"{prefix}/spans") == "True")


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
    def beside(cls, group: dist.ProcessGroup, timeout_s: float, purpose: str = "Checkpointer") -> GlooGroup:
        store = dist.distributed_c10d._get_default_store()
        members = xxhash.xxh3_64_hexdigest(repr(dist.get_process_group_ranks(group)).encode())
        network.make_room_for_sockets(group.size())
        meeting = meet(store, f"relume/{purpose}/{members}", group.rank(), group.size(), timeout_s, purpose)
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
