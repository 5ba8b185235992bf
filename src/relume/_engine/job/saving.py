"""The part of a save that runs on the job's own thread: the snapshot, and the ranks' agreement on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from relume._engine.healing.guard import Guard
from relume._engine.healing.watchdog import NoWatchdog
from relume._engine.job.loop import DUE, HIDDEN, Loop
from relume._engine.job.recorder import Recorder
from relume._engine.run import info
from relume._engine.run.run import SaveRequest
from relume._engine.run.saver import Saver
from relume._engine.run.tracking import Tracking
from relume._engine.runtime import without_collection
from relume._engine.save.replicas import Replicas
from relume._format.record import Metrics
from relume._state.memory import finish_device_work
from relume._state.nodes import GUARD
from relume._state.scalars import plain_metrics
from relume._state.snapshot import Snapshot
from relume.errors import SaveError


class Saving:
    """Takes snapshots of the tracked objects and hands them to the `Saver`. Both kinds of save are collective."""

    def __init__(
        self,
        saver: Saver,
        loop: Loop,
        tracking: Tracking,
        watchdog: NoWatchdog,
        guard: Guard | None,
        recorder: Recorder,
        on_save: Callable[[int], object],
    ) -> None:
        self._saver, self._loop, self._tracking = saver, loop, tracking
        self._watchdog, self._guard, self._recorder, self._on_save = watchdog, guard, recorder, on_save
        self._control, self._runtime, self._options = saver.control, saver.run.runtime, saver.run.options
        self.replicas = Replicas(saver.control, saver.run.runtime, saver.run.reporter.warn)
        self.last: SaveRequest | None = None
        """That of the latest save on the run's line."""

    @cached_property
    def info(self) -> dict[str, Any]:
        return info.of_job(self._control.size, self._options.info)

    def request(self, step: int, metrics: Metrics, **more: Any) -> SaveRequest:
        more |= {"sound_step": self._guard.sound_step, "spike_limit": self._guard.limit} if self._guard else {}
        more.setdefault("milestone", self._loop.is_milestone(step))
        more |= {"stops": self._loop.stops_by_now or None, "stopped": self._loop.is_stopping}
        return SaveRequest(step, plain_metrics(metrics), info=self.info, **more)

    def _snapshot(self, *, is_ending: bool = False) -> Snapshot:
        self._recorder.before_save()
        with self._runtime.busy():
            snapshot = self._tracking.snapshot(is_ending=is_ending)
        if self._guard:
            snapshot.trees[GUARD] = self._guard.learned()
        return snapshot

    @without_collection()
    def save(
        self, request: SaveRequest, start_s: float, *, wait: bool, is_explicit: bool = False, may_put_off: bool = False
    ) -> bool:
        """Returns False if the save has been put off."""
        loop, request, is_last = self._loop, self._loop.with_debts(request), request.is_final
        with self._saver.telling_failure(request.step), self._saver.calling(SaveError, f"saving step {request.step}"):
            if self._options.has_watchdog:
                with self._watchdog.counting():
                    finish_device_work()
            with self._watchdog.counting(after_s=self._options.timeout_s):  # a state_dict() may be slow, or may hang
                is_hidden, is_mid_step = self._tracking.gradient_state(may_put_off and loop.prefers_whole_steps)
                snapshot = None if (is_hidden and not is_last) else self._snapshot()
                checksums = self.replicas.look(snapshot) if snapshot else {}
            vote = [request.step, is_hidden, is_mid_step, loop.is_patient(start_s), checksums]
            steps, hidden, mid_step, patient, replicas = zip(*self._control.all_gather("capture", vote), strict=True)
            if len(set(steps)) > 1:
                raise SaveError(f"the ranks disagree on the step: they are saving steps {sorted(set(steps))[:8]}")
            if any(hidden) and is_explicit and wait:
                raise SaveError(f"cannot save step {request.step}: {HIDDEN}. Save after the optimizer's step.")
        if snapshot is None or (any(hidden) and not is_last) or (any(mid_step) and all(patient)):
            loop.put_off(request, is_hidden=any(hidden), is_explicit=is_explicit)
            return False
        if any(hidden):
            self._saver.run.reporter.warn(f"the last step is saved without its gradients, as {HIDDEN}")
        with self._saver.telling_failure(request.step):
            request = self._share(snapshot, request, replicas)
        if loop.leaving:
            self._runtime.signals.answer()
        self._saver.votes.forget(DUE)
        loop.begin_save(start_s)
        self._saver.save(snapshot, request, start_s, wait=wait)
        self._on_save(request.step)
        loop.end_save()
        self.last = request
        return True

    @without_collection()
    def save_aside(self, step: int, **kind: bool) -> None:
        """A base or a partial checkpoint, which lie beside the run's line."""
        is_ending = "partial" in kind
        with self._saver.calling(SaveError, f"saving step {step}"):
            request = self.request(step, self._loop.metrics if is_ending else {}, milestone=False, **kind)
            is_possible = is_ending or not self._tracking.gradient_state()[0]
            snapshot = self._snapshot(is_ending=is_ending) if is_possible else None
            replicas = self._control.all_gather("aside", self.replicas.look(snapshot) if snapshot else None)
        if snapshot is not None and None not in replicas:
            self._saver.save(snapshot, self._share(snapshot, request, replicas), self._runtime.monotonic(), wait=True)

    def _share(self, snapshot: Snapshot, request: SaveRequest, replicas: Sequence[dict[str, str]]) -> SaveRequest:
        self.replicas.share(snapshot, replicas)
        return dataclasses.replace(request, drifted=self.replicas.have_drifted)
