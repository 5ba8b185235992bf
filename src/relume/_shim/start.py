"""The first thing that libcombined.so runs. It keeps Python from touching the program, and checks mpi4py."""

from __future__ import annotations

import importlib
import os
import shlex
import signal
import sys
import threading
import warnings

from relume.errors import CheckpointError, _missing_extra

INTERFACE = 1
"""Raise this when the C source and this package no longer fit their earlier versions."""


def start(interface: int, owns_python: int, world_handle: int, mpicc: bytes) -> int:
    """Import the engine. Returns 0, or prints the cause and returns -1."""
    try:
        if owns_python:
            _keep_to_ourselves()
        if interface != INTERFACE:
            raise CheckpointError("libcombined.so is from another version of Relume. Run `relume comb-install` again.")
        _check_mpi4py(world_handle, os.fsdecode(mpicc))
        _import_engine()
    except CheckpointError as error:
        sys.stderr.write(f"relume: COMB_Init failed: {error}\n")
        return -1
    return 0


def _keep_to_ourselves() -> None:
    # Importing `signal` takes SIGINT from a program that has no handler, even in an isolated interpreter.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.setprofile(_block_signals)
    warnings.formatwarning = lambda message, *place, **more: f"relume: {message}\n"


def _block_signals(*event: object) -> None:
    """Runs once in each thread that we start, so that the program's handlers run on its own threads."""
    sys.setprofile(None)
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)


def _check_mpi4py(world_handle: int, mpicc: str) -> None:
    try:
        import mpi4py
    except ImportError:
        raise _missing_extra("mpi", f"libcombined.so, in {sys.executable},") from None
    if "mpi4py.MPI" not in sys.modules:
        # By default it would change the program's error handlers, and crash in doing so on another MPI.
        mpi4py.rc(initialize=False, finalize=False, errors="default")
    try:
        from mpi4py import MPI

        # Each MPI has its own kind of handle, and Open MPI's is an address in the very library.
        if MPI.COMM_WORLD.handle == world_handle:
            return
        fault = f"it was made for {MPI.get_vendor()[0]}"
    except (ImportError, RuntimeError, AttributeError) as error:
        fault = str(error).partition("\n")[0]
    if variable := next((name for name in ("MPI4PY_MPIABI", "MPI4PY_LIBMPI") if name in os.environ), None):
        fault += f"; {variable} is set, so first try without that"
    raise CheckpointError(
        f"the mpi4py in {os.path.dirname(mpi4py.__file__)} does not fit this program's MPI ({fault}). To build one "
        f"that does: MPICC={shlex.quote(mpicc)} {shlex.quote(sys.executable)} -m pip install --force-reinstall "
        "--no-cache-dir --no-binary mpi4py mpi4py"
    )


def _import_engine() -> None:
    # NumPy's OpenBLAS would start a thread for each core in each rank, and the engine has no use for one.
    name = "OPENBLAS_NUM_THREADS"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        importlib.import_module("relume._shim.calls")
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
