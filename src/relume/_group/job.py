"""What can be seen of the program's own communication, whichever group Relume works in."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from traceback import StackSummary
from typing import Any

from relume._group import launched_ranks, torch_rank

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID")
# mpi4py has no Python frames, so only the calling line shows that a rank is inside MPI.
_MPI_CALL = re.compile(
    r"\.(all)?(reduce|gather|scatter|toall|barrier|bcast|s?send|recv|sendrecv|probe|wait(all|any|some)|scan|fence)"
    r"(v|w|_replace|_scatter)?\(|\.Wait\(",
    re.IGNORECASE,
)
_PEER_LOST = re.compile("(closed|reset) by (remote )?peer|remote process exit")


def job_rank() -> int | None:
    """Its rank as torch, MPI or the launcher has it. None for a process on its own."""
    if (rank := torch_rank()) is not None:
        return rank if sys.modules["torch.distributed"].get_world_size() > 1 else None
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        return int(mpi.COMM_WORLD.Get_rank())
    given = (os.environ.get(name, "") for name in _RANK_VARIABLES if launched_ranks())
    return next((int(each) for each in given if each.isdecimal()), None)


def is_in_collective(frames: StackSummary) -> bool:
    """Whether a thread with that stack is inside a call that waits for other ranks."""
    return any("distributed_c10d" in each.filename for each in frames[-3:]) or (
        "mpi4py.MPI" in sys.modules and any(_MPI_CALL.search(each.line or "") for each in frames[-1:])
    )


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has entered on each of torch's groups."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    counts = {}
    for group, ranks in tuple(getattr(getattr(c10d, "_world", None), "pg_group_ranks", {}).items()):
        with suppress(AttributeError, RuntimeError):
            counts[f"{group.group_name} of rank {min(ranks)}"] = int(group._get_sequence_number_for_group())
    return counts


def tells_of_lost_peer(error: BaseException) -> bool:
    """Whether it reads as gloo's or NCCL's error for that, which has no class of its own."""
    return isinstance(error, RuntimeError) and torch_rank() is not None and bool(_PEER_LOST.search(str(error)))
