"""What can only be read from first to last: an iterable dataset, or a sampler that can't list its epoch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from typing import Any

from relume._state.handlers.stateful import is_stateful
from relume.torch._attributes import Attributes, library_of
from relume.torch._seeding import forked_generators


class Source:
    """The script's iterable. An epoch of it follows from its attributes, its number and the global generators."""

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        self.carried: list[Mapping[str, Any]] = []
        """The `changes` of each persistent worker's copy, at the end of the last whole epoch."""
        self._iterator: Any = None
        self._attributes = Attributes(iterable)
        self._loaded: list[tuple[dict[str, Any], str, Any, Any]] = []
        """The attributes that its `load_state_dict` has filled, with what they were and have become."""

    def changes(self) -> dict[str, Any]:
        """Between two epochs: the data in it that is no longer as the script made it."""
        self._unload()
        return self._attributes.changes()

    def rewind(self, changes: Mapping[str, Any]) -> None:
        """Put it back to when it gave those."""
        self._unload()
        self._attributes.rewind(changes)

    def _unload(self) -> None:
        """Many a source keeps a state that it was given, and would start every later epoch there."""
        while self._loaded:
            table, name, before, after = self._loaded.pop()
            table[name] = before if table[name] is after else table[name]

    def _layers(self) -> Iterator[Any]:
        layer = self.iterable
        while layer is not None:
            yield layer
            layer = getattr(layer, "sampler", None)

    @property
    def epoch(self) -> int | None:
        """The number that it says it has, if it takes one."""
        numbers = (getattr(each, "epoch", None) for each in self._layers() if hasattr(each, "set_epoch"))
        return next((each for each in numbers if type(each) is int), None)

    def set_epoch(self, epoch: int) -> None:
        for layer in self._layers():
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)

    def open(self, key: int, state: Any = None) -> Iterator[Any]:
        """Its samples from the start, or from where it gave that `state`. `key` may serve as a seed."""
        iterable, library = self.iterable, library_of(self.iterable)
        if "datasets" in library:
            from relume.torch._huggingface import with_exact_state

            iterable = with_exact_state(iterable)
        elif "webdataset" in library:
            from relume.torch._webdataset import seeded

            iterable = seeded(iterable, key)
        if state is not None and is_stateful(iterable):
            unset = self._attributes.unset()
            iterable.load_state_dict(copy.deepcopy(state))
            self._loaded = [(table, name, before, table[name]) for table, name, before in unset]
        iterator: Iterator[Any] = iter(iterable)
        if state is not None and not is_stateful(iterable):
            iterator.load_state_dict(copy.deepcopy(state))  # type: ignore[attr-defined]
        self._iterator = next(filter(is_stateful, (iterable, iterator)), None)
        return map(next, repeat(iterator))  # a second iter() would have some samplers start over

    @property
    def can_tell(self) -> bool:
        return self._iterator is not None

    def state(self) -> Any:
        """Where the open iterator stands, or None if it can't tell."""
        try:
            return None if self._iterator is None else copy.deepcopy(self._iterator.state_dict())
        except NotImplementedError:
            return None

    def repeats(self, changes: Mapping[str, Any], epoch: int) -> bool:
        """Whether a sampler starts an epoch alike twice, from those attributes. It is left with them."""
        starts = []
        for _ in range(2):
            self.rewind(changes)
            with forked_generators(0):
                self.set_epoch(epoch)
                starts.append(list(map(repr, islice(self.iterable, 1024))))
        self.rewind(changes)
        return starts[0] == starts[1]
