"""Reading `redundancy=`, and fitting a scheme to the nodes at hand: which slots protect one another."""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from relume._format.redundancy import MAX_COPIES, MAX_MEMBERS, Scheme
from relume._redundancy.stripes import require_reed_solomon
from relume.errors import _OptionError

NONE = Scheme()
_WIDEST_AUTO = 16


def parse_scheme(text: object) -> Scheme | None:
    """The scheme that `text` names; None for "auto"."""
    word = text.strip().lower().replace(" ", "") if isinstance(text, str) else ""
    if word in ("auto", "none"):
        return None if word == "auto" else NONE
    if match := re.fullmatch(r"rs:([0-9]{1,3})\+([0-9]{1,3})", word):
        data, parity = int(match[1]), int(match[2])
        if data < 2 or parity < 1 or data + parity > MAX_MEMBERS:
            raise _OptionError(f"redundancy={text!r}: rs:K+M needs K ≥ 2, M ≥ 1 and K+M ≤ {MAX_MEMBERS}")
        if parity > 1:
            require_reed_solomon()
        return Scheme(1, data, parity)
    match = re.fullmatch(r"partner:([0-9]{1,3})(?:\+xor:([0-9]{1,3}))?|xor:([0-9]{1,3})", word)
    if match is None:
        raise _OptionError(
            f'redundancy={text!r} is not "auto", "none", or like "partner:2", "xor:4", "partner:2+xor:4", "rs:5+3"'
        )
    members = match[2] or match[3]
    if match[1] and not 2 <= int(match[1]) <= MAX_COPIES:
        raise _OptionError(f"redundancy={text!r}: partner:P needs P from 2 to {MAX_COPIES}")
    if members and not 3 <= int(members) <= MAX_MEMBERS:
        raise _OptionError(f"redundancy={text!r}: xor:X needs X from 3 to {MAX_MEMBERS}; for 2, use partner:2")
    return Scheme(int(match[1] or 1), int(members) - 1 if members else 1, 1 if members else 0)


def cheapest(nodes: int) -> Scheme:
    """The cheapest scheme that survives a node, in groups small enough to rebuild quickly."""
    if nodes < 3:
        return Scheme(copies=nodes)
    groups = -(-nodes // _WIDEST_AUTO)
    return Scheme(1, -(-nodes // groups) - 1, 1)


def strongest_within(scheme: Scheme, nodes: int) -> Scheme:
    """The scheme on `nodes` that comes closest to surviving what `scheme` does."""
    if scheme.width <= nodes:
        return scheme
    data = nodes // scheme.copies - scheme.parity
    if scheme.parity and data >= 2:
        return scheme._replace(data=data)
    return Scheme(copies=min(nodes, scheme.survives + 1, MAX_COPIES))


def describe(scheme: Scheme) -> str:
    """The scheme in words: what it survives, and what it costs."""
    if scheme == NONE:
        return "none, which survives no lost disk"
    cost = scheme.copies * scheme.members / scheme.data
    lost = "1 node" if scheme.survives == 1 else f"{scheme.survives} nodes"
    return f"{scheme}, which survives the loss of any {lost} at {cost:.2f} times the data"


class Position(NamedTuple):
    """One member of a group."""

    slot: int
    has_files: bool
    """False where the slot only fills up a short group, and has its own files in another."""


@lru_cache(maxsize=8)
def group_slots(nodes: tuple[str, ...], width: int) -> list[list[Position]]:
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
