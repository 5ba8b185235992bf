"""The foreground of a Checkpointer: its calls, the one save in flight, and its end."""

from __future__ import annotations

import atexit
import math
import os
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from relume._engine import events, frames
from relume._engine.ledger import PEER_LOST
from relume._engine.options import Options
from relume._engine.runtime import Runtime, without_collection
from relume._engine.save.staged import Handover
from relume._engine.save.staging import Staging
from relume._engine.session.companions import Companion
from relume._engine.session.run import Run, SaveRequest
from relume._engine.session.votes import Votes
from relume._engine.tasks import Task
from relume._engine.watchdog.monitor import Watchdog
from relume._group import Group, torch_rank
from relume._state.capture import Capture
from relume._state.generators import encode_globals
from relume._state.given import Given
from relume._state.nodes import GIVEN, GLOBALS, UnsupportedError
from relume._state.rehearsal import rehearse
from relume._state.snapshot import Snapshot, take_shares
from relume._state.tracked import dropped
from relume.errors import CheckpointError, Preempted, SaveError

_T = TypeVar("_T")
_PEER_LOST = re.compile("(closed|reset) by (remote )?peer|remote process exit")
"""What gloo and NCCL say, for which they have no class of their own."""
os.register_at_fork(after_in_child=Runtime.sessions.clear)


def _end_all() -> None:
    for session in list(Runtime.sessions.values()):
        if error := None if hasattr(sys, "ps1") else getattr(sys, "last_value", None):
            session.note_failure(error)
            session.end_quietly(is_failing=True)
        else:
            session.end_unclosed()


