"""The first thing that libcombined.so runs. It keeps Python from touching the program, and checks mpi4py."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import shlex
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from relume._drill.trace import PLAN_VARIABLE
from relume.errors import CheckpointError, _missing_extra

INTERFACE = 1
"""Raise this when the C source and this package no longer fit their earlier versions."""


def start(interface: int, owns_python: int, mpicc: bytes) -> int:
    """Import the engine. Returns 0, or prints the cause and returns -1."""
    try:
        if owns_python:
            _keep_to_ourselves()
        if interface != INTERFACE:
            raise CheckpointError("libcombined.so is from another version of Relume. Run `relume comb-install` again.")
        _check_mpi4py(os.fsdecode(mpicc))
        # NumPy's OpenBLAS would start a thread for each core in each rank, and the engine has no use for one.
        with _setting("OPENBLAS_NUM_THREADS", "1") if owns_python else nullcontext():
            importlib.import_module("relume._shim.calls")
        if PLAN_VARIABLE in os.environ:  # an isolated Python does not run the drill's sitecustomize
            importlib.import_module("relume._drill.probe").install()
    except CheckpointError as error:
        sys.stderr.write(f"relume: COMB_Init failed: {error}\n")
        return -1
    return 0


def _keep_to_ourselves() -> None:
    # Importing `signal` takes SIGINT from a program that has no handler, even in an isolated interpreter.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.setprofile(_block_signals)
    warnings.formatwarning = lambda message, *where, **more: f"relume: {message}\n"


def _block_signals(*event: object) -> None:
    """Runs once in each thread that we start, so that the program's handlers run on its own threads."""
    sys.setprofile(None)
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)


def _check_mpi4py(mpicc: str) -> None:
    try:
        import mpi4py
    except ImportError:
        raise _missing_extra("mpi", f"libcombined.so, in {sys.executable},") from None
    if "mpi4py.MPI" not in sys.modules:
        # By default it would start and end MPI, and change the program's error handlers.
        mpi4py.rc(initialize=False, finalize=False, errors="default")
    try:
        _check_linked_mpi()
        importlib.import_module("mpi4py.MPI")
        return
    except (ImportError, OSError, RuntimeError) as error:
        fault = str(error).partition("\n")[0]
    if variable := next((name for name in ("MPI4PY_MPIABI", "MPI4PY_LIBMPI") if name in os.environ), None):
        fault += f"; {variable} is set, so first try without that"
    raise CheckpointError(
        f"the mpi4py in {os.path.dirname(mpi4py.__file__)} does not fit this program's MPI ({fault}). To build one "
        f"that does: MPICC={shlex.quote(mpicc)} {shlex.quote(sys.executable)} -m pip install --force-reinstall "
        "--no-cache-dir --no-binary mpi4py mpi4py"
    )


def _check_linked_mpi() -> None:
    """Importing an mpi4py for another MPI crashes. Only loading its file does not."""
    if (found := importlib.util.find_spec("mpi4py.MPI")) is None:
        raise ImportError("it has no build for it")
    starts = (getattr(ctypes.CDLL(path), "PMPI_Init", None) for path in (found.origin, None))
    theirs, ours = (ctypes.cast(each, ctypes.c_void_p).value if each else None for each in starts)
    if theirs and theirs != ours:
        raise ImportError(f"{os.path.basename(found.origin or '')} is linked to another")


@contextmanager
def _setting(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
