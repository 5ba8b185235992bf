"""The calls of libcombined.so, from C's values to those of `relume.comb`."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from relume import comb
from relume.errors import CheckpointError

_turn = threading.RLock()


def _init(comm: int, config: bytes | None) -> int:
    # With no path it must still take part, so that all ranks fail together.
    return comb.COMB_Init(MPI.Intracomm.f2py(comm), os.fsdecode(config or b""))


def _protect(address: int, size_bytes: int) -> int:
    if size_bytes > sys.maxsize - address:
        status = comb._failed(
            "COMB_Protect", CheckpointError(f"size is {size_bytes}. Was it negative? Give the buffer's size in bytes.")
        )
    elif size_bytes and not address:
        status = comb._failed("COMB_Protect", CheckpointError("data is NULL, or not allocated. Allocate it first."))
    else:
        status = comb.COMB_Protect((ctypes.c_ubyte * size_bytes).from_address(address) if size_bytes else bytearray())
    if status != comb.COMB_SUCCESS and comb._state is not None:
        # C programs often ignore the status, and would one day restart with that buffer left as it was.
        comb._state.refusal = "a COMB_Protect has failed, so the checkpoint would lack a buffer. Correct that call."
    return status


def _recover() -> int:
    status, version = comb.COMB_Recover()
    return version if status == comb.COMB_SUCCESS else status


def _finalize(cleanup: int) -> int:
    if MPI.Is_finalized():
        return comb._failed(
            "COMB_Finalize",
            CheckpointError("it comes after MPI_Finalize, so the files are kept. Call it before MPI_Finalize."),
        )
    return comb.COMB_Finalize(cleanup)


def _before_mpi_ends() -> int:
    """Finish what a program with no `COMB_Finalize` has under way. Python's own exit never comes."""
    state, comb._state = comb._state, None
    if state is not None:
        state.job.end()
    return comb.COMB_SUCCESS


_CALLS: dict[str, Callable[..., int]] = {
    "COMB_Init": _init,
    "COMB_Protect": _protect,
    "COMB_Recover": _recover,
    "COMB_Checkpoint": comb.COMB_Checkpoint,
    "COMB_Finalize": _finalize,
    "MPI_Finalize": _before_mpi_ends,
}


def call(name: str, *arguments: Any) -> int:
    """Make one call at a time, whichever thread asks. A negative answer is a failure."""
    with _turn:
        return _CALLS[name](*arguments)
