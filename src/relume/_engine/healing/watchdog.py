"""The thread on each rank that watches the steps. Rank 0 hears from all and decides; the others watch rank 0.

Time is counted in ticks of this thread, so a job that is suspended as a whole, or a clock that jumps, adds one at most.
"""

from __future__ import annotations

import faulthandler
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from relume._engine import events, frames
from relume._engine.healing import blame, sentinel
from relume._engine.ledger import Ledger
from relume._engine.run.saver import Saver
from relume._group.star import arrivals, connect_star
from relume._policy.signals import termination_put_off

EXIT_CODE = 76
UNWATCHED, BUSY, IN_RELUME, IN_VOTE, STEPPING = "unwatched", "busy", "in Relume", "in a vote", "stepping"
_WARM_UP_STEPS = 2  # DDP and torch.compile do their work again in the second
_LONGEST_TICK_S, _ANSWER_S, _LOG_S, _LINGER_S = 1.0, 1.5, 3.0, 0.5
_MAX_UNSENT_BYTES = 1 << 16
_MARGIN, _FLOOR_S, _STEPS_TO_LEARN = 10, 60.0, 5
_STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
_open: set[Watchdog] = set()


class _Limit:
    """How long a step may take: as was given, or as follows from the longest step of this job and of earlier ones."""

    def __init__(self, given_s: float | None, ledger: Ledger) -> None:
        self._given_s = given_s
        self.longest_s = ledger.longest_step_s
        self._is_remembered = self.longest_s > 0
        hangs = [each for each in ledger.incidents if each["kind"] == "hang"]
        self._last_hang = (hangs[-1]["step"], hangs[-1].get("limit_s", 0.0)) if hangs else (-1, 0.0)

    def at(self, step: int, steps_seen: int) -> float:
        """The limit for that step, after this job has watched so many."""
        if self._given_s is not None:
            return self._given_s
        if not self._is_remembered and steps_seen < _STEPS_TO_LEARN:
            return math.inf
        # The last hang may have been a step that is really so long. Without more room it would never end.
        hung_step, hung_limit_s = self._last_hang
        return max(_FLOOR_S, _MARGIN * self.longest_s, 2 * hung_limit_s if step <= hung_step else 0)


@dataclass
class _Rank:
    """What is known of a rank."""

    state: str = UNWATCHED
    boundaries: int = 0
    stalled_s: float = 0.0
    silent_s: float = 0.0
    report: blame.Report | None = None


class NoWatchdog:
    """A watchdog that does nothing, for a job without one. `Watchdog` says what these do."""

    def end_step(self, step: int) -> None: ...

    def end_loop(self) -> None: ...

    def await_news(self) -> None: ...

    def paused(self) -> AbstractContextManager[None]:
        return nullcontext()

    def counting(self, after_s: float = 0.0) -> AbstractContextManager[None]:
        return nullcontext()


