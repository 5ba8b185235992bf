"""`relume prune`, `tag` and `mark-bad`, as one more process on a job's disks."""

from relume._engine.cluster.topology import local_topology, lock, unlock
from relume._engine.repair.offline import annotate
from relume._engine.repair.prune import prune
from relume._engine.restore.run_reader import RunReader
from relume._format.notes import BAD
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
    said = {"tags": {OUTSIDE_TAG: target}} if job.command == TAG else {"marks": {target: BAD}}
    annotate(library, lone, lone.runtime.token(), **said)
    job.was_in_time = target >= job.newest_commit()
    return True
