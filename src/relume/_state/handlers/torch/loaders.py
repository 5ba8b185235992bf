"""Data loaders that are not Relume's own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from relume._state import registry
from relume._state.handlers.stateful import Lent, StatefulHandler, is_stateful
from relume._state.nodes import Node, type_of
from relume._state.registry import Reach
from relume._state.tree import with_children

_STEP = "_snapshot_step"


def is_torchdata_loader(value: Any) -> bool:
    """Whether it is torchdata's `StatefulDataLoader`, without importing that."""
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(value).__mro__)


class PlainLoaderHandler(registry.TypeHandler):
    """torch's own DataLoader, which can't be saved."""

    refusal = "is a plain DataLoader, which has no position to save. Use relume.torch.DataLoader in its place"

    def matches(self, value: Any) -> bool:
        return isinstance(value, DataLoader) and not is_stateful(value)


class LoaderHandler(StatefulHandler):
    """Loaders with a `state_dict`, which has their position and nothing of their dataset."""

    names, remade_from = (), None

    def matches(self, value: Any) -> bool:
        return isinstance(value, DataLoader) and is_stateful(value)

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]] | None:
        if reach != Reach.BESIDE:
            return super().children(value, reach)
        # A stream's own attributes are its position, to which the loader goes back by itself.
        is_stream = isinstance(value.dataset, IterableDataset)
        return [("collate_fn", value.collate_fn), *[("dataset", value.dataset)] * (not is_stream)]

    def for_layout(self, state: Node, live: Any) -> Node:
        is_ours = hasattr(live, "_relume_place") and type_of(state) == "dict"
        saved = dict(zip(state["keys"], state["values"], strict=True)) if is_ours else {}
        if "stream" not in saved or saved["ranks"] == 1:
            return state
        # The loader knows what it can do with another rank's position.
        return state | {"values": [*(saved | {"stream": _first(saved["stream"])}).values()]}


def _first(node: Node) -> Node:
    """A merged tree as the first rank had it."""
    return node["values"][0] if type_of(node) == "each" else with_children(node, lambda child: _first(child.node))


class TorchdataHandler(LoaderHandler):
    """torchdata's `StatefulDataLoader`."""

    may_be_asked = False  # that would start its workers
    can_rewind = False  # the program holds an iterator of its own

    def matches(self, value: Any) -> bool:
        return is_torchdata_loader(value)

    def load(self, live: Any, state: Any, lent: Lent) -> None:
        live.load_state_dict(state)
        # It builds its iterator on first use, with a draw from the global generator. Have it do so
        # now, before that generator is restored.
        started = live.state_dict()
        # It counts twice the batches that it skips in a dataset without a state_dict, so the next resume
        # would skip too many. Its state has one form without workers, and another with them.
        for name in ("_num_yielded", "_sampler_iter_yielded"):
            if name in state and started.get(name) != state[name]:
                setattr(live._iterator, name, state[name])
        if "_snapshot" in state and (excess := started["_snapshot"][_STEP] - state["_snapshot"][_STEP]) > 0:
            live._iterator._num_yielded -= excess
            live._iterator._snapshot[_STEP] -= excess
