"""Which slots protect one another. A slot is a place for files: in a job, a rank."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple


class Position(NamedTuple):
    """One member of a group."""

    slot: int
    has_files: bool
    """False where the slot only fills up a short group, and has its own files in another."""


@lru_cache(maxsize=8)
def place(nodes: tuple[str, ...], width: int) -> list[list[Position]]:
    """Groups of exactly `width` slots on different nodes, given each slot's node."""
    slots: defaultdict[str, list[int]] = defaultdict(list)
    for slot, node in enumerate(nodes):
        slots[node].append(slot)
    waiting = {node: deque(mine) for node, mine in slots.items()}
    # The fullest nodes go first, which gives the fewest groups; ties go to neighbours.
    heap = [(-len(mine), mine[0], node) for node, mine in slots.items()]
    heapq.heapify(heap)
    lent: Counter[str] = Counter()
    groups = []
    while heap:
        chosen = [heapq.heappop(heap)[2] for _ in range(min(width, len(heap)))]
        group = [Position(waiting[node].popleft(), True) for node in chosen]
        for node in chosen:
            if waiting[node]:
                heapq.heappush(heap, (-len(waiting[node]), waiting[node][0], node))
        group.sort()
        if len(group) < width:
            others = (node for node in slots if node not in chosen)
            for node in heapq.nsmallest(width - len(group), others, key=lent.__getitem__):
                group.append(Position(slots[node][lent[node] % len(slots[node])], False))
                lent[node] += 1
        groups.append(group)
    return groups


def are_apart(choices: Sequence[Collection[str]]) -> bool:
    """Whether each position can be given a node of its own, out of those that hold its files."""
    owner: dict[str, int] = {}

    def slot(position: int, tried: set[str]) -> bool:
        for node in sorted(choices[position], key=owner.__contains__):
            if node not in tried:
                tried.add(node)
                if node not in owner or slot(owner[node], tried):
                    owner[node] = position
                    return True
        return False

    return all(slot(position, set()) for position in range(len(choices)))
