"""Whether an iterator goes with the `for` statement that runs it. Only then is a `break` heard of as it happens."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Callable

_MAX_HOLDERS = 16


def _with_holders(iterator: object) -> list[object]:
    """It and all that leads to it, running functions aside. The search is cut off past `_MAX_HOLDERS`."""
    found = [iterator]
    known = {id(iterator), id(found), *(id(frame) for frame, _ in traceback.walk_stack(sys._getframe()))}
    for each in found:
        found += [holder for holder in gc.get_referrers(each) if id(holder) not in known]
        known.update(map(id, found))
        if len(found) > _MAX_HOLDERS:
            break
    return found


def is_kept(iterator: Callable[[], object]) -> bool:
    """Whether more than one reference leads to a weakly held iterator, also through wrappers such as a progress bar.

    It goes through the heap a few times.
    """
    found = _with_holders(iterator())
    if len(found) > _MAX_HOLDERS:
        return True
    inside = set(map(id, found))
    found.append(object())  # to show how many references are this function's own
    *counts, own = map(sys.getrefcount, found)
    among_them = sum(id(each) in inside for each in gc.get_referents(*found))
    return sum(counts) - own * len(counts) - among_them > 1
