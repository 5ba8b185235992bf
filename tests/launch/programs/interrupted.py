"""The job that interrupts.py presses Ctrl-C on. It does almost nothing but save."""

import itertools
import signal

import relume
from tests.support.counting import Counting

SIZES = {"items": 900_000, "frozen_items": 600_000}


def run(world, folder, options, reaction):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    ckpt = relume.Checkpointer(f"{folder}/run/{{node}}", every=1, node=world.node, timeout=3, **options)
    state = Counting(**SIZES).tracked_by(ckpt)
    ckpt.save(state.at(1), tag="kept", wait=True)
    step = 1
    try:
        world.say("ready")
        for step in itertools.count(2):
            if state.at(step) % 3:
                ckpt.step(step)
            else:
                ckpt.save(step, tag="kept")
            world.say("returned", step=step)
    except KeyboardInterrupt:
        if reaction == "lets it go":
            raise
        if reaction == "saves":
            ckpt.save(state.at(step))
        ckpt.close()
        world.say("closed", step=step)
