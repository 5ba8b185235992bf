"""`relume prune`, `tag` and `mark-bad`, as one more process on a job's disks."""

from contextlib import nullcontext
from types import SimpleNamespace

from relume._cli.tagging import _say
from relume._engine.cluster.topology import local_topology, lock, unlock
from relume._engine.repair.prune import prune
from relume._engine.restore.run_reader import RunReader
from relume._format.notes import BAD, Notes
from tests.simulator.plans import PRUNE, TAG, TIMEOUT_S
from tests.simulator.runtime import SimulatedRuntime

OUTSIDE_TAG = "outside"


def run_command(job, rank):
    runtime = SimulatedRuntime(job, rank)
    lone = local_topology(runtime, [job.folder(rank, disk) for disk in dict.fromkeys(job.disks)])
    lone.group.timeout_s = TIMEOUT_S
    if job.command == PRUNE:
        _prune(lone, runtime.token())
    elif not _annotate(job, lone, job.archive and job.folder(rank, job.archive)):
        return
    job.returns[rank].append((job.command, job.target))


def _prune(lone, token):
    try:
        lock(lone, token)
        prune(RunReader(lone), token, keep=1)
    finally:
        unlock(lone)


def _annotate(job, lone, archive):
    library = RunReader(lone, archive)
    if not (records := library.history.newest_first()):
        return False
    job.target = target = records[0].id
    place = SimpleNamespace(
        token=lone.runtime.token(),
        runtime=lone.runtime,
        group=lone.group,
        archive=archive,
        writing=lambda is_locked: nullcontext(lone),
    )
    if job.command == TAG:
        _say(place, library, lambda stamp: Notes(tags={OUTSIDE_TAG: (stamp, target)}))
    else:
        _say(place, library, lambda stamp: Notes(marks={target: (stamp, BAD)}))
    job.was_in_time = target >= job.newest_commit()
    return True
