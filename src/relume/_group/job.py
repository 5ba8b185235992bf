"""A process's place in the whole job, whichever group it works in."""

from __future__ import annotations

import os
import sys

from relume._group import launched_ranks, torch_rank

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID")


def job_rank() -> int | None:
    """Its rank as torch, MPI or the launcher has it. None for a process on its own."""
    if (rank := torch_rank()) is not None:
        return rank if sys.modules["torch.distributed"].get_world_size() > 1 else None
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        return int(mpi.COMM_WORLD.Get_rank())
    given = (os.environ.get(name, "") for name in _RANK_VARIABLES if launched_ranks())
    return next((int(each) for each in given if each.isdecimal()), None)
