"""Solo, torch.distributed and MPI groups: the only code that talks between ranks.

`connect` opens a `Group` beside the program's own, so that the two never mix their messages. An error is a message
there (`base`): all ranks raise it, whichever collective they were in. `star` has plain sockets, for a frozen peer.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from relume._group.base import Group, Solo
from relume.errors import CheckpointError, _OptionError

__all__ = ["Group", "Solo", "connect", "launched_ranks", "torch_rank"]

# Not SLURM_NTASKS, which a batch script's lone process sees too.
_LAUNCHER_SIZES = (
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)


def launched_ranks() -> tuple[str, int] | None:
    """The variable in which a launcher says that it started several ranks, and their number."""
    for variable in _LAUNCHER_SIZES:
        value = os.environ.get(variable, "")
        if value.isdecimal() and int(value) > 1:
            return variable, int(value)
    return None


def torch_rank() -> int | None:
    """This process's rank in torch's default group, if there is one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return None


def connect(group: Any, timeout_s: float) -> Group:
    """A channel of our own among the ranks that `group` names."""
    if isinstance(group, Group):
        return group.split()
    if isinstance(group, str) and group == "self":
        return Solo()
    mpi = sys.modules.get("mpi4py.MPI")
    if group is None:
        if torch_rank() is not None:
            group = sys.modules["torch.distributed"].group.WORLD
        elif mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
            group = mpi.COMM_WORLD
        elif (jax := sys.modules.get("jax")) and jax.distributed.is_initialized() and jax.process_count() > 1:
            raise CheckpointError(
                f"this process is one of JAX's {jax.process_count()}, and Relume has no way to reach the others. "
                "Install mpi4py, add `from mpi4py import MPI` to the script, and launch it with mpiexec or srun."
            )
        elif launched := launched_ranks():
            raise CheckpointError(
                f"this process is one of {launched[1]} ranks ({launched[0]}={launched[1]}), but no group is "
                "initialised. Call torch.distributed.init_process_group() or `from mpi4py import MPI` "
                'first, or pass group="self" and a folder of its own to each process.'
            )
        else:
            return Solo()
    if mpi is not None and isinstance(group, mpi.Intracomm):
        from relume._group.mpi import MpiGroup

        return MpiGroup(group, timeout_s) if group.Get_size() > 1 else Solo()
    if torch_rank() is not None and isinstance(group, sys.modules["torch.distributed"].ProcessGroup):
        from relume._group.gloo import GlooGroup

        return GlooGroup.beside(group, timeout_s) if group.size() > 1 else Solo()
    raise _OptionError(
        f'group must be a torch ProcessGroup or an mpi4py Comm that holds this rank, "self" or None, not {group!r}'
    )
