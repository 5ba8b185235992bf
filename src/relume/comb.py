"""The five calls of the partner-xor C library, so that its programs port line by line.

    import numpy as np
    from mpi4py import MPI
    from relume.comb import *

    grid = np.zeros(1000)
    if COMB_Init(MPI.COMM_WORLD, "config.ini") != COMB_SUCCESS:
        raise SystemExit(1)
    COMB_Protect(grid)
    status, version = COMB_Recover()
    if status != COMB_SUCCESS:
        raise SystemExit(1)
    for _ in range(version, 100):
        grid += 1
        COMB_Checkpoint()
    COMB_Finalize(False)

Each call returns `COMB_SUCCESS` (0) or `COMB_FAILED` (-1), and prints the cause of a failure. All but
`COMB_Protect` are collective: every rank makes them, and they fail on all ranks or on none.
"""

from __future__ import annotations

import functools as _functools
import inspect as _inspect
import numbers as _numbers
import os as _os
import re as _re
import typing as _typing
from contextlib import closing as _closing

from relume import _ini
from relume._engine import events as _events
from relume._engine.job.job import Job as _Job
from relume._group import connect as _connect
from relume._storage import Folder as _Folder
from relume.errors import CheckpointError as _Error
from relume.errors import _OptionError

__all__ = [
    "COMB_FAILED",
    "COMB_SUCCESS",
    "COMB_Checkpoint",
    "COMB_Finalize",
    "COMB_Init",
    "COMB_Protect",
    "COMB_Recover",
]

COMB_SUCCESS = 0
COMB_FAILED = -1

_P = _typing.ParamSpec("_P")


class _State:
    """The state that the calls share, from `COMB_Init` to `COMB_Finalize`."""

    def __init__(self, job: _Job) -> None:
        self.job = job
        self.buffers: dict[str, memoryview] = {}
        self.version = 0
        self.has_recovered = False
        self.is_in_doubt = False
        """Whether the folder may hold checkpoints that this program has failed to load."""
        self.refusal: str | None = None
        """Why no checkpoint may be made."""


_state: _State | None = None


def _current() -> _State:
    if _state is None:
        raise _Error("COMB_Init has not succeeded yet. Call it first, and check its status.")
    return _state


def _failed(call: str, error: _Error) -> int:
    _events.logger.error("%s failed: %s", call, str(error).replace("resume()", "COMB_Recover()"))
    return COMB_FAILED


def _with_status(call: _typing.Callable[_P, None]) -> _typing.Callable[_P, int]:
    @_functools.wraps(call)
    def reporting(*arguments: _P.args, **keywords: _P.kwargs) -> int:
        try:
            call(*arguments, **keywords)
        except _Error as error:
            return _failed(call.__name__, error)
        return COMB_SUCCESS

    # Else help() would show the None that `call` returns.
    vars(reporting)["__signature__"] = _inspect.signature(call).replace(return_annotation="int")
    return reporting


@_with_status
def COMB_Init(comm: _typing.Any, config_path: str | _os.PathLike[str]) -> None:
    """Read the INI file, and set up redundancy among the ranks of `comm`.

        if COMB_Init(MPI.COMM_WORLD, "config.ini") != COMB_SUCCESS:
            raise SystemExit(1)  # the cause has been printed

    The file needs only `cp_path`. The other values here are the defaults:

        cp_path = /scratch/run       # the folder, which must exist on every node; {node} may be in it
        partner_group_size = 2
        xor_group_size = 4           # the job needs partner_group_size * xor_group_size nodes
        cp_history = 2               # how many checkpoints are kept
        consider_ranks_per_node = 1  # with 0, each rank counts as a node

    `redundancy = auto`, or a scheme such as `xor:4`, takes the place of the two group sizes.
    `archive = FOLDER` or `archive = URL` gives the run an archive.
    """
    global _state
    if _state is not None:
        raise _Error("it was called already; call COMB_Finalize first")
    with _closing(_connect(comm, 600.0)) as group, group.collective(_Error, f"reading {config_path}"):
        if not config_path:
            raise _Error("it needs the path of an INI file, and got none. Pass that as its second argument.")
        path = _os.path.abspath(config_path)
        data = _Folder(_os.path.dirname(path)).read(_os.path.basename(path), 0, _ini.MAX_SIZE_BYTES + 1)
        config = _ini.parse(data.tobytes(), _os.fspath(config_path))
        node = _os.environ.get("RELUME_NODE") or _os.uname().nodename
        directory = _os.path.expanduser(config.cp_path.replace("{node}", node))
        if not _os.path.isdir(directory):
            raise _Error(f"cp_path {directory} does not exist. Create it, or correct {config_path}.")
    job = _Job(
        directory=directory,
        keep=config.cp_history,
        redundancy=config.redundancy or f"partner:{config.partner_group_size}+xor:{config.xor_group_size}",
        archive=config.archive,
        background=False,
        group=comm,
        node=node if config.consider_ranks_per_node else f"rank{group.rank}",
    )
    try:
        job.run.check_fit()
    except _Error as error:
        job.close()
        if not isinstance(error, _OptionError):
            raise
        sizes = f"partner_group_size {config.partner_group_size} and xor_group_size {config.xor_group_size} need"
        scheme = job.options.scheme
        raise _Error(
            f"{f'redundancy {scheme} needs' if config.redundancy else sizes} {scheme and scheme.width} nodes, and this "
            f"job has {len(set(job.run.topology.nodes))}. Use more nodes, smaller groups or redundancy = auto; with "
            "consider_ranks_per_node = 0, each rank counts as a node."
        ) from error
    _state = _State(job)


