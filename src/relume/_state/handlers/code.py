"""Code and handles: functions, classes, modules, loggers, locks, pools and the like. They stay the script's.

A node says only which one it was: the script's own at its origin, or else one that the program has under a name.
"""

from __future__ import annotations

import functools
import io
import sys
import types
import weakref
from typing import Any

import numpy as np

from relume._state import classes, registry
from relume._state.capture import IGNORED, Capture
from relume._state.decode import Decoder
from relume._state.handlers import reduced
from relume._state.nodes import ABSENT, Node, UnsupportedError
from relume._state.restore_plan import RestorePlan

_CODE = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType, types.CodeType),
    *(types.GenericAlias, types.UnionType, np.ufunc, functools.partial, property, staticmethod, classmethod),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MappingProxyType),
    *(weakref.ref, weakref.finalize, *weakref.ProxyTypes, type(...), type(NotImplemented)),
)
_HANDLES = (
    *("threading", "_thread", "concurrent", "asyncio", "socket", "subprocess", "tempfile", "contextlib", "typing"),
    *(f"multiprocessing.{each}" for each in ("pool", "synchronize", "context", "process", "connection", "queues")),
    *("logging", "loguru", "tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX", "torch.utils.tensorboard"),
    *("mpi4py", "relume.checkpointer", "relume._engine", "relume.torch._iterator", "torch.utils.hooks", "_abc"),
)
"""The modules whose objects belong to the process."""
_STREAMS = ("stdout", "stderr", "stdin")


@classes.by_class
def _is_handle(kind: type) -> bool:
    is_listed = any(f"{kind.__module__}.".startswith(f"{each}.") for each in _HANDLES)
    return kind is object or (is_listed and kind.__name__ not in ("local", "_local"))


def _name_of(value: Any) -> list[str] | None:
    """The module and the name under which the program has it."""
    if isinstance(value, types.ModuleType):
        return [value.__name__, ""] if sys.modules.get(value.__name__) is value else None
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    names = [("sys", each) for each in _STREAMS] + [("builtins", "Ellipsis"), ("builtins", "NotImplemented")]
    if type(name) is str:
        module = getattr(value, "__module__", None)
        short = name.rpartition(".")[2]
        homes = [str(module)] * (type(module) is str) + ["numpy", "numpy.random", "scipy.special", "torch", "random"]
        names = [(home, each) for home in homes for each in (name, short)]
    for module, name in names:
        found = classes.by_name(module, name)
        if found is value or (type(found) is type(value) is types.MethodType and found == value):
            return [module, name]
    return None


def _text(value: Any) -> str:
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return name if type(name) is str else f"a {type(value).__name__}"


class CodeHandler(registry.TypeHandler):
    """Whatever is no data."""

    names = ("code",)
    is_code, is_immutable, has_identity = True, True, False

    def matches(self, value: Any) -> bool:
        kind: type = type(value)
        if issubclass(kind, _CODE) or _is_handle(kind):
            return True
        if issubclass(kind, io.IOBase) and not issubclass(kind, (io.StringIO, io.BytesIO)):
            # Where a file is being read, its position is state.
            return value.closed or value.writable() or any(value is getattr(sys, each) for each in _STREAMS)
        is_compiled = not classes.layout(kind).is_plain and classes.is_library(kind.__module__)
        return callable(value) and is_compiled and (hasattr(value, "__name__") or kind.__name__ == "fortran")

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        node, origins = {"type": "code", "text": _text(value)}, capture.origins
        node |= {"name": name} if (name := _name_of(value)) else {}  # type: ignore[dict-item]
        entry = origins and origins.of(value)
        if origins and not entry and not name and type(value) is types.FunctionType and not value.__closure__:
            if (entry := origins.by_code.get(value.__code__)) and not (value.__defaults__ or value.__kwdefaults__):
                return node | {"own": True, "origin": entry.label}
            entry = None
        if entry:
            entry.keep()
        if entry or origins is None or (capture.is_in_state_dict and not name):
            return node | {"own": True}
        if name:
            return node
        if reduced.can_make(value, origins):
            return capture.once(reduced.HANDLER, value, path)
        raise UnsupportedError(
            f"is {node['text']}, which the run has made, so that a restarted script could not find it. Make it before "
            "resume(), or define it at the top level of a module"
        )

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        found = classes.by_name(*node["name"]) if "name" in node else None
        if found is None and decoder.is_strict:
            what = ".".join(filter(None, node["name"])) if "name" in node else node["text"]
            raise UnsupportedError(f"was {what}, which this program does not have. Make or import it before resume()")
        # A file must not get at the program's data, such as its environment, by naming it.
        return found if found is None or self.matches(found) or reduced.is_singleton(found) else None

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if live is ABSENT and node == IGNORED:
            return None
        is_own = node.get("own") or "name" not in node
        return live if is_own and live is not ABSENT else self.decode(plan.decoder, node, path)
