"""The user's program on one rank: resume, some steps, close, and what people do about an interrupt."""

from contextlib import suppress

import relume
from relume._group import Solo
from tests.simulator import values
from tests.simulator.network import SimulatedGroup
from tests.simulator.plans import TIMEOUT_S
from tests.simulator.runtime import SimulatedRuntime

INTERRUPTS = (KeyboardInterrupt, SystemExit)


class _Checkpointer(relume.Checkpointer):
    def __init__(self, runtime, directory, **options):
        self._new_runtime = lambda: runtime
        super().__init__(directory, **options)


class Program:
    def __init__(self, job, rank):
        self._job, self._rank, self._plan, self._setup = job, rank, job.plan, job.setup
        self._returns = job.returns[rank]
        self._state = self._state_at(0)
        self._ended = None  # the step that steps() is to go on from
        self._is_closing = False

    def _state_at(self, step):
        return values.state_at(self._setup, step, self._rank, len(self._job.nodes))

    def run(self):
        job, rank, setup = self._job, self._rank, self._setup
        self._checkpointer = _Checkpointer(
            SimulatedRuntime(job, rank),
            job.folder(rank, job.disks[rank]),
            keep=setup.keep,
            keep_every=setup.keep_every,
            best="min:loss" if setup.has_best else None,
            staging=setup.staging,
            redundancy=setup.redundancy,
            archive=job.archive and job.folder(rank, job.archive),
            archive_deltas=setup.has_deltas,
            group=SimulatedGroup(job.network, rank) if len(job.nodes) > 1 else Solo(),
            timeout=TIMEOUT_S,
            node=job.nodes[rank],
            on_event=job.on_event,
        )
        with self._checkpointer as checkpointer:
            checkpointer.track(**self._state)
            try:
                self._work()
            except INTERRUPTS:
                job.interrupted.add(rank)
                if self._plan.reaction_s:
                    job.scheduler.sleep(self._plan.reaction_s)
                if self._plan.reaction == "raise":
                    raise
                if self._plan.reaction == "save" and not self._is_closing:
                    self._save_again()
                checkpointer.close()
                self._returns.append(("close again" if self._is_closing else "close", None))

    def _work(self):
        plan = self._plan
        if plan.marks == "first":
            self._mark()
        self._resume()
        for at, step in enumerate(self._job.steps[: plan.saves]):
            self._end_step(step, plan.calls[at % len(plan.calls)])
        if plan.marks == "last":
            self._mark()
        self._is_closing = True
        self._checkpointer.close()
        self._returns.append(("close", None))

    def _save_again(self):
        if self._ended is None:
            if self._plan.rollback:  # asked for twice, it would be another rollback
                return
            self._resume()
        for step in self._job.steps[-2:]:  # the first try may only hear of the save before it
            if self._end_step(step, "wait" if self._plan.calls[0] == "wait" else "save and wait"):
                return

    def _resume(self):
        step = self._checkpointer.resume(**dict([self._plan.rollback] if self._plan.rollback else []))
        if values.bits(self._state) != values.bits(self._state_at(step)):
            self._job.wrong.append(self._rank)
        self._returns.append(("resume", step))
        self._ended = step

    def _mark(self):
        with suppress(relume.UnrecoverableError):  # there may be nothing to mark
            try:
                self._checkpointer.mark_bad()
            except relume.SaveError as error:
                if self._ended is not None:
                    self._returns.append(("failed save", f"mark: {error}"))
                raise
            self._job.has_marked = True

    def _end_step(self, step, call):
        checkpointer, job = self._checkpointer, self._job
        values.overwrite(self._state, self._state_at(step))
        if self._plan.step_s:
            job.scheduler.sleep(self._plan.step_s)
        metrics, tag = self._setup.metrics_of(step), self._setup.tag_of(step)
        ended, self._ended = self._ended, -1
        try:
            if tag or call in ("wait", "save", "save and wait"):
                checkpointer.save(step, metrics=metrics, tag=tag, wait=call == "wait")
                if call == "save and wait":
                    checkpointer.wait()
                outcome = "save" if call.endswith("wait") else "started"
            elif call == "steps" and ended == step - 1:
                for given in checkpointer.steps(step):
                    if given != step:
                        job.repeated.append(given)
                        return False
                    checkpointer.report(**metrics)
                outcome = "save"
            else:
                checkpointer.report(**metrics)
                outcome = "started" if checkpointer.step(step) else "passed"
        except relume.SaveError as error:  # a program may go on, and try again later
            self._returns.append(("failed save", f"{step}: {error}"))
            if job.has_deaths:
                raise
            return False
        self._returns.append((outcome, step))
        self._ended = step
        return True
