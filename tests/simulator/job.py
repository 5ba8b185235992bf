"""One launch of the user's program, or of a command. One fault may strike while it runs, and one intruder start."""

import errno
import gc
from dataclasses import replace
from functools import partial
from random import Random

from greenlet import getcurrent

from relume._storage import Folder
from tests.simulator import plans
from tests.simulator.commands import run_command
from tests.simulator.disk import fail
from tests.simulator.network import Network
from tests.simulator.plans import CHANGES, MOMENT_S, NEEDS_SPACE, TIMEOUT_S, Call, Plan
from tests.simulator.program import INTERRUPTS, Program
from tests.simulator.runtime import Signals
from tests.simulator.scheduler import Killed, Scheduler
from tests.simulator.system import SimulatedSystem
from tests.simulator.theory import kind_of


class Job:
    def __init__(self, world, plan, *, command=None, beside=None):
        self.plan, self.setup, self.number, self.command = plan, world.setup, world.jobs, command
        self.random = Random(plan.seed)
        self.disks = [world.disk_of(node) for node in world.placement]
        self.nodes = world.placement[: 1 if command else None]
        if beside and plan.locks == plans.LOCAL_LOCKS:
            self.nodes = [f"other-{node}" for node in self.nodes]
        self.archive, self.published = world.archive, world.published
        self.steps = world.take_steps(plan.steps)
        self.scheduler = beside.scheduler if beside else Scheduler(self.random)
        self.locks = beside.locks if beside else {}
        self.openers = beside.openers if beside else []  # of (file, process, whether it is still open or mapped)
        self.processes = [self.scheduler.process() for _ in self.nodes]
        self.signals = [Signals() for _ in self.nodes]
        self.network = Network(self, is_framed=self.random.random() < 0.1)
        self.stale = {disk: dict(world.earlier.get(disk.name, {})) for disk in self.disks if plan.is_stale}
        self.calls, self.exchanges, self.events = [], 0, []
        self.background_calls = set()  # the numbers of those that are not on a main thread
        self.struck = None  # (disk, call, path, phase), once the fault has struck
        self.has_met = False  # whether the call that the plan has no fault for has come
        self.returns = [[] for _ in self.nodes]  # each rank's (call, result), as far as it got
        self.errors = [None] * len(self.nodes)
        self.interrupted = set()  # the ranks whose program has seen an interrupt
        self.wrong, self.repeated, self.leaks = [], [], []
        self.unreadable = set()  # (disk, name) of each failed read
        self.has_deaths = self.has_marked = self.had_marked_at_intrusion = self.was_in_time = False
        self.target = None  # what a command has tagged or marked
        self.pruned = set()  # the checkpoints whose records it has deleted
        self.intruder = None
        self.owed_at_start = max([beside.newest_saved(), world.debt.owed]) if beside else ""
        self.capacities = {}
        self._world = world
        self._full_disk = self._failing_disk = self._again_at = None
        self._failures = 0
        self._exiting = set()  # the ranks whose program has ended, and so can't be interrupted

    def run(self):
        plan = self.plan
        self.scheduler.restlessness = self.random.choice((0.02, 0.1, 0.3) if plan.has_threads else (0, 0.05, 0.3))
        if plan.fault == plans.NO_ROOM:
            disk = self.disks[plan.at % len(self.disks)]
            self.capacities[disk] = disk.used_bytes() + plan.room_bytes
        gc.disable()
        try:
            self._start()
            self.scheduler.run()
        finally:
            gc.enable()
        return self

    def _start(self):
        for rank, process in enumerate(self.processes):
            process.start(partial(self._main, rank), "main")

    def _main(self, rank):
        process = self.processes[rank]
        try:
            run_command(self, rank) if self.command else Program(self, rank).run()
        except (Exception, *INTERRUPTS) as error:
            self.errors[rank] = None if process.is_dead else error
        getcurrent().pending = None
        self._exiting.add(rank)
        threads = process.exit()
        self.leaks += threads + ["a descriptor"] * process.descriptors

    def folder(self, rank, disk):
        return Folder(disk.root, SimulatedSystem(self, rank, disk))

    def overwrites(self, disk, file):
        """Before a write in a RAM folder: the file may have no name that a checkpoint knows."""
        for name, each in disk.files().items():
            if each is file and kind_of(name) in ("data", "shared data", "parity", "partner copy"):
                self._world.changed = name

    def newest_commit(self):
        return max(self._world.checkpoints.values(), default="")

    def newest_saved(self):
        return max((event["checkpoint"] for event in self.events if event["event"] == "save"), default="")

    @property
    def warnings(self):
        return [text for process in self.processes for text in process.warnings]

    @property
    def may_break(self):
        """Whether the fault excuses ranks that lose one another."""
        is_rough = self.plan.fault == plans.STALL or self.plan.fault in plans.RAW_INTERRUPTS
        return self.has_deaths or bool(self.struck and is_rough and len(self.nodes) > 1)

    def on_event(self, event):
        self.events.append(event)
        if self.plan.fault == plans.CALLBACK_EXIT and len(self.events) == self.plan.at + 1:
            self.struck = None, "callback", event["event"], "callback"
            raise SystemExit(1)
        if self.plan.step_s:
            self.scheduler.sleep(self.plan.step_s)

    def operation(self, rank, disk, call, path):
        """Before each system call, and with no disk before each wait."""
        plan, thread = self.plan, getcurrent()
        self.scheduler.turn()
        if plan.archive_call_s and disk is self.archive and call in CHANGES:
            self.scheduler.sleep(plan.archive_call_s)
        thread.check()
        if thread.name != "main":
            self.background_calls.add(len(self.calls))
        self.calls.append((call, path))
        if isinstance(plan.at, Call):
            thread.calls.append((call, path))
            is_due = plan.at.fits(rank, thread.calls)
        else:
            is_due = plan.at < len(self.calls) if plan.fault else plan.at + 1 == len(self.calls)
        if is_due and plan.fault and not self.struck:
            self._strike(rank, disk, call, path)
        elif is_due and not plan.fault and not self.has_met:
            self._meet()
        elif len(self.calls) == self._again_at:
            self._interrupt(rank)
        if thread.pending and not (plan.is_late and call in ("rename", "unlink")):
            thread.check()
        if disk is None:
            return
        if is_due and disk is self._failing_disk and self._failures < plan.burst:
            self._failures += 1
            if call in ("open", "read", "scan"):
                self.unreadable.add((disk, path[len(disk.root) + 1 :]))
            fail(errno.EIO, path)
        if disk is self._full_disk and call in ("create", "write", "make folder"):
            fail(errno.ENOSPC, path)

    def _meet(self):
        self.has_met = True
        wait = partial(self.scheduler.sleep, MOMENT_S) if isinstance(self.plan.at, Call) else lambda: None
        wait()  # for the job's other ranks and threads
        self._world.remember_listings()
        self._intrude()
        wait()

    def take_room(self, disk, call, path, size_bytes):
        if disk in self.capacities and size_bytes > 0 and disk.used_bytes() + size_bytes > self.capacities[disk]:
            self.struck = self.struck or (disk, call, path, self._phase(0, disk, call, path))
            fail(errno.ENOSPC, path)

    def _strike(self, rank, disk, call, path):
        fault = self.plan.fault
        if not self._can_strike(fault, disk, call):
            return
        self.struck = disk, call, path, self._phase(rank, disk, call, path)
        if fault == plans.FULL_DISK:
            self._full_disk = disk
            fail(errno.ENOSPC, path)
        elif fault == plans.IO_ERROR:
            self._failing_disk = disk
        elif fault == plans.STALL:
            self._intrude()
            self.scheduler.stall(TIMEOUT_S * self.random.choice((1.3, 2, 4)))
        elif fault == plans.CTRL_C:
            self._press_ctrl_c()
        elif fault == plans.SECOND_CTRL_C:
            self._interrupt(self.random.randrange(len(self.nodes)))
            self._again_at = len(self.calls) + self.random.randint(1, 12) if self.plan.burst > 1 else None
        elif fault == plans.THREAD_EXIT:
            getcurrent().interrupt(SystemExit(1))
        else:
            self._kill([rank] if fault == plans.RANK_DEATH else range(len(self.nodes)))

    def _can_strike(self, fault, disk, call):
        if fault == plans.THREAD_EXIT:
            return getcurrent().name != "main"
        if fault == plans.FULL_DISK:
            return call in NEEDS_SPACE
        if fault in (plans.IO_ERROR, plans.STALL):
            return disk is not None
        return fault not in (plans.EXCHANGE_DEATH, plans.CALLBACK_EXIT, plans.NO_ROOM)

    def _press_ctrl_c(self):
        if len(self.nodes) == 1 and not self.signals[0].is_in_call:
            self._interrupt(0)
            return
        # Every rank gets it in the first call that none has left yet.
        call = max(each.calls + (not each.is_in_call) for each in self.signals)
        for each in self.signals:
            each.held_in = call

    def _interrupt(self, rank):
        if rank not in self._exiting:
            self.processes[rank].threads[0].interrupt(KeyboardInterrupt())

    def _kill(self, ranks):
        self.has_deaths = True
        for rank in ranks:
            self.processes[rank].kill()
        raise Killed

    def _intrude(self):
        plan = self.plan
        if not plan.intruder:
            return
        if plan.locks == plans.REMOVED_LOCK:
            for disk in self.disks:
                if "relume.lock" in disk.files():
                    disk.set("relume.lock", None)
        is_job = plan.intruder == plans.SECOND_JOB
        saves, has_threads = plan.intruder_saves * is_job, plan.has_threads and is_job
        theirs = Plan(saves, at=-1, seed=plan.seed + 1_000_003, has_threads=has_threads, locks=plan.locks)
        if plan.wins_ties is not None:
            theirs = replace(theirs, wins_ties=not plan.wins_ties)
        if plan.intruder_stalls_at:
            theirs = replace(theirs, fault=plans.STALL, at=plan.intruder_stalls_at)
        self.had_marked_at_intrusion = self.has_marked
        self.intruder = Job(self._world, theirs, command=None if is_job else plan.intruder, beside=self)
        self.scheduler.restlessness = self.scheduler.restlessness or 0.02
        self.intruder._start()

    def _phase(self, rank, disk, call, path):
        if disk is None:
            return "wait"
        if disk is self.archive:
            return "archive copy"
        if call in ("unlink", "remove folder") or "/notes" in path:
            return "prune"
        if not self.returns[rank]:
            return "rebuild" if "/data" in path and call not in ("open", "read", "scan") else "start and restore"
        return "commit" if "/commits" in path or "/guard-" in path else "save"

    def exchange(self, rank):
        self.scheduler.turn()
        getcurrent().check()
        self.exchanges += 1
        if self.plan.fault == plans.EXCHANGE_DEATH and self.exchanges == self.plan.at + 1:
            self.struck = None, "exchange", "", "exchange"
            self._kill([rank])