@_with_status
def COMB_Protect(data: _typing.Any, size: int | None = None) -> None:
    """Add a writable buffer, or its first `size` bytes, to what is saved.

        grid, done = np.zeros((100, 100)), np.zeros(1, np.int64)
        COMB_Protect(grid)
        COMB_Protect(done)  # a number goes in an array of one element

    Call it between `COMB_Init` and `COMB_Recover`, in the same order at every start: buffers are matched by
    their order. A buffer must be contiguous. It is the memory that is saved, and not the variable, so change it
    in place: `grid[:] = new`, and never `grid = new`.
    """
    state = _current()
    if state.has_recovered:
        raise _Error("it comes after COMB_Recover, so this buffer would not be restored. Protect everything first.")
    try:
        view = _as_bytes(data)
    except (TypeError, ValueError, BufferError) as error:
        raise _Error(
            f"a {type(data).__name__} is no contiguous writable buffer ({error}). "
            "Keep a number in a NumPy array of one element."
        ) from None
    if size is not None and not (isinstance(size, _numbers.Integral) and 0 <= size <= len(view)):
        raise _Error(f"size is {size!r}, and must be a whole number from 0 to the buffer's {len(view)} bytes")
    name = f"buffer{len(state.buffers)}"
    state.buffers[name] = view[:size]
    state.job.track({name: state.buffers[name]})


def _as_bytes(data: _typing.Any) -> memoryview:
    import numpy as np

    if isinstance(data, np.ndarray) and data.flags.forc and not data.dtype.hasobject:
        data = data.ravel(order="K").view(np.uint8)  # any dtype, and Fortran's order too
    view = memoryview(data)
    if view.readonly or "O" in _re.sub(":[^:]*:", "", view.format):  # a struct's field names stand between colons
        raise TypeError("it is read-only, or holds Python objects")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def COMB_Recover() -> tuple[int, int]:
    """Fill the buffers from the newest checkpoint, and return the status and that checkpoint's version.

        status, version = COMB_Recover()
        if status != COMB_SUCCESS:
            raise SystemExit(1)
        if version == 0:  # there never was a checkpoint, and the buffers are as they were
            grid[:] = 20.0

    Call it at every start, after the last `COMB_Protect`. What a lost node held is rebuilt from the others. It
    fails if too much is lost for that, or if the number of ranks or the size of a buffer has changed.
    """
    try:
        state = _current()
        state.is_in_doubt = True
        state.version = found.step if (found := state.job.resume(reshard=False)) else 0
    except _Error as error:
        return _failed("COMB_Recover", error), 0
    state.has_recovered, state.is_in_doubt = True, False
    return COMB_SUCCESS, state.version


@_with_status
def COMB_Checkpoint() -> None:
    """Save the buffers as the next version, and return once that is committed and protected.

        done[0] = step
        if step % 100 == 0 and COMB_Checkpoint() != COMB_SUCCESS:
            raise SystemExit(1)

    Versions count from 1, or on from the one that was recovered. The newest `cp_history` are kept, and a save that
    fails leaves them as they are. In a folder that holds checkpoints, it fails unless `COMB_Recover` has succeeded.
    """
    state = _current()
    state.is_in_doubt |= not state.has_recovered and not state.version
    if state.refusal:
        state.job.tracking.refusal = state.refusal  # which fails the save on every rank
    state.job.save(state.version + 1)
    state.version, state.is_in_doubt = state.version + 1, False


@_with_status
def COMB_Finalize(cleanup: bool | int) -> None:
    """Let go of the folder, and with `cleanup`, first remove the checkpoints there.

        COMB_Finalize(cleanup=done[0] == steps)  # keeps the checkpoints unless the work is finished

    Only Relume's files in the local folders are removed, and only if every rank sets `cleanup`. The archive keeps its
    copy. After a failed `COMB_Recover`, or while the archive lacks that copy, a cleanup removes nothing, and fails.
    """
    global _state
    state, _state = _current(), None
    with state.job as job:
        job.erase("COMB_Finalize", bool(cleanup), keeps_any=state.is_in_doubt)
