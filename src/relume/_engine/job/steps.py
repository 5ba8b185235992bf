"""The loop over `steps()`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator

from relume._engine import frames
from relume._engine.frames import WayOut
from relume._engine.job.job import Job
from relume.errors import CheckpointError


def settle_open_step(job: Job) -> None:
    """Before a loop that follows one which was left inside a step: no part of that step may be applied twice."""
    loop, step, warn = job.loop, job.loop.open_step, job.run.reporter.warn

    def settle(step: int) -> None:
        has_raised = loop.way_out == WayOut.UNKNOWN and job.has_seen_error()
        with job.calling(CheckpointError, "beginning a loop"):
            job.control.require_equal("steps", {"the step that was left": step})
            way_out = max(job.control.all_gather("way out", int(WayOut.ERROR if has_raised else loop.way_out)))
        if way_out == WayOut.UNKNOWN:
            warn(f"step {step} counts as done, though its loop was left in it. If it was interrupted, resume() first.")
        if way_out in (WayOut.UNKNOWN, WayOut.BREAK):
            job.step(step)
        elif way_out == WayOut.RAN_OUT:  # `zip` may have asked for the step and thrown it away
            loop.begun = 0
        elif (target := job.return_to_newest()) is not None:
            warn(
                f"step {step} was interrupted, so the tracked objects are back at step {target.step}. Whatever the "
                "script has changed in them since is undone too."
            )
        else:
            raise CheckpointError(
                f"step {step} was interrupted, so the objects may hold half of it, and there is no checkpoint that "
                f"this loop can go back to. Make the objects and the Checkpointer anew, or call ckpt.step({step}) to "
                "count that step as done."
            )

    if step is not None:
        job.call(lambda: settle(step))


class Steps(Iterator[int]):
    """The steps that are left. Unless the loop `has_resumed` by itself, the script may have changed the state."""

    def __init__(self, job: Job, total: float, owner: object, *, has_resumed: bool) -> None:
        self._job, self._steps = job, _steps(job, total, has_resumed)
        self._owner = owner  # a loop keeps its Checkpointer from being dropped

    def __next__(self) -> int:
        return next(self._steps)

    def __iter__(self) -> Iterator[int]:
        """A generator for one `for` statement alone, which so hears of its end even if a progress bar holds this."""
        job, stack = self._job, frames.stack_of(sys._getframe())
        for step in self._steps:
            number = job.loops
            try:
                yield step
            except GeneratorExit:
                if number == job.loops and not job.is_closed and not sys.is_finalizing():
                    _note_way_out(job, stack)
                raise


def _steps(job: Job, total: float, has_resumed: bool) -> Iterator[int]:
    loop, done = job.loop, job.loop.ended or 0
    number = job.loops = job.loops + 1  # an earlier one may be kept from ending until much later
    loop.is_stopping, loop.is_endless = False, total == math.inf
    if loop.is_endless and loop.stops_passed < loop.stops:
        loop.stops_passed += 1
        job.run.reporter.say(
            "this loop had stopped in an earlier job, and stays stopped. To go on, give steps() a total."
        )
        return
    if loop.stopped_at == done < total < math.inf:
        job.run.reporter.say(
            f"an earlier job had called stop() in step {done}, and this loop goes on, since it has a total. If that "
            "was meant to end the run, use steps(None), which stays stopped."
        )
    try:
        job.begin_loop(total, has_resumed=has_resumed)
        while done < total and not loop.is_stopping:
            restores, loop.begun, loop.way_out = job.restores, done + 1, WayOut.UNKNOWN
            yield done + 1
            if job.restores == restores:  # or else the body has rolled back
                job.step(done + 1, is_last=done + 1 == total or loop.is_stopping)
                loop.is_stopping &= job.restores == restores  # the guard undoes a stop() too
            done = done + 1 if job.restores == restores else loop.ended or 0
        if loop.is_endless:
            loop.stops = loop.stops_passed = loop.stops + 1
    finally:
        if number == job.loops:
            loop.is_endless = False
            job.end_loop()


def _note_way_out(job: Job, stack: frames.Stack) -> None:
    loop = job.loop
    loop.way_out = frames.way_out(frames.loops_around(stack), frames.stack_of(sys._getframe()))
    job.end_loop()
    if loop.open_step is not None and loop.way_out != WayOut.RAN_OUT:
        job.run.reporter.warn(
            f"the loop was left during step {loop.open_step}, so a restart repeats the steps since the last whole "
            "checkpoint. To end early, call ckpt.stop() instead of break, and let the step run to its end."
        )
