"""Inside the script's processes: sends checkpoints to scratch, records each step, and halts for the kill."""

from __future__ import annotations

import functools
import glob
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn
from urllib.parse import quote

from relume._drill import trace
from relume._drill.checksums import Checksums
from relume._drill.variables import find_variables
from relume._engine.session.session import Session
from relume._engine.session.trigger import SaveTrigger
from relume._group import launched_ranks, torch_rank
from relume._storage import Storage, is_url, open_storages

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_plan = trace.Plan.current()


def _job_rank() -> int:
    if (rank := torch_rank()) is not None:
        return rank
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        return int(mpi.COMM_WORLD.Get_rank())
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if os.environ.get(name, "").isdecimal()), 0)


def _mirror(location: Any, disk: str) -> Any:
    """Where `location` lies in scratch. What is no location is left for the Checkpointer to refuse."""
    location = location.location if isinstance(location, Storage) else location
    if not isinstance(location, (str, os.PathLike)) or not os.fspath(location):
        return location
    if is_url(location):
        return os.path.join(_plan.disks, "buckets", quote(os.fspath(location).rstrip("/"), safe=""))
    return os.path.join(_plan.disks, disk, os.path.abspath(os.path.expanduser(os.fsdecode(location))).lstrip("/"))


def _open_mirrored(location: Any, *rest: Any, **options: Any) -> list[Storage]:
    """Reading finds what this drill has written there, and otherwise the real thing."""
    if isinstance(location, (str, os.PathLike)):
        for disk in ("nodes/{node}", "shared"):
            mirror = _mirror(location, disk)
            if glob.glob("*".join(map(glob.escape, mirror.split("{node}")))):
                return open_storages(mirror, *rest, **options)
    return open_storages(location, *rest, **options)


@dataclass
class _Watched:
    """A Checkpointer of the script's."""

    directory: str
    has_called_resume: bool = False
    restored: dict[str, Any] | None = None
    saved_step: int | None = None


class _Probe:
    """Follows the first Checkpointer that ends a step. Any others are saved and compared along with it."""

    def __init__(self) -> None:
        self.watched: dict[Session, _Watched] = {}
        self._lead: Session | None = None
        self._rank = 0
        self._step: int | None = None
        self._count = 0
        self._is_saved = False

    def moment(self, step: int) -> dict[str, Any]:
        checksums = Checksums([session for session in self.watched if not session.is_closed])
        return {"step": step, "state": checksums.state, "variables": find_variables(checksums)}

    @property
    def wants_save(self) -> bool:
        return _plan.save_after is not None and self._count >= _plan.save_after

    def saving(self, session: Session, step: int) -> None:
        self.watched[session].saved_step = step
        self._is_saved |= session is self._lead and self.wants_save

    def end_step(self, session: Session, step: Any, is_last: bool = False) -> None:
        if session.is_closed or not hasattr(step, "__index__"):  # the Checkpointer has an error for these
            return
        step, watched = int(step), self.watched[session]
        if self._lead is None or (self._lead.is_closed and self.watched[self._lead].directory == watched.directory):
            self._begin(session)
        if session is not self._lead:
            return
        if step != self._step:
            self._step = step
            if not self._count and watched.restored and watched.restored["step"] == step:
                trace.write(_plan, self._rank, repeated=self.moment(step))
                return
            self._count += 1
            trace.write(_plan, self._rank, step=self.moment(step))
            is_last = is_last or self._is_saved or self._count >= _plan.most_steps
        if is_last:  # also spares the user's files from what follows the loop
            self._halt(watched)

    def _begin(self, session: Session) -> None:
        is_first, self._lead = self._lead is None, session
        if is_first:
            self._rank, watched = _job_rank(), self.watched[session]
            facts = {name: getattr(watched, name) for name in ("directory", "has_called_resume", "restored")}
            size = max(session.control.size, (launched_ranks() or ("", 1))[1])
            trace.write(_plan, self._rank, node=session.options.node, job_size=size, **facts)

    def _halt(self, watched: _Watched) -> NoReturn:
        for session in self.watched:
            if not session.is_closed:
                session.wait_for_save()
                if _plan.splits_nodes and session.run.uploader is not None:
                    session.run.uploader.finish(session.run.housekeeper.catalog)
        trace.write(_plan, self._rank, saved_step=watched.saved_step, is_halted=True)
        _await_kill()


