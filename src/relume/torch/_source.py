"""What can only be read from first to last: an iterable dataset, or a sampler that can't list its epoch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from typing import Any

import torch

from relume._state import registry
from relume._state.fingerprints import is_generator
from relume._state.handlers.stateful import is_stateful
from relume._state.values import JSON_TYPES
from relume.torch._seeding import forked_generators

_MAX_DEPTH, _MAX_PARTS, _MAX_ITEMS = 4, 64, 100_000


def library_of(value: Any) -> set[str]:
    """The packages that its class and those before it come from."""
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}


def parts_of(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """An iterable and those that it is made of, each with a path."""
    if isinstance(value, (list, tuple)) and len(value) <= _MAX_PARTS:
        inner = dict(enumerate(value))
    elif hasattr(type(value), "__iter__") and hasattr(value, "__dict__") and not isinstance(value, torch.Tensor):
        yield path, value
        inner = {} if "datasets" in library_of(value) else vars(value)  # which keeps nothing from epoch to epoch
    else:
        return
    for name, each in inner.items() if depth < _MAX_DEPTH else ():
        yield from parts_of(each, f"{path}{name}.", depth + 1)


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return len(value) <= _MAX_ITEMS and JSON_TYPES.issuperset(map(type, value))
    return type(value) in JSON_TYPES


class Source:
    """The script's iterable. An epoch of it follows from its attributes, its number and the global generators."""

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        self._iterator: Any = None
        self._first = self._attributes()

    def _places(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        for path, part in parts_of(self.iterable):
            if "datasets" not in library_of(part):
                yield from ((path + name, vars(part), name) for name in list(vars(part)))

    def _attributes(self) -> dict[str, Any]:
        """A generator stands as a dict, and all else as it is."""
        found = {}
        for path, table, name in self._places():
            if _is_plain(value := table[name]):
                found[path] = copy.copy(value)
            elif is_generator(handler := registry.handler_of(value)):
                found[path] = handler.encode(value)  # type: ignore[attr-defined]
        return found

    def changes(self) -> dict[str, Any]:
        """The numbers, lists and generators in it that are no longer as the script made them."""
        first = self._first
        return {path: each for path, each in self._attributes().items() if repr(first.get(path, ...)) != repr(each)}

    def rewind(self, changes: Mapping[str, Any]) -> None:
        """Put it back to when it gave those."""
        wanted = self._first | dict(changes)
        for path, table, name in self._places():
            saved, live = wanted.get(path, ...), table[name]
            if type(saved) is dict:
                if is_generator(handler := registry.handler_of(live)):
                    handler.restore(live, saved)  # type: ignore[attr-defined]
            elif type(saved) is list and type(live) is list:
                live[:] = saved
            elif saved is not ...:
                table[name] = copy.copy(saved)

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
            iterable.load_state_dict(copy.deepcopy(state))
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
