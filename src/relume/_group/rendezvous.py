"""How the ranks agree on a fresh name in the job's store, which may hold the keys of earlier starts.

Nothing that a rank knows by itself tells this start from those: a replaced node counts restarts from zero. So each
rank draws a ticket from a counter in the store, and only a live rank 0 can answer a ticket that has just been drawn.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from relume._group.network import host_identity
from relume.errors import CheckpointError

_ADVICE = 'Every rank of the group must create one; for one rank alone, pass group="self".'


class Meeting(NamedTuple):
    """What the ranks have agreed on."""

    prefix: str
    spans_hosts: bool


def meet(store: Any, key: str, rank: int, size: int, timeout_s: float) -> Meeting:
    """Collective."""
    try:
        return _host(store, key, size, timeout_s) if rank == 0 else _join(store, key, timedelta(seconds=timeout_s))
    except RuntimeError as error:
        who = "rank 0, or another rank," if rank else "another rank"
        raise CheckpointError(f"{who} did not create its Checkpointer within {timeout_s:g} s. {_ADVICE}") from error


def _host(store: Any, key: str, size: int, timeout_s: float) -> Meeting:
    prefix, start_s, answered = f"relume/{os.urandom(8).hex()}", time.monotonic(), 0
    while (joined := store.add(f"{prefix}/joined", 0)) < size - 1:
        drawn = store.add(key, 0)
        for ticket in range(max(answered, drawn - (size - 1)), drawn):  # any before those are of the dead
            store.set(f"{key}/{ticket + 1}", f"{prefix} {host_identity()}")
        answered = drawn
        if (waited_s := time.monotonic() - start_s) > timeout_s:
            raise CheckpointError(
                f"{size - 1 - joined} of {size} ranks did not create a Checkpointer within {timeout_s:g} s. {_ADVICE}"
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
    store.add(f"{prefix}/elsewhere", int(host != host_identity()))
    store.add(f"{prefix}/joined", 1)
    return Meeting(prefix, awaited(f"{prefix}/spans") == "True")
