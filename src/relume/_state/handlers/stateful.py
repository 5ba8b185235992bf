"""Restoring objects through their own `load_state_dict`, and values that are already in memory."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from relume._format.container import BLOCK_BYTES, checksum
from relume._state.arrays import ArrayInfo, Node, UnsupportedError, describe, is_torch
from relume._state.handlers import python as containers
from relume._state.shard import Shard
from relume._state.values import ABSENT
from relume.errors import MismatchError

if TYPE_CHECKING:
    from relume._state.restore_plan import RestorePlan

_STEP = "_snapshot_step"


def is_torchdata_loader(value: Any) -> bool:
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(value).__mro__)


def bind_stateful(plan: RestorePlan, node: Node, live: Any, path: str) -> Any:
    from relume._state.restore_plan import STATE

    if not containers.is_stateful(live):
        here = "missing" if live is ABSENT else f"a {type(live).__name__}"
        raise UnsupportedError(f"is {here} here, and an object with a state_dict in the checkpoint")
    start, problems = len(plan.targets.filled), len(plan.problems)
    state = plan.bind(node["state"], _present_state(live), path, STATE)
    if hasattr(live, "_relume_check") and len(plan.problems) == problems:
        try:
            live._relume_check(state)
        except MismatchError as error:
            plan.problems.append(f"{path}: {error}")
    lent = [(where, target) for where, target, _ in plan.targets.filled[start:]]
    plan.actions.append(partial(_load, live, state, lent))
    return live


def _present_state(live: Any) -> Any:
    """What the object holds now, so that its arrays can be filled in place."""
    if is_torchdata_loader(live):  # asking would start its workers
        return ABSENT
    try:
        return live.state_dict()
    except Exception:  # many have no state to give before their first use
        return ABSENT


def _fingerprint(target: ArrayInfo) -> list[bytes]:
    sums = []
    for _, memory in target.blocks:
        scratch = np.empty(0 if memory.flat is not None else min(memory.size_bytes, BLOCK_BYTES), np.uint8)
        for start in range(0, memory.size_bytes, BLOCK_BYTES):
            sums.append(checksum(memory.view(start, min(BLOCK_BYTES, memory.size_bytes - start), scratch).data))
    return sums


def _load(live: Any, state: Any, lent: list[tuple[str, ArrayInfo]]) -> None:
    # What it gives a second time is its own memory, and no copy.
    own = set(_identities(_present_state(live))) if lent else set()
    lent = [(path, target) for path, target in lent if target.identity in own]
    before = [_fingerprint(target) for _, target in lent]
    live.load_state_dict(state)
    if is_torchdata_loader(live):
        _start_torchdata_loader(live, state)
    for (path, target), old in zip(lent, before, strict=True):
        if _fingerprint(target) != old:
            raise MismatchError(
                f"{type(live).__name__}.load_state_dict changed {path}, which was restored in place and handed "
                "to it. Let state_dict() return a copy of it, or don't clear it before loading."
            )


def _start_torchdata_loader(loader: Any, state: dict[str, Any]) -> None:
    # It builds its iterator on first use, with a draw from the global generator. Have it do so
    # now, before that generator is restored.
    started = loader.state_dict()
    # It counts twice the batches that it skips in a dataset without a state_dict, so the next resume
    # would skip too many. Its state has one form without workers, and another with them.
    for name in ("_num_yielded", "_sampler_iter_yielded"):
        if name in state and started.get(name) != state[name]:
            setattr(loader._iterator, name, state[name])
    if "_snapshot" in state and (excess := started["_snapshot"][_STEP] - state["_snapshot"][_STEP]) > 0:
        loader._iterator._num_yielded -= excess
        loader._iterator._snapshot[_STEP] -= excess


def _identities(value: Any) -> list[Any]:
    if isinstance(value, (np.ndarray, Shard)) or is_torch(value, "Tensor"):
        live = describe(value)
        return [live.identity] if live else []
    return [identity for _, item in containers.entries(value) or () for identity in _identities(item)]


def assign(plan: RestorePlan, value: Any, live: Any, path: str) -> Any:
    """Arrange for `live` to take `value` in place, if it can. Returns whichever is to be used."""
    if isinstance(live, np.ndarray) and np.shape(value) == live.shape and live.flags.writeable:
        plan.actions.append(partial(np.copyto, live, value, "unsafe"))
    elif is_torch(live, "Tensor") and getattr(value, "shape", ()) == live.shape:
        from relume._state.handlers.torch.tensors import overwrite

        plan.actions.append(partial(overwrite, live, value))
    elif type(live) is type(value) and isinstance(live, (dict, set)):
        plan.actions += live.clear, partial(live.update, value)
    elif type(live) is type(value) and isinstance(live, list):
        plan.actions.append(partial(live.__setitem__, slice(None), value))
    else:
        return value
    return live
