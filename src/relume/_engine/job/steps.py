"""The loop over `steps()`."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from relume._engine import frames
from relume._engine.job.job import Job
from relume.errors import CheckpointError


def settle_open_step(job: Job, total: int) -> None:
    """Before a loop that follows one which was left inside a step: no part of that step may be applied twice."""
    loop, step = job.loop, job.loop.open_step

    def settle(step: int) -> None:
        with job.calling(CheckpointError, "beginning a loop"):
            job.control.require_equal("steps", {"the step that was left": step})
            ways = job.control.all_gather("way out", loop.was_broken_off)
        if False not in ways and (True in ways or total != loop.total):
            job.step(step)
        elif (target := job.return_to_newest()) is not None:
            job.run.reporter.warn(
                f"step {step} was interrupted, so the tracked objects are back at step {target.step}. Whatever the "
                "script has changed in them since is undone too."
            )
        else:
            raise CheckpointError(
                f"step {step} was interrupted, so the objects may hold half of it, and there is no checkpoint to "
                f"go back to. Make the objects and the Checkpointer anew, or call ckpt.step({step}) to count that "
                "step as done."
            )

    if step is not None:
        job.call(lambda: settle(step))


def steps(job: Job, total: int, *, has_resumed: bool) -> Iterator[int]:
    """The steps that are left. Unless the loop `has_resumed` by itself, the script may have changed the state."""
    loop, done = job.loop, job.loop.ended or 0
    number = job.loops = job.loops + 1  # a progress bar may keep an earlier one from ending until much later
    stack, loop.is_stopping = frames.stack_of(sys._getframe()), False
    try:
        job.begin_loop(total, has_resumed=has_resumed)
        while done < total and not loop.is_stopping:
            restores, loop.begun, loop.was_broken_off = job.restores, done + 1, None
            try:
                yield done + 1
            except GeneratorExit:
                if number == job.loops and not job.is_closed and not sys.is_finalizing():
                    _note_way_out(job, stack)
                raise
            if job.restores == restores:  # or else the body has rolled back
                job.step(done + 1, is_last=done + 1 == total or loop.is_stopping)
                loop.is_stopping &= job.restores == restores  # the guard undoes a stop() too
            done = done + 1 if job.restores == restores else loop.ended or 0
    finally:
        if number == job.loops:
            job.end_loop()


def _note_way_out(job: Job, stack: frames.Stack) -> None:
    job.loop.was_broken_off = frames.is_breaking(frames.loops_around(stack), frames.stack_of(sys._getframe()))
    if (step := job.loop.open_step) is not None:
        job.run.reporter.warn(
            f"the loop was left during step {step}, so a restart repeats the steps since the last whole "
            "checkpoint. To end early for good, call ckpt.stop() instead of break."
        )
