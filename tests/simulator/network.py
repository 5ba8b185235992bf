"""The group between a job's ranks."""

import json
from collections import defaultdict, deque
from itertools import accumulate, pairwise

import numpy as np

from relume._group import Group
from tests.simulator.plans import TIMEOUT_S

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Meeting:
    __slots__ = ("missing", "parts", "waiting")

    def __init__(self, count):
        self.missing, self.parts, self.waiting = count, [None] * count, []


class Network:
    def __init__(self, job, *, is_framed):
        self.size, self.on_exchange, self.is_framed = len(job.nodes), job.exchange, is_framed
        self.has_timed_out = False
        self.meetings = {}
        self.unmatched = defaultdict(deque)
        self._scheduler = job.scheduler

    def arrive(self, meeting, place, part):
        meeting.parts[place] = part
        meeting.missing -= 1
        if not meeting.missing:
            self._scheduler.wake_all(meeting.waiting)

    def wait(self, meeting):
        scheduler = self._scheduler
        end_s = scheduler.now_s + TIMEOUT_S
        while meeting.missing:
            if scheduler.now_s >= end_s:
                self.has_timed_out = True
                raise TimeoutError("timed out")
            scheduler.wait(meeting.waiting, end_s)
        return meeting.parts


class SimulatedGroup(Group):
    """Nothing is buffered: a send returns only once its receive has been posted."""

    def __init__(self, network, rank, channel=()):
        self.rank, self.size, self.timeout_s = rank, network.size, TIMEOUT_S
        self._network, self._channel = network, channel
        self._splits = self._collectives = 0

    def split(self):
        self._splits += 1
        return SimulatedGroup(self._network, self.rank, (*self._channel, self._splits))

    def close(self):
        self.broken = self.broken or "closed"

    def _meet(self, part):
        network = self._network
        network.on_exchange(self.rank)
        self._collectives += 1
        key = self._channel, self._collectives
        meeting = network.meetings.get(key) or network.meetings.setdefault(key, Meeting(self.size))
        network.arrive(meeting, self.rank, part)
        if not meeting.missing:
            del network.meetings[key]
        return meeting

    def start_all_gather(self, purpose, value):
        if self._network.is_framed:
            return super().start_all_gather(purpose, value)
        # Packing frames would take a third of the time, so most jobs pass the same JSON without them.
        meeting = self._link(self._meet, (purpose, _encode(value).encode()))

        def finish():
            purposes, parts = zip(*self._link(self._network.wait, meeting), strict=True)
            self._compare(purposes, parts)
            return json.loads((b"[%s]" % b",".join(parts)).decode())

        return finish

    def _gather(self, mine, everyone):
        meeting = self._meet(mine.tobytes())
        return lambda: _fill(everyone, b"".join(self._network.wait(meeting)))

    def _all_to_all(self, sent, sent_sizes, received, sizes):
        data = sent.tobytes()
        meeting = self._meet([data[start:end] for start, end in pairwise([0, *accumulate(sent_sizes)])])
        return lambda: _fill(received, b"".join(each[self.rank] for each in self._network.wait(meeting)))

    def _pair(self, sender, receiver, place, part):
        network = self._network
        network.on_exchange(self.rank)
        theirs = network.unmatched[self._channel, sender, receiver, 1 - place]
        meeting = theirs.popleft() if theirs else Meeting(2)
        if meeting.missing == 2:
            network.unmatched[self._channel, sender, receiver, place].append(meeting)
        network.arrive(meeting, place, part)
        if not meeting.missing:
            _fill(meeting.parts[1], meeting.parts[0].tobytes())
        return lambda: network.wait(meeting)

    def _send(self, peer, data):
        return self._pair(self.rank, peer, 0, data)

    def _receive(self, peer, out):
        return self._pair(peer, self.rank, 1, out)


def _fill(out, data):
    if len(data) != len(out):
        raise ValueError(f"{len(data)} bytes were sent, and {len(out)} expected")
    out[:] = np.frombuffer(data, np.uint8)
