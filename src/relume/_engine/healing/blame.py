"""Telling the rank that has stopped from those that only wait for it."""

from __future__ import annotations

import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from relume._group import job
from relume._text import some

_MAX_FRAMES = 60


class Report(NamedTuple):
    """Where one rank is."""

    stack: str
    is_waiting: bool
    """Whether it is inside a call that waits for other ranks."""
    collectives: dict[str, int]
    """How many it has entered on each of torch's groups. Under NCCL it has only queued them, and waits elsewhere."""


def report_on(thread: int, is_in_vote: bool) -> Report:
    """On a thread of this process."""
    frame = sys._current_frames().get(thread)
    frames = traceback.extract_stack(frame, _MAX_FRAMES) if frame else traceback.StackSummary()
    return Report("".join(frames.format()), is_in_vote or job.is_in_collective(frames), job.collective_counts())


def _behind(reports: Mapping[int, Report]) -> list[int]:
    """The ranks that others wait for in some group, but for those that themselves wait in another."""
    groups: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for rank, report in reports.items():
        for group, count in report.collectives.items():
            groups[group][rank] = count
    behind: set[int] = set()
    ahead: set[int] = set()
    for counts in groups.values():
        fewest = min(counts.values())
        if further := {rank for rank, count in counts.items() if count > fewest}:
            ahead |= further
            behind |= counts.keys() - further
    return sorted(behind - ahead or behind)


def find_culprits(reports: Mapping[int, Report], silent: Sequence[int]) -> tuple[list[int], str]:
    """The ranks that have stopped, and how that shows. With none, why that can't be told."""
    if silent:
        return sorted(silent), "it does not answer: it is frozen, dead, cut off, or stuck with the GIL held"
    if len(reports) == 1:
        return list(reports), "its step has not ended"
    if behind := _behind(reports):
        working = [rank for rank in behind if not reports[rank].is_waiting]
        return working or behind, "it has not entered a collective that others have"
    working = [rank for rank, each in reports.items() if not each.is_waiting]
    if 0 < len(working) < len(reports):
        return working, "the others are waiting in a collective or for a message, and it is not"
    (usual, count), *_ = Counter(each.stack for each in reports.values()).most_common()
    if len(reports) / 2 < count < len(reports):
        return [rank for rank in reports if reports[rank].stack != usual], "its stack differs from that of most ranks"
    if not working:
        return [], "all are waiting for one another, or for the network"
    return [], "none is behind the others, so all may have stopped alike, or be waiting for a GPU or the network"


def describe(culprits: Sequence[int], why: str, nodes: Sequence[str]) -> str:
    """The verdict, as a sentence."""
    if not culprits:
        return f"Which rank has stopped can't be told: {why}."
    names = some([f"rank {rank} on node {nodes[rank]}" for rank in culprits], 8)
    return f"What has stopped is {names} ({why})."


def stacks(reports: Mapping[int, Report], culprits: Sequence[int]) -> str:
    """Each different stack once, the culprits' first."""
    ranks: defaultdict[str, list[str]] = defaultdict(list)
    for rank in sorted(reports, key=lambda rank: (rank not in culprits, rank)):
        ranks[reports[rank].stack].append(f"rank {rank}")
    return "".join(f"\nThe stack of {some(each, 16)}:\n{stack.rstrip()}" for stack, each in ranks.items())
