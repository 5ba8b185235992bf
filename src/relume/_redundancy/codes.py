"""The arithmetic of one stripe: XOR by NumPy, Reed-Solomon by ISA-L."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from relume._format.redundancy import Scheme
from relume._storage import Bytes
from relume.errors import _missing_extra

# pyeclib copies what it is given, and is several times faster while that stays in the cache.
_SEGMENT_BYTES = 64 << 10
_creating = threading.Lock()


def require_reed_solomon() -> Any:
    """pyeclib's driver class, or an error that names the extra to install."""
    try:
        from pyeclib.ec_iface import ECDriver
    except ImportError as error:
        raise _missing_extra("rs", "Reed-Solomon redundancy") from error
    return ECDriver


@lru_cache(maxsize=None)  # noqa: UP033 - a driver must not be destroyed while another thread uses one
def _driver(data: int, parity: int) -> Any:
    with _creating:
        # Unlike ISA-L's Vandermonde matrix, its Cauchy matrix decodes from any `data` survivors.
        return require_reed_solomon()(k=data, m=parity, ec_type="isa_l_rs_cauchy")


@lru_cache(maxsize=16)
def _fragment_heads(data: int, parity: int, size_bytes: int) -> list[bytes]:
    """pyeclib wants a head on each fragment. It depends on sizes alone, so we don't store it."""
    return [fragment[:-size_bytes] for fragment in _driver(data, parity).encode(bytes(data * size_bytes))]


def _xor(cells: Sequence[Bytes], out: Bytes) -> None:
    words = [cell.view(np.uint64) for cell in cells]
    total = out.view(np.uint64)
    np.bitwise_xor(words[0], words[1] if len(words) > 1 else np.uint64(0), out=total)
    for more in words[2:]:
        np.bitwise_xor(total, more, out=total)


def encode(scheme: Scheme, cells: Sequence[Bytes], outs: Sequence[Bytes]) -> None:
    """Compute the parity cells of a stripe of equally long data cells."""
    if scheme.parity == 1:
        _xor(cells, outs[0])
        return
    driver = _driver(scheme.data, scheme.parity)
    sources, targets = [cell.data for cell in cells], [out.data for out in outs]
    for start in range(0, len(outs[0]), _SEGMENT_BYTES):
        end = min(start + _SEGMENT_BYTES, len(outs[0]))
        fragments = driver.encode(b"".join([source[start:end] for source in sources]))
        for target, fragment in zip(targets, fragments[scheme.data :], strict=True):
            target[start:end] = memoryview(fragment)[start - end :]


def decode(scheme: Scheme, known: Mapping[int, Bytes], slot: int, out: Bytes) -> None:
    """Compute data cell `slot` from `scheme.data` other cells, by slot; parity slots follow data slots."""
    if scheme.parity == 1:
        _xor(list(known.values()), out)
        return
    driver = _driver(scheme.data, scheme.parity)
    for start in range(0, len(out), _SEGMENT_BYTES):
        part = out[start : start + _SEGMENT_BYTES]
        heads = _fragment_heads(scheme.data, scheme.parity, len(part))
        fragments = [heads[at] + cell[start : start + len(part)].tobytes() for at, cell in known.items()]
        part[:] = np.frombuffer(driver.decode(fragments), np.uint8, len(part), slot * len(part))
