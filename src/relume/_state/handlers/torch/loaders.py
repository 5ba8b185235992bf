"""Data loaders that are not Relume's own."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, IterableDataset

from relume._state import classes, registry
from relume._state.capture import Capture
from relume._state.handlers.stateful import Lent, StatefulHandler, is_stateful
from relume._state.nodes import Node, type_of
from relume._state.registry import Reach
from relume._state.tree import as_one_had
from relume.errors import CheckpointWarning

_STEP, _EPOCHS = "_snapshot_step", "epochs"
_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch")
_MAX_DEPTH = 4
_RANDOM = re.compile(r"\b(rand(n|int|perm|om)?(_like)?\b|Rand[A-Z]|Random[A-Z])")
_checked: WeakSet[Any] = WeakSet()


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
        return state | {"values": [*(saved | {"stream": as_one_had(saved["stream"])}).values()]}


def _parts(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A loader's dataset and samplers, and those that they wrap, each with a path."""
    for name in ("dataset", "sampler", "batch_sampler") if depth < _MAX_DEPTH else ():
        if (part := getattr(value, name, None)) is not None:
            yield path + name, part
            yield from _parts(part, f"{path}{name}.", depth + 1)


def _epoch_of(part: Any) -> int | None:
    numbers = (getattr(part, name, None) for name in _EPOCH_NAMES if hasattr(part, "set_epoch"))
    return next((int(each) for each in numbers if hasattr(each, "__index__")), None)  # type: ignore[arg-type]


def _has_shuffle_buffer(stage: Any) -> bool:
    """For a stage of a Hugging Face stream."""
    inner = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return type(stage).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, inner))


def _seems_random(value: Any) -> bool:
    """Whether a dataset's or a function's code, or a transform that it holds, names a random draw."""
    held = [value, *filter(callable, getattr(value, "__dict__", {}).values())]
    names = [name for each in held for name in classes.mentioned_by_program(type(each))]
    names += [name for each in held if hasattr(each, "__code__") for name in each.__code__.co_names]
    return any(map(_RANDOM.search, [*names, repr(getattr(value, "transform", None))]))


def _losses(loader: Any) -> Iterator[str]:
    """What a resume of torchdata's loader can't bring back."""
    parts = dict(_parts(loader))
    datasets = [each for path, each in parts.items() if "sampler" not in path]
    if any(_has_shuffle_buffer(getattr(each, "_ex_iterable", None)) for each in datasets):
        yield "the samples in its dataset's shuffle buffer"
    if loader.num_workers and any(map(_seems_random, [*datasets, loader.collate_fn])):
        yield "what its workers draw from the global generators, such as random augmentation"
    if any(hasattr(each, "set_epoch") for each in parts.values()) and {*map(_epoch_of, parts.values())} == {None}:
        yield "the number that set_epoch was given, unless an attribute `epoch` has it"


class TorchdataHandler(LoaderHandler):
    """torchdata's `StatefulDataLoader`."""

    may_be_asked = False  # that would start its workers
    can_rewind = False  # the program holds an iterator of its own

    def matches(self, value: Any) -> bool:
        return is_torchdata_loader(value)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        if value not in _checked and (lost := ", and ".join(_losses(value))):
            text = f"{path} is a StatefulDataLoader, so a resume loses {lost}. Use relume.torch.DataLoader instead."
            try:
                warnings.warn(text, CheckpointWarning, stacklevel=2)
            except CheckpointWarning:  # which is no reason to lose the save
                logging.getLogger("relume").warning("%s", text)
        _checked.add(value)
        epochs = {name: epoch for name, part in _parts(value) if (epoch := _epoch_of(part)) is not None}
        state = value.state_dict() | ({_EPOCHS: epochs} if epochs else {})
        return {"type": "stateful", "state": capture.apart(capture.encode, state, path)}

    def load(self, live: Any, state: Any, lent: Lent) -> None:
        state = dict(state)
        epochs = state.pop(_EPOCHS, {})

        def set_epochs(*, is_early: bool) -> None:
            for name, part in _parts(live):
                # Persistent workers never hear of a dataset's later epochs, unless those are in shared memory.
                is_copied = live.persistent_workers and name.startswith("dataset")
                must_wait = is_early and is_copied and not isinstance(getattr(part, "_epoch", None), torch.Tensor)
                if name in epochs and hasattr(part, "set_epoch") and _epoch_of(part) != epochs[name] and not must_wait:
                    part.set_epoch(epochs[name])

        set_epochs(is_early=True)
        live.load_state_dict(state)
        # It builds its iterator on first use, with a draw from the global generator. Have it do so
        # now, before that generator is restored.
        started = live.state_dict()
        set_epochs(is_early=False)
        # It counts twice the batches that it skips in a dataset without a state_dict, so the next resume
        # would skip too many. Its state has one form without workers, and another with them.
        for name in ("_num_yielded", "_sampler_iter_yielded"):
            if name in state and started.get(name) != state[name]:
                setattr(live._iterator, name, state[name])
        if "_snapshot" in state and (excess := started["_snapshot"][_STEP] - state["_snapshot"][_STEP]) > 0:
            live._iterator._num_yielded -= excess
            live._iterator._snapshot[_STEP] -= excess
