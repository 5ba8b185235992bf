"""A job of thousands of ranks, of which only the first few are real.

The job consists of equal blocks of ranks, and no redundancy set reaches beyond its block. In each collective, a
simulated rank says what its twin in the last real block says, with the numbers of ranks, nodes and sets moved on. So a
real rank receives, parses and stores all that it would in the whole job.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from relume._group import base
from relume._group.base import Bytes, Group, Wait

RANKS_PER_NODE, BLOCK = 4, 16
_NUMBERS = re.compile(r"(rank|node|parity-[0-9]+-[0-9]+-[0-9a-f]+-)([0-9]+)")
_STRIDES = {"rank": BLOCK, "node": BLOCK // RANKS_PER_NODE}
_WITH_VOLUMES = {"volumes": r"(^\[)([0-9]+)", "listing": r"(^\[\[)([0-9]+)", "documents": r"(\[)([0-9]+)"}
"""The collectives that name a volume, which has the number of its first rank."""


def _moved(purpose: str, text: str, blocks: int) -> bytes:
    """What a rank says that lies so many blocks after the one that has said `text`."""
    text = _NUMBERS.sub(lambda at: f"{at[1]}{int(at[2]) + _STRIDES.get(at[1], 1) * blocks:0{len(at[2])}}", text)
    if pattern := _WITH_VOLUMES.get(purpose):
        text = re.sub(pattern, lambda at: f"{at[1]}{int(at[2]) + BLOCK * blocks}", text)
    return text.encode()


class MirroredGroup(Group):
    """The `real` ranks as the first of `size`."""

    own_s = 0.0
    """The processor time that has gone into the transport and the simulation."""

    def __init__(self, real: Group, size: int) -> None:
        self.rank, self.size, self._real = real.rank, size, real
        self._frames = b""
        self._payloads: list[bytes] = []

    @contextmanager
    def _simulating(self) -> Iterator[None]:
        start_s = time.process_time()
        yield
        MirroredGroup.own_s += time.process_time() - start_s

    def split(self) -> Group:
        return MirroredGroup(self._real.split(), self.size)

    def close(self) -> None:
        self._real.close()

    def start_all_gather(self, purpose: str, value: Any) -> Callable[[], list[Any]]:
        with self._simulating():
            texts = [json.dumps(each, separators=(",", ":")) for each in self._real.all_gather(purpose, value)]
            self._payloads = [text.encode() for text in texts]
            for blocks in range(1, (self.size - len(texts)) // BLOCK + 1):
                self._payloads += [_moved(purpose, text, blocks) for text in texts[-BLOCK:]]
            self._frames = b"".join(base.frame_of(purpose, each) for each in self._payloads)
        values = super().start_all_gather(purpose, value)()
        self._payloads = []
        return lambda: values

    def _gather(self, mine: Bytes, everyone: Bytes) -> Wait:
        with self._simulating():
            width = len(mine) if len(mine) == max(map(len, self._payloads)) else 0  # else they were evened out
            data, self._frames = self._frames or b"".join(each.ljust(width) for each in self._payloads), b""
            everyone[: len(data)] = np.frombuffer(data, np.uint8)
        return lambda: None

    def _all_to_all(self, sent: Bytes, sent_sizes: list[int], received: Bytes, sizes: list[int]) -> Wait:
        received[:] = 0
        if not self._payloads:  # else it evens out a gather's values, which are known
            with self._simulating():
                sent_sizes, sizes = sent_sizes[: self._real.size], sizes[: self._real.size]
                self._real._all_to_all(sent[: sum(sent_sizes)], sent_sizes, received[: sum(sizes)], sizes)()
        return lambda: None

    def _send(self, peer: int, data: Bytes) -> Wait:
        return self._real._send(peer, data)

    def _receive(self, peer: int, out: Bytes) -> Wait:
        return self._real._receive(peer, out)
