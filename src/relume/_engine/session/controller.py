"""The engine's calls on a run that is open for writing. `Checkpointer`, `comb` and the importer all make these."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from relume._engine import events, hooks
from relume._engine.catalog.history import Choice
from relume._engine.options import DEFAULTS, Options
from relume._engine.restore.matching import RestoreRequest
from relume._engine.runtime import Runtime, without_collection
from relume._engine.session.run import Resumed, SaveRequest
from relume._engine.session.session import Session
from relume._engine.session.trigger import SaveTrigger
from relume._format.record import Record
from relume._group import connect
from relume._policy import durations
from relume._policy.deadline import Deadline
from relume._policy.schedule import Schedule
from relume._state import generators, registry
from relume._state.given import Given
from relume._state.reducers import Reduce, Reducers
from relume._state.snapshot import Snapshot
from relume._state.surgery import Paths, Surgery
from relume._state.tracked import check_trackable
from relume.errors import CheckpointError, MismatchError, SaveError, UnrecoverableError, _OptionError


class Controller:
    """Takes a Checkpointer's arguments. Creating it is collective, like every method but `track`."""

    def __init__(self, runtime: Runtime | None = None, *, notes_start: bool = False, **arguments: Any) -> None:
        """`notes_start` says that objects are tracked as a script has set them up, and not just in order to save."""
        self._notes_start = notes_start
        given, runtime = DEFAULTS | arguments, runtime or Runtime()
        self.resumes = 0
        self._reduce: Reduce | None = None
        self._floor = ""
        """The newest checkpoint whose restore, inside the loop, would undo what the script has done outside it."""
        self._hooks = hooks.installed(self, given)
        control = connect(given["group"], durations.seconds(given["timeout"], "timeout"))
        try:
            with control.collective(CheckpointError, "creating the Checkpointer", vote=False):
                options = Options.of(given)
                schedule = Schedule(given["every"], given["mtbf"], runtime.monotonic())
                deadline = Deadline(given["deadline"], options.grace_s, runtime.now, runtime.monotonic)
                every = {"every": [schedule.every_steps, schedule.interval_s]}
                control.require_equal("Checkpointer", options.shared() | every)
        except BaseException:
            control.close()
            raise
        if not self._hooks.follows_clock:
            schedule = Schedule(schedule.every_steps, given["mtbf"], 0.0)
            deadline = Deadline(None, options.grace_s, runtime.now, runtime.monotonic)
        elif control.rank == 0 and (doubt := deadline.follow_slurm()):
            events.say(doubt)
        self.session = Session(control, runtime, options)
        self.trigger = SaveTrigger(self.session, schedule, deadline, self._hooks)

    def track(self, objects: Mapping[str, Any], *, is_optional: bool = False) -> None:
        """With `is_optional`, a resume only warns if its checkpoint lacks them."""
        self.session.check_open()
        if self.resumes:
            raise _OptionError(
                f"track({', '.join(objects)}=...) comes after resume(), so it would not be restored. "
                "Track everything first."
            )
        for name, value in objects.items():
            check_trackable(name, value)
        for handler in registry.handlers():
            handler.on_track(objects.values(), self.session.undo)
        self.session.objects.update(objects)
        self.session.optional.update(objects if is_optional else ())
        if self._notes_start:
            with without_collection():
                self.session.given.take(objects)

    def resume(
        self,
        *,
        step: int | None = None,
        tag: str | None = None,
        init_from: str | os.PathLike[str] | None = None,
        required: bool = False,
        reshard: bool = True,
        reduce: Reduce | None = None,
        settings: str = "saved",
        skip: Paths = (),
        rename: Mapping[str, str] | None = None,
        grow: Paths = (),
        init_only: Paths = None,
        leads: bool = False,
    ) -> Resumed | None:
        """Returns None on a first run. With `leads`, the program's loop is sure to go on from this checkpoint."""
        session = self.session

        def resume() -> Resumed | None:
            with session.calling(CheckpointError, "resuming"):
                choice, surgery = Choice.of(step, tag), Surgery.of(skip, rename, grow, init_only)
                if settings not in ("saved", "new"):
                    raise _OptionError(f'settings must be "saved" or "new", not {settings!r}')
                if surgery.only and init_from is None:
                    raise _OptionError("init_only says what to take from another run, so it needs init_from=")
                request = self._request(reduce)
                request.surgery, request.may_reshard, request.takes_new_settings = (
                    surgery,
                    bool(reshard),
                    settings == "new",
                )
                request.note_renames()
                arguments = {"init_from": init_from is not None, "required": bool(required), "reshard": bool(reshard)}
                shared = {"settings": settings, "rename": list(surgery.rename.items()), "init_only": surgery.only.texts}
                shared["grow"] = surgery.grow.texts
                session.control.require_equal("resume", vars(choice) | arguments | shared)
            holder = session.companion.holder_of_generators()
            theirs = generators.encode_globals() if holder else {}
            with session.runtime.busy(), without_collection():
                found = session.run.resume(request, choice, init_from, bool(required))
            if found and found.is_continued:
                if not session.companion.take_generators(found.record, holder, insists=leads or bool(choice.text)):
                    generators.restore_globals(theirs)
                self.trigger.restart(found.step, found.record, found.learned)
            else:
                self.trigger.restart(0)
            self.resumes += 1
            session.given.is_first_restore = False
            if found and found.record.run == session.run.housekeeper.catalog.run:
                self._floor = max(self._floor, found.record.id)
            self._reduce = reduce
            session.refusal = None
            self._hooks.on_resume(found.step if found and found.is_continued else None)
            return found

        return session.call(resume)

    def _request(self, reduce: Reduce | None) -> RestoreRequest:
        session = self.session
        request = RestoreRequest(session.objects, Reducers(reduce), call="resume(", optional=session.optional)
        request.torch_ranks, request.on_touch = frozenset(session.ranks_by_torch_rank), session.refuse_saves
        request.given = self._given()
        return request

    def begin_loop(self, done: int, total: int, *, has_resumed: bool) -> None:
        """A loop over `steps(total)` begins, inside which the guard can roll back.

        Unless it `has_resumed` by itself, the script may have changed the state since the last checkpoint.
        """
        self.trigger.begin_loop(total)
        if (guard := self.trigger.guard) is None or not guard.can_rewind or done >= total:
            return
        guard.rewinder = self
        self.session.call(self.session.wait_for_save)
        line = self.session.run.line
        self._floor = "" if has_resumed else max([self._floor, *(each.id for each in line)])
        if not (has_resumed and line):
            self.trigger.save_base(done)
        guard.loop_start = max((each.id for each in (*line, self.session.run.base) if each), default="")

    def _has_hidden_gradients(self) -> bool:
        with self.session.calling(CheckpointError, "rolling back"):
            return any(self.session.control.all_gather("rollback", self.trigger.has_hidden_gradients))

    def can_return_to(self, target: Record) -> bool:
        """False if it takes a restart."""
        return not self._has_hidden_gradients() and target.id > self._floor

    def return_to(self, target: Record) -> bool:
        session = self.session
        try:
            with session.runtime.busy(), without_collection():
                learned = session.run.return_to(target, self._request(self._reduce))
        except (MismatchError, UnrecoverableError) as error:
            session.run.reporter.warn(f"the loop can't go back to step {target.step} while it runs: {error}")
            return False
        self.resumes += 1
        self.trigger.restart(target.step, target, learned)
        session.refusal = None
        return True

    def settle_open_step(self, total: int) -> None:
        """Before a loop that follows one which was left inside a step: no part of that step may be applied twice."""
        session, trigger = self.session, self.trigger

        def settle(step: int) -> None:
            with session.calling(CheckpointError, "beginning a loop"):
                session.control.require_equal("steps", {"the step that was left": step})
                ways = session.control.all_gather("way out", trigger.was_broken_off)
            if False not in ways and (True in ways or total != trigger.total):
                trigger.step(step)
                return
            target = None if self._has_hidden_gradients() else next(iter(session.run.newest_first()), None)
            if target is None or not self.return_to(target):
                raise CheckpointError(
                    f"step {step} was interrupted, so the objects may hold half of it, and there is no checkpoint to "
                    f"go back to. Make the objects and the Checkpointer anew, or call ckpt.step({step}) to count that "
                    "step as done."
                )
            session.run.reporter.warn(
                f"step {step} was interrupted, so the tracked objects are back at step {target.step}. Whatever the "
                "script has changed in them since is undone too."
            )

        if (step := trigger.open_step) is not None:
            session.call(lambda: settle(step))

    def _given(self) -> Given | None:
        """The objects as the script has set them up, which is how a first resume finds them."""
        session = self.session
        if not self._notes_start:
            return None
        if session.run.has_begun:
            session.given.is_first_restore = False
        elif session.refusal is None:
            session.given = Given()
            session.given.is_settled = True
            with without_collection():
                session.given.take(session.objects)
        return session.given

    def say_finished(self, step: int) -> None:
        """A sweep that reuses a folder would otherwise report its first trial's result, and no one would know."""
        self.session.run.reporter.say(
            f"nothing is left to train: the run in {self.session.options.folder.location} had finished at step "
            f"{step}, and any result is that run's. To train anew, use another folder; to go on, raise the limit."
        )

    def _agree(self, call: str, doing: str, arguments: Callable[[], dict[str, Any]] = dict) -> None:
        with self.session.calling(CheckpointError, doing):
            self.session.control.require_equal(call, arguments())

    def mark_bad(self, step: int | None, tag: str | None) -> None:
        def mark() -> None:
            self._agree("mark_bad", "marking a checkpoint bad", lambda: vars(Choice.of(step, tag)))
            self.session.run.mark_bad(Choice.of(step, tag))

        self.session.call(mark)

    def wait(self) -> None:
        self.session.call(lambda: self._agree("wait", "waiting"))

    def finish_saves(self, *, with_archive: bool) -> None:
        """Wait for the save in flight, and perhaps for its copy. Not collective."""
        self.session.wait_for_save()
        if with_archive and (run := self.session.run).uploader is not None:
            run.uploader.finish(run.housekeeper.catalog)

    @property
    def node_count(self) -> int:
        return len(set(self.session.run.topology.nodes))

    def check_fit(self) -> None:
        """Raise now what the first resume or save would: that a first run has too few nodes."""
        self.session.run.check_fit()

    def adopt(self) -> None:
        """Allow saves with no resume, though they will rotate away what the folder holds."""
        self.session.run.begin(may_adopt=True)

    def save_snapshot(self, snapshot: Snapshot, request: SaveRequest) -> None:
        """Commit a snapshot that was not made from live objects."""
        self.session.save(snapshot, request, self.session.runtime.monotonic(), wait=True)

    def on_each_volume(self, doing: str, action: Callable[[], object]) -> None:
        """Have one rank at each volume do something, with one outcome for all."""
        with self.session.control.collective(SaveError, doing):
            if self.session.run.topology.managed:
                action()

    def erase(self, call: str, is_wanted: bool, *, keeps_any: bool) -> None:
        """Remove all of Relume's files if every rank wants that. With `keeps_any`, raise if there is a checkpoint."""
        session = self.session
        with session.calling(CheckpointError, "finalizing"):
            wishes = session.control.all_gather(call, is_wanted)
        if all(wishes):
            session.run.erase(keeps_any=keeps_any)
        elif any(wishes):
            session.run.reporter.say(f"the files are kept, since rank {wishes.index(False)} did not ask for cleanup")

    def close(self, error: BaseException | None = None) -> None:
        """With the `error` that ends the job, it makes no call that the peers would have to match."""
        if error is None:
            try:
                self.trigger.conclude()
                self.trigger.save_left_state()
            except BaseException as failure:
                self.close(failure)
                raise
            self.session.close()
        elif isinstance(error, SystemExit) and not error.code:
            self.session.end_unclosed()
        else:
            self.session.note_failure(error, None if self.trigger.ended is None else self.trigger.ended + 1)
            self.session.end_quietly(is_failing=True)

    def drop(self) -> None:
        """Nothing refers to the Checkpointer any more."""
        self.session.drop(needs_peers=self.trigger.was_left_on_purpose)

    def __enter__(self) -> Controller:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close(error)
