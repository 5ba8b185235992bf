"""What a reader has found in a source, and what it has had to leave out."""

from __future__ import annotations

import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeAlias

from relume._format.record import Metrics
from relume._plan.boxes import Box
from relume._state.nodes import Node
from relume._storage import Bytes
from relume._text import some

MODULE, OPTIMIZER, STATEFUL, PLAIN = KINDS = ("module", "optimizer", "stateful", "plain")
PYTREE, NNX = "pytree", "nnx"
"""The kinds that only a reader gives."""
Read: TypeAlias = Callable[[int, Bytes], None]
"""Fills a buffer from an offset into a piece's bytes, in C order. Threads may call it at once."""


@dataclass(eq=False)
class LazyTensor:
    """A tensor that stays in the source's files until the save streams it, with a way to read each piece."""

    dtype: str
    item_bytes: int
    shape: Sequence[int]
    pieces: list[tuple[Box, Read]]
    library: str = "torch"

    @classmethod
    def whole(cls, dtype: object, item_bytes: int, shape: Sequence[int], read: Read) -> LazyTensor:
        """A tensor of one piece. `dtype` is torch's, or its name."""
        box = [0] * len(shape), list(shape)
        return cls(str(dtype).removeprefix("torch."), item_bytes, list(shape), [(box, read)])

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.item_bytes


@dataclass(eq=False)
class Unread:
    """A placeholder for a value that is not data."""

    what: str


class UnreadTensor(Unread):
    """A tensor whose values can't be read. A dict keeps it, so that no state is imported without it."""


class Settings(dict[Any, Any]):
    """A script's parsed arguments or configuration. No script would track them."""


class Weights(dict[str, Any]):
    """A module's state, with what is known of how it fits the live module."""

    optional: frozenset[str] = frozenset()
    """The names that are loaded only into a module that has them."""
    is_partial: bool = False
    """Whether it lacks what is frozen."""
    engine: Any = None
    """What a DeepSpeed engine holds beside the module, as a dict."""


@dataclass
class ImportedObject:
    """A part of the source that becomes one tracked object, or an object inside one."""

    kind: str
    path: str
    """Where it was in the source."""
    value: Any
    """An optimizer or a stateful object may also be a tuple of several."""


@dataclass
class Source:
    """A file or folder that is being imported. Its reader fills in what the format settles, and `choose` the rest."""

    value: Any
    """Nested containers whose tensors are `LazyTensor`."""
    notes: list[str] = field(default_factory=list)
    objects: dict[str, ImportedObject] = field(default_factory=dict)
    step: int | None = None
    metrics: Metrics = field(default_factory=dict)
    usage: list[str] | None = None
    """The lines that go on from it under its framework, with {run} for the new run."""
    main: str = ""
    """The path that an empty one stands for."""
    generators: dict[str, Node] = field(default_factory=dict)
    """The global ones."""


def listed(names: Iterable[str]) -> str:
    """The names, for a note. In a long list, those that differ only in their numbers are given once."""
    names = list(names)
    patterns = [re.sub(r"(?<![^./])\d+(?![^./])", "*", each) if len(names) > 8 else each for each in names]
    counts = Counter(patterns)
    firsts = dict(zip(patterns, names, strict=True))
    return some([firsts[each] if count == 1 else f"{each} ({count})" for each, count in counts.items()], 60)


def is_optimizer(value: Any) -> bool:
    """Whether it has the form of an optimizer's `state_dict`."""
    if not isinstance(value, dict) or not isinstance(value.get("state", {}), dict):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(each, dict) and type(each.get("params")) is list for each in groups
    )


def without_unread(value: Any, notes: list[str], path: str = "") -> Any:
    """`value` without what is not data, which is named in `notes`. In a sequence, None stands in for it."""
    lost: list[str] = []
    value = _pruned(value, path, lost)
    if isinstance(value, Unread):
        value, lost = None, [f"{path or 'everything'} ({value.what})"]
    if lost:
        notes.append(f"Left out, since they are not data, or loading them could run code: {listed(lost)}.")
    return value


def _pruned(value: Any, path: str, lost: list[str]) -> Any:
    if is_optimizer(value):
        inside: list[str] = []
        _pruned(value.get("state"), "state", inside)
        if inside:  # with a part of its state, it would fail or go astray
            return Unread(f"an optimizer, for its {inside[0]}")
    if not isinstance(value, dict) and type(value) not in (list, tuple, deque):
        return value
    kept = []
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        where = f"{path}/{key.what if isinstance(key, Unread) else key}".lstrip("/")
        each = Unread("its key") if isinstance(key, Unread) else _pruned(each, where, lost)
        if type(each) is UnreadTensor and isinstance(value, dict):
            pass
        elif isinstance(each, Unread):
            lost.append(f"{where} ({each.what})")
        elif path and type(each) is Settings:
            each = dict(each)
        kept.append((key, each))
    if isinstance(value, dict):
        kind = type(value) if type(value) in (OrderedDict, Counter, Settings) else dict
        return kind({key: each for key, each in kept if type(each) is UnreadTensor or not isinstance(each, Unread)})
    items = [None if isinstance(each, Unread) else each for _, each in kept]
    return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
