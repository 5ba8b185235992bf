"""Inside the script's processes: sends checkpoints to scratch, records each step, and halts for the kill."""

from __future__ import annotations

import gc
import glob
import json
import os
import signal
import socket
import sys
import time
from typing import Any, NoReturn
from urllib.parse import quote

from relume._drill import open_files, trace
from relume._drill.checksums import Checksums
from relume._drill.landmarks import find_hooks, find_landmarks
from relume._drill.lines import LineWatch
from relume._drill.variables import find_variables, with_uses
from relume._engine import hooks
from relume._engine.job.job import Job
from relume._group import launched_ranks
from relume._group.job import job_rank
from relume._script.habits import locals_of
from relume._script.source import script_frames
from relume._storage import Storage, bare, is_url, open_storages

_plan = trace.Plan(*json.loads(os.environ[trace.PLAN_VARIABLE]))


def _job_rank() -> int:
    return job_rank() or 0


def _uses_comb(job: Job) -> bool:
    state = getattr(sys.modules.get("relume.comb"), "_state", None)
    return state is not None and state.job is job


def _mirror(location: Any, disk: str) -> Any:
    """Where `location` lies in scratch. What is no location is left for the Checkpointer to refuse."""
    location = location.location if isinstance(location, Storage) else location
    if not isinstance(location, (str, os.PathLike)) or not os.fspath(location):
        return location
    if is_url(location):
        return os.path.join(_plan.disks, "buckets", quote(bare(os.fspath(location)).rstrip("/"), safe=""))
    return os.path.join(_plan.disks, disk, os.path.abspath(os.path.expanduser(os.fsdecode(location))).lstrip("/"))


class _Follower:
    """The recorder of this process's steps. The first Checkpointer to end one leads, and any others go along."""

    def __init__(self) -> None:
        self.probes: list[_Probe] = []
        self.lead: _Probe | None = None
        self.is_saved = False
        self.watch: LineWatch | None = None
        self._rank = self._count = 0
        self._step: int | None = None

    def _open(self) -> list[_Probe]:
        return [each for each in self.probes if each.is_open]

    def moment(self, step: int) -> dict[str, Any]:
        if len(self._open()) > 1:  # have every launch notice a dropped Checkpointer at the same step
            for frame in script_frames():
                locals_of(frame)  # drops the copy that tracing has left in the frame, before Python 3.13
            gc.collect()
        checksums = Checksums([each.job for each in self._open()])
        return {"step": step, "state": checksums.state, "variables": find_variables(checksums)}

    @property
    def wants_save(self) -> bool:
        return _plan.save_after is not None and self._count >= _plan.save_after

    def end_step(self, probe: _Probe, step: int, is_last: bool) -> None:
        if self.lead is None:
            self._rank, job = _job_rank(), probe.job
            facts = {name: getattr(probe, name) for name in ("directory", "has_called_resume", "restored")}
            facts |= {"uses_comb": _uses_comb(job), "streams": open_files.streams()}
            size = max(job.control.size, (launched_ranks() or ("", 1))[1])
            trace.write(_plan, self._rank, hooks=find_hooks(), node=job.options.node, job_size=size, **facts)
        if self.lead is None or (not self.lead.is_open and self.lead.directory == probe.directory):
            if self.lead and probe.saved_step is None:
                probe.saved_step = self.lead.saved_step
            self.lead = probe
        if probe is not self.lead:
            return
        if step != self._step:
            self._step = step
            if not self._count and probe.restored and probe.restored["step"] == step:
                trace.write(_plan, self._rank, repeated=self.moment(step))
                return
            self._count += 1
            lines = self.watch.end_step() if self.watch else None
            moment = self.moment(step)
            if self._count == 1 and self.watch:
                moment["variables"] = with_uses(moment["variables"], self.watch.resumed_at)
            tracked = {name: value for each in self._open() for name, value in each.job.tracking.objects.items()}
            progress = {"landmarks": find_landmarks(tracked), "lines": lines, "total": probe.total}
            trace.write(_plan, self._rank, step=moment, written=open_files.written(), **progress)
            if self.watch:
                self.watch.go_on()
            is_last = is_last or self.is_saved or self._count >= _plan.most_steps
        if is_last:  # also spares the user's files from what follows the loop
            for each in self._open():
                each.job.finish_saves(with_archive=_plan.splits_nodes)
            open_files.flush()
            trace.write(_plan, self._rank, saved_step=probe.saved_step, is_halted=True)
            _await_kill()


