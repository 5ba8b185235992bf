"""The handlers that save and restore each kind of value, and how to find the right one.

A library's handlers are loaded once the program has imported that library, or a checkpoint needs them. A
checkpoint names a handler, and never a module.
"""

from __future__ import annotations

import enum
import importlib
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from relume._format.document import FormatError
from relume._state import classes
from relume._state.arrays import ArrayInfo, Plain
from relume._state.nodes import ABSENT, ArrayNode, Node, UnsupportedError
from relume.errors import _missing_extra

# For each library: the module with its LIBRARY, and the names that need it besides its own and "<library>.*".
# A later library's handlers are asked before an earlier one's.
_LIBRARIES = {
    "builtins": ("relume._state.handlers.python", ()),
    "numpy": ("relume._state.handlers.numpy", ()),
    "torch": ("relume._state.handlers.torch.kinds", ("module", "optimizer", "graded", "sparse")),
    "jax": ("relume._state.handlers.jax", ()),
}


class Reach(enum.IntEnum):
    """How far a walk goes into an object."""

    CONTAINERS = 0
    """Only into what is restored entry by entry."""
    ARRAYS = 1
    """Also to the large arrays of a module or an optimizer. None of the program's code runs."""
    PATHS = 2
    """To all that a save would name. Objects are asked for their state, and the values may be left out."""
    BESIDE = 3
    """From an object with a `state_dict` to those that may hold more than that gives. Its own key is None."""


class Arrays:
    """One library's arrays, as memory. The engine moves their bytes, so this only has to describe and make them."""

    is_immutable = False
    """Whether an array takes its values when it is made, and never again."""

    def describe(self, value: Any) -> ArrayInfo:
        raise NotImplementedError

    def plain(self, value: Any) -> Plain | None:
        """A quick way to know most arrays. It must agree with `describe`, which is asked where it gives None."""
        return None

    def allocate(self, node: ArrayNode, shape: Sequence[int], like: Any = ABSENT, tracked: Any = None) -> Any:
        """An unfilled, writable array to replace `like`. With no `tracked` objects, it is for a reader."""
        raise NotImplementedError

    def allocate_like(self, like: Any, node: ArrayNode) -> Any:
        """The same, where `like` is spread over ranks, and the new one is to be spread alike."""
        raise NotImplementedError

    def finish(self, filled: Any, like: Any) -> Any:
        """If `is_immutable`: the value, from what `allocate` gave."""
        return filled

    def assign(self, plan: Any, value: Any, live: Any) -> Any:
        """Plan to put a value that is in memory already in the place of `live`. Returns whichever is to be used."""
        return value

    def concatenate(self, arrays: list[Any]) -> Any:
        return getattr(arrays[0], "__array_namespace__", lambda: np)().concatenate(arrays)

    def plan_gradient(self, plan: Any, node: Any, value: Any) -> None:
        """In a resume, once an array's node has been bound to `value`."""

    def anchor(self, value: Any) -> Any:
        """The owner of its memory, which takes a weak reference. None if it has no memory yet."""
        return value

    def allocation(self, value: Any) -> tuple[Any, int] | None:
        """All the memory that it is a view of, as an array of bytes, and the address of that."""
        return None

    def view(self, allocation: Any, offset: int, node: ArrayNode, strides: Sequence[int]) -> Any:
        """An array like the saved one, over an array of bytes. None if that is out of this library's reach."""
        return None

    def is_sole_owner(self, value: Any) -> bool:
        """Whether nothing but `value` itself can reach its memory."""
        return False


