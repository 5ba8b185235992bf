"""The foreground of a Checkpointer: its calls, the one save in flight, and its end."""

from __future__ import annotations

import atexit
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from relume._engine import events as messages
from relume._engine.options import Options
from relume._engine.runtime import Machine
from relume._engine.save.staging import Overlap, Stage
from relume._engine.session.run import Label, Run
from relume._engine.session.votes import Votes
from relume._engine.tasks import Task
from relume._group import Group, torch_rank
from relume._state.capture import Capture
from relume._state.memory import finish_device_work
from relume._state.nodes import UnsupportedError
from relume._state.snapshot import Snapshot, take_shares
from relume._state.tracked import dropped
from relume.errors import CheckpointError, Preempted, SaveError

_T = TypeVar("_T")
_open: dict[tuple[str, int], Session] = {}
os.register_at_fork(after_in_child=_open.clear)


def _end_all() -> None:
    for session in list(_open.values()):
        session.end_quietly(is_failing=getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1"))


class Session:
    """What a Checkpointer holds from its creation to its end."""

    def __init__(self, control: Group, machine: Machine, options: Options) -> None:
        """Takes `control` for calls and votes, and splits off another channel for the background."""
        self.control = control
        control.timeout_s = options.timeout_s
        self.machine = machine
        self.options = options
        self.objects: dict[str, Any] = {}
        self.votes = Votes(control, machine.monotonic)
        self.failure: CheckpointError | None = None
        """A background save's, until a call raises it."""
        self.refusal: str | None = None
        self.on_commit: Callable[[float, float], object] = lambda stall_s, commit_s: None
        self.on_end: Callable[[], object] = lambda: None
        self.is_closed = False
        self._stage = Stage(machine)
        self._flight: Task | None = None
        self._dropped: set[str] = set()
        self._key = os.path.realpath(options.folder.location), control.rank
        if earlier := _open.get(self._key):
            earlier.end_quietly(is_failing=False)
        # Each may be called again after an interrupt. They run from the last to the first.
        self._closers: list[Callable[[], object]] = [control.close, options.folder.unlock]
        try:
            everyone = control.share("ranks", [torch_rank(), control.allows_threads])
            self.ranks_by_torch_rank = {each[0]: rank for rank, each in enumerate(everyone) if each[0] is not None}
            self._background = control.split()
            self._closers += [self._background.close, self._stage.release, machine.close]
            self._background.allows_threads = all(each[1] for each in everyone)
            machine.start()
            self.run = Run(self._background, machine, options)
            self._closers += [self.run.close, lambda: machine.signals.unsubscribe(self)]
            _open[self._key] = self
        except BaseException:
            self._release()
            raise
        # Registered last, so that it runs before the libraries that it needs clean up.
        atexit.unregister(_end_all)
        atexit.register(_end_all)
        control.before_shutdown(lambda: self.end_quietly(is_failing=False))

    def check_open(self) -> None:
        if self.is_closed:
            raise CheckpointError("this Checkpointer is closed, or a newer one has taken over its folder")

    def call(self, action: Callable[[], _T], *, waits: bool = True) -> _T:
        """Run a collective call. A first Ctrl-C waits for its end, which keeps the ranks in step."""
        if waits and self.control.size == 1:  # with no peers, a wait can be broken off at no cost
            self._wait_for_workers()

        def guarded() -> _T:
            try:
                return action()
            except (Exception, Preempted):
                raise
            except BaseException:
                if self.control.size > 1 and not self.control.broken:
                    self.control.broken = f"rank {self.control.rank} was interrupted in a call. Restart the job."
                raise

        try:
            return self.machine.signals.uninterrupted(guarded)
        except KeyboardInterrupt as interrupt:
            if isinstance(interrupt.__context__, CheckpointError):  # the program will see only the interrupt
                messages.logger.error("%s", interrupt.__context__)
            raise

    @contextmanager
    def calling(self, kind: type[CheckpointError], doing: str) -> Iterator[None]:
        """The start of a collective call. The block must end in a collective on `control`."""
        self.check_open()
        with self.control.together(kind, doing, vote=False):
            self.land()
            yield

    def _wait_for_workers(self) -> None:
        """Afterwards no other thread uses the staging buffer, the tracked objects or the background channel."""
        if (flight := self._flight) is not None:
            flight.wait()
            self._stage.abandon()
            if flight.error is not None and self.failure is None:
                self.failure = SaveError(f"a background save was broken off by {flight.error!r}")
            self._flight = None
        self.machine.settle()

    def land(self) -> None:
        """Wait for the save in flight, and raise its failure."""
        self._wait_for_workers()
        self._stage.hold()
        self.control.broken = self.control.broken or self._background.broken
        if not self.control.broken:
            self.votes.settle()
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def refuse_saves(self) -> None:
        """From the moment that a restore changes anything, until it has ended well."""
        self.refusal = (
            "a restore failed part-way, so the tracked objects hold a mix of old and new values, which "
            "must not be saved. Restart the job, or resume from another checkpoint."
        )

    def capture(self) -> Snapshot:
        if self.refusal:
            raise SaveError(self.refusal)
        for name in set(dropped(self.objects)) - self._dropped:
            self._dropped.add(name)
            messages.warn(
                f"the program no longer refers to the tracked array {name!r}, so an old value is being saved. "
                "If the loop rebinds it, keep it in a dict and track that."
            )
        try:
            snapshot = Capture(self.objects, self.control.rank, self.ranks_by_torch_rank).run()
            take_shares(snapshot.arrays)
        except UnsupportedError as error:
            raise SaveError(f"cannot save: a tracked module {error}") from None
        return snapshot

    def save(self, snapshot: Snapshot, label: Label, start_s: float, *, wait: bool) -> None:
        """Every rank has agreed to this save, and nothing is in flight."""
        run, monotonic = self.run, self.machine.monotonic
        if not run.has_begun:
            run.begin()
        stall_s: list[float] = []

        def timing() -> dict[str, Any]:
            commit_s = monotonic() - start_s
            times = {"stall_s": stall_s[0] if stall_s else commit_s, "commit_s": commit_s}
            if stall_s or not self._can_fly:  # a wait=True says nothing of what automatic saves cost
                self.on_commit(*times.values())
            return times

        if wait or not self._can_fly:
            finish_device_work(memory for array in snapshot.arrays for _, memory in array.blocks)
            run.save(snapshot, label, None, timing)
            return
        trouble: Exception | None = None
        overlap: Overlap | None = None

        def fly() -> None:
            try:
                with self._background.together(SaveError, f"saving step {label.step}", vote=False):
                    if trouble is not None:
                        raise trouble
                    run.save(snapshot, label, overlap, timing)
            except CheckpointError as error:
                self.failure = error
            finally:
                if overlap is not None:
                    overlap.release()

        flight = self._flight = Task(self.machine, fly)
        try:
            try:
                overlap = self._stage.fill(snapshot, self.options.overlap)
            except Exception as error:  # the other ranks are off already, and must hear of it there
                trouble = error
            stall_s.append(monotonic() - start_s)
            # Not a daemon: the interpreter waits for it, however the script ends.
            if not flight.start("relume-save", is_daemon=False):
                flight.run()
        except BaseException:
            if flight.cancel():
                self._stage.abandon()
            raise
        if trouble is not None and self.control.size == 1:
            self.land()

    @property
    def _can_fly(self) -> bool:
        return self.options.background and self.machine.has_threads and self._background.allows_threads

    def close(self, archive_patience_s: float = math.inf) -> None:
        """Collective. Raises if the last save failed, or the archive lacks something that it is owed."""
        if self.is_closed:
            self._release()
        else:
            self.call(lambda: self._close(archive_patience_s), waits=False)

    def _close(self, archive_patience_s: float) -> None:
        run, has_time = self.run, archive_patience_s == math.inf
        try:
            with self.calling(SaveError, "closing"):
                self.control.share("close")
        except CheckpointError:
            self.end_quietly(is_failing=bool(self.control.broken))
            raise
        except BaseException:
            self._release()
            raise
        try:
            run.refresh()
            self.on_end()
            if archiving := run.archiving:
                archiving.finish(run.custody.catalog, archive_patience_s, checks=has_time)
                if has_time:
                    run.rotate()  # what the copy held on to
                archiving.check()
        finally:
            self._release()

    def end_quietly(self, *, is_failing: bool) -> None:
        """Finish what is under way, with no call that the peers would have to match."""
        if self.is_closed:
            self._release()
        else:
            self.call(lambda: self._end(is_failing), waits=False)

    def _end(self, is_failing: bool) -> None:
        run = self.run
        try:
            if is_failing:
                self.control.broken = self.control.broken or "the job is ending with an error"
            try:
                self.land()
            except CheckpointError as error:
                messages.logger.error("%s", error)
            if not self.control.broken:
                if self.control.size == 1:
                    run.refresh()
                self.on_end()
                if run.archiving is not None:
                    run.archiving.finish(run.custody.catalog)
                    run.archiving.check()
        except CheckpointError as error:
            messages.logger.error("%s", error)
        finally:
            self._release()

    def _release(self) -> None:
        """Let go of everything, but only once no worker needs it. If it is interrupted, it can be called again."""
        self._wait_for_workers()
        self.is_closed = True
        failure, self.failure = self.failure, None
        if failure is not None:
            messages.logger.error("%s", failure)
        while self._closers:
            self._closers[-1]()
            self._closers.pop()
        self.objects = {}
        if _open.get(self._key) is self:
            del _open[self._key]
