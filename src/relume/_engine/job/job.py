"""The engine's calls on a run that is open for writing. `Checkpointer`, `comb` and the importer all make these."""

from __future__ import annotations

import atexit
import dataclasses
import math
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from relume._engine import events, hooks
from relume._engine.catalog.history import Choice, check_tag
from relume._engine.healing.guard import Guard, go_back
from relume._engine.healing.watchdog import NoWatchdog, Watchdog
from relume._engine.job import ending
from relume._engine.job.companions import Companion, holder_of_generators
from relume._engine.job.held import HeldSave
from relume._engine.job.loop import BEST, DIVERGED, FAILED, FAULT, Decision, Loop
from relume._engine.job.recorder import Recorder
from relume._engine.job.saving import Saving
from relume._engine.options import DEFAULTS, Options, ResumeOptions
from relume._engine.run.run import Resumed, Run, SaveRequest
from relume._engine.run.saver import Saver
from relume._engine.run.tracking import Belongings, Tracking
from relume._engine.runtime import Runtime, without_collection
from relume._format.record import Metrics, Record
from relume._group import Group, connect, torch_rank
from relume._policy import amounts
from relume._policy.deadline import Deadline
from relume._policy.schedule import Schedule
from relume._script.coverage import Coverage
from relume._script.selection import select
from relume._state import generators
from relume._state.scalars import plain_metrics, reported
from relume._state.snapshot import Snapshot
from relume._text import some
from relume.errors import CheckpointError, Preempted, SaveError, _OptionError

_T = TypeVar("_T")
_SAVES_WITHOUT_STEPS = 3
os.register_at_fork(after_in_child=Runtime.jobs.clear)


def _end_all() -> None:
    for job in list(Runtime.jobs.values()):
        job.end_unclosed()


