"""The Checkpointer."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from types import FrameType, TracebackType
from typing import Any

from relume._checkpoint import Checkpoint
from relume._engine.job import steps
from relume._engine.job.job import Job
from relume._engine.runtime import Runtime
from relume._policy import amounts
from relume._state import classes
from relume._state.reducers import Reduce


def _adopt(caller: FrameType) -> None:
    """Whoever tracks objects is the program, even if it is installed as a package."""
    if not (module := str(caller.f_globals.get("__name__"))).startswith("relume."):
        classes.own_packages.add(module.partition(".")[0])


class Checkpointer:
    """Saves and restores a job's state, under `python`, `torchrun` or `mpiexec`.

        ckpt = relume.Checkpointer("runs/gpt", every="10min")
        ckpt.track(model=model, optimizer=optimizer, data=loader)
        for step in ckpt.steps(100_000):
            train_step()

    Creating it is collective, like every method but `track`, `track_all`, `ignore`, `report` and `unwatched`. A
    duration is a string such as "90s" or "1h30min", a timedelta, or a number of seconds. For `every` and
    `archive_every`, a number counts steps.

    Args:
        directory: The run's folder. "{node}" in it stands for this node's name.
        every: A number of steps, a duration, or "auto" (see `mtbf`). None: no periodic saves.
        keep: How many of the newest checkpoints to keep. None: all.
        keep_every: Also save every step that is a multiple of this, and keep it for good.
        best: "min:loss" or "max:accuracy": save on a new best, and keep that one too.
        redundancy: "auto", "none", or like "partner:2", "xor:4", "partner:2+xor:4", "rs:5+3".
        archive: A shared folder, or an s3://, gs:// or az:// URL, filled in the background.
        archive_every: Steps or a duration between copies. None: every checkpoint.
        archive_keep: As `keep`, for the archive. "same": as many as `keep`.
        archive_deltas: True sends the archive only what has changed since its last checkpoint.
        background: False makes every save block, with no staging copy.
        overlap: True promises that parameters and optimizer state change only in `optimizer.step()`,
            so that they can be copied during the next forward and backward pass.
        staging: The most host memory that a background save may hold on each rank, as "4GiB" or in bytes.
            A larger save blocks until the rest fits. None: as much as the state takes.
        device_staging: How much spare memory of each GPU a save may copy into first, which shortens its stall
            to milliseconds: a size, or "auto" for what is free. None: none.
        group: A torch ProcessGroup, an mpi4py Comm, or "self". None: the whole job.
        timeout: The longest wait for a silent peer.
        node: The failure domain. None: $RELUME_NODE, else the host name.
        mtbf: The job's mean time between failures, for `every="auto"`.
        deadline: A datetime, or a duration from now, ahead of which to save and leave.
        stop_file: A path whose appearance makes the job save and leave.
        grace: How long after a signal the job may take to reach a step boundary, or to archive.
        on_event: Called on rank 0, from any thread, with a dict for each save, restore, repair and copy,
            and for each hang and rollback.
        watchdog: The longest that a step may take, or "auto" to learn that. After it, the job says which rank
            has stopped, and exits with code 76.
        guard: The name of a reported metric, such as "loss". A NaN or an infinity of it is rolled back, and a spike
            is run again, to see whether the machine was to blame.
        skip_spikes: True lets the guard skip a batch for a finite spike that comes back.
        info: A dict of the script's own, such as its config. Each checkpoint has it, and a resume names what differs.
    """

    _new_runtime: Callable[[], Runtime] = Runtime

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | str | timedelta | None = None,
        keep: int | None = 2,
        keep_every: int | None = None,
        best: str | None = None,
        redundancy: str = "auto",
        archive: str | os.PathLike[str] | None = None,
        archive_every: int | str | timedelta | None = None,
        archive_keep: int | str | None = "same",
        archive_deltas: bool = False,
        background: bool = True,
        overlap: bool = False,
        staging: str | int | None = None,
        device_staging: str | int | None = None,
        group: Any = None,
        timeout: str | float | timedelta = "10min",
        node: str | None = None,
        mtbf: str | float | timedelta = "24h",
        deadline: datetime | str | float | timedelta | None = None,
        stop_file: str | os.PathLike[str] | None = None,
        grace: str | float | timedelta = "2min",
        on_event: Callable[[dict[str, Any]], object] | None = None,
        watchdog: str | float | timedelta | None = None,
        guard: str | None = None,
        skip_spikes: bool = False,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        self._job = Job(self._new_runtime(), notes_start=True, **arguments)
        self._restored: Checkpoint | None = None
        self._belongings = self._job.tracking.hand_over(self._job.drop)

    def track(self, **objects: Any) -> None:
        """Name the objects that make up the job's state.

            ckpt.track(model=model, optimizer=optimizer, stats={"tokens": 0})

        They may be anything with `state_dict` and `load_state_dict`, tensors, arrays, writable
        buffers, `Shard`s, random generators, types given to `relume.register`, and containers and plain
        objects of those and of plain values. Containers are read anew at each save. The global generators
        are always tracked.
        """
        _adopt(sys._getframe(1))
        self._job.track(objects)

    def track_all(self) -> None:
        """Track the stateful objects in the caller's variables, under their names, and say which those are.

            ckpt.track_all()
            for step in ckpt.steps(100_000):
                train_step()

        Call it once all of them are made. Variables that the loop gives new values, such as `t += dt`, are saved
        under "locals", and a resume assigns them.
        """
        _adopt(sys._getframe(1))
        self._job.track_all(sys._getframe(1))

    def ignore(self, *names: str) -> None:
        """Name the variables or paths that are meant to start afresh. They are not restored, and not warned of.

            ckpt.ignore("running_loss", "stats/seconds")

        `*` stands for anything.
        """
        self._job.tracking.ignore(names)

    def resume(
        self,
        *,
        step: int | None = None,
        tag: str | None = None,
        init_from: str | os.PathLike[str] | None = None,
        required: bool = False,
        reshard: bool = True,
        skip: Iterable[str] = (),
        reduce: Reduce | None = None,
        rename: Mapping[str, str] | None = None,
        grow: Iterable[str] = (),
        init_only: Iterable[str] | None = None,
        settings: str | Iterable[str] = "saved",
    ) -> int:
        """Restore the tracked objects in place, and return the checkpoint's step: 0 on a first run.

            done = ckpt.resume()  # steps() does this by itself
            done = ckpt.resume(settings="new")  # go on with the script's new learning rate

        Args:
            step, tag: Roll back to that checkpoint. Left in a requeued script, the call goes on from
                the saves made since. With neither: the newest that can be made whole.
            init_from: Another run to continue, while this one has no checkpoint of its own.
            required: Raise rather than start afresh.
            reshard: False refuses another number of ranks, or other shard boundaries.
            init_only: Take only these paths from `init_from`, and start at step 0. `skip` then applies to
                that checkpoint alone, so the call can stay in a script that is requeued.
            settings: "new" lets the settings that the script has changed, such as a rate, win over the saved ones.
                A list of paths lets only those win, and keeps the others as saved with no warning.
            skip: Names or paths to leave out, such as "optimizer" or "model/head". `*` stands for anything.
            rename: Saved paths to live ones, as in {"model/encoder": "model/backbone"}.
            grow: Paths whose live array may be larger. The saved values go to its start.
            reduce: For values that differed between ranks, when the layout changes: a path such as
                "stats/steps" to `max`, `min`, `sum`, "mean", "first", or a function of all ranks' values.
                "split" deals the rows of all ranks' arrays out evenly, as particles need.
        """
        return self._resume(**{name: value for name, value in locals().items() if name != "self"})

    def _resume(self, **arguments: Any) -> int:
        found = self._job.resume(**arguments)
        self._restored = found and Checkpoint._restored_from(found.source, found.record, arguments.get("reduce"))
        return found.step if found else 0

    @property
    def restored(self) -> Checkpoint | None:
        """The checkpoint that `resume()` loaded, or None.

            if ckpt.restored:
                print(ckpt.restored.metrics)

        It is None before `resume()` too.
        """
        return self._restored

    def save(
        self,
        step: int,
        *,
        metrics: Mapping[str, Any] | None = None,
        tag: str | None = None,
        wait: bool = False,
    ) -> None:
        """Save the state after `step` steps.

            ckpt.save(step, metrics={"val_loss": loss}, tag="warm")

        Returns once the live state may change; with `wait=True`, once the checkpoint is committed.
        A `tag` names the checkpoint and keeps it from rotation, until that tag is used again.
        """
        self._job.save(step, metrics, tag, wait)

    def step(self, step: int) -> bool:
        """End a step: save if it is time, on a new best, or on preemption. Returns whether it saved.

            for step in range(ckpt.resume() + 1, total + 1):
                train_step()
                ckpt.step(step)

        After a save on preemption it raises `Preempted`.
        """
        return self._job.step(step)

    def report(self, **metrics: Any) -> None:
        """Give metrics of the step under way. Rank 0's go into the run's history, and into that step's checkpoint.

            ckpt.report(loss=loss)

        Once `step()` has ended a step, give its metrics to `save()` instead.
        """
        self._job.report(metrics)

    def steps(self, total: int | None) -> Iterator[int]:
        """Resume unless `resume()` has, and yield the steps that are left of 1 to `total`.

            for step in ckpt.steps(100_000):
                train_step()

        Calls `step()` after each, and saves the last one durably. With None, it runs until `stop()`, and a run that has
        stopped stays stopped.
        """
        job, last = self._job, math.inf if total is None else amounts.count(total, "total (or None)", 0)
        steps.settle_open_step(job)
        if has_resumed := job.loop.ended is None:
            self._resume(leads=True)
        if self._restored is not None and 0 < last <= self._restored.step == job.loop.ended:
            job.say_finished(self._restored.step)
        return steps.Steps(job, last, self, has_resumed=has_resumed)

    def unwatched(self) -> AbstractContextManager[None]:
        """A block of work that may take any time, whatever `watchdog` says.

            with ckpt.unwatched():
                evaluate()

        While any one rank is inside it, the time counts for none.
        """
        return self._job.watchdog.paused()

    def stop(self) -> None:
        """Make this step the last of `steps()`. It is saved whole, so a restart does not repeat it.

            if has_converged:
                ckpt.stop()

        Every rank must call it in the same step.
        """
        self._job.loop.is_stopping = True

    def mark_bad(self, *, step: int | None = None, tag: str | None = None) -> None:
        """Have `resume()` pass over a checkpoint, by default the newest.

            ckpt.mark_bad(step=4000)

        Its files stay for inspection, until `relume prune --bad`.
        """
        self._job.mark_bad(step, tag)

    def wait(self) -> None:
        """Return once the save in flight is committed, or raise its failure.

            ckpt.save(step)
            evaluate()  # while the save is written
            ckpt.wait()

        It does not wait for the archive; `close()` does.
        """
        self._job.call(lambda: self._job.agree("wait", "waiting"))

    def close(self) -> None:
        """Save what a loop has left unsaved, wait for that and for the archive, and free the folder.

            with relume.Checkpointer("runs/gpt") as ckpt:  # which calls close() at its end
                ...

        Raises `SaveError` if the last save has failed, or if the archive lacks something.
        """
        self._job.close()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._job.close(error)
