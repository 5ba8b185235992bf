"""Seeds derived from a loader's position, and drawing under them without disturbing the global generators."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

_LOW_32 = (1 << 32) - 1


def derive_seed(*parts: int | str) -> int:
    """128 bits that depend on nothing but `parts`."""
    return xxhash.xxh3_128_intdigest("/".join(map(str, parts)).encode())


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch on the CPU."""
    # All three are Mersenne Twisters, so equal seeds would give related draws.
    random.seed(seed >> 64)
    np.random.seed(seed >> 32 & _LOW_32)
    torch.default_generator.manual_seed(seed & _LOW_32)  # torch.manual_seed would reset the devices too


@contextmanager
def forked_generators(seed: int) -> Iterator[None]:
    """Seeds the global generators of Python, NumPy and torch, and afterwards puts them back."""
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":  # NumPy sets it word by word, far faster from a list
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    torch_state = torch.default_generator.get_state()
    try:
        seed_generators(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.default_generator.set_state(torch_state)
