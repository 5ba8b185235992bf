"""A pickle as an inert record of what it asks for. Nothing that it names is imported or called."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

from relume._format.document import FormatError
from relume.errors import CheckpointError

_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}
_CLASS_MAKERS = ("getattr", "_load_type", "_create_type", "_create_namedtuple", "_make_skeleton_class", "_builtin_type")
"""Pickle, dill and cloudpickle call these to get a class, and the unpickler insists that it is one."""


class Call:
    """A call that a pickle asks for, with all that it would do to the result. Each name has its own subclass."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]
    entries: list[tuple[Any, Any]]

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        if cls.name.rpartition(".")[2] in _CLASS_MAKERS:
            parts = (name_of(each) or each for each in arguments[:2])
            return stand_in(".".join(each for each in parts if type(each) is str) or cls.name)
        call = super().__new__(cls)
        call.arguments, call.state, call.items, call.entries = arguments, None, [], []
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def __call__(self, *arguments: Any) -> Any:
        return stand_in(f"{self.name}()")(*arguments)

    def extend(self, items: Iterable[Any]) -> None:
        self.items += items


def stand_in(name: str) -> type[Call]:
    """What stands for the class or function of that name."""
    return type("Call", (Call,), {"name": name})


def name_of(value: Any) -> str | None:
    """The name of the class or function that `value` stands for, if it stands for one."""
    return value.name if isinstance(value, type) and issubclass(value, Call) else None


def load(file: IO[bytes], refer: Callable[[Any], Any] | None = None, answer: Callable[[str], Any] = stand_in) -> Any:
    """The next pickle in `file`. `refer` gives what stands for a value that lies outside it."""

    class Unpickler(pickle.Unpickler):
        """An unpickler that imports nothing: `answer` says what each name stands for."""

        def find_class(self, module: str, name: str) -> Any:
            return answer(f"{_MODULES.get(module, module).replace('numpy._core', 'numpy.core')}.{name}")

        def persistent_load(self, reference: Any) -> Any:
            return (refer or stand_in("reference to another file"))(reference)

    try:
        return Unpickler(file, encoding="utf-8", errors="surrogateescape").load()  # Python 2 has bytes in its strings
    except (OSError, CheckpointError):
        raise
    except Exception as error:  # a broken pickle can raise anything
        raise FormatError(f"its pickle is cut short or garbled ({str(error)[:100] or type(error).__name__})") from None