class Watchdog(NoWatchdog):
    """One rank's watch over the job's steps. Creating it is collective. Nothing else is."""

    def __init__(self, saver: Saver) -> None:
        run, given_s = saver.run, saver.run.options.watchdog_s
        self._saver, self._control, self._runtime, self._reporter = saver, saver.control, run.runtime, run.reporter
        self._rank, self._nodes, self._grace_s = saver.control.rank, run.topology.nodes, run.options.grace_s
        self._limit, self._limit_s = _Limit(given_s, run.reporter.ledger), given_s or math.inf
        self._tick_s = min((given_s or math.inf) / 10, _LONGEST_TICK_S)
        self._thread = threading.get_ident()
        self._step = self._boundaries = self._steps_in_loop = self._pauses = 0
        self._is_closed, self._is_outside, self._counts_from_s = False, False, math.inf
        self._stack: frames.Stack = []
        """Of the last step's end."""
        self._origin = frames.stack_of(sys._getframe())
        self._busy: list[None] = []
        self._turn, self._has_news = threading.Lock(), threading.Event()
        self._links = connect_star(self._control)
        self._ranks = {rank: _Rank() for rank in (self._rank, *self._links)}
        self._dead: list[int] = []
        if self._rank == 0 and (unlinked := len(self._nodes) - len(self._ranks)):
            events.warn(
                f"{unlinked} of the ranks can't open a TCP connection to rank 0 on {self._nodes[0]}. Each still ends "
                "itself if its step hangs, but the watchdog can't tell who waits for whom. Check the firewall."
            )
        faulthandler.register(_STACK_SIGNAL, 2)
        _open.add(self)
        sockets = [link.socket.fileno() for link in self._links.values()]
        command = [sys.executable, "-I", "-S", sentinel.__file__, *map(str, (os.getpid(), +_STACK_SIGNAL, *sockets))]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "bufsize": 0}
        self._sentinel = subprocess.Popen(command, pass_fds=sockets, **pipes)
        threading.Thread(target=self._watch, name="relume-watchdog", daemon=True).start()
        run.runtime.busy = self.busy

    def end_step(self, step: int) -> None:
        self._thread, self._step = threading.get_ident(), step + 1
        self._boundaries += 1
        self._stack = frames.stack_of(sys._getframe(2))
        if self._is_outside:  # so this is another loop
            self._is_outside, self._steps_in_loop = False, 0
        self._steps_in_loop += 1
        if self._steps_in_loop == _WARM_UP_STEPS:
            self._announce()

    def end_loop(self) -> None:
        """Nothing is watched until another loop has warmed up."""
        self._steps_in_loop = 0
        self._announce()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No rank's step gets older while any rank is inside."""
        self._pauses += 1
        try:
            self._announce()  # now, since the work may keep the GIL from our thread
            yield
        finally:
            self._pauses -= 1
            self._announce()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Work of Relume's, on any thread, that may keep all other threads from running for up to the timeout."""
        self._busy.append(None)
        try:
            self._announce()
            yield
        finally:
            self._busy.pop()
            self._announce()

    def _has_left_loop(self) -> bool:
        """A loop can end without a word: over `step()`, or by a `break` while a progress bar holds on to `steps()`."""
        ended, now = self._stack, frames.stack_of(sys._current_frames().get(self._thread))
        if now and ended and now[-1][0] is not ended[-1][0]:
            return False  # a generator has yielded as its frame was read, and so has lost the way to its caller
        # One that makes a Checkpointer in each round, as a sweep does, is not the loop of the steps.
        loops = [each for each in frames.loops_around(ended) if not frames.is_inside([each], self._origin)]
        return bool(loops) and not frames.is_inside(loops, now) and ended is self._stack

    @contextmanager
    def counting(self, after_s: float = 0.0) -> Iterator[None]:
        """After so long inside, the step gets older although a call of Relume's is open."""
        try:
            self._counts_from_s = time.monotonic() + after_s
            yield
        finally:
            self._counts_from_s = math.inf

    def await_news(self) -> None:
        """A peer has been lost. Give our thread a moment to see which, and to log that."""
        if self._rank == 0:
            with termination_put_off():  # the launcher has seen the loss too, and is ending the others
                self._has_news.wait(_ANSWER_S)

    def close(self) -> None:
        with self._turn:
            self._is_closed = True
            for link in self._links.values():
                link.send({"kind": "leaving"})
            self._sentinel.kill()
            self._sentinel.communicate()
        _open.discard(self)
        if not _open:
            faulthandler.unregister(_STACK_SIGNAL)

    def _state(self) -> str:
        if self._pauses or self._steps_in_loop < _WARM_UP_STEPS or self._is_outside:
            return UNWATCHED
        is_overdue = time.monotonic() >= self._counts_from_s
        if self._busy and not is_overdue:
            return BUSY
        if self._thread not in self._runtime.threads_in_calls or is_overdue:
            return STEPPING
        return IN_VOTE if self._control.is_waiting else IN_RELUME

    def _announce(self) -> None:
        """Give a sign of life to the peers and the sentinel."""
        with self._turn:
            if self._is_closed:
                return
            state, self._limit_s = self._state(), self._limit.at(self._step, self._boundaries - _WARM_UP_STEPS)
            status = {"state": state, "boundaries": self._boundaries, "longest_s": self._limit.longest_s}
            for link in self._links.values():
                if len(link.unsent) < _MAX_UNSENT_BYTES:
                    link.send({"kind": "status", **status})
            self._allow_silence(self._limit_s + self._tick_s + self._patience_s(state))

    def _patience_s(self, state: str) -> float:
        """How much longer than the limit a rank in that state may be silent."""
        return {UNWATCHED: math.inf, BUSY: self._control.timeout_s}.get(state, 0.0)

    def _allow_silence(self, duration_s: float) -> None:
        with suppress(OSError, ValueError, AttributeError):  # it has been ended
            self._sentinel.stdin.write(b"%f\n" % duration_s)  # type: ignore[union-attr]

    @staticmethod
    def _hear(rank: _Rank, state: str, boundaries: int) -> None:
        rank.stalled_s = rank.stalled_s if boundaries == rank.boundaries else 0.0
        rank.state, rank.boundaries, rank.silent_s = state, boundaries, 0.0

    def _listen(self, duration_s: float, is_enough: Callable[[], bool] = bool) -> None:
        end_s = time.monotonic() + duration_s
        while (left_s := end_s - time.monotonic()) > 0 and not is_enough():
            for rank, link in arrivals(self._links, left_s):
                for message in link.receive():
                    self._handle(rank, message)
                if not link.is_open and rank in self._ranks and not self._is_closed:
                    self._forget(rank)
                    self._dead.append(rank)
                    self._reporter.log(
                        "failure", step=self._step, cause="killed", ranks=[rank], nodes=[self._nodes[rank]]
                    )
                    self._has_news.set()

    def _forget(self, rank: int) -> None:
        with self._turn:
            self._ranks.pop(rank, None)

    def _handle(self, rank: int, message: dict[str, Any]) -> None:
        kind = message.pop("kind")
        if rank not in self._ranks or self._is_closed:
            return
        if kind == "status":
            self._hear(self._ranks[rank], message["state"], message["boundaries"])
            self._limit.longest_s = max(self._limit.longest_s, message["longest_s"])
        elif kind == "leaving":
            self._forget(rank)
        elif kind == "question":
            with self._turn:
                self._links[rank].send({"kind": "report", "report": self._report()})
        elif kind == "report":
            self._ranks[rank].report = blame.Report(*message["report"])
        elif kind == "verdict":
            self._within(_LOG_S, lambda: self._reporter.log("hang", **message["event"]))
            self._exit(message["may_commit"])

    def _watch(self) -> None:
        own, step_s = self._ranks[self._rank], 0.0
        while not self._is_closed:
            start_s, start_cpu_s, boundaries = time.monotonic(), time.process_time(), self._boundaries
            self._is_outside = self._has_left_loop()
            self._announce()
            self._listen(self._tick_s)
            gap_s = time.monotonic() - start_s
            if not self._is_excused() and STEPPING in (own.state, self._state()):
                # A long gap was a step if the process was at work in it, and else a suspension.
                step_s += min(gap_s, max(2 * self._tick_s, time.process_time() - start_cpu_s))
            if boundaries != self._boundaries:
                self._limit.longest_s, step_s = max(self._limit.longest_s, step_s), 0.0
            self._reporter.longest_step_s = self._limit.longest_s
            self._hear(own, self._state(), self._boundaries)
            if (stalled_s := self._count(min(gap_s, 2 * self._tick_s))) > self._limit_s + 2 * self._tick_s:
                self._fire(stalled_s)
        for link in self._links.values():
            link.close()

    def _is_excused(self) -> bool:
        """Whether some rank is at work that the others may have to wait for."""
        return any(each.state in (UNWATCHED, BUSY, IN_RELUME) for each in self._ranks.values())

    def _count(self, passed_s: float) -> float:
        """Add to each rank's clocks. Returns the longest that is this rank's to judge."""
        if self._is_closed:
            return 0.0
        ranks, is_excused = self._ranks.values(), self._is_excused()
        for each in ranks:
            each.silent_s += passed_s
            each.stalled_s += passed_s if each.state == STEPPING and not is_excused else 0.0
        if self._rank and 0 in self._ranks:
            return self._ranks[0].silent_s - self._patience_s(self._ranks[0].state)
        return max(max(each.stalled_s, each.silent_s - self._patience_s(each.state)) for each in ranks)

    def _report(self) -> blame.Report:
        return blame.report_on(self._thread, self._state() == IN_VOTE)

    def _tell_all(self, message: dict[str, Any]) -> None:
        with self._turn:
            for link in self._links.values() if self._rank == 0 else ():
                link.send(message)

    def _fire(self, stalled_s: float) -> None:
        self._allow_silence(self._limit_s + _ANSWER_S + _LOG_S)
        self._ranks[self._rank].report = self._report()
        self._tell_all({"kind": "question"})
        if self._rank == 0:
            self._listen(_ANSWER_S, lambda: all(each.report for each in self._ranks.values()))
        reports = {rank: each.report for rank, each in self._ranks.items() if each.report}
        silent = [*self._dead, *(self._ranks.keys() - reports.keys())]
        culprits, why = blame.find_culprits(reports, silent)
        if not silent and len(reports) < len(self._nodes):
            culprits, why = [], "not all ranks are in reach"
        event = {"step": self._step, "stall_s": stalled_s, "limit_s": self._limit_s, "ranks": culprits}
        event["nodes"] = sorted({self._nodes[rank] for rank in culprits})
        text = (
            f"watchdog: step {self._step} has taken over {self._limit_s:g} s. "
            f"{blame.describe(culprits, why, self._nodes)}{blame.stacks(reports, culprits)}\n"
            f"Exiting with code {EXIT_CODE}, so that the job is restarted. If it was only slow, raise watchdog=, or "
            "put the slow part in `with ckpt.unwatched():`."
        )

        def tell() -> None:
            events.logger.error("%s", text)
            self._reporter.event("hang", None, **event)

        self._within(_LOG_S, tell)
        self._tell_all({"kind": "verdict", "event": event, "may_commit": not silent})
        self._exit(may_commit=not silent)

    def _exit(self, may_commit: bool) -> None:
        """A save in flight needs every rank, so with a silent one there is nothing to wait for."""
        self._allow_silence(self._grace_s + 3 * _LOG_S)
        if may_commit:
            self._saver.has_committed(self._grace_s)
        self._within(_LOG_S, lambda: sys.stdout.flush())
        time.sleep(_LINGER_S)  # the launcher kills the rest as soon as one rank has gone
        os._exit(EXIT_CODE)

    @staticmethod
    def _within(timeout_s: float, action: Callable[[], object]) -> None:
        """For what may hang too: the stuck thread may hold a lock, or the disk may be what is stuck."""
        thread = threading.Thread(target=action, name="relume-watchdog", daemon=True)
        thread.start()
        thread.join(timeout_s)
