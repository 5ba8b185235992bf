"""Blocks that several ranks need from the archive. One rank downloads each, and passes it on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import xxhash

from relume._engine.cluster.topology import Topology
from relume._engine.cluster.transfer import Request, Transfer, run_transfers
from relume._storage import Bytes, Storage

_BLOCKS_A_TURN = 8
_Range = tuple[str, int, int]
"""A file's name, an offset and a size."""


def share_downloads(topology: Topology, archive: Storage, transfers: Sequence[Transfer]) -> None:
    """Collective. Handles those transfers, of one range each, that another rank has too. Their slots mean nothing.

    A download that fails arrives as zeros.
    """
    group = topology.group
    questions = defaultdict(list)
    for number, transfer in enumerate(transfers):
        _, name, offset, size_bytes = transfer.requests[0]
        downloader = xxhash.xxh3_64_intdigest(f"{name} {offset}".encode()) % group.size
        questions[downloader].append((number, name, offset, size_bytes))
    askers: defaultdict[_Range, list[tuple[int, int]]] = defaultdict(list)
    for rank, theirs in group.all_to_all("downloads", questions).items():
        for number, name, offset, size_bytes in theirs:
            askers[name, offset, size_bytes].append((rank, number))
    shared = sorted(wanted for wanted, its in askers.items() if len(its) > 1)
    answers = defaultdict(list)
    for at, wanted in enumerate(shared):
        for rank, number in askers[wanted]:
            answers[rank].append((at // _BLOCKS_A_TURN, number))
    slots = {slot.rank: number for number, slot in enumerate(topology.slots)}
    turns = defaultdict(list)
    for rank, theirs in sorted(group.all_to_all("downloads", answers).items()):
        for turn, number in theirs:
            (request,), handle = transfers[number]
            turns[turn].append(Transfer([Request(slots[rank], *request[1:])], handle))
    held: dict[_Range, Bytes] = {}

    def download(wanted: _Range) -> None:
        held[wanted] = np.empty(0, np.uint8)
        with suppress(OSError):
            held[wanted] = archive.read(*wanted)

    for turn, first in enumerate(range(0, max(group.all_gather("downloads", len(shared))), _BLOCKS_A_TURN)):
        held.clear()
        topology.runtime.map(download, shared[first : first + _BLOCKS_A_TURN])
        run_transfers(topology, turns[turn], lambda slot, *wanted: held[wanted])
