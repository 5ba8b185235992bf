"""The job that kills.py kills. It saves at every step, and rank 0 says what is certain so far."""

import time

import relume
from relume._format.sizes import sizes
from tests.launch.programs.state import State

ITEMS = 40_000


def run(world, folder, options, shift, steps_to_go):
    def tell(event):
        if event["event"] == "restore":
            world.say("restored", step=event["step"], at_s=time.monotonic())
        elif event["event"] == "save":
            world.say("committed", step=event["step"], at_s=time.monotonic())

    sizes.recycled_from_bytes = 4096  # so that even these files are written over, in a folder in RAM
    node = f"node{(world.rank + shift) % world.size}"
    with relume.Checkpointer(f"{folder}/{{node}}", every=1, node=node, grace=1, on_event=tell, **options) as ckpt:
        state = State(world.rank, world.size, ITEMS).tracked_by(ckpt)
        if world.rank == 0:
            world.say("resuming", at_s=time.monotonic())
        first = ckpt.resume()
        world.say("resumed", step=first, digest=state.digest())
        ckpt.wait()  # for the renewal of redundancy
        world.say("protected", at_s=time.monotonic())
        for _ in ckpt.steps(first + steps_to_go):
            state.advance()
    world.say("done", step=first + steps_to_go, digest=state.digest())
