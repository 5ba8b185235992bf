"""What can be told of a class without running its code: whose it is, and what its objects hold."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import inspect
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])
NAMESPACES = (SimpleNamespace, argparse.Namespace)
_DATASETS = (
    *("torch.utils.data.dataset.Dataset", "datasets.", "tokenizers.", "tiktoken.", "sentencepiece."),
    "transformers.tokenization_utils_base.",
)
_HEAP_TYPE = 1 << 9
_MERE_PLUMBING = ("dataclasses", "random", "numpy", "attr", "pydantic")
"""The packages whose `__getstate__` says nothing about what is state."""
_LOSSY = (
    "gymnasium.utils.ezpickle.EzPickle",
    "stable_baselines3.common.vec_env.vec_normalize.VecNormalize",
    "emcee.ensemble.EnsembleSampler",
    "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook.PowerSGDState",
)
"""Classes whose pickling is known to drop live state, or to change the object. Their attributes are saved instead."""

own_packages = {"__main__"}
"""The program's own, wherever they are installed."""


def is_library(module: str | None) -> bool:
    """Whether the module of that name is Python's, Relume's or an installed library's, and not the program's."""
    package = str(module).partition(".")[0]
    if package in own_packages:
        return False
    found = sys.modules.get(package)
    where = str(getattr(found, "__file__", None) or getattr(found, "__path__", ""))
    is_usual = package == "relume" or package in sys.stdlib_module_names or "-packages/" in where
    return is_usual or _is_installed(where)


@functools.cache
def _is_installed(file: str) -> bool:
    """Whether an installer has put a top-level module's file there, as `pip install --target` does in any folder."""
    path = Path(file)
    if not path.is_absolute():
        return False
    folder = path.parent.parent if path.stem == "__init__" else path.parent
    return path.relative_to(folder).as_posix() in _installed_in(folder)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The files of the top two levels that the distributions in a folder list as theirs."""
    files: set[str] = set()
    with suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            names = (line.partition(",")[0] for line in record.read_text("utf-8", "replace").splitlines())
            files.update(name for name in names if name.count("/") < 2)
    return files


def is_dataset(value: Any) -> bool:
    """Tokenizers count too, since they change only in their caches."""
    return descends(type(value), _DATASETS)


def is_python(kind: type) -> bool:
    """Whether a class statement has made it, and it adds no compiled state to its first compiled base."""
    base = next(each for each in kind.__mro__ if type(vars(each).get("__new__")) is type(object.__new__))
    return (
        bool(kind.__flags__ & _HEAP_TYPE)
        and base.__module__ in ("builtins", "collections", "_random", "numpy")
        and base is not kind
    )


def full_name(named: Any) -> str:
    """Of a class or a function."""
    return f"{getattr(named, '__module__', None)}.{getattr(named, '__qualname__', '')}"


def by_name(module: str, name: str) -> Any:
    """What a module that has been imported holds under a dotted name, or None."""
    found: Any = sys.modules.get(module)
    for part in filter(None, name.split(".")):
        # A module's `__getattr__` may import another.
        found = getattr(found, part, None) if isinstance(found, type) else getattr(found, "__dict__", {}).get(part)
    return found


def public_name(kind: type) -> str | None:
    """How a script can spell a class, once it has imported the module in front. None if it can't."""
    parts = kind.__module__.split(".")
    if parts == ["__main__"] or "<locals>" in kind.__qualname__:
        return kind.__name__
    modules = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    return next((f"{each}.{kind.__qualname__}" for each in modules if by_name(each, kind.__qualname__) is kind), None)


class Layout(NamedTuple):
    """How the objects of one class hold their state."""

    slots: dict[str, Any]
    declared: tuple[str, ...]
    """A dataclass's fields."""
    is_plain: bool
    """Whether they hold nothing but their attributes."""
    getstate: Any
    setstate: Any
    """These two are None unless the class has its own."""
    is_simple: bool
    """Whether all their state is their `__dict__`, as it is."""
    has_finalizer: bool


def _own_method(kind: type, name: str) -> Any:
    owner = next((each for each in kind.__mro__ if name in vars(each)), object)
    method = vars(owner).get(name)
    if type(method) is not FunctionType or full_name(owner) in _LOSSY:
        return None
    return None if str(method.__module__).partition(".")[0] in _MERE_PLUMBING else method


def by_class(function: _F) -> _F:
    """A bounded cache for a function of a class."""
    return cast(_F, functools.lru_cache(maxsize=4096)(function))


@by_class
def descends(kind: type, prefixes: tuple[str, ...]) -> bool:
    return any(full_name(each).startswith(prefixes) for each in kind.__mro__)


