"""The two calls of CUDA's runtime that torch has no binding for."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_RELAXED, _NON_BLOCKING = 2, 1


@cache
def _function(name: str) -> Any:
    """From the runtime that torch has loaded, be it CUDA's or ROCm's. None if torch has it linked statically."""
    loaded = ctypes.CDLL(None)
    return getattr(loaded, f"cuda{name}", None) or getattr(loaded, f"hip{name}", None)


@contextmanager
def beside_captures() -> Iterator[None]:
    """Let this thread wait and pin while another captures a graph. By default, that would ruin the capture."""
    exchange = _function("ThreadExchangeStreamCaptureMode") or (lambda mode: None)
    mode = ctypes.pointer(ctypes.c_int(_RELAXED))
    exchange(mode)
    try:
        yield
    finally:
        exchange(mode)


def new_stream(cuda: Any, where: Any) -> Any:
    """A stream on the current device that nobody else gets. `torch.cuda.Stream` hands out the same 32 in turn."""
    create, handle = _function("StreamCreateWithFlags"), ctypes.c_void_p()
    if create is None or create(ctypes.pointer(handle), _NON_BLOCKING):
        return cuda.Stream(where)
    return cuda.ExternalStream(handle.value, where)
