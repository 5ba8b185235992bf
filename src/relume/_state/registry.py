"""The handlers that save and restore each kind of value, and how to find the right one.

A library's handlers are loaded once the program has imported that library, or a checkpoint needs them. A
checkpoint names a handler, and never a module.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from relume._format.document import FormatError
from relume._state.arrays import ArrayInfo, Plain
from relume._state.nodes import ABSENT, ArrayNode, Node, UnsupportedError, join
from relume.errors import _missing_extra

# For each library: the module with its HANDLERS, and the names that need it besides its own and "<library>.*".
# A later library's handlers are asked before an earlier one's.
_LIBRARIES = {
    "builtins": ("relume._state.handlers.python", ()),
    "numpy": ("relume._state.handlers.numpy", ()),
    "torch": ("relume._state.handlers.torch.kinds", ("module", "optimizer", "graded", "sparse")),
    "jax": ("relume._state.handlers.jax", ()),
}


class TypeHandler:
    """Turns one kind of value into a node, and plans its way back.

    `capture` is a `Capture` and `plan` a `RestorePlan`; a handler hands what lies inside its value back to them.
    """

    types: Collection[type] = ()
    """The exact types that it takes. `matches` is asked about all others."""
    names: Collection[str] = ()
    """What stands for it in a file: its nodes' types, "array <library>", "generator <family>" or "parts <kind>"."""
    turn = 1
    """Tracked objects are walked in this order. Arrays come first, so that they own their memory."""
    is_immutable = False
    """Whether a restore must put a new object in its place."""
    is_rebound = False
    """Whether each step makes a new one, and often a new container around it too."""
    can_rewind = True
    """Whether a loop that is using it follows a restore."""
    refusal: str | None = None
    """Why it can't be tracked or saved at all."""

    def matches(self, value: Any) -> bool:
        return False

    def capture(self, capture: Any, value: Any, path: str) -> Node:
        raise UnsupportedError(self.refusal)

    def plan_restore(self, plan: Any, node: Any, live: Any, path: str, place: int) -> Any:
        """The value that `path` is to have: `live` if it can be restored in place. Nothing may change yet."""
        raise NotImplementedError

    def plan_gradient(self, plan: Any, node: Any, value: Any) -> None:
        """In a resume, once an array's node has been bound to `value`."""

    def assign(self, plan: Any, value: Any, live: Any) -> Any:
        """As `plan_restore`, for a value that is in memory already."""
        return value

    def entries(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        """The keys and values in a container that can hold objects."""
        return None

    def plain(self, value: Any) -> Plain | None:
        """A quick way to know most arrays. It must agree with `describe`, which is asked where it gives None."""
        return None

    def arrays(self, value: Any) -> Iterable[tuple[Any, int]]:
        """The values in it that hold large arrays, each with the number of ranks that share its writing.

        It serves to guess a save's size, and must run none of the program's code.
        """
        return ((item, 1) for _, item in self.entries(value) or ())

    def paths(self, value: Any, path: str) -> Iterator[str]:
        """The paths of what lies in a live value, as its node would have them."""
        for key, item in self.entries(value) or ():
            if type(item) not in (int, float) or not isinstance(value, (list, tuple, deque)):
                yield join(path, key)
                yield from handler_of(item).paths(item, join(path, key))

    def note_start(self, given: Any, value: Any, path: str) -> None:
        """Tell a `Given` how the script has set the value up, before any restore."""
        given.note_entries(self.entries(value), path)

    def is_essential(self, value: Any) -> bool:
        """Whether a restore may neither drop nor replace it."""
        return False

    def count_non_finite(self, value: Any) -> int:
        """How many of the arrays that training changes in it hold a NaN or an infinity."""
        return 0

    def on_track(self, objects: Iterable[Any], undo: ExitStack) -> None:
        """Called with whatever is being tracked, of any kind. `undo` is closed when the Checkpointer is."""

    def readiness(self, tracked: Callable[[], Any], may_wait: bool) -> tuple[bool, bool]:
        """Whether some state is out of reach now, and whether a later step would give a better checkpoint."""
        return False, False


class ArrayHandler(TypeHandler):
    """A library's arrays. The engine moves their bytes, so it only has to describe and make them."""

    turn = 0

    def describe(self, value: Any) -> ArrayInfo:
        raise NotImplementedError

    def allocate(self, node: ArrayNode, shape: Sequence[int], like: Any = ABSENT, tracked: Any = None) -> Any:
        """An unfilled, writable array to replace `like`. With no `tracked` objects, it is for a reader."""
        raise NotImplementedError

    def allocate_like(self, like: Any, node: ArrayNode) -> Any:
        """The same, where `like` is spread over ranks, and the new one is to be spread alike."""
        raise NotImplementedError

    def finish(self, filled: Any, like: Any) -> Any:
        """If `is_immutable`: the value, from what `allocate` gave."""
        return filled

    def anchor(self, value: Any) -> Any:
        """What to hold a weak reference to, in order to know the array again after it is resized."""
        return value

    def is_sole_owner(self, value: Any) -> bool:
        """Whether nothing but `value` itself can reach its memory."""
        return False

    def note_start(self, given: Any, value: Any, path: str) -> None:
        given.note_array(value, path, self.anchor)

    def capture(self, capture: Any, value: Any, path: str) -> Node:
        return capture.array(value, path)[0]


_handlers: list[TypeHandler] = []
_by_type: dict[type, TypeHandler] = {}
_by_name: dict[str, TypeHandler] = {}
_waiting = dict(_LIBRARIES)
_loading = threading.RLock()


def _add(handlers: Sequence[TypeHandler]) -> None:
    for handler in handlers:
        _by_type.update(dict.fromkeys(handler.types, handler))
        _by_name.update(dict.fromkeys(handler.names, handler))
    _handlers[:] = [*handlers, *(each for each in _handlers if type(each) not in map(type, handlers))]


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
            _add(module.HANDLERS)
            del _waiting[library]


def handlers() -> list[TypeHandler]:
    """Those of all the libraries that the program has imported."""
    for library in [each for each in tuple(_waiting) if sys.modules.get(each)]:
        _load(library)
    return _handlers


def handler_of(value: Any) -> TypeHandler:
    """The handler of a live value. The last one takes anything, if only to refuse it."""
    if handler := _by_type.get(type(value)):
        return handler
    loaded = handlers()  # which may add to `_by_type`
    return _by_type.get(type(value)) or next(each for each in loaded if each.matches(value))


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


def array_handler(node: ArrayNode) -> ArrayHandler:
    """The handler that makes arrays like this one."""
    handler: Any = named(f"array {node['library'].partition(':')[0]}")
    return handler  # type: ignore[no-any-return]


def describe(value: Any) -> ArrayInfo | None:
    """`value` as an array, or None if it is no such thing."""
    handler = _by_type.get(type(value)) or handler_of(value)
    return handler.describe(value) if isinstance(handler, ArrayHandler) else None
