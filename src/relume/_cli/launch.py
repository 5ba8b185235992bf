"""The command under mpiexec, srun or torchrun, where no machine sees all the disks."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import typer

from relume._cli.output import Output
from relume._group import Group, Solo, connect, launched_ranks
from relume.errors import CheckpointError, _missing_extra, _OptionError

# A rank with little to read waits for the one with the most.
_TIMEOUT_S = 6 * 3600.0


def launcher() -> str | None:
    """The extra that talks to our peers, "torch" or "mpi", if this process is one of several."""
    launched = launched_ranks()
    if launched is None or launched[0] != "WORLD_SIZE":
        return launched and "mpi"
    # A shell in a training pod has WORLD_SIZE too, and no peers.
    return "torch" if "TORCHELASTIC_RUN_ID" in os.environ else None


def insist_on_one_process(verb: str) -> None:
    """Refuse to run `verb` under a launcher."""
    if launcher():
        raise _OptionError(
            f"{verb} runs in one process, so start it without a launcher. If no node sees all the disks, "
            "first gather the run with `relume repair --to SHARED_FOLDER` under the launcher."
        )


def node_name() -> str:
    """This process's node: $RELUME_NODE, or the host's name."""
    return os.environ.get("RELUME_NODE") or socket.gethostname()


@contextmanager
def _world() -> Iterator[Group]:
    kind = launcher()
    if kind is None:
        yield Solo()
        return
    try:
        if kind == "mpi":
            from mpi4py import MPI
        else:
            import torch.distributed as dist
    except ImportError as error:
        raise _missing_extra(kind, "Running under this launcher") from error
    if kind == "mpi":
        if MPI.COMM_WORLD.Get_size() == 1:
            raise CheckpointError(
                "a launcher started several processes, but MPI sees only one. Use the mpiexec that mpi4py was "
                "built for, or srun --mpi=pmi2."
            )
        yield connect(MPI.COMM_WORLD, _TIMEOUT_S)
        return
    dist.init_process_group("gloo", timeout=timedelta(seconds=_TIMEOUT_S))
    try:
        yield connect(None, _TIMEOUT_S)
    finally:
        dist.destroy_process_group()


@contextmanager
def joined(output: Output) -> Iterator[Group]:
    """The processes of this launch. All leave with one exit code, and none before rank 0 has spoken."""
    with _world() as group:
        output.is_speaker = group.rank == 0
        try:
            with group.collective(CheckpointError, "the command"):
                yield group
        except CheckpointError as error:
            if isinstance(error.__cause__, BrokenPipeError):
                raise error.__cause__ from None
            output.is_speaker |= bool(group.broken)
            output.fail(error)
            with suppress(CheckpointError):
                group.all_gather("spoken")
            raise typer.Exit(output.exit_code) from None
        finally:
            group.close()
