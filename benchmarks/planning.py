"""The planning of every rank of a large job, one after another in this process. No bytes move."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from benchmarks.measure import Results, seconds
from relume._format.manifest import Piece
from relume._plan.directory import Pieces, layout_faults, route

_KEYS = [f"model/layers.{number}.weight" for number in range(1000)]
_SHAPE = [49152, 64]


def block(rank: int, ranks: int) -> tuple[list[int], list[int]]:
    low, high = (_SHAPE[0] * each // ranks for each in (rank, rank + 1))
    return [low, 0], [high - low, _SHAPE[1]]


def deliver(entries_by_rank: Iterable[list[Any]], ranks: int) -> dict[int, dict[int, Any]]:
    inboxes: defaultdict[int, dict[int, Any]] = defaultdict(dict)
    for sender, entries in enumerate(entries_by_rank):
        for home, letter in route(entries, ranks).items():
            inboxes[home][sender] = letter
    return inboxes


def plan_save(ranks: int) -> None:
    boxes = ([block(rank, ranks)] for rank in range(ranks))
    claims = ([(key, 0, "float32", _SHAPE, mine) for key in _KEYS] for mine in boxes)
    if any(layout_faults(mail) for mail in deliver(claims, ranks).values()):
        raise RuntimeError("a sound layout was refused")


def plan_reshard(before: int, after: int) -> None:
    saved = deliver(([(key, 0, *box) for key in _KEYS] for box in (block(n, before) for n in range(before))), after)
    asked = deliver(([(key, 0, *box, 0) for key in _KEYS] for box in (block(n, after) for n in range(after))), after)
    found = 0
    for home, mail in asked.items():
        answers = Pieces(Piece(*piece, 4, "", 0) for letter in saved[home].values() for piece in letter).answer(mail)
        found += sum(len(pieces) for letter in answers.values() for _, pieces in letter)
    if found != len(_KEYS) * after * 2:
        raise RuntimeError("the plan has the wrong number of pieces")


def main() -> None:
    gc.disable()  # as in a real save or restore
    results = Results()
    for ranks in (128, 1024):
        name = f"{ranks} ranks"
        reshard = partial(plan_reshard, ranks, ranks * 3 // 4)
        results.add("planning", "a save, all ranks' s", name, seconds(partial(plan_save, ranks)))
        results.add("planning", "a reshard to 3/4, all ranks' s", name, seconds(reshard))
    results.emit()


if __name__ == "__main__":
    main()
