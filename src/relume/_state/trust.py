"""Whose code a restore may run. A file alone never chooses that.

It is the code of a class of which the script itself has tracked an object, and that of a few libraries' classes which
only hold values.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from relume._state import classes

_OF_VALUES = {
    "builtins": (
        *("BaseException", "slice", "list_reverseiterator"),
        *(f"{each}_iterator" for each in ("list", "tuple", "range", "str", "str_ascii", "bytes")),
    ),
    "datetime": ("date", "time", "timedelta", "tzinfo"),
    "functools": ("partial",),
    "io": ("StringIO", "BytesIO"),
    "_io": ("StringIO", "BytesIO"),
    "itertools": ("count", "cycle", "repeat"),
    "operator": ("itemgetter",),
    "pathlib": ("PurePath",),
    "re": ("Pattern",),
    "uuid": ("UUID",),
    "zoneinfo": ("ZoneInfo",),
    "pytz": ("tzinfo",),
    "pyarrow": ("Array", "ChunkedArray", "DataType", "Buffer"),
    "pandas": (
        *("NDFrame", "Index", "ExtensionArray", "ExtensionDtype", "BlockManager", "SingleBlockManager", "Block"),
        *("Timestamp", "Timedelta", "Period", "Interval", "BaseOffset", "NaTType", "BlockPlacement", "SparseIndex"),
    ),
}
"""By package: the classes that only hold values, with their subclasses in that package."""
_MAKERS = {
    "builtins": ("iter", "reversed"),
    "copyreg": ("__newobj__", "_reconstructor"),
    "re": ("_compile",),
    "zoneinfo": ("ZoneInfo._unpickle",),
    "pytz": ("_p", "_UTC", "FixedOffset"),
    "pyarrow": ("_restore_array", "chunked_array", "type_for_alias", "py_buffer"),
    "pandas": (
        *("_new_Index", "_new_DatetimeIndex", "_new_PeriodIndex", "_new_IntervalIndex", "_unpickle_block"),
        *("_unpickle_timestamp", "_timedelta_unpickle", "_nat_unpickle", "__nat_unpickle"),
    ),
}
"""By package: the functions with which those are made."""
_TOO_WIDE = ("builtins", "numpy", "torch", "pandas", "jax", "jaxlib")


def _package(named: Any) -> str:
    return str(getattr(named, "__module__", None)).partition(".")[0]


def import_if_known(module: str) -> None:
    """Import one of the packages above, which a program may have left to the run."""
    if (package := module.partition(".")[0]) in _OF_VALUES:
        with suppress(ImportError):
            importlib.import_module(package)


def holds_only_values(kind: type) -> bool:
    bases = _OF_VALUES.get(_package(kind), ())
    return any(each.__name__ in bases for each in kind.__mro__) if bases else False


def is_trusted(kind: type, tracked: Collection[type]) -> bool:
    """`tracked` are the classes of the script's own objects. A library's compiled parts go with its tracked objects."""
    if kind in tracked or holds_only_values(kind):
        return True
    if setstate := classes.layout(kind).setstate:
        return any(classes.layout(each).setstate is setstate for each in tracked)
    package = _package(kind)
    is_part = not classes.layout(kind).is_plain and package not in _TOO_WIDE and package not in sys.stdlib_module_names
    return is_part and any(_package(each) == package for each in tracked)


def refusal(name: str) -> str:
    """What to say of a saved object whose class is not trusted."""
    return f"was a {name}, whose own code runs only if the script tracks such an object. Make one before resume()"


def may_make(module: str, name: str, maker: Any, kind: type, tracked: Collection[type]) -> bool:
    """Whether the function or class of that name may be called, to make an object of a trusted `kind`."""
    if isinstance(maker, type):
        return is_trusted(maker, tracked)
    if name in _MAKERS.get(module.partition(".")[0], ()):
        return True
    is_beside = module.partition(".")[0] == _package(kind) and callable(maker)
    return is_beside and (name.startswith("__pyx_unpickle_") or (name == "newObj" and module == kind.__module__))