class Job:
    """One launch of a script, as one Checkpointer sees it. It takes that Checkpointer's arguments.

    Creating it is collective, like `resume`, `step`, `save` and `close`. Each of those runs inside `call`.
    """

    def __init__(self, runtime: Runtime | None = None, *, notes_start: bool = False, **arguments: Any) -> None:
        given = DEFAULTS | arguments
        self.runtime = runtime = runtime or Runtime()
        self.restores = self.loops = self._saves_seen = 0
        self.is_closed = self.is_dropped = self._is_listening = False
        self._has_history = notes_start  # a job for a single call would leave a page each time
        self._owner = os.getpid(), threading.get_ident()
        self._hooks = hooks.installed(self, given)
        self.control = control = connect(given["group"], amounts.seconds(given["timeout"], "timeout"))
        self._closers: list[Callable[[], object]] = [control.close]
        """They run from the last to the first, and each may be called again after an interrupt."""
        try:
            with control.collective(CheckpointError, "creating the Checkpointer", vote=False):
                self.options = options = Options.of(given)
                schedule = Schedule(given["every"], given["mtbf"], runtime.monotonic())
                deadline = Deadline(given["deadline"], options.grace_s, runtime.now, runtime.monotonic)
                every = {"every": [schedule.every_steps, schedule.interval_s]}
                control.require_equal("Checkpointer", options.shared() | every)
            if not self._hooks.follows_clock:
                schedule = Schedule(schedule.every_steps, given["mtbf"], 0.0)
                deadline = Deadline(None, options.grace_s, runtime.now, runtime.monotonic)
            elif control.rank == 0 and (doubt := deadline.follow_slurm()):
                events.say(doubt)
            self._open(control, schedule, notes_start)
        except BaseException:
            self._release()
            raise
        self.loop = Loop(self.run, schedule, deadline, self._hooks.should_save)
        self.guard = Guard(self._saver, self.tracking, self.watchdog) if options.guard else None
        self.recorder = Recorder(self._saver, self.tracking, self._coverage)
        self._saving = Saving(
            self._saver, self.loop, self.tracking, self.watchdog, self.guard, self.recorder, self._hooks.on_save
        )
        self._companion = Companion(control.size, self.loop, runtime.monotonic)
        self.tracking.shares_loop = lambda: any(
            self._companion.is_joined_by(each._companion) for each in self._others()
        )
        self._last_error = 0
        self.held = HeldSave(self.loop, self._saving, self._make_save)
        self.on_close(self.held.forget)
        runtime.jobs[self._key] = self
        # Registered last, so that it runs before the libraries that it needs clean up.
        atexit.unregister(_end_all)
        atexit.register(_end_all)
        control.before_shutdown(self.end_unclosed)

    def _open(self, control: Group, schedule: Schedule, notes_start: bool) -> None:
        runtime, options, closers = self.runtime, self.options, self._closers
        self._key, control.timeout_s = (os.path.realpath(options.folder.location), control.rank), options.timeout_s
        for each in list(runtime.jobs.values()):
            if each._key == self._key:
                each.end()
            elif each.is_dropped:
                each.drop()
        everyone = control.all_gather("ranks", [torch_rank(), control.allows_threads, socket.gethostname()])
        runtime.neighbours = sum(each[2] == everyone[control.rank][2] for each in everyone)
        by_torch_rank = {each[0]: rank for rank, each in enumerate(everyone) if each[0] is not None}
        self.tracking = Tracking(runtime, control.rank, by_torch_rank, notes_start, Belongings(options.on_event))
        self.options = options = dataclasses.replace(options, on_event=self.tracking.on_event)
        background = control.split()
        background.allows_threads = all(each[1] for each in everyone)
        closers += [self.tracking.release, background.close, options.folder.unlock, runtime.close]
        runtime.start()
        self.run = Run(background, runtime, options)
        self._saver = Saver(self.run, control, schedule)
        closers.insert(-1, self._saver.staging.release)
        closers += [self.run.close, lambda: runtime.signals.unsubscribe(self)]
        self.watchdog = NoWatchdog()
        if options.has_watchdog:
            with control.collective(CheckpointError, "starting the watchdog"):
                self.watchdog = Watchdog(self._saver)
                closers.append(self.watchdog.close)

    def _others(self) -> list[Job]:
        """The open jobs that have resumed or stepped on this thread."""
        jobs = list(self.runtime.jobs.values())
        return [each for each in jobs if each is not self and each._companion.thread == threading.get_ident()]

    def _coverage(self) -> Coverage:
        """What the checkpoints of all open jobs have. It goes into no object that another thread may be changing."""
        jobs = list(self.runtime.jobs.values())
        here = [each for each in jobs if (each._companion.thread or each._owner[1]) == threading.get_ident()]
        return Coverage((each.tracking.objects for each in {self, *here}), (each.tracking.origins for each in jobs))

    def _check_open(self) -> None:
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
            with self.runtime.in_call():
                if waits and self.control.size == 1:  # with no peers, a wait can be broken off at no cost
                    self._saver.wait_for_workers()
                return self.runtime.signals.uninterrupted(guarded)
        except KeyboardInterrupt as interrupt:
            if isinstance(interrupt.__context__, CheckpointError):  # the program will see only the interrupt
                events.logger.error("%s", interrupt.__context__)
            raise

    def calling(self, kind: type[CheckpointError], doing: str) -> AbstractContextManager[None]:
        """The start of a collective call. The block must end in a collective on `control`."""
        self._check_open()
        return self._saver.calling(kind, doing)

    def track(self, objects: Mapping[str, Any], *, is_optional: bool = False) -> None:
        """With `is_optional`, a resume only warns if its checkpoint lacks them."""
        self._check_unresumed(f"track({', '.join(objects)}=...)")
        self.tracking.add(objects, is_optional)

    def track_all(self, frame: FrameType) -> None:
        """The state in that frame's variables."""
        self._check_unresumed("track_all()")
        chosen = select(frame, self.tracking.objects, self.tracking.ignored)
        self.tracking.add_all(chosen)
        self.run.reporter.say(chosen.text)
        if chosen.restarting:
            self.run.reporter.warn(
                f"the iterator {some(chosen.restarting)} can't be saved, and so starts over after a restart. Use a "
                "relume.torch.DataLoader and its cycle(), or name it with ckpt.ignore() first."
            )

    def _check_unresumed(self, call: str) -> None:
        self._check_open()
        if self.restores:
            raise _OptionError(f"{call} comes after resume(), so it would not be restored. Track everything first.")

    def resume(self, *, leads: bool = False, **arguments: Any) -> Resumed | None:
        """Returns None on a first run. With `leads`, the program's loop is sure to go on from this checkpoint."""

        def resume() -> Resumed | None:
            with self.calling(CheckpointError, "resuming"):
                asked = ResumeOptions.of(**arguments)
                request = self.tracking.request(is_first=not self.run.has_begun)
                request.rules, request.surgery = asked.rules, asked.surgery
                request.may_reshard, request.takes_new_settings = asked.may_reshard, asked.takes_new_settings
                request.note_renames()
                self.control.require_equal("resume", asked.shared())
            holder = holder_of_generators(each._companion for each in self._others())
            theirs = generators.encode_globals() if holder else {}
            with self.runtime.busy(), without_collection():
                found = self.run.resume(request, asked.choice, asked.init_from, asked.is_required)
            self._saver.protect()
            continued = found if found and found.is_continued else None
            insists = leads or bool(asked.choice.text)
            if continued and not self._companion.take_generators(continued.record, holder, insists=insists):
                generators.restore_globals(theirs)
            if found is None and (self.loop.steps_seen or self.loop.begun):
                raise CheckpointError(
                    "steps have run, and there is no checkpoint to undo them with, so resume() can't start afresh. "
                    "Make the objects and the Checkpointer anew, or go on without resume()."
                )
            if self.guard and found and found.record.run == self.run.housekeeper.catalog.run:
                self.guard.floor = max(self.guard.floor, found.record.id)
            if found is None:
                with self.control.collective(SaveError, "checking the tracked objects"):
                    self.tracking.check_start()
            self.tracking.rules = asked.rules
            if found is None or found.record.run != self.run.housekeeper.catalog.run:
                self.run.outputs.start_afresh(self.tracking.objects)
            is_first, job_info = not self.restores, self._saving.info  # which every job takes at this point
            self._restart(continued)
            if self._has_history:  # now, so that the first step does not have to find room for a thread
                self.run.journal.start()
            self.recorder.resumed(by_script=not leads, is_fresh=continued is None)
            if continued and is_first:
                is_altered = bool(request.told or asked.choice.text)
                self.recorder.compare_with(continued.record, job_info, is_altered=is_altered)
            self._hooks.on_resume(continued.step if continued else None)
            return found

        return self.call(resume)

    def _restart(self, restored: Resumed | None) -> None:
        self.restores += 1
        if self.guard:
            self.guard.restart(restored)
        self.loop.restart(restored and restored.record)
        self._companion.resumed()
        self.recorder.restart(restored and restored.record)
        self._saving.replicas.have_drifted = bool(restored and restored.record.drifted)
        self.tracking.end_restore()

    def return_to_newest(self) -> Record | None:
        """Inside a call: restore the newest checkpoint of this job's line, if there is one and that can be done."""
        restored = go_back(self._saver, self.tracking, next(iter(self.run.newest_first()), None))
        if restored:
            self._restart(restored)
        return restored.record if restored else None

    def say_finished(self, step: int) -> None:
        """A sweep that reuses a folder would otherwise report its first trial's result, and no one would know."""
        self.run.reporter.say(
            f"nothing is left to train: the run in {self.options.folder.location} had finished at step "
            f"{step}, and any result is that run's. To train anew, use another folder; to go on, raise the limit."
        )

    def _listen(self) -> None:
        """Only a program that reaches step boundaries can answer a signal."""
        self._is_listening = True
        self.runtime.signals.subscribe(self, self.options.grace_s)

    def begin_loop(self, total: float, *, has_resumed: bool) -> None:
        """A loop over `steps(total)` begins, inside which the guard can roll back."""
        self._check_open()
        self.recorder.total = count = None if total == math.inf else int(total)
        self._hooks.on_loop(count)
        self.loop.total, done = total, self.loop.ended or 0
        self._last_error = id(getattr(sys, "last_value", None))
        self._companion.begin_loop()
        self._listen()
        if self.guard and self.call(partial(self.guard.begin_loop, total, has_resumed=has_resumed)):
            # Lazy modules, for one, can't be saved yet. A real fault meets the next save.
            with suppress(SaveError):
                self.call(partial(self._saving.save_aside, done, base=True))
            self.tracking.is_rehearsed = False

    def has_seen_error(self) -> bool:
        """Whether a notebook or a prompt has shown an exception since the last loop began."""
        return id(getattr(sys, "last_value", None)) != self._last_error

    def end_loop(self) -> None:
        self._is_listening = self._companion.has_generators = False
        self.runtime.signals.unsubscribe(self)
        self.watchdog.end_loop()
        if self.guard:
            self.guard.end_loop()

    def conclude(self) -> None:
        """No step follows, and a loop over `step()` could not say which was its last."""
        self.watchdog.end_loop()
        if self.guard and not self.is_closed and not self.control.broken:
            self.call(self.guard.conclude, waits=False)
        if self.recorder.last_repeated and not self.is_closed and not self.control.broken:
            self.call(self.recorder.conclude, waits=False)

    def report(self, metrics: Mapping[str, Any]) -> None:
        self.loop.metrics.update(given := reported(metrics))
        if self.guard:
            self.guard.report(given)

    def _end_step(self, step: int, *, is_final: bool) -> Metrics:
        metrics = self.loop.end_step(step, is_final=is_final)
        self.run.outputs.keep_cuts()
        self.tracking.read_variables()
        if self.guard:
            self.guard.end_step(step)
        if not self.options.best:
            return metrics
        return plain_metrics(metrics) if self.options.best.partition(":")[2] in metrics else metrics

    def _flags(self, metrics: Metrics) -> int:
        flags = self.loop.flags(metrics) | (0 if self._saver.failure is None else FAILED)
        flags |= DIVERGED if self.recorder.has_difference else 0
        return flags | FAULT if self.guard and self.guard.has_fault else flags

    def _vote(self, step: int, metrics: Metrics, is_last: bool) -> int:
        if self.control.size == 1:
            return self._flags(metrics)
        # Only rank 0 knows of a new best, and it is gone by the next step.
        votes, at_once = self._saver.votes, is_last or self.options.best is not None
        poll = partial(votes.poll, step, partial(self._flags, metrics), is_last=is_last, at_once=at_once)
        return self.call(poll) if at_once or votes.is_due else poll()

    def _reach_boundary(self, step: int) -> Metrics:
        saver, companion = self._saver, self._companion
        if self.is_closed or (saver.failure is not None and self.run.group.broken):
            with self.calling(SaveError, "saving"):
                pass
        if not self._is_listening:
            self._listen()
        self.watchdog.end_step(step)
        if companion.is_unstarted:
            holder = holder_of_generators(each._companion for each in self._others())
            if doubt := companion.doubt(step, holder):
                self.run.reporter.warn(doubt)
        companion.ended_step()
        companion.has_generators &= self.loop.open_step is not None  # a loop over `step()` won't say when it is over
        metrics = self._end_step(step, is_final=True)
        if self.options.best:
            self.loop.pending.observe(metrics)
        saver.staging.on_step()
        if self.loop.steps_seen.bit_count() == 1:
            self.tracking.let_go()
        if saver.has_background and self.loop.should_prepare(step):
            with self.runtime.in_call(), self.runtime.busy(), without_collection():
                saver.staging.prepare(self.tracking.objects)
        return metrics

    def step(self, step: int, *, is_last: bool = False, holds_save: bool = False) -> bool:
        """End a step. Returns whether it has been saved. With `holds_save`, that is left to `held`."""
        self._hooks.on_step(step, is_last)
        self.held.forget()  # it is still owed, and this step takes its place
        if type(step) is not int or step < 0:
            step = amounts.count(step, "step", 0)
        loop, guard, metrics = self.loop, self.guard, self._reach_boundary(step)
        self.recorder.end_step(step, metrics, is_last=is_last)
        flags = self._vote(step, metrics, is_last)
        if (last := self.recorder.last_repeated) and (step >= last or is_last or flags & DIVERGED):
            self.call(self.recorder.conclude, waits=False)
        loop.note_reasons(flags, is_last)
        decision = loop.decide(step, flags, is_last)
        if guard and (decision.is_wanted or flags & (BEST | FAULT) or guard.is_review_due):
            verdict = self.call(
                partial(self._review, guard, may_wait=not decision.must_wait, is_last=is_last), waits=False
            )
            if verdict is None and decision.is_wanted:
                loop.owed = loop.owed or self._saving.request(step, metrics)
                loop.pending.make(self._saving.request(step, metrics))
            if not verdict:
                return False
        if not decision.is_wanted and not flags & (BEST | FAILED):
            return False
        request = self._saving.request(step, metrics, is_final=is_last)
        if holds_save:
            self.held.hold(request, decision, flags)
            return True
        return self._make_save(decision, request)

    def _make_save(self, decision: Decision, request: SaveRequest, may_leave: bool = True) -> bool:
        return self.call(partial(self._carry_out, decision, request, self.runtime.monotonic(), may_leave))

    def on_any_rank(self, *facts: bool) -> list[bool]:
        """Collective. It does not wait for the save in flight."""

        def gather() -> list[bool]:
            self._check_open()
            with self.control.collective(SaveError, "saving", vote=False):
                self._saver.votes.settle()
                return [*map(any, zip(*self.control.all_gather("facts", facts), strict=True))]

        return self.call(gather, waits=False) if self.control.size > 1 else [*facts]

    @contextmanager
    def raising_later(self) -> Iterator[None]:
        """Where nothing may be raised, a save fails as it does in the background."""
        try:
            yield
        except CheckpointError as error:
            self._saver.failure = error

    def on_close(self, undo: Callable[[], object]) -> None:
        self._closers.append(undo)

    def _review(self, guard: Guard, **urgency: bool) -> bool | None:
        """True if the state may be saved, False if it has been rolled back, and None if the verdict has to wait."""
        verdict = guard.review(**urgency)
        if isinstance(verdict, Resumed):
            self._restart(verdict)
            return False
        return verdict or None

    def _carry_out(self, decision: Decision, request: SaveRequest, start_s: float, may_leave: bool) -> bool:
        self._check_open()
        failure = self._saver.wait(is_lenient=decision.is_kept)
        if decision.must_wait:
            self.run.base = None
        # The save that was in flight may have been a better one.
        is_saved = decision.is_wanted or self.control.all_gather("best", self.loop.pending.is_best(request.metrics))[0]
        is_saved = is_saved and self._saving.save(
            request, start_s, wait=decision.must_wait, may_put_off=decision.may_put_off
        )
        if is_saved and self.loop.leaving and may_leave:
            self._leave(request.step)
        if failure and not self.loop.leaving:
            raise failure
        return is_saved

    def save(
        self, step: Any, metrics: Mapping[str, Any] | None = None, tag: str | None = None, wait: bool = True
    ) -> None:
        self._hooks.on_step(step)
        loop, guard, start_s = self.loop, self.guard, self.runtime.monotonic()
        self._saves_seen += 1
        if self._saves_seen == _SAVES_WITHOUT_STEPS and self.options.has_watchdog and not loop.steps_seen:
            self.run.reporter.warn("watchdog= has had no step to watch so far. Call ckpt.step() after every step.")

        def save() -> None:
            with self.calling(SaveError, "saving"):
                check_tag(tag)
                if tag == "best" and self.options.best:
                    raise _OptionError('with best=, the tag "best" follows that metric; choose another tag')
                with self.watchdog.counting():  # reading a metric waits for its device
                    number, given = amounts.count(step, "step", 0), plain_metrics(metrics)
                name = None if tag == "latest" else tag
                self.control.require_equal("save", {"step": number, "tag": name, "wait": bool(wait)})
            if guard:
                guard.observe_saved(number, given)
            known = self._end_step(number, is_final=False) | given
            if known and self._has_history:
                self.recorder.note(number, known)
            if guard and not self._review(guard, may_wait=False, may_act=not guard.is_in_loop):
                self.run.reporter.say(f"the save of step {number} is put off, as {guard.metric!r} is in doubt")
                loop.owed = self._saving.request(number, known, tag=name)
                return
            request = self._saving.request(number, known, tag=name)
            loop.pending.observe(request.metrics)
            self._saving.save(request, start_s, wait=bool(wait), is_explicit=True)

        self.call(save)

    def commit(self, snapshot: Snapshot, request: SaveRequest) -> None:
        """Save a snapshot, which need not have been made from live objects, and wait."""
        self._saver.save(snapshot, request, self.runtime.monotonic(), wait=True)

    def _leave(self, step: int) -> None:
        """Unless another job of this loop has yet to save, which then leaves for both."""
        patience_s = self.loop.time_left_s / 2
        others = [each for each in self._others() if self._companion.expects(each._companion, patience_s)]
        with self.calling(SaveError, "leaving"):
            if any(self.control.all_gather("leaving", self._companion.must_wait([each._companion for each in others]))):
                return
        for job in (*others, self):
            loop = job.loop
            text = f"step {loop.ended} is saved; leaving because of {loop.reason}"
            job.run.reporter.event("preempted", text, step=loop.ended, cause=loop.reason)
            try:
                job.end(is_collective=True, saves_rest=False, patience_s=loop.time_left_s)
            except SaveError as error:
                job.run.reporter.warn(str(error))
        raise Preempted(step, self.loop.reason or "")

    def agree(self, call: str, doing: str, arguments: Callable[[], dict[str, Any]] = dict) -> None:
        """Inside a call: wait for the save in flight, and raise unless all ranks have the same `arguments`."""
        with self.calling(CheckpointError, doing):
            self.control.require_equal(call, arguments())

    def mark_bad(self, step: int | None, tag: str | None) -> None:
        def mark() -> None:
            self.agree("mark_bad", "marking a checkpoint bad", lambda: vars(Choice.of(step, tag)))
            self.run.mark_bad(Choice.of(step, tag))

        self.call(mark)

    def finish_saves(self, *, with_archive: bool) -> None:
        """Wait for the save in flight, and perhaps for its copy. Not collective."""
        self._saver.wait()
        if with_archive:
            self.run.finish_archive()

    def erase(self, call: str, is_wanted: bool, *, keeps_any: bool) -> None:
        """Clear the folder if every rank wants that. With `keeps_any`, raise if there is a checkpoint."""
        with self.calling(CheckpointError, "finalizing"):
            wishes = self.control.all_gather(call, is_wanted)
        if all(wishes):
            self.run.erase(keeps_any=keeps_any)
        elif any(wishes):
            self.run.reporter.say(f"the files are kept, since rank {wishes.index(False)} did not ask for cleanup")

    def close(self, error: BaseException | None = None) -> None:
        """As at the end of a `with` block, which that `error` has ended."""
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        self.end(None if is_clean_exit else error, is_collective=error is None)

    def end_unclosed(self) -> None:
        """The program is exiting."""
        self.end(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    def drop(self) -> None:
        """Nothing refers to the Checkpointer any more. The garbage collector may say so at any point of any thread."""
        if self.is_closed or self._owner[0] != os.getpid() or (self.control.size > 1 and self.loop.was_left_on_purpose):
            return
        self.is_dropped = self._owner[1] != threading.get_ident() or self._owner[1] in self.runtime.threads_in_calls
        if self.is_dropped:
            return  # the next job, or the exit, sees to it
        if self.control.size == 1 or self.run.uploader is None:
            self.end()
            return
        # The ranks must finish the archive together, and each may drop its Checkpointer at another time.
        for release in (self._saver.wait_for_workers, self._saver.staging.release, self.runtime.close):
            release()
        self.tracking.release()

    def end(
        self,
        error: BaseException | None = None,
        *,
        is_collective: bool = False,
        saves_rest: bool = True,
        patience_s: float = math.inf,
    ) -> None:
        """The one way to end: finish what is under way, and let go of everything.

        If it `is_collective`, it raises when the last save has failed or the archive lacks something. Otherwise it
        only logs that, and makes no call that the peers might not match. After an `error` it waits for no peer at all.
        """

        def finish() -> None:
            failures: list[CheckpointError] = []
            try:
                self.watchdog.end_loop()
                if error is not None:
                    ending.note_failure(self._saver, self.loop, self.watchdog, error)
                    self.control.broken = self.control.broken or "the job is ending with an error"
                with _collecting(failures):
                    self._finish_saving(is_collective, saves_rest)
                if not self.control.broken:
                    with _collecting(failures):
                        ending.finish_run(self.run, self.loop, is_collective and not failures, patience_s)
            finally:
                self._release()
            for each in failures[is_collective:]:
                events.logger.error("%s", each)
            if is_collective and failures:
                raise failures[0]

        if self.is_closed:
            self._release()
        else:
            self.call(finish, waits=False)

    def _finish_saving(self, is_collective: bool, saves_rest: bool) -> None:
        loop = self.loop
        if is_collective and saves_rest:
            self.conclude()
        if not self.control.broken:
            self.recorder.read_devices()
        if not loop.begun:
            self.run.outputs.take_back()
        # A rank that waits for its peers at its exit must have reason to think that they are leaving too.
        is_safe = loop.was_left_on_purpose or self.control.size == 1 or self.held.waiting
        if not is_collective and not (saves_rest and is_safe and not self.control.broken):
            self._saver.wait()
            return
        if saves_rest and not self.tracking.refusal:
            self.held.finish(is_collective)
        step = loop.unsaved_step if saves_rest and not self.tracking.refusal else None
        with self.calling(SaveError, "closing"):
            steps = set(self.control.all_gather("close", step))
        if step is not None and len(steps) == 1:
            try:
                self._saving.save_aside(step, partial=True, is_final=True)
            except CheckpointError as error:  # nobody has asked for this save, so it must not fail the job
                if self.control.broken:
                    raise
                self.run.reporter.warn(f"the steps since the last checkpoint are not saved: {error}")

    def _release(self) -> None:
        """Let go of everything, but only once no worker needs it. If it is interrupted, it can be called again."""
        if saver := getattr(self, "_saver", None):
            saver.wait_for_workers()
            failure, saver.failure = saver.failure, None
            if failure is not None:
                events.logger.error("%s", failure)
        self.is_closed = True
        while self._closers:
            self._closers[-1]()
            self._closers.pop()
        if saver and self.runtime.jobs.get(self._key) is self:
            del self.runtime.jobs[self._key]

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close(error)


@contextmanager
def _collecting(failures: list[CheckpointError]) -> Iterator[None]:
    try:
        yield
    except CheckpointError as failure:
        failures.append(failure)
