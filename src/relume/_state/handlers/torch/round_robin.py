"""Whether a DeepSpeed engine of format 2 was stored with its fp32 weights and moments under the wrong names.

With `round_robin_gradients`, a group's parameters lie in its flat tensors in another order than the group has them, and
that release cut those in the group's order. Its checkpoints do not name the setting. But the fp32 weights round to the
module's, which are under the right names, so a few small parameters show which order it was.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from relume._state.nodes import ABSENT

_PROBES_AT_ONCE = 8
Read = Callable[[str], Any]
"""From a parameter's name to a saved tensor of it, which is `ABSENT` until that has been read."""


class _Probe(NamedTuple):
    """A parameter, and what its place holds in the other order: the weights of `others`, from `start` on."""

    elements: int
    name: str
    others: list[str]
    start: int


def _probes(sizes: Mapping[str, int], ranks: int) -> Iterator[_Probe]:
    names = list(sizes)
    dealt = [name for rank in range(ranks) for name in names[rank::ranks]]
    starts = [0, *accumulate(sizes[each] for each in dealt)]
    for name, start in zip(names, accumulate(sizes.values(), initial=0), strict=False):
        first = bisect_right(starts, start) - 1
        others = dealt[first : bisect_left(starts, start + sizes[name])]
        if sizes[name] and (others != [name] or starts[first] != start):
            yield _Probe(sum(sizes[each] for each in (name, *others)), name, others, start - starts[first])


def is_misplaced(groups: Sequence[Mapping[str, int]], ranks: int, masters: Read, weights: Read) -> bool | None:
    """`groups` has the size of each parameter, in the saved order. None if the weights fit neither order."""
    probes = sorted(each for sizes in groups for each in _probes(sizes, ranks))
    for at in range(0, len(probes), _PROBES_AT_ONCE):
        batch = probes[at : at + _PROBES_AT_ONCE]
        read = [[masters(each.name), *map(weights, (each.name, *each.others))] for each in batch]
        if any(each is ABSENT for tensors in read for each in tensors):
            return False  # the plan is made again once they have been read
        fits = []
        for probe, (master, own, *others) in zip(batch, read, strict=True):
            rounded, row = master.flatten().to(own.dtype), torch.cat([each.flatten() for each in others])
            moved = row[probe.start : probe.start + len(rounded)].to(own.dtype)
            fits.append((torch.equal(rounded, own.flatten()), torch.equal(rounded, moved)))
        if (True, False) in fits or (False, True) in fits:
            return fits.count((False, True)) > fits.count((True, False))
        if (True, True) not in fits:  # both fit where all values are alike, as in a fresh bias
            return None
    return False
