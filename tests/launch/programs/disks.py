"""Jobs whose disks are lost or full."""

import errno
import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import relume
from tests.launch.programs.rank import raises
from tests.launch.programs.state import State


def lose(world, folder, cases):
    """For each scheme, one save; for each of its losses, a resume from a copy, with every rank one node on."""
    node = f"node{(world.rank + 1) % world.size}"
    for scheme, losses in cases.items():
        saved = Path(folder, scheme, "saved")
        with relume.Checkpointer(saved / "{node}", redundancy=scheme, node=world.node) as ckpt:
            State(world.rank, world.size).tracked_by(ckpt).at(2)
            ckpt.save(2)
        for number, lost in enumerate(losses):
            disk = Path(folder, scheme, str(number), node)
            if (world.rank + 1) % world.size not in lost:
                shutil.copytree(saved / node, disk)
            before = set(disk.glob("data/*/*"))
            with relume.Checkpointer(disk, redundancy=scheme, node=node) as ckpt:
                state = State(world.rank, world.size).tracked_by(ckpt)
                try:
                    outcome = {"step": ckpt.resume()}
                except relume.UnrecoverableError as error:
                    outcome = {"error": str(error)[:1000], "is_intact": before == set(disk.glob("data/*/*"))}
            world.say("outcome", scheme=scheme, lost=lost, digest=state.digest(), **outcome)


def go_on(world, directory, total, options=None):
    """Names no node, and no scheme."""
    with relume.Checkpointer(directory, every=1, **options or {}) as ckpt:
        state = State(world.rank, world.size).tracked_by(ckpt)
        first = ckpt.resume()
        for _ in ckpt.steps(total):
            state.advance()
    world.say("done", first=first, digest=state.digest(), host=socket.gethostname())


def fill(world, folder):
    """The disk of node1 is small."""
    ballast = Path(folder, "node1", "ballast")

    def start():
        ckpt = relume.Checkpointer(f"{folder}/{{node}}", keep=1, node=world.node)
        return ckpt, State(world.rank, world.size, 50_000).tracked_by(ckpt)

    def fill_up(free_bytes):
        world.barrier()
        if world.rank == 1:
            with ballast.open("ab", buffering=0) as file:
                with suppress(OSError):
                    while file.write(bytes(4096)):
                        pass
                file.truncate(file.tell() - free_bytes)
        world.barrier()

    full = "rank 1", os.strerror(errno.ENOSPC)
    ckpt, state = start()
    with ckpt:
        state.at(1)
        ckpt.save(1, wait=True)
        state.at(2)
        for free_bytes, wait in ((0, True), (250_000, False)):  # the second has room for data, but not for parity
            fill_up(free_bytes)
            files = set(Path(folder, world.node).glob("data/*/*"))
            with raises(relume.SaveError, *full):
                ckpt.save(2, wait=wait)
                ckpt.wait()
            assert set(Path(folder, world.node).glob("data/*/*")) == files
    fill_up(0)
    ckpt, state = start()
    with ckpt:
        assert ckpt.resume() == 1
        world.say("resumed", digest=state.digest())
        state.at(2)
        if world.rank == 1:
            ballast.unlink()
        ckpt.save(2)
    ckpt, state = start()
    with ckpt:
        assert ckpt.resume() == 2
        world.say("resumed", digest=state.digest())