_probe = _Probe()


def _await_kill() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    while True:
        time.sleep(0.5)
        if not os.path.isdir(_plan.traces):  # out of the drill's reach, and the drill has ended
            os.kill(os.getpid(), signal.SIGKILL)


def _refuse(what: str) -> NoReturn:
    reason = (
        f"the script uses {what}, whose callers look for checkpoints and remove them by their real "
        "paths, so they can't be sent to a scratch folder. The drill needs relume.Checkpointer or relume.comb."
    )
    trace.write(_plan, _job_rank(), refusal=reason)
    _await_kill()


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method with a function that gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, name, method)

    return replace


def _redirect(directory: Any, options: dict[str, Any]) -> Any:
    if options.get("node") == trace.GUARD:  # read from the environment before the guard was lifted
        options["node"] = _plan.real_node
    disk = "shared"
    if _plan.splits_nodes:
        disk = "nodes/{node}"
        node = options.get("node") or os.environ.get("RELUME_NODE")
        if node in (None, "", socket.gethostname()):
            options["node"] = f"node{_job_rank()}"
    for name in ("archive", "stop_file"):
        if name in options:
            options[name] = _mirror(options[name], "shared")
    return directory if is_url(directory) else _mirror(directory, disk)


def _instrument_checkpointer(kind: type) -> None:
    @_around(kind, "__init__")
    def create(original: Callable[..., None], self: Any, directory: Any, **options: Any) -> None:
        original(self, _redirect(directory, options), **options)
        # What follows the clock would differ from launch to launch.
        trigger = self._trigger
        trigger._schedule.is_auto, trigger._schedule.interval_s, trigger._deadline_s = False, math.inf, math.inf
        _probe.watched[self._session] = _Watched(str(getattr(directory, "location", directory)))

    @_around(kind, "resume")
    def resume(original: Callable[..., int], self: Any, **options: Any) -> int:
        step, watched = original(self, **options), _probe.watched[self._session]
        watched.has_called_resume = True
        watched.restored = None if self.restored is None else _probe.moment(step)
        return step

    @_around(SaveTrigger, "step")
    def end(original: Callable[..., bool], self: SaveTrigger, step: int, **options: Any) -> bool:
        _probe.end_step(self._session, step, options.get("is_last", False))
        # A save that the script made itself is the one that a real restart would get.
        if not _probe.wants_save or _probe.watched[self._session].saved_step == step:
            return original(self, step, **options)
        every, self._schedule.every_steps = self._schedule.every_steps, 1
        try:
            return original(self, step, **options)
        finally:
            self._schedule.every_steps = every

    @_around(kind, "save")
    def save(original: Callable[..., None], self: Any, step: Any, **options: Any) -> None:
        _probe.end_step(self._session, step)
        original(self, step, **options)

    @_around(Session, "save")
    def start_save(original: Callable[..., None], self: Session, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        _probe.saving(self, arguments[1].step)

    for name in ("relume._checkpoint", "relume._engine.session.run"):
        vars(sys.modules[name])["open_storages"] = _open_mirrored


def instrument(module: ModuleType) -> None:
    """Called once `module`, one of Relume's, has been imported."""
    if module.__name__ == "relume.checkpointer":
        # No sooner: a launcher that only imports Relume must still pass the guard on to its children.
        trace.lift_guard()
        _instrument_checkpointer(module.Checkpointer)
    else:
        for name in ("save_checkpoint", "load_checkpoint"):
            _around(module, name)(lambda *arguments, _name=name, **keywords: _refuse(f"relume.torch.{_name}"))