class TypeHandler:
    """The code for one kind of value: what lies in it, its node, and its way back.

    `capture`, `decoder` and `plan` are the walks. A handler hands what lies inside its value back to them.
    """

    types: Collection[type] = ()
    """The exact types that it takes. `matches` is asked about all others."""
    bases: tuple[type, ...] = ()
    names: Collection[str] = ()
    """What stands for it in a file: its nodes' types, "array <library>", "generator <family>" or "parts <kind>"."""
    arrays: Arrays | None = None
    """If its values are arrays: their library."""
    turn = 1
    """Tracked objects are walked in this order. Arrays come first, so that they own their memory."""
    is_immutable = False
    """Whether a restore must put a new object in its place."""
    has_identity = True
    """Whether two places that hold one such value must do so again. Arrays go by their memory instead."""
    is_code = False
    """Whether it is code or a handle, which stays the script's."""
    is_given = False
    """Whether only the script can make one, so that a restore needs the live object."""
    is_always_essential = False
    remade_from: tuple[str, ...] | None = None
    """For such a value that the run has made: the libraries whose classes, like the program's own, can be made again
    from their attributes. None if no class can."""
    changes_unseen = False
    """Whether its attributes do not show that it has changed."""
    goes_by_type = False
    """Whether it takes either all objects of a class or none, so that the answer can be kept."""
    is_rebound = False
    """Whether each step makes a new one, and often a new container around it too."""
    can_rewind = True
    """Whether a loop that is using it follows a restore."""
    refusal: str | None = None
    """Why it can't be tracked or saved at all."""

    def matches(self, value: Any) -> bool:
        return isinstance(value, self.bases)

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]] | None:
        """The keys and values in it; None if a walk of that reach stays outside."""
        return None

    def capture(self, capture: Any, value: Any, path: str) -> Node:
        if self.arrays is None:
            raise UnsupportedError(self.refusal)
        return capture.array(value, path)[0]

    def decode(self, decoder: Any, node: Any, path: str) -> Any:
        """A new value, with no live one to go by. What only the script can make comes as a dict of its fields."""
        return decoder.table(node["fields"], path)

    def plan_restore(self, plan: Any, node: Any, live: Any, path: str, place: int) -> Any:
        """The value that `path` is to have: `live` if it can be restored in place. Nothing may change yet."""
        return self.decode(plan.decoder, node, path)

    def note_start(self, given: Any, value: Any, path: str) -> None:
        """Tell a `Given` how the script has set the value up, beyond what its children show."""

    def is_essential(self, value: Any) -> bool:
        """Whether a restore may neither drop nor replace it."""
        return self.is_always_essential


class Library(NamedTuple):
    """One library's handlers, and what Relume asks of it about all tracked objects at once."""

    handlers: Sequence[TypeHandler]
    on_track: Callable[[Iterable[Any], ExitStack], object] = lambda objects, undo: None
    """Gets whatever is being tracked. What it puts on anything outside Relume, it has `undo` take off."""
    readiness: Callable[[Callable[[], Any], bool], tuple[bool, bool]] = lambda tracked, may_wait: (False, False)
    """Whether some state is out of reach now, and whether a later step would give a better checkpoint."""
    count_non_finite: Callable[[Any], int] = lambda value: 0
    """How many of the arrays that training changes in a value hold a NaN or an infinity."""
    replicas: Callable[[Any], Mapping[int, int]] = lambda value: {}
    """By `id`, how many ranks share the writing of a value's arrays."""
    info: Callable[[], dict[str, Any]] = dict
    """Its version, and whatever else of it can change a job's bits."""


_libraries: list[Library] = []
_handlers: list[TypeHandler] = []
_by_type: dict[type, TypeHandler] = {}
_by_name: dict[str, TypeHandler] = {}
_answers: dict[type, TypeHandler] = {}
_MAX_ANSWERS = 4096
_waiting = dict(_LIBRARIES)
_loading = threading.RLock()


def _add(handlers: Sequence[TypeHandler]) -> None:
    _answers.clear()
    for handler in handlers:
        _by_type.update(dict.fromkeys(handler.types, handler))
        _by_name.update(dict.fromkeys(handler.names, handler))
    kinds = [(type(each), each.names) for each in handlers]
    _handlers[:] = [*handlers, *(each for each in _handlers if (type(each), each.names) not in kinds)]