@by_class
def layout(kind: type) -> Layout:
    if kind is CellType:  # a closure's variable
        return Layout({"cell_contents": vars(kind)["cell_contents"]}, (), True, None, None, False, False)
    tables = (vars(each) for each in reversed(kind.__mro__) if "__slots__" in vars(each))
    found = [(name, slot) for table in tables for name, slot in table.items() if type(slot) is MemberDescriptorType]
    slots = dict(found)  # a subclass may declare one again
    declared = tuple(each.name for each in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()
    words = len(found) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    is_plain = kind in NAMESPACES or (
        bool(kind.__flags__ & _HEAP_TYPE)
        and kind.__basicsize__ <= object.__basicsize__ + words * struct.calcsize("P")
        and not kind.__itemsize__
    )
    getstate, setstate = _own_method(kind, "__getstate__"), _own_method(kind, "__setstate__")
    is_simple = bool(kind.__dictoffset__) and not (slots or getstate or setstate or hasattr(kind, "__orig_bases__"))
    return Layout(slots, declared, is_plain, getstate, setstate, is_simple, hasattr(kind, "__del__"))


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds, in declared fields, slots and its `__dict__`."""
    kind: type = type(value)
    slots, declared, _, _, _, is_simple, _ = layout(kind)
    if is_simple and (not declared or all(map(value.__dict__.__contains__, declared))):
        return dict(value.__dict__)
    found = {name: getattr(value, name) for name in declared if hasattr(value, name)}
    for name, slot in slots.items():
        with suppress(AttributeError, ValueError):  # it has no value
            found[name] = slot.__get__(value)
    if kind.__dictoffset__ and vars(value) is not value:
        found.update(vars(value))
    found.pop("__orig_class__", None)
    return found


def set_attributes(value: Any, items: Mapping[str, Any], drop: Iterable[str] = ()) -> Any:
    """Set some of an object's attributes, and delete others. No property of a plain class is run."""
    kind: type = type(value)
    slots, declared = layout(kind)[:2]
    for name in drop:
        with suppress(AttributeError):  # a declared field may be the class's own
            slots[name].__delete__(value) if name in slots else vars(value).pop(name, None)
    if items and not (slots or declared) and type(own := value.__dict__) is dict:
        own.update(items)
        return value
    for name, item in items.items():
        if name in slots:
            slots[name].__set__(value, item)
        elif name in declared and inspect.isdatadescriptor(getattr(kind, name, None)):
            object.__setattr__(value, name, item)
        else:
            value.__dict__[name] = item
    return value


def submodules(value: Any) -> list[Any]:
    """All that lie in a torch module, at any depth, and the module itself. For any other value, none."""
    return list(value.modules()) if isinstance(getattr(value, "__dict__", {}).get("_modules"), dict) else []


def is_cache(kind: type, name: str) -> bool:
    """Whether an attribute is something that its class works out again, or a library's private affair."""
    if isinstance(inspect.getattr_static(kind, name, None), functools.cached_property):
        return True
    return name.startswith("_") and is_library(kind.__module__)


def inner_code(code: CodeType) -> Iterator[CodeType]:
    """That of the functions which are defined inside one, at any depth."""
    for each in code.co_consts:
        if type(each) is CodeType:
            yield each
            yield from inner_code(each)


def _names_in(code: CodeType) -> Iterator[str]:
    for part in (code, *inner_code(code)):
        yield from part.co_names
        for each in part.co_consts:
            yield from (text for text in (each if type(each) is tuple else (each,)) if type(text) is str)


def names_in(function: Any) -> frozenset[str]:
    """The names that a function uses. One that is compiled, such as `vars`, stands for itself."""
    code = getattr(function, "__code__", None)
    return frozenset(_names_in(code) if code else [getattr(function, "__name__", "")])


def _functions(member: Any) -> list[FunctionType]:
    parts = (member.fget, member.fset) if isinstance(member, property) else (getattr(member, "__func__", member),)
    return [inspect.unwrap(each) for each in parts if type(each) is FunctionType]


@by_class
def mentioned(kind: type, *methods: str) -> frozenset[str]:
    """The names that those methods use, themselves or through others of the class."""
    found, waiting = set(), list(methods)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            for function in (each for base in kind.__mro__ for each in _functions(vars(base).get(name))):
                waiting += _names_in(function.__code__) if hasattr(function, "__code__") else ()
    return frozenset(found)


@by_class
def mentioned_by_program(kind: type) -> frozenset[str]:
    """The names that the program's own part of a class uses."""
    members = (each for base in kind.__mro__ if not is_library(base.__module__) for each in vars(base).values())
    functions = (each for member in members for each in _functions(member) if hasattr(each, "__code__"))
    return frozenset(name for each in functions for name in _names_in(each.__code__))
