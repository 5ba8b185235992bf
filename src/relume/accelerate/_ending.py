"""The checkpoint with which a job has ended. It has all that the script did after its last step.

A restarted script does that again. Where it then trains on, the checkpoint is loaded once more. Where it only ends,
that would come too late for whatever it has written out, so the changes are named.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from relume._state import values
from relume._state.fingerprints import OfArray
from relume._state.registry import Reach
from relume._state.walk import walk


def _contents(objects: Mapping[str, Any], reach: Reach = Reach.ARRAYS) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for visit in walk(objects, reach, passes_over=()):
        if visit.handler.arrays:
            found[visit.path] = OfArray(visit.value, whole_bytes=0).content
        elif type(visit.value) in values.JSON_TYPES:
            found[visit.path] = repr(visit.value)
        elif reach == Reach.ARRAYS and not visit.is_container and not hasattr(visit.value, "_relume_place"):
            found |= _contents({visit.path: visit.value}, Reach.PATHS)
    return found


class Ending:
    """What the tracked objects held when such a checkpoint had just been restored."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects, self._contents = objects, _contents(objects)

    def changed(self) -> list[str]:
        """The tracked names that now hold something else."""
        now, then = _contents(self._objects), self._contents
        return sorted({path.partition("/")[0] for path in {*now, *then} if now.get(path) != then.get(path)})