_follower = _Follower()


class _Probe(hooks.Hooks):
    """The drill's hooks in one Checkpointer of the script's."""

    follows_clock = False  # or the saves would differ from launch to launch

    def __init__(self, job: Job, arguments: dict[str, Any]) -> None:
        directory, disk = arguments["directory"], "nodes/{node}" if _plan.splits_nodes else "shared"
        self.job, self.directory = job, str(getattr(directory, "location", directory))
        self.has_called_resume = False
        self.restored: dict[str, Any] | None = None
        self.saved_step: int | None = None
        self.total: int | None = None
        _follower.probes.append(self)
        trace.write(_plan, _job_rank(), is_reached=True)
        if arguments["node"] == trace.TRIPWIRE:  # read from the environment before the tripwire was lifted
            arguments["node"] = _plan.real_node
        node = arguments["node"] or os.environ.get("RELUME_NODE")
        if _plan.splits_nodes and node in (None, "", socket.gethostname()):
            arguments["node"] = f"node{_job_rank()}"
        arguments |= {name: _mirror(arguments[name], "shared") for name in ("archive", "stop_file")}
        arguments |= {"watchdog": None, "guard": None}  # tracing slows the steps, and a fault is the script's own
        arguments["directory"] = directory if is_url(directory) else _mirror(directory, disk)

    @property
    def is_open(self) -> bool:
        return hasattr(self.job, "loop") and not (self.job.is_closed or self.job.is_dropped)

    @staticmethod
    def open_storages(location: Any, timeout_s: float = 600.0) -> list[Storage]:
        """Reading finds what this drill has written there, and otherwise the real thing."""
        for disk in ("nodes/{node}", "shared") if isinstance(location, (str, os.PathLike)) else ():
            mirror = _mirror(location, disk)
            if glob.glob("*".join(map(glob.escape, mirror.split("{node}")))):
                return open_storages(mirror, timeout_s)
        return open_storages(location, timeout_s)

    @staticmethod
    def on_plain_call(name: str) -> None:
        reason = (
            f"the script uses relume.torch.{name}, whose callers look for checkpoints and remove them by their real "
            "paths, so they can't be sent to a scratch folder. The drill needs relume.Checkpointer or relume.comb."
        )
        trace.write(_plan, _job_rank(), refusal=reason)
        _await_kill()

    def on_resume(self, step: int | None) -> None:
        self.has_called_resume, self.restored = True, None if step is None else _follower.moment(step)
        if step is not None and _follower.watch is None:
            _follower.watch = LineWatch(_plan.timeout_s / 2)

    def on_loop(self, total: int | None) -> None:
        self.total = total

    def on_step(self, step: Any, is_last: bool = False) -> None:
        if self.is_open and hasattr(step, "__index__"):  # else the Checkpointer has an error to raise
            _follower.end_step(self, int(step), is_last)

    def should_save(self, step: int) -> bool:
        # A save that the script made itself is the one that a real restart would get.
        return _follower.wants_save and self.saved_step != step

    def on_save(self, step: int) -> None:
        self.saved_step = step
        _follower.is_saved |= self is _follower.lead and _follower.wants_save


def _await_kill() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    while True:
        time.sleep(0.5)
        if not os.path.isdir(_plan.traces):  # out of the drill's reach, and the drill has ended
            os.kill(os.getpid(), signal.SIGKILL)


def install() -> None:
    """Called once the engine is loaded. A launcher that only imports Relume must still pass the tripwire on."""
    if os.environ.get("RELUME_NODE") == trace.TRIPWIRE:
        del os.environ["RELUME_NODE"]
        if _plan.real_node is not None:
            os.environ["RELUME_NODE"] = _plan.real_node
    hooks.installed = _Probe
    sys.addaudithook(open_files.note_open)
