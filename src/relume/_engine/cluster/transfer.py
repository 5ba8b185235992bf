"""Ranges of files, carried between ranks in bounded memory. Restores, rebuilds and parity all use it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from relume._engine.cluster.topology import Topology
from relume._format.sizes import sizes
from relume._storage import Bytes

_ROUND_BYTES = 8 << 20

Read: TypeAlias = Callable[[int, str, int, int], Bytes]
"""Serves a request at one of this rank's slots. A short result is padded with zeros."""


class Request(NamedTuple):
    """A range of a file at a slot."""

    slot: int
    name: str
    offset: int
    size_bytes: int


class Transfer(NamedTuple):
    """Ranges to fetch together, and what to do with them."""

    requests: list[Request]
    handle: Callable[[list[Bytes]], object]
    """Gets the bytes of each request, which are its to use only until it returns."""


def _room_bytes(request: Request) -> int:
    return -(-request.size_bytes // 4096) * 4096  # so that what arrives can go straight to the disk


def _in_rounds(transfers: Sequence[Transfer]) -> tuple[list[list[Transfer]], int]:
    rounds: list[list[Transfer]] = []
    used_bytes = count = most_bytes = 0
    for transfer in transfers:
        size_bytes = sum(map(_room_bytes, transfer.requests))
        if (
            not rounds
            or used_bytes + size_bytes > _ROUND_BYTES
            or count + len(transfer.requests) > sizes.round_requests
        ):
            rounds.append([])
            used_bytes = count = 0
        rounds[-1].append(transfer)
        used_bytes += size_bytes
        count += len(transfer.requests)
        most_bytes = max(most_bytes, used_bytes)
    return rounds, most_bytes


def _asking(topology: Topology, rounds: list[list[Transfer]], rank: int) -> dict[int, list[Any]]:
    """What a rank with those rounds asks of each of the others."""
    asking = defaultdict(list)
    for number, batch in enumerate(rounds):
        for request in (request for transfer in batch for request in transfer.requests):
            if request.size_bytes and (server := topology.slots[request.slot].rank) != rank:
                asking[server].append((number, *request))
    return asking


def run_transfers(
    topology: Topology, transfers: Sequence[Transfer], read: Read, peers: Mapping[int, Sequence[Transfer]] | None = None
) -> None:
    """Collective. Handles this rank's transfers in order, and serves the others' meanwhile.

    In each round a rank posts all its receives before it sends anything, so no send waits for ever.
    A rank that fails goes on serving, and raises at the end.
    Where every rank can work out the transfers of the `peers` that need it, no request has to travel.
    """
    group = topology.group
    rounds, most_bytes = _in_rounds(transfers)
    buffer = topology.runtime.kept_buffer("parcels", most_bytes)
    if peers is None:
        mail = group.all_to_all("transfers", _asking(topology, rounds, group.rank))
    else:
        mail = {rank: _asking(topology, _in_rounds(theirs)[0], rank)[group.rank] for rank, theirs in peers.items()}
        group.all_gather("transfers")  # a rank that has failed would serve nobody
    asked = defaultdict(list)
    for rank in sorted(mail, key=lambda rank: (rank - group.rank) % group.size):
        for number, *fields in mail[rank]:
            asked[number].append((rank, Request(*fields)))
    errors: list[Exception] = []

    def serve(request: Request) -> Bytes:
        data: Bytes = np.empty(0, np.uint8)
        try:
            data = data if errors else read(*request)
        except Exception as error:
            errors.append(error)
        short_bytes = request.size_bytes - len(data)
        return np.concatenate([data, np.zeros(short_bytes, np.uint8)]) if short_bytes else data

    for number in range(max([len(rounds), *(number + 1 for number in asked)])):
        parcels, waits, local = [], [], []
        used_bytes = 0
        for transfer in rounds[number] if number < len(rounds) else ():
            parts = []
            for request in transfer.requests:
                parts.append(buffer[used_bytes : used_bytes + request.size_bytes])
                used_bytes += _room_bytes(request)
                if request.size_bytes and topology.is_mine(request.slot):
                    local.append((request, parts[-1]))
                elif request.size_bytes:
                    waits.append(group.start_receive(topology.slots[request.slot].rank, parts[-1]))
            parcels.append((transfer, parts))
        for rank, request in asked.pop(number, ()):
            group.send(rank, serve(request))
        for request, out in local:
            out[:] = serve(request)
        for wait in waits:
            wait()
        for transfer, parts in parcels:
            try:
                if not errors:
                    transfer.handle(parts)
            except Exception as error:
                errors.append(error)
    if errors:
        raise errors[0]