def register(*added: TypeHandler) -> None:
    """Add handlers, to be asked in this order and before all earlier ones. One of the same class is replaced."""
    handlers()
    _add(added)


def register_type(kind: type, handler: TypeHandler) -> None:
    """Have a handler take one more exact type."""
    handlers()
    _by_type[kind] = handler


def _load(library: str) -> None:
    try:
        module = importlib.import_module(_LIBRARIES[library][0])
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise _missing_extra(library, f"Loading {library}'s objects") from error
    with _loading:
        if library in _waiting:
            _add(module.LIBRARY.handlers)
            _libraries.append(module.LIBRARY)
            del _waiting[library]


def handlers() -> list[TypeHandler]:
    """Those of all the libraries that the program has imported."""
    for library in [each for each in tuple(_waiting) if sys.modules.get(each)]:
        _load(library)
    return _handlers


def libraries() -> list[Library]:
    """Those that the program has imported."""
    handlers()
    return _libraries


def handler_of(value: Any) -> TypeHandler:
    """The handler of a live value. The last one takes anything, if only to refuse it."""
    handler = _by_type.get(kind := type(value)) or _answers.get(kind)
    if handler and (kind is not ndarray or not value.dtype.hasobject):
        return handler
    loaded = handlers()  # which may add to `_by_type`
    handler = (None if handler else _by_type.get(kind)) or next(each for each in loaded if each.matches(value))
    # Whether a pytree holds arrays depends on the object, and so does whether a namespace has a `state_dict`.
    is_settled = kind not in classes.NAMESPACES and not any(each.is_rebound for each in loaded)
    if handler.goes_by_type and is_settled and len(_answers) < _MAX_ANSWERS:
        _answers[kind] = handler
    return handler


def array_types() -> set[type]:
    """The classes of the imported libraries' plain arrays."""
    return {kind for each in handlers() if each.arrays for kind in each.types}


def named(name: str) -> TypeHandler:
    """The handler that a file asks for."""
    if name not in _by_name:
        handlers()
        for library, (_, others) in tuple(_waiting.items()):
            if name in others or name.rpartition(" ")[2].partition(".")[0] == library:
                _load(library)
        if name not in _by_name:
            raise FormatError(f"a value has the unknown type {name[:40]!r}")
    return _by_name[name]


def handler_for(node: Node) -> TypeHandler:
    """The handler of a node that is no array."""
    name = node["type"]
    return named(f"{name} {node['kind'].partition(':')[0]}" if name in ("generator", "parts", "subclass") else name)


def arrays_for(node: ArrayNode) -> Arrays:
    """The library that makes arrays like this one."""
    return named(f"array {node['library'].partition(':')[0]}").arrays or Arrays()


def describe(value: Any) -> ArrayInfo | None:
    """`value` as an array, or None if it is no such thing."""
    arrays = (_by_type.get(type(value)) or handler_of(value)).arrays
    return arrays.describe(value) if arrays else None


def try_describe(value: Any) -> ArrayInfo | None:
    """The same, with None too for an array that can't be saved. The save or restore tells of that, with its path."""
    try:
        return describe(value)
    except UnsupportedError:
        return None


def plain(value: Any) -> Plain | None:
    """The same the quick way, where that will do."""
    arrays = (_by_type.get(type(value)) or handler_of(value)).arrays
    return arrays.plain(value) if arrays else None


def anchor(value: Any) -> Any:
    """The owner of an array's memory. Any other value is its own."""
    return arrays.anchor(value) if (arrays := handler_of(value).arrays) else value


def is_essential(value: Any) -> bool:
    return handler_of(value).is_essential(value)


def can_remake(value: Any) -> bool:
    """Whether an object with a `state_dict` is of a class that a restore can make from its attributes."""
    kind: type = type(value)
    libraries = handler_of(value).remade_from
    is_fit = libraries is not None and (
        kind.__module__.startswith(libraries) or not classes.is_library(kind.__module__)
    )
    return is_fit and classes.layout(kind).is_plain
