"""Diffusion on an unstructured mesh, with particles that wander over it. The result is the same on any ranks.

mpiexec -n 4 python examples/mesh/simulate.py --crash-at 25
mpiexec -n 3 python examples/mesh/simulate.py
"""

from __future__ import annotations

import argparse
import os
import signal

import numpy as np
from mpi4py import MPI

import relume

comm = MPI.COMM_WORLD
PARTICLE = np.dtype([("number", "i8"), ("cell", "i8"), ("heat", "f8")])


def make_mesh(cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's four nearest neighbours, and the rank that owns it. A real code reads its own part from a file."""
    centres = np.random.default_rng(0).random((cells, 2))
    distances = ((centres[:, None] - centres[None]) ** 2).sum(axis=2)
    angles = np.arctan2(*(centres - 0.5).T)
    return distances.argsort(axis=1)[:, 1:5], angles.argsort().argsort() * comm.size // cells


def migrate(particles: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Hand each particle to the rank that owns its cell."""
    leaving = [particles[owners[particles["cell"]] == rank] for rank in range(comm.size)]
    return np.concatenate(comm.alltoall(leaving))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", type=int, default=600)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--crash-at", type=int, help="rank 0 kills itself in this step")
    options = parser.parse_args()

    neighbours, owners = make_mesh(options.cells)
    owned = np.flatnonzero(owners == comm.rank)
    ghosts = np.setdiff1d(neighbours[owned], owned)
    ids = np.concatenate([owned, ghosts])  # the global number of each local row
    local_row = np.full(options.cells, -1)
    local_row[ids] = np.arange(len(ids))
    asked = comm.alltoall([ghosts[owners[ghosts] == rank] for rank in range(comm.size)])

    heat = np.where(ids % 50 == 0, 100.0, 0.0)
    swarm = {"particles": np.empty(0, PARTICLE)}  # in a dict, since the array is replaced in every step

    with relume.Checkpointer("runs/mesh/{node}", every=10, background=False) as ckpt:
        ckpt.track(heat=relume.Shard(heat, ids=ids, shape=(options.cells,)), swarm=swarm)
        ckpt.resume(reduce={"swarm": "split"})
        swarm["particles"] = migrate(swarm["particles"], owners)  # "split" deals them evenly, and not by cell

        for step in ckpt.steps(options.steps):
            heat[: len(owned)] = 0.6 * heat[: len(owned)] + 0.1 * heat[local_row[neighbours[owned]]].sum(axis=1)
            for rank, values in enumerate(comm.alltoall([heat[local_row[each]] for each in asked])):
                heat[local_row[ghosts[owners[ghosts] == rank]]] = values

            sources = owned[(owned + step) % 97 == 0]
            born = np.array([(step * options.cells + cell, cell, 0.0) for cell in sources], PARTICLE)
            particles = np.concatenate([swarm["particles"], born])
            particles["heat"] += heat[local_row[particles["cell"]]]
            particles["cell"] = neighbours[particles["cell"], (particles["number"] // 7 + step) % 4]
            swarm["particles"] = migrate(particles, owners)
            if step == options.crash_at and comm.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    if comm.rank == 0:
        result = relume.open("runs/mesh/{node}", reduce={"swarm": "split"})
        particles = np.sort(result["swarm"]["particles"], order="number")
        np.savez("mesh.npz", heat=result["heat"], particles=particles)
        print(f"{len(particles)} particles have gathered {particles['heat'].sum():.17g} of heat")


if __name__ == "__main__":
    main()
