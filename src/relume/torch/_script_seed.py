"""The seed of a loader that was given none: the script's own, as rank 0 has it.

No collective can bring it, since some ranks may have no such loader. So rank 0 leaves it in the job's store. There
the first value under a key stays, which keeps the ranks alike even if one has stopped waiting for rank 0.
"""

from __future__ import annotations

import inspect
import os
import time
import traceback
from collections import Counter
from typing import Any

import torch.distributed as dist

from relume._engine.events import warn
from relume.torch._seeding import derive_seed

_PATIENCE_S = 10.0
_ADVICE = "Pass seed= to the loader, the same on all ranks."
_uses: Counter[tuple[bytes, int]] = Counter()
"""How many loaders of each description this process has had, by store."""


def has_peers() -> bool:
    """Whether this process is one of several in torch's default group."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


class ScriptSeed:
    """A loader's default seed. It is settled late: a script may seed or join its group after making the loader."""

    def __init__(self) -> None:
        calls = traceback.walk_stack(inspect.currentframe())
        self.site = derive_seed(*(f"{frame.f_code.co_name}:{line}" for frame, line in calls))
        self._value: int | None = None
        self._keys: list[str] | None = None
        self._is_agreed = False

    def keep(self, value: int) -> None:
        """Go on with a saved seed."""
        self._value, self._is_agreed = value, True

    def alone(self, own: int) -> int:
        """The seed, where there is nobody to agree with."""
        self._value = own if self._value is None else self._value
        return self._value

    def agreed(self, own: int, description: str, *, may_wait: bool = True) -> int:
        """The seed that all ranks have. Unless it `may_wait`, the call only prepares a later one."""
        own, rank = self.alone(own), dist.get_rank()
        if self._is_agreed:
            return own
        try:
            store: Any = dist.distributed_c10d._get_default_store()
            self._keys = self._keys or self._new_keys(store, description)
            if rank and not may_wait:
                return own
            giver, seed = 0, own
            for key in self._keys[-1:] if rank and _appears(store, self._keys[-1]) else self._keys:
                giver, seed = map(int, store.compare_set(key, "", f"{giver or rank} {seed}").split())
        except RuntimeError as error:
            giver = seed = 0
            warn(f"The ranks can't agree on the loader's seed, so this one takes 0. {_ADVICE} The store says: {error}")
        if giver and not rank and seed != own:
            warn(f"Rank {giver} needed the loader long before rank 0, and has settled its seed at {seed}. {_ADVICE}")
        self.keep(seed)
        return seed

    def _new_keys(self, store: Any, description: str) -> list[str]:
        """Ranks find each other's loader by the calls that made it, or failing that by its description alone."""
        identity = store.compare_set("relume/seeds", "", os.urandom(8).hex())
        names = [(identity, derive_seed(description)), (identity, derive_seed(description, self.site))]
        _uses.update(names)
        return [f"relume/seeds/{name[1]:x}/{_uses[name]}" for name in names]


def _appears(store: Any, key: str) -> bool:
    start_s = time.monotonic()
    while not store.check([key]):  # its `wait` would log an error on giving up
        if (waited_s := time.monotonic() - start_s) > _PATIENCE_S:
            return False
        time.sleep(0.001 + waited_s / 8)
    return True
