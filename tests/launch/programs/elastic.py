"""A job of three nodes that runs until one is lost, and after its resume takes three more steps."""

import os
import time

import numpy as np

import relume

ROWS = 12


def run(world, folder, lost_file):
    has_lost_a_node = os.path.exists(lost_file)
    while world.size < 3 and not has_lost_a_node:
        time.sleep(1)  # torchrun starts over when the last node joins
    first = world.rank * ROWS // world.size
    start = np.arange(first, first + ROWS // world.size, dtype=float)
    rows = start.copy()
    with relume.Checkpointer(f"{folder}/{{node}}", every=1, redundancy="xor:3", timeout=30) as ckpt:
        ckpt.track(rows=relume.Shard(rows, offset=(first,), shape=(ROWS,)))
        done = ckpt.resume()
        for step in ckpt.steps(done + 3 if has_lost_a_node else 10**9):
            rows += step
            world.barrier()
            time.sleep(0.05)
            if step == 5:
                world.say("running")
    world.say("done", resumed=done, size=world.size, is_right=bool((rows == start + step * (step + 1) / 2).all()))
