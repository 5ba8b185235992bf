"""torch.save's format, through torch's restricted loader alone."""

from __future__ import annotations

import io
import pickle
import re
import warnings
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from relume._convert.lazy import LazyTensor
from relume._format.document import FormatError
from relume._format.manifest import MAX_DEPTH
from relume._state.handlers.torch.tensors import describe
from relume._state.nodes import UnsupportedError
from relume.errors import CheckpointError


def load(source: str | bytes, name: str, *, is_mapped: bool = False) -> Any:
    """`torch.load` of a path or of bytes, with `weights_only`. Errors call it `name`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            return torch.load(file, map_location="cpu", weights_only=True, mmap=is_mapped)
    except PermissionError:
        raise
    except Exception as error:  # a broken pickle or zip can raise anything
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise CheckpointError(
                f"{name} holds a {refused[1]}, which torch's restricted loader refuses since loading it could run "
                "code. If you trust the file, load it yourself and save it again with only tensors and plain values."
            ) from None
        cause = "it is not a pickle of plain data" if isinstance(error, pickle.UnpicklingError) else str(error)
        raise FormatError(f"torch can't read {name} ({cause.partition('. ')[0][:200] or 'it is cut short'})") from None


def with_lazy_tensors(value: Any, known: dict[Hashable, LazyTensor] | None = None, depth: int = 0) -> Any:
    """`value` with a `LazyTensor` for each tensor, and the same one for tensors that are the same memory."""
    known = {} if known is None else known
    if depth > MAX_DEPTH:
        raise FormatError("its values are nested too deeply, or contain themselves")
    if isinstance(value, torch.Tensor):
        return value if value.is_sparse else _lazy_tensor(value, known)
    if isinstance(value, dict) and not isinstance(value, Counter):
        return type(value)((key, with_lazy_tensors(each, known, depth + 1)) for key, each in value.items())
    if type(value) in (list, tuple):
        return type(value)(with_lazy_tensors(each, known, depth + 1) for each in value)
    return value


def _lazy_tensor(tensor: torch.Tensor, known: dict[Hashable, LazyTensor]) -> LazyTensor:
    try:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UnsupportedError(f"is a {type(tensor).__name__}, so one rank's part; save the whole with DCP")
        live = describe(tensor.detach())
    except UnsupportedError as error:
        raise CheckpointError(f"a tensor of shape {list(tensor.shape)} {error}") from None
    [(offset, memory)] = live.blocks
    whole = LazyTensor(live.dtype, live.item_bytes, live.shape, [((offset, live.shape), memory.read)])
    return known.setdefault(live.identity, whole) if whole.size_bytes else whole