class Session:
    """What a Checkpointer holds from its creation to its end."""

    def __init__(self, control: Group, runtime: Runtime, options: Options) -> None:
        """Takes `control` for calls and votes, and splits off another channel for the background."""
        self.control = control
        control.timeout_s = options.timeout_s
        self.runtime = runtime
        self.options = options
        self.objects: dict[str, Any] = {}
        self.optional: set[str] = set()
        """The tracked names that a checkpoint of an earlier release may lack."""
        self.undo = ExitStack()
        """Takes off whatever has been put on the program's objects and libraries."""
        self.given = Given()
        self.is_rehearsed = False
        self.votes = Votes(control, runtime.monotonic)
        self.failure: CheckpointError | None = None
        """A background save's, until a call raises it."""
        self.refusal: str | None = None
        self.on_commit: Callable[[float, float], object] = lambda stall_s, commit_s: None
        self.on_end: Callable[[], object] = lambda: None
        self.before_unclosed_end: Callable[[], object] = lambda: None
        self.companion = Companion(
            control.size, options.folder.location, lambda: [each.companion for each in list(runtime.sessions.values())]
        )
        self.is_closed = self.is_dropped = False
        self._owner = os.getpid(), threading.get_ident()
        self.open_calls = 0
        self.watchdog: Watchdog | None = None
        self.ending: str | None = None
        """Why the job leaves before its work is done."""
        self._staging = Staging(runtime, options, control.rank)
        self._saving: Task | None = None
        self._dropped: set[str] = set()
        self._key = os.path.realpath(options.folder.location), control.rank
        if earlier := runtime.sessions.get(self._key):
            earlier.end_quietly(is_failing=False)
        for each in [each for each in list(runtime.sessions.values()) if each.is_dropped]:
            each.drop()
        # Each may be called again after an interrupt. They run from the last to the first.
        self._closers: list[Callable[[], object]] = [control.close, self.undo.close]
        try:
            everyone = control.all_gather("ranks", [torch_rank(), control.allows_threads, socket.gethostname()])
            runtime.neighbours = sum(each[2] == everyone[control.rank][2] for each in everyone)
            self.ranks_by_torch_rank = {each[0]: rank for rank, each in enumerate(everyone) if each[0] is not None}
            self._background = control.split()
            self._closers += [self._background.close, options.folder.unlock, self._staging.release, runtime.close]
            self._background.allows_threads = all(each[1] for each in everyone)
            runtime.start()
            self.run = Run(self._background, runtime, options)
            self._closers += [self.run.close, lambda: runtime.signals.unsubscribe(self)]
            if options.has_watchdog:
                with control.collective(CheckpointError, "starting the watchdog"):
                    nodes = self.run.topology.nodes
                    self.watchdog = Watchdog(self, self.run.reporter, nodes, options.watchdog_s, options.grace_s)
                    self._closers.append(self.watchdog.close)
                    runtime.busy = self.watchdog.busy
            runtime.sessions[self._key] = self
        except BaseException:
            self._release()
            raise
        # Registered last, so that it runs before the libraries that it needs clean up.
        atexit.unregister(_end_all)
        atexit.register(_end_all)
        control.before_shutdown(
            lambda: self.end_quietly(is_failing=False) if hasattr(sys, "last_value") else self.end_unclosed()
        )

    def check_open(self) -> None:
        if self.is_closed:
            raise CheckpointError("this Checkpointer is closed, or a newer one has taken over its folder")

    def call(self, action: Callable[[], _T], *, waits: bool = True) -> _T:
        """Run a collective call. A first Ctrl-C waits for its end, which keeps the ranks in step."""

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
            with self._in_relume():
                if waits and self.control.size == 1:  # with no peers, a wait can be broken off at no cost
                    self._wait_for_workers()
                return self.runtime.signals.uninterrupted(guarded)
        except KeyboardInterrupt as interrupt:
            if isinstance(interrupt.__context__, CheckpointError):  # the program will see only the interrupt
                events.logger.error("%s", interrupt.__context__)
            raise

    @contextmanager
    def _in_relume(self) -> Iterator[None]:
        open_calls = self.open_calls
        try:
            self.open_calls += 1
            yield
        finally:
            self.open_calls = open_calls

    def has_committed(self, timeout_s: float) -> bool:
        """On the watchdog's thread: wait for the save in flight, for at most that long."""
        saving, end_s = self._saving, self.runtime.monotonic() + timeout_s
        while saving is not None and not saving.is_done and self.runtime.monotonic() < end_s:
            self.runtime.sleep(0.05)
        return saving is None or saving.is_done

    def unwatched(self) -> AbstractContextManager[None]:
        return nullcontext() if self.watchdog is None or self.is_closed else self.watchdog.paused()

    def watched(self, after_s: float = 0.0) -> AbstractContextManager[None]:
        """A part of a call that waits for the program's own work, so that the watchdog counts it as the step's."""
        return nullcontext() if self.watchdog is None else self.watchdog.counting(after_s)

    def note_failure(self, error: BaseException, step: int | None = None) -> None:
        """Log the error that ends the job."""
        if self.is_closed:
            return
        if isinstance(error, (KeyboardInterrupt, Preempted)):
            self.run.reporter.log("end", reason=self.ending)
        elif self._is_lost_peer(error):
            self.run.reporter.log("failure", step=step, cause=PEER_LOST)
            if self.watchdog is not None:
                self.watchdog.await_news()
        else:
            cause = events.cause_of(error)[:120]
            self.run.reporter.log(
                "failure", step=step, cause=cause, ranks=[self.control.rank], nodes=[self.options.node]
            )

    def _is_lost_peer(self, error: BaseException) -> bool:
        if isinstance(error, CheckpointError):
            return self.control.has_lost_peer or self._background.has_lost_peer
        is_transports = (
            isinstance(error, RuntimeError) and torch_rank() is not None and frames.is_from_compiled_code(error)
        )
        return is_transports and bool(_PEER_LOST.search(str(error)))

    @contextmanager
    def telling_failure(self, step: int) -> Iterator[None]:
        """Around a part of a save, so that monitoring hears if it fails."""
        try:
            yield
        except CheckpointError as error:
            if not self.is_closed:
                self.run.reporter.event("save_failed", None, step=step, cause=events.cause_of(error))
            raise

    @contextmanager
    def calling(self, kind: type[CheckpointError], doing: str) -> Iterator[None]:
        """The start of a collective call. The block must end in a collective on `control`."""
        self.check_open()
        with self.control.collective(kind, doing, vote=False):
            self.wait_for_save()
            yield

    def _wait_for_workers(self) -> None:
        """Afterwards no other thread uses the staging buffer, the tracked objects or the background channel."""
        if (saving := self._saving) is not None:
            saving.wait()
            self.runtime.settle()
            self._staging.abandon()
            if saving.error is not None and self.failure is None:
                self.failure = SaveError(f"a background save was broken off by {saving.error!r}")
            self._saving = None
        self.runtime.settle()

    def wait_for_save(self) -> None:
        """Wait for the save in flight, and raise its failure."""
        self._wait_for_workers()
        self._staging.hold()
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

    def prepare(self) -> None:
        """Get ready for a background save."""
        if self._has_background:
            with self._in_relume(), self.runtime.busy(), without_collection():
                self._staging.prepare(self.objects)

    def on_step(self) -> None:
        """Between two steps."""
        self._staging.on_step()

    def capture(self, *, is_ending: bool = False) -> Snapshot:
        if self.refusal:
            raise SaveError(self.refusal)
        for name in set() if is_ending else set(dropped(self.objects)) - self._dropped:
            self._dropped.add(name)
            events.warn(
                f"the program no longer refers to the tracked object {name!r}, so an old value is being saved. "
                "If the loop rebinds it, keep it in a dict that the loop updates, and track that."
            )
        try:
            capture = Capture(self.objects, self.control.rank, self.ranks_by_torch_rank)
            snapshot = capture.run()
            if not self.is_rehearsed and (warning := rehearse(capture.tracked, snapshot.trees, self.given)):
                events.warn(warning)
            self.is_rehearsed = True
            if self.given.is_reliable:
                snapshot.trees[GIVEN] = self.given.record(capture)
            take_shares(snapshot.arrays)
            if self.runtime.has_generators:
                snapshot.trees[GLOBALS] = encode_globals(self.objects)
        except UnsupportedError as error:
            raise SaveError(f"cannot save: a tracked module {error}") from None
        return snapshot

    def save(self, snapshot: Snapshot, request: SaveRequest, start_s: float, *, wait: bool) -> None:
        """Every rank has agreed to this save, and nothing is in flight."""
        run, monotonic = self.run, self.runtime.monotonic
        if not run.has_begun:
            with self.telling_failure(request.step):
                run.begin()
        stall_s: list[float] = []

        def timing() -> dict[str, Any]:
            commit_s = monotonic() - start_s
            times = {"stall_s": min([*stall_s, commit_s]), "commit_s": commit_s}
            if stall_s or not self._has_background:  # a wait=True says nothing of what automatic saves cost
                self.on_commit(*times.values())
            return times

        if wait or not self._has_background:
            with self.telling_failure(request.step):
                run.save(snapshot, request, self._staging.bypass(snapshot), timing)
            return
        trouble: Exception | None = None
        handover: Handover | None = None

        def save_in_background() -> None:
            try:
                doing = f"saving step {request.step}"
                with self.telling_failure(request.step), self._background.collective(SaveError, doing, vote=False):
                    if handover is None:
                        raise trouble or SaveError("nothing was staged")
                    run.save(snapshot, request, handover, timing)
                with suppress(OSError):  # the next save will meet it again
                    self._staging.conclude(handover)
            except CheckpointError as error:
                # As with a blocking save, the interrupt has told the program all that it needs to know.
                if not (handover and handover.gate and handover.gate.was_left):
                    self.failure = error
            finally:
                if handover is not None:
                    handover.end()

        saving = self._saving = Task(self.runtime, save_in_background)
        try:
            try:
                handover = self._staging.fill(snapshot)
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
                self._staging.abandon()
            raise
        if trouble is not None and self.control.size == 1:
            self.wait_for_save()

    @property
    def _has_background(self) -> bool:
        return self.options.background and self.runtime.has_threads and self._background.allows_threads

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
                self.control.all_gather("close")
        except CheckpointError:
            self.end_quietly(is_failing=bool(self.control.broken))
            raise
        except BaseException:
            self._release()
            raise
        try:
            run.reporter.log("end", reason=self.ending)
            run.refresh()
            self.on_end()
            if uploader := run.uploader:
                uploader.finish(run.housekeeper.catalog, archive_patience_s, checks=has_time)
                if has_time:
                    run.rotate()  # what the copy held on to
                    uploader.finish(run.housekeeper.catalog)  # what that has mended
                uploader.check()
        finally:
            self._release()

    def end_unclosed(self) -> None:
        """The program is done with its Checkpointer, with no error, and has not closed it."""
        try:
            if not self.is_closed:
                self.before_unclosed_end()
        except CheckpointError as error:
            events.logger.error("%s", error)
        finally:
            self.end_quietly(is_failing=False)

    def drop(self, *, needs_peers: bool = False) -> None:
        """Nothing refers to the Checkpointer any more. The garbage collector may say so at any point of any thread."""
        if self.is_closed or self._owner[0] != os.getpid() or (needs_peers and self.control.size > 1):
            return
        self.is_dropped = True
        is_in_call = any(each.open_calls for each in list(self.runtime.sessions.values()) if each._owner == self._owner)
        if is_in_call or self._owner[1] != threading.get_ident():
            return  # the next Checkpointer, or the exit, sees to it
        if self.control.size == 1 or self.run.uploader is None:
            self.end_unclosed()
            return
        # The ranks must finish the archive together, and each may drop its Checkpointer at another time.
        self._wait_for_workers()
        for release in (self._staging.release, self.runtime.close, self.undo.close):
            release()
        self.objects, self.given, self.is_dropped = {}, Given(), False

    def end_quietly(self, *, is_failing: bool) -> None:
        """Finish what is under way, with no call that the peers would have to match."""
        if self.is_closed:
            self._release()
        else:
            self.call(lambda: self._end(is_failing), waits=False)

    def _end(self, is_failing: bool) -> None:
        run = self.run
        if self.watchdog is not None:
            self.watchdog.end_loop()
        try:
            if is_failing:
                self.control.broken = self.control.broken or "the job is ending with an error"
            try:
                self.wait_for_save()
            except CheckpointError as error:
                events.logger.error("%s", error)
            if not self.control.broken:
                run.reporter.log("end", reason=None)
                if self.control.size == 1:
                    run.refresh()
                self.on_end()
                if run.uploader is not None:
                    run.uploader.finish(run.housekeeper.catalog)
                    run.uploader.check()
        except CheckpointError as error:
            events.logger.error("%s", error)
        finally:
            self._release()

    def _release(self) -> None:
        """Let go of everything, but only once no worker needs it. If it is interrupted, it can be called again."""
        self._wait_for_workers()
        self.is_closed = True
        failure, self.failure = self.failure, None
        if failure is not None:
            events.logger.error("%s", failure)
        while self._closers:
            self._closers[-1]()
            self._closers.pop()
        self.objects, self.given = {}, Given()
        if self.runtime.sessions.get(self._key) is self:
            del self.runtime.sessions[self._key]
