"""The one save in flight."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from relume._engine import events
from relume._engine.cluster.votes import Votes
from relume._engine.run.run import Run, SaveRequest
from relume._engine.save.staged import Handover
from relume._engine.save.staging import Staging
from relume._engine.tasks import Task
from relume._group import Group
from relume._policy.schedule import Schedule
from relume._state.snapshot import Snapshot
from relume.errors import CheckpointError, SaveError


class Saver:
    """Runs a job's saves one at a time, on a thread of their own where it can.

    A save in flight owns the run, the run's channel and the staging buffer. Whoever needs one of them calls `wait`.
    The renewal of redundancy after a resume counts as one, so no save or rotation comes before its end.
    """

    def __init__(self, run: Run, control: Group, schedule: Schedule) -> None:
        """`control` is the channel of the job's own thread."""
        self.run, self.control = run, control
        self.votes = Votes(control, run.runtime.monotonic)
        self.staging = Staging(run.runtime, run.options, control.rank)
        self.has_background = run.options.background and run.runtime.has_threads and run.group.allows_threads
        self.failure: CheckpointError | None = None
        """A background save's, until a call raises it."""
        self._runtime, self._schedule = run.runtime, schedule
        self._saving: Task | None = None

    def has_committed(self, timeout_s: float) -> bool:
        """On any thread: wait for the save in flight, for at most that long."""
        saving, end_s = self._saving, self._runtime.monotonic() + timeout_s
        while saving is not None and not saving.is_done and self._runtime.monotonic() < end_s:
            self._runtime.sleep(0.05)
        return saving is None or saving.is_done

    def wait_for_workers(self) -> None:
        """Afterwards no other thread uses the staging buffer, the tracked objects or the run's channel."""
        if (saving := self._saving) is not None:
            saving.wait()
            self._runtime.settle()
            self.staging.abandon()
            if saving.error is not None and self.failure is None:
                self.failure = SaveError(f"a background save was broken off by {saving.error!r}")
            self._saving = None
        self._runtime.settle()

    def wait(self, *, is_lenient: bool = False) -> SaveError | None:
        """Wait for the save in flight, and free both channels. Its failure is raised, or if lenient a warning."""
        self.wait_for_workers()
        self.staging.hold()
        self.control.broken = self.control.broken or self.run.group.broken
        if not self.control.broken:
            self.votes.settle()
        failure, self.failure = self.failure, None
        if failure is None:
            return None
        if not is_lenient or self.control.broken or not isinstance(failure, SaveError):
            raise failure
        self.run.reporter.warn(str(failure))
        return failure

    @contextmanager
    def calling(self, kind: type[CheckpointError], doing: str) -> Iterator[None]:
        """The start of a collective call. The body must end in a collective on `control`."""
        with self.control.collective(kind, doing, vote=False):
            self.wait()
            yield

    @contextmanager
    def telling_failure(self, step: int) -> Iterator[None]:
        """Around a part of a save, so that monitoring hears if it fails."""
        try:
            yield
        except CheckpointError as error:
            reporter = self.run.reporter  # a folder that this job could not claim is not its own to write in
            tell = partial(reporter.event, text=None) if self.run.has_begun else reporter.tell
            tell("save_failed", step=step, cause=events.cause_of(error))
            raise

    def protect(self) -> None:
        """After a resume, on every rank: let the job go on while the run renews its redundancy."""
        run = self.run
        if not run.owes_protection:
            return
        if not (self._runtime.has_threads and run.group.allows_threads):
            run.protect(stalls=True)
            return

        def protect_in_background() -> None:
            try:
                with run.group.collective(SaveError, "renewing the redundancy"):
                    run.protect(stalls=False)
            except CheckpointError as error:
                self.failure = error

        saving = self._saving = Task(self._runtime, protect_in_background)
        if not saving.start("relume-protect", is_daemon=False):
            saving.run()

    def save(self, snapshot: Snapshot, request: SaveRequest, start_s: float, *, wait: bool) -> None:
        """Every rank has agreed to this save, and nothing is in flight."""
        run, monotonic = self.run, self._runtime.monotonic
        stall_s: list[float] = []

        def timing() -> dict[str, Any]:
            commit_s = monotonic() - start_s
            times = {"stall_s": min([*stall_s, commit_s]), "commit_s": commit_s}
            # A wait=True says nothing of what automatic saves cost.
            if (stall_s or not self.has_background) and (choice := self._schedule.measured(*times.values())):
                run.reporter.say(choice)
            return times

        with self.telling_failure(request.step):
            if not run.has_begun:
                run.begin()
            if wait or not self.has_background:
                run.save(snapshot, request, self.staging.bypass(snapshot), timing)
                return
        trouble: Exception | None = None
        handover: Handover | None = None

        def save_in_background() -> None:
            try:
                doing = f"saving step {request.step}"
                with self.telling_failure(request.step), run.group.collective(SaveError, doing, vote=False):
                    given = handover or self.staging.failed(trouble or SaveError("nothing was staged"))
                    run.save(snapshot, request, given, timing)
                with suppress(OSError):  # the next save will meet it again
                    self.staging.conclude(given)
            except CheckpointError as error:
                # As with a blocking save, the interrupt has told the program all that it needs to know.
                if not (handover and handover.gate and handover.gate.was_left):
                    self.failure = error
            finally:
                if handover is not None:
                    handover.release()

        saving = self._saving = Task(self._runtime, save_in_background)
        try:
            try:
                handover = self.staging.fill(snapshot)
            except Exception as error:  # the other ranks are off already, and must hear of it there
                trouble = error
            gate = handover.gate if handover else None
            stall_s.append(monotonic() - start_s)
            # Not a daemon: the interpreter waits for it, however the script ends.
            is_started = not (handover and handover.is_inline) and saving.start("relume-save", is_daemon=False)
            if gate is not None:
                if is_started:
                    gate.wait(saving)
                stall_s[0] = monotonic() - start_s
                gate.answer(True)
            if not is_started:
                stall_s[0] = math.inf
                saving.run()
        except BaseException:
            if handover is not None and handover.gate is not None:
                handover.gate.answer(False)
            if saving.cancel():
                self.staging.abandon()
            raise
        if trouble is not None and self.control.size == 1:
            self.wait()
