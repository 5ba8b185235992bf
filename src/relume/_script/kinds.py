"""What sort of thing a value of the script's is, as far as a checkpoint goes."""

from __future__ import annotations

import functools
import gc
import io
from collections import deque
from collections.abc import Callable
from itertools import islice
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from relume._state import classes, registry
from relume._state.appended import output_of
from relume._state.fingerprints import is_generator
from relume._state.origins import is_plain
from relume._state.values import JSON_TYPES

BY_NATURE = ("optimizer", "scheduler", "generator", "module", "loader", "stateful")
"""The kinds that are state whatever the script does with them."""
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_OUTPUT = (
    "logging.Handler",
    "matplotlib.",
    "_csv.",
    "csv.",
    "h5py.",
    "torch.profiler.",
    "torch.autograd.profiler.",
    "progressbar.",
)
_OURS = ("relume.checkpointer.", "relume._engine.", "relume._group.", "relume._checkpoint.", "relume.Checkpoint")
_MAX_REFERENTS, _MAX_ITEMS = 300, 64


def is_own(value: Any) -> bool:
    """Whether its class is the script's, or derives from one that is."""
    return any(not classes.is_library(kind.__module__) for kind in type(value).__mro__)


def is_foreign(value: Any) -> bool:
    """Whether it is a library's object, of no kind that is known here."""
    is_known = isinstance(value, (*CONTAINERS, *classes.NAMESPACES, type, FunctionType, MethodType)) or is_plain(value)
    return not (is_known or is_own(value) or kind_of(value) or registry.handler_of(value).arrays)


def kind_of(value: Any) -> str | None:
    """One of `BY_NATURE`, or None."""
    kind, handler = type(value), registry.handler_of(value)
    for name in {"module", "optimizer"}.intersection(handler.names):
        return name
    if is_generator(handler):
        return "generator"
    is_stateful = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    names = " ".join(each.__name__ for each in kind.__mro__)
    if is_stateful and "Schedule" in names:
        return "scheduler"
    if "DataLoader" in names or (is_stateful and ("Loader" in names or "Sampler" in names)):
        return "loader"
    if hasattr(kind, "__next__") and not hasattr(kind, "read"):
        return "loader"
    return "stateful" if is_stateful else None


def _is_outlet(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return value.closed or value.writable()
    is_plumbing = type(value) is object or callable(value) or isinstance(value, ModuleType)
    is_plumbing |= type(value).__module__ in ("_thread", "threading", "contextlib", "typing", "logging", "mpi4py.MPI")
    return classes.descends(type(value), _OUTPUT) or (registry.handler_of(value).is_code and not is_plumbing)


def is_handle(value: Any) -> bool:
    """Whether its type alone shows it to be an output, code, or a part of Relume."""
    is_listed = classes.descends(type(value), (*_OUTPUT, *_OURS))
    return is_listed or output_of(value) is not None or registry.handler_of(value).is_code


def is_output(value: Any) -> bool:
    """Whether it is a handle, or a logger, a progress bar or a figure: something that only takes what the job says."""
    if is_handle(value):
        return True
    if isinstance(value, CONTAINERS) or _is_state(value):
        return False
    parts = classes.attributes(value).values()
    others = [each for each in parts if type(each) in JSON_TYPES or not _is_outlet(each)]
    if len(others) == len(parts):
        return False
    tables = [each.values() if isinstance(each, dict) else each for each in others if isinstance(each, CONTAINERS)]
    items = [item for each in tables for item in islice(each, _MAX_ITEMS)] if is_own(value) else []
    return not any(map(_is_state, others + items))


def _is_state(value: Any) -> bool:
    return bool(kind_of(value) or registry.handler_of(value).arrays)


def file_behind(value: Any) -> Any:
    """The file that a writer of the `csv` module appends to, or None."""
    if not classes.descends(type(value), ("_csv.", "csv.")):
        return None
    methods = gc.get_referents(getattr(value, "writer", value))
    return next(filter(output_of, (getattr(each, "__self__", None) for each in methods)), None)


def grows(value: Any) -> bool:
    """Whether it is a compressed file that is being written, or an h5py dataset that can be made longer."""
    if classes.descends(type(value), ("h5py._hl.dataset.",)):
        return bool(value) and value.file.mode != "r" and None in value.maxshape
    inner = value.buffer if type(value) is io.TextIOWrapper else value
    return (
        classes.descends(type(inner), ("gzip.", "bz2.", "lzma.")) and isinstance(inner, io.IOBase) and _is_outlet(inner)
    )


def bound_to(value: Any) -> list[Any]:
    """The objects that a bound method, a partial or a closure works on."""
    if isinstance(value, functools.partial):
        return [*bound_to(value.func), *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        return [each for cell in value.__closure__ or () for each in gc.get_referents(cell)]
    return [value.__self__] if isinstance(value, (MethodType, BuiltinMethodType)) else []


def draws_on(iterator: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether an iterator has such a loader behind it, or the steps of a Checkpointer."""
    waiting = deque([iterator])
    for _ in range(_MAX_REFERENTS):
        if not waiting:
            break
        if classes.descends(type(each := waiting.popleft()), _OURS) or (kind_of(each) == "loader" and is_wanted(each)):
            return True
        if not isinstance(each, (type, ModuleType, FunctionType, FrameType)) and not classes.is_dataset(each):
            waiting += gc.get_referents(each)[:64]
    return False
