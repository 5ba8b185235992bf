"""A cheap way to tell whether an object's data has changed."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash

_DEPTH, _ITEMS, _SAMPLES = 4, 256, 16
_MACHINERY = ("torch", "transformers", "accelerate", "datasets", "deepspeed", "logging", "threading", "queue", "tqdm")
"""Libraries whose objects hold caches and clocks, and no state of the program's."""
_NOT_DATA = (torch.utils.data.Dataset, types.ModuleType, types.FunctionType, type)


def fingerprint(value: Any, known: Collection[int] = ()) -> int:
    """A checksum of the data in `value`, but for the objects with the `id`s in `known`.

    Modules, tensors on a device and long containers are sampled, so a small change there may go unseen.
    """
    hasher = xxhash.xxh3_64()
    for part in _parts(value, known, 0):
        hasher.update(part)
    return hasher.intdigest()


def _parts(value: Any, known: Collection[int], depth: int) -> Iterator[Any]:
    if value is None or isinstance(value, (int, float, str, bytes, range, np.generic)):
        yield repr(value).encode()
    elif id(value) in known or depth > _DEPTH or isinstance(value, _NOT_DATA):
        return
    elif isinstance(value, np.ndarray):
        yield b"" if value.dtype.hasobject else value.tobytes()
    elif isinstance(value, torch.Tensor):
        yield _bytes_of(value, is_whole=value.is_cpu)
    elif isinstance(value, torch.nn.Module):
        own = [each for each in (*value.parameters(), *value.buffers()) if id(each) not in known]
        yield from (_bytes_of(each, is_whole=False) for each in own[:: len(own) // _ITEMS + 1])
    elif isinstance(value, (torch.Generator, np.random.Generator)):
        yield from _parts(value.get_state() if isinstance(value, torch.Generator) else value.bit_generator.state, (), 0)
    elif (items := _items(value)) is not None:
        yield str(len(items)).encode()
        listed = tuple(items)
        if len(listed) > _ITEMS and isinstance(listed[0], (int, float, np.number)):
            with suppress(TypeError):
                yield str(hash(listed)).encode()
        for each in listed[:: len(listed) // _ITEMS + 1]:
            yield from _parts(each, known, depth + 1)


def _items(value: Any) -> Collection[Any] | None:
    if isinstance(value, (list, tuple, set, deque)):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, torch.optim.Optimizer):
        return value.state.values()
    is_machinery = type(value).__module__.partition(".")[0] in _MACHINERY and not isinstance(
        value, torch.utils.data.Sampler
    )
    return vars(value).values() if hasattr(value, "__dict__") and not is_machinery else None


def _bytes_of(tensor: Any, *, is_whole: bool) -> Any:
    # This rank's part, where DeepSpeed or FSDP2 has split it.
    local = getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor))
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout is not torch.strided or local.is_meta:
        return b""
    flat = local.detach().reshape(-1)
    taken = flat if is_whole else flat[:: len(flat) // _SAMPLES + 1]
    return taken.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy() if len(flat) else b""
